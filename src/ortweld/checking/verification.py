"""Checks that two models give the same results."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ortweld.checking import runners
from ortweld.checking.comparison import Difference, compare, tolerance_for
from ortweld.checking.datasets import Search
from ortweld.checking.feeds import Array, Feed, FeedMaker, read_feed
from ortweld.checking.oracle import Oracle
from ortweld.checking.runners import RunError, Runner
from ortweld.checking.sides import Condition
from ortweld.checking.subject import Analysis, repaired_like, target_of
from ortweld.customops.schemas import DOMAIN, IMITATED_KEY
from ortweld.errors import ModelError, OptionError
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.definitions import lacks_definitions, needs_library
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.files import LoadedModel, PathLike, load, protos
from ortweld.rewriter.running import Progress
from ortweld.rewriter.targets import TARGETS


@dataclass
class Verification:
    """Names and problems hold the models' own text: escape them before showing them."""

    target: str
    tolerance: float
    oracle: str = ""
    data_sets: list[dict[str, list[int]]] = field(default_factory=list)
    """The shapes of the inputs that were compared."""
    errors: dict[str, float] = field(default_factory=dict)
    """Each output's largest error, to hold against the tolerance."""
    conditions: list[Condition] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    kernels: dict[str, int] = field(default_factory=dict)
    """B's custom nodes, by op. It ran without their definitions, so their kernels did the work."""
    fallback: bool = False
    """Whether B was also compared without the library, on those definitions."""

    @property
    def passed(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        conditions = [{**asdict(c), "sides": sorted(c.sides)} for c in self.conditions]
        return {"passed": self.passed, **asdict(self), "conditions": conditions}


def verify(
    a: PathLike | bytes,
    b: PathLike | bytes,
    target: str | None = None,
    *,
    inputs: PathLike | Mapping[str, Array] | None = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    progress: Progress = lambda stage: None,
) -> Verification:
    """Compare B, run on `target` with its kernels and then without them, with A on the oracle.

    Raises if nothing could be compared because A does not run.
    """
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise OptionError(f"the tolerance cannot be {tolerance}")
    progress("loading")
    given, second = load(a), load(b)
    first = repaired_like(given, second.proto)
    target = target_of(second.proto, target)
    analysis = Analysis.of(first, second.proto)
    if tolerance is None:
        tolerance = tolerance_for(analysis.model, analysis.facts)
    result = Verification(target, tolerance)
    if first is not given:
        result.notes.append("B was made with --repair, so A was given the same repairs first")
    if inputs is None:
        search = Search(analysis, FeedMaker(analysis.model, analysis.facts, dims or {}, seed), None)
    else:
        search = Search(analysis, None, read_feed(inputs, analysis.model, analysis.pinned))
    try:
        oracle = Oracle(first.proto, analysis.pinned)
    except RunError as error:
        raise ModelError(f"cannot load {first.label} to compare with: {error}") from error
    result.oracle = oracle.name
    candidates = _load_candidates(result, second)
    if result.problems:
        return result

    failures = []
    for feed in search:
        progress(f"data set {len(result.data_sets) + 1}")
        try:
            expected = oracle.run(feed)
        except RunError as error:
            failures.append(error)
            continue
        search.accept()
        result.data_sets.append({name: list(array.shape) for name, array in feed.items()})
        for label, candidate in candidates.items():
            _check(
                result,
                f"data set {len(result.data_sets)}{label}",
                feed,
                expected,
                oracle,
                candidate,
            )
    if not result.data_sets:
        advice = (
            "these inputs" if inputs is not None else "generated inputs (try --dim or --inputs)"
        )
        reason = oracle.stock_error or failures[0]
        raise ModelError(f"{first.label} does not run on {advice}: {reason}")
    result.oracle, result.conditions = oracle.name, search.finder.finish()
    if oracle.stock_error:
        result.notes.append(f"stock ONNX Runtime cannot run A: {oracle.stock_error}")
    if analysis.pinned:
        result.notes.append(f"A was given the values that B has pinned: {list(analysis.pinned)}")
    if not analysis.whole:
        result.notes.append("A's graph could not be traced for indices and conditions")
    return result


def _load_candidates(result: Verification, model: LoadedModel) -> dict[str, Runner]:
    """The ways that B has to run, by the words that tell them apart in a problem."""
    ways: dict[str, Callable[..., Runner]] = {"": runners.with_library}
    custom = Counter(n.op_type for n in protos.nodes(model.proto) if n.domain == DOMAIN)
    if custom and _runs_without_library(model, result.target):
        ways[" without the library"] = runners.on_stock
    candidates = {}
    for label, load_on in ways.items():
        try:
            candidates[label] = load_on(model.proto, result.target)
        except RunError as error:
            result.problems.append(f"B does not load{label}: {error}")
            return {}
    result.kernels, result.fallback = dict(custom), len(candidates) > 1
    return candidates


def _runs_without_library(loaded: LoadedModel, target: str) -> bool:
    """Whether it should. Only imitation takes definitions away on purpose."""
    if any(entry.key == IMITATED_KEY for entry in loaded.proto.metadata_props):
        return False
    if protos.unrepresentable(loaded.proto):
        return True
    model = replace(loaded, proto=copy.deepcopy(loaded.proto)).to_ir()
    if not any(node.overload for node in graphs.all_nodes(model.graph)):
        return False  # written by hand
    return lacks_definitions(model) or not needs_library(model, Facts(model), TARGETS[target])


def _check(
    result: Verification,
    where: str,
    feed: Feed,
    expected: dict[str, Any],
    oracle: Oracle,
    candidate: Runner,
) -> None:
    try:
        actual = candidate(feed)
    except RunError as error:
        result.problems.append(f"{where}: B fails where A runs: {error}")
        return
    if list(expected) != list(actual):
        result.problems.append(f"{where}: A has the outputs {list(expected)} and B {list(actual)}")
        return

    def differences(truth: dict[str, Any]) -> dict[str, Difference]:
        return {name: compare(truth[name], actual[name], result.tolerance) for name in truth}

    found = differences(expected)
    if any(each.problem for each in found.values()) and (other := oracle.run_keeping_nan(feed)):
        again = differences(other)
        if not any(each.problem for each in again.values()):
            found = again
            result.notes.append(
                f"{where}: B differs from stock, whose max and min scatters erase NaN, "
                "and agrees with onnx.reference"
            )
    for name, difference in found.items():
        result.errors[name] = max(result.errors.get(name, 0.0), difference.error)
        if difference.problem:
            result.problems.append(f"{where}, output {name!r}: {difference.problem}")
