"""Computing a node in a wider type, where stock ONNX Runtime lacks its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis.graphs import (
    MOVING_OPS,
    QUANTIZING_OPS,
    attribute,
    attributes_in_float32,
    holds_containers,
    op_of,
    operands,
    subgraphs,
)
from ortweld.rewriter.analysis.support import runs_natively
from ortweld.rewriter.analysis.type_rules import CONTRIB_TYPES
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.narrow_types import NARROW, STORAGE, is_float8
from ortweld.rewriter.ort_bugs.fusions import guard_product

Widening: TypeAlias = Mapping[DataType, DataType]

TO_FLOAT32: Widening = dict.fromkeys(NARROW, DataType.FLOAT)
# Each holds every value of the type, or for uint64 its bits.
WHERE_WIDENING: Widening = {
    **dict.fromkeys((DataType.BOOL, DataType.INT8, DataType.INT16), DataType.INT32),
    DataType.UINT16: DataType.INT32,
    **dict.fromkeys((DataType.UINT32, DataType.UINT64), DataType.INT64),
    **dict.fromkeys((DataType.FLOAT8E4M3FNUZ, DataType.FLOAT8E5M2FNUZ), DataType.FLOAT),
}
# For these the type is their meaning, or there is nothing to compute.
_KEPT_OPS = frozenset({"Constant", "BitCast", "Cast", "CastLike"})


def is_emulable(node: ir.Node) -> bool:
    """Whether a twin in a wider type would mean the same."""
    is_plain = op_of(node) and node.op_type not in _KEPT_OPS
    return bool(is_plain) and not subgraphs(node) and not holds_containers(node)


def integer_widening(editor: Editor, node: ir.Node) -> Widening:
    """For a Where in a type that stock lacks, and a max or min scatter of bools. Else empty."""
    dtype = editor.facts[node.outputs[0]].dtype
    lacks_where = op_of(node) == "Where" and dtype in WHERE_WIDENING
    lacks_scatter = dtype == DataType.BOOL and attribute(node, "reduction") in ("max", "min")
    return {dtype: WHERE_WIDENING[dtype]} if lacks_where or lacks_scatter else {}


def float_widening(editor: Editor, node: ir.Node) -> Widening:
    """For a node that the target lacks in a narrow float type. Else empty."""
    types = {editor.facts[value].dtype for value in (*node.inputs, *node.outputs)}
    if types.isdisjoint(NARROW):
        return {}
    if (node.domain, node.op_type) in CONTRIB_TYPES:
        has_kernel = editor.target.has_bf16_kernels and DataType.BFLOAT16 not in editor.imitated
        return {} if has_kernel or DataType.BFLOAT16 not in types else TO_FLOAT32
    if not is_emulable(node):
        return {}
    # To a quantizing op, float8 is its meaning and not its precision.
    widening = {DataType.BFLOAT16: DataType.FLOAT} if node.op_type in QUANTIZING_OPS else TO_FLOAT32
    stays = all(_can_stay(editor, node, dtype) for dtype in types & widening.keys())
    return {} if stays else widening


def _can_stay(editor: Editor, node: ir.Node, dtype: DataType) -> bool:
    if dtype in editor.imitated:
        if node.op_type not in MOVING_OPS:
            return False
        dtype = STORAGE[dtype]
    return runs_natively(node, dtype, editor.target, editor.opset)


def emulate(editor: Editor, node: ir.Node, widening: Widening) -> ir.Node:
    """Replace the node by its twin in the wider types, between Casts, and give the twin."""
    inputs = list(node.inputs)
    for position, value in enumerate(node.inputs):
        is_condition = (node.op_type, position) == ("Where", 0)
        if value is not None and editor.facts[value].dtype in widening and not is_condition:
            inputs[position] = editor.cast(node, value, widening[editor.facts[value].dtype])
    attributes = attributes_in_float32(node, NARROW & widening.keys())
    twin = editor.insert(node, node.op_type, inputs, attributes, len(node.outputs), node.domain)
    inherit(twin, node)
    guard_product(editor, twin)
    for old, new in zip(node.outputs, twin.outputs, strict=True):
        fact = editor.facts[old]
        if not old.name:
            new.name = ""
            continue
        if fact.dtype in widening:
            editor.facts[new] = replace(fact, dtype=widening[fact.dtype], constant=None)
            if old in editor.facts.undeclarable:
                editor.facts.undeclarable.add(new)
            rounding = {"saturate": 0} if is_float8(fact.dtype) else {}
            new = editor.add(node, "Cast", new, to=fact.dtype, **rounding)
        editor.replace([old], [new])
    return twin


def select(editor: Editor, anchor: ir.Node, condition: ir.Value, *sides: ir.Value) -> ir.Value:
    """A Where that stock can run, if its type is not a narrow float."""
    dtype = editor.facts[sides[0]].dtype
    if dtype not in WHERE_WIDENING:
        return editor.add(anchor, "Where", condition, *sides)
    wide = (editor.add(anchor, "Cast", side, to=WHERE_WIDENING[dtype]) for side in sides)
    return editor.add(anchor, "Cast", editor.add(anchor, "Where", condition, *wide), to=dtype)


def cast_through_float32(editor: Editor, node: ir.Node) -> None:
    dtype = editor.facts[node.outputs[0]].dtype
    wide = editor.add(node, "Cast", operands(node)[0], to=DataType.FLOAT)
    rounding = {"saturate": attribute(node, "saturate", 1)} if is_float8(dtype) else {}
    editor.replace(node.outputs, [editor.add(node, "Cast", wide, to=dtype, **rounding)])
