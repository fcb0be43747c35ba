"""Notices what another tool has done to a model since it was rewritten. See docs/guide.md."""

from collections import Counter

import onnx

from ortweld.customops.schemas import DOMAIN, IMITATED_KEY, TARGET_KEY
from ortweld.errors import ModelError
from ortweld.rewriter.files import protos
from ortweld.rewriter.files.outline import Buffer, metadata_keys

ADVICE = (
    "If another tool has changed the model since ortweld rewrote it, run that tool on the original "
    "model instead, and rewrite its result"
)
_CUSTOM_NODE = onnx.NodeProto(domain=DOMAIN).SerializeToString()


def is_ready_to_run(data: Buffer) -> bool:
    """Whether a serialized model is rewritten and still has its kernels.

    A tool that inlines functions replaces them by their definitions, and keeps the marker.
    """
    keys = metadata_keys(data)
    return IMITATED_KEY in keys or (TARGET_KEY in keys and data.find(_CUSTOM_NODE) >= 0)


def is_rewritten(model: onnx.ModelProto) -> bool:
    return any(entry.key == TARGET_KEY for entry in model.metadata_props)


def has_kernels(model: onnx.ModelProto) -> bool:
    return any(node.domain == DOMAIN for node in protos.nodes(model))


def has_lost_its_kernels(model: onnx.ModelProto) -> bool:
    had_some = is_rewritten(model) and any(opset.domain == DOMAIN for opset in model.opset_import)
    return had_some and not has_kernels(model)


def has_merged_definitions(model: onnx.ModelProto) -> bool:
    """A tool that does not know of overloads leaves one function for all nodes of an op."""
    defined = {function.name for function in model.functions if function.domain == DOMAIN}
    nodes = (node for node in protos.nodes(model) if node.domain == DOMAIN and not node.overload)
    counts = Counter(node.op_type for node in nodes)
    return is_rewritten(model) and any(counts[op_type] > 1 for op_type in defined)


def require_definitions(model: onnx.ModelProto, label: str) -> None:
    if has_merged_definitions(model):
        raise ModelError(
            f"the custom nodes of {label} no longer each have their own definition: "
            "go back to the original"
        )


def add_advice(error: Exception) -> None:
    """To a failure to load a rewritten model, if types are at fault. It keeps its class."""
    signs = ("but the program has", "type inference failed", "Type Error", "the wrong type")
    if any(sign in str(error) for sign in signs):
        error.args = (f"{str(error).rstrip('.')}. {ADVICE}",)
