"""Which index a Compute node gathers or scatters rows by, and into how many rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ortweld import _native
from ortweld.rewriter.analysis import dims, rowwise
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute
from ortweld.rewriter.narrow_types import NARROW


class Index(NamedTuple):
    """A tensor, or one row of it."""

    tensor: ir.Value
    part: int | None = None

    @staticmethod
    def of(facts: Facts, value: ir.Value) -> Index:
        part = rowwise.as_part(facts, value)
        return Index(value) if part is None else Index(*part[:2])


@dataclass(frozen=True)
class Scatter:
    number: int
    """Its place among the program's scatters."""
    shape: dims.Shape
    start: ir.Value
    entries: range | None
    """The entries of the node's sizes that the start is expanded by."""
    is_planned: bool
    row_bytes: int | None
    """What each position scatters, if that is known and can be done without a plan."""


@dataclass(frozen=True)
class IndexUse:
    node: ir.Node
    index: Index | None
    """None if the program computes it."""
    rows: dims.Dim
    """A fresh unknown, if nothing is known."""
    scatter: Scatter | None = None


def index_uses(facts: Facts, node: ir.Node) -> Iterator[IndexUse]:
    return _Reader(facts, node).uses()


class _Reader:
    def __init__(self, facts: Facts, node: ir.Node) -> None:
        self._facts, self._node = facts, node
        self._program = _native.Program.parse(attribute(node, "program"))
        self._steps = self._program.instructions
        inputs = [k for k, step in enumerate(self._steps) if step.name == "input"]
        self._inputs = dict(zip(inputs, node.inputs[1:], strict=True))
        self._entries: dict[int, range] = {}
        end = 0
        for k, step in enumerate(self._steps):
            if step.name == "sizes":
                self._entries[k] = range(end, end + len(step.sizes))
                end += len(step.sizes)

    def uses(self) -> Iterator[IndexUse]:
        for step in self._steps:
            # Along an inner axis, a kernel numbers the rows itself.
            if step.name in ("gather", "scatter") and step.axes:
                yield IndexUse(self._node, None, dims.fresh())
            if step.name == "dot" and len(step.operands) == 3:
                yield IndexUse(self._node, None, dims.fresh())
            if step.name != "gather" or step.axes:
                continue
            table, index = step.operands
            # A scatter's result is gathered by the scatter's own index, which is listed below.
            if self._steps[table].name != "scatter" or self._steps[table].operands[2] != index:
                shape = self._facts[self._inputs.get(table)].shape
                yield IndexUse(self._node, self._index(index), shape[0] if shape else dims.fresh())
        scatters = [k for k, step in enumerate(self._steps) if step.name == "scatter"]
        for number, k in enumerate(scatters):
            if self._steps[k].axes:
                continue
            scatter = self._scatter(number, k)
            rows = scatter.shape[0] if scatter else dims.fresh()
            yield IndexUse(self._node, self._index(self._steps[k].operands[2]), rows, scatter)

    def _without_reshapes(self, k: int) -> int:
        while self._steps[k].name == "reshape":
            k = self._steps[k].operands[0]
        return k

    def _index(self, k: int) -> Index | None:
        step = self._steps[k := self._without_reshapes(k)]
        if step.name == "slice" and step.axes == [0] and step.range[1] == 1:
            pairs = self._inputs.get(step.operands[0])
            return Index(pairs, step.range[0]) if pairs else None
        tensor = self._inputs.get(k)
        return Index(tensor) if tensor else None

    def _scatter(self, number: int, k: int) -> Scatter | None:
        step = self._steps[k]
        source, entries = step.operands[0], None
        if self._steps[source].name == "broadcast":
            source, sizes = self._steps[source].operands[0], self._steps[source].operands[-1]
            entries = self._entries.get(sizes)
        start = self._inputs.get(source)
        shape = self._result_shape(k, start, entries)
        if not shape and len(step.sizes) == 2 and step.sizes[1].number:
            # It is a tensor product's share of the columns, with the rows of the whole.
            entries = self._entry_for(step.sizes[0])
            rows = self._result_shape(k, start, entries)
            shape = (*rows, step.sizes[1].number) if rows else None
        if start is None or not shape:
            return None
        mode, dtype = step.scatter, ir.DataType(step.dtype)
        is_gathered = any(x.name == "gather" and x.operands[0] == k for x in self._steps)
        needs_plan = mode.divides or mode.reset or dtype in NARROW or is_gathered
        width = dims.product(shape[1:])
        size = None if needs_plan or not isinstance(width, int) else width * int(dtype.itemsize)
        return Scatter(number, shape, start, entries, mode.has_plan, size)

    def _entry_for(self, rows: _native.Size) -> range | None:
        found = (
            span[:1] for k, span in self._entries.items() if self._steps[k].sizes[:1] == [rows]
        )
        return next(found, None)

    def _result_shape(
        self, k: int, start: ir.Value | None, entries: range | None
    ) -> dims.Shape | None:
        facts = self._facts
        if k in self._program.outputs:
            return facts[self._node.outputs[self._program.outputs.index(k)]].shape
        sizes = () if entries is None else facts[self._node.inputs[0]].contents
        expansion = sizes[entries.start : entries.stop] if sizes and entries else sizes
        return facts.unknowns.broadcast([facts[start].shape, expansion])
