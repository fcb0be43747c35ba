"""float16 models on the CPU, which must be no slower than on stock.

The whole models are exported into build/exports once.
"""

from __future__ import annotations

import itertools

import numpy as np
import torch
from checkpoints import exported, images, padded_tokens, running, welded
from common import EXPORTS, Contender, Table, arguments, normal, on_ort, parse, race, rewritten

F16 = torch.float16
NOISE = 1.05
MLP = """(float16[N,WIDTH] x) => (float16[N,WIDTH] y) {
    h = PRODUCT(x, up) a = Relu(h) p = PRODUCT(a, down) y = Add(p, x) }"""
PRODUCTS = {"plain": "MatMul", "transposed": "Gemm<transB = 1>"}
TEXTS = {f"{b} x {t}": padded_tokens(b, t) for b, t in ((1, 4), (1, 16), (1, 32), (4, 128))}
FEEDS = {
    **dict.fromkeys(("bert64", "bert256", "bert768", "llama1024"), TEXTS),
    "resnet18_imagenet": {f"{b} images": images(b, 3, 224, 224) for b in (1, 4)},
}


def compare(table: Table, case: str, contenders: dict[str, Contender]) -> None:
    times = race(contenders, tolerance=0.005)
    table.add(case, times, {"no slower": times["ortweld"] <= NOISE * times["stock"]})


def perceptrons(table: Table) -> None:
    for width, (layout, product) in itertools.product((1024, 2048, 6144), PRODUCTS.items()):
        weights = {
            name: (normal(width, width, seed=seed) / width**0.5).astype(np.float16)
            for seed, name in enumerate(("up", "down"))
        }
        model = parse(MLP.replace("WIDTH", str(width)).replace("PRODUCT", product), **weights)
        forms = {"stock": model, "ortweld": rewritten(model, "cpu")}
        for rows in (1, 4, 8, 12, 16, 32, 64, 256):
            feed = {"x": normal(rows, width).astype(np.float16)}
            contenders = {key: on_ort(form, feed, "cpu") for key, form in forms.items()}
            compare(table, f"mlp, {layout}, {rows} x {width}", contenders)


def whole_model(table: Table, name: str) -> None:
    paths = {"stock": exported(name, F16, EXPORTS), "ortweld": welded(name, F16, EXPORTS)}
    for size, feed in FEEDS[name].items():
        compare(table, f"{name}, {size}", {k: running(x, feed, F16) for k, x in paths.items()})


if __name__ == "__main__":
    settings = arguments(__doc__, "mlp", *FEEDS, devices=["cpu"])
    table = Table(settings.save)
    for name in settings.cases:
        perceptrons(table) if name == "mlp" else whole_model(table, name)
