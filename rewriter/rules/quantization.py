"""QuantizeLinear and DequantizeLinear in plain arithmetic, for a float8 type that has to go.

QuantizeLinear<e4m3>(x, scale)   ->   Cast<e4m3>(Div(x, scale))
"""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import attribute, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import QUANTIZING_OPS
from ortweld.rewriter.narrow_types import is_float8
from ortweld.rewriter.rules.rule import Finding, each


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    source, scale = (editor.facts[value] for value in node.inputs[:2])
    result = editor.facts[node.outputs[0]]
    stored = result.dtype if node.op_type == "QuantizeLinear" else source.dtype
    if not (is_float8(stored) and stored in editor.imitated and result.dtype):
        return None
    require(not attribute(node, "block_size"), "it is blocked")
    require(scale.is_single or source.rank, "its rank is unknown")
    return Finding(node, "spelled as arithmetic and Casts", partial(_rewrite, editor, node))


def _rewrite(editor: Editor, node: ir.Node) -> None:
    inputs, dtype = operands(node), editor.facts[node.outputs[0]].dtype
    x, *settings = (editor.add(node, "Cast", value, to=ir.DataType.FLOAT) for value in inputs)
    rank, scale_fact = editor.facts[x].rank or 1, editor.facts[inputs[1]]
    if scale_fact.rank != 0:
        after = rank - 1 - attribute(node, "axis", 1) % rank
        shape = [] if scale_fact.is_single else [-1, *[1] * after]
        settings = [editor.add(node, "Reshape", value, shape) for value in settings]
    scale, *zero_points = settings
    if node.op_type == "QuantizeLinear":
        # A float8 zero point must be 0, and adding it would lose the sign of zero.
        quotient = editor.add(node, "Div", x, scale)
        saturate = attribute(node, "saturate", 1)
        result = editor.add(node, "Cast", quotient, to=dtype, saturate=saturate)
    else:
        x = editor.add(node, "Sub", x, zero_points[0]) if zero_points else x
        result = editor.add(node, "Cast", editor.add(node, "Mul", x, scale), to=dtype)
    editor.replace(node.outputs, [result])


search = each(*QUANTIZING_OPS, match=_match)
