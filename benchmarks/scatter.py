"""Row scatters: float32 add on axis 0 with a uniform random index."""

from __future__ import annotations

import statistics

import numpy as np
import torch
from common import (
    Table,
    arguments,
    memory_floor,
    normal,
    on_ort,
    on_torch,
    parse,
    race,
    rewritten,
    stock_and_welded,
    verdicts,
)

SMALL = [(4096, 1024), (4096, 256), (8192, 64), (65536, 32)]
EDGES, NODES = 1_166_243, 169_343
SCATTER = 's = Shape(u) ix = Expand(i, s) y = ScatterElements<reduction = "add">(d, ix, u)'


def model_of(width: int, body: str = SCATTER):
    rows = f"float[R,{width}]"
    return parse(f"({rows} d, int64[N,1] i, float[N,{width}] u) => ({rows} y) {{ {body} }}")


def feed_of(count: int, width: int, rows: int) -> dict[str, np.ndarray]:
    index = np.random.default_rng(0).integers(0, rows, (count, 1))
    return {"d": normal(rows, width), "i": index, "u": normal(count, width, seed=1)}


def plain(count: int, width: int, rows: int, device: str) -> dict[str, float]:
    feed, model = feed_of(count, width, rows), model_of(width)
    contenders = stock_and_welded(model, feed, device) | {
        "stock ScatterND": on_ort(
            model_of(width, 'y = ScatterND<reduction = "add">(d, i, u)'), feed, device
        ),
        "torch": on_torch(lambda d, i, u: d.scatter_add(0, i.expand_as(u), u), feed, device),
    }
    if device == "cuda":
        contenders["deterministic"] = on_ort(
            rewritten(model, device, deterministic=True), feed, device
        )
    # Stock ScatterND loses updates on several CPU threads.
    times = race(contenders, inexact=["stock ScatterND"] * (device == "cpu"))
    return times | {
        "floor": memory_floor(sum(x.nbytes for x in feed.values()) + feed["d"].nbytes, device)
    }


def small(table: Table, device: str) -> None:
    rows = []
    for count, width in SMALL:
        rows.append(times := plain(count, width, count // 4, device))
        table.add(
            f"{count} x {width}", times, {"ahead of torch": times["ortweld"] < times["torch"]}
        )
    if device == "cpu":
        stock, peer = (
            statistics.geometric_mean(t[k] / t["ortweld"] for t in rows) for k in ("stock", "torch")
        )
        targets = {">= 35x stock": stock >= 35, ">= 1.5x torch": peer >= 1.5}
        print(
            f"geometric mean: {stock:.1f}x stock, {peer:.2f}x torch", *verdicts(targets), sep=" | "
        )


def large(table: Table, device: str) -> None:
    times = plain(2_097_152, 128, 32_768, device)
    table.add(
        "2097152 x 128 into 32768", times, {">= 4x stock": times["stock"] >= 4 * times["ortweld"]}
    )
    times = plain(EDGES, 128, NODES, device)
    targets = {
        "<= 400": times["ortweld"] <= 400,
        "deterministic <= 1.3x": times["deterministic"] <= 1.3 * times["ortweld"],
    }
    table.add(f"{EDGES} x 128 into {NODES}", times, targets)

    model = parse(
        f"""(float[R,128] x, int64[N] src, int64[N,1] i, float[N,1] w) => (float[R,128] y) {{
            g = Gather(x, src) u = Mul(g, w) sx = Shape(x) d = ConstantOfShape(sx) {SCATTER} }}"""
    )
    ends = np.random.default_rng(0).integers(0, NODES, (2, EDGES))
    feed = {"x": normal(NODES, 128), "src": ends[0], "i": ends[1][:, None], "w": normal(EDGES, 1)}
    peer = on_torch(
        lambda x, src, i, w: torch.zeros_like(x).index_add_(0, i[:, 0], x[src] * w), feed, device
    )
    times = race(stock_and_welded(model, feed, device) | {"torch": peer})
    table.add("gather, scale, scatter", times, {"<= 370": times["ortweld"] <= 370})


def other(table: Table, device: str) -> None:
    """Scatters that move no rows, which must be no slower than stock."""
    for name, shape, space, axis in (
        ("rank 1", (50_000,), (1_000_000,), 0),
        ("by column", (1024, 256), (4096, 256), 0),
        ("last axis", (4096, 256), (4096, 256), 1),
        ("full-size rows", (1024, 256), (4096, 1), 0),
        ("full-size rows, large", (16384, 256), (65536, 1), 0),
        ("by column, large", (16384, 256), (65536, 256), 0),
    ):
        index = np.random.default_rng(0).integers(0, shape[axis], space)
        index = np.repeat(index, 256, 1) if name.startswith("full-size") else index
        dims = ",".join("?" * len(shape))
        model = parse(
            f"""(float[{dims}] d, int64[{dims}] i, float[{dims}] u) => (float[{dims}] y) {{
                y = ScatterElements<axis = {axis}, reduction = "add">(d, i, u) }}"""
        )
        feed = {"d": normal(*shape), "i": index, "u": normal(*index.shape)}
        contenders = stock_and_welded(model, feed, device)
        if device == "cuda":
            contenders["unchecked"] = on_ort(
                rewritten(model, device, index_check=False), feed, device
            )
        times = race(contenders)
        table.add(name, times, {"no slower": times["ortweld"] <= times["stock"]})


def crossover(table: Table, device: str) -> None:
    """The default beside the sorted plan, near where CUDA changes from one to the other."""
    for count, width, rows in (
        (2**17, 128, 2**15),
        (2**18, 127, 2**16),
        (2**19, 60, 2**16),
        (2**20, 16, 2**17),
        (2**20, 1, 2**17),
        (2**18, 64, 32),
        (2**20, 1, 128),
    ):
        feed, model = feed_of(count, width, rows), model_of(width)
        ways = {"default": False, "sorted": True}
        times = race(
            {
                k: on_ort(rewritten(model, device, deterministic=v), feed, device)
                for k, v in ways.items()
            }
        )
        table.add(f"{count} x {width} into {rows}", times)


if __name__ == "__main__":
    settings = arguments(__doc__, "small", "other")
    table = Table(settings.save)
    for case in settings.cases:
        {"small": small, "large": large, "other": other, "crossover": crossover}[case](
            table, settings.device
        )
