"""A Transpose moves to the side of a broadcast or a sum on which the tensor is small.

    Transpose(Mul(a[N,K,1], b[N,1,C]))   ->   Mul(Transpose(a), Transpose(b))
    ReduceSum(Mul(Transpose(x), w))      ->   Transpose(ReduceSum(Mul(x, Transpose(w))))

Tracing leaves these around an Einsum and its gradient. All stays standard ONNX.
"""

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing, rowwise
from ortweld.rewriter.analysis.graphs import attribute, is_read_once, made_by, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.transposes import inverse, transposed
from ortweld.rewriter.narrow_types import WIDE_FLOATS
from ortweld.rewriter.rules.rule import Finding, each

# By this much the tensors that are moved instead must be smaller.
_LEAST_GAIN = 8
_REASON = "smaller tensors are transposed instead"


def _is_small(editor: Editor, value: ir.Value, whole: ir.Value) -> bool:
    shape, sizes = editor.facts[value].shape or (), editor.facts[whole].shape or ()
    if len(shape) != len(sizes):
        return False
    repeats = dims.product(size for own, size in zip(shape, sizes, strict=True) if own == 1)
    return isinstance(repeats, int) and repeats >= _LEAST_GAIN


def _product_on_a_graph(editor: Editor, value: ir.Value) -> ir.Node | None:
    node, fact = made_by(value, "Mul"), editor.facts[value]
    if node is None or not is_read_once(value) or fact.dtype not in WIDE_FLOATS or not fact.shape:
        return None
    return node if any(map(editor.sizes.is_of_graph, fact.shape)) and not fact.foldable else None


def _match_product(editor: Editor, node: ir.Node) -> Finding | None:
    source, order = operands(node)[0], indexing.permutation(editor.facts, node)
    product = _product_on_a_graph(editor, source)
    if not (product and order and all(_is_small(editor, x, source) for x in operands(product))):
        return None

    def rewrite() -> None:
        factors = (transposed(editor, node, x, order) for x in operands(product))
        editor.replace_node(node, editor.add(node, "Mul", *factors))

    return Finding(node, _REASON, rewrite)


def _match_sum(editor: Editor, node: ir.Node) -> Finding | None:
    facts, source = editor.facts, operands(node)[0]
    product, axes = _product_on_a_graph(editor, source), rowwise.reduced_axes(facts, node)
    count = dims.product((facts[source].shape or ())[axis] for axis in axes)
    if product is None or not isinstance(count, int) or count < _LEAST_GAIN:
        return None
    for large, small in (operands(product), operands(product)[::-1]):
        order = indexing.permutation(facts, large.producer())
        if (
            order
            and len(order) == facts[source].rank
            and is_read_once(large)
            and _is_small(editor, small, source)
        ):
            return Finding(node, _REASON, partial(_sum_first, editor, node, large, small, order))
    return None


def _sum_first(
    editor: Editor, node: ir.Node, large: ir.Value, small: ir.Value, order: list[int]
) -> None:
    axes = sorted(rowwise.reduced_axes(editor.facts, node))
    factors = (transposed(editor, node, x, inverse(order)) for x in (large, small))
    product = editor.add(node, "Mul", *factors)
    total = editor.add_on_axes(node, "ReduceSum", product, [order[axis] for axis in axes])
    total = editor.add(node, "Transpose", total, perm=order)
    if not attribute(node, "keepdims", 1):
        total = editor.add_on_axes(node, "Squeeze", total, axes)
    editor.replace_node(node, total)


products = each("Transpose", match=_match_product)
sums = each("ReduceSum", match=_match_sum)
