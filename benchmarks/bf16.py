"""bf16 models: their error beside PyTorch's own, and their speed beside float32 or stock."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import (
    MODELS,
    Table,
    arguments,
    on_ort,
    power_law_graph,
    race,
    rewritten,
    stock_and_welded,
    verdicts,
)
from export import export
from networks import CASES

TRANSFORMERS = ("bf16_bert", "bf16_llama", "bf16_bert_eager", "bf16_llama_eager")


def graph_network(table: Table, device: str) -> None:
    feed = power_law_graph(*((169_343, 1_166_243) if device == "cuda" else (20_000, 200_000)))
    models = {"float32": "gcn_dynamo", "bf16": "bf16_gcn_dynamo"}
    contenders = {
        k: on_ort(rewritten(onnx.load(MODELS / f"{v}.onnx"), device), feed, device)
        for k, v in models.items()
    }
    times = race(contenders, tolerance=0.02)
    targets = {"no slower in bf16": times["bf16"] <= times["float32"]} if device == "cuda" else {}
    table.add("rewritten GCN", times, targets)


def whole_model(table: Table, case: str, device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = export(f"{case}_dynamo", Path(folder), full_size=True)
        model, feed = onnx.load(path), dict(np.load(path.with_suffix(".npz")))
    from_torch, exact = feed.pop("y"), feed.pop("y_fp32")
    for imitate in (None, "bf16"):
        result = on_ort(rewritten(model, device, imitate=imitate), feed, device).result()
        ratio = np.linalg.norm(result - exact) / np.linalg.norm(from_torch - exact)
        print(
            f"{case}, imitate={imitate}: {ratio:.2f}x PyTorch's error",
            *verdicts({"<= 1.5x": ratio <= 1.5}),
            sep=" | ",
        )
    if device == "cuda" and case in TRANSFORMERS:
        times = race(stock_and_welded(model, feed, device), tolerance=0.02)
        table.add(case, times, {"no slower": times["ortweld"] <= times["stock"]})


if __name__ == "__main__":
    settings = arguments(__doc__, "gcn", *(name for name, case in CASES.items() if case.bf16))
    table = Table(settings.save)
    for name in settings.cases:
        graph_network(table, settings.device) if name == "gcn" else whole_model(
            table, name, settings.device
        )
