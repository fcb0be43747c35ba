"""Nodes that scatter by the same index share one plan: its check, and its edges grouped by row.

    Aggregate(dst, ...); Aggregate(dst, ...)
        ->   offsets, order = ortweld.Group(rows, dst); Aggregate(dst, ..., offsets, order); ...

A constant index is planned here and now, and its plan stored in the model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from ortweld.customops.schemas import DOMAIN, INPUTS
from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.spreading import filled, row_count
from ortweld.rewriter.editing.welding import index_attributes, weld

# Beyond this a stored plan would mostly be empty rows.
_MAX_STORED_ROWS = 1 << 24


def apply(editor: Editor) -> None:
    users: dict[Hashable, list[ir.Node]] = defaultdict(list)
    for node in editor.nodes():
        if node.domain != DOMAIN or node.op_type not in ("Aggregate", "SegmentSoftmax"):
            continue
        index, rows = _input(node, "index"), _rows(editor, node)
        if index is not None and rows is not None and _input(node, "offsets") is None:
            users[node.graph, index, rows].append(node)
    checked: set[Hashable] = set()
    for nodes in users.values():
        if plan := _stored_plan(editor, nodes[0]) or _shared_plan(editor, nodes):
            for node in nodes:
                for name, value in zip(("offsets", "order"), plan, strict=True):
                    editor.set_input(node, INPUTS[node.op_type].index(name), value)
                _check_source_index_once(editor, node, checked)


def _input(node: ir.Node, name: str) -> ir.Value | None:
    return dict(zip(INPUTS[node.op_type], node.inputs, strict=False)).get(name)


def _rows(editor: Editor, node: ir.Node) -> dims.Dim | None:
    if node.op_type == "Aggregate":
        sizes = editor.facts[node.outputs[0]].shape
    else:
        sizes = editor.facts[_input(node, "rows")].contents
    return sizes[0] if sizes else None


def _check_source_index_once(editor: Editor, node: ir.Node, checked: set[Hashable]) -> None:
    """On CUDA each check is a wait, and one node's is enough to fail the run."""
    index, table = _input(node, "source_index"), editor.facts[_input(node, "source")].shape
    if index is None or not table:
        return
    key = (node.graph, index, table[0])
    if key in checked:
        node.attributes["check"] = ir.AttrInt64("check", 0)
    checked.add(key)


def _stored_plan(editor: Editor, node: ir.Node) -> Sequence[ir.Value] | None:
    tensor, rows = editor.facts[_input(node, "index")].constant, _rows(editor, node)
    if tensor is None or tensor.size < 2:
        return None
    index = tensor.numpy().ravel().astype(np.int64)
    if isinstance(rows, int):
        index = np.where(index < 0, index + rows, index)
    # A bad index is left for the kernel to report.
    if index.min() < 0 or index.max() >= min(
        _MAX_STORED_ROWS, rows if isinstance(rows, int) else np.inf
    ):
        return None
    editor.applied(node, "its constant index is planned in advance")
    offsets = np.concatenate([[0], np.bincount(index).cumsum()])
    return [
        editor.constant(x.astype(np.int32)) for x in (offsets, np.argsort(index, kind="stable"))
    ]


def _shared_plan(editor: Editor, nodes: Sequence[ir.Node]) -> Sequence[ir.Value] | None:
    first = nodes[0]
    index, rows = _input(first, "index"), _rows(editor, first)
    if index is None or rows is None or (len(nodes) == 1 and first.op_type == "Aggregate"):
        return None
    shape = _input(first, "rows")
    if shape is None:
        data, data_shape = _input(first, "data"), _input(first, "data_shape")
        assert data is not None
        whole = data if data_shape is None else editor.add(first, "Expand", data, data_shape)
        shape = row_count(editor, first, rows, whole)
        editor.release(whole)
    results = _define_plan(editor, first, shape, index)
    count = dims.product(editor.facts[index].shape or (dims.fresh(),))
    for result, length in zip(results, (dims.add(rows, 1), count), strict=True):
        editor.facts[result] = Fact(DataType.INT32, (length,))
    group = weld(editor, first, "Group", [shape, index], results, index_attributes(editor))
    editor.release(*results)
    editor.applied(first, f"one plan of its index serves {len(nodes)} node{'s' * (len(nodes) > 1)}")
    return group.outputs


def _define_plan(editor: Editor, node: ir.Node, shape: ir.Value, index: ir.Value) -> list[ir.Value]:
    add = editor.add
    rows = add(node, "Gather", shape, [0])
    flat = add(node, "Cast", add(node, "Reshape", index, [-1]), to=DataType.INT64)
    keys, length = add(node, "Mod", flat, add(node, "Max", rows, [1])), add(node, "Shape", flat)
    zeros, ones = (filled(editor, node, n, DataType.INT32, s) for n, s in ((0, rows), (1, length)))
    counts = add(node, "ScatterElements", zeros, flat, ones, reduction="add")
    padded = add(node, "Concat", editor.constant(np.zeros(1, np.int32)), counts, axis=0)
    offsets = add(node, "CumSum", padded, editor.constant(np.array(0)))
    # Among equals TopK takes the lower position first, so this is a stable sort.
    ranking = editor.insert(node, "TopK", [keys, length], {"largest": 0}, outputs=2)
    editor.facts.infer(ranking)
    return [offsets, add(node, "Cast", ranking.outputs[1], to=DataType.INT32)]
