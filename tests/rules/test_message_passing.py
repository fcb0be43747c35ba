"""Scatters with their messages, softmaxes and Group, from the graphs that they replace."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import (
    CapturedRun,
    assert_all_same,
    assert_same,
    check_parity,
    floats,
    indices,
    parse,
    run_kernels,
    session,
    standard_ops,
    stock,
    sum_tolerance,
    type_name,
    weld,
)

pytestmark = pytest.mark.kernel
ROWS, EDGES = 60, 2500
CONSTANTS = """<int64[3] column = {-1, 1, 1}, int64[1] last = {-1}, int64[1] first = {0},
    float one = {1}, float low = {-1e30}, float tiny = {1e-16}>"""
INDEX = (
    "c = Reshape(dst, column) s = Shape(m) ix = Expand(c, s) sx = Shape(x) z = ConstantOfShape(sx)"
)
SUM = f'{INDEX} y = ScatterElements<reduction = "add">(z, ix, m)'
MEAN = f"""{INDEX} total = ScatterElements<reduction = "add">(z, ix, m)
    n = Shape<end = 1>(x) e = Shape(dst) zn = ConstantOfShape(n) ones = Expand(one, e)
    count = ScatterElements<reduction = "add">(zn, dst, ones)
    safe = Max(count, one) by = Reshape(safe, column) y = Div(total, by)"""


def graph_feed(heads, width, operand=(1, 1)):
    """Row 3 is a hub, and the last rows have no edges."""
    dst = indices(ROWS - 5, EDGES)
    dst[::3] = 3
    dst[1::7] -= ROWS
    return {
        "x": floats(ROWS, heads, width),
        "src": indices(2 * ROWS, EDGES, seed=2) - ROWS,
        "dst": dst,
        "w": floats(EDGES, *operand, seed=3),
    }


def layer(feed, body, outputs="float[N,?,?] y"):
    x, w = (",".join(map(str, feed[name].shape[1:])) for name in "xw")
    inputs = f"float[N,{x}] x, int64[E] src, {feed['dst'].dtype}[E] dst, float[E,{w}] w"
    return parse(f"({inputs}) => ({outputs}) {CONSTANTS} {{ {body} }}")


def assert_no_edge_tensors(welded):
    assert not standard_ops(welded).keys() & {
        "Expand",
        "Mul",
        "Add",
        "Relu",
        "Exp",
        "Div",
        "GatherND",
    }
    readers = [node for node in welded.graph.node if "x" in node.input and node.domain == ""]
    assert {node.op_type for node in readers} <= {"Shape"}


MESSAGES = {
    "gather": ("m = Gather(x, src)", "edge"),
    "gather_nd": ("k = Unsqueeze(src, last) m = GatherND(x, k)", "edge"),
    "per_edge": ("g = Gather<axis = -3>(x, src) m = Mul(w, g)", "edge"),
    "per_head": ("g = Gather(x, src) m = Mul(g, w)", "head"),
    "full_width": ("g = Gather(x, src) m = Mul(g, w)", "full"),
    "gine": ("g = Gather(x, src) a = Add(g, w) m = Relu(a)", "full"),
    "leaky": ("g = Gather(x, src) a = Add(w, g) m = LeakyRelu<alpha = 0.2>(a)", "head"),
    "activation_only": ("g = Gather(x, src) m = Relu(g)", "edge"),
}


def message_feed(name, heads, width):
    operand = {"edge": (1, 1), "head": (heads, 1), "full": (heads, width)}[MESSAGES[name][1]]
    return graph_feed(heads, width, operand)


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (1, 47), (4, 25), (8, 128), (2, 6)])
@pytest.mark.parametrize("name", MESSAGES)
def test_messages_are_made_inside_the_sum(provider, name, heads, width, deterministic):
    feed = message_feed(name, heads, width)
    model = layer(feed, f"{MESSAGES[name][0]} {SUM}")
    tolerance = 5 * sum_tolerance(provider)
    assert_no_edge_tensors(
        check_parity(
            model,
            feed,
            provider,
            {"Compute": 1},
            tolerance=tolerance,
            deterministic=deterministic,
        )
    )


def test_mean_takes_in_its_count(provider):
    feed = graph_feed(2, 20)
    model = layer(feed, f"m = Gather(x, src) {MEAN}")
    assert_no_edge_tensors(
        check_parity(model, feed, provider, {"Compute": 1}, tolerance=sum_tolerance(provider))
    )


def test_count_of_another_index_is_no_mean(provider):
    feed = graph_feed(2, 20)
    model = layer(
        feed,
        "m = Gather(x, src)"
        + MEAN.replace("(zn, dst, ones)", "(zn, src, ones)").replace("Shape(dst)", "Shape(src)"),
    )
    welded = check_parity(model, feed, provider, {"Compute": 2}, tolerance=sum_tolerance(provider))
    assert "Div" in standard_ops(welded)


@pytest.mark.parametrize(
    ("reset", "value", "reduction"),
    [("min", -3e38, "max"), ("max", 3e38, "min"), ("none", 0, "add"), ("none", 1, "mul")],
)
def test_include_self_false(provider, reset, value, reduction):
    feed = graph_feed(1, 36)
    feed["x"] = feed["x"] * 0.01 + 1
    body = f"""m = Gather(x, src) {INDEX} fill = ConstantOfShape<value = float[1] {{{value}}}>(s)
        start = ScatterElements<reduction = "{reset}">(x, ix, fill)
        y = ScatterElements<reduction = "{reduction}">(start, ix, m)"""
    assert_no_edge_tensors(
        check_parity(
            layer(feed, body), feed, provider, {"Compute": 1}, tolerance=sum_tolerance(provider)
        )
    )


def test_intermediates_that_others_read_stay(provider):
    feed = graph_feed(1, 8)
    model = layer(feed, f"g = Gather(x, src) m = Mul(g, w) {SUM}", "float[N,1,8] y, float[E,1,8] g")
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=sum_tolerance(provider))
    assert "Mul" not in standard_ops(welded)


@pytest.mark.parametrize("short", ["src", "dst", "w"])
def test_a_single_edge_operand_still_broadcasts(provider, short):
    feed = graph_feed(1, 8)
    model = layer(feed, f"g = Gather(x, src) m = Mul(g, w) {SUM}")
    for k, value in enumerate(model.graph.input[1:]):
        value.type.tensor_type.shape.dim[0].dim_param = f"E{k}"
    feed[short] = feed[short][:1]
    check_parity(model, feed, provider, {"Compute": 1}, tolerance=5 * sum_tolerance(provider))


SOFTMAX = """c = Reshape(dst, column) s = Shape(w) ix = Expand(c, s)
    n = Shape<end = 1>(x) rest = Shape<start = 1>(w) sz = Concat<axis = 0>(n, rest)
    z = ConstantOfShape(sz) fill = Expand(low, s)
    start = ScatterElements<reduction = "min">(z, ix, fill)
    top = ScatterElements<reduction = "max">(start, ix, w)
    shift = Gather(top, dst) centred = Sub(w, shift) e = Exp(centred)
    total = ScatterElements<reduction = "add">(z, ix, e) safe = Add(total, tiny)
    by = Gather(safe, dst) y = Div(e, by)"""


@pytest.mark.parametrize("heads", [1, 3, 4, 700])
def test_segment_softmax(provider, heads):
    feed = graph_feed(1, 1, (heads, 1))
    feed["w"] = feed["w"] * 5 - 200
    model = layer(feed, SOFTMAX, "float[E,?,1] y")
    ops = {"Compute": 1}
    welded = check_parity(model, feed, provider, ops, tolerance=2e-6)
    assert_no_edge_tensors(welded)
    # Most weights are tiny, so each is also held to its own size.
    actual, expected = run_kernels(welded, feed, provider)[0], stock(model, feed)[0]
    assert expected.min() > 1e-30
    np.testing.assert_allclose(actual, expected, rtol=2e-5)


@pytest.mark.parametrize(
    ("right", "other"),
    [("Exp(centred)", "Exp(w)"), ('"max"', '"min"'), ("(z, ix, e)", "(z, ix, w)")],
)
def test_what_is_almost_a_softmax_is_one_kernel_too(provider, right, other):
    feed = graph_feed(1, 1, (3, 1))
    feed["w"] = abs(feed["w"])
    model = layer(feed, SOFTMAX.replace(right, other), "float[E,?,1] y")
    assert_no_edge_tensors(check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-5))


ANY_WIDTH = {
    "distances": f"""a = Gather(x, src) b = Gather(x, dst) d = Sub(a, b) q = Abs(d) m = Mul(q, w)
        {SUM}""",
    "gates": f"g = Gather(x, src) t = Sigmoid(g) p = Mul(t, w) m = Max(p, g) {MEAN}",
}


@pytest.mark.parametrize("name", ANY_WIDTH)
def test_messages_whose_width_only_the_run_knows(provider, name):
    feed = graph_feed(2, 5)
    model = layer(feed, ANY_WIDTH[name])
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "C"
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-4)
    assert_no_edge_tensors(welded)
    runner = session(welded, provider)
    for width in (1, 0, 48, 5):
        feed["x"] = floats(ROWS, 2, width)
        assert_all_same(runner.run(None, feed), stock(model, feed), 1e-4)


def test_a_copy_of_messages_keeps_a_width_that_only_the_run_knows():
    feed = graph_feed(2, 5)
    model = layer(feed, f"g = Gather(x, src) p = Mul(g, w) m = Identity(p) {SUM}")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "C"
    welded = check_parity(model, feed, "cpu", {"Compute": 1}, tolerance=1e-4, skip=["tidy"])
    assert "Identity" not in standard_ops(welded)


def two_layers(feed):
    first = f"m = Gather(x, src) {SUM}".replace(" y =", " h =")
    second = """m2 = Gather(h, src) flat = Reshape(dst, last) c2 = Reshape(flat, column)
        s2 = Shape(m2)
        ix2 = Expand(c2, s2) sh = Shape(h) z2 = ConstantOfShape(sh)
        y = ScatterElements<reduction = "max">(z2, ix2, m2)"""
    return layer(feed, f"{first} {second}")


SHARED = {"Group": 1, "Compute": 2}


@pytest.mark.races
@pytest.mark.parametrize("edges", [0, 1, EDGES])
def test_layers_share_one_plan(provider, edges):
    feed = graph_feed(2, 16)
    model = two_layers(feed)
    feed |= {name: feed[name][:edges] for name in ("src", "dst", "w")}
    check_parity(model, feed, provider, SHARED, tolerance=sum_tolerance(provider))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_group_is_a_stable_sort_and_equals_its_definition(provider, is_sorted):
    feed = graph_feed(1, 4)
    if is_sorted:
        feed["dst"] = np.sort(feed["dst"] % ROWS)
    # Otherwise a plan that would not pay is left empty.
    welded = weld(two_layers(feed), provider, SHARED, deterministic=True)
    (group,) = (node for node in welded.graph.node if node.op_type == "Group")
    welded.graph.output.extend(v for v in welded.graph.value_info if v.name in group.output)
    rows = feed["dst"] % ROWS
    expected = [
        np.searchsorted(np.sort(rows), np.arange(ROWS + 1)),
        np.argsort(rows, kind="stable"),
    ]
    for outputs in (run_kernels(welded, feed, provider), stock(welded, feed)):
        assert_all_same(outputs[1:], [x.astype(np.int32) for x in expected])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("rows", [ROWS, 9 * EDGES])
def test_an_index_that_is_sorted_or_all_but(provider, dtype, rows):
    """A mean takes a plan at any size."""
    feed = graph_feed(1, 4) | {"x": floats(rows, 1, 4)}
    feed["dst"] = np.sort(1 + indices(rows - 2, EDGES, dtype=dtype))
    model = layer(feed, f"m = Gather(x, src) {MEAN}")
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-5)

    def changed(position, index):
        return feed | {"dst": np.where(np.arange(EDGES) == position, dtype(index), feed["dst"])}

    for other in (changed(0, -1), changed(1025, 0), changed(EDGES - 1, 0)):
        assert_all_same(run_kernels(welded, other, provider), stock(model, other), 1e-5)
    for bad in (changed(0, np.iinfo(dtype).min), changed(EDGES - 1, rows)):
        with pytest.raises(Exception, match="out of range"):
            run_kernels(welded, bad, provider)


@pytest.mark.races
def test_a_changed_index_in_the_same_buffer_is_planned_again(provider):
    feed = graph_feed(1, 16)
    model = two_layers(feed)
    runner = session(weld(model, provider, SHARED), provider)
    for seed, order in enumerate([np.array, np.array, np.sort, np.sort, np.array]):
        feed["dst"][:] = order(indices(ROWS, EDGES, seed=seed))
        assert_all_same(runner.run(None, feed), stock(model, feed), sum_tolerance(provider))


@pytest.mark.races
def test_constant_index_is_planned_in_advance(provider):
    feed = graph_feed(1, 16)
    model = two_layers(feed)
    model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop("dst") % 50, "dst"))
    del model.graph.input[2]
    welded = check_parity(model, feed, provider, {"Compute": 2}, tolerance=sum_tolerance(provider))
    assert all(node.input[-1] for node in welded.graph.node if node.op_type == "Compute")
    with pytest.raises(Exception, match=r"index 49 is out of range \[-40, 39\]"):
        run_kernels(welded, feed | {"x": feed["x"][:40], "src": feed["src"] % 40}, provider)


@pytest.mark.parametrize("name", ["src", "dst"])
def test_bad_edge_fails_the_run(provider, name):
    feed = graph_feed(1, 16)
    runner = session(weld(two_layers(feed), provider, SHARED), provider)
    bad = feed | {name: np.where(np.arange(EDGES) == 1234, ROWS, feed[name])}
    message = rf"index {ROWS} is out of range \[-{ROWS}, {ROWS - 1}\]"
    for _ in range(2):  # on CUDA the first run waits for its check at another point
        with pytest.raises(Exception, match=message):
            runner.run(None, bad)
        assert_all_same(runner.run(None, feed), stock(two_layers(feed), feed), 1e-4)


@pytest.mark.races
def test_cuda_graph_replays_plan_again(cuda):
    feed = graph_feed(1, 16)
    model = two_layers(feed)
    replay = CapturedRun(weld(model, cuda, SHARED), feed, [feed["x"]])
    for seed in range(5):
        feed["dst"] = indices(ROWS, EDGES, seed=seed)
        assert_all_same(replay(feed), stock(model, feed), 1e-4)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64])
@pytest.mark.parametrize("width", [5, 80])
@pytest.mark.parametrize("mean", [False, True])
def test_products_round_and_sums_round_once(provider, dtype, width, mean):
    feed = graph_feed(1, width)
    # Sums of these are exact in float32, so only the roundings to `dtype` show.
    feed |= {name: (np.round(feed[name] * 16) / 16).astype(dtype) for name in "xw"}
    text = onnx.printer.to_text(
        layer(feed, f"g = Gather(x, src) m = Mul(g, w) {MEAN if mean else SUM}")
    )
    model = onnx.parser.parse_model(text.replace("float[", f"{type_name(dtype)}["))
    model.graph.initializer.extend([onnx.numpy_helper.from_array(np.ones((), dtype), "unit")])
    zero = onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(np.zeros(1, dtype)))
    for node in model.graph.node:
        node.input[:] = ["unit" if name == "one" else name for name in node.input]
        node.attribute.extend([zero] * (node.op_type == "ConstantOfShape"))

    total = np.zeros(feed["x"].shape)
    np.add.at(total, feed["dst"], (feed["x"][feed["src"]] * feed["w"]).astype(np.float64))
    count = np.maximum(np.bincount(feed["dst"] % ROWS, minlength=ROWS), 1)[:, None, None]
    expected = total.astype(dtype) / count.astype(dtype) if mean else total.astype(dtype)
    # For the CPU, float16 is not rounded between nodes.
    welded = weld(model, "cuda" if dtype == np.float16 else provider, {"Compute": 1})
    assert_same(run_kernels(welded, feed, provider)[0], expected)


def test_an_index_that_is_computed_from_the_size_of_its_updates(provider):
    model = parse(
        """(float[N,4] x, float[M,4] z) => (float[M,4] y, float[N,4] h)
        <int64[1] one = {1}, int64[1] zero = {0}> {
            h = Relu(x) s = Shape(h) n = Gather(s, zero) c = Unsqueeze(n, one) i = Expand(c, s)
            y = ScatterElements<reduction = "add">(z, i, h) }"""
    )
    feed = {"x": floats(5, 4), "z": floats(9, 4)}
    check_parity(model, feed, provider, {"Compute": 1}, tolerance=sum_tolerance(provider))
