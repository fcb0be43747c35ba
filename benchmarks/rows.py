"""Whole models with arithmetic or networks on their edges, beside stock and torch.compile."""

from __future__ import annotations

import statistics
from argparse import Namespace

import choosing_models
import edge_models
import layer_models
import row_models
import torch
from common import (
    MODES,
    Feed,
    Table,
    arguments,
    compiled,
    exported,
    on_ort,
    race,
    rewritten,
    verdicts,
)
from turns import Timing, side_by_side

MODELS = row_models.MODELS | edge_models.MODELS | edge_models.BACKWARD | layer_models.MODELS
MODELS |= choosing_models.MODELS
SCALES = {"cpu": 1, "cuda": 8}
# The least gain over torch.compile's faster mode: in the geometric mean, and on any model.
TARGETS = {
    "arithmetic": (row_models.MODELS, {"cpu": (2.5, 0.8), "cuda": (1.3, 0.9)}),
    "networks": (edge_models.MODELS, {"cpu": (2.0, 1.0), "cuda": (1.4, 1.0)}),
    "layers": (layer_models.MODELS, {"cpu": (3.0, 1.0), "cuda": (1.7, 1.0)}),
    "choosing": (choosing_models.MODELS, {"cpu": (1.5, 1.0), "cuda": (1.5, 1.0)}),
}


def build(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    return MODELS[name][0]().eval()


def feed_of(name: str, scale: float) -> Feed:
    return {key: x.numpy() for key, (x, _) in MODELS[name][1](scale).items()}


def prepare(name: str, settings: Namespace) -> Timing:
    device = settings.device
    model, feed = exported(name, *MODELS[name]), feed_of(name, SCALES[device])
    welded = rewritten(model, device)
    on_ort(welded, feed, device).run()
    peers = {} if settings.no_compile else compiled(build(name).to(device), feed, device)

    def timing(table: Table) -> None:
        forms = {"ortweld": welded, "ortweld again": welded, "stock": model}
        contenders = {key: on_ort(form, feed, device) for key, form in forms.items()}
        # Stock's ScatterND loses updates on several threads.
        loses = device == "cpu" and any(node.op_type == "ScatterND" for node in model.graph.node)
        tolerance = 1e-2 if device == "cuda" else 1e-4  # each rounds to TF32 in its own places
        table.add(name, race(contenders | peers, tolerance, inexact=["stock"] * loses))

    return timing


def main() -> None:
    settings = arguments(__doc__, *MODELS)
    device, compiles = settings.device, not settings.no_compile
    measured = side_by_side(prepare, settings)
    for suite, (models, targets) in TARGETS.items() if compiles else ():
        rows = [times for name, times in measured.items() if name in models]
        if gains := [min(times[mode] for mode in MODES) / times["ortweld"] for times in rows]:
            (mean, least), found = targets[device], statistics.geometric_mean(gains)
            met = {f"geometric mean {found:.2f}x >= {mean}x": found >= mean}
            met[f"least {min(gains):.2f}x >= {least}x"] = min(gains) >= least
            print(f"{suite}, against torch.compile", *verdicts(met), sep=" | ")


if __name__ == "__main__":
    main()
