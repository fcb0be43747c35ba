"""Exports what PyTorch does by boolean masks, and `unfold`, in the way of spellings.py."""

from __future__ import annotations

import logging
import warnings

import torch
from networks import Case, Feed, Net
from spellings import export
from torch_geometric.nn import GCNConv
from torch_geometric.utils import remove_self_loops, scatter


def nodes(full: bool) -> Feed:
    n = 12 if full else 9
    return {"x": (torch.randn(n, 4), {0: "N"}), "t": (torch.randn(n, 4), {0: "N"})}


def edges(full: bool) -> Feed:
    """Several are self-loops, each of another node."""
    n, e = (12, 30) if full else (9, 7)
    sources = torch.arange(e) % n
    targets = torch.where(torch.arange(e) < 5, sources, (sources + torch.randint(1, n, (e,))) % n)
    return {
        "x": (torch.randn(n, 4), {0: "N"}),
        "edges": (torch.stack([sources, targets]), {1: "E"}),
        "w": (torch.rand(e), {0: "E"}),
    }


def both_sides(net, x, t):
    y, mask = x.clone(), t > 0.3
    y[mask] = torch.log(t[mask]) * x[mask]
    y[~mask] += 1
    return y


def rows(net, x, t):
    y, mask = x.clone(), t[:, 0] > 0.3
    y[mask] = torch.tanh(x[mask]) * t[mask]
    return y


def layer(net, x, t):
    y, mask = torch.zeros_like(x), t[:, 0] > 0.3
    y[mask] = net.linear(x[mask]).relu()
    return y


def positions(net, x, t):
    y, (chosen,) = x.clone(), torch.where(t[:, 0] > 0.3)
    y[chosen] = t[chosen].exp()
    return y


def fill(net, x, t):
    y = x.clone()
    y[t[:, 0] > 0.3] = 2.0
    return y


def no_loops(net, x, edges, w):
    (sources, targets), w = remove_self_loops(edges, w)
    return scatter(x[sources] * w[:, None], targets, 0, x.size(0), "mean")


def cutoff(net, x, edges, w):
    near = w < 0.5
    messages = x[edges[0][near]] * w[near][:, None]
    return torch.zeros_like(x).index_add(0, edges[1][near], messages)


CASES = {
    "mask_both_sides legacy dynamo": (both_sides, nodes),
    "mask_rows legacy dynamo": (rows, nodes),
    "mask_layer legacy dynamo": (layer, nodes),
    "mask_positions legacy dynamo": (positions, nodes),
    "mask_fill dynamo": (fill, nodes),
    "masked_scatter legacy dynamo": (lambda net, x, t: x.masked_scatter(t[:, :1] > 0.3, t), nodes),
    "mask_no_loops legacy dynamo": (no_loops, edges),
    "mask_cutoff legacy dynamo": (cutoff, edges),
    "mask_gcn legacy dynamo": (lambda net, x, edges, w: net.conv(x, edges, w), edges),
    "unfold dynamo": (lambda net, x, t: (x + t).reshape(1, -1).unfold(1, 8, 3), nodes),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for names, (function, feed) in CASES.items():
        name, *exporters = names.split()

        def model(function=function) -> Net:
            return Net(function, linear=torch.nn.Linear(4, 4), conv=GCNConv(4, 4))

        export(name, exporters, Case(model, feed))
