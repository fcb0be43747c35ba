"""Recognizes a scatter's sum that is divided by its own count."""

from dataclasses import dataclass

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import made_by, op_of, operands, optional_input
from ortweld.rewriter.analysis.row_scatters import Reach, RowScatter, as_row_scatter, same_index
from ortweld.rewriter.narrow_types import FLOATS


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
