"""Spells a region's gathers, reductions, rearrangements and scatters in the tensor IR."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir import DataType

from ortweld import _native
from ortweld.rewriter.analysis import dims, indexing, rowwise
from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.graphs import attribute, operands
from ortweld.rewriter.analysis.inner_axes import InnerIndex
from ortweld.rewriter.analysis.means import Mean
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.products import Product, as_product
from ortweld.rewriter.analysis.row_scatters import Operand, Reach, RowScatter, filled_updates
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.fusion.steps import Region, Step
from ortweld.rewriter.lowering.elementwise import Lowering, spell
from ortweld.rewriter.lowering.grouped_products import lower_grouped


@dataclass(frozen=True)
class NewConstant:
    """An array that is not in the graph yet. Equal arrays are one input."""

    array: NDArray[Any] = field(compare=False)
    contents: Hashable

    @staticmethod
    def of(array: NDArray[Any]) -> NewConstant:
        return NewConstant(array, (array.dtype.name, array.shape, array.tobytes()))


@dataclass(frozen=True)
class Transposed:
    matrix: ir.Value


@dataclass(frozen=True, eq=False)
class StretchedIndex:
    """A scatter's index, which the graph first expands to a length that no operand has."""

    scatter: RowScatter


Input: TypeAlias = ir.Value | NewConstant | Transposed | StretchedIndex


