"""Plain arithmetic and row norms, fused without hiding what ONNX Runtime fuses itself."""

import numpy as np
import onnx
import pytest
from harness import (
    assert_all_same,
    check_parity,
    custom_ops,
    floats,
    parse,
    programs,
    run_kernels,
    skip_before,
    standard_ops,
    stock,
    text_attribute,
    weld,
)

import ortweld
from ortweld import _native

pytestmark = pytest.mark.kernel

C = 48
RMS = """p = Pow(x, two) m = ReduceMean(p, last) e = Add(m, small) s = Sqrt(e)"""
NORMS = {
    "rms": f"{RMS} r = Reciprocal(s) n = Mul(x, r) y = Mul(n, w)",
    "unit": "l = ReduceL2(x, last) c = Clip(l, small) s = Shape(x) e = Expand(c, s) y = Div(x, e)",
    "layer": """m = ReduceMean(x, last) d = Sub(x, m) p = Mul(d, d) v = ReduceMean(p, last)
        e = Add(v, small) s = Sqrt(e) n = Div(d, s) y = Add(n, w)""",
    "log-sum-exp": "a = Mul(x, w) e = Exp(a) s = ReduceSum(e, last) y = Log(s)",
    "distance": "d = Sub(x, w) a = Abs(d) y = ReduceMax<keepdims = 0>(a, last)",
}


def model_of(body, shape=f"B,T,{C}"):
    model = parse(f"(float[{shape}] x) => (float[] y) {{ {body} }}")
    constants = {"two": 2.0, "small": 1e-3, "root": 2**0.5, "half": 0.5, "unit": 1.0}
    arrays = {name: np.float32(x) for name, x in constants.items()}
    arrays |= {
        "w": floats(C),
        "matrix": floats(C, C),
        "kernel": floats(C, C, 1),
        "last": np.array([-1]),
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items()
    )
    return model


@pytest.mark.parametrize("shape", [(2, 70, C), (0, 3, C), (1, 1, C)])
def test_a_chain_gives_stock_s_bits(provider, shape):
    skip_before(1, 21)  # whose Sqrt is not exact
    model = model_of("a = Sub(x, w) b = Div(a, small) c = Abs(b) d = Sqrt(c) y = Mul(d, a)")
    check_parity(model, {"x": floats(*shape)}, provider, {"Compute": 1})


@pytest.mark.parametrize("shape", [(2, 70, C), (0, 3, C)])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_kernel(provider, name, shape):
    if 0 in shape:
        skip_before(1, 32)  # which leave an empty tensor's last axis unreduced
    feed = {"x": floats(*shape)}
    welded = check_parity(model_of(NORMS[name]), feed, provider, {"Compute": 1}, tolerance=2e-6)
    assert "reduce" in text_attribute(welded, "Compute", "program")


PAIRS = {
    "squares": "p = Pow(d, two) y = ReduceSum<keepdims = 0>(p, last)",
    "directions": "l = ReduceL2(d, last) e = Add(l, two) y = Div(d, e)",
    "largest": "p = Abs(d) y = ReduceMax(p, last)",
}


@pytest.mark.parametrize("sizes", [("N", "M"), (70, 300), (2, 9000)])
@pytest.mark.parametrize("name", PAIRS)
def test_a_function_of_all_pairs_is_one_node(provider, name, sizes):
    model = parse(
        f"""(float[B,{sizes[0]},1,3] a, float[B,1,{sizes[1]},3] b) => (float[] y)
        <float two = {{2}}, int64[1] last = {{-1}}> {{ d = Sub(a, b) {PAIRS[name]} }}"""
    )
    n, m = (size if isinstance(size, int) else 37 for size in sizes)
    feed = {"a": floats(2, n, 1, 3), "b": floats(2, 1, m, 3, seed=1)}
    assert not standard_ops(check_parity(model, feed, provider, {"Compute": 1}, tolerance=2e-6))


def test_two_passes_over_all_pairs_are_one_node_on_the_cpu():
    model = parse("""(float[N, 1, 3] p, float[1, M, 3] q) => (float[N, M] y)
        <int64[1] last = {-1}> { d = Sub(p, q)  y = ReduceL2<keepdims = 0>(d, last) }""")
    feed = {"p": floats(40, 1, 3), "q": floats(1, 50, 3, seed=1)}
    check_parity(model, feed, "cpu", {"Compute": 1}, tolerance=1e-6)


