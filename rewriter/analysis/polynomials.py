"""Expands the nodes around a product with a sparse constant into a sum of terms for each entry.

An equivariant layer does the same arithmetic for each channel, or lane, of each node:

    y[n,lane,a] = sum(x[n,lane,b] * c[k,i,a,b] * w[n,k,lane] * x[n,lane,i] for k, i, b)

Its graph has an outer product, a MatMul, a contraction and the moves between them. Here NumPy
does those on arrays of symbols, which stand for one lane of one node.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import conditioning, dims, indexing, rowwise, sparse
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, op_of, operands
from ortweld.rewriter.analysis.products import Product, as_product

_MAX_DEGREE = 6
_MAX_DEPTH = 24
_MAX_ENTRIES = 1 << 16
_NO_LANES = "its lanes are not one axis"
_MIXES_GROUPS = "it mixes the groups"

Symbols: TypeAlias = NDArray[Any]
"""An array of `Terms`."""


class Laned(NamedTuple):
    """A tensor, and the distance between its lanes."""

    value: ir.Value
    stride: int


class Terms(dict[tuple[int, ...], float]):
    """The coefficient of each product of factors, which are numbered and sorted."""

    def __add__(self, other: "Terms") -> "Terms":
        total = Terms(self)
        for factors, coefficient in other.items():
            total[factors] = total.get(factors, 0) + coefficient
        return total

    def __mul__(self, other: "Terms") -> "Terms":
        """One of the two has at most one term, so no two results are alike."""
        pairs = ((a, b) for a in self for b in other)
        return Terms({tuple(sorted(a + b)): self[a] * other[b] for a, b in pairs})


def _symbols(entries: Sequence[Terms]) -> Symbols:
    return np.fromiter(entries, object, len(entries))


def _has_sums(symbols: Symbols) -> bool:
    return any(len(terms) > 1 for terms in symbols.flat)


def _times(rows: Symbols, matrix: NDArray[Any]) -> Symbols:
    lines = rows.reshape(-1, len(matrix))
    entries = [Terms() for _ in range(len(lines) * matrix.shape[1])]
    for depth, column in zip(*np.nonzero(matrix), strict=True):
        for line, terms in enumerate(lines[:, depth]):
            total = entries[line * matrix.shape[1] + column]
            for factors, coefficient in terms.items():
                total[factors] = total.get(factors, 0) + coefficient * float(matrix[depth, column])
    return _symbols(entries)


class Expansion:
    """A tensor has a group of elements for each node or edge, and a group has so many `lanes`."""

    def __init__(self, facts: Facts, lanes: int, scale: int, fast_math: bool) -> None:
        """`scale` is the number of groups, without its symbolic factors."""
        self._facts, self._scale, self._fast_math = facts, scale, fast_math
        self.lanes = lanes
        self.factors: list[tuple[Laned, int]] = []
        """Each is an entry of a tensor that stays in memory."""
        self.sums: dict[ir.Value, tuple[int, Symbols]] = {}
        """What follows from the sparse products: its lanes' stride, and its flat symbols."""
        self._spans: defaultdict[dims.Dim, set[dims.Dim]] = defaultdict(set)
        """For a number of groups, those that a node refuses to broadcast it to."""
        self._biased: set[ir.Value] = set()
        """These are more than their terms."""
        self._loaded: dict[Laned, Symbols] = {}
        self._expanded: dict[Laned, Symbols] = {}
        self._is_hidden = cache(partial(conditioning.is_hidden, facts))

    def start(self, product: Product, matrix: NDArray[Any]) -> None:
        rows = self._factor(Laned(product.rows, product.depth))
        if _has_sums(rows):
            rows = self._load(Laned(product.rows, product.depth))
        self.sums[product.result] = product.width, _times(rows, matrix)
        if product.bias is not None:
            self._biased.add(product.result)

    def follow(self, node: ir.Node) -> None:
        """Takes in a reader of the sums, if it repeats none of their terms."""
        whole = (x for x in operands(node) if x in self.sums and x not in self._biased)
        known = [Laned(x, self.sums[x][0]) for x in whole]
        if not known or as_product(self._facts, node):
            return
        for stride in (known[0].stride, *self._strides(node.outputs[0])):
            with suppress(Declined):
                given = self._operands(node, stride)
                require(set(known) <= set(given), _NO_LANES)
                arrays = [self.sums[x.value][1] if x in known else self._factor(x) for x in given]
                symbols = self._apply(node, given, arrays)
                self._require_safe(symbols)
                self.sums[node.outputs[0]] = stride, symbols
                return

    def count(self, value: ir.Value) -> int:
        """Its entries for one lane."""
        terms = dims.terms_of(dims.product(self._facts[value].shape or (0,)))
        count, rest = divmod(terms[0][1], self._scale * self.lanes)
        is_whole = len(terms) == 1 and rest == 0
        require(is_whole and 0 < count <= _MAX_ENTRIES, "it has no few entries for each lane")
        return count

    def groups(self, value: ir.Value) -> dims.Dim:
        size = dims.product(self._facts[value].shape or ())
        return dims.divide(size, self.count(value) * self.lanes) or 0

    def may_broadcast(self, value: ir.Value, result: ir.Value) -> bool:
        """Whether it may have one group where the result has more."""
        own = self.groups(value)
        return not dims.parts_of(self.groups(result)) <= dims.parts_of(own) | self._spans[own]

    def _require_safe(self, symbols: Symbols) -> None:
        """Multiplying out a difference of raw inputs would lose the digits that it keeps."""
        products = [factors for terms in symbols for factors in terms]
        require(max(map(len, products), default=0) <= _MAX_DEGREE, "it has too many factors")
        sources = {self.factors[k][0].value for factors in products for k in factors}
        require(self._fast_math or all(map(self._is_hidden, sources)), "it may cancel anew")

    def _load(self, tensor: Laned) -> Symbols:
        if tensor not in self._loaded:
            first, count = len(self.factors), self.count(tensor.value)
            self.factors += ((tensor, entry) for entry in range(count))
            self._loaded[tensor] = _symbols([Terms({(first + k,): 1.0}) for k in range(count)])
        return self._loaded[tensor]

    def _factor(self, tensor: Laned, depth: int = _MAX_DEPTH) -> Symbols:
        """It is followed back through moves, and through products that make it wider."""
        node = tensor.value.producer()
        if tensor not in self._expanded and node and depth and tensor.value not in self.sums:
            with suppress(Declined):
                given = self._operands(node, tensor.stride)
                is_wider = all(self.count(x.value) < self.count(tensor.value) for x in given)
                require(is_wider or node.op_type in (*VIEW_OPS, "Transpose"), "it is stored")
                arrays = [self._factor(x, depth - 1) for x in given]
                symbols = self._apply(node, given, arrays)
                require(sum(map(len, symbols)) <= len(symbols), "it is stored")
                self._expanded[tensor] = symbols
        return self._expanded[tensor] if tensor in self._expanded else self._load(tensor)

    def _operands(self, node: ir.Node, stride: int) -> list[Laned]:
        """Where their lanes are, if those of the result have this stride."""
        facts, op, given = self._facts, op_of(node), operands(node)
        if op in VIEW_OPS:
            require(self.count(given[0]) == self.count(node.outputs[0]), _MIXES_GROUPS)
            return [Laned(given[0], stride)]
        if product := as_product(facts, node):
            require(stride % product.width == 0 and product.bias is None, _NO_LANES)
            return [Laned(product.rows, stride // product.width * product.depth)]
        result = node.outputs[0]
        axis, rank = self._axis(Laned(result, stride)), facts[result].rank or 0
        if order := indexing.permutation(facts, node):
            return [self._along(given[0], order[axis] - rank)]
        if op == "ReduceSum":
            reduced, whole = rowwise.reduced_axes(facts, node), facts[given[0]].rank or 0
            kept = [k for k in range(whole) if k not in reduced or whole == rank]
            require(bool(reduced) and kept[axis] not in reduced, _NO_LANES)
            return [self._along(given[0], kept[axis] - whole)]
        is_batched = op == "MatMul" and axis < -2 and all(facts[x].rank == rank for x in given)
        require(op in ("Add", "Mul") or is_batched, "it is no polynomial")
        return [self._along(value, axis) for value in given]

    def _apply(self, node: ir.Node, given: Sequence[Laned], arrays: Sequence[Symbols]) -> Symbols:
        facts = self._facts
        if node.op_type in VIEW_OPS:
            return arrays[0]
        if product := as_product(facts, node):
            matrix = sparse.matrix_of(facts, product)
            if matrix is None or np.count_nonzero(matrix) > product.width:
                raise Declined("its matrix is not sparse")
            return _times(arrays[0], matrix)
        shaped = [array.reshape(self._shape(x)) for x, array in zip(given, arrays, strict=True)]
        first = (facts[given[0].value].rank or 0) - shaped[0].ndim
        if order := indexing.permutation(facts, node):
            self._require_in_block(given[0], [k for k, axis in enumerate(order) if k != axis])
            return shaped[0].transpose([axis - first for axis in order[first:]]).ravel()
        if node.op_type == "ReduceSum":
            axes = rowwise.reduced_axes(facts, node)
            self._require_in_block(given[0], axes)
            return np.ravel(shaped[0].sum(tuple(axis - first for axis in axes), keepdims=True))
        left, right = shaped
        self._align_groups([*node.outputs, *(x.value for x in given)])
        if node.op_type == "MatMul":
            left, right = left[..., None], right[..., None, :, :]
        whole = np.broadcast_shapes(left.shape, right.shape)
        sums = [side.shape for side in (left, right) if _has_sums(side)]
        require(all(each == whole for each in sums), "its terms would be repeated")
        if node.op_type == "Add":
            return np.ravel(left + right)
        require(len(sums) < 2, "its terms would be repeated")
        products: Symbols = left * right
        return np.ravel(products.sum(-2) if node.op_type == "MatMul" else products)

    def _block(self, value: ir.Value) -> tuple[int, ...]:
        """The shape of one group's elements. Its first axis may be a part of one, as of 128*N."""
        shape, left = self._facts[value].shape or (), self.count(value) * self.lanes
        block: list[int] = []
        for size in reversed(shape[1:]):
            if not isinstance(size, int) or left % size:
                break
            block.insert(0, size)
            left //= size
        if left > 1:
            require(dims.divide(shape[-1 - len(block)], left) is not None, _NO_LANES)
            block.insert(0, left)
        return tuple(block)

    def _leading(self, value: ir.Value) -> dims.Shape:
        """The axes that count its groups."""
        shape, block = self._facts[value].shape or (), self._block(value)
        first = len(shape) - len(block)
        return shape[: first + (shape[first] != block[0])]

    def _require_in_block(self, tensor: Laned, axes: Sequence[int]) -> None:
        first = len(self._leading(tensor.value))
        require(min(axes, default=first) >= first, _MIXES_GROUPS)

    def _align_groups(self, values: Sequence[ir.Value]) -> None:
        """Those of a result and its operands, whose numbers need not be provably equal."""
        ranks = {(self._facts[value].rank, len(self._block(value))) for value in values}
        leading = {self._leading(value) for value in values}
        require(len(ranks) == 1, _MIXES_GROUPS)
        require(len(leading) == 1 or all(len(sizes) == 1 for sizes in leading), _MIXES_GROUPS)
        groups = [self.groups(value) for value in values]
        if (groups[0],) not in leading:
            for each in groups:
                self._spans[each].update(*map(dims.parts_of, groups))

    def _strides(self, value: ir.Value) -> Iterator[int]:
        """Those of the axes that could be its lanes."""
        with suppress(Declined):
            block = self._block(value)
            yield from (math.prod(block[k + 1 :]) for k, n in enumerate(block) if n == self.lanes)

    def _axis(self, tensor: Laned) -> int:
        """That of the lanes, counted from the end."""
        block = self._block(tensor.value)
        for axis, size in enumerate(block):
            if size == self.lanes and math.prod(block[axis + 1 :]) == tensor.stride:
                return axis - len(block)
        raise Declined(_NO_LANES)

    def _along(self, value: ir.Value, axis: int) -> Laned:
        block = self._block(value)
        require(-axis <= len(block) and block[axis] == self.lanes, _NO_LANES)
        return Laned(value, math.prod(block[axis:]) // self.lanes)

    def _shape(self, tensor: Laned) -> list[int]:
        """That of its symbols."""
        shape = list(self._block(tensor.value))
        shape[self._axis(tensor)] = 1
        return shape
