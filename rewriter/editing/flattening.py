"""Spells features of neighbours as plain rows, `[edges, width]`, that are gathered from tables.

The nodes that picked, repeated and rearranged rows are run on the rows' numbers instead. That gives
one index for them all, and keeps their checks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing, neighbours
from ortweld.rewriter.analysis.graphs import VIEW_OPS, made_by, operands, producer_of
from ortweld.rewriter.analysis.neighbours import Features, Leaf
from ortweld.rewriter.editing.editor import OPSET_OF_ALLOWZERO, Editor


class Flattening:
    """All its tensors have the same rows. New nodes go before `anchor`."""

    def __init__(self, editor: Editor, anchor: ir.Node, leaves: Mapping[Features, Leaf]) -> None:
        self._editor, self._facts, self.anchor = editor, editor.facts, anchor
        self._tables: dict[Features, ir.Value] = {}
        numbers = {end: self._numbers(leaf) for end, leaf in leaves.items()}
        grids = {end.grid(self._facts): self.add("Shape", numbers[end]) for end in leaves}
        self.rows: dict[Features, ir.Value] = {}
        self.length: dims.Dim = dims.product(self._facts.unknowns.broadcast(list(grids)) or ())
        for end, leaf in leaves.items():
            for grid, shape in grids.items():
                if grid != end.grid(self._facts):
                    numbers[end] = self.add("Expand", numbers[end], shape)
            table = self._table(leaf.source)
            if len(grids) == 1 and self._is_gathered_flat(leaf):
                table = leaf.steps[0].value
                editor.sizes.add(
                    leaf.steps[0].grid(self._facts)[0], leaf.source.grid(self._facts)[0]
                )
            elif leaf.steps or len(grids) > 1:
                index = self._sized(self.add("Reshape", numbers[end], [-1]), self.length)
                editor.sizes.add(self.length, (self._facts[table].shape or ())[0])
                table = self.add("Gather", table, index)
            self.rows[end] = table
        replayed = min(leaves, key=lambda end: self._is_gathered_flat(leaves[end]))
        self.grid = self.add("Shape", numbers[replayed])

    def add(self, op_type: str, *inputs: ir.Value | Sequence[int], **attributes: Any) -> ir.Value:
        return self._editor.add(self.anchor, op_type, *inputs, **attributes)

    def of(self, tensor: Features) -> ir.Value:
        """The rows of a leaf, or of what rowwise nodes make of known ones."""
        if tensor not in self.rows:
            sources = neighbours.rowwise_operands(self._facts, tensor)
            assert sources is not None
            flat = {each.value: self.of(each) for each in sources}
            self.rows[tensor] = self._copy(producer_of(tensor.value), flat)
        return self.rows[tensor]

    def unflattened(self, rows: ir.Value, like: Features, grid: ir.Value) -> ir.Value:
        shape = self.add("Concat", grid, [like.width(self._facts)], axis=0)
        result, last = self._reshaped(rows, shape), len(like.grid(self._facts))
        result = self._sized(result, *like.grid(self._facts), like.width(self._facts))
        if like.axis == last:
            return result
        order = [*range(like.axis), last, *range(like.axis, last)]
        return self.add("Transpose", result, perm=order)

    def _is_gathered_flat(self, leaf: Leaf) -> bool:
        """Whether the model gathered these very rows, and only shaped them afterwards."""
        first = leaf.steps[0] if leaf.steps else None
        if first is None or first.axis != 1 or len(first.shape(self._facts)) != 2:
            return False
        are_views = all(made_by(step.value, *VIEW_OPS) for step in leaf.steps[1:])
        return are_views and indexing.as_row_gather(self._facts, first.value) is not None

    def _copy(self, node: ir.Node, flat: Mapping[ir.Value, ir.Value]) -> ir.Value:
        if node.op_type == "Transpose":
            return flat[operands(node)[0]]
        if node.op_type == "Concat":
            return self.add("Concat", *map(flat.__getitem__, operands(node)), axis=1)

        def flattened(value: ir.Value) -> ir.Value:
            is_flat = len(self._facts[value].nominal_shape or ()) <= 1
            return flat.get(value) or (value if is_flat else self.add("Reshape", value, [-1]))

        inputs = [value and flattened(value) for value in node.inputs]
        copy = self._editor.insert(self.anchor, node.op_type, inputs, node.attributes)
        self._facts.infer(copy)
        return copy.outputs[0]

    def _sized(self, value: ir.Value, *shape: dims.Dim) -> ir.Value:
        self._facts[value] = replace(self._facts[value], shape=shape, contents=None)
        return value

    def _reshaped(self, value: ir.Value, shape: ir.Value) -> ir.Value:
        """A 0 in the shape means 0."""
        if self._editor.opset >= OPSET_OF_ALLOWZERO:
            return self.add("Reshape", value, shape, allowzero=1)
        if self._facts[shape].integers is not None:
            return self.add("Reshape", value, shape)
        # The first 0 is inferred. Any other is a 1 until the Expand.
        is_zero = self.add("Equal", shape, [0])
        axis = self._editor.scalar(0)
        zeros = self.add("CumSum", self.add("Cast", is_zero, to=ir.DataType.INT64), axis)
        stand_ins = self.add("Where", self.add("Equal", zeros, [1]), [-1], [1])
        reshaped = self.add("Reshape", value, self.add("Where", is_zero, stand_ins, shape))
        return self.add("Expand", reshaped, shape)

    def _table(self, source: Features) -> ir.Value:
        if source not in self._tables:
            value, rank = source.value, len(source.shape(self._facts))
            if source.axis != rank - 1:
                order = [*range(source.axis), *range(source.axis + 1, rank), source.axis]
                value = self.add("Transpose", value, perm=order)
            if rank != 2:
                value = self.add("Reshape", value, [-1, source.width(self._facts)])
            self._tables[source] = value
        return self._tables[source]

    def _narrowed(self, shape: ir.Value, axis: int) -> ir.Value:
        """With a 1 on this axis."""
        is_axis = np.arange(self._facts[shape].short_length or 0) == axis
        return self.add("Add", self.add("Mul", shape, (~is_axis).tolist()), is_axis.tolist())

    def _numbers(self, leaf: Leaf) -> ir.Value:
        """For each of the leaf's rows, the row of its source. The features' axis is gone."""
        source = leaf.source
        zero, one = self._editor.scalar(0), self._editor.scalar(1)
        count = self.add("Gather", self.add("Shape", self._table(source)), zero)
        shape = self._narrowed(self.add("Shape", source.value), source.axis)
        numbers = self._reshaped(self.add("Range", zero, count, one), shape)
        for step in leaf.steps:
            numbers = self._replayed(step, numbers)
        end = (source, *leaf.steps)[-1]
        others = [k for k in range(len(end.shape(self._facts))) if k != end.axis]
        numbers = self._reshaped(numbers, self.add("Gather", self.add("Shape", numbers), others))
        return self._sized(numbers, *end.grid(self._facts))

    def _replayed(self, step: Features, numbers: ir.Value) -> ir.Value:
        node = producer_of(step.value)
        settings = operands(node)[1:]
        if node.op_type in ("Reshape", "Expand"):
            settings = [self._narrowed(settings[0], step.axis)]
        elif node.op_type == "GatherElements" and (spread := settings[0].producer()):
            index, shape = operands(spread)
            settings = [self.add(spread.op_type, index, self._narrowed(shape, step.axis))]
        shape_now = (1 if k == step.axis else n for k, n in enumerate(step.shape(self._facts)))
        return self._sized(
            self.add(node.op_type, numbers, *settings, **node.attributes), *shape_now
        )
