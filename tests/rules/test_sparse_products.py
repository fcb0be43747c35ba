"""Products with large sparse constants, and the outer products and contractions around them."""

import numpy as np
import pytest
from harness import (
    assert_all_same,
    check_parity,
    floats,
    programs,
    run_kernels,
    standard_ops,
    stock,
    weld,
)
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import ortweld
from rules.test_force_fields import ATOMS, TOLERANCES, both_types, feed_of, model_of

pytestmark = pytest.mark.kernel


def sparse(depth, width, density, seed=5):
    return floats(depth, width) * (np.random.default_rng(seed).random((depth, width)) < density)


def factors_of(welded):
    """For each kernel that sums terms, how many factors they have."""
    sums = (text for text in programs(welded) if " axis 1" in text)
    return sorted(text.count("= gather ") for text in sums)


def cubic(activation="Tanh", rows="N", weights="M", dtype=np.float32, bias=False):
    """A polynomial of each atom's features and its gradient, as tracing leaves an Einsum's."""
    model = model_of(
        f"""(float[{rows},16,16] x, float[{weights},20,16] xw, float[{rows},16,16] xg,
            int64[E] src, int64[E] dst) => (float[?,16,16] y, float[?,16,16] back, float[E,16,16] d)
        <int64[1] last = {{3}}, int64[1] first = {{1}}, int64[2] flat = {{-1, 320}},
         int64[2] wide = {{-1, 256}}, int64[2] few = {{-1, 20}}, int64[3] line = {{-1, 1, 16}},
         int64[3] column = {{-1, 16, 1}}, int64[3] square = {{-1, 16, 16}},
         int64[4] paths = {{-1, 16, 20, 16}}> {{
            a = Gather(x, src) b = Gather(x, dst) d = Sub(a, b)
            h = {activation}(x) w = Tanh(xw) g = Tanh(xg) h4 = Unsqueeze(h, first)
            w4 = Unsqueeze(w, last) outer = Mul(w4, h4)
            turned = Transpose<perm = [0, 2, 1, 3]>(outer) rows = Reshape(turned, flat)
            third = {"Gemm(rows, u, c)" if bias else "MatMul(rows, u)"}
            wt = Transpose<perm = [0, 2, 1]>(w) ws = Reshape(wt, few) second = MatMul(ws, v)
            both = Add(third, second) m = Reshape(both, square) hs = Reshape(h, column)
            p = MatMul(m, hs) y = Reshape(p, square)
            gl = Reshape(g, line) direct = MatMul(gl, m) direct3 = Reshape(direct, square)
            gc = Reshape(g, column) hl = Reshape(h, line) spread = MatMul(gc, hl)
            spread2 = Reshape(spread, wide) ut = Transpose(u) z = MatMul(spread2, ut)
            z4 = Reshape(z, paths) zt = Transpose<perm = [0, 2, 1, 3]>(z4) terms = Mul(zt, w4)
            through = ReduceSum<keepdims = 0>(terms, first) back = Add(direct3, through) }}""",
        dtype,
        u=sparse(320, 256, 0.004),
        v=sparse(20, 256, 0.01),
        **({"c": floats(256)} if bias else {}),
    )
    feed = feed_of(dtype, x=[16, 16], xw=[20, 16], xg=[16, 16])
    return model, feed


@both_types
@pytest.mark.parametrize("sizes", [("N", "M"), (ATOMS, ATOMS)])
def test_a_polynomial_and_its_gradient_are_one_sum_of_terms_each(provider, dtype, sizes):
    model, feed = cubic("Tanh", *sizes, dtype)
    welded = check_parity(model, feed, provider, None, tolerance=TOLERANCES[dtype])
    assert factors_of(welded) == [3, 3]
    assert standard_ops(welded).keys().isdisjoint({"MatMul", "ScatterElements"})
    assert max(np.prod(each.dims) for each in welded.graph.initializer) < 1000


def test_there_may_be_no_atoms(provider):
    model, feed = cubic()
    feed = {name: array[:0] for name, array in feed.items()}
    results = run_kernels(weld(model, provider), feed, provider)
    assert [each.shape for each in results] == [(0, 16, 16)] * 3


def test_weights_may_be_shared_by_all_atoms(provider):
    model, feed = cubic()
    (addition,) = (node for node in model.graph.node if node.name == "both")
    addition.op_type = "Identity"
    del addition.input[1]
    feed["xw"] = feed["xw"][:1]
    assert factors_of(check_parity(model, feed, provider, None, tolerance=2e-5)) == [3, 3]


@pytest.mark.parametrize("name", ["x", "xw", "xg"])
def test_what_stock_cannot_broadcast_still_fails(provider, name):
    model, feed = cubic()
    feed |= {name: feed[name][:1], "src": feed["src"] * 0, "dst": feed["dst"] * 0}
    with pytest.raises((Fail, InvalidArgument, RuntimeException)):
        stock(model, feed)
    with pytest.raises((Fail, InvalidArgument, RuntimeException)):
        run_kernels(weld(model, provider), feed, provider)


def test_raw_inputs_are_multiplied_out_only_with_fast_math(provider):
    model, feed = cubic("Identity")
    assert factors_of(check_parity(model, feed, provider, None, tolerance=2e-5)) == [2, 2]
    welded = check_parity(model, feed, provider, None, tolerance=2e-5, fast_math=True)
    assert factors_of(welded) == [3, 3]


def test_a_bias_is_added_before_anything_else(provider):
    model, feed = cubic(bias=True)
    assert factors_of(check_parity(model, feed, provider, None, tolerance=2e-5)) == [2, 3]


def two_products(dtype, density):
    return model_of(
        """(float[N,16,320] x, int64[E] src, int64[E] dst)
        => (float[E,16,320] m, float[E,16,320] y) {
            a = Gather(x, src) b = Gather(x, dst) d = Sub(a, b)
            m = MatMul(d, u) y = MatMul(m, v) }""",
        dtype,
        u=sparse(320, 320, density),
        v=sparse(320, 320, density, seed=6),
    )


@both_types
def test_one_product_may_read_another(provider, dtype):
    model, feed = two_products(dtype, 0.005), feed_of(dtype, 5, x=[16, 320])
    welded = weld(model, provider)
    assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), TOLERANCES[dtype])
    assert factors_of(welded) == [1, 1]
    assert "MatMul" not in standard_ops(welded)


def test_a_dense_constant_stays_a_product():
    assert standard_ops(ortweld.rewrite(two_products(np.float32, 0.1)).model)["MatMul"] == 2
