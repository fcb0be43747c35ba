"""Patterns of dense models in narrow types: attention, convolutions and rotary embeddings."""

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from random_graphs import networks
from random_graphs.builder import BF16, F16, F32, FLOATS, broadcast

SMALL_FLOATS = (TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2FNUZ, TensorProto.FLOAT4E2M1)


def narrowest(s):
    return next((dtype for dtype in (BF16, F16) if dtype in s.model.types), F32)


def small(s, dtype, shape):
    return s.bounded(s.data(dtype, tuple(shape), exact=True), 3)


def permuted(s, x, order):
    order = [int(k) for k in order]
    return s.view("Transpose", x, [x.shape[k] for k in order], perm=order)


def arranged(s, dtype, shape):
    """A tensor of this shape, which may lie in memory in another way."""
    kind = s.random.integers(5)
    if kind == 0:
        order = s.random.permutation(len(shape))
        x = permuted(s, small(s, dtype, [shape[k] for k in order]), np.argsort(order))
    elif kind == 1 and len(shape) == 4 and shape[1] == 4:  # grouped heads
        x = small(s, dtype, (shape[0], 2, *shape[2:]))
        x = s.with_axes("Unsqueeze", x, (shape[0], 2, 1, *shape[2:]), [2])
        repeats = s.sizes((x, 0), 2, 2, (x, 3), 1) if s.chance(0.5) else [1, 1, 2, 1, 1]
        x = s.view("Expand", x, (shape[0], 2, 2, *shape[2:]), repeats)
        x = s.view("Reshape", x, shape, s.sizes(s.choice(0, (x, 0)), 4, (x, 3), (x, 4)))
    elif kind == 2 and isinstance(shape[-1], int):
        x = small(s, dtype, (*shape[:-1], shape[-1] + 3))
        x = s.view("Slice", x, shape, [1], [s.choice(-2, shape[-1] + 1)], [-1])
    else:
        x = small(s, dtype, shape)
    if s.chance(0.1):
        s.keep(x)
    return s.like(x, s.choice("Neg", "Abs"), x) if s.chance(0.25) else x


def product(s, a, b, bound):
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return s.op("MatMul", [a, b], a.dtype, shape, bound)


def with_neighbours(s, y):
    for _ in range(s.random.integers(3)):
        if s.chance(0.15):
            s.keep(y)
        other = s.bounded(s.partner(y), 3)
        is_unary = s.chance(0.4)
        y = s.like(y, "Relu", y) if is_unary else s.like(y, "Add", y, other, bound=y.bound + 3)
    return y


def lone_product(s):
    """Thin or shallow, with rows enough for whole tiles and a rest."""
    dtype, batch = narrowest(s), s.choice("N", 3)
    rows, depth = s.choice("E", 9, 37, 70), s.choice(1, 2, 3, 8, 12, 16, 26)
    a = arranged(s, dtype, (batch, rows, depth))
    b = arranged(s, dtype, (s.choice(batch, 1), depth, s.choice(1, 1, 2, 3, 7, 8, 13, 20, 45)))
    s.keep(product(s, a, b, 9 * depth))


def attention(s):
    dtype, depth = narrowest(s), s.choice(1, 4, 16)
    batch = s.choice((2, 4), (1, 4), ("N", 4), (3,), ("N",))
    queries, keys = s.choice("E", 1, 5, 34), s.choice("L", "C", 7, 70)
    if s.chance(0.3):  # a decoder's few queries
        dtype, depth, queries = F32, 32, s.choice(2, 5)
    other = tuple(1 if s.chance(0.15) else n for n in batch)
    q, k = arranged(s, dtype, (*batch, queries, depth)), arranged(s, dtype, (*other, depth, keys))
    if s.chance(0.5):  # exporters scale the keys
        k = s.like(k, "Mul", k, s.constant(s.choice(-1, [-1]), dtype))
    y = with_neighbours(s, product(s, q, k, 9 * depth))
    if s.chance(0.7):
        scores = s.keep(y) if s.chance(0.1) else y
        y = s.like(y, "Softmax", scores, axis=-1, bound=1 if y.exact else y.bound, exact=False)
        if s.chance(0.8):
            y = product(s, y, arranged(s, dtype, (*other, keys, s.choice(3, 33))), 3 * y.bound)
    if s.chance(0.5):
        y = permuted(s, y, s.random.permutation(len(y.shape)))
    s.keep(s.view("Reshape", y, ("?",), [-1]) if s.chance(0.2) else y)


