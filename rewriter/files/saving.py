"""Writing a model so that, at every moment, the destination is the old model or the new one.

Two files cannot be replaced at once. So the weights file is named after its contents and never
overwrites other weights, and renaming the model over the destination is the one step that counts.
"""

import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError  # type: ignore[import-untyped, unused-ignore]

from ortweld.customops.schemas import NESTED_MODEL
from ortweld.errors import OptionError, SetupError
from ortweld.rewriter import strips
from ortweld.rewriter.files import protos, weights
from ortweld.rewriter.files.loading import (
    BINARY,
    PROTOBUF_LIMIT,
    PathLike,
    format_of,
)
from ortweld.rewriter.files.validation import byte_size
from ortweld.rewriter.files.weights import Extent

INLINE_LIMIT = PROTOBUF_LIMIT - (1 << 24)  # with room for the weights file's name in each tensor
_DIGEST_LENGTH = 16
_PAGE, _CACHE_LINE = 4096, 64


@dataclass(frozen=True)
class StagedModel:
    """A whole, loadable model in a hidden folder beside its destination."""

    path: Path
    weights: Path | None
    destination: Path

    def commit(self) -> list[Path]:
        """Put it in place, and give the files that now make up the model."""
        folder = self.destination.parent
        files = [self.destination]
        with _writing(self.destination):
            if self.destination.exists():
                for file in filter(None, (self.path, self.weights)):
                    shutil.copymode(self.destination, file)
            if self.weights:
                files.append(self.weights.replace(folder / self.weights.name))
                _sync(folder)
            self.path.replace(self.destination)
            _sync(folder)
        return files


def save(
    model: onnx.ModelProto, destination: PathLike, protected: Collection[Path] = ()
) -> list[Path]:
    with staged(model, destination, protected) as draft:
        return draft.commit()


@contextmanager
def staged(
    model: onnx.ModelProto, destination: PathLike, protected: Collection[Path] = ()
) -> Iterator[StagedModel]:
    """Write the model, using it up. What is not committed by the end of the block is removed."""
    if os.path.basename(destination) in ("", "."):  # noqa: PTH119, since Path drops the slash
        raise OptionError(f"the output {str(destination)!r} is a folder: name the file to write")
    destination = Path(destination)
    with _writing(destination):
        _check_destination(destination, protected)
        folder = Path(tempfile.mkdtemp(prefix=".ortweld-", dir=destination.parent))
    try:
        path = folder / destination.name
        with _writing(destination):
            weights_file = _write(model, path)
        yield StagedModel(path, weights_file, destination)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def superseded_weights(files: list[Path]) -> list[Path]:
    """Weights from earlier saves to the same place. A copy of that model may still need them."""
    pattern = f"{glob.escape(files[0].name)}.{'[0-9a-f]' * _DIGEST_LENGTH}.data"
    return sorted(set(files[0].parent.glob(pattern)) - set(files))


def serialize_within_limit(model: onnx.ModelProto) -> bytes | None:
    try:
        data: bytes = model.SerializeToString(deterministic=True)
    except (EncodeError, ValueError):
        return None
    return data if len(data) <= INLINE_LIMIT else None


def _check_destination(destination: Path, protected: Collection[Path]) -> None:
    label = repr(str(destination))
    if destination.exists() and not destination.is_file():
        raise OptionError(f"the output {label} is not a regular file: name the file to write")
    if destination.suffix.lower() == ".ort":
        raise OptionError(
            f"the output {label} would not be in .ort format: write .onnx, and convert that with "
            "python -m onnxruntime.tools.convert_onnx_models_to_ort --custom_op_library"
        )
    if not destination.parent.is_dir():
        raise OptionError(f"the folder of the output {label} does not exist")
    if Path(os.path.realpath(destination)) in protected:
        raise OptionError(f"the output {label} holds the input's weights")


@contextmanager
def _writing(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {str(destination)!r}: {error.strerror or error}") from error


def _write(model: onnx.ModelProto, path: Path) -> Path | None:
    data = serialize_within_limit(model)
    spill = data is None
    moving = [t for t in protos.tensors(model) if weights.is_external(t) or (spill and _is_big(t))]
    weights_file = _write_weights(moving, path) if moving else None
    if moving:
        data = serialize_within_limit(model)
    if data is None:
        raise OptionError("the model is over protobuf's 2 GB limit even without its weights")
    if (form := format_of(path)) != BINARY:
        data = _as_text(model, form)
    path.write_bytes(data)
    _sync(path)
    return weights_file


def _as_text(model: onnx.ModelProto, form: str) -> bytes:
    if form == "onnxtxt":
        raise OptionError("ONNX's own text syntax cannot hold all of a model: write .textproto")
    return bytes(onnx.serialization.registry.get(form).serialize_proto(model))


def _is_big(tensor: onnx.TensorProto) -> bool:
    is_weight = tensor.data_type != tensor.STRING and tensor.name != NESTED_MODEL
    return is_weight and byte_size(tensor) > weights.SMALL_TENSOR


def _write_weights(tensors: list[onnx.TensorProto], model_path: Path) -> Path:
    unnamed = model_path.with_name(f"{model_path.name}.data")
    with unnamed.open("wb") as stream:
        writer = _WeightsWriter(stream)
        extents = [writer.add(tensor) for tensor in tensors]
    _sync(unnamed)
    name = f"{model_path.name}.{writer.digest.hexdigest()[:_DIGEST_LENGTH]}.data"
    for tensor, extent in zip(tensors, extents, strict=True):
        protos.clear_data(tensor)
        replace(extent, file=Path(name)).assign_to(tensor)
    return unnamed.rename(model_path.with_name(name))


class _WeightsWriter:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._copied: dict[Extent, Extent] = {}
        self.digest = hashlib.sha256()

    def add(self, tensor: onnx.TensorProto) -> Extent:
        if not weights.is_external(tensor):
            data = ir.serde.deserialize_tensor(tensor).tobytes()
            return self._append([data], len(data))
        source = Extent.of(tensor)
        if pending := strips.unmarked(source.file):
            file, is_transposed = pending
            chunks = replace(source, file=file).in_strips(tensor.dims, is_transposed)
            return self._append(chunks, source.length)
        # Tied weights share their bytes, and go on doing so.
        if source not in self._copied:
            self._copied[source] = self._append(source.chunks(), source.length)
        return self._copied[source]

    def _append(self, chunks: Iterable[bytes], length: int) -> Extent:
        # ONNX Runtime maps the file and computes on the weights where they lie.
        alignment = _PAGE if length >= 16 * _PAGE else _CACHE_LINE
        self._put(bytes(-self._stream.tell() % alignment))
        offset = self._stream.tell()
        for chunk in chunks:
            self._put(chunk)
        return Extent(Path(), offset, length)

    def _put(self, chunk: bytes) -> None:
        self.digest.update(chunk)
        self._stream.write(chunk)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
