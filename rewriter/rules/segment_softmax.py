"""A softmax over the edges that share a destination becomes one node.

e = Exp(Sub(scores, Gather(Scatter<max>(floor, dst, scores), dst)))
Div(e, Gather(Add(Scatter<add>(zeros, dst, e), epsilon), dst))
    ->   ortweld.SegmentSoftmax(rows, dst, scores, floor, epsilon)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import made_by, operands
from ortweld.rewriter.analysis.row_scatters import (
    RowScatter,
    as_row_scatter,
    same_index,
    with_reset,
)
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.spreading import filled, row_count, spread_rows
from ortweld.rewriter.editing.welding import weld_scatter


@dataclass(frozen=True)
class Softmax:
    maximum: RowScatter
    floor: NDArray[Any]
    """What each segment's maximum starts from."""
    epsilon: NDArray[Any]


def apply(editor: Editor) -> None:
    for node in editor.nodes("Div"):
        if softmax := _match(editor.facts, node):
            _rewrite(editor, node, softmax)


def _match(facts: Facts, node: ir.Node) -> Softmax | None:
    weights, divisor = operands(node)
    exp = made_by(weights, "Exp")
    difference = made_by(exp.inputs[0], "Sub") if exp else None
    if difference is None:
        return None
    scores, shift = operands(difference)
    peaks, sums = (indexing.as_row_gather(facts, value) for value in (shift, divisor))
    if peaks is None or sums is None:
        return None
    totals, epsilon = _without_epsilon(facts, sums[0])
    maximum, total = as_row_scatter(facts, peaks[0]), as_row_scatter(facts, totals)
    if maximum is None or total is None:
        return None
    maximum = with_reset(facts, maximum)
    floor = _floor_of(facts, maximum)
    matches = (
        (maximum.reduction, total.reduction) == ("max", "add")
        and maximum.updates is scores
        and total.updates is weights
        and maximum.shape == total.shape
        and indexing.is_filled_with(facts, total.data, 0)
        and all(same_index(facts, maximum.index, i) for i in (total.index, peaks[1], sums[1]))
    )
    return Softmax(maximum, floor, epsilon) if matches and floor is not None else None


def _without_epsilon(facts: Facts, value: ir.Value) -> tuple[ir.Value, NDArray[Any]]:
    if node := made_by(value, "Add"):
        for total, other in (operands(node), operands(node)[::-1]):
            epsilon = facts[other].scalar
            if epsilon is not None and facts[total].shape == facts[value].shape:
                return total, epsilon
    return value, np.zeros((), facts[value].dtype.numpy())


def _floor_of(facts: Facts, maximum: RowScatter) -> NDArray[Any] | None:
    """Only rows that have edges are read, so a reset is simply where they start."""
    start = indexing.fill_value(facts, maximum.data)
    how, reset = maximum.reset or ("none", start)
    if not isinstance(start, np.ndarray) or not isinstance(reset, np.ndarray):
        return None
    return (
        reset
        if how == "none"
        else np.asarray((np.maximum if how == "max" else np.minimum)(start, reset))
    )


def _rewrite(editor: Editor, node: ir.Node, softmax: Softmax) -> None:
    maximum, add = softmax.maximum, editor.add
    index, scores = editor.value(maximum.index), maximum.updates
    rows = row_count(editor, node, maximum.shape[0], maximum.data)
    floor, epsilon = editor.constant(softmax.floor), editor.constant(softmax.epsilon)

    row_shape = add(node, "Slice", add(node, "Shape", scores), [1], [len(maximum.shape)])
    shape = add(node, "Concat", add(node, "Gather", rows, [0]), row_shape, axis=0)
    indices, flat = spread_rows(editor, node, index, scores), add(node, "Reshape", index, [-1])
    peaks = add(
        node, "ScatterElements", add(node, "Expand", floor, shape), indices, scores, reduction="max"
    )
    weights = add(node, "Exp", add(node, "Sub", scores, add(node, "Gather", peaks, flat)))
    zeros = filled(editor, node, 0, editor.facts[scores].dtype, shape)
    totals = add(
        node, "Add", add(node, "ScatterElements", zeros, indices, weights, reduction="add"), epsilon
    )
    result = add(node, "Div", weights, add(node, "Gather", totals, flat))

    editor.applied(node, "max, subtract, exp, sum and divide by segments in one node")
    inputs = {"rows": rows, "index": index, "scores": scores, "floor": floor, "epsilon": epsilon}
    weld_scatter(editor, node, "SegmentSoftmax", inputs, result, {})
