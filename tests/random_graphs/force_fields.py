"""Patterns of force fields and of their traced gradients."""

import math
from functools import reduce

import numpy as np

from random_graphs import rows, scatters
from random_graphs.builder import F32, F64, I64, Tensor, broadcast

WIDE = (F32, F64)


def binary(s, op, a, b):
    bound = a.bound * b.bound if op == "Mul" else a.bound + b.bound
    return s.op(op, [a, b], a.dtype, broadcast(a.shape, b.shape), bound)


def columns(s, x, start, count):
    return s.view("Slice", x, (*x.shape[:-1], count), [start], [start + count], [-1])


def reshaped(s, x, *row, rows=None):
    return s.view("Reshape", x, (rows or x.shape[0], *row), [-1, *row])


def transposed(s, x, *order):
    return s.view("Transpose", x, [x.shape[k] for k in order], perm=order)


def summed(s, x, axis, keepdims=1):
    shape = (*x.shape[:axis], *[1] * keepdims, *x.shape[axis + 1 :])
    axes, named = ([[axis]], {}) if s.opset >= 13 else ([], {"axes": [axis]})
    bound = x.bound * x.shape[axis]
    return s.op("ReduceSum", [x, *axes], x.dtype, shape, bound, keepdims=keepdims, **named)


def joined(s, parts, axis=-1):
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return s.op("Concat", parts, parts[0].dtype, shape, axis=axis)


def times_matrix(s, x, width, density):
    depth = x.shape[-1]
    entries = s.random.integers(-3, 4, (depth, width)) * (s.random.random((depth, width)) < density)
    bound = x.bound * max(1, np.abs(entries).sum(0).max())
    return s.op("MatMul", [x, s.constant(entries, x.dtype)], x.dtype, (*x.shape[:-1], width), bound)


def operand(s, dtype, *shape):
    return s.bounded(s.data(dtype, shape, exact=True), 3)


def padded(s, x, axis, before, after):
    shape = rows.with_size(x.shape, axis, before + x.shape[axis] + after)
    if s.chance(0.4):
        pads = [0] * (2 * len(shape))
        pads[axis], pads[len(shape) + axis] = before, after
        return s.view("Pad", x, shape, pads)
    order = [axis, *(k for k in range(len(shape)) if k != axis)]
    zeros = s.filled(0, x.dtype, shape, s.sizes((x, 0), *shape[1:]))
    places = s.constant([[before + k] for k in range(x.shape[axis])])
    data = transposed(s, zeros, *order)
    done = s.like(data, "ScatterND", data, places, transposed(s, x, *order), bound=x.bound)
    return transposed(s, done, *map(order.index, range(len(shape))))


def padded_sum(s):
    """The pieces may overlap, and leave gaps."""
    dtype, row = s.data(types=WIDE).dtype, s.choice((9,), (9,), (2, 9), (9, 2))
    axis, terms = 1 + row.index(9), []
    for _ in range(s.choice(1, 2, 3, 4)):
        count = s.choice(1, 3, 3, 5)
        before = s.choice(0, 3, 4, 9 - count)
        piece = operand(s, dtype, *rows.with_size(("E", *row), axis, count))
        terms.append(padded(s, piece, axis, before, 9 - count - before))
    if s.chance(0.2):
        s.keep(s.choice(*terms))
    s.keep(reduce(lambda a, b: binary(s, "Add", *[a, b][:: s.choice(1, -1)]), terms))


def path(s, features, harmonics):
    """One of a tensor product's: [E,U,I] and [E,J] give [E,U,K]."""
    _, lanes, inner = features.shape
    harmonics = reshaped(s, harmonics, 1, 1, harmonics.shape[-1])
    outer = binary(s, "Mul", reshaped(s, features, lanes, inner, 1), harmonics)
    depth, width = math.prod(outer.shape[2:]), s.choice(1, 3, 5)
    if s.chance(0.5):
        flat = reshaped(s, outer, depth, rows="?")
        m = reshaped(s, times_matrix(s, flat, width, 0.4), lanes, width, rows="E")
    else:
        m = times_matrix(s, reshaped(s, outer, lanes, depth), width, 0.4)
    return binary(s, "Mul", m, operand(s, m.dtype, "E", s.choice(lanes, lanes, 1), 1))


