"""Any ScatterElements, and ScatterND with a reduction, reads its operands unexpanded.

    ScatterElements(ConstantOfShape(s), Expand(index, t), updates)
        ->   ortweld.ScatterElements(s, t, 0.0, index, updates)

The kernel finds out at run time whether whole rows move.
"""

from functools import partial
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType

from ortweld import _native
from ortweld.rewriter.analysis import indexing
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import attribute, operands
from ortweld.rewriter.analysis.ranges import is_in_range
from ortweld.rewriter.analysis.row_scatters import REDUCIBLE_TYPES, SCATTER_OPS
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.spreading import expanded, filled, unexpanded
from ortweld.rewriter.editing.welding import require_weldable, weld_scatter
from ortweld.rewriter.narrow_types import FLOATS, wide
from ortweld.rewriter.rules.rule import Finding, each

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")
_COPYABLE_TYPES = (
    FLOATS
    | REDUCIBLE_TYPES
    | {DataType.BOOL, DataType.INT8, DataType.INT16}
    | {DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64}
)


def _match(editor: Editor, node: ir.Node) -> Finding:
    reduction, result = attribute(node, "reduction", "none"), editor.facts[node.outputs[0]]
    overwrites, is_nd = reduction == "none", node.op_type == "ScatterND"
    require(reduction in _REDUCTIONS, "its reduction is unknown")
    require(not (is_nd and overwrites), "without a reduction, ONNX Runtime is already fast")
    require(
        result.dtype in (_COPYABLE_TYPES if overwrites else REDUCIBLE_TYPES),
        f"no kernel has the reduction {reduction} for {result.dtype.name.lower()}",
    )
    most = _native.MAX_SCATTER_RANK
    require((result.rank or 0) <= most, f"it has more than {most} dimensions")
    require_weldable(editor, node)
    require(not (result.on_host or result.foldable), "it works on shapes or constants alone")
    require(
        0 not in (editor.facts[node.inputs[1]].shape or ()) or reduction == "mean", "it is empty"
    )
    unexpands = (
        not is_nd and indexing.as_broadcast(editor.facts, operands(node)[1]).shape is not None
    )
    if overwrites and editor.target.overwrites_fast and not editor.options.deterministic:
        require(unexpands, "with a full index and no reduction, ONNX Runtime is as fast on CUDA")
    reason = "its index is no longer expanded" if unexpands else "runs on ortweld's kernel"
    return Finding(node, reason, partial(_rewrite, editor, node))


def _rewrite(editor: Editor, node: ir.Node) -> None:
    data, indices, updates = operands(node)
    reduction = attribute(node, "reduction", "none")
    attributes: dict[str, Any] = {} if reduction == "none" else {"reduction": reduction}
    inputs = dict(zip(("data", "data_shape"), unexpanded(editor, data), strict=True))
    inputs.update(indices=indices, updates=updates)
    settings = {}
    if node.op_type == "ScatterElements":
        attributes["axis"] = attribute(node, "axis", 0)
        source, shape = unexpanded(editor, indices)
        whole = indexing.without_crop(editor.facts, updates, indices)
        inputs.update(indices=source, indices_shape=shape, updates=whole)
        indices = expanded(editor, node, source, shape)
        if editor.target.is_device and is_in_range(editor.facts, source, data, attributes["axis"]):
            settings["check"] = 0  # which would wait for the device
        if whole is not updates:
            starts = [0] * (editor.facts[operands(node)[1]].rank or 0)
            updates = editor.add(node, "Slice", whole, starts, editor.add(node, "Shape", indices))
            settings["crop"] = 1
    elif editor.facts[indices].dtype == DataType.INT32:  # only opset 29's ScatterND takes these
        indices = editor.add(node, "Cast", indices, to=DataType.INT64)
    assert inputs["data"] is not None
    data = expanded(editor, node, inputs["data"], inputs["data_shape"])
    if reduction == "mean":
        definition = spelled_mean(editor, node, data, indices, updates, attributes)
    else:
        definition = editor.add(node, node.op_type, data, indices, updates, **attributes)
    weld_scatter(editor, node, node.op_type, inputs, definition, attributes | settings)


def spelled_mean(
    editor: Editor,
    node: ir.Node,
    data: ir.Value,
    indices: ir.Value,
    updates: ir.Value,
    attributes: dict[str, Any],
) -> ir.Value:
    """Opset 29's mean, in ops that ONNX Runtime has."""
    dtype = editor.facts[data].dtype
    exact = {DataType.FLOAT: DataType.DOUBLE, DataType.INT32: DataType.INT64}.get(
        dtype, wide(dtype)
    )

    def add_up(start: ir.Value, terms: ir.Value) -> ir.Value:
        return editor.add(
            node, node.op_type, start, indices, terms, **attributes | {"reduction": "add"}
        )

    sides = (data, updates)
    total = add_up(*(editor.add(node, "Cast", value, to=exact) for value in sides))
    count = add_up(*(filled(editor, node, 1, exact, editor.add(node, "Shape", x)) for x in sides))
    if dtype not in FLOATS:  # round down, where Div would truncate
        total = editor.add(node, "Sub", total, editor.add(node, "Mod", total, count))
    return editor.add(node, "Cast", editor.add(node, "Div", total, count), to=dtype)


search = each(*SCATTER_OPS, match=_match, backwards=True)
