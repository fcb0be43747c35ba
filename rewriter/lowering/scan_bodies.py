"""Spells the nodes of a scan's body. They may work along any axis, and on single elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from ortweld import _native
from ortweld.rewriter.analysis import dims, rowwise
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import (
    VIEW_OPS,
    attribute,
    branches,
    op_of,
    operands,
    optional_input,
)
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.products import as_product
from ortweld.rewriter.fusion.steps import Step
from ortweld.rewriter.lowering.rows import RowLowering
from ortweld.rewriter.narrow_types import FLOATS

_ARG_FOLDS = {"ArgMax": "max", "ArgMin": "min"}
_GATHERS = ("Gather", "GatherND", "GatherElements")
_TINY_PRODUCT = 512
"""Up to this many multiplications, any two matrices are faster here than in a node of their own."""
_FARTHEST = 2**31


@dataclass(frozen=True)
class Iota:
    """The input 0, 1, 2 and so on."""

    length: dims.Dim
    dtype: DataType


def sources_in_scan(
    facts: Facts, node: ir.Node, is_invariant: Callable[[ir.Value], bool]
) -> list[ir.Value]:
    """The operands whose elements the node needs. Declines one that a scan cannot hold."""
    op, given = op_of(node), operands(node)
    if is_elementwise(facts, node) or op == "Concat":
        return given
    has_ranks = all(facts[value].shape is not None for value in (*given[:1], *node.outputs))
    require(bool(given) and has_ranks, f"a kernel cannot hold its {node.op_type}")
    if op in (*VIEW_OPS, "Expand", *_ARG_FOLDS) or (op == "Transpose" and attribute(node, "perm")):
        return given[:1]
    if op in rowwise.CUTS and all(rowwise.cuts(facts, node, value) for value in node.outputs):
        return given[:1]
    if op in _GATHERS:
        return given
    if op in ("MatMul", "Gemm"):
        _require_small_product(facts, node, is_invariant(given[1]))
        return given
    is_float = facts[given[0]].dtype in FLOATS
    if op == "Einsum" and is_float:
        _einsum_terms(facts, node)
        return given
    is_reduction = op in rowwise.REDUCERS or op == "ReduceLogSumExp"
    if is_reduction and (is_float or op in ("ReduceMax", "ReduceMin")):
        require(bool(_reduced_axes(facts, node)), f"the axes of its {op} are unknown")
        return given[:1]
    if op in (*rowwise.NORMS, "Softmax") and rowwise.last_if_normalized(facts, node) is not None:
        return given
    if op == "Pad" and rowwise.zero_pads(facts, node):
        return given[:1]
    raise Declined(f"a kernel cannot hold its {node.op_type}")


def _reduced_axes(facts: Facts, node: ir.Node) -> list[int]:
    has_axes = optional_input(node, 1) is not None or attribute(node, "axes")
    if has_axes or attribute(node, "noop_with_empty_axes"):
        return rowwise.reduced_axes(facts, node)
    return list(range(facts[node.inputs[0]].rank or 0))[::-1]


def _einsum_terms(facts: Facts, node: ir.Node) -> list[str]:
    """Those of the operands and the result. One of them has all the labels, so it is no product of
    matrices, which ONNX Runtime would be faster at."""
    equation: str = attribute(node, "equation").replace(" ", "")
    terms = equation.replace("->", ",").split(",")
    ranks = [facts[value].rank for value in (*node.inputs, *node.outputs)]
    is_plain = "->" in equation and "." not in equation and ranks == [len(set(x)) for x in terms]
    require(is_plain and ranks == list(map(len, terms)), "a kernel cannot hold its Einsum")
    require(len(set("".join(terms))) in ranks, "ONNX Runtime multiplies its matrices faster")
    return terms


def _require_small_product(facts: Facts, node: ir.Node, is_by_weights: bool) -> None:
    left, right = (facts[value].shape or () for value in node.inputs[:2])
    require(
        facts[node.inputs[0]].dtype in FLOATS and bool(left and right), "it multiplies integers"
    )
    if is_by_weights and len(right) == 2:
        size = dims.product(right)
        require(
            isinstance(size, int) and size <= _native.MAX_MATRIX_SIZE,
            f"a matrix in it may have more than {_native.MAX_MATRIX_SIZE} elements",
        )
        is_plain = node.op_type == "MatMul" or as_product(facts, node) is not None
        require(is_plain, "a kernel cannot hold its Gemm")
        return
    sizes = (*(1, *left)[-2:], right[-1] if len(right) > 1 else 1)
    work = dims.product(sizes)
    is_small = 1 in sizes or (isinstance(work, int) and work <= _TINY_PRODUCT)
    require(is_small and node.op_type == "MatMul", "ONNX Runtime multiplies its matrices faster")


class BodyLowering(RowLowering):
    def _is_invariant(self, value: ir.Value) -> bool:
        raise NotImplementedError

    def _lower_leaf(self, value: ir.Value) -> int:
        fact = self.facts[value]
        if fact.constant is None and fact.integers is not None and fact.shape is not None:
            numbers = np.array(fact.integers, fact.dtype.numpy())
            return self._input(numbers if fact.shape else numbers[0, ...])
        return super()._lower_leaf(value)

    def _lower_alone(self, value: ir.Value) -> int:
        step = self._region.maker(value)
        if step is None:
            return self._lower_leaf(value)
        node, op = step.node, step.node.op_type
        if op in _ARG_FOLDS:
            return self._position_of_best(node)
        if op in _GATHERS and len(step.sources) > 1:
            return self._gathered(node)
        if op in ("MatMul", "Einsum"):
            result = self._product(node) if op == "MatMul" else self._einsum(node)
            return self.program.cast(result, self.kept_type(self.facts[value].dtype))
        if op == "If":
            return self._chosen(node, value)
        if op == "ReduceLogSumExp":
            return self._log_sum_exp(node)
        if op == "Expand":
            return self._expanded(step, value)
        return super()._lower_alone(value)

    def _reduced_axes(self, node: ir.Node) -> list[int]:
        return _reduced_axes(self.facts, node)

    def _shape(self, value: ir.Value | None) -> dims.Shape:
        return self.facts[value].nominal_shape or ()

    def _in_shape(self, number: int, source: ir.Value, shape: Sequence[dims.Dim]) -> int:
        return self.program.reshaped(self.program.claimed(number, self._shape(source)), (*shape,))

    def _expanded(self, step: Step, result: ir.Value) -> int:
        source = step.sources[0]
        number = self.program.claimed(self.lower(source), self._shape(source))
        return self.program.stretched(number, self._shape(result))

    def _iota(self, shape: dims.Shape, axis: int, dtype: DataType) -> int:
        """It broadcasts with a tensor of this shape."""
        number = self.program.input_for(Iota(shape[axis], dtype), dtype, (shape[axis],))
        return self.program.reshaped(number, (shape[axis], *(1,) * (len(shape) - axis - 1)))

    def _product(self, node: ir.Node) -> int:
        program, (left, right) = self.program, operands(node)
        rows, matrix = self._shape(left), self._shape(right)
        is_double = self.facts[right].dtype == DataType.DOUBLE
        if self._is_invariant(right) and len(matrix) == 2 and not is_double:
            return program.dot(self.lower(left), self.lower(right))
        x, y = self.widened(left), self.widened(right)
        if len(matrix) == 1:
            axis = len(rows) - 1
        else:
            x = self._in_shape(x, left, (*rows, 1))
            if len(rows) > 1:
                y = self._in_shape(y, right, (*matrix[:-2], 1, *matrix[-2:]))
            axis = max(len(rows), len(matrix) - (len(rows) == 1)) - 1
        # The elementwise product would broadcast a depth of 1.
        require(rows[-1] == matrix[-2:][0], "its matrices are not proven to fit")
        total = program.reduce(program.apply("mul", x, y), "sum", axis)
        shape = list(self._shape(node.outputs[0]))
        kept = (*shape[:axis], 1, *shape[axis:])
        return self._shaped_like(total, kept, node.outputs[0])

    def _einsum(self, node: ir.Node) -> int:
        program, result = self.program, node.outputs[0]
        *terms, kept = _einsum_terms(self.facts, node)
        # The axes stay in the order of the largest tensor, which is then not moved.
        labels = max((*terms, kept), key=len)
        factors = []
        for term, value in zip(terms, operands(node), strict=True):
            sizes = dict(zip(term, self._shape(value), strict=True))
            factor = program.claimed(self.widened(value), self._shape(value))
            factor = program.transpose(factor, [term.index(x) for x in labels if x in term])
            factors.append(program.reshaped(factor, tuple(sizes.get(x, 1) for x in labels)))
        total = reduce(partial(program.apply, "mul"), factors)
        summed = [axis for axis, label in enumerate(labels) if label not in kept]
        for axis in summed:
            total = program.reduce(total, "sum", axis)
        total = program.transpose(total, [*map(labels.index, kept), *summed])
        return self._shaped_like(total, (*self._shape(result), *(1 for _ in summed)), result)

    def _chosen(self, node: ir.Node, result: ir.Value) -> int:
        position = node.outputs.index(result)
        sides = [self.stored(branch.outputs[position]) for branch in branches(node)]
        condition = self.program.at_rank(self.lower(operands(node)[0]), 0)
        return self.program.select(condition, sides[0], sides[1], "auto")

    def _log_sum_exp(self, node: ir.Node) -> int:
        program, apply = self.program, self.program.apply
        source, result = operands(node)[0], node.outputs[0]
        axes = self._reduced_axes(node)
        x = program.claimed(self.widened(source), self._shape(source))
        peak = reduce(lambda number, axis: program.reduce(number, "max", axis), axes, x)
        # An infinite peak, as in a row that is masked throughout, would turn into NaN.
        zero = program.scalar(program.type_of(x), 0)
        is_finite = apply("lt", apply("abs", peak), program.scalar(program.type_of(x), np.inf))
        peak = program.select(is_finite, peak, zero, "auto")
        terms = apply("exp", apply("sub", x, peak))
        total = reduce(lambda number, axis: program.reduce(number, "sum", axis), axes, terms)
        number = apply("add", apply("log", total), peak)
        number = program.cast(number, self.kept_type(self.facts[result].dtype))
        kept = tuple(1 if k in axes else size for k, size in enumerate(self._shape(source)))
        return self._shaped_like(number, kept, result)

    def _position_of_best(self, node: ir.Node) -> int:
        """As on stock, a NaN wins if it comes first, and is otherwise passed over."""
        program, apply = self.program, self.program.apply
        source, fold = operands(node)[0], _ARG_FOLDS[node.op_type]
        shape = self._shape(source)
        require(bool(shape), f"its {node.op_type} is malformed")
        axis = attribute(node, "axis", 0) % len(shape)
        x = program.claimed(self.widened(source), shape)
        dtype, reaches = program.type_of(x), "ge" if fold == "max" else "le"
        numbers = x
        if dtype in FLOATS:
            worst = program.scalar(dtype, -np.inf if fold == "max" else np.inf)
            numbers = program.select(apply(reaches, x, worst), x, worst, "auto")
        is_best = apply(reaches, x, program.reduce(numbers, fold, axis))

        # Positions in float32 stay in the same registers as the values.
        length = shape[axis]
        is_exact = isinstance(length, int) and length <= 2**24
        place_type = DataType.FLOAT if is_exact else DataType.INT32
        takes_last = attribute(node, "select_last_index", 0)
        none = program.scalar(place_type, 0 if takes_last else _FARTHEST - 1)
        places = program.select(is_best, self._iota(shape, axis, place_type), none, "auto")
        place = program.reduce(places, "max" if takes_last else "min", axis)
        if dtype in FLOATS:
            starts_with_nan = apply("is_nan", program.slice(x, axis, 0, 1, 1))
            place = program.select(starts_with_nan, program.scalar(place_type, 0), place, "auto")
        kept = (*shape[:axis], 1, *shape[axis + 1 :])
        return self._shaped_like(program.cast(place, DataType.INT64), kept, node.outputs[0])

    def _gathered(self, node: ir.Node) -> int:
        program, (table, index) = self.program, operands(node)
        shape, entries = self._shape(table), self._shape(index)
        require(bool(shape), f"its {node.op_type} is malformed")
        axis = attribute(node, "axis", 0) % len(shape)
        if node.op_type == "Gather":
            require(axis == 0, "it gathers along an inner axis")
            return program.gather(self.stored(table), self.lower(index))
        numbers = program.claimed(program.cast(self.lower(index), DataType.INT64), entries)
        if node.op_type == "GatherElements":
            require(len(entries) == len(shape), "its GatherElements is malformed")
            coordinates = [
                numbers if k == axis else self._iota(entries, k, DataType.INT64)
                for k in range(len(shape))
            ]
        else:
            count = entries[-1] if entries else None
            if (
                attribute(node, "batch_dims")
                or not isinstance(count, int)
                or not 0 < count <= len(shape)
            ):
                raise Declined("a kernel cannot hold its GatherND")
            columns = (program.slice(numbers, len(entries) - 1, k, 1, 1) for k in range(count))
            coordinates = [program.reshaped(column, entries[:-1]) for column in columns]
        rows = self._in_shape(self.stored(table), table, (dims.fresh(), *shape[len(coordinates) :]))
        return program.gather(rows, self._row_number(coordinates, shape))

    def _row_number(self, coordinates: Sequence[int], shape: dims.Shape) -> int:
        """It is out of range if any coordinate is."""
        program, apply = self.program, self.program.apply

        def integer(number: int) -> int:
            return program.scalar(DataType.INT64, number)

        row = apply("min", apply("max", coordinates[0], integer(-_FARTHEST)), integer(_FARTHEST))
        fits = program.scalar(DataType.BOOL, 1)
        for coordinate, size in zip(coordinates[1:], shape[1:], strict=False):
            if not isinstance(size, int):
                raise Declined("it gathers by several coordinates, along axes of unknown sizes")
            is_inside = (
                apply("ge", coordinate, integer(-size)),
                apply("lt", coordinate, integer(size)),
            )
            fits = apply("logical_and", fits, apply("logical_and", *is_inside))
            row = apply(
                "add", apply("mul", row, integer(size)), apply("mod", coordinate, integer(size))
            )
        return program.select(fits, row, integer(np.iinfo(np.int64).max), "auto")
