"""Recognizes an index that counts up, or that stays in range."""

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands
from ortweld.rewriter.analysis.shape_rules import slice_bounds

_MAX_INSPECTED = 1 << 20
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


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


def is_in_range(facts: Facts, index: ir.Value, table: ir.Value, axis: int = 0) -> bool:
    """Whether the index provably names entries of an axis, as a router's choice of experts does."""
    shape = facts[table].shape or ()
    length = shape[axis] if -len(shape) <= axis < len(shape) else None
    bounds = _bounds_of(facts, index)
    if bounds is None or not isinstance(length, int):
        return False
    return -length <= bounds[0] and bounds[1] < length


def _bounds_of(facts: Facts, index: ir.Value) -> tuple[int, int] | None:
    """No element is less than the first, or greater than the second."""
    index = indexing.without_views(index)
    while (cast := made_by(index, "Cast")) and facts[index].dtype in _INDEX_TYPES:
        index = indexing.without_views(operands(cast)[0])
    fact = facts[index]
    if fact.integers:
        return min(fact.integers), max(fact.integers)
    if fact.constant is not None and fact.dtype in _INDEX_TYPES:
        entries = fact.constant.numpy()
        return int(entries.min(initial=0)), int(entries.max(initial=-1))
    maker = made_by(index, "TopK", "ArgMax", "ArgMin", "Clip")
    if maker is None or index is not maker.outputs[-1]:
        return None
    if maker.op_type == "Clip":
        match [facts[value].integers for value in maker.inputs[1:]]:
            case [[low], [high]]:
                return min(low, high), high
        return None
    shape = facts[maker.inputs[0]].shape or ()
    axis = attribute(maker, "axis", -1 if maker.op_type == "TopK" else 0)
    choices = shape[axis] if -len(shape) <= axis < len(shape) else None
    return (0, choices - 1) if isinstance(choices, int) else None
