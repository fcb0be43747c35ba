"""Timing contenders in turns, after checking that they agree."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import platform
import re
import statistics
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
import torch._inductor.config
from filelock import FileLock

import ortweld
from ortweld.customops.library import PROVIDERS
from ortweld.customops.schemas import is_needed
from ortweld.customops.session import WeldedSession

MODELS = Path(__file__).parents[1] / "models"
EXPORTS = Path(__file__).parents[1] / "build" / "exports"
sys.path.append(str(MODELS))
THREADS = int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))
# ONNX Runtime runs without CUDA graphs beside torch.compile, and so its peer does too.
MODES = ("default", "max-autotune-no-cudagraphs")
ort.set_default_logger_severity(3)
torch.set_num_threads(THREADS)
torch.set_grad_enabled(False)
torch.backends.cuda.matmul.allow_tf32 = True  # as ONNX Runtime does by default

Feed = Mapping[str, np.ndarray]
RUN: dict[str, str] = {}
"""The device and the machine, which are saved with the figures."""


@dataclass
class Contender:
    run: Callable[[], Any]
    """One whole run, finished when it returns."""
    result: Callable[[], np.ndarray]


def arguments(
    description: str, *cases: str, devices: Iterable[str] = PROVIDERS
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("device", choices=list(devices))
    parser.add_argument("cases", nargs="*", default=list(cases), help=f"default: {' '.join(cases)}")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--save", type=Path, help="add the figures to this file, for tables.py")
    settings = parser.parse_args()
    RUN.update(device=settings.device, machine=machine(settings.device))
    print(RUN["machine"])
    return settings


def machine(device: str) -> str:
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = f"{models[0] if models else platform.machine()} with {THREADS} of its cores"
    return f"{name}, ONNX Runtime {ort.__version__} and PyTorch {torch.__version__}"


def parse(graph: str, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> g {graph}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in weights.items()
    )
    return model


def exported(
    name: str,
    build: Callable[[], torch.nn.Module],
    feed: Callable[[float], Any],
    defined_by: Callable[..., Any] | None = None,
) -> onnx.ModelProto:
    """An export takes long, so it is kept until the file that defines the model changes."""
    from export import save_export

    source = Path(inspect.getfile(defined_by or build)).read_bytes()
    path = EXPORTS / f"{name}-{zlib.crc32(source):08x}.onnx"
    EXPORTS.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # cases that run side by side may share it
        if not path.exists():
            torch.manual_seed(0)
            save_export(build().eval(), feed(0.01), path, dynamo=True)
    return onnx.load(path)


def open_session(
    model: onnx.ModelProto | Path, device: str, profile: str = "", **options: Any
) -> WeldedSession:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = THREADS
    settings.enable_profiling, settings.profile_file_prefix = bool(profile), profile
    source = model if isinstance(model, Path) else model.SerializeToString()
    return WeldedSession(source, settings, [(PROVIDERS[device], options)])


def on_ort(model: onnx.ModelProto | Path, feed: Feed, device: str, **options: Any) -> Contender:
    """On CUDA, inputs and output stay on the device, through I/O binding."""
    session = open_session(model, device, **options)
    if device == "cpu":
        return Contender(lambda: session.run(None, feed), lambda: session.run(None, feed)[0])
    # A session that captures a graph takes only bound runs.
    plain = open_session(model, device) if options.get("enable_cuda_graph") else session
    return bound(session, feed, plain.run(None, feed)[0])


def bound(session: WeldedSession, feed: Feed, like: np.ndarray) -> Contender:
    """The first output will have the shape and type of `like`."""
    binding = session.io_binding()
    output = ort.OrtValue.ortvalue_from_numpy(np.zeros_like(like), "cuda")
    inputs = {name: ort.OrtValue.ortvalue_from_numpy(x, "cuda") for name, x in feed.items()}
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, output)
    for other in session.get_outputs()[1:]:
        binding.bind_output(other.name, "cuda")

    def run(keep_alive: object = inputs) -> None:
        session.run_with_iobinding(binding)

    return Contender(run, lambda: (run(), output.numpy())[1])


def rewritten(model: onnx.ModelProto, device: str, **options: Any) -> onnx.ModelProto:
    """Without its definitions, so that it is the kernels that are timed."""
    result = ortweld.rewrite(model, device, **options).model
    kept = [function for function in result.functions if is_needed(function)]
    del result.functions[:]
    result.functions.extend(kept)
    return result


def stock_and_welded(model: onnx.ModelProto, feed: Feed, device: str) -> dict[str, Contender]:
    return {
        "stock": on_ort(model, feed, device),
        "ortweld": on_ort(rewritten(model, device), feed, device),
    }


def on_torch(function: Callable[..., torch.Tensor], feed: Feed, device: str) -> Contender:
    tensors = [torch.from_numpy(x).to(device) for x in feed.values()]
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    return Contender(
        lambda: (function(*tensors), finish()), lambda: function(*tensors).cpu().numpy()
    )


def compile_for(device: str, network: torch.nn.Module, mode: str = "default") -> torch.nn.Module:
    """On the CPU, freezing lets it fold and pack the weights, as ONNX Runtime does at load."""
    torch._inductor.config.freezing = device == "cpu"
    return torch.compile(network, mode=mode, dynamic=False)


def compiled(network: torch.nn.Module, feed: Feed, device: str) -> dict[str, Contender]:
    """In each of torch.compile's modes, for these very shapes."""
    torch.compiler.reset()
    peers = {mode: on_torch(compile_for(device, network, mode), feed, device) for mode in MODES}
    for peer in peers.values():
        peer.run()
    return peers


