"""Layers that choose a matrix for each row, from transformers and PyG.

As a script it exports the small ones in experts/, with inputs and PyTorch's results.
"""

from __future__ import annotations

import importlib
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from export import save_export
from networks import Net
from torch import Tensor, nn
from torch_geometric.nn import FastRGCNConv

Feed = dict[str, tuple[Tensor, dict[int, str]]]


def routed(
    family: str, count: int, picks: int, width: int, inner: int, dtype: torch.dtype = torch.float32
) -> nn.Module:
    """A router, and the experts of one of transformers' model types."""

    def forward(m: Net, x: Tensor) -> Tensor:
        scores, chosen = m.router(x).topk(picks)
        return m.experts(x.to(dtype), chosen, scores.softmax(-1).to(dtype)).float()

    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=width,
        intermediate_size=inner,
        num_local_experts=count,
        experts_implementation="batched_mm",
    )
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    experts = getattr(modeling, type(config).__name__.replace("Config", "Experts"))(config)
    for weight in experts.parameters():
        nn.init.normal_(weight, std=width**-0.5)
    return Net(forward, router=nn.Linear(width, count, bias=False), experts=experts.to(dtype))


def relational(width: int, relations: int, **settings: int) -> nn.Module:
    layer = FastRGCNConv(width, width, relations, **settings)
    return Net(lambda m, *graph: m.layer(*graph).relu(), layer=layer)


def tokens(count: int, width: int) -> Feed:
    return {"x": (torch.randn(count, width), {0: "T"})}


def typed_edges(nodes: int, edges: int, width: int, relations: int) -> Feed:
    return {
        "x": (torch.randn(nodes, width), {0: "N"}),
        "edge_index": (torch.randint(nodes, (2, edges)), {1: "E"}),
        "edge_type": (torch.randint(relations, (edges,)), {0: "E"}),
    }


def few_tokens(scale: int) -> Feed:
    return tokens(5 * scale, 16)


def few_edges(scale: int) -> Feed:
    return typed_edges(5 * scale, 17 * scale, 32, 3)


KEPT: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Feed]]] = {
    "granite_dynamo": (lambda: routed("granitemoe", 4, 2, 16, 8), few_tokens),
    "granite_legacy": (lambda: routed("granitemoe", 4, 2, 16, 8), few_tokens),
    "granite_bf16_dynamo": (lambda: routed("granitemoe", 4, 2, 16, 8, torch.bfloat16), few_tokens),
    "granite_f16_dynamo": (lambda: routed("granitemoe", 4, 2, 16, 8, torch.float16), few_tokens),
    "gpt_oss_dynamo": (lambda: routed("gpt_oss", 4, 2, 16, 8), few_tokens),
    "rgcn_dynamo": (lambda: relational(32, 3), few_edges),
    "rgcn_legacy": (lambda: relational(32, 3), few_edges),
    "rgcn_bases_dynamo": (lambda: relational(32, 3, num_bases=2), few_edges),
    "rgcn_blocks_dynamo": (lambda: relational(32, 3, num_blocks=2), few_edges),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    folder = Path(__file__).with_name("experts")
    folder.mkdir(exist_ok=True)
    for name, (build, feed) in KEPT.items():
        torch.manual_seed(0)
        model = build().eval()
        save_export(model, feed(1), folder / f"{name}.onnx", name.endswith("dynamo"))
        given = {key: value for key, (value, _) in feed(2).items()}
        np.savez_compressed(folder / f"{name}.npz", **given, y=model(*given.values()))
