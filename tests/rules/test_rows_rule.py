"""Row kernels, from the graphs that they replace."""

import ml_dtypes
import numpy as np
import pytest
from harness import (
    CapturedRun,
    assert_all_same,
    check_parity,
    custom_ops,
    floats,
    indices,
    parse,
    programs,
    reference,
    run_kernels,
    session,
    skip_before,
    standard_ops,
    stock,
    type_name,
    weld,
)

import ortweld

pytestmark = pytest.mark.kernel
ROWS, EDGES = 40, 700
CONSTANTS = """<int64 from = {0}, int64 to = {1}, int64[3] column = {-1, 1, 1},
    int64[1] last = {-1}, int64[1] one = {1}, int64[1] three = {3}, int64[2] sizes = {1, 3},
    int64[3] flat = {-1, 1, 8}>"""
GATHERS = "src = Gather(ei, from) dst = Gather(ei, to) a = Gather(x, src) b = Gather(x, dst)"


def scatter(name, updates, index="dst", reduction="add"):
    return f"""{name}_n = Shape<end = 1>(x) {name}_r = Shape<start = 1>({updates})
        {name}_s = Concat<axis = 0>({name}_n, {name}_r) {name}_z = Expand(zero, {name}_s)
        {name}_c = Reshape({index}, column) {name}_u = Shape({updates})
        {name}_i = Expand({name}_c, {name}_u)
        {name} = ScatterElements<reduction = "{reduction}">({name}_z, {name}_i, {updates})"""


GATED = f"s = Add(a, b) g = Sigmoid(s) m = Mul(g, a) {scatter('y', 'm')}"
ATTENTION = f"""p = Mul(a, b) s = ReduceSum(p, last) {scatter("peak", "s", reduction="max")}
    high = Gather(peak, dst) d = Sub(s, high) e = Exp(d) {scatter("total", "e")}
    sum = Gather(total, dst) q = Div(e, sum) m = Mul(q, a) {scatter("y", "m")}"""
BODIES = {
    "gated": GATED,
    "attention": ATTENTION,
    "scores": "p = Mul(a, b) s = ReduceSum(p, last) y = Sigmoid(s)",
    "distance": "d = Sub(a, b) n = ReduceL2(d, last) y = Div(w, n)",
    "softmax": "d = Sub(a, b) y = Softmax(d)",
    "concat": "y = Concat<axis = 1>(a, b, w)",
    "slices": "l, r = Split<axis = 2>(a, sizes) c = Slice(b, one, three, last) p = Mul(l, c)"
    " y = Concat<axis = -1>(p, r)",
    "views": "t = Transpose<perm = [0, 2, 1]>(a) u = Reshape(t, flat) v = Reshape(b, flat)"
    " y = Add(u, v)",
    "select": "c = Less(a, b) d = Sub(a, w) m = Where(c, d, zero)"
    + scatter("y", "m", "src", "min"),
    "both ends": f"m = Sub(a, b) {scatter('p', 'm')} {scatter('q', 'm', 'src')} y = Sub(p, q)",
}


def layer(body, dtype=np.float32, width=4, outputs=("y",)):
    t = type_name(dtype)
    number = "nought = Constant<value_float = 0.0>() zero = CastLike(nought, x)"
    results = ", ".join(f"{t}[?,?,?] {name}" for name in outputs)
    return parse(
        f"""({t}[N,2,{width}] x, int64[2,E] ei, {t}[W,2,{width}] w) => ({results}) {CONSTANTS} {{
            {number} {GATHERS} {body}
        }}"""
    )


def feed_of(dtype=np.float32, width=4, edges=EDGES):
    """Row 3 is a hub, the last rows have no edges, and no edge is a loop."""
    ends = indices(ROWS - 5, 2, edges)
    ends[1, ::3] = 3
    ends[0] += ends[0] == ends[1]
    ends[:, 1::7] -= ROWS
    x, w = floats(ROWS, 2, width), floats(edges, 2, width, seed=3)
    return {"x": x.astype(dtype), "ei": ends, "w": w.astype(dtype)}


@pytest.mark.parametrize("edges", [EDGES, 1, 0])
@pytest.mark.parametrize("name", BODIES)
def test_all_work_on_edges_is_one_node(provider, name, edges):
    if edges == 0 and name in ("attention", "scores"):
        skip_before(1, 30)  # stock's ReduceSum of an empty tensor ignored a negative axis
    model, feed = layer(BODIES[name]), feed_of(edges=edges)
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-4)
    on_shapes = {"Shape", "Gather", "Concat", "Constant", "Cast"}
    assert standard_ops(welded).keys() - on_shapes == ({"Sub"} if name == "both ends" else set())
    assert not {"a", "b", "src", "dst"} & {x for node in welded.graph.node for x in node.output}


@pytest.mark.parametrize("width", [1, 3, 33, 500])
def test_any_width(provider, width):
    feed = feed_of(width=width)
    feed["x"] /= np.float32(width) ** 0.5
    check_parity(layer(ATTENTION, width=width), feed, provider, {"Compute": 1}, tolerance=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 0.01), (ml_dtypes.bfloat16, 0.08)])
