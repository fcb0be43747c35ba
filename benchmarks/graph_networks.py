"""Whole two-layer graph networks of width 64, on a graph with power-law degrees."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from common import (
    MODELS,
    Contender,
    Feed,
    Table,
    arguments,
    compiled,
    on_ort,
    on_torch,
    power_law_graph,
    race,
    rewritten,
    stock_and_welded,
)
from export import export
from networks import build

SIZES = {"cpu": (20_000, 200_000), "cuda": (169_343, 1_166_243)}
# The layers that PyG can run as a sparse product.
SPARSE = {"cpu": ("gcn", "sage"), "cuda": ("gcn", "sage_mean")}
TARGETS = {
    "gcn_dynamo": {"cpu": 30, "cuda": 3},
    "sage_mean_dynamo": {"cpu": 30, "cuda": 3},
    "sage_max_dynamo": {"cpu": 50, "cuda": 4},
    "gat_legacy": {"cpu": 15, "cuda": 3},
}


def load(name: str) -> onnx.ModelProto:
    if (MODELS / f"{name}.onnx").exists():
        return onnx.load(MODELS / f"{name}.onnx")
    with tempfile.TemporaryDirectory() as folder:
        return onnx.load(export(name, Path(folder), full_size=False))


def on_sparse_path(network: torch.nn.Module, feed: Feed, device: str, loops: bool) -> Contender:
    """PyG given a sparse matrix, whose sort is not timed. GCN puts in self-loops of its own."""
    source, target = torch.from_numpy(feed["edge_index"]).to(device)
    kept, nodes = (source != target) | loops, len(feed["x"])
    order = (target * nodes + source)[kept].argsort()
    offsets = F.pad(target[kept].bincount(minlength=nodes).cumsum(0), (1, 0))
    ones = torch.ones(len(order), device=device)
    matrix = torch.sparse_csr_tensor(offsets, source[kept][order], ones, (nodes, nodes))
    return on_torch(lambda x: network(x, matrix), {"x": feed["x"]}, device)


def compare(table: Table, name: str, device: str, compiles: bool) -> None:
    feed, network = power_law_graph(*SIZES[device]), build(name.rsplit("_", 1)[0]).to(device)
    contenders = stock_and_welded(load(name), feed, device)
    contenders["ortweld again"] = on_ort(rewritten(load(name), device), feed, device)
    contenders["PyG"] = on_torch(network, feed, device)
    if name.startswith(SPARSE[device]):
        contenders["PyG sparse"] = on_sparse_path(network, feed, device, not name.startswith("gcn"))
    if compiles:
        contenders |= compiled(network, feed, device)
    times = race(contenders, tolerance=5e-3 if device == "cuda" else 1e-4)
    peers = (us for key, us in times.items() if not key.startswith("ortweld"))
    targets = {"ahead of PyTorch": times["ortweld"] < min(peers)}
    if factor := TARGETS.get(name, {}).get(device):
        targets[f">= {factor}x stock"] = times["stock"] >= factor * times["ortweld"]
    table.add(name, times, targets)


def scaling(table: Table, device: str) -> None:
    nodes, edges = SIZES[device]
    model = rewritten(load("sage_mean_dynamo"), device)
    for scale in (1, 10):
        contender = on_ort(model, power_law_graph(nodes, scale * edges), device)
        table.add(f"sage_mean_dynamo, {scale * edges} edges", race({"ortweld": contender}))


if __name__ == "__main__":
    settings = arguments(__doc__, *TARGETS, "scaling")
    table = Table(settings.save)
    for case in settings.cases:
        if case == "scaling":
            scaling(table, settings.device)
        else:
            compare(table, case, settings.device, not settings.no_compile)
