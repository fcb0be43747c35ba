"""Spells elementwise nodes as a program's instructions."""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, operands, optional_input
from ortweld.rewriter.analysis.opcodes import REDUCTIONS, attribute_operands, opcode_of
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.lowering.programs import Program
from ortweld.rewriter.narrow_types import FLOATS, STORAGE, is_float8, wide


class Lowering:
    """Values made by nodes `inside` are computed; all others are inputs or constants."""

    def __init__(self, editor: Editor, inside: Container[ir.Node]) -> None:
        self.program = Program()
        self.facts = editor.facts
        self.fast_math = editor.options.fast_math
        self.strategy = editor.options.strategy
        self._editor = editor
        self._inside = inside
        self._numbers: dict[ir.Value, int] = {}

    def stored(self, value: ir.Value) -> int:
        """The value in its own type."""
        return self.program.cast(self.lower(value), self.facts[value].dtype)

    def widened(self, value: ir.Value) -> int:
        return self.program.cast(self.lower(value), wide(self.facts[value].dtype))

    def kept_type(self, dtype: DataType) -> DataType:
        """The type that a node's result has until the next node reads it."""
        skips_rounding = self.fast_math and dtype in STORAGE
        keeps_wide = dtype == DataType.FLOAT16 and self._editor.target.widens_float16
        return DataType.FLOAT if keeps_wide or skips_rounding else dtype

    def lower(self, value: ir.Value) -> int:
        pending = [value]
        while pending:
            top = pending.pop()
            if top in self._numbers:
                continue
            if missing := [each for each in self._needs(top) if each not in self._numbers]:
                pending += (top, *reversed(missing))
            else:
                self._numbers[top] = self._lower_alone(top)
        return self._numbers[value]

    def lower_node(self, node: ir.Node) -> None:
        """An If's definition has all of its nodes, so even what no result needs is an input."""
        for value in node.outputs:
            self.lower(value)
        for value in graphs.outer_reads([node]):
            if self.facts[value].constant is None:
                self.lower(value)

    def _maker(self, value: ir.Value) -> ir.Node | None:
        node = value.producer()
        return node if node in self._inside and self.facts[value].constant is None else None

    def _needs(self, value: ir.Value) -> Iterable[ir.Value]:
        """What has to be lowered first. Constants can be lowered at any time."""
        node = self._maker(value)
        if node is None:
            return ()
        if node.op_type == "If":
            return _if_operands(node, value)
        return [each for each in operands(node) if self.facts[each].constant is None]

    def _lower_alone(self, value: ir.Value) -> int:
        fact, node = self.facts[value], self._maker(value)
        if node is not None:
            return spell(self, node, value)
        if (scalar := fact.scalar) is None:
            return self.program.input_for(value, fact.dtype)
        number = self.program.scalar(fact.dtype, scalar)
        return self.program.at_rank(number, fact.rank) if fact.rank else number


Spelling = Callable[[Lowering, ir.Node, ir.Value], int]


def spell(lowering: Lowering, node: ir.Node, result: ir.Value) -> int:
    return _SPELLINGS.get(node.op_type, _opcode)(lowering, node, result)


def _arithmetic(compute: Callable[[Lowering, ir.Node], int]) -> Spelling:
    """For a node that computes in the wide type and then rounds."""

    def rounded(lowering: Lowering, node: ir.Node, result: ir.Value) -> int:
        kept = lowering.kept_type(lowering.facts[result].dtype)
        return lowering.program.cast(compute(lowering, node), kept)

    return rounded


def _if_operands(node: ir.Node, result: ir.Value) -> list[ir.Value]:
    position = node.outputs.index(result)
    return [operands(node)[0], *(branch.outputs[position] for branch in graphs.branches(node))]


def _choice(lowering: Lowering, values: Sequence[ir.Value]) -> list[int]:
    """A condition, and two sides of one type."""
    program, (condition, *sides) = lowering.program, map(lowering.lower, values)
    if program.type_of(sides[0]) != program.type_of(sides[1]):
        sides = [lowering.widened(value) for value in values[1:]]
    return [condition, *sides]


def _where(lowering: Lowering, node: ir.Node, result: ir.Value) -> int:
    condition, a, b = _choice(lowering, operands(node))
    # All elements agree on a one-element condition, so a vote skips a whole side.
    strategy = "vote" if lowering.facts[node.inputs[0]].is_single else lowering.strategy
    return lowering.program.select(condition, a, b, strategy)


