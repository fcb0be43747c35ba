"""One model's memory and profile, measured in a process that has run nothing else."""

from __future__ import annotations

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortweld.checking import memory, runners
from ortweld.checking.feeds import Feed
from ortweld.checking.outcomes import name_of
from ortweld.customops.library import PROVIDERS
from ortweld.customops.session import WeldedSession
from ortweld.rewriter.files import load, protos
from ortweld.rewriter.files.loading import BINARY, format_of

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

_Event = dict[str, Any]

_MEMORY_RUNS, _PROFILE_RUNS = 3, 5
_CONTROL_FLOW = ("If", "Loop", "Scan")  # their time is that of the nodes in them


@dataclass(frozen=True)
class OpTime:
    op_type: str
    calls: float
    milliseconds: float
    """Like `calls`, for one run."""


@dataclass
class NodeTime:
    node: str
    op_type: str
    milliseconds: float
    outcome: str = ""
    """What the rewrite did to it, or why it did nothing."""


@dataclass(frozen=True)
class Footprint:
    peak_bytes: int
    """How far resident memory rose, from before the session was made."""
    device_bytes: int | None
    """The most GPU memory that the session had in use."""
    ops: list[OpTime]
    nodes: list[NodeTime]
    """The costliest first."""


def open_session(path: Path, target: str, options: SessionOptions) -> WeldedSession:
    """From the path where ONNX Runtime can read it, as a deployment would."""
    if format_of(path) != BINARY:
        return runners.welded_session(load(path).proto, options, target)
    with runners.running():
        return WeldedSession(
            path, options, list(dict.fromkeys([PROVIDERS[target], PROVIDERS["cpu"]]))
        )


def repeatable_run(session: WeldedSession, feed: Feed, target: str) -> Callable[[], object]:
    return bound_run(session, feed, target) if target == "cuda" else lambda: session.run(None, feed)


def bound_run(session: WeldedSession, feed: Feed, device: str) -> Callable[[], object]:
    """Inputs and outputs stay on the device, so that copies do not hide the difference."""
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)  # This copies it, once, to where it is read.
    for output in session.get_outputs():
        binding.bind_output(output.name, device)
    binding.synchronize_inputs()

    def run() -> None:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return run


def measure(path: Path, feed: Feed, target: str, threads: int) -> Footprint:
    options = runners.quiet_options(threads)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = memory.sizes_in("self/status")["VmRSS"]
    with runners.running():
        run = repeatable_run(open_session(path, target, options), feed, target)
        for _ in range(_MEMORY_RUNS):
            run()
        after = memory.sizes_in("self/status")
        peak = after.get("VmHWM", after["VmRSS"]) - before  # Some sandboxes keep no peak.
        del run
        events = _profile(path, feed, target, threads)
    return Footprint(peak, _device_peak(events), *_times(events))


def _profile(path: Path, feed: Feed, target: str, threads: int) -> list[_Event]:
    model = load(path).proto
    for node in protos.nodes(model):
        node.name = name_of(node)  # ONNX Runtime would number those that have none.
    with tempfile.TemporaryDirectory(prefix="ortweld-") as folder:
        options = runners.quiet_options(threads)
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = runners.welded_session(model, options, target)
        run = repeatable_run(session, feed, target)
        for _ in range(1 + _PROFILE_RUNS):
            run()
        text = Path(session.end_profiling()).read_text(errors="replace")
    try:
        return list(json.loads(text, strict=False))
    except ValueError:
        return []  # ONNX Runtime may write node names into its JSON unescaped


def _device_peak(events: list[_Event]) -> int | None:
    """From the session's own arena: the device's free memory moves with other processes too."""
    details = (event.get("args", {}) for event in events)
    on_device = (each for each in details if each.get("provider") == PROVIDERS["cuda"])
    peaks = (int(each["mem_in_use_peak"]) for each in on_device if "mem_in_use_peak" in each)
    return max(peaks, default=None)


def _times(events: list[_Event]) -> tuple[list[OpTime], list[NodeTime]]:
    runs = sorted(event["ts"] for event in events if event.get("name") == "model_run")
    warm = [event for event in events if len(runs) > 1 and event.get("ts", 0) >= runs[1]]
    # On CUDA a node's own event covers only the launch. Builds with CUPTI record the kernels too.
    kernels = [event for event in warm if event.get("cat") == "Kernel"]
    nodes = [event for event in warm if event.get("name", "").endswith("_kernel_time")]
    by_op, by_node = defaultdict(list), defaultdict(list)
    for event in kernels or nodes:
        details = event.get("args", {})
        op_type = details.get("op_name") or event["name"]
        name = details.get("parent_name", event["name"]).removesuffix("_kernel_time")
        if op_type not in _CONTROL_FLOW:
            milliseconds = event["dur"] / _PROFILE_RUNS / 1000
            by_op[op_type].append(milliseconds)
            by_node[name, op_type].append(milliseconds)
    ops = [OpTime(op, len(each) / _PROFILE_RUNS, sum(each)) for op, each in by_op.items()]
    named = [NodeTime(name, op, sum(each)) for (name, op), each in by_node.items()]
    cost = attrgetter("milliseconds")
    return sorted(ops, key=cost, reverse=True), sorted(named, key=cost, reverse=True)
