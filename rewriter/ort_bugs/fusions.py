"""Runs of nodes that ONNX Runtime's optimizer merges, moves or removes wrongly."""

from functools import partial

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis.graphs import (
    VIEW_OPS,
    attribute,
    made_by,
    op_of,
    operands,
    optional_input,
)
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.narrow_types import NARROW
from ortweld.rewriter.ort_bugs import seen_on
from ortweld.rewriter.ort_bugs.optimizer import (
    REMOVABLE_OPS,
    copy_operand,
    passed_on,
    without_no_ops,
)
from ortweld.rewriter.rules.rule import Finding

_OPSET_OF_OUTPUT_DTYPE = 21
_MERGED_CLIP_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@seen_on("1.20", "1.32")
def transposed_factors(editor: Editor, product: ir.Node) -> list[int]:
    """Transpose, Cast and MatMul can crash it, if the Transpose moves a batch axis and the factors
    differ in rank, as in a MultiheadAttention with batch_first."""
    ranks = {editor.facts[value].rank for value in product.inputs}
    if product.op_type != "MatMul" or (len(ranks) == 1 and None not in ranks):
        return []
    positions = []
    for position, value in enumerate(operands(product)):
        cast = made_by(value, "Cast")
        transpose = made_by(cast.inputs[0] if cast else value, "Transpose")
        order = list(attribute(transpose, "perm", ())) if transpose else []
        if len(order) > 2 and order[0] == 1:
            positions.append(position)
    return positions


def guard_product(editor: Editor, product: ir.Node) -> None:
    """For a product that gets Casts. It cannot wait: a definition may take in a part of the run."""
    for position in transposed_factors(editor, product):
        copy_operand(editor, product, position, "Concat")


def float16_product(editor: Editor, node: ir.Node) -> Finding | None:
    """ONNX Runtime adds the Casts itself, and custom nodes change where."""
    is_half = editor.facts[node.outputs[0]].dtype == ir.DataType.FLOAT16
    if not (is_half and editor.target.widens_float16 and transposed_factors(editor, node)):
        return None
    reason = "a copy parts it from a Transpose, which could crash ONNX Runtime"
    return Finding(node, reason, partial(guard_product, editor, node))


@seen_on("1.20", "1.32")
def clip_after_relu(editor: Editor, node: ir.Node, in_definition: bool = False) -> Finding | None:
    """It fails to merge a Relu into a Clip of this type, and then refuses the model."""
    if optional_input(node, 1) is None or editor.facts[node.outputs[0]].dtype in _MERGED_CLIP_TYPES:
        return None
    value = operands(node)[0]
    while step := made_by(value, "Identity", "Cast", "Expand", "Dropout"):
        value = operands(step)[0]
    producer = value.producer()
    if producer is None and not in_definition:  # a definition's input may come from a Relu
        return None
    if producer is not None and producer.op_type != "Relu" and producer.domain != DOMAIN:
        return None
    reason = "a copy keeps ONNX Runtime from merging a Relu into it, which fails in this type"
    return Finding(node, reason, partial(copy_operand, editor, node))


def is_captured(editor: Editor, value: ir.Value) -> bool:
    """Whether a subgraph reads a narrow value."""
    is_narrow = editor.facts[value].dtype in NARROW
    return is_narrow and any(reader.graph is not value.graph for reader in value.consumers())


@seen_on("1.20", "1.32")
def captured_cast(editor: Editor, node: ir.Node, is_known_captured: bool = False) -> Finding | None:
    """If what lies between a widening and a narrowing Cast turns out to do nothing, it removes both
    Casts, and leaves a subgraph that reads the second without its value."""
    source = operands(node)[0]
    if not (is_known_captured or is_captured(editor, node.outputs[0])):
        return None
    # A definition's input may come from such a node.
    is_unknown = is_known_captured and source.producer() is None
    may_vanish = is_unknown or made_by(source, *REMOVABLE_OPS, "Identity")
    if not may_vanish or editor.facts[source].dtype != ir.DataType.FLOAT:
        return None
    reason = "a copy keeps ONNX Runtime from removing it, which a subgraph would not survive"
    return Finding(node, reason, partial(copy_operand, editor, node))


@seen_on("1.20", "1.32")
def copied_gemm_factor(editor: Editor, identity: ir.Node) -> bool:
    """Merging a Transpose into a Gemm hides that the Gemm reads its other factor. It then gives
    that factor the name of the output that copies it, and the Gemm is left without."""
    source = operands(identity)[0]
    readers = list(source.consumers())
    is_matrix = any(node.op_type == "Gemm" and source in node.inputs[:2] for node in readers)
    # A definition may read its own result.
    if (maker := source.producer()) and maker.op_identifier() in editor.model.functions:
        readers.append(maker)
    for reader in readers if is_matrix or editor.facts[source].rank else ():
        definition = editor.model.functions.get(reader.op_identifier())
        has_gemm = any(node.op_type == "Gemm" for node in definition or [reader])
        if has_gemm and any(made_by(value, "Transpose") for value in reader.inputs):
            return True
    return False


