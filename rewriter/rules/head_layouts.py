"""Other ways to repeat key and value heads become the one that `heads` takes.

    Transpose(Reshape(Expand(k[B,L,G,1,K]), [B,L,G*R,K]))
        ->   Reshape(Expand(Transpose(k)[B,G,1,L,K]), [B,G*R,L,K])

The Reshape also gets sizes that may be 0. The legacy exporter's would copy another size for a 0.
"""

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import is_read_once, made_by, op_of, operands
from ortweld.rewriter.editing.editor import OPSET_OF_ALLOWZERO, Editor
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.editing.transposes import transposed
from ortweld.rewriter.rules.rule import Finding, each


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, spread = editor.facts, operands(node)[0]
    if not made_by(spread, "Expand", "Tile") or editor.opset < OPSET_OF_ALLOWZERO:
        return None
    source = indexing.as_broadcast(facts, spread).source
    if not isinstance(source, ir.Value) or facts[spread].foldable:
        return None
    shape = facts[spread].shape or ()
    axis = _repeated_axis(facts, source, shape)
    merged = None if axis is None else _merged_shape(facts, node, axis)
    if axis is None or merged is None:
        return None
    factor, order = _as_factor(facts, node.outputs[0], len(merged))
    if factor is None or order[-3] != axis - 1:
        return None
    is_swapped = order[-2] > order[-1]
    order[-2:] = sorted(order[-2:])
    unrepeated = (*merged[: axis - 1], shape[axis - 1], *merged[axis:])
    column = (*unrepeated[:axis], 1, *unrepeated[axis:])
    is_whole = facts[source].shape == column
    if is_whole and order == sorted(order) and facts[node.outputs[0]].shape == merged:
        return None
    builder = SizeBuilder(editor, node, node.outputs)
    if not builder.can_build([*unrepeated, *merged]):
        return None

    def rewrite() -> None:
        add = partial(editor.add, node)
        if is_whole:
            heads = add("Squeeze", source, [axis])
        else:
            heads = add("Expand", source, builder.vector(column))
            heads = add("Reshape", heads, builder.vector(unrepeated), allowzero=1)
        heads = add("Unsqueeze", transposed(editor, node, heads, order), [-3])
        heads = add("Expand", heads, builder.vector((shape[axis], 1, 1)))
        heads = add("Reshape", heads, builder.vector([merged[k] for k in order]), allowzero=1)
        if is_swapped:
            last = len(order) - 1
            heads = transposed(editor, node, heads, [*range(last - 1), last, last - 1])
        editor.forward(factor, heads)

    return Finding(node, "it repeats heads", rewrite)


def _merged_shape(facts: Facts, node: ir.Node, axis: int) -> dims.Shape | None:
    """A Reshape's result, if it only merges this axis into the one before."""
    shape = facts[node.inputs[0]].shape or ()
    merged = (*shape[: axis - 1], dims.multiply(shape[axis - 1], shape[axis]), *shape[axis + 1 :])
    sizes = facts[node.inputs[1]].contents or ()
    if len(sizes) != len(merged):
        return None
    pairs = list(zip(sizes, merged, strict=True))
    if all(given in (size, -1) for given, size in pairs):
        return merged
    # A broadcast is no smaller than its parts. If it is larger than these, the Reshape fails.
    are_parts = all(dims.parts_of(given) <= dims.parts_of(size) for given, size in pairs)
    return sizes if are_parts and sizes[axis - 1] == merged[axis - 1] else None


def _repeated_axis(facts: Facts, source: ir.Value, shape: dims.Shape) -> int | None:
    """The one axis, after that of the heads, that goes from 1 to a fixed size."""
    own = facts[source].shape or ()
    if len(own) != len(shape) or len(shape) < 4:
        return None
    match [axis for axis, size in enumerate(shape) if own[axis] == 1 != size]:
        case [axis] if axis > 0 and isinstance(shape[axis], int):
            return axis
    return None


def _as_factor(facts: Facts, value: ir.Value, rank: int) -> tuple[ir.Value | None, list[int]]:
    """The right factor of a MatMul that the value becomes, and the order of its axes there."""
    order = list(range(rank))
    while is_read_once(value):
        reader = next(node for node in value.consumers() if op_of(node) != "Shape")
        if op_of(reader) == "MatMul" and reader.inputs[1] is value:
            return value, order
        permutation = indexing.permutation(facts, reader)
        if not permutation:
            break
        order = [order[axis] for axis in permutation]
        value = reader.outputs[0]
    return None, order


search = each("Reshape", match=_match)
