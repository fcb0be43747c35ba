"""Patterns that hold other patterns: If, Loop, Scan, SequenceMap and local functions."""

from dataclasses import replace

from onnx import helper

from random_graphs import arithmetic
from random_graphs.builder import BF16, BOOL, F32, I64, Tensor

MAX_DEPTH = 2


def fill(s, steps):
    """Runs a few patterns of any kind in the scope."""
    for _ in range(s.choice(0, 0, 1, 2) if s.depth <= MAX_DEPTH else 0):
        steps(s)


def result_like(s, x):
    """A tensor of x's type and shape, from what the scope has made if possible."""
    own = [t for t in s.made if (t.dtype, t.shape) == (x.dtype, x.shape) and t.below is None]
    start = s.bounded(own[-1]) if own else s.data(x.dtype, x.shape) if s.chance(0.3) else x
    return s.choice(arithmetic.chain, arithmetic.chain, arithmetic.heavy)(s, start)


def merged(s, tensors, shape=None):
    bound, exact = max(t.bound for t in tensors), all(t.exact for t in tensors)
    return Tensor(s.model.name(), tensors[0].dtype, shape or tensors[0].shape, bound, exact)


def light_branch(s):
    """Both sides are arithmetic on one tensor, so an If on a device can become a Where."""
    x, bodies, results = s.data(), {}, []
    for name in ("then_branch", "else_branch"):
        inner = s.inner()
        y = arithmetic.unary(inner, inner.bounded(x))
        if y.dtype == F32 and y.shape and inner.chance(0.5):  # which keeps the If from fusing
            y = inner.like(y, "Softmax", y, axis=0, bound=max(y.bound, 1), exact=False)
        results.append(y)
        bodies[name] = inner.graph([], results[-1:])
    output = merged(s, results)
    s.node("If", [arithmetic.flag(s)], [output], **bodies)
    s.keep(output)


def branch(s, steps):
    likes = [s.data() for _ in range(s.choice(1, 1, 1, 2, 3))]
    gives_bool, differs = s.chance(0.1), s.chance(0.1)
    bodies, results = {}, []
    for name in ("then_branch", "else_branch"):
        inner = s.inner()
        fill(inner, steps)
        outputs = [result_like(inner, x) for x in likes]
        if gives_bool:
            like = replace(likes[0], exact=True)
            outputs[0] = arithmetic.comparison(inner, inner.data(like.dtype, like.shape, True))
        if differs and outputs[-1].shape:
            outputs[-1] = inner.view(
                "Concat",
                outputs[-1],
                ("?", *likes[-1].shape[1:]),
                *outputs[-1:] * inner.choice(0, 1),
                axis=0,
            )
        bodies[name] = inner.graph([], outputs)
        results.append(outputs)
    outputs = [merged(s, pair) for pair in zip(*results, strict=True)]
    s.node("If", [arithmetic.flag(s)], outputs, **bodies)
    for tensor in outputs:
        if tensor is outputs[0] or s.chance(0.7):
            s.keep(tensor)


def formal(s, tensor, shape=None):
    """A body's input. Its magnitude and exactness are not known yet, so the worst is assumed."""
    return Tensor(s.model.name(), tensor.dtype, tensor.shape if shape is None else shape, 64, False)


def loop(s, steps):
    x, inner = s.data(), s.inner()
    grows = bool(x.shape) and s.chance(0.3)
    counter, going = Tensor(s.model.name(), I64, (), 3), Tensor(s.model.name(), BOOL, ())
    state = formal(s, x)
    if grows:
        # As an exporter would, the body declares the first iteration's shape.
        size = inner.op("Size", [state], I64, ())
        small = inner.op("Less", [size, inner.constant(5)], BOOL, ())
        piece = arithmetic.select(
            inner, small, arithmetic.heavy(inner, x), arithmetic.chain(inner, x)
        )
        after = inner.op("Concat", [state, piece], x.dtype, ("?", *x.shape[1:]), axis=0)
    else:
        inner.keep(state)
        fill(inner, steps)
        after = inner.bounded(result_like(inner, state), 0)
    outputs = [after, *[arithmetic.chain(inner, x)] * s.chance(0.3)]
    body = inner.graph([counter, going, state], [going, *outputs])
    finals = [merged(s, [after, x])]
    finals += (merged(s, [each], ("?", *each.shape)) for each in outputs[1:])
    trips = (
        s.constant(s.choice(1, 2, 3))
        if outputs[1:] or s.chance(0.5)
        else s.input(I64, (), below="trips")
    )
    s.node("Loop", [trips, s.constant(True, BOOL), x], finals, body=body)
    s.made += finals


def scan(s, steps):
    total = s.data(shape=s.choice((4,), ("N", 4), ("N",)))
    rows, inner = s.data(total.dtype, (3, *total.shape)), s.inner()
    state, row = formal(s, total), replace(rows, name=s.model.name(), shape=total.shape)
    inner.made += (state, row)
    fill(inner, steps)
    chosen = arithmetic.select(inner, arithmetic.mask(inner, row), result_like(inner, state), row)
    outputs = [inner.bounded(chosen, 0), arithmetic.chain(inner, row)]
    finals = [merged(s, outputs[:1]), merged(s, outputs[1:], rows.shape)]
    s.node(
        "Scan", [total, rows], finals, body=inner.graph([state, row], outputs), num_scan_inputs=1
    )
    s.made += finals


def sequence_map(s, steps):
    if s.opset < 17 or BF16 in s.model.types:
        return
    x, inner = s.data(F32, ("N", 4)), s.inner()
    items, mapped = (Tensor(s.model.name(), F32, ()) for _ in range(2))
    item = replace(x, name=s.model.name())
    result = arithmetic.select(
        inner, arithmetic.mask(inner, x), arithmetic.chain(inner, item), item
    )
    s.node("SequenceConstruct", [x, x], [items])
    s.node("SequenceMap", [items], [mapped], body=inner.graph([item], [result]))
    joined = s.op("ConcatFromSequence", [mapped], F32, ("?", 4), result.bound, result.exact, axis=0)
    s.keep(joined)


def free_names(nodes, defined):
    defined, free = set(defined), {}
    for node in nodes:
        names = list(node.input)
        for body in (each.g for each in node.attribute if each.HasField("g")):
            names += free_names(body.node, [value.name for value in body.input])
        free.update(dict.fromkeys(name for name in names if name and name not in defined))
        defined.update(node.output)
    return list(free)


def function(s, steps):
    inner = s.inner()
    steps(inner)
    results = [inner.like(t, "Identity", t) for t in inner.made[-2:] if t.below is None]
    if not results:
        return
    inputs, name = free_names(inner.nodes, []), f"F{len(s.model.functions)}"
    opsets = [
        helper.make_opsetid(*pair) for pair in (("", s.opset), ("local", 1), ("com.microsoft", 1))
    ]
    body = helper.make_function(
        "local", name, inputs, [t.name for t in results], inner.nodes, opsets
    )
    s.model.functions.append(body)
    for _ in range(s.choice(1, 1, 2)):
        outputs = [replace(tensor, name=s.model.name()) for tensor in results]
        s.nodes.append(helper.make_node(name, inputs, [t.name for t in outputs], domain="local"))
        s.made += outputs
