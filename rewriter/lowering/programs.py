"""Builds a program of the tensor IR, in the rewriter's terms. See docs/internals/programs.md."""

from collections.abc import Hashable, Sequence
from typing import Any

from onnx_ir import DataType

from ortweld import _native
from ortweld.rewriter.analysis import dims
from ortweld.rewriter.narrow_types import FLOATS

_UNKNOWN = _native.Size(None)


class Program(_native.Builder):
    """Each method gives its instruction's number. An equal instruction is made once."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[Hashable, int] = {}
        """By whatever stands for the tensor, in the order of the node's inputs."""
        self._reductions: set[int] = set()
        self._named: dict[dims.Dim, _native.Size] = {}

    def type_of(self, number: int) -> DataType:
        return DataType(self.dtype(number))

    def input_for(self, key: Hashable, dtype: DataType, shape: dims.Shape | None = None) -> int:
        if key not in self.inputs:
            sizes = None if shape is None else [self._declare(dim) for dim in shape]
            self.inputs[key] = self.input(dtype, sizes)
        return self.inputs[key]

    def host_sizes(self, shape: dims.Shape) -> int:
        """The next entries of the node's first input."""
        return self.sizes([self._declare(dim) for dim in shape])

    def declared(self, shape: dims.Shape) -> list[_native.Size]:
        """For the claim of an instruction that comes next, which gives new names their meaning."""
        return [self._declare(dim) for dim in shape]

    def scalar(self, dtype: DataType, number: Any) -> int:
        if dtype in FLOATS:
            return self.constant(dtype, float(number))
        return self.integer(dtype, int(number))

    def reshaped(self, operand: int, shape: dims.Shape) -> int:
        """All of the sizes but one must be numbers, or sizes that an input has."""
        return self.reshape(operand, [self._size(dim) for dim in shape])

    def claimed(self, operand: int, shape: dims.Shape) -> int:
        """The value itself, which gives names to those sizes of its shape that have none."""
        if all(isinstance(dim, int) or dim in self._named for dim in shape):
            return operand
        return self.claim(operand, [self._declare(dim) for dim in shape])

    def stretched(self, operand: int, shape: dims.Shape) -> int:
        """Broadcasts to sizes that are numbers or have names."""
        return self.broadcast(operand, [self._size(dim) for dim in shape])

    def as_rows(self, operand: int, row: Sequence[int]) -> int:
        return self.reshape(operand, [_UNKNOWN, *map(_native.Size, row)])

    def flattened(self, operand: int) -> int:
        return self.reshape(operand, [_UNKNOWN])

    def at_rank(self, operand: int, rank: int) -> int:
        """For a value of one element."""
        return self.reshaped(operand, (1,) * rank)

    def expanded(self, operand: int, row: Sequence[int]) -> int:
        """Broadcasts the last axes, whatever the ones before them are."""
        sizes = [_native.Size(size) for size in row]
        return self.broadcast_with(operand, self.broadcast(self.integer(DataType.BOOL, 0), sizes))

    def reduce_all(self, operand: int, how: str) -> int:
        number = self.reduce(operand, how, None)
        self._reductions.add(number)
        return number

    def excess(self) -> str | None:
        """Which limit of a flat kernel it is over, with room left to convert each output."""
        limits = (
            (len(self), _native.MAX_INSTRUCTIONS - _native.MAX_OUTPUTS, "instructions"),
            (len(self.inputs), _native.MAX_INPUTS, "inputs"),
            (len(self._reductions), _native.MAX_REDUCTIONS, "reductions"),
        )
        return next((f"more than {most} {what}" for n, most, what in limits if n > most), None)

    def _size(self, dim: dims.Dim) -> _native.Size:
        return _native.Size(dim) if isinstance(dim, int) else self._named.get(dim, _UNKNOWN)

    def _declare(self, dim: dims.Dim) -> _native.Size:
        """Sizes that are proven equal get one name. The model's own names prove nothing."""
        if not isinstance(dim, int) and dim not in self._named:
            (unknowns, factor), *others = dim.terms
            if len(unknowns) == 1 and factor > 1 and not others:
                self._named[dim] = _native.Size(factor) * self._declare(
                    dims.Polynomial.of(*unknowns)
                )
            else:
                self._named[dim] = self.size(f"s{len(self._named)}")
        return self._size(dim)
