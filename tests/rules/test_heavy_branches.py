"""Choosing between predicated and conditional execution, and products under an `if`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from harness import (
    CapturedRun,
    assert_all_same,
    check_parity,
    custom_ops,
    floats,
    parse,
    reasons,
    run_kernels,
    run_profiled,
    session,
    standard_ops,
    stock,
    weld,
)

import ortweld

pytestmark = pytest.mark.kernel
CONDITION = "m = ReduceMean<keepdims = 0>(x) c = Greater(m, zero)"
SIDES = {
    "linear": (
        "g = Gemm<transB = 1>(x, w, bias) a = Relu(g)",
        "h = Gemm<alpha = 0.5, beta = 2.0>(x, w, bias) b = Gelu(h)",
    ),
    "uneven": (
        "t = Transpose(down) g = MatMul(x, t) r = Tanh(g) u = MatMul(r, down) a = Add(u, x)",
        "b = MatMul(x, w)",
    ),
    "early_exit": ("a = Identity(x)", "g = MatMul(x, w) r = Relu(g) b = Gemm(r, w, bias)"),
}
ON_DEVICE = {"Compute": 2}


def branching(sides, spelling, width=64):
    yes, no = SIDES.get(sides, sides)
    choice = f"{yes} {no} y = Where(c, a, b)"
    if spelling == "If":
        choice = f"""y = If(c) <then_branch = yes () => (float[?,?] a) {{ {yes} }},
                                else_branch = no () => (float[?,?] b) {{ {no} }}>"""
    model = parse(
        f"(float[B,{width}] x) => (float[?,?] y) <float zero = {{0}}> {{ {CONDITION} {choice} }}"
    )
    weights = {"w": (width, width), "down": (24, width), "bias": (width,)}
    for seed, (name, shape) in enumerate(weights.items()):
        if f" {name}" in yes + no or f"({name}" in yes + no:
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(floats(*shape, seed=seed) / 8, name)
            )
    return model


def feeds(width=64, batches=(8, 8, 1, 33, 0, 8)):
    for seed, batch in enumerate(batches):
        yield {"x": floats(batch, width, seed=seed) + (-1) ** seed}


@pytest.mark.parametrize("spelling", ["If", "Where"])
@pytest.mark.parametrize("sides", SIDES)
def test_conditional_follows_changing_shapes_and_conditions(provider, sides, spelling):
    """A model rewritten for CUDA runs on the CPU kernels too."""
    model = branching(sides, spelling)
    welded = weld(model, "cuda", ON_DEVICE)
    assert not standard_ops(welded)
    assert ortweld.rewrite(model, "cuda").report.capture_blockers == []
    runner = session(welded, provider)
    for feed in feeds():
        expected = stock(model, feed)
        assert_all_same(runner.run(None, feed), expected, 1e-4)
    assert_all_same(run_kernels(welded, feed, provider), expected, 1e-4)
    assert_all_same(stock(welded, feed), expected, 1e-4)


@pytest.mark.conditional_nodes
@pytest.mark.parametrize("sides", SIDES)
def test_cuda_graph_replays_follow_the_condition(cuda, sides):
    model = branching(sides, "If")
    welded, all_feeds = weld(model, cuda, ON_DEVICE), list(feeds(batches=[16] * 7))
    assert [op for op, _ in run_profiled(welded, all_feeds[0], cuda)[1]] == ["Compute"] * 2
    replay = CapturedRun(welded, all_feeds[0], [all_feeds[0]["x"]])
    for feed in all_feeds:
        assert_all_same(replay(feed), stock(model, feed), 1e-4)


@pytest.mark.parametrize("width", [64, 1024])
def test_concurrent_runs(provider, width):
    model = branching("uneven", "Where", width)
    runner = session(weld(model, "cuda", ON_DEVICE), provider)
    all_feeds = list(feeds(width, [3, 70, 9, 200] * 2))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: runner.run(None, feed), all_feeds * 10))
    for result, expected in zip(
        results, [stock(model, feed) for feed in all_feeds] * 10, strict=True
    ):
        assert_all_same(result, expected, 1e-3)


def test_running_out_of_gpu_memory_fails_only_that_run(cuda):
    """The input and output fit, but not the 24 hidden columns, which are scratch memory."""
    model, rows = branching("uneven", "If", 4), 1 << 20
    runner = session(weld(model, cuda, ON_DEVICE), cuda, gpu_mem_limit=96 << 20)
    for feed in feeds(4, (8, 8)):
        with pytest.raises(Exception, match=f"Compute.* {rows * 24 * 4}"):
            runner.run(None, {"x": floats(rows, 4)})
        assert_all_same(runner.run(None, feed), stock(model, feed), 1e-5)


def test_tf32_follows_the_provider(cuda):
    model, feed = branching("linear", "If", 1024), next(feeds(1024, [512]))
    welded, (exact,) = weld(model, cuda, ON_DEVICE), stock(model, feed)
    full, rough = (
        np.abs(session(welded, cuda, use_tf32=flag).run(None, feed)[0] - exact).max()
        for flag in (0, 1)
    )
    assert full < 2e-4 < 1e-3 < rough


def test_untaken_branch_cannot_fail_when_dimension_names_lie(provider):
    model = parse(
        """(bool c, float[B,K] x, float[K,4] w, float[K,4] v) => (float[B,4] y) {
            y = If(c) <then_branch = t () => (float[B,4] a) { a = MatMul(x, w) },
                       else_branch = e () => (float[B,4] b) { b = MatMul(x, v) }>
        }"""
    )
    feed = {"c": np.array(True), "x": floats(2, 3), "w": floats(3, 4), "v": floats(5, 4)}
    welded = weld(model, "cuda", {"Compute": 1})
    assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 1e-5)
    with pytest.raises(Exception, match=r"cannot multiply \[2,3\] by \[5,4\]"):
        run_kernels(welded, feed | {"c": np.array(False)}, provider)


def test_heavy_where_runs_one_side_only():
    model = branching("linear", "Where", 512)
    result = ortweld.rewrite(model)
    (decision,) = result.report.applied
    assert decision.figures["saving_us"] > decision.figures["if_us"] > 0
    for feed in feeds(512, [4, 4]):
        outputs, ran = run_profiled(result.model, feed, "cpu")
        assert_all_same(outputs, stock(model, feed), 1e-5)
        assert sum("Gemm" in op for op, _ in ran) == 1


@pytest.mark.parametrize("spelling", ["If", "Where"])
def test_skipping_one_small_product_does_not_pay_for_a_wait(spelling):
    model = branching(("a = MatMul(x, w)", "b = Identity(x)"), spelling)
    assert custom_ops(weld(model, "cuda")) == {"Compute": 1}
    assert custom_ops(weld(model, "cuda", dims={"B": 100_000})) == ON_DEVICE


def test_dim_steers_the_decision():
    model = branching("linear", "Where", 16)
    assert "If" not in standard_ops(ortweld.rewrite(model).model)
    assert "costs less than an If" in reasons(model)
    assert "If" in standard_ops(ortweld.rewrite(model, dims={"B": 100_000}).model)


def test_conditional_where_keeps_the_broadcast_shape(provider):
    sides = "g = MatMul(x, w) a = Softmax(g)", "b = Neg(bias)"
    model = branching(sides, "Where")
    for feed in feeds(batches=[5, 5]):
        welded = check_parity(model, feed, provider, None, tolerance=1e-5, dims={"B": 10**6})
    assert {**standard_ops(welded), **custom_ops(welded)}["If" if provider == "cpu" else "DeviceIf"]


def test_nodes_that_both_sides_need_stay_outside():
    model = branching(("g = MatMul(x, w) a = MatMul(g, w)", "b = Neg(g)"), "Where", 512)
    welded = check_parity(model, next(feeds(512)), "cpu", {}, tolerance=1e-5)
    assert [node.op_type for node in welded.graph.node].count("MatMul") == 1


def test_light_if_is_predicated_for_cuda_alone(provider):
    model = branching(("a = Softmax(x)", "b = Neg(x)"), "If")
    welded = weld(model, "cuda")
    assert "If" not in standard_ops(welded)
    for feed in feeds(batches=[5, 5]):
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 1e-6)
    assert not ortweld.rewrite(model, "cpu").report.changed


def test_unsafe_if_stays_and_is_named_as_blocking_capture():
    risky = "k = Cast<to = 7>(x) a = GatherElements(x, k)"
    model = branching((risky, "b = Neg(x)"), "If")
    assert "GatherElements is not provably safe" in reasons(model, "cuda")
    assert ortweld.rewrite(model, "cuda", skip=["device-if"]).report.capture_blockers == [
        "y (If): control flow runs on the host"
    ]


@pytest.mark.parametrize("rank", [0, 2])
def test_if_on_a_rank_is_inlined(provider, rank):
    model = parse(
        f"""(float[N,C] x) => (float[N,C] y, float[N,C] z) <int64 rank = {{{rank}}}> {{
            s = Shape(x) r = Size(s) c = Equal(r, rank) tmp = Abs(x)
            y, u = If(c) <
                then_branch = t () => (float[N,C] a, float[N,C] b) <float k = {{3}}>
                    {{ a = Mul(x, k) b = Neg(a) }},
                else_branch = e () => (float[N,C] a, float[N,C] b)
                    {{ a = Softmax(tmp) b = Identity(x) }}>
            z = Add(u, tmp)
        }}"""
    )
    welded = check_parity(model, {"x": floats(2, 3)}, provider, None, tolerance=1e-6)
    assert not standard_ops(welded).keys() & {"If", "Shape"}
    onnx.checker.check_model(welded, full_check=True)
