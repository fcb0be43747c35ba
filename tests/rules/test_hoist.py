"""What does not change leaves a loop's body, and the exporters' spellings of a loop are tidied."""

import numpy as np
import onnx
import pytest
from harness import (
    all_nodes,
    assert_all_same,
    custom_ops,
    floats,
    parse,
    reasons,
    session,
    standard_ops,
    stock,
    weld,
)
from loop_models import looped, with_counts

FEED = {"s0": floats(4), "x": floats(6, 4, seed=1), "w": floats(4, 4, seed=2), "n": np.array(5)}
STATE = {"s": "s0"}


def loop_of(model):
    (loop,) = (node for node in all_nodes(model.graph) if node.op_type in ("Loop", "Scan"))
    return loop


def body_ops(model):
    body = onnx.helper.get_node_attr_value(loop_of(model), "body")
    return sorted(node.op_type for node in body.node if node.op_type != "Identity")


def check(model, feeds, provider="cpu", only=("hoist",)):
    welded = weld(model, provider, only=only, standard_ops=True)
    assert not custom_ops(welded)
    for feed in feeds:
        assert_all_same(session(welded, provider).run(None, feed), stock(model, feed), 1e-5)
    return welded


def test_invariants_sizes_and_no_ops_leave_the_body(provider):
    body = """whole = Slice(x, first, end, first) e = Exp(whole) v = Gather(e, i)
        sizes = Shape(v) filled = Expand(half, sizes) t = Mul(v, filled)
        same = Cast<to = 1>(s) u = Tanh(same) s_next = Add(u, t)"""
    welded = check(looped(FEED, body, STATE, count="two"), [FEED], provider)
    assert body_ops(welded) == ["Add", "Gather", "Mul", "Tanh"]
    assert "If" not in standard_ops(welded)


def risky(feed, **settings):
    body = "row = GatherND(w, k) u = Tanh(s) s_next = Add(u, row) item = Identity(u)"
    model = looped(feed, body, STATE, ["item"], **settings)
    model.graph.input[4].type.tensor_type.shape.dim[0].dim_value = 1
    body = model.graph.node[-1].attribute[0].g
    body.output[-1].CopyFrom(onnx.helper.make_tensor_value_info("item", 1, ["width"]))
    return model


@pytest.mark.parametrize("start", ["yes", "c"])
def test_what_may_fail_runs_only_if_the_body_would(start):
    feed = FEED | {"k": np.array([2]), "c": np.array(True)}
    model = risky(feed, start=start)
    bad = feed | {"k": np.array([77])}
    idle = with_counts(bad, 0, -1) + [bad | {"c": np.array(False)}] * (start == "c")
    welded = check(model, [feed, *idle])
    assert (body_ops(welded), standard_ops(welded)["If"]) == (["Add", "Tanh"], 1)
    with pytest.raises(Exception, match=r"(?i)invalid index"):
        stock(welded, bad)


def test_on_a_device_what_may_fail_stays():
    model = risky(FEED | {"k": np.array([2])})
    assert "might fail if it has no iterations" in reasons(model, "cuda")


def test_a_scan_always_has_an_iteration(provider):
    model = parse(
        """(float[4] s0, float[T,4] x, float[A,4] w, int64 n) => (float[4] y) {
        y = Scan(s0, x) <num_scan_inputs = 1, body = step (float[4] s, float[4] v) => (next) {
            row = Gather(w, n) u = Mul(s, row) next = Add(u, v) }> }"""
    )
    welded = check(model, with_counts(FEED, 3), provider)
    assert (body_ops(welded), standard_ops(welded)["If"]) == (["Add", "Mul"], 0)


def test_an_invariant_leaves_nested_loops():
    inner = """s_next = Loop(two, yes, s) <body = inner (int64 j, bool on, t) => (more, t_next) {
        more = Identity(on) e = Exp(w) t_next = MatMul(t, e) }>"""
    welded = check(looped(FEED, inner, STATE, count="two"), [FEED | {"w": FEED["w"] / 9 - 1}])
    assert [node.op_type for node in welded.graph.node] == ["Exp", "Loop"]


@pytest.mark.parametrize(
    "nodes",
    [
        "r = RandomNormalLike(s0)",
        "t = Transpose(w) r = MatMul(s, t)",
        "h = Cast<to = 10>(s0) f = Cast<to = 10>(s) m = Mul(h, f) r = Cast<to = 1>(m)",
    ],
    ids=["random", "merged by stock", "float16"],
)
def test_what_must_stay(nodes):
    model = looped(FEED, f"{nodes} s_next = Add(s, r)", STATE, count="two")
    with pytest.raises(AssertionError):
        weld(model, "cpu", only=["hoist"])


TIDY = ("tidy", "hoist")
STEP = "u = Tanh(s) s_next = Add(u, half)"


