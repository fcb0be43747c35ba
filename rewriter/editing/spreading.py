"""The pieces of standard ONNX that the scatter family's inputs and definitions are made of."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import indexing
from ortweld.rewriter.analysis.dims import Dim
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sizes import SizeBuilder


def unexpanded(editor: Editor, value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """(source, shape) such that `value` is `Expand(source, shape)`; no shape if it is whole."""
    spread = indexing.as_broadcast(editor.facts, value)
    if spread.shape is None:
        return value, None
    return editor.value(spread.source), editor.value(spread.shape)


def expanded(editor: Editor, anchor: ir.Node, source: ir.Value, shape: ir.Value | None) -> ir.Value:
    return source if shape is None else editor.add(anchor, "Expand", source, shape)


def spread_rows(editor: Editor, anchor: ir.Node, index: ir.Value, updates: ir.Value) -> ir.Value:
    """A row index, repeated to the shape of its updates."""
    ones = [1] * ((editor.facts[updates].rank or 1) - 1)
    column = editor.add(anchor, "Reshape", index, [-1, *ones])
    return editor.add(anchor, "Expand", column, editor.add(anchor, "Shape", updates))


def filled(
    editor: Editor, anchor: ir.Node, number: float, dtype: ir.DataType, shape: ir.Value
) -> ir.Value:
    return editor.add(anchor, "Expand", editor.constant(np.array(number, dtype.numpy())), shape)


def row_count(editor: Editor, anchor: ir.Node, rows: Dim, like: ir.Value) -> ir.Value:
    """A shape that starts with `rows`, which is the first dimension of `like`."""
    sizes = SizeBuilder(editor, anchor)
    return sizes.vector([rows]) if sizes.can_build([rows]) else editor.add(anchor, "Shape", like)
