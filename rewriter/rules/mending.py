"""Makes a node that analysis/exporter_bugs.py found compute what the model's source did.

It writes standard ops, in the spelling that the rules then fuse.
"""

from contextlib import suppress
from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.exporter_bugs import Bug, Kind
from ortweld.rewriter.analysis.row_scatters import as_row_scatter
from ortweld.rewriter.analysis.shape_rules import slice_bounds
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.spreading import as_column, filled, row_shape
from ortweld.rewriter.rules import standard_scatter


def mend(editor: Editor, bug: Bug) -> str:
    """Says what has changed."""
    return _MENDERS[bug.kind](editor, bug)


def _set_reduction(node: ir.Node, reduction: str) -> None:
    node.attributes.add(ir.AttrString("reduction", reduction))


def _mend_sum(editor: Editor, bug: Bug) -> str:
    """PyTorch adds each update to the data, so the zeros and the Add go."""
    node = bug.node
    (total,) = node.outputs[0].consumers()
    base = graphs.operands(total)[0]
    _spare_the_first_slice(editor, node, base)
    attributes = {**node.attributes, "reduction": "add"}
    result = editor.add(total, node.op_type, base, *graphs.operands(node)[1:], **attributes)
    _take_name(result, node)
    editor.replace(total.outputs, [result])
    _avoid_races(editor, result)
    return "it now adds repeated indices"


def _spare_the_first_slice(editor: Editor, node: ir.Node, base: ir.Value) -> None:
    """`index_add` expands its updates to `base[:1]`, whose length nothing shows to be 1."""
    expand = graphs.made_by(node.inputs[2], "Expand")
    shape = expand and graphs.made_by(expand.inputs[1], "Shape")
    piece = shape and graphs.made_by(shape.inputs[0], "Slice")
    if expand is None or piece is None or piece.inputs[0] is not base:
        return
    bounds = slice_bounds([editor.facts[value] for value in piece.inputs]) or ()
    rank = editor.facts[base].rank
    if rank and graphs.attribute(node, "axis", 0) == 0 and (0, 0, 1, 1) in bounds:
        row = row_shape(editor, expand, base, rank)
        editor.set_input(expand, 1, editor.add(expand, "Concat", [1], row, axis=0))


def _mend_scatter_nd(editor: Editor, bug: Bug) -> str:
    _set_reduction(bug.node, "add")
    _avoid_races(editor, bug.node.outputs[0])
    return "it now adds repeated indices"


def _avoid_races(editor: Editor, total: ir.Value) -> None:
    """Stock's ScatterND loses sums on several threads. Usually the scatter rule sees to that."""
    node = graphs.made_by(total, "ScatterND")
    if node is not None and not editor.options.runs("scatter"):
        with suppress(Declined):
            standard_scatter.respell_unsorted(editor, node)


def _take_name(result: ir.Value, node: ir.Node) -> None:
    """The metadata stays behind, as it is the evidence of the bug."""
    made = graphs.producer_of(result)
    if node.name:
        made.name, node.name = node.name, made.name


def _mend_extreme(editor: Editor, bug: Bug) -> str:
    first, dtype = bug.first, editor.facts[bug.node.outputs[0]].dtype
    assert first is not None
    is_max = bug.kind is not Kind.MIN
    if dtype.is_floating_point():
        start = -np.inf if is_max else np.inf
    else:
        start = int(dtype.min if is_max else dtype.max)
    shape = editor.add(first, "Shape", graphs.operands(first)[1])
    editor.set_input(first, 2, filled(editor, first, start, dtype, shape))
    _set_reduction(first, "none")
    return f"its {'maximum' if is_max else 'minimum'} no longer starts from 0"


def _mend_empty_bag(editor: Editor, bug: Bug) -> str:
    reducer = bug.first
    assert reducer is not None
    add, (rows, *axes) = partial(editor.add, reducer), graphs.operands(reducer)
    gather = graphs.made_by(rows, "Gather")
    bag = gather and graphs.made_by(gather.inputs[1], "Slice")
    assert bag is not None
    largest = add("ReduceMax", rows, *axes, **reducer.attributes)
    zeros = filled(editor, reducer, 0, editor.facts[rows].dtype, add("Shape", largest))
    is_empty = add("Reshape", add("Equal", *graphs.operands(bag)[1:3]), [])
    editor.replace(reducer.outputs, [add("Where", is_empty, zeros, largest)])
    return "an empty bag now gives zeros"


def _mend_mean(editor: Editor, bug: Bug) -> str:
    node, add = bug.node, partial(editor.add, bug.node)
    data, indices, updates = graphs.operands(node)
    dtype, axis = editor.facts[data].dtype, graphs.attribute(node, "axis", 0)
    total = add("ScatterElements", data, indices, updates, axis=axis, reduction="add")
    _take_name(total, node)
    count = _count(editor, node, start=int(bug.counts_data))
    if dtype.is_integer():
        total = add("Sub", total, add("Mod", total, count))  # PyTorch rounds down
    editor.replace(node.outputs, [add("Div", total, count)])
    return f"it now takes the mean, with include_self={bug.counts_data}"


def _count(editor: Editor, node: ir.Node, start: int) -> ir.Value:
    """How many terms each element of a scatter's result has, and at least 1."""
    add, (data, indices, _) = partial(editor.add, node), graphs.operands(node)
    dtype, axis = editor.facts[data].dtype, graphs.attribute(node, "axis", 0)
    shape, rows = add("Shape", data), as_row_scatter(editor.facts, node.outputs[0])
    if rows is not None:
        # One count serves a whole row.
        indices = add("Reshape", editor.value(rows.index), [-1])
        if rows.count != rows.positions:
            length = add("Gather", add("Shape", graphs.operands(node)[1]), [0])
            indices = add("Expand", indices, length)
        shape, axis = add("Gather", shape, [0]), 0
    ones = filled(editor, node, 1, dtype, add("Shape", indices))
    starts = filled(editor, node, start, dtype, shape)
    count = add("ScatterElements", starts, indices, ones, axis=axis, reduction="add")
    if not start:
        count = add("Max", count, editor.scalar(1, dtype))
    return count if rows is None else as_column(editor, node, count, len(rows.shape))


_MENDERS = {
    Kind.SUM: _mend_sum,
    Kind.SCATTER_ND: _mend_scatter_nd,
    Kind.MEAN: _mend_mean,
    Kind.EMPTY_BAG: _mend_empty_bag,
    **dict.fromkeys((Kind.MAX, Kind.MIN, Kind.SOFTMAX), _mend_extreme),
}
