"""Nodes that scatter by the same index share one plan: its check, and its edges grouped by row.

    Aggregate(dst, ...); Aggregate(dst, ...)
        ->   offsets, order = ortweld.Group(rows, dst); Aggregate(dst, ..., offsets, order); ...

A constant index is planned here and now, and its plan stored in the model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir import DataType

from ortweld.customops.schemas import INPUTS
from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.spreading import expanded, filled, row_count
from ortweld.rewriter.editing.welding import index_attributes, named_input, weld
from ortweld.rewriter.rules.index_checks import row_nodes, rows_of
from ortweld.rewriter.rules.rule import Finding

# Beyond this a stored plan would mostly be empty rows.
_MAX_STORED_ROWS = 1 << 24


def search(editor: Editor) -> Iterator[Finding]:
    users: dict[tuple[Hashable, ir.Value, dims.Dim], list[ir.Node]] = defaultdict(list)
    for node in row_nodes(editor):
        index, rows = named_input(node, "index"), rows_of(editor, node)
        if index is not None and rows is not None and named_input(node, "offsets") is None:
            users[node.graph, index, rows].append(node)
    for (_, index, rows), nodes in users.items():
        if (keys := _constant_rows(editor, index, rows)) is not None:
            reason = "its constant index is planned in advance"
            yield Finding(nodes[0], reason, partial(_store_plan, editor, nodes, keys))
        elif len(nodes) > 1 or nodes[0].op_type == "SegmentSoftmax":
            reason = f"one plan of its index serves {len(nodes)} node{'s' * (len(nodes) > 1)}"
            yield Finding(nodes[0], reason, partial(_share_plan, editor, nodes, index, rows))


def _constant_rows(editor: Editor, index: ir.Value, rows: dims.Dim) -> NDArray[Any] | None:
    """A constant index, counted from the front. A bad one is left for the kernel to report."""
    tensor = editor.facts[index].constant
    if tensor is None or tensor.size < 2:
        return None
    keys, limit = tensor.numpy().ravel().astype(np.int64), _MAX_STORED_ROWS
    if isinstance(rows, int):
        keys, limit = np.where(keys < 0, keys + rows, keys), min(limit, rows)
    return keys if keys.min() >= 0 and keys.max() < limit else None


def _use_plan(editor: Editor, nodes: Sequence[ir.Node], plan: Sequence[ir.Value]) -> None:
    for node in nodes:
        names = INPUTS[node.op_type]
        node.resize_inputs(len(names))
        for name, value in zip(("offsets", "order"), plan, strict=True):
            editor.set_input(node, names.index(name), value)


def _store_plan(editor: Editor, nodes: Sequence[ir.Node], keys: NDArray[Any]) -> None:
    arrays = (np.concatenate([[0], np.bincount(keys).cumsum()]), np.argsort(keys, kind="stable"))
    _use_plan(editor, nodes, [editor.constant(array.astype(np.int32)) for array in arrays])


def _share_plan(editor: Editor, nodes: Sequence[ir.Node], index: ir.Value, rows: dims.Dim) -> None:
    first = nodes[0]
    shape, data = named_input(first, "rows"), named_input(first, "data")
    if shape is None:
        assert data is not None
        whole = expanded(editor, first, data, named_input(first, "data_shape"))
        shape = row_count(editor, first, rows, whole)
    results = _define_plan(editor, first, shape, index)
    count = dims.product(editor.facts[index].shape or (dims.fresh(),))
    for result, length in zip(results, (dims.add(rows, 1), count), strict=True):
        editor.facts[result] = Fact(DataType.INT32, (length,))
    group = weld(editor, first, "Group", [shape, index], results, index_attributes(editor))
    _use_plan(editor, nodes, group.outputs)


def _define_plan(editor: Editor, node: ir.Node, shape: ir.Value, index: ir.Value) -> list[ir.Value]:
    add = editor.add
    rows = add(node, "Gather", shape, [0])
    flat = add(node, "Cast", add(node, "Reshape", index, [-1]), to=DataType.INT64)
    # The definitions of the plan's users check the index.
    some = add(node, "Max", rows, [1])
    keys, length = add(node, "Mod", flat, some), add(node, "Shape", flat)
    zeros, ones = (filled(editor, node, n, DataType.INT32, s) for n, s in ((0, some), (1, length)))
    counts = add(node, "ScatterElements", zeros, keys, ones, reduction="add")
    counts = add(node, "Slice", counts, [0], rows)
    padded = add(node, "Concat", editor.constant(np.zeros(1, np.int32)), counts, axis=0)
    offsets = add(node, "CumSum", padded, editor.constant(np.array(0)))
    # Among equals TopK takes the lower position first, so this is a stable sort.
    ranking = editor.insert(node, "TopK", [keys, length], {"largest": 0}, outputs=2)
    editor.facts.infer(ranking)
    return [offsets, add(node, "Cast", ranking.outputs[1], to=DataType.INT32)]
