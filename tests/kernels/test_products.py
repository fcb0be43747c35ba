"""16-bit products on the CPU: each way to multiply, with what joins a product in its program.

Small whole numbers make every sum exact, whatever its order, so results are compared bit for bit.
"""

import itertools

import ml_dtypes
import numpy as np
import pytest
from harness import (
    assert_same,
    custom_ops,
    floats,
    parse,
    run_kernels,
    session,
    signature,
    skip_before,
    standard_ops,
    stock,
    text_attribute,
    weld,
)
from onnx import TensorProto, numpy_helper

import ortweld

pytestmark = pytest.mark.kernel
BF16 = ml_dtypes.bfloat16


def whole(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(BF16)


def wide(x):
    return x.astype(np.float32)


def rounded(x):
    return wide(x.astype(BF16))


def model_of(feed, body, rank, **weights):
    model = parse(f"({signature(feed)}) => (bfloat16[{','.join('?' * rank)}] y) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def check(model, feed, expected, ops, tolerance=0.0, **options):
    """Nothing but the kernels is left, and their definitions agree."""
    welded = weld(model, "cpu", ops, **options)
    assert not standard_ops(welded)
    expected = expected.astype(BF16)
    for threads in (1, 3):
        # The sign of a sum of zeros depends on its order.
        assert_same(run_kernels(welded, feed, "cpu", threads)[0] + 0, expected + 0, tolerance)
    if "imitate" not in options:
        restored = ortweld.restore(welded)
        assert_same(session(restored).run(None, feed)[0] + 0, expected + 0, tolerance)
    return welded


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [
        (1, 700, 300),
        (3, 33, 7),
        (4, 1001, 301),
        (7, 133, 2500),
        (7, 1043, 1700),
        (11, 210, 100),
        (15, 900, 610),
        (17, 1, 1),
        (20, 1100, 1000),
        (64, 1056, 290),
        (40, 70, 3),
        (31, 31, 15),
        (33, 385, 65),
        (300, 64, 33),
        (270, 530, 130),
        (150, 333, 36),
    ],
)
def test_bias_activation_and_residual_join_the_product(way, rows, depth, width, transposed):
    w, bias = whole(depth, width), whole(width)
    feed = {"x": whole(rows, depth), "r": whole(rows, width, seed=1)}
    body = f"p = Gemm<transB = {transposed}>(x, w, bias) a = Relu(p) y = Add(a, r)"
    model = model_of(feed, body, 2, w=w.T.copy() if transposed else w, bias=bias)
    expected = np.maximum(rounded(wide(feed["x"]) @ wide(w) + wide(bias)), 0) + wide(feed["r"])
    check(model, feed, expected, {"Compute": 1})


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [0, 1])
def test_each_number_of_rows_is_grouped_whole(transposed):
    w = whole(70, 83)
    for rows in range(1, 18):
        feed, body = {"x": whole(rows, 70)}, f"y = Gemm<transB = {transposed}>(x, w)"
        model = model_of(feed, body, 2, w=w.T.copy() if transposed else w)
        check(model, feed, wide(feed["x"]) @ wide(w), {"Compute": 1})


@pytest.mark.parametrize("shape", [(6, 1), (3, 1, 40), (1, 6, 40), (2, 3, 6, 40), ()])
def test_what_follows_a_product_may_broadcast_either_way(shape):
    feed, w = {"x": whole(3, 6, 9), "r": whole(*shape)}, whole(9, 40)
    model = model_of(feed, "p = MatMul(x, w) y = Mul(p, r)", max(len(shape), 3), w=w)
    check(model, feed, rounded(wide(feed["x"]) @ wide(w)) * wide(feed["r"]), {"Compute": 1})


def test_a_value_that_is_read_elsewhere_ends_the_program():
    feed, w = {"x": whole(7, 9)}, whole(9, 9)
    body = "p = MatMul(x, w) n = Neg(p) a = Abs(n) q = MatMul(a, w) y = Add(q, n)"
    n = -rounded(wide(feed["x"]) @ wide(w))
    welded = weld(model_of(feed, body, 2, w=w), "cpu", {"Compute": 3})
    expected = (rounded(abs(n) @ wide(w)) + n).astype(BF16)
    assert_same(run_kernels(welded, feed, "cpu")[0] + 0, expected + 0)