class RowLowering(Lowering):
    def __init__(self, editor: Editor, region: Region) -> None:
        super().__init__(editor, region.steps)
        self.shapes: dict[dims.Shape, list[Operand]] = {}
        """The tensors that hold each shape that the program reads on the host, in its order."""
        self._sizes: dict[dims.Shape, int] = {}
        self._region = region

    def _scatter(self, step: Step, scatter: RowScatter) -> int:
        program = self.program
        fill = filled_updates(self.facts, scatter)
        if fill is None:
            updates = self.stored(scatter.updates) if step.sources else self._input(scatter.updates)
        else:
            updates = program.at_rank(self._input(fill), 0)
        if scatter.inner:
            updates = program.claimed(updates, self.facts[scatter.updates].shape or ())
        numbers = [self._start(scatter.data), updates, self._destinations(scatter)]
        if scatter.reset is not None:
            numbers.append(self._input(scatter.reset[1]))
        axis = scatter.inner.axis if scatter.inner else 0
        return program.scatter(numbers, self._mode(scatter, step.mean), axis)

    def _mode(self, scatter: RowScatter, mean: Mean | None) -> _native.ScatterMode:
        return _native.ScatterMode(
            scatter.reduction,
            broadcasts_index=scatter.reach is Reach.UPDATES,
            divides=mean is not None,
            counts_index=mean is not None and mean.counts_indices,
            reset=scatter.reset and scatter.reset[0],
        )

    def _input(self, tensor: Operand) -> int:
        if isinstance(tensor, np.ndarray):
            dtype = DataType.from_numpy(tensor.dtype)
            return self.program.input_for(NewConstant.of(tensor), dtype, tensor.shape)
        fact = self.facts[tensor]
        return self.program.input_for(tensor, fact.dtype, fact.shape)

    def _index(self, index: Operand) -> int:
        part = None if isinstance(index, np.ndarray) else rowwise.as_part(self.facts, index)
        if part is None:
            return self.program.flattened(self._input(index))
        pairs, entry, _ = part
        return self.program.flattened(self.program.slice(self._input(pairs), 0, entry, 1, 1))

    def _inner_index(self, inner: InnerIndex) -> int:
        index = self.program.reshaped(self._input(inner.source), inner.shape)
        return self.program.stretched(index, inner.stretched)

    def _destinations(self, scatter: RowScatter) -> int:
        if scatter.inner:
            return self._inner_index(scatter.inner)
        if scatter.reach is not Reach.OTHER_SIZE:
            return self._index(scatter.index)
        dtype = self.facts[operands(scatter.node)[1]].dtype
        return self.program.input_for(StretchedIndex(scatter), dtype, (scatter.positions,))

    def _start(self, data: ir.Value) -> int:
        start = indexing.as_broadcast(self.facts, data)
        if start.shape is None:
            return self._input(data)
        shape = self._entries(start.shape)
        if shape not in self._sizes:
            self._sizes[shape] = self.program.host_sizes(shape)
        self.shapes.setdefault(shape, []).append(start.shape)
        return self.program.broadcast_with(self._input(start.source), self._sizes[shape])

    def _entries(self, shape: Operand) -> dims.Shape:
        fact = (
            Fact.of_tensor(ir.tensor(shape)) if isinstance(shape, np.ndarray) else self.facts[shape]
        )
        if fact.contents is not None:
            return fact.contents
        if fact.short_length is None:
            raise Declined("the rank of a scatter's result is unknown")
        return tuple(dims.fresh() for _ in range(fact.short_length))

    def _maker(self, value: ir.Value) -> ir.Node | None:
        step = self._region.maker(value)
        return None if step is None else step.node

    def _needs(self, value: ir.Value) -> Iterable[ir.Value]:
        step = self._region.maker(value)
        return () if step is None else step.sources

    def _lower_alone(self, value: ir.Value) -> int:
        step = self._region.maker(value)
        if step is None:
            return self._lower_leaf(value)
        if step.gather:
            return self._gather(step, *step.gather)
        if step.scatter:
            return self._scatter(step, step.scatter)
        node = step.node
        if step.spelling:
            return step.spelling(self, node, value)
        if step.grouped:
            result = lower_grouped(self, step.grouped)
        elif product := as_product(self.facts, node):
            result = self._multiplied(product)
        elif node.op_type in rowwise.NORMS:
            result = self._normalized(node, node.outputs.index(value))
        elif self._subtracts_its_mean(node):
            result = self._centred(operands(node)[0])
        elif node.op_type in (*rowwise.REDUCERS, "Softmax"):
            result = self._reduced(node)
        elif is_elementwise(self.facts, node):
            return spell(self, node, value)
        else:
            return self._moved(step, value)
        return self.program.cast(result, self.kept_type(self.facts[value].dtype))

    def _gather(self, step: Step, table: ir.Value, index: ir.Value) -> int:
        if step.inner:
            tensor = self._input(table)
            return self.program.gather(tensor, self._inner_index(step.inner), step.inner.axis)
        if step.scatter is None:
            return self.program.gather(self._input(table), self._index(index))
        # What the graph does to the scatter's result is done to the gathered rows.
        scatter = step.scatter
        rows = self.program.gather(self._scatter(step, scatter), self._index(scatter.index))
        self._numbers[scatter.node.outputs[0]] = rows
        return self.lower(table)

    def _lower_leaf(self, value: ir.Value) -> int:
        fact = self.facts[value]
        if fact.scalar is not None:
            return super()._lower_alone(value)
        if fact.shape is None and fact.nominal_shape is not None:
            return self.program.reshaped(self._input(value), fact.nominal_shape)
        return self._input(value)

    def _multiplied(self, product: Product) -> int:
        program, dtype = self.program, self.facts[product.matrix].dtype
        # The bf16 instructions need rounded factors, with `fast_math` too.
        rows = self.stored(product.rows) if dtype == DataType.BFLOAT16 else self.lower(product.rows)
        key = Transposed(product.matrix) if product.is_transposed else product.matrix
        result = program.dot(rows, program.input_for(key, dtype, (product.depth, product.width)))
        if product.bias is None:
            return result
        return program.apply("add", result, self.widened(product.bias))

    def _last_axis(self, value: ir.Value) -> int:
        return len(self.facts[value].shape or ()) - 1

    def _normalized(self, node: ir.Node, output: int) -> int:
        """A LayerNormalization may also give its mean and its inverse deviation."""
        program, apply = self.program, self.program.apply
        source = operands(node)[0]
        if output == 1:
            return self._mean(source)
        x, scale, *others = map(self.widened, operands(node))
        if node.op_type == "BatchNormalization":
            x = apply("sub", x, others[1])
            variance = others[2]
        else:
            if node.op_type == "LayerNormalization":
                x = self._centred(source)
            variance = program.reduce(apply("mul", x, x), "mean", self._last_axis(source))
        epsilon = program.scalar(program.type_of(x), attribute(node, "epsilon", 1e-5))
        inverse = apply("reciprocal", apply("sqrt", apply("add", variance, epsilon)))
        if output == 2:
            return inverse
        if node.op_type == "BatchNormalization":  # as on stock, where a small scale saves a mask
            scaled = apply("mul", x, apply("mul", inverse, scale))
        else:
            scaled = apply("mul", apply("mul", x, inverse), scale)
        return apply("add", scaled, others[0]) if others else scaled

    def _subtracts_its_mean(self, node: ir.Node) -> bool:
        """Whether it opens a spelled-out float32 norm, which stock makes a LayerNormalization."""
        mean = self._maker(operands(node)[1]) if node.op_type == "Sub" else None
        if mean is None or mean.op_type != "ReduceMean" or mean.inputs[0] is not node.inputs[0]:
            return False
        if self.facts[mean.outputs[0]].dtype != DataType.FLOAT:
            return False
        is_last = rowwise.reduced_axes(self.facts, mean) == [self._last_axis(node.outputs[0])]
        return is_last and bool(attribute(mean, "keepdims", 1))

    def _centred(self, value: ir.Value) -> int:
        return self.program.apply("sub", self.widened(value), self._mean(value))

    def _mean(self, value: ir.Value) -> int:
        """As on stock, a masked row becomes 0: its mean neither overflows nor is off by a bit."""
        program, x = self.program, self.widened(value)
        mean = program.reduce(program.cast(x, DataType.DOUBLE), "mean", self._last_axis(value))
        return program.cast(mean, program.type_of(x))

    def _reduced(self, node: ir.Node) -> int:
        program, source = self.program, operands(node)[0]
        x = self.widened(source)
        if node.op_type == "Softmax":
            last = self._last_axis(source)
            weights = program.apply("exp", program.apply("sub", x, program.reduce(x, "max", last)))
            return program.apply("div", weights, program.reduce(weights, "sum", last))
        if node.op_type == "ReduceL1":
            x = program.apply("abs", x)
        elif node.op_type in ("ReduceL2", "ReduceSumSquare"):
            x = program.apply("mul", x, x)
        axes = self._reduced_axes(node)
        for axis in axes:
            x = program.reduce(x, rowwise.REDUCERS[node.op_type], axis)
        if node.op_type == "ReduceL2":
            x = program.apply("sqrt", x)
        if attribute(node, "keepdims", 1):
            return x
        shape = self.facts[source].shape or ()
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return self._shaped_like(x, kept, node.outputs[0])

    def _reduced_axes(self, node: ir.Node) -> list[int]:
        return rowwise.reduced_axes(self.facts, node)

    def _shaped_like(self, number: int, shape: dims.Shape, value: ir.Value) -> int:
        """A claim first names the sizes of `shape` that come of a broadcast."""
        named = self.program.claimed(number, shape)
        return self.program.reshaped(named, self.facts[value].shape or ())

    def _padded(self, node: ir.Node, x: int) -> int:
        program = self.program
        sizes = list(self.facts[node.inputs[0]].shape or ())
        zero = program.scalar(program.type_of(x), 0)
        x = program.claimed(x, tuple(sizes))
        for axis, pads in rowwise.zero_pads(self.facts, node).items():
            before, after = (
                [program.stretched(zero, (*sizes[:axis], count, *sizes[axis + 1 :]))]
                if count
                else []
                for count in pads
            )
            x = program.concat([*before, x, *after], axis)
            sizes[axis] = dims.add(sizes[axis], sum(pads))
        return x

    def _moved(self, step: Step, result: ir.Value) -> int:
        program, node = self.program, step.node
        shape = self.facts[result].shape or ()
        if node.op_type == "Concat":
            pieces = [self.stored(value) for value in step.sources]
            return program.concat(pieces, attribute(node, "axis") % len(shape))
        x = self.lower(step.sources[0])
        if node.op_type == "Pad":
            return self._padded(node, self.stored(step.sources[0]))
        if node.op_type == "Expand":
            return program.expanded(x, [size if isinstance(size, int) else 1 for size in shape[1:]])
        if node.op_type == "Transpose":
            return program.transpose(x, list(attribute(node, "perm")))
        if terms := step.term_list:
            pieces = [program.slice(x, terms.axis, entry, 1, 1) for entry in terms.entries]
            return program.concat(pieces, terms.axis)
        sizes = list(self.facts[step.sources[0]].shape or ())
        if node.op_type in rowwise.CUTS:
            for axis, kept in rowwise.cuts(self.facts, node, result).items():
                x = program.slice(x, axis, kept.start, len(kept), kept.step if len(kept) > 1 else 1)
                sizes[axis] = len(kept)
        # A Gather of one entry may drop its axis.
        return x if tuple(sizes) == shape else self._shaped_like(x, tuple(sizes), result)
