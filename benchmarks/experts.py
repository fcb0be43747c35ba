"""Layers that choose a matrix for each row: granite-3.1-1b's experts, and PyG's FastRGCNConv.

A case is `rgcn`, or a type and a number of tokens. "MoE" is ONNX Runtime's own op for such experts.
Stock and PyTorch copy 48 MB for each token, so they run only the short cases.
"""

from __future__ import annotations

import statistics
from argparse import Namespace

import numpy as np
import onnx
import torch
from common import (
    MODES,
    Table,
    arguments,
    compiled,
    exported,
    on_ort,
    parse,
    race,
    rewritten,
    verdicts,
)
from expert_models import Feed, relational, routed, tokens, typed_edges
from onnx import TensorProto
from turns import Timing, side_by_side

EXPERTS, PICKS, WIDTH, INNER = 32, 8, 1024, 512
TYPES = {"float32": torch.float32, "float16": torch.float16, "bf16": torch.bfloat16}
MOST_COPIED = 64
# With this pass, Inductor 2.11 fails on the one-hot matrix in FastRGCNConv.
torch._inductor.config.optimize_scatter_upon_const_tensor = False


def moe_op(network: torch.nn.Module) -> onnx.ModelProto:
    """In the experts' type throughout. It takes the gates and their values in turns."""
    up, down = network.experts.gate_up_proj, network.experts.down_proj
    mixed = up.view(EXPERTS, 2, INNER, WIDTH).transpose(1, 2).reshape(up.shape)
    weights = {"router": network.router.weight.T, "up": mixed, "down": down}
    to = getattr(TensorProto, str(up.dtype).removeprefix("torch.").upper().replace("32", ""))
    model = parse(
        f"""(float[T,{WIDTH}] x) => (float[T,{WIDTH}] y) {{
        scores = MatMul(x, router) s = Cast<to = {to}>(scores) h = Cast<to = {to}>(x)
        u = Cast<to = {to}>(up) d = Cast<to = {to}>(down)
        o = com.microsoft.MoE<k = {PICKS}, normalize_routing_weights = 1, swiglu_fusion = 1,
            activation_type = "swiglu", activation_alpha = 1.0, activation_beta = 0.0
            >(h, s, u, "", d)
        y = Cast<to = 1>(o) }}""",
        **{name: np.ascontiguousarray(x.detach().float().numpy()) for name, x in weights.items()},
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def prepare(case: str, settings: Namespace) -> Timing:
    device = settings.device
    kind, _, count = case.partition(":")
    edges = 200_000 if device == "cuda" else 50_000

    def build() -> torch.nn.Module:
        if kind == "rgcn":
            return relational(64, 12)
        return routed("granitemoe", EXPERTS, PICKS, WIDTH, INNER, TYPES[kind])

    def inputs(scale: float) -> Feed:
        if kind == "rgcn":
            return typed_edges(int(scale * edges / 10), int(scale * edges), 64, 12)
        return tokens(int(count) if scale == 1 else 3, WIDTH)

    model = exported(f"experts_{kind}", build, inputs, routed)
    torch.manual_seed(0)
    network = build().eval()
    feed = {name: x.numpy() for name, (x, _) in inputs(1).items()}
    found = {"ortweld": on_ort(rewritten(model, device), feed, device)}
    has_kernels = kind != "bf16" or device == "cuda"
    if count and has_kernels:
        found["MoE"] = on_ort(moe_op(network), feed, device)
    if int(count or 0) <= MOST_COPIED:
        found |= {"stock": on_ort(model, feed, device)} if has_kernels else {}
        found |= {} if settings.no_compile else compiled(network.to(device), feed, device)

    def timing(table: Table) -> None:
        # A router whose scores are rounded otherwise picks other experts for a few tokens.
        times = race(found, 1e-4 if device == "cpu" and "16:" not in case else 0.1)
        targets = {"no slower than MoE": times["ortweld"] <= times["MoE"]} if "MoE" in times else {}
        if gain := gain_over_compile(times):
            targets[">= 1x torch.compile"] = gain >= 1
        table.add(case, times, targets)

    return timing


def gain_over_compile(times: dict[str, float]) -> float | None:
    peers = [times[mode] for mode in MODES if mode in times]
    return min(peers) / times["ortweld"] if peers else None


if __name__ == "__main__":
    sizes = (f"{kind}:{count}" for kind in ("float32", "bf16") for count in (1, 16, 512, 4096))
    settings = arguments(__doc__, *sizes, "rgcn")
    gains = list(filter(None, map(gain_over_compile, side_by_side(prepare, settings).values())))
    if gains and settings.device == "cuda":
        mean = statistics.geometric_mean(gains)
        print(f"geometric mean: {mean:.2f}x torch.compile", *verdicts({">= 1.5x": mean >= 1.5}))
