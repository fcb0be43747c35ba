"""Recognizes nodes that compute nothing new: they give their input back, or repeat another."""

from collections.abc import Hashable, Iterable

import onnx_ir as ir

from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS
from ortweld.rewriter.analysis.onnx_inference import attribute_key
from ortweld.rewriter.analysis.shape_rules import slice_bounds
from ortweld.rewriter.narrow_types import is_float8


def does_nothing(facts: Facts, node: ir.Node) -> bool:
    op = node.op_type
    if op in ("Identity", "Concat", "Max", "Min", "Sum"):
        return len(node.inputs) == 1
    if op == "Pad":
        pads = facts[node.inputs[1]].integers if len(node.inputs) > 1 else None
        return pads is not None and not any(pads)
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


def value_key(facts: Facts, value: ir.Value | None) -> Hashable:
    """Equal for small tensors with equal contents."""
    fact = facts[value]
    if fact.contents is not None and fact.shape is not None:
        return fact.dtype, fact.shape, fact.contents
    scalar = fact.scalar
    return value if scalar is None else (fact.dtype, fact.shape, scalar.tobytes())


def node_key(facts: Facts, node: ir.Node, inputs: Iterable[ir.Value | None]) -> Hashable:
    return node.op_identifier(), attribute_key(node), *(value_key(facts, x) for x in inputs)
