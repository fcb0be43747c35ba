"""Patterns of gathers and scatters, as exporters spell them and in other ways."""

from dataclasses import replace

import numpy as np

from random_graphs import arithmetic
from random_graphs.builder import BOOL, F32, FLOATS, I32, I64, MAX_SIZE, broadcast


def edge_index(s, rows, lengths=("E", "E", "E", "K"), types=(I64, I64, I64, I32)):
    """K is 1 or E."""
    length, dtype = s.choice(*lengths), s.choice(*types)
    found = s.find(lambda t: (t.below, t.shape, t.dtype) == (rows, (length,), dtype))
    if found and s.chance(0.8):
        return found
    sizes = s.model.static_sizes
    if s.model.is_static and s.chance(0.4):
        limit = sizes.get(rows, rows)
        numbers = s.random.integers(-limit * s.chance(0.3), max(limit, 1), sizes[length])
        return s.keep(replace(s.constant(numbers, dtype), shape=(length,), below=rows))
    if s.chance(0.5):
        return s.input(dtype, (length,), below=rows)
    pairs = s.find(lambda t: (t.below, t.shape, t.dtype) == (rows, (2, length), dtype))
    pairs = pairs or s.input(dtype, (2, length), below=rows)
    return s.keep(s.view("Gather", pairs, (length,), s.constant(s.choice(0, 1))))


def column(s, index, rank):
    shape = (*index.shape, *[1] * (rank - 1))
    if rank > 1 and s.chance(0.4):
        return s.with_axes("Unsqueeze", index, shape, list(range(1, rank)))
    return s.view("Reshape", index, shape, [-1, *[1] * (rank - 1)])


def spread(s, index, like):
    """The index, in the shape of the updates."""
    rank = len(like.shape)
    if rank == 1 and index.shape == like.shape and s.chance(0.5):
        return index
    single, rest = column(s, index, rank), [(like, k) for k in range(1, rank)]
    kind = s.random.integers(5) if index.shape[0] == like.shape[0] else s.choice(0, 1)
    if kind == 0:
        return s.view("Expand", single, like.shape, s.shape_of(like))
    if kind == 1:
        other = s.data(shape=(like.shape[0],)) if s.chance(0.5) else like
        return s.view("Expand", single, like.shape, s.sizes((other, 0), *rest))
    if kind == 2:
        return s.view("Expand", single, like.shape, s.sizes((index, 0), *rest))
    return s.view(s.choice("Expand", "Tile"), single, like.shape, s.sizes(1, *rest))


def gathered(s, table, index):
    shape = (index.shape[0], *table.shape[1:])
    kind = s.random.integers(4)
    if kind == 0 and index.dtype == I64:
        return s.view("GatherND", table, shape, column(s, index, 2))
    if kind == 1:
        sizes = s.sizes(1, *[(table, k) for k in range(1, len(shape))])
        indices = s.view("Expand", column(s, index, len(shape)), shape, sizes)
        return s.view("GatherElements", table, shape, indices)
    return s.view("Gather", table, shape, index, axis=s.choice(0, -len(shape)))


def node_table(s, **constraints):
    rows = s.choice("N", "N", "N", "E")
    return s.data(shape=(rows, *s.choice((4,), (4,), ("C",), (2, 3), ())), **constraints)


def messages(s, x):
    m = gathered(s, x, edge_index(s, x.shape[0], ["E"]))
    if s.chance(0.15):
        m = s.data(x.dtype, m.shape)
    for _ in range(s.choice(0, 1, 1, 2, 3)):
        if s.chance(0.2):
            s.keep(m)
        m, kind = s.bounded(m), s.random.integers(5)
        if kind == 0:
            other = gathered(s, s.data(x.dtype, x.shape, exact=True), edge_index(s, x.shape[0]))
        else:
            shape = (s.choice("E", "E", "K", 1), *(n if s.chance(0.5) else 1 for n in x.shape[1:]))
            other = s.data(x.dtype, shape, exact=True)
        op = s.choice("Mul", "Mul", "Add", "Sub")
        bound = m.bound * other.bound if op == "Mul" else m.bound + other.bound
        operands = [m, other][:: s.choice(1, -1)]
        m = s.op(op, operands, x.dtype, broadcast(m.shape, other.shape), bound)
        if s.chance(0.3):
            m = arithmetic.unary(s, m)
    return s.bounded(m, 32)


def start(s, x, m, number=0):
    like = m if m.shape == x.shape and s.chance(0.5) else x
    if s.chance(0.7):
        return s.filled(number, x.dtype, x.shape, s.shape_of(like))
    sizes = s.sizes((like, 0), *[(m, k) for k in range(1, len(x.shape))])
    return s.filled(number, x.dtype, x.shape, sizes)


