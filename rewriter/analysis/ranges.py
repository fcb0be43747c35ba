"""Recognizes an index that counts up."""

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import made_by, op_of, operands
from ortweld.rewriter.analysis.shape_rules import slice_bounds

_MAX_INSPECTED = 1 << 20


def counts_to(facts: Facts, value: ir.Value, size: dims.Dim) -> bool:
    """Whether its elements are 0, 1, ..., size - 1, in whatever shape."""
    value = indexing.without_views(value)
    if (tensor := facts[value].constant) is not None:
        return tensor.size == size and np.array_equal(tensor.numpy().ravel(), range(tensor.size))
    node = made_by(value, "Range")
    if node is None or facts[value].shape != (size,):
        return False
    return facts[node.inputs[0]].integers == [0] and facts[node.inputs[2]].integers == [1]


def as_range(facts: Facts, value: ir.Value) -> range | None:
    """Its elements in whatever shape, if they are known and rise by 1."""
    value = indexing.without_views(value)
    tensor, node = facts[value].constant, value.producer()
    if tensor is not None:
        if not 0 < tensor.size <= _MAX_INSPECTED:
            return None
        entries = tensor.numpy().ravel()
        span = range(int(entries[0]), int(entries[0]) + tensor.size)
        return span if np.array_equal(entries, span) else None
    given = [facts[operand] for operand in node.inputs] if node else []
    if op_of(node) == "Range":
        match [fact.integers for fact in given]:
            case [[start], [stop], [1]]:
                return range(start, stop)
    if node and op_of(node) == "Slice" and given[0].rank == 1:
        match as_range(facts, operands(node)[0]), slice_bounds(given):
            case range() as whole, [(_, int(start), int(stop), 1)]:
                return whole[start:stop]
    return None
