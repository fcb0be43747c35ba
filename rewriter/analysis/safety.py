"""Proves that a node runs without error and without side effects, whatever its inputs hold."""

import onnx_ir as ir

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, op_of, operands
from ortweld.rewriter.analysis.shape_rules import (
    BROADCASTING_OPS,
    REDUCING_OPS,
    UNARY_OPS,
    slice_bounds,
)
from ortweld.rewriter.narrow_types import FLOATS

# Safe once their other operands are constants and ONNX's inference has accepted them.
_ONE_TENSOR_OPS = UNARY_OPS | REDUCING_OPS | {"Softmax", "LogSoftmax", "Shape", "Size", "Constant"}


def cannot_fail(facts: Facts, node: ir.Node) -> bool:
    op, inputs = op_of(node), [facts[value] for value in operands(node)]
    result = facts[node.outputs[0]].nominal_shape
    # An elementwise node does not mind a scalar that comes as a vector.
    is_elementwise = op in UNARY_OPS or op in BROADCASTING_OPS
    known = (fact.nominal_shape if is_elementwise else fact.shape for fact in inputs)
    shapes = [shape for shape in known if shape is not None]
    if result is None or len(shapes) < len(inputs):
        return False
    if any(fact.dtype == ir.DataType.STRING for fact in inputs):
        return False
    if op in REDUCING_OPS and inputs[0].dtype == ir.DataType.BOOL:
        return False  # it has no result for an empty tensor
    if op == "Clip":
        return all(fact.is_short and fact.is_single for fact in inputs[1:])
    if op in _ONE_TENSOR_OPS:
        return all(fact.constant is not None for fact in inputs[1:])
    if op == "Transpose":
        return len(attribute(node, "perm", shapes[0])) == len(shapes[0])
    if op == "Trilu":
        return len(shapes[0]) >= 2 and all(fact.is_single for fact in inputs[1:])
    if op == "CumSum":
        axes = inputs[1].integers or []
        return len(axes) == 1 and -len(result) <= axes[0] < len(result)
    if op in ("Div", "Mod") and inputs[0].dtype not in FLOATS:
        return False
    if op in BROADCASTING_OPS:
        return all(_broadcasts_to(shape, result) for shape in shapes)
    if op in VIEW_OPS:
        settings = [fact.integers for fact in inputs[1:]]
        keeps_count = dims.product(shapes[0]) == dims.product(result)
        return keeps_count and all(_is_safe_view(op, each, result) for each in settings)
    if op in ("MatMul", "Gemm"):
        return _multiplies(node, shapes, result)
    if op == "LayerNormalization":
        normalized = shapes[0][attribute(node, "axis", -1) :]
        return _is_positive(normalized) and all(shape == normalized for shape in shapes[1:])
    if op == "Concat" and result:
        axis = attribute(node, "axis") % len(result)
        return len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1
    if op == "Slice":
        bounds = slice_bounds([facts[value] for value in node.inputs])
        return bounds is not None and all(step != 0 for *_, step in bounds)
    return False


def _is_positive(sizes: dims.Shape) -> bool:
    return all(isinstance(size, int) and size > 0 for size in sizes)


def _is_safe_view(op: str, setting: list[int] | None, result: dims.Shape) -> bool:
    if setting is None:
        return False
    if op != "Reshape" or -1 not in setting:
        return True
    # A -1 cannot be worked out beside a size of 0.
    return _is_positive(tuple(a for a, b in zip(result, setting, strict=True) if b != -1))


def _broadcasts_to(shape: dims.Shape, result: dims.Shape) -> bool:
    return all(a in (1, b) for a, b in zip(reversed(shape), reversed(result), strict=False))


def _multiplies(node: ir.Node, shapes: list[dims.Shape], result: dims.Shape) -> bool:
    a, b, *bias = shapes
    if len(a) < 2 or len(b) < 2:
        return False
    if a[-2 if attribute(node, "transA") else -1] != b[-1 if attribute(node, "transB") else -2]:
        return False
    batches_fit = all(_broadcasts_to(shape[:-2], result[:-2]) for shape in (a, b))
    return batches_fit and all(_broadcasts_to(shape, result) for shape in bias)
