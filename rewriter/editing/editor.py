"""The one object that rules work through."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graph_sizes import GraphSizes
from ortweld.rewriter.narrow_types import IMITABLE
from ortweld.rewriter.options import Options
from ortweld.rewriter.targets import TARGETS

OPSET_OF_ALLOWZERO = 14
"""From here on, a Reshape can be told that a size of 0 means 0."""
_OPSET_OF_AXES_INPUTS = 13


class Editor:
    """A model with its facts. It removes nothing, so a rule's values stay valid while it edits."""

    def __init__(self, model: ir.Model, options: Options) -> None:
        self.model = model
        self.options = options
        self.target = TARGETS[options.target]
        self.imitated = frozenset(IMITABLE[name] for name in options.imitate or ())
        self.facts = Facts(model)
        self.released: list[ir.Value] = []
        """Values that edits may have left unread, for `pruning.prune`."""
        self.left_to_stock: dict[ir.Node, str] = {}
        """The float16 nodes that a rewrite would round anew, each with the reason. It is found by
        an `Analysis` in the table."""
        self.biased_softmaxes: set[ir.Node] = set()
        """Those that came with an Add before them, as another `Analysis` finds."""
        self.derived: dict[Hashable, ir.Value] = {}
        """The pieces that `weights` has made."""
        self.welded_earlier: dict[ir.Node, None] = {}
        """The custom nodes that the model came with."""
        self._owners: dict[ir.Graph, ir.Node] = {}
        self._op_types: set[str] = set()
        self._taken_names = {value.name for value in graphs.all_values(model.graph)}
        for node in graphs.all_nodes(model.graph):
            self._taken_names.add(node.name)
            self._note(node)
            if node.domain == DOMAIN:
                self.welded_earlier[node] = None
        self._serials = itertools.count()
        self._constants: dict[Hashable, ir.Value] = {}
        self.definition_prefix = "v"
        """No name in the model starts with it and a digit. ONNX Runtime does not keep the names in
        a function's branches apart from the model's."""
        stems = {name.rstrip("0123456789") for name in self._taken_names if name}
        while self.definition_prefix in stems:
            self.definition_prefix += "_"

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    @cached_property
    def sizes(self) -> GraphSizes:
        """Taken when first asked for, which is before any gather or scatter is welded."""
        nodes = self.nodes("Gather", "GatherND", "ScatterElements", "ScatterND")
        return GraphSizes(self.facts, nodes, self.options.dims)

    def _note(self, node: ir.Node) -> None:
        self._op_types.add(node.op_type)
        self._owners.update(dict.fromkeys(graphs.subgraphs(node), node))

    def has(self, *op_types: str) -> bool:
        """Whether the model has, or once had, a node of one of these types."""
        return not self._op_types.isdisjoint(op_types)

    def nodes(self, *op_types: str, domain: str = "", backwards: bool = False) -> Iterator[ir.Node]:
        """The nodes of these types, or all nodes, that are still there when reached."""
        if op_types and not self.has(*op_types):
            return iter(())
        found = list(graphs.all_nodes(self.model.graph))
        if op_types:
            found = [node for node in found if node.op_type in op_types and node.domain == domain]
        if backwards:
            found.reverse()
        return (node for node in found if node.graph is not None)

    def owners(self, node: ir.Node) -> list[ir.Node]:
        """The nodes whose subgraphs hold this one, innermost first."""
        return [self._owners[scope] for scope in self.scopes(node) if scope in self._owners]

    def scopes(self, node: ir.Node) -> list[ir.Graph]:
        """The graphs whose values the node can read, innermost first."""
        found: list[ir.Graph] = []
        owner: ir.Node | None = node
        while owner is not None and isinstance(owner.graph, ir.Graph):
            found.append(owner.graph)
            owner = self._owners.get(owner.graph)
        return found

    def fresh_name(self, stem: str) -> str:
        names = (f"ortweld_{stem}_{serial}" for serial in self._serials)
        return next(name for name in names if name not in self._taken_names)

    def constant(self, array: NDArray[Any]) -> ir.Value:
        """An initializer of the main graph, shared by equal arrays."""
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants or not self._constants[key].is_initializer():
            tensor = ir.Tensor(np.array(array), name=self.fresh_name("constant"))
            value = self._constants[key] = ir.val(
                tensor.name, tensor.dtype, array.shape, const_value=tensor
            )
            self.model.graph.register_initializer(value)
            self.facts[value] = Fact.of_tensor(tensor)
            self.released.append(value)
        return self._constants[key]

    def scalar(self, number: float, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        return self.constant(np.array(number, dtype.numpy()))

    def vector(self, numbers: Sequence[int]) -> ir.Value:
        return self.constant(np.array(numbers, np.int64))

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
        self._note(node)
        self.released.append(values[0])
        return node

    def add(
        self, anchor: ir.Node, op_type: str, *inputs: ir.Value | Sequence[int], **attributes: Any
    ) -> ir.Value:
        """The output of a new standard node before `anchor`. Lists become int64 constants."""
        values = [x if isinstance(x, ir.Value) else self.vector(x) for x in inputs]
        node = self.insert(anchor, op_type, values, attributes)
        self.facts.infer(node)
        return node.outputs[0]

    def cast(self, anchor: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """The value in this type, with no node if it has that already."""
        is_done = self.facts[value].dtype == dtype
        return value if is_done else self.add(anchor, "Cast", value, to=dtype)

    def add_on_axes(
        self, anchor: ir.Node, op_type: str, value: ir.Value, axes: list[int], **attributes: int
    ) -> ir.Value:
        """A Squeeze, Unsqueeze or ReduceSum as this opset spells it, or without axes the value."""
        if not axes:
            return value
        if self.opset < _OPSET_OF_AXES_INPUTS:
            return self.add(anchor, op_type, value, axes=axes, **attributes)
        return self.add(anchor, op_type, value, axes, **attributes)

    def declare(self, value: ir.Value, like: ir.Value | None = None) -> None:
        """Write a value's fact into the model, where ONNX Runtime needs it for a custom node."""
        like = like or value
        fact = self.facts[like]
        value.type, value.shape = ir.TensorType(fact.dtype), None
        if fact.shape is None or like in self.facts.undeclarable:
            return
        sizes = [dim if isinstance(dim, int) else dims.name_of(dim) for dim in fact.shape]
        value.shape = ir.Shape([None] * len(sizes) if self.facts.misleads_runtime else sizes)

    def replace(self, olds: Sequence[ir.Value], news: Sequence[ir.Value]) -> None:
        """Have new nodes' outputs take over old values' names, descriptions and readers."""
        for old, new in zip(olds, news, strict=True):
            inherit(new, old)
            self.facts.hand_over(old, new)
            if old.is_graph_output():
                new.type = old.type or new.type
                if old.shape is not None or old.graph is self.model.graph:
                    new.shape = old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.released += (*olds, *news)

    def replace_node(self, node: ir.Node, result: ir.Value) -> None:
        """Have a new value, and the node that makes it, take over from a node with one output."""
        inherit(graphs.producer_of(result), node)
        self.replace(node.outputs, [result])

    def replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """Have a new value take an old one's place among the outputs, but not its readers."""
        inherit(new, old)
        new.shape = old.shape
        outputs = self.model.graph.outputs
        for position in [k for k, value in enumerate(outputs) if value is old]:
            outputs[position] = new

    def forward(self, old: ir.Value, existing: ir.Value) -> None:
        """Have nodes read an equal value that is already there. A graph output keeps its node."""
        for reader, position in old.uses():
            reader.replace_input_with(position, existing)
        self.released.append(old)

    def set_input(self, node: ir.Node, position: int, value: ir.Value) -> None:
        if (old := node.inputs[position]) is not None:
            self.released.append(old)
        node.replace_input_with(position, value)


def inherit(heir: ir.Node | ir.Value, old: ir.Node | ir.Value) -> None:
    """Have a new node or value take over the name and descriptions of one that it replaces."""
    if old.name or isinstance(old, ir.Value):
        old.name, heir.name = heir.name, old.name
    heir.doc_string = old.doc_string
    heir.metadata_props.update(old.metadata_props)
