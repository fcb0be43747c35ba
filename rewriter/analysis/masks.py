"""Sees through the ways that exporters spell `x[mask]`."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import onnx_ir as ir

from ortweld import _native
from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, made_by, op_of, operands
from ortweld.rewriter.analysis.row_scatters import SCATTER_OPS

INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
MAX_FOLLOWED = 4096
"""How many nodes may lie between a mask and its scatters."""


@dataclass(frozen=True)
class Filter:
    """A node that keeps the table's entries where the mask is true, from an axis on."""

    node: ir.Node
    table: ir.Value
    mask: ir.Value
    axis: int
    numbers: bool = False
    """It gives the entries' flat positions in their place."""

    @property
    def clips(self) -> bool:
        """Whether it ignores a mask that goes on beyond the table. A gather would fail."""
        return self.node.op_type == "Compress"


def passes_on(facts: Facts, node: ir.Node) -> bool:
    """Whether it gives its first operand's integers, in their order and in whatever shape."""
    op = op_of(node)
    if op in VIEW_OPS or (op == "Max" and len(node.inputs) == 1):
        return True
    if op not in ("Cast", "Expand", "Transpose", "Slice", "Split") or len(node.outputs) != 1:
        return False
    source, result = facts[node.inputs[0]], facts[node.outputs[0]]
    if op == "Cast":
        return source.dtype in INDEX_TYPES and result.dtype in (source.dtype, ir.DataType.INT64)
    if source.shape is None or result.shape is None:
        return False
    # A Transpose or a Slice could change the order of a matrix, but not that of one long axis.
    is_vector = sum(size != 1 for size in source.shape) <= 1
    is_reversed = op == "Slice" and len(node.inputs) > 4 and facts[node.inputs[4]].integers != [1]
    keeps_order = op == "Expand" or (is_vector and not is_reversed)
    return keeps_order and dims.product(source.shape) == dims.product(result.shape)


def origin(facts: Facts, value: ir.Value) -> ir.Value:
    """The value before any nodes that only pass it on."""
    while (node := value.producer()) and passes_on(facts, node):
        value = operands(node)[0]
    return value


def is_mask(facts: Facts, value: ir.Value) -> bool:
    return facts[value].dtype == ir.DataType.BOOL and bool(facts[value].shape)


def mask_of(facts: Facts, index: ir.Value) -> ir.Value | None:
    """The mask, if the index lists the coordinates of its true elements one after another."""
    index = origin(facts, index)
    transpose = made_by(index, "Transpose")
    if transpose and tuple(attribute(transpose, "perm", (1, 0))) != (1, 0):
        return None
    node = made_by(operands(transpose)[0] if transpose else index, "NonZero")
    if node is None or not is_mask(facts, mask := operands(node)[0]):
        return None
    return mask if transpose or facts[mask].rank == 1 else None


def mask_of_coordinates(facts: Facts, indices: ir.Value) -> ir.Value | None:
    """Likewise, for the indices of a GatherND or a ScatterND."""
    mask = mask_of(facts, indices)
    return mask if mask and (facts[indices].shape or ())[1:] == (facts[mask].rank,) else None


def as_filter(facts: Facts, node: ir.Node | None) -> Filter | None:
    if node is None or op_of(node) not in ("Gather", "GatherND", "Compress"):
        return None
    table, index = operands(node)
    rank, axis = facts[table].rank or 0, attribute(node, "axis", 0)
    if node.op_type == "GatherND":
        mask = None if attribute(node, "batch_dims") else mask_of_coordinates(facts, index)
    elif facts[index].rank != 1:
        return None
    elif node.op_type == "Gather":
        mask = mask_of(facts, index)
        mask = mask if facts[mask].rank == 1 else None
    else:
        mask = index if "axis" in node.attributes or rank == 1 else None
    if mask is None or not -rank <= axis < rank or (facts[mask].rank or 0) > rank:
        return None
    return Filter(node, table, mask, axis % rank)


def instructions_of(node: ir.Node, name: str) -> list[_native.Instruction]:
    """Those of this name, if the node has a program."""
    text = attribute(node, "program") if node.domain == DOMAIN else None
    if not isinstance(text, str) or f" = {name} " not in text:
        return []
    return [each for each in _native.Program.parse(text).instructions if each.name == name]


def compacts_of(node: ir.Node) -> list[_native.Instruction]:
    """Those that are the node's results."""
    return [] if instructions_of(node, "masked_scatter") else instructions_of(node, "compact")


def is_compacted_by(mask: ir.Value) -> bool:
    """Whether a compact takes it, or a view of it, as its mask."""
    views = (node.outputs[0] for node in mask.consumers() if op_of(node) in VIEW_OPS)
    uses = (use for value in (mask, *views) for use in value.uses())
    return any(position == 1 and compacts_of(node) for node, position in uses)


def is_scatter(node: ir.Node) -> bool:
    return op_of(node) in SCATTER_OPS or bool(instructions_of(node, "masked_scatter"))


def up_to_scatters(facts: Facts, values: Iterable[ir.Value]) -> list[ir.Node]:
    """The nodes that depend on the values' sizes, as far as the next scatters, producers first."""

    def readers(node: ir.Node) -> list[ir.Node]:
        followed = [x for x in node.outputs if facts[x].integers is None and not is_scatter(node)]
        return [reader for value in followed for reader in value.consumers()]

    first = [reader for value in values for reader in value.consumers()]
    found = dict.fromkeys(islice(graphs.reachable(first, readers), MAX_FOLLOWED))
    results = [value for node in found for value in node.outputs]
    return graphs.nodes_between(results, lambda value: value.producer() not in found)
