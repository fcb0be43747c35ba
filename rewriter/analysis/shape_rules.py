"""The shapes that ONNX Runtime gives. tests/analysis/test_shape_rules.py holds each op here to it.

ONNX's inference is used for the ops on which it agrees. Others have a rule here, as do those for
which it loses symbolic sizes. A rule returns None where it knows nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import repeat
from typing import TypeAlias

import onnx_ir as ir

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.dims import Dim, Shape, Unknowns
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.graphs import attribute
from ortweld.rewriter.analysis.onnx_inference import UNSTATED, attribute_key

Rule: TypeAlias = Callable[[ir.Node, Sequence[Fact], Unknowns], Shape | None]

UNARY_OPS = frozenset(
    {"Abs", "Neg", "Sign", "Reciprocal", "Sqrt", "Floor", "Ceil", "Round", "Not", "IsNaN", "IsInf"}
    | {"Exp", "Log", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Erf"}
    | {"Asinh", "Acosh", "Atanh", "Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Sigmoid", "Softplus"}
    | {"Softsign", "Gelu", "HardSigmoid", "HardSwish", "Mish", "Swish", "ThresholdedRelu", "Shrink"}
    | {"Expm1", "Log1p", "BitwiseNot", "Clip", "Cast", "CastLike", "Identity"}
)
BROADCASTING_OPS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Sum", "Mean", "PRelu", "Where"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"}
    | {"BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
)
REDUCING_OPS = frozenset(
    {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"}
    | {"ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"}
)
AGREEING_OPS = (
    UNARY_OPS
    | REDUCING_OPS
    | {"Softmax", "LogSoftmax", "Hardmax", "CumSum", "Trilu", "Dropout", "ArgMax", "ArgMin", "TopK"}
    | {"Shape", "Size", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Split", "Pad", "NonZero"}
    | {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Compress", "OneHot"}
    | {"MatMul", "Gemm", "MatMulInteger", "QLinearMatMul", "DepthToSpace", "SpaceToDepth"}
    | {"LayerNormalization", "RMSNormalization", "BatchNormalization", "InstanceNormalization"}
    | {"LpNormalization", "LRN", "GlobalAveragePool", "GlobalMaxPool", "EyeLike", "Unique"}
    | {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "RotaryEmbedding"}
)
# Their batch and channels agree. Their other sizes do not, at least for some attributes and sizes.
WINDOW_OPS = frozenset(
    {"Conv", "ConvInteger", "QLinearConv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"}
)
RANK_ONLY_OPS = frozenset(
    {"Resize", "GridSample", "Einsum", "Attention", "LSTM", "GRU", "RNN", "NonMaxSuppression"}
    | {"Expand", "Tile", "Reshape", "Concat", "Range", "Slice", "ConstantOfShape"}
)
# Equal input shapes give equal output shapes, whatever the data.
_SHAPE_DETERMINED = WINDOW_OPS | {"Flatten", "MatMul", "Einsum"}
_FLAGS = ("keepdims", "noop_with_empty_axes")
_TO_THE_END = 2**62


def trusted_shape(
    node: ir.Node, inputs: Sequence[Fact], claim: Shape | None, unknowns: Unknowns
) -> Shape | None:
    """What can be kept of the shape that ONNX's inference claims for an output."""
    op = node.op_type
    if claim is None or _is_read_differently(node, inputs):
        return None
    if op in WINDOW_OPS and len(claim) != inputs[0].rank:
        return None
    if op in AGREEING_OPS or (op in WINDOW_OPS and _has_plain_windows(node, inputs)):
        kept = claim
    elif op in WINDOW_OPS:
        kept = claim[:2] + (UNSTATED,) * len(claim[2:])
    elif op in RANK_ONLY_OPS:
        kept = (UNSTATED,) * len(claim)
    else:
        return None
    if not any(dim is UNSTATED for dim in kept):
        return kept
    shapes = tuple(fact.shape for fact in inputs)
    if op not in _SHAPE_DETERMINED or None in shapes:
        return tuple(dims.fresh() if dim is UNSTATED else dim for dim in kept)
    derivation = (op, attribute_key(node), shapes)
    return tuple(
        unknowns.derived(derivation, axis) if dim is UNSTATED else dim
        for axis, dim in enumerate(kept)
    )


