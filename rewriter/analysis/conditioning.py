"""Tells where a move that is exact on paper cannot cancel or overflow anew.

A model's inputs may be anything: map coordinates with a small spread around a large offset, or
masks of -inf. Stock often handles those well, because the model subtracts the offset exactly before
it does anything else. A learned layer has no such luck. Its products round, so stock's own error
is already in proportion to the values, and another order of the same sums does no worse.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import graphs, rowwise
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import made_by, op_of, operands
from ortweld.rewriter.analysis.products import Product

# Trained weights and biases lie well within this. A larger constant is an offset or a mask.
_MODEST = 32.0
_MAX_INSPECTED_ELEMENTS = 1 << 24
_MAX_NODES = 512

# Their results are centred or bounded, whatever they are given.
_NORMALIZING_OPS = frozenset(
    {*rowwise.NORMS, "InstanceNormalization", "GroupNormalization", "LpNormalization"}
    | {"Softmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softsign", "Sin", "Cos"}
)
_REARRANGING_OPS = graphs.VIEW_OPS | {"Transpose", "Slice", "Cast"}
# These pass on what their float operands hold. Neg is missing, since it makes a sum a difference.
_PASSING_OPS = _REARRANGING_OPS | {
    *("Concat", "Split", "Expand", "Tile", "Gather", "GatherElements", "GatherND", "Where"),
    *("ScatterElements", "ScatterND", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Softplus", "Mish"),
    *("HardSwish", "Swish", "Clip", "Abs", "Max", "Min", "Dropout", "MaxPool", "AveragePool"),
    *("Add", "Sub", "Sum", "Mean", "Mul", "Div", "MatMul", "Gemm", "Conv"),
}


def _weights(facts: Facts, value: ir.Value) -> NDArray[Any] | None:
    """The constant that the value is a view or a part of."""
    while facts[value].constant is None and (node := made_by(value, *_REARRANGING_OPS)):
        value = operands(node)[0]
    tensor = facts[value].constant
    if tensor is None or tensor.size > _MAX_INSPECTED_ELEMENTS:
        return None
    if tensor.dtype == ir.DataType.STRING:
        return None
    return np.asarray(tensor.numpy(), np.float64)


def is_modest(facts: Facts, value: ir.Value) -> bool:
    """Whether it is a constant that can neither cancel a large offset nor mask anything."""
    weights = _weights(facts, value)
    return weights is not None and bool(np.all(np.abs(weights) <= _MODEST))


def is_mask(facts: Facts, value: ir.Value) -> bool:
    """Whether it is a constant with an infinity or a NaN, which spreads even if multiplied by 0."""
    weights = _weights(facts, value)
    return weights is not None and not np.all(np.isfinite(weights))


def is_learned(facts: Facts, matrix: ir.Value) -> bool:
    """Whether products with it round. A line of zeros and powers of two picks or subtracts."""
    weights = _weights(facts, matrix)
    if weights is None:
        return True
    if weights.size == 0 or weights.ndim == 0:
        return False
    mantissas = np.abs(np.frexp(weights)[0]).reshape(len(weights), -1)
    is_used = mantissas != 0
    rounds = is_used & (mantissas != 0.5)
    # The matrix may be read transposed, so its rows count as well as its columns.
    axes = [axis for axis in (0, 1) if mantissas.shape[axis] > 1]
    has_exact_line = any(np.any(is_used.any(axis) & ~rounds.any(axis)) for axis in axes)
    return bool(rounds.any()) and not has_exact_line


def rounds_anyway(facts: Facts, product: Product) -> bool:
    """Whether another order of the product's own terms is as accurate as stock's."""
    return is_learned(facts, product.matrix) or is_hidden(facts, product.rows)


def is_hidden(facts: Facts, value: ir.Value) -> bool:
    """Whether a learned layer or a norm lies on every path to it from the model's inputs."""
    pending = [value]
    seen: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        sources = _sources(facts, value)
        if sources is None or len(seen) > _MAX_NODES:
            return False
        pending += sources
    return True


def _sources(facts: Facts, value: ir.Value) -> list[ir.Value] | None:
    """The values that must be hidden for this one to be. None if it is not, whatever they are."""
    if is_modest(facts, value):
        return []
    node = value.producer()
    if node is None:
        return None
    op = op_of(node)
    if op in _NORMALIZING_OPS:
        return []
    if op == "ConstantOfShape":
        fill = graphs.attribute(node, "value")
        return [] if fill is None or np.all(np.abs(fill.numpy()) <= _MODEST) else None
    if op not in _PASSING_OPS or _negates(facts, node):
        return None
    if op in ("MatMul", "Gemm", "Conv") and _is_learned_layer(facts, node):
        return []
    floats = [each for each in operands(node) if facts[each].dtype.is_floating_point()]
    if op == "Div" and floats and (facts[floats[-1]].scalar or 0) >= 1:
        return floats[:1]
    if op in ("Mul", "Div"):
        floats = [each for each in floats if not _scales_rows(facts, each, value)]
    return floats or None


def _is_learned_layer(facts: Facts, node: ir.Node) -> bool:
    rows, matrix, *bias = operands(node)
    if facts[rows].foldable or not is_learned(facts, matrix):
        return False
    if not (facts[matrix].foldable or matrix.producer() is None):
        return False
    # A large bias may centre the inputs, but one of -inf is a mask.
    return not any(is_mask(facts, each) for each in bias)


def _negates(facts: Facts, node: ir.Node) -> bool:
    given = operands(node)
    if node.op_type == "Sub":
        return facts[given[0]].foldable
    if node.op_type not in ("Mul", "Div"):
        return False
    scalars = (facts[each].scalar for each in given)
    return any(scalar is not None and scalar < 0 for scalar in scalars)


def _scales_rows(facts: Facts, factor: ir.Value, result: ir.Value) -> bool:
    """Whether it has one number for each row, as an edge's weight or a node's degree does."""
    shape, whole = facts[factor].shape, facts[result].shape
    if not shape or not whole or facts[factor].foldable:
        return False
    return shape[-1] == 1 and whole[-1] != 1
