"""Slice assignment and products with a one-hot matrix, from small to large, beside stock."""

from __future__ import annotations

import logging
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from common import Table, arguments, on_ort, race, rewritten
from export import save_export
from networks import Feed, op


def assign(x: torch.Tensor, u: torch.Tensor, where: tuple[slice, ...]) -> torch.Tensor:
    y = x.clone()
    y[where] = u
    return y


def assignment(where: tuple[slice, ...], *shape: int) -> tuple[torch.nn.Module, Feed]:
    x = torch.randn(shape)
    feed = {"x": (x, {0: "B"}), "u": (torch.randn(x[where].shape), {0: "B"})}
    return op(partial(assign, where=where))(), feed


def one_hot(rows: int, updates: int, width: int) -> tuple[torch.nn.Module, Feed]:
    model = op(lambda i, u: (torch.arange(rows)[:, None] == i).float() @ u)()
    return model, {
        "i": (torch.randint(rows, (updates,)), {}),
        "u": (torch.randn(updates, width), {}),
    }


CASES = {
    "rotary": partial(assignment, np.s_[..., ::2], 8, 512, 64),
    "rotary_tiny": partial(assignment, np.s_[..., ::2], 2, 4, 16),
    "cache": partial(assignment, np.s_[:, :, 100:101], 4, 8, 512, 64),
    "channels": partial(assignment, np.s_[:, 8:24], 4, 32, 56, 56),
    "patch": partial(assignment, np.s_[:, :, 16:48, 16:48], 4, 16, 128, 128),
    "boxes": partial(assignment, np.s_[..., :2], 2, 8400, 84),
    "one_hot_4": partial(one_hot, 4, 20_000, 64),
    "one_hot_32": partial(one_hot, 32, 256, 16),
    "one_hot_128": partial(one_hot, 128, 20_000, 64),
    "one_hot_2048": partial(one_hot, 2048, 20_000, 64),
}


def main() -> None:
    settings = arguments(__doc__, *CASES)
    logging.disable(logging.WARNING)
    table, device = Table(settings.save), settings.device
    for name in settings.cases:
        network, inputs = CASES[name]()
        feed = {key: x.numpy() for key, (x, _) in inputs.items()}
        for exporter in ("dynamo", "legacy"):
            with tempfile.TemporaryDirectory() as folder:
                save_export(network.eval(), inputs, Path(folder, "m.onnx"), exporter == "dynamo")
                model = onnx.load(Path(folder, "m.onnx"))
            welded = rewritten(model, device)
            if welded == model:
                print(f"{name}, {exporter}: unchanged")
                continue
            contenders = {
                "stock": on_ort(model, feed, device),
                "ortweld": on_ort(welded, feed, device),
            }
            times = race(contenders, tolerance=2e-3)
            target = {"no slower (5%)": times["ortweld"] <= 1.05 * times["stock"]}
            table.add(f"{name}, {exporter}", times, target)


if __name__ == "__main__":
    main()
