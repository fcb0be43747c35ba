"""Workarounds for ONNX Runtime's bugs. docs/internals/rewrites.md lists them, under Guards.

An entry is a detector that is marked with `seen_on`, and that gives or makes its fix. Each has a
model in tests/ort_bugs, whose test fails once ONNX Runtime is mended. The entry can go when no
supported release has the bug. `table.py` says when the entries run.

`rewriter/old_runtimes.py` deals with the overloads that 1.20 to 1.26 ignore.
"""

from collections.abc import Callable
from typing import TypeVar

_Detector = TypeVar("_Detector", bound=Callable[..., object])
SEEN_ON: dict[str, tuple[str, str]] = {}
"""For each entry, the oldest and the newest release on which its model was seen to go wrong.
On the CPU, 1.20, 1.23, 1.26, 1.30 and 1.32 were tried."""


def seen_on(oldest: str, newest: str) -> Callable[[_Detector], _Detector]:
    def enter(detector: _Detector) -> _Detector:
        SEEN_ON[detector.__name__] = (oldest, newest)
        return detector

    return enter
