"""float16 models on the CPU, which must be no slower than on stock.

The whole models are exported into build/exports once.
"""

from __future__ import annotations

import numpy as np
import torch
from checkpoints import exported, images, padded_tokens, running, welded
from common import EXPORTS, Contender, Table, arguments, normal, parse, race, stock_and_welded

F16 = torch.float16
NOISE = 1.05
MLP = """(float16[N,WIDTH] x) => (float16[N,WIDTH] y) {
    h = Gemm<transB = 1>(x, up, bias) a = Relu(h) p = MatMul(a, down) y = Add(p, x) }"""
TEXTS = {f"{b} x {t}": padded_tokens(b, t) for b, t in ((1, 4), (1, 16), (1, 32), (4, 128))}
FEEDS = {
    **dict.fromkeys(("bert64", "bert256", "bert768", "llama1024"), TEXTS),
    "resnet18_imagenet": {f"{b} images": images(b, 3, 224, 224) for b in (1, 4)},
}


def compare(table: Table, case: str, contenders: dict[str, Contender]) -> None:
    times = race(contenders, tolerance=0.005)
    table.add(case, times, {"no slower": times["ortweld"] <= NOISE * times["stock"]})


def perceptrons(table: Table) -> None:
    for width in (256, 1024, 2048):
        shapes = {"up": (width, width), "bias": (width,), "down": (width, width)}
        weights = {k: (normal(*shape) / width).astype(np.float16) for k, shape in shapes.items()}
        model = parse(MLP.replace("WIDTH", str(width)), **weights)
        for rows in (1, 4, 8, 16, 32, 64, 512):
            feed = {"x": normal(rows, width).astype(np.float16)}
            compare(table, f"mlp, {rows} x {width}", stock_and_welded(model, feed, "cpu"))


def whole_model(table: Table, name: str) -> None:
    paths = {"stock": exported(name, F16, EXPORTS), "ortweld": welded(name, F16, EXPORTS)}
    for size, feed in FEEDS[name].items():
        compare(table, f"{name}, {size}", {k: running(x, feed, F16) for k, x in paths.items()})


if __name__ == "__main__":
    settings = arguments(__doc__, "mlp", *FEEDS, devices=["cpu"])
    table = Table(settings.save)
    for name in settings.cases:
        perceptrons(table) if name == "mlp" else whole_model(table, name)
