"""Patterns of elementwise nodes, conditions, products, views and types."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from random_graphs.builder import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    I32,
    I64,
    MAX_SIZE,
    broadcast,
    is_regular,
)

WHERE_TYPES = (
    *(BOOL, TensorProto.INT8, TensorProto.INT16, TensorProto.UINT8, TensorProto.UINT16),
    *(TensorProto.UINT32, TensorProto.UINT64),
)


def function(s, x):
    """For float32, which alone has all of these on stock. None magnifies its operand's error."""
    ops = ["Atan", "Asinh", *["Celu"] * (s.opset >= 12), *["Mish"] * (s.opset >= 18)]
    op = s.choice(*ops, "Tan", "Asin", "Acos", "Sinh", "Cosh", "Acosh", "Atanh")
    if op not in ops:
        # Within these bounds each is defined, and has a slope of 2 at most.
        bounds = (1.5, 3) if op == "Acosh" else (-0.7, 0.7)
        x = s.like(x, "Max", x, s.constant(bounds[0], F32), exact=False)
        x = s.like(x, "Min", x, s.constant(bounds[1], F32))
    return s.like(x, op, x, exact=False, bound=max(x.bound, 2))


def threshold(s, x):
    """For an exact tensor, since these jump."""
    if s.chance(0.5):
        return s.like(x, "ThresholdedRelu", x, alpha=1.0)
    return s.like(x, "Shrink", x, bias=1.0, lambd=2.0)


def unary(s, x):
    """Keeps the type and the shape."""
    if x.dtype == F32 and s.chance(0.15):
        return threshold(s, x) if x.exact and s.chance(0.3) else function(s, x)
    ops = ["Neg", "Abs", "Identity", "Sign" if x.exact and x.dtype != F16 else "Neg"]
    if x.dtype in FLOATS:
        ops += ["Relu", "Tanh", "Clip" if x.dtype != F64 or s.opset >= 12 else "Relu"]
    if x.dtype in (F32, F16, BF16):
        ops += ["Sigmoid", "LeakyRelu", "Pow"]
    op = s.choice(*ops)
    if op == "Clip":
        low, high = (s.constant(n, x.dtype) if s.chance(0.7) else None for n in (-1, 2))
        return s.like(x, op, x, low, high)
    if op == "LeakyRelu":
        return s.like(x, op, x, alpha=2.0, bound=2 * x.bound)
    if op == "Pow":
        x = s.bounded(x)
        return s.like(x, op, x, s.constant(2, x.dtype), bound=x.bound**2)
    return s.like(x, op, x, exact=x.exact and op not in ("Tanh", "Sigmoid"))


def binary(s, x):
    ops = ["Add", "Sub", "Mul", *["Max", "Min"] * (s.opset >= 12 or x.dtype in FLOATS)]
    op = s.choice(*ops, *["Sum"] * (x.dtype in FLOATS))
    x = s.bounded(x)
    if x.dtype in (I32, I64) and s.chance(0.1):
        divisor = s.input(x.dtype, ()) if s.chance(0.3) else s.constant(s.choice(-2, 3), x.dtype)
        return s.like(x, s.choice("Div", "Mod"), x, divisor)
    if x.dtype in (I32, I64) and s.opset >= 18 and s.chance(0.1):
        other = s.partner(x)
        op = s.choice("BitwiseAnd", "BitwiseOr", "BitwiseXor")
        return s.like(x, op, x, other, bound=2 * max(x.bound, other.bound) + 1)
    other = s.partner(x, exact=op == "Mul")
    operands = (x, other) if s.chance(0.5) else (other, x)
    return s.like(
        x, op, *operands, bound=x.bound * other.bound if op == "Mul" else x.bound + other.bound
    )


def chain(s, x, longest=3):
    for _ in range(s.random.integers(longest + 1)):
        x = s.choice(unary, binary)(s, s.bounded(x))
        if s.chance(0.2):
            s.keep(x)
    return x


def comparison(s, x):
    """For an exact tensor."""
    ops = ["Less", "Greater", *["LessOrEqual", "GreaterOrEqual"] * (s.opset >= 16)]
    result = s.op(s.choice(*ops), [x, s.partner(x, exact=True)], BOOL, x.shape, 1)
    return s.like(result, "Not", result) if s.chance(0.15) else result


