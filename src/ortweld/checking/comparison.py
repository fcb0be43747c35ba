"""Deciding whether two results agree."""

from __future__ import annotations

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
# Two steps of the type. Past that, rounding.py decides.
CLOSE = {ir.DataType.FLOAT16: 2e-3, ir.DataType.BFLOAT16: 1.6e-2}


@dataclass(frozen=True)
class Difference:
    error: float = 0.0
    """The largest of |A - B| / (|A| + the typical |A|)."""
    problem: str | None = None
    is_numeric: bool = False
    """Only numbers differ, and not types or shapes."""


def narrowest_type(model: ir.Model, facts: Facts) -> ir.DataType:
    """Of the float types that the model computes. Stored weights round nothing."""
    computed = (value for node in graphs.all_nodes(model.graph) for value in node.outputs)
    types = {facts[value].dtype for value in computed if not facts[value].foldable}
    if IMITATED_KEY in model.metadata_props:
        types.add(ir.DataType.BFLOAT16)
    return max(types & TOLERANCES.keys(), key=TOLERANCES.__getitem__, default=ir.DataType.FLOAT)


def compare(expected: Any, actual: Any, tolerance: float) -> Difference:
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        expected, actual = list(expected.values()), [actual[key] for key in expected]
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return Difference(problem=f"A has {len(expected)} items and B {len(actual)}")
        parts = [compare(a, b, tolerance) for a, b in zip(expected, actual, strict=True)]
        return max(
            parts,
            key=lambda part: (bool(part.problem), not part.is_numeric, part.error),
            default=Difference(),
        )
    if isinstance(expected, list) or isinstance(actual, list):
        return Difference(problem="only one of A and B gives a sequence")
    a, b = np.asarray(expected), np.asarray(actual)
    if a.dtype != b.dtype and not {a.dtype.kind, b.dtype.kind} <= set("OU"):
        return Difference(problem=f"the type is {a.dtype.name} in A and {b.dtype.name} in B")
    if a.shape != b.shape:
        return Difference(problem=f"the shape is {list(a.shape)} in A and {list(b.shape)} in B")
    if a.dtype.kind in "biuOUS":
        return Difference(
            problem=_describe("differ", a != b, a, b), is_numeric=a.dtype.kind in "biu"
        )
    wide = np.complex128 if a.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        return _compare_floats(a.astype(wide), b.astype(wide), tolerance)


def _compare_floats(a: Array, b: Array, tolerance: float) -> Difference:
    finite = np.isfinite(a) & np.isfinite(b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    errors = np.where(finite & ~same, np.abs(a - b) / (np.abs(a) + _typical(a)), 0)
    problem = _describe("differ in NaN or inf", ~finite & ~same, a, b)
    problem = problem or _describe("differ", errors > tolerance, a, b, errors)
    return Difference(float(errors.max(initial=0)), problem, is_numeric=a.dtype.kind == "f")


def relative_errors(expected: Any, actual: Any) -> Array:
    """Each element's error, in one vector. It is inf where no number can say it."""
    a, b = _flattened(expected), _flattened(actual)
    if a.shape != b.shape:
        return np.full(b.shape, np.inf)
    with np.errstate(all="ignore"):
        errors = np.abs(a - b) / (np.abs(a) + _typical(a))
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))


def _flattened(result: Any) -> Array:
    if isinstance(result, dict):
        result = [result[key] for key in sorted(result)]
    if isinstance(result, list):
        return np.concatenate([np.empty(0), *map(_flattened, result)])
    return np.asarray(result).astype(np.float64).ravel()


def _typical(array: Array) -> float:
    """A sum that cancels is as inexact as its terms are large, so small results get this leeway."""
    sizes = np.abs(array[np.isfinite(array) & (array != 0)])
    # Masks fill much of a tensor with one huge number.
    ordinary = sizes[sizes < sizes.max(initial=0)]
    if not sizes.size:
        return float(np.finfo(np.float32).eps)
    return float(np.median(ordinary if ordinary.size else sizes))


def _describe(
    how: str, wrong: Array, a: Array, b: Array, errors: Array | None = None
) -> str | None:
    if not np.any(wrong):
        return None
    worst = np.unravel_index(np.argmax(wrong if errors is None else errors), a.shape)
    first, second = (f"{x:.7g}" if isinstance(x, float) else str(x) for x in (a[worst], b[worst]))
    return (
        f"{np.count_nonzero(wrong):,} of {a.size:,} elements {how}: "
        f"at {list(map(int, worst))} A has {first} and B has {second}"
    )
