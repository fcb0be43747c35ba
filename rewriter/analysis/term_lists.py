"""Recognizes tensor products that list their terms, as `x[:, first] * y[:, second] * coefficients`.

Each factor is gathered by a constant, along a short axis of a graph's rows.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import dims, indexing, rowwise
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graph_sizes import GraphSizes
from ortweld.rewriter.analysis.graphs import op_of, operands
from ortweld.rewriter.analysis.inner_axes import inner_axis
from ortweld.rewriter.analysis.sparse import LEAST_LANES, MAX_TERMS
from ortweld.rewriter.narrow_types import WIDE_FLOATS

_MAX_INSPECTED = 1 << 16


@dataclass(frozen=True)
class TermList:
    """A Gather that a kernel does by naming the entries, and so at no cost."""

    axis: int
    entries: tuple[int, ...]


def constant_entries(facts: Facts, index: ir.Value, length: dims.Dim) -> NDArray[np.int64] | None:
    """Its elements, counted from the front, if all are known to lie on an axis of this length."""
    fact = facts[indexing.without_views(index)]
    if fact.integers:
        entries = np.array(fact.integers, np.int64)
    elif fact.constant is not None and 0 < fact.constant.size <= _MAX_INSPECTED:
        entries = fact.constant.numpy().ravel().astype(np.int64)
    else:
        return None
    if not isinstance(length, int) or entries.min() < -length or entries.max() >= length:
        return None
    return entries % length


def has_graph_rows(facts: Facts, sizes: GraphSizes, value: ir.Value) -> bool:
    """Whether it has floats, and a fixed size on each axis after that of the nodes or edges."""
    fact, shape = facts[value], facts[value].shape or ()
    if fact.dtype not in WIDE_FLOATS or fact.foldable or len(shape) < 2:
        return False
    is_fixed = all(isinstance(size, int) and size > 0 for size in shape[1:])
    return is_fixed and sizes.is_of_graph(shape[0])


def has_vectors_beside(row: rowwise.Row, axis: int) -> bool:
    return any(size >= LEAST_LANES for k, size in enumerate(row, 1) if k != axis)


def as_term_list(facts: Facts, sizes: GraphSizes, node: ir.Node) -> TermList | None:
    if op_of(node) != "Gather" or not (axis := inner_axis(facts, node)):
        return None
    table, index = operands(node)
    source, result = rowwise.row_of(facts[table]), rowwise.row_of(facts[node.outputs[0]])
    if not (source and result and facts[index].rank == 1 and has_graph_rows(facts, sizes, table)):
        return None
    entries = constant_entries(facts, index, source[axis - 1])
    if entries is None or not 1 < len(entries) <= MAX_TERMS:
        return None
    # Single elements are worth naming only if that keeps their copies out of memory.
    gains = has_vectors_beside(source, axis) or math.prod(result) > math.prod(source)
    return TermList(axis, tuple(entries.tolist())) if gains else None
