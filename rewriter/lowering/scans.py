"""Spells a recurrence as a `scan` of the tensor IR. csrc/passes/scan.h has an example."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir
from onnx_ir import DataType

from ortweld import _native
from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import op_of, operands
from ortweld.rewriter.analysis.loops import ScanOutput
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.recurrences import Item, Recurrence
from ortweld.rewriter.analysis.safety import cannot_fail
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.fusion.steps import Region, Step
from ortweld.rewriter.lowering.elementwise import Lowering
from ortweld.rewriter.lowering.scan_bodies import BodyLowering, sources_in_scan

_MOST_NODES_BEFORE_AN_ITEM = 16
# These take about as long as stock does to run an If.
_MOST_ELEMENTS_IN_BRANCHES = 2048


class ScanLowering(BodyLowering):
    def __init__(self, editor: Editor, recurrence: Recurrence) -> None:
        self._recurrence = recurrence
        self._steps: dict[ir.Node, Step] = {}
        super().__init__(editor, Region(self._steps, ()))
        self.taken_in: list[ir.Node] = []
        """Nodes before the loop, whose results it computes an item at a time."""
        self._scan: int | None = None
        if recurrence.count is not None:
            self._scan = self.program.scan(self.program.sizes([_native.Size(None)]), 0)

    def results(self) -> list[int]:
        """Those of the states that have a final value, and then those of the stacks."""
        recurrence = self._recurrence
        finals = [x for x, state in recurrence.states.items() if state.final]
        wanted = [*finals, *(stack.item for stack in recurrence.stacks), recurrence.condition]
        needed = set(graphs.reachable(filter(None, wanted), self._visit))
        for value, item in recurrence.items.items():
            if recurrence.count is None or value in needed:
                self._numbers[value] = self._item(value, item)
        if recurrence.counter is not None:
            self._numbers[recurrence.counter] = self.scan
        states = [x for x in recurrence.states if x in needed]
        for value in states:
            self._numbers[value] = self._state(value)
        lasts = {value: self._last(value) for value in states}
        return [*(lasts[value] for value in finals), *map(self._stack, recurrence.stacks)]

    @property
    def scan(self) -> int:
        assert self._scan is not None
        return self._scan

    def _visit(self, value: ir.Value) -> Sequence[ir.Value]:
        """Makes a step of the node that computes the value, and gives what that needs."""
        recurrence, fact, node = self._recurrence, self.facts[value], value.producer()
        if value in recurrence.states:
            return [recurrence.states[value].next]
        require(fact.dtype in TYPE_NAMES, "it works on what is no tensor of a kernel's types")
        is_given = node not in recurrence.body or value in recurrence.items
        shape = fact.nominal_shape if is_given else fact.shape
        require(shape is not None, "the rank of one of its values is unknown")
        if node is None or self._is_invariant(value) or is_given or fact.integers is not None:
            return ()
        require(node not in self._editor.left_to_stock, self._editor.left_to_stock.get(node, ""))
        if op_of(node) == "If":
            sources = self._sources_of_choice(node)
        else:
            sources = sources_in_scan(self.facts, node, self._is_invariant)
        self._steps[node] = Step(node, sources)
        return sources

    def _sources_of_choice(self, node: ir.Node) -> list[ir.Value]:
        """Each iteration computes both branches, so they have to be cheap and safe."""
        facts = self.facts
        yes, no = graphs.branches(node)
        inside = [each for each in graphs.all_nodes([*yes, *no]) if op_of(each) != "Constant"]
        work = [each for each in inside if each.outputs[0] not in self._recurrence.items]
        is_safe = all(
            op_of(each) == "If" or (is_elementwise(facts, each) and cannot_fail(facts, each))
            for each in work
        )
        require(is_safe, "a branch in it is more than light arithmetic that cannot fail")
        shapes = (facts[each.outputs[0]].nominal_shape or () for each in work)
        sizes = [known_size(dims.product(shape), self._editor.options.dims) for shape in shapes]
        is_small = None not in sizes and sum(filter(None, sizes)) <= _MOST_ELEMENTS_IN_BRANCHES
        require(is_small, "a branch in it may be too large to compute in every iteration")
        are_alike = all(
            facts[a].shape is not None and facts[a].shape == facts[b].shape
            for a, b in zip(yes.outputs, no.outputs, strict=True)
        )
        require(are_alike and facts[node.inputs[0]].is_single, "its branches' shapes may differ")
        return [operands(node)[0], *yes.outputs, *no.outputs]

    def _is_invariant(self, value: ir.Value) -> bool:
        recurrence = self._recurrence
        varies = value in recurrence.states or value in recurrence.items
        is_outside = value.producer() not in recurrence.body
        # Unrolled nodes may fold to another constant in each iteration.
        is_folded = self.facts[value].foldable and not isinstance(recurrence.count, int)
        return not varies and (is_outside or is_folded or self.facts[value].constant is not None)

    def _state(self, current: ir.Value) -> int:
        state = self._recurrence.states[current]
        first = self.facts[state.initial]
        require(first.dtype in TYPE_NAMES, "its state is no tensor of a kernel's types")
        if current is self._recurrence.condition:
            sizes = None if first.shape is None else self.program.declared(first.shape)
            return self.program.state(self.scan, self._input(state.initial), sizes, True)
        shape = first.or_else(self.facts[current] if self.facts[current].dtype else first).shape
        require(shape is not None, "the rank of its state is unknown, or changes")
        sizes = self.program.declared(shape or ())
        return self.program.state(self.scan, self._input(state.initial), sizes, False)

    def _last(self, current: ir.Value) -> int:
        number = self.stored(self._recurrence.states[current].next)
        if current is self._recurrence.condition:
            number = self.program.reshape_like(number, self._numbers[current])
        if self._recurrence.count is None:  # a Scan fails if its state changes shape
            sizes = self.program.declared(self.facts[current].shape or ())
            number = self.program.claim(number, sizes)
        return self.program.last(self._numbers[current], number)

    def _stack(self, stack: ScanOutput) -> int:
        shape = self.facts[stack.item].shape
        require(shape is not None, "the rank of one of its values is unknown")
        shape = shape or ()
        number = self.program.claimed(self.stored(stack.item), shape)
        if isinstance(self._recurrence.count, int):  # the piece of a Concat
            shape = _without(shape, stack.axis)
        number = self.program.reshaped(number, shape)
        return self.program.stack(self.scan, number, stack.axis, stack.is_reversed)

    def _item(self, value: ir.Value, item: Item) -> int:
        fact = self.facts[item.tensor]
        require(fact.dtype in TYPE_NAMES, "it works on what is no tensor of a kernel's types")
        require(fact.shape is not None, "the rank of one of its values is unknown")
        shape = fact.shape or ()
        nodes = []
        if set(item.tensor.consumers()) <= {*self._recurrence.nodes, *self._recurrence.body}:
            nodes = self._expansion(item.tensor, item.axis - len(shape), shape[item.axis], 0)
        self.taken_in += nodes
        number = _ItemLowering(self._editor, nodes, self, item).stored(item.tensor)
        kept = (*shape[: item.axis], 1, *shape[item.axis + 1 :])
        return self._shaped_like(number, kept, value)

    def _expansion(self, value: ir.Value, axis: int, length: dims.Dim, depth: int) -> list[ir.Node]:
        """The elementwise nodes that make the value from smaller tensors, as in Mamba's
        exp(delta * A). Such a value need never be stored. The axis counts from the end."""
        facts, node = self.facts, value.producer()
        if node is None or depth == _MOST_NODES_BEFORE_AN_ITEM or value.is_graph_output():
            return []
        is_wide = all(
            facts[x].dtype in (DataType.FLOAT, DataType.DOUBLE) for x in (value, *node.inputs)
        )
        if not (is_wide and is_elementwise(facts, node)) or facts[value].foldable:
            return []
        shapes = [facts[x].shape for x in operands(node)]
        if any(shape is None or _size_along(shape, axis) not in (1, length) for shape in shapes):
            return []
        sources = [x for x in dict.fromkeys(operands(node)) if len(x.consumers()) == 1]
        earlier = [n for x in sources for n in self._expansion(x, axis, length, depth + 1)]
        varies = _size_along(facts[value].shape or (), axis) != 1
        return [*earlier, node] if varies and (earlier or facts[value].shape not in shapes) else []

    def entry_of(self, item: Item) -> int:
        """One iteration's part of a tensor, which keeps the axis with a size of 1."""
        tensor = self._input(item.tensor)
        if self._scan is None:
            self._scan = self.program.scan(tensor, item.axis)
        number = self.program.item(self.scan, tensor, item.axis, item.skipped, item.step)
        shape = self.facts[item.tensor].shape or ()
        return self.program.reshaped(number, (*shape[: item.axis], 1, *shape[item.axis + 1 :]))


class _ItemLowering(Lowering):
    """Computes one iteration's part of what some elementwise nodes give."""

    def __init__(
        self, editor: Editor, nodes: Collection[ir.Node], whole: ScanLowering, item: Item
    ) -> None:
        super().__init__(editor, nodes)
        self.program = whole.program
        self._whole = whole
        self._item = item

    def _lower_alone(self, value: ir.Value) -> int:
        if self._maker(value) is not None:
            return super()._lower_alone(value)
        shape = self.facts[value].shape or ()
        axis = self._item.axis - len(self.facts[self._item.tensor].shape or ())
        if value is not self._item.tensor and _size_along(shape, axis) == 1:
            return self._whole.lower(value)
        return self._whole.entry_of(replace(self._item, tensor=value, axis=len(shape) + axis))


def _size_along(shape: dims.Shape, axis: int) -> dims.Dim:
    """The axis counts from the end, as in broadcasting."""
    return shape[axis] if -axis <= len(shape) else 1


def _without(shape: dims.Shape, axis: int) -> dims.Shape:
    return (*shape[:axis], *shape[axis + 1 :])
