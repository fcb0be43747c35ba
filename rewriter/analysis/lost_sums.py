"""Tells the sums that PyTorch's legacy exporter loses from the overwrites that look like them.

It writes `index_add`, `index_put(accumulate=True)` and, below opset 16, `scatter_add` as

    base + scatter(zeros_like(base), indices, updates)

A source can say just that, and is then exported rightly. Only the nodes around it tell.
"""

from collections.abc import Mapping
from typing import TypeAlias

import onnx_ir as ir

from ortweld.rewriter.analysis import indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands

OPSET_WITH_REDUCTIONS = 16
Order: TypeAlias = Mapping[ir.Node, ir.Node]
"""For each node, the one before it in the file."""


def addition_of(node: ir.Node) -> ir.Node | None:
    """The Add that alone reads the node's result, as its second operand."""
    result = node.outputs[0]
    uses = result.uses()
    if len(uses) != 1 or result.is_graph_output():
        return None
    ((reader, position),) = uses
    return reader if op_of(reader) == "Add" and position == 1 else None


def is_added_overwrite(facts: Facts, node: ir.Node) -> bool:
    """Whether an overwrite has the form above."""
    addition = addition_of(node)
    zeros = operands(node)[0]
    if addition is None or not indexing.is_filled_with(facts, zeros, 0):
        return False
    base = operands(addition)[0]
    if _sized_like(zeros, "ConstantOfShape") is base:
        return True
    return facts[zeros].shape is not None and facts[zeros].shape == facts[base].shape


def is_proven(facts: Facts, node: ir.Node, opset: int, previous: Order) -> bool:
    """Whether an overwrite of that form was a sum. `opset` is the one it was exported at."""
    addition = addition_of(node)
    assert addition is not None
    base = operands(addition)[0]
    if node.op_type == "ScatterND":
        return _is_accumulating_put(node, base, previous)
    if _is_index_add(node, base, previous):
        return True
    if opset >= OPSET_WITH_REDUCTIONS or _start_of_own_zeros(node, base, previous) is None:
        return False
    return _is_needless_addition(facts, addition)


def _is_accumulating_put(node: ir.Node, base: ir.Value, previous: Order) -> bool:
    """`index_put` reshapes its updates, and makes zeros after that only if it accumulates."""
    zeros, _, updates = operands(node)
    start = _start_of_own_zeros(node, base, previous)
    if start is None or made_by(zeros, "ConstantOfShape") is None:
        return False
    reshape = made_by(updates, "Reshape")
    return reshape is not None and previous.get(start) is reshape


def _is_index_add(node: ir.Node, base: ir.Value, previous: Order) -> bool:
    """`index_add` expands the updates to one slice of the base, and then the index to the updates.

    PyTorch's own `expand` cannot shrink an axis to 1. So a source that says this has one update
    along the axis, and then a sum is the same as an overwrite.
    """
    zeros, indices, updates = operands(node)
    expand = made_by(updates, "Expand")
    if expand is None or _sized_like(indices, "Expand") is not updates:
        return False
    axis = attribute(node, "axis", 0)
    if piece := made_by(_sized_like(updates, "Expand"), "Slice"):
        return piece.inputs[0] is base and _slice_ends(piece).get(axis) == 1
    # Of a constant base, the exporter works out that slice's shape. A simplifier makes the same of
    # `expand(-1, 4)`, but leaves no Constant node for the zeros.
    if made_by(zeros, "Constant") is None or _start_of_own_zeros(node, base, previous) is None:
        return False
    return dict(enumerate(_integers(operands(expand)[1]))).get(axis) == 1


def _is_needless_addition(facts: Facts, addition: ir.Node) -> bool:
    """Nothing tells `scatter_add` from its spelling, but a source has no cause to add to zeros.

    It has one cause: the first step of an accumulation, which more such steps follow.
    """
    if not indexing.is_filled_with(facts, operands(addition)[0], 0):
        return False
    total = addition.outputs[0]
    for reader in total.consumers():
        if op_of(reader) == "Add" and reader.inputs[0] is total:
            following = made_by(reader.inputs[1], "Scatter", "ScatterElements")
            if following is not None and is_added_overwrite(facts, following):
                return False
    return True


def _start_of_own_zeros(node: ir.Node, base: ir.Value, previous: Order) -> ir.Node | None:
    """The first node of the scatter's zeros, if they are made as the exporter makes them.

    That is for this scatter alone, right before it, and from the base's shape or a fixed one.
    """
    zeros = operands(node)[0]
    maker = made_by(zeros, "Constant", "ConstantOfShape")
    if maker is None or len(zeros.uses()) != 1 or previous.get(node) is not maker:
        return None
    if maker.op_type == "Constant":
        return maker
    sizes = operands(maker)[0]
    if made_by(sizes, "Constant") is None and _sized_like(zeros, "ConstantOfShape") is not base:
        return None
    start = sizes.producer()
    return start if len(sizes.uses()) == 1 and previous.get(maker) is start else None


def _sized_like(value: ir.Value, op_type: str) -> ir.Value | None:
    """The tensor whose shape a ConstantOfShape or an Expand gives the value."""
    node = made_by(value, op_type)
    shape = made_by(node.inputs[-1], "Shape") if node else None
    return shape.inputs[0] if shape else None


def _slice_ends(node: ir.Node) -> dict[int, int]:
    """The end on each axis, if the Slice names its axes and takes no steps."""
    inputs = operands(node)
    if len(inputs) == 4:
        return dict(zip(_integers(inputs[3]), _integers(inputs[2]), strict=False))
    return dict(zip(attribute(node, "axes", ()), attribute(node, "ends", ()), strict=False))


def _integers(value: ir.Value) -> list[int]:
    """What the file itself holds: nothing is computed."""
    tensor = ir.convenience.get_const_tensor(value)
    return [] if tensor is None else list(tensor.numpy().ravel().tolist())
