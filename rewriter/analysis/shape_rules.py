"""Shapes and contents of the ops for which ONNX's own inference loses symbolic sizes.

A rule returns None where it knows nothing. It may raise on a malformed node.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

import onnx_ir as ir

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.dims import Dim, Shape, Unknowns
from ortweld.rewriter.analysis.fact import MAX_CONTENTS, Fact
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute

Rule: TypeAlias = Callable[[ir.Node, Sequence[Fact], Unknowns], Shape | None]

BROADCASTING_OPS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Sum", "Mean", "PRelu", "Where"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"}
)
_TO_THE_END = 2**62


def _broadcast(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    return unknowns.broadcast([fact.shape for fact in inputs])


def _expand(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    return unknowns.broadcast([inputs[0].shape, inputs[1].contents])


def _tile(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    shape, repeats = inputs[0].shape, inputs[1].contents
    if shape is None or repeats is None:
        return None
    return tuple(dims.multiply(*pair) for pair in zip(shape, repeats, strict=True))


def _reshape(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    source, target = inputs[0].shape, inputs[1].contents
    if target is None:
        return None
    result: list[Dim] = []
    for axis, dim in enumerate(target):
        if dim == 0 and not attribute(node, "allowzero", 0):
            result.append(dims.fresh() if source is None else source[axis])
        else:
            result.append(dim if dim == -1 or dims.is_size(dim) else dims.fresh())
    if -1 in result:
        rest = dims.product(dim for dim in result if dim != -1)
        total = dims.fresh() if source is None else dims.product(source)
        quotient = dims.divide(total, rest)
        result[result.index(-1)] = unknowns.derived(total, rest) if quotient is None else quotient
    return tuple(result)


def _concat(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    shapes = [fact.shape for fact in inputs if fact.shape is not None]
    if len(shapes) < len(inputs) or len({len(shape) for shape in shapes}) != 1:
        return None
    axis, result = attribute(node, "axis"), list(shapes[0])
    result[axis] = reduce(dims.add, (shape[axis] for shape in shapes))
    return tuple(result)


def _range(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    start, limit, step = (fact.contents for fact in inputs)
    if start is None or limit is None or step != (1,):
        return None
    length = dims.subtract(limit[0], start[0])
    if isinstance(length, int):
        return (max(length, 0),)
    return (length if dims.is_size(length) else unknowns.derived("range", length),)


def slice_bounds(inputs: Sequence[Fact]) -> list[tuple[int, Dim, Dim, int]] | None:
    """(axis, start, end, step) for each axis of a Slice node with these inputs."""
    if len(inputs) < 3 or inputs[1].contents is None or inputs[2].contents is None:
        return None
    count = len(inputs[1].contents)
    given = {k: fact for k, fact in enumerate(inputs) if fact.dtype != ir.DataType.UNDEFINED}
    axes = given[3].integers if 3 in given else list(range(count))
    steps = given[4].integers if 4 in given else [1] * count
    if axes is None or steps is None:
        return None
    return list(zip(axes, inputs[1].contents, inputs[2].contents, steps, strict=True))


def _slice(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    bounds = slice_bounds(inputs)
    if bounds is None or inputs[0].shape is None:
        return None
    result = list(inputs[0].shape)
    for axis, start, end, step in bounds:
        size = result[axis]
        if step > 0 and isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
            result[axis] = len(range(size)[start:end:step])
        elif (start, step) != (0, 1) or not (
            end == size or (isinstance(end, int) and end >= _TO_THE_END)
        ):
            result[axis] = unknowns.derived("slice", size, start, end, step)
    return tuple(result)


SHAPE_RULES: dict[str, Rule] = {
    **dict.fromkeys(BROADCASTING_OPS, _broadcast),
    "Expand": _expand,
    "Tile": _tile,
    "Reshape": _reshape,
    "Concat": _concat,
    "Range": _range,
    "Slice": _slice,
    "ConstantOfShape": lambda node, inputs, unknowns: inputs[0].contents,
}


def _equal(a: Dim, b: Dim) -> Dim | None:
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return int(a == b)
    negative = any(isinstance(dim, int) and dim < 0 for dim in (a, b))
    return 0 if negative and (dims.is_size(a) or dims.is_size(b)) else None


def _on_numbers(function: Callable[..., int]) -> Callable[..., Dim | None]:
    return lambda *xs: int(function(*xs)) if all(isinstance(x, int) for x in xs) else None


_ELEMENTWISE: dict[str, Callable[..., Dim | None]] = {
    "Add": dims.add,
    "Sub": dims.subtract,
    "Mul": dims.multiply,
    "Div": dims.divide,
    "Equal": _equal,
    "Less": _on_numbers(operator.lt),
    "LessOrEqual": _on_numbers(operator.le),
    "Greater": _on_numbers(operator.gt),
    "GreaterOrEqual": _on_numbers(operator.ge),
    "And": _on_numbers(operator.and_),
    "Or": _on_numbers(operator.or_),
    "Not": _on_numbers(operator.not_),
    "Where": lambda flag, a, b: (a if flag else b) if isinstance(flag, int) else None,
}


def contents_of(node: ir.Node, inputs: Sequence[Fact], result: Fact) -> Sequence[Dim | None] | None:
    """The elements of a short int64 or bool result; None for each that is not known."""
    op = node.op_type
    shape = inputs[0].shape if inputs else None
    if op == "Shape" and shape is not None:
        return shape[attribute(node, "start", 0) : attribute(node, "end")]
    if op == "Size" and shape is not None:
        return [dims.product(shape)]
    count = dims.product(result.shape or ())
    if not inputs or inputs[0].contents is None or not isinstance(count, int):
        return None
    first = inputs[0].contents
    if op in VIEW_OPS or (op == "Cast" and result.dtype in (ir.DataType.INT64, inputs[0].dtype)):
        return first
    if op == "Cast":
        return [int(dim != 0) if isinstance(dim, int) else None for dim in first]
    if op == "ConstantOfShape":
        return [int(attribute(node, "value").numpy().item())] * min(count, MAX_CONTENTS)
    if op == "Gather" and (positions := inputs[1].integers) is not None:
        return [first[position] for position in positions]
    if op == "Slice" and (bounds := slice_bounds(inputs)):
        ((_, start, end, step),) = bounds
        if step > 0 and isinstance(start, int) and isinstance(end, int):
            return first[start:end:step]
    columns = [fact.contents for fact in inputs if fact.contents is not None]
    if len(columns) == len(inputs) and op == "Concat":
        return [dim for column in columns for dim in column]
    if len(columns) == len(inputs) and op in _ELEMENTWISE:
        return [_ELEMENTWISE[op](*(c[k % len(c)] for c in columns)) for k in range(count)]
    return None
