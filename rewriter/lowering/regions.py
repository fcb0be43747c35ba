"""Partitions a graph's fusable nodes into regions that can each become one node without a cycle.

Every node gets a time, as late as its readers allow. Time rises along every edge but those that a
region may contain, and a region is a connected set of nodes with one time. So every edge between
regions goes forward in time, and contracting them cannot make a cycle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container

import onnx_ir as ir

from ortweld.rewriter.analysis.graphs import reads


def _delay(may_lie_inside: bool) -> int:
    return 0 if may_lie_inside else 1


def find_regions(
    graph: ir.Graph,
    fusable: Container[ir.Node],
    joins: Callable[[ir.Value, ir.Node], bool],
) -> list[list[ir.Node]]:
    """Each region's nodes are in order. `joins(value, reader)` says if that edge may lie inside."""
    nodes = list(graph)
    # For each node, its producers and whether the edge may lie inside a region.
    edges = {
        node: [
            (producer, node in fusable and producer in fusable and joins(value, node))
            for value in reads(node)
            if (producer := value.producer()) is not None and producer.graph is graph
        ]
        for node in nodes
    }
    time: dict[ir.Node, int] = defaultdict(int)
    for node in reversed(nodes):
        for producer, inside in edges[node]:
            time[producer] = min(time[producer], time[node] - _delay(inside))

    def connect() -> list[list[ir.Node]]:
        leader = {node: node for node in nodes if node in fusable}

        def find(node: ir.Node) -> ir.Node:
            while leader[node] is not node:
                leader[node] = leader[leader[node]]
                node = leader[node]
            return node

        for node in leader:
            for producer, inside in edges[node]:
                if inside and time[producer] == time[node]:
                    leader[find(node)] = find(producer)
        members: dict[ir.Node, list[ir.Node]] = defaultdict(list)
        for node in leader:
            members[find(node)].append(node)
        return list(members.values())

    # A region that only follows another moves up to join it.
    for region in sorted(connect(), key=lambda region: time[region[0]]):
        own = set(region)
        feeds = [edge for node in region for edge in edges[node] if edge[0] not in own]
        earliest = max((time[producer] + _delay(inside) for producer, inside in feeds), default=0)
        if any(inside and time[producer] == earliest for producer, inside in feeds):
            time.update(dict.fromkeys(region, earliest))
    return connect()