@pytest.mark.parametrize("result", ["bfloat16", "float"])
@pytest.mark.parametrize("has_nans", [False, True])
def test_rounding_is_to_nearest_even_with_or_without_nans(result, has_nans):
    """Each bf16 number, with the low halves on both sides of a tie."""
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    x = x.ravel() if has_nans else x[~np.isnan(x)]
    to = TensorProto.BFLOAT16 if result == "bfloat16" else TensorProto.FLOAT
    body = f"r = Cast<to = {TensorProto.BFLOAT16}>(x) y = Cast<to = {to}>(r)"
    welded = weld(parse(f"(float[N] x) => ({result}[N] y) {{ {body} }}"), "cpu", {"Compute": 1})
    with np.errstate(invalid="ignore"):
        assert_same(wide(run_kernels(welded, {"x": x}, "cpu")[0]), rounded(x))


def test_nodes_with_one_program_keep_their_own_shapes():
    """They share what is known of recent shapes, and there are more of those than are kept."""
    u, w = whole(9, 20), whole(20, 5)
    graph = "(bfloat16[N,9] x) => (bfloat16[N,5] y) { h = MatMul(x, u) y = MatMul(h, w) }"
    model = parse(graph)
    model.graph.initializer.extend(
        [numpy_helper.from_array(u, "u"), numpy_helper.from_array(w, "w")]
    )
    running = session(weld(model, "cpu", {"Compute": 2}))
    for rows in (*range(12), 3, 11, 0):
        x = whole(rows, 9)
        expected = (rounded(wide(x) @ wide(u)) @ wide(w)).astype(BF16)
        assert_same(running.run(None, {"x": x})[0] + 0, expected + 0)


@pytest.mark.parametrize("depth", [3, 16, 21])
def test_infinities_do_not_leak_into_a_neighbouring_row(depth):
    feed = {"a": np.ones((2, 70, depth), BF16), "b": np.ones((2, depth, 1), BF16)}
    feed["a"][:, 1::2, [0, -1]] = np.inf
    expected = np.tile([[depth], [np.inf]], (2, 35, 1))
    check(model_of(feed, "y = MatMul(a, b)", 3), feed, expected, {"CpuCompute": 1})


def test_infinities_do_not_leak_through_the_padding(way):
    feed, w = {"x": np.ones((18, 211), BF16)}, np.ones((211, 19), BF16)
    feed["x"][2, 210], w[210, 18] = np.inf, np.inf
    expected = np.full((18, 19), 211.0)
    expected[2], expected[:, 18] = np.inf, np.inf
    check(model_of(feed, "y = MatMul(x, w)", 2, w=w), feed, expected, {"Compute": 1})


@pytest.mark.parametrize(("name", "expected"), [("float32", 2.0**-30), ("emulated", 0)])
def test_only_the_bf16_instructions_flush_subnormals(monkeypatch, name, expected):
    monkeypatch.setenv("ORTWELD_BF16", name)
    feed, w = {"x": np.full((17, 128), 2.0**-130).astype(BF16)}, np.full((128, 64), 2.0**93, BF16)
    welded = weld(model_of(feed, "y = MatMul(x, w)", 2, w=w), "cpu")
    assert_same(run_kernels(welded, feed, "cpu")[0], np.full((17, 64), expected, BF16))


def test_an_unknown_way_fails_the_load(monkeypatch):
    welded = weld(model_of({"x": whole(2, 2)}, "y = MatMul(x, x)", 2), "cpu")
    monkeypatch.setenv("ORTWELD_BF16", "quick")
    with pytest.raises(Exception, match="ORTWELD_BF16"):
        session(welded)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3, 37, 40), (2, 3, 40, 70)),
        ((2, 1, 3, 40), (3, 40, 5)),
        ((37, 400), (2, 400, 17)),
        ((2, 300, 9), (1, 9, 9)),
        ((3, 150, 67), (3, 67, 1)),
        ((150, 400), (3, 400, 7)),
        ((2, 96, 64), (2, 64, 300)),
        ((2, 96, 18), (2, 18, 40)),
        ((70, 1, 5, 20), (3, 20, 1)),
        ((2, 5, 0), (2, 0, 4)),
        ((0, 5, 3), (1, 3, 4)),
    ],
)
def test_batched_products_broadcast(way, left, right):
    feed = {"a": whole(*left), "b": whole(*right)}
    expected = wide(feed["a"]) @ wide(feed["b"])
    check(model_of(feed, "y = MatMul(a, b)", expected.ndim), feed, expected, {"CpuCompute": 1})


