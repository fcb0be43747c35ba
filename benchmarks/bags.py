"""EmbeddingBag, which both exporters write as a Loop, beside stock and PyTorch eager."""

from __future__ import annotations

import logging
from functools import partial

import numpy as np
import onnx
import torch
from common import Table, arguments, exported, on_torch, race, stock_and_welded
from networks import Feed, Net, mlp

ROWS, WIDTH, BAGS, LONGEST = 50_000, 64, 2048, 40
CASES = {
    "sum": {"mode": "sum"},
    "mean": {"mode": "mean"},
    "max": {"mode": "max"},
    "weighted": {"mode": "sum", "weighted": True},
    "float16": {"mode": "sum", "dtype": torch.float16},
    "eight_tables": {"mode": "sum", "tables": 8},
}


def recommender(mode: str, dtype: torch.dtype = torch.float32, tables: int = 1, **_: bool) -> Net:
    def forward(net: Net, *inputs: torch.Tensor) -> torch.Tensor:
        return net.head(torch.cat([table(*inputs).float() for table in net.tables], 1))

    every = (torch.nn.EmbeddingBag(ROWS, WIDTH, mode=mode, dtype=dtype) for _ in range(tables))
    return Net(forward, tables=torch.nn.ModuleList(every), head=mlp(tables * WIDTH, WIDTH, 1))


def inputs(bags: int, weighted: bool) -> Feed:
    lengths = torch.randint(0, LONGEST, (bags,))
    count = int(lengths.sum())
    return {
        "ids": (torch.randint(ROWS, (count,)), {0: "E"}),
        "offsets": (lengths.cumsum(0) - lengths, {0: "B"}),
        **({"weights": (torch.randn(count), {0: "E"})} if weighted else {}),
    }


def workload(name: str) -> tuple[Net, onnx.ModelProto, dict[str, np.ndarray]]:
    build, weighted = partial(recommender, **CASES[name]), "weighted" in CASES[name]
    model = exported(f"bags_{name}", build, lambda _: inputs(6, weighted), recommender)
    torch.manual_seed(0)  # as for the export
    network = build().eval()
    return network, model, {key: x.numpy() for key, (x, _) in inputs(BAGS, weighted).items()}


def main() -> None:
    settings = arguments(__doc__, *CASES)
    logging.disable(logging.WARNING)
    table, device = Table(settings.save), settings.device
    for name in settings.cases:
        network, model, feed = workload(name)
        contenders = {"eager": on_torch(network.to(device), feed, device)}
        times = race(contenders | stock_and_welded(model, feed, device), tolerance=5e-3)
        table.add(name, times, {"level with eager (5%)": times["ortweld"] <= 1.05 * times["eager"]})


if __name__ == "__main__":
    main()
