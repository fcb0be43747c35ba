"""Adds Transposes, merged with those before them."""

import onnx_ir as ir

from ortweld.rewriter.analysis.graphs import operands, producer_of
from ortweld.rewriter.analysis.indexing import permutation
from ortweld.rewriter.editing.editor import Editor


def transposed(editor: Editor, anchor: ir.Node, value: ir.Value, order: list[int]) -> ir.Value:
    if earlier := permutation(editor.facts, value.producer()):
        value, order = operands(producer_of(value))[0], [earlier[k] for k in order]
    return value if order == sorted(order) else editor.add(anchor, "Transpose", value, perm=order)


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
