"""Arithmetic on gathered rows, beside stock and the faster of torch.compile's two modes."""

from __future__ import annotations

import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx
import torch
from common import (
    THREADS,
    Contender,
    Feed,
    Table,
    arguments,
    on_ort,
    on_torch,
    race,
    rewritten,
    verdicts,
)
from export import save_export
from row_models import MODELS

SCALES = {"cpu": 1, "cuda": 8}
TARGETS = {"cpu": (2.5, 0.8), "cuda": (1.3, 0.9)}
"""The least gain over torch.compile: in the geometric mean, and on any model."""
# ONNX Runtime runs without CUDA graphs here, and so does its peer.
MODES = ("default", "max-autotune-no-cudagraphs")


def build(name: str, device: str) -> tuple[torch.nn.Module, Feed]:
    torch.manual_seed(0)
    make, inputs = MODELS[name]
    network = make().eval().to(device)
    return network, {key: x.numpy() for key, (x, _) in inputs(SCALES[device]).items()}


def compiled(name: str, device: str, mode: str) -> Contender:
    network, feed = build(name, device)
    return on_torch(torch.compile(network, mode=mode, dynamic=False), feed, device)


def prepare(name: str, device: str, step: str, folder: Path) -> None:
    """Exports a model, or fills torch.compile's cache. These are slow, and run side by side."""
    if step == "export":
        path = folder / f"{name}.onnx"
        save_export(build(name, "cpu")[0], MODELS[name][1](0.01), path, dynamo=True)
    else:
        compiled(name, device, step).run()


def compare(name: str, device: str, modes: tuple[str, ...], folder: Path) -> dict[str, float]:
    model, (_, feed) = onnx.load(folder / f"{name}.onnx"), build(name, device)
    welded = rewritten(model, device)
    torch.compiler.reset()
    contenders = {
        "ortweld": on_ort(welded, feed, device),
        "ortweld again": on_ort(welded, feed, device),
        "stock": on_ort(model, feed, device),
        **{mode: compiled(name, device, mode) for mode in modes},
    }
    return race(contenders, tolerance=5e-3 if device == "cuda" else 1e-4)


def main() -> None:
    settings = arguments(__doc__, *MODELS)
    device, modes = settings.device, () if settings.no_compile else MODES
    table, gains, (mean, least) = Table(settings.save), [], TARGETS[device]
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(THREADS, multiprocessing.get_context("spawn")) as pool:
            steps = [(name, step) for step in (*modes[::-1], "export") for name in settings.cases]
            for job in [pool.submit(prepare, n, device, step, Path(folder)) for n, step in steps]:
                job.result()
        for name in settings.cases:
            times, targets = compare(name, device, modes, Path(folder)), {}
            if modes:
                gains.append(min(times[mode] for mode in modes) / times["ortweld"])
                targets[f"{gains[-1]:.2f}x torch.compile >= {least}x"] = gains[-1] >= least
            table.add(name, times, targets)
    if gains:
        found = statistics.geometric_mean(gains)
        print(*verdicts({f"geometric mean {found:.2f}x torch.compile >= {mean}x": found >= mean}))


if __name__ == "__main__":
    main()
