"""Finds the nodes that keep a model from being captured as a CUDA graph."""

from __future__ import annotations

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, HOST_INPUTS
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import describe, op_of, subgraphs

_DATA_DEPENDENT_SHAPE_OPS = frozenset({"NonZero", "Unique", "Compress", "NonMaxSuppression"})
# The inputs that the CUDA provider reads on the host.
_HOST_POSITIONS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split"), (1,)),
    **dict.fromkeys(("TopK", "CumSum", "Trilu"), (1,)),
    **dict.fromkeys(("Slice", "Pad", "Resize", "OneHot"), (1, 2, 3, 4)),
    **dict.fromkeys(("ConstantOfShape", "Range"), (0, 1, 2)),
}


def capture_blockers(graph: ir.Graph, facts: Facts) -> list[str]:
    reasons = ((node, _blocks(node, facts)) for node in graph)
    return [f"{describe(node)} ({node.op_type}): {reason}" for node, reason in reasons if reason]


def _blocks(node: ir.Node, facts: Facts) -> str | None:
    if all(facts[value].foldable for value in node.outputs):
        return None
    if subgraphs(node):
        return "control flow runs on the host"
    if op_of(node) in _DATA_DEPENDENT_SHAPE_OPS:
        return "its result's shape depends on the data"
    if all(facts[value].on_host for value in node.outputs):
        return None
    for position, value in enumerate(node.inputs):
        fact = facts[value]
        if (
            value is not None
            and not fact.foldable
            and fact.on_host != _reads_on_host(node, position)
        ):
            return (
                "an operand is copied to the device"
                if fact.on_host
                else "an operand is copied to the host"
            )
    return None


def _reads_on_host(node: ir.Node, position: int) -> bool:
    if node.domain == DOMAIN:
        return position in HOST_INPUTS.get(node.op_type, ())
    if op_of(node).startswith("Reduce"):
        return position == 1
    return position in _HOST_POSITIONS.get(op_of(node), ())
