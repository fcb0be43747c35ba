"""Recognizes `f(x[i])`: a value whose rows each depend on one gathered row, and on weights."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, rowwise
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graph_sizes import GraphSizes
from ortweld.rewriter.analysis.opcodes import opcode_of
from ortweld.rewriter.analysis.products import as_product

_MAX_NODES = 24
# What writing an element to a table and gathering it again is taken to cost, in additions.
_COST_OF_TABLE = 7


@dataclass(frozen=True)
class Gathered:
    gather: ir.Node
    table: ir.Value
    index: ir.Value
    steps: list[ir.Node]
    """The nodes of `f`, producers first."""

    def is_costly(self, facts: Facts, result: ir.Value) -> bool:
        """Whether `f` takes longer than keeping its result in a table."""
        size = math.prod(rowwise.fixed_row(facts[result]))
        return sum(_cost(facts, node) for node in self.steps) > _COST_OF_TABLE * size

    def is_outnumbered(self, facts: Facts, sizes: GraphSizes) -> bool:
        """Whether the table has fewer rows than are gathered. An embedding is taken not to."""
        lengths = [rowwise.length_of(facts[x]) for x in (self.gather.outputs[0], self.table)]
        return not facts[self.table].foldable and sizes.outnumbers(*lengths)


def _cost(facts: Facts, node: ir.Node) -> float:
    size = math.prod(rowwise.fixed_row(facts[node.outputs[0]]))
    if product := as_product(facts, node):
        return size * product.depth / 4
    if node.op_type in rowwise.NORMS or node.op_type == "Softmax":
        return 8 * size
    opcode = opcode_of(node)
    return size * opcode.cost if opcode else 0


def _row_sources(facts: Facts, node: ir.Node) -> list[ir.Value]:
    """The operands that have a row for each of the result's. The others must be fixed."""
    result = facts[node.outputs[0]]
    sources = rowwise.sources_of(facts, node)
    if sources is None or rowwise.row_of(result) is None:
        return []
    if node.op_type in graphs.VIEW_OPS:
        keeps_rows = rowwise.length_of(facts[sources[0]]) == rowwise.length_of(result)
        return sources if keeps_rows else []
    varying = [x for x in sources if facts[x].rank == result.rank and rowwise.row_of(facts[x])]
    others = (facts[x].nominal_shape or () for x in sources if x not in varying)
    return varying if all(isinstance(dims.product(shape), int) for shape in others) else []


def as_gathered(facts: Facts, value: ir.Value) -> Gathered | None:
    steps: dict[ir.Node, None] = {}
    gathers: dict[ir.Node, tuple[ir.Value, ir.Value]] = {}
    pending = [value]
    while pending:
        node = pending.pop().producer()
        if node is None or node.graph is not value.graph or len(steps) > _MAX_NODES:
            return None
        if node in steps or node in gathers:
            continue
        if gather := rowwise.gathers_rows(facts, node):
            gathers[node] = gather
            continue
        sources = _row_sources(facts, node)
        if not sources or len(gathers) > 1 or graphs.op_of(node) == "Expand":
            return None
        steps[node] = None
        pending += sources
    if len(gathers) != 1:
        return None
    ((node, (table, index)),) = gathers.items()
    ordered = graphs.nodes_between([value], lambda each: each.producer() not in steps)
    return Gathered(node, table, index, ordered) if rowwise.row_of(facts[table]) else None
