"""Finds the float16 values that stock never rounds on the CPU.

It computes a float16 node in float32, and hands the result on as it is: to the next such node, to a
Cast, and through a view or a gather between them. So `Sqrt(Reshape(Mul(x, x)))` is 300 at 300.
Whether it does so through several views depends on which its optimizer merges, so here all do.
It even skips the model's own Cast to float16, if such a node reads that directly.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, op_of, operands

# Each element of their results is one of an operand's.
_SELECTING_OPS = graphs.MOVING_OPS | {"Where", "Pad", "Trilu", "Max", "Min", "Clip"}
# Of those, stock has no float16 kernel for these.
_ALWAYS_WIDE_OPS = ("Where", "Pad", "Trilu")
CASTS = ("Cast", "CastLike")


@dataclass(frozen=True)
class Island:
    """Nodes that pass unrounded values to one another."""

    nodes: list[ir.Node]
    obstacle: ir.Node | None
    """One of them that cannot be given another type, such as a call or an op of another domain."""


def halves(facts: Facts, values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value and facts[value].dtype == DataType.FLOAT16]


def computes(facts: Facts, node: ir.Node) -> bool:
    """Whether it makes new numbers from float16 operands."""
    is_boundary = node.domain == DOMAIN or graphs.subgraphs(node) or graphs.holds_containers(node)
    if is_boundary or op_of(node) in (*CASTS, "BitCast") or _selects(facts, node):
        return False
    return bool(halves(facts, node.inputs))


def is_obstacle(facts: Facts, node: ir.Node) -> bool:
    is_foreign = node.domain not in ("", DOMAIN) or node.op_type in graphs.QUANTIZING_OPS
    return is_foreign or any(value.name and not facts[value].dtype for value in node.outputs)


def _selects(facts: Facts, node: ir.Node) -> bool:
    if op_of(node) in CASTS:
        return bool(halves(facts, node.inputs[:1]) and halves(facts, node.outputs))
    return op_of(node) in _SELECTING_OPS and attribute(node, "reduction", "none") == "none"


def islands(facts: Facts, graph: ir.Graph) -> list[Island]:
    """Each has its nodes in the graph's order. Values are rounded where they leave a graph."""
    links = _links(facts, graph)
    island_of: dict[ir.Node, list[ir.Node]] = {}
    found: list[list[ir.Node]] = []
    for node in graph:
        if node in links and node not in island_of:
            found.append([])
            island_of.update(dict.fromkeys(graphs.reachable([node], links.__getitem__), found[-1]))
        if node in island_of:
            island_of[node].append(node)
    return [
        Island(nodes, next((node for node in nodes if is_obstacle(facts, node)), None))
        for nodes in found
    ]


def _links(facts: Facts, graph: ir.Graph) -> dict[ir.Node, list[ir.Node]]:
    """For each node, those that it passes an unrounded value to or takes one from."""
    unrounded = _results_with_more_digits(facts, graph)
    links: dict[ir.Node, list[ir.Node]] = {}
    for node in reversed(graph):
        if not _needs_digits(facts, node, links):
            continue
        for value in node.inputs[:1] if op_of(node) in CASTS else node.inputs:
            is_linked = value in unrounded or _skips_cast(facts, node, value)
            if is_linked and value is not None and (producer := value.producer()):
                links.setdefault(node, []).append(producer)
                links.setdefault(producer, []).append(node)
    return links


def _needs_digits(facts: Facts, node: ir.Node, linked: Container[ir.Node]) -> bool:
    """`linked` has the later nodes whose results stay unrounded."""
    if _selects(facts, node):
        return node in linked
    if op_of(node) not in CASTS:
        return computes(facts, node)
    result = node.outputs[0]
    rounds_back = all(
        op_of(reader) == "Cast" and halves(facts, reader.outputs) and reader not in linked
        for reader in result.consumers()
    )
    return result.is_graph_output() or facts[result].dtype != DataType.FLOAT or not rounds_back


def _results_with_more_digits(facts: Facts, graph: ir.Graph) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for node in graph:
        if computes(facts, node) or _passes_digits_on(facts, node, found):
            found.update(halves(facts, node.outputs))
    return found


def _passes_digits_on(facts: Facts, node: ir.Node, unrounded: set[ir.Value]) -> bool:
    if not _selects(facts, node):
        return False
    given = halves(facts, operands(node)[:1] if op_of(node) in CASTS else node.inputs)
    if unrounded.isdisjoint(given):
        is_wide = op_of(node) in _ALWAYS_WIDE_OPS
        return is_wide and any(_skips_cast(facts, node, value) for value in given)
    # Stock rounds what it appends to a cache, which is too large to widen in each step.
    copies = [reader for reader in node.successors() if op_of(reader) == "Identity"]
    is_output = any(value.is_graph_output() for each in (node, *copies) for value in each.outputs)
    return unrounded.issuperset(given) or not is_output


def _skips_cast(facts: Facts, reader: ir.Node, value: ir.Value | None) -> bool:
    """Whether the value is a Cast to float16, of which the reader gets the operand."""
    if value is None or facts[value].dtype != DataType.FLOAT16 or facts[value].foldable:
        return False
    if not (computes(facts, reader) or op_of(reader) in (*_ALWAYS_WIDE_OPS, "Identity")):
        return False
    while (copy := graphs.made_by(value, "Identity")) and copy.graph is reader.graph:
        value = operands(copy)[0]
    cast = graphs.made_by(value, *CASTS)
    return cast is not None and cast.graph is reader.graph and not halves(facts, cast.inputs[:1])
