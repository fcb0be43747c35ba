"""A batched product whose matrices are all copies of one becomes a product with that one.

    MatMul(x[B,M,K], Reshape(Expand(w[K,N], [...,K,N]), [B,K,N]))   ->   MatMul(x, w)

This is how tracing leaves a linear layer whose input is not contiguous, and its gradient.
"""

import onnx_ir as ir

from ortweld.rewriter.analysis import indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, made_by, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.transposes import transposed
from ortweld.rewriter.rules.rule import Finding, each


def _as_copies(facts: Facts, batch: ir.Value) -> tuple[ir.Value, bool] | None:
    """The one matrix, and whether the batch holds it transposed."""
    is_transposed = False
    while node := made_by(batch, "Expand", "Transpose", *VIEW_OPS):
        source = operands(node)[0]
        before, after = facts[source].shape or (), facts[batch].shape or ()
        if node.op_type == "Transpose":
            if not indexing.swaps_last_axes(facts, node):
                return None
            is_transposed = not is_transposed
        elif len(before) < 2 or before[-2:] != after[-2:]:
            return None
        elif len(before) == 2:
            return source, is_transposed
        batch = source
    return None


def _is_quantized(matrix: ir.Value) -> bool:
    """ONNX Runtime might make the new product an integer kernel, which rounds its rows."""
    while node := made_by(matrix, "Transpose", "Cast", *VIEW_OPS):
        matrix = operands(node)[0]
    return made_by(matrix, "DequantizeLinear") is not None


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, (rows, batch) = editor.facts, operands(node)
    left, right = facts[rows].shape or (), facts[batch].shape or ()
    found = _as_copies(facts, batch) if len(right) > 2 and left[:-2] == right[:-2] else None
    if found is None or _is_quantized(found[0]):
        return None
    matrix, is_transposed = found

    def rewrite() -> None:
        factor = transposed(editor, node, matrix, [1, 0]) if is_transposed else matrix
        editor.replace_node(node, editor.add(node, "MatMul", rows, factor))

    return Finding(node, "all of its batch has the same matrix", rewrite)


search = each("MatMul", match=_match)
