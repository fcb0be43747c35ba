"""Loops, Scans and unrolled recurrences that become one kernel."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import (
    CapturedRun,
    all_nodes,
    assert_all_same,
    check_parity,
    floats,
    indices,
    parse,
    programs,
    reasons,
    run_kernels,
    standard_ops,
    stock,
    weld,
)

import ortweld

ONE_KERNEL = {"Compute": 1}
ONLY = {"only": ["scan"]}


def check(model, feed, provider, tolerance=0.0, **options):
    welded = check_parity(model, feed, provider, None, tolerance=tolerance, **ONLY | options)
    assert any(" = scan " in text for text in programs(welded))
    assert not {"Loop", "Scan"} & set(standard_ops(welded))
    return welded


def loop(body, inputs="float[T,B,8] x, float[B,8] h0", state="float[B,8]", more="", go="yes"):
    """The body gives `next` from `h`, and from `i`. Each `next` is kept."""
    dtype = state.split("[")[0]
    return parse(f"""({inputs}, int64 n) => ({state} y, {dtype}[?,?,?] all)
        <bool yes = {{1}}, int64 one = {{1}}, int64[1] last = {{-1}}{more}> {{
        y, all = Loop(n, {go}, h0) <body = b (int64 i, bool c, {state} h)
                => (bool c2, {state} next, {state} out) {{
            c2 = Identity(c)  {body}  out = Identity(next) }}> }}""")


LINEAR = "xi = Gather(x, i)  m = Mul(xi, h)  next = Add(m, xi)"


def feed_for(count, length=9, batch=3, width=8):
    return {
        "x": floats(length, batch, width),
        "h0": floats(batch, width, seed=1),
        "n": np.array(count),
    }


@pytest.mark.parametrize("count", [-1, 0, 1, 5, 9])
@pytest.mark.parametrize("batch", [0, 1, 3])
def test_a_linear_recurrence(provider, count, batch):
    check(loop(LINEAR), feed_for(count, batch=batch), provider)


@pytest.mark.parametrize("starts", [False, True])
def test_the_first_condition(provider, starts):
    model = loop(LINEAR, "float[T,B,8] x, float[B,8] h0, bool go", go="go")
    check(model, feed_for(4) | {"go": np.array(starts)}, provider)


def test_more_iterations_than_entries_fail(provider):
    welded = weld(loop(LINEAR), provider, ONE_KERNEL, **ONLY)
    with pytest.raises(Exception, match="index 9 "):
        run_kernels(welded, feed_for(10), provider)


def test_a_state_that_its_first_update_broadcasts(provider):
    check(loop(LINEAR), feed_for(4) | {"h0": floats(1, 8)}, provider)


@pytest.mark.parametrize(
    "index",
    ["j = Add(i, one)", "k = Add(i, one)  j = Sub(zero, k)", "k = Add(i, i)  j = Add(k, one)"],
)
def test_entries_from_either_end(provider, index):
    body = f"{index}  xi = Gather(x, j)  next = Sub(xi, h)"
    welded = check(loop(body, more=", int64 zero = {0}"), feed_for(4), provider)
    assert " = gather " not in programs(welded)[0]


@pytest.mark.parametrize(
    "body",
    [
        """xi = Gather(x, i)  p = Einsum<equation = "bi,bj->bji">(xi, h)
           q = Einsum<equation = "bji,ij->bi">(p, w)  next = Tanh(q)""",
        "t = Cast<to = 1>(i)  next = Add(h, t)",
        "xi = Gather(x, i)  s = Add(xi, h)  next = Softmax(s)",
        "xi = Gather(x, i)  s = Add(xi, h)  r = ReduceL2(s, last)  next = Div(s, r)",
        "xi = Gather(x, i)  a, b = Split<axis = 1, num_outputs = 2>(h)"
        "  s = Concat<axis = 1>(b, a)  next = Max(s, xi)",
        "xi = Gather(x, i)  g = Gemm<transB = 1>(h, w)  s = Add(g, xi)  next = Tanh(s)",
        "xi = Gather(x, i)  g = MatMul(h, w)  r = Sigmoid(g)  s = Mul(r, xi)  next = MatMul(s, w)",
    ],
)
def test_bodies(provider, body):
    model = loop(body, "float[T,B,8] x, float[B,8] h0, float[8,8] w")
    check(model, feed_for(9) | {"w": floats(8, 8) / 4}, provider, 1e-5)


@pytest.mark.parametrize("masked", [0, -np.inf, 200])
def test_a_log_sum_exp(provider, masked):
    """This is a CRF's forward pass. One sequence has scores that no exponential could hold."""
    body = """column = Unsqueeze(h, last)  scores = Add(column, w)  xi = Gather(x, i)
        total = ReduceLogSumExp<keepdims = 0>(scores, axes)  next = Add(total, xi)"""
    inputs = "float[T,B,8] x, float[B,8] h0, float[8,8] w"
    feed = feed_for(9) | {"w": floats(8, 8)}
    feed["h0"][1] += masked
    feed["h0"][2, :3] += masked
    check(loop(body, inputs, more=", int64[1] axes = {1}"), feed, provider, 1e-5)


