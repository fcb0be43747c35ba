"""Exports the models in networks.py.

    python models/export.py                      the small models kept in this folder
    python models/export.py FOLDER PATTERN...    any others, such as 'gat_*', with full-size inputs

A name is CASE_dynamo or CASE_legacy. NAME.npz holds inputs, PyTorch's result "y" and, for a bf16
case, the float32 model's "y_fp32". Models are traced on other sizes than the saved ones, so a size
that an exporter bakes in shows up as an error or a wrong result.
"""

from __future__ import annotations

import io
import logging
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from networks import CASES, build, in_bf16

BOTH = "gcn sage_mean sage_max gat_noloops fixed_tiny bf16_gcn select_elementwise select_linear16"
DYNAMO = """where_sqrt huber softplus srgb cond_elementwise cond_linear16 gine transformerconv
    bf16_sage reduce_mean_self index_add"""
KEPT = [
    *(f"{case}_dynamo" for case in (BOTH + " " + DYNAMO).split()),
    *(f"{case}_legacy" for case in (BOTH + " gat index_add").split()),
]


def save_export(model: torch.nn.Module, feed: dict, path: Path, dynamo: bool) -> None:
    axes = {name: dims for name, (_, dims) in feed.items()}
    sizes = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        torch.onnx.export(
            model, tuple(value for value, _ in feed.values()), path, dynamo=dynamo, verbose=False,
            input_names=list(feed), output_names=["y"], external_data=False, **sizes,
        )  # fmt: skip
    exported = ir.load(path)
    for node in exported.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with local paths
        node.doc_string = None
    ir.save(exported, path)


@torch.no_grad()
def export(name: str, folder: Path, full_size: bool) -> Path:
    case_name, exporter = name.rsplit("_", 1)
    case, original = CASES[case_name], build(case_name)
    model = in_bf16(original) if case.bf16 else original
    path = folder / f"{name}.onnx"
    save_export(model, case.feed(False), path, exporter == "dynamo")
    if full_size or case.bf16:
        feed = {key: value for key, (value, _) in case.feed(full_size).items()}
        results = {"y": model(*feed.values())} | (
            {"y_fp32": original(*feed.values())} if case.bf16 else {}
        )
        np.savez_compressed(
            path.with_suffix(".npz"), **{k: v.numpy() for k, v in (feed | results).items()}
        )
    return path


def main(arguments: list[str]) -> None:
    folder, names = Path(__file__).parent, KEPT
    if arguments:
        folder, patterns = Path(arguments[0]), arguments[1:] or ["*"]
        every = [f"{case}_{exporter}" for case in CASES for exporter in ("dynamo", "legacy")]
        names = [name for name in every if any(fnmatch(name, pattern) for pattern in patterns)]
        if not names:
            sys.exit(f"no model matches; choose from: {' '.join(every)}")
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in names:
        try:
            export(name, folder, full_size=bool(arguments))
            print(name, "ok", flush=True)
        except Exception as problem:  # the exporters refuse some of these models
            print(name, "not exported:", type(problem).__name__, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
