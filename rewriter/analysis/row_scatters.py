"""Recognizes scatters that move whole rows: `out[index[e]] = reduce(out[index[e]], updates[e])`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld import _native
from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, operands

REDUCIBLE_TYPES = frozenset(
    {ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64}
    | {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
)
SCATTER_OPS = ("ScatterElements", "ScatterND")

Operand = ir.Value | NDArray[Any]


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
    updates: ir.Value
    reset: tuple[str, Operand] | None = None
    """The reduction and value that rows with updates take first."""


def same_index(facts: Facts, a: Operand, b: Operand) -> bool:
    if a is b:
        return True
    x, y = (v if isinstance(v, np.ndarray) else facts[v].constant for v in (a, b))
    return x is not None and y is not None and np.array_equal(np.ravel(x), np.ravel(y))


def as_row_scatter(facts: Facts, value: ir.Value) -> RowScatter | None:
    node = made_by(value, *SCATTER_OPS)
    shape = facts[value].shape
    if node is None or not shape or len(shape) > _native.MAX_SCATTER_RANK:
        return None
    data, indices, updates = operands(node)
    space = facts[indices].shape
    if space is None or facts[value].dtype not in REDUCIBLE_TYPES:
        return None
    index: Operand = indices
    if node.op_type == "ScatterND":
        if space[1:] != (1,):
            return None
        count = space[0]
    else:
        spread = indexing.as_broadcast(facts, indices)
        if len(shape) == 1 and isinstance(spread.source, np.ndarray):
            spread = indexing.Broadcast(indices)
        index, sizes = spread.source, spread.source_shape(facts)
        along_rows = attribute(node, "axis", 0) in (0, -len(shape))
        if not along_rows or space[1:] != shape[1:] or len(space) != len(shape):
            return None
        if sizes is None or not indexing.varies_only_along(sizes, 0, len(shape)):
            return None
        count = dims.product(sizes)
        uncropped = indexing.without_crop(facts, updates, indices)
        if uncropped is not updates and not _is_within(facts[uncropped].shape, space):
            return None  # the general kernel checks the crop at run time
        updates = uncropped
    if (facts[updates].shape or ())[1:] != shape[1:] or facts[updates].rank != len(shape):
        return None
    if isinstance(index, ir.Value):
        index = indexing.without_views(index)
    return RowScatter(
        node, attribute(node, "reduction", "none"), shape, data, index, count, updates
    )


def _is_within(shape: dims.Shape | None, space: dims.Shape) -> bool:
    """Whether `space` was broadcast from `shape`, so that cropping to it takes nothing away."""
    if shape is None or len(shape) != len(space):
        return False
    return all(dims.parts_of(a) <= dims.parts_of(b) for a, b in zip(shape, space, strict=True))


def with_reset(facts: Facts, scatter: RowScatter) -> RowScatter:
    """Takes in an earlier scatter of one value, which is how `include_self=False` is exported."""
    first = as_row_scatter(facts, scatter.data)
    if first is None or first.reduction not in ("none", "max", "min"):
        return scatter
    fill = indexing.fill_value(facts, first.updates)
    if fill is None or not same_index(facts, first.index, scatter.index):
        return scatter
    # The legacy exporter's first step applies the least update, which the second always outdoes.
    redundant = first.reduction == scatter.reduction and _is_extreme_of(facts, fill, scatter)
    return replace(scatter, data=first.data, reset=None if redundant else (first.reduction, fill))


def _is_extreme_of(facts: Facts, fill: Operand, scatter: RowScatter) -> bool:
    if not isinstance(fill, ir.Value):
        return False
    if node := made_by(fill, "Add"):
        rest = [value for value in operands(node) if not indexing.is_filled_with(facts, value, 0)]
        fill = rest[0] if len(rest) == 1 else fill
    opposite = {"max": "ReduceMin", "min": "ReduceMax"}.get(scatter.reduction, "none")
    node = made_by(indexing.without_views(fill), opposite)
    return node is not None and node.inputs[0] is scatter.updates
