"""Cuts a graph's components into the regions that one kernel can hold.

Regions are welded from the last to the first. So a value is a result only if it is still read once
the later kernels have computed it again for themselves.
"""

from collections.abc import Container, Iterator, Sequence

import onnx_ir as ir

from ortweld import _native
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.fusion import gain
from ortweld.rewriter.fusion.crowding import Crowding
from ortweld.rewriter.fusion.levels import Levels
from ortweld.rewriter.fusion.siblings import Siblings
from ortweld.rewriter.fusion.steps import Region, Schedule, Step
from ortweld.rewriter.fusion.storing import Storing
from ortweld.rewriter.fusion.welding import weld
from ortweld.rewriter.lowering.components import has_components
from ortweld.rewriter.rules.rule import Finding

_MAX_NODES = 96
# Most nodes of a tensor product are views, and its kernel is split by results. Most of those
# around a sample work on two coordinates.
_MAX_WITH_COMPONENTS = 640
_MAX_SCATTERS = 8
# The elements of a region's matrices, which should all lie in a GPU's shared memory, or in L2.
_MAX_DEVICE_WEIGHTS, _MAX_CPU_WEIGHTS = 3 * 128 * 128, 4 * 128 * 128
_MAX_SPLITS = 3
# Each piece takes a look at the rest of its component, so that must not grow with the graph.
_WINDOW = 2 * _MAX_WITH_COMPONENTS


def graphs_to_fuse(editor: Editor) -> Iterator[ir.Graph]:
    """Each before its subgraphs, some of which may be fused whole by then."""
    pending = [editor.model.graph]
    while pending:
        yield (graph := pending.pop())
        pending.extend(body for node in graph for body in graphs.subgraphs(node))
    # A node with several results stands where the last was made, after readers of the others.
    editor.model.graph.sort()