def test_a_reduction_of_the_whole_state(provider):
    body = "p = MatMul(w, h)  r = ReduceL2(p)  next = Div(p, r)"
    model = loop(body, "float[40,1] h0, float[40,40] w", "float[40,1]")
    feed = {"h0": floats(40, 1), "w": abs(floats(40, 40)), "n": np.array(12)}
    check(model, feed, provider, 1e-5)


def test_linear_attention(provider):
    model = parse("""(float[T,B,2,16,1] k, float[T,B,2,1,32] v, float[T,B,2,1,16] q,
                      float[B,2,16,32] s0) => (float[B,2,16,32] s, float[T,B,2,1,32] y) {
        s, y = Scan(s0, k, v, q) <num_scan_inputs = 3, body = b (float[B,2,16,32] h,
                float[B,2,16,1] kt, float[B,2,1,32] vt, float[B,2,1,16] qt)
                => (float[B,2,16,32] next, float[B,2,1,32] out) {
            p = MatMul(kt, vt)  next = Add(h, p)  out = MatMul(qt, next) }> }""")
    shapes = {
        "k": (5, 3, 2, 16, 1),
        "v": (5, 3, 2, 1, 32),
        "q": (5, 3, 2, 1, 16),
        "s0": (3, 2, 16, 32),
    }
    check(model, {name: floats(*shape) for name, shape in shapes.items()}, provider, 1e-4)


@pytest.mark.parametrize("name", ["float16", "double", "int32"])
def test_other_types(provider, name):
    model = loop(LINEAR, f"{name}[T,B,8] x, {name}[B,8] h0", f"{name}[B,8]")
    feed = {k: x if k == "n" else x.astype(name) for k, x in feed_for(5).items()}
    check(model, feed, provider, 1e-2 * (name == "float16" and provider == "cuda"))


def test_bf16_is_rounded_after_each_node(provider):
    model = loop(LINEAR, "bfloat16[T,B,8] x, bfloat16[B,8] h0", "bfloat16[B,8]")
    feed = {k: x if k == "n" else x.astype(ml_dtypes.bfloat16) for k, x in feed_for(5).items()}
    h = feed["h0"]
    for x in feed["x"][:5]:
        h = x * h + x
    assert_all_same(run_kernels(weld(model, provider, ONE_KERNEL), feed, provider)[:1], [h])


SOLVER = """(float[{size}] a, float[T] pushes, bool go, int64 n) => (float[{size}] y, int64 steps)
    <float half = {{0.5}}, float small = {{0.01}}, int64 zero = {{0}}, int64 one = {{1}}> {{
    y, steps = Loop(n, go, a, zero) <body = b (int64 i, bool c, float[{size}] h, int64 k)
            => (bool c2, float[{size}] next, int64 k2) {{
        p = Gather(pushes, i)  m = Mul(h, half)  next = Add(m, p)  k2 = Add(k, i)
        d = Abs(next)  e = ReduceMax<keepdims = 0>(d)  c2 = Greater(e, small) }}> }}"""


