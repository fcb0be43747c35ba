"""Patterns in which an index chooses matrices, heads are shared, or scatters follow one another."""

import numpy as np

from random_graphs import force_fields, scatters, tensors
from random_graphs.builder import BF16, F16, F32, I32, I64, MAX_SIZE

TYPES = (F32, F16, BF16)


def sparse_weights(s, dtype, *shape):
    """At most four to a sum either way round, so that all sums are exact."""
    *_, rows, columns = shape
    places = (np.arange(rows)[:, None] - np.arange(columns)) % -(-max(rows, columns) // 4) == 0
    return s.constant(s.random.integers(-1, 2, shape) * places, dtype)


def rows_of(s, shape):
    return s.bounded(s.data(shape=shape, exact=True, types=TYPES), 3)


def grouped_layer(s, x, index, groups, width):
    """Rows [n, depth], each times its own matrix."""
    (count, depth), has_columns, is_transposed = x.shape, s.chance(0.5), s.chance(0.3)
    wanted = (width, depth) if has_columns else (depth, width)
    stored = wanted[::-1] if is_transposed else wanted
    table, own = sparse_weights(s, x.dtype, groups, *stored), index.shape[0]
    if index.dtype == I64 and s.chance(0.5):
        column = s.with_axes("Unsqueeze", index, (own, 1), [-1])
        chosen = s.view("GatherND", table, (own, *stored), column)
    else:
        chosen = s.view("Gather", table, (own, *stored), index)
    if is_transposed:
        chosen = s.view("Transpose", chosen, (own, *wanted), perm=[0, 2, 1])
    if has_columns:
        factors = [chosen, s.with_axes("Unsqueeze", x, (count, depth, 1), [2])]
    else:
        factors = [s.with_axes("Unsqueeze", x, (count, 1, depth), [1]), chosen]
    shape = (count, width, 1) if has_columns else (count, 1, width)
    product = s.op("MatMul", factors, x.dtype, shape, 4 * x.bound)
    if s.chance(0.1):
        s.keep(s.choice(chosen, product))
    y = s.with_axes("Squeeze", product, (count, width), [1 + has_columns])
    if s.chance(0.3):
        bias = s.view("Gather", sparse_weights(s, x.dtype, groups, width), (own, width), index)
        y = s.like(y, "Add", y, bias, bound=y.bound + 1)
    return y


def grouped_products(s):
    groups = s.choice(1, 3, 5)
    if s.chance(0.5):
        source = scatters.edge_index(s, "N", ["E"])
        x = s.view("Gather", rows_of(s, ("N", 16)), ("E", 16), source)
    else:
        x = rows_of(s, ("E", 16))
    index = s.input(s.choice(I64, I64, I32), (s.choice("E", "E", "K"),), below=groups)
    y = grouped_layer(s, x, index, groups, s.choice(8, 16, 19))
    if s.chance(0.5):
        if s.chance(0.2):
            s.keep(y)
        y = grouped_layer(s, s.like(y, s.choice("Abs", "Neg"), y), index, groups, 16)
    s.keep(y)


def picked_experts(s):
    groups, picks, width = 4, s.choice(1, 1, 2), 256
    x = rows_of(s, ("N", 8))
    ids = s.input(I64, ("N", picks, 1), below=groups)

    def expert(weights, shape):
        h = s.op("MatMul", [x, weights], x.dtype, shape, 12)
        return s.like(h, "Abs", h) if has_activation else h

    has_activation = s.chance(0.7)
    if s.chance(0.5):
        bank = expert(sparse_weights(s, x.dtype, groups, 8, width), (groups, "N", width))
        every = s.view("Transpose", bank, ("N", groups, width), perm=[1, 0, 2])
    else:
        each = (expert(sparse_weights(s, x.dtype, 8, width), ("N", width)) for _ in range(groups))
        pieces = [s.with_axes("Unsqueeze", h, ("N", 1, width), [1]) for h in each]
        every = s.op("Concat", pieces, x.dtype, ("N", groups, width), axis=1)
    if s.chance(0.1):
        s.keep(every)
    sizes = s.sizes(s.choice(1, (every, 0), (x, 0)), 1, s.choice(width, (every, 2)))
    indices = s.view("Expand", ids, ("N", picks, width), sizes)
    s.keep(s.view("GatherElements", every, indices.shape, indices, axis=1))


def repeated_heads(s):
    batch, repeats = s.choice(1, "L"), s.choice(2, 3)
    cache = rows_of(s, (batch, 2, "N", 4))
    apart = s.with_axes("Unsqueeze", cache, (batch, 2, 1, "N", 4), [2])
    repeated = s.view(
        s.choice("Expand", "Tile"), apart, (batch, 2, repeats, "N", 4), [1, 1, repeats, 1, 1]
    )
    sizes = s.sizes((cache, 0), 2 * repeats, (cache, 2), 4)
    if s.opset < 14:
        return
    heads = s.view("Reshape", repeated, (batch, 2 * repeats, "N", 4), sizes, allowzero=1)
    if s.chance(0.5):
        heads = s.view("Transpose", heads, (batch, 2 * repeats, 4, "N"), perm=[0, 1, 3, 2])
    *leading, depth, width = heads.shape
    rows = s.choice(1, "E")
    left = s.bounded(s.data(cache.dtype, (*leading, rows, depth), exact=True), 3)
    s.keep(s.op("MatMul", [left, heads], cache.dtype, (*leading, rows, width), 9 * MAX_SIZE))


def expanded_index(s):
    """Over 512 heads, which is enough to gain even where all sizes are fixed."""
    scores = s.data(shape=(512, "E", "N"))
    index = s.input(s.choice(I64, I32), s.choice((1, "E", "C"), ("K", "C"), (1, 1, 3)), below="N")
    rows = (scores, 1) if index.shape[-2] != "E" or s.chance(0.5) else 1
    indices = s.view("Expand", index, (512, "E", index.shape[-1]), s.sizes((scores, 0), rows, 1))
    s.keep(s.view("GatherElements", scores, indices.shape, indices, axis=s.choice(2, -1)))


def chained_scatters(s):
    if s.opset < 16:
        return
    y = s.bounded(s.data(F32, ("N", 4), exact=True), 3)
    for _ in range(s.choice(2, 3, 4)):
        index = s.input(I64, ("E", 1), below="N")
        updates = s.bounded(s.data(F32, ("E", 4), exact=True), 3)
        if s.chance(0.2):
            updates = s.bounded(s.view("GatherND", y, ("E", 4), index), 3)
        y = s.like(y, "ScatterND", y, index, updates, reduction="add", bound=y.bound + 3 * MAX_SIZE)
        if s.chance(0.2):
            s.keep(y)
    s.keep(y)


def weighted_picks(s):
    """Each token's picks are flat rows, whose products are weighted and added up by token."""
    picks, width = s.choice(2, 3), 16
    x = s.view("Reshape", tensors.small(s, F32, ("E", picks, width)), ("?P", width), [-1, width])
    # As with a router, these come from the rows, so that their numbers provably agree.
    weights, choices = (s.view("Slice", x, ("?P", 1), [k], [k + 1], [1]) for k in (0, 1))
    index = s.with_axes("Squeeze", s.cast(choices, I64), ("?P",), [1])
    y = grouped_layer(s, x, index, 4, width)
    weighted = s.like(y, "Mul", y, s.choice(x, x, weights), bound=3 * y.bound)
    if s.chance(0.15):
        s.keep(weighted)
    groups = s.view("Reshape", weighted, ("E", picks, width), [-1, picks, width])
    s.keep(force_fields.summed(s, groups, 1, keepdims=0))
