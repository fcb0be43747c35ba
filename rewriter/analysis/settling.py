"""Which of the model's inputs would have to be fixed for a condition to be known offline."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.contents import FOLLOWED_OPS
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.shape_rules import (
    AGREEING_OPS,
    RANK_ONLY_OPS,
    SHAPE_RULES,
    WINDOW_OPS,
)

_SIZED_BY_DATA = frozenset({"NonZero", "Unique", "Compress"})
_SIZED_BY_RULE = (AGREEING_OPS | WINDOW_OPS | SHAPE_RULES.keys()) - _SIZED_BY_DATA
_RANKED_BY_RULE = RANK_ONLY_OPS - _SIZED_BY_RULE
# The inputs whose elements, and not only whose shapes, decide the result's shape.
_SIZE_OPERANDS = {
    **dict.fromkeys(("Range", "ConstantOfShape"), slice(None)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Split", "TopK"), slice(1, None)),
    **dict.fromkeys(("Pad", "Squeeze", "Unsqueeze", "OneHot"), slice(1, 2)),
}
_Need = tuple[ir.Value, bool]
"""A value, and whether its elements are needed or only its shape."""


@dataclass(frozen=True)
class Needs:
    values: list[ir.Value]
    shapes: list[ir.Value]
    is_certain: bool
    """If not, the way leads through a value of which facts may come to know too little."""


class _DependsOnData(Exception):
    pass


def needs_of(model: ir.Model, facts: Facts, condition: ir.Value) -> Needs | None:
    """None if it depends on a large input's elements, or on an op that facts do not follow."""
    try:
        reached = graphs.reachable([(condition, True)], lambda need: _sources(model, facts, *need))
        seen = {need for need in reached if not _is_known(facts, *need)}
    except _DependsOnData:
        return None
    inputs = model.graph.inputs
    values = [value for value in inputs if (value, True) in seen]
    shapes = [value for value in inputs if (value, False) in seen and value not in values]
    return Needs(values, shapes, all(_is_followed(facts, *need) for need in seen))


def size_operands(node: ir.Node) -> list[ir.Value]:
    positions = _SIZE_OPERANDS.get(graphs.op_of(node), slice(0))
    return [value for value in node.inputs[positions] if value is not None]


def _is_known(facts: Facts, value: ir.Value, in_full: bool) -> bool:
    fact = facts[value]
    if in_full:
        return fact.foldable or fact.integers is not None
    return fact.nominal_shape is not None and all(isinstance(n, int) for n in fact.nominal_shape)


def _is_followed(facts: Facts, value: ir.Value, in_full: bool) -> bool:
    if not in_full:
        return graphs.op_of(value.producer()) not in _RANKED_BY_RULE
    return value.producer() is None or facts[value].dtype in (ir.DataType.INT64, ir.DataType.BOOL)


def _sources(model: ir.Model, facts: Facts, value: ir.Value, in_full: bool) -> Iterator[_Need]:
    if _is_known(facts, value, in_full):
        return
    node = value.producer()
    if node is None:
        if value.graph is not model.graph or (in_full and not facts[value].is_short):
            raise _DependsOnData
        return
    op = graphs.op_of(node)
    if op == "If":
        yield graphs.operands(node)[0], True
        position = node.outputs.index(value)
        yield from ((branch.outputs[position], in_full) for branch in graphs.branches(node))
    elif op in ("Shape", "Size"):
        yield graphs.operands(node)[0], False
    elif in_full and op in FOLLOWED_OPS:
        yield from ((operand, True) for operand in graphs.operands(node))
    elif not in_full and op in _SIZED_BY_RULE | _RANKED_BY_RULE:
        yield from ((operand, operand in size_operands(node)) for operand in graphs.operands(node))
    else:
        raise _DependsOnData
