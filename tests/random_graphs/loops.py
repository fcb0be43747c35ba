"""Loops with independent iterations, loops that update a state, and loops with a condition."""

from dataclasses import replace

from random_graphs import arithmetic
from random_graphs.builder import BOOL, FLOATS, I64, MAX_SIZE, Tensor

ROWS = ((4,), (4,), ("C",), (2, 3), ())


class Body:
    def __init__(self, s):
        self.outer, self.scope = s, s.inner()
        self.counter, self.going = (
            Tensor(s.model.name(), I64, (), 6),
            Tensor(s.model.name(), BOOL, ()),
        )
        self.initial, self.current = [], []

    def state(self, initial):
        self.initial.append(initial)
        self.current.append(replace(initial, name=self.outer.model.name()))
        return self.current[-1]

    def row(self, tensor):
        scope, shape = self.scope, tensor.shape[1:]
        if scope.chance(0.7):
            return scope.view("Gather", tensor, shape, self.counter)
        start = scope.with_axes("Unsqueeze", self.counter, (1,), [0])
        end = scope.like(start, "Add", start, [1])
        window = scope.view("Slice", tensor, (1, *shape), start, end, [0])
        return scope.with_axes("Squeeze", window, shape, [0])

    def close(self, count, states, items=(), condition=None, first=None):
        s = self.outer
        results = [condition or self.going, *states, *items]
        graph = self.scope.graph([self.counter, self.going, *self.current], results)
        finals = [replace(each, name=s.model.name()) for each in states]
        finals += (
            replace(
                x,
                name=s.model.name(),
                shape=("?", *("?" if isinstance(n, str) else n for n in x.shape)),
            )
            for x in items
        )
        s.node("Loop", [count, first or s.constant(True, BOOL), *self.initial], finals, body=graph)
        return finals


def length_of(s, tensor):
    return s.view("Gather", s.shape_of(tensor), (), s.constant(0))


def independent(s):
    x, body = s.data(shape=("N", *s.choice(*ROWS))), Body(s)
    item = s.choice(arithmetic.chain, arithmetic.chain, arithmetic.heavy)(body.scope, body.row(x))
    if s.chance(0.5):
        s.keep(*body.close(length_of(s, x), [], [item]))
        return
    scope, out = body.scope, body.state(s.data(x.dtype, x.shape))
    at = scope.view("Reshape", body.counter, (1,), [1])
    written = scope.op("ScatterND", [out, at, item], x.dtype, x.shape, max(out.bound, item.bound))
    s.keep(*body.close(length_of(s, x), [written]))


def updates(s):
    row = s.choice(*ROWS)
    x, body = s.data(shape=("E", *row), exact=True), Body(s)
    scope, op = body.scope, s.choice("Add", "Add", "Sub", "Max", None)
    term = scope.bounded(body.row(x), 3)
    if op == "Max" and s.opset < 12:
        return
    if op and s.chance(0.3):
        total = body.state(s.data(x.dtype, row, exact=True))
        after = scope.like(total, op, total, term)
    else:
        total = body.state(s.data(x.dtype, ("N", *row), exact=True))
        index = body.row(s.input(I64, ("E",), below="N"))
        if op:
            term = scope.like(term, op, scope.view("Gather", total, row, index), term)
        after = scope.like(total, "ScatterND", total, scope.view("Reshape", index, (1,), [1]), term)
    s.keep(*body.close(length_of(s, x), [replace(after, bound=total.bound + 3 * MAX_SIZE + 16)]))


def stepped(body, state):
    """The next state, with work that is the same in every iteration."""
    scope = body.scope
    invariant = scope.bounded(arithmetic.chain(scope, body.initial[0]))
    mixed = scope.like(state, "Sub", invariant, state, bound=64, exact=invariant.exact)
    return scope.bounded(mixed, 0)


def solver(s):
    """`while k < n and test`, as exporters write it."""
    x, body = s.data(exact=True), Body(s)
    scope, state = body.scope, body.state(x)
    after = stepped(body, state)
    count = body.state(s.constant(0))
    counted = scope.like(count, "Add", count, scope.constant(1), bound=4)
    limit = s.constant(s.choice(1, 3)) if s.chance(0.5) else s.input(I64, (), below="trips")
    again = scope.op("Less", [counted, limit], BOOL, ())
    if after.exact and x.dtype in FLOATS and s.chance(0.7):
        total = scope.op("ReduceSum", [after], x.dtype, (), keepdims=0)
        test = scope.op("Less", [total, scope.constant(2, x.dtype)], BOOL, ())
        again = scope.op("And", [again, test], BOOL, ())
    first = s.op("Less", [body.initial[1], limit], BOOL, ()) if s.chance(0.5) else None
    after = replace(after, bound=max(after.bound, x.bound))
    finals = body.close(s.constant(2**63 - 1), [after, counted], condition=again, first=first)
    s.made += finals[: s.choice(1, 2)]


def recorded(s):
    """A recurrence that writes each of its states into a row of another."""
    x, body = s.data(shape=s.choice(*ROWS)), Body(s)
    scope, state = body.scope, body.state(x)
    after = stepped(body, state)
    after = replace(after, bound=max(after.bound, x.bound), exact=after.exact and x.exact)
    history = body.state(s.data(x.dtype, ("N", *x.shape)))
    at = scope.view("Reshape", body.counter, (1,), [1])
    written = scope.like(history, "ScatterND", history, at, after)
    s.made += body.close(length_of(s, body.initial[1]), [after, written])


def reread(s):
    """A recurrence that reads its earlier states back from the rows that it writes."""
    x, body = s.bounded(s.data(shape=("N", *s.choice(*ROWS)), exact=True), 3), Body(s)
    scope, history = body.scope, body.state(x)
    skipped, step = s.choice(0, 1, 2), s.choice(1, -1)
    count = s.op("Sub", [length_of(s, x), s.constant(skipped)], I64, ())
    if step > 0:
        position = scope.op("Add", [body.counter, scope.constant(skipped)], I64, ())
    else:
        position = scope.op(
            "Sub", [s.like(count, "Sub", count, s.constant(1)), body.counter], I64, ()
        )

    def row(lag):
        index = scope.like(position, "Sub", position, scope.constant(lag * step))
        return scope.view("Gather", history, x.shape[1:], index)

    old, other = row(s.choice(1, max(skipped, 1))), row(s.choice(0, 1))
    new = scope.bounded(scope.like(old, "Sub", other, old, bound=6), 3)
    at = scope.view("Reshape", position, (1,), [1])
    s.keep(*body.close(count, [scope.like(history, "ScatterND", history, at, new)]))
