"""Spells a region anew in standard nodes that read nothing but a Compute node's inputs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, rowwise
from ortweld.rewriter.analysis.row_scatters import Operand, RowScatter, filled_updates
from ortweld.rewriter.editing import spreading, weights
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.fusion.steps import Region, Step
from ortweld.rewriter.lowering.grouped_products import define_grouped


class Definition:
    """The originals will not do: they take their shapes from tensors outside the region."""

    def __init__(
        self,
        editor: Editor,
        anchor: ir.Node,
        region: Region,
        inputs: Mapping[ir.Value, ir.Value],
        indices: Mapping[ir.Node, ir.Value] = {},
        length: dims.Dim | None = None,
    ) -> None:
        """`inputs` has what is read in place of a tensor, and `length` its rows, if they differ.
        `indices` has what is read in place of a scatter's index."""
        self._editor, self._facts = editor, editor.facts
        self._anchor = anchor
        self._region = region
        self._copies = dict(inputs)
        self._indices = indices
        self._length = length
        self._parts: dict[ir.Value, ir.Value] = {}
        for step in region.steps.values():
            if step.gather and step.scatter:
                self._copy_segment(step, step.scatter, *step.gather)
            elif not any(step in each.between for each in region.scatters()):
                self._copy(step)

    def copy_of(self, value: ir.Value) -> ir.Value:
        return self._copies.get(value, value)

    def _copy(self, step: Step) -> None:
        self._copies.update(zip(step.node.outputs, self._spell(step), strict=True))

    def _copy_segment(
        self, step: Step, scatter: RowScatter, table: ir.Value, index: ir.Value
    ) -> None:
        self._copies[scatter.node.outputs[0]] = self._scatter(step, scatter)
        for each in step.between:
            self._copy(each)
        self._copies[step.node.outputs[0]] = self._gather(step, self.copy_of(table), index)

    def _spell(self, step: Step) -> list[ir.Value]:
        node = step.node
        if step.gather:
            return [self._gather(step, *step.gather)]
        if step.scatter:
            return [self._scatter(step, step.scatter)]
        if step.grouped:
            rows = self.copy_of(step.grouped.rows)
            copies = [define_grouped(self._editor, self._anchor, step.grouped, rows)]
        elif node.op_type in graphs.VIEW_OPS or node.op_type == "Expand":
            copies = [self._reshape(step)]
        else:
            copies = self._repeat(step)
        for old, new in zip(node.outputs, copies, strict=True):
            fact = self._facts[old].type_and_shape
            if self._length is not None:
                fact = replace(fact, shape=(self._length, *rowwise.fixed_row(fact)))
            self._facts[new] = fact
        return copies

    def _gather(self, step: Step, table: ir.Value, index: ir.Value) -> ir.Value:
        editor, anchor, op_type = self._editor, self._anchor, step.node.op_type
        if step.inner is None:
            rows = spreading.gathered(editor, anchor, table, self._index(index))
        else:
            if op_type == "GatherElements":
                rank = self._facts[table].rank or 0
                index = spreading.spread_along(editor, anchor, step.inner, table, rank)
            rows = editor.add(anchor, op_type, table, index, axis=step.inner.axis)
        self._facts[rows] = self._facts[step.node.outputs[0]].type_and_shape
        return rows

    def _scatter(self, step: Step, scatter: RowScatter) -> ir.Value:
        editor, anchor = self._editor, self._anchor
        data, shape = spreading.unexpanded(editor, scatter.data)
        start = spreading.expanded(editor, anchor, data, shape and self.copy_of(shape))
        index = self._indices.get(scatter.node) or self._index(scatter.index)
        if (fill := filled_updates(editor.facts, scatter)) is not None:
            updates = spreading.filled_rows(editor, anchor, scatter, fill, start, index)
        else:
            updates = self._operand(step, scatter.updates)
        total = spreading.scattered(editor, anchor, scatter, start, index, updates)
        if step.mean is None:
            return total
        counted = None if step.mean.counts_indices else updates
        return spreading.averaged(editor, anchor, total, index, counted)

    def _index(self, index: Operand) -> ir.Value:
        editor = self._editor
        if isinstance(index, np.ndarray):
            return editor.constant(index)
        if (part := rowwise.as_part(editor.facts, index)) and index not in self._parts:
            entry = editor.constant(np.array(part[1], np.int64))
            self._parts[index] = editor.add(self._anchor, "Gather", part[0], entry)
        return self._parts.get(index, index)

    def _reshape(self, step: Step) -> ir.Value:
        """A 0 keeps a size in a Reshape, and a 1 in an Expand."""
        op_type, source = step.node.op_type, step.sources[0]
        shape = self._facts[step.node.outputs[0]].shape or ()
        if op_type == "Expand":
            sizes = [size if isinstance(size, int) else 1 for size in shape[1:]]
            return self._editor.add(self._anchor, op_type, self.copy_of(source), [1, *sizes])
        sizes = [size if isinstance(size, int) else 0 for size in shape[1:]]
        if 0 in sizes:
            return self._editor.add(self._anchor, "Reshape", self.copy_of(source), [0, *sizes])
        # ONNX Runtime would merge two Reshapes into one to a declared, maybe stale, shape.
        while (view := self._region.maker(source)) and view.node.op_type in graphs.VIEW_OPS:
            source = view.sources[0]
        return self._editor.add(self._anchor, "Reshape", self.copy_of(source), [-1, *sizes])

    def _repeat(self, step: Step) -> list[ir.Value]:
        editor, node = self._editor, step.node
        given = node.inputs[:2] if node.op_type == "Pad" else node.inputs
        inputs = [value and self._operand(step, value) for value in given]
        attributes = dict(node.attributes)
        if node.op_type == "Gemm" and graphs.attribute(node, "transB") and not step.spelling:
            inputs[1] = weights.transposed(editor, graphs.operands(node)[1])
            del attributes["transB"]
        copy = editor.insert(self._anchor, node.op_type, inputs, attributes, len(node.outputs))
        return list(copy.outputs)

    def _operand(self, step: Step, value: ir.Value) -> ir.Value:
        """Axes and bounds become constants."""
        if value in step.sources:
            return self.copy_of(value)
        if value in step.loads:
            return value
        if step.term_list:
            return self._editor.vector(step.term_list.entries)
        fact = self._facts[value]
        numbers = np.array(fact.integers, fact.dtype.numpy())
        return self._editor.constant(numbers if fact.rank else numbers.reshape(()))
