"""Loops without a recurrence become whole-tensor work."""

import numpy as np
import pytest
from harness import (
    assert_all_same,
    check_parity,
    custom_ops,
    floats,
    indices,
    parse,
    reasons,
    session,
    skip_before,
    standard_ops,
    stock,
    sum_tolerance,
    weld,
)
from loop_models import looped, with_counts

import ortweld

N = np.array(5)


def check(model, feeds, provider, tolerance=0.0, loops=0, **options):
    welded = weld(model, provider, skip=["device-loop"], **options)
    assert "vectorize" in ortweld.rewrite(model, provider, **options).report.counts()
    assert standard_ops(welded)["Loop"] + standard_ops(welded)["Scan"] == loops
    runner = session(welded, provider)
    for feed in feeds:
        expected = stock(model, feed)
        assert_all_same(runner.run(None, feed), expected, tolerance)
        assert_all_same(stock(welded, feed), expected, tolerance)
    return welded


def fixed(model, feed, *names):
    """With all sizes but the first known."""
    for value in model.graph.input:
        sizes = zip(value.type.tensor_type.shape.dim, feed[value.name].shape, strict=True)
        for dim, size in list(sizes)[value.name not in names :]:
            dim.dim_value = size
    return model


# `r` is a matrix [3,4], `v` a vector [4] and `k` an index, which all change. `w` [4,4] does not.
BODIES = {
    "broadcast": "u = Add(v, r) c = Greater(u, half) y = Where(c, v, r)",
    "counter": "f = Cast<to = 1>(i) y = Mul(r, f)",
    "invariant": "y = Exp(w)",
    "row_product": "y = MatMul(v, w)",
    "column_product": "y = MatMul(w, v)",
    "dot": "y = MatMul(v, v)",
    "both_change": "y = MatMul(r, v)",
    "vector_first": "t = Transpose(r) a = Gather(w, one) y = MatMul(a, t)",
    "stack_of_weights": "a = Unsqueeze(w, first) y = MatMul(v, a)",
    "gemm": "y = Gemm<transB = 1>(r, w, v)",
    "softmax": "y = Softmax<axis = 0>(r)",
    "norm": "a = Gather(w, one) y = LayerNormalization<axis = 1>(r, a)",
    "total": "y = ReduceSum<keepdims = 0>(r)",
    "maximum": "y = ReduceMax(r, first)",
    "argmax": "a = ArgMax(r) y = Cast<to = 1>(a)",
    "topk": "y, at = TopK<axis = 0>(r, second)",
    "cumsum": "y = CumSum(r, zero)",
    "reshape": "y = Reshape(r, last)",
    "flatten": "y = Flatten<axis = 0>(r)",
    "squeeze": "a = Unsqueeze(r, second) b = Neg(a) y = Squeeze(b)",
    "concat": "y = Concat<axis = 0>(r, w)",
    "split": "y, rest = Split<axis = 1, num_outputs = 2>(r)",
    "slice": "y = Slice(r, second, end)",
    "expand": "s = Shape(w) y = Expand(v, s)",
    "tile": "s = Add(second, second) y = Tile(v, s)",
    "lookup": "y = Gather<axis = 1>(w, k)",
    "pick": "y = Gather(r, k)",
    "fixed_pick": "y = Gather<axis = 1>(r, two)",
    "pick_elements": "a = ArgMin(r) y = GatherElements(w, a)",
    "pick_nd": "a = Unsqueeze(k, first) y = GatherND(r, a)",
    "branch": """c = Greater(k, zero) y = If(c) <then_branch = t () => (a) { a = Add(r, v) },
        else_branch = e () => (b) { b = Slice(w, second, end) }>""",
    "shifted": "j = Sub(one, i) y = Gather(x, j)",
}


@pytest.mark.parametrize("name", BODIES)
def test_independent_iterations(provider, name):
    feed = {"x": floats(6, 3, 4), "z": floats(6, 4), "w": floats(4, 4), "ks": indices(3, 6), "n": N}
    body = f"r = Gather(x, i) v = Gather(z, i) k = Gather(ks, i) {BODIES[name]}"
    model = fixed(looped(feed, body, items=["y"]), feed, "w")
    check(model, with_counts(feed, 6, 4, 1, 0, -2), provider, 1e-5)


