"""Tensor products that list their terms, and gathered products that tracing flattens."""

from random_graphs import rows, scatters
from random_graphs.builder import F32, I64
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


def entries(s, count, length):
    return s.random.integers(-length if s.chance(0.2) else 0, length, count)


def to_front(axis):
    order = [axis, *(k for k in range(3) if k != axis)]
    return order, [order.index(k) for k in range(3)]


def listed(s, x, axis, count):
    places, shape = entries(s, count, x.shape[axis]), rows.with_size(x.shape, axis, count)
    if s.chance(0.5):
        return s.view("Gather", x, shape, s.constant(places), axis=axis)
    there, back = to_front(axis)
    turned = transposed(s, x, *there)
    found = s.view("GatherND", turned, (count, *turned.shape[1:]), s.constant(places[:, None]))
    return transposed(s, found, *back)


def added_up(s, terms, axis, length):
    count, shape = terms.shape[axis], rows.with_size(terms.shape, axis, length)
    start = s.filled(s.choice(0, 0, 0, 1), terms.dtype, shape, s.sizes((terms, 0), *shape[1:]))
    places, bound = entries(s, count, length), 1 + count * terms.bound
    settings = {"bound": bound, "reduction": "add"}
    if s.chance(0.5):
        line = s.constant(places.reshape(rows.with_size((1, 1, 1), axis, count)))
        index = s.view("Expand", line, terms.shape, s.shape_of(terms))
        return s.like(start, "ScatterElements", start, index, terms, axis=axis, **settings)
    there, back = to_front(axis)
    data, updates = (transposed(s, x, *there) for x in (start, terms))
    total = s.like(data, "ScatterND", data, s.constant(places[:, None]), updates, **settings)
    return transposed(s, total, *back)


def grid(s, count, length):
    """The dynamo exporter's indices for `x[rows[:, None], entries[None, :]]`."""
    column = scatters.column(s, s.input(I64, ("E",), below="N"), 2)
    line, shape = s.constant(entries(s, count, length)[None]), ("E", count)
    if s.chance(0.5):
        sizes = s.shape_of(s.op("Max", [column, line], I64, shape))
    else:
        sizes = s.op("Max", [s.shape_of(column), [1, count]], I64, (2,))
    spread = (s.view("Expand", x, shape, sizes) for x in (column, line))
    parts = [s.with_axes("Unsqueeze", x, (*shape, 1), [-1]) for x in spread]
    return s.op("Concat", parts, I64, (*shape, 2), axis=-1)


def listed_product(s):
    if s.opset < 16:
        return
    dtype, axis = s.data(types=WIDE).dtype, s.choice(1, 1, 2)
    count, lanes = s.choice(2, 7, 16, 21, 130), s.choice(16, 20)

    def row(length, width):
        return (length, width) if axis == 1 else (width, length)

    x, ends = operand(s, dtype, "N", *row(4, lanes)), both_ends(s, dtype, *row(3, lanes))
    if axis == 1 and s.chance(0.5):
        terms = s.view("GatherND", x, ("E", count, lanes), grid(s, count, 4))
    else:
        terms = listed(s, rows.gather(s, x), axis, count)
    others = (s.choice(*ends), operand(s, dtype, "E", *row(5, 1)))
    for factor in others[s.choice(0, 0, 1) :]:
        terms = binary(s, "Mul", terms, listed(s, factor, axis, count))
    terms = binary(s, "Mul", terms, operand(s, dtype, 1, *row(count, 1)))
    s.keep(binary(s, "Sub", *ends))
    if s.chance(0.15):
        s.keep(terms)
    if s.chance(0.5):
        s.keep(added_up(s, summed(s, terms, 3 - axis), axis, 5))
    if axis == 1 and s.chance(0.4):
        bound = x.bound + 6 * count * terms.bound
        s.keep(s.like(x, "ScatterND", x, grid(s, count, 4), terms, bound=bound, reduction="add"))
    elif s.chance(0.5):
        s.keep(added_up(s, terms, axis, s.choice(1, 4, 9)))
    else:
        s.keep(
            rows.scattered(
                s, x, added_up(s, terms, axis, 4), scatters.edge_index(s, "N", ["E"]), "add"
            )
        )


def flattened_product(s):
    """Each of an edge's three lines meets one matrix, after a gather or before a scatter."""

    def product(x):
        flat = times_matrix(s, reshaped(s, x, 96, rows="?"), 96, 0.05)
        return reshaped(s, flat, 3, 96, rows="E")

    first, second = both_ends(s, F32, 3, 96)
    m = s.keep(s.bounded(binary(s, "Mul", product(first), second)))
    if s.opset >= 16 and s.chance(0.7):
        index = scatters.edge_index(s, "N", ["E"])
        s.keep(rows.scattered(s, operand(s, F32, "N", 3, 96), product(m), index, "add"))
