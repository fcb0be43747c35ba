"""Walking graphs and reading nodes."""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

RANDOM_OPS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial", "Dropout"}
)
# They give the same elements in the same order under another shape.
VIEW_OPS = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
# These only move elements, so they work as well on the integers that imitate a type.
MOVING_OPS = VIEW_OPS | {
    *("Shape", "Size", "Transpose", "Concat", "Split", "Slice", "Expand", "Tile"),
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"),
}
QUANTIZING_OPS = ("QuantizeLinear", "DequantizeLinear")
_TYPE_NAMING = ("dtype", "output_datatype", "output_dtype", "stash_type", "precision")
_DATA_TYPES = {int(dtype): dtype for dtype in ir.DataType}
_Item = TypeVar("_Item", bound=Hashable)


def data_type(number: int) -> ir.DataType:
    """UNDEFINED for a number that ONNX has no type for."""
    return _DATA_TYPES.get(number, ir.DataType.UNDEFINED)


def op_of(node: ir.Node | None) -> str:
    """The op type of a standard node, else the empty string."""
    return node.op_type if node is not None and node.domain == "" else ""


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The value's producer, if that is one of these standard ops."""
    node = value.producer() if value is not None else None
    return node if op_of(node) in op_types else None


def producer_of(value: ir.Value) -> ir.Node:
    """For a value that is known to be a node's result."""
    node = value.producer()
    assert node is not None
    return node


def holds_containers(node: ir.Node) -> bool:
    """Whether it puts tensors into, or takes them out of, a sequence or an optional."""
    return op_of(node).startswith(("Sequence", "Optional", "SplitToSequence", "ConcatFromSequence"))


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)
    return default if found is None else found.value


def type_named_by(attr: ir.Attr) -> int | None:
    """The element type that an attribute gives its node's result or arithmetic."""
    if attr.type == ir.AttributeType.TENSOR and not attr.is_ref():
        return int(attr.value.dtype)
    return attr.value if attr.type == ir.AttributeType.INT and attr.name in _TYPE_NAMING else None


def attributes_in_float32(node: ir.Node, types: Collection[ir.DataType]) -> dict[str, ir.Attr]:
    """The node's attributes, with float32 wherever one names or holds one of these types."""

    def widened(attr: ir.Attr) -> ir.Attr:
        if type_named_by(attr) not in types:
            return attr
        if attr.type == ir.AttributeType.INT:
            return ir.AttrInt64(attr.name, ir.DataType.FLOAT)
        return ir.AttrTensor(attr.name, ir.tensor(attr.value.numpy().astype(np.float32)))

    return {name: widened(attr) for name, attr in node.attributes.items()}


def optional_input(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    # This is the rewriter's innermost loop, and the plain dict is much faster than its wrapper.
    for attr in node.attributes.data.values():
        if attr.type == ir.AttributeType.GRAPH and not attr.is_ref():
            found.append(attr.as_graph())
        elif attr.type == ir.AttributeType.GRAPHS and not attr.is_ref():
            found.extend(attr.as_graphs())
    return found


def branches(node: ir.Node) -> tuple[ir.Graph, ir.Graph]:
    return attribute(node, "then_branch"), attribute(node, "else_branch")


def bodies(model: ir.Model) -> list[ir.Graph]:
    """The main graph, then each function's."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_nodes(graph: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Every node at any depth, each before those in its subgraphs."""
    for node in graph:
        yield node
        for subgraph in subgraphs(node):
            yield from all_nodes(subgraph)


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    yield graph
    for node in all_nodes(graph):
        yield from subgraphs(node)


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    for each in all_graphs(graph):
        yield from each.inputs
        yield from each.initializers.values()
        for node in each:
            yield from node.outputs


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, then the outer values that its subgraphs capture."""
    values = operands(node)
    for subgraph in subgraphs(node):
        inner = (value for child in subgraph for value in reads(child))
        values.extend(value for value in inner if value.graph is not subgraph)
    return values


def outer_reads(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """What the nodes read that none of them makes, each value once."""
    own = dict.fromkeys(nodes)
    values = (value for node in own for value in reads(node) if value.producer() not in own)
    return list(dict.fromkeys(values))


def nodes_between(
    results: Iterable[ir.Value], is_given: Callable[[ir.Value], bool]
) -> list[ir.Node]:
    """The nodes that compute the results from the given values, producers first."""
    ordered: dict[ir.Node, None] = {}
    entered: set[ir.Node] = set()
    pending = list(results)[::-1]
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or node in ordered or is_given(value):
            continue
        if node in entered:
            ordered[node] = None
        else:
            entered.add(node)
            pending += (value, *reversed(reads(node)))
    return list(ordered)


def reachable(starts: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> Iterator[_Item]:
    """The starts and all that steps lead to, each once, and before the step from it is taken."""
    seen: set[_Item] = set()
    pending = list(starts)
    while pending:
        item = pending.pop()
        if item not in seen:
            seen.add(item)
            yield item
            pending += step(item)


def upstream_of(nodes: Iterable[ir.Node]) -> set[ir.Value]:
    starts = (value for node in nodes for value in reads(node))
    return set(reachable(starts, lambda value: reads(node) if (node := value.producer()) else ()))


def mentions(graph: ir.Graph, types: Collection[ir.DataType]) -> bool:
    """Whether a declaration, a Cast or a constant has one of these types."""
    attributes = (attr for node in all_nodes(graph) for attr in node.attributes.values())
    return any(value.dtype in types for value in all_values(graph)) or any(
        (attr.name == "to" and attr.value in tuple(types))
        or getattr(attr.value, "dtype", None) in types
        for attr in attributes
    )


def nesting_depth(graph: ir.Graph) -> int:
    """How many levels of subgraphs lie below this one."""
    return max((1 + nesting_depth(inner) for node in graph for inner in subgraphs(node)), default=0)


def describe(node: ir.Node) -> str:
    """A name to find the node by."""
    return node.name or (node.outputs[0].name if node.outputs else None) or node.op_type


def is_read_once(value: ir.Value) -> bool:
    """Whether one node of its own graph is all that needs its elements."""
    others = (node for node in value.consumers() if op_of(node) != "Shape")
    readers = list(itertools.islice(others, 2))
    return len(readers) == 1 and readers[0].graph is value.graph and not value.is_graph_output()
