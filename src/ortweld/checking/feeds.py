"""Inputs for a model, generated so that they mean something."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.checking import demand, memory, tracing
from ortweld.customops.conversion import imitated_types
from ortweld.errors import OptionError
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.dims import Dim, name_of
from ortweld.rewriter.analysis.facts import Facts

Array = NDArray[Any]
Feed = dict[str, Array]
GENERATED = "generated inputs (try --dim or --inputs)"

# Ways to size the free dimensions. Distinct sizes show more mistakes, but not every model runs so.
LAYOUTS = ("distinct", "equal", "large", "ones")
# What each kind of dimension gets in each of those, in turns. A graph has more edges than nodes.
_SIZES = {
    "rows": ((19, 7, 11, 5, 13), (16,), (64,), (1,)),
    "indices": ((67, 23, 29), (16,), (64,), (1,)),
}
# For a large model, or such as a batch of images, a few are enough.
_BULKY_SIZES = {
    "rows": ((3, 5, 2, 7), (4,), (16,), (1,)),
    "indices": ((6, 9, 4), (4,), (16,), (1,)),
    "pooled": ((67, 71, 73), (64,), (224,), (64,)),
}
_BULKY_ROW, _BULKY_WEIGHTS = 2**16, 2**22
_MAX_SIZING_INTEGER = 256
_SMALL_INTEGERS = 8
_MAX_ELEMENTS = 2**31
_MAX_THRESHOLDS = 6
_MOST_BYTES = 2**31
_SHRINKING = 0.7
_SMALLEST_POOLED = 64
_CACHE = re.compile("past|cache")


@dataclass(frozen=True)
class Recipe:
    """Floats are normal, with this centre and spread. Integers follow the centre where they can."""

    centre: float = 0.0
    spread: float = 1.0
    truth: float = 0.5
    """The share of booleans that are true."""
    mixed: bool = False
    """Each input gets a centre and a spread of its own."""


def recipes(thresholds: list[float]) -> Iterator[Recipe]:
    """Ordinary data first, then ever stranger data to reach the sides that are rarely taken."""
    yield from (Recipe(), Recipe(1, 0.2, 1), Recipe(-1, 0.2, 0), Recipe(0, 0.01), Recipe(0, 10))
    for threshold in thresholds[:_MAX_THRESHOLDS]:
        margin = abs(threshold) or 1
        yield from (Recipe(threshold + side * margin, margin / 8) for side in (1, -1))
        yield Recipe(threshold, 0)
    yield from (Recipe(0, 0), Recipe(10), Recipe(-10), Recipe(0, 100), Recipe(1000), Recipe(-1000))
    yield from itertools.repeat(Recipe(mixed=True), 12)


def real_types(model: ir.Model) -> dict[str, np.dtype[Any]]:
    """The element type of each tensor input and output, seen through any imitation."""
    types = {
        value.name or "": np.dtype(value.type.dtype.numpy())
        for value in (*model.graph.inputs, *model.graph.outputs)
        if isinstance(value.type, ir.TensorType) and value.type.dtype
    }
    imitated = imitated_types(model.metadata_props)
    return types | {name: np.dtype(dtype.numpy()) for name, dtype in imitated.items()}


def required_inputs(model: ir.Model) -> dict[str, ir.Value]:
    return {v.name or "": v for v in model.graph.inputs if not v.is_initializer()}


def limits_of(dtype: np.dtype[Any]) -> np.finfo[Any]:
    """Of any float type."""
    limits: np.finfo[Any] = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    return limits


def shapes_of(feed: Feed) -> dict[str, list[int]]:
    """Of a sequence, the length."""
    return {name: [len(x)] if isinstance(x, list) else list(x.shape) for name, x in feed.items()}


class FeedMaker:
    """Each free dimension needs a name. Those that `dims` does not set shrink to fit memory."""

    def __init__(self, model: ir.Model, facts: Facts, dims: Mapping[str, int], seed: int) -> None:
        self._model = model
        self._scales: dict[str, float] = {}
        self._inputs = required_inputs(model)
        self._types = real_types(model)
        self._facts = facts
        self._dims = dims
        self._bounds = tracing.index_bounds(model, facts)
        self._random = np.random.default_rng(seed)
        for name, value in self._inputs.items():
            if name not in self._types or value.shape is None or self._types[name].kind == "O":
                raise OptionError(
                    f"cannot generate the input {name!r}, which is not a numeric tensor of known "
                    "rank: give --inputs"
                )
        self._offsets = tracing.offset_inputs(model, facts)
        self._sizing = tracing.sizing_inputs(model)
        self._free = self._free_dimensions(tracing.pooled_inputs(model, facts))
        self._is_bulky = "pooled" in self._free.values() or _is_bulky(model, facts)
        if unknown := dims.keys() - self._free.keys():
            names = sorted(self._free)
            raise OptionError(f"the inputs have no dimension {min(unknown)!r}, only {names}")

    def _free_dimensions(self, pooled: set[ir.Value]) -> dict[str, str]:
        """The kind of each."""

        def names(values: Iterable[ir.Value], first: int = 0) -> list[str]:
            return _names(dim for v in values for dim in (self._facts[v].shape or ())[first:])

        free = dict.fromkeys(names(self._inputs.values()), "rows")
        counting = set(names(self._bounds)) - set(_names(itertools.chain(*self._bounds.values())))
        free.update({name: "indices" for name in free if name in counting})
        free.update({name: "pooled" for name in names(pooled, first=1) if name in free})
        return free

    @property
    def open_dimensions(self) -> list[str]:
        return [name for name in self._free if name not in self._dims]

    @property
    def layouts(self) -> tuple[str, ...]:
        return LAYOUTS if self.open_dimensions else LAYOUTS[:1]

    @property
    def has_shrunk(self) -> bool:
        return any(scale < 1 for scale in self._scales.values())

    def shrink(self, layout: str) -> bool:
        """False if the layout's sizes are as small as they get."""
        sizes = self._sizes(layout)
        if sizes == self._scaled_sizes(layout, 0):
            return False
        while self._sizes(layout) == sizes:
            self._scales[layout] *= _SHRINKING
        return True

    def make(self, layout: str, recipe: Recipe) -> Feed:
        if layout not in self._scales:
            self._fit(layout)
        sizes = self._sizes(layout)
        feed = {}
        for name, shape in self._shapes(sizes).items():
            value = self._inputs[name]
            if value in self._offsets and shape:
                count, is_closed = self._offsets[value]
                array = self._starts(shape, _evaluate(count, sizes), is_closed)
            elif value in self._bounds and self._types[name].kind in "iu":
                known = [_evaluate(bound, sizes) for bound in self._bounds[value]]
                limit = min(filter(None, known), default=min([_SMALL_INTEGERS, *sizes.values()]))
                array = self._indices(shape, min(limit, np.iinfo(self._types[name]).max))
            elif value in self._sizing and self._facts[value].is_short:
                array = self._setting(name, shape, recipe)
            else:
                array = self._data(name, shape, recipe)
            with np.errstate(all="ignore"):
                feed[name] = np.asarray(array).astype(self._types[name])
        return feed

    def _fit(self, layout: str) -> None:
        self._scales[layout] = 1
        # The estimate is rough, and other processes need memory too.
        room = min(memory.available() // 2, _MOST_BYTES)
        while True:
            largest, ample = demand.estimate(self._model, self._shapes(self._sizes(layout)))
            if ample <= room or not self.shrink(layout):
                break
        memory.require(largest, "the model's largest tensor")

    def _shapes(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for name, value in self._inputs.items():
            dims = self._facts[value].nominal_shape or ()
            shapes[name] = tuple(_evaluate(dim, sizes) for dim in dims)
            if math.prod(shapes[name]) > _MAX_ELEMENTS:
                raise OptionError(f"the input {name!r} is too large to generate: {shapes[name]}")
        return shapes

    def _sizes(self, layout: str) -> dict[str, int]:
        return self._scaled_sizes(layout, self._scales[layout])

    def _scaled_sizes(self, layout: str, scale: float) -> dict[str, int]:
        table, column = _BULKY_SIZES if self._is_bulky else _SIZES, LAYOUTS.index(layout)
        choices = {kind: itertools.cycle(row[column]) for kind, row in table.items()}
        sizes = {}
        for key, kind in self._free.items():
            smallest = _SMALLEST_POOLED if kind == "pooled" else 1
            sizes[key] = max(smallest, round(scale * next(choices[kind])))
        sizes.update(self._dims.items())
        return sizes | self._mask_lengths(sizes)

    def _mask_lengths(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """A decoder's mask covers its cache and the new tokens, under a dimension of its own."""
        shapes = {name.lower(): self._facts[v].shape or () for name, v in self._inputs.items()}
        masks = [shape[-1] for name, shape in shapes.items() if "mask" in name and shape]
        others = {name: shape for name, shape in shapes.items() if "mask" not in name}
        cached = [s[-2] for name, s in others.items() if _CACHE.search(name) and len(s) > 2]
        new = [s[1] for name, s in others.items() if not _CACHE.search(name) and len(s) > 1]
        if not (cached and new):
            return {}
        total = sum(_evaluate(dim, sizes) for dim in (cached[0], new[0]))
        taken = {*_names(itertools.chain(*others.values())), *self._dims}
        return {name: total for name in _names(masks) if name not in taken}

    def _indices(self, shape: tuple[int, ...], limit: int) -> Array:
        """They repeat, reach both ends of the range, and miss some rows."""
        count, limit = math.prod(shape), max(limit, 1)
        pool = self._random.choice(limit, max(1, min(limit * 7 // 8, count // 2)), replace=False)
        indices = self._random.choice(pool, count)
        if count > 3:
            ends = self._random.choice(count, 2, replace=False)
            indices[ends] = 0, limit - 1
        return indices.reshape(shape)

    def _starts(self, shape: tuple[int, ...], count: int, is_closed: bool) -> Array:
        """Ascending from 0, with an empty bag among the others."""
        starts = self._random.integers(0, count + 1, shape)
        starts[..., :2] = 0
        if is_closed:
            starts[..., -1:] = count
        return np.sort(starts)

    def _setting(self, name: str, shape: tuple[int, ...], recipe: Recipe) -> Array:
        """A few numbers that sizes grow with, or with the inverse of."""
        array, kind = self._data(name, shape, recipe), self._types[name].kind
        if kind in "iu":
            return np.clip(array, -_MAX_SIZING_INTEGER, _MAX_SIZING_INTEGER)
        return array if kind == "b" else self._random.uniform(0.75, 1.25, shape)

    def _data(self, name: str, shape: tuple[int, ...], recipe: Recipe) -> Array:
        kind, random = self._types[name].kind, self._random
        if recipe.mixed:
            centre = random.choice([-1, 1]) * 10 ** random.uniform(-1, 2)
            recipe = Recipe(centre, 10 ** random.uniform(-2, 1.5), random.choice([0, 0.5, 1]))
        if kind == "b" and "attention" not in name.lower():
            return random.random(shape) < recipe.truth
        if "mask" in name.lower() and shape and shape[-1]:
            # Padding: each row has at least one position that counts.
            lengths = random.integers(1, shape[-1] + 1, (*shape[:-1], 1))
            return np.arange(shape[-1]) < (shape[-1] if recipe.truth == 1 else lengths)
        if kind not in "iu":
            return random.normal(recipe.centre, recipe.spread, shape)
        if not recipe.centre and recipe.spread:
            # A lone integer may be a count of rows, which the indices must stay below.
            low = _SMALL_INTEGERS if math.prod(shape) == 1 else 0
            return random.integers(low, low + _SMALL_INTEGERS, shape)
        # It may be a size or a trip count, so it stays moderate.
        return np.clip(random.normal(recipe.centre, recipe.spread, shape).round(), -(2**16), 2**16)


def _is_bulky(model: ir.Model, facts: Facts) -> bool:
    shapes = (facts[value].shape or () for value in model.graph.inputs)
    if any(math.prod(d for d in shape if isinstance(d, int)) > _BULKY_ROW for shape in shapes):
        return True
    # A table that is only gathered from costs nothing, however large.
    nodes = (n for n in graphs.all_nodes(model.graph) if not n.op_type.startswith("Gather"))
    weights = {value: facts[value].constant for node in nodes for value in graphs.operands(node)}
    return sum(tensor.size for tensor in weights.values() if tensor is not None) > _BULKY_WEIGHTS


def _evaluate(dim: Dim | None, sizes: Mapping[str, int]) -> int:
    """0 if it is unknown."""
    return 0 if dim is None else int(known_size(dim, sizes) or 0)


def _names(dims: Iterable[Dim | None]) -> list[str]:
    return [name for dim in dims if dim is not None and (name := name_of(dim))]
