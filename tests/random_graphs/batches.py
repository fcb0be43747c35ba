"""Patterns with axes before the rows: gathers and scatters in batches, and dense work on tokens."""

from dataclasses import replace

from random_graphs import arithmetic, scatters
from random_graphs.builder import FLOATS, I32, I64, MAX_SIZE, broadcast


def spread(s, batch, row, rows, like):
    """An index for `like`'s rows, with some of the batch's axes and stretched along others."""
    own = tuple(size if s.chance(0.5) else 1 for size in batch)
    shape = (*own, s.choice("E", "E", "K"), *[1] * len(row))
    index = s.input(s.choice(I64, I64, I32), shape, below=rows)
    whole = (*batch, "E", *row)
    if like.shape == whole and s.chance(0.5):
        return s.view("Expand", index, whole, s.shape_of(like))
    first = len(batch)
    sizes = [1 if size != 1 and s.chance(0.5) else (like, k) for k, size in enumerate(own)]
    sizes.append((like, first) if like.shape == whole else 1)
    sizes += [(like, first + 1 + k) for k in range(len(row))]
    length = "E" if like.shape == whole else shape[first]
    return s.view("Expand", index, (*batch, length, *row), s.sizes(*sizes))


def messages(s):
    batch = s.choice(("L",), ("L",), (2,), (1,), ("L", 2))
    row, axis = s.choice((4,), (4,), ("C",), (2, 3), (1,)), len(batch)
    x = s.data(shape=(*batch, "N", *row), exact=True)
    if s.chance(0.5):
        index = scatters.edge_index(s, "N", ["E"])
        m = s.view("Gather", x, (*batch, "E", *row), index, axis=s.choice(axis, -1 - len(row)))
    else:
        indices = spread(s, batch, row, "N", x)
        m = s.view("GatherElements", x, indices.shape, indices, axis=axis)
    for _ in range(s.choice(0, 1, 2)):
        m = s.bounded(m, 3)
        other = s.bounded(s.partner(m, exact=True), 3)
        m = s.op(s.choice("Mul", "Add"), [m, other], m.dtype, broadcast(m.shape, other.shape), 9)
    if s.opset < 16 or s.chance(0.25) or m.shape[axis] != "E":
        s.keep(m)
        return
    indices = spread(s, batch, row, "N", m)
    start = x if s.chance(0.3) else s.filled(0, x.dtype, x.shape, s.shape_of(x))
    if s.chance(0.2):
        fill = s.filled(-3, x.dtype, m.shape, s.shape_of(m))
        start = s.like(x, "ScatterElements", start, indices, fill, axis=axis)
    reduction, bound = s.choice(*scatters.reductions(s)), start.bound + m.bound * MAX_SIZE
    s.keep(
        s.like(x, "ScatterElements", start, indices, m, axis=axis, reduction=reduction, bound=bound)
    )


def tokens(s):
    """Arithmetic with broadcasts along any axis, and reductions and cuts of the last."""
    leading = s.choice(("L", "N"), ("L", "N"), ("L", 2, "N"), (2, "N"))
    x = s.data(shape=(*leading, s.choice(4, 12)), types=FLOATS, exact=True)
    for _ in range(s.choice(2, 3, 5)):
        x, kind, width = s.bounded(x, 3), s.random.integers(5), x.shape[-1]
        if kind == 0:
            op = s.choice("ReduceSum", "ReduceMax")
            since, last = 13 if op == "ReduceSum" else 18, [len(leading)]
            total = replace(s.with_axes(op, x, (*leading, 1), last, since), bound=3 * width)
            x = s.like(x, "Sub", x, total, bound=total.bound + 3) if s.chance(0.7) else total
        elif kind == 1 and width > 1:
            half = (*leading, width // 2)
            halves = [
                s.view("Slice", x, half, [k], [k + width // 2], [-1]) for k in (width // 2, 0)
            ]
            x = s.op("Concat", halves, x.dtype, (*leading, width // 2 * 2), axis=-1)
        elif kind == 2:
            x = arithmetic.unary(s, x)
        else:
            other = s.bounded(s.partner(x, exact=True), 3)
            x = s.like(x, s.choice("Mul", "Add"), x, other, bound=x.bound * other.bound + 3)
        if s.chance(0.2):
            s.keep(x)
    s.keep(x)
