"""Finds the nodes that keep a model from being captured as a CUDA graph."""

from __future__ import annotations

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, HOST_INPUTS
from ortweld.rewriter.analysis import support
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import describe, op_of, subgraphs
from ortweld.rewriter.analysis.signatures import schema_of
from ortweld.rewriter.targets import Target

_DATA_DEPENDENT_SHAPE_OPS = frozenset({"NonZero", "Unique", "Compress", "NonMaxSuppression"})
# The inputs that the CUDA provider reads on the host.
_HOST_POSITIONS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split"), (1,)),
    **dict.fromkeys(("TopK", "CumSum", "Trilu"), (1,)),
    **dict.fromkeys(("Slice", "Pad", "Resize", "OneHot"), (1, 2, 3, 4)),
    **dict.fromkeys(("ConstantOfShape", "Range"), (0, 1, 2)),
}


def capture_blockers(model: ir.Model, facts: Facts, target: Target) -> list[str]:
    reasons = ((node, blocker(node, facts, target)) for node in model.graph)
    return [explained(node, reason) for node, reason in reasons if reason]


def explained(node: ir.Node, reason: str) -> str:
    return f"{describe(node)} ({node.op_type}): {reason}"


def blocker(node: ir.Node, facts: Facts, target: Target) -> str | None:
    opset = min(facts.opset, support.OPSETS[-1])
    if all(facts[value].foldable for value in node.outputs):
        return None
    if subgraphs(node):
        return "control flow runs on the host"
    if op_of(node) in _DATA_DEPENDENT_SHAPE_OPS:
        return "its result's shape depends on the data"
    if all(facts[value].on_host for value in node.outputs):
        return None
    if not _has_kernel(node, support.kernel_type(facts, node), target, opset):
        return "it has no kernel on the device, so it runs on the host"
    for position, value in enumerate(node.inputs):
        fact, wanted_on_host = facts[value], _reads_on_host(node, position)
        if value is not None and not fact.foldable and fact.on_host != wanted_on_host:
            return f"an operand is copied to the {'host' if wanted_on_host else 'device'}"
    return None


def _has_kernel(node: ir.Node, dtype: ir.DataType, target: Target, opset: int) -> bool:
    """True of what the table cannot judge: an op that ONNX does not define."""
    if node.domain != "" or schema_of(node.op_type, opset) is None:
        return True
    if dtype in support.WHOLLY_PROBED and node.op_type in support.table()["cpu"]["FLOAT"]:
        return support.is_listed(target, node.op_type, dtype, opset)
    return any(support.is_listed(target, node.op_type, t, opset) for t in support.WHOLLY_PROBED)


def _reads_on_host(node: ir.Node, position: int) -> bool:
    if node.domain == DOMAIN:
        return position in HOST_INPUTS.get(node.op_type, ())
    if op_of(node).startswith("Reduce"):
        return position == 1
    return position in _HOST_POSITIONS.get(op_of(node), ())
