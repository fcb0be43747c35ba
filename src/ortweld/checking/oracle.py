"""Finds a trustworthy way to run the original model."""

from __future__ import annotations

from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import onnx

from ortweld.checking import runners
from ortweld.checking.arithmetic import QUANTIZERS
from ortweld.checking.feeds import Feed
from ortweld.checking.randomness import is_random
from ortweld.checking.runners import RunError, Runner
from ortweld.customops.schemas import DOMAIN, IMITATED_KEY
from ortweld.errors import ModelError
from ortweld.rewriter.files import protos
from ortweld.rewriter.restore import restore

if TYPE_CHECKING:
    from ortweld.checking.reference import NodeByNode

STOCK = "stock ONNX Runtime on one thread"
REFERENCE = "onnx.reference"
KERNELS = "ortweld's CPU kernels on one thread"


def _node_by_node(model: onnx.ModelProto) -> NodeByNode:
    from ortweld.checking import reference  # slow to import, and not always needed

    return reference.NodeByNode(model)


def _may_erase_nan(node: onnx.NodeProto) -> bool:
    """Stock's max and min scatters do, and its Sign in bf16. ortweld's kernels keep it."""
    reductions = (attribute.s for attribute in node.attribute if attribute.name == "reduction")
    return node.op_type == "Sign" or any(name in (b"max", b"min") for name in reductions)


class Oracle:
    def __init__(self, model: onnx.ModelProto, pinned: Feed | None = None) -> None:
        self.pinned = pinned or {}
        if any(function.domain == DOMAIN for function in model.functions):
            with suppress(ModelError):  # the reference and old runtimes ignore overloads
                model = restore(model)
        self.node_by_node = cache(partial(_node_by_node, model))
        self.quantizes = any(node.op_type in QUANTIZERS for node in protos.nodes(model))
        is_imitated = any(entry.key == IMITATED_KEY for entry in model.metadata_props)
        self.is_repeatable = not is_imitated and not any(map(is_random, protos.nodes(model)))
        """Whether a run node by node gives the same results, but for rounding."""
        self._erases_nan = any(map(_may_erase_nan, protos.nodes(model)))
        self._run: Runner
        self.stock_error: str | None = None
        if is_imitated:
            self.name, self._run = KERNELS, runners.with_library(model, "cpu", threads=1)
            return
        try:
            self.name, self._run = STOCK, runners.on_stock(model)
        except RunError as error:
            self._use_reference(error)

    def run(self, feed: Feed) -> dict[str, Any]:
        feed = feed | self.pinned
        try:
            return self._run(feed)
        except RunError as error:
            if self.name != STOCK or not error.is_missing_kernel:
                raise
            self._use_reference(error)
        return self._run(feed)

    def run_keeping_nan(self, feed: Feed) -> dict[str, Any] | None:
        """A second opinion, where stock may have erased a NaN."""
        if self.name == KERNELS or not self._erases_nan:
            return None
        try:
            return self.node_by_node().run(feed | self.pinned, keeps_nan=True)
        except RunError:
            return None

    def _use_reference(self, stock_error: RunError) -> None:
        try:
            self.name, self._run = REFERENCE, self.node_by_node().run
        except RunError as error:
            raise stock_error from error
        self.stock_error = str(stock_error)
