"""Chooses data sets: a few ordinary ones, and each that takes a condition to a new side."""

import math
import time
from contextlib import suppress

from ortweld.checking import tracing
from ortweld.checking.comparer import ORDINARY_SETS, Comparer
from ortweld.checking.feeds import Feed, FeedMaker, Recipe, recipes
from ortweld.checking.memory import OutOfMemory
from ortweld.checking.runners import RunError, TooSlow
from ortweld.checking.sides import SideFinder
from ortweld.checking.subject import Analysis

# Generated data can make sizes or loops endless, so a run of the original gets this long at first,
# and then this long or this many times as long as the first run took.
_FIRST_RUN_SECONDS = 60
_SHORTEST_LIMIT = 5
_SLOWDOWN = 10
SEARCH_SECONDS = 30
"""How long to go on after the first data set."""


class Search:
    """Raises RunError if the original fails on a given data set, or on all generated ones."""

    def __init__(self, analysis: Analysis, comparer: Comparer) -> None:
        self._thresholds = tracing.thresholds(analysis.model, analysis.facts)
        self._comparer = comparer
        self._result = comparer.result
        self._limit: float | None = None
        self._deadline = math.inf
        self.finder = SideFinder(analysis.model)

    def compare_given(self, feeds: list[Feed]) -> None:
        for feed in feeds:
            self._try(feed, always=True)

    def compare_generated(self, maker: FeedMaker) -> None:
        layout, *other_layouts = self._compare_first(maker)
        if not self._comparer.candidates:
            return
        self._deadline = time.monotonic() + SEARCH_SECONDS
        _, *strange = recipes(self._thresholds)
        for recipe in strange:
            always = len(self._result.data_sets) < ORDINARY_SETS
            if (always or not self.finder.is_complete) and self._has_time():
                with suppress(RunError):
                    self._generate(maker, layout, recipe, always)
        # Sizes of 1 are where broadcasting goes wrong, and other sizes may turn a condition.
        for other in other_layouts:
            if other == "ones" or (not self.finder.is_complete and self._has_time()):
                with suppress(RunError):
                    self._generate(maker, other, Recipe(), always=other == "ones")
        if maker.has_shrunk:
            self._result.note("the inputs were made smaller, to save memory")

    def _compare_first(self, maker: FeedMaker) -> tuple[str, ...]:
        """Gives the first layout that the original runs on, and those after it."""
        self._limit = _FIRST_RUN_SECONDS
        failures = []
        for position, layout in enumerate(maker.layouts):
            try:
                seconds = self._generate(maker, layout, Recipe(), always=True)
            except RunError as error:
                failures.append(error)
                if isinstance(error, TooSlow):
                    break
            else:
                self._limit = max(_SHORTEST_LIMIT, _SLOWDOWN * seconds)
                return maker.layouts[position:]
        raise failures[0]

    def _has_time(self) -> bool:
        if time.monotonic() <= self._deadline:
            return True
        self._result.note(f"the search for more data sets ended after {SEARCH_SECONDS} seconds")
        return False

    def _generate(self, maker: FeedMaker, layout: str, recipe: Recipe, always: bool) -> float:
        while True:
            feed = maker.make(layout, recipe)
            try:
                return self._try(feed, always)
            except (OutOfMemory, MemoryError):
                if not maker.shrink(layout):
                    raise

    def _try(self, feed: Feed, always: bool) -> float:
        """Gives the seconds that the original took, or 0 if the feed would show nothing new."""
        self._comparer.progress("trying inputs")
        sides = self.finder.new_sides(feed, self._limit)
        seconds = self._comparer.compare(feed, self._limit) if always or sides else 0
        for condition, side in sides:
            condition.sides.add(side)
        return seconds
