"""DeviceIf: an If that a CUDA graph can hold. On the CPU its kernel runs the same nested models."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from harness import (
    CapturedRun,
    assert_all_same,
    custom_ops,
    floats,
    indices,
    parse,
    reasons,
    run_kernels,
    run_profiled,
    session,
    skip_before,
    standard_ops,
    stock,
    weld,
)

import ortweld
from ortweld.customops.library import onnxruntime_release
from ortweld.customops.schemas import KERNELS_ONLY_KEY
from ortweld.customops.session import WeldedSession

pytestmark = pytest.mark.kernel
IMAGE = "float[?,12,8,8]"
WEIGHTS = {
    "kernel": floats(12, 12, 3, 3) / 8,
    "bias": floats(12, seed=1),
    "scale": 1 + floats(12, seed=2) ** 2,
    "qkv": floats(192, 64, seed=3) / 8,
    "gain": floats(64, seed=4),
}
CONV = "t = Conv<pads = [1,1,1,1]>(x, kernel, bias) u = Add(t, x) a = Relu(u)"
ATTENTION = """
    to = Constant<value_ints = [0, 0, 64]>() rows = Reshape(x, to)
    n = LayerNormalization(rows, gain) w = Transpose(qkv) p = MatMul(n, w)
    q, k, v = Split<axis = -1, num_outputs = 3>(p) kt = Transpose<perm = [0,2,1]>(k)
    s = MatMul(q, kt) e = Softmax(s) o = MatMul(e, v) a = Reshape<allowzero = 1>(o, sizes)"""
SIDES = {
    "conv": (CONV, "b = Identity(x)"),
    "attention": (ATTENTION, "b = Identity(x)"),
    "both": (
        CONV,
        """h = BatchNormalization(x, scale, bias, bias, scale)
           b = MaxPool<kernel_shape = [3,3], pads = [1,1,1,1]>(h)""",
    ),
    "uneven_concat": (
        f"""{CONV.replace("a =", "r =")} cut = Constant<value_ints = [5, 7]>()
            lo, hi = Split<axis = 1>(r, cut) a = Concat<axis = 1>(hi, lo)""",
        "b = Neg(x)",
    ),
    "own_ops": (
        CONV.replace("a =", "r =") + " big = Less(r, x) e = Sqrt(r) a = Where(big, e, t)",
        "b = Identity(x)",
    ),
    "nested": (
        f"""top = ReduceMax<keepdims = 0>(x) five = Constant<value_float = 5.0>()
            d = Greater(top, five)
            a = If(d) <then_branch = g () => ({IMAGE} r) {{ {CONV.replace("a =", "r =")} }},
                       else_branch = h () => ({IMAGE} z) {{
                           z = Conv<pads = [1,1,1,1]>(x, kernel) }}>""",
        "b = Identity(x)",
    ),
}


def with_weights(graph, opset=20):
    model = parse(graph, opset)
    for name, array in WEIGHTS.items():
        if f" {name}" in graph or f"({name}" in graph:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def gated(sides, spelling="If"):
    yes, no = SIDES.get(sides, sides)
    choice = f"{yes} {no} y = Where(c, a, b)"
    if spelling == "If":
        choice = f"""y = If(c) <then_branch = yes () => ({IMAGE} a) {{ {yes} }},
                                else_branch = no () => ({IMAGE} b) {{ {no} }}>"""
    return with_weights(
        f"""(float[B,12,8,8] x) => ({IMAGE} y) <float zero = {{0}}> {{
            sizes = Shape(x) m = ReduceSum<keepdims = 0>(x) c = Greater(m, zero) {choice} }}"""
    )


def on_device(model, **options):
    welded = weld(model, "cuda", skip=["if-to-where"], **options)
    assert "DeviceIf" in custom_ops(welded)
    assert "If" not in standard_ops(welded)
    return welded


def feeds(batches=(2, 2, 2, 2, 1, 5, 5, 3, 4, 6, 7, 2)):
    for seed, batch in enumerate(batches):
        yield {"x": floats(batch, 12, 8, 8, seed=seed) + (1, -1, 4, -1)[seed % 4]}


@pytest.mark.parametrize("sides", SIDES)
def test_follows_changing_shapes_and_conditions(provider, sides):
    model = gated(sides)
    welded = on_device(model)
    onnx.checker.check_model(welded, full_check=True)
    runner = session(welded, provider)
    for feed in feeds():
        assert_all_same(runner.run(None, feed), stock(model, feed), 2e-4)
    for feed in feeds([2, 2]):
        expected = stock(model, feed)
        assert_all_same(run_kernels(welded, feed, provider), expected, 2e-4)
        assert_all_same(stock(welded, feed), expected, 2e-4)
        assert_all_same(stock(ortweld.restore(welded), feed), expected, 2e-4)


@pytest.mark.conditional_nodes
@pytest.mark.parametrize("sides", SIDES)
def test_cuda_graph_replays_follow_the_condition(cuda, sides):
    model, all_feeds = gated(sides), list(feeds([3] * 9))
    assert ortweld.rewrite(model, cuda).report.capture_blockers == []
    replay = CapturedRun(on_device(model), all_feeds[0], [all_feeds[0]["x"]])
    for feed in all_feeds:
        assert_all_same(replay(feed), stock(model, feed), 2e-4)


def test_a_where_runs_one_side_only(provider):
    model = gated("both", "Where")
    welded = on_device(model, dims={"B": 100_000})
    assert "Conv" not in standard_ops(welded)
    for feed in feeds([2, 2]):
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 2e-4)


@pytest.mark.conditional_nodes
def test_several_outputs_of_every_origin(provider):
    outputs = f"{IMAGE} {{0}}0, {IMAGE} {{0}}1, float[2,40] {{0}}2, int64[1] {{0}}3".format
    model = with_weights(
        f"""(bool c, float[B,12,8,8] x, float[2,40] z, int64[1] n) => ({outputs("y")}) {{
            y0, y1, y2, y3 = If(c) <
                then_branch = yes () => ({outputs("a")}) {{
                    {CONV} a0 = Identity(a) a1 = Identity(a) a2 = Identity(z)
                    a3 = Constant<value_ints = [7]>() }},
                else_branch = no () => ({outputs("b")}) {{
                    b0 = Identity(x) b1 = Identity(x) to = Constant<value_ints = [2, 40]>()
                    b2 = ConstantOfShape(to) b3 = Neg(n) }}> }}"""
    )
    welded, feed = on_device(model), {**next(feeds()), "z": floats(2, 40), "n": indices(9, 1)}
    all_feeds = [{**feed, "c": np.array(k % 2 == 0)} for k in range(5)]
    for each in all_feeds[:2]:
        assert_all_same(run_kernels(welded, each, provider), stock(model, each), 2e-4)
        assert_all_same(stock(welded, each), stock(model, each), 2e-4)
    if provider == "cuda":
        replay = CapturedRun(welded, all_feeds[0], stock(model, all_feeds[0]))
        for each in all_feeds:
            assert_all_same(replay(each), stock(model, each), 2e-4)


def test_an_empty_batch(provider):
    model, feed = gated("attention"), {"x": floats(0, 12, 8, 8)}
    assert_all_same(run_kernels(on_device(model), feed, provider), stock(model, feed))
    softmax = gated(("a = Neg(x)", "b = Softmax(x)"))
    runner = session(on_device(softmax), provider)
    for _ in range(2):  # the second run knows the result's shape
        assert_all_same(runner.run(None, feed), stock(softmax, feed))


def test_concurrent_runs(provider):
    model = gated("nested")
    runner, all_feeds = session(on_device(model), provider), list(feeds())
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: runner.run(None, feed), all_feeds * 20))
    expected = [stock(model, feed) for feed in all_feeds] * 20
    for pair in zip(results, expected, strict=True):
        assert_all_same(*pair, 2e-4)


@pytest.mark.conditional_nodes
@pytest.mark.parametrize("sides", ["uneven_concat", "attention", "nested"])
def test_graphs_for_several_shapes_and_ordinary_runs_share_a_session(cuda, sides):
    model = gated(sides)
    runner = session(on_device(model), cuda, enable_cuda_graph=1)
    replays = {}
    for graph_id, batch in {1: 2, 2: 7, -1: 9}.items():  # -1 is never captured
        feed = next(feeds([batch]))
        replays[batch] = CapturedRun(runner, feed, [feed["x"]], graph_id)
    for feed in feeds([2, 7, 9, 9, 7, 2] * 2 + [9] * 140 + [2, 2, 7, 7]):
        assert_all_same(replays[len(feed["x"])](feed), stock(model, feed), 2e-4)


def shapes_follow_inputs(model):
    (node,) = (node for node in model.graph.node if node.op_type == "DeviceIf")
    return "shapes_follow_inputs" in {attribute.name for attribute in node.attribute}


@pytest.mark.parametrize("sides", ["conv", "attention", "nested"])
def test_shapes_that_the_inputs_decide_are_marked(sides):
    assert shapes_follow_inputs(on_device(gated(sides)))


def sides_that_differ_in_shape():
    """Only the names say that x and z are alike."""
    return parse(
        """(bool c, bool d, float[B,4] x, float[B,4] z) => (float[B,4] y) {
            y = If(c) <else_branch = e () => (float[B,4] b) { b = Softmax(x) },
                then_branch = t () => (float[B,4] a) {
                    a = If(d) <then_branch = tt () => (float[B,4] p) { p = Softmax(x) },
                               else_branch = te () => (float[B,4] q) { q = Softmax(z) }> }> }"""
    )


def test_a_shape_that_depends_on_a_nested_condition(provider):
    model = sides_that_differ_in_shape()
    welded = on_device(model)
    assert not shapes_follow_inputs(welded)
    runner = session(welded, provider)
    for inner in (True, True, False, False, True):
        feed = {"c": np.array(True), "d": np.array(inner), "x": floats(2, 4), "z": floats(3, 4)}
        assert_all_same(runner.run(None, feed), stock(model, feed), 1e-6)


@pytest.mark.conditional_nodes
def test_capture_fails_each_time_if_the_sides_differ_in_shape(cuda):
    """Were the capture not spoiled, the second run would replay half a graph without an error."""
    feed = {"c": np.array(False), "d": np.array(True), "x": floats(2, 4), "z": floats(3, 4)}
    replay = CapturedRun(on_device(sides_that_differ_in_shape()), feed, [feed["x"]])
    for _ in range(2):
        with pytest.raises(Exception, match=r"cannot hold this If.*differ in shape"):
            replay(feed)


@pytest.mark.conditional_nodes
@pytest.mark.parametrize(
    "options",
    [
        {"prefer_nhwc": 1},
        {"cudnn_conv_algo_search": "HEURISTIC", "cudnn_conv_use_max_workspace": 0},
        {"cudnn_conv_algo_search": "DEFAULT", "cudnn_conv1d_pad_to_nc1d": 1},
    ],
    ids=str,
)
def test_branches_run_under_the_provider_s_options(cuda, options):
    model = gated("both")
    welded = on_device(model)
    all_feeds = list(feeds([2] * 4))
    runner = session(welded, cuda, **options)
    captured = session(welded, cuda, enable_cuda_graph=1, **options)
    replay = CapturedRun(captured, all_feeds[0], [all_feeds[0]["x"]])
    for feed in all_feeds:
        assert_all_same(runner.run(None, feed), stock(model, feed), 2e-4)
        assert_all_same(replay(feed), stock(model, feed), 2e-4)


def test_on_the_cpu_its_branches_start_no_threads():
    model = gated("both")
    runner = session(on_device(model), threads=1)
    before = set(Path("/proc/self/task").iterdir())
    for feed in feeds([2, 2]):
        assert_all_same(runner.run(None, feed), stock(model, feed), 2e-4)
    assert set(Path("/proc/self/task").iterdir()) <= before


def test_nested_models_in_a_data_file_load_or_the_cause_is_named(tmp_path):
    model = gated("conv")
    path = tmp_path / "moved.onnx"
    options = {"convert_attribute": True, "size_threshold": 100}
    onnx.save(on_device(model), path, save_as_external_data=True, **options)
    settings = ort.SessionOptions()
    settings.add_session_config_entry(KERNELS_ONLY_KEY, "1")
    if onnxruntime_release() <= (1, 26):
        with pytest.raises(Exception, match=r"cannot read the attribute 'then_model'.*\.data"):
            WeldedSession(path, settings, ["CPUExecutionProvider"])
        return
    skip_before(1, 32)
    feed = next(feeds())
    result = WeldedSession(path, settings, ["CPUExecutionProvider"]).run(None, feed)
    assert_all_same(result, stock(model, feed), 2e-4)


def test_only_the_branch_taken_can_fail_and_it_names_its_node(provider):
    model = parse(
        """(bool c, float[B,K] x, float[K,4] w, float[K,4] v) => (float[B,4] y) {
            y = If(c) <then_branch = t () => (float[B,4] a) { p = MatMul(x, w) a = Softmax(p) },
                else_branch = e () => (float[B,4] b) {
                    n = Neg(x) [second_head] q = MatMul(n, v) b = Softmax(q) }> }"""
    )
    feed = {"c": np.array(True), "x": floats(2, 3), "w": floats(3, 4), "v": floats(5, 4)}
    runner = session(on_device(model), provider)
    for _ in range(2):
        assert_all_same(runner.run(None, feed), stock(model, feed), 1e-5)
        with pytest.raises(Exception, match=r"second_head.*dimension mismatch"):
            runner.run(None, feed | {"c": np.array(False)})


def test_a_bad_index_fails_the_run_only_where_it_is_used(provider):
    model = parse(
        """(bool c, float[N,16] x, int64[E,1] i, float[E,16] u) => (float[N,16] y) {
            y = If(c) <then_branch = t () => (float[N,16] a) {
                    [pool] s = ScatterND<reduction = "add">(x, i, u) a = Softmax(s) },
                else_branch = e () => (float[N,16] b) { b = Identity(x) }> }"""
    )
    good = {"c": np.array(True), "x": floats(9, 16), "i": indices(9, 30, 1), "u": floats(30, 16)}
    bad, runner = good | {"i": good["i"] + 5}, session(on_device(model), provider)
    for _ in range(3):
        assert_all_same(runner.run(None, good), stock(model, good), 1e-5)
        assert_all_same(runner.run(None, bad | {"c": np.array(False)}), [good["x"]])
        with pytest.raises(Exception, match=r"pool.*index"):
            runner.run(None, bad)


def test_tf32_follows_the_provider(cuda):
    model = parse(
        """(bool c, float[512,512] x) => (float[512,512] y) {
            y = If(c) <then_branch = t () => (float[512,512] a) {
                    p = MatMul(x, x) a = Trilu(p) },
                else_branch = e () => (float[512,512] b) { b = Identity(x) }> }"""
    )
    feed = {"c": np.array(True), "x": floats(512, 512)}
    welded, (exact,) = on_device(model), stock(model, feed)
    full, rough = (
        np.abs(session(welded, cuda, use_tf32=flag).run(None, feed)[0] - exact).max()
        for flag in (0, 1)
    )
    assert full < 5e-4 < 5e-3 < rough


def test_on_the_cpu_it_is_the_stock_if(tmp_path):
    skip_before(1, 27)
    model, feed = gated("own_ops"), next(feeds())
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    options.log_severity_level = 4
    runner = WeldedSession(on_device(model).SerializeToString(), options, ["CPUExecutionProvider"])
    assert_all_same(runner.run(None, feed), stock(model, feed), 1e-5)
    ops = [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node]
    assert "If" in ops
    assert "DeviceIf" not in ops


def test_weights_are_stored_once_and_may_stay_in_their_file(provider, tmp_path):
    model, feed = gated("nested"), next(feeds())
    expected = stock(model, feed)
    assert on_device(model).SerializeToString().count(WEIGHTS["kernel"].tobytes()) == 1
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, size_threshold=1000)
    ortweld.rewrite_file(tmp_path / "in.onnx", tmp_path / "out.onnx", "cuda")
    assert WEIGHTS["kernel"].tobytes() not in (tmp_path / "out.onnx").read_bytes()
    welded = onnx.load(tmp_path / "out.onnx")
    assert "DeviceIf" in custom_ops(welded)
    assert_all_same(run_kernels(welded, feed, provider), expected, 2e-4)


def test_equal_layers_carry_equal_models_with_their_own_names():
    layer = """{y} = If(c) <then_branch = t{y} () => (float[?,12,8,8] a{y}) {{
            [conv_{y}] a{y} = Conv<pads = [1,1,1,1]>({x}, {w}) }},
        else_branch = e{y} () => (float[?,12,8,8] b{y}) {{ b{y} = Identity({x}) }}>""".format
    model = parse(
        f"""(bool c, float[2,12,8,8] x, float[12,12,3,3] v, float[12,12,3,3] w) => ({IMAGE} z) {{
            {layer(x="x", y="y", w="v")} {layer(x="y", y="z", w="w")} }}"""
    )
    first, second = ({a.name: a for a in n.attribute} for n in on_device(model).graph.node)
    assert first["then_model"] == second["then_model"]
    assert (first["then_names"].s, second["then_names"].s) == (b"conv_y", b"conv_z")


def test_the_last_steps_of_a_gate_are_one_kernel(provider):
    model = with_weights(
        f"""(float[2,12,8,8] x, float[1] score) => ({IMAGE} y)
            <float zero = {{0}}, float[1] shift = {{0.5}}, int64 first = {{0}}> {{
            shifted = Add(score, shift) m = Gather(shifted, first) c = Greater(m, zero)
            y = If(c) <then_branch = yes () => ({IMAGE} a) {{ {CONV} }},
                       else_branch = no () => ({IMAGE} b) {{ b = Identity(x) }}> }}"""
    )
    welded = weld(model, "cuda", {"Compute": 1, "DeviceIf": 1})
    assert not standard_ops(welded)
    for score in (-0.4, -0.6):
        feed = {**next(feeds()), "score": np.float32([score])}
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 2e-4)


@pytest.mark.parametrize(
    "head",
    [
        "v = Unsqueeze(pooled, first) w = Unsqueeze(scale, first) s = Gemm<transB=1>(v, w, shift)",
        "w = Unsqueeze(scale, last) p = MatMul(pooled, w) s = Add(p, shift)",
    ],
)
def test_a_gate_s_product_joins_its_kernel(provider, head):
    model = with_weights(
        f"""(float[2,12,8,8] x) => ({IMAGE} y) <float zero = {{0}}, float[1] shift = {{0.5}},
                int64[1] first = {{0}}, int64[1] last = {{1}}, int64[3] axes = {{0, 2, 3}}> {{
            pooled = ReduceMean<keepdims = 0>(x, axes) {head} c = Greater(s, zero)
            y = If(c) <then_branch = yes () => ({IMAGE} a) {{ {CONV} }},
                       else_branch = no () => ({IMAGE} b) {{ b = Identity(x) }}> }}"""
    )
    welded = weld(model, "cuda", {"Compute": 1, "DeviceIf": 1})
    assert not {"Gemm", "MatMul", "Mul", "ReduceSum"} & set(standard_ops(welded))
    for feed in feeds([2, 2]):
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 2e-4)


def test_a_branch_with_a_node_that_nothing_reads(provider):
    model = gated((f"spare = Mul(qkv, m) {CONV}", "b = Identity(x)"))
    welded, feed = weld(model, "cuda", skip=["tidy", "if-to-where"]), next(feeds())
    assert custom_ops(welded)["DeviceIf"] == 1
    assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 2e-4)


OBSTACLES = {
    "every replay would draw": "[cause] r = RandomNormalLike(x) a = Add(r, x)",
    "depends on the data": """[cause] k = NonZero(x) f = Cast<to = 1>(k)
        s = ReduceSum<keepdims = 0>(f) a = Add(x, s)""",
    "no kernel on the device": """to = Constant<value_ints = [-1, 8, 8]>() r = Reshape(x, to)
        [cause] d = Det(r) s = ReduceSum<keepdims = 0>(d) a = Add(x, s)""",
    "it reads strings": """text = Constant<value = string {"1.5"}>()
        [cause] k = Cast<to = 1>(text) s = Softmax(x) a = Mul(s, k)""",
    "control flow": f"""[cause] l = Loop("", c, x) <body = g (int64 i, bool go, {IMAGE} v)
            => (bool on, {IMAGE} w) {{ on = Identity(go) w = Softmax(v) }}>
        a = Reshape(l, sizes)""",
}


@pytest.mark.parametrize("why", OBSTACLES)
def test_what_cannot_be_recorded_stays_an_if_and_the_cause_is_named(why):
    model = gated((OBSTACLES[why], "b = Identity(x)"))
    found = reasons(model, "cuda")
    assert "a CUDA graph cannot hold cause" in found
    assert why in found
    assert "If" in standard_ops(ortweld.rewrite(model, "cuda").model)


def test_ifs_nested_past_the_limit_stay_ifs(provider):
    inner = "r20 = Softmax(x)"
    for k in reversed(range(20)):
        inner = f"""r{k} = If(c) <then_branch = t{k} () => (float[2,4] r{k + 1}) {{ {inner} }},
            else_branch = e{k} () => (float[2,4] s{k}) {{ s{k} = Identity(x) }}>"""
    model = parse(f"(bool c, float[2,4] x) => (float[2,4] r0) {{ {inner} }}")
    welded = weld(model, "cuda", {"DeviceIf": 1}, only=["device-if"])
    assert standard_ops(welded)["If"] == 4
    feed = {"c": np.array(True), "x": floats(2, 4)}
    outputs, ran = run_profiled(welded, feed, provider)
    assert "DeviceIf" in dict(ran)
    assert_all_same(outputs, stock(model, feed), 1e-6)
