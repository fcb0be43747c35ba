"""Computes what a node gives in all iterations of a loop at once, along a new first axis.

This is the `vmap` of JAX and PyTorch. A batched value has that axis, and any other value is the
same in all iterations.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, branches, op_of, optional_input
from ortweld.rewriter.analysis.shape_rules import BROADCASTING_OPS, REDUCING_OPS, UNARY_OPS
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import select
from ortweld.rewriter.editing.transposes import transposed

# The ops that work along one axis, with its default.
_AXES = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization"), -1),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), -1),
    **dict.fromkeys(("ArgMax", "ArgMin", "Split", "Concat", "Gather", "GatherElements"), 0),
}
# The position of each op's list of axes.
_AXES_INPUTS = {**dict.fromkeys((*REDUCING_OPS, "Squeeze", "Unsqueeze", "CumSum"), 1), "Slice": 3}
# Any of their operands may be batched. Of the other ops', only the first may.
_SYMMETRIC_OPS = (BROADCASTING_OPS - {"PRelu"}) | {"MatMul", "Concat", "Gather", "GatherElements"}
_OPS = _SYMMETRIC_OPS | UNARY_OPS | {*_AXES, *_AXES_INPUTS, "PRelu", "Gemm", "GatherND", "Trilu"}
_OPS |= {"Reshape", "Expand", "Tile", "Transpose", "Flatten"}


def can_batch(facts: Facts, node: ir.Node, are_batched: Sequence[bool]) -> bool:
    op = op_of(node)
    ranks = [facts[value].rank for value in node.outputs]
    for value, is_batched in zip(node.inputs, are_batched, strict=True):
        # An elementwise node does not mind a scalar that comes as a vector.
        if value is not None and (is_batched or op not in BROADCASTING_OPS | UNARY_OPS):
            ranks.append(facts[value].rank)
    if op not in _OPS or None in ranks:
        return False
    if op == "Gemm":
        scales = {attribute(node, name, 1.0) for name in ("alpha", "beta")}
        return scales == {1.0} and not attribute(node, "transA") and not are_batched[1]
    if op == "GatherND":
        return not attribute(node, "batch_dims")
    if op == "Gather" and all(are_batched):
        return not attribute(node, "axis", 0)
    if op == "Flatten":
        return all(isinstance(size, int) and size for size in facts[node.outputs[0]].shape or ())
    if op in _AXES_INPUTS and not _axes_of(facts, node):
        return False
    return op in _SYMMETRIC_OPS or not any(are_batched[1:])


def _axes_of(facts: Facts, node: ir.Node) -> list[int] | None:
    given = optional_input(node, _AXES_INPUTS[node.op_type])
    axes = attribute(node, "axes") if given is None else facts[given].integers
    if axes or (given is not None and axes is None):
        return axes and list(axes)
    if node.op_type == "Slice":
        return list(range(facts[node.inputs[1]].short_length or 0))
    if node.op_type == "Squeeze":
        shape = facts[node.inputs[0]].shape or ()
        is_fixed = all(isinstance(size, int) for size in shape)
        return [k for k, size in enumerate(shape) if size == 1 and is_fixed]
    is_total = node.op_type in REDUCING_OPS and not attribute(node, "noop_with_empty_axes")
    return list(range(facts[node.inputs[0]].rank or 0)) if is_total else None


def _shifted(axis: int) -> int:
    return axis if axis < 0 else axis + 1


class Batcher:
    """Adds its nodes before `anchor`. `length` is a vector that holds the number of iterations."""

    def __init__(self, editor: Editor, anchor: ir.Node, length: ir.Value) -> None:
        self._editor = editor
        self._facts = editor.facts
        self._anchor = anchor
        self._add = partial(editor.add, anchor)
        self.length = length
        self.batches: dict[ir.Value, ir.Value] = {}
        """For each of the body's values that changes, its value in every iteration."""
        self.copies: dict[ir.Value, ir.Value] = {}
        """For each that does not, the value outside the loop."""

    def outside(self, value: ir.Value) -> ir.Value:
        return self.batches.get(value) or self.copies.get(value, value)

    def batch_of(self, value: ir.Value) -> ir.Value:
        """With the iterations' axis, even if it does not change."""
        if value in self.batches:
            return self.batches[value]
        ones = [1] * (self._facts[value].rank or 0)
        return self._add("Expand", self.outside(value), self.with_length(ones))

    def aligned(self, value: ir.Value, rank: int) -> ir.Value:
        """Ready to be broadcast to the batch of a value of this rank."""
        if value not in self.batches:
            return self.outside(value)
        axes = range(1, 1 + rank - (self._facts[value].rank or 0))
        return self._editor.add_on_axes(self._anchor, "Unsqueeze", self.batches[value], [*axes])

    def with_length(self, *sizes: ir.Value | Sequence[int]) -> ir.Value:
        return self._add("Concat", self.length, *sizes, axis=0)

    def compute(self, node: ir.Node) -> None:
        """For a node of which `can_batch` holds, or that reads nothing batched, or an If whose
        branches' nodes have been computed."""
        if node.op_type == "If":
            self._choose(node)
        elif not any(value in self.batches for value in node.inputs):
            self.copies.update(zip(node.outputs, self._like(node), strict=True))
        elif node.op_type == "Shape":
            rank = self._facts[node.inputs[0]].rank or 0
            axes = range(1, rank + 1)[attribute(node, "start", 0) : attribute(node, "end")]
            shape = self._add("Shape", self.batches[self._operand(node, 0)])
            self.copies[node.outputs[0]] = self._add("Gather", shape, [*axes])
        else:
            self.batches.update(zip(node.outputs, self._batched(node), strict=True))

    def _choose(self, node: ir.Node) -> None:
        condition = self._operand(node, 0)
        flags = self._add("Reshape", self.outside(condition), [-1])
        flags = self._add("Expand", flags, self.length)
        for result, *sides in zip(node.outputs, *(x.outputs for x in branches(node)), strict=True):
            rank = self._facts[result].rank or 0
            column = self._add("Reshape", flags, [0, *[1] * rank])
            values = map(self.outside, sides)
            self.batches[result] = select(self._editor, self._anchor, column, *values)

    def _operand(self, node: ir.Node, position: int) -> ir.Value:
        value = node.inputs[position]
        assert value is not None
        return value

    def _like(
        self, node: ir.Node, changed: dict[int, ir.Value] | None = None, **attributes: Any
    ) -> Sequence[ir.Value]:
        """A copy of the node outside the loop, with some other inputs and attributes."""
        inputs = {k: value and self.outside(value) for k, value in enumerate(node.inputs)}
        inputs.update(changed or {})
        ordered = [inputs.get(k) for k in range(max(inputs, default=-1) + 1)]
        attributes = {**node.attributes, **attributes}
        copy = self._editor.insert(
            self._anchor, node.op_type, ordered, attributes, len(node.outputs)
        )
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.name = old.name and new.name
        self._facts.infer(copy)
        return copy.outputs

    def _batched(self, node: ir.Node) -> Sequence[ir.Value]:
        op = node.op_type
        first = self._operand(node, 0)
        rank = self._facts[node.outputs[0]].rank or 0
        inputs = {k: value for k, value in enumerate(node.inputs) if value is not None}
        if op in BROADCASTING_OPS or op == "Expand":
            return self._like(node, {k: self.aligned(x, rank) for k, x in inputs.items()})
        if op in ("MatMul", "Gemm"):
            return [self._product(node)]
        if op == "Gather" and inputs[1] in self.batches:
            return [self._gather(node)]
        if op == "GatherND" and first in self.batches:
            return self._like(node, {1: self.batch_of(inputs[1])}, batch_dims=1)
        if op in _AXES:
            are_joined = op in ("Concat", "GatherElements")
            spread = {k: self.batch_of(x) for k, x in inputs.items() if are_joined}
            return self._like(node, spread, axis=_shifted(attribute(node, "axis", _AXES[op])))
        if op in _AXES_INPUTS:
            return self._along_axes(node)
        if op == "Transpose":
            order = attribute(node, "perm", range(rank)[::-1])
            return self._like(node, perm=[0, *map(_shifted, order)])
        if op == "Tile":
            return self._like(node, {1: self._add("Concat", [1], self.outside(inputs[1]), axis=0)})
        if op in ("Reshape", "Flatten"):
            return [self._reshape(node)]
        return self._like(node)

    def _along_axes(self, node: ir.Node) -> Sequence[ir.Value]:
        axes = [_shifted(axis) for axis in _axes_of(self._facts, node) or ()]
        is_attribute = node.op_type in REDUCING_OPS - {"ReduceSum"} and self._editor.opset < 18
        if is_attribute:
            return self._like(node, axes=axes)
        given = (
            self._editor.scalar(axes[0]) if node.op_type == "CumSum" else self._editor.vector(axes)
        )
        if node.op_type == "Slice":  # its bounds may be int32
            given = self._editor.cast(self._anchor, given, self._facts[node.inputs[1]].dtype)
        return self._like(node, {_AXES_INPUTS[node.op_type]: given})

    def _reshape(self, node: ir.Node) -> ir.Value:
        """Known sizes stand for a -1, which fails beside a length of 0."""
        shape = self._facts[node.outputs[0]].shape or ()
        sizes = [size for size in shape if isinstance(size, int) and size > 0]
        if len(sizes) < len(shape):
            return self._like(node, {1: self.with_length(self.outside(self._operand(node, 1)))})[0]
        batch = self.batches[self._operand(node, 0)]
        return self._add("Reshape", batch, [0, *sizes])

    def _gather(self, node: ir.Node) -> ir.Value:
        table, index = (self._operand(node, k) for k in (0, 1))
        if table in self.batches:
            column = self._add("Unsqueeze", self.batches[index], [-1])
            column = self._editor.cast(self._anchor, column, ir.DataType.INT64)
            return self._add("GatherND", self.batches[table], column, batch_dims=1)
        axis = attribute(node, "axis", 0) % (self._facts[table].rank or 1)
        order = list(range(1 + (self._facts[node.outputs[0]].rank or 0)))
        order.insert(0, order.pop(axis))
        return transposed(self._editor, self._anchor, self._like(node)[0], order)

    def _product(self, node: ir.Node) -> ir.Value:
        add = self._add
        a, b = (self._operand(node, k) for k in (0, 1))
        left_rank, right_rank = (self._facts[value].rank or 0 for value in (a, b))
        if b not in self.batches and right_rank <= 2:
            weights = self.outside(b)
            if attribute(node, "transB"):
                weights = add("Transpose", weights)
            product = add("MatMul", self.outside(a), weights)
            bias = optional_input(node, 2)
            return product if bias is None else add("Add", product, self.aligned(bias, 2))
        if a not in self.batches and (left_rank, right_rank) == (2, 1):
            return add("MatMul", self.batches[b], add("Transpose", self.outside(a)))

        # A vector counts as one row or one column.
        rank = max(left_rank, right_rank, 2)
        left = self.aligned(a, rank)
        if a not in self.batches and left_rank == 1:
            left = add("Unsqueeze", left, [0])
        right = self.aligned(b, rank - (right_rank == 1))
        if right_rank == 1:
            right = add("Unsqueeze", right, [-1])
        added = [axis for axis, own in ((-2, left_rank), (-1, right_rank)) if own == 1]
        return self._editor.add_on_axes(self._anchor, "Squeeze", add("MatMul", left, right), added)
