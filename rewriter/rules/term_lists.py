"""The exporters' spellings of a tensor product's lists of terms become what one kernel can hold.

    Transpose(GatherND(Transpose(x), c))   ->   Gather<axis=1>(x, c)
    GatherND(x, grid of i[E,1] and c)      ->   Gather<axis=1>(GatherND(x, i), c)
    ScatterElements<add>(zeros, c, u)      ->   Concat of ReduceSum(Gather<axis=1>(u, where c is k))
    ScatterND<add>(x, grid of i and c, u)  ->   ScatterND<add>(x, i, that Concat)

`c` is a constant. The third is also spelled as a ScatterND between Transposes.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import dims, indexing, rowwise
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, is_read_once, made_by, operands
from ortweld.rewriter.analysis.inner_axes import inner_axis
from ortweld.rewriter.analysis.sparse import MAX_TERMS
from ortweld.rewriter.analysis.term_lists import (
    constant_entries,
    has_graph_rows,
    has_vectors_beside,
)
from ortweld.rewriter.editing import spreading
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.transposes import transposed
from ortweld.rewriter.rules.rule import Finding, each

_GATHERS = "it gathers a list of terms along a short axis"
_SUMS = "it adds up a list of terms along a short axis"
# Each entry of the axis takes two nodes.
_MAX_SUMS = 32


@dataclass(frozen=True)
class _Sum:
    """The k-th term along an axis is added to entry `entries[k]`, of so many zeros."""

    axis: int
    entries: NDArray[np.int64]
    length: int


def _is_candidate(editor: Editor, value: ir.Value) -> bool:
    runs = editor.options.runs("fuse") and editor.options.runs("message-passing")
    return runs and has_graph_rows(editor.facts, editor.sizes, value)


def _adds(node: ir.Node) -> bool:
    return bool(attribute(node, "reduction", "none") == "add")


def _column_entries(facts: Facts, node: ir.Node) -> NDArray[np.int64] | None:
    """For a GatherND or a ScatterND of whole rows."""
    data, index = operands(node)[:2]
    is_column = (facts[index].shape or ())[1:] == (1,) and not attribute(node, "batch_dims", 0)
    shape = facts[data].shape
    return constant_entries(facts, index, shape[0]) if is_column and shape else None


def _match_between_transposes(editor: Editor, after: ir.Node) -> Finding | None:
    facts, result = editor.facts, after.outputs[0]
    node, order = (
        made_by(after.inputs[0], "GatherND", "ScatterND"),
        indexing.permutation(facts, after),
    )
    if not (node and order and order[0] and _is_candidate(editor, result)):
        return None
    entries, data = _column_entries(facts, node), operands(node)[0]
    before, axis = made_by(data, "Transpose"), order.index(0)
    if entries is None or not is_read_once(node.outputs[0]):
        return None

    def gather() -> None:
        table = transposed(editor, after, data, order)
        editor.replace_node(after, _gathered(editor, after, table, axis, entries))

    if node.op_type == "GatherND":
        return Finding(node, _GATHERS, gather) if before else None
    start, updates = operands(before)[0] if before else data, operands(node)[2]
    if not (_adds(node) and indexing.is_filled_with(facts, start, 0)):
        return None
    if not _fits(facts[updates].shape, (len(entries), *(facts[data].shape or ())[1:]), order[0]):
        return None
    row = rowwise.fixed_row(facts[result])
    total, turned = _Sum(axis, entries, row[axis - 1]), made_by(updates, "Transpose")
    if not (turned and _gains(facts, total, row, operands(turned)[0])):
        return None

    def scatter() -> None:
        terms = transposed(editor, after, updates, order)
        editor.replace_node(after, _summed(editor, after, terms, total))

    return Finding(node, _SUMS, scatter)


def _fits(given: dims.Shape | None, expected: dims.Shape, axis: int) -> bool:
    """A ScatterND fails a run in which its updates have another size along this axis."""
    if given is None or len(given) != len(expected):
        return False
    is_related = not dims.names_of(given[axis]).isdisjoint(dims.names_of(expected[axis]))
    return is_related and all(given[k] == size for k, size in enumerate(expected) if k != axis)


def _match_elements(editor: Editor, node: ir.Node) -> Finding | None:
    facts, (data, indices, updates) = editor.facts, operands(node)
    axis = inner_axis(facts, node)
    if not (axis and _adds(node) and _is_candidate(editor, data)):
        return None
    line, shape = indexing.as_broadcast(facts, indices).source, facts[data].shape or ()
    if not (isinstance(line, ir.Value) and indexing.is_filled_with(facts, data, 0)):
        return None
    entries = constant_entries(facts, line, shape[axis])
    if entries is None or not indexing.varies_only_along(facts[line].shape, axis, len(shape)):
        return None
    expected = (*shape[:axis], len(entries), *shape[axis + 1 :])
    if facts[updates].shape != facts[indices].shape or not _fits(facts[updates].shape, expected, 0):
        return None
    row = rowwise.fixed_row(facts[data])
    total = _Sum(axis, entries, row[axis - 1])
    if not (_is_spelled_out(total, row) and _gains(facts, total, row, updates)):
        return None

    def rewrite() -> None:
        editor.replace_node(node, _summed(editor, node, updates, total))

    return Finding(node, _SUMS, rewrite)


def _as_grid(facts: Facts, node: ir.Node) -> tuple[ir.Value, NDArray[np.int64]] | None:
    """(rows [E,1], entries) for the indices of `x[rows[:, None], entries[None, :]]`."""
    data, indices = operands(node)[:2]
    concat, shape = made_by(indices, "Concat"), facts[data].shape or ()
    if concat is None or len(concat.inputs) != 2 or attribute(concat, "axis") not in (-1, 2):
        return None
    expands = [_expand_before_last_axis(facts, value) for value in operands(concat)]
    if not (expands[0] and expands[1]) or attribute(node, "batch_dims", 0):
        return None
    (rows, sizes), (line, other_sizes) = operands(expands[0]), operands(expands[1])
    entries, column = constant_entries(facts, line, shape[1]), facts[rows].shape or ()
    if entries is None or column[1:] != (1,) or facts[line].shape not in _lines(len(entries)):
        return None
    space = (column[0], len(entries))
    return (rows, entries) if sizes is other_sizes and _is_broadcast(facts, sizes, space) else None


def _lines(count: int) -> tuple[dims.Shape, dims.Shape]:
    return (count,), (1, count)


def _expand_before_last_axis(facts: Facts, value: ir.Value) -> ir.Node | None:
    view, shape = made_by(value, "Unsqueeze"), facts[value].shape or ()
    expand = view and made_by(view.inputs[0], "Expand")
    return expand if expand and shape == (*(facts[expand.outputs[0]].shape or ()), 1) else None


def _is_broadcast(facts: Facts, sizes: ir.Value, space: dims.Shape) -> bool:
    """Whether these are the sizes of a grid, or the greater ones of its column's and its line's."""
    if greater := made_by(sizes, "Max"):
        given = {facts[each].contents for each in operands(greater)}
        return given == {(space[0], 1), (1, space[1])}
    return facts[sizes].contents == space


def _match_grid(editor: Editor, node: ir.Node) -> Finding | None:
    facts, data = editor.facts, operands(node)[0]
    grid = _as_grid(facts, node) if _is_candidate(editor, data) else None
    if grid is None:
        return None
    (rows, entries), row = grid, rowwise.fixed_row(facts[data])
    # Whole rows are moved, so the list should not leave most of them out.
    if len(entries) < row[0] or not has_vectors_beside(row, 1):
        return None

    def gather() -> None:
        whole = editor.add(node, "GatherND", data, rows)
        editor.replace_node(node, _gathered(editor, node, whole, 1, entries))

    if node.op_type == "GatherND":
        return Finding(node, _GATHERS, gather)
    updates, count = operands(node)[2], rowwise.length_of(facts[rows])
    if expand := made_by(updates, "Expand"):
        updates = operands(expand)[0]
    length, *others = facts[updates].shape or (0,)
    has_all_rows = count == length or count in dims.parts_of(length)
    if not (_adds(node) and has_all_rows and others == [len(entries), *row[1:]]):
        return None

    def scatter() -> None:
        sums = _summed(editor, node, updates, _Sum(1, entries, row[0]))
        editor.replace_node(node, editor.add(node, "ScatterND", data, rows, sums, reduction="add"))

    return Finding(node, _SUMS, scatter)


def _gathered(
    editor: Editor, anchor: ir.Node, table: ir.Value, axis: int, entries: NDArray[np.int64]
) -> ir.Value:
    return editor.add(anchor, "Gather", table, editor.constant(entries), axis=axis)


def _is_spelled_out(total: _Sum, row: rowwise.Row) -> bool:
    sizes = list(row)
    sizes[total.axis - 1] = len(total.entries)
    is_short = len(total.entries) <= MAX_TERMS and total.length <= _MAX_SUMS
    return is_short and rowwise.as_row(tuple(sizes)) is not None


def _inner_sum(facts: Facts, terms: ir.Value, axis: int) -> ir.Node | None:
    """The ReduceSum that makes each term, if it can just as well add up several."""
    node = made_by(terms, "ReduceSum")
    if node is None or not is_read_once(terms) or not attribute(node, "keepdims", 1):
        return None
    axes = rowwise.reduced_axes(facts, node)
    has_row = rowwise.row_of(facts[node.inputs[0]]) is not None
    return node if axes and has_row and {0, axis}.isdisjoint(axes) else None


def _gains(facts: Facts, total: _Sum, row: rowwise.Row, terms: ir.Value) -> bool:
    """Whether it adds whole vectors."""
    if inner := _inner_sum(facts, terms, total.axis):
        row = rowwise.fixed_row(facts[inner.inputs[0]])
    return has_vectors_beside(row, total.axis)


def _summed(editor: Editor, anchor: ir.Node, terms: ir.Value, total: _Sum) -> ir.Value:
    facts, axis = editor.facts, total.axis
    if not _is_spelled_out(total, rowwise.fixed_row(facts[terms])):
        return _scattered(editor, anchor, terms, total)
    axes = [axis]
    if inner := _inner_sum(facts, terms, axis):
        terms, axes = operands(inner)[0], sorted([axis, *rowwise.reduced_axes(facts, inner)])
    present = np.unique(total.entries)
    groups = (np.flatnonzero(total.entries == entry) for entry in present)
    gathered = map(partial(_gathered, editor, anchor, terms, axis), groups)
    sums = [editor.add_on_axes(anchor, "ReduceSum", group, axes) for group in gathered]
    # Each sum takes the zeros before it, and the last also those after it.
    rank = facts[terms].rank or 0
    pads = np.zeros((len(sums), 2 * rank), np.int64)
    pads[:, axis] = np.diff(present, prepend=-1) - 1
    pads[-1, rank + axis] = total.length - 1 - present[-1]
    pairs = zip(sums, pads.tolist(), strict=True)
    parts = [editor.add(anchor, "Pad", each, pad) if any(pad) else each for each, pad in pairs]
    return editor.add(anchor, "Concat", *parts, axis=axis)


def _scattered(editor: Editor, anchor: ir.Node, terms: ir.Value, total: _Sum) -> ir.Value:
    """A longer list is left to a scatter along its axis."""
    add, fact = partial(editor.add, anchor), editor.facts[terms]
    row, line = list(rowwise.fixed_row(fact)), [1] * (fact.rank or 0)
    row[total.axis - 1], line[total.axis] = total.length, -1
    sizes = add("Shape", terms)
    shape = add("Concat", add("Gather", sizes, [0]), row, axis=0)
    zeros = spreading.filled(editor, anchor, 0, fact.dtype, shape)
    index = add("Expand", editor.constant(total.entries.reshape(line)), sizes)
    return add("ScatterElements", zeros, index, terms, axis=total.axis, reduction="add")


between_transposes = each("Transpose", match=_match_between_transposes)
grids = each("GatherND", "ScatterND", match=_match_grid)
sums = each("ScatterElements", match=_match_elements)
