"""tf2onnx's segment sums, means, maxima and so on become scatters.

It sorts the ids, lists each segment's members in a table as wide as the largest segment, gathers
the data by that table and reduces along its rows:

    ReduceSum(Gather(Concat(data, 0), ScatterND(-1, (sorted ids, place in segment), order)))
        ->   ScatterElements<add>(zeros, ids, data)
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import graphs, indexing, rowwise
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, operands
from ortweld.rewriter.analysis.patterns import Bindings, matched
from ortweld.rewriter.analysis.ranges import counts_to
from ortweld.rewriter.analysis.row_scatters import REDUCIBLE_TYPES
from ortweld.rewriter.editing import narrowing, spreading
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import require_fast_scatter
from ortweld.rewriter.rules.opsets import raise_to_16, raise_to_18, require_raisable_to_18
from ortweld.rewriter.rules.rule import Finding, each

_REDUCTIONS = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min"}
_OPSET_NEEDED = {"add": 16, "mul": 16, "max": 18, "min": 18}
_OLDEST_OPSET = 13


def _segments(op: Any, ids: Any, length: Any) -> tuple[Any, ...]:
    ordered, order = op.TopK(ids, length, _outputs=["ordered", "order"])
    return ordered, order, *op.Unique(ordered, _outputs=4)


def _table(op: Any, ids: Any, length: Any, counting: Any, nobody: Any, data: Any, fill: Any) -> Any:
    ordered, order, _, _, segment, counts = _segments(op, ids, length)
    place = op.Mod(counting, op.Gather(counts, segment))
    columns = (op.Unsqueeze(each, _allow_other_inputs=True) for each in (ordered, place))
    members = op.ScatterND(nobody, op.Concat(*columns, _outputs=["cells"]), order)
    return op.Gather(op.Concat(data, fill, _outputs=["padded"]), members)


def _counts(op: Any, ids: Any, length: Any, zeros: Any) -> Any:
    _, _, distinct, _, _, counts = _segments(op, ids, length)
    return op.ScatterElements(zeros, distinct, counts)


def _match_reduction(editor: Editor, node: ir.Node) -> Finding | None:
    facts, gather = editor.facts, graphs.made_by(node.inputs[0], "Gather")
    found = gather and matched(_table, editor.model, gather)
    if gather is None or not found:
        return None
    reduction, data = _REDUCTIONS[node.op_type], found["data"]
    _require_sorting(editor, node, found, reduction)
    concat, members = (graphs.producer_of(value) for value in operands(gather))
    table = facts[members.outputs[0]].shape or ()
    require(
        attribute(gather, "axis", 0) == attribute(concat, "axis") == 0
        and attribute(members, "reduction", "none") == "none"
        and len(table) == 2
        and _are_pairs(facts, found["cells"])
        and counts_to(facts, found["counting"], rowwise.length_of(facts[found["ids"]]))
        and indexing.is_filled_with(facts, found["nobody"], -1),
        "its table does not provably list each segment's members",
    )
    is_along_rows = rowwise.reduced_axes(facts, node) == [1] and attribute(node, "keepdims", 1) == 0
    require(is_along_rows, "it does not reduce just the members of each segment")
    dtype, shape = facts[data].dtype, facts[data].shape
    require(dtype in REDUCIBLE_TYPES, f"no kernel scatters rows of {dtype.name.lower()}")
    require(shape is not None and 0 not in shape, "its data's shape is unknown or empty")
    identity = _identity(reduction, dtype)
    is_neutral = indexing.is_filled_with(facts, found["fill"], identity)
    is_one_row = (facts[found["fill"]].shape or ())[:1] == (1,)
    require(is_neutral and is_one_row, "its segments are padded with a value that counts")
    rewrite = partial(_reduce, editor, node, found, reduction, identity)
    return Finding(node, _reason(editor, "reduces its segments", reduction), rewrite)


def _match_counts(editor: Editor, node: ir.Node) -> Finding | None:
    found = graphs.made_by(node.inputs[1], "Unique") and matched(_counts, editor.model, node)
    if not found or attribute(node, "reduction", "none") != "none":
        return None
    _require_sorting(editor, node, found, "add")
    require(indexing.is_filled_with(editor.facts, found["zeros"], 0), "it does not start from 0")

    def rewrite() -> None:
        _raise_opset(editor, "add")
        ids = found["ids"]
        ones = spreading.filled(editor, node, 1, ir.DataType.INT64, editor.add(node, "Shape", ids))
        counts = editor.add(node, "ScatterElements", found["zeros"], ids, ones, reduction="add")
        editor.replace_node(node, counts)

    return Finding(node, _reason(editor, "counts its segments' members", "add"), rewrite)


def _require_sorting(editor: Editor, node: ir.Node, found: Bindings, reduction: str) -> None:
    ids, top = editor.facts[found["ids"]], graphs.producer_of(found["ordered"])
    sorts_all = ids.rank == 1 and editor.facts[found["length"]].contents == ids.shape
    require(sorts_all and attribute(top, "sorted", 1) == 1, "it does not provably sort all its ids")
    require(editor.opset >= _OLDEST_OPSET, f"it needs opset {_OLDEST_OPSET} or newer")
    require(not editor.facts[node.outputs[0]].foldable, "it works on constants alone")
    require_fast_scatter(editor, node)
    if editor.opset < _OPSET_NEEDED[reduction] == _OPSET_NEEDED["max"]:
        require_raisable_to_18(editor)


def _are_pairs(facts: Facts, cells: ir.Value) -> bool:
    concat = graphs.producer_of(cells)
    are_columns = all((facts[piece].shape or ())[1:] == (1,) for piece in operands(concat))
    return are_columns and attribute(concat, "axis") in (1, -1)


def _identity(reduction: str, dtype: ir.DataType) -> float:
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    if dtype.is_floating_point():
        return np.inf if reduction == "min" else -np.inf
    return int(dtype.max if reduction == "min" else dtype.min)


def _reason(editor: Editor, action: str, reduction: str) -> str:
    needed = _OPSET_NEEDED[reduction]
    raising = f", for which the model's opset was raised to {needed}"
    return f"{action} in one scatter{raising * (editor.opset < needed)}"


def _raise_opset(editor: Editor, reduction: str) -> None:
    if editor.opset < _OPSET_NEEDED["add"]:
        raise_to_16(editor)
    if editor.opset < _OPSET_NEEDED[reduction]:
        raise_to_18(editor)


def _reduce(
    editor: Editor, node: ir.Node, found: Bindings, reduction: str, identity: float
) -> None:
    _raise_opset(editor, reduction)
    facts, add = editor.facts, partial(editor.add, node)
    ids, data, nobody = found["ids"], found["data"], found["nobody"]
    rank = facts[data].rank or 0
    row = spreading.row_shape(editor, node, data, rank)
    table = indexing.as_broadcast(facts, nobody).shape
    sizes = add("Shape", nobody) if table is None else editor.value(table)
    # The table's width comes of the sort, so it must not be read.
    concat = graphs.made_by(sizes, "Concat")
    is_apart = concat and facts[concat.inputs[0]].shape == (1,)
    count = operands(concat)[0] if concat and is_apart else add("Slice", sizes, [0], [1])
    shape = add("Concat", count, row, axis=0)
    start = spreading.filled(editor, node, identity, facts[data].dtype, shape)
    index = add(
        "Expand", spreading.as_column(editor, node, ids, rank), add("Concat", [1], row, axis=0)
    )
    if rowwise.length_of(facts[data]) != rowwise.length_of(facts[ids]):
        data = _cropped(editor, node, found, index)
    editor.replace_node(node, add("ScatterElements", start, index, data, reduction=reduction))


def _cropped(editor: Editor, node: ir.Node, found: Bindings, index: ir.Value) -> ir.Value:
    """The table names only as many rows of the data as there are ids."""
    add, data = partial(editor.add, node), found["data"]
    readers = {reader for reader in data.consumers() if graphs.op_of(reader) != "Shape"}
    is_own = readers == {found["padded"].producer()} and not data.is_graph_output()
    if not (is_own and narrowing.carriers(editor, data, is_crop=True)):
        return add("Slice", data, [0] * (editor.facts[data].rank or 0), add("Shape", index))
    length = add("Shape", found["ids"])
    return narrowing.narrowed(editor, node, data, lambda x: add("Slice", x, [0], length), True)


def search(editor: Editor) -> Iterator[Finding]:
    if editor.has("Unique"):
        yield from each(*_REDUCTIONS, match=_match_reduction)(editor)
        yield from each("ScatterElements", match=_match_counts)(editor)
