"""Decides which values go through memory, and which each kernel that needs them computes again.

Prices are in elements read from memory. Those of a graph network, for 64 features on each edge:

    x[i]                      34   a table is smaller than its gathered rows, and partly in cache
    sigmoid(x[i] + x[j])     112   computed again, since storing it would cost 192
    sum(x[i] * x[j])          76   stored, since that costs 3
"""

import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, opcodes, rowwise, sparse
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.gathered import as_gathered
from ortweld.rewriter.analysis.products import Product, as_product
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.fusion.gain import is_smaller
from ortweld.rewriter.fusion.steps import Region, Schedule, Step

_WRITE, _LOAD, _GATHER, _INDEX = 2, 1, 0.5, 2
_ADDITION, _MULTIPLY_ADD, _NORM = 1 / 16, 1 / 32, 1
_CACHE_LINE = 16
# What sizes that only the run knows are taken to be.
_USUAL_ROWS, _USUAL_WIDTH = 4096, 64
# Work of up to this many additions is simply repeated for each element that it is broadcast to.
_CHEAP = 8
# A shallower product runs on the plain arithmetic units.
LEAST_DEPTH = 8
# A row of more elements has one for each lane of a warp.
MOST_NARROW = 31
MOVES = (*graphs.VIEW_OPS, *rowwise.CUTS, "Expand", "Transpose", "Pad")


