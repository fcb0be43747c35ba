"""The exporters' spellings of `x[:, index, ::2] = u` become a scatter along each axis that is cut.

    Transpose(ScatterND(Transpose(x), index[P,1], Transpose(u)))          the dynamo exporter's
    ScatterND(x, Concat(Expand(range), Expand(index), ...), u)            the legacy exporter's
        ->   ScatterElements<axis>(x, Expand(index), u)

The scatter rule then reads its index unexpanded.
"""

import math
from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.costs import DEFAULT_SIZE, known_size
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, operands, producer_of
from ortweld.rewriter.analysis.ranges import counts_to
from ortweld.rewriter.analysis.row_scatters import REDUCIBLE_TYPES
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.editing.transposes import inverse, transposed
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.rules.rule import Finding, each

Cut = tuple[int, ir.Value]
"""An axis, and the positions along it that are assigned."""
# An update takes stock as long as copying this many elements, and it copies all of the data too.
_COPIES_PER_UPDATE, _UNNOTICED = 8, 1 / 64
_CACHE_LINE = 16


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, result = editor.facts, editor.facts[node.outputs[0]]
    if attribute(node, "reduction", "none") != "none" or result.foldable or result.on_host:
        return None
    if not result.shape or 0 in result.shape or result.dtype not in REDUCIBLE_TYPES:
        return None
    _, indices, updates = operands(node)
    if facts[updates].rank != result.rank:
        return None
    if after := _transpose_back(facts, node):
        rewrite = partial(_between_transposes, editor, node, after)
    elif cuts := _cuts(facts, indices, result.shape):
        rewrite = partial(_on_a_grid, editor, node, _narrowest_first(editor, node, cuts))
    else:
        return None
    require_weldable(editor, node)
    return Finding(node, "assigns to slices", rewrite)


def _transpose_back(facts: Facts, node: ir.Node) -> ir.Node | None:
    """The only reader of a scatter along one axis, into data that is transposed or is a fill."""
    data, indices, _ = operands(node)
    readers = node.outputs[0].consumers()
    if len(readers) != 1 or node.outputs[0].is_graph_output():
        return None
    if (
        not indexing.permutation(facts, data.producer())
        and indexing.fill_value(facts, data) is None
    ):
        return None
    (after,) = readers
    is_transposed = after.graph is node.graph and indexing.permutation(facts, after)
    return after if is_transposed and (facts[indices].shape or ())[1:] == (1,) else None


def _between_transposes(editor: Editor, node: ir.Node, after: ir.Node) -> None:
    facts, add = editor.facts, partial(editor.add, after)
    data, indices, updates = operands(node)
    back = indexing.permutation(facts, after) or []
    there = indexing.permutation(facts, data.producer()) or inverse(back)
    if (fill := indexing.fill_value(facts, data)) is None:
        start = operands(producer_of(data))[0]
    else:
        start = add("Expand", editor.value(fill), add("Gather", add("Shape", data), back))
    updates = transposed(editor, after, updates, inverse(there))
    result = _assigned(editor, after, start, [(there[0], indices)], updates)
    inherit(producer_of(result), node)
    # Where one assignment lies in another, the exporter has merged two Transposes.
    editor.replace(after.outputs, [transposed(editor, after, result, [there[k] for k in back])])


def _cuts(facts: Facts, indices: ir.Value, shape: dims.Shape) -> list[Cut] | None:
    """For indices that are a grid, with one vector for each of the leading axes."""
    concat, space = made_by(indices, "Concat"), (facts[indices].shape or ())[:-1]
    if concat is None or attribute(concat, "axis") not in (-1, len(space)):
        return None
    if not 1 < len(concat.inputs) == len(space) <= len(shape):
        return None
    cuts: list[Cut] = []
    for axis, coordinate in enumerate(operands(concat)):
        expand = made_by(indexing.without_views(coordinate), "Expand")
        if expand is None or facts[coordinate].shape != (*space, 1):
            return None
        vector, sizes = operands(expand)[0], facts[expand.inputs[0]].shape
        if facts[expand.outputs[0]].shape != space or sizes is None:
            return None
        if not indexing.varies_only_along(sizes, axis, len(space)):
            return None
        if dims.product(sizes) != space[axis]:
            return None
        # An assignment to the whole tensor still needs one scatter.
        if not counts_to(facts, vector, shape[axis]) or (axis == len(space) - 1 and not cuts):
            cuts.append((axis, vector))
    return cuts


def _narrowest_first(editor: Editor, node: ir.Node, cuts: Sequence[Cut]) -> list[Cut]:
    """Each cut but the last copies what it keeps of the data. Declines if that is too much."""
    _, indices, updates = operands(node)
    whole, block = _typical_shape(editor, node.outputs[0]), _typical_shape(editor, updates)
    ordered = sorted(cuts, key=lambda cut: block[cut[0]] / whole[cut[0]])
    # A short run costs a whole cache line. That shows unless stock computes its index in each run.
    line = min(_CACHE_LINE, whole[-1]) if editor.facts[indices].foldable else 1
    kept, copied = math.prod(whole), 0.0
    for axis, _ in ordered[:-1]:
        kept *= block[axis] / whole[axis]
        copied += kept * max(line / (block[axis] * math.prod(whole[axis + 1 :])), 1)
    saved = _COPIES_PER_UPDATE * math.prod(_typical_shape(editor, indices)[:-1])
    require(copied <= saved + _UNNOTICED * math.prod(whole), "its slices would copy too much")
    return ordered


def _typical_shape(editor: Editor, value: ir.Value) -> list[float]:
    shape = editor.facts[value].shape or ()
    return [known_size(size, editor.options.dims, DEFAULT_SIZE) or 1 for size in shape]


def _on_a_grid(editor: Editor, node: ir.Node, cuts: Sequence[Cut]) -> None:
    data, _, updates = operands(node)
    editor.replace_node(node, _assigned(editor, node, data, cuts, updates))


def _assigned(
    editor: Editor, anchor: ir.Node, data: ir.Value, cuts: Sequence[Cut], updates: ir.Value
) -> ir.Value:
    add, ((axis, positions), *others) = partial(editor.add, anchor), cuts
    rank = editor.facts[data].rank or 0
    if others:
        part = add("Gather", data, add("Reshape", positions, [-1]), axis=axis)
        updates = _assigned(editor, anchor, part, others, updates)
    line = add("Reshape", positions, [-1 if k == axis else 1 for k in range(rank)])
    return add(
        "ScatterElements", data, add("Expand", line, add("Shape", updates)), updates, axis=axis
    )


search = each("ScatterND", match=_match)
