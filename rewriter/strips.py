"""The layout in which large bf16 weights are stored for the CPU.

A matrix [K,N] becomes [N/16, K/2, 16, 2]: strips of 16 columns, with two rows to each cache line.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

COLUMNS = 16
UNIT = 32
"""Both sizes are multiples of this."""
TO_MATRIX, TO_TRANSPOSED = [1, 3, 0, 2], [0, 2, 1, 3]
"""After one of these Transposes, a Reshape gives [K,N] or [N,K]."""
# No file has such a name, so whatever does not expect it fails, and no model can hold it.
_MARKS = {False: "\0matrix", True: "\0transposed"}


def shape_for(depth: int, width: int) -> tuple[int, int, int, int]:
    return width // COLUMNS, depth // 2, COLUMNS, 2


def laid_out(bits: NDArray[np.uint16], is_transposed: bool) -> NDArray[np.uint16]:
    """`bits` is [K,N], or if it is transposed [N,K]."""
    if is_transposed:
        pairs = np.ascontiguousarray(bits).view("<u4").reshape(len(bits) // COLUMNS, COLUMNS, -1)
        strips = pairs.transpose(0, 2, 1)
    else:
        pairs = bits[::2] | bits[1::2].astype("<u4") << 16
        strips = pairs.reshape(len(pairs), -1, COLUMNS).transpose(1, 0, 2)
    return np.ascontiguousarray(strips)[..., None].view("<u2")


def marked(location: str, is_transposed: bool) -> str:
    """The location of external weights that are to be laid out as they are saved."""
    return location + _MARKS[is_transposed]


def unmarked(location: Path) -> tuple[Path, bool] | None:
    """What `marked` was given, if it made this."""
    for is_transposed, mark in _MARKS.items():
        if str(location).endswith(mark):
            return Path(str(location).removesuffix(mark)), is_transposed
    return None
