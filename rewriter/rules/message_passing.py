"""A row scatter takes in the making of its messages, so that no edges x features tensor exists.

    Div(Scatter<add>(zeros, dst, Relu(Mul(Gather(x, src), w))), Max(Scatter<add>(zeros, dst, 1), 1))
        ->   ortweld.Aggregate(shape, 0.0, dst, x, src, w)

Every part but the scatter is optional. An earlier scatter of one value (`include_self=False`) is
taken in as well.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands, optional_input
from ortweld.rewriter.analysis.row_scatters import (
    SCATTER_OPS,
    Operand,
    RowScatter,
    as_row_scatter,
    same_index,
    with_reset,
)
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.spreading import expanded, filled, spread_rows, unexpanded
from ortweld.rewriter.editing.welding import weld_scatter
from ortweld.rewriter.narrow_types import FLOATS

_ACTIVATIONS = {"Relu": "relu", "LeakyRelu": "leaky_relu"}


@dataclass(frozen=True)
class Message:
    source: Operand
    source_index: ir.Value | None = None
    combine: str | None = None
    operand: ir.Value | None = None
    activation: ir.Node | None = None
    is_fill: bool = False
    """The source is one value, which every element of every message has."""


def apply(editor: Editor) -> None:
    facts = editor.facts
    for node in editor.nodes("Div", *SCATTER_OPS, backwards=True):
        is_mean = node.op_type == "Div"
        scatter = _match_mean(facts, node) if is_mean else as_row_scatter(facts, node.outputs[0])
        if scatter is None or scatter.reduction not in ("add", "mul", "max", "min"):
            continue
        result = facts[node.outputs[0]]
        if not result.on_host and (not result.foldable or node.op_type == "ScatterND"):
            scatter = with_reset(facts, scatter)
            _rewrite(editor, node, scatter, _match_message(facts, scatter), is_mean)


def _match_mean(facts: Facts, node: ir.Node) -> RowScatter | None:
    """The sum in `sum / max(count, 1)`, where the count is of the sum's own index."""
    total, divisor = operands(node)
    scatter = as_row_scatter(facts, total)
    if scatter is None or scatter.reduction != "add" or facts[total].dtype not in FLOATS:
        return None
    if total.is_graph_output() or any(
        n is not node and op_of(n) != "Shape" for n in total.consumers()
    ):
        return None
    if expand := made_by(divisor, "Expand"):
        divisor = operands(expand)[0]
    per_row = indexing.varies_only_along(facts[divisor].shape, 0, len(scatter.shape))
    count = _at_least_one(facts, indexing.without_views(divisor))
    counter = None if count is None else as_row_scatter(facts, indexing.without_views(count))
    matches = (
        per_row
        and facts[node.outputs[0]].shape == scatter.shape
        and counter is not None
        and counter.reduction == "add"
        and dims.product(counter.shape) == counter.shape[0] == scatter.shape[0]
        and same_index(facts, counter.index, scatter.index)
        and indexing.is_filled_with(facts, counter.data, 0)
        and indexing.is_filled_with(facts, counter.updates, 1)
    )
    return scatter if matches else None


def _at_least_one(facts: Facts, value: ir.Value) -> ir.Value | None:
    node = made_by(value, "Max", "Clip")
    if node is None or len(operands(node)) != 2 or optional_input(node, 1) is None:
        return None
    a, b = operands(node)
    for count, floor in [(a, b), (b, a)][: 2 if node.op_type == "Max" else 1]:
        if facts[floor].is_single and indexing.is_filled_with(facts, floor, 1):
            return count
    return None


def _match_message(facts: Facts, scatter: RowScatter) -> Message:
    updates = scatter.updates
    fill = indexing.fill_value(facts, updates)
    if fill is not None and (facts[updates].shape or ())[:1] == (scatter.count,):
        return Message(fill, is_fill=True)
    if facts[updates].dtype not in FLOATS:
        return _match_source(facts, updates)
    activation = made_by(updates, *_ACTIVATIONS)
    if activation is not None and not _is_needed_anyway(updates):
        return replace(
            _match_combination(facts, operands(activation)[0], scatter), activation=activation
        )
    return _match_combination(facts, updates, scatter)


def _match_combination(facts: Facts, value: ir.Value, scatter: RowScatter) -> Message:
    node = made_by(value, "Mul", "Add")
    if node is None or _is_needed_anyway(value):
        return _match_source(facts, value)
    a, b = operands(node)
    fits = [
        replace(_match_source(facts, source), combine=node.op_type.lower(), operand=operand)
        for source, operand in ((a, b), (b, a))
        if facts[source].rank == len(scatter.shape)
        and (facts[source].shape or ())[1:] == scatter.shape[1:]
        and _is_per_head(facts[operand].shape, scatter.shape)
    ]
    return max(fits, key=lambda message: message.source_index is not None, default=Message(value))