def race(
    contenders: Mapping[str, Contender], tolerance: float = 1e-4, inexact: Iterable[str] = ()
) -> dict[str, float]:
    """Median microseconds of each. All but the `inexact` must first agree with the first."""
    expected = next(iter(contenders.values())).result().astype(np.float64)
    for name in contenders.keys() - set(inexact):
        error = np.linalg.norm(contenders[name].result() - expected) / np.linalg.norm(expected)
        if not error <= tolerance:
            sys.exit(f"{name} is wrong: relative error {error:.2g}")
    pause = 0 if torch.cuda.is_initialized() else 0.06  # until the last one's threads stop spinning
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(5 if pause else 3):
        for name, contender in contenders.items():
            if len(samples[name]) > 1 and min(samples[name]) > 0.3:
                continue  # more samples of so slow a contender would tell little
            time.sleep(pause)
            contender.run()
            deadline = time.perf_counter() + (0.15 if pause else 0.05)
            while (start := time.perf_counter()) < deadline:
                contender.run()
                samples[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(times) for name, times in samples.items()}


def memory_floor(size: float, device: str) -> float:
    """Microseconds to move this many bytes at the speed of a copy of the same footprint."""
    source = torch.ones(int(size) // 8, device=device)
    target = torch.empty_like(source)
    repeats = max(1, int(2e8 // size))
    copy = on_torch(lambda: [target.copy_(source) for _ in range(repeats)][-1][:1], {}, device)
    return race({"copy": copy})["copy"] / repeats


def power_law_graph(nodes: int, edges: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    popularity = (rng.permutation(nodes) + 1.0) ** -0.8
    edge_index = rng.choice(nodes, (2, edges), p=popularity / popularity.sum())
    return {"x": normal(nodes, 64), "edge_index": edge_index}


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).numpy()


class Table:
    """Prints each row as it comes, with each target met or missed."""

    def __init__(self, save: Path | None = None, unit: str = "us") -> None:
        self.rows: dict[str, dict[str, float]] = {}
        self._save = save
        self._unit = unit

    def add(self, case: str, times: dict[str, float], targets: Mapping[str, bool] = {}) -> None:
        self.rows[case] = times
        figures = ", ".join(f"{name} {us:,.{0 if us >= 100 else 1}f}" for name, us in times.items())
        if {"stock", "ortweld"} <= times.keys():
            figures += f" ({times['stock'] / times['ortweld']:.2f}x stock)"
        print(f"{case} [{self._unit}]: {figures}", *verdicts(targets), sep=" | ", flush=True)
        if self._save:
            row = {"script": Path(sys.argv[0]).stem, "case": case, "unit": self._unit}
            with self._save.open("a") as file:
                print(json.dumps({**RUN, **row, "figures": times}), file=file)


def verdicts(targets: Mapping[str, bool]) -> list[str]:
    return [f"{target}: {'met' if met else 'MISSED'}" for target, met in targets.items()]
