"""External data. In a loaded model, each location is the checked, absolute path of a real file."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from ortweld.errors import ModelError
from ortweld.rewriter import strips
from ortweld.rewriter.files import diagnosis, protos
from ortweld.rewriter.files.validation import byte_size

SMALL_TENSOR = 1024
"""Up to this many bytes, tensors are kept inline: shape inference has to read them."""
_CHUNK, _STRIPS_CHUNK = 1 << 22, 1 << 24


@dataclass(frozen=True)
class Extent:
    file: Path
    offset: int
    length: int

    @staticmethod
    def of(tensor: onnx.TensorProto) -> Extent:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        needed = byte_size(tensor)
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or needed
        except ValueError:
            offset = length = -1
        if offset < 0 or length < needed:
            raise ModelError(f"the tensor {tensor.name!r} has a wrong external offset or length")
        return Extent(Path(entries.get("location", "")), offset, needed)

    def assign_to(self, tensor: onnx.TensorProto) -> None:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        del tensor.external_data[:]
        entries = {"location": self.file, "offset": self.offset, "length": self.length}
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))

    def in_strips(self, shape: Sequence[int], is_transposed: bool) -> Iterator[bytes]:
        """Its matrix in strips of this shape, a few at a time."""
        depth, width = 2 * shape[1], strips.COLUMNS * shape[0]
        step = strips.COLUMNS * math.ceil(_STRIPS_CHUNK / (2 * depth * strips.COLUMNS))
        with self.file.open("rb") as stream:
            for first in range(0, width, step):
                count = min(step, width - first)
                if is_transposed or count == width:
                    data = self._read(stream, 2 * first * depth, 2 * count * depth)
                else:
                    starts = range(2 * first, self.length, 2 * width)
                    data = b"".join(self._read(stream, start, 2 * count) for start in starts)
                bits = np.frombuffer(data, "<u2").reshape(count if is_transposed else depth, -1)
                yield strips.laid_out(bits, is_transposed).tobytes()

    def chunks(self) -> Iterator[bytes]:
        with self.file.open("rb") as stream:
            for start in range(0, self.length, _CHUNK):
                yield self._read(stream, start, min(_CHUNK, self.length - start))

    def _read(self, stream: BinaryIO, start: int, count: int) -> bytes:
        stream.seek(self.offset + start)
        if len(data := stream.read(count)) < count:
            raise ModelError(f"the weights file {str(self.file)!r} shrank while being read")
        return data


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return list(filter(is_external, protos.tensors(model)))


def read_inline(tensor: onnx.TensorProto) -> None:
    tensor.raw_data = b"".join(Extent.of(tensor).chunks())
    tensor.ClearField("data_location")
    del tensor.external_data[:]


class Locator:
    """Finds a model's weights, and never a file elsewhere that the model names."""

    def __init__(self, folders: list[Path]) -> None:
        """`folders` are where the weights may really lie. Locations are relative to the first."""
        self._folders = [folder.resolve() for folder in folders]
        self.files: dict[Path, Path] = {}
        """The real file behind each location."""

    def resolve(self, tensor: onnx.TensorProto) -> None:
        stated = Extent.of(tensor)
        if stated.file not in self.files:
            self.files[stated.file] = self._find(stated.file)
        file = self.files[stated.file]
        size, needed = file.stat().st_size, stated.offset + stated.length
        if size < needed:
            raise ModelError(
                f"the weights file {str(stated.file)!r} is too short: it has {size:,} bytes, "
                f"and the tensor {tensor.name!r} needs {needed:,}"
            )
        Extent(file, stated.offset, stated.length).assign_to(tensor)
        if stated.length <= SMALL_TENSOR:
            read_inline(tensor)

    def _find(self, location: Path) -> Path:
        subject = f"the weights file {str(location)!r}"
        if not self._folders:
            raise ModelError(f"{subject} cannot be found from bytes: pass the model's path")
        if location.is_absolute() or ".." in Path(os.path.normpath(location)).parts:
            raise ModelError(f"{subject} lies outside the model's folder")
        if "\0" in str(location):
            raise ModelError(f"{subject} has an impossible name")
        file = Path(os.path.realpath(self._folders[0] / location))
        if not any(map(file.is_relative_to, self._folders)):
            raise ModelError(f"{subject} is a link that leads outside the model's folder")
        if not file.is_file():
            raise ModelError(f"{subject} is missing: it belongs beside the model")
        with file.open("rb") as stream:
            if diagnosis.recognize(stream.read(diagnosis.HEAD_SIZE)) == diagnosis.LFS_POINTER:
                raise ModelError(f"{subject} is {diagnosis.LFS_POINTER}")
        return file
