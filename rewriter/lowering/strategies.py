"""Chooses how a kernel treats a per-element condition.

The thresholds come from benchmarks/strategies.py, whose figures are in docs/benchmarks.md.
"""

from __future__ import annotations

# In additions per element, for both sides together.
_WORTH_A_VOTE = {"cpu": 6, "cuda": 12}
_WORTH_COMPACTING = {"cpu": 60, "cuda": 80}


def choose_strategy(target: str, then_cost: int, else_cost: int) -> str:
    cost = then_cost + else_cost
    if cost >= _WORTH_COMPACTING[target]:
        return "compact"
    return "vote" if cost >= _WORTH_A_VOTE[target] else "predicate"
