"""Peak memory beside stock's, as `ortweld bench` measures it: inputs are not counted."""

from __future__ import annotations

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx
import rows
import scatter
from common import (
    MODELS,
    THREADS,
    Feed,
    Table,
    arguments,
    exported,
    normal,
    power_law_graph,
    rewritten,
)

from ortweld.checking.measuring import measure

NODES, EDGES = 20_000, 1_000_000
CASES = (
    *("scatter", "gcn_dynamo", "sage_max_dynamo", "gat_legacy"),
    *("gatv2", "graph_transformer", "gated_graph", "link_scores", "edge_conv", "interaction"),
)


def megabytes(model: onnx.ModelProto, feed: Feed) -> float:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process,
    ):
        onnx.save(model, path := Path(folder, "model.onnx"))
        footprint = fresh_process.submit(measure, path, dict(feed), "cpu", THREADS).result()
    return footprint.peak_bytes / 1e6


def case(name: str) -> tuple[onnx.ModelProto, Feed]:
    if name == "scatter":
        return scatter.model_of(64), scatter.feed_of(EDGES, 64, NODES)
    if name == "interaction":
        wide = {"x": normal(NODES, 128), "edge_attr": normal(EDGES, 128)}
        return exported(name, *rows.MODELS[name]), power_law_graph(NODES, EDGES) | wide
    if name in rows.MODELS:
        return exported(name, *rows.MODELS[name]), power_law_graph(NODES, EDGES)
    return onnx.load(MODELS / f"{name}.onnx"), power_law_graph(NODES, EDGES)


if __name__ == "__main__":
    settings = arguments(__doc__, *CASES, devices=["cpu"])
    one_tensor = EDGES * 64 * 4 / 1e6
    print(f"{EDGES} edges into {NODES} rows: one edges x features tensor is {one_tensor:.0f} MB")
    table = Table(settings.save, unit="MB")
    for name in settings.cases:
        model, feed = case(name)
        stock, welded = (megabytes(m, feed) for m in (model, rewritten(model, "cpu")))
        targets = {"less than that tensor": welded < one_tensor}
        if name == "interaction":  # it has to keep its edges' state from one step to the next
            targets = {"at most a third of stock's": 3 * welded <= stock}
        table.add(name, {"stock": stock, "ortweld": welded}, targets)
