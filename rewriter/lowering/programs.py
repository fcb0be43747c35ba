"""Builds a program's instructions and text. docs/programs.md gives the format."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_ir import DataType

from ortweld import _native
from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.lowering.opcodes import OPCODES
from ortweld.rewriter.narrow_types import FLOATS

HEADER = f"ortweld {_native.PROGRAM_VERSION}"


@dataclass(frozen=True, slots=True)
class Instruction:
    name: str
    dtype: DataType
    operands: tuple[int, ...] = ()
    suffix: str = ""
    row: tuple[int, ...] = ()
    """Its shape, in a row program."""


class Program:
    """Each method gives its instruction's number. An equal instruction is made once."""

    def __init__(self) -> None:
        self.inputs: dict[Hashable, int] = {}
        self.instructions: list[Instruction] = []
        self.reductions = 0
        self._known: dict[Instruction, int] = {}

    def type_of(self, number: int) -> DataType:
        return self.instructions[number].dtype

    def input(self, key: Hashable, dtype: DataType) -> int:
        if key not in self.inputs:
            self.inputs[key] = len(self.instructions)
            self.instructions.append(Instruction("input", dtype))
        return self.inputs[key]

    def constant(self, dtype: DataType, number: Any) -> int:
        literal = repr(float(number)) if dtype in FLOATS else str(int(number))
        return self.emit("const", dtype, suffix=literal)

    def cast(self, operand: int, dtype: DataType, saturate: bool = False) -> int:
        if self.type_of(operand) == dtype and not saturate:
            return operand
        return self.emit("cast", dtype, operand, suffix="saturate" if saturate else "")

    def apply(self, name: str, *numbers: int) -> int:
        dtype = DataType.BOOL if OPCODES[name].gives_bool else self.type_of(numbers[0])
        return self.emit(name, dtype, *numbers)

    def at_rank(self, operand: int, rank: int) -> int:
        return self.emit("scalar", self.type_of(operand), operand, suffix=str(rank))

    def emit(self, name: str, dtype: DataType, *numbers: int, suffix: str = "") -> int:
        return self._number(Instruction(name, dtype, numbers, suffix))

    def _number(self, instruction: Instruction) -> int:
        number = self._known.setdefault(instruction, len(self.instructions))
        if number == len(self.instructions):
            self.instructions.append(instruction)
            if instruction.name == "reduce":
                self.reductions += 1
        return number

    def excess(self) -> str | None:
        """Which limit it is over, with room left to convert each output."""
        limits = (
            (
                len(self.instructions),
                _native.MAX_INSTRUCTIONS - _native.MAX_OUTPUTS,
                "instructions",
            ),
            (len(self.inputs), _native.MAX_INPUTS, "inputs"),
            (self.reductions, _native.MAX_REDUCTIONS, "reductions"),
        )
        return next((f"more than {most} {what}" for n, most, what in limits if n > most), None)

    def text(self, outputs: Sequence[int], strategies: Sequence[tuple[int, str]]) -> str:
        """A select gets the first strategy whose least cost its two sides reach."""
        lines = [HEADER]
        for number, step in enumerate(self.instructions):
            suffix = step.suffix
            if step.name == "select" and not suffix:
                cost = self._cost_of_sides(number, outputs) if len(strategies) > 1 else 0
                suffix = next(name for least, name in strategies if cost >= least)
            words = [step.name, TYPE_NAMES[step.dtype], *(f"%{k}" for k in step.operands), suffix]
            lines.append(f"%{number} = {' '.join(words).rstrip()}")
        return "\n".join([*lines, "output " + " ".join(f"%{k}" for k in outputs)])

    def _cost_of_sides(self, select: int, outputs: Sequence[int]) -> int:
        everything = self._cost(outputs)
        return sum(everything - self._cost(outputs, skipping=(select, side)) for side in (1, 2))

    def _cost(self, outputs: Iterable[int], skipping: tuple[int, int] | None = None) -> int:
        """The cost of all that the outputs need, but for one operand of one instruction."""
        needed, total = set(outputs), 0
        for number in reversed(range(len(self.instructions))):
            if number in needed:
                step = self.instructions[number]
                needed.update(x for k, x in enumerate(step.operands) if (number, k) != skipping)
                if step.operands:
                    total += OPCODES[step.name].cost if step.name in OPCODES else 1
        return total