@pytest.mark.parametrize("shared", ["", "a", "b"])
@pytest.mark.parametrize(
    "sizes",
    [
        *((5, 16, 16, 16), (3, 257, 3, 64), (4, 99, 65, 129), (700, 9, 17, 9), (2, 3001, 9, 7)),
        *((6, 3, 200, 2), (3, 130, 40, 3), (2, 50, 130, 17), (7, 101, 3, 3), (9, 5, 64, 1)),
        *((5, 40, 12, 1), (3, 2500, 6, 1), (4, 333, 1, 1), (4, 70, 20, 2), (3, 203, 5, 8)),
    ],
)
def test_a_lone_product_is_rounded_straight_into_its_result(way, sizes, shared):
    count, rows, depth, columns = sizes
    a = whole(1 if shared == "a" else count, rows, depth) * BF16(37)
    feed = {"a": a, "b": whole(1 if shared == "b" else count, depth, columns) * BF16(5)}
    feed["a"][0, 1, 0], feed["b"][0, -1, -1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = np.einsum("...ij,...jk", *map(wide, feed.values()))
    check(model_of(feed, "y = MatMul(a, b)", 3), feed, expected, {"CpuCompute": 1})


@pytest.mark.parametrize("columns", [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 40, 57])
@pytest.mark.parametrize("transposes", [False, True])
def test_a_lone_product_keeps_an_infinity_to_its_row_and_column(way, columns, transposes):
    """Its vectors reach into the next rows, and their shape depends on the depth and the width."""
    body = (
        "t = Transpose<perm = [0, 2, 1]>(b) y = MatMul(a, t)" if transposes else "y = MatMul(a, b)"
    )
    model = parse(f"(bfloat16[B,M,K] a, bfloat16[B,P,Q] b) => (bfloat16[?,?,?] y) {{ {body} }}")
    welded = weld(model, "cpu", {"CpuCompute": 1})
    for rows, depth in itertools.product([9, 37, 101], [*range(1, 9), 10, 13, 16, 18, 32, 45]):
        a, b = whole(3, rows, depth) * BF16(37), whole(3, depth, columns) * BF16(5)
        a[:, 1::3, 0], b[1, 0, -1], b[2, -1, 0] = np.inf, -np.inf, np.nan
        with np.errstate(invalid="ignore"):
            expected = np.einsum("...ij,...jk", wide(a), wide(b)).astype(np.float32).astype(BF16)
        feed = {"a": a, "b": b.transpose(0, 2, 1).copy() if transposes else b}
        assert_same(run_kernels(welded, feed, "cpu")[0], expected)


@pytest.mark.parametrize("first", [0, 1, 2])
def test_a_lone_product_reads_a_slice_of_wider_rows(way, first):
    """Only dense rows that start on a pair's boundary are read where they lie."""
    feed = {"a": whole(3, 70, 14), "b": whole(3, 12, 1)}
    bounds = {"low": np.array([first]), "high": np.array([first + 12]), "axis": np.array([-1])}
    model = model_of(feed, "s = Slice(a, low, high, axis) y = MatMul(s, b)", 3, **bounds)
    check(
        model, feed, wide(feed["a"])[..., first : first + 12] @ wide(feed["b"]), {"CpuCompute": 1}
    )


def test_every_tie_is_rounded_to_even(way):
    """Each number of four binades gets half of its last place added, or taken away."""
    x = np.arange(0x3F00, 0x4100, dtype=np.uint16).view(BF16)
    halves = np.ldexp(np.float32(1), np.frexp(wide(x))[1] - 9).astype(BF16)
    a = np.stack([x, halves], -1)[None]
    b = np.array([[1, 1, 1, -1] * 4, [1, -1, 0.5, 1.5] * 4], BF16)[None]
    feed = {"a": a, "b": b}
    check(model_of(feed, "y = MatMul(a, b)", 3), feed, wide(a) @ wide(b), {"CpuCompute": 1})


@pytest.mark.parametrize(("rows", "columns"), [(2, 18), (35, 18), (35, 2), (32, 70)])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_factors_and_results_are_transposed_where_they_lie(way, order, rows, columns):
    a, b, back = whole(3, rows, 41), whole(3, 41, columns), np.argsort(order)
    feed = {"a": a.transpose(back).copy(), "b": b.transpose(back).copy()}
    swap = f"Transpose<perm = {list(order)}>"
    body = f"l = {swap}(a) r = {swap}(b) n = Neg(r) p = MatMul(l, n) y = {swap}(p)"
    check(model_of(feed, body, 3), feed, (wide(a) @ -wide(b)).transpose(order), {"CpuCompute": 1})


def test_a_reshape_that_cuts_across_strides_is_copied_first():
    feed = {"a": whole(2, 6, 10), "b": whole(2, 15, 7)}
    body = "t = Transpose<perm = [0, 2, 1]>(a) l = Reshape(t, s) y = MatMul(l, b)"
    expected = wide(feed["a"]).transpose(0, 2, 1).reshape(2, 4, 15) @ wide(feed["b"])
    check(model_of(feed, body, 3, s=np.array([0, -1, 15])), feed, expected, {"CpuCompute": 1})


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize("added", ["each", "row", "matrix", "batch"])
@pytest.mark.parametrize(
    "sizes",
    [
        *((700, 3, 3, 3), (900, 1, 9, 17), (3, 1500, 3, 5), (40, 9, 20, 33)),
        *((50, 19, 37, 1), (9, 70, 3, 1), (30, 1, 40, 21), (30, 3, 17, 9)),
    ],
)
def test_small_matrices_share_tiles(sizes, added, transposes):
    """Their rows are stacked unless a matrix or a number for each is added, or some are strided."""
    count, rows, depth, columns = sizes
    shapes = {
        "each": (count, rows, columns),
        "row": (columns,),
        "matrix": (rows, columns),
        "batch": (count, 1, 1),
    }
    a, b, r = whole(count, rows, depth), whole(count, depth, columns), whole(*shapes[added])
    feed = {"a": a, "b": b.transpose(0, 2, 1).copy() if transposes else b, "r": r}
    right = "Transpose<perm = [0, 2, 1]>(b)" if transposes else "Identity(b)"
    model = model_of(feed, f"t = {right} n = Neg(a) p = MatMul(n, t) y = Add(p, r)", 3)
    check(model, feed, rounded(-wide(a) @ wide(b)) + wide(r), {"CpuCompute": 1})


def tiled(steps, feed, result="float"):
    lines = [f"%{k} = {step}" for k, step in enumerate(steps, len(feed))]
    chain = "\n".join(["ortweld 1", *lines, f"output %{len(feed) + len(steps) - 1}"])
    node = f'ai.ortweld.Tiled<chain = "{chain}">({", ".join(feed)})'
    return session(parse(f"({signature(feed)}) => ({result}[] y) {{ y = {node} }}")).run(
        None, feed
    )[0]


@pytest.mark.parametrize("allows_zero", [0, 1])
@pytest.mark.parametrize("source", [(2, 6), (0, 6), (2, 0), (0, 0, 3), ()])
def test_reshape_step_agrees_with_stock(source, allows_zero):
    for sizes in itertools.chain(
        *(itertools.product((-2, -1, 0, 1, 6), repeat=k) for k in (0, 1, 2))
    ):
        feed = {"x": floats(*source), "s": np.array(sizes, np.int64)}
        node = f"Reshape<allowzero = {allows_zero}>(x, s)"
        try:
            (expected,) = stock(parse(f"({signature(feed)}) => (float[] y) {{ y = {node} }}"), feed)
        except Exception:
            continue
        assert_same(tiled([f"reshape %0 %1 {allows_zero}"], feed), expected)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["transpose %0 0 0"], "each axis once"),
        (["transpose %0 0 2 1"], "by 3 axes"),
        (["unsqueeze %0 3"], "has no axis"),
        (["reshape %0 %1 0"], "cannot reshape"),
        (["expand %0 %1"], "cannot broadcast"),
        (["expand %0 %0"], "is f32, but the program has i64"),
        (["slice %1 0 1", "reshape %0 %2 0"], "among the node's inputs"),
        (["softmax %1"], "is i64, but the program has f32"),
        (["concat %0 %1"], "is i64, but the program has f32"),
        (["transpose %0 1 0", "concat %0 %2"], "cannot join"),
        (["batched f32 %0 %0"], "cannot multiply"),
        (["batched bf16 %0 %0"], "is f32, but the program has bf16"),
        (["conv f32 %0 %0 0 1 0 0"], "bad stride"),
        (["conv f32 %0 %0 1 1 0 0"], "cannot convolve"),
        (["unsqueeze %0 0", "conv f32 %2 %2 1 2 0 0"], "cannot convolve"),
    ],
)
def test_bad_steps_are_refused(steps, message):
    with pytest.raises(Exception, match=message):
        tiled(steps, {"x": floats(2, 3), "s": np.array([5, 7])})


