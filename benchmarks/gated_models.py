"""Models that skip whole blocks, as a gate decides. Every other gate is open."""

from __future__ import annotations

from collections.abc import Callable

import common  # noqa: F401 (it puts models/ on the path)
import torch
from networks import Feed, Net, mlp
from torch import Tensor, nn


def gated(blocks: list[nn.Module], width: int, score: Callable, is_decided: bool) -> nn.Module:
    """With `is_decided`, the same choices are made at export, and no If is left."""

    def forward(m: Net, x: Tensor) -> Tensor:
        for k, (gate, block) in enumerate(zip(m.gates, m.blocks, strict=True)):
            opens = score(gate, x) > 0
            if is_decided:
                x = block(x) if k % 2 else x
            else:
                x = torch.cond(opens, lambda v, f=block: f(v), torch.clone, (x,))
        return x

    gates = nn.ModuleList(nn.Linear(width, 1) for _ in blocks)
    for k, gate in enumerate(gates):
        nn.init.constant_(gate.bias, 5.0 if k % 2 else -5.0)
    return Net(forward, gates=gates, blocks=nn.ModuleList(blocks))


def gated_resnet(is_decided: bool = False, width: int = 64) -> nn.Module:
    def block() -> nn.Module:
        first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        return Net(lambda m, x: (x + m.b(m.a(x).relu())).relu(), a=first, b=second)

    blocks = [block() for _ in range(4)]
    return gated(blocks, width, lambda gate, x: gate(x.mean((0, 2, 3)))[0], is_decided)


def skipping_encoder(is_decided: bool = False, width: int = 256) -> nn.Module:
    def forward(m: Net, x: Tensor) -> Tensor:
        q, k, v = m.qkv(m.norm1(x)).unflatten(-1, (3, 4, width // 4)).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.transpose(-1, -2) / 8).softmax(-1) @ v
        x = x + m.out(mixed.transpose(1, 2).flatten(2))
        return x + m.mlp(m.norm2(x))

    def layer() -> nn.Module:
        norms = {name: nn.LayerNorm(width) for name in ("norm1", "norm2")}
        linears = {"qkv": nn.Linear(width, 3 * width), "out": nn.Linear(width, width)}
        return Net(forward, **norms, **linears, mlp=mlp(width, 4 * width, width, act=nn.GELU))

    return gated([layer() for _ in range(4)], width, lambda gate, x: gate(x).mean(), is_decided)


def fixed(*shape: int) -> Callable[[float], Feed]:
    return lambda scale: {"x": (torch.randn(shape), {})}


MODELS = {
    "gated_resnet": (gated_resnet, fixed(1, 64, 56, 56)),
    "skipping_encoder": (skipping_encoder, fixed(1, 128, 256)),
}
