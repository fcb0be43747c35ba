"""Exports single operations that the exporters spell wrongly or slowly, into spellings/.

CASE_EXPORTER.onnx is traced on other sizes than those of CASE.npz, which holds inputs and PyTorch's
result "y". EXPORTER is dynamo, legacy, or opset11 for the legacy one at that opset.
"""

from __future__ import annotations

import logging
import warnings
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from networks import Case, Feed, op, wide
from torch_geometric.utils import scatter, softmax

FOLDER = Path(__file__).with_name("spellings")


def rows(full: bool) -> Feed:
    """Indices repeat, and the last rows get none."""
    n, e = (12, 30) if full else (9, 7)
    return {
        "x": (torch.randn(n, 4), {0: "N"}),
        "i": (torch.randint(n - 2, (e,)), {0: "E"}),
        "u": (torch.randn(e, 4), {0: "E"}),
    }


def mean(x, i, u, include_self):
    return x.scatter_reduce(0, wide(i, u), u, "mean", include_self=include_self)


ON_ROWS = {
    "index_add legacy opset11": lambda x, i, u: x.index_add(0, i, u),
    "index_add_columns legacy": lambda x, i, u: x.t().index_add(1, i, u.t()),
    "index_put legacy opset11": lambda x, i, u: x.index_put((i,), u, accumulate=True),
    "index_put_pairs legacy": lambda x, i, u: x.index_put((i, i % 4), u[:, 0], accumulate=True),
    "scatter_mean opset11": lambda x, i, u: scatter(u, i, 0, x.size(0), "mean"),
    "scatter_add opset11": lambda x, i, u: x.scatter_add(0, wide(i, u), u),
    "mean_self dynamo": lambda x, i, u: mean(x, i, u, True),
    "mean_noself dynamo": lambda x, i, u: mean(x, i, u, False),
    "mean_integers dynamo": lambda x, i, u: mean((9 * x).long(), i, (9 * u).long(), False),
    "mean_columns dynamo": lambda x, i, u: x.t().scatter_reduce(1, wide(i, u).t(), u.t(), "mean"),
    "max legacy": lambda x, i, u: scatter(u, i, 0, x.size(0), "max"),
    "min_columns legacy": lambda x, i, u: scatter(u.t(), i, 1, x.size(0), "min"),
    "softmax legacy": lambda x, i, u: softmax(10 * u - 100, i, num_nodes=x.size(0)),
    # These are right as they are, and look like the above.
    "marks legacy dynamo": lambda x, i, u: x + torch.zeros_like(x).index_put((i,), x[i]),
    "max_with_zeros legacy": lambda x, i, u: torch.zeros_like(x).scatter_reduce(
        0, wide(i, u), u, "amax"
    ),
}
CASES = {names: Case(op(function), rows) for names, function in ON_ROWS.items()}


@torch.no_grad()
def export(name: str, exporters: list[str], case: Case) -> None:
    torch.manual_seed(0)
    model, traced = case.model().eval(), case.feed(False)
    feed = {key: value for key, (value, _) in case.feed(True).items()}
    arrays = feed | {"y": model(*feed.values())}
    np.savez(FOLDER / f"{name}.npz", **{key: value.numpy() for key, value in arrays.items()})
    axes = {key: dims for key, (_, dims) in traced.items()}
    settings = {
        "dynamo": {"dynamo": True, "dynamic_shapes": (tuple(axes.values()),)},
        "legacy": {"dynamo": False, "dynamic_axes": axes},
        "opset11": {"dynamo": False, "dynamic_axes": axes, "opset_version": 11},
    }
    for exporter in exporters:
        path = FOLDER / f"{name}_{exporter}.onnx"
        torch.onnx.export(
            model, tuple(value for value, _ in traced.values()), path, verbose=False,
            input_names=list(traced), output_names=["y"], external_data=False, **settings[exporter],
        )  # fmt: skip
        exported = ir.load(path)
        for node in exported.graph.all_nodes():
            node.doc_string = None
            for key in node.metadata_props.keys() - {"pkg.torch.onnx.fx_node"}:
                del node.metadata_props[key]  # stack traces, with local paths
        ir.save(exported, path)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    FOLDER.mkdir(exist_ok=True)
    for names, case in CASES.items():
        name, *exporters = names.split()
        export(name, exporters, case)
