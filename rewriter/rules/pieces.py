"""The wide rows around a product are computed in the pieces that the graph cuts or joins.

    (r W * f)[:, 128:256]         ->   r W[:, 128:256] * f
    Scatter((g W)[:, 64:128])     ->   Scatter(g W[:, 64:128])
    (Concat(a, b) * f) V          ->   (a * f) V[:128] + (b * f) V[128:]
    ReduceSum(Concat(a, b) * c)   ->   ReduceSum(a * c[:, :128]) + ReduceSum(b * c[:, 128:])

Force fields make the filters of all layers with one product, and its gradient joins them again.
The gradient of a layer on joined rows cuts and scatters. In pieces, each kernel does its own share.
All stays standard ONNX.
"""

from collections.abc import Iterator
from functools import partial, reduce

import onnx_ir as ir

from ortweld.rewriter.analysis import conditioning, rowwise
from ortweld.rewriter.analysis.graphs import (
    VIEW_OPS,
    attribute,
    is_read_once,
    op_of,
    operands,
    producer_of,
)
from ortweld.rewriter.analysis.products import MAX_WIDTH, THIN, Product, as_product, fits_kernel
from ortweld.rewriter.analysis.row_scatters import SCATTER_OPS
from ortweld.rewriter.editing import weights
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.narrow_types import WIDE_FLOATS
from ortweld.rewriter.rules.rule import Finding

_OPSET_OF_AXES_INPUTS = 13
_LEAST_PIECE, _CHUNK = 16, 128
_MAX_DEPTH = 8


def search(editor: Editor) -> Iterator[Finding]:
    if editor.opset < _OPSET_OF_AXES_INPUTS or not editor.options.runs("fuse"):
        return
    cutter = _Cutter(editor)
    # Going backwards, a cut of a cut is met before the cut that it reads.
    for node in editor.nodes("Slice", "Split", "MatMul", "Gemm", "ReduceSum", backwards=True):
        fact = editor.facts[node.inputs[0]]
        if fact.dtype not in WIDE_FLOATS or not rowwise.row_of(fact) or fact.foldable:
            continue
        if editor.sizes.is_of_graph(rowwise.length_of(fact)) and (finding := cutter.match(node)):
            yield finding