def tensor_product(s):
    dtype, lanes = s.data(types=WIDE).dtype, s.choice(16, 16, 20)
    x = operand(s, dtype, "N", 4 * lanes)
    gathered, parts = rows.gather(s, x), []
    for start, inner in s.choice([(0, 1), (lanes, 3)], [(lanes, 3)], [(0, 3), (0, 3)]):
        features = reshaped(s, columns(s, gathered, start, lanes * inner), lanes, inner)
        m = path(s, features, operand(s, dtype, "E", s.choice(1, 3, 5)))
        if s.chance(0.3):
            s.keep(summed(s, m, s.choice(1, 2), s.choice(0, 1)))
        if s.chance(0.2):
            m = transposed(s, m, 0, 2, 1)
        parts.append(reshaped(s, m, math.prod(m.shape[1:])))
    m = joined(s, parts)
    if s.opset >= 16 and s.chance(0.8):
        index = scatters.edge_index(s, "N", ["E"])
        m = rows.scattered(s, x, m, index, s.choice(*scatters.reductions(s)), s.choice(0, 0, 1))
    s.keep(m)


def both_ends(s, dtype, *row):
    """Two indices tell the rewriter that E counts edges."""
    x = operand(s, dtype, "N", *row)
    ends = (s.input(I64, ("E",), below="N") for _ in range(2))
    return [scatters.gathered(s, x, end) for end in ends]


def convolution_gradients(s):
    """Siblings of one wide gather. Some also need another's result, and so cannot join it."""
    dtype, width = s.data(types=WIDE).dtype, s.choice(32, 40)
    x = operand(s, dtype, "N", width)
    src, dst = (s.input(I64, ("E",), below="N") for _ in range(2))
    gradient, factors = scatters.gathered(s, x, dst), [operand(s, dtype, "E", width)]
    factors.append(scatters.gathered(s, operand(s, dtype, "N", width), src))
    for _ in range(s.choice(2, 3, 4)):
        m, kind = binary(s, "Mul", gradient, s.choice(factors[-1], *factors)), s.choice(0, 1, 2, 3)
        if kind == 0 and s.opset >= 16:
            index = s.choice(src, src, dst)
            m = rows.scattered(s, x, m, index, "add")
            factors.append(scatters.gathered(s, m, s.choice(src, dst)))
        elif kind == 1:
            m = summed(s, m, 1)
            factors.append(m)
        elif kind == 2:
            factors.append(times_matrix(s, s.choice(m, operand(s, dtype, "E", 8)), width, 0.2))
        s.keep(m)


def linear_by_degree(s):
    """Each of a node's 3 or 5 lines meets one matrix."""
    both_ends(s, F32, 4)
    x, parts = operand(s, F32, "N", 768), []
    for start, lines in ((0, 3), (288, 5)):
        block = reshaped(s, columns(s, x, start, 96 * lines), 96, lines)
        result = times_matrix(s, transposed(s, block, 0, 2, 1), 8, 0.2)
        parts.append(reshaped(s, transposed(s, result, 0, 2, 1), 8 * lines))
    s.keep(joined(s, parts))


def filters(s):
    """One thin product makes the filters of several layers, and its gradient joins them."""
    dtype = s.data(types=WIDE).dtype
    ends, cutoff = both_ends(s, dtype, 96), operand(s, dtype, "E", 1)
    raw = times_matrix(s, operand(s, dtype, "E", 4), 288, 1)
    whole = binary(s, "Mul", raw, cutoff) if s.chance(0.7) else raw
    tail = columns(s, whole, 96, 192)
    pieces = [columns(s, whole, 0, 96), columns(s, tail, s.choice(0, 7), 96)]
    parts = [binary(s, "Mul", *pair) for pair in zip(pieces, ends, strict=True)]
    s.keep(s.choice(*parts))
    gradient = joined(s, [joined(s, ends), binary(s, "Sub", *ends)])
    s.keep(summed(s, binary(s, "Mul", gradient, raw), 1, s.choice(0, 1)))
    s.keep(times_matrix(s, binary(s, "Mul", gradient, cutoff), 4, 1))


def contraction(s):
    """Each of a row's 16 lines meets a large sparse matrix, and then a vector of its own."""
    dtype = s.data(types=WIDE).dtype
    x = binary(s, "Sub", *both_ends(s, dtype, 1, 16, 16))
    weights = operand(s, dtype, "E", 16, 16, 1)
    outer = transposed(s, binary(s, "Mul", weights, x), 0, 2, 1, 3)
    flat = reshaped(s, outer, 256, rows="?") if s.chance(0.7) else reshaped(s, outer, 16, 256)
    square = reshaped(s, times_matrix(s, flat, 256, 0.004), 16, 16, 16, rows="E")
    if s.chance(0.5):
        back = binary(s, "Mul", transposed(s, square, 0, 2, 1, 3), weights)
        s.keep(summed(s, back, s.choice(1, 1, 3), s.choice(0, 1)))
        return
    left = reshaped(s, x, 1, 16, rows="?")
    right = reshaped(s, transposed(s, square, 0, 1, 3, 2), 16, 16, rows="?")
    result = s.like(left, "MatMul", left, right, bound=16 * left.bound * right.bound)
    s.keep(reshaped(s, result, 16, 16, rows="E"))


