"""Exported force fields beside stock: the start-up with an empty kernel cache, and one run.

The folder holds NAME.onnx and its inputs, NAME.npz, for each model.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from common import Feed, Table, on_ort, open_session, race, rewritten, verdicts

from ortweld.customops.library import PROVIDERS

START_UP_TARGET = 8.0  # seconds, on a host with 16 cores
# On CUDA, each side rounds to TF32 in its own places.
TOLERANCES = {"cpu": 1e-3, "cuda": 2e-2}


def first_run(model: Path, feed: Feed, device: str) -> tuple[float, list[np.ndarray]]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ORTWELD_CACHE_DIR"] = cache
        start = time.perf_counter()
        outputs = open_session(model, device).run(None, feed)
        return time.perf_counter() - start, outputs


def start_up(model: Path, feed: Feed, device: str) -> tuple[float, list[np.ndarray]]:
    """Seconds from the load to the first outputs, in a process that has loaded nothing yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(first_run, model, feed, device).result()


def measure(path: Path, device: str, table: Table) -> None:
    feed = dict(np.load(path.with_suffix(".npz")))
    welded = rewritten(onnx.load(path), device)
    with tempfile.TemporaryDirectory() as folder:
        welded_path = Path(folder) / path.name
        onnx.save(welded, welded_path)
        seconds, outputs = start_up(welded_path, feed, device)
    stock_seconds, expected = start_up(path, feed, device)
    for number, (found, wanted) in enumerate(zip(outputs, expected, strict=True)):
        error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
        if not error <= TOLERANCES[device]:
            sys.exit(f"output {number} of {path.stem} is wrong: relative error {error:.2g}")

    figures = f"{path.stem}, start-up [s]: stock {stock_seconds:.1f}, ortweld {seconds:.1f}"
    print(figures, *verdicts({f"<= {START_UP_TARGET:g} s": seconds <= START_UP_TARGET}), sep=" | ")
    contenders = {"stock": on_ort(path, feed, device), "ortweld": on_ort(welded, feed, device)}
    table.add(path.stem, race(contenders, TOLERANCES[device]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=list(PROVIDERS))
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="default: every model in the folder")
    settings = parser.parse_args()
    names = settings.names or sorted(path.stem for path in settings.folder.glob("*.onnx"))
    if not names:
        parser.error(f"{settings.folder} holds no .onnx file")
    table = Table()
    for name in names:
        measure(settings.folder / f"{name}.onnx", settings.device, table)


if __name__ == "__main__":
    main()
