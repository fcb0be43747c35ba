"""Estimates the memory that a comparison takes, from the shapes of the model's inputs."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.facts import Facts

BYTES_TO_JUDGE = 128
"""For each element of an output."""
# A node's operands and results are held in float32 and in float64, beside other values.
_BYTES_TO_COMPUTE = 16


def estimate(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, int]:
    """The bytes of the largest tensor that every run makes, and ample bytes for a comparison."""
    model = model.clone()
    graph = model.graph
    for value in graph.inputs:
        if value.name and value.name in shapes:
            value.shape = ir.Shape(shapes[value.name])
    facts = Facts(model)

    def elements(value: ir.Value) -> int:
        """A size that depends on the data counts as 1. Weights are the same at any size."""
        sizes = () if facts[value].foldable else facts[value].shape or ()
        return math.prod(size for size in sizes if isinstance(size, int))

    nodes = graphs.all_nodes(graph)
    working = (sum(map(elements, (*graphs.operands(n), *n.outputs))) for n in nodes)
    computing = _BYTES_TO_COMPUTE * max(working, default=0)
    judging = BYTES_TO_JUDGE * sum(map(elements, graph.outputs))
    made = (*graph.inputs, *(value for node in graph for value in node.outputs))
    sizes = (elements(value) * _item_size(facts[value].dtype) for value in made)
    return max(sizes, default=0), computing + judging


def _item_size(dtype: ir.DataType) -> int:
    is_sized = dtype not in (ir.DataType.UNDEFINED, ir.DataType.STRING)
    return math.ceil(dtype.itemsize) if is_sized else 1
