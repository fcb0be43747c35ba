"""Sees through the ways that exporters spell a row index, a filled tensor and a row gather."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, made_by, op_of, operands
from ortweld.rewriter.analysis.shape_rules import slice_bounds

# Larger constants are weights, which the rewriter must not have to read.
_MAX_INSPECTED_BYTES = 1 << 28
_FLOAT_ZERO = ir.tensor(np.zeros(1, np.float32))


@dataclass(frozen=True)
class Broadcast:
    """A tensor seen as `Expand(source, shape)`. Arrays are constants not yet in the graph."""

    source: ir.Value | NDArray[Any]
    shape: ir.Value | NDArray[Any] | None = None

    def source_shape(self, facts: Facts) -> dims.Shape | None:
        if isinstance(self.source, np.ndarray):
            return self.source.shape
        # A broadcast pads the shape with ones anyway.
        fact = facts[self.source]
        return fact.nominal_shape if fact.is_single else fact.shape


def as_broadcast(facts: Facts, value: ir.Value) -> Broadcast:
    """The smallest tensor that `value` is provably a broadcast of."""
    if node := made_by(value, "Expand"):
        source, shape = operands(node)
        return Broadcast(source, shape)
    if node := made_by(value, "Tile"):
        source, repeats = operands(node)
        sizes, counts = facts[source].shape, facts[repeats].contents
        fits = sizes and counts and len(sizes) == len(counts)
        if fits and all(1 in pair for pair in zip(sizes or (), counts or (), strict=True)):
            return Broadcast(source, repeats)
    if node := made_by(value, "ConstantOfShape"):
        fill = attribute(node, "value", _FLOAT_ZERO)
        if fill.size == 1:
            return Broadcast(fill.numpy().reshape(()), operands(node)[0])
    tensor = facts[value].constant
    if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.size <= 1:
        return Broadcast(value)
    if (
        tensor.nbytes <= _MAX_INSPECTED_BYTES
        and (small := _shrink(tensor.numpy())).size < tensor.size
    ):
        return Broadcast(small.copy(), np.array(tensor.shape.numpy(), np.int64))
    return Broadcast(value)


def _shrink(array: NDArray[Any]) -> NDArray[Any]:
    """Cut each axis that the array repeats along to length 1, comparing bits."""
    if array.itemsize > 8:
        return array
    for axis in reversed(range(array.ndim)):
        bits = np.moveaxis(array.view(f"u{array.itemsize}"), axis, 0)
        if len(bits) > 1 and np.array_equal(bits[0], bits[1]) and (bits == bits[0]).all():
            array = array.take([0], axis)
    return array


def fill_value(facts: Facts, value: ir.Value) -> ir.Value | NDArray[Any] | None:
    """The one element that a tensor is filled with: an array if it is a constant."""
    while node := made_by(value, "Slice", *VIEW_OPS):
        value = operands(node)[0]
    spread = as_broadcast(facts, value)
    if isinstance(spread.source, np.ndarray):
        return spread.source.reshape(()) if spread.source.size == 1 else None
    if (scalar := facts[spread.source].scalar) is not None:
        return scalar
    return spread.source if facts[spread.source].is_single else None


def is_filled_with(facts: Facts, value: ir.Value, number: float) -> bool:
    fill = fill_value(facts, value)
    return isinstance(fill, np.ndarray) and bool(fill == number)


def argument_of_full(facts: Facts, value: ir.Value) -> ir.Value | None:
    """`torch.full` of a tensor's value adds that to zeros."""
    node = made_by(value, "Add")
    if node is None:
        return None
    rest = [each for each in operands(node) if not is_filled_with(facts, each, 0)]
    return rest[0] if len(rest) == 1 else None


def without_views(value: ir.Value) -> ir.Value:
    while node := made_by(value, *VIEW_OPS):
        value = operands(node)[0]
    return value


def varies_only_along(shape: dims.Shape | None, axis: int, rank: int) -> bool:
    """Whether every other dimension is 1, once broadcasting has padded the shape to `rank`."""
    if shape is None or len(shape) > rank:
        return False
    return all(dim == 1 for k, dim in enumerate(shape, rank - len(shape)) if k != axis)


def without_crop(facts: Facts, updates: ir.Value, indices: ir.Value) -> ir.Value:
    """The legacy exporter slices updates to the indices' shape. This gives them unsliced."""
    node, shape = made_by(updates, "Slice"), facts[indices].shape
    if node is None or shape is None:
        return updates
    bounds = slice_bounds([facts[value] for value in node.inputs])
    expected = [(axis, 0, size, 1) for axis, size in enumerate(shape)]
    return operands(node)[0] if bounds == expected else updates


def permutation(facts: Facts, node: ir.Node | None) -> list[int] | None:
    """That of a Transpose, if it names each axis once."""
    if node is None or op_of(node) != "Transpose":
        return None
    axes = list(range(facts[node.outputs[0]].rank or 0))
    order = list(attribute(node, "perm", axes[::-1]))
    return order if axes and sorted(order) == axes else None


def is_matrix_transpose(facts: Facts, node: ir.Node) -> bool:
    return permutation(facts, node) == [1, 0]


def swaps_last_axes(facts: Facts, node: ir.Node) -> bool:
    """Whether it transposes each matrix of a batch."""
    last = (facts[node.outputs[0]].rank or 0) - 1
    return permutation(facts, node) == [*range(last - 1), last, last - 1]


def has_filled_rows(table: Fact) -> bool:
    """Whether each row provably has an element."""
    if not table.shape:
        return False
    return all(isinstance(size, int) and size > 0 for size in table.shape[1:])


def as_row_gather(facts: Facts, value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """(table, index) if the value is `table[index]` for a list of rows."""
    node = made_by(value, "Gather", "GatherND")
    if node is None:
        return None
    table, index = operands(node)
    rank, shape = facts[table].rank, facts[index].shape
    if not rank or shape is None:
        return None
    if node.op_type == "Gather":
        picks_rows = attribute(node, "axis", 0) in (0, -rank) and len(shape) == 1
    else:
        picks_rows = not attribute(node, "batch_dims") and shape[1:] == (1,)
    return (table, without_views(index)) if picks_rows else None