def test_pairs_that_cannot_be_unrolled_are_not_compiled_for_each_size(provider):
    more = ", ".join(f"float[N,1,8] c{k}" for k in range(4))
    model = parse(
        f"""(float[N,1,8] a, float[1,M,8] b, {more}) => (float[] y) <int64[1] last = {{-1}}> {{
        d = Sub(a, b) e = Mul(d, c0) f = Mul(e, c1) g = Mul(f, c2) h = Mul(g, c3)
        y = ReduceSum(h, last) }}"""
    )
    feed = {name: floats(5, 1, 8, seed=k) for k, name in enumerate(["a", "c0", "c1", "c2", "c3"])}
    feed["b"] = floats(1, 7, 8)
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-5)
    assert not standard_ops(welded)
    assert not _native.Program.parse(*programs(welded)).is_compiled_for_each_size()


def test_a_broadcast_that_would_fix_a_size_is_left_out_of_the_kernel(provider):
    model = parse(
        """(float[B,H,T,16] x, float[B,1,T,16] w) => (float[] y) <int64[1] last = {-1}> {
        m = Mul(x, w) a = Abs(m) s = ReduceSum(a, last) r = Sqrt(s) y = Neg(r) }"""
    )
    feed = {"x": floats(2, 3, 5, 16), "w": floats(2, 1, 5, 16, seed=1)}
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-5)
    assert standard_ops(welded) == {"Mul": 1}


DENSE = {
    "per batch": "a = Add(x, first) p = Mul(a, a) y = ReduceMean(p, last)",
    "per token": "a = Mul(x, second) p = Abs(a) y = ReduceMax(p, last)",
    "residual": "r = Add(x, second) p = Mul(r, r) m = ReduceSum(p, last) n = Div(r, m)"
    " y = Concat<axis = 0>(r, n)",
    "rotation": "l, h = Split<axis = -1, num_outputs = 2>(x) n = Neg(h) c = Concat<axis = -1>(n, l)"
    " m = Mul(c, second) y = Add(m, x)",
}


@pytest.mark.parametrize("sizes", [(3, 70), (1, 70), (3, 1), (0, 4)])
@pytest.mark.parametrize("name", DENSE)
def test_dense_rows_with_broadcasts_are_one_node(provider, name, sizes):
    if 0 in sizes:
        skip_before(1, 32)
    model = parse(
        f"""(float[B,T,{C}] x, float[B,1,{C}] first, float[T,{C}] second) => (float[] y)
        <int64[1] last = {{-1}}> {{ {DENSE[name]} }}"""
    )
    batch, length = sizes
    feed = {"x": floats(*sizes, C), "first": floats(batch, 1, C), "second": floats(length, C)}
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-5)
    assert standard_ops(welded) == ({"Concat": 1} if name == "residual" else {})


def test_operands_that_broadcast_only_at_run_time_into_too_long_a_kernel(provider):
    model = parse(
        """(float[A,B,8] a, float[C,D,8] b, float[8] u, float[8] v) => (float[] y)
        <int64[1] last = {-1}> {
        d = Sub(a, b) p = Mul(d, u) s = Add(p, v) t = Abs(s) y = ReduceSum(t, last) }"""
    )
    feed = {"a": floats(4, 1, 8), "b": floats(1, 3000, 8), "u": floats(8), "v": floats(8, seed=1)}
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-5)
    program = _native.Program.parse(*programs(welded))
    kernels = program.show_kernels([x.shape for x in feed.values()], fuses=False)
    assert "3000" not in kernels


def test_a_short_norm_takes_in_its_expand(provider):
    model = parse(
        """(float[N,3] x) => (float[] y) <int64[1] last = {-1}> {
        p = Mul(x, x) t = ReduceSum(p, last) r = Sqrt(t) s = Shape(x) e = Expand(r, s)
        y = Div(x, e) }"""
    )
    welded = check_parity(model, {"x": floats(70, 3)}, provider, {"Compute": 1}, tolerance=2e-6)
    assert not standard_ops(welded)


@pytest.mark.parametrize(("size", "ops"), [(3, {"Compute": 1}), (16, {})])
def test_tiny_matrices_are_multiplied_in_a_kernel(size, ops):
    matrices = f"float[E,{size},{size}]"
    model = parse(f"({matrices} a, {matrices} b) => (float[] y) {{ y = MatMul(a, b) }}")
    assert custom_ops(ortweld.rewrite(model).model) == ops
    if ops:
        feed = {"a": floats(50, size, size), "b": floats(50, size, size, seed=1)}
        assert not standard_ops(check_parity(model, feed, "cpu", ops, tolerance=1e-6))


