"""A product with a large sparse constant becomes message passing, with an edge for each term.

    MatMul(x[R,K], c[K,W])   ->   Transpose(Scatter<add>(zeros[W,R], j, Transpose(x)[k] * c[k,j]))

The fuser then makes one kernel of it, with a stored plan. A constant with few terms needs no rule:
`lowering/components.py` spells it out inside its neighbours' kernel.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import dims, sparse
from ortweld.rewriter.analysis.products import Product, as_product
from ortweld.rewriter.editing import spreading
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.narrow_types import WIDE_FLOATS
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_OF_REDUCTIONS = 16
# In multiplications of the dense product: transposing an element, and one term.
_TRANSPOSING, _TERM = 100, 20


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, options, product = editor.facts, editor.options, as_product(editor.facts, node)
    if (
        product is None
        or editor.opset < _OPSET_OF_REDUCTIONS
        or not options.runs("message-passing")
    ):
        return None
    fact = facts[product.rows]
    saved = product.depth * product.width - _TRANSPOSING * (product.depth + product.width)
    if saved <= 0 or fact.dtype not in WIDE_FLOATS or fact.foldable:
        return None
    # The rows become a width, which a graph's own sizes must not.
    if editor.sizes.lines(dims.product((fact.shape or ())[:-1])) < sparse.LEAST_LANES:
        return None
    matrix = sparse.matrix_of(facts, product)
    if matrix is None or not 1 < _TERM * np.count_nonzero(matrix) < saved:
        return None
    require_weldable(editor, node)
    reason = f"only {np.count_nonzero(matrix)} of its weights are not 0"
    return Finding(node, reason, partial(_rewrite, editor, product, matrix))


def _rewrite(editor: Editor, product: Product, matrix: NDArray[Any]) -> None:
    node, fact, constant = product.node, editor.facts[product.rows], editor.constant
    add, rank = partial(editor.add, node), fact.rank or 0
    rows = product.rows if rank == 2 else add("Reshape", product.rows, [-1, product.depth])
    table = add("Transpose", rows, perm=[1, 0])
    editor.sizes.add_width((editor.facts[table].shape or ())[1])
    columns, depths = np.nonzero(matrix.T)
    terms = add(
        "Mul", add("Gather", table, constant(depths)), constant(matrix[depths, columns, None])
    )
    shape = add("Concat", [product.width], add("Shape", table, start=1), axis=0)
    zeros = spreading.filled(editor, node, 0, fact.dtype, shape)
    index = add("Expand", constant(columns[:, None]), add("Shape", terms))
    result = add(
        "Transpose", add("ScatterElements", zeros, index, terms, reduction="add"), perm=[1, 0]
    )
    if rank > 2:
        shape = add("Concat", add("Shape", product.rows, end=-1), [product.width], axis=0)
        result = add("Reshape", result, shape, allowzero=1)
    editor.replace_node(node, add("Add", result, product.bias) if product.bias else result)


search = each("MatMul", "Gemm", match=_match)
