"""Recognizes computed indices that count along one axis, such as a block's coordinates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import dims, indexing, masks
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands
from ortweld.rewriter.analysis.ranges import counts_to

_MAX_INSPECTED = 1 << 24
_MAX_FORKS = 6


@dataclass(frozen=True)
class Ramp:
    """The integers `first + p // repeats % length`, at the positions p = 0, 1, ...

    `first` is `shift`, plus one element of each tensor among `offsets`.
    """

    repeats: dims.Dim = 1
    length: dims.Dim = 1
    shift: int = 0
    offsets: tuple[tuple[ir.Value, int], ...] = ()


def ramp_of(
    facts: Facts, value: ir.Value, column: int = 0, width: int = 1, forks: int = 0
) -> Ramp | None:
    """For one column of the value's elements, taken in rows of this width."""
    while (node := value.producer()) and _keeps_elements(facts, node):
        value = operands(node)[0]
    shape, tensor = facts[value].shape, facts[value].constant
    if shape is None or forks > _MAX_FORKS or facts[value].dtype not in masks.INDEX_TYPES:
        return None
    if tensor is not None:
        is_small = 0 < tensor.size <= _MAX_INSPECTED
        return _constant_ramp(tensor.numpy().ravel()[column::width]) if is_small else None
    if dims.product(shape) == width and op_of(node) != "Range":
        numbers = facts[value].integers
        return Ramp(shift=numbers[column]) if numbers else Ramp(offsets=((value, column),))
    if isinstance(fill := indexing.fill_value(facts, value), np.ndarray):
        return Ramp(shift=int(fill))
    if width == 1 and counts_to(facts, value, dims.product(shape)):
        return Ramp(length=dims.product(shape))
    if node is None or (width > 1 and shape[-1] != width):
        return None
    if op_of(node) == "Concat" and attribute(node, "axis") in (-1, len(shape) - 1) and width > 1:
        return _ramp_of_piece(facts, node, column, forks)
    if op_of(node) not in ("Expand", "Add"):
        return None
    terms = operands(node)[: 2 if node.op_type == "Add" else 1]
    ramps = [_stretched(facts, term, shape, column, width, forks + 1) for term in terms]
    return _sum([ramp for ramp in ramps if ramp]) if all(ramps) else None


def _keeps_elements(facts: Facts, node: ir.Node) -> bool:
    if op_of(node) != "Mul":
        return masks.passes_on(facts, node)
    is_one = indexing.is_filled_with(facts, operands(node)[1], 1)
    return is_one and facts[node.inputs[1]].is_single


def _constant_ramp(numbers: NDArray[Any]) -> Ramp | None:
    steps = numbers.astype(np.int64) - int(numbers[0])
    repeats, length = int(np.argmax(steps != 0)) or 1, int(steps.max()) + 1
    fits = np.array_equal(steps, np.arange(len(steps)) // repeats % max(length, 1))
    return Ramp(repeats, length, int(numbers[0])) if fits else None


def _ramp_of_piece(facts: Facts, concat: ir.Node, column: int, forks: int) -> Ramp | None:
    space = (facts[concat.outputs[0]].shape or ())[:-1]
    for piece in operands(concat):
        *own, width = facts[piece].shape or (None,)
        if not isinstance(width, int) or tuple(own) != space:
            return None
        if column < width:
            return ramp_of(facts, piece, column, width, forks + 1)
        column -= width
    return None


def _stretched(
    facts: Facts, value: ir.Value, target: dims.Shape, column: int, width: int, forks: int
) -> Ramp | None:
    """The ramp of a value that is broadcast."""
    own = facts[value].shape
    if own is None:
        return None
    own = (1,) * (len(target) - len(own)) + own
    has_columns = width > 1 and own[-1] == width
    if width > 1 and not has_columns and own[-1] != 1:
        return None
    ramp = ramp_of(facts, value, *((column, width) if has_columns else (0, 1)), forks)
    if ramp is None or ramp.length == 1:
        return ramp
    if width > 1:
        own, target = own[:-1], target[:-1]
    for axis in range(len(own)):
        after = dims.product(own[axis + 1 :])
        if (own[axis], target[axis], after) == (ramp.length, ramp.length, ramp.repeats):
            return replace(ramp, repeats=dims.product(target[axis + 1 :]))
        # Only axes before those that the ramp runs through are stretched.
        period = dims.multiply(ramp.repeats, ramp.length)
        if own[axis:] == target[axis:] and dims.divide(dims.product(own[axis:]), period):
            return ramp
    return None


def _sum(ramps: list[Ramp]) -> Ramp | None:
    rising = [ramp for ramp in ramps if ramp.length != 1]
    offsets = tuple(offset for ramp in ramps for offset in ramp.offsets)
    shift = sum(ramp.shift for ramp in ramps)
    if len(rising) > 1 or abs(shift) >= 2**31:
        return None
    return replace((rising or ramps)[0], shift=shift, offsets=offsets)


def block_of(facts: Facts, indices: ir.Value) -> list[Ramp] | None:
    """A ramp for each axis, if a ScatterND's indices list all coordinates of a block, in order."""
    *space, width = facts[indices].shape or (None,)
    if not isinstance(width, int) or not 1 < width <= 8:
        return None
    ramps: list[Ramp] = []
    repeats: dims.Dim = 1
    for column in reversed(range(width)):
        ramp = ramp_of(facts, indices, column, width)
        if ramp is None or (ramp.length != 1 and ramp.repeats != repeats):
            return None
        ramps.insert(0, ramp)
        repeats = dims.multiply(repeats, ramp.length)
    return ramps if repeats == dims.product(size for size in space if size is not None) else None


def window_starts(facts: Facts, index: ir.Value, width: int) -> ir.Value | NDArray[Any] | None:
    """The first of each row, in whatever shape, if the index's rows of this width rise by 1."""
    count = dims.product((facts[index].shape or ())[:-1])
    index = masks.origin(facts, index)
    if (tensor := facts[index].constant) is not None and tensor.size <= _MAX_INSPECTED:
        rows = tensor.numpy().reshape(-1, width)
        return rows[:, 0].copy() if (np.diff(rows.astype(np.int64)) == 1).all() else None
    node, shape = made_by(index, "Add"), facts[index].shape
    if node is None or shape is None:
        return None
    for starts, steps in (operands(node), operands(node)[::-1]):
        steps = _without_narrowing(steps)
        if _stretched(facts, steps, shape, 0, 1, 0) != Ramp(length=width):
            continue
        while (expand := made_by(starts, "Expand")) and not masks.passes_on(facts, expand):
            starts = operands(expand)[0]
        own = facts[starts].shape or ()
        axis = max(k for k, size in enumerate(shape) if size != 1)
        is_column = len(own) == len(shape) and own[:axis] == shape[:axis] and own[axis] == 1
        if is_column and shape[axis] == width and dims.product(own) == count:
            return starts
    return None


def _without_narrowing(steps: ir.Value) -> ir.Value:
    """JAX counts in int64, and adds in int32. A window is far shorter than that can hold."""
    cast = made_by(steps, "Cast")
    return operands(cast)[0] if cast else steps
