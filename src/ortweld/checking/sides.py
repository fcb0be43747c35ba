"""Makes a copy of a model that also tells which sides of its conditions ran."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.facts import Facts

SIDES_OUTPUT = "ortweld.sides"
_OPSET_WITH_AXES_INPUT = 13


@dataclass
class Condition:
    """An If or Where. `node` is the model's own text."""

    node: str
    op_type: str
    watched: bool = True
    """Those in a SequenceMap's body are not, nor any if the watching copy does not run."""
    sides: set[bool] = field(default_factory=set)


def watch_conditions(model: ir.Model, facts: Facts) -> list[Condition]:
    """Add an output that counts, for each watched condition, its true and its false elements."""
    watcher = _Watcher(facts)
    if flags := watcher.watch(model.graph):
        _add_output(model.graph, watcher.join(model.graph, flags))
        model.graph.outputs[-1].name = SIDES_OUTPUT
    return watcher.conditions


class _Watcher:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._count = 0
        self._flag_count = 0
        self.conditions: list[Condition] = []

    def watch(self, graph: ir.Graph) -> list[ir.Value]:
        flags = []
        for node in list(graph):
            if self._depends_on_input(node):
                self.conditions.append(Condition(graphs.describe(node), node.op_type))
                flags += self._flags_of(graph, node.inputs[0])
            if graphs.op_of(node) == "If":
                flags += self._watch_branches(node)
                continue
            if graphs.op_of(node) in ("Loop", "Scan") and self._facts.opset >= 9:
                flags += self._watch_body(graph, node)
                continue
            for body in graphs.subgraphs(node):
                self.conditions += (
                    Condition(graphs.describe(inner), inner.op_type, watched=False)
                    for inner in graphs.all_nodes(body)
                    if self._depends_on_input(inner)
                )
        return flags

    def join(self, graph: ir.Graph, flags: list[ir.Value]) -> ir.Value:
        return self._add(graph, "Concat", *flags, axis=0)

    def _depends_on_input(self, node: ir.Node) -> bool:
        op = graphs.op_of(node)
        if op not in ("If", "Where"):
            return False
        fact = self._facts[node.inputs[0]]
        # Exporters use Where in their shape arithmetic.
        return not (fact.foldable or (op == "Where" and self._facts[node.outputs[0]].on_host))

    def _flags_of(self, graph: ir.Graph, condition: ir.Value | None) -> list[ir.Value]:
        flat = self._add(graph, "Reshape", condition, self._sizes(graph, -1))
        sides = (flat, self._add(graph, "Not", flat))
        self._flag_count += 2
        return [
            self._add(graph, "ReduceSum", self._add(graph, "Cast", side, to=int(ir.DataType.FLOAT)))
            for side in sides
        ]

    def _watch_branches(self, node: ir.Node) -> list[ir.Value]:
        """Each branch gives its own flags, and zeros in place of the other's."""
        branches, flags, counts = graphs.branches(node), [], []
        for side, branch in zip((True, False), branches, strict=True):
            before = self._flag_count
            can_run = self._facts[node.inputs[0]].truth in (None, side)
            flags.append(self.watch(branch) if can_run else [])
            counts.append(self._flag_count - before)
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
        body, before = graphs.attribute(node, "body"), self._flag_count
        if not (flags := self.watch(body)):
            return []
        width = self._flag_count - before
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
        return f"{SIDES_OUTPUT}.{self._count}"


def _add_output(graph: ir.Graph, value: ir.Value) -> None:
    value.type = ir.TensorType(ir.DataType.FLOAT)
    graph.outputs.append(value)
