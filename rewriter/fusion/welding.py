"""Puts a Compute node in a region's place."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from ortweld import _native
from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.row_scatters import Operand
from ortweld.rewriter.editing import spreading, weights
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.editing.welding import index_attributes, weld_in_place
from ortweld.rewriter.fusion.definitions import Definition
from ortweld.rewriter.fusion.levels import Levels
from ortweld.rewriter.fusion.matrices import PRODUCT_OPS
from ortweld.rewriter.fusion.steps import Region, Schedule
from ortweld.rewriter.lowering.components import ComponentLowering, has_components
from ortweld.rewriter.lowering.elementwise import Lowering
from ortweld.rewriter.lowering.products import is_product, lower_products
from ortweld.rewriter.lowering.rows import (
    Input,
    NewConstant,
    RowLowering,
    StretchedIndex,
    Transposed,
)
from ortweld.rewriter.ort_bugs.fusions import guard_product
from ortweld.rewriter.rules.rule import Finding

_TILED = {
    "MatMul": "multiplies in blocks that stay in the cache",
    "Conv": "convolves with 16-bit weights directly",
    "Concat": "rotates halves of rows in place",
}


@dataclass(frozen=True)
class _Later:
    """The values that may depend on a region."""

    region: Region
    levels: Levels
    last: ir.Node

    def __contains__(self, value: object) -> bool:
        maker = value.producer() if isinstance(value, ir.Value) else None
        if maker is None or maker.graph is not self.last.graph:
            return False
        level = self.levels.of.get(maker, math.inf)
        return maker in self.region.steps or level >= self.levels.of[self.last]


def weld(editor: Editor, region: Region, schedule: Schedule, levels: Levels) -> Finding:
    """Declines a region that the library would refuse, since it knows its limits."""
    if schedule is Schedule.MATRIX:
        return _weld_matrices(editor, region)
    has_rows = schedule is Schedule.ROWS
    if has_rows and has_components(editor.facts, region):
        with suppress(Declined):
            return _Weld(editor, region, ComponentLowering, levels).finding()
    return _Weld(editor, region, RowLowering if has_rows else None, levels).finding()


def _weld_matrices(editor: Editor, region: Region) -> Finding:
    nodes = list(region.steps)
    last = graphs.producer_of(region.results[-1])
    anchor = next(n for op in (*PRODUCT_OPS, "Concat") for n in nodes if n.op_type == op)
    is_dense = is_product(editor.facts, anchor)
    op_type = "Compute" if is_dense else "CpuCompute"
    inputs, attributes = lower_products(editor, op_type, nodes, [region.results])

    def rewrite() -> None:
        for node in nodes:
            guard_product(editor, node)  # in the definition alone, which gets the Casts
        made = weld_in_place(editor, last, op_type, inputs, region.results, attributes)
        if anchor is not last and anchor.name:
            made.name, anchor.name = anchor.name, made.name

    reason = "multiplies by 16-bit weights directly" if is_dense else _TILED[anchor.op_type]
    others = len(nodes) - 1
    joined = f", with {others} more node{'s' * (others > 1)}" if others else ""
    return Finding(anchor, reason + joined, rewrite)


class _Weld:
    def __init__(
        self, editor: Editor, region: Region, by_rows: type[RowLowering] | None, levels: Levels
    ) -> None:
        self._editor = editor
        self._region = region
        self._last = graphs.producer_of(region.results[-1])
        self._later = _Later(region, levels, self._last)
        nodes = list(region.steps)
        # The node takes the name that a user would look for.
        named = [n for n in nodes if n.op_type in ("Where", "If") and not by_rows]
        named += (node for node, step in region.steps.items() if step.grouped)
        named += (step.node for step in region.scatters() if not step.gather)
        self._anchor = named[-1] if named else self._last
        self._start = region.reusable_start(editor.facts) if by_rows is RowLowering else None
        self._op_type = "Compute" if self._start is None else "ComputeInPlace"
        try:
            self._rows = by_rows(editor, region) if by_rows else None
            self._lowering = self._rows or Lowering(editor, set(graphs.all_nodes(nodes)))
            self._text = self._lower()
        except _native.ProgramError as error:
            raise Declined(f"one kernel cannot hold it: {error}") from error
        self._rebuilt = self._shapes_to_rebuild(self._rows) if self._rows else set()

    def finding(self) -> Finding:
        region = self._region
        count = len(list(graphs.all_nodes(region.steps)))
        reason = f"{count} node{'s' * (count > 1)} in one kernel"
        scatters = region.scatters()
        rule = "fuse"
        if any(step.grouped for step in region.steps.values()):
            rule = "experts"
        elif any(not step.gather for step in scatters):
            rule = "message-passing"
        elif scatters and self._editor.options.runs("segment-softmax"):
            rule = "segment-softmax"
        return Finding(self._anchor, reason, self._rewrite, rule=rule)

    def _lower(self) -> str:
        lowering, program = self._lowering, self._lowering.program
        for node in self._region.steps if self._rows is None else ():
            lowering.lower_node(node)
        if self._start is not None:
            lowering.lower(self._start)  # so that it is the first input
        outputs = [lowering.stored(value) for value in self._region.results]
        if self._rows is None:
            require(not program.excess(), f"its kernel would have {program.excess()}")
        if not program.inputs:  # a custom node needs one, even if its program is all constants
            program.input_for(NewConstant.of(np.zeros((), np.float32)), ir.DataType.FLOAT)
        finished = program.finish(outputs)
        text = str(finished)
        if self._rows is not None:
            require(
                self._has_widths() or not finished.is_compiled_for_each_size(),
                "its kernel would be compiled again whenever a size changes",
            )
            sizes = int(ir.DataType.INT64) if self._rows.shapes else None
            inputs = [sizes, *map(program.dtype, program.inputs.values())]
            types = [program.dtype(number) for number in outputs]
            _native.validate_node(self._op_type, {"program": text}, inputs, types)
        return text

    def _has_widths(self) -> bool:
        """Whether it gathers or scatters rows whose sizes only the run knows."""
        facts = self._editor.facts
        steps = (step for step in self._region.steps.values() if step.gather or step.scatter)
        return not all(isinstance(dims.product(step.row(facts)), int) for step in steps)

    def _shapes_to_rebuild(self, lowering: RowLowering) -> set[dims.Shape]:
        """A scatter's shape is often read off its updates, which the node itself now makes."""
        shapes = {shape for shape, (first, *_) in lowering.shapes.items() if self._is_inner(first)}
        sizes = SizeBuilder(self._editor, self._last, avoid=self._later)
        require(all(map(sizes.can_build, shapes)), "only its updates show a scatter's shape")
        return shapes

    def _is_inner(self, tensor: Operand) -> bool:
        def makers(value: ir.Value) -> Iterable[ir.Value]:
            return graphs.reads(graphs.producer_of(value)) if value in self._later else ()

        upstream = graphs.reachable([tensor], makers) if isinstance(tensor, ir.Value) else ()
        return any(map(self._region.maker, upstream))

    def _rewrite(self) -> None:
        editor, region = self._editor, self._region
        attributes: dict[str, Any] = {"program": self._text}
        keys = [key for key in self._lowering.program.inputs if isinstance(key, Input)]
        values = {key: self._value(key) for key in keys}
        if self._rows is None:
            inputs = [None, *values.values()]
            weld_in_place(editor, self._anchor, "Compute", inputs, region.results, attributes)
            return
        sizes, shapes = self._host_vector(self._rows)
        indices = {
            key.scatter.node: x for key, x in values.items() if isinstance(key, StretchedIndex)
        }
        definition = Definition(editor, self._last, region, shapes, indices)
        results = [definition.copy_of(value) for value in region.results]
        editor.replace(region.results, results)
        made = graphs.producer_of(results[-1])
        inherit(made, self._anchor)
        # The definition gets spare inputs for the plans that the node may be given.
        inputs = [sizes, *values.values()]
        spare = [None] * 2 * len(region.scatters())
        attributes |= self._index_attributes()
        node = weld_in_place(editor, made, self._op_type, [*inputs, *spare], results, attributes)
        node.resize_inputs(len(inputs))

    def _index_attributes(self) -> dict[str, int]:
        editor = self._editor
        indexing = [x for x in self._region.steps.values() if x.gather or x.scatter or x.grouped]
        if not indexing:
            return {}
        indexing = [step for step in indexing if not step.is_in_range(editor.facts)]
        # Where stock's Gather reads zeros for a bad index, a check would only add a wait.
        only_gathers = all(step.node.op_type == "Gather" and not step.scatter for step in indexing)
        if only_gathers and not editor.target.gather_checks_indices:
            return index_attributes(editor) | {"check": 0}
        return index_attributes(editor)

    def _value(self, tensor: Input) -> ir.Value:
        editor = self._editor
        if isinstance(tensor, Transposed):
            return weights.transposed(editor, tensor.matrix)
        if isinstance(tensor, StretchedIndex):
            return spreading.row_index(editor, self._last, tensor.scatter)
        return editor.constant(tensor.array) if isinstance(tensor, NewConstant) else tensor

    def _host_vector(
        self, lowering: RowLowering
    ) -> tuple[ir.Value | None, dict[ir.Value, ir.Value]]:
        """The node's sizes, and what its definition reads in place of each shape among them."""
        editor, anchor = self._editor, self._last
        builder = SizeBuilder(editor, anchor, avoid=self._later)
        pieces: Sequence[ir.Value] = [
            builder.vector(shape) if shape in self._rebuilt else editor.value(first)
            for shape, (first, *_) in lowering.shapes.items()
        ]
        vector = pieces[0] if pieces else None
        if len(pieces) > 1:
            vector = editor.add(anchor, "Concat", *pieces, axis=0)
            edges = pairwise([0, *accumulate(map(len, lowering.shapes))])
            pieces = [editor.add(anchor, "Slice", vector, [start], [end]) for start, end in edges]
        pairs = zip(lowering.shapes.values(), pieces, strict=True)
        return vector, {x: piece for xs, piece in pairs for x in xs if isinstance(x, ir.Value)}
