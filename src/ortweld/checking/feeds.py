"""Inputs for a model: generated so that they mean something, or read from a file."""

from __future__ import annotations

import itertools
import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.checking import tracing
from ortweld.customops.schemas import IMITATED_KEY
from ortweld.errors import ModelError, OptionError, first_cause
from ortweld.rewriter.analysis.dims import Dim, Polynomial, Unknown, name_of, terms_of
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.files import PathLike

Array = NDArray[Any]
Feed = dict[str, Array]

# Ways to size the free dimensions. Distinct sizes show more mistakes, but not every model runs so.
LAYOUTS = ("distinct", "equal", "large", "ones")
_UNIFORM_SIZES = {"equal": 16, "large": 64, "ones": 1}
_ROW_SIZES, _INDEX_SIZES = (19, 7, 11, 5, 13), (67, 23, 29)
_BULKY_ROW, _BULKY_DIVISOR = 2**16, 8
_SMALL_INTEGERS = 8
_MAX_ELEMENTS = 2**31
_MAX_THRESHOLDS = 6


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
    try:
        imitated = json.loads(model.metadata_props.get(IMITATED_KEY, "{}"))
        return types | {name: np.dtype(getattr(ml_dtypes, kind)) for name, kind in imitated.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"the model's {IMITATED_KEY} metadata is damaged") from error


def required_inputs(model: ir.Model) -> dict[str, ir.Value]:
    return {v.name or "": v for v in model.graph.inputs if not v.is_initializer()}


def read_feed(source: PathLike | Mapping[str, Array], model: ir.Model, pinned: Feed) -> Feed:
    given = dict(source) if isinstance(source, Mapping) else _read_npz(Path(source))
    for name in pinned.keys() & given.keys():
        if not np.array_equal(np.ravel(given.pop(name)), pinned[name].ravel()):
            raise OptionError(f"the input {name!r} must be {pinned[name].tolist()}, as pinned in B")
    if missing := [name for name in required_inputs(model) if name not in given]:
        raise OptionError(f"the inputs lack {missing[0]!r}: they have {sorted(given)}")
    if unknown := given.keys() - {value.name for value in model.graph.inputs}:
        raise OptionError(f"the model has no input {min(unknown)!r}")
    types = real_types(model)
    return {name: _as_type(name, np.asarray(a), types.get(name)) for name, a in given.items()}


def _read_npz(path: Path) -> Feed:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise OptionError(f"cannot read {str(path)!r} as .npz: {first_cause(error)}") from error


def _as_type(name: str, array: Array, dtype: np.dtype[Any] | None) -> Array:
    if dtype is None or array.dtype == dtype or dtype.kind == "O":
        return array
    if dtype.type.__module__ == "ml_dtypes":
        # NumPy's files cannot name these types, so they hold the bits or wider floats.
        if array.dtype.kind in "uV" and array.itemsize == dtype.itemsize:
            return array.view(dtype)
        if array.dtype.kind == "f":
            return array.astype(dtype)
    raise OptionError(f"the input {name!r} must be {dtype.name}, not {array.dtype.name}")


class FeedMaker:
    def __init__(self, model: ir.Model, facts: Facts, dims: Mapping[str, int], seed: int) -> None:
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
        # Each free dimension, by its name if it has one, and whether it only counts indices.
        self._free: dict[str | Dim, bool] = {}
        for value in self._inputs.values():
            for dim in facts[value].shape or ():
                if not isinstance(dim, int):
                    self._free[_key(dim)] = (
                        self._free.get(_key(dim), False) or value in self._bounds
                    )
        indexed = (dim for bounds in self._bounds.values() for dim in bounds if dim is not None)
        self._free.update({key: False for key in map(_key, indexed) if key in self._free})
        if unknown := dims.keys() - self._free.keys():
            names = sorted(key for key in self._free if isinstance(key, str))
            raise OptionError(f"the inputs have no dimension {min(unknown)!r}, only {names}")

    @property
    def layouts(self) -> tuple[str, ...]:
        return LAYOUTS if self._free.keys() - self._dims.keys() else LAYOUTS[:1]

    def make(self, layout: str, recipe: Recipe) -> Feed:
        sizes = self._sizes(layout)
        feed = {}
        for name, value in self._inputs.items():
            dims = self._facts[value].nominal_shape or ()
            shape = tuple(dim if isinstance(dim, int) else sizes[_key(dim)] for dim in dims)
            if math.prod(shape) > _MAX_ELEMENTS:
                raise OptionError(f"the input {name!r} is too large to generate: {shape}")
            if value in self._bounds and self._types[name].kind in "iu":
                known = [_evaluate(bound, sizes) for bound in self._bounds[value]]
                limit = min(filter(None, known), default=min([_SMALL_INTEGERS, *sizes.values()]))
                array = self._indices(shape, min(limit, np.iinfo(self._types[name]).max))
            else:
                array = self._data(name, shape, recipe)
            with np.errstate(all="ignore"):
                feed[name] = np.asarray(array).astype(self._types[name])
        return feed

    def _sizes(self, layout: str) -> dict[str | Dim, int]:
        # More indices than rows, as a graph has more edges than nodes.
        choices = {False: itertools.cycle(_ROW_SIZES), True: itertools.cycle(_INDEX_SIZES)}
        sizes = {
            key: _UNIFORM_SIZES.get(layout) or next(choices[counts_indices])
            for key, counts_indices in self._free.items()
        }
        shapes = (self._facts[value].shape or () for value in self._inputs.values())
        if any(math.prod(d for d in shape if isinstance(d, int)) > _BULKY_ROW for shape in shapes):
            # Such as a batch of images, where a few are enough.
            sizes = {key: -(-size // _BULKY_DIVISOR) for key, size in sizes.items()}
        sizes.update(self._dims.items())
        return sizes

    def _indices(self, shape: tuple[int, ...], limit: int) -> Array:
        """They repeat, reach both ends of the range, and miss some rows."""
        count, limit = math.prod(shape), max(limit, 1)
        pool = self._random.choice(limit, max(1, min(limit * 7 // 8, count // 2)), replace=False)
        indices = self._random.choice(pool, count)
        if count > 3:
            ends = self._random.choice(count, 2, replace=False)
            indices[ends] = 0, limit - 1
        return indices.reshape(shape)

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


def _key(dim: Dim) -> str | Dim:
    return name_of(dim) or dim


def _evaluate(dim: Dim | None, sizes: Mapping[str | Dim, int]) -> int | None:
    if dim is None:
        return None
    total = 0
    for monomial, coefficient in terms_of(dim):
        factors = [_size_of(unknown, sizes) for unknown in monomial]
        if None in factors:
            return None
        total += coefficient * math.prod(factor or 0 for factor in factors)
    return total


def _size_of(unknown: Unknown, sizes: Mapping[str | Dim, int]) -> int | None:
    size = sizes.get(_key(Polynomial.of(unknown)))
    parts = (_evaluate(part, sizes) for part in unknown.parts)
    return max(filter(None, parts), default=None) if size is None else size
