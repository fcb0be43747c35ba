"""QuantizeLinear and DequantizeLinear in plain arithmetic, for a float8 type that has to go.

QuantizeLinear<e4m3>(x, scale)   ->   Cast<e4m3>(Div(x, scale))

A QuantizeLinear that has no bf16 kernel gets its quotient, rounded to bf16, from other nodes.
"""

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis.graphs import QUANTIZING_OPS, attribute, data_type, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import float_widening
from ortweld.rewriter.editing.spreading import filled
from ortweld.rewriter.narrow_types import is_float8
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_WITH_PRECISION = 23
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    stored = stored_type(editor, node)
    if is_float8(stored) and stored in editor.imitated and editor.facts[node.outputs[0]].dtype:
        return Finding(node, "spelled as arithmetic and Casts", partial(spell_out, editor, node))
    if _narrow_precision(editor, node) == ir.DataType.BFLOAT16 and float_widening(editor, node):
        rewrite = partial(_divide_beforehand, editor, node)
        return Finding(node, "its division is spelled out, to round to bfloat16", rewrite)
    return None


def stored_type(editor: Editor, node: ir.Node) -> ir.DataType:
    is_result = node.op_type == "QuantizeLinear"
    return editor.facts[node.outputs[0] if is_result else node.inputs[0]].dtype


def spell_out(editor: Editor, node: ir.Node) -> None:
    dtype = editor.facts[node.outputs[0]].dtype
    x, *settings = (
        editor.add(node, "Cast", value, to=ir.DataType.FLOAT) for value in operands(node)
    )
    scale, *zero_points = (_spread(editor, node, x, value) for value in settings)
    if node.op_type == "QuantizeLinear":
        x = _quotient(editor, node, x, scale)
        # A float8 zero point must be 0, and adding it would lose the sign of zero.
        if zero_points and dtype.bitwidth < 8:
            x = editor.add(node, "Add", x, zero_points[0])
        result = editor.add(node, "Cast", x, to=dtype, saturate=attribute(node, "saturate", 1))
    else:
        x = editor.add(node, "Sub", x, zero_points[0]) if zero_points else x
        result = editor.add(node, "Cast", editor.add(node, "Mul", x, scale), to=dtype)
    editor.replace(node.outputs, [result])


def _narrow_precision(editor: Editor, node: ir.Node) -> ir.DataType | None:
    """The 16-bit type that a QuantizeLinear divides in, if it does.

    From opset 23 it divides in the type `precision`, which by default is the scale's."""
    if node.op_type != "QuantizeLinear" or editor.opset < _OPSET_WITH_PRECISION:
        return None
    precision = data_type(attribute(node, "precision", 0)) or editor.facts[node.inputs[1]].dtype
    return precision if precision in _HALVES else None


def _divide_beforehand(editor: Editor, node: ir.Node) -> None:
    """Leaves a QuantizeLinear the quotient and a scale of 1, both in float32."""
    x, scale = (editor.add(node, "Cast", v, to=ir.DataType.FLOAT) for v in operands(node)[:2])
    quotient = _quotient(editor, node, x, _spread(editor, node, x, scale))
    ones = filled(editor, node, 1, ir.DataType.FLOAT, editor.add(node, "Shape", scale))
    editor.set_input(node, 0, quotient)
    editor.set_input(node, 1, ones)
    node.attributes.pop("precision", None)


def _quotient(editor: Editor, node: ir.Node, x: ir.Value, scale: ir.Value) -> ir.Value:
    precision = _narrow_precision(editor, node)
    if precision is None:
        return editor.add(node, "Div", x, scale)

    def rounded(value: ir.Value) -> ir.Value:
        narrow = editor.add(node, "Cast", value, to=precision)
        return editor.add(node, "Cast", narrow, to=ir.DataType.FLOAT)

    return rounded(editor.add(node, "Div", rounded(x), rounded(scale)))


def _spread(editor: Editor, node: ir.Node, x: ir.Value, setting: ir.Value) -> ir.Value:
    """A scale or zero point in a shape that broadcasts to `x`."""
    fact, rank, axis = editor.facts[setting], editor.facts[x].rank, attribute(node, "axis", 1)
    if fact.is_single:
        return setting if fact.rank == 0 else editor.add(node, "Reshape", setting, [])
    if block := attribute(node, "block_size"):
        length = editor.add(node, "Gather", editor.add(node, "Shape", x), editor.scalar(axis))
        positions = editor.add(node, "Range", editor.scalar(0), length, editor.scalar(1))
        blocks = editor.add(node, "Div", positions, editor.scalar(block))
        return editor.add(node, "Gather", setting, blocks, axis=axis)
    if rank is not None:
        shape = [-1, *[1] * (rank - 1 - axis % rank)] if rank else []
        return editor.add(node, "Reshape", setting, shape)
    sizes = editor.add(node, "Shape", x, start=axis)
    later = editor.add(node, "Slice", sizes, [1], [2**62])
    ones = editor.add(node, "Expand", [1], editor.add(node, "Shape", later))
    return editor.add(node, "Reshape", setting, editor.add(node, "Concat", [-1], ones, axis=0))


search = each(*QUANTIZING_OPS, match=_match)