def test_no_iterations_give_stock_s_empty_shapes_and_cannot_fail(provider):
    feed = {"x": floats(6, 4), "w": floats(4, 4), "n": N}
    model = looped(feed, "v = Gather(x, i) y = Add(v, w)", items=["y"])
    unfit = feed | {"w": floats(2, 7), "n": np.array(0)}
    check(model, [feed, unfit], provider)


ROW = "k = Gather(ks, i) v = Gather(x, i) a = Unsqueeze(k, first)"
CELL = "c = Gather(cells, i) p = Gather(c, zero) q = Gather(c, one) f = Gather(z, i)"
UPDATES = {
    "overwrite": f"{ROW} s_next = ScatterND(s, a, v)",
    "fill": f"{CELL} s_next = ScatterND(s, c, half)",
    "cell": f"{CELL} s_next = ScatterND(s, c, f)",
    "scatter_add": f'{ROW} s_next = ScatterND<reduction = "add">(s, a, v)',
    "add": f"{ROW} old = Gather(s, k) new = Add(v, old) s_next = ScatterND(s, a, new)",
    "subtract": f"{ROW} old = GatherND(s, a) new = Sub(old, half) s_next = ScatterND(s, a, new)",
    "multiply": f"{ROW} old = Gather(s, k) new = Mul(old, v) s_next = ScatterND(s, a, new)",
    "maximum": f"{ROW} old = Gather(s, k) new = Max(old, v) s_next = ScatterND(s, a, new)",
    "add_to_cell": f"""{CELL} row = Gather(s, p) old = Gather(row, q) new = Add(old, f)
        s_next = ScatterND(s, c, new)""",
    "symmetric": f"""{CELL} a = Unsqueeze(p, first) b = Unsqueeze(q, first) g = Neg(f)
        back = Concat<axis = 0>(b, a) t = ScatterND(s, c, f) s_next = ScatterND(t, back, g)""",
    "elements": """v = Gather(x, i) u = Unsqueeze(v, second) j = Gather(js, i)
        s_next = ScatterElements<axis = 1, reduction = "add">(s, j, u)""",
    "sum": "v = Gather(x, i) s_next = Add(s, v)",
    "two_sums": "v = Gather(x, i) t = Sub(s, v) e = Mul(v, v) s_next = Add(e, t)",
    "minimum": "v = Gather(x, i) s_next = Min(v, s)",
    "last": "v = Gather(x, i) s_next = Neg(v)",
}


def update_feed():
    feed = {"s0": floats(4, 4, seed=2), "x": 1e3 ** floats(40, 4), "z": floats(40)}
    return feed | {
        "ks": indices(8, 40) - 4,
        "cells": indices(8, 40, 2) - 4,
        "js": indices(4, 40, 4, 1),
        "n": np.array(40),
    }


def updating(body, feed, **settings):
    return fixed(looped(feed, body, {"s": "s0"}, **settings), feed, "s0")


@pytest.mark.parametrize("name", UPDATES)
def test_updates_apply_in_the_loop_s_order(provider, name):
    feed = update_feed()
    feed["x"] = np.tanh(feed["x"]) if name == "multiply" else feed["x"]
    tolerance = 0 if name in ("overwrite", "cell", "symmetric") else sum_tolerance(provider)
    check(updating(UPDATES[name], feed), with_counts(feed, 40, 7, 0), provider, tolerance)


@pytest.mark.parametrize("name", ["overwrite", "cell", "add", "sum"])
def test_with_standard_ops(name):
    feed = update_feed()
    model = updating(UPDATES[name], feed)
    assert not custom_ops(check(model, with_counts(feed, 40, 0), "cpu", standard_ops=True))


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_a_nan_stays_in_an_extreme(provider, name):
    skip_before(1, 21)
    feed = update_feed()
    feed["x"][3, 1] = feed["s0"][2, 2] = np.nan
    check(updating(UPDATES[name], feed), [feed], provider)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_scalar_start_is_broadcast_only_by_an_iteration(provider, shape):
    if shape:
        skip_before(1, 27)  # those give such a vector a scalar's buffer, and fail
    feed = {"s0": floats(1).reshape(()), "x": floats(9), "n": N}
    model = looped(feed, UPDATES["sum"], {"s": "s0"})
    feed["s0"] = feed["s0"].reshape(shape)
    check(model, with_counts(feed, 9, 0), provider, sum_tolerance(provider), dims={"x1": 3})


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("overwrite", {"ks": 4}),
        ("add", {"ks": -5}),
        ("cell", {"cells": 4}),
        ("fill", {"cells": -5}),
    ],
)
def test_a_bad_index_fails_only_a_run_that_reaches_it(name, bad):
    feed = update_feed()
    model = updating(UPDATES[name], feed)
    ((key, number),) = bad.items()
    feed[key].reshape(40, -1)[30] = 0
    feed[key].reshape(40, -1)[30, -1] = number
    runner = session(check(model, with_counts(feed, 30), "cpu"))
    for count in (31, 2**40):
        with pytest.raises(Exception, match=r"out of|invalid indice"):
            runner.run(None, feed | {"n": np.array(count)})