@pytest.mark.parametrize(
    "body",
    [
        "a = Neg(x) y = Exp(a)",
        "a = Div(x, root) e = Erf(a) s = Add(e, unit) h = Mul(x, s) y = Mul(h, half)",
        "p = MatMul(x, matrix) b = Add(p, w) s = Sigmoid(b) y = Mul(b, s)",
        "a = Mul(x, two) b = Neg(a) r = Add(b, x) y = LayerNormalization(r, w)",
        "t = Transpose<perm = [0,2,1]>(x) c = Conv(t, kernel) a = Add(c, t) r = Relu(a) y = Neg(r)",
        f"{RMS} n = Div(x, s) y = Mul(n, w)",
    ],
)
def test_short_chains_and_stock_s_own_patterns_are_left(provider, body):
    assert not ortweld.rewrite(model_of(body), provider).report.changed


def test_a_root_of_2_alone_makes_no_gelu(provider):
    model = model_of("a = Sin(x) b = Mul(a, root) c = Add(b, unit) y = Mul(c, x)")
    check_parity(model, {"x": floats(2, 9, C)}, provider, {"Compute": 1}, tolerance=1e-6)


@pytest.mark.parametrize("function", ["Atan", "Asinh", "Cosh"])
def test_a_lone_function_that_cuda_lacks_stays_on_the_device(provider, function):
    model = model_of(f"y = {function}(x)")
    assert not ortweld.rewrite(model, "cpu").report.changed
    assert not ortweld.rewrite(model_of("y = Tanh(x)"), "cuda").report.changed
    feed = {"x": floats(2, 9, C)}
    results = run_kernels(weld(model, "cuda", {"Compute": 1}), feed, provider)
    assert_all_same(results, stock(model, feed), 1e-6)


def test_a_chain_leaves_the_bias_to_its_product(provider):
    model = model_of("p = MatMul(x, matrix) b = Add(p, w) a = Abs(b) s = Sqrt(a) y = Sub(s, b)")
    welded = check_parity(model, {"x": floats(2, 9, C)}, provider, {"Compute": 1}, tolerance=1e-4)
    assert standard_ops(welded) == {"MatMul": 1, "Add": 1}


def test_a_chain_that_is_known_to_be_small_is_fused_only_to_save_launches():
    model = model_of("a = Sub(x, w) b = Abs(a) y = Mul(a, b)", f"1,2,{C}")
    assert custom_ops(ortweld.rewrite(model, "cpu").model) == {}
    assert custom_ops(ortweld.rewrite(model, "cuda").model) == {"Compute": 1}


@pytest.mark.parametrize(
    ("side", "on_cpu"),
    [("a = Mul(x, w)", {}), ("a = Tanh(x)", {}), ("m = Mul(x, w) a = Add(m, x)", {"Compute": 1})],
)
def test_an_if_that_saves_no_pass_is_fused_only_for_cuda(side, on_cpu):
    model = model_of(
        f"""m0 = ReduceMax<keepdims = 0>(x) c = Greater(m0, half)
        y = If(c) <then_branch = yes () => (float[B,T,{C}] a) {{ {side} }},
                   else_branch = no () => (float[B,T,{C}] b) {{ b = Identity(x) }}>"""
    )
    assert custom_ops(ortweld.rewrite(model, "cpu").model) == on_cpu
    assert custom_ops(ortweld.rewrite(model, "cuda").model) == {"Compute": 1}


@pytest.mark.parametrize("count", [1, 255, 256, 700, 100_003])
@pytest.mark.parametrize("others", [1, None])
def test_cheap_arithmetic_at_any_length_with_a_scalar_or_a_tensor(provider, count, others):
    model = parse(
        """(float[N] x, float[M] limit) => (float[?] y) <float half = {0.5}> {
            a = Abs(x) c = Less(a, limit) h = Mul(x, half) near = Mul(h, x) far = Sub(a, half)
            y = Where(c, near, far)
        }"""
    )
    feed = {"x": floats(count), "limit": 1 + floats(others or count, seed=1) / 4}
    check_parity(model, feed, provider, {"Compute": 1})
