"""Names each element of a row by the instruction that computes it, and its place there.

An array of such names describes a value without computing it, so NumPy can slice, transpose and
join it for nothing. Instructions are written only when arithmetic asks for some elements.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.lowering.programs import Program

Names: TypeAlias = NDArray[np.int64]
_PLACES = 1 << 20
MAX_INTERLEAVED = 16
_MAX_PIECES = 256


def sources_of(names: Names) -> Names:
    """The instruction of each."""
    return names // _PLACES


class Vectors:
    """Its instructions have the shape [rows, width]."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._widths: dict[int, int] = {}

    def names(self, number: int, width: int) -> Names:
        self._widths[number] = width
        return number * _PLACES + np.arange(width)

    def operand(self, names: Names) -> tuple[int, int]:
        """An instruction and its width, which is 1 if all the elements are the same."""
        needed = names[:1] if (names == names[0]).all() else names
        return self.joined(needed), len(needed)

    def joined(self, names: Names, may_interleave: bool = True) -> int:
        """An instruction with just these elements."""
        program, pieces = self._program, []
        while len(names):
            periods = range(1, MAX_INTERLEAVED + 1 if may_interleave else 2)
            period = max(periods, key=lambda period: _covered(names, period))
            count = _covered(names, period)
            if period == 1:
                pieces.append(self._run(names[:count]))
            else:
                lines = names[:count].reshape(-1, period).T
                apart = program.as_rows(self.joined(lines.ravel(), False), lines.shape)
                pieces.append(program.as_rows(program.transpose(apart, [0, 2, 1]), [count]))
            names = names[count:]
            require(
                len(pieces) <= _MAX_PIECES, "its rows would be put together from too many parts"
            )
        return program.concat(pieces, 1) if len(pieces) > 1 else pieces[0]

    def _run(self, names: Names) -> int:
        """The elements are of one instruction, at equal distances."""
        program, count = self._program, len(names)
        number, first = divmod(int(names[0]), _PLACES)
        step = int(names[1] - names[0]) if count > 1 else 1
        if step == 0:
            return program.expanded(self._run(names[:1]), [count])
        if count == self._widths[number]:
            return number
        return program.slice(number, 1, first, count, step)


def _covered(names: Names, period: int) -> int:
    """How many of the first names are so many interleaved runs."""
    steps = names[period:] - names[:-period]
    if len(steps) == 0 or not 0 <= steps[0] < _PLACES // 2:
        return 1
    equal = np.flatnonzero(np.append(steps != steps[0], True))[0]
    lines = int(equal) // period + 1
    # Two elements are a run by chance.
    return lines * period if lines > 2 or period == 1 else 1
