"""The ways to run a model, behind one signature."""

from __future__ import annotations

import copy
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import onnx

from ortweld.checking.feeds import Feed
from ortweld.checking.memory import OutOfMemory
from ortweld.customops.arrays import FOREIGN_TYPES, to_array, to_ort_value
from ortweld.customops.library import PROVIDERS, import_onnxruntime
from ortweld.customops.schemas import is_needed
from ortweld.customops.session import Provider, WeldedSession
from ortweld.errors import ModelError, SetupError, first_cause
from ortweld.rewriter.files.handover import Handover

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, RunOptions, SessionOptions

Runner = Callable[[Feed], dict[str, Any]]
_FATAL_ONLY = 4
# TF32 keeps 10 bits, which would hide real mistakes.
_FULL_FLOAT32 = {"use_tf32": "0"}
# What C++, ONNX Runtime, CUDA, protobuf and the system say when they are refused memory.
_LACK_OF_MEMORY = re.compile(
    "bad_alloc|(failed|unable) to allocate|cannot allocate memory|out of memory|alloc[ _]failed"
    "|pthread_create failed|can't start new thread",
    re.IGNORECASE,
)
_RUN_OPTIONS: ContextVar[RunOptions | None] = ContextVar("run_options", default=None)


class RunError(ModelError):
    """A runtime would not load a model, or would not run it on some inputs."""

    @property
    def is_missing_kernel(self) -> bool:
        """Stock notices some only in a run."""
        phrases = ("NOT_IMPLEMENTED", "not supported", "not implemented")
        return any(words in str(self) for words in phrases)


@contextmanager
def running() -> Iterator[None]:
    # ONNX Runtime's errors have no common base, and the reference raises whatever NumPy does.
    try:
        yield
    except (SetupError, RunError):
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or _LACK_OF_MEMORY.search(str(error)):
            raise OutOfMemory.after(error) from error
        raise RunError(first_cause(error)) from error


class TooSlow(RunError):
    """A run was stopped."""


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Runs within the block stop at their next node once the time is up."""
    if seconds is None:
        yield
        return
    options = import_onnxruntime().RunOptions()
    options.log_severity_level = _FATAL_ONLY
    timer = threading.Timer(seconds, setattr, (options, "terminate", True))
    with running():
        timer.start()
    token = _RUN_OPTIONS.set(options)
    try:
        yield
    except RunError as error:
        if options.terminate:
            raise TooSlow(f"a run was stopped after {seconds:.0f} seconds") from error
        raise
    finally:
        timer.cancel()
        _RUN_OPTIONS.reset(token)


def quiet_options(threads: int = 0) -> SessionOptions:
    """Its failures reach us as exceptions. Its log would print the model's text unescaped."""
    options = import_onnxruntime().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    return options


def _frugal_options(threads: int) -> SessionOptions:
    """Several sessions take turns, so none may hold on to memory or to the cores between runs."""
    options = quiet_options(threads)
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def welded_session(
    model: onnx.ModelProto, options: SessionOptions, target: str, **cuda_options: str
) -> WeldedSession:
    with running(), Handover.of(model).opened(options) as source:
        return WeldedSession(source, options, _providers(target, cuda_options))


def _providers(target: str, cuda_options: dict[str, str]) -> list[Provider]:
    first: list[Provider] = [(PROVIDERS["cuda"], cuda_options)] if target == "cuda" else []
    return [*first, PROVIDERS["cpu"]]


def with_library(model: onnx.ModelProto, target: str, threads: int = 0) -> Runner:
    """The custom nodes' definitions are taken away, so only their kernels can run them."""
    bare = copy.deepcopy(model)
    del bare.functions[:]
    bare.functions.extend(filter(is_needed, model.functions))
    session = welded_session(bare, _frugal_options(threads), target, **_FULL_FLOAT32)
    return _runner(session, session.run)


def _runner(session: InferenceSession, run_session: Callable[..., Iterable[Any]]) -> Runner:
    names = [output.name for output in session.get_outputs()]

    def run(feed: Feed) -> dict[str, Any]:
        with running():
            return dict(zip(names, run_session(names, feed, _RUN_OPTIONS.get()), strict=True))

    return run


def on_stock(model: onnx.ModelProto, target: str = "cpu") -> Runner:
    """On one thread, since with more its scatters lose updates."""
    options = _frugal_options(threads=1)
    with running(), Handover.of(model).opened(options) as source:
        session = import_onnxruntime().InferenceSession(
            source, options, _providers(target, _FULL_FLOAT32), enable_fallback=False
        )
    foreign = any(a.type in FOREIGN_TYPES for a in (*session.get_inputs(), *session.get_outputs()))

    def run_foreign(names: list[str], feed: Feed, options: RunOptions | None) -> Iterable[Any]:
        values = {name: to_ort_value(array) for name, array in feed.items()}
        return map(to_array, session.run_with_ort_values(names, values, options))

    return _runner(session, run_foreign if foreign else session.run)
