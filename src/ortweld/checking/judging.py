"""Decides whether a result is the original's: outright, or else by the noise of each element."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import onnx_ir as ir

from ortweld.checking import comparison, memory, runners
from ortweld.checking.comparison import TOLERANCES, Difference, compare, tensors_in
from ortweld.checking.demand import BYTES_TO_JUDGE
from ortweld.checking.doubts import Doubt
from ortweld.checking.feeds import Array, Feed
from ortweld.checking.oracle import Oracle
from ortweld.checking.rounding import Results, Runs
from ortweld.checking.runners import RunError
from ortweld.checking.subject import Analysis

# Where noise is measured, 16-bit results get two steps of their type.
_CLOSE = TOLERANCES | {ir.DataType.FLOAT16: 2e-3, ir.DataType.BFLOAT16: 1.6e-2}
# Past these, a result passes only because the original's own is mostly noise.
_FAR_IN_FLOAT32 = 0.01
_FAR = 0.25
_CENTRE_SECONDS = 600
_KEEPS_NAN = "ONNX Runtime may erase NaN in Sign and max or min scatters, and ortweld keeps it"


@dataclass(frozen=True)
class Excuse:
    """An output is past its tolerance on one data set, and rounding explains that."""

    name: str
    distance: float
    figures: str
    is_unstable: bool


@dataclass
class Verdict:
    differences: dict[str, Difference] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    excuses: list[Excuse] = field(default_factory=list)


class Judge:
    """A tolerance that the user gives is final."""

    def __init__(
        self, analysis: Analysis, oracle: Oracle, tolerance: float | None, target: str
    ) -> None:
        self.oracle = oracle
        self._target = target
        self._given = tolerance
        self._types = comparison.narrowest_types(analysis.model, analysis.facts)
        self._measures_noise = tolerance is None and oracle.is_repeatable

    def tolerance(self, name: str) -> float:
        if self._given is not None:
            return self._given
        table = _CLOSE if self._measures_noise else TOLERANCES
        return table[self._type_of(name)]

    @property
    def loosest_tolerance(self) -> float:
        return max(map(self.tolerance, self._types or [""]))

    def on(self, feed: Feed, expected: Results) -> Callable[[Results, set[str]], Verdict]:
        """Judges results on this feed, which share the runs of the original that they need.

        Outputs that have failed before are only measured, since proving a fault takes many runs.
        """
        elements = sum(tensor.size for result in expected.values() for tensor in tensors_in(result))
        memory.require(elements * BYTES_TO_JUDGE, "comparing the outputs")
        runs = cache(partial(self._runs, feed, expected, keeps_nan=False))

        def judge(actual: Results, failed: set[str]) -> Verdict:
            verdict = self._against(expected, runs, actual, failed)
            wrong = [name for name, each in verdict.differences.items() if each.problem]
            if not wrong or not (kept := self.oracle.run_keeping_nan(feed)):
                return verdict
            other = {name: kept[name] for name in wrong}
            other_runs = cache(partial(self._runs, feed, other, keeps_nan=True))
            second = self._against(other, other_runs, actual, failed)
            if any(each.problem for each in second.differences.values()):
                return verdict
            return Verdict(
                verdict.differences | second.differences,
                [_KEEPS_NAN, *verdict.notes, *second.notes],
                verdict.excuses + second.excuses,
            )

        return judge

    def _type_of(self, name: str) -> ir.DataType:
        return self._types.get(name, ir.DataType.FLOAT)

    def _runs(self, feed: Feed, expected: Results, keeps_nan: bool) -> Runs | RunError:
        try:
            with runners.time_limit(_CENTRE_SECONDS):
                model = self.oracle.node_by_node()
                run = partial(model.run, feed | self.oracle.pinned, keeps_nan=keeps_nan)
                return Runs(run, expected, self._target)
        except RunError as error:
            return error

    def _against(
        self,
        expected: Results,
        runs: Callable[[], Runs | RunError],
        actual: Results,
        failed: set[str],
    ) -> Verdict:
        verdict = Verdict()
        for name, result in expected.items():
            is_final = not self._measures_noise or name in failed
            review = None if is_final else partial(self._by_noise, verdict, name, runs)
            difference = compare(result, actual[name], self.tolerance(name), review)
            if self._measures_noise and name in failed:
                difference = Difference(difference.error)
            verdict.differences[name] = difference
        return verdict

    def _by_noise(
        self,
        verdict: Verdict,
        name: str,
        runs: Callable[[], Runs | RunError],
        position: int,
        a: Array,
        b: Array,
        difference: Difference,
    ) -> Difference:
        doubt = Doubt(a, b, difference)
        if not doubt.is_open:
            return difference
        if isinstance(found := runs(), RunError):
            note = "the original does not run node by node, so a wider, fixed tolerance was used"
            verdict.notes.append(f"{note}: {found}")
            return compare(a, b, TOLERANCES[self._type_of(name)])
        noise = found.noise[name, position]
        if failure := doubt.settle(noise, found.add_one):
            return failure
        if difference.problem:
            is_wide = self.tolerance(name) <= TOLERANCES[ir.DataType.FLOAT]
            far = _FAR_IN_FLOAT32 if is_wide and not self.oracle.quantizes else _FAR
            distance = doubt.distance(noise, b)
            verdict.excuses.append(Excuse(name, distance, doubt.figures(noise), distance > far))
        return Difference(difference.error)
