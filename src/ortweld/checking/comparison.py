"""Compares two results element by element, against a fixed tolerance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortweld.checking.feeds import Array
from ortweld.customops.schemas import IMITATED_KEY
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.facts import Facts

# For a whole model, in which each node's rounding passes through all that follow it.
TOLERANCES = {
    ir.DataType.DOUBLE: 1e-9,
    ir.DataType.FLOAT: 1e-4,
    ir.DataType.FLOAT16: 1e-2,
    ir.DataType.BFLOAT16: 8e-2,
    ir.DataType.FLOAT8E4M3FN: 0.25,
    ir.DataType.FLOAT8E5M2: 0.5,
}
_SMALLEST_SLICE = 8


@dataclass(frozen=True)
class Difference:
    error: float = 0.0
    """The largest of |a - b| / (|a| + the typical |a| around it), where a is the original's."""
    problem: str | None = None


def narrowest_types(model: ir.Model, facts: Facts) -> dict[str, ir.DataType]:
    """For each output, of the float types that it is computed in. Stored weights round nothing."""
    computed_in: dict[ir.Value, set[ir.DataType]] = {}
    for node in model.graph:
        if graphs.op_of(node) in ("Shape", "Size"):
            continue
        made = (value for inner in graphs.all_nodes([node]) for value in inner.outputs)
        types = {facts[value].dtype for value in made if not facts[value].foldable}
        types = types.union(*(computed_in.get(value, ()) for value in graphs.reads(node)))
        computed_in.update(dict.fromkeys(node.outputs, types & TOLERANCES.keys()))
    imitated = {ir.DataType.BFLOAT16} if IMITATED_KEY in model.metadata_props else set()
    found = {output.name or "": computed_in.get(output, set()) for output in model.graph.outputs}
    return {
        name: max(types | imitated, key=TOLERANCES.__getitem__, default=ir.DataType.FLOAT)
        for name, types in found.items()
    }


def tensors_in(result: Any) -> list[Array]:
    """A tensor, or those that a sequence or a map holds."""
    if isinstance(result, dict):
        return [np.array([result[key] for key in sorted(result)])]
    if isinstance(result, list):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [np.asarray(result)]


def compare(
    expected: Any,
    actual: Any,
    tolerance: float,
    review: Callable[[int, Array, Array, Difference], Difference] | None = None,
) -> Difference:
    """`review` has the last word on each pair of numeric tensors, and is told its position."""
    if problem := _mismatch_in_form(expected, actual):
        return Difference(problem=problem)
    differences = []
    for position, (a, b) in enumerate(zip(tensors_in(expected), tensors_in(actual), strict=True)):
        found = _compare_tensors(a, b, tolerance)
        if review and is_number(a) and found != Difference():
            found = review(position, a, b, found)
        differences.append(found)
    return max(differences, key=lambda each: (bool(each.problem), each.error), default=Difference())


def _mismatch_in_form(expected: Any, actual: Any) -> str | None:
    """How the results differ in anything but their elements."""
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return f"it has {len(actual)} items, not {len(expected)}"
        return next(filter(None, map(_mismatch_in_form, expected, actual)), None)
    if isinstance(expected, list) or isinstance(actual, list):
        return "only one of the models gives a sequence"
    if isinstance(expected, dict) or isinstance(actual, dict):
        is_same = type(expected) is type(actual) and expected.keys() == actual.keys()
        return None if is_same else "the models do not give maps with the same keys"
    a = np.asarray(expected)
    b = np.asarray(actual)
    if a.dtype != b.dtype and not {a.dtype.kind, b.dtype.kind} <= set("OU"):
        return f"its type is {b.dtype.name}, not {a.dtype.name}"
    if a.shape != b.shape:
        return f"its shape is {list(b.shape)}, not {list(a.shape)}"
    return None


def _compare_tensors(a: Array, b: Array, tolerance: float) -> Difference:
    if not is_float(a):
        return Difference(problem=describe("differ", a != b, a, b))
    a = widened(a)
    b = widened(b)
    gaps = distances(a, b)
    if not gaps.any():
        return Difference()
    errors = scaled(np.where(np.isinf(gaps), 0, gaps), a)
    problem = describe("differ in NaN or inf", np.isinf(gaps), a, b)
    problem = problem or describe("differ", errors > tolerance, a, b, errors)
    return Difference(float(errors.max()), problem)


def is_number(array: Array) -> bool:
    return array.dtype.kind not in "OUS"


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def distances(a: Array, b: Array) -> Array:
    """|a - b|, which is 0 between two NaNs, and inf where only one is a number."""
    with np.errstate(all="ignore"):
        gaps = np.abs(a - b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def sizes_of(values: Array) -> Array:
    return np.where(np.isfinite(values), np.abs(values), 0)


def scaled(gaps: Array, a: Array) -> Array:
    """A sum that cancels is as inexact as its terms are large, so small results get leeway."""
    sizes = sizes_of(a)
    scales = sizes + typical(sizes)
    with np.errstate(over="ignore"):
        return np.asarray(gaps / np.where(scales == 0, np.finfo(np.float32).eps, scales))


def typical(sizes: Array) -> Array:
    """For each element, the least median of the nonzero sizes in a row, column or other slice that
    it lies in. So a slice of another scale, along any axis, lends it nothing."""
    counted = np.where(sizes == 0, np.nan, sizes)
    # Masks fill much of a tensor with one huge number.
    ordinary = np.where(sizes < sizes.max(initial=0), counted, np.nan)
    if not np.isnan(ordinary).all():
        counted = ordinary
    return _least_over_slices(counted, lambda rows: rows)


def spread(a: Array) -> Array:
    """As `typical`, but of the distances from each slice's median, which no offset changes."""
    values = np.where(np.isfinite(a) & (a != 0), a.real, np.nan)
    with np.errstate(over="ignore"):
        return _least_over_slices(values, lambda rows: np.abs(rows - _medians(rows)))


def _least_over_slices(values: Array, measure: Callable[[Array], Array]) -> Array:
    least = _medians(measure(values.reshape(1, -1))).reshape(())
    for axis, length in enumerate(values.shape):
        if 1 < length <= values.size // _SMALLEST_SLICE:
            rows = np.moveaxis(values, axis, 0).reshape(length, -1)
            shape = [length if other == axis else 1 for other in range(values.ndim)]
            least = np.fmin(least, _medians(measure(rows)).reshape(shape))
    return np.nan_to_num(least)


def _medians(rows: Array) -> Array:
    """Each row's upper median, leaving out NaN. NumPy's nanmedian loops in Python, and warns."""
    counts = np.count_nonzero(~np.isnan(rows), axis=1, keepdims=True)
    return np.take_along_axis(np.sort(rows), counts // 2, axis=1)


def describe(how: str, wrong: Array, a: Array, b: Array, errors: Array | None = None) -> str | None:
    if not np.any(wrong):
        return None
    ranks = wrong if errors is None else np.where(wrong, errors, -1)
    place = np.unravel_index(np.argmax(ranks), a.shape)
    first, second = (f"{x:.7g}" if isinstance(x, float) else str(x) for x in (a[place], b[place]))
    return (
        f"{np.count_nonzero(wrong):,} of {a.size:,} elements {how}: "
        f"at {list(map(int, place))} the original has {first} and the rewritten model {second}"
    )
