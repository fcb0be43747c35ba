"""QuantizeLinear and DequantizeLinear in plain arithmetic, for a float8 type that has to go."""

from __future__ import annotations

import onnx_ir as ir

from ortweld.rewriter.analysis.graphs import attribute, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.narrow_types import is_float8

QUANTIZING_OPS = ("QuantizeLinear", "DequantizeLinear")


def spell_out_imitated_quantization(editor: Editor) -> None:
    """Blocked quantization stays, and the imitate rule then names it in its error."""
    facts = editor.facts
    for node in editor.nodes(*QUANTIZING_OPS):
        quantizes, inputs = node.op_type == "QuantizeLinear", operands(node)
        if len(inputs) < 2 or attribute(node, "block_size"):
            continue
        source, result = facts[inputs[0]], facts[node.outputs[0]]
        stored = result.dtype if quantizes else source.dtype
        if not (is_float8(stored) and stored in editor.imitated and result.dtype):
            continue
        per_axis = facts[inputs[1]].rank != 0
        if per_axis and not source.rank:
            continue
        x, *settings = (editor.add(node, "Cast", v, to=ir.DataType.FLOAT) for v in inputs)
        if per_axis and source.rank:
            shape = [-1, *[1] * (source.rank - 1 - attribute(node, "axis", 1) % source.rank)]
            settings = [editor.add(node, "Reshape", value, shape) for value in settings]
        scale, *zero_points = settings
        if quantizes:  # a float8 zero point must be 0, and adding it would lose the sign of zero
            x, rounding = (
                editor.add(node, "Div", x, scale),
                {"saturate": attribute(node, "saturate", 1)},
            )
        else:
            x = editor.add(node, "Sub", x, zero_points[0]) if zero_points else x
            x, rounding = editor.add(node, "Mul", x, scale), {}
        editor.applied(node, "spelled as arithmetic and Casts")
        editor.replace(node.outputs, [editor.add(node, "Cast", x, to=result.dtype, **rounding)])
        editor.release(*settings)