class Fuser:
    def __init__(
        self, editor: Editor, graph: ir.Graph, steps: dict[ir.Node, Step], schedule: Schedule
    ) -> None:
        self._editor = editor
        self._graph = graph
        self._schedule = schedule
        self._has_rows = schedule is Schedule.ROWS
        self._places = {node: place for place, node in enumerate(graph)}
        self._arrange(steps)
        if self._has_rows and (crowded := self._crowded_products()):
            self._arrange({node: step for node, step in steps.items() if node not in crowded})
        for _ in range(_MAX_SPLITS if self._has_rows else 0):
            if not self._split():
                break
            self._storing.choose()
            self._levels = Levels(editor.facts, graph, self._storing)
        if editor.options.runs("fuse") and any(step.gather for step in self._steps.values()):
            Siblings(editor, self._storing, self._levels, self._fits).join([*self._outlook()])

    def findings(self, gains: gain.Test) -> Iterator[Finding]:
        pending = [
            component[start : start + _WINDOW]
            for component in self._levels.components(self._steps)
            for start in range(0, len(component), _WINDOW)
        ]
        while pending:
            nodes = [node for node in pending.pop() if node.graph is not None]
            if not nodes:
                continue
            count, finding = self._last_piece(nodes, gains)
            if finding is not None:
                yield finding
            pending += self._levels.components(nodes[:-count])

    def _arrange(self, steps: dict[ir.Node, Step]) -> None:
        self._storing = Storing(self._editor, self._graph, steps, self._schedule)
        self._steps = self._storing.steps
        self._readers: dict[ir.Value, list[ir.Node]] = {}
        for node in self._graph:
            for value in self._storing.needs(node):
                self._readers.setdefault(value, []).append(node)
        self._levels = Levels(self._editor.facts, self._graph, self._storing)

    def _outlook(self) -> Iterator[tuple[list[ir.Node], Region]]:
        """Each component, and the region that it would become."""
        for nodes in self._levels.components(self._steps):
            yield nodes, self._region(nodes, self._storing.recomputed, looks_ahead=True)

    def _crowded_products(self) -> set[ir.Node]:
        found = (Crowding(self._editor, self._storing, region) for _, region in self._outlook())
        return {node for crowding in found for node in crowding.crowded_products()}

    def _split(self) -> bool:
        """Stores the values that would slow a kernel down, and says if there were any."""
        storing, count = self._storing, len(self._storing.stored)
        for _, region in self._outlook():
            storing.stored.update(Crowding(self._editor, storing, region).values())
        return len(storing.stored) > count

    def _fits(self, nodes: Sequence[ir.Node], region: Region) -> bool:
        """Whether siblings would make one kernel that is not too long."""
        try:
            self._require_room(region)
        except Declined:
            return False
        # The CPU gains nothing by making a long kernel longer.
        most = self._most_nodes(region) if self._editor.target.is_device else _MAX_NODES
        return len(nodes) <= most

    def _most_nodes(self, region: Region) -> int:
        samples = any(node.op_type == "GridSample" for node in region.steps)
        is_long = samples or has_components(self._editor.facts, region)
        return _MAX_WITH_COMPONENTS if is_long else _MAX_NODES

    def _last_piece(self, nodes: Sequence[ir.Node], gains: gain.Test) -> tuple[int, Finding | None]:
        """How many of a component's last nodes it settles, and how. They cannot make a cycle."""
        refusal, most = None, _MAX_NODES
        if self._has_rows and len(nodes) > most:
            whole = self._region(nodes[-_MAX_WITH_COMPONENTS:], self._storing.recomputed)
            most = self._most_nodes(whole)
        # It may be what a piece computes again that no kernel can hold.
        for recomputed in (self._storing.recomputed, ()):
            count = self._cheapest_cut(nodes, most)
            while self._is_worthwhile(
                region := self._region(nodes[-count:], recomputed), nodes, gains
            ):
                try:
                    self._require_room(region)
                    self._require_operands(region)
                    return count, weld(self._editor, region, self._schedule, self._levels)
                except Declined as error:
                    refusal = refusal or Finding(nodes[-1], error.reason)
                if count == 1:
                    break
                count = self._cheapest_cut(nodes, count * 7 // 8)
            if refusal is None:
                break
        return count, refusal

    def _is_worthwhile(self, piece: Region, nodes: Sequence[ir.Node], gains: gain.Test) -> bool:
        if not piece.results:
            return False
        if gains(self._editor, piece):
            return True
        if self._schedule is Schedule.MATRIX:
            return False
        # A long piece need not hold the very step that makes its component gain.
        is_part = nodes[0] not in piece.steps and len(piece.work()) >= _MAX_NODES // 4
        return is_part and gains(self._editor, self._region(nodes, self._storing.recomputed))

    def _cheapest_cut(self, nodes: Sequence[ir.Node], most: int) -> int:
        """Of the cuts near the limit, the one that the fewest elements cross."""
        if len(nodes) <= most:
            return len(nodes)
        crossing: set[ir.Value] = set()
        own = set(nodes)
        prices: dict[int, float] = {}
        for count, node in enumerate(reversed(nodes[len(nodes) - most :]), 1):
            crossing.difference_update(node.outputs)
            crossing.update(x for x in self._steps[node].sources if x.producer() in own)
            if count >= most - most // 4:
                prices[count] = sum(map(self._storing.size, crossing))
        return min(reversed(prices), key=prices.__getitem__)

    def _region(
        self, nodes: Sequence[ir.Node], recomputed: Container[ir.Node], looks_ahead: bool = False
    ) -> Region:
        """The nodes that lead to a result, with what the kernel computes again.

        If it `looks_ahead`, what later kernels will compute again is no result.
        """
        own = set(nodes)
        results: list[ir.Value] = []
        for node in reversed(nodes):
            is_left = looks_ahead and node in recomputed
            wanted = [value for value in node.outputs if self._is_wanted(value, own, is_left)]
            if wanted and self._is_better_outside(node):
                own.remove(node)
            else:
                results[:0] = wanted
        members = set(nodes)
        inside = {graphs.producer_of(value) for value in results}
        pending = list(inside)
        while pending:
            step = self._steps[pending.pop()]
            for value in step.sources:
                maker = value.producer()
                if maker is None or maker in inside or not self._storing.joins(value, step):
                    continue
                if maker in members or maker in recomputed:
                    inside.add(maker)
                    pending.append(maker)
        ordered = (self._steps[node] for node in sorted(inside, key=self._places.__getitem__))
        steps = {each.node: each for step in ordered for each in (*step.between, step)}
        return Region(steps, results)

    def _is_wanted(self, value: ir.Value, own: set[ir.Node], is_recomputed: bool) -> bool:
        """Whether something outside still reads its elements."""
        if value.is_graph_output():
            return True
        for reader in self._readers.get(value, ()):
            step = self._steps.get(reader)
            computes_it = is_recomputed and step is not None and self._storing.joins(value, step)
            if reader.graph is not None and reader not in own and not computes_it:
                return True
        # These are kernels, and what was added for them.
        added = (n for n in value.consumers() if n.graph is self._graph and n not in self._places)
        return any(graphs.op_of(node) != "Shape" for node in added)

    def _is_better_outside(self, node: ir.Node) -> bool:
        """Stock repeats rows as fast, and a view of a result would be stored twice."""
        if not self._has_rows:
            return False
        is_shared = len(self._readers.get(graphs.operands(node)[0], ())) > 1
        return node.op_type == "Expand" or (node.op_type in graphs.VIEW_OPS and is_shared)

    def _require_operands(self, region: Region) -> None:
        """What a step reads past its node's operands is pruned once no node reads it."""
        for step in region.steps.values():
            for value in (*step.sources, *step.loads):
                maker = value.producer()
                is_pruned = maker is not None and maker.graph is None
                is_constant = self._editor.facts[value].constant is not None
                require(is_constant or not is_pruned, "another kernel has taken what it reads")

    def _require_room(self, region: Region) -> None:
        most = _native.MAX_OUTPUTS
        require(len(region.results) <= most, f"its kernel would have more than {most} results")
        require(len(region.scatters()) <= _MAX_SCATTERS, "it has too many scatters for one kernel")
        gain.require_whole_norms(self._editor, region.steps)
        if not self._has_rows:
            return
        matrices = {x.matrix: x.depth * x.width for x in self._storing.products(region)}
        room = _MAX_DEVICE_WEIGHTS if self._editor.target.is_device else _MAX_CPU_WEIGHTS
        require(sum(matrices.values()) <= room, "it has too many weights for one kernel")