def counting(test, start="zero", step="Add(k, one)", first="yes", before=""):
    body = f"f = Cast<to = 1>(k) u = Tanh(s) s_next = Add(u, f) k_next = {step} {test}"
    states = {"s": "s0", "k": start}
    after = "y = Identity(s_final)"
    return looped(FEED, body, states, count="forever", start=first, before=before, after=after)


@pytest.mark.parametrize(
    ("model", "rest"),
    [
        (counting("again = Less(k_next, n)"), []),
        (counting("again = Less(k_next, n)", first="c", before="c = Less(zero, n)"), []),
        (counting("again = Greater(k_next, zero)", "n", "Sub(k, one)"), ["Add", "Mul"]),
        (counting("b = GreaterOrEqual(k_next, n) again = Not(b)"), []),
        (counting("again = LessOrEqual(k_next, two)"), []),
        (counting("again = LessOrEqual(k_next, n)"), ["Add", "LessOrEqual"]),
    ],
    ids=["do", "while", "down", "not", "constant", "may wrap"],
)
def test_a_test_of_a_counter_becomes_the_trip_count(model, rest):
    welded = check(model, with_counts(FEED, 5, 1, 0, -4), only=TIDY)
    assert loop_of(welded).input[0] != "forever"
    assert len(loop_of(welded).output) == 1
    assert body_ops(welded) == sorted(["Add", "Cast", "Tanh", *rest])


@pytest.mark.parametrize("limit", ["m", "four"])
def test_an_int32_counter(limit):
    before = """m = Cast<to = 6>(n) start = Constant<value = int32 {0}>()
        step = Constant<value = int32 {1}>() four = Constant<value = int32 {4}>()"""
    model = counting(f"again = Less(k_next, {limit})", "start", "Add(k, step)", before=before)
    welded = check(model, with_counts(FEED, 5, 0), only=TIDY)
    assert (len(loop_of(welded).output), body_ops(welded)) == (1, ["Add", "Cast", "Cast", "Tanh"])


@pytest.mark.parametrize("test", ["Less", "LessOrEqual"])
def test_the_largest_limit_leaves_the_end_to_the_rest_of_the_condition(test):
    model = counting(
        f"""a = {test}(k_next, n) top = ReduceMax<keepdims = 0>(s_next)
        limit = Constant<value_float = 6.0>() b = Less(top, limit) again = And(a, b)"""
    )
    check(model, with_counts(FEED, 2**63 - 1, 3, -(2**63)), only=TIDY)


@pytest.mark.parametrize(
    ("rest", "ifs"),
    [("top = ReduceMax<keepdims = 0>(u)", 0), ("v = Gather(x, k_next) top = Gather(v, zero)", 1)],
)
def test_a_short_circuit_stays_if_it_keeps_a_node_from_failing(rest, ifs):
    model = counting(
        f"""a = Less(k_next, n) again = If(a) <
        then_branch = t () => (bool b) {{ {rest} limit = Constant<value_float = 9.0>()
                                          b = Less(top, limit) }},
        else_branch = e () => (bool d) {{ d = Identity(no) }}>"""
    )
    welded = check(model, with_counts(FEED, 6, 2), only=TIDY)
    assert (loop_of(welded).input[0] != "forever", standard_ops(welded)["If"]) == (True, ifs)


def test_constant_and_unread_states_and_outputs_go():
    body = (
        f"{STEP} c_next = Identity(c) e = Exp(c) d_next = Add(d, s) item = Add(e, u) other = Neg(u)"
    )
    states = {"s": "s0", "c": "s0", "d": "s0"}
    model = looped(FEED, body, states, ["item", "other"], "two", after="y = Add(item_all, c_final)")
    welded = check(model, [FEED], only=TIDY)
    assert (body_ops(welded), len(loop_of(welded).output)) == (["Add", "Add", "Tanh"], 2)


@pytest.mark.parametrize("join", ["axis = 0", "axis = -1", "axis = 1, new_axis = 1"])
def test_a_list_becomes_a_scan_output(provider, join):
    model = looped(
        FEED,
        "u = Tanh(s) s_next = Add(u, half) l_next = SequenceInsert(l, u)",
        {"s": "x", "l": "empty"},
        before="empty = SequenceEmpty()",
        after=f"y = ConcatFromSequence<{join}>(l_final)",
    )
    welded = check(model, with_counts(FEED, 5, 1), provider, TIDY)
    assert not any("Sequence" in op for op in standard_ops(welded))


@pytest.mark.parametrize(
    ("count", "op"), [("Sub(rows, one)", "Gather"), ("Identity(rows)", "Slice")]
)
def test_a_window_that_meets_no_edge_is_a_gather(count, op):
    body = """a = Unsqueeze(i, first) b = Add(a, two) v = Slice(x, a, b, first) u = Tanh(s)
        s_next = Add(u, v)"""
    before = f"sizes = Shape(x) rows = Gather(sizes, zero) m = {count}"
    model = looped(FEED, body, STATE, [], "m", before=before, after="y = Neg(s_final)")
    assert op in body_ops(check(model, [FEED], only=TIDY))
