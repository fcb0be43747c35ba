"""Samples get their channels last, up to the sum that makes them fewer.

    ReduceSum<-1>(Mul(GridSample(x, at), w))
        ->   Transpose(ReduceSum<-2>(Mul(Transpose(GridSample(x, at)), w')))

A row kernel then takes all but the last Transpose, and never stores a sample.
"""

from collections.abc import Container, Iterator
from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, rowwise
from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import (
    VIEW_OPS,
    attribute,
    op_of,
    operands,
    optional_input,
    producer_of,
)
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.editing.transposes import inverse, transposed
from ortweld.rewriter.fusion import sampling
from ortweld.rewriter.fusion.regions import graphs_to_fuse
from ortweld.rewriter.rules.rule import Finding, each


def search(editor: Editor) -> Iterator[Finding]:
    if not editor.has("GridSample") or editor.facts.misleads_runtime:
        return
    for graph in graphs_to_fuse(editor):
        if nodes := _worth_moving(editor, _movable(editor, graph)):
            reason = f"moved the channels last in {len(nodes)} node{'s' * (len(nodes) > 1)}"
            yield Finding(nodes[0], reason, partial(_move_all, editor, nodes))


def _movable(editor: Editor, graph: ir.Graph) -> dict[ir.Node, None]:
    """The samples with several channels, and what follows them and keeps their first two axes."""
    facts = editor.facts
    found: dict[ir.Node, None] = {}
    moved: set[ir.Node] = set()
    for node in graph:
        if node in editor.left_to_stock or not facts.undeclarable.isdisjoint(node.outputs):
            continue
        is_sample = op_of(node) == "GridSample"
        if _needs_moving(editor, node) if is_sample else _can_follow(facts, node, moved):
            found[node] = None
            moved.add(node)
        elif _sums_channels(facts, node) and operands(node)[0].producer() in moved:
            found[node] = None
    return found


def _needs_moving(editor: Editor, node: ir.Node) -> bool:
    try:
        channels = sampling.require_sample(editor, node)
    except Declined:
        return False
    return channels > 1 and sampling.moves_channels_last(editor.facts, node) is None


def _can_follow(facts: Facts, node: ir.Node, moved: Container[ir.Node]) -> bool:
    if not any(value.producer() in moved for value in operands(node)):
        return False
    sources, shape = rowwise.sources_of(facts, node), facts[node.outputs[0]].shape or ()
    if not sources or len(shape) < 2:
        return False
    shapes = [facts[value].shape or () for value in sources if value.producer() in moved]
    if not shapes or any(each[1] != shape[1] for each in shapes):
        return False
    if is_elementwise(facts, node):
        are_known = all(facts[x].is_single or facts[x].shape is not None for x in sources)
        return are_known and all(len(each) == len(shape) for each in shapes)
    if node.op_type in VIEW_OPS:
        is_within_rows = shapes[0][0] == shape[0] and _view_sizes(shapes[0], shape) is not None
    elif node.op_type == "Concat":
        is_within_rows = len(shapes) == len(sources) and attribute(node, "axis") % len(shape) > 1
    else:
        is_sum = node.op_type in rowwise.REDUCERS
        is_within_rows = is_sum and min(rowwise.reduced_axes(facts, node)) > 1
    if not is_within_rows or not isinstance(shape[1], int):
        return False
    return rowwise.row_size(facts, node) * shape[1] <= sampling.MAX_ROW


def _sums_channels(facts: Facts, node: ir.Node) -> bool:
    """As in a cost volume. Its result has no channels to move."""
    is_sum = op_of(node) in rowwise.REDUCERS and (facts[node.inputs[0]].rank or 0) > 2
    return is_sum and rowwise.reduced_axes(facts, node) == [1]


def _view_sizes(source: dims.Shape, result: dims.Shape) -> list[int] | None:
    """What a Reshape takes for the axes after the first, once moved. A 0 keeps a size."""
    sizes = []
    for axis in _to_last(len(result))[1:]:
        size = result[axis]
        if not isinstance(size, int) and source[axis : axis + 1] != (size,):
            return None
        sizes.append(size if isinstance(size, int) else 0)
    return sizes


