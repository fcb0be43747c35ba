"""Measures how far rounding moves each element of the original's results.

No fixed tolerance passes every right rewrite and fails every wrong one. An element that is a sum
which cancels, or that many 16-bit roundings went into, may be far off and right. Its neighbour may
be exact. So the original is run in float64, which gives the centre, and then again and again
with its roundings nudged at random (Monte Carlo arithmetic). Each element's scatter is its limit.

Plain runs round about as any provider might. Loud ones nudge several times as far, and so show
what scaling a plain run's error cannot: a Relu that opens, or a comparison that turns.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ortweld.checking import runners
from ortweld.checking.arithmetic import Arithmetic, Float64, Nudged
from ortweld.checking.comparison import distances, is_float, is_number, tensors_in, widened
from ortweld.checking.feeds import Array
from ortweld.checking.runners import RunError, TooSlow

Results = dict[str, Any]
Place = tuple[str, int]
"""An output's name, and a tensor's position in it if it is a sequence."""

_GAIN = 5
"""How many times as far off as a plain run a result may be at one element."""
_FIRST_PLAIN_RUNS = 4
_USUAL_RUNS = 16
_MOST_RUNS = 64
_MOST_CREDIT_FOR_A = 30
_SAMPLE = 2**17
# A nudge can keep a loop from converging, so a run gets this long, or this many times the centre's.
_SHORTEST_LIMIT = 10
_SLOWDOWN = 20


class Noise:
    """What the runs so far have shown of one tensor."""

    def __init__(self, a: Array, centre: Array | None) -> None:
        self._is_label = not is_float(a) and (a.itemsize > 2 or a.dtype.kind == "b")
        self._centre = a
        if centre is not None and centre.shape == a.shape and is_float(a):
            # Where only float64 fails to give a number, a is all there is to go by.
            self._centre = np.where(np.isfinite(widened(centre)), widened(centre), widened(a))
        self._errors_of_a = self.finite_errors(a)
        self._reach = np.zeros(a.shape)
        stride = a.size // _SAMPLE + 1
        while math.gcd(stride, a.size) > 1:
            stride += 1  # Otherwise the sample could miss whole columns.
        self._sample = slice(None, None, stride)
        self._plain_errors = [self._sampled(self._errors_of_a)]

    def errors(self, result: Array) -> Array:
        """Each element's distance from the centre. An index or a flag is right, or wrong by 1."""
        if self._is_label:
            return np.asarray(result != self._centre, np.float64)
        return distances(widened(self._centre), widened(result))

    def add(self, result: Array, is_loud: bool) -> None:
        if result.shape != self._centre.shape:
            return
        errors = self.finite_errors(result)
        self._reach = np.maximum(self._reach, errors if is_loud else _GAIN * errors)
        if not is_loud:
            self._plain_errors.append(self._sampled(errors))

    @property
    def limits(self) -> Array:
        # Stock's fused kernels can be less exact than its nodes are one by one. But where a is
        # nowhere near any other run, more than rounding sets it apart.
        credit = np.minimum(_GAIN * self._errors_of_a, _MOST_CREDIT_FOR_A * self._reach)
        return np.asarray(np.maximum(self._reach, credit))

    def excess(self, errors: Array) -> tuple[float, int]:
        """How many times the noisiest plain run's these errors are, and over how many elements.

        It compares root mean squares. Each element is first divided by its own over all runs, so
        that none outweighs the others.
        """
        runs = np.stack([self._sampled(errors), *self._plain_errors])
        runs = runs[:, runs.any(axis=0)]
        if not runs.size:
            return 0, 0
        squares = np.square(runs / runs.max(axis=0))
        own, *others = np.sqrt(np.mean(squares / squares.mean(axis=0), axis=1))
        return float(own / max(others)) if max(others) else math.inf, runs.shape[1]

    def finite_errors(self, result: Array) -> Array:
        """A run that overflows says nothing of how far off a number may be."""
        errors = self.errors(result)
        return np.where(np.isinf(errors), 0, errors)

    def _sampled(self, errors: Array) -> Array:
        return errors.ravel()[self._sample].copy()


class Runs:
    """The original's runs on one data set. Raises RunError if it cannot be run node by node."""

    def __init__(
        self, run: Callable[[Arithmetic], Results], expected: Results, target: str
    ) -> None:
        self._run = run
        self._target = target
        self._float64 = Float64()
        start = time.monotonic()
        centres = _by_place(run(self._float64))
        self._seconds = max(_SHORTEST_LIMIT, _SLOWDOWN * (time.monotonic() - start))
        self._count = 0
        self.noise = {
            place: Noise(a, centres.get(place)) for place, a in _by_place(expected).items()
        }
        if not self.add_one(is_close=False):
            raise RunError("it fails whenever its roundings are nudged")

    def add_one(self, is_close: bool) -> bool:
        """False once there are no more. A close call gets more."""
        while self._count < (_MOST_RUNS if is_close else _USUAL_RUNS):
            seed, gain = _seed_and_gain(self._count)
            self._count += 1
            try:
                with runners.time_limit(self._seconds):
                    nudged = Nudged(self._float64.inexact_products, seed, gain, self._target)
                    results = self._run(nudged)
            except TooSlow:
                self._count = _MOST_RUNS
                break
            except RunError:
                continue  # A nudge has changed a size or an index.
            for place, result in _by_place(results).items():
                if place in self.noise:
                    self.noise[place].add(result, is_loud=abs(gain) > 1)
            return True
        return False


def _seed_and_gain(run: int) -> tuple[int, int]:
    """Plain runs settle most data sets. Then they take turns with pairs of opposite loud ones."""
    if run < _FIRST_PLAIN_RUNS:
        return run, 1
    turn = (run - _FIRST_PLAIN_RUNS) % 3
    return [(run, _GAIN), (run - 1, -_GAIN), (run, 1)][turn]


def _by_place(results: Results) -> dict[Place, Array]:
    return {
        (name, position): tensor
        for name, result in results.items()
        for position, tensor in enumerate(tensors_in(result))
        if is_number(tensor)
    }
