"""Checks seeds in worker processes, one seed at a time in each, so that a crash names its seed."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

import onnxruntime as ort

from random_graphs.checks import answers, check_seed
from random_graphs.generator import Recipe, generate


def prepare(provider):
    ort.set_default_logger_severity(4)
    if provider == "cuda":
        ort.preload_dlls()


def worker(provider):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare, (provider,))


def check(seed, provider):
    try:
        return check_seed(seed, provider)
    except AssertionError as failure:
        print(f"{failure}\n", flush=True)
        return Counter(["failed"])


def run_stock(seed, provider):
    answers(generate(Recipe.of(seed), provider), provider)


def blame(seed, provider):
    with worker(provider) as process, suppress(BrokenProcessPool):
        process.submit(run_stock, seed, provider).result()
        print(f"seed {seed}: the process crashed\n", flush=True)
        return "failed"
    return "stock crashed on the original"


def check_in_turn(seeds, provider):
    """`seeds` is an iterator, which a new process takes up after a crash."""
    totals = Counter()
    while True:
        with worker(provider) as process:
            try:
                for seed in seeds:
                    totals += process.submit(check, seed, provider).result()
                return totals
            except BrokenProcessPool:
                totals[blame(seed, provider)] += 1


def soak(seeds, provider, workers):
    with ThreadPoolExecutor(workers) as threads:
        shares = threads.map(check_in_turn, [iter(seeds)] * workers, [provider] * workers)
        return sum(shares, Counter())