def test_an_iteration_may_read_the_row_that_only_it_writes(provider):
    feed = {"s0": floats(9, 9), "x": floats(9, 9, seed=1), "n": N}
    body = """j = Add(i, one) old = Gather(s, j) v = Gather(x, i) u = Sub(v, old) new = Tanh(u)
        a = Unsqueeze(j, first) s_next = ScatterND(s, a, new)"""
    check(updating(body, feed), with_counts(feed, 8, 3, 0), provider, 1e-6)
    for other in ("Gather(s, i)", "Gather<axis = 1>(s, j)"):
        model = updating(body.replace("Gather(s, j)", other), feed)
        assert "reads what the one before" in reasons(model, skip=["tidy"])


@pytest.mark.parametrize("name", ["overwrite", "add", "add_to_cell", "sum"])
@pytest.mark.parametrize("sides", [("then", "else"), ("else", "then")])
def test_an_update_under_a_condition(name, sides):
    body = f"""g = Gather(z, i) is_kept = Greater(g, half) s_next = If(is_kept) <
        {sides[0]}_branch = t () => (u) {{ {UPDATES[name].replace("s_next", "u")} }},
        {sides[1]}_branch = e () => (same) {{ same = Identity(s) }}>"""
    feed = update_feed()
    is_skipped = (feed["z"] > 0.5) == (sides[0] == "else")
    feed["ks"][is_skipped] = feed["cells"][is_skipped] = 99
    none = feed | {"z": np.full(40, sides[0] == "else", np.float32)}
    check(updating(body, feed), [*with_counts(feed, 40, 9, 0), none], "cpu")


def test_a_scalar_start_grows_to_its_terms(provider):
    feed = {"x": floats(9, 3), "n": N}
    model = looped(feed, UPDATES["sum"], {"s": "half"})
    check(model, with_counts(feed, 9, 0), provider, sum_tolerance(provider), dims={"x1": 3})


def test_a_scan_s_unused_carry(provider):
    model = parse(
        SCAN.replace("next = Add(t, q) item = Mul(p, q)", "next = Identity(t) item = Mul(p, t)")
    )
    check(model, [{"s0": floats(4), "a": floats(7, 4), "b": floats(4, 7)}], provider)


def test_nested_loops(provider):
    model = parse(
        """(float[6,5] x, float[6,5] s0) => (float[6,5] y)
        <int64 rows = {6}, int64 columns = {4}, bool yes = {1}, int64[1] first = {0}> {
        y = Loop(rows, yes, s0) <body = outer (int64 i, bool go, s) => (again, s_next) {
            again = Identity(go) row = Gather(x, i)
            s_next = Loop(columns, yes, s) <body = inner (int64 j, bool on, t) => (more, t_next) {
                more = Identity(on) e = Gather(row, j) v = Neg(e)
                a = Unsqueeze(i, first) b = Unsqueeze(j, first) at = Concat<axis = 0>(a, b)
                t_next = ScatterND(t, at, v) }> }> }"""
    )
    check(model, [{"x": floats(6, 5), "s0": floats(6, 5, seed=1)}], provider)


SCAN = """(float[4] s0, float[A,4] a, float[4,B] b) => (float[4] s, float[4,?] y) {
    s, y = Scan(s0, a, b) <num_scan_inputs = 2, scan_input_axes = [0, -1],
        scan_input_directions = [0, 1], scan_output_axes = [1], scan_output_directions = [1],
        body = step (float[4] t, float[4] p, float[4] q) => (float[4] next, float[4] item) {
            next = Add(t, q) item = Mul(p, q) }> }"""


