"""Builds a row program's instructions, stores and inputs. docs/programs.md gives the format."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis.row_scatters import Operand
from ortweld.rewriter.analysis.rowwise import Row
from ortweld.rewriter.lowering.programs import HEADER, Instruction, Program


@dataclass(frozen=True)
class Transposed:
    matrix: ir.Value


Input: TypeAlias = Operand | Transposed


class Operands:
    """Numbers tensors as they come. Equal arrays get one number."""

    def __init__(self) -> None:
        self.tensors: list[Input] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, tensor: Input) -> int:
        key: Hashable = (
            (tensor.dtype.name, tensor.shape, tensor.tobytes())
            if isinstance(tensor, np.ndarray)
            else tensor
        )
        if key not in self._numbers:
            self._numbers[key] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[key]


class RowProgram(Program):
    def __init__(self) -> None:
        super().__init__()
        self.tensors, self.shapes = Operands(), Operands()
        self.stores: list[str] = []

    def row_of(self, number: int) -> Row:
        return self.instructions[number].row

    def emit(self, name: str, dtype: DataType, *numbers: int, suffix: str = "") -> int:
        row = np.broadcast_shapes(*map(self.row_of, numbers))
        return self.shaped(name, dtype, row, *numbers, suffix=suffix)

    def shaped(self, name: str, dtype: DataType, row: Row, *numbers: int, suffix: str = "") -> int:
        return self._number(Instruction(name, dtype, numbers, suffix, row))

    def rearranged(self, name: str, operand: int, row: Row, suffix: str = "") -> int:
        return self.shaped(name, self.type_of(operand), row, operand, suffix=suffix)

    def view(self, operand: int, row: Row) -> int:
        return operand if self.row_of(operand) == row else self.rearranged("view", operand, row)

    def at_rank(self, operand: int, rank: int) -> int:
        return self.view(operand, ())

    def resized(self, name: str, operand: int, axis: int, size: int, suffix: str) -> int:
        row = self.row_of(operand)
        return self.rearranged(name, operand, (*row[:axis], size, *row[axis + 1 :]), suffix)

    def fold(self, operand: int, how: str, axis: int) -> int:
        return self.resized("fold", operand, axis, 1, f"{how} {axis}")

    def row_text(self) -> str:
        lines = [HEADER]
        for number, step in enumerate(self.instructions):
            sizes = f"[{','.join(map(str, step.row))}]" if step.row else ""
            words = [step.name, TYPE_NAMES[step.dtype] + sizes, *(f"%{k}" for k in step.operands)]
            lines.append(f"%{number} = {' '.join(words)} {step.suffix}".rstrip())
        return "\n".join(lines + self.stores)
