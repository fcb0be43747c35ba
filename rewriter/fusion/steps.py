"""A node as a kernel sees it, and the steps that become one Compute node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, rowwise
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, operands
from ortweld.rewriter.analysis.inner_axes import InnerIndex
from ortweld.rewriter.analysis.means import Mean
from ortweld.rewriter.analysis.row_scatters import RowScatter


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

    def row(self, facts: Facts) -> dims.Shape:
        """The shape of what a gather or a scatter moves for each entry of its index."""
        shape = facts[self.node.outputs[0]].shape or ()
        return shape[len(self.inner.shape) if self.inner else 1 :]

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

    def scatters(self) -> list[Step]:
        return [step for step in self.steps.values() if step.scatter]
