"""All that reaches the terminal goes through here, since much of it is a model's own text."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ortweld.errors import ModelError, OptionError, OrtweldError, first_cause
from ortweld.rewriter.running import Progress

_MAX_LENGTH = 1000
_PIPE_WIDTH = 160
_MOST_LINES = 8
QUIET_SECONDS = 10.0
DEVICES = {"cpu": "the CPU", "cuda": "CUDA"}


class ExitCode(IntEnum):
    MISMATCH = 1
    USAGE = 2
    MODEL = 3
    SETUP = 4
    INTERNAL = 5
    INTERRUPTED = 130


def plain(text: object, style: str = "") -> Text:
    """Neither markup nor control characters take effect."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:_MAX_LENGTH])
    encoding = sys.stdout.encoding or "utf-8"
    shown = shown.encode(encoding, "backslashreplace").decode(encoding)
    return Text(shown + "..." * (len(whole) > _MAX_LENGTH), style)


def say(text: object, style: str = "", *, stderr: bool = False) -> None:
    Console(stderr=stderr).print(plain(text, style), soft_wrap=True)


def show_some(lines: Sequence[str], style: str = "") -> None:
    for line in lines[:_MOST_LINES]:
        say(line, style)
    if len(lines) > _MOST_LINES:
        say(f"  and {len(lines) - _MOST_LINES:,} more, which --json lists", style)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headings))
    for heading in headings:
        table.add_column(plain(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table)


def show_json(content: Mapping[str, Any]) -> None:
    # Strict JSON has no NaN or inf.
    strict = json.loads(json.dumps(content), parse_constant=lambda name: None)
    print(json.dumps(strict, indent=2))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(items: Sequence[str], most: int) -> str:
    others = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + others


@contextmanager
def progress_line() -> Iterator[Progress]:
    """A spinner that names the current stage. A log gets a line now and then instead."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("loading") as status:
            yield lambda stage: status.update(plain(stage))
        return
    stages, done, start = ["loading"], threading.Event(), time.monotonic()

    def report() -> None:
        while not done.wait(QUIET_SECONDS):
            say(f"{time.monotonic() - start:.0f} s: {stages[-1]}", stderr=True)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield stages.append
    finally:
        done.set()
        thread.join()


@contextmanager
def one_line_errors(as_json: bool) -> Iterator[None]:
    try:
        yield
    except (typer.Exit, BrokenPipeError):
        raise
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("ORTWELD_TRACEBACK"):
            raise
        code, message = _classify(error)
        if as_json:
            show_json({"error": message, "exit_code": code})
        say(f"error: {message}", "red", stderr=True)
        raise typer.Exit(code) from error


def _classify(error: BaseException) -> tuple[ExitCode, str]:
    match error:
        case KeyboardInterrupt():
            return ExitCode.INTERRUPTED, "interrupted"
        case OptionError():
            return ExitCode.USAGE, str(error)
        case ModelError():
            return ExitCode.MODEL, str(error)
        case OrtweldError() | OSError():
            return ExitCode.SETUP, str(error)
        case MemoryError():
            return ExitCode.SETUP, "out of memory"
    return ExitCode.INTERNAL, (
        f"a bug in ortweld, perhaps set off by an invalid model ({type(error).__name__}: "
        f"{first_cause(error)}); ORTWELD_TRACEBACK=1 shows where"
    )
