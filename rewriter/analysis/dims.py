"""Symbolic sizes: polynomials over unknowns, equal only where equality is proven.

Each dimension of each input is an unknown of its own. ONNX Runtime does not check that dimensions
of one name have one size, and exports often reuse a name, so names prove nothing here.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import TypeAlias

import onnx_ir as ir

# Anything larger comes from a hostile model, and becomes an unknown.
_MAX_TERMS = _MAX_DEGREE = 8
_MAX_COEFFICIENT = 2**63
_serials = itertools.count()


@dataclass(frozen=True, order=True)
class Unknown:
    serial: int = field(default_factory=lambda: next(_serials))
    name: str | None = field(default=None, compare=False)
    """What the model calls it."""
    parts: frozenset[Polynomial] = field(default=frozenset(), compare=False)
    """The sizes that it is the broadcast of."""
    element: tuple[ir.Value, int] | None = field(default=None, compare=False)
    """The tensor element that it is. Only such an unknown may be negative."""


Monomial: TypeAlias = tuple[Unknown, ...]


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[Monomial, int], ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    @staticmethod
    def of(unknown: Unknown) -> Polynomial:
        return Polynomial((((unknown,), 1),))

    @property
    def unknown(self) -> Unknown | None:
        """The unknown, if the polynomial is no more than that."""
        (monomial, coefficient), *others = self.terms
        return monomial[0] if not others and coefficient == 1 and len(monomial) == 1 else None


Dim: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Dim, ...]


def fresh(name: str | None = None) -> Polynomial:
    return Polynomial.of(Unknown(name=name))


def element(value: ir.Value, position: int) -> Polynomial:
    return Polynomial.of(Unknown(element=(value, position)))


def either(a: Dim, b: Dim) -> Dim:
    """A size that is one of the two."""
    return a if a == b else fresh(_shared_name([a, b]))


def name_of(dim: Dim) -> str | None:
    """What the model calls it."""
    unknown = None if isinstance(dim, int) else dim.unknown
    return None if unknown is None else unknown.name


def _shared_name(sizes: Sequence[Dim]) -> str | None:
    names = set(map(name_of, sizes))
    return names.pop() if len(names) == 1 else None


def terms_of(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return (((), dim),) if isinstance(dim, int) else dim.terms


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    totals: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        totals[tuple(sorted(monomial))] += coefficient
    kept = sorted(term for term in totals.items() if term[1])
    if len(kept) > _MAX_TERMS or any(
        len(monomial) > _MAX_DEGREE or not -_MAX_COEFFICIENT <= coefficient < _MAX_COEFFICIENT
        for monomial, coefficient in kept
    ):
        return fresh()
    return Polynomial(tuple(kept)) if any(monomial for monomial, _ in kept) else totals[()]


def add(a: Dim, b: Dim) -> Dim:
    return _collect(terms_of(a) + terms_of(b))


def multiply(a: Dim, b: Dim) -> Dim:
    return _collect((m + n, c * d) for m, c in terms_of(a) for n, d in terms_of(b))


def subtract(a: Dim, b: Dim) -> Dim:
    return add(a, multiply(b, -1))


def product(dims: Iterable[Dim]) -> Dim:
    one: Dim = 1
    return reduce(multiply, dims, one)


def divide(a: Dim, b: Dim) -> Dim | None:
    """a / b, if it is exact term by term."""
    if a == b != 0:
        return 1
    (divisor, scale), *others = terms_of(b)
    if others or scale == 0:
        return None
    if any(c % scale or Counter(divisor) - Counter(m) for m, c in terms_of(a)):
        return None
    return _collect(
        (tuple((Counter(m) - Counter(divisor)).elements()), c // scale) for m, c in terms_of(a)
    )


def is_size(dim: Dim) -> bool:
    """Whether it cannot be negative."""
    return all(c >= 0 and not any(u.element for u in m) for m, c in terms_of(dim))


def parts_of(dim: Dim) -> frozenset[Dim]:
    """The sizes that were broadcast to give this one."""
    unknown = None if isinstance(dim, int) else dim.unknown
    return unknown.parts if unknown and unknown.parts else frozenset({dim})


def names_of(dim: Dim) -> set[Hashable]:
    """Those of the sizes that were broadcast to give this one. A nameless one stands for itself."""
    return {name_of(part) or part for part in parts_of(dim)}


def alike(a: Shape | None, b: Shape | None) -> bool:
    """Whether two shapes are equal if the model's dimension names are truthful.

    That is enough only where a kernel checks at run time and has a general path behind the check.
    """
    if a is None or b is None or len(a) != len(b):
        return False
    return all(x == y or names_of(x) == names_of(y) for x, y in zip(a, b, strict=True))


class Unknowns:
    """Hands out the same unknown for the same derivation."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Polynomial] = {}

    def derived(self, *derivation: Hashable) -> Polynomial:
        if derivation not in self._known:
            self._known[derivation] = fresh()
        return self._known[derivation]

    def one_of(self, sizes: Sequence[Dim], derivation: Hashable) -> Dim:
        """A size that is one of these, as the derivation decides."""
        if len(set(sizes)) == 1:
            return sizes[0]
        return self._known.setdefault(("one of", derivation), fresh(_shared_name(sizes)))

    def broadcast(self, shapes: Sequence[Shape | None]) -> Shape | None:
        known = [shape for shape in shapes if shape is not None]
        if len(known) < len(shapes):
            return None
        if len(distinct := set(known) - {()}) <= 1:
            return next(iter(distinct), ())
        columns = itertools.zip_longest(*(reversed(shape) for shape in known), fillvalue=1)
        return tuple(map(self.broadcast_sizes, columns))[::-1]

    def broadcast_sizes(self, sizes: Iterable[Dim]) -> Dim:
        dims = set(sizes) - {1}
        if len(dims) <= 1:
            return next(iter(dims), 1)
        if fixed := [dim for dim in dims if isinstance(dim, int)]:
            return max(fixed)
        # A size such as 128*N is never 1, so the others are broadcast to it or the run fails.
        if multiples := [dim for dim in dims if math.gcd(*(c for _, c in terms_of(dim))) > 1]:
            return min(multiples, key=terms_of)
        parts = frozenset(p for dim in dims for p in parts_of(dim) if isinstance(p, Polynomial))
        if len(parts) > _MAX_TERMS:
            return self.derived(parts)
        return self._known.setdefault(parts, Polynomial.of(Unknown(parts=parts)))