def mask(s, like):
    shape = tuple(1 if s.chance(0.15) else n for n in like.shape)
    if s.chance(0.3):
        return s.input(BOOL, shape)
    result = comparison(s, s.data(like.dtype if s.chance(0.7) else None, shape, exact=True))
    if s.chance(0.2):
        return s.like(result, s.choice("And", "Or", "Xor"), result, mask(s, like))
    return result


def flag(s):
    """A condition of one element: an input, a constant, or from a shape or a whole tensor."""
    kind, x = s.random.integers(6), s.data(exact=True)
    if kind == 0:
        return s.constant(s.chance(0.5), BOOL)
    if kind == 1:
        size = s.op("Size", [s.choice(x, s.shape_of(x))], I64, ())
        return s.op(s.choice("Equal", "Less"), [size, s.constant(s.choice(1, 2, 4))], BOOL, ())
    if kind in (2, 3) and x.shape:
        op = s.choice("ReduceSum", "ReduceMax", "ReduceMin")
        if op == "ReduceSum" or x.dtype not in FLOATS:
            x = s.cast(x, F32)
        total = s.op(op, [x], x.dtype, (), keepdims=0)
        return s.op("Greater", [total, s.constant(0, x.dtype)], BOOL, (), 1)
    return s.input(BOOL, s.choice((), (), (1,)))


def product(s, x):
    """Keeps the shape, if it can."""
    if x.dtype not in (F32, F16, BF16) or len(x.shape) < 2 or not isinstance(x.shape[-1], int):
        return unary(s, x)
    x, width = s.bounded(x), x.shape[-1]
    weights = s.constant(s.random.integers(-1, 2, (width, width)), x.dtype)
    if s.chance(0.25):
        weights = s.like(weights, "Transpose", weights)
    bound = x.bound * width + 3
    if len(x.shape) > 2 or s.chance(0.5):
        return s.like(x, "MatMul", x, weights, bound=bound)
    bias = s.constant(s.random.integers(-3, 4, width), x.dtype)
    return s.like(x, "Gemm", x, weights, bias, bound=bound, transB=int(s.chance(0.5)))


def heavy(s, x):
    for _ in range(s.random.integers(1, 4)):
        x = s.bounded(x)
        if x.dtype in FLOATS and x.shape and s.chance(0.3):
            x = s.like(x, "Softmax", x, axis=-1, exact=False)
        else:
            x = chain(s, product(s, x), 1)
    return x


def select(s, condition, a, b):
    shape = broadcast(condition.shape, a.shape, b.shape)
    return s.op("Where", [condition, a, b], a.dtype, shape)


def elementwise(s):
    s.keep(chain(s, s.data(), 5))


def where_tree(s, x=None, depth=0):
    x = x or s.data()

    def side():
        if depth < 2 and s.chance(0.25):
            return where_tree(s, x, depth + 1)
        if s.chance(0.12):
            return s.filled(s.choice(0, 2), x.dtype, x.shape, s.shape_of(x))
        return chain(s, x if s.chance(0.7) else s.partner(x))

    return s.keep(select(s, flag(s) if s.chance(0.25) else mask(s, x), side(), side()))


def times_reciprocal(s):
    """Stock's optimizer fails on it if `x` comes from a node that does nothing."""
    x = s.data(types=(F32, F64))
    divisor = s.like(x, "Max", s.like(x, "Abs", x), s.constant(1, x.dtype))
    reciprocal = s.like(x, "Div", s.constant(1, x.dtype), divisor)
    s.keep(s.like(x, "Mul", reciprocal, s.choice(x, s.cast(x, x.dtype)), exact=False))


def guarded_root(s):
    """The side that is not chosen holds NaN."""
    x = s.data(exact=True, types=FLOATS)
    positive = s.op("Greater", [x, s.constant(0, x.dtype)], BOOL, x.shape, 1)
    s.keep(select(s, positive, s.like(x, s.choice("Sqrt", "Log"), x, exact=False), chain(s, x)))


def heavy_where(s):
    x = s.data(types=FLOATS, shape=s.choice(None, ("N", 4)))
    other = s.choice(heavy, chain)(s, x if s.chance(0.8) else s.partner(x))
    sides = [heavy(s, x), other][:: s.choice(1, -1)]
    s.keep(select(s, flag(s), *sides))


def linear(s):
    s.keep(heavy(s, s.data(types=FLOATS)))