@pytest.mark.parametrize("length", [1, 63, 64, 200])
def test_softmax_step_keeps_special_values(length):
    x = floats(5, length) * 40
    x[1, 0], x[2, -1], x[3], x[4, 1:] = np.nan, np.inf, -np.inf, -3e38
    with np.errstate(invalid="ignore"):
        weights = np.exp(x - x.max(-1, keepdims=True), dtype=np.float64)
        expected = weights / weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(tiled(["softmax %0"], {"x": x}), expected, rtol=1e-6, atol=3e-45)


@pytest.mark.parametrize(
    "node", ["LayerNormalization(x, g, g)", "RMSNormalization(x, g)", "Softmax(x)"]
)
def test_norms_and_softmax_are_row_programs(node):
    skip_before(1, 23)  # for opset 23
    feed = {"x": floats(2, 5, 70).astype(BF16), "g": floats(70).astype(BF16)}
    graph = f"(TYPE[B,T,70] x, TYPE[70] g) => (TYPE[B,T,70] y) {{ y = {node} }}"
    x, g = map(wide, feed.values())
    if node.startswith("Softmax"):
        expected = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    else:
        is_centred = node.startswith("Layer")
        x = x - is_centred * x.mean(-1, keepdims=True)
        expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * g + is_centred * g
    welded = weld(parse(graph.replace("TYPE", "bfloat16"), 23), "cpu", {"Compute": 1})
    assert not standard_ops(welded)
    assert_same(run_kernels(welded, feed, "cpu")[0], expected.astype(BF16), 0.008)


def test_fast_math_rounds_only_what_is_stored():
    feed, w = {"x": whole(9, 300) * BF16(11), "r": whole(9, 20)}, whole(300, 20)
    model = model_of(feed, "p = MatMul(x, w) s = Add(p, r) y = Sub(s, p)", 2, w=w)
    welded = weld(model, "cpu", {"Compute": 1}, fast_math=True)
    assert text_attribute(welded, "Compute", "program").count("cast bf16") == 1
    assert_same(run_kernels(welded, feed, "cpu")[0], feed["r"])
    assert (run_kernels(weld(model, "cpu"), feed, "cpu")[0] != feed["r"]).any()


def test_fast_math_keeps_float32_between_emulated_nodes():
    feed = {"x": np.array([256, 1, 1, 1], BF16)}
    model = model_of(feed, "s = CumSum(x, axis) y = CumSum(s, axis)", 1, axis=np.array(0))
    welded = weld(model, "cpu", {"Compute": 2}, fast_math=True)
    expected = wide(feed["x"]).cumsum().cumsum().astype(BF16)
    assert_same(run_kernels(welded, feed, "cpu")[0], expected)
    assert custom_ops(weld(model, "cpu")) == {"Compute": 3}
