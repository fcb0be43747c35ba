"""The pieces of standard ONNX that the scatter family's inputs and definitions are made of."""

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import indexing
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import operands
from ortweld.rewriter.analysis.inner_axes import InnerIndex
from ortweld.rewriter.analysis.row_scatters import Operand, Reach, RowScatter
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.narrow_types import FLOATS


def unexpanded(editor: Editor, value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """(source, shape) such that `value` is `Expand(source, shape)`; no shape if it is whole."""
    spread = indexing.as_broadcast(editor.facts, value)
    if spread.shape is None:
        return value, None
    return editor.value(spread.source), editor.value(spread.shape)


def wrapped(editor: Editor, anchor: ir.Node, index: ir.Value, length: ir.Value) -> ir.Value:
    """An int64 index whose negative entries count from the end of so long an axis."""
    add = partial(editor.add, anchor)
    return add("Where", add("Less", index, editor.scalar(0)), add("Add", index, length), index)


def expanded(editor: Editor, anchor: ir.Node, source: ir.Value, shape: ir.Value | None) -> ir.Value:
    return source if shape is None else editor.add(anchor, "Expand", source, shape)


def require_row_index(editor: Editor, anchor: ir.Node, scatter: RowScatter) -> None:
    """Declines unless `row_index` can be made."""
    sizes = SizeBuilder(editor, anchor, {operands(scatter.node)[1]})
    require(
        scatter.reach is not Reach.OTHER_SIZE or sizes.can_build([scatter.positions]),
        "the length that its index is expanded to is unknown",
    )


def row_index(editor: Editor, anchor: ir.Node, scatter: RowScatter) -> ir.Value:
    """The index for a kernel, which can broadcast it to the updates but to nothing else."""
    index = editor.value(scatter.index)
    if scatter.reach is not Reach.OTHER_SIZE:
        return index
    length = SizeBuilder(editor, anchor, {operands(scatter.node)[1]}).vector([scatter.positions])
    return editor.add(anchor, "Expand", editor.add(anchor, "Reshape", index, [-1]), length)


def as_column(editor: Editor, anchor: ir.Node, index: ir.Value, rank: int) -> ir.Value:
    return editor.add(anchor, "Reshape", index, [-1, *[1] * (rank - 1)])


def row_shape(editor: Editor, anchor: ir.Node, rows: ir.Value, rank: int) -> ir.Value:
    """The tensor's sizes after its first."""
    return editor.add(anchor, "Slice", editor.add(anchor, "Shape", rows), [1], [rank])


def spread_rows(
    editor: Editor, anchor: ir.Node, scatter: RowScatter, index: ir.Value, updates: ir.Value
) -> ir.Value:
    """What `row_index` gave, repeated along each row of the updates."""
    rank = len(scatter.shape)
    if scatter.reach is Reach.UPDATES:
        shape = editor.add(anchor, "Shape", updates)
    else:
        shape = editor.add(anchor, "Concat", [1], row_shape(editor, anchor, updates, rank), axis=0)
    return editor.add(anchor, "Expand", as_column(editor, anchor, index, rank), shape)


def spread_along(
    editor: Editor, anchor: ir.Node, inner: InnerIndex, like: ir.Value, rank: int
) -> ir.Value:
    """An index of an inner axis, stretched as a tensor is and repeated along each row."""
    add = partial(editor.add, anchor)
    keeps = [int(own == size) for own, size in zip(inner.shape, inner.stretched, strict=True)]
    keeps += [0] * (rank - len(keeps))
    taken = add("Mul", add("Shape", like), [1 - flag for flag in keeps])
    return add("Expand", editor.value(inner.source), add("Add", taken, keeps))


def filled_rows(
    editor: Editor,
    anchor: ir.Node,
    scatter: RowScatter,
    fill: Operand,
    start: ir.Value,
    index: ir.Value,
) -> ir.Value:
    """Updates that all have one value: a row like the start's for each entry of the index."""
    add = partial(editor.add, anchor)
    length = add("Shape", add("Reshape", index, [-1]))
    shape = add("Concat", length, row_shape(editor, anchor, start, len(scatter.shape)), axis=0)
    updates = add("Expand", add("Reshape", editor.value(fill), []), shape)
    editor.facts[updates] = editor.facts[scatter.updates].type_and_shape
    return updates


def gathered(editor: Editor, anchor: ir.Node, table: ir.Value, index: ir.Value) -> ir.Value:
    """Rows of the table. Gather would check the index even if they turn out to have no elements."""
    add = partial(editor.add, anchor)
    if indexing.has_filled_rows(editor.facts[table]):
        return add("Gather", table, add("Reshape", index, [-1]))
    column = editor.cast(anchor, as_column(editor, anchor, index, 2), ir.DataType.INT64)
    return add("GatherND", table, column)


def scattered(
    editor: Editor,
    anchor: ir.Node,
    scatter: RowScatter,
    start: ir.Value,
    index: ir.Value,
    updates: ir.Value,
) -> ir.Value:
    """The scatter with its reset, by the op that it had: stock's two differ greatly in speed."""
    add, op_type = partial(editor.add, anchor), scatter.node.op_type
    # There ScatterND reduces few types. Integers stay: it fails on them, where
    # ScatterElements is wrong before 1.30.
    if editor.facts[start].dtype in FLOATS - {ir.DataType.FLOAT} and editor.target.is_device:
        op_type = "ScatterElements"
    axis = {"axis": scatter.inner.axis} if scatter.inner else {}
    if scatter.inner:
        indices = spread_along(editor, anchor, scatter.inner, updates, len(scatter.shape))
    elif op_type == "ScatterND":
        indices = editor.cast(anchor, as_column(editor, anchor, index, 2), ir.DataType.INT64)
    else:
        indices = spread_rows(editor, anchor, scatter, index, updates)
    if scatter.reset is not None:
        how, fill = scatter.reset
        resets = add("Expand", add("Reshape", editor.value(fill), []), add("Shape", updates))
        start = add(op_type, start, indices, resets, reduction=how, **axis)
    result = add(op_type, start, indices, updates, reduction=scatter.reduction, **axis)
    editor.facts[result] = editor.facts[scatter.node.outputs[0]].type_and_shape
    return result


def averaged(
    editor: Editor, anchor: ir.Node, total: ir.Value, index: ir.Value, updates: ir.Value | None
) -> ir.Value:
    """Each row over how often the index holds it, once broadcast to the updates if given."""
    add, fact = partial(editor.add, anchor), editor.facts[total]
    index = add("Reshape", index, [-1])
    if updates is not None:
        index = add("Expand", index, add("Gather", add("Shape", updates), [0]))
    zeros = filled(editor, anchor, 0, fact.dtype, add("Gather", add("Shape", total), [0]))
    ones = filled(editor, anchor, 1, fact.dtype, add("Shape", index))
    count = add("ScatterElements", zeros, index, ones, reduction="add")
    count = add("Max", count, editor.scalar(1, fact.dtype))
    return add("Div", total, as_column(editor, anchor, count, fact.rank or 0))


def counted(editor: Editor, anchor: ir.Node, index: ir.Value, rows: ir.Value) -> ir.Value:
    """How often a flat index holds each row.

    Before 1.30, stock adds integers on CUDA as the floats with their bits. Counts are then
    subnormal, which float64 keeps and float32 flushes to 0, so they must be int64.
    """
    zeros = filled(editor, anchor, 0, ir.DataType.INT64, rows)
    ones = filled(editor, anchor, 1, ir.DataType.INT64, editor.add(anchor, "Shape", index))
    return editor.add(anchor, "ScatterElements", zeros, index, ones, reduction="add")


def filled(
    editor: Editor, anchor: ir.Node, number: float, dtype: ir.DataType, shape: ir.Value
) -> ir.Value:
    return editor.add(anchor, "Expand", editor.scalar(number, dtype), shape)
