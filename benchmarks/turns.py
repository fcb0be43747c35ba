"""Exports and compilers are slow, so cases get ready side by side. They are then timed in turns."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier, Lock

import torch
from common import RUN, Table

Timing = Callable[[Table], None]
Preparation = Callable[[str, argparse.Namespace], Timing]
Rows = dict[str, dict[str, float]]


def _measure(
    prepare: Preparation,
    case: str,
    settings: argparse.Namespace,
    run: dict[str, str],
    ready: Barrier,
    turn: Lock,
) -> Rows:
    RUN.update(run)
    try:
        timing = prepare(case, settings)
        torch.cuda.empty_cache()
    finally:
        ready.wait()
    with turn:
        timing(table := Table(settings.save))
        del timing
        torch.cuda.empty_cache()
    return table.rows


def side_by_side(prepare: Preparation, settings: argparse.Namespace) -> Rows:
    """Each case has a process. If one fails, the others are still timed, and the script ends."""
    spawn, most = multiprocessing.get_context("spawn"), os.cpu_count() or 1
    rows, failed = {}, []
    for first in range(0, len(settings.cases), most):
        cases = settings.cases[first : first + most]
        with spawn.Manager() as manager, ProcessPoolExecutor(len(cases), spawn) as pool:
            shared = (settings, RUN, manager.Barrier(len(cases)), manager.Lock())
            jobs = {case: pool.submit(_measure, prepare, case, *shared) for case in cases}
        for case, job in jobs.items():
            if error := job.exception():
                traceback.print_exception(error)
                failed.append(case)
            else:
                rows |= job.result()
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
    return rows
