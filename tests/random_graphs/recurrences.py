"""Loops that can become one kernel, rolled and unrolled."""

from dataclasses import replace

from random_graphs.builder import BOOL, F32, FLOATS, I64, Tensor

LENGTH = 9


def draw_update(s, state):
    """A function of a scope, a state and an item. Its choices are made once, for all iterations."""
    width, is_float = state.shape[-1], state.dtype in FLOATS
    kinds = ["linear", "linear", "swap"] + ["cell"] * (state.dtype == F32 and width == 4)
    kind = s.choice(*kinds, *["peak"] * is_float)
    other = (
        s.data(state.dtype, (4, 4), exact=True) if kind == "cell" else s.partner(state, exact=True)
    )
    last = len(state.shape) - 1

    def update(t, h, x):
        if kind == "cell":
            h = t.like(h, "MatMul", h, t.bounded(other, 3), bound=36)
        elif kind == "peak":
            peak = t.with_axes("ReduceMax", h, (*h.shape[:-1], 1), [last], since=18)
            h = t.like(h, "Sub", peak, h, bound=6)
        elif kind == "swap" and width == 4:
            halves = [t.view("Slice", h, (*h.shape[:-1], 2), [k], [k + 2], [last]) for k in (2, 0)]
            h = t.like(h, "Concat", *halves, axis=last)
        else:
            h = t.like(h, "Mul", h, other, bound=3 * other.bound)
        return t.bounded(t.like(h, "Add", h, x, bound=h.bound + x.bound), 0)

    return update


def operands(s):
    shape = s.choice((4,), ("N", 4), ("N", 4), ("N", "C"), ("N", 2, 4))
    start = s.bounded(s.data(shape=shape, exact=True), 3)
    axis = int(s.random.integers(len(shape) + 1))
    return start, s.data(start.dtype, (*shape[:axis], LENGTH, *shape[axis:]), exact=True), axis


def formal(s, tensor):
    return replace(tensor, name=s.model.name(), bound=3)


def looped(s):
    (start, entries, axis), inner = operands(s), s.inner()
    update, state = draw_update(s, start), formal(s, start)
    # Stock's Scan divides by 0 on an empty tensor with other axes, and the reference lacks them.
    if axis == 0 and s.chance(0.7):
        item = replace(formal(s, start), bound=entries.bound)
        after = update(inner, state, item)
        body = inner.graph([state, item], [after, inner.like(after, "Neg", after)])
        results = [formal(s, start), replace(formal(s, start), shape=entries.shape)]
        s.node("Scan", [start, entries], results, body=body, num_scan_inputs=1)
        s.made += results
        return
    counter, going = Tensor(s.model.name(), I64, (), LENGTH), Tensor(s.model.name(), BOOL, ())
    index = counter
    if s.chance(0.4):
        index = inner.like(counter, "Sub", inner.constant(s.choice(-1, LENGTH - 1)), counter)
    after = update(inner, state, inner.view("Gather", entries, start.shape, index, axis=axis))
    is_fixed = s.chance(0.5)
    stacks = [inner.like(after, "Neg", after)] * is_fixed
    body = inner.graph([counter, going, state], [going, after, *stacks])
    results = [formal(s, start), *(replace(formal(s, x), shape=("?", *x.shape)) for x in stacks)]
    trips = s.constant(s.choice(1, 4, LENGTH)) if is_fixed else s.input(I64, (), below="trips")
    starts = s.constant(True, BOOL) if is_fixed or s.chance(0.6) else s.input(BOOL, ())
    s.node("Loop", [trips, starts, start], results, body=body)
    s.made += results


def unrolled(s):
    state, entries, axis = operands(s)
    update, states = draw_update(s, state), []
    for entry in range(s.choice(0, 0, 1), LENGTH)[:: s.choice(1, 1, -1)]:
        item = s.view("Gather", entries, state.shape, s.constant(entry), axis=axis)
        state = update(s, state, item)
        states.append(state)
    if s.chance(0.7):
        pieces = [s.with_axes("Unsqueeze", x, (1, *x.shape), [0]) for x in states]
        pieces += pieces[:1] * s.chance(0.2)
        s.keep(s.op("Concat", pieces, state.dtype, ("?", *state.shape), axis=0))
    s.keep(s.choice(state, state, state, states[4]))


def farthest_points(s):
    points, inner = s.bounded(s.data(F32, (7, 3), exact=True), 3), s.inner()
    counter, going = Tensor(s.model.name(), I64, (), 5), Tensor(s.model.name(), BOOL, ())
    near, far = Tensor(s.model.name(), F32, (7,), 108), Tensor(s.model.name(), I64, (), 7)
    offsets = inner.like(points, "Sub", points, inner.view("Gather", points, (3,), far))
    squares = inner.like(offsets, "Mul", offsets, offsets)
    nearer = inner.like(
        near, "Min", near, inner.with_axes("ReduceSum", squares, (7,), [1], keepdims=0)
    )
    best = inner.op("ArgMax", [nearer], I64, (), 7, keepdims=0)
    body = inner.graph([counter, going, near, far], [going, nearer, best, best])
    results = [replace(x, name=s.model.name()) for x in (near, far, replace(far, shape=(5,)))]
    starts = [s.constant([108] * 7, F32), s.constant(s.choice(0, 3, -1))]
    s.node("Loop", [s.constant(5), s.constant(True, BOOL), *starts], results, body=body)
    s.made += results
