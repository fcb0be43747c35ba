"""A scatter of whole rows in standard ops that move rows, and that loses no update.

Stock's ScatterElements works element by element, and its ScatterND races on a repeated index. So
the positions are sorted by row and cut into runs of one length, and a Gather and a reduction make
one update of each run. A row's first run then goes through ScatterND, where no index repeats. The
length is a little above the mean, which leaves few later runs for ScatterElements.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.editing import spreading
from ortweld.rewriter.editing.editor import Editor

REDUCERS = {"add": ("ReduceSum", -0.0), "max": ("ReduceMax", -np.inf), "min": ("ReduceMin", np.inf)}
"""Each reduction's op, and the value that it ignores."""
_END = 2**62


@dataclass(frozen=True)
class Runs:
    """Each row's first run, and then the later ones."""

    members: ir.Value
    """[runs, length]: positions counted from 1, and 0 where a run is short."""
    first_rows: ir.Value
    later_rows: ir.Value


def cut_into_runs(editor: Editor, anchor: ir.Node, index: ir.Value, data: ir.Value) -> Runs:
    """For a vector of int64 rows of `data`. A bad one fails the run."""
    add = partial(editor.add, anchor)
    zero, one = editor.scalar(0), editor.scalar(1)

    def count_to(limit: ir.Value) -> ir.Value:
        return add("Range", zero, add("Squeeze", limit), one)

    def places_of(flags: ir.Value) -> ir.Value:
        return add("Reshape", add("NonZero", flags), [-1])

    rows, size = add("Gather", add("Shape", data), [0]), add("Shape", index)
    counts = spreading.counted(editor, anchor, index, rows)
    ends = add("CumSum", counts, zero)
    starts = add("Sub", ends, counts)
    keys = spreading.wrapped(editor, anchor, index, rows)
    sort = editor.insert(anchor, "TopK", [keys, size], {"largest": 0}, outputs=2)
    editor.facts.infer(sort)
    keys, order = sort.outputs

    length = add("Add", add("Div", size, add("Max", rows, [1])), [2])
    ranks = add("Sub", count_to(size), add("Gather", starts, keys))
    begins_a_run = add("Equal", add("Mod", ranks, length), zero)
    later = places_of(add("And", begins_a_run, add("Greater", ranks, zero)))
    first_rows, later_rows = places_of(counts), add("Gather", keys, later)

    begins = add("Concat", add("Gather", starts, first_rows), later, axis=0)
    stops = add("Gather", ends, add("Concat", first_rows, later_rows, axis=0))
    grid = add("Add", add("Unsqueeze", begins, [1]), count_to(length))
    slots = add("Where", add("Less", grid, add("Unsqueeze", stops, [1])), grid, size)
    members = add("Gather", add("Concat", add("Add", order, one), [0], axis=0), slots)
    return Runs(members, first_rows, later_rows)


def by_runs(
    editor: Editor, anchor: ir.Node, data: ir.Value, runs: Runs, updates: ir.Value, reduction: str
) -> ir.Value:
    add, fact = partial(editor.add, anchor), editor.facts[data]
    reducer, ignored = REDUCERS[reduction]
    padding = spreading.filled(editor, anchor, ignored, fact.dtype, _one_row(editor, anchor, data))
    grouped = add("Gather", add("Concat", padding, updates, axis=0), runs.members)
    totals, cut = add(reducer, grouped, [1], keepdims=0), add("Shape", runs.first_rows)
    firsts, others = add("Slice", totals, [0], cut), add("Slice", totals, cut, [_END])
    column = add("Unsqueeze", runs.first_rows, [1])
    start = add("ScatterND", data, column, firsts, reduction=reduction)
    editor.facts[start] = fact.type_and_shape
    return by_elements(editor, anchor, start, runs.later_rows, others, reduction)


def by_elements(
    editor: Editor,
    anchor: ir.Node,
    data: ir.Value,
    index: ir.Value,
    updates: ir.Value,
    reduction: str,
) -> ir.Value:
    column = spreading.as_column(editor, anchor, index, editor.facts[data].rank or 0)
    indices = editor.add(anchor, "Expand", column, _one_row(editor, anchor, data))
    return editor.add(anchor, "ScatterElements", data, indices, updates, reduction=reduction)


def _one_row(editor: Editor, anchor: ir.Node, data: ir.Value) -> ir.Value:
    row = spreading.row_shape(editor, anchor, data, editor.facts[data].rank or 0)
    return editor.add(anchor, "Concat", [1], row, axis=0)
