"""Pieces of weights, as nodes that ONNX Runtime folds at load. No weight is read here."""

from typing import Any

import onnx_ir as ir

from ortweld.rewriter.analysis.graphs import attribute, operands, producer_of
from ortweld.rewriter.analysis.products import Product
from ortweld.rewriter.editing.editor import Editor

_OPSET_OF_SLICE_INPUTS = 10


def derived(
    editor: Editor, op_type: str, source: ir.Value, *settings: int, **named: Any
) -> ir.Value:
    """The result of a node beside the source, which is made once for all who ask."""
    key = op_type, source, settings, repr(named)
    known = editor.derived.get(key)
    if known is None or producer_of(known).graph is None:
        producer = source.producer()
        assert source.graph is not None
        anchor = producer or source.graph[0]
        known = editor.add(anchor, op_type, source, *([each] for each in settings), **named)
        if producer is not None:
            producer.append(producer_of(known))
        editor.derived[key] = known
    return known


def transposed(editor: Editor, matrix: ir.Value) -> ir.Value:
    return derived(editor, "Transpose", matrix, perm=[1, 0])


def depths(editor: Editor, product: Product, start: int, stop: int) -> ir.Value:
    """The part of a product's matrix that multiplies these columns of its rows."""
    if (start, stop) == (0, product.depth):
        return product.matrix
    return _part(editor, product, int(product.is_transposed), start, stop)


def columns(editor: Editor, product: Product, start: int, stop: int) -> ir.Value:
    """The part of a product's matrix that gives these columns of its result."""
    return _part(editor, product, int(not product.is_transposed), start, stop)


def _part(editor: Editor, product: Product, axis: int, start: int, stop: int) -> ir.Value:
    if editor.opset < _OPSET_OF_SLICE_INPUTS:
        return derived(editor, "Slice", product.matrix, starts=[start], ends=[stop], axes=[axis])
    return derived(editor, "Slice", product.matrix, start, stop, axis)


def multiply(
    editor: Editor,
    anchor: ir.Node,
    rows: ir.Value,
    matrix: ir.Value,
    is_transposed: bool,
    bias: ir.Value | None = None,
) -> ir.Value:
    if bias is not None and editor.facts[rows].rank == 2:
        return editor.add(anchor, "Gemm", rows, matrix, bias, transB=int(is_transposed))
    result = editor.add(
        anchor, "MatMul", rows, transposed(editor, matrix) if is_transposed else matrix
    )
    return result if bias is None else editor.add(anchor, "Add", result, bias)


def absorb_batch_norm(
    editor: Editor, norm: ir.Node, matrix: ir.Value, is_transposed: bool, bias: ir.Value | None
) -> tuple[ir.Value, ir.Value]:
    """The matrix and bias of a product that does the BatchNormalization after it too."""
    _, scale, shift, mean, variance = operands(norm)
    epsilon = editor.scalar(attribute(norm, "epsilon", 1e-5), editor.facts[scale].dtype)
    deviation = editor.add(norm, "Sqrt", editor.add(norm, "Add", variance, epsilon))
    factor = editor.add(norm, "Div", scale, deviation)
    centred = editor.add(norm, "Neg", mean) if bias is None else editor.add(norm, "Sub", bias, mean)
    bias = editor.add(norm, "Add", editor.add(norm, "Mul", centred, factor), shift)
    if is_transposed:
        factor = editor.add(norm, "Reshape", factor, [-1, 1])
    return editor.add(norm, "Mul", matrix, factor), bias