def _if(lowering: Lowering, node: ir.Node, result: ir.Value) -> int:
    return lowering.program.condition(*_choice(lowering, _if_operands(node, result)))


def _view(lowering: Lowering, node: ir.Node, result: ir.Value) -> int:
    number, rank = lowering.lower(operands(node)[0]), lowering.facts[result].rank
    if node.op_type == "Identity":
        return number
    assert rank is not None
    return lowering.program.at_rank(number, rank)


def _cast(lowering: Lowering, node: ir.Node, result: ir.Value) -> int:
    dtype = lowering.facts[result].dtype
    if lowering.fast_math and dtype == DataType.BFLOAT16:
        dtype = DataType.FLOAT
    saturate = is_float8(dtype) and bool(attribute(node, "saturate", 1))
    return lowering.program.cast(lowering.lower(operands(node)[0]), dtype, saturate)


@_arithmetic
def _reduction(lowering: Lowering, node: ir.Node) -> int:
    program, x = lowering.program, lowering.widened(operands(node)[0])
    total = program.reduce_all(x, REDUCTIONS[node.op_type])
    rank = lowering.facts[node.outputs[0]].rank
    return program.at_rank(total, rank) if rank else total


@_arithmetic
def _opcode(lowering: Lowering, node: ir.Node) -> int:
    program, opcode = lowering.program, opcode_of(node)
    assert opcode is not None
    numbers = [lowering.widened(value) for value in operands(node)]
    dtype = program.type_of(numbers[0])
    settings = [program.scalar(dtype, number) for number in attribute_operands(node, opcode)]
    return program.apply(opcode.name, *numbers, *settings)


def _folded(lowering: Lowering, node: ir.Node, opcode: str) -> int:
    numbers = [lowering.widened(value) for value in operands(node)]
    return reduce(partial(lowering.program.apply, opcode), numbers)


@_arithmetic
def _mean(lowering: Lowering, node: ir.Node) -> int:
    program, total = lowering.program, _folded(lowering, node, "add")
    return program.apply("div", total, program.scalar(program.type_of(total), len(node.inputs)))


@_arithmetic
def _pow(lowering: Lowering, node: ir.Node) -> int:
    program, (base, exponent) = lowering.program, operands(node)
    x, fact = lowering.widened(base), lowering.facts[exponent]
    dtype = program.type_of(x)
    if fact.rank == 0 and (scalar := fact.scalar) is not None:
        # The gradient of a square has an exponent of 1.
        if scalar in (1, 2, 3):
            return reduce(partial(program.apply, "mul"), [x] * int(scalar))
        if dtype in FLOATS and float(np.float32(scalar)) == float(scalar):
            return program.apply("pow", x, program.scalar(dtype, scalar))
    if wide(fact.dtype) != dtype:
        dtype = DataType.DOUBLE if {dtype, fact.dtype} & FLOATS else DataType.INT64
    y = lowering.widened(exponent)
    return program.apply("pow", program.cast(x, dtype), program.cast(y, dtype))


@_arithmetic
def _clip(lowering: Lowering, node: ir.Node) -> int:
    program, source = lowering.program, operands(node)[0]
    x, own_type = lowering.widened(source), lowering.kept_type(lowering.facts[source].dtype)
    # A bound that is left out is the type's last finite number, so it still clips an infinity.
    largest = float(own_type.max) if own_type in FLOATS else None
    for position, name, opcode, sign in ((1, "min", "max", -1), (2, "max", "min", 1)):
        if (given := optional_input(node, position)) is not None:
            bound = lowering.widened(given)
            if lowering.facts[given].rank != 0:
                bound = program.at_rank(bound, 0)
        elif largest is not None:  # before opset 11, bounds are attributes
            bound = program.scalar(program.type_of(x), attribute(node, name, sign * largest))
        else:
            continue
        x = program.apply(opcode, x, bound)
    return x


_SPELLINGS: dict[str, Spelling] = {
    **dict.fromkeys((*VIEW_OPS, "Gather"), _view),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **{
        op: _arithmetic(partial(_folded, opcode=opcode))
        for op, opcode in {"Sum": "add", "Max": "max", "Min": "min", "PRelu": "leaky_relu"}.items()
    },
    "Where": _where,
    "If": _if,
    "Cast": _cast,
    "Mean": _mean,
    "Pow": _pow,
    "Clip": _clip,
}