def rotation(s):
    width = s.choice(2, 6, 40)
    x, cut = arranged(s, narrowest(s), ("N", 2, "E", width)), s.choice(1, width // 2)
    low = s.view("Slice", x, (*x.shape[:-1], cut), [0], [cut], [s.choice(3, -1)])
    high = s.view("Slice", x, (*x.shape[:-1], width - cut), [cut], [2**63 - 1], [3])
    turned = s.view("Concat", s.like(high, "Neg", high), x.shape, low, axis=-1)
    a, b = (
        s.like(x, "Mul", y, s.bounded(s.partner(x, exact=True), 3), bound=9) for y in (x, turned)
    )
    s.keep(s.like(x, "Add", a, b, bound=18))


def convolution(s):
    dtype, rank = narrowest(s), s.choice(1, 2, 2, 3)
    groups = s.choice(1, 1, 16, 68)
    depth = s.choice(1, 3) if groups == 1 else s.choice(1, 1, 1, 2)
    width = s.choice(8, 35) if groups == 1 else groups * s.choice(1, 1, 2)
    sizes, kernel, strides, dilations, before, after = (
        s.random.integers(low, high, rank)
        for low, high in ((5, 9), (1, 4), (1, 4), (1, 3), (0, 3), (0, 3))
    )
    if rank == 2 and groups == 1 and s.chance(0.4):  # as Winograd's method takes them
        depth, width, sizes = s.choice(16, 19), 35, sizes + 4
        kernel, strides, dilations = np.array([[3, 3], [1, 1], [1, 1]])
    x = arranged(s, dtype, ("N", groups * depth, *sizes.tolist()))
    w = networks.weights(s, depth * math.prod(kernel), width).T.reshape(width, -1, *kernel)
    bias = [s.constant(s.random.integers(-2, 3, width), dtype)] * s.chance(0.6)
    positions = (sizes + before + after - (kernel - 1) * dilations - 1) // strides + 1
    y = s.op(
        "Conv", [x, s.constant(w, dtype), *bias], dtype, ("N", width, *positions.tolist()), 11,
        strides=strides.tolist(), dilations=dilations.tolist(), pads=[*before, *after],
        group=groups,
    )  # fmt: skip
    s.keep(with_neighbours(s, y))


def large_weights(s):
    """Large enough that float16 stays narrow, beside attention."""
    dtype = narrowest(s)
    x = s.data(dtype, (s.choice("N", "E"), 4), exact=True)
    for width in (768, 768, 4):
        x = s.bounded(x)
        w = s.constant(networks.weights(s, x.shape[1], width), dtype)
        x = s.op("MatMul", [x, w], dtype, (x.shape[0], width), 3 * x.bound)
    s.keep(with_neighbours(s, x))
    attention(s)


def wide_layer(s):
    """In bf16 its weights are stored in strips, unless a second product reads them."""
    dtype, (depth, width) = narrowest(s), s.choice((32, 2080), (416, 160), (256, 256))
    x = small(s, dtype, (*s.choice(("N",), ("E",), (1,), (3,), (37,), (2, "E")), depth))
    matrix, shape = networks.weights(s, depth, width), (*x.shape[:-1], width)
    if len(shape) == 2 and s.chance(0.4):
        s.keep(
            with_neighbours(
                s, s.op("Gemm", [x, s.constant(matrix.T, dtype)], dtype, shape, 9, transB=1)
            )
        )
        return
    w = (
        permuted(s, s.constant(matrix.T, dtype), [1, 0])
        if s.chance(0.3)
        else s.constant(matrix, dtype)
    )
    for rows in [x, s.like(x, "Neg", x)][: s.choice(1, 1, 1, 2)]:
        s.keep(with_neighbours(s, s.op("MatMul", [rows, w], dtype, shape, 9)))


def small_float_moves(s):
    """Each of these types holds the whole numbers up to 4."""
    x, dtype = s.bounded(s.data(exact=True, types=FLOATS), 4), s.choice(*SMALL_FLOATS)
    if s.opset < (23 if dtype == TensorProto.FLOAT4E2M1 else 21):
        return
    y = s.cast(x, dtype)
    if len(y.shape) > 1 and s.chance(0.5):
        y = permuted(s, y, s.random.permutation(len(y.shape)))
    if y.shape and s.chance(0.7):
        y = s.view("Pad", y, y.shape, [0] * 2 * len(y.shape))
    s.keep(replace(s.cast(y, x.dtype), bound=x.bound))