class _Cutter:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._facts = editor, editor.facts
        self._taken_apart: set[ir.Node] = set()
        self._made: dict[tuple[ir.Value, range], ir.Value] = {}

    def match(self, node: ir.Node) -> Finding | None:
        source = operands(node)[0]
        if node.op_type in rowwise.CUTS:
            spans = [span for value in node.outputs if (span := self._span(node, value))]
            are_long = len(spans) == len(node.outputs) and min(map(len, spans)) >= _LEAST_PIECE
            if not are_long:
                return None
            self._taken_apart.update(self._scattered_products(source))
            if not any(map(self._divisible_product, self._upstream(source))):
                return None
            reason = "its columns get a product of their own"
            return Finding(node, reason, partial(self._cut, node, spans))
        if self._width(source) <= MAX_WIDTH or not self._sums_columns(node):
            return None
        joins = (each for each in self._upstream(source, cuts=False) if self._is_join(each))
        spans = self._leaves(next(joins, None))
        if len(spans) < 2 or min(map(len, spans)) < _LEAST_PIECE:
            return None
        return Finding(node, "it sums the parts of a Concat apart", partial(self._sum, node, spans))

    def _width(self, value: ir.Value) -> int:
        """It is 0 if only the run knows it."""
        last = (self._facts[value].shape or (0,))[-1] if self._facts[value].rank != 0 else 1
        return last if isinstance(last, int) else 0

    def _span(self, node: ir.Node, result: ir.Value) -> range | None:
        """The columns that a node keeps, if it cuts nothing else."""
        kept = rowwise.cuts(self._facts, node, result) if op_of(node) in ("Slice", "Split") else {}
        span = kept.get((self._facts[result].rank or 0) - 1)
        return span if span and span.step == 1 and len(kept) == 1 else None

    def _passes_columns(self, node: ir.Node) -> bool:
        """Whether each column of its result comes of that column of its operands, or their only."""
        width = self._width(node.outputs[0])
        if not rowwise.row_of(self._facts[node.outputs[0]]):
            return False
        if op_of(node) in VIEW_OPS:
            return self._width(operands(node)[0]) == width
        widths = set(map(self._width, operands(node)))
        return op_of(node) in ("Mul", "Add", "Sub", "Div") and widths <= {1, width}

    def _is_join(self, node: ir.Node) -> bool:
        last = (self._facts[node.outputs[0]].rank or 0) - 1
        is_last = op_of(node) == "Concat" and attribute(node, "axis") in (-1, last)
        shapes = {(self._facts[value].shape or ())[1:-1] for value in operands(node)}
        return is_last and len(shapes) == 1 and all(map(self._width, operands(node)))

    def _divisible_product(self, node: ir.Node) -> Product | None:
        product = as_product(self._facts, node)
        if product is None or not self._facts[product.matrix].foldable:
            return None
        is_thin = product.is_thin and product.width > MAX_WIDTH
        return product if is_thin or node in self._taken_apart else None

    def _scattered_products(self, source: ir.Value) -> list[ir.Node]:
        """Those that serve only a value which is cut into disjoint parts, some for a scatter."""
        parts = [(node, value) for node in source.consumers() for value in node.outputs]
        spans = [self._span(*part) or () for part in parts]
        readers = (op_of(reader) for _, value in parts for reader in value.consumers())
        if source.is_graph_output() or not all(spans) or sum(map(len, spans)) > self._width(source):
            return []
        nodes = list(self._upstream(source, cuts=False))
        if set(readers).isdisjoint(SCATTER_OPS) or not all(
            is_read_once(n.outputs[0]) for n in nodes[1:]
        ):
            return []
        products = filter(None, (as_product(self._facts, node) for node in nodes))
        return [product.node for product in products if fits_kernel(self._facts, product)]

    def _upstream(
        self, value: ir.Value, cuts: bool = True, depth: int = _MAX_DEPTH
    ) -> Iterator[ir.Node]:
        """The nodes that its columns come through."""
        node = value.producer()
        if node is None or depth == 0 or self._width(value) == 1:
            return
        yield node
        if self._passes_columns(node) or (cuts and self._span(node, value)):
            sources = operands(node)[: 1 if node.op_type in (*VIEW_OPS, *rowwise.CUTS) else None]
            for source in dict.fromkeys(sources):
                yield from self._upstream(source, cuts, depth - 1)

    def _leaves(self, join: ir.Node | None, depth: int = _MAX_DEPTH) -> list[range]:
        """Where the parts of a Concat lie, and the parts of those."""
        spans: list[range] = []
        for part in operands(join) if join else ():
            inner = (each for each in self._upstream(part, False, depth) if self._is_join(each))
            start = spans[-1].stop if spans else 0
            found = self._leaves(next(inner, None), depth - 1) or [range(self._width(part))]
            spans += (range(start + span.start, start + span.stop) for span in found)
        return spans

    def _sums_columns(self, node: ir.Node) -> bool:
        facts = self._facts
        if node.op_type == "ReduceSum":
            return (facts[node.inputs[0]].rank or 0) - 1 in rowwise.reduced_axes(facts, node)
        product = as_product(facts, node)
        if product is None or product.width > THIN or not facts[product.matrix].foldable:
            return False
        return self._editor.options.fast_math or conditioning.rounds_anyway(facts, product)

    def _cut(self, node: ir.Node, spans: list[range]) -> None:
        pieces = [self._piece(node, operands(node)[0], span) for span in spans]
        self._editor.replace(node.outputs, [self._editor.add(node, "Identity", x) for x in pieces])

    def _sum(self, node: ir.Node, spans: list[range]) -> None:
        editor, (source, *settings) = self._editor, operands(node)
        product = as_product(self._facts, node)
        terms: list[ir.Value] = []
        for span in spans:
            piece = self._piece(node, source, span)
            if product:
                matrix = weights.depths(editor, product, span.start, span.stop)
                bias = None if terms else product.bias
                terms.append(
                    weights.multiply(editor, node, piece, matrix, product.is_transposed, bias)
                )
            else:
                terms.append(editor.add(node, "ReduceSum", piece, *settings, **node.attributes))
        editor.replace_node(node, reduce(partial(editor.add, node, "Add"), terms))

    def _piece(
        self, reader: ir.Node, value: ir.Value, span: range, depth: int = 2 * _MAX_DEPTH
    ) -> ir.Value:
        if self._width(value) in (1, len(span)):
            return value
        known = self._made.get((value, span))
        if known is not None and (known.producer() is None or producer_of(known).graph is not None):
            return known
        node = value.producer()
        if node and depth and (made := self._rebuilt(node, value, span, depth - 1)):
            self._made[value, span] = made
            return made
        return self._editor.add(reader, "Slice", value, [span.start], [span.stop], [-1])

    def _rebuilt(self, node: ir.Node, value: ir.Value, span: range, depth: int) -> ir.Value | None:
        """The new nodes stand beside the old, so that they serve all of its readers."""
        editor, sources = self._editor, operands(node)
        if product := self._divisible_product(node):
            if len(span) > MAX_WIDTH:
                parts = (span[k : k + _CHUNK] for k in range(0, len(span), _CHUNK))
                return editor.add(
                    node, "Concat", *(self._piece(node, value, x) for x in parts), axis=-1
                )
            matrix = weights.columns(editor, product, span.start, span.stop)
            bias = product.bias and self._piece(node, product.bias, span, 0)
            return weights.multiply(editor, node, product.rows, matrix, product.is_transposed, bias)
        if kept := self._span(node, value):
            return self._piece(node, sources[0], kept[span.start : span.stop], depth)
        if self._is_join(node):
            for part in sources:
                if span.start >= 0 and span.stop <= self._width(part):
                    return self._piece(node, part, span, depth)
                span = range(span.start - self._width(part), span.stop - self._width(part))
        if not self._passes_columns(node):
            return None
        if node.op_type in VIEW_OPS:
            shape = [-1, *rowwise.fixed_row(self._facts[value])[:-1], len(span)]
            return editor.add(node, "Reshape", self._piece(node, sources[0], span, depth), shape)
        return editor.add(node, node.op_type, *(self._piece(node, x, span, depth) for x in sources))
