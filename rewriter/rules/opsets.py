"""Makes the nodes valid at the opset that the model is written with."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from ortweld.errors import ModelError
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.shape_rules import REDUCING_OPS
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.lowering.products import is_conditional
from ortweld.rewriter.narrow_types import STORAGE, is_float8
from ortweld.rewriter.opsets import NEWEST_LOADABLE_OPSET
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_WITH_BF16, _OPSET_WITH_BF16_CONTROL_FLOW, _OPSET_WITH_FLOAT8 = 13, 16, 19
_OPSET_WITH_AXES_INPUTS = 18
_WITH_AXES = REDUCING_OPS - {"ReduceSum"}


def raising(editor: Editor) -> Iterator[Finding]:
    """The legacy exporter writes bf16 at any opset, whether or not ONNX has it there."""
    if editor.opset >= _OPSET_WITH_FLOAT8:
        return
    for node in editor.nodes():
        types = {editor.facts[value].dtype for value in (*node.inputs, *node.outputs)}
        for dtype in sorted(types & STORAGE.keys()):
            needed = _OPSET_WITH_FLOAT8 if is_float8(dtype) else _OPSET_WITH_BF16
            if editor.opset < needed:
                _refuse(editor, node, dtype, needed)
            elif editor.opset < _OPSET_WITH_BF16_CONTROL_FLOW and _is_control_flow(node):
                reason = "carries bfloat16, so the model's opset was raised to 16"
                yield Finding(node, reason, partial(raise_to_16, editor))


def _is_control_flow(node: ir.Node) -> bool:
    return bool(graphs.subgraphs(node)) or is_conditional(node)


def _refuse(editor: Editor, node: ir.Node, dtype: ir.DataType, needed: int) -> None:
    if graphs.op_of(node) and editor.options.runs("emulate"):
        raise ModelError(
            f"the {node.op_type!r} node {graphs.describe(node)!r} is {dtype.name.lower()}, "
            f"which needs opset {needed}, but the model has {editor.opset}: "
            "export it with a newer one"
        )


def raise_to_16(editor: Editor) -> None:
    """From 13 on, ops gained only types and attributes that default to the old meaning, but two."""
    for node in _all_nodes(editor):
        op = graphs.op_of(node)
        if op == "RoiAlign":
            name = "coordinate_transformation_mode"
            node.attributes.setdefault(name, ir.AttrString(name, "output_half_pixel"))
        if op == "BatchNormalization" and editor.opset < 14 and len(node.outputs) > 1:
            raise ModelError(
                f"bfloat16 in control flow needs opset 16, where the training outputs of the "
                f"BatchNormalization node {graphs.describe(node)!r} differ: export it with that one"
            )
    for body in graphs.bodies(editor.model):
        body.opset_imports[""] = _OPSET_WITH_BF16_CONTROL_FLOW
    editor.facts.opset = editor.opset


def require_raisable_to_18(editor: Editor) -> None:
    for node in _all_nodes(editor):
        takes_reference = any(attr.is_ref() for attr in node.attributes.values())
        is_fixed = graphs.op_of(node) not in _WITH_AXES or not takes_reference
        require(is_fixed, "it needs opset 18, to which a local function cannot be raised")
        is_training = graphs.op_of(node) == "BatchNormalization" and len(node.outputs) > 1
        require(not is_training, "it needs opset 18, where BatchNormalization differs")


def raise_to_18(editor: Editor) -> None:
    """From 16. The reductions' axes became an input, and an even Split has to count its parts."""
    for body in graphs.bodies(editor.model):
        body.opset_imports[""] = _OPSET_WITH_AXES_INPUTS
    editor.facts.opset = editor.opset
    for node in _all_nodes(editor):
        op = graphs.op_of(node)
        if op in _WITH_AXES and "axes" in node.attributes:
            axes = ir.tensor(node.attributes.pop("axes").as_ints(), ir.DataType.INT64)
            constant = editor.add(node, "Constant", value=axes)
            node.resize_inputs(2)
            node.replace_input_with(1, constant)
        if op == "Split" and graphs.optional_input(node, 1) is None:
            node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))


def _all_nodes(editor: Editor) -> list[ir.Node]:
    return [node for body in graphs.bodies(editor.model) for node in graphs.all_nodes(body)]


def _int32_index(editor: Editor, node: ir.Node) -> Finding | None:
    """An opset that ONNX Runtime can load takes only int64 ones."""
    indices = graphs.operands(node)[1]
    if editor.opset <= NEWEST_LOADABLE_OPSET or editor.facts[indices].dtype == ir.DataType.INT64:
        return None

    def rewrite() -> None:
        editor.set_input(node, 1, editor.add(node, "Cast", indices, to=ir.DataType.INT64))

    return Finding(node, f"its index is cast to int64 for opset {NEWEST_LOADABLE_OPSET}", rewrite)


int32_indices = each("ScatterND", match=_int32_index)
