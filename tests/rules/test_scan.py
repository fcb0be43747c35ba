"""Loops and Scans that become one kernel."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import (
    CapturedRun,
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
from loop_models import check_scan

import ortweld

ONE_KERNEL = {"Compute": 1}
ONLY = {"only": ["scan"]}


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
    check_scan(loop(LINEAR), feed_for(count, batch=batch), provider)


@pytest.mark.parametrize("starts", [False, True])
def test_the_first_condition(provider, starts):
    model = loop(LINEAR, "float[T,B,8] x, float[B,8] h0, bool go", go="go")
    check_scan(model, feed_for(4) | {"go": np.array(starts)}, provider)


def test_more_iterations_than_entries_fail(provider):
    welded = weld(loop(LINEAR), provider, ONE_KERNEL, **ONLY)
    with pytest.raises(Exception, match="index 9 "):
        run_kernels(welded, feed_for(10), provider)


def test_a_state_that_its_first_update_broadcasts(provider):
    check_scan(loop(LINEAR), feed_for(4) | {"h0": floats(1, 8)}, provider)


@pytest.mark.parametrize(
    "index",
    ["j = Add(i, one)", "k = Add(i, one)  j = Sub(zero, k)", "k = Add(i, i)  j = Add(k, one)"],
)
def test_entries_from_either_end(provider, index):
    body = f"{index}  xi = Gather(x, j)  next = Sub(xi, h)"
    welded = check_scan(loop(body, more=", int64 zero = {0}"), feed_for(4), provider)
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
    check_scan(model, feed_for(9) | {"w": floats(8, 8) / 4}, provider, 1e-5)


@pytest.mark.parametrize("masked", [0, -np.inf, 200])
def test_a_log_sum_exp(provider, masked):
    """This is a CRF's forward pass. One sequence has scores that no exponential could hold."""
    body = """column = Unsqueeze(h, last)  scores = Add(column, w)  xi = Gather(x, i)
        total = ReduceLogSumExp<keepdims = 0>(scores, axes)  next = Add(total, xi)"""
    inputs = "float[T,B,8] x, float[B,8] h0, float[8,8] w"
    feed = feed_for(9) | {"w": floats(8, 8)}
    feed["h0"][1] += masked
    feed["h0"][2, :3] += masked
    check_scan(loop(body, inputs, more=", int64[1] axes = {1}"), feed, provider, 1e-5)


def test_a_reduction_of_the_whole_state(provider):
    body = "p = MatMul(w, h)  r = ReduceL2(p)  next = Div(p, r)"
    model = loop(body, "float[40,1] h0, float[40,40] w", "float[40,1]")
    feed = {"h0": floats(40, 1), "w": abs(floats(40, 40)), "n": np.array(12)}
    check_scan(model, feed, provider, 1e-5)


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
    check_scan(model, {name: floats(*shape) for name, shape in shapes.items()}, provider, 1e-4)


@pytest.mark.parametrize("name", ["float16", "double", "int32"])
def test_other_types(provider, name):
    model = loop(LINEAR, f"{name}[T,B,8] x, {name}[B,8] h0", f"{name}[B,8]")
    feed = {k: x if k == "n" else x.astype(name) for k, x in feed_for(5).items()}
    check_scan(model, feed, provider, 1e-2 * (name == "float16" and provider == "cuda"))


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
    check_scan(parse(SOLVER.format(size=size)), feed | {"go": np.array(starts)}, provider)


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
    check_scan(model, {"x": floats(3, 7, 4), "z": floats(3, 4, 7), "h0": floats(3, 4)}, provider)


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
    check_scan(model, cloud(batch, points), provider)


def test_a_coordinate_out_of_range_does_not_reach_into_the_next_cloud(provider):
    welded = weld(farthest_points(5), provider, ONE_KERNEL, **ONLY)
    with pytest.raises(Exception, match="index"):
        run_kernels(welded, cloud(2, 5) | {"first": np.array([5, 0])}, provider)


def test_a_kernel_that_each_size_would_compile_anew_is_for_the_cpu_alone():
    body = "xi = Gather(x, i)  s = Add(xi, h)  top = ReduceMax(s, last)  next = Sub(s, top)"
    model = loop(body, "float[T,B,C] x, float[B,C] h0", "float[B,C]")
    check_scan(model, feed_for(5), "cpu")
    assert "compiled again whenever a size changes" in reasons(model, "cuda", **ONLY)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("takes_last", [0, 1])
def test_ties_and_nans_fall_as_on_stock(provider, op, takes_last):
    body = f"""xi = Gather(x, i)  k = {op}<axis = 1, select_last_index = {takes_last}>(xi)
               next = Add(k, h)"""
    values = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1], np.float32)
    feed = {"x": values[indices(6, 3, 200, 4)], "h0": indices(5, 200, 1), "n": np.array(3)}
    check_scan(loop(body, "float[T,B,4] x, int64[B,1] h0", "int64[B,1]"), feed, provider)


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
