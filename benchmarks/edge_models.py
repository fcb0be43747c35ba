"""Models that run a small network on every edge, each with a way to make its inputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import common  # noqa: F401 (it puts models/ on the path)
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from networks import Feed, H, Net, mlp, two_layers
from row_models import NODES, add_rows, graph
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

POINTS = 128


def block(*sizes: int) -> nn.Module:
    return mlp(*sizes, act=nn.SiLU).append(nn.LayerNorm(sizes[-1]))


def interaction(width: int = 128, steps: int = 2) -> nn.Module:
    """The processor of MeshGraphNets and GraphCast."""

    def forward(m: Net, x: Tensor, ei: Tensor, e: Tensor) -> Tensor:
        for edge, node in zip(m.edge, m.node, strict=True):
            e = e + edge(torch.cat([e, x[ei[0]], x[ei[1]]], -1))
            x = x + node(torch.cat([x, add_rows(e, ei[1], x)], -1))
        return x

    def blocks(parts: int) -> nn.Module:
        return nn.ModuleList(block(parts * width, width, width) for _ in range(steps))

    return Net(forward, edge=blocks(3), node=blocks(2))


def tracker(w: int = 32, steps: int = 3) -> nn.Module:
    """Particle tracking: shared weights, messages in both directions, and a score per edge."""

    def forward(m: Net, x: Tensor, ei: Tensor) -> Tensor:
        start, end = ei[0], ei[1]
        e = m.encode(torch.cat([x[start], x[end]], 1))
        for _ in range(steps):
            x = x + m.node(torch.cat([x, add_rows(e, end, x) + add_rows(e, start, x)], 1))
            e = e + m.edge(torch.cat([x[start], x[end], e], 1))
        return m.score(torch.cat([x[start], x[end], e], 1)).squeeze(-1).sigmoid()

    blocks = {name: block(k * w, w, w) for name, k in (("encode", 2), ("node", 2), ("edge", 3))}
    return Net(forward, **blocks, score=mlp(3 * w, w, 1))


def egnn() -> nn.Module:
    def forward(m: Net, x: Tensor, pos: Tensor, ei: Tensor) -> Tensor:
        offset = pos[ei[0]] - pos[ei[1]]
        square = offset.square().sum(-1, keepdim=True)
        message = F.silu(m.edge(torch.cat([x[ei[0]], x[ei[1]], square], -1)))
        moved = pos + add_rows(offset * m.move(message), ei[0], x) / 10
        return torch.cat([x + m.node(torch.cat([x, add_rows(message, ei[0], x)], -1)), moved], -1)

    net = partial(mlp, act=nn.SiLU)
    return Net(forward, edge=net(2 * H + 1, H, H), move=net(H, H, 1), node=net(2 * H, H, H))


def dmpnn(depth: int = 3) -> nn.Module:
    """Directed message passing over bonds, as in molecular property prediction."""

    def forward(m: Net, x: Tensor, ei: Tensor, e: Tensor, reverse: Tensor) -> Tensor:
        first = m.start(torch.cat([x[ei[0]], e], 1))
        h = first.relu()
        for _ in range(depth - 1):
            h = (first + m.step(add_rows(h, ei[1], x)[ei[0]] - h[reverse])).relu()
        return m.end(torch.cat([x, add_rows(h, ei[1], x)], 1)).relu()

    step = nn.Linear(H, H, bias=False)
    return Net(forward, start=nn.Linear(2 * H, H), step=step, end=nn.Linear(2 * H, H))


def cgconv() -> nn.Module:
    return Net(lambda m, *inputs: m.conv(*inputs), conv=pyg.CGConv(H, dim=H))


def particle_net(k: int = 16) -> nn.Module:
    """A dynamic graph: nearest neighbours within each cloud, then an edge convolution."""

    def forward(m: Net, x: Tensor) -> Tensor:
        length = x.square().sum(-1, keepdim=True)
        near = (2 * (x @ x.transpose(1, 2)) - length - length.transpose(1, 2)).topk(k, -1)[1]
        near = near + POINTS * torch.arange(x.size(0), device=x.device)[:, None, None]
        others = x.reshape(-1, H)[near.reshape(-1)].view(-1, POINTS, k, H)
        centre = x[:, :, None].expand_as(others)
        return (x + m.conv(torch.cat([centre, others - centre], -1)).mean(2)).relu().mean(1)

    return Net(forward, conv=mlp(2 * H, H, H))


def clouds(scale: float) -> Feed:
    return {"x": (torch.randn(max(int(32 * scale), 3), POINTS, H), {0: "B"})}


def tensor_product(width: int = 16) -> nn.Module:
    """An equivariant convolution as e3nn spells it: small einsums on every edge."""

    def forward(m: Net, x: Tensor, pos: Tensor, ei: Tensor) -> Tensor:
        offset = pos[ei[0]] - pos[ei[1]]
        vectors, weights = x[ei[0]].view(-1, width, 3), m.radial(offset.norm(dim=-1, keepdim=True))
        pairs = torch.einsum("zui,zj->zuij", vectors, offset).flatten(2)
        mixed = torch.einsum("zup,pk->zuk", pairs, m.coupling.weight)
        return add_rows(torch.einsum("zu,zuk->zuk", weights, mixed), ei[1], x).flatten(1)

    return Net(forward, radial=mlp(1, 16, width, act=nn.SiLU), coupling=nn.Embedding(9, 5))


def forces() -> nn.Module:
    """A force field: the gradient of a continuous-filter energy, traced as a forward pass."""

    def energy(m: Net, x: Tensor, pos: Tensor, ei: Tensor) -> Tensor:
        distance = (pos[ei[0]] - pos[ei[1]]).square().sum(-1, keepdim=True).sqrt()
        basis = (-(distance - m.centres).square()).exp()
        return m.head(add_rows(m.atom(x)[ei[0]] * m.filter(basis), ei[1], x)).sum()

    net = partial(mlp, act=nn.Tanh)
    field = Net(energy, atom=nn.Linear(H, H), filter=net(32, H, H), head=net(H, H, 1))
    field.register_buffer("centres", torch.linspace(0, 5, 32))

    def gradient(x: Tensor, pos: Tensor, ei: Tensor) -> Tensor:
        pos = pos.detach().requires_grad_()
        with torch.enable_grad():
            return -torch.autograd.grad(field(x, pos, ei), pos)[0]

    field.requires_grad_(False)
    examples = [x for x, _ in ATOMS()(0.01).values()]
    traced = make_fx(gradient, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*examples)
    for node in traced.graph.nodes:  # the trace has written down its device
        if "device" in node.kwargs:
            node.kwargs = {key: x for key, x in node.kwargs.items() if key != "device"}
    traced.recompile()
    return Net(lambda m, *inputs: m.traced(*inputs), traced=traced)


ATOMS = partial(graph, "x", "pos", "edge_index", nodes=4000, degree=30)
BONDS = partial(graph, "x", "edge_index", "edge_attr")
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[float], Feed]]] = {
    "interaction": (interaction, BONDS(width=128, nodes=10_000)),
    "tracker": (tracker, graph("x", "edge_index", width=32)),
    "egnn": (egnn, ATOMS()),
    "dmpnn": (dmpnn, BONDS("reverse", nodes=40_000, degree=2)),
    "edge_conv": (two_layers(lambda: pyg.EdgeConv(mlp(2 * H, H, H))), NODES),
    "cgconv": (cgconv, BONDS()),
    "particle_net": (particle_net, clouds),
    "tensor_product": (tensor_product, ATOMS(width=48)),
}
BACKWARD = {"forces": (forces, ATOMS())}
