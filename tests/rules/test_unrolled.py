"""Recurrences whose body an exporter has copied, within a loop or in place of one."""

import pytest
from harness import (
    all_nodes,
    assert_all_same,
    floats,
    parse,
    programs,
    reasons,
    run_kernels,
    standard_ops,
    stock,
)
from loop_models import check_scan

import ortweld

ONLY = {"only": ["scan"]}


def eight_copies(step, record, start, after):
    """In a step, # is its number and @ the number before. It reads and writes at `j#`."""
    step = f"j# = Add(base, at@)  x# = Gather(x, j#)  m# = Mul(h@, x#)  h# = Sub(x#, m#)  {step}"
    steps = (step.replace("#", str(k + 1)).replace("@", str(k)) for k in range(8))
    entries = "".join(f", int64 at{k} = {{{k}}}" for k in range(9))
    return parse(f"""(float[24,5] x, float[5] h) => (float[24,5] y)
        <bool yes = {{1}}, int64[2] axes = {{0, 1}}, int64[2] row = {{1, 5}}{entries}> {{
        start = {start}
        last, all = Loop(at3, yes, h, start) <body = b (int64 i, bool c, float[5] h0, {record} r0)
            => (bool c2, float[5] h8, {record} r8) {{
            c2 = Identity(c)  base = Mul(i, at8)  {" ".join(steps)} }}>
        y = {after} }}""")


WRITES = "p# = Unsqueeze(j#, axes)  u# = Reshape(h#, row)  r# = ScatterND(r@, p#, u#)"
RECORDS = [
    (WRITES, "float[24,5]", "Neg(x)", "Identity(all)"),
    (
        "z# = Range(at0, at5, at1)  f# = Cast<to = 1>(z#)  v# = Add(h#, f#)  "
        + WRITES.replace("(h#", "(v#"),
        "float[24,5]",
        "Neg(x)",
        "Identity(all)",
    ),
    (
        "r# = SequenceInsert(r@, h#)",
        "seq(float[5])",
        "SequenceEmpty()",
        "ConcatFromSequence<axis = 0, new_axis = 1>(all)",
    ),
]


@pytest.mark.parametrize("record", RECORDS)
def test_a_loop_that_torchscript_made_eight_copies_of(provider, record):
    welded = check_scan(
        eight_copies(*record), {"x": floats(24, 5), "h": floats(5)}, provider, only=()
    )
    assert sum(text.count(" = sub ") for text in programs(welded)) == 1


@pytest.mark.parametrize(
    ("result", "position", "other"),
    [("m4", 0, "h2"), ("j6", 1, "at4"), ("u8", 0, "h7"), ("m1", 1, "h")],
)
def test_copies_that_differ_all_stay(provider, result, position, other):
    model = eight_copies(*RECORDS[0])
    (node,) = (node for node in all_nodes(model.graph) if node.output[0] == result)
    node.input[position] = other
    feed = {"x": floats(24, 5), "h": floats(5)}
    assert_all_same(
        run_kernels(ortweld.rewrite(model, provider).model, feed, provider), stock(model, feed)
    )


def unrolled(step, inputs, outputs, before="", after="", order=range(10)):
    """In a step, # is its number, @ the number before, and $ the entry that it reads."""
    steps = (
        step.replace("#", str(k + 1)).replace("@", str(k)).replace("$", f"at{entry}")
        for k, entry in enumerate(order)
    )
    entries = "".join(f", int64 at{k} = {{{k}}}" for k in range(12))
    return parse(f"""({inputs}) => ({outputs}) <int64[1] one = {{1}}{entries}> {{
        {before} {" ".join(steps)} {after} }}""")


def joined(name, numbers=range(1, 11), axis=1):
    return f"Concat<axis = {axis}>({', '.join(f'{name}{k}' for k in numbers)})"


def check_unrolled(model, feed, provider, kernels=1):
    welded = check_scan(model, feed, provider, 1e-5)
    assert len(programs(welded)) == kernels
    assert len(welded.graph.node) < len(model.graph.node) / 3
    return welded


