"""Models whose time goes into arithmetic on edges, each with a way to make its inputs."""

from __future__ import annotations

from collections.abc import Callable

import common  # noqa: F401 (it puts models/ on the path)
import torch
import torch_geometric.nn as pyg
from networks import Feed, H, Net, mlp, op, two_layers
from torch import Tensor, nn

GRID, CANVAS = 128 * 128, (496, 432)


def graph(
    *names: str, width: int = H, nodes: int = 20_000, degree: int = 10
) -> Callable[[float], Feed]:
    """An unsorted graph with power-law degrees and no self-loops."""

    def feed(scale: float) -> Feed:
        n = int(nodes * scale)
        popularity = (torch.randperm(n) + 1.0) ** -0.5
        edges = torch.multinomial(popularity, 2 * n * degree, replacement=True).view(2, -1)
        edges[1] = torch.where(edges[0] == edges[1], (edges[1] + 1) % n, edges[1])
        tensors: Feed = {
            "x": (torch.randn(n, width), {0: "N"}),
            "pos": (torch.randn(n, 3), {0: "N"}),
            "edge_index": (edges, {1: "E"}),
            "reverse": (torch.arange(n * degree) ^ 1, {0: "E"}),
        }
        if "edge_attr" in names:
            tensors["edge_attr"] = torch.randn(n * degree, width), {0: "E"}
        return {name: tensors[name] for name in names}

    return feed


def cameras(scale: float) -> Feed:
    pixels, depths = int(4224 * scale), 59
    return {
        "features": (torch.randn(pixels, H), {0: "P"}),
        "depth": (torch.randn(pixels, depths), {0: "P"}),
        "cell": (torch.randint(GRID, (pixels, depths)), {0: "P"}),
    }


def pillars(scale: float) -> Feed:
    count = int(12_000 * min(scale, 1))
    cells = torch.randperm(CANVAS[0] * CANVAS[1])[:count]
    return {"features": (torch.randn(count, H), {0: "P"}), "cell": (cells, {0: "P"})}


def add_rows(rows: Tensor, index: Tensor, like: Tensor) -> Tensor:
    spread = index.view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
    return rows.new_zeros(like.size(0), *rows.shape[1:]).scatter_add(0, spread, rows)


def painn(radial: int = 20, cutoff: float = 5.0) -> nn.Module:
    """Two equivariant message blocks, with scalar and vector features."""

    def forward(m: Net, s: Tensor, pos: Tensor, ei: Tensor) -> Tensor:
        offset = pos[ei[0]] - pos[ei[1]]
        d = offset.norm(dim=-1, keepdim=True)
        basis = torch.sin(d * torch.arange(1, radial + 1, device=d.device) * torch.pi / cutoff) / d
        fade = torch.where(d < cutoff, 0.5 * (torch.cos(d * torch.pi / cutoff) + 1), 0.0)
        v = pos[:, :, None] * s[:, None, :]
        for scalar, filter_ in zip(m.scalar, m.filter, strict=True):
            ds, along, across = (scalar(s)[ei[0]] * filter_(basis) * fade).split(H, -1)
            dv = along[:, None] * (offset / d)[..., None] + across[:, None] * v[ei[0]]
            s, v = s + add_rows(ds, ei[1], s), v + add_rows(dv, ei[1], s)
        return s + v.square().sum(1)

    scalar = nn.ModuleList(mlp(H, H, 3 * H, act=nn.SiLU) for _ in range(2))
    filters = nn.ModuleList(nn.Linear(radial, 3 * H) for _ in range(2))
    return Net(forward, scalar=scalar, filter=filters)


def link_scores(x: Tensor, ei: Tensor) -> Tensor:
    return (x[ei[0]] * x[ei[1]]).sum(-1).sigmoid()


def lennard_jones(pos: Tensor, ei: Tensor) -> Tensor:
    offset = pos[ei[0]] - pos[ei[1]]
    r2 = offset.square().sum(-1, keepdim=True) + 0.5
    inverse6 = (1 / r2) ** 3
    force = torch.where(r2 < 6.25, 24 * inverse6 * (2 * inverse6 - 1) / r2, 0.0) * offset
    return add_rows(force, ei[0], pos) - add_rows(force, ei[1], pos)


def lift_splat(features: Tensor, depth: Tensor, cell: Tensor) -> Tensor:
    """Camera features, spread along each ray and summed into a bird's-eye grid."""
    lifted = (depth.softmax(-1)[:, :, None] * features[:, None, :]).flatten(0, 1)
    return lifted.new_zeros(GRID, H).scatter_add(0, cell.reshape(-1, 1).expand(-1, H), lifted)


def pillar_canvas(features: Tensor, cell: Tensor) -> Tensor:
    """PointPillars' scatter into a channels-first image."""
    canvas = features.new_zeros(H, CANVAS[0] * CANVAS[1])
    canvas[:, cell] = features.t()
    return canvas.view(1, H, *CANVAS)


NODES = graph("x", "edge_index")
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[float], Feed]]] = {
    "gatv2": (two_layers(lambda: pyg.GATv2Conv(H, H // 4, 4, add_self_loops=False)), NODES),
    "graph_transformer": (two_layers(lambda: pyg.TransformerConv(H, H // 4, 4)), NODES),
    "gated_graph": (two_layers(lambda: pyg.ResGatedGraphConv(H, H)), NODES),
    "painn": (painn, graph("x", "pos", "edge_index", nodes=4000, degree=30)),
    "link_scores": (op(link_scores), NODES),
    "lennard_jones": (op(lennard_jones), graph("pos", "edge_index", degree=40)),
    "lift_splat": (op(lift_splat), cameras),
    "pillar_canvas": (op(pillar_canvas), pillars),
}
