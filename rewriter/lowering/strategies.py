"""Chooses how a kernel treats a per-element condition.

The thresholds come from benchmarks/strategies.py, whose figures are in docs/benchmarks.md.
"""

from __future__ import annotations

# For each target: (the least cost of both sides together, in additions; the strategy).
_CHOICES = {
    "cpu": ((45, "compact"), (0, "vote")),
    "cuda": ((45, "compact"), (6, "branch"), (0, "predicate")),
}


def choose_strategy(target: str, cost: int) -> str:
    return next(strategy for least, strategy in _CHOICES[target] if cost >= least)
