"""DeviceLoop: a loop that a CUDA graph can hold. On the CPU its kernel runs the nested model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from harness import (
    CapturedRun,
    assert_all_same,
    custom_ops,
    floats,
    parse,
    reasons,
    run_kernels,
    session,
    standard_ops,
    stock,
    weld,
)

import ortweld

pytestmark = pytest.mark.kernel
WEIGHTS = {"w": floats(32, 32, seed=1) / 12, "table": floats(32, 32, seed=2)}
CONSTANTS = """<bool yes = {1}, bool no = {0}, int64 zero = {0}, int64 one = {1}, int64 three = {3},
    int64 many = {40}, int64[1] first = {0}, float tolerance = {0.001}, float half = {0.5}>"""
STEP = "p = MatMul(x, w) q = Add(p, b) t = Tanh(q) next = Softmax(t)"
SOLVER = f"""(float[B,32] b, int64 n, bool start) => (float[B,32] y, int64 steps) {CONSTANTS} {{
    sizes = Shape(b) x0 = ConstantOfShape(sizes)
    y, steps = Loop(n, start, x0, zero) <body = g (int64 i, bool go, float[B,32] x, int64 k)
        => (bool again, float[B,32] next, int64 counted) {{
        p = MatMul(x, w) q = Add(p, b) next = Tanh(q)
        d = Sub(next, x) e = Abs(d) error = ReduceMax<keepdims = 0>(e)
        again = Greater(error, tolerance) counted = Add(k, one) }}> }}"""
DECODER = f"""(float[1,32] b, int64 n, bool start) => (int64[40] y) {CONSTANTS} {{
    length = Unsqueeze(many, first) none = Expand(zero, length) token0 = Unsqueeze(one, first)
    h, last, y = Loop(many, start, b, token0, none) <body = g
        (int64 i, bool go, float[1,32] x, int64[1] token, int64[40] text)
        => (bool again, float[1,32] next, int64[1] picked, int64[40] longer) {{
        e = Gather(table, token) p = MatMul(x, w) q = Add(p, e) next = Tanh(q)
        picked = ArgMax<axis = 1, keepdims = 0>(next)
        row = Unsqueeze(i, first) at = Unsqueeze(row, first) longer = ScatterND(text, at, picked)
        stops = Equal(picked, n) again = Not(stops) }}> }}"""
STACKING = f"""(float[B,32] b, int64 n, bool start) => (float[?,32] y, float[?,?] all)
    {CONSTANTS} {{
    sizes = Shape(b) rows = Gather(sizes, zero) count = Sub(rows, three) x0 = Gather(b, zero)
    last, y, all = Loop(count, yes, x0) <body = g (int64 i, bool go, float[32] x)
        => (bool again, float[32] next, float[32] item, float[B] column) {{
        again = Identity(go) row = Gather(b, i) p = MatMul(x, w) q = Add(p, row) next = Softmax(q)
        item = Identity(next) column = MatMul(b, next) }}> }}"""
SWAPPING = f"""(float[B,32] b, int64 n, bool start) => (float[B,32] y, float[B,32] z) {CONSTANTS} {{
    y, z = Loop(n, start, b, b) <body = g (int64 i, bool go, float[B,32] older, float[B,32] x)
        => (bool again, float[B,32] same, float[B,32] sum) {{
        again = Identity(go) same = Identity(x) {STEP} sum = Sub(next, older) }}> }}"""
NESTED = f"""(float[B,32] b, int64 n, bool start) => (float[B,32] y) {CONSTANTS} {{
    y = Loop(n, start, b) <body = g (int64 i, bool go, float[B,32] outer)
        => (bool again, float[B,32] chosen) {{
        again = Identity(go)
        inner = Loop(i, yes, outer) <body = h (int64 j, bool on, float[B,32] x)
            => (bool more, float[B,32] next) {{ more = Identity(on) {STEP} }}>
        is_early = Less(i, three)
        chosen = If(is_early) <
            then_branch = a () => (float[B,32] u) {{ m = MatMul(inner, table) u = Softmax(m) }},
            else_branch = c () => (float[B,32] v) {{ v = Identity(inner) }}> }}> }}"""
IN_A_BRANCH = f"""(float[B,32] b, int64 n, bool start) => (float[B,32] y) {CONSTANTS} {{
    y = If(start) <
        then_branch = a () => (float[B,32] u) {{
            u = Loop(n, yes, b) <body = h (int64 j, bool on, float[B,32] x)
                => (bool more, float[B,32] next) {{ more = Identity(on) {STEP} }}> }},
        else_branch = c () => (float[B,32] v) {{ v = Neg(b) }}> }}"""
SCAN = f"""(float[B,32] b, int64 n, bool start) => (float[32] y, float[32,B] all) {CONSTANTS} {{
    x0 = Gather(b, zero) columns = Transpose(b)
    y, all = Scan(x0, b, columns) <num_scan_inputs = 2, scan_input_axes = [0, 1],
        scan_input_directions = [0, 1], scan_output_axes = [1], scan_output_directions = [1],
        body = g (float[32] x, float[32] r, float[32] s) => (float[32] next, float[32] item) {{
            p = MatMul(x, w) q = Add(p, r) t = Tanh(q) u = Mul(t, s) next = Softmax(u)
            item = Mul(next, s) }}> }}"""
LOOPS = {
    "solver": SOLVER,
    "decoder": DECODER,
    "stacking": STACKING,
    "swapping": SWAPPING,
    "nested": NESTED,
    "in_a_branch": IN_A_BRANCH,
    "scan": SCAN,
}


def built(text, opset=20):
    model = parse(text, opset)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in WEIGHTS.items())
    return model


def on_device(model):
    welded = weld(model, "cuda", skip=["if-to-where", "scan"])
    assert custom_ops(welded).keys() & {"DeviceLoop", "DeviceIf"}
    assert not standard_ops(welded).keys() & {"Loop", "Scan", "If"}
    return welded


def feeds(name, batches=(7, 7, 7, 7, 1, 3, 6, 7, 7)):
    counts = (5, 2, 0, 1, 6, -3, 4, 3, 100 if name == "solver" else 7)
    for seed, (batch, count) in enumerate(zip(batches, counts, strict=False)):
        rows = floats(1 if name == "decoder" else batch, 32, seed=seed)
        yield {"b": rows, "n": np.array(count), "start": np.array(seed != 7)}


@pytest.mark.parametrize("name", LOOPS)
def test_follows_changing_shapes_counts_and_conditions(provider, name):
    model = built(LOOPS[name])
    welded = on_device(model)
    onnx.checker.check_model(welded, full_check=True)
    runner, restored = session(welded, provider), ortweld.restore(welded)
    for feed in feeds(name):
        expected = stock(model, feed)
        assert_all_same(runner.run(None, feed), expected, 1e-4)
        if provider == "cpu":
            assert_all_same(stock(welded, feed), expected, 1e-4)
            assert_all_same(stock(restored, feed), expected, 1e-4)
    assert_all_same(run_kernels(welded, feed, provider), expected, 1e-4)


@pytest.mark.conditional_nodes
@pytest.mark.parametrize("name", LOOPS)
def test_cuda_graph_replays_follow_the_count_and_the_condition(cuda, name):
    model, all_feeds = built(LOOPS[name]), list(feeds(name, [7] * 9))
    assert ortweld.rewrite(model, cuda).report.capture_blockers == []
    replay = CapturedRun(on_device(model), all_feeds[0], stock(model, all_feeds[0]))
    for feed in 2 * all_feeds:
        assert_all_same(replay(feed), stock(model, feed), 1e-4)


@pytest.mark.conditional_nodes
def test_each_shape_has_its_own_graph(cuda):
    model = built(STACKING)
    runner = session(on_device(model), cuda, enable_cuda_graph=1)
    all_feeds = list(feeds("stacking", [4, 9, 6]))
    replays = [CapturedRun(runner, x, stock(model, x), k) for k, x in enumerate(all_feeds)]
    for feed, replay in 4 * list(zip(all_feeds, replays, strict=True)):
        assert_all_same(replay(feed), stock(model, feed), 1e-4)


def test_the_counter_goes_past_one_batch_of_numbers(provider):
    model = built(STACKING)
    feed = next(feeds("stacking", [600]))
    assert_all_same(run_kernels(on_device(model), feed, provider), stock(model, feed), 1e-4)


GROWING = f"""(float[B,32] b, float[A,32] x0, int64 n, bool start) => (float[?,32] y) {CONSTANTS} {{
    y = Loop(n, start, x0) <body = g (int64 i, bool go, x) => (again, next) {{
        again = Identity(go) {STEP.replace("Add", "Mul")} }}> }}"""


def test_an_ordinary_run_follows_a_state_that_is_broadcast(provider):
    model = built(GROWING)
    runner = session(on_device(model), provider)
    for feed in feeds("growing"):
        feed["x0"] = floats(1, 32)
        assert_all_same(runner.run(None, feed), stock(model, feed), 1e-4)


@pytest.mark.conditional_nodes
def test_a_cuda_graph_refuses_such_a_state(cuda):
    model = built(GROWING)
    feed = next(feeds("growing")) | {"x0": floats(1, 32)}
    replay = CapturedRun(on_device(model), feed, stock(model, feed))
    with pytest.raises(Exception, match="cannot hold this loop: its state changes"):
        for _ in range(4):
            replay(feed)


def test_a_fault_in_the_body_fails_only_a_run_that_reaches_it(provider):
    model = built(GROWING)
    runner = session(on_device(model), provider)
    feed = {"b": floats(3, 32), "x0": floats(2, 32), "n": np.array(1), "start": np.array(True)}
    with pytest.raises(Exception, match=r"(?i)broadcast"):
        runner.run(None, feed)
    feed["n"] = np.array(0)
    assert_all_same(runner.run(None, feed), stock(model, feed))


def test_a_bad_index_in_the_body_is_treated_as_stock_treats_it(provider):
    model = built(STACKING.replace("Sub(rows, three)", "Add(rows, one)"))
    welded, feed = on_device(model), next(feeds("stacking"))
    if provider == "cuda":
        expected = session(model, provider).run(None, feed)
        assert_all_same(run_kernels(welded, feed, provider), expected, 1e-4)
        return
    with pytest.raises(Exception, match="out of"):
        run_kernels(welded, feed, provider)


@pytest.mark.parametrize(
    ("lengths", "message"), [((3, 2), "does not have 3 rows"), ((0, 0), "empty")]
)
def test_a_scan_fails_where_stock_s_does(provider, lengths, message):
    model = built(
        """(float[32] x0, float[T,32] a, float[T,32] c) => (float[32] y) {
        y = Scan(x0, a, c) <num_scan_inputs = 2, body = g (float[32] x, float[32] r, float[32] s)
            => (float[32] next) {
                p = MatMul(x, w) q = Add(p, r) t = Tanh(q) u = Mul(t, s) next = Softmax(u) }> }"""
    )
    feed = {"x0": floats(32), "a": floats(lengths[0], 32), "c": floats(lengths[1], 32)}
    with pytest.raises(Exception, match="Scan"):
        stock(model, feed)
    with pytest.raises(Exception, match=message):
        run_kernels(on_device(model), feed, provider)


def test_a_scan_that_stock_runs_faster_is_taken_only_on_request():
    model = built(SCAN.replace("q = Add(p, r) t = Tanh(q) u = Mul(t, s)", "u = Add(p, r)"))
    assert "a plain Scan is faster" in reasons(model, "cuda", skip=["fuse", "scan"])
    weld(model, "cuda", {"DeviceLoop": 1}, only=["device-loop"])


def test_threads_share_a_session(provider):
    model = built(NESTED)
    runner, all_feeds = session(on_device(model), provider), 3 * list(feeds("nested"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: runner.run(None, feed), all_feeds))
    for feed, result in zip(all_feeds, results, strict=True):
        assert_all_same(result, stock(model, feed), 1e-4)


ENDLESS = SOLVER.replace("Loop(n,", 'Loop("",').replace(
    "Greater(error, tolerance)", "Less(d0, half)"
)
ENDLESS = ENDLESS.replace("again =", "d0 = Neg(error) again =")


def test_a_loop_with_no_bound_can_be_terminated(provider):
    runner = session(ortweld.rewrite(built(ENDLESS), "cuda").model, provider)
    options = ort.RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate"):
        runner.run(None, next(feeds("solver")), options)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (ENDLESS, "could not be terminated"),
        (STACKING.replace("Loop(count, yes", "Loop(n, yes"), "depends on the data"),
        (STACKING.replace("Loop(count, yes", "Loop(count, start"), "depends on the data"),
        (
            SWAPPING.replace("sum = Sub(next, older)", "sum = Concat<axis = 0>(b, older)"),
            "change shape",
        ),
        (SWAPPING.replace("Softmax(t)", "RandomNormalLike(t)"), "the same numbers"),
        (
            SWAPPING.replace("Softmax(t)", "CumSum(t, i)"),
            "cannot hold next (CumSum): an operand is copied to the host",
        ),
    ],
    ids=["endless", "count", "condition", "growing", "random", "host"],
)
def test_explain_says_why_a_loop_stays(text, reason):
    model = built(text)
    assert "Loop" in standard_ops(ortweld.rewrite(model, "cuda").model)
    assert reason in reasons(model, "cuda")


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("scan_outputs", 3, "'scan_outputs' cannot be 3"),
        ("scan_outputs", 1, "must be a size"),
        ("scan_inputs", -1, "'scan_inputs' cannot be -1"),
        ("has_condition", 0, "has 3 outputs, but the node has 2"),
        ("count_is_size", 1, "trip count cannot have shape"),
    ],
)
def test_a_damaged_node_is_refused(attribute, value, message):
    welded = on_device(built(SOLVER))
    (node,) = (each for each in welded.graph.node if each.op_type == "DeviceLoop")
    kept = [each for each in node.attribute if each.name != attribute]
    del node.attribute[:]
    node.attribute.extend([*kept, onnx.helper.make_attribute(attribute, value)])
    with pytest.raises(Exception, match=message):
        session(welded).run(None, next(feeds("solver")))


@pytest.mark.parametrize(
    ("start", "step"),
    [("Equal(rank, one)", "Add(k, one)"), ("Identity(yes)", "Mul(k, zero)")],
    ids=["first condition", "state"],
)
def test_a_known_number_may_come_of_any_value(provider, start, step):
    model = parse(f"""(float[4] b, float[N] other, int64 n) => (float[4] y) {CONSTANTS} {{
        sizes = Shape(other) rank = Size(sizes) start = {start}
        y, steps = Loop(n, start, b, zero) <body = g (int64 i, bool go, float[4] x, int64 k)
            => (bool again, float[4] next, int64 counted) {{
            again = Identity(go) known = {step} counted = Add(known, i)
            shift = Cast<to = 1>(counted) next = Add(x, shift) }}> }}""")
    feed = {"b": floats(4), "other": floats(3), "n": np.array(3)}
    welded = weld(model, "cuda", {"DeviceLoop": 1}, only=["device-loop"])
    assert_all_same(run_kernels(welded, feed, provider), stock(model, feed))