@pytest.mark.parametrize("size", [3, 2000])
@pytest.mark.parametrize("count", [0, 4, 5, 20, 21, 10**9])
@pytest.mark.parametrize("starts", [False, True])
def test_a_condition_ends_it_early(provider, size, count, starts):
    feed = {"a": floats(size), "pushes": np.zeros(21, np.float32), "n": np.array(count)}
    check(parse(SOLVER.format(size=size)), feed | {"go": np.array(starts)}, provider)


def test_a_loop_that_goes_on_past_its_entries_fails(provider):
    welded = weld(parse(SOLVER.format(size=3)), provider, ONE_KERNEL, **ONLY)
    feed = {
        "a": floats(3),
        "pushes": np.ones(6, np.float32),
        "n": np.array(7),
        "go": np.array(True),
    }
    with pytest.raises(Exception, match="index 6 "):
        run_kernels(welded, feed, provider)


def scan(attributes=""):
    return parse(f"""(float[?,?,?] x, float[?,?,?] z, float[?,?] h0)
            => (float[?,?] y, float[?,?,?] all) {{
        y, all = Scan(h0, x, z) <num_scan_inputs = 2{attributes}, body = b (float[?,?] h,
                float[?,?] xi, float[?,?] zi) => (float[?,?] next, float[?,?] out) {{
            m = Mul(xi, h)  next = Add(m, zi)  out = Neg(next) }}> }}""")


def test_a_scans_axes_and_directions(provider):
    model = scan(""", scan_input_axes = [1, -1], scan_input_directions = [1, 0],
                 scan_output_axes = [-1], scan_output_directions = [1]""")
    check(model, {"x": floats(3, 7, 4), "z": floats(3, 4, 7), "h0": floats(3, 4)}, provider)


@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 3, 4), (0, 3, 4), (3, 4)],
        [(5, 3, 4), (6, 3, 4), (3, 4)],
        [(5, 3, 4), (5, 3, 4), (1, 4)],
    ],
)
def test_a_scan_fails_where_stock_does(provider, shapes):
    feed = {name: floats(*shape) for name, shape in zip(("x", "z", "h0"), shapes, strict=True)}
    welded = weld(scan(), provider, ONE_KERNEL, **ONLY)
    with pytest.raises(Exception, match="Scan"):
        stock(scan(), feed)
    with pytest.raises(Exception, match="Compute"):
        run_kernels(welded, feed, provider)


GATHERS = {
    "GatherND": """b = Unsqueeze(batch, axis)  k = Unsqueeze(far, axis)  j = Concat<axis = 1>(b, k)
                   p = GatherND(x, j)  centre = Unsqueeze(p, axis)""",
    "GatherElements": """k = Reshape(far, column)  j = Expand(k, point)
                         centre = GatherElements<axis = 1>(x, j)""",
}


def farthest_points(points, gather="GatherND", b="B"):
    return parse(f"""(float[{b},{points},3] x, float[{b},{points}] d0,
            int64[{b}] first, int64[{b}] batch)
            => (float[{b},{points}] d, int64[{b}] last, int64[?,{b}] chosen)
        <int64 n = {{12}}, bool yes = {{1}}, int64[1] axis = {{1}}, int64[1] end = {{2}},
         int64[3] column = {{-1, 1, 1}}, int64[3] point = {{1, 1, 3}}> {{
        d, last, chosen = Loop(n, yes, d0, first) <body = b (int64 i, bool c,
                float[{b},{points}] near, int64[{b}] far)
                => (bool c2, float[{b},{points}] nearer, int64[{b}] next, int64[{b}] out) {{
            c2 = Identity(c)  out = Identity(far)  {GATHERS[gather]}
            v = Sub(x, centre)  s = Mul(v, v)  r = ReduceSum<keepdims = 0>(s, end)
            nearer = Min(near, r)  next = ArgMax<axis = 1, keepdims = 0>(nearer) }}> }}""")