def conversion(s):
    x = s.data(exact=True)
    if s.opset >= 15 and s.chance(0.3):
        like = s.data()
        s.keep(s.op("CastLike", [x, like], like.dtype, x.shape, x.bound, True))
    else:
        s.keep(s.cast(x, s.choice(*s.model.types)))


def where_in_any_type(s):
    x, dtype = s.data(exact=True), s.choice(*WHERE_TYPES)
    a, b = (s.cast(s.like(y, "Abs", y), dtype) for y in (x, s.partner(x, exact=True)))
    result = select(s, flag(s) if s.chance(0.3) else mask(s, x), a, b)
    s.keep(result if s.chance(0.3) else s.cast(result, I32))


def float8_round_trip(s):
    x = s.bounded(s.data(exact=True, types=FLOATS), 8)
    if s.opset >= 19:
        narrow = s.cast(x, s.choice(TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2))
        s.keep(s.cast(narrow, x.dtype))


def rearranged(s, x):
    rank, kind = len(x.shape), s.random.integers(8)
    if kind == 0 and rank < 4:
        axis = int(s.random.integers(rank + 1))
        return s.with_axes("Unsqueeze", x, (*x.shape[:axis], 1, *x.shape[axis:]), [axis])
    if rank == 0:
        return s.view("Reshape", x, *s.choice(((), s.constant(np.zeros(0))), ((1,), [-1])))
    if kind == 1:
        return s.view("Transpose", x, x.shape[::-1], perm=list(reversed(range(rank))))
    if kind == 2:
        return s.view("Reshape", x, x.shape, s.choice([0] * rank, s.shape_of(x)))
    if kind == 3:
        return s.view("Expand", x, x.shape, s.choice([1] * rank, s.shape_of(x)))
    if kind == 4:
        return s.view("Slice", x, x.shape, [0], [2**63 - 1], [int(s.random.integers(rank))])
    if kind == 5:
        return s.view("Slice", x, ("?", *x.shape[1:]), [s.choice(0, 1)], [s.choice(1, 2, -1)])
    if kind == 6:
        return s.view(
            "Concat", x, ("?", *x.shape[1:]), s.data(x.dtype, x.shape, exact=True), axis=0
        )
    return s.view("Reshape", x, ("?",), [-1])


def view(s):
    x = s.keep(rearranged(s, s.data()))
    if s.chance(0.5):  # later steps pass over a tensor of irregular shape
        s.keep(
            select(s, s.op("Less", [x, s.like(x, "Neg", x)], BOOL, x.shape), x, x) if x.exact else x
        )


def shape_of_anything(s):
    x = s.find(lambda t: True) or s.data()
    shape = s.shape_of(x)
    if s.chance(0.5):
        s.keep(replace(s.like(shape, s.choice("Neg", "Identity"), shape), bound=10 * MAX_SIZE))
    else:
        s.keep(s.filled(1, s.choice(*s.model.types), x.shape, shape))


def reshape_by_other_sizes(s):
    """A size of 0 copies the input's."""
    x, other = s.data(shape=("N", 4)), s.data(shape=("E", 4))
    s.keep(s.shape_of(s.view("Reshape", x, ("?", "?"), s.sizes((other, 0), -1))))


def window(s):
    x = s.data(F32, ("N", 2, s.choice(3, 5)))
    settings = {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": s.choice(0, 1)}
    pooled = s.view("MaxPool", x, ("N", 2, "?"), **settings)
    side = s.like(pooled, "Softmax", pooled, axis=-1, exact=False)
    s.keep(select(s, flag(s), side, s.constant(0, F32)))
    s.keep(s.view("Slice", pooled, ("N", 2, "?"), [0], [3], [2]))


def quantized(s):
    """Small integers come back from a Q/DQ pair as they were."""
    x = s.find(lambda t: t.dtype == F32 and t.exact and t.bound < 127) or s.data(F32, exact=True)
    for _ in range(s.random.integers(3)):
        x = rearranged(s, x) if is_regular(x) else x
    scale, zero = s.constant(1, F32), s.constant(0, TensorProto.INT8)
    stored = s.op("QuantizeLinear", [x, scale, zero], TensorProto.INT8, x.shape)
    s.keep(s.op("DequantizeLinear", [stored, scale, zero], F32, x.shape))


def contrib(s):
    x = s.data(types=(F32, BF16))
    s.keep(s.like(x, "Gelu", x, domain="com.microsoft", exact=False))
