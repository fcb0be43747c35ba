"""Nodes that scatter by the same index share one plan: its check, and its edges grouped by row.

    Compute(..., dst); Compute(..., dst)
        ->   offsets, order = ortweld.Group(rows, dst); Compute(..., dst, offsets, order); ...

A constant index is planned here and now, and its plan stored in the model.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir import DataType

from ortweld import _native
from ortweld.customops.schemas import COMPUTE_OPS, DOMAIN
from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.graphs import attribute
from ortweld.rewriter.analysis.index_uses import Index, Scatter, index_uses
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.editing.spreading import counted
from ortweld.rewriter.editing.welding import index_attributes, weld
from ortweld.rewriter.rules.rule import Finding

# Beyond this a stored plan would mostly be empty rows.
_MAX_STORED_ROWS = 1 << 24


Users: TypeAlias = dict[ir.Node, list[Scatter]]


def search(editor: Editor) -> Iterator[Finding]:
    found: dict[tuple[Hashable, Index, dims.Dim], Users] = defaultdict(lambda: defaultdict(list))
    for node in editor.nodes(*COMPUTE_OPS, domain=DOMAIN):
        for use in index_uses(editor.facts, node):
            if use.index and use.scatter and not use.scatter.is_planned:
                found[node.graph, use.index, use.rows][node].append(use.scatter)
    for (_, index, rows), candidates in found.items():
        users = {node: scatters for node, scatters in candidates.items() if _has_room(editor, node)}
        if users and (keys := _constant_rows(editor, index, rows)) is not None:
            reason = "its constant index is sorted in advance"
            yield Finding(next(iter(users)), reason, partial(_store_plan, editor, users, keys))
        elif len(users) > 1:
            reason = f"its index is sorted once for {len(users)} nodes"
            yield Finding(next(iter(users)), reason, partial(_share_plan, editor, users, index))


def _has_room(editor: Editor, node: ir.Node) -> bool:
    """A definition comes with spare inputs."""
    function = editor.model.functions.get(node.op_identifier())
    return function is not None and len(function.inputs) >= len(node.inputs) + 2


def _constant_rows(editor: Editor, index: Index, rows: dims.Dim) -> NDArray[Any] | None:
    """A constant index, counted from the front. A bad one is left for the kernel to report."""
    tensor = editor.facts[index.tensor].constant
    if tensor is None or tensor.size < 2:
        return None
    array = tensor.numpy() if index.part is None else tensor.numpy()[index.part]
    keys, limit = array.ravel().astype(np.int64), _MAX_STORED_ROWS
    if isinstance(rows, int):
        keys, limit = np.where(keys < 0, keys + rows, keys), min(limit, rows)
    return keys if keys.min() >= 0 and keys.max() < limit else None


def _use_plan(editor: Editor, users: Users, plan: Sequence[ir.Value]) -> None:
    for node, scatters in users.items():
        program = _native.Program.parse(attribute(node, "program"))
        program = program.with_plan([scatter.number for scatter in scatters])
        node.attributes.add(ir.AttrString("program", str(program)))
        first = len(node.inputs)
        node.resize_inputs(first + len(plan))
        for position, value in enumerate(plan, first):
            editor.set_input(node, position, value)


def _store_plan(editor: Editor, users: Users, keys: NDArray[Any]) -> None:
    arrays = (np.concatenate([[0], np.bincount(keys).cumsum()]), np.argsort(keys, kind="stable"))
    _use_plan(editor, users, [editor.constant(array.astype(np.int32)) for array in arrays])


def _share_plan(editor: Editor, users: Users, index: Index) -> None:
    first = next(iter(users))
    entries = index.tensor
    if index.part is not None:
        entries = editor.add(first, "Gather", entries, editor.scalar(index.part))
    attributes = index_attributes(editor)
    sizes = [scatter.row_bytes for scatters in users.values() for scatter in scatters]
    if all(sizes) and not editor.options.deterministic:
        attributes["row_bytes"] = sum(filter(None, sizes))
    shape = _result_shape(editor, first, users[first][0])
    _use_plan(editor, users, add_group(editor, first, shape, entries, attributes).outputs)


def _result_shape(editor: Editor, user: ir.Node, scatter: Scatter) -> ir.Value:
    """Its first size, and the others if the rows may have no elements: no index is read then."""
    is_filled = indexing.has_filled_rows(Fact(shape=scatter.shape))
    needed = scatter.shape[:1] if is_filled else scatter.shape
    sizes = SizeBuilder(editor, user, user.outputs)
    if sizes.can_build(needed):
        return sizes.vector(needed)
    start = scatter.start
    if scatter.entries is not None and (vector := user.inputs[0]):
        shape = editor.add(user, "Slice", vector, [scatter.entries.start], [scatter.entries.stop])
        start = editor.add(user, "Expand", start, shape)
    return editor.add(user, "Shape", start)


def add_group(
    editor: Editor, anchor: ir.Node, shape: ir.Value, index: ir.Value, attributes: dict[str, int]
) -> ir.Node:
    results = define_plan(editor, anchor, shape, index)
    for result in results:  # a plan that would not pay is empty
        editor.facts[result] = Fact(DataType.INT32, (dims.fresh(),))
    return weld(editor, anchor, "Group", [shape, index], results, attributes)


def define_plan(editor: Editor, node: ir.Node, shape: ir.Value, index: ir.Value) -> list[ir.Value]:
    add = editor.add
    rows = add(node, "Gather", shape, [0])
    flat = add(node, "Cast", add(node, "Reshape", index, [-1]), to=DataType.INT64)
    # The definitions of the plan's users check the index.
    some = add(node, "Max", rows, [1])
    keys, length = add(node, "Mod", flat, some), add(node, "Shape", flat)
    counts = add(node, "Cast", counted(editor, node, keys, some), to=DataType.INT32)
    counts = add(node, "Slice", counts, [0], rows)
    padded = add(node, "Concat", editor.constant(np.zeros(1, np.int32)), counts, axis=0)
    offsets = add(node, "CumSum", padded, editor.scalar(0))
    # Among equals TopK takes the lower position first, so this is a stable sort.
    ranking = editor.insert(node, "TopK", [keys, length], {"largest": 0}, outputs=2)
    editor.facts.infer(ranking)
    return [offsets, add(node, "Cast", ranking.outputs[1], to=DataType.INT32)]
