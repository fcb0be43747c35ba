"""Tells which sides of its conditions a model takes on a feed."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ortweld.checking import runners, tracing
from ortweld.checking.feeds import Feed
from ortweld.checking.memory import OutOfMemory
from ortweld.checking.oracle import Oracle
from ortweld.checking.runners import RunError
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.facts import Facts

_SIDES_OUTPUT = "ortweld.sides"
_OPSET_WITH_AXES_INPUT = 13


@dataclass
class Condition:
    """An If or Where. `node` is the model's own text."""

    node: str
    op_type: str
    watched: bool = False
    """Those in a SequenceMap's body are not, nor any if the watching copy does not run."""
    sides: set[bool] = field(default_factory=set)
    follows_data: bool = True
    """Whether other values in the inputs may turn it, and it is not an exporter's own."""


class SideFinder:
    """Runs a copy with an output that counts each condition's true and false elements."""

    def __init__(self, model: ir.Model) -> None:
        model = model.clone()
        facts = Facts(model)
        following_data = tracing.following_data(model, facts)
        following_data -= tracing.exporters_conditions(model, facts)
        watcher = _Watcher(facts, following_data)
        flags = watcher.watch(model.graph)
        self.conditions = watcher.watched + watcher.unwatched
        self._watched = watcher.watched
        self._oracle = None
        if flags:
            _add_output(model.graph, watcher.join(model.graph, flags))
            model.graph.outputs[-1].name = _SIDES_OUTPUT
            with suppress(RunError, OutOfMemory):
                self._oracle = Oracle(ir.to_proto(model))

    @property
    def is_complete(self) -> bool:
        return all(len(condition.sides) == 2 for condition in self._watched)

    def new_sides(self, feed: Feed, seconds: float | None) -> list[tuple[Condition, bool]]:
        if self._oracle is None or self.is_complete:
            return []
        try:
            with runners.time_limit(seconds):
                counts = self._oracle.run(feed)[_SIDES_OUTPUT].reshape(-1, 2)
        except (RunError, OutOfMemory):
            return []
        found = []
        for condition, (trues, falses) in zip(self._watched, counts, strict=True):
            condition.watched = True
            taken = {side for side, count in ((True, trues), (False, falses)) if count}
            found += [(condition, side) for side in taken - condition.sides]
        return found


class _Watcher:
    def __init__(self, facts: Facts, following_data: set[ir.Value]) -> None:
        self._facts = facts
        self._following_data = following_data
        self._count = 0
        self.watched: list[Condition] = []
        self.unwatched: list[Condition] = []

    def watch(self, graph: ir.Graph) -> list[ir.Value]:
        flags = []
        for node in list(graph):
            if condition := self._condition_of(node):
                self.watched.append(condition)
                flags += self._flags_of(graph, node.inputs[0])
            if graphs.op_of(node) == "If":
                flags += self._watch_branches(node)
            elif graphs.op_of(node) in ("Loop", "Scan") and self._facts.opset >= 9:
                flags += self._watch_body(graph, node)
            else:
                _, *inner = graphs.all_nodes([node])
                self.unwatched += filter(None, map(self._condition_of, inner))
        return flags

    def join(self, graph: ir.Graph, flags: list[ir.Value]) -> ir.Value:
        return self._add(graph, "Concat", *flags, axis=0)

    def _condition_of(self, node: ir.Node) -> Condition | None:
        op = graphs.op_of(node)
        if op not in ("If", "Where") or self._facts[node.inputs[0]].foldable:
            return None
        if op == "Where" and self._facts[node.outputs[0]].on_host:
            return None  # Exporters use Where in their shape arithmetic.
        follows_data = node.inputs[0] in self._following_data
        return Condition(graphs.describe(node), op, follows_data=follows_data)

    def _flags_of(self, graph: ir.Graph, condition: ir.Value | None) -> list[ir.Value]:
        flat = self._add(graph, "Reshape", condition, self._sizes(graph, -1))
        sides = (flat, self._add(graph, "Not", flat))
        return [
            self._add(graph, "ReduceSum", self._add(graph, "Cast", side, to=int(ir.DataType.FLOAT)))
            for side in sides
        ]

    def _watch_branches(self, node: ir.Node) -> list[ir.Value]:
        """Each branch gives its own flags, and zeros in place of the other's."""
        branches, flags, counts = graphs.branches(node), [], []
        for side, branch in zip((True, False), branches, strict=True):
            before = len(self.watched)
            can_run = self._facts[node.inputs[0]].truth in (None, side)
            flags.append(self.watch(branch) if can_run else [])
            counts.append(2 * (len(self.watched) - before))
        if not any(counts):
            return []
        for branch, own, padding in zip(
            branches, flags, ((0, counts[1]), (counts[0], 0)), strict=True
        ):
            left, right = (self._constant(branch, np.zeros(n, np.float32)) for n in padding)
            _add_output(branch, self.join(branch, [left, *own, right]))
        return [self._new_output(node)]

    def _watch_body(self, graph: ir.Graph, node: ir.Node) -> list[ir.Value]:
        """The body gives its flags as one more scan output, which is summed over the iterations."""
        body, before = graphs.attribute(node, "body"), len(self.watched)
        if not (flags := self.watch(body)):
            return []
        width = 2 * (len(self.watched) - before)
        _add_output(body, self.join(body, flags))
        for name in ("scan_output_axes", "scan_output_directions"):
            if (given := graphs.attribute(node, name)) is not None:
                node.attributes.add(ir.AttrInt64s(name, [*given, 0]))
        # With no iterations, that output has no shape of its own.
        flat = self._add(graph, "Reshape", self._new_output(node), self._sizes(graph, -1))
        padded = self.join(graph, [self._constant(graph, np.zeros(width, np.float32)), flat])
        rows = self._add(graph, "Reshape", padded, self._sizes(graph, -1, width))
        if self._facts.opset >= _OPSET_WITH_AXES_INPUT:
            return [self._add(graph, "ReduceSum", rows, self._sizes(graph, 0), keepdims=0)]
        return [self._add(graph, "ReduceSum", rows, axes=[0], keepdims=0)]

    def _new_output(self, node: ir.Node) -> ir.Value:
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = self._new_name()
        return node.outputs[-1]

    def _sizes(self, graph: ir.Graph, *numbers: int) -> ir.Value:
        return self._constant(graph, np.array(numbers, np.int64))

    def _constant(self, graph: ir.Graph, array: np.ndarray[Any, Any]) -> ir.Value:
        return self._add(graph, "Constant", value=ir.tensor(array))

    def _add(
        self, graph: ir.Graph, op: str, *inputs: ir.Value | None, **attributes: Any
    ) -> ir.Value:
        output = ir.Value(name=self._new_name())
        graph.append(ir.node(op, inputs, attributes, outputs=[output], name=output.name))
        return output

    def _new_name(self) -> str:
        self._count += 1
        return f"{_SIDES_OUTPUT}.{self._count}"


def _add_output(graph: ir.Graph, value: ir.Value) -> None:
    value.type = ir.TensorType(ir.DataType.FLOAT)
    graph.outputs.append(value)
