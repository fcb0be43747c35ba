"""Showing the results of `verify` and `bench`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ortweld.cli.terminal import DEVICES, count, listed, say, show_some, show_table

if TYPE_CHECKING:
    from ortweld.checking.benchmark import Benchmark, Contender
    from ortweld.checking.comparer import Verification
    from ortweld.checking.measuring import NodeTime

_MOST_ROWS = 6
_SMALLEST_SHARE = 0.03


def show_verification(result: Verification) -> None:
    original = "the repaired original" if result.repairs else "the original"
    if result.passed:
        sets = f"{count(len(result.data_sets), 'data set')} on {DEVICES[result.target]}"
        say(f"Passed: the rewritten model matches {original}, over {sets}.", "green")
    else:
        say(f"Failed: the rewritten model does not match {original}.", "bold red")
    show_some([f"  {problem}" for problem in result.problems], "red")
    if result.passed and any(result.errors.values()):
        name = max(result.errors, key=lambda name: result.errors[name] - result.tolerances[name])
        error, tolerance = result.errors[name], result.tolerances[name]
        if error <= tolerance:  # Otherwise a note says why it passed.
            say(f"  The largest error is {error:.2g}, within the tolerance of {tolerance:g}.")
    show_some([f"  note: {note}" for note in result.notes])
    show_some([f"warning: {warning}" for warning in result.warnings], "yellow")


def show_benchmark(result: Benchmark) -> None:
    where = f"on {DEVICES[result.target]}, with {_shapes(result.shapes)}"
    if (speedup := result.speedup) is None:
        say(f"Only the rewritten model was timed, {where}.", "bold")
        _, _, cause = str(result.a.error).rpartition(" : ")  # after ONNX Runtime's status code
        say(f"The original cannot run on ONNX Runtime alone: {cause}", "yellow")
    else:
        caveat = ", which is within the noise," if result.within_spread else ""
        say(f"The rewritten model is {speedup:.2f} times as fast{caveat} {where}.", "bold")
    show_some([f"note: {note}" for note in result.notes])
    contenders = {"original": result.a, "rewritten": result.b}
    headings = ("Model", "Median", "10% to 90%", "Runs", "Peak memory", "GPU memory")
    columns = len(headings) - (result.target == "cpu")
    rows = [(label, *_cells(contender))[:columns] for label, contender in contenders.items()]
    show_table(headings[:columns], rows)
    if _outcomes(result.a) == _outcomes(result.b):
        del contenders["original"]  # Its nodes would only be listed twice.
    for label, contender in contenders.items():
        if contender.footprint and (rows := _costliest(contender.footprint.nodes)):
            say("")
            show_table(("Time", f"Nodes of the {label} model", "What ortweld did"), rows)
    if result.target == "cuda":
        say("note: on CUDA, a node's share may count only its launch, or its wait for others")


def _cells(contender: Contender) -> tuple[str, ...]:
    timing, footprint = contender.timing, contender.footprint
    if timing is None:
        return ("does not run",)
    sizes = (footprint.peak_bytes, footprint.device_bytes) if footprint else ()
    return (
        f"{timing.median_ms:.4g} ms",
        f"{timing.p10_ms:.4g} to {timing.p90_ms:.4g} ms",
        f"{timing.runs:,}",
        *("" if size is None else f"{size / 1e6:,.0f} MB" for size in sizes),
    )


def _outcomes(contender: Contender) -> set[str]:
    return {node.outcome for node in contender.footprint.nodes} if contender.footprint else set()


def _costliest(nodes: Sequence[NodeTime]) -> list[tuple[str, ...]]:
    """Nodes with one outcome share a row, since a deep model has a copy in each layer."""
    groups = defaultdict(list)
    for node in nodes:
        groups[node.outcome].append(node)
    times = {outcome: sum(n.milliseconds for n in group) for outcome, group in groups.items()}
    total = sum(times.values())
    return [
        (f"{times[outcome] / total:.0%}", listed([n.node for n in groups[outcome]], 1), outcome)
        for outcome in sorted(times, key=times.__getitem__, reverse=True)[:_MOST_ROWS]
        if times[outcome] > _SMALLEST_SHARE * total
    ]


def _shapes(shapes: Mapping[str, list[int]]) -> str:
    return listed([f"{name} {shape}" for name, shape in shapes.items()], 3) or "no inputs"
