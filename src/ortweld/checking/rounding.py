"""Tells a difference that rounding explains from one that it does not.

In a deep 16-bit, quantized or ill-conditioned model, one rounding sets off many more, so no
fixed tolerance both passes every right rewrite and fails wrong ones. There B may lie about as far
from a central result as runs of A do that round in other, equally valid ways.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ortweld.checking import runners
from ortweld.checking.comparison import relative_errors
from ortweld.checking.feeds import Array, Feed
from ortweld.checking.runners import Runner
from ortweld.rewriter.files import protos

Results = dict[str, Any]
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
# What float32 results may differ by anyway, and what another order of summation changes.
_QUANTIZER_NUDGE, _PRODUCT_NUDGE = 1e-4, 3e-7
_NUDGED_RUNS, _RESHUFFLED_RUNS = 12, 6
_RMS_FACTOR, _MAX_FACTOR = 2, 4
_HOPELESS_FACTOR, _LARGE_SAMPLE = 3, 1000


@dataclass(frozen=True)
class Distances:
    """Root mean squares of relative errors."""

    a: float
    b: float
    is_explained: bool
    is_hopeless: bool
    """More runs would not change that."""


class Yardstick:
    """A central result of A, and runs of A to measure against it, each made when first needed."""

    centre_name: str

    def __init__(self, pinned: Feed) -> None:
        self._pinned = pinned
        self._feed: Feed | None = None
        self._centre: Results = {}
        self._peers: Iterator[Results] = iter(())

    def runs(self, feed: Feed, expected: Results) -> Iterator[Results]:
        """The centre, and then the others."""
        raise NotImplementedError

    def measure(self, feed: Feed, expected: Results, name: str, actual: Any) -> Distances:
        if feed is not self._feed:
            runs = self.runs(feed | self._pinned, expected)
            self._centre, self._peers, self._feed = next(runs), runs, feed
        self._peers, peers = itertools.tee(self._peers)
        centre, others = self._centre[name], []
        found = Distances(0, float("inf"), is_explained=False, is_hopeless=True)
        for peer in peers:
            others.append(relative_errors(centre, peer[name]))
            found = _distances(others, relative_errors(centre, actual))
            if found.is_explained or (found.is_hopeless and len(others) > 1):
                break
        return found


def _distances(peers: Sequence[Array], errors: Array) -> Distances:
    peers = [each for each in peers if each.shape == errors.shape] or [np.zeros_like(errors)]
    # Where a valid run overflows and the centre does not, anything may come out.
    stable = np.isfinite(peers).all(axis=0)
    if not stable.any():
        return Distances(0, float("inf"), is_explained=False, is_hopeless=True)
    peers, errors = [each[stable] for each in peers], errors[stable]
    a, b = max(map(_rms, peers)), _rms(errors)
    is_near = b <= _RMS_FACTOR * a and errors.max() <= _MAX_FACTOR * np.max(peers)
    is_sure = np.count_nonzero(peers[-1]) >= _LARGE_SAMPLE
    return Distances(a, b, bool(is_near), bool(is_sure and b > _HOPELESS_FACTOR * a))


def _rms(errors: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.mean(np.square(errors))))


class Float32Run(Yardstick):
    """For a 16-bit model."""

    centre_name = "a float32 run of A"

    def __init__(self, model: onnx.ModelProto, pinned: Feed) -> None:
        super().__init__(pinned)
        self._runner: Callable[[str], Runner] = cache(partial(_on_reference, model))

    def runs(self, feed: Feed, expected: Results) -> Iterator[Results]:
        yield self._runner("unrounded")(feed)
        yield expected
        # Stock may keep float32 between nodes, and a few elements may be close by luck.
        for _ in range(_RESHUFFLED_RUNS):
            yield self._runner("reshuffled")(feed)


def _on_reference(model: onnx.ModelProto, how: str) -> Runner:
    from ortweld.checking import reference  # slow to import, and seldom needed

    return reference.unrounded(model) if how == "unrounded" else reference.reshuffled(model)


class NudgedRuns(Yardstick):
    """Products move by their last bits, and what is about to be quantized by a little more."""

    centre_name = "A"

    def __init__(self, model: onnx.ModelProto, pinned: Feed) -> None:
        super().__init__(pinned)
        self._runner: Callable[[], Runner] = cache(lambda: runners.on_stock(_nudged(model)))

    def runs(self, feed: Feed, expected: Results) -> Iterator[Results]:
        yield expected
        for _ in range(_NUDGED_RUNS):
            yield self._runner()(feed)


def quantizes(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _QUANTIZERS for node in protos.nodes(model))


def has_products(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _PRODUCTS for node in protos.nodes(model))


def _nudged(original: onnx.ModelProto) -> onnx.ModelProto:
    model = copy.deepcopy(original)
    weights = {tensor.name for tensor in protos.tensors(model)}
    for body in list(protos.bodies(model)):
        for position in reversed(range(len(body.node))):
            if body.node[position].op_type not in (*_QUANTIZERS, *_PRODUCTS):
                continue
            node = copy.deepcopy(body.node[position])
            new = f"ortweld.nudged.{node.output[0]}"
            if node.op_type in _PRODUCTS:
                old, node.output[0] = node.output[0], new
                nodes = [node, *_nudge(new, old, _PRODUCT_NUDGE, position)]
            elif node.input[0] not in weights:
                old, node.input[0] = node.input[0], new
                nodes = [*_nudge(old, new, _QUANTIZER_NUDGE, position), node]
            else:
                continue
            protos.replace_node(body, position, nodes)
    return model


def _nudge(x: str, result: str, span: float, seed: int) -> list[onnx.NodeProto]:
    """x + u * (|x| + mean |x|), with a random u within the span."""
    u, size, mean, scale, step = (f"ortweld.nudge.{k}.{result}" for k in range(5))
    return [
        helper.make_node("RandomUniformLike", [x], [u], low=-span, high=span, seed=float(seed)),
        helper.make_node("Abs", [x], [size]),
        helper.make_node("ReduceMean", [size], [mean], keepdims=0),
        helper.make_node("Add", [size, mean], [scale]),
        helper.make_node("Mul", [u, scale], [step]),
        helper.make_node("Add", [x, step], [result]),
    ]
