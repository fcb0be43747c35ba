"""A small product between a flattening and its inverse keeps the rows that are around it.

    Reshape(MatMul(Reshape(x[E,64,9], [-1,9]), w), [-1,64,3])   ->   MatMul(x[E,64,9], w)

This is how tracing leaves a product with more than two axes. Stock runs both forms alike, and one
kernel can hold the second with its neighbours, or move it before the gather that makes `x`.
"""

import math

import onnx_ir as ir

from ortweld import _native
from ortweld.rewriter.analysis import dims, rowwise
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.gathered import as_gathered
from ortweld.rewriter.analysis.graphs import VIEW_OPS, made_by, op_of, operands
from ortweld.rewriter.analysis.products import MAX_WIDTH, as_product, fits_kernel
from ortweld.rewriter.analysis.sparse import has_few_terms
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.rules.rule import Finding, each


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, result = editor.facts, node.outputs[0]
    product, view = as_product(facts, node), made_by(node.inputs[0], *VIEW_OPS)
    if product is None or view is None or facts[result].rank != 2 or result.is_graph_output():
        return None
    source = operands(view)[0]
    row = rowwise.row_of(facts[source])
    if row is None or math.prod(row) % product.depth or not editor.options.runs("fuse"):
        return None
    length, lines = rowwise.length_of(facts[source]), math.prod(row) // product.depth
    if lines == 1 or not editor.sizes.is_of_graph(length):
        return None
    readers = [reader for reader in result.consumers() if op_of(reader) != "Shape"]
    size = lines * product.width
    if not readers or not all(_has_rows(facts, reader, length, size) for reader in readers):
        return None
    # On CUDA a longer row would leave a product too few registers.
    is_short = size <= MAX_WIDTH or not editor.target.is_device
    is_held = has_few_terms(facts, product, lines) or (is_short and fits_kernel(facts, product))
    if size > _native.MAX_ROW_SIZE or not (is_held or _can_precede_its_gather(editor, source)):
        return None

    def rewrite() -> None:
        rows = editor.add(node, "Reshape", source, [-1, lines, product.depth])
        made = editor.add(node, "MatMul", rows, product.matrix)
        for reader in readers:
            shape = [-1, *rowwise.fixed_row(facts[reader.outputs[0]])]
            editor.replace_node(reader, editor.add(reader, "Reshape", made, shape))

    return Finding(node, "it keeps the rows of the nodes around it", rewrite)


def _can_precede_its_gather(editor: Editor, rows: ir.Value) -> bool:
    found = as_gathered(editor.facts, rows)
    return found is not None and found.is_outnumbered(editor.facts, editor.sizes)


def _has_rows(facts: Facts, reader: ir.Node, length: dims.Dim, size: int) -> bool:
    fact = facts[reader.outputs[0]]
    row = rowwise.row_of(fact) if op_of(reader) in VIEW_OPS else None
    return row is not None and math.prod(row) == size and rowwise.length_of(fact) == length


search = each("MatMul", match=_match)
