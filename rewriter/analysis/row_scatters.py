"""Recognizes scatters that move whole rows: `out[index[e]] = reduce(out[index[e]], updates[e])`."""

import enum
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld import _native
from ortweld.rewriter.analysis import dims, indexing, inner_axes
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, operands

REDUCIBLE_TYPES = frozenset(
    {ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64}
    | {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
)
REDUCTIONS = ("add", "mul", "max", "min")
SCATTER_OPS = ("ScatterElements", "ScatterND")

Operand = ir.Value | NDArray[Any]


class Reach(enum.Enum):
    """What the graph broadcasts the index to, should it have one element at run time."""

    NOTHING = enum.auto()
    UPDATES = enum.auto()
    OTHER_SIZE = enum.auto()


@dataclass(frozen=True)
class RowScatter:
    node: ir.Node
    reduction: str
    shape: dims.Shape
    """The result's."""
    data: ir.Value
    index: Operand
    """A row number per update, in whatever shape."""
    count: dims.Dim
    """The index's length."""
    positions: dims.Dim
    """Its length once expanded."""
    reach: Reach
    updates: ir.Value
    reset: tuple[str, Operand] | None = None
    """The reduction and value that rows with updates take first."""
    inner: inner_axes.InnerIndex | None = None
    """The index, if it is not of the first axis."""


def same_index(facts: Facts, a: Operand, b: Operand) -> bool:
    if a is b:
        return True
    x, y = (v if isinstance(v, np.ndarray) else facts[v].constant for v in (a, b))
    return x is not None and y is not None and np.array_equal(np.ravel(x), np.ravel(y))


def as_row_scatter(facts: Facts, value: ir.Value, any_axis: bool = False) -> RowScatter | None:
    node = made_by(value, *SCATTER_OPS)
    try:
        return row_scatter(facts, node, any_axis) if node else None
    except Declined:
        return None


def row_scatter(facts: Facts, node: ir.Node, any_axis: bool = False) -> RowScatter:
    """Declines a scatter that does not provably move whole rows."""
    data, indices, updates = operands(node)
    result, space = facts[node.outputs[0]], facts[indices].shape
    shape = result.shape
    if not shape or not space:
        raise Declined("its shapes are unknown")
    require(
        len(shape) <= _native.MAX_SCATTER_RANK,
        f"it has more than {_native.MAX_SCATTER_RANK} dimensions",
    )
    require(
        result.dtype in REDUCIBLE_TYPES, f"no kernel scatters rows of {result.dtype.name.lower()}"
    )
    require(0 not in (*shape, *space), "it is empty")
    if any_axis and inner_axes.inner_axis(facts, node):
        return _inner_scatter(facts, node, shape)
    if node.op_type == "ScatterND":
        require(space[1:] == (1,), "its indices do not each name one row")
        index: Operand = indices
        count = space[0]
    else:
        index, count = _unexpanded_index(facts, node, shape, space)
        updates = _uncropped(facts, updates, indices)
    sizes = facts[updates].shape
    if not sizes or sizes[1:] != shape[1:]:
        raise Declined("its updates are not provably whole rows")

    if space[0] == count:
        reach = Reach.NOTHING
    elif space[0] == facts.unknowns.broadcast_sizes([count, sizes[0]]):
        reach = Reach.UPDATES
    else:
        reach = Reach.OTHER_SIZE
    if isinstance(index, ir.Value):
        index = indexing.without_views(index)
    reduction = attribute(node, "reduction", "none")
    return RowScatter(node, reduction, shape, data, index, count, space[0], reach, updates)


def _inner_scatter(facts: Facts, node: ir.Node, shape: dims.Shape) -> RowScatter:
    data, indices, updates = operands(node)
    updates = _uncropped(facts, updates, indices)
    sizes = facts[updates].shape or ()
    require(len(sizes) == len(shape), "its updates are not provably whole rows")
    inner = inner_axes.of_elements(facts, node, sizes)
    first = inner.axis + 1
    require(sizes[first:] == shape[first:], "its updates are not provably whole rows")
    reduction = attribute(node, "reduction", "none")
    count, positions = inner.shape[-1], inner.stretched[-1]
    return RowScatter(
        node,
        reduction,
        shape,
        data,
        inner.source,
        count,
        positions,
        Reach.NOTHING,
        updates,
        None,
        inner,
    )


def _unexpanded_index(
    facts: Facts, node: ir.Node, shape: dims.Shape, space: dims.Shape
) -> tuple[Operand, dims.Dim]:
    require(attribute(node, "axis", 0) in (0, -len(shape)), "it does not scatter along axis 0")
    require(space[1:] == shape[1:], "its index does not provably span whole rows")
    indices = operands(node)[1]
    spread = indexing.as_broadcast(facts, indices)
    if len(shape) == 1 and isinstance(spread.source, np.ndarray):
        spread = indexing.Broadcast(indices)
    sizes = spread.source_shape(facts)
    if sizes is None or not indexing.varies_only_along(sizes, 0, len(shape)):
        raise Declined("its index is not provably the same across each row")
    return spread.source, dims.product(sizes)


def _uncropped(facts: Facts, updates: ir.Value, indices: ir.Value) -> ir.Value:
    """If the indices' shape was broadcast from the updates', cropping to it takes nothing away."""
    whole = indexing.without_crop(facts, updates, indices)
    shape, space = facts[whole].shape or (), facts[indices].shape or ()
    is_within = len(shape) == len(space) and all(
        dims.parts_of(a) <= dims.parts_of(b) for a, b in zip(shape, space, strict=True)
    )
    require(whole is updates or is_within, "its updates may be larger than its index")
    return whole


def filled_updates(facts: Facts, scatter: RowScatter) -> Operand | None:
    """The one value that all updates have, if the index alone says how many there are."""
    if scatter.inner:
        return None
    lengths = {scatter.count, scatter.positions, *(facts[scatter.updates].shape or ())[:1]}
    return indexing.fill_value(facts, scatter.updates) if len(lengths) == 1 else None


def with_reset(facts: Facts, scatter: RowScatter) -> RowScatter:
    """Takes in an earlier scatter of one value, which is how `include_self=False` is exported."""
    first = as_row_scatter(facts, scatter.data, any_axis=True)
    if first is None or first.reduction not in ("none", "max", "min"):
        return scatter
    fill = indexing.fill_value(facts, first.updates)
    if fill is None or not same_index(facts, first.index, scatter.index):
        return scatter
    if not _spread_alike(facts, first, scatter):
        return scatter
    # The legacy exporter's first step applies the least update, which the second always outdoes.
    redundant = first.reduction == scatter.reduction and _is_extreme_of(facts, fill, scatter)
    return replace(scatter, data=first.data, reset=None if redundant else (first.reduction, fill))


def _spread_alike(facts: Facts, a: RowScatter, b: RowScatter) -> bool:
    if a.inner is None or b.inner is None:
        return a.inner is b.inner and a.positions == b.positions
    spaces = {facts[each.node.inputs[1]].shape for each in (a, b)}
    return a.inner.shape == b.inner.shape and len(spaces) == 1


def _is_extreme_of(facts: Facts, fill: Operand, scatter: RowScatter) -> bool:
    if not isinstance(fill, ir.Value):
        return False
    fill = indexing.argument_of_full(facts, fill) or fill
    opposite = {"max": "ReduceMin", "min": "ReduceMax"}.get(scatter.reduction, "none")
    node = made_by(indexing.without_views(fill), opposite)
    return node is not None and node.inputs[0] is scatter.updates
