"""Checks seeds in worker processes, one seed at a time in each, so that a crash names its seed."""

import faulthandler
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from functools import partial

import onnxruntime as ort

from random_graphs.checks import answers, check_seed
from random_graphs.generator import Recipe, generate

PATIENCE = 300


@contextmanager
def deadline(seconds):
    """Ends a process that hangs, and prints where."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def prepare(provider):
    faulthandler.enable(sys.__stderr__)
    ort.set_default_logger_severity(4)
    if provider == "cuda":
        ort.preload_dlls()


def worker(provider):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare, (provider,))


def check(seed, provider, patience):
    try:
        with deadline(patience):
            return check_seed(seed, provider)
    except AssertionError as failure:
        print(f"{failure}\n", flush=True)
        return Counter(["failed"])


def run_stock(seed, provider, patience):
    with deadline(patience):
        answers(generate(Recipe.of(seed), provider), provider)


def blame(seed, provider, patience):
    print(f"seed {seed}: the process crashed or hung, so stock runs alone", flush=True)
    with worker(provider) as process, suppress(BrokenProcessPool):
        process.submit(run_stock, seed, provider, patience).result()
        print(f"seed {seed}: stock alone is sound\n", flush=True)
        return "failed"
    return "stock crashed or hung on the original"


def check_in_turn(seeds, provider, patience):
    """`seeds` is an iterator, which a new process takes up after a crash."""
    totals = Counter()
    while True:
        with worker(provider) as process:
            try:
                for seed in seeds:
                    totals += process.submit(check, seed, provider, patience).result()
                return totals
            except BrokenProcessPool:
                totals[blame(seed, provider, patience)] += 1


def soak(seeds, provider, workers, patience=PATIENCE):
    work = partial(check_in_turn, iter(seeds), provider, patience)
    with ThreadPoolExecutor(workers) as threads:
        shares = [threads.submit(work) for _ in range(workers)]
        return sum((share.result() for share in shares), Counter())