@seen_on("1.20", "1.32")
def reciprocal_product(editor: Editor, node: ir.Node) -> Finding | None:
    """It turns `Mul(Div(1, n), x)` into `Div(x, n)`. It then overlooks that reader of `x`, and
    breaks the graph if it removes the node that makes `x`."""
    for position in (1, 0):
        division = made_by(node.inputs[1 - position], "Div")
        if division and editor.facts[division.inputs[0]].scalar == 1:
            break
    else:
        return None
    source = without_no_ops(editor, operands(node)[position])
    if source is node.inputs[position]:
        return None
    reason = "it reads past a node that does nothing, on which ONNX Runtime's optimizer would fail"
    return Finding(node, reason, partial(editor.set_input, node, position, source))


@seen_on("1.20", "1.32")
def empty_expand(editor: Editor, node: ir.Node) -> Finding | None:
    """It takes an Expand from 1 to a constant 0 for one that does nothing."""
    source, result = (editor.facts[value].shape for value in (node.inputs[0], node.outputs[0]))
    if source is None or result is None or len(source) != len(result):
        return None
    axes = [k for k, size in enumerate(result) if size == 0 and source[k] != 0]
    if not axes or editor.opset < 10:  # before that, Slice takes attributes
        return None

    def rewrite() -> None:
        nothing = [0] * len(axes)
        empty = editor.add(node, "Slice", operands(node)[0], nothing, nothing, axes)
        editor.set_input(node, 0, empty)

    return Finding(node, "its operand is emptied first, or ONNX Runtime would drop it", rewrite)


@seen_on("1.26", "1.32")
def fixed_reshape_size(editor: Editor, size: ir.Value, equal: ir.Value) -> bool:
    """Whether a constant would take the place of a computed size of a Reshape. It turns the
    last such size into -1, which fails on an empty tensor. So `tidy` leaves the size as it is."""
    if made_by(size, "Constant") or not editor.facts[size].on_host:
        return False
    if not made_by(equal, "Constant") and not equal.is_initializer():
        return False
    readers = list(size.consumers())
    readers += [n for view in readers if op_of(view) in VIEW_OPS for n in view.successors()]
    joined = (node for node in readers if op_of(node) == "Concat")
    return any(op_of(reader) == "Reshape" for node in joined for reader in node.successors())


@seen_on("1.20", "1.32")
def quantized_result(editor: Editor, node: ir.Node) -> Finding | None:
    """A QuantizeLinear that it moves up to a custom node leaves that node's output with no type."""
    value, reader = operands(node)[0], None
    while (earlier := passed_on(editor, value)) is not None:
        reader = value.producer()
        value = earlier
    producer = value.producer()
    if reader is None or producer is None or producer.domain != DOMAIN:
        return None
    reason = "a copy keeps ONNX Runtime from moving it up to a custom node"
    return Finding(node, reason, partial(_copy_custom_results, editor, reader))


def _copy_custom_results(editor: Editor, reader: ir.Node) -> None:
    for position, value in enumerate(reader.inputs):
        if value is not None and (producer := value.producer()) and producer.domain == DOMAIN:
            op_type = "Sum" if editor.facts[value].dtype.is_floating_point() else "Max"
            copy_operand(editor, reader, position, op_type)


@seen_on("1.30", "1.32")
def dequantized_view(editor: Editor, view: ir.Node) -> Finding | None:
    """It quantizes a view of a dequantized value, unless that is an output that a node reads too.
    On x86 it then turns int8 into uint8, but not in `output_dtype`, and refuses the model."""
    result, source = view.outputs[0], made_by(view.inputs[0], "DequantizeLinear")
    if source is None or editor.opset < _OPSET_OF_OUTPUT_DTYPE:
        return None
    is_int8 = editor.facts[source.inputs[0]].dtype == ir.DataType.INT8
    if not is_int8 or not result.is_graph_output() or result.uses():
        return None
    reason = "a copy keeps ONNX Runtime from quantizing it again, which fails in int8"
    return Finding(view, reason, partial(copy_operand, editor, view))


@seen_on("1.32", "1.32")
def captured_dequantized_view(editor: Editor, view: ir.Node) -> Finding | None:
    """It quantizes each view of a dequantized value, and crashes if a subgraph reads one."""
    source = made_by(without_no_ops(editor, operands(view)[0]), "DequantizeLinear")
    if source is None or editor.facts[source.inputs[0]].foldable:
        return None
    values = [view.outputs[0]]
    for value in values:
        for reader in value.consumers():
            if reader.graph is not view.graph:
                reason = "a copy keeps ONNX Runtime from quantizing what a subgraph reads"
                return Finding(view, reason, partial(copy_operand, editor, view))
            is_copy = op_of(reader) == "Identity"
            values += (x for x in reader.outputs[:1] if is_copy or passed_on(editor, x) is value)
    return None
