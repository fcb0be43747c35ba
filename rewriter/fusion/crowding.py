"""Finds the values that would slow a region's kernel down, and so should go through memory."""

import onnx_ir as ir

from ortweld.rewriter.analysis import rowwise
from ortweld.rewriter.analysis.products import MAX_WIDTH, Product
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.fusion.steps import Region
from ortweld.rewriter.fusion.storing import LEAST_DEPTH, MOST_NARROW, MOVES, Storing

# Work on rows this many times narrower than a kernel's widest would leave most of its lanes idle.
_NARROWER = 4
_LONG_NARROW_WORK = 32
# On CUDA, the elements that a kernel with products may compute for each row.
_MOST_BESIDE_PRODUCTS = 2000


class Crowding:
    def __init__(self, editor: Editor, storing: Storing, region: Region) -> None:
        self._editor = editor
        self._is_device = editor.target.is_device
        self._storing = storing
        self._region = region
        values = (x for node, step in region.steps.items() for x in (*node.outputs, *step.sources))
        self._widths = {x: storing.width(x) for x in values if not editor.facts[x].foldable}
        self._most_narrow = min(max(self._widths.values(), default=0) / _NARROWER, MOST_NARROW)

    def values(self) -> list[ir.Value]:
        around_products = self._around_products() if self._is_device else []
        narrow = (*self._narrow_work(), *self._narrow_end())
        found = (*narrow, *self._stored_updates(), *around_products)
        # Loading a copy of gathered rows is no easier than gathering them.
        gathered = {step.node.outputs[0] for step in self._region.steps.values() if step.gather}
        return [value for value in found if value not in gathered]

    def crowded_products(self) -> list[ir.Node]:
        """On CUDA, those of transposed blocks of a node's wide row. They are better left to stock.

        A thread would go through such a row almost alone, and there may be few rows to share out.
        """
        region, storing, widths = self._region, self._storing, self._widths
        transposes = any(node.op_type == "Transpose" for node in region.steps)
        if not (self._is_device and transposes) or self._is_on_edges():
            return []
        deep = (each for each in storing.products(region) if each.depth >= LEAST_DEPTH)
        products = [each for each in deep if storing.is_of_graph(each.rows)]
        if not any(map(self._has_several_lines, products)):
            return []
        # One line only passes through, as does the result of a thin product.
        passing = {each.rows for each in products if widths[each.rows] == each.depth}
        passing |= {each.result for each in products if widths[each.result] == each.width}
        computed = (x for x in widths if region.maker(x) and x not in passing)
        is_crowded = any(widths[x] > MAX_WIDTH for x in computed)
        return [product.node for product in products if is_crowded]

    def _has_several_lines(self, product: Product) -> bool:
        """Whether it multiplies several for each node, on an axis of their own or flattened."""
        length = rowwise.length_of(self._editor.facts[product.rows])
        return self._widths[product.rows] > product.depth or self._editor.sizes.lines(length) > 1

    def _is_on_edges(self) -> bool:
        return any(step.gather or step.scatter for step in self._region.steps.values())

    def _narrow_work(self) -> list[ir.Value]:
        """What is long or stored anyway, and narrow throughout, does better in its own kernel."""
        region, widths, limit = self._region, self._widths, self._most_narrow
        narrow: set[ir.Value] = set()
        handed_over: list[ir.Value] = []
        for node, step in region.steps.items():
            given = (x for x in step.sources if region.maker(x) or widths.get(x, 0) > limit)
            is_narrow = all(widths.get(x, 0) <= limit for x in node.outputs)
            if is_narrow and narrow.issuperset(given):
                narrow.update(node.outputs)
            else:
                handed_over += (x for x in step.sources if x in narrow)
        values = [x for x in region.results if x in narrow]
        if len({x.producer() for x in narrow} - self._storing.free) > _LONG_NARROW_WORK:
            values += handed_over
        return [self._before_moves(value) for value in values]

    def _narrow_end(self) -> list[ir.Value]:
        """What gathered rows hand over to long narrow work, which may end several layers."""
        region, storing = self._region, self._storing
        if not storing.wide_gathers(region):
            return []
        wide: set[ir.Node | None] = set()  # with all that leads to wide work
        for node, step in reversed(region.steps.items()):
            widths = (self._widths.get(x, 0) for x in (*node.outputs, *step.sources))
            if node in wide or max(widths) > self._most_narrow:
                wide.update([node], (x.producer() for x in step.sources))
        end = [step for node, step in region.steps.items() if node not in wide]
        if sum(step.node not in storing.free for step in end) <= _LONG_NARROW_WORK:
            return []
        sources = (x for step in end for x in step.sources if region.maker(x))
        return [
            x for x in sources if x.producer() in wide and x.producer() not in storing.recomputed
        ]

    def _stored_updates(self) -> list[ir.Value]:
        """What is stored anyway is best made once and in order, and then scattered."""
        region = self._region
        scatters = [step.scatter for step in region.scatters() if step.scatter and not step.gather]
        if self._is_device and len(scatters) == 1:
            return []
        return [each.updates for each in scatters if each.updates in region.results]

    def _around_products(self) -> list[ir.Value]:
        """Beside a product, CUDA holds rows in few lanes. Its operand only passes through them."""
        region, storing = self._region, self._storing
        products = [each for each in storing.products(region) if each.depth >= LEAST_DEPTH]
        passing = {product.rows for product in products}
        computed = (x for x in self._widths if region.maker(x) and x not in passing)
        widest = max((self._widths[x] for x in computed), default=0)
        operands = [self._before_moves(product.rows) for product in products]
        if widest <= MAX_WIDTH:
            is_long = self._arithmetic() > _MOST_BESIDE_PRODUCTS
            return [self._cheaper_side(product) for product in products] if is_long else []
        if any(product.width >= widest for product in products):
            return []  # it is thin, and storing its result would cost the most
        if results := [each.result for each in products if each.result not in storing.stored]:
            return results
        # The wide rows are still there without the results, so they are on the operands' side.
        return operands if self._is_on_edges() or widest > 4 * MAX_WIDTH else []

    def _cheaper_side(self, product: Product) -> ir.Value:
        """Its operand, unless it narrows that so much that its result should be stored."""
        operand = self._before_moves(product.rows)
        narrows = LEAST_DEPTH <= product.width < product.depth / 2
        is_inner = self._region.maker(operand) and operand not in self._region.results
        return product.result if narrows and is_inner else operand

    def _arithmetic(self) -> float:
        """The elements that it computes for each row, apart from its products."""
        work = (node for node in self._region.steps if node not in self._storing.free)
        plain = (node for node in work if node.op_type not in (*MOVES, "MatMul", "Gemm"))
        return sum(self._widths.get(node.outputs[0], 0) for node in plain)

    def _before_moves(self, value: ir.Value) -> ir.Value:
        """One value that is stored serves all of its slices and views."""
        storing = self._storing
        while (node := value.producer()) in storing.steps and node.op_type in MOVES:
            step = storing.steps[node]
            if step.gather or not storing.joins(step.sources[0], step):
                break
            value = step.sources[0]
        return value