def test_mamba_stores_nothing_for_each_step_and_state(provider):
    step = """a# = Gather<axis = 1>(decay, $)  b# = Gather<axis = 1>(push, $)  m# = Mul(a#, h@)
              h# = Add(m#, b#)  c# = Gather(c, $)  y# = MatMul(h#, c#)"""
    before = "e = Mul(delta, a)  decay = Exp(e)  push = Mul(delta, b)"
    inputs = (
        "float[D,10,1] delta, float[D,1,16] a, float[10,16] b, float[10,16,1] c, float[D,16] h0"
    )
    model = unrolled(step, inputs, "float[D,10] y, float[D,16] h10", before, f"y = {joined('y')}")
    # ONNX Runtime 1.20 merges the Gathers, and fails unless their names tell the results apart.
    for node in model.graph.node:
        node.name = node.output[0]
    shapes = {
        "delta": (70, 10, 1),
        "a": (70, 1, 16),
        "b": (10, 16),
        "c": (10, 16, 1),
        "h0": (70, 16),
    }
    feed = {name: floats(*shape) / 4 for name, shape in shapes.items()}
    assert standard_ops(check_unrolled(model, feed, provider)) == {}


CELL = """x# = Gather<axis = 1>(x, $)  g# = MatMul(h@, w)  s# = Add(g#, x#)  h# = Tanh(s#)
          u# = Unsqueeze(h#, one)"""
CELL_INPUTS = "float[B,12,8] x, float[8,8] w, float[B,8] h0"
CELL_FEED = {"x": floats(3, 12, 8), "w": floats(8, 8) / 4, "h0": floats(3, 8, seed=1)}


@pytest.mark.parametrize("order", [range(10), range(2, 12), range(11, 1, -1)])
@pytest.mark.parametrize("kept", [range(1, 11), range(10, 0, -1)])
def test_an_unrolled_cell(provider, order, kept):
    after = f"y = {joined('u', kept)}  z = Neg(h10)"
    model = unrolled(CELL, CELL_INPUTS, "float[B,10,8] y, float[B,8] z", after=after, order=order)
    check_unrolled(model, CELL_FEED, provider)


def test_an_unrolled_cell_that_gives_only_its_last_state(provider):
    model = unrolled(CELL, CELL_INPUTS, "float[B,8] z", after="z = MatMul(h10, w)")
    check_unrolled(model, CELL_FEED, provider)


def test_a_first_iteration_that_differs_stays(provider):
    before = "first = Gather<axis = 1>(x, at0)  h0 = Tanh(first)  u0 = Unsqueeze(h0, one)"
    inputs, after = "float[B,12,8] x, float[8,8] w", f"y = {joined('u', range(12))}"
    model = unrolled(CELL, inputs, "float[B,12,8] y", before, after, range(1, 12))
    check_unrolled(model, {"x": CELL_FEED["x"], "w": CELL_FEED["w"]}, provider)


def test_two_states_with_like_updates(provider):
    step = """x# = Gather<axis = 1>(x, $)  p# = Mul(x#, h@)  q# = Mul(x#, g@)  h# = Add(q#, x#)
              g# = Sub(p#, x#)"""
    inputs = "float[3,12,8] x, float[3,8] h0, float[3,8] g0"
    model = unrolled(step, inputs, "float[3,8] h10, float[3,8] g10")
    check_unrolled(
        model, {"x": floats(3, 12, 8), "h0": floats(3, 8), "g0": -floats(3, 8)}, provider
    )


def test_an_iteration_that_differs_ends_the_recurrence(provider):
    model = unrolled(
        CELL,
        CELL_INPUTS,
        "float[B,12,8] y",
        after=f"y = {joined('u', range(1, 13))}",
        order=range(12),
    )
    (odd,) = (node for node in model.graph.node if node.output[0] == "s11")
    odd.op_type = "Sub"
    check_scan(model, CELL_FEED, provider, 1e-5)


@pytest.mark.parametrize("name", ["float", "int64"])
def test_constants_that_differ_between_iterations(provider, name):
    step = """x# = Gather(x, $)  k# = Gather(table, $)  s# = Add(k#, k#)  f# = Cast<to = 1>(s#)
              m# = Mul(x#, h@)  h# = Add(m#, f#)"""
    before = f"table = Constant<value = {name}[10] {{3, 1, 4, 1, 5, 9, 2, 6, 5, 3}}>()"
    model = unrolled(step, "float[10,8] x, float[8] h0", "float[8] h10", before)
    feed = {"x": floats(10, 8), "h0": floats(8)}
    result = ortweld.rewrite(model, provider, **ONLY)
    assert result.report.changed == (name == "float")
    assert_all_same(run_kernels(result.model, feed, provider), stock(model, feed))


def test_a_reader_of_one_iteration_keeps_the_nodes():
    model = unrolled(CELL, CELL_INPUTS, "float[B,8] z", after="z = Add(h10, h7)")
    assert not ortweld.rewrite(model, **ONLY).report.changed
    assert "read single iterations" in reasons(model, **ONLY)
