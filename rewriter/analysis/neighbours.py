"""Recognizes features of neighbours, as in `[batch, channels, points, k]`, and their sources.

One axis of such a tensor holds the features. The others, in order, number the rows.
"""

from dataclasses import dataclass

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, made_by, op_of, operands
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.products import as_product, is_quantized

GATHERS = ("Gather", "GatherND", "GatherElements")
GROWING_OPS = (*GATHERS, "Expand", "Tile")
_MAX_NODES = 32


@dataclass(frozen=True)
class Features:
    value: ir.Value
    axis: int

    def shape(self, facts: Facts) -> dims.Shape:
        return facts[self.value].shape or ()

    def grid(self, facts: Facts) -> dims.Shape:
        shape = self.shape(facts)
        return shape[: self.axis] + shape[self.axis + 1 :]

    def width(self, facts: Facts) -> int:
        """0 if it is not fixed."""
        size = self.shape(facts)[self.axis]
        return size if isinstance(size, int) else 0


@dataclass(frozen=True)
class Leaf:
    """Whole rows of `source`, which the steps' nodes pick, repeat and rearrange."""

    source: Features
    steps: list[Features]


def is_pointwise_conv(facts: Facts, node: ir.Node) -> bool:
    if op_of(node) != "Conv" or is_quantized(node):
        return False
    shape, kernel = (facts[value].shape or () for value in node.inputs[:2])
    return (
        len(shape) == len(kernel) == facts[node.outputs[0]].rank
        and len(kernel) > 2
        and all(isinstance(size, int) and size > 0 for size in kernel)
        and shape[1] == kernel[1]
        and {*kernel[2:], *attribute(node, "strides", ()), attribute(node, "group", 1)} == {1}
        and not any(attribute(node, "pads", ()))
    )


def multiplied(facts: Facts, node: ir.Node) -> Features | None:
    """The operand of a product along one axis."""
    if is_pointwise_conv(facts, node):
        return Features(operands(node)[0], 1)
    product = as_product(facts, node)
    return Features(product.rows, (facts[product.rows].rank or 0) - 1) if product else None


def is_per_feature(facts: Facts, operand: ir.Value, result: Features) -> bool:
    """Whether an elementwise node's operand is the same for all rows."""
    shape = facts[operand].nominal_shape
    is_along = indexing.varies_only_along(shape, result.axis, len(result.shape(facts)))
    return is_along and all(isinstance(size, int) for size in shape or ())


def rowwise_operands(facts: Facts, result: Features) -> list[Features] | None:
    """For a node that makes each row from the same row of these, and keeps the rows' order."""
    node, rank = result.value.producer(), len(result.shape(facts))
    if node is None or not result.width(facts):
        return None
    if op_of(node) == "Transpose":
        order = list(attribute(node, "perm", range(rank - 1, -1, -1)))
        axis = order.pop(result.axis)
        return [Features(operands(node)[0], axis)] if order == sorted(order) else None
    if op_of(node) == "Concat" and attribute(node, "axis") % rank == result.axis:
        given = operands(node)
    elif is_elementwise(facts, node):
        given = [x for x in operands(node) if not is_per_feature(facts, x, result)]
    else:
        return None
    found = [Features(value, result.axis) for value in given]
    fits = all(facts[each.value].rank == rank and each.width(facts) for each in found)
    return found if found and fits else None


def leaves_of(facts: Facts, root: Features) -> dict[Features, Leaf] | None:
    """What the rowwise nodes before a tensor start from."""
    leaves: dict[Features, Leaf] = {}
    seen, pending = {root}, [root]
    while pending:
        top = pending.pop()
        sources = rowwise_operands(facts, top) if top.value.graph is root.value.graph else None
        leaf = _trace(facts, top)
        if sources is None or leaf.steps or not _leads_to_growth(facts, top, _MAX_NODES // 4):
            leaves[top] = leaf
        else:
            pending += (each for each in sources if each not in seen)
            seen.update(sources)
        if len(seen) > _MAX_NODES:
            return None
    return leaves


def _leads_to_growth(facts: Facts, top: Features, depth: int) -> bool:
    if _trace(facts, top).steps:
        return True
    sources = rowwise_operands(facts, top) if depth else None
    return any(_leads_to_growth(facts, each, depth - 1) for each in sources or ())


def _trace(facts: Facts, end: Features) -> Leaf:
    """Back to the first node that picks or repeats rows."""
    path, leaf = [end], Leaf(end, [])
    while len(path) < _MAX_NODES and (before := _before_move(facts, path[-1])):
        if before.width(facts) != end.width(facts) or len(before.shape(facts)) < 2:
            break
        if made_by(path[-1].value, *GROWING_OPS):
            leaf = Leaf(before, path[::-1])
        path.append(before)
    return leaf


def _before_move(facts: Facts, result: Features) -> Features | None:
    """The operand of a node that moves whole rows, with the axis that its features are on."""
    node = made_by(result.value, "Transpose", *VIEW_OPS, *GROWING_OPS)
    if node is None or result.width(facts) < 2:
        return None
    source, shape, axis = operands(node)[0], result.shape(facts), result.axis
    sizes = facts[source].shape
    if not sizes or facts[source].foldable:
        return None
    from_end = axis + len(sizes) - len(shape)
    found: int | None
    if node.op_type == "Transpose":
        found = [*attribute(node, "perm", range(len(shape) - 1, -1, -1))][axis]
    elif node.op_type in VIEW_OPS:
        found = _axis_before_view(facts, node, sizes, result)
    elif node.op_type == "Gather":
        along = attribute(node, "axis", 0) % len(sizes)
        found = axis if axis < along else from_end if from_end > along else None
    elif node.op_type == "GatherND":
        depth = (facts[node.inputs[1]].shape or (None,))[-1]
        is_whole = isinstance(depth, int) and from_end >= depth + attribute(node, "batch_dims", 0)
        found = from_end if is_whole else None
    elif node.op_type == "GatherElements":
        is_across = attribute(node, "axis", 0) % len(sizes) != axis
        found = axis if is_across and _is_spread(facts, operands(node)[1], axis) else None
    else:
        found = from_end if facts[node.inputs[1]].short_length == len(shape) else None
    return Features(source, found) if found is not None and found >= 0 else None


def _axis_before_view(
    facts: Facts, node: ir.Node, sizes: dims.Shape, result: Features
) -> int | None:
    shape, axis = result.shape(facts), result.axis
    if node.op_type == "Reshape" and facts[node.inputs[1]].short_length != len(shape):
        return None
    if node.op_type == "Squeeze" and len(node.inputs) == 1 and not attribute(node, "axes"):
        return None
    before, after = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
    for k, size in enumerate(sizes):
        is_in_place = dims.product(sizes[:k]) == before or dims.product(sizes[k + 1 :]) == after
        if size == shape[axis] and is_in_place:
            return k
    return None


def _is_spread(facts: Facts, index: ir.Value, axis: int) -> bool:
    """Whether an Expand or a Tile has made the index the same for all of a row's features."""
    node, rank = made_by(index, "Expand", "Tile"), facts[index].rank
    if node is None or facts[node.inputs[1]].short_length != rank:
        return False
    sizes = facts[node.inputs[0]].shape or ()
    return len(sizes) == rank and sizes[axis] == 1
