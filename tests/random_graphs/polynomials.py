"""Polynomials of each channel of a node, whose coefficients are a large sparse constant."""

from random_graphs.force_fields import (
    WIDE,
    binary,
    both_ends,
    operand,
    reshaped,
    summed,
    times_matrix,
    transposed,
)
from random_graphs.ill_conditioned import judged

SIDE = 16


def features(s, dtype, *row):
    """Only what is bounded may be multiplied out. Each axis could be taken for the channels."""
    x = operand(s, dtype, "N", *row)
    return s.like(x, "Tanh", x, bound=1, exact=False) if s.chance(0.9) else x


def with_axis(s, x, axis):
    return reshaped(s, x, *x.shape[1:axis], 1, *x.shape[axis:])


def by_channels(s, x, *row):
    return reshaped(s, x, *row, rows="?")


def batched(s, left, right):
    shape = (*left.shape[:-1], right.shape[-1])
    return s.op("MatMul", [left, right], left.dtype, shape, SIDE * left.bound * right.bound)


def outer_product(s, a, b):
    """Of [N,C,I] and [N,C,J], as rows of I*J."""
    if s.chance(0.5):
        product = batched(s, by_channels(s, a, SIDE, 1), by_channels(s, b, 1, SIDE))
        return by_channels(s, product, SIDE * SIDE)
    a, b = with_axis(s, transposed(s, a, 0, 2, 1), 3), with_axis(s, b, 1)
    return by_channels(s, transposed(s, binary(s, "Mul", a, b), 0, 2, 1, 3), SIDE * SIDE)


def contracted(s, square, x):
    square = transposed(s, square, 0, *s.choice((1, 2, 3), (1, 3, 2), (1, 3, 2), (2, 1, 3)))
    if s.chance(0.5):
        weighted = binary(s, "Mul", square, with_axis(s, x, s.choice(1, 2, 3)))
        return summed(s, weighted, s.choice(1, 2, 3), keepdims=0)
    product = batched(s, by_channels(s, x, 1, SIDE), by_channels(s, square, SIDE, SIDE))
    return reshaped(s, product, SIDE, SIDE, rows="N")


def polynomial(s):
    dtype = s.data(types=WIDE).dtype
    s.keep(binary(s, "Sub", *both_ends(s, dtype, 2)))
    x, w = (features(s, dtype, SIDE, SIDE) for _ in range(2))
    total = None
    for _ in range(s.choice(1, 2)):
        flat = times_matrix(s, outer_product(s, s.choice(w, x), x), SIDE * SIDE, 0.004)
        if s.chance(0.4):
            flat = binary(s, "Add", flat, times_matrix(s, by_channels(s, w, SIDE), SIDE**2, 0.02))
        square = reshaped(s, flat, SIDE, SIDE, SIDE, rows="N")
        if s.chance(0.2):
            judged(s, square, square.bound)
        term = contracted(s, square, s.choice(x, w))
        total = binary(s, "Add", total or s.choice(x, term), term)
    if s.chance(0.4):
        total = summed(s, binary(s, "Mul", total, x), s.choice(1, 2))
    judged(s, total, total.bound)
