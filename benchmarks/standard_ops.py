"""What `--standard-ops` gains on stock ONNX Runtime, or in onnxruntime-web after `make web`."""

from __future__ import annotations

import logging
import statistics
import sys
from collections.abc import Callable
from functools import partial

import bags
import numpy as np
import onnx
import rows
from common import (
    MODELS,
    Feed,
    Table,
    arguments,
    exported,
    normal,
    on_ort,
    power_law_graph,
    race,
    rewritten,
)

sys.path.append(str(MODELS.parent / "tests"))
from web import run_on_web

NODES, EDGES = 5_000, 50_000


def graph_network(name: str) -> tuple[onnx.ModelProto, Feed]:
    return onnx.load(MODELS / f"{name}.onnx"), power_law_graph(NODES, EDGES)


def edge_network(name: str) -> tuple[onnx.ModelProto, Feed]:
    return exported(name, *rows.MODELS[name]), rows.feed_of(name, 0.25)


def index_add() -> tuple[onnx.ModelProto, Feed]:
    """A ScatterND, which pays for being made right."""
    index = power_law_graph(NODES, EDGES)["edge_index"][1]
    model = onnx.load(MODELS / "index_add_dynamo.onnx")
    arrays = (normal(NODES, 64), index, normal(EDGES, 64))
    return model, {value.name: x for value, x in zip(model.graph.input, arrays, strict=True)}


CASES: dict[str, Callable[[], tuple[onnx.ModelProto, Feed]]] = {
    **{
        name: partial(graph_network, name)
        for name in ("gcn_dynamo", "sage_mean_dynamo", "sage_max_dynamo", "gat_legacy")
    },
    **{name: partial(edge_network, name) for name in ("interaction", "tensor_product")},
    "bags": lambda: bags.workload("sum")[1:],
    "index_add": index_add,
}


def race_on_web(models: dict[str, onnx.ModelProto], feed: Feed) -> dict[str, float]:
    """On one thread, which is all that a page gets unless it is cross-origin isolated."""
    runs = {name: run_on_web(model, feed, threads=1, seconds=2) for name, model in models.items()}
    expected = runs["stock"].outputs[0]
    for name, run in runs.items():
        if not np.linalg.norm(run.outputs[0] - expected) <= 1e-4 * np.linalg.norm(expected):
            sys.exit(f"{name} is wrong")
    return {name: statistics.median(run.microseconds) for name, run in runs.items()}


def main() -> None:
    settings = arguments(__doc__, *CASES, devices=("cpu", "web"))
    logging.disable(logging.WARNING)
    table = Table(settings.save)
    for name in settings.cases:
        model, feed = CASES[name]()
        models = {"stock": model, "standard ops": rewritten(model, "cpu", standard_ops=True)}
        if settings.device == "web":
            times = race_on_web(models, feed)
        else:
            contenders = {key: on_ort(each, feed, "cpu") for key, each in models.items()}
            contenders["ortweld"] = on_ort(rewritten(model, "cpu"), feed, "cpu")
            # Where the exporter wrote a ScatterND, stock loses updates.
            times = race(dict(reversed(contenders.items())), inexact=["stock"])
        target = {"no slower (5%)": times["standard ops"] <= 1.05 * times["stock"]}
        table.add(name, times, {} if name == "index_add" else target)


if __name__ == "__main__":
    main()
