"""Finds a trustworthy way to run the original model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import onnx

from ortweld.checking import runners
from ortweld.checking.feeds import Feed
from ortweld.checking.runners import RunError, Runner
from ortweld.customops.schemas import DOMAIN, IMITATED_KEY
from ortweld.errors import ModelError
from ortweld.rewriter.files import protos
from ortweld.rewriter.restore import restore

STOCK = "stock ONNX Runtime on one thread"
REFERENCE = "onnx.reference"
KERNELS = "ortweld's CPU kernels on one thread"


def _on_reference(model: onnx.ModelProto, keeps_nan: bool) -> Runner:
    from ortweld.checking import reference  # slow to import, and seldom needed

    return reference.runner(model, keeps_nan)


class Oracle:
    def __init__(self, model: onnx.ModelProto, pinned: Feed | None = None) -> None:
        self._pinned = pinned or {}
        if any(function.domain == DOMAIN for function in model.functions):
            with suppress(ModelError):  # the reference and old runtimes ignore overloads
                model = restore(model)
        self._reference: Callable[[bool], Runner] = cache(partial(_on_reference, model))
        self._erases_nan = any(
            attribute.name == "reduction" and attribute.s in (b"max", b"min")
            for node in protos.nodes(model)
            for attribute in node.attribute
        )
        self.stock_error: str | None = None
        if any(entry.key == IMITATED_KEY for entry in model.metadata_props):
            self.name, self._run = KERNELS, runners.with_library(model, "cpu", threads=1)
            return
        try:
            self.name, self._run = STOCK, runners.on_stock(model)
        except RunError as error:
            self._use_reference(error)

    def run(self, feed: Feed) -> dict[str, Any]:
        feed = feed | self._pinned
        try:
            return self._run(feed)
        except RunError as error:
            if self.name != STOCK or not error.is_missing_kernel:
                raise
            self._use_reference(error)
        return self._run(feed)

    def run_keeping_nan(self, feed: Feed) -> dict[str, Any] | None:
        """A second opinion, where stock's max and min scatters may have erased a NaN."""
        if self.name == KERNELS or not self._erases_nan:
            return None
        try:
            return self._reference(True)(feed | self._pinned)
        except RunError:
            return None

    def _use_reference(self, stock_error: RunError) -> None:
        try:
            self.name, self._run = REFERENCE, self._reference(False)
        except RunError as error:
            raise stock_error from error
        self.stock_error = str(stock_error)
