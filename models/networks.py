"""PyTorch models as users write them, each with a way to make its inputs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.utils import scatter

H = 64
Feed = dict[str, tuple[Tensor, dict[int, str]]]  # input name -> (value, dynamic axes)


@dataclass(frozen=True)
class Case:
    model: Callable[[], nn.Module]
    feed: Callable[[bool], Feed]  # the argument asks for the full size
    bf16: bool = False


class Net(nn.Module):
    """A function of (self, *inputs) together with the layers that it uses."""

    def __init__(self, fn: Callable[..., Tensor], **layers: nn.Module) -> None:
        super().__init__()
        self.fn = fn
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.fn(self, *inputs)


def mlp(*sizes: int, act: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def op(fn: Callable[..., Tensor]) -> Callable[[], nn.Module]:
    return lambda: Net(lambda _, *inputs: fn(*inputs))


# ---------------------------------------------------------------- feeds


def graph(*names: str) -> Callable[[bool], Feed]:
    """Chosen tensors of an unsorted graph with power-law degrees and some isolated nodes."""

    def feed(full: bool) -> Feed:
        n, e, g = (20_000, 200_000, 128) if full else (50, 300, 5)
        popularity = (torch.randperm(n) + 1.0) ** -0.8
        edges = torch.multinomial(popularity, 2 * e, replacement=True).view(2, e)
        tensors: Feed = {
            "x": (torch.randn(n, H), {0: "N"}),
            "edge_index": (edges, {1: "E"}),
            "edge_attr": (torch.randn(e, H), {0: "E"}),
            "index": (edges[1], {0: "E"}),
            "pos": (torch.randn(n, 3), {0: "N"}),
            "z": (torch.randint(1, 10, (n,)), {0: "N"}),
            "batch": (torch.arange(n) * g // n, {0: "N"}),
        }
        return {name: tensors[name] for name in names}

    return feed


def dense(rows: int, *shape: int, scale: float = 1.0) -> Callable[[bool], Feed]:
    return lambda full: {"x": (scale * torch.randn(rows if full else 7, *shape), {0: "B"})}


def tokens(full: bool) -> Feed:
    b, t = (4, 128) if full else (3, 9)
    mask = (torch.arange(t) < torch.linspace(t // 2, t, b).long()[:, None]).long()
    axes = {0: "B", 1: "T"}
    return {"input_ids": (torch.randint(1, 1000, (b, t)), axes), "attention_mask": (mask, axes)}


# ---------------------------------------------------------------- graph networks


def two_layers(conv: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    return lambda: Net(lambda m, x, ei: m.b(m.a(x, ei).relu(), ei), a=conv(), b=conv())


def gin() -> nn.Module:
    def forward(m: Net, x: Tensor, ei: Tensor, batch: Tensor) -> Tensor:
        h = m.b(m.a(x, ei).relu(), ei)
        pools = (pyg.global_add_pool, pyg.global_mean_pool, pyg.global_max_pool)
        return m.head(torch.cat([pool(h, batch) for pool in pools], -1))

    a, b = (pyg.GINConv(mlp(H, H, H)) for _ in range(2))
    return Net(forward, a=a, b=b, head=mlp(3 * H, H, 8))


def fixed_mesh(n: int = 2000) -> nn.Module:
    """The graph is part of the model and all shapes are static, which invites constant folding."""
    net = Net(lambda m, x: m.conv(x, m.edges), conv=pyg.SAGEConv(H, H))
    net.register_buffer("edges", torch.randint(n, (2, 6 * n)))
    return net


def meshgraphnet() -> nn.Module:
    def forward(m: Net, x: Tensor, ei: Tensor, e: Tensor) -> Tensor:
        for edge, node in zip(m.edge, m.node, strict=True):
            e = e + edge(torch.cat([x[ei[0]], x[ei[1]], e], -1))
            x = x + node(torch.cat([x, scatter(e, ei[1], 0, x.size(0))], -1))
        return x

    def blocks(width: int) -> nn.Module:
        return nn.ModuleList(mlp(width, H, H).append(nn.LayerNorm(H)) for _ in range(2))

    return Net(forward, edge=blocks(3 * H), node=blocks(2 * H))


def schnet() -> nn.Module:
    def forward(m: Net, z: Tensor, pos: Tensor, ei: Tensor) -> Tensor:
        h, d = m.net.embedding(z), (pos[ei[0]] - pos[ei[1]]).norm(dim=-1)
        rbf = m.net.distance_expansion(d)
        for block in m.net.interactions:
            h = h + block(h, ei, d, rbf)
        return h

    return Net(forward, net=pyg.SchNet(H, H, num_interactions=2, num_gaussians=16))


def wide(index: Tensor, like: Tensor) -> Tensor:
    return index.unsqueeze(-1).expand_as(like)


def reduce_rows(x: Tensor, index: Tensor, e: Tensor, how: str, include_self: bool) -> Tensor:
    return x.scatter_reduce(0, wide(index, e), e, how, include_self=include_self)


def moe(experts: int = 4, k: int = 2, loop: bool = False) -> nn.Module:
    def route(m: Net, x: Tensor) -> tuple[Tensor, Tensor]:
        weight, chosen = m.gate(x).softmax(-1).topk(k)
        return weight / weight.sum(-1, keepdim=True), chosen

    def all_experts(m: Net, x: Tensor) -> Tensor:
        weight, chosen = route(m, x)
        every = torch.stack([expert(x) for expert in m.experts], 1)
        picked = every.gather(1, chosen[..., None].expand(-1, -1, x.size(1)))
        return (picked * weight[..., None]).sum(1)

    def routed(m: Net, x: Tensor) -> Tensor:
        (weight, chosen), y = route(m, x), torch.zeros_like(x)
        for i, expert in enumerate(m.experts):
            row, slot = torch.where(chosen == i)
            y = y.index_add(0, row, expert(x[row]) * weight[row, slot, None])
        return y

    bank = nn.ModuleList(mlp(128, 256, 128) for _ in range(experts))
    return Net(routed if loop else all_experts, gate=nn.Linear(128, experts), experts=bank)


# ---------------------------------------------------------------- control flow


def branch(x: Tensor, a: Callable[..., Tensor], b: Callable[..., Tensor], lazy: bool) -> Tensor:
    pred = x.mean() > 0
    return torch.cond(pred, a, b, (x,)) if lazy else torch.where(pred, a(x), b(x))


def linear_branches(h: int, lazy: bool) -> nn.Module:
    def forward(m: Net, x: Tensor) -> Tensor:
        return branch(x, lambda v: m.a(v).relu(), lambda v: F.gelu(m.b(v)), lazy)

    return Net(forward, a=nn.Linear(h, h), b=nn.Linear(h, h))


def early_exit() -> nn.Module:
    def forward(m: Net, x: Tensor) -> Tensor:
        h = m.stem(x)
        guess = m.early(h)
        sure = guess.softmax(-1).amax(-1).min() > 0.9
        return torch.cond(sure, lambda h, g: g.clone(), lambda h, g: m.late(h), (h, guess))

    return Net(forward, stem=mlp(256, 256, 256), early=mlp(256, 10), late=mlp(256, 256, 256, 10))


def spline(bins: int = 8, bound: float = 3.0) -> nn.Module:
    """A monotone rational-quadratic spline per element; the identity outside the bound."""

    def forward(m: Net, x: Tensor) -> Tensor:
        w, h, d = m.params(x).unflatten(-1, (-1, 3 * bins - 1)).split([bins, bins, bins - 1], -1)
        xs, ys = (F.pad(v.softmax(-1).cumsum(-1), (1, 0)) * 2 * bound - bound for v in (w, h))
        d = F.pad(F.softplus(d) + 1e-3, (1, 1), value=1.0)
        v = x.clamp(-bound, bound)[..., None]
        k = (v >= xs[..., 1:-1]).sum(-1, keepdim=True)
        x0, y0, d0, x1, y1, d1 = (a.gather(-1, i) for i in (k, k + 1) for a in (xs, ys, d))
        t, slope = (v - x0) / (x1 - x0), (y1 - y0) / (x1 - x0)
        bump = t * (1 - t)
        y = y0 + (y1 - y0) * (slope * t * t + d0 * bump) / (slope + (d0 + d1 - 2 * slope) * bump)
        return torch.where(x.abs() <= bound, y.squeeze(-1), x)

    return Net(forward, params=nn.Linear(16, 16 * (3 * bins - 1)))


def masked_attention(x: Tensor) -> Tensor:
    future = torch.ones(x.size(-2), x.size(-2), dtype=torch.bool).triu(1)
    return (x @ x.transpose(-1, -2) / 8).masked_fill(future, -torch.inf).softmax(-1) @ x


# ---------------------------------------------------------------- bf16


def transformer(kind: str, attention: str = "sdpa") -> nn.Module:
    import transformers as tf

    size = {
        "vocab_size": 1000,
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_attention_heads": 4,
    }
    if kind == "bert":
        net = tf.BertModel(tf.BertConfig(num_hidden_layers=2, **size), add_pooling_layer=False)
    else:
        config = tf.LlamaConfig(num_hidden_layers=2, num_key_value_heads=2, use_cache=False, **size)
        net = tf.LlamaForCausalLM(config)
    net.set_attn_implementation(attention)
    return Net(lambda m, ids, mask: m.net(input_ids=ids, attention_mask=mask)[0], net=net)


def resnet() -> nn.Module:
    import transformers as tf

    config = tf.ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic", num_labels=10
    )
    return Net(lambda m, x: m.net(x).logits, net=tf.ResNetForImageClassification(config))


def in_bf16(model: nn.Module) -> nn.Module:
    """The model in bfloat16, behind float32 inputs and output."""

    def forward(m: Net, *inputs: Tensor) -> Tensor:
        return m.net(*(v.bfloat16() if v.is_floating_point() else v for v in inputs)).float()

    return Net(forward, net=copy.deepcopy(model).bfloat16()).eval()


# ---------------------------------------------------------------- the corpus

NODES, ROWS, FLAT = graph("x", "edge_index"), graph("x", "index", "edge_attr"), dense(1024, 1024)
CASES: dict[str, Case] = {
    "gcn": Case(two_layers(lambda: pyg.GCNConv(H, H)), NODES),
    "sage_mean": Case(two_layers(lambda: pyg.SAGEConv(H, H)), NODES),
    "sage_max": Case(two_layers(lambda: pyg.SAGEConv(H, H, "max")), NODES),
    "gat": Case(two_layers(lambda: pyg.GATConv(H, H // 4, heads=4)), NODES),
    "gat_noloops": Case(two_layers(lambda: pyg.GATConv(H, H // 4, 4, add_self_loops=False)), NODES),
    "fixed_mesh": Case(fixed_mesh, lambda full: {"x": (torch.randn(2000, H), {})}),
    "fixed_tiny": Case(partial(fixed_mesh, 20), lambda full: {"x": (torch.randn(20, H), {})}),
    "edgeconv": Case(two_layers(lambda: pyg.EdgeConv(mlp(2 * H, H, H))), NODES),
    "gin": Case(gin, graph("x", "edge_index", "batch")),
    "meshgraphnet": Case(meshgraphnet, graph("x", "edge_index", "edge_attr")),
    "schnet": Case(schnet, graph("z", "pos", "edge_index")),
    "scatter_add": Case(
        op(lambda x, i, e: torch.zeros_like(x).scatter_add_(0, wide(i, e), e)), ROWS
    ),
    "scatter_repeat": Case(op(lambda x, i, e: x.scatter_add(0, i[:, None].repeat(1, H), e)), ROWS),
    "index_add": Case(op(lambda x, i, e: torch.zeros_like(x).index_add_(0, i, e)), ROWS),
    "index_put": Case(op(lambda x, i, e: x.index_put((i,), e, accumulate=True)), ROWS),
    "gather": Case(op(lambda x, i: x.gather(0, i[:, None].expand(-1, H))), graph("x", "index")),
    "moe_gather": Case(moe, dense(4096, 128)),
    "moe_loop": Case(partial(moe, loop=True), dense(4096, 128)),
    "early_exit": Case(early_exit, dense(64, 256)),
    "where_sqrt": Case(op(lambda x: torch.where(x >= 0, x.sqrt() + 1, -(-x).exp())), FLAT),
    "huber": Case(op(lambda x: torch.where(x.abs() < 1, 0.5 * x * x, x.abs() - 0.5)), FLAT),
    "huber_builtin": Case(op(lambda x: F.huber_loss(x, x.tanh() / 4, reduction="none")), FLAT),
    "softplus": Case(op(lambda x: F.softplus(x, beta=2, threshold=10)), dense(1024, 1024, scale=4)),
    "srgb": Case(
        op(lambda x: torch.where(x <= 0.0031308, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055)),
        lambda full: {"x": (torch.rand(2 if full else 4, 3, 512, 512), {0: "B"})},
    ),
    "spline": Case(spline, dense(4096, 16, scale=2)),
    "masked_fill": Case(op(masked_attention), dense(8, 4, 256, 64)),
    "bf16_mlp": Case(lambda: mlp(256, 256, 256, 10, act=nn.GELU), dense(256, 256), True),
    "bf16_resnet": Case(resnet, dense(8, 3, 64, 64), True),
    "bf16_bert": Case(partial(transformer, "bert"), tokens, True),
    "bf16_llama": Case(partial(transformer, "llama"), tokens, True),
    "bf16_bert_eager": Case(partial(transformer, "bert", "eager"), tokens, True),
    "bf16_llama_eager": Case(partial(transformer, "llama", "eager"), tokens, True),
    "bf16_sage": Case(two_layers(lambda: pyg.SAGEConv(H, H)), NODES, True),
    "bf16_gcn": Case(two_layers(lambda: pyg.GCNConv(H, H)), NODES, True),
}
# Layers that no rule was written for.
for name, conv in {
    "graphconv": lambda: pyg.GraphConv(H, H),
    "sgconv": lambda: pyg.SGConv(H, H, K=2),
    "tagconv": lambda: pyg.TAGConv(H, H, K=2),
    "gatv2": lambda: pyg.GATv2Conv(H, H // 4, 4, add_self_loops=False),
    "transformerconv": lambda: pyg.TransformerConv(H, H // 4, 4),
    "resgated": lambda: pyg.ResGatedGraphConv(H, H),
    "genconv": lambda: pyg.GENConv(H, H, norm=None),
}.items():
    CASES[name] = Case(two_layers(conv), NODES)
CASES["gine"] = Case(
    lambda: Net(lambda m, *inputs: m.conv(*inputs), conv=pyg.GINEConv(mlp(H, H))),
    graph("x", "edge_index", "edge_attr"),
)
for how in ("sum", "mean", "amax"):
    for label, keep in (("self", True), ("noself", False)):
        CASES[f"reduce_{how}_{label}"] = Case(
            op(partial(reduce_rows, how=how, include_self=keep)), ROWS
        )
for label, lazy in (("cond", True), ("select", False)):
    arms = partial(branch, a=lambda x: 2 * x + 1, b=lambda x: x * x - 1, lazy=lazy)
    CASES[f"{label}_elementwise"] = Case(op(arms), FLAT)
    for h in (16, 1024):
        CASES[f"{label}_linear{h}"] = Case(partial(linear_branches, h, lazy), dense(64, h))


def build(name: str) -> nn.Module:
    """The case's model in float32, with the same weights every time."""
    torch.manual_seed(0)
    return CASES[name].model().eval()
