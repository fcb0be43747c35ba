"""Computes symbolic sizes in the graph, from the first tensors that have them."""

from collections.abc import Container, Iterator, Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis.dims import Dim, Polynomial, Unknown
from ortweld.rewriter.editing.editor import Editor


class SizeBuilder:
    """Adds its nodes before `anchor`, and reads no value in `avoid`."""

    def __init__(self, editor: Editor, anchor: ir.Node, avoid: Container[ir.Value] = ()) -> None:
        self._editor = editor
        self._add = partial(editor.add, anchor)
        self._scopes = editor.scopes(anchor)
        self._avoid = avoid

    def can_build(self, sizes: Sequence[Dim]) -> bool:
        return all(
            isinstance(size, int)
            or self._origin(size) is not None
            or all(self._can_derive(u) for monomial, _ in size.terms for u in monomial)
            for size in sizes
        )

    def vector(self, sizes: Sequence[Dim]) -> ir.Value:
        """An int64 vector of sizes for which `can_build` holds."""
        if all(isinstance(size, int) for size in sizes):
            return self._editor.constant(np.array(sizes, np.int64))
        pieces = [self._size(size) for size in sizes]
        return pieces[0] if len(pieces) == 1 else self._add("Concat", *pieces, axis=0)

    def _is_usable(self, value: ir.Value) -> bool:
        producer = value.producer()
        graph = value.graph if producer is None else producer.graph
        return value not in self._avoid and any(graph is scope for scope in self._scopes)

    def _origin(self, size: Polynomial) -> tuple[ir.Value, int] | None:
        origin = self._editor.facts.origin(size)
        return origin if origin and self._is_usable(origin[0]) else None

    def _can_derive(self, unknown: Unknown) -> bool:
        if self._origin(Polynomial.of(unknown)):
            return True
        if unknown.element:
            return self._is_usable(unknown.element[0])
        return bool(unknown.parts) and self.can_build(list(unknown.parts))

    def _size(self, size: Dim) -> ir.Value:
        if isinstance(size, int):
            return self.vector([size])
        if origin := self._origin(size):
            return self._add("Gather", self._add("Shape", origin[0]), [origin[1]])
        if (unknown := size.unknown) is None:
            terms: Iterator[list[Dim]] = (
                [*map(Polynomial.of, monomial), *([scale] if scale != 1 or not monomial else [])]
                for monomial, scale in size.terms
            )
            products = (reduce(partial(self._add, "Mul"), map(self._size, term)) for term in terms)
            return reduce(partial(self._add, "Add"), products)
        if unknown.element:
            value, position = unknown.element
            return self._add("Gather", self._add("Reshape", value, [-1]), [position])
        parts = map(self._size, sorted(unknown.parts, key=lambda part: part.terms))
        return reduce(lambda a, b: self._add("Where", self._add("Equal", a, [1]), b, a), parts)
