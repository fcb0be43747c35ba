"""Runs both models on one data set after another, and records what it finds."""

import time
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from ortweld.checking import runners
from ortweld.checking.feeds import Feed, shapes_of
from ortweld.checking.judging import Excuse, Judge, Verdict
from ortweld.checking.memory import OutOfMemory
from ortweld.checking.runners import RunError, Runner
from ortweld.checking.sides import Condition
from ortweld.rewriter.running import Progress

ORDINARY_SETS = 3
# The rewritten model is stuck after this long, or this many times as long as the original took.
_SHORTEST_LIMIT = 120
_SLOWDOWN = 100


@dataclass
class Verification:
    """Names and problems hold the models' own text: escape them before showing them."""

    target: str
    tolerance: float
    """The loosest of the outputs' tolerances."""
    oracle: str = ""
    data_sets: list[dict[str, list[int]]] = field(default_factory=list)
    """The shapes of the inputs that were compared."""
    errors: dict[str, float] = field(default_factory=dict)
    """Each output's largest error, to hold against the tolerance."""
    conditions: list[Condition] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    kernels: dict[str, int] = field(default_factory=dict)
    """The custom nodes, by op. They ran without their definitions, so only kernels did the work."""
    fallback: bool = False
    """Whether they were also compared without the library, on those definitions."""
    warnings: list[str] = field(default_factory=list)
    """What could not be checked."""
    tolerances: dict[str, float] = field(default_factory=dict)
    """Each output's own."""
    repairs: list[str] = field(default_factory=list)
    """The exporter bugs that were mended in the original, as they are in the rewritten model."""

    @property
    def passed(self) -> bool:
        return not self.problems

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def to_dict(self) -> dict[str, Any]:
        conditions = [{**asdict(c), "sides": sorted(c.sides)} for c in self.conditions]
        return {"passed": self.passed, **asdict(self), "conditions": conditions}


@dataclass
class Comparer:
    result: Verification
    judge: Judge
    candidates: dict[str, Runner]
    """The ways to run the rewritten model. With none, this only shows whether the original runs."""
    progress: Progress
    _failed: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each candidate, the outputs that have a problem."""
    excuses: list[Excuse] = field(default_factory=list)

    def compare(self, feed: Feed, limit: float | None) -> float:
        """Gives the seconds that the original took, or raises RunError if it does not run.

        Only a generated feed has a time limit. Nothing is recorded unless this gets to the end.
        """
        result = self.result
        where = f"data set {len(result.data_sets) + 1}"
        self.progress(f"{where}, the original")
        start = time.monotonic()
        try:
            with runners.time_limit(limit):
                expected = self.judge.oracle.run(feed)
        except OutOfMemory as error:
            if limit is None or len(result.data_sets) < ORDINARY_SETS:
                raise
            # It has run on ordinary data, so it is likely this data that asks for a huge size.
            result.note(f"a data set was left out, since the original ran {error}")
            raise RunError(str(error)) from error
        seconds = time.monotonic() - start
        if not self.candidates:
            return seconds
        judge = self.judge.on(feed, expected)
        verdicts, problems = {}, []
        for label, candidate in self.candidates.items():
            self.progress(f"{where}, the rewritten model{label}")
            try:
                with runners.time_limit(max(_SHORTEST_LIMIT, _SLOWDOWN * seconds)):
                    actual = candidate(feed)
            except RunError as error:
                problems.append(f"{where}{label}: only the rewritten model fails: {error}")
                continue
            if list(expected) == list(actual):
                verdicts[label] = judge(actual, self._failed[label])
            else:
                problems.append(f"{where}: the outputs are {list(actual)}, not {list(expected)}")
        result.data_sets.append(shapes_of(feed))
        result.problems += problems
        for label, verdict in verdicts.items():
            self._record(where + label, verdict, self._failed[label])
        return seconds

    def _record(self, where: str, verdict: Verdict, failed: set[str]) -> None:
        result = self.result
        self.excuses += verdict.excuses
        for note in verdict.notes:
            result.note(note)
        for name, difference in verdict.differences.items():
            result.errors[name] = max(result.errors.get(name, 0.0), difference.error)
            result.tolerances[name] = self.judge.tolerance(name)
            if difference.problem:
                failed.add(name)
                result.problems.append(f"{where}, output {name!r}: {difference.problem}")
