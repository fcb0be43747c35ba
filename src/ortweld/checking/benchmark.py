"""Times two models in turns."""

import multiprocessing
import shlex
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ortweld.checking import measuring, runners
from ortweld.checking.feeds import GENERATED, Feed, FeedMaker, Recipe, shapes_of
from ortweld.checking.input_files import Inputs, read_feeds
from ortweld.checking.measuring import Footprint
from ortweld.checking.memory import OutOfMemory
from ortweld.checking.outcomes import outcomes
from ortweld.checking.runners import RunError
from ortweld.checking.subject import Analysis, target_of
from ortweld.errors import ModelError
from ortweld.rewriter import Options
from ortweld.rewriter.files import PathLike, load
from ortweld.rewriter.running import Progress

_TURNS = 7
_MOST_DIMENSIONS = 4
_SETTLING_SECONDS = 0.05  # for the other session's threads to stop spinning
Run = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    runs: int
    median_ms: float
    p10_ms: float
    p90_ms: float


@dataclass
class Contender:
    path: str
    error: str | None = None
    """Why it does not run. It may hold the model's own text."""
    timing: Timing | None = None
    footprint: Footprint | None = None


@dataclass
class Benchmark:
    target: str
    a: Contender
    b: Contender
    shapes: dict[str, list[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def speedup(self) -> float | None:
        a, b = self.a.timing, self.b.timing
        return a.median_ms / b.median_ms if a and b else None

    @property
    def within_spread(self) -> bool:
        a, b = self.a.timing, self.b.timing
        return bool(a and b and a.p10_ms <= b.p90_ms and b.p10_ms <= a.p90_ms)

    def to_dict(self) -> dict[str, Any]:
        return {"speedup": self.speedup, "within_spread": self.within_spread, **asdict(self)}


def bench(
    a: PathLike,
    b: PathLike,
    target: str | None = None,
    *,
    inputs: Inputs | None = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    seconds: float = 2.0,
    threads: int = 0,
    progress: Progress = lambda stage: None,
) -> Benchmark:
    """Each model runs as it is. If only the original `a` does not run, the result says so."""
    progress("loading")
    first, second = load(a), load(b)
    analysis = Analysis.of(first, second.proto)
    result = Benchmark(target_of(second.proto, target), Contender(str(a)), Contender(str(b)))
    if inputs is None:
        maker = FeedMaker(analysis.model, analysis.facts, dims or {}, seed)
        feeds = [maker.make(layout, Recipe()) for layout in maker.layouts]
        if maker.open_dimensions:
            result.notes.append(_ask_for_sizes(maker.open_dimensions))
    else:
        feeds = read_feeds(inputs, analysis.model, analysis.pinned, result.notes)
        if len(feeds) > 1:
            result.notes.append(f"only the first of the {len(feeds)} data sets was timed")
        del feeds[1:]
    explained = outcomes(first.proto, second, Options(target=result.target, dims=dims or {}))
    del first, second

    progress("warming up")
    subject = GENERATED if inputs is None else "these inputs"
    feed, contenders = _warm_up(result, feeds, analysis.pinned, subject, threads)
    _time(contenders, seconds, progress)
    del contenders
    result.shapes = shapes_of(feed)
    for contender, given in ((result.a, feed | analysis.pinned), (result.b, feed)):
        if contender.timing is None:
            continue
        progress(f"profiling {contender.path}")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            job = pool.submit(
                measuring.measure, Path(contender.path), given, result.target, threads
            )
            try:
                contender.footprint = job.result()
            except (BrokenProcessPool, OutOfMemory, RunError) as error:
                result.notes.append(f"{contender.path} has no memory figure or profile: {error}")
                continue
        for node in contender.footprint.nodes:
            own = f"{node.op_type}: made by ONNX Runtime's own optimizer"
            node.outcome = explained.get(node.node, own)
    return result


def _ask_for_sizes(names: list[str]) -> str:
    options = [f"--dim {shlex.quote(f'{name}=SIZE')}" for name in names[:_MOST_DIMENSIONS]]
    if len(names) > _MOST_DIMENSIONS:
        options.append("and so on")
    return (
        f"these sizes are made up and small: give real ones with {' '.join(options)}, or --inputs"
    )


def _time(contenders: list[tuple[Contender, Run]], seconds: float, progress: Progress) -> None:
    samples: list[list[float]] = [[] for _ in contenders]
    for turn in range(_TURNS):
        progress(f"timing, turn {turn + 1} of {_TURNS}")
        for (_, run), times in zip(contenders, samples, strict=True):
            times += _take_turn(run, seconds / _TURNS)
    for (contender, _), times in zip(contenders, samples, strict=True):
        contender.timing = Timing(len(times), *np.percentile(times, (50, 10, 90)).tolist())


def _warm_up(
    result: Benchmark, feeds: list[Feed], pinned: Feed, subject: str, threads: int
) -> tuple[Feed, list[tuple[Contender, Run]]]:
    """On the first feed that the original runs on, or else that the rewritten model does."""
    start = partial(_start, target=result.target, threads=threads)
    for feed in feeds:
        if callable(a := start(result.a, feed | pinned)):
            if not callable(b := start(result.b, feed)):
                raise ModelError(f"{result.b.path!r} does not run where the original does: {b}")
            result.a.error = None
            return feed, [(result.a, a), (result.b, b)]
        result.a.error = result.a.error or a
    for feed in feeds:
        if callable(b := start(result.b, feed)):
            return feed, [(result.b, b)]
    raise ModelError(f"neither model runs on {subject}. Original: {result.a.error} Rewritten: {b}")


def _start(contender: Contender, feed: Feed, target: str, threads: int) -> Run | str:
    """A warm run, or why there is none."""
    try:
        with runners.running():
            options = runners.quiet_options(threads)
            session = measuring.open_session(Path(contender.path), target, options)
            run = measuring.repeatable_run(session, feed, target)
            run()
            run()  # the second plans its memory from the first
    except RunError as error:
        return str(error)
    return run


def _take_turn(run: Run, seconds: float) -> list[float]:
    time.sleep(min(_SETTLING_SECONDS, seconds))
    times: list[float] = []
    end = time.perf_counter() + seconds
    with runners.running():
        while (start := time.perf_counter()) < end or not times:
            run()
            times.append((time.perf_counter() - start) * 1000)
    return times
