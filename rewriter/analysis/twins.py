"""Finds equal values, whose nodes ONNX Runtime may merge."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import onnx_ir as ir

from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import op_of, subgraphs
from ortweld.rewriter.analysis.no_ops import does_nothing
from ortweld.rewriter.analysis.onnx_inference import attribute_key


def value_key(facts: Facts, value: ir.Value | None) -> Hashable:
    """Equal for small tensors with equal contents."""
    fact = facts[value]
    if fact.contents is not None and fact.shape is not None:
        return fact.dtype, fact.shape, fact.contents
    scalar = fact.scalar
    return value if scalar is None else (fact.dtype, fact.shape, scalar.tobytes())


def node_key(facts: Facts, node: ir.Node, inputs: Iterable[ir.Value | None]) -> Hashable:
    return node.op_identifier(), attribute_key(node), *(value_key(facts, x) for x in inputs)


def with_twins(facts: Facts, graph: ir.Graph) -> set[ir.Value | None]:
    """The values that more than one node computes."""
    firsts: dict[Hashable, ir.Node] = {}
    same: dict[ir.Value | None, ir.Value | None] = {}
    repeated: set[ir.Value] = set()
    for node in graph:
        if op_of(node) == "Constant" or subgraphs(node):
            continue
        inputs = [same.get(value, value) for value in node.inputs]
        if op_of(node) and does_nothing(facts, node):
            same[node.outputs[0]] = inputs[0]
            continue
        first = firsts.setdefault(node_key(facts, node, inputs), node)
        same.update(zip(node.outputs, first.outputs, strict=False))
        repeated.update(() if first is node else first.outputs)
    return {value for value, first in same.items() if first in repeated}
