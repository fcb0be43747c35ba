"""Turning a rewritten model back into standard ONNX, by inlining each custom node's definition."""

from pathlib import Path
from typing import overload

import onnx
import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, IMITATED_KEY, TARGET_KEY
from ortweld.errors import ModelError, first_cause
from ortweld.rewriter.editing.inlining import inline_definitions
from ortweld.rewriter.files import LoadedModel, PathLike, load, other_tools, protos, save


@overload
def restore(model: onnx.ModelProto) -> onnx.ModelProto: ...
@overload
def restore(model: ir.Model) -> ir.Model: ...
def restore(model: onnx.ModelProto | ir.Model) -> onnx.ModelProto | ir.Model:
    """A standard model with the same results, of the type given. The argument is left untouched."""
    if isinstance(model, ir.Model):
        return inline_definitions(model.clone())
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"expected an onnx.ModelProto or onnx_ir.Model, not {type(model).__name__}")
    return _restore_loaded(LoadedModel.copied(model))


def restore_file(source: PathLike, destination: PathLike) -> int:
    """Restore a model of any size, and give the number of custom nodes that it had."""
    return restore_to_files(source, destination)[0]


def restore_to_files(source: PathLike, destination: PathLike) -> tuple[int, list[Path]]:
    """Like `restore_file`, and also gives the files written."""
    loaded = load(source)
    count = sum(node.domain == DOMAIN for node in protos.nodes(loaded.proto))
    return count, save(_restore_loaded(loaded), destination, loaded.weight_files)


def _restore_loaded(loaded: LoadedModel) -> onnx.ModelProto:
    proto = loaded.proto
    marked = any(entry.key in (TARGET_KEY, IMITATED_KEY) for entry in proto.metadata_props)
    if not marked and all(opset.domain != DOMAIN for opset in proto.opset_import):
        return proto
    other_tools.require_definitions(proto, loaded.label)
    try:
        return ir.to_proto(inline_definitions(loaded.to_ir()))
    except ir.serde.SerdeError as error:
        raise ModelError(f"{loaded.label} is malformed: {first_cause(error)}") from error