def _is_read_differently(node: ir.Node, inputs: Sequence[Fact]) -> bool:
    """To ONNX Runtime a flag is set only if it is 1, and empty axes squeeze every 1."""
    if node.op_type != "Squeeze":
        return any(attribute(node, flag, 0) not in (0, 1) for flag in _FLAGS)
    given = inputs[1].contents if len(inputs) > 1 else attribute(node, "axes")
    return given is not None and len(given) == 0


def _has_plain_windows(node: ir.Node, inputs: Sequence[Fact]) -> bool:
    """Whether whole windows are counted, and at least one fits."""
    if node.op_type == "ConvTranspose" or attribute(node, "ceil_mode"):
        return False
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return False
    # Only convolutions may leave it to their weights.
    kernel = attribute(node, "kernel_shape")
    if kernel is None:
        kernel = (inputs[3 if node.op_type == "QLinearConv" else 1].shape or ())[2:]
    sizes = (inputs[0].shape or ())[2:]
    dilations = attribute(node, "dilations") or [1] * len(sizes)
    pads = attribute(node, "pads") or [0] * (2 * len(sizes))
    if not len(kernel) == len(sizes) == len(dilations) == len(pads) / 2:
        return False
    return all(
        isinstance(size, int) and isinstance(k, int) and size + before + after > (k - 1) * dilation
        for size, k, dilation, before, after in zip(
            sizes, kernel, dilations, pads, pads[len(sizes) :], strict=False
        )
    )


def overcounts_windows(node: ir.Node, inputs: Sequence[Fact], claim: Shape | None) -> bool:
    """Whether the claim counts a pool's window that starts past the end, which is never made."""
    if node.op_type not in WINDOW_OPS or not attribute(node, "ceil_mode") or claim is None:
        return False
    sizes = (inputs[0].shape or ())[2:]
    strides, pads = attribute(node, "strides", repeat(1)), attribute(node, "pads", repeat(0))
    return any(
        isinstance(count, int) and isinstance(size, int) and (count - 1) * stride >= size + pad
        for count, size, stride, pad in zip(claim[2:], sizes, strides, pads, strict=False)
    )


