"""Which of a model's sizes count a graph's edges, which its nodes, and which their features.

These are guesses from how the sizes are used. They steer cost decisions, never results.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.grouped_products import as_chosen_matrices
from ortweld.rewriter.analysis.row_scatters import as_row_scatter

# At fewer edges a node, moving work to the nodes saves less than their table costs.
_LEAST_DEGREE = 1.5


class GraphSizes:
    def __init__(self, facts: Facts, nodes: Iterable[ir.Node], hints: Mapping[str, int]) -> None:
        """Edges join two rows, so they have two indices. One index only picks rows, as a mixture of
        experts does, and then usually fewer than there are."""
        self._facts, self._hints = facts, hints
        self._edges: set[Hashable] = set()
        self._nodes: set[Hashable] = set()
        self._widths: set[Hashable] = set()
        self._choices: set[dims.Dim] = set()
        uses: dict[Hashable, dict[Hashable, list[dims.Dim]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for value in (node.outputs[0] for node in nodes):
            if matrices := as_chosen_matrices(facts, value):
                self._choices.update(*map(dims.parts_of, matrices.batch))
            if scatter := as_row_scatter(facts, value, any_axis=True):
                index, count = scatter.index, scatter.count
                rows, *row = scatter.shape[scatter.inner.axis if scatter.inner else 0 :]
                self._widths.update(*map(dims.names_of, row))
            elif (gather := indexing.as_row_gather(facts, value)) and facts[value].shape:
                if facts[gather[0]].foldable or not facts[value].dtype.is_floating_point():
                    continue
                index = gather[1]
                count, rows = ((facts[each].shape or ())[0] for each in (value, gather[0]))
            else:
                continue
            for key in dims.names_of(count):
                uses[key][index if isinstance(index, ir.Value) else index.tobytes()].append(rows)
        for key, indices in uses.items():
            if len(indices) > 1:
                self._edges.add(key)
                self._nodes.update(
                    *(dims.names_of(size) for sizes in indices.values() for size in sizes)
                )

    def add(self, edges: dims.Dim, nodes: dims.Dim) -> None:
        self._edges |= dims.names_of(edges)
        self._nodes |= dims.names_of(nodes)

    def add_width(self, size: dims.Dim) -> None:
        self._widths |= dims.names_of(size)

    def lines(self, size: dims.Dim) -> int:
        """How many it counts for each edge or node, or 0 if it counts something else."""
        counts = self._edges | self._nodes
        if not counts.isdisjoint(dims.names_of(size)):
            return 1
        if isinstance(size, int):
            divisors = (n for n in counts if isinstance(n, int) and n > 1 and size % n == 0)
            return size // max(divisors, default=size + 1)
        (_, factor), *others = dims.terms_of(size)
        base = None if others else dims.divide(size, factor)
        return 0 if base is None or counts.isdisjoint(dims.names_of(base)) else factor

    def is_of_graph(self, size: dims.Dim) -> bool:
        return self.lines(size) > 0

    def counts_chosen_matrices(self, size: dims.Dim) -> bool:
        return not self._choices.isdisjoint(dims.parts_of(size))

    def is_width(self, size: dims.Dim) -> bool:
        """Whether it seldom changes, so that a kernel may be compiled for each value of it."""
        is_scattered = not self._widths.isdisjoint(dims.names_of(size))
        return isinstance(size, int) or (is_scattered and self.lines(size) != 1)

    def surely_outnumbers(self, positions: dims.Dim, rows: dims.Dim) -> bool | None:
        """None if the sizes do not tell."""
        if isinstance(degree := dims.divide(positions, rows), int):
            return degree >= _LEAST_DEGREE
        many, few = (known_size(size, self._hints) for size in (positions, rows))
        return None if many is None or few is None else many >= _LEAST_DEGREE * few

    def outnumbers(self, positions: dims.Dim, rows: dims.Dim) -> bool:
        if (answer := self.surely_outnumbers(positions, rows)) is not None:
            return answer
        return not self._edges.isdisjoint(dims.names_of(positions)) and self._edges.isdisjoint(
            dims.names_of(rows)
        )
