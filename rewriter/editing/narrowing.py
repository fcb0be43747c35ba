"""Moves a choice of rows up through the work that makes them, which then has fewer rows."""

from collections.abc import Callable

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing, rowwise
from ortweld.rewriter.analysis.graphs import VIEW_OPS, op_of, operands
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.products import as_product, fits_kernel
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.narrow_types import FLOATS

_MAX_DEPTH = 32


def with_inputs(
    editor: Editor, anchor: ir.Node, node: ir.Node, new: dict[ir.Value, ir.Value]
) -> ir.Value:
    """The result of a copy of the node, in which some values are replaced."""
    inputs = [value and new.get(value, value) for value in node.inputs]
    copy = editor.insert(anchor, node.op_type, inputs, dict(node.attributes))
    editor.facts.infer(copy)
    return copy.outputs[0]


def carriers(editor: Editor, value: ir.Value, is_crop: bool) -> list[ir.Value]:
    """The operands whose rows give the value's rows, one for one, in a kernel. There may be none.

    A crop leaves one row as it is, so it can also pass an operand that may be broadcast.
    """
    facts, node, shape = editor.facts, value.producer(), editor.facts[value].shape
    if node is None or not shape or len(node.outputs) != 1 or facts[value].dtype not in FLOATS:
        return []
    if node in editor.left_to_stock or facts[value].foldable:
        return []
    if indexing.as_row_gather(facts, value):
        return operands(node)[1:]
    sources = rowwise.sources_of(facts, node) or []
    product = as_product(facts, node)
    # A view's or an Expand's second operand would still give the old number of rows.
    if op_of(node) in (*VIEW_OPS - {"Unsqueeze", "Squeeze"}, "Expand"):
        return []
    if product and not fits_kernel(facts, product):
        return []
    if is_elementwise(facts, node):
        sources = [each for each in sources if _has_rows(facts[each].shape, len(shape))]
    lengths = {rowwise.length_of(facts[each]) for each in sources}
    return sources if is_crop or lengths == {shape[0]} else []


def _has_rows(shape: dims.Shape | None, rank: int) -> bool:
    return shape is not None and len(shape) == rank and shape[0] != 1


def narrowed(
    editor: Editor,
    anchor: ir.Node,
    value: ir.Value,
    choose: Callable[[ir.Value], ir.Value],
    is_crop: bool,
    depth: int = 0,
) -> ir.Value:
    """`choose(value)`, for a value that has carriers. Work that others need too stays as it is."""
    node, new = value.producer(), {}
    assert node is not None
    for source in dict.fromkeys(carriers(editor, value, is_crop)):
        is_own = source.consumers() == (node,) and not source.is_graph_output()
        goes_on = is_own and source.graph is anchor.graph and depth < _MAX_DEPTH
        if goes_on and carriers(editor, source, is_crop):
            new[source] = narrowed(editor, anchor, source, choose, is_crop, depth + 1)
        else:
            new[source] = choose(source)
    return with_inputs(editor, anchor, node, new)