def joined_gradient(s):
    """That of a layer on both ends of each edge."""
    x = operand(s, F32, "N", 16)
    terms = [times_matrix(s, operand(s, F32, "E", 4), 48, 1) for _ in range(s.choice(1, 2))]
    whole = reduce(lambda a, b: binary(s, "Add", a, b), terms)
    if s.chance(0.3):
        s.keep(s.choice(whole, columns(s, whole, s.choice(32, 20), 16)))
    for start in (0, 16) if s.opset >= 16 else ():
        index = s.input(I64, ("E",), below="N")
        s.keep(rows.scattered(s, x, columns(s, whole, start, 16), index, "add"))


def assigned(s):
    """Some columns of each edge, and then all of its rows."""
    dtype, count, before = s.data(types=WIDE).dtype, s.choice(1, 3), s.choice(0, 2, 3)
    m = binary(s, "Sub", *both_ends(s, dtype, 6))
    data, updates = (transposed(s, x, 1, 0) for x in (m, operand(s, dtype, "E", count)))
    places = s.constant([[before + k] for k in range(count)])
    result = transposed(s, s.like(data, "ScatterND", data, places, updates), 1, 0)
    if s.chance(0.5):
        length = s.view("Gather", s.shape_of(m), (), s.constant(0))
        numbers = s.op("Range", [s.constant(0), length, s.constant(1)], I64, ("E",))
        result = s.like(m, "ScatterND", m, scatters.column(s, numbers, 2), result)
    s.keep(result)


def sum_of_scatters(s):
    x, terms = s.data(shape=("N", 4), exact=True), []
    for _ in range(s.choice(2, 3) * (s.opset >= 16)):
        m, index = operand(s, x.dtype, "E", 4), scatters.edge_index(s, "N", ["E"])
        terms.append(rows.scattered(s, x, m, index, "add", s.choice(0, 0, 0, 1)))
    s.keep(reduce(lambda a, b: binary(s, "Add", *[a, b][:: s.choice(1, -1)]), terms or [x]))


def stacked(s):
    dtype = s.data(types=WIDE).dtype
    s.keep(binary(s, "Mul", *both_ends(s, dtype, 4)))
    s.keep(
        summed(s, operand(s, dtype, s.choice(2, 3, 5), s.choice("N", "E"), 4), 0, s.choice(0, 1))
    )


def norm_with_statistics(s):
    """A backward pass reads the mean and the inverse deviation."""
    if s.opset < 17:
        return
    m = binary(s, "Mul", *both_ends(s, F32, 4))
    m = binary(s, "Add", m, s.constant([0, 20, 40, 60], F32))  # so that no row is flat
    shapes, bounds = (m.shape, ("E", 1), ("E", 1)), (4, m.bound, 1)
    results = [
        Tensor(s.model.name(), F32, *pair, exact=False) for pair in zip(shapes, bounds, strict=True)
    ]
    s.node("LayerNormalization", [m, s.constant([1, 2, -1, 1], F32)], results)
    for result in results:
        if s.chance(0.7):
            s.keep(result)


def repeated_matrix(s):
    """A traced linear layer, whose batch may be another one's or just broadcast."""
    x = operand(s, s.data(types=WIDE).dtype, "N", s.choice(1, 3), 4)
    shape = (4, 6) if (is_plain := s.chance(0.5)) else (6, 4)
    matrix = s.constant(s.random.integers(-2, 3, shape), x.dtype)
    like = s.choice(x, x, x, operand(s, x.dtype, "N", 2))
    batch = s.view("Expand", matrix, ("N", 1, *shape), s.sizes((like, 0), 1, *shape))
    batch = reshaped(s, batch, *shape)
    batch = batch if is_plain else transposed(s, batch, 0, 2, 1)
    s.keep(s.op("MatMul", [x, batch], x.dtype, (*x.shape[:2], 6), 8 * x.bound))


def padded_rows(s):
    """The gradient of `x[:count]`, whose pads the run computes."""
    x = operand(s, s.data(types=WIDE).dtype, "N", 5)
    part = s.view("Slice", x, ("?", 5), [0], [s.choice(1, 3, 99)], [0])
    lacking = s.op("Sub", [s.shape_of(x), s.shape_of(part)], I64, (2,))
    ends = [s.constant([0, 0]), s.op("Mul", [lacking, s.constant([1, 0])], I64, (2,))]
    s.keep(s.view("Pad", part, x.shape, s.op("Concat", ends, I64, (4,), axis=0)))
