"""Which nodes ONNX Runtime's optimizer removes or looks through, and copies that it leaves."""

import onnx_ir as ir

from ortweld.rewriter.analysis.graphs import VIEW_OPS, made_by, operands
from ortweld.rewriter.analysis.no_ops import does_nothing
from ortweld.rewriter.editing.editor import Editor

# It moves a QuantizeLinear up through the first of these, and may remove the second.
CROSSED_OPS = (*VIEW_OPS, "Transpose", "MaxPool", "Slice", "DepthToSpace", "SpaceToDepth")
REMOVABLE_OPS = ("Cast", "Expand", "Dropout", "Relu", "Clip", "Add", "Sub", "Mul", "Div")
_NEUTRAL_OPERANDS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def passed_on(editor: Editor, value: ir.Value) -> ir.Value | None:
    """The operand that takes this value's place, if it removes or moves the node between them."""
    node = made_by(value, *CROSSED_OPS, *REMOVABLE_OPS)
    computed = [x for x in operands(node) if not editor.facts[x].foldable] if node else []
    if not computed or (made_by(value, *REMOVABLE_OPS) and len(computed) > 1):
        return None
    return computed[0]


def without_no_ops(editor: Editor, value: ir.Value) -> ir.Value:
    """The value before the nodes that ONNX Runtime removes because they change nothing."""
    while (source := _unchanged_operand(editor, value)) is not None:
        value = source
    return value


def _unchanged_operand(editor: Editor, value: ir.Value) -> ir.Value | None:
    facts = editor.facts
    node = made_by(value, "Identity", "Slice", *REMOVABLE_OPS)
    if node is None or value is not node.outputs[0]:
        return None
    given = operands(node)
    is_dropout = node.op_type == "Dropout"
    if is_dropout and all(facts[training].truth is False for training in node.inputs[2:]):
        return given[0]
    if node.op_type not in _NEUTRAL_OPERANDS:
        return given[0] if does_nothing(facts, node) else None
    orders = [given, given[::-1]] if node.op_type in ("Add", "Mul") else [given]
    for source, other in orders:
        is_neutral = facts[other].scalar == _NEUTRAL_OPERANDS[node.op_type]
        adds_no_axis = (facts[source].rank or 0) >= (facts[other].rank or 0)
        if is_neutral and adds_no_axis:
            return source
    return None


def copy_operand(editor: Editor, node: ir.Node, position: int = 0, op_type: str = "Max") -> None:
    """By a Max, Sum or Concat of one tensor."""
    value = node.inputs[position]
    assert value is not None
    attributes = {"axis": 0} if op_type == "Concat" else {}
    copy = editor.add(node, op_type, value, **attributes)
    editor.set_input(node, position, copy)
