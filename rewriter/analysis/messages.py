"""Recognizes how a row scatter's updates are made, and a sum that is divided by its own count."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import made_by, op_of, operands, optional_input
from ortweld.rewriter.analysis.row_scatters import (
    Operand,
    Reach,
    RowScatter,
    as_row_scatter,
    same_index,
)
from ortweld.rewriter.narrow_types import FLOATS

ACTIVATIONS = {"Relu": "relu", "LeakyRelu": "leaky_relu"}


@dataclass(frozen=True)
class Message:
    source: Operand
    source_index: ir.Value | None = None
    combine: str | None = None
    operand: ir.Value | None = None
    activation: ir.Node | None = None
    is_fill: bool = False
    """The source is one value, which every element of every message has."""


@dataclass(frozen=True)
class Mean:
    total: RowScatter
    counts_indices: bool
    """The count is of the index as it is, which the sum may broadcast."""


def match_mean(facts: Facts, node: ir.Node) -> Mean | None:
    """`sum / max(count, 1)`. A candidate divides a sum of rows by what is clamped from below."""
    result, (total, divisor) = facts[node.outputs[0]], operands(node)
    scatter = as_row_scatter(facts, total)
    if scatter is None or scatter.reduction != "add" or result.dtype not in FLOATS:
        return None
    if expand := made_by(divisor, "Expand"):
        divisor = operands(expand)[0]
    count = _at_least_one(facts, indexing.without_views(divisor))
    if count is None:
        return None
    counter = as_row_scatter(facts, indexing.without_views(count))
    if counter is None or counter.reduction != "add":
        raise Declined("it does not divide by a count that a scatter makes")
    others = (n for n in total.consumers() if n is not node and op_of(n) != "Shape")
    require(not total.is_graph_output() and not any(others), "the sum is needed as well")
    require(
        indexing.varies_only_along(facts[divisor].shape, 0, len(scatter.shape))
        and result.shape == scatter.shape
        and dims.product(counter.shape) == counter.shape[0] == scatter.shape[0],
        "there is not provably one count for each row",
    )
    require(same_index(facts, counter.index, scatter.index), "it counts another index")
    require(
        indexing.is_filled_with(facts, counter.data, 0)
        and indexing.is_filled_with(facts, counter.updates, 1),
        "its count does not add ones to zeros",
    )
    if counter.positions == scatter.positions:
        return Mean(scatter, counts_indices=False)
    require(
        counter.reach is Reach.NOTHING and scatter.reach is Reach.UPDATES,
        "its sum and its count may expand the index to different lengths",
    )
    return Mean(scatter, counts_indices=True)


def _at_least_one(facts: Facts, value: ir.Value) -> ir.Value | None:
    node = made_by(value, "Max", "Clip")
    if node is None or len(operands(node)) != 2 or optional_input(node, 1) is None:
        return None
    a, b = operands(node)
    for count, floor in [(a, b), (b, a)] if node.op_type == "Max" else [(a, b)]:
        if facts[floor].is_single and indexing.is_filled_with(facts, floor, 1):
            return count
    return None


def match_message(facts: Facts, scatter: RowScatter) -> Message:
    """As much of the updates' making as the kernel can do itself."""
    updates = scatter.updates
    fill = indexing.fill_value(facts, updates)
    lengths = {scatter.count, scatter.positions, *(facts[updates].shape or ())[:1]}
    if fill is not None and len(lengths) == 1:
        return Message(fill, is_fill=True)
    if facts[updates].dtype not in FLOATS:
        return _match_source(facts, updates)
    activation = made_by(updates, *ACTIVATIONS)
    if activation is not None and not _is_needed_anyway(updates):
        return replace(
            _match_combination(facts, operands(activation)[0], scatter), activation=activation
        )
    return _match_combination(facts, updates, scatter)


def _match_combination(facts: Facts, value: ir.Value, scatter: RowScatter) -> Message:
    node = made_by(value, "Mul", "Add")
    if node is None or _is_needed_anyway(value):
        return _match_source(facts, value)
    a, b = operands(node)
    fits = [
        replace(_match_source(facts, source), combine=node.op_type.lower(), operand=operand)
        for source, operand in ((a, b), (b, a))
        if facts[source].rank == len(scatter.shape)
        and (facts[source].shape or ())[1:] == scatter.shape[1:]
        and _is_per_head(facts[operand].nominal_shape, scatter.shape)
    ]
    return max(fits, key=lambda message: message.source_index is not None, default=Message(value))


def _match_source(facts: Facts, value: ir.Value) -> Message:
    source, index = indexing.as_row_gather(facts, value) or (value, None)
    return Message(source, index)


def _is_needed_anyway(value: ir.Value) -> bool:
    """Whether it stays whatever scatters do, so that reading it is cheaper than making it again."""
    readers = {op_of(node) for node in value.consumers()} - {"Shape", "ReduceMin"}
    # The legacy exporter's crop stands for its scatter.
    readers = {"ScatterElements" if op == "Slice" else op for op in readers}
    return value.is_graph_output() or len(readers) > 1


def _is_per_head(operand: dims.Shape | None, rows: dims.Shape) -> bool:
    """Whether it spans a row's leading dimensions, if any, and is 1 in the rest."""
    if operand is None or len(operand) > len(rows):
        return False
    sizes = [*(1,) * (len(rows) - len(operand)), *operand][1:]
    while sizes and sizes[-1] == 1:
        sizes.pop()
    return tuple(sizes) == rows[1 : 1 + len(sizes)]
