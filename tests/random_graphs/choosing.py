"""Patterns that sample images, and that select among all pairs of points."""

from dataclasses import replace

from random_graphs.builder import BOOL, F32, I64, broadcast


def operand(s, *shape):
    return s.bounded(s.data(F32, shape, exact=True), 3)


def summed(s, op, tensor, axis, keeps):
    shape = (*tensor.shape[:axis], *[1] * keeps, *tensor.shape[axis + 1 :])
    since = 13 if op == "ReduceSum" else 18
    total = s.with_axes(op, tensor, shape, [axis], since, keepdims=keeps)
    return replace(total, bound=tensor.bound**2 * 16)


def sample(s, batch, channels, points):
    """Its coordinates are quarters, so that the weights are exact."""
    height, width = s.choice(("C", 3), (4, 2), (1, 5))
    if s.chance(0.4):
        pixels = operand(s, batch, height, width, channels)
        image = s.view("Transpose", pixels, (batch, channels, height, width), perm=[0, 3, 1, 2])
    else:
        image = operand(s, batch, channels, height, width)
    whole = operand(s, batch, *points, 2)
    grid = s.like(whole, "Mul", whole, s.constant(s.choice(0.25, 0.5), F32))
    settings = {
        "mode": s.choice("linear" if s.opset >= 20 else "bilinear", "nearest"),
        "padding_mode": s.choice("zeros", "border", "reflection"),
        "align_corners": s.choice(0, 1),
    }
    shape = (batch, channels, *points)
    return s.op("GridSample", [image, grid], F32, shape, 3, False, **settings)


def samples(s):
    if s.opset < 16:
        return
    batch, channels = s.choice("L", "L", 1, 2), s.choice(1, 1, 3, 20)
    points = s.choice(("N", 4), ("N", "E"), (1, "N"), (3, 2), (40, 16))
    x = sample(s, batch, channels, points)
    for _ in range(s.choice(0, 1, 2, 3)):
        kind, last = s.random.integers(5), len(x.shape) - 1
        if s.chance(0.2):
            s.keep(x)
        if kind == 0 and x.shape[2:] == points:
            x = s.like(x, "Add", x, sample(s, batch, channels, points), bound=x.bound + 3)
        elif kind == 1 and x.shape[2:] == points and isinstance(points[1], int):
            pieces = [x, sample(s, batch, channels, points)]
            x = s.op("Concat", pieces, F32, (*x.shape[:3], 2 * points[1]), axis=-1)
        elif kind == 2 and last > 1:
            x = summed(s, s.choice("ReduceSum", "ReduceSum", "ReduceMax"), x, last, s.choice(0, 1))
        elif kind == 3:
            x = s.with_axes("Unsqueeze", x, (*x.shape[:last], 1, x.shape[last]), [last])
        else:
            other = s.bounded(s.partner(x, exact=True), 3)
            x = s.like(x, "Mul", x, other, bound=3 * x.bound)
    if len(x.shape) > 2 and s.chance(0.2):
        x = summed(s, "ReduceSum", x, 1, s.choice(0, 1))
    s.keep(x)


def scores(s, batch, rows, columns):
    depth = s.choice(1, 3, 3, 12)
    if s.chance(0.5):
        depth = s.choice(depth, depth, 40)
        left, points = operand(s, *batch, rows, depth), operand(s, *batch, columns, depth)
        order = [*range(len(batch)), len(batch) + 1, len(batch)]
        right = s.view("Transpose", points, (*batch, depth, columns), perm=order)
        return s.op("MatMul", [left, right], F32, (*batch, rows, columns), 9 * depth)
    a, b = operand(s, *batch, rows, 1, depth), operand(s, *batch, 1, columns, depth)
    pairs = s.op("Sub", [a, b], F32, broadcast(a.shape, b.shape), 6)
    last = len(pairs.shape) - 1
    if s.chance(0.5):
        return summed(s, s.choice("ReduceSumSquare", "ReduceL1"), pairs, last, 0)
    return summed(s, "ReduceSum", s.like(pairs, "Mul", pairs, pairs), last, 0)


def selection(s):
    batch = s.choice((), (), ("L",), (2, "L"))
    keeps_best = s.chance(0.6)
    rows, columns = s.choice("N", "N", 3, 70), s.choice(17, 150, *["E"] * (not keeps_best))
    x = scores(s, batch, rows, columns)
    for _ in range(s.choice(0, 1, 2)):
        if s.chance(0.15):
            s.keep(x)
        other = s.bounded(s.partner(x, exact=True), 3)
        x = s.like(x, s.choice("Sub", "Max", "Add"), x, other, bound=x.bound + 3)
    if s.opset >= 14 and s.chance(0.2):
        x = s.like(x, "Trilu", x, s.constant(s.choice(-1, 0, 2)), upper=s.choice(0, 1))
    if not keeps_best:
        near = s.op("Less", [x, s.constant(s.choice(0, 4), F32)], BOOL, x.shape, 1)
        s.keep(s.op("NonZero", [near], I64, (len(x.shape), f"?{near.name}"), 150))
        return
    k = s.choice(1, 5, 17, columns)
    values = replace(x, name=s.model.name(), shape=(*x.shape[:-1], k))
    indices = replace(values, name=s.model.name(), dtype=I64, bound=columns)
    s.node("TopK", [x, [k]], [values, indices], largest=s.choice(0, 1))
    for result in s.choice([values], [indices], [values, indices]):
        if k > 5 and s.chance(0.6):
            result = s.view("Slice", result, (*x.shape[:-1], 4), [1], [5], [-1])
        s.keep(result)
