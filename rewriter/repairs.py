"""`--repair`: makes the nodes in analysis/exporter_bugs.py compute what PyTorch did.

It writes standard ops, in the spelling that the rules then fuse.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld.customops.schemas import TARGET_KEY
from ortweld.errors import ModelError, OptionError, first_cause
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.exporter_bugs import (
    OPSET_WITH_REDUCTIONS,
    SUSPECTS,
    Bug,
    Kind,
    find_bugs,
)
from ortweld.rewriter.analysis.row_scatters import as_row_scatter
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.pruning import prune
from ortweld.rewriter.editing.spreading import as_column, filled
from ortweld.rewriter.options import Options
from ortweld.rewriter.report import Decision, Report

REPAIRED_KEY = "ortweld.repaired"
"""Its value lists the nodes that the user confirmed, so that `verify` can repair A alike."""


def repair(model: ir.Model, confirmed: Collection[str], report: Report) -> None:
    """Changes a prepared model."""
    was_repaired = REPAIRED_KEY in model.metadata_props
    if TARGET_KEY in model.metadata_props and not was_repaired:
        report.warnings.append(
            "the model is already rewritten, which hides exporter bugs: repair the original"
        )
    earlier = confirmed_nodes(model.metadata_props)
    editor = Editor(model, Options())
    exported_at = editor.opset
    bugs = _to_mend(editor, exported_at, set(confirmed) - set(earlier))
    if not bugs:
        return
    if exported_at < OPSET_WITH_REDUCTIONS and any(bug.kind is Kind.SUM for bug in bugs):
        _raise_opset(model)
        editor = Editor(model, Options())
        bugs = _to_mend(editor, exported_at, set(confirmed) - set(earlier))
        reason = f"raised from {exported_at} to {editor.opset}, where a scatter can add"
        report.applied.append(Decision("opset", model.graph.name or "", "Graph", reason))
    for bug in bugs:
        name, op_type = graphs.describe(bug.node), bug.node.op_type
        report.applied.append(Decision("repair", name, op_type, _MENDERS[bug.kind](editor, bug)))
    prune(editor)
    model.metadata_props[REPAIRED_KEY] = json.dumps(sorted({*earlier, *confirmed}))


def confirmed_nodes(metadata: Mapping[str, str]) -> list[str]:
    try:
        return [str(name) for name in json.loads(metadata.get(REPAIRED_KEY, "[]"))]
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"the model's {REPAIRED_KEY} metadata is damaged") from error


def _to_mend(editor: Editor, exported_at: int, confirmed: set[str]) -> list[Bug]:
    bugs = list(find_bugs(editor.nodes(*SUSPECTS), editor.facts, exported_at))
    sums = {graphs.describe(bug.node) for bug in bugs if bug.kind is Kind.SUM}
    if unknown := confirmed - sums:
        raise OptionError(f"no overwrite that may be a sum is named {min(unknown)!r}")
    return [bug for bug in bugs if bug.doubt is None or graphs.describe(bug.node) in confirmed]


def _raise_opset(model: ir.Model) -> None:
    from onnxscript import version_converter  # slow to import, and seldom needed

    advice = f"export the model at opset {OPSET_WITH_REDUCTIONS} or newer"
    try:
        version_converter.convert_version(model, OPSET_WITH_REDUCTIONS, fallback=True)
    except (ir.passes.PassError, RuntimeError, ValueError) as error:
        raise ModelError(f"cannot raise the opset ({first_cause(error)}): {advice}") from error
    if model.opset_imports[""] != OPSET_WITH_REDUCTIONS:
        raise ModelError(f"a repair needs a newer opset, and ONNX's converter failed: {advice}")


def _set_reduction(node: ir.Node, reduction: str) -> None:
    node.attributes.add(ir.AttrString("reduction", reduction))


def _mend_sum(editor: Editor, bug: Bug) -> str:
    """PyTorch adds each update to the data, so the zeros and the Add go."""
    node, (total,) = bug.node, bug.node.outputs[0].consumers()
    _set_reduction(node, "add")
    base = graphs.operands(total)[0]
    attributes = {name: attr.value for name, attr in node.attributes.items()}
    result = editor.add(total, node.op_type, base, *graphs.operands(node)[1:], **attributes)
    if made := result.producer():
        made.name, node.name = node.name or made.name, made.name
    editor.replace(total.outputs, [result])
    return "it now adds repeated indices"


def _mend_extreme(editor: Editor, bug: Bug) -> str:
    first, dtype = bug.first, editor.facts[bug.node.outputs[0]].dtype
    assert first is not None
    is_max = bug.kind is not Kind.MIN
    if dtype.is_floating_point():
        start = -np.inf if is_max else np.inf
    else:
        start = int(dtype.min if is_max else dtype.max)
    shape = editor.add(first, "Shape", graphs.operands(first)[1])
    editor.set_input(first, 2, filled(editor, first, start, dtype, shape))
    _set_reduction(first, "none")
    return f"its {'maximum' if is_max else 'minimum'} no longer starts from 0"


def _mend_empty_bag(editor: Editor, bug: Bug) -> str:
    reducer = bug.first
    assert reducer is not None
    add, (rows, *axes) = partial(editor.add, reducer), graphs.operands(reducer)
    gather = graphs.made_by(rows, "Gather")
    bag = gather and graphs.made_by(gather.inputs[1], "Slice")
    assert bag is not None
    largest = add("ReduceMax", rows, *axes, **reducer.attributes)
    zeros = filled(editor, reducer, 0, editor.facts[rows].dtype, add("Shape", largest))
    is_empty = add("Reshape", add("Equal", *graphs.operands(bag)[1:3]), [])
    editor.replace(reducer.outputs, [add("Where", is_empty, zeros, largest)])
    return "an empty bag now gives zeros"


def _mend_mean(editor: Editor, bug: Bug) -> str:
    node, add = bug.node, partial(editor.add, bug.node)
    data, indices, updates = graphs.operands(node)
    dtype, axis = editor.facts[data].dtype, graphs.attribute(node, "axis", 0)
    total = add("ScatterElements", data, indices, updates, axis=axis, reduction="add")
    if made := total.producer():
        made.name, node.name = node.name or made.name, made.name
    count = _count(editor, node, start=int(bug.counts_data))
    if dtype.is_integer():
        total = add("Sub", total, add("Mod", total, count))  # PyTorch rounds down
    editor.replace(node.outputs, [add("Div", total, count)])
    return f"it now takes the mean, with include_self={bug.counts_data}"


def _count(editor: Editor, node: ir.Node, start: int) -> ir.Value:
    """How many terms each element of a scatter's result has, and at least 1."""
    add, (data, indices, _) = partial(editor.add, node), graphs.operands(node)
    dtype, axis = editor.facts[data].dtype, graphs.attribute(node, "axis", 0)
    shape, rows = add("Shape", data), as_row_scatter(editor.facts, node.outputs[0])
    if rows is not None:
        # One count serves a whole row.
        indices = add("Reshape", editor.value(rows.index), [-1])
        if rows.count != rows.positions:
            length = add("Gather", add("Shape", graphs.operands(node)[1]), [0])
            indices = add("Expand", indices, length)
        shape, axis = add("Gather", shape, [0]), 0
    ones = filled(editor, node, 1, dtype, add("Shape", indices))
    starts = filled(editor, node, start, dtype, shape)
    count = add("ScatterElements", starts, indices, ones, axis=axis, reduction="add")
    if not start:
        count = add("Max", count, editor.constant(np.ones((), dtype.numpy())))
    return count if rows is None else as_column(editor, node, count, len(rows.shape))


_MENDERS = {
    Kind.SUM: _mend_sum,
    Kind.MEAN: _mend_mean,
    Kind.EMPTY_BAG: _mend_empty_bag,
    **dict.fromkeys((Kind.MAX, Kind.MIN, Kind.SOFTMAX), _mend_extreme),
}
