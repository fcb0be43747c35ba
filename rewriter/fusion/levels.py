"""Joins a graph's steps into components that can each become one node without a cycle.

Every node gets a level, as late as its readers allow. The level rises along every edge that goes
through memory, and a component is a connected set of steps on one level. So every edge between
components goes to a later level, and contracting them cannot make a cycle.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import op_of, reads
from ortweld.rewriter.analysis.indexing import as_broadcast
from ortweld.rewriter.fusion.steps import Step
from ortweld.rewriter.fusion.storing import Storing

Group: TypeAlias = Sequence[ir.Node]
# The search for what has to come forward with a component must not grow with the graph.
_MAX_MOVED = 96


class _Edge(NamedTuple):
    value: ir.Value
    producer: ir.Node
    delay: int
    is_inside: bool


class Levels:
    def __init__(self, facts: Facts, graph: ir.Graph, storing: Storing) -> None:
        self._facts = facts
        self._storing = storing
        self._edges = {node: list(self._edges_into(node)) for node in graph}
        self._eldest: dict[ir.Node, ir.Node] = {}
        """For each step of components that were joined as siblings, the first of them all."""
        self.of: dict[ir.Node, float] = dict.fromkeys(graph, 0)
        for node in reversed(graph):
            for edge in self._edges[node]:
                self.of[edge.producer] = min(self.of[edge.producer], self.of[node] - edge.delay)
        self._bring_idle_nodes_forward()
        self._bring_reductions_forward()
        self._bring_components_forward()

    def components(self, nodes: Iterable[ir.Node]) -> list[list[ir.Node]]:
        """Those of some steps, by level. Each keeps the order of the nodes."""
        leaders = {node: node for node in nodes if node not in self._storing.free}

        def leader_of(node: ir.Node) -> ir.Node:
            while leaders[node] is not node:
                leaders[node] = leaders[leaders[node]]
                node = leaders[node]
            return node

        firsts: dict[ir.Node, ir.Node] = {}
        for node in leaders:
            if node in self._eldest:
                first = firsts.setdefault(self._eldest[node], node)
                leaders[leader_of(node)] = leader_of(first)
            for _, producer, _, is_inside in self._edges[node]:
                if is_inside and producer in leaders and self.of[producer] == self.of[node]:
                    leaders[leader_of(node)] = leader_of(producer)
        members: dict[ir.Node, list[ir.Node]] = defaultdict(list)
        for node in leaders:
            members[leader_of(node)].append(node)
        return sorted(members.values(), key=lambda component: self.of[component[0]])

    def join(self, component: Group, host: Group, groups: Mapping[ir.Node, Group]) -> bool:
        """Brings it forward into the host, unless it depends on that or much else would move.

        What it reads comes forward as far as it must, and each of the `groups` as a whole.
        """
        level, own = self.of[host[0]], {*component, *host}
        if self.of[component[0]] < level:
            return False
        moved = dict.fromkeys(component, level)
        pending = list(component)
        for node in pending:
            for _, producer, delay, is_inside in self._edges[node]:
                group = groups.get(producer, [producer])
                is_within = group is groups.get(node) or {node, producer} <= own
                # On one level, a link would make one kernel of two components.
                is_link = is_inside and not is_within and producer not in self._storing.free
                latest = moved[node] - max(delay, is_link)
                if moved.get(producer, self.of[producer]) <= latest:
                    continue
                if producer in own or len(pending) + len(group) > len(component) + _MAX_MOVED:
                    return False
                pending += group
                moved.update(dict.fromkeys(group, latest))
        self.of.update(moved)
        self._eldest.update(dict.fromkeys(own, host[0]))
        return True

    def _edges_into(self, node: ir.Node) -> Iterator[_Edge]:
        """Sizes, and what a step reads past, only keep nodes in order."""
        storing, step = self._storing, self._storing.steps.get(node)
        needed = storing.needs(node)
        for value in dict.fromkeys((*reads(node), *needed)):
            producer = value.producer()
            if producer is None or producer.graph is not node.graph:
                continue
            is_inside = step is not None and storing.joins(value, step)
            is_size = (
                self._facts[value].on_host if step is None else value is self._start_shape(step)
            )
            waits = value in needed and not (is_inside or is_size)
            yield _Edge(value, producer, int(waits), is_inside)

    def _start_shape(self, step: Step) -> ir.Value | None:
        """A kernel that makes what this is read off builds it anew."""
        shape = step.scatter and as_broadcast(self._facts, step.scatter.data).shape
        return shape if isinstance(shape, ir.Value) and self._facts[shape].on_host else None

    def _earliest(self, edges: Iterable[_Edge]) -> float:
        return max((self.of[edge.producer] + edge.delay for edge in edges), default=-math.inf)

    def _bring_idle_nodes_forward(self) -> None:
        """They should hold no step back."""
        storing = self._storing
        for node, edges in self._edges.items():
            fact = self._facts[node.outputs[0] if node.outputs else None]
            takes_no_time = fact.on_host or fact.foldable or op_of(node) == "Shape"
            is_idle = node not in storing.steps and (takes_no_time or node not in storing.live)
            if is_idle or node in storing.free:
                self.of[node] = self._earliest(edges)

    def _bring_reductions_forward(self) -> None:
        """What narrows a wide value is done where that is made, which then need not keep it."""
        storing, late = self._storing, dict(self.of)
        for node in storing.steps:
            edges = self._edges[node]
            if self._links(edges):
                self.of[node] = self._earliest(edges)
        moved: set[ir.Node] = set()
        for node, step in reversed(storing.steps.items()):
            if self.of[node] < late[node] and (node in moved or storing.shrinks(step)):
                moved.update(edge.producer for edge in self._edges[node])
            elif node not in moved:
                self.of[node] = late[node]

    def _links(self, edges: Sequence[_Edge]) -> list[ir.Value]:
        """What the latest of these edges bring from a kernel that could take in their reader."""
        earliest = self._earliest(edges)
        inner = (e for e in edges if e.is_inside and e.producer not in self._storing.free)
        return [edge.value for edge in inner if self.of[edge.producer] == earliest]

    def _bring_components_forward(self) -> None:
        """A component that only follows another joins it, if that keeps no more in memory."""
        storing = self._storing
        for component in self.components(storing.steps):
            own = set(component)
            feeds = [e for node in component for e in self._edges[node] if e.producer not in own]
            links = self._links(feeds)
            if links and not storing.grows(component, links):
                self.of.update(dict.fromkeys(component, self._earliest(feeds)))