def test_16_bit_types_stay_close_to_float32(provider, dtype, tolerance):
    feed, welded = feed_of(dtype), weld(layer(GATED, dtype), provider)
    assert custom_ops(welded)["Compute"] == 1
    wide = feed | {name: feed[name].astype(np.float32) for name in "xw"}
    (actual,), (expected,) = run_kernels(welded, feed, provider), stock(layer(GATED), wide)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual.astype(np.float32), expected, tolerance, tolerance)


@pytest.mark.parametrize(("edges", "weights"), [(EDGES, 1), (1, 9), (0, 1)])
def test_an_operand_of_another_length_is_broadcast(provider, edges, weights):
    model = layer(f"d = Sub(a, b) m = Mul(d, w) {scatter('y', 'm')}")
    feed = feed_of(edges=edges) | {"w": floats(weights, 2, 4)}
    check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-4)


def test_lengths_that_do_not_broadcast_fail_the_run(provider):
    welded = weld(layer(BODIES["concat"]), provider, {"Compute": 1})
    with pytest.raises(Exception, match="Compute node"):
        session(welded, provider).run(None, feed_of() | {"w": floats(1, 2, 4)})


@pytest.mark.parametrize("end", [0, 1])
def test_a_bad_index_fails_the_run(provider, end):
    feed = feed_of()
    feed["ei"][end, 5] = ROWS
    with pytest.raises(Exception, match="out of range"):
        session(weld(layer(ATTENTION), provider, {"Compute": 1}), provider).run(None, feed)


def test_a_value_that_is_needed_anyway_is_one_more_result(provider):
    model = layer(GATED, outputs=("y", "g"))
    welded = check_parity(model, feed_of(), provider, {"Compute": 1}, tolerance=1e-4)
    assert programs(welded)[0].count("sigmoid") == 1


@pytest.mark.parametrize(
    ("shared", "opcode", "kernels"),
    [("g = Sub(a, b)", "sub", 2), ("p = Mul(a, b) g = ReduceMax(p, last)", "reduce", 1)],
)
def test_cheap_wide_values_are_computed_again_and_narrow_ones_stored(
    provider, shared, opcode, kernels
):
    body = f"""{shared} m = Mul(g, a) {scatter("h", "m")} c = Gather(h, src) n = Mul(g, c)
        {scatter("y", "n")}"""
    welded = check_parity(layer(body, width=32), feed_of(width=32), provider, None, tolerance=1e-3)
    assert sum(opcode in program for program in programs(welded)) == kernels


def test_a_scatter_whose_shape_is_read_off_another_result(provider):
    model = layer(f"d = Sub(a, b) m = Mul(d, w) {scatter('y', 'm')}", outputs=("y", "d"))
    check_parity(model, feed_of(), provider, {"Compute": 1}, tolerance=1e-4)


def test_updates_that_are_stored_are_scattered_apart_on_the_cpu(provider):
    model = layer(f"d = Sub(a, b) m = Mul(d, w) {scatter('y', 'm')}", outputs=("y", "m"))
    check_parity(model, feed_of(), provider, {"Compute": 1 + (provider == "cpu")}, tolerance=1e-4)


def two_layers():
    again = "a2 = Gather(h, src) b2 = Gather(h, dst) d2 = Sub(a2, b2) m2 = Tanh(d2)"
    return layer(f"d = Sub(a, b) m = Tanh(d) {scatter('h', 'm')} {again} {scatter('y', 'm2')}")


@pytest.mark.races
@pytest.mark.parametrize("deterministic", [False, True])
def test_layers_share_a_plan(provider, deterministic):
    ops, options = {"Compute": 2, "Group": 1}, {"deterministic": deterministic, "tolerance": 1e-3}
    welded = check_parity(two_layers(), feed_of(), provider, ops, **options)
    (group,) = (node for node in welded.graph.node if node.op_type == "Group")
    users = [node for node in welded.graph.node if node.op_type == "Compute"]
    assert [node.input[-2:] for node in users] == [group.output] * 2


@pytest.mark.races
@pytest.mark.parametrize("sharers", [["wide"], ["wide", "narrow"]])
def test_an_index_that_scatters_into_two_sizes_takes_a_plan_for_each(provider, sharers):
    """A plan for the more rows would name some that the other scatter lacks."""
    others = " ".join(
        f'{x}_sum = ScatterElements<reduction = "add">({x}, i, other)' for x in sharers
    )
    outputs = ", ".join(f"float[?,4] {x}_sum" for x in sharers)
    graph = f"""(int64[E] index, float[N,4] wide,
        float[M,4] narrow) => (float[M,4] y, {outputs})
        <int64[1] last = {{1}}, float zero = {{0}}> {{
        x = Gather(wide, index) other = Gather(narrow, index)
        c = Unsqueeze(index, last) s = Shape(x) i = Expand(c, s) {others}
        ws = Shape(wide) wz = Expand(zero, ws) ns = Shape(narrow) nz = Expand(zero, ns)
        e = Exp(x) t = ScatterElements<reduction = "add">(wz, i, e) g = Gather(t, index)
        d = Sub(e, g) m = Mul(d, x) y = ScatterElements<reduction = "add">(nz, i, m) }}"""
    feed = {"index": indices(5, EDGES), "wide": floats(ROWS, 4), "narrow": floats(5, 4)}
    welded = check_parity(parse(graph), feed, provider, None, tolerance=1e-3, deterministic=True)
    (both,) = (program for program in programs(welded) if "exp" in program)
    assert both.count("scatter") == 2
    assert both.count("plan") == custom_ops(welded)["Group"] == len(sharers)


