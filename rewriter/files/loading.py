"""Reading a model, checked, with its external weights left on disk."""

from __future__ import annotations

import os
import re
import stat
import warnings
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf import json_format, text_format  # type: ignore[import-untyped, unused-ignore]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from ortweld.errors import ModelError, first_cause
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.files import diagnosis, encoding, protos, validation, weights

PathLike = str | os.PathLike[str]
BINARY = "protobuf"
PROTOBUF_LIMIT = 2**31 - 1
_MAX_BRACKETS = 256
_TEXT_ERRORS = (
    *(text_format.ParseError, json_format.ParseError, onnx.parser.ParseError, DecodeError),
    *(ValueError, IndexError, RuntimeError),
)


@dataclass(frozen=True)
class LoadedModel:
    proto: onnx.ModelProto
    """Its external tensors name their files by absolute path."""
    label: str
    """How messages name it."""
    weight_files: frozenset[Path]

    @staticmethod
    def copied(model: onnx.ModelProto) -> LoadedModel:
        """A caller's model, which is to be left untouched."""
        label = "the model"
        encoding.require_utf8(model, label)
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        return LoadedModel(copy, label, frozenset())

    def to_ir(self) -> ir.Model:
        """The result shares the proto's tensors, and renames them in place."""
        if what := protos.unrepresentable(self.proto):
            raise ModelError(f"{self.label} holds {what}, which ortweld cannot edit")
        validation.check_attributes(self.proto)
        try:
            model = ir.from_proto(self.proto)
        except (ir.serde.SerdeError, ValueError, TypeError) as error:
            raise ModelError(f"{self.label} is malformed: {first_cause(error)}") from error
        try:
            # ONNX Runtime takes nodes in any order, and onnx-ir can copy only sorted ones.
            for body in graphs.bodies(model):
                body.sort()
        except ValueError as error:
            raise ModelError(f"{self.label} has a cycle in its graph") from error
        return model


def load(source: PathLike | bytes, weights_folder: PathLike | None = None) -> LoadedModel:
    """`weights_folder` is where a model that is given as bytes has its external data."""
    if isinstance(source, bytes):
        label, folders = "the model", [Path(weights_folder)] if weights_folder else []
        proto = _parse_binary(source, label)
    else:
        path = Path(source)
        label = repr(str(path))
        proto = _parse_file(path, label)
        # In a Hugging Face cache, the model and its weights are links into one folder of blobs.
        folders = [path.parent, path.resolve().parent]
    locator = weights.Locator(folders)
    try:
        validation.check_names(proto)
        for tensor in protos.tensors(proto):
            if weights.is_external(tensor):
                locator.resolve(tensor)
            else:
                validation.check_inline_tensor(tensor)
    except (ModelError, OSError, UnicodeError, TypeError) as error:
        raise ModelError(f"{label}: {error}") from error
    return LoadedModel(proto, label, frozenset(locator.files.values()))


def format_of(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or BINARY


def _parse_file(path: Path, label: str) -> onnx.ModelProto:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise ModelError(f"{label} is a directory: name the model file in it")
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{label} is not a regular file")
        with path.open("rb") as stream:
            head = stream.read(diagnosis.HEAD_SIZE)
        if status.st_size > PROTOBUF_LIMIT:
            what = diagnosis.recognize(head) or "over 2 GB, which only external data can be"
            raise ModelError(f"{label} is {what}")
        data = path.read_bytes()
    except FileNotFoundError as error:
        raise ModelError(f"{label} does not exist") from error
    except OSError as error:
        raise ModelError(f"{label} cannot be read: {error.strerror}") from error
    if format_of(path) == BINARY or diagnosis.recognize(head):
        return _parse_binary(data, label)
    return _parse_text(data, format_of(path), label)


def _parse_binary(data: bytes, label: str) -> onnx.ModelProto:
    # This comes first, so that its copy of the weights is gone before the next is made.
    is_utf8 = encoding.parses_strictly(data)
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{label} is {diagnosis.diagnose(data, str(error))}") from error
    if not proto.HasField("graph"):
        raise ModelError(f"{label} is {diagnosis.diagnose(data)}")
    if not is_utf8:
        raise encoding.not_utf8(label)
    return _complete(proto, label)


def _parse_text(data: bytes, form: str, label: str) -> onnx.ModelProto:
    # ONNX's own parser recurses in C++ with no limit.
    code = re.sub(rb'"(?:[^"\\]|\\.)*"|#[^\n]*', b"", data, flags=re.S)
    steps = (1 if bracket in b"{(" else -1 for bracket in re.findall(rb"[{}()]", code))
    if max(accumulate(steps), default=0) > _MAX_BRACKETS:
        raise ModelError(f"{label} is nested too deeply")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The onnxtxt format is experimental")
            proto = onnx.load_model_from_string(data.decode("utf-8-sig"), form)
    except UnicodeDecodeError as error:
        raise encoding.not_utf8(label) from error
    except _TEXT_ERRORS as error:
        raise ModelError(f"{label} is not a model in {form} form: {first_cause(error)}") from error
    if not proto.HasField("graph"):
        raise ModelError(f"{label} is not an ONNX model: it has no graph")
    return _complete(proto, label)


def _complete(proto: onnx.ModelProto, label: str) -> onnx.ModelProto:
    # They come after the graph, so a file that was cut right there still parses.
    if not proto.opset_import and proto.ir_version >= 3:
        raise ModelError(f"{label} is damaged or truncated: it imports no opset")
    return proto
