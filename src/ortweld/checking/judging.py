"""Decides whether one of B's results is A's, with a second opinion if it seems not."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir as ir

from ortweld.checking import rounding
from ortweld.checking.comparison import CLOSE, TOLERANCES, Difference, compare, narrowest_type
from ortweld.checking.feeds import Feed
from ortweld.checking.oracle import KERNELS, Oracle
from ortweld.checking.runners import RunError
from ortweld.checking.subject import Analysis

# Past these, B passes only because A's own result is mostly noise.
_FAR_IN_FLOAT32, _FAR = 0.01, 0.25


@dataclass
class Verdict:
    differences: dict[str, Difference]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Judge:
    """A tolerance that the user gives is final."""

    def __init__(
        self, model: onnx.ModelProto, analysis: Analysis, oracle: Oracle, tolerance: float | None
    ) -> None:
        dtype = narrowest_type(analysis.model, analysis.facts)
        self._oracle = oracle
        is_exact = dtype == ir.DataType.FLOAT and not rounding.quantizes(model)
        self._far = _FAR_IN_FLOAT32 if is_exact else _FAR
        self._excused: set[str] = set()
        self._yardsticks: list[rounding.Yardstick] = []
        self.tolerance = self._loosest = TOLERANCES[dtype] if tolerance is None else tolerance
        if tolerance is not None or oracle.name == KERNELS:
            return
        if dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            self.tolerance = CLOSE[dtype]
            self._yardsticks.append(rounding.Float32Run(model, analysis.pinned))
        if rounding.quantizes(model) or (
            dtype == ir.DataType.FLOAT and rounding.has_products(model)
        ):
            self._yardsticks.append(rounding.NudgedRuns(model, analysis.pinned))

    def verdict(self, feed: Feed, expected: dict[str, Any], actual: dict[str, Any]) -> Verdict:
        def differences(truth: dict[str, Any]) -> dict[str, Difference]:
            return {name: compare(truth[name], actual[name], self.tolerance) for name in truth}

        verdict = Verdict(differences(expected))
        doubted = [name for name, each in verdict.differences.items() if each.problem]
        if doubted and (other := self._oracle.run_keeping_nan(feed)):
            again = differences(other)
            if not any(each.problem for each in again.values()):
                note = "B differs from stock, whose max and min scatters erase NaN, and agrees with"
                return Verdict(again, [f"{note} onnx.reference"])
        for name in doubted:
            if verdict.differences[name].is_numeric:
                self._reconsider(verdict, name, feed, expected, actual[name])
        return verdict

    def _reconsider(
        self, verdict: Verdict, name: str, feed: Feed, expected: dict[str, Any], actual: Any
    ) -> None:
        first, figures = verdict.differences[name], ""
        for yardstick in self._yardsticks:
            try:
                found = yardstick.measure(feed, expected, name, actual)
            except RunError:
                continue
            figures = (
                f"B is {found.b:.2g} from {yardstick.centre_name}, "
                f"and rounding alone moves A by {found.a:.2g}"
            )
            if found.is_explained:
                verdict.differences[name] = replace(first, problem=None)
                if found.b > self._far:
                    verdict.warnings.append(f"{name!r} is too unstable to compare: {figures}")
                elif name not in self._excused:
                    verdict.notes.append(f"{name!r} is past the tolerance, but {figures}")
                self._excused.add(name)
                return
        if figures:
            verdict.differences[name] = replace(first, problem=f"{first.problem}. {figures}")
        else:
            verdict.differences[name] = compare(expected[name], actual, self._loosest)