def test_a_scan(provider):
    feed = {"s0": floats(4), "a": floats(7, 4), "b": floats(4, 7, seed=1)}
    welded = check(parse(SCAN), [feed], provider, sum_tolerance(provider))
    with pytest.raises(Exception, match="reshape"):
        session(welded, provider).run(None, feed | {"b": floats(4, 1)})


@pytest.mark.parametrize("count", ["n", "two"])
def test_a_recurrence_writes_its_rows_afterwards(provider, count):
    feed = {"h0": floats(4), "s0": floats(9, 4, seed=1), "w": floats(4, 4), "n": N}
    body = """p = MatMul(h, w) h_next = Softmax(p) row = Unsqueeze(h_next, first)
        j = Unsqueeze(i, first) a = Unsqueeze(j, first) s_next = ScatterND(s, a, row)"""
    model = fixed(looped(feed, body, {"h": "h0", "s": "s0"}, count=count), feed, "h0", "w")
    if provider == "cuda" and count == "n":
        assert "vectorize" not in ortweld.rewrite(model, provider).report.counts()
        return
    welded = check(model, with_counts(feed, 9, 3, 0), provider, 1e-5, loops=1, only=["vectorize"])
    assert "ScatterND" in {node.op_type for node in welded.graph.node}


def test_all_such_states_are_written_afterwards():
    feed = {"h0": floats(4), "s0": floats(9, 4, seed=1), "n": N}
    states = {f"s{k}x": "s0" for k in range(6)}
    writes = " ".join(f"{name}_next = ScatterND({name}, a, h)" for name in states)
    body = f"h_next = Softmax(h) a = Unsqueeze(i, first) {writes}"
    model = fixed(looped(feed, body, states | {"h": "h0"}), feed, "h0")
    welded = check(model, with_counts(feed, 9, 0), "cpu", 1e-6, loops=1, only=["vectorize"])
    assert sum(node.op_type == "ScatterND" for node in welded.graph.node) == len(states)


def test_opset_13_is_raised():
    feed = update_feed()
    welded = check(updating(UPDATES["add"], feed, opset=13), [feed], "cpu")
    assert welded.opset_import[0].version == 16


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("v = Gather(x, i) t = Mul(s, half) s_next = Add(t, v)", "several ways"),
        ("v = Gather(x, i) s_next = Sub(v, s)", "reads what the one before"),
        ("t = Tanh(s) s_next = Add(s, t)", "reads what the one before"),
        (f"{UPDATES['sum']} f = Gather(z, i) again = Less(f, half)", "a condition decides"),
        ("v = Gather(x, i) u = RandomNormalLike(v) s_next = Add(s, u)", "RandomNormalLike node"),
        ("f = Cast<to = 1>(i) s_next = Add(s, f)", "much more memory"),
        ("f = Gather(z, i) u = Mul(x, f) v = ReduceSum(u) s_next = Add(s, v)", "much more memory"),
        (
            """c = Gather(cells, i) a = Unsqueeze(c, second) old = GatherND(s, a)
               new = Add(old, half) s_next = ScatterND(s, a, new)""",
            "reads what the one before",
        ),
        (UPDATES["add"].replace("Gather(s, k)", "Gather(s, i)"), "reads what the one before"),
    ],
)
def test_explain_says_why_a_loop_stays(body, reason):
    model = updating(body, update_feed())
    assert "Loop" in standard_ops(ortweld.rewrite(model, skip=["fuse", "scan"]).model)
    assert reason in reasons(model)


@pytest.mark.parametrize(("sizes", "rule"), [({}, "scan"), ({"C": 16}, "vectorize")])
def test_rows_of_unknown_width_are_reduced_by_a_scan(sizes, rule):
    model = parse(
        """(float[9, C] x, float[C] start) => (float[C] y) <int64 n = {9}, bool go = {1}> {
            y = Loop(n, go, start) <body = b (int64 i, bool c, float[C] s) => (bool d, float[C] t) {
                d = Identity(c)  row = Gather(x, i)  t = Add(s, row) }> }"""
    )
    assert rule in ortweld.rewrite(model, dims=sizes).report.counts()
    check_parity(model, {"x": floats(9, 16), "start": floats(16)}, "cpu", None, dims=sizes)
