"""Chooses data sets: a few ordinary ones, and each that takes a condition to a new side."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import onnx_ir as ir

from ortweld.checking import runners, tracing
from ortweld.checking.feeds import Feed, FeedMaker, Recipe, recipes
from ortweld.checking.runners import RunError, Runner
from ortweld.checking.sides import SIDES_OUTPUT, Condition, watch_conditions
from ortweld.checking.subject import Analysis
from ortweld.customops.schemas import IMITATED_KEY
from ortweld.rewriter.options import Options
from ortweld.rewriter.pipeline import rewrite_ir

_ORDINARY_SETS = 3
Side = tuple[int, bool]


class SideFinder:
    """Tells which sides a feed takes. It changes the analysis's model, so trace that first."""

    def __init__(self, analysis: Analysis) -> None:
        self.conditions: list[Condition] = watch_conditions(analysis.model, analysis.facts)
        self._watched = [condition for condition in self.conditions if condition.watched]
        self._model = analysis.model
        self._runners: list[Runner] = []
        self._untried = [self._on_stock, self._emulated]
        self._ever_ran = False

    @property
    def complete(self) -> bool:
        return all(len(condition.sides) == 2 for condition in self._watched)

    def sides(self, feed: Feed) -> set[Side]:
        if not self._watched:
            return set()
        for run in self._each_runner():
            with suppress(RunError):
                flags = run(feed)[SIDES_OUTPUT]
                self._ever_ran = True
                return {(k // 2, k % 2 == 0) for k, count in enumerate(flags) if count}
        return set()

    def are_new(self, sides: set[Side]) -> bool:
        return any(side not in self._watched[k].sides for k, side in sides)

    def record(self, sides: set[Side]) -> None:
        for k, side in sides:
            self._watched[k].sides.add(side)

    def finish(self) -> list[Condition]:
        for condition in self._watched:
            condition.watched = self._ever_ran
        return self.conditions

    def _each_runner(self) -> Iterator[Runner]:
        yield from self._runners
        while self._untried and not self._ever_ran:
            with suppress(RunError):
                self._runners.append(self._untried.pop(0)())
                yield self._runners[-1]

    def _on_stock(self) -> Runner:
        proto = ir.to_proto(self._model)
        if IMITATED_KEY in self._model.metadata_props:
            return runners.with_library(proto, "cpu", threads=1)
        return runners.on_stock(proto)

    def _emulated(self) -> Runner:
        """This only picks the data, so the rewriter does not come to judge itself."""
        with runners.running():
            model = rewrite_ir(self._model, Options(only=("emulate",))).model
        return runners.with_library(ir.to_proto(model), "cpu", threads=1)


class Search:
    """The caller runs each feed that this proposes, and calls `accept` if the model ran it."""

    def __init__(self, analysis: Analysis, maker: FeedMaker | None, given: Feed | None) -> None:
        self._recipes = list(recipes(tracing.thresholds(analysis.model, analysis.facts)))
        self._maker, self._given = maker, given
        self._sides: set[Side] = set()
        self._accepted = 0
        self.finder = SideFinder(analysis)

    def accept(self) -> None:
        self._accepted += 1
        self.finder.record(self._sides)

    def __iter__(self) -> Iterator[Feed]:
        if self._maker is None:
            yield from self._propose(self._given or {}, always=True)
            return
        layouts, (ordinary, *strange) = list(self._maker.layouts), self._recipes
        while layouts and not self._accepted:
            layout = layouts.pop(0)
            yield from self._propose(self._maker.make(layout, ordinary), always=True)
        if not self._accepted:
            return
        for recipe in strange:
            always = self._accepted < _ORDINARY_SETS
            if always or not self.finder.complete:
                yield from self._propose(self._maker.make(layout, recipe), always)
        # Sizes of 1 are where broadcasting goes wrong, and other sizes may turn a condition.
        for other in layouts:
            if other == "ones" or not self.finder.complete:
                yield from self._propose(self._maker.make(other, Recipe()), other == "ones")

    def _propose(self, feed: Feed, always: bool) -> Iterator[Feed]:
        self._sides = self.finder.sides(feed)
        if always or self.finder.are_new(self._sides):
            yield feed
