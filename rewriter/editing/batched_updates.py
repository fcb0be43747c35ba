"""Applies the updates of all of a loop's iterations to a state, in the loop's order.

Stock's ScatterND keeps no order on several threads, so it is used only where none is needed.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute
from ortweld.rewriter.analysis.indexing import fill_value
from ortweld.rewriter.analysis.loop_updates import Update, Updates
from ortweld.rewriter.editing import looping
from ortweld.rewriter.editing.batching import Batcher
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.spreading import wrapped
from ortweld.rewriter.editing.transposes import transposed


def is_in_any_order(facts: Facts, updates: Updates) -> bool:
    """Whether no two iterations overwrite an element with different values."""
    step = updates.steps[0]
    if len(updates.steps) > 1 or step.reduction != "none" or step.node.op_type != "ScatterND":
        return False
    return updates.are_disjoint or isinstance(fill_value(facts, step.values), np.ndarray)


class StateUpdater:
    def __init__(self, editor: Editor, anchor: ir.Node, batcher: Batcher) -> None:
        self._editor = editor
        self._facts = editor.facts
        self._anchor = anchor
        self._add = partial(editor.add, anchor)
        self._batcher = batcher

    def final_state(self, updates: Updates, may_grow: bool) -> ir.Value:
        """With `may_grow`, a reduction into the whole state may broadcast it."""
        start = updates.state.initial
        step = updates.steps[0]
        if is_in_any_order(self._facts, updates):
            assert step.indices is not None
            batches = map(self._batcher.batch_of, (step.indices, step.values))
            return self._add("ScatterND", start, *batches)
        if step.node.op_type == "ScatterElements":
            return self._by_elements(start, step)
        if step.indices is not None or not may_grow:
            return self._by_rows(start, updates)
        # A scalar input may come as a vector of one element.
        is_loose = self._facts[start].shape is None
        grown = self._add("Reshape", start, []) if is_loose else start
        for each in updates.steps:
            grown = self._add("Expand", grown, self._item_shape(each.values))
        result = self._by_rows(grown, updates)
        always = self._editor.constant(np.array(True))
        return self._add("Where", always, result, start) if is_loose else result

    def _item_shape(self, value: ir.Value) -> ir.Value:
        return self._add("Shape", self._batcher.batch_of(value), start=1)

    def _by_elements(self, start: ir.Value, step: Update) -> ir.Value:
        """The iterations follow each other along the scatter's axis."""
        assert step.indices is not None
        rank = self._facts[step.indices].rank or 1
        axis = attribute(step.node, "axis", 0) % rank
        order = list(range(1, rank + 1))
        order.insert(axis, 0)
        joined = []
        for value in (step.indices, step.values):
            batch = transposed(self._editor, self._anchor, self._batcher.batch_of(value), order)
            joined.append(looping.merged(self._editor, self._anchor, batch, axis))
        return self._add("ScatterElements", start, *joined, **step.node.attributes)

    def _by_rows(self, start: ir.Value, updates: Updates) -> ir.Value:
        """The axes that the indices name become one."""
        add = self._add
        first = updates.steps[0]
        sizes = add("Shape", start, end=first.depth)
        row = add("Shape", start, start=first.depth)
        row_count = self._editor.vector([1])
        for axis in range(first.depth):
            row_count = add("Mul", row_count, add("Gather", sizes, [axis]))
        table = self._reshaped(start, add("Concat", row_count, row, axis=0))

        counts = [self._indices_in(step) for step in updates.steps]
        numbers = [self._row_numbers(step, sizes, row_count) for step in updates.steps]
        index = self._interleaved(numbers, counts, self._editor.vector([]))
        rows = self._interleaved([self._rows(step, row) for step in updates.steps], counts, row)
        if first.reduction == "none" and self._editor.target.is_device:
            rows = add("Gather", rows, self._last_writers(index, row_count))
        result = self._scattered(table, index, rows, first.reduction)
        if first.arithmetic in ("Max", "Min") and self._facts[start].dtype.is_floating_point():
            # Max and Min keep a NaN, and stock's scatter does not.
            marks = self._scattered(self._only_nan(table), index, self._only_nan(rows), "add")
            result = add("Where", add("IsNaN", marks), marks, result)
        return self._reshaped(result, add("Shape", start))

    def _indices_in(self, step: Update) -> ir.Value:
        """How many rows the step updates in one iteration."""
        count = self._editor.vector([1])
        if step.indices is not None:
            shape = self._item_shape(step.indices)
            for axis in range((self._facts[step.indices].rank or 0) - 1):
                count = self._add("Mul", count, self._add("Gather", shape, [axis]))
        return count

    def _row_numbers(self, step: Update, sizes: ir.Value, row_count: ir.Value) -> ir.Value:
        """A coordinate that is out of range gives a row that is."""
        add = self._add
        zero = self._editor.scalar(0)
        if step.indices is None:
            return add("Expand", zero, self._batcher.length)
        indices = self._editor.cast(
            self._anchor, self._batcher.batch_of(step.indices), ir.DataType.INT64
        )
        if step.depth == 1:
            return indices
        number = zero
        is_bad = self._editor.constant(np.array(False))
        for axis in range(step.depth):
            size = add("Gather", sizes, self._editor.scalar(axis))
            given = add("Gather", indices, self._editor.scalar(axis), axis=-1)
            position = wrapped(self._editor, self._anchor, given, size)
            is_outside = add(
                "Or", add("Less", position, zero), add("GreaterOrEqual", position, size)
            )
            is_bad = add("Or", is_bad, is_outside)
            number = add("Add", add("Mul", number, size), position)
        return add("Where", is_bad, row_count, number)

    def _rows(self, step: Update, row: ir.Value) -> ir.Value:
        if step.arithmetic is None:
            return self._batcher.batch_of(step.values)
        row_rank = self._facts[row].short_length or 0
        rank = max(self._facts[step.values].rank or 0, row_rank)
        terms = self._batcher.aligned(step.values, rank)
        if step.arithmetic == "Sub":
            terms = self._add("Neg", terms)
        shape = self._batcher.with_length([1] * (rank - row_rank), row)
        if self._has_shape(terms, shape):
            return terms
        if step.values not in self._batcher.batches:
            return self._add("Expand", terms, shape)
        # Adding -0 changes nothing, and a kernel takes that in where it would not take an Expand.
        nothing = self._editor.scalar(-0.0, self._facts[terms].dtype)
        return self._add("Add", terms, self._add("Expand", nothing, row))

    def _interleaved(
        self, parts: list[ir.Value], counts: list[ir.Value], row: ir.Value
    ) -> ir.Value:
        """One list of rows: those of all steps of the first iteration, then of the second."""
        add = self._add
        batcher = self._batcher
        whole = parts[0]
        total = counts[0]
        if len(parts) > 1:
            shapes = (batcher.with_length(count, row) for count in counts)
            whole = add("Concat", *map(self._reshaped, parts, shapes), axis=1)
            total = add("Shape", whole, start=1, end=2)
        return self._reshaped(whole, add("Concat", add("Mul", batcher.length, total), row, axis=0))

    def _last_writers(self, index: ir.Value, row_count: ir.Value) -> ir.Value:
        """For each update, the last one of its row. A device's scatter keeps no order."""
        add = self._add
        scalar = self._editor.scalar
        count = add("Gather", add("Shape", index), scalar(0))
        positions = add("Range", scalar(0), count, scalar(1))
        zeros = add("Expand", scalar(0), row_count)
        return add(
            "Gather", add("ScatterElements", zeros, index, positions, reduction="max"), index
        )

    def _scattered(
        self, table: ir.Value, index: ir.Value, rows: ir.Value, reduction: str
    ) -> ir.Value:
        rank = self._facts[table].rank or 1
        if rank > 1:
            column = self._add("Unsqueeze", index, list(range(1, rank)))
            index = self._add("Expand", column, self._add("Shape", rows))
        return self._add("ScatterElements", table, index, rows, reduction=reduction)

    def _only_nan(self, value: ir.Value) -> ir.Value:
        zero = self._editor.scalar(0, self._facts[value].dtype)
        return self._add("Where", self._add("IsNaN", value), value, zero)

    def _has_shape(self, value: ir.Value, shape: ir.Value) -> bool:
        own = self._facts[value].shape
        return own is not None and own == self._facts[shape].contents

    def _reshaped(self, value: ir.Value, shape: ir.Value) -> ir.Value:
        if self._has_shape(value, shape):
            return value
        return self._add("Reshape", value, shape, allowzero=1)