def _match_source(facts: Facts, value: ir.Value) -> Message:
    source, index = indexing.as_row_gather(facts, value) or (value, None)
    return Message(source, index)


def _is_needed_anyway(value: ir.Value) -> bool:
    """Whether it stays whatever scatters do, so that reading it is cheaper than making it again."""
    readers = {op_of(node) for node in value.consumers()} - {"Shape", "Slice", "ReduceMin"}
    return value.is_graph_output() or len(readers) > 1


def _is_per_head(operand: dims.Shape | None, rows: dims.Shape) -> bool:
    """Whether it spans a row's leading dimensions, if any, and is 1 in the rest."""
    if operand is None or len(operand) > len(rows):
        return False
    sizes = [*(1,) * (len(rows) - len(operand)), *operand][1:]
    while sizes and sizes[-1] == 1:
        sizes.pop()
    return tuple(sizes) == rows[1 : 1 + len(sizes)]


def _rewrite(
    editor: Editor, node: ir.Node, scatter: RowScatter, message: Message, is_mean: bool
) -> None:
    data, data_shape = unexpanded(editor, scatter.data)
    index, source = editor.value(scatter.index), editor.value(message.source)
    start = expanded(editor, node, data, data_shape)
    if message.is_fill:
        if editor.facts[source].rank:
            source = editor.add(node, "Reshape", source, [])
        row_shape = editor.add(
            node, "Slice", editor.add(node, "Shape", start), [1], [len(scatter.shape)]
        )
        length = editor.add(node, "Shape", editor.add(node, "Reshape", index, [-1]))
        updates = editor.add(
            node, "Expand", source, editor.add(node, "Concat", length, row_shape, axis=0)
        )
    else:
        updates = _define_message(editor, node, source, message)
    if updates is not source:
        editor.facts[updates] = replace(editor.facts[scatter.updates], constant=None)
    inputs = {"data_shape": data_shape, "data": data, "index": index, "source": source}
    inputs.update(source_index=message.source_index, operand=message.operand)

    attributes: dict[str, Any] = {"reduction": scatter.reduction}
    indices = spread_rows(editor, node, index, updates)
    if scatter.reset is not None:
        attributes["reset"] = how = scatter.reset[0]
        inputs["reset_value"] = value = editor.value(scatter.reset[1])
        resets = editor.add(node, "Expand", value, editor.add(node, "Shape", updates))
        start = editor.add(node, "ScatterElements", start, indices, resets, reduction=how)
    result = editor.add(
        node, "ScatterElements", start, indices, updates, reduction=scatter.reduction
    )
    if is_mean:
        attributes["divide_by_count"] = 1
        result = editor.add(node, "Div", result, _define_count(editor, node, start, indices))
    if message.combine is not None:
        attributes["combine"] = message.combine
    if message.activation is not None:
        attributes["activation"] = _ACTIVATIONS[message.activation.op_type]
        if message.activation.op_type == "LeakyRelu":
            attributes["slope"] = attribute(message.activation, "alpha", 0.01)
    editor.applied(scatter.node, _summary(message, attributes))
    weld_scatter(editor, node, "Aggregate", inputs, result, attributes)


def _define_message(editor: Editor, node: ir.Node, source: ir.Value, message: Message) -> ir.Value:
    if message.source_index is not None:
        source = editor.add(
            node, "Gather", source, editor.add(node, "Reshape", message.source_index, [-1])
        )
    if message.combine is not None and message.operand is not None:
        source = editor.add(node, message.combine.title(), source, message.operand)
    if message.activation is not None:
        source = editor.add(
            node, message.activation.op_type, source, **message.activation.attributes
        )
    return source


def _define_count(editor: Editor, node: ir.Node, data: ir.Value, indices: ir.Value) -> ir.Value:
    """How many updates each row gets, and at least 1."""
    dtype, rank = editor.facts[data].dtype, editor.facts[data].rank or 1
    if rank > 1:
        corner = ([0] * (rank - 1), [1] * (rank - 1), list(range(1, rank)))
        data, indices = (editor.add(node, "Slice", value, *corner) for value in (data, indices))
    zeros = filled(editor, node, 0, dtype, editor.add(node, "Shape", data))
    ones = filled(editor, node, 1, dtype, editor.add(node, "Shape", indices))
    count = editor.add(node, "ScatterElements", zeros, indices, ones, reduction="add")
    return editor.add(node, "Max", count, editor.constant(np.ones((), dtype.numpy())))


def _summary(message: Message, attributes: dict[str, Any]) -> str:
    steps = [
        "gather" if message.source_index is not None else None,
        attributes.get("combine"),
        attributes.get("activation"),
        "reset" if "reset" in attributes else None,
        "mean" if "divide_by_count" in attributes else f"scatter-{attributes['reduction']}",
    ]
    return ", ".join(step for step in steps if step) + " by rows in one pass"
