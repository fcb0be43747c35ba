"""Recognizes nodes that give their first input back."""

from __future__ import annotations

import onnx_ir as ir

from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS
from ortweld.rewriter.analysis.shape_rules import slice_bounds
from ortweld.rewriter.narrow_types import is_float8


def does_nothing(facts: Facts, node: ir.Node) -> bool:
    op = node.op_type
    if op in ("Identity", "Concat", "Max", "Min", "Sum"):
        return len(node.inputs) == 1
    if op not in VIEW_OPS and op not in ("Cast", "Slice", "Expand", "Tile"):
        return False
    source, result = facts[node.inputs[0]], facts[node.outputs[0]]
    if op == "Cast":
        # A float8 Cast saturates infinities even when it keeps the type.
        return bool(result.dtype) and result.dtype == source.dtype and not is_float8(result.dtype)
    if result.shape is None or result.shape != source.shape:
        return False
    if op == "Slice":
        bounds = slice_bounds([facts[value] for value in node.inputs])
        return bounds is not None and all(step > 0 for *_, step in bounds)
    return True
