"""Whether a compact's results may be padded, so that the host need not learn how long they are.

That holds if each of their entries only ever meets the same entry of the others, and all end in
scatters. An index is padded with a value that kernels skip, so what is computed there is dropped.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, masks, rowwise
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, op_of, operands
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.products import as_product
from ortweld.rewriter.analysis.row_scatters import SCATTER_OPS

MOVING_OPS = VIEW_OPS | {"Transpose", "Concat", "Slice", "Split", "Expand", "Cast", "Gather"}
_SHAPE_POSITIONS = {"Expand": 1, "Reshape": 1, "Slice": 2, "ConstantOfShape": 0}


class PaddedRows:
    """Follows the results of one mask's compacts. Declines if padding could change a result."""

    def __init__(self, facts: Facts, compacts: Sequence[ir.Node], count: dims.Polynomial) -> None:
        self._facts = facts
        self._mask = compacts[0].inputs[1]
        self._count = count.unknown
        results = [value for node in compacts for value in node.outputs]
        self._padded = set(results)
        self._indices = {value for value in results if facts[value].dtype in masks.INDEX_TYPES}
        self._sizes: set[ir.Value] = set()
        self._layouts: dict[dims.Dim, dims.Shape] = {count: (count,)}
        self.nodes: list[ir.Node] = []
        """Those that work on padded tensors."""

        nodes = masks.up_to_scatters(facts, results)
        require(len(nodes) < masks.MAX_FOLLOWED, "too many nodes read what it keeps")
        for node in nodes:
            require(node.graph is compacts[0].graph, "a subgraph reads what it keeps")
            if not all(map(self._is_plain, node.inputs)) and not self._follow(node):
                raise Declined(f"{node.op_type} node {graphs.describe(node)!r} needs the count")
        are_outputs = (value.is_graph_output() for value in self._padded | self._sizes)
        require(not any(are_outputs), "the size of an output depends on the count")

    def _is_plain(self, value: ir.Value | None) -> bool:
        return value not in self._padded and value not in self._sizes

    def _depends(self, size: dims.Dim) -> bool:
        return any(self._count in monomial for monomial, _ in dims.terms_of(size))

    def _axis(self, value: ir.Value | None) -> int | None:
        """The one axis whose size depends on the count."""
        axes = [k for k, size in enumerate(self._facts[value].shape or ()) if self._depends(size)]
        return axes[0] if len(axes) == 1 else None

    def _length(self, value: ir.Value | None) -> dims.Dim | None:
        axis = self._axis(value)
        return None if axis is None else (self._facts[value].shape or ())[axis]

    def _follow(self, node: ir.Node) -> bool:
        op, given = op_of(node), operands(node)
        is_on_sizes = self._padded.isdisjoint(given) and self._facts[node.outputs[0]].on_host
        if op == "Shape" or is_on_sizes:
            return self._follow_sizes(node)
        sized = [k for k, value in enumerate(node.inputs) if value in self._sizes]
        if sized not in ([], [_SHAPE_POSITIONS.get(op)]):
            return False
        self.nodes.append(node)
        if masks.is_scatter(node):
            return self._drops_padding(node)
        if any(self._axis(value) is None for value in node.outputs) or not self._keeps_apart(node):
            return False
        self._padded.update(node.outputs)
        sources = [value for value in given if value in self._padded]
        is_moved = op in MOVING_OPS and (op != "Gather" or given[0] in self._padded)
        if is_moved and sources and self._indices.issuperset(sources):
            are_integers = (x for x in node.outputs if self._facts[x].dtype in masks.INDEX_TYPES)
            self._indices.update(are_integers)
        return True

    def _follow_sizes(self, node: ir.Node) -> bool:
        for result in node.outputs:
            contents = self._facts[result].contents
            unknowns = (u for size in contents or () for m, _ in dims.terms_of(size) for u in m)
            if contents is None or any(u.element and u.element[0] is result for u in unknowns):
                return False
            if any(map(self._depends, contents)):
                self._sizes.add(result)
            # A size that is derived from the count need not show it.
            elif op_of(node) == "Shape" and self._axis(node.inputs[0]) is None:
                return False
        return True

    def _keeps_apart(self, node: ir.Node) -> bool:
        """For a node whose results have a padded axis."""
        facts, op, result = self._facts, op_of(node), node.outputs[0]
        source, *others = operands(node)
        if is_elementwise(facts, node) or op in ("Expand", "ConstantOfShape", "Transpose"):
            return True
        if op == "Concat":
            return self._joins(node)
        if op in ("Gather", "GatherND", "GatherElements") and source not in self._padded:
            is_batched = attribute(node, "batch_dims") or not self._is_along(node, others[0])
            return others[0] in self._indices and not is_batched
        if not self._padded.isdisjoint(others) or self._length(source) != self._length(result):
            return False
        if op in VIEW_OPS:
            ends = [(facts[x].shape or ())[: self._axis(x)] for x in (source, result)]
            return dims.product(ends[0]) == dims.product(ends[1])
        if op in ("Gather", "Slice", "Split"):
            return True
        is_by_rows = rowwise.sources_of(facts, node) is not None or as_product(facts, node)
        return bool(is_by_rows) and self._axis(source) == 0

    def _is_along(self, node: ir.Node, index: ir.Value) -> bool:
        """Whether a padded index has its padding along the axis that it indexes."""
        rank = self._facts[index].rank or 1
        if node.op_type.endswith("Elements"):
            return bool(self._axis(index) == attribute(node, "axis", 0) % rank)
        return node.op_type == "Gather" or self._axis(index) != rank - 1

    def _joins(self, concat: ir.Node) -> bool:
        """Tensors of one length must have their padding in the same places."""
        result = concat.outputs[0]
        axis, length = self._axis(result), self._length(result)
        assert axis is not None and length is not None
        if attribute(concat, "axis") % (self._facts[result].rank or 1) != axis:
            return True
        sizes = [(self._facts[piece].shape or ())[axis] for piece in operands(concat)]
        layout = tuple(part for size in sizes for part in self._layouts.get(size, (size,)))
        return self._layouts.setdefault(length, layout) == layout

    def _drops_padding(self, scatter: ir.Node) -> bool:
        if op_of(scatter) not in SCATTER_OPS:
            # A masked scatter reads as many rows as its mask keeps.
            _, start, mask, *sources = scatter.inputs
            is_last = len(sources) == 1 and not masks.instructions_of(scatter, "compact")
            if not is_last or mask is not self._mask or start in self._padded:
                return False
            shape = self._facts[sources[0]].shape or ()
            row = (self._facts[start].shape or ())[self._facts[mask].rank :]
            return self._layouts.get(shape[0]) == shape[:1] and dims.alike(shape[1:], row)
        data, indices, updates = operands(scatter)
        if data in self._padded or indices not in self._indices:
            return False
        is_paired = self._axis(updates) == self._axis(indices)
        is_paired &= self._length(updates) == self._length(indices)
        return is_paired and self._is_along(scatter, indices)
