"""PyG's own layers, one to a model, each with a way to make its inputs."""

from __future__ import annotations

from collections.abc import Callable

import common  # noqa: F401 (it puts models/ on the path)
import torch
import torch_geometric.nn as pyg
from networks import Feed, H, Net, mlp
from row_models import graph
from torch import Tensor, nn

EDGE_FEATURES, GRAPHS = 8, 256


def with_edges(width: int) -> Callable[[float], Feed]:
    def feed(scale: float) -> Feed:
        tensors = graph("x", "edge_index")(scale)
        edges = tensors["edge_index"][0].shape[1]
        return tensors | {"edge_attr": (torch.rand(edges, width), {0: "E"})}

    return feed


def surface(scale: float) -> Feed:
    tensors = graph("x", "pos", "edge_index", width=16)(scale)
    normal = nn.functional.normalize(torch.randn_like(tensors["pos"][0]))
    edges = tensors.pop("edge_index")
    return tensors | {"normal": (normal, {0: "N"}), "edge_index": edges}


def batch(scale: float) -> Feed:
    nodes = int(100_000 * scale)
    members = torch.arange(nodes) * GRAPHS // nodes
    return {"x": (torch.randn(nodes, H), {0: "N"}), "batch": (members, {0: "N"})}


def layer(make: Callable[[], nn.Module], **keywords: int) -> Callable[[], nn.Module]:
    def forward(net: Net, *inputs: Tensor) -> Tensor:
        return net.layer(*inputs, **keywords)

    return lambda: Net(forward, layer=make())


NODES = graph("x", "edge_index")
CONVOLUTIONS = {
    "gine": (lambda: pyg.GINEConv(mlp(H, H, H)), with_edges(H)),
    "gmm": (lambda: pyg.GMMConv(H, H // 2, dim=3, kernel_size=4), with_edges(3)),
    "arma": (lambda: pyg.ARMAConv(H, H, num_stacks=2, num_layers=2), NODES),
    "ppf": (lambda: pyg.PPFConv(mlp(16 + 4, H, H), add_self_loops=False), surface),
    "nnconv": (lambda: pyg.NNConv(H, 8, mlp(EDGE_FEATURES, 16, H * 8)), with_edges(EDGE_FEATURES)),
    "gen": (lambda: pyg.GENConv(H, H, norm="layer"), with_edges(H)),
    "tag": (lambda: pyg.TAGConv(H, H), NODES),
    "film": (lambda: pyg.FiLMConv(H, H), NODES),
    "feast": (lambda: pyg.FeaStConv(H, H // 4, heads=4, add_self_loops=False), NODES),
    "agnn": (lambda: pyg.AGNNConv(add_self_loops=False), NODES),
    "le": (lambda: pyg.LEConv(H, H), NODES),
    "general": (lambda: pyg.GeneralConv(H, H // 2, heads=2, attention=True), NODES),
}
NORMS = {
    "graph_norm": lambda: pyg.GraphNorm(H),
    "graph_layer_norm": lambda: pyg.LayerNorm(H),
    "instance_norm": lambda: pyg.InstanceNorm(H),
}
POOLS = {
    "power_mean": lambda: pyg.aggr.PowerMeanAggregation(p=3.0),
    "attention_pool": lambda: pyg.aggr.AttentionalAggregation(nn.Linear(H, 1), nn.Linear(H, H)),
    "std_pool": pyg.aggr.StdAggregation,
}
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[float], Feed]]] = {
    **{name: (layer(make), feed) for name, (make, feed) in CONVOLUTIONS.items()},
    **{name: (layer(make, batch_size=GRAPHS), batch) for name, make in NORMS.items()},
    **{name: (layer(make, dim_size=GRAPHS), batch) for name, make in POOLS.items()},
}
