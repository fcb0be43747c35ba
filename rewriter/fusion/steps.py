"""A node as a kernel sees it, and the steps that become one Compute node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, rowwise
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, is_read_once, made_by, operands
from ortweld.rewriter.analysis.grouped_products import GroupedProduct
from ortweld.rewriter.analysis.inner_axes import InnerIndex
from ortweld.rewriter.analysis.means import Mean
from ortweld.rewriter.analysis.ranges import is_in_range
from ortweld.rewriter.analysis.row_scatters import SCATTER_OPS, RowScatter
from ortweld.rewriter.analysis.term_lists import TermList
from ortweld.rewriter.lowering.elementwise import Spelling


class Schedule(Enum):
    """How a kernel visits its values."""

    FLAT = auto()
    ROWS = auto()
    MATRIX = auto()


@dataclass(frozen=True, eq=False)
class Step:
    """It may read past the node's own operands, as a scatter reads past the Expand of its index."""

    node: ir.Node
    sources: Sequence[ir.Value]
    """What the same kernel may compute."""
    loads: Sequence[ir.Value] = ()
    """What has to be in memory."""
    gather: tuple[ir.Value, ir.Value] | None = None
    """A table and an index."""
    scatter: RowScatter | None = None
    """What gives the node's result. For a gather, it gives the table, and by the same index."""
    mean: Mean | None = None
    between: Sequence[Step] = ()
    """Arithmetic with constants between that scatter and the gather. The kernel does it last."""
    inner: InnerIndex | None = None
    """For a gather or a scatter along an axis other than the first."""
    grouped: GroupedProduct | None = None
    term_list: TermList | None = None
    spelling: Spelling | None = None
    """For a node that becomes a whole instruction, such as `sample`. It is computed only once."""

    def row(self, facts: Facts) -> dims.Shape:
        """The shape of what a gather or a scatter moves for each entry of its index."""
        shape = facts[self.node.outputs[0]].shape or ()
        return shape[len(self.inner.shape) if self.inner else 1 :]

    def is_in_range(self, facts: Facts) -> bool:
        """Whether its index needs no check."""
        if self.grouped:
            return is_in_range(facts, self.grouped.matrices.index, self.grouped.matrices.table)
        if self.inner:
            table = self.scatter.data if self.scatter else operands(self.node)[0]
            index, axis = self.inner.source, self.inner.axis
            has_batches = self.inner.stretched[:axis] == (facts[table].shape or ())[:axis]
            if not has_batches or not isinstance(index, ir.Value):
                return False
            return is_in_range(facts, index, table, axis)
        if self.gather is None or self.scatter:
            return False
        table, index = self.gather
        return is_in_range(facts, index, table)

    @staticmethod
    def by_rows(facts: Facts, node: ir.Node) -> Step:
        """It has no sources unless the node works on each row alone."""
        has_weights = node.op_type in ("MatMul", "Gemm", *rowwise.NORMS)
        loads = operands(node)[1:] if has_weights else ()
        return Step(node, rowwise.sources_of(facts, node) or (), loads)


@dataclass(frozen=True)
class Region:
    steps: dict[ir.Node, Step]
    """Each comes after those that it reads."""
    results: Sequence[ir.Value]

    def maker(self, value: ir.Value) -> Step | None:
        node = value.producer()
        return None if node is None else self.steps.get(node)

    def work(self) -> list[Step]:
        """The steps that are a pass over memory on stock."""
        return [step for step in self.steps.values() if step.node.op_type not in VIEW_OPS]

    def reusable_start(self, facts: Facts) -> ir.Value | None:
        """What the first result scatters into, if a scatter made that and nothing else reads it."""
        result = self.results[0]
        step = self.maker(result)
        if step is None or step.scatter is None or step.gather or step.inner:
            return None
        start = step.scatter.data
        is_in_a_chain = made_by(start, *SCATTER_OPS) and facts[start].shape == facts[result].shape
        is_read_here = any(reader in self.steps for reader in result.consumers())
        is_free = is_read_once(start) and start not in step.sources and not facts[start].is_single
        return start if is_in_a_chain and is_free and not is_read_here else None

    def scatters(self) -> list[Step]:
        return [step for step in self.steps.values() if step.scatter]
