"""Recognizes gathers and scatters of rows along an axis other than the first.

Gather<axis=1>(x[B,N,C], index[E])
GatherElements<axis=1>(x[B,N,C], Expand(index[B,E,1], [B,E,C]))
"""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, operands

# For shorter rows, numbering them takes longer than moving them.
_LEAST_WIDTH = 4


@dataclass(frozen=True)
class InnerIndex:
    """Its shapes have the axes before the one that it picks along, and then that one."""

    source: ir.Value | NDArray[Any]
    shape: dims.Shape
    stretched: dims.Shape
    """What the graph broadcasts it to."""

    @property
    def axis(self) -> int:
        return len(self.shape) - 1


def inner_axis(facts: Facts, node: ir.Node) -> int:
    """A Gather's, GatherElements' or ScatterElements' axis. It is 0 if that is not known."""
    axis, rank = attribute(node, "axis", 0), facts[node.inputs[0]].rank or 0
    return axis % rank if -rank <= axis < rank else 0


def of_gather(facts: Facts, node: ir.Node) -> InnerIndex:
    table, index = operands(node)
    axis, shape = inner_axis(facts, node), facts[table].shape or ()
    if node.op_type == "GatherElements":
        return of_elements(facts, node, shape[:axis])
    _require_rows(shape[axis + 1 :])
    entries = facts[index].shape
    if entries is None or len(entries) != 1:
        raise Declined("its index is no vector")
    return InnerIndex(index, (1,) * axis + entries, shape[:axis] + entries)


def of_elements(facts: Facts, node: ir.Node, others: dims.Shape) -> InnerIndex:
    """`others` has the first sizes of the tensor that the index may be broadcast with."""
    data, indices = operands(node)[:2]
    axis, shape, space = (
        inner_axis(facts, node),
        facts[data].shape or (),
        facts[indices].shape or (),
    )
    _require_rows(shape[axis + 1 :])
    # A kernel numbers rows right even if the index has fewer entries along the first axis.
    spans_rows = (space[1:axis], space[axis + 1 :]) == (shape[1:axis], shape[axis + 1 :])
    require(spans_rows and len(space) == len(shape), "its index does not provably span whole rows")
    spread = indexing.as_broadcast(facts, indices)
    given = spread.source_shape(facts)
    if given is None or dims.product(given[axis + 1 - len(shape) :]) != 1:
        raise Declined("its index is not provably the same across each row")
    own = ((1,) * (len(shape) - len(given)) + given)[: axis + 1]
    stretched = list(own)
    for k in (k for k, size in enumerate(own) if size != space[k]):
        is_known = (
            k < len(others) and facts.unknowns.broadcast_sizes([own[k], others[k]]) == space[k]
        )
        require(is_known, "the size that its index is expanded to is unknown")
        stretched[k] = others[k]
    return InnerIndex(spread.source, own, tuple(stretched))


def _require_rows(row: dims.Shape) -> None:
    width = dims.product(row)
    require(not isinstance(width, int) or width >= _LEAST_WIDTH, "its rows are too short")