def scatter(s, data, index, updates, reduction, indices=None):
    bound = data.bound + updates.bound * (MAX_SIZE if reduction == "add" else 1)
    settings = {"reduction": reduction} if reduction != "none" else {}
    settings.update(bound=bound, exact=data.exact and updates.exact)
    takes_nd = index.dtype == I64 and index.shape[0] == updates.shape[0] and reduction != "none"
    if indices is None and takes_nd and s.chance(0.2):
        return s.like(data, "ScatterND", data, column(s, index, 2), updates, **settings)
    indices = indices or spread(s, index, updates)
    if s.chance(0.15):
        origin = [0] * len(updates.shape)
        updates = s.view("Slice", updates, updates.shape, origin, s.shape_of(indices))
    return s.like(data, "ScatterElements", data, indices, updates, **settings)


def reductions(s):
    return ["add"] * 3 * (s.opset >= 16) + ["max", "min"] * (s.opset >= 18) or ["none"]


def message_passing(s):
    x = node_table(s)
    for _ in range(s.choice(1, 1, 2)):
        dst, m = edge_index(s, x.shape[0]), messages(s, x)
        reduction = s.choice(*reductions(s))
        if reduction == "none":  # which of several updates wins is open, so they are all alike
            m = s.filled(2, x.dtype, m.shape, s.shape_of(m))
        data = x if s.chance(0.25) else start(s, x, m, s.choice(0, 0, 0, -2))
        indices = spread(s, dst, m) if s.chance(0.6) else None
        if s.chance(0.25):
            like = (
                m if s.chance(0.8) else s.data(x.dtype, (s.choice("E", dst.shape[0]), *x.shape[1:]))
            )
            fill = s.filled(s.choice(0, -3), x.dtype, like.shape, s.shape_of(like))
            how = s.choice("none", *["max", "min"] * (s.opset >= 18))
            data = scatter(s, data, dst, fill, how, indices if like is m else None)
        y = scatter(s, data, dst, m, reduction, indices)
        if reduction == "add" and x.dtype in FLOATS and s.chance(0.4):
            y = mean(s, s.keep(y) if s.chance(0.1) else y, dst)
        x = s.bounded(s.keep(y))


def mean(s, total, dst):
    index = dst if s.chance(0.85) else edge_index(s, total.shape[0])
    zeros = s.filled(0, total.dtype, total.shape[:1], s.size_of(total, 0))
    ones = s.filled(1, total.dtype, index.shape, s.shape_of(index))
    count, one = scatter(s, zeros, index, ones, "add"), s.constant(1, total.dtype)
    divisor = column(s, s.like(count, s.choice("Max", "Clip"), count, one), len(total.shape))
    if s.chance(0.3):
        divisor = s.view("Expand", divisor, total.shape, s.shape_of(total))
    return s.like(total, "Div", total, divisor, exact=False)


def segment_softmax(s):
    if s.opset < 18:
        return
    x = node_table(s, types=FLOATS)
    dst, scores = (
        edge_index(s, x.shape[0]),
        s.bounded(s.data(x.dtype, ("E", *x.shape[1:]), True), 3),
    )
    indices = spread(s, dst, scores) if s.chance(0.6) else None
    floor = start(s, x, scores, s.choice(0, -3))
    if s.chance(0.4):
        low = s.filled(-3, x.dtype, scores.shape, s.shape_of(scores))
        floor = scatter(s, floor, dst, low, s.choice("none", "min"), indices)
    peaks = gathered(s, scatter(s, floor, dst, scores, "max", indices), dst)
    e = s.like(scores, "Exp", s.like(scores, "Sub", scores, peaks), bound=1, exact=False)
    total = scatter(s, start(s, x, e), dst, e, "add", indices)
    if s.chance(0.5):
        total = s.like(total, "Add", total, s.constant(2.0**-10, x.dtype))
    weights = s.keep(s.like(e, "Div", e, gathered(s, total, dst), bound=2))
    if s.chance(0.2):
        s.keep(s.choice(e, total))
    if s.chance(0.5):
        values = gathered(s, x, edge_index(s, x.shape[0], ["E"]))
        m = s.like(e, "Mul", weights, values, bound=2 * values.bound)
        s.keep(scatter(s, start(s, x, m), dst, m, "add", indices))


def edge_scores(s):
    x = node_table(s)
    a, b = (gathered(s, x, edge_index(s, x.shape[0], ["E"])) for _ in range(2))
    y = s.like(a, "Mul", a, b, bound=x.bound**2)
    if len(y.shape) > 1 and y.dtype in FLOATS:
        y = s.with_axes("ReduceSum", s.bounded(y), y.shape[:-1], [-1], keepdims=0)
        y = replace(y, bound=y.bound * MAX_SIZE)
    s.keep(y)


