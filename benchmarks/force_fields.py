"""Force fields with their forces, beside stock and torch.compile.

force_field_models.py saves the models first. The CPU's targets are for one thread: set
OMP_NUM_THREADS=1. The GPU gets eight times as many atoms. It is timed with TF32 on, as it is by
default, and its errors are taken with TF32 off.
"""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import torch
from common import (
    EXPORTS,
    Contender,
    Feed,
    Table,
    arguments,
    bound,
    compile_for,
    on_ort,
    on_torch,
    open_session,
    race,
    rewritten,
    verdicts,
)
from memory import megabytes
from turns import Timing, side_by_side

FOLDER = EXPORTS.with_name("force_fields")
NAMES = ("sevennet", "mace", "chgnet", "painn")
EQUIVARIANT = NAMES[:2]
# Times torch.compile's speed: of each model, and in the geometric mean.
LEAST_GAINS = {"cpu": (1.3, 2), "cuda": (1.1, 1.5)}
START_UP_SECONDS = 8  # on a host with 16 cores
ERROR = 1e-5
TOLERANCES = {"cpu": 1e-4, "cuda": 2e-2}  # each rounds to TF32 in its own places


def traced(name: str, device: str) -> torch.nn.Module:
    saved = torch.load(FOLDER / f"{name}.pt")
    scope = {"torch": torch, "inf": np.inf}
    exec(saved["code"].replace("device(type='cpu')", repr(device)), scope)
    forces = {"traced": scope["forward"], "forward": lambda self, *inputs: self.traced(*inputs)[0]}
    network = type("Traced", (torch.nn.Module,), forces)()
    for key, value in saved["constants"].items():
        network.register_buffer(key, value.to(device))
    return network


def error_of(model: onnx.ModelProto, eager: Contender, feed: Feed, device: str) -> float:
    torch.backends.cuda.matmul.allow_tf32 = False
    expected = eager.result()
    torch.backends.cuda.matmul.allow_tf32 = True
    options = {"use_tf32": 0} if device == "cuda" else {}
    found = open_session(model, device, **options).run(None, feed)[0]
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def first_run(model: onnx.ModelProto, feed: Feed) -> float:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ORTWELD_CACHE_DIR"] = cache
        start = time.perf_counter()
        open_session(model, "cuda").run(None, feed)
        return time.perf_counter() - start


def start_up(name: str, model: onnx.ModelProto, feed: Feed) -> None:
    """From the load to the first outputs, in a new process with an empty cache of kernels."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        seconds = process.submit(first_run, model, feed).result()
    targets = verdicts({f"<= {START_UP_SECONDS} s": seconds <= START_UP_SECONDS})
    print(f"{name}, start-up [s]: {seconds:.1f}", *targets, sep=" | ")


def in_turns(contenders: list[Contender]) -> Contender:
    for each in contenders:
        each.run()
    turns = itertools.cycle(contenders)
    return Contender(lambda: next(turns).run(), contenders[0].result)


def changing_sizes(name: str, model: onnx.ModelProto, feed: Feed) -> Timing:
    """As in a simulation, each run has another number of pairs."""
    feeds = [
        {**feed, "edge_index": feed["edge_index"][:, :-k].copy(), "shifts": feed["shifts"][:-k]}
        for k in range(1, 60, 8)
    ]
    session = open_session(model, "cuda")
    peer = torch.compile(traced(name, "cuda"), dynamic=True)
    contenders = {
        "default": in_turns([on_torch(peer, each, "cuda") for each in feeds]),
        "ortweld": in_turns([bound(session, each, each["pos"]) for each in feeds]),
    }

    def timing(table: Table) -> None:
        times = race(contenders, TOLERANCES["cuda"])
        table.add(f"{name}:changing", times, {"faster": times["ortweld"] < times["default"]})

    return timing


def prepare(case: str, settings: Namespace) -> Timing:
    device, (name, _, is_changing) = settings.device, case.partition(":")
    small, large = (dict(np.load(FOLDER / f"{name}.{size}.npz")) for size in ("small", "large"))
    feed = large if device == "cuda" else small
    original = onnx.load(FOLDER / f"{name}.onnx")
    welded = rewritten(original, device)
    if is_changing:
        return changing_sizes(name, welded, small)
    network = traced(name, device)
    contenders = {"eager": on_torch(network, feed, device), "ortweld": on_ort(welded, feed, device)}
    errors = {"ortweld": error_of(welded, contenders["eager"], feed, device)}
    if not settings.no_compile:
        contenders["default"] = on_torch(compile_for(device, network), feed, device)
        contenders["default"].run()

    def timing(table: Table) -> None:
        # Stock takes so much memory that it waits for its turn.
        errors["stock"] = error_of(original, contenders["eager"], feed, device)
        times = race(contenders | {"stock": on_ort(original, feed, device)}, TOLERANCES[device])
        targets = {f"error <= {ERROR:g}": errors["ortweld"] <= ERROR}
        if not settings.no_compile:
            least, _ = LEAST_GAINS[device]
            targets[f">= {least}x torch.compile"] = times["default"] >= least * times["ortweld"]
        table.add(name, times, targets)
        print(f"{name}, error:", ", ".join(f"{key} {error:.1e}" for key, error in errors.items()))
        if device == "cuda":
            start_up(name, welded, small)
        elif name in EQUIVARIANT:
            compare_memory(name, original, welded, feed)

    return timing


def compare_memory(
    name: str, original: onnx.ModelProto, welded: onnx.ModelProto, feed: Feed
) -> None:
    stock, ours = (megabytes(model, feed) for model in (original, welded))
    met = verdicts({"at most a third of stock's": 3 * ours <= stock})
    print(f"{name} [MB]: stock {stock:.0f}, ortweld {ours:.0f}", *met, sep=" | ")


if __name__ == "__main__":
    settings = arguments(__doc__, *NAMES)
    names = settings.cases
    if settings.device == "cuda" and not settings.no_compile:
        settings.cases = [*names, *(f"{name}:changing" for name in names if name in EQUIVARIANT)]
    rows = side_by_side(prepare, settings)
    if not settings.no_compile:
        gains = (rows[name]["default"] / rows[name]["ortweld"] for name in names)
        mean, (_, least) = statistics.geometric_mean(gains), LEAST_GAINS[settings.device]
        met = verdicts({f">= {least}x": mean >= least})
        print(f"geometric mean: {mean:.2f}x torch.compile", *met, sep=" | ")
