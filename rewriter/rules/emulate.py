"""A node that the target lacks in its type is computed in a wider one.

    Softmax(x: bf16)       ->   Cast<bf16>(Softmax(Cast<float>(x)))
    Where(c, a: int16, b)  ->   Cast<int16>(Where(c, Cast<int32>(a), Cast<int32>(b)))

The fuse rule then folds the casts into the kernels around them.
"""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.row_scatters import SCATTER_OPS
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import (
    TO_FLOAT32,
    Widening,
    cast_through_float32,
    emulate,
    float_widening,
    integer_widening,
)
from ortweld.rewriter.narrow_types import STORAGE
from ortweld.rewriter.rules.rule import Finding, each

# These name a sequence's item type, or move tensors in or out.
_ITEM_OPS = (
    *("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SplitToSequence"),
    *("SequenceAt", "ConcatFromSequence"),
)


def legacy_casts(editor: Editor) -> Iterator[Finding]:
    """Where the legacy exporter promotes an operand to bf16, it writes PyTorch's number for the
    type. In ONNX that is complex128, which no Cast may give."""
    casts = [n for n in editor.nodes("Cast") if graphs.attribute(n, "to") == DataType.COMPLEX128]
    model = editor.model
    if not (casts and model.producer_name == "pytorch" and graphs.mentions(model.graph, STORAGE)):
        return

    def mend() -> None:
        for node in casts:
            node.attributes["to"] = ir.AttrInt64("to", DataType.BFLOAT16)
            node.outputs[0].type = ir.TensorType(DataType.BFLOAT16)
        editor.facts = Facts(model)

    reason = "casts to bfloat16, which the legacy exporter wrote as complex128"
    yield Finding(casts[0], f"{reason} ({len(casts)} such)", mend)


def folded_norms(editor: Editor) -> Iterator[Finding]:
    """Under NumPy 2.5, the dynamo exporter leaves float32 weights where it folds a batch norm into
    a bf16 node. ONNX wants one type for all operands."""
    facts = editor.facts
    uses = [
        (node, position, value.const_value)
        for node in editor.nodes("Conv", "ConvTranspose", "Gemm")
        if node.inputs and facts[node.inputs[0]].dtype == DataType.BFLOAT16
        for position, value in enumerate(node.inputs)
        if value is not None and value.const_value is not None
        if facts[value].dtype == DataType.FLOAT and not value.is_graph_input()
    ]

    def mend() -> None:
        for node, position, tensor in uses:
            rounded = tensor.numpy().astype(DataType.BFLOAT16.numpy())
            editor.set_input(node, position, editor.constant(rounded))
        editor.facts = Facts(editor.model)

    if uses:
        reason = f"rounds float32 weights of a bfloat16 node ({len(uses)} such)"
        yield Finding(uses[0][0], reason, mend)


def _emulation(editor: Editor, node: ir.Node, widening: Widening) -> Finding | None:
    types = {editor.facts[value].dtype for value in (*node.inputs, *node.outputs)}
    if not (lacking := types & widening.keys()):
        return None
    dtype = min(lacking)
    wide = "float32" if widening[dtype] == DataType.FLOAT else widening[dtype].name.lower()
    reason = f"computed in {wide}: no kernel for {dtype.name.lower()}"
    return Finding(node, reason, partial(emulate, editor, node, widening))


def _integer_type(editor: Editor, node: ir.Node) -> Finding | None:
    widening = integer_widening(editor, node)
    return _emulation(editor, node, widening) if widening else None


def _narrow_type(editor: Editor, node: ir.Node) -> Finding | None:
    if graphs.op_of(node) != "Cast":
        widening = float_widening(editor, node)
        return _emulation(editor, node, widening) if widening else None
    # Only Casts that a program can hold are left.
    source, result = (editor.facts[value].dtype for value in (*node.inputs, *node.outputs))
    types = {source, result}
    if types.isdisjoint(STORAGE) or not result or types <= TYPE_NAMES.keys():
        return None
    # Stock can cast from a type that is unknown here, but not to an imitated one.
    if not source and result not in editor.imitated:
        return None
    return Finding(node, "converted by way of float32", partial(cast_through_float32, editor, node))


def sequences(editor: Editor) -> Iterator[Finding]:
    """ONNX's sequence ops take no narrow type, so such a sequence holds float32."""
    graph, facts = editor.model.graph, editor.facts
    if not (candidates := list(editor.nodes(*_ITEM_OPS))):
        return
    narrow = {value for value in graphs.all_values(graph) if facts[value].item_type in STORAGE}
    nodes = [node for node in candidates if narrow.intersection((*node.inputs, *node.outputs))]
    if not nodes:
        return
    if narrow.intersection((*graph.inputs, *graph.outputs)):
        yield Finding(nodes[0], "a sequence of a narrow type is an input or output")
        return

    def widen() -> None:
        for value in narrow:
            facts[value] = Fact(item_type=DataType.FLOAT)
            value.type = value.type and ir.SequenceType(ir.TensorType(DataType.FLOAT))
        for node in nodes:
            emulate(editor, node, TO_FLOAT32)

    yield Finding(nodes[0], f"the sequences of {len(nodes)} nodes hold float32", widen)


integer_types = each("Where", *SCATTER_OPS, match=_integer_type)
narrow_types = each(match=_narrow_type)
