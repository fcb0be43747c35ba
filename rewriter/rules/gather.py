"""GatherElements with an index that varies along the axis alone is a plain Gather.

GatherElements(x, Expand(index[E,1], [E,C]))   ->   Gather(x, index[E])
"""

from __future__ import annotations

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.graphs import attribute, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sizes import SizeBuilder


def apply(editor: Editor) -> None:
    for node in editor.nodes("GatherElements"):
        if reason := _rewrite(editor, node):
            editor.declined(node, reason)


def _rewrite(editor: Editor, node: ir.Node) -> str | None:
    facts = editor.facts
    data, indices = operands(node)
    shape, space = facts[data].shape, facts[indices].shape
    if not shape or space is None or len(space) != len(shape):
        return "the shapes are unknown"
    if not -len(shape) <= attribute(node, "axis", 0) < len(shape):
        return "its axis is out of range"
    axis = attribute(node, "axis", 0) % len(shape)
    spread = indexing.as_broadcast(facts, indices)
    sizes = spread.source_shape(facts)
    if (
        spread.shape is None
        or sizes is None
        or not indexing.varies_only_along(sizes, axis, len(shape))
    ):
        return "the index is not provably the same across each row"
    if any(a != b for k, (a, b) in enumerate(zip(shape, space, strict=True)) if k != axis):
        return "the index does not provably span whole rows"
    length = SizeBuilder(editor, node, avoid={indices})
    if not length.can_build([space[axis]]):
        return "the index's length is unknown"

    editor.applied(node, "gathers whole rows")
    index = editor.add(node, "Reshape", editor.value(spread.source), [-1])
    if dims.product(sizes) != space[axis]:
        index = editor.add(node, "Expand", index, length.vector([space[axis]]))
    editor.replace(node.outputs, [editor.add(node, "Gather", data, index, axis=axis)])
    return None
