"""Keeps a changed model clear of what ONNX Runtime mishandles while it loads."""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.editing import workarounds
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.rules.rule import Finding, each


def _float16_product(editor: Editor, node: ir.Node) -> Finding | None:
    """ONNX Runtime adds the Casts itself, and custom nodes change where."""
    is_widened = editor.facts[node.outputs[0]].dtype == ir.DataType.FLOAT16
    if not (is_widened and editor.target.widens_float16):
        return None
    if not workarounds.crashing_factors(editor, node):
        return None
    reason = "a copy parts it from a Transpose, which could crash ONNX Runtime"
    return Finding(node, reason, partial(workarounds.guard_product, editor, node))


def _quantized_result(editor: Editor, node: ir.Node) -> Finding | None:
    reader = workarounds.reader_that_loses_a_type(editor, node)
    if reader is None:
        return None
    reason = "a copy keeps ONNX Runtime from moving it up to a custom node"
    return Finding(node, reason, partial(workarounds.guard_types, editor, reader))


float16_products = each("MatMul", match=_float16_product)
quantized_results = each("QuantizeLinear", match=_quantized_result)
