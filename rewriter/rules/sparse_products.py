"""A product with a large sparse constant becomes message passing, with an edge for each term.

    MatMul(Mul(w[N,128,K,1], x[N,128,1,I]), c[K*I,A])
        ->   Scatter<add>(zeros[N,A,128], a, t[:, k] * t[:, i] * c[k,i,a]),   t = [w, x] by lanes

The outer products before it and the contractions after it only add factors to its terms, so their
wide results are never made. The fuser then makes one kernel of each scatter. A constant with few
terms needs no rule: `lowering/components.py` spells it out inside its neighbours' kernel.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import dims, graphs, sparse
from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.polynomials import Expansion, Laned
from ortweld.rewriter.analysis.products import Product, as_product
from ortweld.rewriter.editing import spreading
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.narrow_types import WIDE_FLOATS
from ortweld.rewriter.rules.rule import Finding

_OPSET_OF_REDUCTIONS = 16
# In multiplications of the dense product: transposing an element, and one term.
_TRANSPOSING, _TERM = 100, 20


def search(editor: Editor) -> Iterator[Finding]:
    is_wanted = editor.has("MatMul", "Gemm") and editor.options.runs("message-passing")
    if editor.opset < _OPSET_OF_REDUCTIONS or not is_wanted:
        return
    for graph in list(graphs.all_graphs(editor.model.graph)):
        replaced: dict[ir.Value, ir.Value] = {}
        results = {x: each for each in _expansions(editor, graph) for x in _results(each)}
        for node in [node for node in graph if not results.keys().isdisjoint(node.outputs)]:
            speller = _Speller(editor, node, results[node.outputs[0]], replaced)
            if speller.can_rewrite():
                reason = f"a sparse constant leaves only {len(speller.terms)} terms of it"
                yield Finding(node, reason, speller.rewrite)


def _sparse_matrix(editor: Editor, product: Product) -> NDArray[Any] | None:
    fact = editor.facts[product.rows]
    saved = product.depth * product.width - _TRANSPOSING * (product.depth + product.width)
    if saved <= 0 or fact.dtype not in WIDE_FLOATS or fact.foldable:
        return None
    matrix = sparse.matrix_of(editor.facts, product)
    return matrix if matrix is not None and 1 < _TERM * np.count_nonzero(matrix) < saved else None


def _expansions(editor: Editor, graph: ir.Graph) -> list[Expansion]:
    """Products with like rows share one, so that the gradient's terms join the forward pass's."""
    facts = editor.facts
    found: dict[tuple[int, int], Expansion] = {}
    for node in graph:
        product = as_product(facts, node)
        matrix = _sparse_matrix(editor, product) if product else None
        if product is None or matrix is None:
            for expansion in found.values():
                expansion.follow(node)
            continue
        rows = dims.product((facts[product.rows].shape or ())[:-1])
        lanes = editor.sizes.lines(rows)
        # The lanes become a width, which a graph's own sizes must not.
        if lanes < sparse.LEAST_LANES:
            continue
        scale = rows // lanes if isinstance(rows, int) else 1
        with suppress(Declined):
            require_weldable(editor, node)
            expansion = Expansion(facts, lanes, scale, editor.options.fast_math)
            found.setdefault((lanes, scale), expansion).start(product, matrix)
    return list(found.values())


def _results(expansion: Expansion) -> list[ir.Value]:
    """What comes after the last sum is cheaper on that sum than on each of its terms."""
    loaded = {tensor.value for tensor, _ in expansion.factors}
    taken: set[ir.Node] = set()
    results = []
    for value in reversed(expansion.sums):
        node, readers = graphs.producer_of(value), set(value.consumers())
        is_sum = node.op_type in ("MatMul", "Gemm", "ReduceSum")
        is_sum |= node.op_type == "Add" and all(x in expansion.sums for x in node.inputs)
        if not is_sum and taken.isdisjoint(readers):
            continue
        taken.add(node)
        if value.is_graph_output() or value in loaded or not readers <= taken:
            results.append(value)
    return results


class _Speller:
    def __init__(
        self,
        editor: Editor,
        node: ir.Node,
        expansion: Expansion,
        replaced: dict[ir.Value, ir.Value],
    ) -> None:
        self._editor, self._node, self._expansion = editor, node, expansion
        self._replaced = replaced
        self._add = partial(editor.add, node)
        self._fact = editor.facts[node.outputs[0]]
        self._groups = expansion.groups(node.outputs[0])
        self._sizes = SizeBuilder(editor, node, expansion.sums)
        self._stride, self._symbols = expansion.sums[node.outputs[0]]
        self.terms = [
            (entry, factors, coefficient)
            for entry, terms in enumerate(self._symbols)
            for factors, coefficient in terms.items()
        ]

    def can_rewrite(self) -> bool:
        sizes = (self._groups, *(self._fact.shape or ()))
        return bool(self.terms) and self._sizes.can_build(sizes)

    def rewrite(self) -> None:
        editor, add, lanes = self._editor, self._add, self._expansion.lanes
        entries, products, coefficients = zip(*self.terms, strict=True)
        table, rows = self._table(products)
        factors = [add("Gather", table, editor.constant(index), axis=1) for index in rows]
        factors.append(editor.constant(np.array(coefficients, self._fact.dtype.numpy())[:, None]))
        terms = reduce(partial(add, "Mul"), factors)
        shape = add("Concat", add("Shape", table, end=1), [len(self._symbols), lanes], axis=0)
        zeros = spreading.filled(editor, self._node, 0, self._fact.dtype, shape)
        index = add("Expand", editor.constant(np.array(entries)[:, None]), add("Shape", terms))
        result = add("ScatterElements", zeros, index, terms, axis=1, reduction="add")
        if self._stride > 1:
            outer = len(self._symbols) // self._stride
            result = add("Reshape", result, [-1, outer, self._stride, lanes])
            result = add("Transpose", result, perm=[0, 1, 3, 2])
        result = add("Reshape", result, self._sizes.vector(self._fact.shape or ()), allowzero=1)
        product = as_product(editor.facts, self._node)
        if product and product.bias:
            result = add("Add", result, product.bias)
        self._replaced[self._node.outputs[0]] = result
        editor.replace_node(self._node, result)

    def _table(self, products: tuple[tuple[int, ...], ...]) -> tuple[ir.Value, NDArray[np.int64]]:
        """All the factors as [groups, rows, lanes], and the rows of the first, second and so on."""
        expansion, result = self._expansion, self._node.outputs[0]
        starts: dict[Laned, int] = {}
        height = 0
        for tensor in dict.fromkeys(expansion.factors[k][0] for each in products for k in each):
            starts[tensor] = height
            height += expansion.count(tensor.value)
        # A term with fewer factors gets ones, which are the table's last row.
        rows = np.full((max(map(len, products)), len(products)), height, np.int64)
        for term, product in enumerate(products):
            factors = (expansion.factors[k] for k in product)
            rows[: len(product), term] = [starts[tensor] + entry for tensor, entry in factors]
        shape = self._sizes.vector([self._groups, 1, expansion.lanes])
        parts = []
        for tensor in starts:
            part = self._by_lanes(tensor)
            may_broadcast = expansion.may_broadcast(tensor.value, result)
            parts.append(self._add("Expand", part, shape) if may_broadcast else part)
        if height in rows:
            parts.append(spreading.filled(self._editor, self._node, 1, self._fact.dtype, shape))
        return self._add("Concat", *parts, axis=1) if len(parts) > 1 else parts[0], rows

    def _by_lanes(self, tensor: Laned) -> ir.Value:
        count, lanes = self._expansion.count(tensor.value), self._expansion.lanes
        value = self._replaced.get(tensor.value, tensor.value)
        if tensor.stride > 1:
            value = self._add("Reshape", value, [-1, count // tensor.stride, lanes, tensor.stride])
            value = self._add("Transpose", value, perm=[0, 1, 3, 2])
        return self._add("Reshape", value, [-1, count, lanes])
