"""The elements of short integer vectors, which is what shape arithmetic works on."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.dims import Dim
from ortweld.rewriter.analysis.fact import MAX_CONTENTS, Fact
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute
from ortweld.rewriter.analysis.shape_rules import slice_bounds

Elements = Sequence[Dim | None]


def _equal(a: Dim, b: Dim) -> Dim | None:
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return int(a == b)
    negative = any(isinstance(dim, int) and dim < 0 for dim in (a, b))
    return 0 if negative and (dims.is_size(a) or dims.is_size(b)) else None


def _on_numbers(function: Callable[..., int]) -> Callable[..., Dim | None]:
    return lambda *xs: int(function(*xs)) if all(isinstance(x, int) for x in xs) else None


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """The legacy exporter's `chunk` rounds."""
    if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0:
        return a // b
    return dims.divide(a, b)


def _remainder(a: Dim, b: Dim) -> Dim | None:
    return a % b if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0 else None


def _where(flag: Dim, a: Dim, b: Dim) -> Dim | None:
    if not isinstance(flag, int):
        return None
    return a if flag else b


_COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_ELEMENTWISE: dict[str, Callable[..., Dim | None]] = {
    "Add": dims.add,
    "Sub": dims.subtract,
    "Mul": dims.multiply,
    "Div": _quotient,
    "Mod": _remainder,
    "Max": _on_numbers(lambda *numbers: max(numbers)),
    "Min": _on_numbers(lambda *numbers: min(numbers)),
    **{op: _on_numbers(compare) for op, compare in _COMPARISONS.items()},
    "Equal": _equal,
    "And": _on_numbers(operator.and_),
    "Or": _on_numbers(operator.or_),
    "Not": _on_numbers(operator.not_),
    "Where": _where,
}
FOLLOWED_OPS = VIEW_OPS | {"Cast", "ConstantOfShape", "Gather", "Slice", "Concat", *_ELEMENTWISE}


def contents_of(
    node: ir.Node, inputs: Sequence[Fact], dtype: ir.DataType, length: int
) -> Elements | None:
    """The elements of a short int64 or bool result; None for each that is not known."""
    op = node.op_type
    if not inputs:
        return None
    shape, first = inputs[0].shape, inputs[0].contents
    if op == "Shape" and shape is not None:
        return shape[attribute(node, "start", 0) : attribute(node, "end")]
    if op == "Size" and shape is not None:
        return [dims.product(shape)]
    if op in _COMPARISONS and inputs[0].dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        a, b = (fact.scalar for fact in inputs)
        return None if a is None or b is None else [int(_COMPARISONS[op](a, b))]
    if first is None:
        return None
    if op in VIEW_OPS or (op == "Cast" and dtype in (ir.DataType.INT64, inputs[0].dtype)):
        return first
    if op == "Cast":
        return [int(dim != 0) if isinstance(dim, int) else None for dim in first]
    if op == "ConstantOfShape":
        fill = attribute(node, "value")
        return [int(fill.numpy().item())] * length if fill.size == 1 else None
    if op == "ReduceProd" and len(inputs) == 1 and not attribute(node, "noop_with_empty_axes"):
        return [dims.product(first)]
    if op == "Gather":
        return _gathered(first, inputs[1].integers)
    if op == "Slice":
        return _sliced(first, inputs)
    columns = [fact.contents for fact in inputs if fact.contents is not None]
    if len(columns) == len(inputs) and op == "Concat":
        return [dim for column in columns for dim in column]
    if len(columns) == len(inputs) and op in _ELEMENTWISE and all(columns):
        return [_ELEMENTWISE[op](*(c[k % len(c)] for c in columns)) for k in range(length)]
    return None


def _gathered(elements: Elements, positions: list[int] | None) -> Elements | None:
    if positions is None or not all(-len(elements) <= k < len(elements) for k in positions):
        return None
    return [elements[k] for k in positions]


def _sliced(elements: Elements, inputs: Sequence[Fact]) -> Elements | None:
    match slice_bounds(inputs):
        case [(_, int(start), int(end), step)] if step > 0:
            return elements[start:end:step]
    return None


def rearranged(node: ir.Node, inputs: Sequence[Fact], result: Fact) -> NDArray[Any] | None:
    """A small int64 matrix, or a view of one. The legacy exporter orders a Pad's sizes in one."""
    if result.dtype != ir.DataType.INT64 or not inputs or 2 not in (result.rank, inputs[0].rank):
        return None
    source = inputs[0]
    if source.integers is not None and source.shape is not None:
        array = np.array(source.integers, np.int64)
    elif source.constant is not None and source.constant.size <= MAX_CONTENTS:
        array = source.constant.numpy()
    else:
        return None
    sizes = [size for size in result.shape or () if isinstance(size, int)]
    if node.op_type in VIEW_OPS and len(sizes) == result.rank and dims.product(sizes) == array.size:
        return array.reshape(sizes)
    if node.op_type == "Transpose" and tuple(attribute(node, "perm", (1, 0))) == (1, 0):
        return array.T.copy()
    match slice_bounds(inputs) if node.op_type == "Slice" else None:
        case [(0, -1, int(end), -1)] if end < -len(array):
            return array[::-1].copy()
    return None