def _same(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    return inputs[0].shape


def _broadcast(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    return unknowns.broadcast([fact.shape for fact in inputs])


def _sizes_in(fact: Fact) -> Shape | None:
    """A shape operand's elements, unless the run is bound to fail on one."""
    if any(isinstance(dim, int) and dim < 0 for dim in fact.contents or ()):
        return None
    return fact.contents


def _expand(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    return unknowns.broadcast([inputs[0].shape, _sizes_in(inputs[1])])


def _tile(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    shape, repeats = inputs[0].shape, _sizes_in(inputs[1])
    if shape is None or repeats is None or len(shape) != len(repeats):
        return None
    return tuple(map(dims.multiply, shape, repeats))


def _reshape(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    if len(inputs) < 2 or inputs[1].contents is None:
        return None
    source, target = inputs[0].shape, inputs[1].contents
    copies_zeros = attribute(node, "allowzero", 0) != 1
    sizes: list[Dim | None] = []
    for axis, dim in enumerate(target):
        if not dims.is_size(dim):
            sizes.append(None)
        elif not copies_zeros or (isinstance(dim, int) and dim > 0):
            sizes.append(dim)
        elif source is None:
            sizes.append(None)
        elif axis >= len(source) or dims.divide(source[axis], dim) is not None:
            sizes.append(dim)  # if it is 0, the run fails or copies a 0
        else:
            sizes.append(source[axis] if dim == 0 else None)

    others = dims.product(size for size in sizes if size is not None)
    if source is None:
        return tuple(dims.fresh() if size is None else size for size in sizes)
    # The number of elements settles one size, if the others cannot be 0. With a -1 they cannot.
    if sizes.count(None) == 1 and (target[sizes.index(None)] == -1 or isinstance(others, int)):
        quotient = dims.divide(dims.product(source), others)
        if quotient is not None:
            return tuple(quotient if size is None else size for size in sizes)
    return tuple(
        unknowns.derived("reshape", source, target, copies_zeros, axis) if size is None else size
        for axis, size in enumerate(sizes)
    )


def _concat(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    shapes = [fact.shape for fact in inputs if fact.shape is not None]
    if len(shapes) < len(inputs) or len({len(shape) for shape in shapes}) != 1:
        return None
    axis, rank = attribute(node, "axis", 1), len(shapes[0])
    if not -rank <= axis < rank:
        return None
    # ONNX Runtime does not look at the other sizes of an operand that is empty.
    return tuple(
        reduce(dims.add, sizes) if k == axis % rank else unknowns.one_of(sizes, (*shapes, axis, k))
        for k, sizes in enumerate(zip(*shapes, strict=True))
    )


def _range(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    start, limit, step = (fact.contents for fact in inputs)
    if not start or not limit or step != (1,):
        return None
    length = dims.subtract(limit[0], start[0])
    if isinstance(length, int):
        return (max(length, 0),)
    return (length if dims.is_size(length) else unknowns.derived("range", length),)


def _one_hot(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    shape, depth, axis = inputs[0].shape, _sizes_in(inputs[1]), attribute(node, "axis", -1)
    if shape is None or depth is None or len(depth) != 1:
        return None
    if not -len(shape) - 1 <= axis <= len(shape):
        return None
    axis %= len(shape) + 1
    return shape[:axis] + depth + shape[axis:]


def slice_bounds(inputs: Sequence[Fact]) -> list[tuple[int, Dim, Dim, int]] | None:
    """(axis, start, end, step) for each axis of a Slice node with these inputs."""
    if len(inputs) < 3 or inputs[1].contents is None or inputs[2].contents is None:
        return None
    starts, ends = inputs[1].contents, inputs[2].contents
    given = {k: fact for k, fact in enumerate(inputs) if fact.dtype != ir.DataType.UNDEFINED}
    axes = given[3].integers if 3 in given else list(range(len(starts)))
    steps = given[4].integers if 4 in given else [1] * len(starts)
    if axes is None or steps is None or not len(axes) == len(starts) == len(ends) == len(steps):
        return None
    return list(zip(axes, starts, ends, steps, strict=True))


def _slice(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    bounds, shape = slice_bounds(inputs), inputs[0].shape
    if bounds is None or shape is None or any(not -len(shape) <= b[0] < len(shape) for b in bounds):
        return None
    result = list(shape)
    for axis, start, end, step in bounds:
        size = result[axis]
        reaches_end = end == size or (isinstance(end, int) and end >= _TO_THE_END)
        if step > 0 and isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
            result[axis] = len(range(size)[start:end:step])
        elif (start, step) != (0, 1) or not reaches_end:
            result[axis] = unknowns.derived("slice", size, start, end, step)
    return tuple(result)


def _pad(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    """For pads that the run computes, as the gradient of a slice has."""
    if len(inputs) not in (2, 3) or inputs[1].integers is not None:
        return None
    shape, pads = inputs[0].shape, inputs[1].contents
    if shape is None or pads is None or len(pads) != 2 * len(shape):
        return None
    sizes = map(dims.add, shape, map(dims.add, pads, pads[len(shape) :]))
    return tuple(size if dims.is_size(size) else unknowns.derived("pad", size) for size in sizes)


def _einsum(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    """ONNX takes a label's size from its first operand, and ONNX Runtime broadcasts it."""
    left, arrow, right = str(attribute(node, "equation")).replace(" ", "").partition("->")
    terms, sizes = left.split(","), defaultdict(list)
    if not arrow or "." in left or len(terms) != len(inputs):
        return None
    for term, fact in zip(terms, inputs, strict=True):
        if fact.shape is None or len(term) != len(fact.shape):
            return None
        for label, size in zip(term, fact.shape, strict=True):
            sizes[label].append(size)
    if not sizes.keys() >= set(right):
        return None
    return tuple(unknowns.broadcast_sizes(sizes[label]) for label in right)


def _batched_product(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    left, right = (fact.shape or () for fact in inputs)
    if min(len(left), len(right)) < 3:
        return None
    return (*(unknowns.broadcast([left[:-2], right[:-2]]) or ()), left[-2], right[-1])


def _grid_sample(node: ir.Node, inputs: Sequence[Fact], unknowns: Unknowns) -> Shape | None:
    image, grid = (fact.shape or () for fact in inputs)
    return (grid[0], image[1], *grid[1:-1]) if len(image) == len(grid) > 2 else None


SHAPE_RULES: dict[str, Rule] = {
    **dict.fromkeys(UNARY_OPS | {"GroupNormalization"}, _same),
    **dict.fromkeys(BROADCASTING_OPS, _broadcast),
    "Expand": _expand,
    "Tile": _tile,
    "Reshape": _reshape,
    "Concat": _concat,
    "Range": _range,
    "OneHot": _one_hot,
    "Slice": _slice,
    "Pad": _pad,
    "Einsum": _einsum,
    "MatMul": _batched_product,
    "GridSample": _grid_sample,
    "ConstantOfShape": lambda node, inputs, unknowns: _sizes_in(inputs[0]),
}