def _worth_moving(editor: Editor, movable: dict[ir.Node, None]) -> list[ir.Node]:
    """What leads to fewer elements. On the CPU most samples gain by themselves."""
    useful: set[ir.Node] = set()
    for node in reversed(movable):
        joined = {value for value in operands(node) if value.producer() in movable}
        merges = len(joined) > 1 and node.op_type != "Concat"
        if node.op_type == "GridSample":
            gains = not (editor.target.is_device or _is_fast_on_stock(node))
        else:
            gains = node.op_type in rowwise.REDUCERS or merges
        followers = (each for each in node.successors() if each.op_type != "GridSample")
        if gains or not useful.isdisjoint(followers):
            useful.add(node)
    return [node for node in movable if node in useful]


def _is_fast_on_stock(node: ir.Node) -> bool:
    """In this one mode, stock finds a point's pixels once for all its channels."""
    is_plain = attribute(node, "padding_mode", "zeros") == "zeros"
    return (
        is_plain and attribute(node, "mode") != "nearest" and not attribute(node, "align_corners")
    )


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _move_all(editor: Editor, nodes: list[ir.Node]) -> None:
    moved: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        if _sums_channels(editor.facts, node):
            last = moved[operands(node)[0]]
            total = _reduced(editor, node, last, [(editor.facts[last].rank or 0) - 1], 0)
            axes = [1] if attribute(node, "keepdims", 1) else []
            editor.replace_node(node, editor.add_on_axes(node, "Unsqueeze", total, axes))
            continue
        result, order = node.outputs[0], _to_last(editor.facts[node.outputs[0]].rank or 0)
        last = _moved(editor, node, moved)
        inherit(producer_of(last), node)
        back = editor.add(node, "Transpose", last, perm=inverse(order))
        editor.replace([result], [back])
        moved[back] = last


def _moved(editor: Editor, node: ir.Node, moved: dict[ir.Value, ir.Value]) -> ir.Value:
    facts, given = editor.facts, operands(node)
    shape = facts[node.outputs[0]].shape or ()

    copy = partial(editor.add, node)
    if node.op_type == "GridSample":
        return transposed(editor, node, copy(node.op_type, *given, **node.attributes), _to_last(4))
    if node.op_type in VIEW_OPS and not is_elementwise(facts, node):
        sizes = _view_sizes(facts[given[0]].shape or (), shape) or []
        return copy("Reshape", moved[given[0]], [0, *sizes])
    if node.op_type == "Concat":
        axis = attribute(node, "axis") % len(shape) - 1
        return copy(node.op_type, *(moved[value] for value in given), axis=axis)
    if node.op_type in rowwise.REDUCERS:
        axes = [axis - 1 for axis in reversed(rowwise.reduced_axes(facts, node))]
        return _reduced(editor, node, moved[given[0]], axes, attribute(node, "keepdims", 1))
    other = partial(_other_operand, editor, node, rank=len(shape))
    inputs = [x and (moved.get(x) or other(x)) for x in node.inputs]
    new = editor.insert(node, node.op_type, inputs, dict(node.attributes))
    facts.infer(new)
    return new.outputs[0]


def _reduced(
    editor: Editor, node: ir.Node, value: ir.Value, axes: list[int], keepdims: int
) -> ir.Value:
    if optional_input(node, 1) is None:
        return editor.add(node, node.op_type, value, axes=axes, keepdims=keepdims)
    return editor.add(node, node.op_type, value, axes, keepdims=keepdims)


def _other_operand(editor: Editor, anchor: ir.Node, value: ir.Value, rank: int) -> ir.Value:
    fact = editor.facts[value]
    if fact.is_single or fact.shape is None:
        return value
    add = partial(editor.add_on_axes, anchor)
    padded = add("Unsqueeze", value, list(range(rank - len(fact.shape))))
    if (editor.facts[padded].shape or ())[1] == 1:
        return add("Unsqueeze", add("Squeeze", padded, [1]), [rank - 1])
    return transposed(editor, anchor, padded, _to_last(rank))


def _missed(editor: Editor, node: ir.Node) -> None:
    """Says why a GridSample is still there."""
    sampling.require_sample(editor, node)
    raise Declined("no sum after it, and no arithmetic around it, would join its kernel")


missed = each("GridSample", match=_missed)
