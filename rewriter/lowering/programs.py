"""Writes elementwise nodes as a program. docs/programs.md gives the format."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from ortweld import _native
from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, branches, operands, optional_input
from ortweld.rewriter.lowering.opcodes import OPCODES, REDUCTIONS, attribute_operands, opcode_of
from ortweld.rewriter.lowering.strategies import choose_strategy
from ortweld.rewriter.narrow_types import FLOATS, is_float8, wide
from ortweld.rewriter.options import Options

HEADER = f"ortweld {_native.PROGRAM_VERSION}"


@dataclass(frozen=True)
class Instruction:
    name: str
    dtype: DataType
    operands: tuple[int, ...] = ()
    suffix: str = ""


class ProgramBuilder:
    """Values made by nodes `inside` are computed; all others are inputs or constants."""

    def __init__(self, facts: Facts, options: Options, inside: Container[ir.Node]) -> None:
        self.inputs: dict[Hashable, int] = {}
        self._facts = facts
        self._options = options
        self._inside = inside
        self._instructions: list[Instruction] = []
        self._known: dict[Instruction | ir.Value, int] = {}

    def text(self, results: Sequence[ir.Value]) -> str:
        """The program for these results. Raises ProgramError if it is too large."""
        outputs = [self.lower(result) for result in results]
        lines = [HEADER]
        for number, step in enumerate(self._instructions):
            suffix = step.suffix
            if step.name == "select" and not suffix:
                suffix = self._strategy(number, outputs)
            words = [step.name, TYPE_NAMES[step.dtype], *(f"%{k}" for k in step.operands), suffix]
            lines.append(f"%{number} = {' '.join(words).rstrip()}")
        text = "\n".join([*lines, "output " + " ".join(f"%{k}" for k in outputs)])
        _native.validate_program(text)
        return text

    def lower(self, value: ir.Value) -> int:
        if value not in self._known:
            fact, node = self._facts[value], value.producer()
            if fact.scalar is not None:
                number = self.constant(fact.dtype, fact.scalar)
                self._known[value] = self._at_rank(number, fact.rank) if fact.rank else number
            elif node is not None and node in self._inside and fact.constant is None:
                self._known[value] = self._lower_node(node, value)
            else:
                self._known[value] = self.input(value, fact.dtype)
        return self._known[value]

    def input(self, key: Hashable, dtype: DataType) -> int:
        if key not in self.inputs:
            self.inputs[key] = len(self._instructions)
            self._instructions.append(Instruction("input", dtype))
        return self.inputs[key]

    def constant(self, dtype: DataType, number: Any) -> int:
        literal = repr(float(number)) if dtype in FLOATS else str(int(number))
        return self._emit("const", dtype, suffix=literal)

    def cast(self, operand: int, dtype: DataType, saturate: bool = False) -> int:
        if self._instructions[operand].dtype == dtype and not saturate:
            return operand
        return self._emit("cast", dtype, operand, suffix="saturate" if saturate else "")

    def apply(self, name: str, *numbers: int) -> int:
        dtype = DataType.BOOL if OPCODES[name].gives_bool else self._instructions[numbers[0]].dtype
        return self._emit(name, dtype, *numbers)

    def widened(self, value: ir.Value) -> int:
        return self.cast(self.lower(value), wide(self._facts[value].dtype))

    def _emit(self, name: str, dtype: DataType, *numbers: int, suffix: str = "") -> int:
        instruction = Instruction(name, dtype, numbers, suffix)
        if instruction not in self._known:
            self._known[instruction] = len(self._instructions)
            self._instructions.append(instruction)
        return self._known[instruction]

    def _at_rank(self, operand: int, rank: int | None) -> int:
        return self._emit("scalar", self._instructions[operand].dtype, operand, suffix=str(rank))

    def _lower_node(self, node: ir.Node, result: ir.Value) -> int:
        op, inputs, fact = node.op_type, operands(node), self._facts[result]
        if op == "Identity":
            return self.lower(inputs[0])
        if op in VIEW_OPS:
            return self._at_rank(self.lower(inputs[0]), fact.rank)
        if op == "Cast":
            saturate = is_float8(fact.dtype) and bool(attribute(node, "saturate", 1))
            return self.cast(self.lower(inputs[0]), fact.dtype, saturate)
        if op == "Where":
            # All elements agree on a one-element condition, so a vote skips a whole side.
            suffix = "vote" if self._facts[inputs[0]].is_single else ""
            return self._emit("select", fact.dtype, *map(self.lower, inputs), suffix=suffix)
        if op == "If":
            sides = (branch.outputs[node.outputs.index(result)] for branch in branches(node))
            return self._emit("if", fact.dtype, *map(self.lower, (inputs[0], *sides)))
        if op in REDUCTIONS:
            total = self._emit(
                "reduce", wide(fact.dtype), self.widened(inputs[0]), suffix=REDUCTIONS[op]
            )
            return self.cast(self._at_rank(total, fact.rank) if fact.rank else total, fact.dtype)
        return self.cast(self._lower_arithmetic(node), fact.dtype)

    def _lower_arithmetic(self, node: ir.Node) -> int:
        op, inputs = node.op_type, operands(node)
        dtype = wide(self._facts[inputs[0]].dtype)
        if op == "Pow":
            return self._lower_pow(*inputs)
        if op == "Clip":
            return self._lower_clip(node, dtype)
        numbers = [self.widened(value) for value in inputs]
        if op in ("Sum", "Mean", "Max", "Min"):
            total = reduce(
                partial(self.apply, op.lower() if op in ("Max", "Min") else "add"), numbers
            )
            return (
                self.apply("div", total, self.constant(dtype, len(inputs)))
                if op == "Mean"
                else total
            )
        if op == "PRelu":
            return self.apply("leaky_relu", *numbers)
        opcode = opcode_of(node)
        assert opcode is not None
        settings = [self.constant(dtype, number) for number in attribute_operands(node, opcode)]
        return self.apply(opcode.name, *numbers, *settings)

    def _lower_pow(self, base: ir.Value, exponent: ir.Value) -> int:
        x, fact = self.widened(base), self._facts[exponent]
        dtype = self._instructions[x].dtype
        if fact.rank == 0 and fact.scalar is not None:
            if fact.scalar in (2, 3):
                return reduce(partial(self.apply, "mul"), [x] * int(fact.scalar))
            if dtype in FLOATS and float(np.float32(fact.scalar)) == float(fact.scalar):
                return self.apply("pow", x, self.constant(dtype, fact.scalar))
        if wide(fact.dtype) != dtype:
            dtype = DataType.DOUBLE if {dtype, fact.dtype} & FLOATS else DataType.INT64
        return self.apply("pow", self.cast(x, dtype), self.cast(self.widened(exponent), dtype))

    def _lower_clip(self, node: ir.Node, dtype: DataType) -> int:
        x = self.widened(operands(node)[0])
        for position, bound_name, opcode in ((1, "min", "max"), (2, "max", "min")):
            if (bound := optional_input(node, position)) is not None:
                x = self.apply(opcode, x, self.widened(bound))
            elif bound_name in node.attributes:  # before opset 11
                x = self.apply(opcode, x, self.constant(dtype, attribute(node, bound_name)))
        return x

    def _strategy(self, select: int, outputs: Sequence[int]) -> str:
        if self._options.strategy != "auto":
            return self._options.strategy
        everything = self._cost(outputs)
        costs = (everything - self._cost(outputs, skipping=(select, side)) for side in (1, 2))
        return choose_strategy(self._options.target, sum(costs))

    def _cost(self, outputs: Iterable[int], skipping: tuple[int, int] | None = None) -> int:
        """The cost of all that the outputs need, but for one operand of one instruction."""
        needed, total = set(outputs), 0
        for number in reversed(range(len(self._instructions))):
            if number in needed:
                step = self._instructions[number]
                needed.update(x for k, x in enumerate(step.operands) if (number, k) != skipping)
                total += OPCODES[step.name].cost if step.name in OPCODES else bool(step.operands)
        return total
