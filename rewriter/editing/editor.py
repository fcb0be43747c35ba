"""The one object that rules work through."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.dims import Polynomial
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.narrow_types import IMITABLE
from ortweld.rewriter.options import Options
from ortweld.rewriter.report import Decision, Report

HIDDEN_RANK = "its rank is unknown, and the Scan around it needs that"


class Editor:
    """A model with its facts. Nodes that an edit leaves unread are removed at once."""

    def __init__(self, model: ir.Model, options: Options, report: Report) -> None:
        self.model = model
        self.options = options
        self.report = report
        self.rule = ""
        """The rule that decisions are reported under."""
        self.opset = model.opset_imports.get("", 0)
        self.imitated = frozenset(IMITABLE[name] for name in options.imitate or ())
        self.facts = Facts(model)
        self._owners = {
            body: node for node in graphs.all_nodes(model.graph) for body in graphs.subgraphs(node)
        }
        self._taken_names = {value.name for value in graphs.all_values(model.graph)}
        self._taken_names.update(node.name for node in graphs.all_nodes(model.graph))
        self._serials = itertools.count()
        self._constants: dict[Hashable, ir.Value] = {}

    def nodes(self, *op_types: str, backwards: bool = False) -> Iterator[ir.Node]:
        """The standard nodes of these types, or all nodes, that are still there when reached."""
        found = [
            node
            for node in graphs.all_nodes(self.model.graph)
            if not op_types or graphs.op_of(node) in op_types
        ]
        return (node for node in (found[::-1] if backwards else found) if node.graph is not None)

    def applied(self, node: ir.Node, reason: str, figures: dict[str, float] | None = None) -> None:
        self.report.applied.append(self._decision(node, reason, figures))

    def declined(self, node: ir.Node, reason: str, figures: dict[str, float] | None = None) -> None:
        self.report.declined.append(self._decision(node, reason, figures))

    def _decision(self, node: ir.Node, reason: str, figures: dict[str, float] | None) -> Decision:
        return Decision(self.rule, graphs.describe(node), node.op_type, reason, figures or {})

    def scopes(self, node: ir.Node) -> list[ir.Graph]:
        """The graphs whose values the node can read, innermost first."""
        found: list[ir.Graph] = []
        owner: ir.Node | None = node
        while owner is not None and isinstance(owner.graph, ir.Graph):
            found.append(owner.graph)
            owner = self._owners.get(owner.graph)
        return found

    def would_hide_rank(self, node: ir.Node) -> bool:
        """ONNX Runtime must infer the ranks that a Scan gives, and cannot through a custom node."""
        return any(self.facts[value].rank is None for value in node.outputs) and any(
            graphs.op_of(self._owners.get(scope)) == "Scan" for scope in self.scopes(node)
        )

    def fresh_name(self, stem: str) -> str:
        names = (f"ortweld_{stem}_{serial}" for serial in self._serials)
        return next(name for name in names if name not in self._taken_names)

    def constant(self, array: NDArray[Any]) -> ir.Value:
        """An initializer of the main graph, shared by equal arrays."""
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants or not self._constants[key].is_initializer():
            tensor = ir.tensor(np.array(array), name=self.fresh_name("constant"))
            value = self._constants[key] = ir.val(
                tensor.name, tensor.dtype, array.shape, const_value=tensor
            )
            self.model.graph.register_initializer(value)
            self.facts[value] = Fact.of_tensor(tensor)
        return self._constants[key]

    def value(self, given: ir.Value | NDArray[Any]) -> ir.Value:
        return given if isinstance(given, ir.Value) else self.constant(given)

    def insert(
        self,
        anchor: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        outputs: int = 1,
        domain: str = "",
    ) -> ir.Node:
        """Put a new node before `anchor`. The caller gives its outputs their facts."""
        values = [ir.Value(name=self.fresh_name("value")) for _ in range(outputs)]
        name = self.fresh_name(op_type)
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=name)
        anchor.prepend(node)
        self._owners.update(dict.fromkeys(graphs.subgraphs(node), node))
        return node

    def add(
        self, anchor: ir.Node, op_type: str, *inputs: ir.Value | Sequence[int], **attributes: Any
    ) -> ir.Value:
        """The output of a new standard node before `anchor`. Lists become int64 constants."""
        values = [
            x if isinstance(x, ir.Value) else self.constant(np.array(x, np.int64)) for x in inputs
        ]
        node = self.insert(anchor, op_type, values, attributes)
        self.facts.infer(node)
        return node.outputs[0]

    def declare(self, value: ir.Value) -> None:
        """Write a value's fact into the model, where ONNX Runtime needs it for a custom node."""
        fact = self.facts[value]
        value.type = ir.TensorType(fact.dtype)
        if fact.shape is not None and value not in self.facts.fragile:
            value.shape = ir.Shape(
                (dim.unknown.name if dim.unknown else None) if isinstance(dim, Polynomial) else dim
                for dim in fact.shape
            )

    def replace(self, olds: Sequence[ir.Value], news: Sequence[ir.Value]) -> None:
        """Have new nodes' outputs take over old values' names, descriptions and readers."""
        for old, new in zip(olds, news, strict=True):
            old.name, new.name = new.name, old.name
            new.doc_string = old.doc_string
            new.metadata_props.update(old.metadata_props)
            self.facts.hand_over(old, new)
            if old.is_graph_output():
                # The legacy exporter declares a wrong rank, which its Ifs hid from ONNX's checker.
                rank = self.facts[old].rank
                if old.shape is None:
                    new.shape = None if old.graph is self.model.graph else new.shape
                elif rank in (None, len(old.shape)):
                    new.shape = old.shape
                else:
                    self.declare(new)
                new.type = old.type or new.type
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.release(*olds)

    def forward(self, old: ir.Value, existing: ir.Value) -> None:
        """Have nodes read an equal value that is already there. A graph output keeps its node."""
        for reader, position in old.uses():
            reader.replace_input_with(position, existing)
        self.release(old)

    def set_input(self, node: ir.Node, position: int, value: ir.Value) -> None:
        old = node.inputs[position]
        node.replace_input_with(position, value)
        if old is not None:
            self.release(old)

    def remove_dead_nodes(self) -> None:
        """Those of other domains stay, since they may have side effects."""
        for node in self.nodes(backwards=True):
            if graphs.op_of(node) and not any(map(is_read, node.outputs)):
                self.release(*node.outputs)

    def release(self, *values: ir.Value) -> None:
        """Remove what only these values needed, if nothing reads more of them than their shapes."""
        pending = list(values)
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None:
                if value.is_initializer() and not (is_read(value) or value.is_graph_input()):
                    assert value.graph is not None and value.name is not None
                    del value.graph.initializers[value.name]
            elif node.graph is not None and not any(map(is_read_in_full, node.outputs)):
                for output in node.outputs:
                    self._bypass_shape_readers(output)
                if node.graph is not None and not any(map(is_read, node.outputs)):
                    pending.extend(graphs.reads(node))
                    _remove(node)

    def _bypass_shape_readers(self, value: ir.Value) -> None:
        for reader in value.consumers():
            result = reader.outputs[0]
            contents = self.facts[result].contents
            sizes = SizeBuilder(self, reader, avoid={value})
            if contents is None or result.is_graph_output() or not sizes.can_build(contents):
                return
            rebuilt = sizes.vector(contents)
            for user, position in result.uses():
                user.replace_input_with(position, rebuilt)
            _remove(reader)


def is_read(value: ir.Value) -> bool:
    return value.is_graph_output() or any(True for _ in _readers(value))


def is_read_in_full(value: ir.Value) -> bool:
    return value.is_graph_output() or any(graphs.op_of(n) != "Shape" for n in _readers(value))


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    # `uses()` copies, which would take quadratic time over a value with many readers.
    return (use.node for use in value._uses)


def _remove(node: ir.Node) -> None:
    for body in graphs.subgraphs(node):
        for child in list(body):
            _remove(child)
    for position in range(len(node.inputs)):
        node.replace_input_with(position, None)
    assert node.graph is not None
    node.graph.remove(node)