def cloud(batch, points):
    """Its coordinates are whole numbers, so distances are exact and often tie."""
    x = indices(9, batch, points, 3).astype(np.float32)
    far = np.full((batch, points), 1e10, np.float32)
    return {"x": x, "d0": far, "first": indices(points, batch), "batch": np.arange(batch)}


@pytest.mark.parametrize("gather", GATHERS)
@pytest.mark.parametrize(("batch", "points"), [(1, 5), (3, 100), (2, 1001), (2, 8192)])
def test_farthest_point_sampling(provider, gather, batch, points):
    model = farthest_points(points, gather, "B" if gather == "GatherND" else batch)
    check(model, cloud(batch, points), provider)


def test_a_coordinate_out_of_range_does_not_reach_into_the_next_cloud(provider):
    welded = weld(farthest_points(5), provider, ONE_KERNEL, **ONLY)
    with pytest.raises(Exception, match="index"):
        run_kernels(welded, cloud(2, 5) | {"first": np.array([5, 0])}, provider)


def test_a_kernel_that_each_size_would_compile_anew_is_for_the_cpu_alone():
    body = "xi = Gather(x, i)  s = Add(xi, h)  top = ReduceMax(s, last)  next = Sub(s, top)"
    model = loop(body, "float[T,B,C] x, float[B,C] h0", "float[B,C]")
    check(model, feed_for(5), "cpu")
    assert "compiled again whenever a size changes" in reasons(model, "cuda", **ONLY)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("takes_last", [0, 1])
def test_ties_and_nans_fall_as_on_stock(provider, op, takes_last):
    body = f"""xi = Gather(x, i)  k = {op}<axis = 1, select_last_index = {takes_last}>(xi)
               next = Add(k, h)"""
    values = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1], np.float32)
    feed = {"x": values[indices(6, 3, 200, 4)], "h0": indices(5, 200, 1), "n": np.array(3)}
    check(loop(body, "float[T,B,4] x, int64[B,1] h0", "int64[B,1]"), feed, provider)


def test_an_inner_loop_becomes_a_kernel_and_the_outer_one_stays(provider):
    body = """xi = Gather(x, i)
        next = Loop(i, yes, h) <body = inner (int64 j, bool d, float[B,8] g)
            => (bool d2, float[B,8] g2) { d2 = Identity(d)  m = Mul(g, xi)  g2 = Sin(m) }>"""
    welded = check_parity(loop(body), feed_for(4), provider, ONE_KERNEL, tolerance=1e-5, **ONLY)
    assert standard_ops(welded)["Loop"] == 1
    assert "cannot hold its Loop" in reasons(loop(body), **ONLY)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("Loop (n,", 'Loop ("",', "it has no bound"),
        ("c2 = Identity (c)", "c2 = Less (i, one)", "its condition decides how long"),
        ("next = Add (m, xi)", "next = CumSum (m, one)", "cannot hold its CumSum"),
        ("next = Add (m, xi)", "next = Concat <axis = 0> (h, xi)", "a state changes its shape"),
    ],
)
def test_why_a_loop_stays(old, new, reason):
    text = onnx.printer.to_text(loop(LINEAR))
    assert old in text
    assert reason in reasons(onnx.parser.parse_model(text.replace(old, new)), **ONLY)


def test_a_count_on_the_gpu_stays_there():
    model = parse(SOLVER.format(size=3))
    assert ortweld.rewrite(model, "cuda").report.capture_blockers == []
    weld(model, "cuda", ONE_KERNEL, skip=["device-loop"])


def test_it_is_captured(cuda):
    model, feed = farthest_points(300), cloud(2, 300)
    replay = CapturedRun(weld(model, cuda, ONE_KERNEL, **ONLY), feed, stock(model, feed))
    for first in ([0, 1], [7, 200], [3, 3]):
        feed["first"] = np.array(first)
        assert_all_same(replay(feed), stock(model, feed))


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
    welded = check(eight_copies(*record), {"x": floats(24, 5), "h": floats(5)}, provider, only=())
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
    welded = check(model, feed, provider, 1e-5)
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
    check(model, CELL_FEED, provider, 1e-5)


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
