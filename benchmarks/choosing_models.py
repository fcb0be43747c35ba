"""Models that sample images or select neighbours, each with a way to make its inputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import common  # noqa: F401 (it puts models/ on the path)
import edge_models
import torch
import torch.nn.functional as F
from networks import Feed, Net, op
from torch import Tensor, nn


def raft_lookup(first: Tensor, second: Tensor, flow: Tensor, radius: int = 4) -> Tensor:
    """RAFT's correlation pyramid, and four lookups of a 9 x 9 window around each pixel's match."""
    b, c, h, w = first.shape
    pyramid = [(first.flatten(2).transpose(1, 2) @ second.flatten(2) / c**0.5).view(-1, 1, h, w)]
    for _ in range(3):
        pyramid.append(F.avg_pool2d(pyramid[-1], 2))
    steps = partial(torch.arange, device=flow.device, dtype=flow.dtype)
    offsets = steps(-radius, radius + 1)
    window = torch.stack(torch.meshgrid(offsets, offsets, indexing="ij"), -1)
    at = flow + torch.stack(torch.meshgrid(steps(w), steps(h), indexing="xy"), -1)
    for _ in range(4):
        found = []
        for level, volume in enumerate(pyramid):
            x, y = (at.view(-1, 1, 1, 2) / 2**level + window).split(1, -1)
            across, down = volume.size(3) - 1, volume.size(2) - 1
            grid = torch.cat([2 * x / across - 1, 2 * y / down - 1], -1)
            found.append(F.grid_sample(volume, grid, align_corners=True).view(b, h, w, -1))
        features = torch.cat(found, -1)
        at = at + 0.1 * features[..., 40:42]
    return features


def flows(scale: float) -> Feed:
    batch = max(int(scale), 2)
    maps = {name: (torch.randn(batch, 256, 48, 64), {0: "B"}) for name in ("first", "second")}
    return {**maps, "flow": (2 * torch.randn(batch, 48, 64, 2), {0: "B"})}


def dgcnn(k: int = 20) -> nn.Module:
    """The classifier of Dynamic Graph CNN, which finds neighbours anew in each of four layers."""

    def edge_features(x: Tensor) -> Tensor:
        b, c, n = x.shape
        inner = -2 * (x.transpose(2, 1) @ x)
        length = (x**2).sum(1, keepdim=True)
        near = (-length - inner - length.transpose(2, 1)).topk(k, -1)[1]
        near = near + n * torch.arange(b, device=x.device).view(-1, 1, 1)
        points = x.transpose(2, 1).contiguous()
        others = points.view(b * n, c)[near.view(-1)].view(b, n, k, c)
        centre = points.view(b, n, 1, c).repeat(1, 1, k, 1)
        return torch.cat([others - centre, centre], 3).permute(0, 3, 1, 2).contiguous()

    def forward(m: Net, x: Tensor) -> Tensor:
        layers = []
        for conv in m.convs:
            x = conv(edge_features(x)).amax(-1)
            layers.append(x)
        x = m.embed(torch.cat(layers, 1))
        return m.head(torch.cat([x.amax(-1), x.mean(-1)], 1))

    def block(conv: nn.Module, norm: nn.Module) -> nn.Module:
        return nn.Sequential(conv, norm, nn.LeakyReLU(0.2))

    widths = [(3, 64), (64, 64), (64, 128), (128, 256)]
    convs = (block(nn.Conv2d(2 * a, b, 1, bias=False), nn.BatchNorm2d(b)) for a, b in widths)
    embed = block(nn.Conv1d(512, 1024, 1, bias=False), nn.BatchNorm1d(1024))
    return Net(forward, convs=nn.ModuleList(convs), embed=embed, head=nn.Linear(2048, 40))


def point_clouds(scale: float) -> Feed:
    return {"x": (torch.randn(max(int(4 * scale), 2), 3, 1024), {0: "B"})}


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[float], Feed]]] = {
    "raft_lookup": (op(raft_lookup), flows),
    "dgcnn": (dgcnn, point_clouds),
    "particle_net": edge_models.MODELS["particle_net"],
}
