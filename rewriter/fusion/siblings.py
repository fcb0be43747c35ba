"""Joins components that gather the same wide rows, though neither reads the other.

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
    nodes: list[ir.Node]
    region: Region


class Siblings:
    def __init__(
        self,
        editor: Editor,
        storing: Storing,
        levels: Levels,
        fits: Callable[[Sequence[ir.Node], Region], bool],
    ) -> None:
        self._facts, self._storing, self._levels, self._fits = editor.facts, storing, levels, fits
        self._families: dict[ir.Value, _Family] = {}
        """The latest that has each gather."""
        self._groups: dict[ir.Node, Group] = {}

    def add(self, nodes: Sequence[ir.Node], region: Region) -> None:
        """Takes the components by level, so each joins an earlier one."""
        self._groups.update(dict.fromkeys(nodes, nodes))
        sources = (x for step in region.steps.values() for x in step.sources)
        read = (x for x in sources if (maker := region.maker(x)) is None or maker.gather)
        gathers = [x for x in read if self._storing.is_wide(x)]
        if not gathers or not self._has_room_to_share(region):
            return
        hosts = (self._families[gather] for gather in gathers if gather in self._families)
        family = next((host for host in hosts if self._adopts(host, nodes, region)), None)
        self._families.update(dict.fromkeys(gathers, family or _Family(list(nodes), region)))

    def _has_room_to_share(self, region: Region) -> bool:
        """A kernel with products or samples has no registers to spare."""
        is_special = any(step.grouped or step.spelling for step in region.steps.values())
        return not (is_special or self._storing.products(region))

    def _adopts(self, family: _Family, nodes: Sequence[ir.Node], region: Region) -> bool:
        both = Region(family.region.steps | region.steps, [*family.region.results, *region.results])
        if not (self._has_one_index(both) and self._fits([*family.nodes, *nodes], both)):
            return False
        if not self._levels.join(nodes, family.nodes, self._groups):
            return False
        family.nodes += nodes
        family.region = both
        self._groups.update(dict.fromkeys(family.nodes, family.nodes))
        return True

    def _has_one_index(self, region: Region) -> bool:
        """Scatters by different indices take a pass each, and so would share nothing."""
        indices = [step.scatter.index for step in region.steps.values() if step.scatter]
        return all(same_index(self._facts, indices[0], index) for index in indices)
