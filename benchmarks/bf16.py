"""bf16 models: their error beside PyTorch's own, and their speed beside float32 or stock.

The cases from bert768 on are for the CPU, where stock runs their float32 twins. The target beside
torch.compile is for a processor with AMX.
"""

from __future__ import annotations

import os
import tempfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import torch
from checkpoints import (
    CHECKPOINTS,
    exported,
    images,
    padded_tokens,
    report_distance,
    running,
    welded,
)
from common import (
    MODELS,
    Contender,
    Table,
    arguments,
    compile_for,
    normal,
    on_ort,
    on_torch,
    parse,
    power_law_graph,
    race,
    rewritten,
    stock_and_welded,
    verdicts,
)
from export import export
from networks import CASES

TRANSFORMERS = ("bf16_bert", "bf16_llama", "bf16_bert_eager", "bf16_llama_eager")
DEPLOYED = {
    "bert768": padded_tokens(4, 128),
    "llama1024": padded_tokens(4, 128),
    "resnet18": images(4, 3, 224, 224),
    "convnext": images(1, 3, 224, 224),
    "mobilenet": images(1, 3, 224, 224),
    "efficientnet": images(1, 3, 224, 224),
}
SPEEDUPS = {"bert768": 1.0, "llama1024": 1.0, "mobilenet": 0.9, "efficientnet": 0.9}
# The number of matrices, their rows, the depth and the columns.
BATCHES = {
    **dict.fromkeys([(8, 1024, 1024, 1), (8, 1024, 1024, 4), (2048, 64, 64, 1)], 1.5),
    **dict.fromkeys([(20_000, 4, 4, 4), (4096, 16, 16, 16), (512, 128, 16, 128)], 0.9),
    **dict.fromkeys([(512, 128, 64, 128), (512, 256, 3, 64), (4096, 256, 8, 1)], 0.9),
}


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


def deployed_model(table: Table, name: str, folder: Path, compiles: bool) -> None:
    feed, bf16 = DEPLOYED[name], torch.bfloat16
    path = welded(name, bf16, folder)
    contenders = {
        "stock": running(exported(name, torch.float32, folder), feed, torch.float32),
        "ortweld": running(path, feed, bf16),
    }
    for way in ("avx512_bf16", "float32"):
        os.environ["ORTWELD_BF16"] = way
        contenders[f"by {way}"] = running(path, feed, bf16)
    del os.environ["ORTWELD_BF16"]
    if name == "resnet18":
        contenders["emulated"] = running(welded(name, bf16, folder, skip="dense"), feed, bf16)
    if compiles:
        network = compile_for("cpu", CHECKPOINTS[name].build(bf16))
        arrays = {key: x.numpy() for key, x in feed.items()}
        contenders["torch.compile"] = on_torch(lambda *x: network(*x)[0], arrays, "cpu")
    times = race(contenders, tolerance=0.05)
    targets = {}
    if name == "resnet18":
        targets["twice as fast as emulated"] = 2 * times["ortweld"] <= times["emulated"]
    if factor := SPEEDUPS.get(name):
        targets[f">= {factor}x"] = times["stock"] >= factor * times["ortweld"]
    if compiles and name in ("bert768", "llama1024"):
        targets[">= 1.1x torch.compile"] = times["torch.compile"] >= 1.1 * times["ortweld"]
    table.add(name, times, targets)
    report_distance(name, [feed], exported(name, torch.float32, folder), bf16=path)


def batches(table: Table) -> None:
    graph = "(TYPE[B,M,K] a, TYPE[B,K,N] b) => (TYPE[B,M,N] y) { y = MatMul(a, b) }"
    wide = parse(graph.replace("TYPE", "float"))
    narrow = rewritten(parse(graph.replace("TYPE", "bfloat16")), "cpu")
    for (count, rows, depth, width), factor in BATCHES.items():
        feed = {"a": normal(count, rows, depth), "b": normal(count, depth, width)}
        halves = {name: x.astype(ml_dtypes.bfloat16) for name, x in feed.items()}
        contenders = {"stock": on_ort(wide, feed, "cpu"), "ortweld": on_ort(narrow, halves, "cpu")}
        times = race(contenders, tolerance=0.01)
        targets = {f">= {factor}x": times["stock"] >= factor * times["ortweld"]}
        table.add(f"{count} x {rows} x {depth} x {width}", times, targets)


def products(table: Table) -> None:
    """Beside oneDNN, which PyTorch calls, on the model's weights and on a packed copy of them."""
    mkldnn = torch.ops.mkldnn
    for rows, depth, width in (
        (1, 4096, 4096),
        (64, 576, 1536),
        (512, 768, 3072),
        (512, 3072, 768),
    ):
        x, w = (normal(n, depth).astype(ml_dtypes.bfloat16) for n in (rows, width))
        graph = (
            f"(bfloat16[N,{depth}] x) => (bfloat16[N,{width}] y) {{ y = Gemm<transB = 1>(x, w) }}"
        )
        left, right = (torch.from_numpy(a.astype(np.float32)).bfloat16() for a in (x, w))
        contenders = {"ortweld": on_ort(rewritten(parse(graph, w=w), "cpu"), {"x": x}, "cpu")}
        for name, b in (("oneDNN", right), ("packed", mkldnn._reorder_linear_weight(right, rows))):
            run = partial(mkldnn._linear_pointwise, left, b, None, "none", [], "")
            contenders[name] = Contender(run, lambda run=run: run().float().numpy())
        table.add(f"{rows} x {depth} x {width}", race(contenders, tolerance=0.01))


if __name__ == "__main__":
    small = [name for name, case in CASES.items() if case.bf16]
    settings = arguments(__doc__, "gcn", *small, *DEPLOYED, "products", "batches")
    table = Table(settings.save)
    for name in settings.cases:
        if name == "gcn":
            graph_network(table, settings.device)
        elif name in small:
            whole_model(table, name, settings.device)
        elif settings.device == "cpu" and name == "products":
            products(table)
        elif settings.device == "cpu" and name == "batches":
            batches(table)
        elif settings.device == "cpu":
            with tempfile.TemporaryDirectory() as folder:
                deployed_model(table, name, Path(folder), not settings.no_compile)