def element_scatter(s):
    """A full-size index, along any axis, also of bools."""
    x = s.data(shape=s.choice(("N", 4), ("N", 2, 3), (3,)), exact=True)
    axis, reduction = int(s.random.integers(len(x.shape))), s.choice(*reductions(s))
    shape = (*x.shape[:axis], "E", *x.shape[axis + 1 :])
    updates = s.data(x.dtype, shape, exact=True)
    if reduction == "none":
        updates = s.filled(1, x.dtype, shape, s.shape_of(updates))
    if s.chance(0.5):
        indices = s.input(s.choice(I64, I32), shape, below=x.shape[axis])
    else:
        single = s.input(I64, tuple(n if n == "E" else 1 for n in shape), below=x.shape[axis])
        indices = s.view("Expand", single, shape, s.shape_of(updates))
    if reduction in ("max", "min") and s.chance(0.3):
        x, updates = s.cast(x, BOOL), s.cast(updates, BOOL)
    settings = {"reduction": reduction} if reduction != "none" else {}
    bound = x.bound + MAX_SIZE * updates.bound
    s.keep(s.like(x, "ScatterElements", x, indices, updates, axis=axis, bound=bound, **settings))


def scatter_by_tuples(s):
    if s.opset >= 16:
        x = s.data(shape=("N", "N", 4), exact=True)
        pairs, updates = s.input(I64, ("E", 2), below="N"), s.data(x.dtype, ("E", 4), exact=True)
        bound = x.bound + MAX_SIZE * updates.bound
        reduction = s.choice(*reductions(s))
        s.keep(s.like(x, "ScatterND", x, pairs, updates, reduction=reduction, bound=bound))


def masked_columns(s):
    """`x[:, mask]`, as the dynamo exporter writes it."""
    x = s.data(shape=(2, "E"))
    keep = (
        s.input(BOOL, ("E",))
        if s.chance(0.5)
        else arithmetic.comparison(s, s.data(F32, ("E",), True))
    )
    found = s.op("NonZero", [keep], I64, (1, "?"))
    index = s.view("Transpose", found, ("?", 1))
    rows = s.view("GatherND", s.view("Transpose", x, ("E", 2)), ("?", 2), index)
    s.keep(rows if s.chance(0.3) else s.view("Transpose", rows, (2, "?")))


def assigned_columns(s):
    """`x[:, index] = columns`, as each exporter writes it. Columns that meet are equal."""
    x = s.data(shape=(3, "N"))
    index = edge_index(s, "N", ["E"], [I64])
    columns = s.view("Gather", s.data(x.dtype, x.shape), (3, "E"), index, axis=1)
    settings = {"bound": max(x.bound, columns.bound), "exact": x.exact and columns.exact}
    if s.chance(0.5):
        rows = s.view("Transpose", x, ("N", 3))
        if s.chance(0.5):
            rows = s.filled(1, x.dtype, rows.shape, s.sizes((x, 1), 3))
        updates = s.view("Transpose", columns, ("E", 3))
        y = s.like(rows, "ScatterND", rows, column(s, index, 2), updates, **settings)
        s.keep(s.view("Transpose", y, x.shape))
        return
    lines, sizes = (
        s.constant(s.choice([[0], [1], [2]], [[0], [1], [2]], [[2], [0], [1]])),
        s.sizes(3, (index, 0)),
    )
    spread = (s.view("Expand", each, (3, "E"), sizes) for each in (lines, index))
    pieces = [s.with_axes("Unsqueeze", each, (3, "E", 1), [2]) for each in spread]
    pairs = s.op("Concat", pieces, I64, (3, "E", 2), axis=-1)
    s.keep(s.like(x, "ScatterND", x, pairs, columns, **settings))


def gather_along_an_axis(s):
    x = s.data(shape=s.choice(("N", "C"), ("N", 2, 3), ("C", "N")))
    axis = int(s.random.integers(len(x.shape)))
    length = s.choice("E", "L")
    sizes = tuple(length if k == axis else 1 for k in range(len(x.shape)))
    # An index for rows that are empty may be anything.
    single = s.input(I64, sizes, below=x.shape[axis])
    shape = tuple(length if k == axis else n for k, n in enumerate(x.shape))
    target = s.sizes(*[1 if k == axis else (x, k) for k in range(len(shape))])
    indices = s.view("Expand", single, shape, target)
    s.keep(s.view("GatherElements", x, shape, indices, axis=axis))


def constant_rows(s):
    if s.opset >= 16:
        data = s.data(shape=(3, 2))
        updates = s.data(data.dtype, (4, 2))
        indices = s.constant(np.repeat(s.random.integers(-3, 3, (4, 1)), 2, axis=1))
        bound = data.bound + 4 * updates.bound
        s.keep(
            s.like(data, "ScatterElements", data, indices, updates, reduction="add", bound=bound)
        )
