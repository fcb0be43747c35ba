"""Joins components that read the same wide rows, though neither needs the other.

The gradients of one convolution by its features, its weights and its geometry are such siblings.
Apart, each gathers the rows again, and repeats the work that they share.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortweld.rewriter.analysis.row_scatters import same_index
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.fusion.levels import Group, Levels
from ortweld.rewriter.fusion.steps import Region
from ortweld.rewriter.fusion.storing import Storing


@dataclass
class _Family:
    nodes: Group
    region: Region


class Siblings:
    def __init__(
        self,
        editor: Editor,
        storing: Storing,
        levels: Levels,
        fits: Callable[[Group, Region], bool],
    ) -> None:
        self._editor, self._storing, self._levels, self._fits = editor, storing, levels, fits
        self._groups: dict[ir.Node, Group] = {}

    def join(self, components: Sequence[tuple[Group, Region]]) -> None:
        """They come by level. Each is brought forward to the last reader of some of its rows."""
        self._groups = {node: nodes for nodes, _ in components for node in nodes}
        last_readers: dict[ir.Value, _Family] = {}
        for nodes, region in components:
            shared = self._rows_to_share(region)
            if not (shared and self._fits(nodes, region)):
                continue
            hosts = (last_readers[rows] for rows in shared if rows in last_readers)
            family = next((host for host in hosts if self._adopts(host, nodes, region)), None)
            last_readers.update(dict.fromkeys(shared, family or _Family(nodes, region)))

    def _rows_to_share(self, region: Region) -> list[ir.Value]:
        """Those that it gathers, and then those that it loads."""
        storing, steps = self._storing, region.steps.values()
        if any(step.grouped or step.spelling for step in steps):
            return []
        gathered = storing.wide_gathers(region)
        if storing.products(region):
            # On CUDA it has no registers to spare, and anywhere stock multiplies as fast.
            return [] if self._editor.target.is_device else gathered
        loaded = (x for step in steps for x in step.sources if not region.maker(x))
        return [*gathered, *filter(storing.is_wide, dict.fromkeys(loaded))]

    def _adopts(self, family: _Family, nodes: Group, region: Region) -> bool:
        members = [*family.nodes, *nodes]
        both = Region(family.region.steps | region.steps, [*family.region.results, *region.results])
        if not (self._has_one_index(both) and self._fits(members, both)):
            return False
        if not self._levels.join(nodes, family.nodes, self._groups):
            return False
        family.nodes, family.region = members, both
        self._groups.update(dict.fromkeys(members, members))
        return True

    def _has_one_index(self, region: Region) -> bool:
        """Scatters by different indices take a pass each, and so would share nothing."""
        indices = [step.scatter.index for step in region.steps.values() if step.scatter]
        return all(same_index(self._editor.facts, indices[0], index) for index in indices)
