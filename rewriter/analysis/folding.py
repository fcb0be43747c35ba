"""Computes a small value that depends on constants alone."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.contents import FOLLOWED_OPS
from ortweld.rewriter.analysis.facts import Facts

_OPS = FOLLOWED_OPS | {"Expand"}
_MAX_ELEMENTS = 1 << 22


def evaluated(facts: Facts, value: ir.Value) -> NDArray[Any] | None:
    """None unless it comes of a little plain arithmetic on integers, which succeeds."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    nodes = graphs.nodes_between([value], lambda each: _known(facts, each) is not None)
    given = {each: _known(facts, each) for each in graphs.outer_reads(nodes)}
    shapes = [facts[node.outputs[0]].shape for node in nodes]
    counts = [None if shape is None else dims.product(shape) for shape in shapes]
    sizes = [count for count in counts if isinstance(count, int)]
    if not nodes or len(sizes) < len(nodes) or sum(sizes) > _MAX_ELEMENTS:
        return _known(facts, value)
    if any(graphs.op_of(node) not in _OPS for node in nodes) or any(
        x is None for x in given.values()
    ):
        return None
    if any(facts[each].dtype.is_floating_point() for each in given):
        return None
    graph = onnx.GraphProto(node=[ir.serde.serialize_node(node) for node in nodes])
    feed = {each.name or "": array for each, array in given.items()}
    try:
        (result,) = ReferenceEvaluator(graph, {"": facts.opset}).run([value.name], feed)
    except (IndexError, ValueError, TypeError, RuntimeError):
        return None
    return np.asarray(result)


def _known(facts: Facts, value: ir.Value) -> NDArray[Any] | None:
    fact = facts[value]
    if fact.constant is not None:
        return fact.constant.numpy() if fact.constant.size <= _MAX_ELEMENTS else None
    if fact.integers is None or fact.rank is None:
        return None
    return np.array(fact.integers, fact.dtype.numpy()).reshape((-1,) * fact.rank)
