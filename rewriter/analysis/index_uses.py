"""Which index a custom node gathers or scatters rows by, and into how many rows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ortweld import _native
from ortweld.customops.schemas import INPUTS
from ortweld.rewriter.analysis import dims, rowwise
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute
from ortweld.rewriter.narrow_types import NARROW

ROW_OPS = ("Aggregate", "SegmentSoftmax", "Rows")
_INDEX = re.compile(r"^%(\d+) = index \w+ (\d+)(?: part (\d+) of \d+)?(.*)$", re.MULTILINE)
_LOAD = re.compile(r"= load \S+ (\d+) at %(\d+)$", re.MULTILINE)
_SCATTER = re.compile(
    r"(segment|store) .* at %(\d+) (\w+) from (\d+)(?: shape (\d))?( reset)?", re.MULTILINE
)


class Index(NamedTuple):
    """A tensor, or one row of it."""

    tensor: ir.Value
    part: int | None = None

    @staticmethod
    def of(facts: Facts, value: ir.Value) -> Index:
        part = rowwise.as_part(facts, value)
        return Index(value) if part is None else Index(*part[:2])


@dataclass(frozen=True)
class IndexUse:
    node: ir.Node
    index: Index
    rows: dims.Dim
    """A fresh unknown, if nothing is known."""
    scatters: bool = False
    is_planned: bool = False
    row_bytes: int | None = None
    """What each position scatters, if that is known and can be done without a plan."""
    start: tuple[ir.Value | None, ir.Value | None] = (None, None)
    """What the result starts from, and the shape that this is expanded by."""
    instruction: int | None = None
    """The index's number in a row program."""


def named_input(node: ir.Node, name: str) -> ir.Value | None:
    return dict(zip(INPUTS[node.op_type], node.inputs, strict=False)).get(name)


def index_uses(facts: Facts, node: ir.Node) -> Iterator[IndexUse]:
    """For one of ROW_OPS."""
    if node.op_type == "Rows":
        yield from _in_program(facts, node)
        return
    result, size = facts[node.outputs[0]], None
    if node.op_type == "Aggregate":
        sizes = result.shape
        if "reset" not in node.attributes and "divide_by_count" not in node.attributes:
            size = _row_bytes(result)
    else:
        sizes = facts[named_input(node, "rows")].contents
    if index := named_input(node, "index"):
        is_planned = named_input(node, "offsets") is not None
        start = named_input(node, "data"), named_input(node, "data_shape")
        yield IndexUse(node, Index.of(facts, index), _first(sizes), True, is_planned, size, start)
    table = facts[named_input(node, "source")].shape
    if index := named_input(node, "source_index"):
        yield IndexUse(node, Index.of(facts, index), _first(table))


def _first(sizes: dims.Shape | None) -> dims.Dim:
    return sizes[0] if sizes else dims.fresh()


def _row_bytes(result: Fact) -> int | None:
    size = dims.product(result.shape[1:]) if result.shape else None
    is_plain = result.dtype and result.dtype not in NARROW
    return size * int(result.dtype.itemsize) if is_plain and isinstance(size, int) else None


def _in_program(facts: Facts, node: ir.Node) -> Iterator[IndexUse]:
    text, tensors = attribute(node, "program", ""), node.inputs[_native.MAX_SHAPE_INPUTS :]
    indices = {}
    for number, position, part, rest in _INDEX.findall(text):
        if int(position) < len(tensors) and (tensor := tensors[int(position)]):
            indices[number] = Index(tensor, int(part) if part else None), "plan" in rest
    inputs = {str(k): value for k, value in enumerate(tensors)}
    shapes = {str(k): value for k, value in enumerate(node.inputs)}
    for position, number in _LOAD.findall(text):
        if number in indices:
            yield IndexUse(node, indices[number][0], _first(facts[inputs.get(position)].shape))
    results = dict(enumerate(node.outputs))
    for match in _SCATTER.finditer(text):
        kind, number, reduction, position, shape, reset = match.groups()
        start = inputs.get(position), shapes.get(shape)
        data, expansion = facts[start[0]], facts[start[1]].contents if shape else ()
        sizes = facts.unknowns.broadcast([data.shape, expansion])
        if kind == "store":
            sizes = facts[results.get(text.count("store", 0, match.start()))].shape
        if number in indices and start[0] is not None:
            is_plain = kind == "store" and reduction != "mean" and not reset
            size = _row_bytes(Fact(data.dtype, sizes)) if is_plain else None
            index, is_planned = indices[number]
            yield IndexUse(node, index, _first(sizes), True, is_planned, size, start, int(number))
