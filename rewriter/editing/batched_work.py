"""The part of a loop's body that needs no earlier iteration, and running it outside the loop."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import op_of
from ortweld.rewriter.analysis.loop_updates import RECURRENCE, Updates
from ortweld.rewriter.analysis.loops import Loop, SlicedInput, has_count_on_host, number_in
from ortweld.rewriter.analysis.safety import cannot_fail
from ortweld.rewriter.editing import looping
from ortweld.rewriter.editing.batching import Batcher, can_batch
from ortweld.rewriter.editing.branching import hoist_nodes
from ortweld.rewriter.editing.editor import Editor


class BatchedWork:
    """What the `items` and the updates need. Declines unless all of it can be batched.

    The loop will give the `stacked` values as scan outputs, so they may depend on a state."""

    def __init__(
        self,
        editor: Editor,
        loop: Loop,
        updates: Sequence[Updates],
        items: Iterable[ir.Value] = (),
        stacked: Iterable[ir.Value] = (),
    ) -> None:
        self._editor = editor
        self._facts = editor.facts
        self._loop = loop
        self._own_reads = {node: each.state for each in updates for node in each.own_reads}
        self._sizes: dict[ir.Value, None] = {}
        self.updates = updates
        self.steps = [step for each in updates for step in each.steps]
        self.given = [*stacked, *(x.item for x in loop.sliced_inputs if loop.counter is None)]
        self.batched = {*self.given, *filter(None, [loop.counter])}

        results = [*items, *(x for step in self.steps for x in (step.indices, step.values) if x)]
        self.nodes = self._with_branches(graphs.nodes_between(results, self._is_given))
        require(not any(map(self._is_state, results)), RECURRENCE)
        for node in self.nodes:
            read = node.inputs[1:] if node in self._own_reads else graphs.reads(node)
            require(not any(map(self._is_state, read)), RECURRENCE)
        for node in self.nodes:
            self._classify(node)
        require(all(self._facts[x].rank is not None for x in results), "its ranks are unknown")

    def _with_branches(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """Both sides of an If are computed for all iterations, so neither may fail."""
        found = []
        for node in nodes:
            for branch in graphs.branches(node) if op_of(node) == "If" else ():
                inner = self._with_branches(branch)
                is_safe = all(op_of(n) == "If" or cannot_fail(self._facts, n) for n in inner)
                require(is_safe, "a branch in it might fail in an iteration that does not take it")
                found += inner
            found.append(node)
        return found

    def _is_given(self, value: ir.Value) -> bool:
        if value.graph is not self._loop.body or value in self.batched:
            return True
        if looping.is_known_before(self._editor, self._loop.node, value):
            self._sizes[value] = None
        return value in self._sizes

    def _is_state(self, value: ir.Value | None) -> bool:
        is_input = value is not None and value.graph is self._loop.body and value.is_graph_input()
        return is_input and value not in self.batched

    def _classify(self, node: ir.Node) -> None:
        are_batched = [value in self.batched for value in node.inputs]
        is_possible = looping.is_pure(node) and not graphs.subgraphs(node)
        if op_of(node) == "If":
            sides = zip(*(branch.outputs for branch in graphs.branches(node)), strict=True)
            shapes = [{self._facts[value].shape for value in pair} for pair in sides]
            is_possible = self._facts[node.inputs[0]].is_single and all(
                len(each) == 1 and None not in each for each in shapes
            )
            self.batched.update(node.outputs)
        elif op_of(node) == "Shape":
            is_possible = self._facts[node.inputs[0]].rank is not None
        elif any(are_batched):
            is_possible = is_possible and can_batch(self._facts, node, are_batched)
            self.batched.update(node.outputs)
        require(is_possible, f"its {node.op_type} node cannot be done for all iterations at once")

    def emit(self, anchor: ir.Node, stacks: Mapping[ir.Value, ir.Value]) -> Batcher:
        """Adds the work before `anchor`. `stacks` has the scan output of each stacked value."""
        editor = self._editor
        loop = self._loop
        hoist_nodes(editor, loop.body, [], anchor)
        batcher = self._scanning(anchor) if loop.counter is None else self._counting(anchor)
        for branch in (each for node in self.nodes for each in graphs.subgraphs(node)):
            for value in branch.initializers.values():
                assert value.const_value is not None
                batcher.copies[value] = editor.constant(value.const_value.numpy())
        batcher.batches.update(stacks)
        for value in self._sizes:
            batcher.copies[value] = looping.taken_before(editor, anchor, value)
        for state in self._own_reads.values():
            batcher.copies[state.current] = state.initial
        whole = {each.item: each for each in loop.sliced_inputs if self._reads_all_of(each)}
        for node in self.nodes:
            if sliced := whole.get(node.outputs[0]):
                batcher.batches[sliced.item] = looping.with_iterations_first(editor, anchor, sliced)
            else:
                batcher.compute(node)
        return batcher

    def _reads_all_of(self, sliced: SlicedInput) -> bool:
        shape = self._facts[sliced.tensor].shape
        count = number_in(self._facts, self._loop.trip_count)
        return shape is not None and shape[sliced.axis] == count

    def _counting(self, anchor: ir.Node) -> Batcher:
        editor = self._editor
        loop = self._loop
        add = partial(editor.add, anchor)
        scalar = editor.scalar
        assert loop.trip_count is not None and loop.counter is not None
        count = loop.trip_count
        if self._facts[count].shape != ():
            count = add("Reshape", count, [])
        reads = [each for each in loop.sliced_inputs if each.item in self.batched]
        is_data = not has_count_on_host(self._facts, loop)
        if reads and is_data and editor.target.gather_checks_indices:
            # A count past the end of an input fails the run, and should not first take its memory.
            size = add("Gather", add("Shape", reads[0].tensor), scalar(reads[0].axis))
            count = add("Min", count, add("Add", size, scalar(1)))
        # ONNX Runtime would turn a Gather by a plain Range into a Slice, which never fails.
        numbers = add("Abs", add("Range", scalar(0), count, scalar(1)))
        batcher = Batcher(editor, anchor, add("Shape", numbers))
        batcher.batches[loop.counter] = numbers
        return batcher

    def _scanning(self, anchor: ir.Node) -> Batcher:
        editor = self._editor
        inputs = self._loop.sliced_inputs
        rows = [looping.with_iterations_first(editor, anchor, sliced) for sliced in inputs]
        batcher = Batcher(editor, anchor, editor.add(anchor, "Shape", rows[0], end=1))
        for sliced, batch in zip(inputs, rows, strict=True):
            shape = self._facts[batch].shape or ()
            if shape[:1] != self._facts[batcher.length].contents:
                # An input of another length fails a Scan, and must not be broadcast. In a Concat,
                # ONNX Runtime would replace the length by -1.
                checked = editor.add(anchor, "Mul", batcher.length, [1, *[0] * (len(shape) - 1)])
                batch = editor.add(anchor, "Reshape", batch, checked)
            batcher.batches[sliced.item] = batch
        return batcher
