"""Holds a tensor `b` that is not quite the original's `a` against the noise of `a`."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortweld.checking import comparison
from ortweld.checking.comparison import TOLERANCES, Difference, describe, is_float, widened
from ortweld.checking.feeds import Array, limits_of
from ortweld.checking.rounding import Noise

# By the bits of the type that a tensor is stored in: the steps that an element may always be off,
# and the share of the spread around it that counts as small.
_FREE_STEPS = {16: 2, 32: 4, 64: 4}
_SMALL_SHARE = {32: TOLERANCES[ir.DataType.FLOAT], 64: TOLERANCES[ir.DataType.DOUBLE]}
_LENIENCY = 10
"""How many times its limit a small error may be."""
_NOTICEABLE = 0.016
"""An error that is held against the noise overall, even if the tolerance is float8's."""
# A call is close if b is within this factor of its limits, at all but a rare share of the elements.
_CLOSE_FACTOR = 3
_RARE = 0.01


class Doubt:
    def __init__(self, a: Array, b: Array, difference: Difference) -> None:
        self.difference = difference
        """By the fixed tolerance."""
        self.a = a
        self.b = b
        self._weights: Array | float = 1.0
        if not is_float(a):
            self._gaps = np.where(a == b, 0, np.inf)
            self.is_open = bool(difference.problem)
            """Whether the noise decides. If not, the fixed tolerance has."""
            return
        wide = widened(a)
        gaps = comparison.distances(wide, widened(b))
        share = _SMALL_SHARE.get(limits_of(a.dtype).bits, 0)
        is_small = gaps <= (share and share * comparison.spread(wide))
        is_close = is_small & (gaps <= share * comparison.sizes_of(wide))
        self._gaps = np.where(is_close | (gaps <= self._last_bits(wide)), 0, gaps)
        self._weights = np.where(is_small, 1 / _LENIENCY, 1)
        # No noise excuses NaN or inf where a has something else.
        is_made_up = np.isinf(gaps) & ~np.isfinite(widened(b))
        self.is_open = bool((difference.problem or self._gaps.any()) and not is_made_up.any())

    def settle(self, noise: Noise, add_run: Callable[[bool], bool]) -> Difference | None:
        """What is wrong, if anything. Limits grow with more runs, so it adds only what it needs."""
        errors = self._weights * noise.errors(self.b)
        if is_float(self.a):
            # Where a has overflowed, b may have the number that float64 gives.
            errors = np.where(errors <= self._last_bits(widened(self.b)), 0, errors)
        # An element is right if it is near enough to either a or the centre.
        nearest = np.minimum(errors, self._weights * self._gaps)
        overall = self._errors_that_count_overall(noise)
        while True:
            wrong = nearest > noise.limits
            excess, count = noise.excess(overall)
            # Over few elements, a root mean square is mostly chance.
            allowed = 2 + 8 / math.sqrt(max(count, 1))
            if excess <= allowed and not wrong.any():
                return None
            far_off = np.count_nonzero(nearest > _CLOSE_FACTOR * noise.limits)
            is_close = excess <= _CLOSE_FACTOR * allowed and far_off <= _RARE * wrong.size
            if not add_run(bool(is_close)):
                break
        if wrong.any():
            return self._failure_at(wrong)
        problem = f"overall, it is {excess:.2g} times as far off as rounding explains"
        return replace(self.difference, problem=f"{problem}: {self.figures(noise)}")

    def figures(self, noise: Noise) -> str:
        of_a = self.distance(noise, self.a)
        of_b = self.distance(noise, self.b)
        return f"a float64 run is {of_a:.2g} from the original and {of_b:.2g} from the rewrite"

    def distance(self, noise: Noise, result: Array) -> float:
        """From the centre, as a root mean square in the measure that the tolerance has."""
        errors = noise.finite_errors(result)
        if is_float(self.a):
            errors = comparison.scaled(errors, widened(self.a))
        with np.errstate(over="ignore"):
            return float(np.sqrt(np.mean(np.square(errors))))

    def _last_bits(self, values: Array) -> Array:
        limits = limits_of(self.a.dtype)
        # A provider may flush the subnormals of float32, or of a type with its range, to zero.
        flushed = min(float(limits.smallest_normal), float(np.finfo(np.float32).smallest_normal))
        smallest = max(flushed, float(limits.smallest_subnormal))
        steps = np.maximum(float(limits.eps) * comparison.sizes_of(values), smallest)
        return np.asarray(_FREE_STEPS.get(limits.bits, 0) * steps)

    def _errors_that_count_overall(self, noise: Noise) -> Array:
        if not self.difference.problem and self.difference.error <= _NOTICEABLE:
            return np.zeros(self.a.shape)
        errors = self._weights * noise.finite_errors(self.b)
        # In 16 bits, a fault can lie within the last bits of most elements.
        is_narrow = is_float(self.a) and self.a.itemsize <= 2
        return np.asarray(errors if is_narrow else np.where(self._gaps > 0, errors, 0))

    def _failure_at(self, wrong: Array) -> Difference:
        if not is_float(self.a):
            return replace(self.difference, problem=describe("differ", wrong, self.a, self.b))
        a = widened(self.a)
        b = widened(self.b)
        if problem := describe("differ in NaN or inf", wrong & np.isinf(self._gaps), a, b):
            return replace(self.difference, problem=problem)
        sizes = np.where(wrong, np.maximum(np.abs(a), np.abs(b)), 1)
        errors = np.where(wrong, self._gaps, 0) / sizes
        problem = describe("differ by more than rounding explains", wrong, a, b, errors)
        return Difference(max(self.difference.error, float(errors.max())), problem)
