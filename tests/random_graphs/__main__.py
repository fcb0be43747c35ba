"""Checks a range of seeds in worker processes, so that a crash names its seed too."""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

import onnxruntime as ort

from ortweld.rewriter.pipeline import NO_RECOVERY
from random_graphs.checks import answers, check_seed
from random_graphs.generator import Recipe, generate

BATCH = 25


def pool_of(workers):
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))


def prepare(provider):
    ort.set_default_logger_severity(4)
    if provider == "cuda":
        ort.preload_dlls()


def check_batch(seeds, provider):
    prepare(provider)
    totals = Counter()
    for seed in seeds:
        try:
            totals += check_seed(seed, provider)
        except AssertionError as failure:
            print(f"{failure}\n", flush=True)
            totals["failed"] += 1
    return totals


def check_batches(batches, provider, workers):
    """The totals, and the batches that were running or waiting when a worker died."""
    totals, lost = Counter(), []
    with pool_of(workers) as pool:
        for batch, job in [(each, pool.submit(check_batch, each, provider)) for each in batches]:
            try:
                totals += job.result()
            except BrokenProcessPool:
                lost.append(batch)
    return totals, lost


def run_stock(seed, provider):
    prepare(provider)
    answers(generate(Recipe.of(seed), provider), provider)


def blame(seed, provider):
    with pool_of(1) as pool, suppress(BrokenProcessPool):
        pool.submit(run_stock, seed, provider).result()
        print(f"seed {seed}: the process crashed\n", flush=True)
        return "failed"
    return "stock crashed on the original"


def soak(seeds, provider, workers):
    totals, batches = Counter(), [seeds[k : k + BATCH] for k in range(0, len(seeds), BATCH)]
    while batches:
        found, batches = check_batches(batches, provider, workers)
        totals += found
        suspects = [[seed] for batch in batches[:workers] for seed in batch]
        batches = batches[workers:]
        while suspects:
            found, suspects = check_batches(suspects, provider, 1)
            totals += found
            if suspects:
                totals[blame(*suspects.pop(0), provider)] += 1
    return totals


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--provider", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    settings = parser.parse_args()
    os.environ[NO_RECOVERY] = "1"
    seeds = range(settings.first, settings.first + settings.count)
    totals = soak(seeds, settings.provider, settings.workers)
    print(", ".join(f"{name} {count}" for name, count in totals.most_common()))
    print(f"{len(seeds) - totals['failed']} passed, {totals['failed']} failed")
    sys.exit(1 if totals["failed"] else 0)
