"""GatherElements with an index that varies along the axis alone is a plain Gather.

GatherElements(x, Expand(index[E,1], [E,C]))   ->   Gather(x, index[E])
"""

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.graphs import attribute, operands
from ortweld.rewriter.editing.editor import OPSET_OF_ALLOWZERO, Editor
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.rules.rule import Finding, each


def require_allowzero(editor: Editor) -> None:
    require(
        editor.opset >= OPSET_OF_ALLOWZERO,
        f"its rows may be empty, which takes opset {OPSET_OF_ALLOWZERO} to handle",
    )


def gather_unless_empty(
    editor: Editor, anchor: ir.Node, data: ir.Value, index: ir.Value, axis: int, shape: ir.Value
) -> ir.Value:
    """Gather checks its index even if it has nothing to read, so then it gets none."""
    index = editor.add(anchor, "Slice", index, [0], editor.add(anchor, "ReduceProd", shape))
    result = editor.add(anchor, "Gather", data, index, axis=axis)
    return editor.add(anchor, "Reshape", result, shape, allowzero=1)


def _match(editor: Editor, node: ir.Node) -> Finding:
    facts, (data, indices) = editor.facts, operands(node)
    shape, space, axis = facts[data].shape, facts[indices].shape, attribute(node, "axis", 0)
    if not shape or space is None or len(space) != len(shape):
        raise Declined("the shapes are unknown")
    require(-len(shape) <= axis < len(shape), "its axis is out of range")
    require(0 not in space, "it is empty")
    axis %= len(shape)
    spread = indexing.as_broadcast(facts, indices)
    sizes = spread.source_shape(facts)
    is_repeated = spread.shape is not None and indexing.varies_only_along(sizes, axis, len(shape))
    require(is_repeated, "the index is not provably the same across each row")
    across = space[:axis] + space[axis + 1 :]
    require(
        across == shape[:axis] + shape[axis + 1 :], "the index does not provably span whole rows"
    )
    is_last = axis > 0 and dims.product(shape[axis + 1 :]) == 1
    require(not is_last, "Gather would copy it element by element, which can be slower")
    builder = SizeBuilder(editor, node, avoid=(indices, *node.outputs))
    require(builder.can_build(space), "the index's length is unknown")
    may_be_empty = not all(isinstance(size, int) for size in across)
    if may_be_empty:
        require_allowzero(editor)

    def rewrite() -> None:
        index = editor.add(node, "Reshape", editor.value(spread.source), [-1])
        if dims.product(sizes or ()) != space[axis]:
            index = editor.add(node, "Expand", index, builder.vector([space[axis]]))
        if may_be_empty:
            result = gather_unless_empty(editor, node, data, index, axis, builder.vector(space))
        else:
            result = editor.add(node, "Gather", data, index, axis=axis)
        editor.replace(node.outputs, [result])

    return Finding(node, "gathers whole rows", rewrite)


search = each("GatherElements", match=_match)