def test_a_scatter_that_needs_another_is_not_merged_with_it(provider):
    body = f"m = Sub(a, b) {scatter('h', 'm')} g = Gather(h, src) n = Mul(m, g) {scatter('y', 'n')}"
    welded = check_parity(layer(body), feed_of(), provider, None, tolerance=1e-3)
    assert "ScatterElements" not in standard_ops(welded)


def test_layers_can_be_captured(cuda):
    model, feed = two_layers(), feed_of()
    run = CapturedRun(weld(model, cuda), feed, stock(model, feed))
    for seed in range(3):
        feed["ei"] = indices(ROWS, 2, EDGES, seed=seed)
        assert_all_same(run(feed), stock(model, feed), 1e-3)


def test_skipping_fuse_leaves_only_gathers_and_weights_in_a_scatter():
    (program,) = programs(weld(layer(GATED), "cpu", skip=["fuse"]))
    assert "mul" in program and "sigmoid" not in program


@pytest.mark.parametrize(("count", "kernels"), [(40, 1), (90, 2)])
def test_more_inputs_than_a_kernel_takes_make_two_kernels(provider, count, kernels):
    weights = ", ".join(f"float[E,4] w{k}" for k in range(count))
    sums = " ".join(f"s{k + 1} = Add(s{k}, w{k})" for k in range(count))
    model = parse(
        f"""(float[N,4] x, int64[E] i, {weights}) => (float[E,4] s{count})
        {{ s0 = Gather(x, i) {sums} }}"""
    )
    feed = {f"w{k}": floats(9, 4, seed=k) for k in range(count)}
    feed |= {"x": floats(5, 4), "i": indices(5, 9)}
    assert not standard_ops(check_parity(model, feed, provider, {"Compute": kernels}))


@pytest.mark.parametrize("pixels", [(30, 30), (1, 30), (30, 1)])
def test_a_flattened_outer_product_is_never_made(provider, pixels):
    model = parse(
        """(float[P,5,1] d, float[Q,1,8] f, int64[M,1] cell, float[9,8] z) => (float[9,8] y)
        <int64[2] rows = {-1, 8}, int64[2] wide = {1, 8}> {
            p = Mul(d, f) m = Reshape(p, rows) i = Expand(cell, wide)
            y = ScatterElements<reduction = "add">(z, i, m)
        }"""
    )
    feed = {"d": floats(pixels[0], 5, 1), "f": floats(pixels[1], 1, 8, seed=2)}
    feed |= {"cell": indices(9, 150, 1), "z": floats(9, 8)}
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-4)
    assert "Mul" not in standard_ops(welded)


@pytest.mark.parametrize(
    "body",
    [
        "r = Transpose(x) c = Unsqueeze(i, last) v = Transpose(u) s = ScatterND(r, c, v)"
        " y = Transpose(s)",
        "n = Shape(i) s = Concat<axis = 0>(three, n) a = Expand(lines, s) b = Expand(i, s)"
        " c = Unsqueeze(a, last) d = Unsqueeze(b, last) p = Concat<axis = -1>(c, d)"
        " y = ScatterND(x, p, u)",
    ],
)
def test_assigned_columns_need_no_transpose_of_the_result(provider, body):
    model = parse(
        f"""(float[3,N] x, int64[E] i, float[3,E] u) => (float[3,N] y)
        <int64[1] last = {{-1}}, int64[1] three = {{3}}, int64[3,1] lines = {{0, 1, 2}}> {{
            {body}
        }}"""
    )
    feed = {"x": floats(3, 20), "i": np.array([4, -1, 0, 7]), "u": floats(3, 4, seed=2)}
    welded = check_parity(model, feed, provider, {"ScatterElements": 1})
    assert welded.graph.node[-1].op_type == "ScatterElements"
    assert welded.graph.node[-1].input[2] == "x"


def test_a_scatter_nd_is_restored_as_one():
    model = parse(
        """(float[N,4] x, int64[E,1] i, float[E,4] u) => (float[N,4] y) {
            y = ScatterND<reduction = "add">(x, i, u)
        }"""
    )
    restored = ortweld.restore(weld(model, "cpu", {"Compute": 1}))
    assert [op for op in standard_ops(restored) if "Scatter" in op] == ["ScatterND"]
    feed = {"x": floats(5, 4), "i": indices(5, 9, 1), "u": floats(9, 4)}
    assert_all_same(stock(restored, feed), reference(model, feed))
