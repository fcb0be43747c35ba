"""Builds a program's instructions and text. docs/programs.md gives the format."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_ir import DataType

from ortweld import _native
from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis.opcodes import OPCODES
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

    def text(self, outputs: Sequence[int], strategy: str) -> str:
        """The strategy is for the selects that have none."""
        lines = [HEADER]
        for number, step in enumerate(self.instructions):
            suffix = step.suffix or (strategy if step.name == "select" else "")
            words = [step.name, TYPE_NAMES[step.dtype], *(f"%{k}" for k in step.operands), suffix]
            lines.append(f"%{number} = {' '.join(words).rstrip()}")
        return "\n".join([*lines, "output " + " ".join(f"%{k}" for k in outputs)])