class Storing:
    def __init__(
        self, editor: Editor, graph: ir.Graph, steps: dict[ir.Node, Step], schedule: Schedule
    ) -> None:
        """Only a kernel of rows computes anything that another one does."""
        self._editor, self._facts = editor, editor.facts
        self._schedule = schedule
        self._has_rows = schedule is Schedule.ROWS
        self.steps = steps
        self.live: set[ir.Node] = set()
        """Without the nodes that every reader reads past."""
        self.free: set[ir.Node] = set()
        """The steps that only change where a kernel loads from."""
        self.recomputed: set[ir.Node] = set()
        self.stored: set[ir.Value] = set()
        self._depth: dict[ir.Node, int] = {}
        self._after_reduction: set[ir.Node] = set()
        self._in_memory = self._find_live(graph)
        self.steps = {node: step for node, step in steps.items() if node in self.live}
        self._follow_chains()
        if schedule is Schedule.MATRIX:
            self._store_shared_values()
        if self._has_rows:
            self._store_flattened_factors()
            self.choose()

    def needs(self, node: ir.Node) -> Sequence[ir.Value]:
        """The values whose elements the node still reads once the steps are in kernels."""
        if node not in self.live or graphs.op_of(node) == "Shape":
            return ()
        step = self.steps.get(node)
        return graphs.reads(node) if step is None else [*step.sources, *step.loads]

    def _find_live(self, graph: ir.Graph) -> set[ir.Value]:
        """Gives the values that have to be in memory in any case."""
        needed = set(graph.outputs)
        in_memory = set(needed)
        for node in reversed(graph):
            if needed.isdisjoint(node.outputs) and any(value.uses() for value in node.outputs):
                continue
            self.live.add(node)
            needed.update(self.needs(node))
            step = self.steps.get(node)
            is_stored_view = node.op_type in graphs.VIEW_OPS and node.outputs[0] in in_memory
            is_stored_view &= self._schedule is not Schedule.MATRIX
            in_memory.update(self.needs(node) if step is None or is_stored_view else step.loads)
        return in_memory

    def _follow_chains(self) -> None:
        for node, step in self.steps.items():
            makers = [maker for x in step.sources if (maker := x.producer()) in self._depth]
            opcode = opcodes.opcode_of(node)
            own = opcode.cost if opcode else 1
            self._depth[node] = own + max(map(self._depth.__getitem__, makers), default=0)
            if node.op_type in rowwise.REDUCERS or not self._after_reduction.isdisjoint(makers):
                self._after_reduction.add(node)

    def _store_flattened_factors(self) -> None:
        """An outer product that is flattened has other positions than its factors."""
        for node, step in self.steps.items():
            is_flattened = rowwise.flattens_a_broadcast(self._facts, node)
            if is_flattened and (self._facts[step.sources[0]].shape or ())[1] != 1:
                self.stored.update(graphs.operands(graphs.producer_of(step.sources[0])))

    def _store_shared_values(self) -> None:
        """Tiles are computed for one result, so a value stays only if it leads to no other."""
        results: dict[ir.Node, ir.Value] = {}
        for node in reversed(self.steps):
            value = node.outputs[0]
            ends = {results.get(reader) for reader in value.consumers()}
            end = ends.pop() if len(ends) == 1 else None
            if end is None or value in self._in_memory:
                self.stored.add(value)
                end = value
            results[node] = end

    def choose(self) -> None:
        """Settles what is computed again, given what is stored so far."""
        in_memory = self._in_memory
        self.free.clear()
        self.recomputed.clear()
        prices: dict[ir.Value, float] = {}
        for node, step in self.steps.items():
            if step.scatter or step.grouped or step.spelling:
                prices.update(dict.fromkeys(node.outputs, math.inf))
                continue
            inner = [x for x in step.sources if self.joins(x, step)]
            is_move = node.op_type in MOVES and all(x.producer() in self.free for x in inner)
            if (step.gather or is_move) and not self._is_work(node):
                self.free.add(node)
            price = sum(prices[x] if x in inner else _LOAD * self.size(x) for x in step.sources)
            for value in node.outputs:
                prices[value] = self._price(step, value, price)
                stored = (_LOAD if value in in_memory else _WRITE + _LOAD) * self.size(value)
                if step.term_list:  # at worst, it is what it lists that is stored
                    prices[value] = min(price, (_WRITE + _LOAD) * self.size(step.sources[0]))
                if prices[value] <= stored or node in self.free or step.term_list:
                    self.recomputed.add(node)
                elif len(value.uses()) > 1:
                    prices[value] = _LOAD * self.size(value)

    def _is_work(self, move: ir.Node) -> bool:
        """Whether a kernel should store it, even if it stands alone."""
        result = move.outputs[0]
        if result not in self._in_memory:
            return False
        if move.op_type == "Transpose":  # the slice before it would take a launch of its own
            return self._editor.target.is_device and self.is_of_graph(result)
        return move.op_type == "GatherElements"  # stock would expand its index

    def _price(self, step: Step, value: ir.Value, of_sources: float) -> float:
        """What it takes to compute the value in a kernel."""
        node, size = step.node, self.size(value)
        product = as_product(self._facts, node)
        is_dense = (
            product
            and product.depth >= LEAST_DEPTH
            and not sparse.is_spelled_out(self._facts, product)
        )
        if is_dense and self._editor.target.is_device:
            return math.inf  # it would crowd a second kernel, or take launches for its tables
        if step.gather or (product and self._is_hoisted(product)):
            width = self.width(value)
            return size / width * (_INDEX + _GATHER * max(width, _CACHE_LINE))
        if product:
            terms = sparse.count_terms(self._facts, product)
            return of_sources + _MULTIPLY_ADD * terms / product.width * size
        if node.op_type in MOVES:
            return of_sources * min(1, size / self.size(step.sources[0]))
        if node.op_type in (*rowwise.NORMS, "Softmax"):
            return of_sources + _NORM * size
        opcode = opcodes.opcode_of(node)
        # Beside wider rows, it takes a whole vector however narrow it is.
        vectors = size * max(1, _CACHE_LINE / self.width(value))
        return of_sources + _ADDITION * (opcode.cost if opcode else 1) * vectors

    def _is_hoisted(self, product: Product) -> bool:
        """Whether it is `f(x[i])`, with an `f` that the kernel is likely to apply to `x`."""
        found = as_gathered(self._facts, product.result)
        if found is None or not found.is_costly(self._facts, product.result):
            return False
        return found.is_outnumbered(self._facts, self._editor.sizes)

    def products(self, region: Region) -> list[Product]:
        """The dense ones that the kernel computes at each position."""
        nodes = (node for node, step in region.steps.items() if not step.spelling)
        found = filter(None, (as_product(self._facts, node) for node in nodes))
        dense = (each for each in found if not sparse.is_spelled_out(self._facts, each))
        return [product for product in dense if not self._is_hoisted(product)]

    def wide_gathers(self, region: Region) -> list[ir.Value]:
        gathered = (node.outputs[0] for node, step in region.steps.items() if step.gather)
        return list(filter(self.is_wide, gathered))

    def is_wide(self, value: ir.Value) -> bool:
        """Whether it has wide rows, one for each edge or node of a graph."""
        return self.width(value) > MOST_NARROW and self.is_of_graph(value)

    def is_of_graph(self, value: ir.Value) -> bool:
        return self._editor.sizes.is_of_graph(rowwise.length_of(self._facts[value]))

    def joins(self, value: ir.Value, reader: Step) -> bool:
        """Whether one kernel may compute both the value and its reader."""
        producer, fact = value.producer(), self._facts[value]
        step = None if producer is None else self.steps.get(producer)
        if step is None or value not in reader.sources or value in self.stored:
            return False
        if value in reader.loads:
            return False
        if step.scatter and not step.gather:
            return False
        if self._schedule is Schedule.MATRIX:
            return True
        if fact.is_single:
            # As an output beside larger ones it would be computed twice, reduction and all.
            shared = value.is_graph_output() or len(value.consumers()) > 1
            return not (shared and step.node in self._after_reduction)
        return not self._is_repeated(value, reader) or self._is_cheap(step)

    def _is_repeated(self, value: ir.Value, reader: Step) -> bool:
        """Whether the reader broadcasts it over the kernel's positions."""
        shape, result = self._facts[value].shape, self._facts[reader.node.outputs[0]].shape
        if not self._has_rows:
            return reader.node.op_type not in opcodes.REDUCTIONS and is_smaller(shape, result)
        if not (shape and result and opcodes.is_elementwise(self._facts, reader.node)):
            return False
        padded = (1,) * (len(result) - len(shape)) + shape
        grown = (k for k, size in enumerate(result) if padded[k] == 1 != size)
        return any(k == 0 or not self._editor.sizes.is_width(result[k]) for k in grown)

    def _is_cheap(self, step: Step) -> bool:
        return not self._has_rows and self._depth[step.node] <= _CHEAP

    def grows(self, nodes: Iterable[ir.Node], given: Iterable[ir.Value]) -> bool:
        """Whether these steps make more than they are given."""
        made = [x for node in nodes if not self.steps[node].scatter for x in node.outputs]
        return self._has_rows and any(self.size(x) > max(map(self.size, given)) for x in made)

    def shrinks(self, step: Step) -> bool:
        """Whether it makes a value of its kernel narrower."""
        inner = {x for x in step.sources if self.joins(x, step) and x.producer() not in self.free}
        made = 0 if step.scatter else sum(map(self.size, step.node.outputs))
        return self._has_rows and made < max(map(self.size, inner), default=0)

    def size(self, value: ir.Value) -> float:
        """A guess at its number of elements."""
        leading, _ = self._split_shape(value)
        return self._guess(leading, _USUAL_ROWS) * self.width(value)

    def width(self, value: ir.Value) -> float:
        """A guess at the number of elements in each of its rows."""
        _, row = self._split_shape(value)
        return self._guess(row, _USUAL_WIDTH)

    def _split_shape(self, value: ir.Value) -> tuple[dims.Shape, dims.Shape]:
        shape = self._facts[value].nominal_shape or ()
        axis = len(shape)
        while axis > 1 and self._editor.sizes.is_width(shape[axis - 1]):
            axis -= 1
        return shape[:axis], shape[axis:]

    def _guess(self, sizes: dims.Shape, usual: int) -> float:
        return max(known_size(dims.product(sizes), self._editor.options.dims, usual) or 1, 1)
