"""Rewritten graphs that ONNX Runtime's optimizer would break, were it not kept from them."""

import numpy as np
import onnx
import pytest
from harness import (
    assert_all_same,
    check_parity,
    floats,
    indices,
    parse,
    run_kernels,
    session,
    skip_before,
    standard_ops,
    stock,
    weld,
)
from ml_dtypes import bfloat16

import ortweld
from ortweld.checking.runners import on_stock


def test_reshapes_are_not_held_to_a_stale_output_shape():
    graph = '(float[E,2] x) => (float[2,1] y) { y = Einsum<equation = "zu,uo->zo">(x, w) }'
    model = parse(graph, opset=14)
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(2, 1), "w"))
    check_parity(model, {"x": floats(3, 2)}, "cpu", {}, tolerance=1e-5)


@pytest.mark.parametrize("op", ["Relu", "com.microsoft.Gelu"], ids=["known rank", "unknown rank"])
def test_an_output_that_a_gemm_reads_too(op):
    graph = """(float[N,20] x, float[20,20] w, float[8] p, float[8] q)
        => (float[7,20] h, float[?,20] y, float[8] z) {
        h = Relu(x) t = Transpose(w) y = Gemm(h, t)
        c = Less(p, q) n = Neg(p) z = Where(c, n, q) }"""
    model = parse(graph.replace("Relu", op))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    feed = {"x": floats(7, 20), "w": floats(20, 20), "p": floats(8), "q": floats(8, seed=1)}
    check_parity(model, feed, "cpu", {"Compute": 1}, tolerance=1e-5)


def test_an_output_that_a_gemm_reads_in_the_same_definition():
    graph = """(float[N,8] x, int64[E] i, int64[E] j, float[8,8] w)
        => (float[2,8] h, float[E,8] y) {
        a = Gather(x, i) b = Gather(x, j) h = Max(a, b) t = Transpose(w) y = Gemm(h, t) }"""
    feed = {"x": floats(3, 8), "i": indices(3, 5), "j": indices(3, 5, seed=1), "w": floats(8, 8)}
    check_parity(parse(graph), feed, "cpu", {"Compute": 1}, tolerance=1e-5)


def test_a_definition_is_not_held_to_a_stale_output_shape():
    graph = """(float[N,2,1] x, int64[E] i) => (float[7,1] y) <int64[1] one = {1}> {
        g = Gather(x, i) p = Mul(g, g) s = ReduceSum<keepdims = 0>(p, one)
        a = Squeeze(s, one) y = Unsqueeze(a, one) }"""
    feed = {"x": floats(3, 2, 1), "i": indices(3, 5)}
    model = parse(graph, opset=18)
    assert_all_same(stock(weld(model, "cuda", {"Compute": 1}), feed), stock(model, feed), 1e-5)


def test_a_stale_output_shape_does_not_pass_through_a_definition():
    """From `a` to `b` inside it, and on to the If, which would allocate its result by it."""
    graph = """(float[N] x, bool[N] c, bool k) => (float[2] a, float[?] y) {
        n = Neg(x) a = Where(c, x, n) b = Mul(a, a)
        y = If(k) <then_branch = t () => (float[?] r) { r = Softmax(b) },
                   else_branch = e () => (float[?] q) { q = Hardmax(b) }> }"""
    feed = {"x": floats(5), "c": floats(5, seed=1) > 0, "k": np.array(True)}
    expected = stock(parse(graph.replace("float[2]", "float[N]")), feed)
    check_parity(parse(graph), feed, "cpu", {"Compute": 1}, oracle=lambda *_: expected)


def test_no_branch_is_made_of_an_einsum_whose_size_is_misjudged():
    graph = """(float[{},3] a, float[E,3] b, bool c) => (float[?,3] y) {{
        p = Einsum<equation = "zj,zj->zj">(a, b) q = Tanh(p) r = Exp(q) y = Where(c, r, b) }}"""
    for rows, rules in (("E", {"where-to-if": 1}), (1, {})):
        result = ortweld.rewrite(parse(graph.format(rows)), only=["where-to-if"], dims={"E": 10**6})
        assert result.report.counts() == rules


@pytest.mark.parametrize("rows", ["K", 1])
@pytest.mark.parametrize(
    ("equation", "first"),
    [("zu,zuji->zu", "{},2"), ("...u,...uji->...u", "{},2"), ("z,zuji->z", "{}")],
)
def test_an_einsum_that_broadcasts_gets_buffers_of_its_own_size(equation, first, rows):
    """Otherwise one of the results that are live at once takes the buffer of the widened `a`."""
    graph = f"""(bfloat16[{first.format(rows)}] a, bfloat16[E,2,3,3] b, bfloat16 k) => (float y) {{
        p = Einsum<equation = "{equation}">(a, b) q = Min(p, k) r = Max(p, k) s = Sum(p, q, r)
        t = Cast<to = 1>(s) y = ReduceSum<keepdims = 0>(t) }}"""
    model = parse(graph)
    feed = {"a": floats(1, 2) if "2" in first else floats(1), "b": floats(4, 2, 3, 3)}
    feed = {name: np.round(x).astype(bfloat16) for name, x in {**feed, "k": np.ones(())}.items()}
    result = ortweld.rewrite(model, "cpu", only=["emulate"])
    assert result.report.counts().get("guard", 0) == (rows == 1)
    p = np.einsum(equation, feed["a"].astype("f4"), feed["b"].astype("f4"))
    expected = (p + np.minimum(p, 1) + np.maximum(p, 1)).sum()
    assert_all_same(session(result.model).run(None, feed), [np.asarray(expected)])


@pytest.mark.parametrize("skip", [[], ["tidy"]])
def test_a_stale_output_shape_does_not_reach_an_equal_value(skip):
    """ONNX Runtime would merge the Gathers of `j`, and fold the length of the index to 1."""
    graph = """(float[N,512] x, int64[2,E] edges) => (float[N,512] y, int64[1] again)
        <int64 zero = {0}, int64 one = {1}, int64[1] axes = {1}> {
        i = Gather(edges, zero) j = Gather(edges, one)
        rows = Gather(x, j) p = MatMul(rows, w) m = Relu(p)
        column = Unsqueeze(i, axes) sizes = Shape(m) wide = Expand(column, sizes)
        y = ScatterElements<reduction = "add">(x, wide, m) again = Gather(edges, one) }"""
    model, feed = parse(graph), {"x": floats(5, 512), "edges": indices(5, 2, 9)}
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(512, 512) / 32, "w"))
    result = ortweld.rewrite(model, "cpu", skip=skip)
    assert "algebra" in result.report.counts()
    model.graph.output[1].type.tensor_type.shape.dim[0].dim_param = "E"
    assert_all_same(run_kernels(result.model, feed, "cpu"), stock(model, feed), 1e-4)


@pytest.mark.parametrize("view", ["Reshape(d, to)", "Transpose(d)"])
def test_a_dequantized_output_loses_its_last_reader(view):
    graph = f"""(float[N,4] x, bool[N,4] c) => (float[?,?] y)
        <float scale = {{0.5}}, int8 zero = {{0}}, int64[2] to = {{-1, 2}}> {{
        n = Neg(x) w = Where(c, n, x) q = QuantizeLinear(w, scale, zero)
        d = DequantizeLinear(q, scale, zero) y = {view} unread = Neg(y) }}"""
    feed = {"x": floats(3, 4), "c": floats(3, 4, seed=1) > 0}
    check_parity(parse(graph, opset=21), feed, "cpu", {"Compute": 1})


@pytest.mark.parametrize(
    "views", ["v = MaxPool<kernel_shape = [2]>(d)", "t = Transpose(d) v = Transpose(t)"]
)
def test_a_new_branch_reads_a_view_of_a_dequantized_value(views):
    model = parse(
        f"""(int8[N,2,3] q, bool k) => (float[N,2,?] y, float[N,2,?] other)
        <float scale = {{0.5}}, int8 zero = {{0}}, float nothing = {{0}}> {{
        d = DequantizeLinear(q, scale, zero) {views} other = Neg(v)
        s = Softmax<axis = 0>(v) y = Where(k, s, nothing) }}"""
    )
    result = ortweld.rewrite(model, dims={"N": 100_000})
    assert {"where-to-if", "guard"} <= result.report.counts().keys()
    feed = {"q": np.arange(24, dtype=np.int8).reshape(4, 2, 3), "k": np.array(True)}
    assert_all_same(stock(result.model, feed), stock(model, feed), 1e-6)


@pytest.mark.parametrize("product", ["Mul(r, same)", "Mul(same, r)"])
@pytest.mark.parametrize(
    "no_op", ["Cast<to = 1>(a)", "Identity(a)", "Dropout(a)", "Add(zero, a)", "Div(a, one)"]
)
def test_a_reciprocal_times_what_stock_removes(no_op, product):
    model = parse(
        f"""(float[N] x, float[N] n) => (float[N] y) <float one = {{1}}, float zero = {{0}}>
        {{ a = Sin(x) same = {no_op} r = Div(one, n) y = {product} }}"""
    )
    feed = {"x": np.float32([1, 2]), "n": np.float32([2, 4])}
    for options in ({}, {"standard_ops": True}):
        result = ortweld.rewrite(model, **options)
        assert "guard" in result.report.counts()
        np.testing.assert_allclose(*stock(result.model, feed), np.sin([1, 2]) / [2, 4], 1e-6)


def test_a_branch_reads_what_is_narrowed_after_an_expand_that_stock_removes():
    graph = """(bfloat16[N,4] x, bool k) => (bfloat16[N,4] y) <int64[2] ones = {1, 1}> {
        same = Expand(x, ones)
        y = If(k) <then_branch = t () => (bfloat16[N,4] a) { a = Softmax(same) },
                   else_branch = e () => (bfloat16[N,4] b) { b = Abs(same) }> }"""
    skip_before(1, 27)
    rewritten = ortweld.rewrite(parse(graph, opset=16)).model
    assert standard_ops(rewritten)["Expand"] == 1
    x = floats(3, 4).astype(bfloat16)
    feed = {"x": x, "k": np.array(False)}
    assert_all_same(run_kernels(rewritten, feed, "cpu"), [abs(x)])
    assert_all_same(on_stock(rewritten, "cpu")(feed).values(), [abs(x)])


CONSTANT_CONDITIONS = {
    "known": "c = Constant<value = bool {1}>()",
    "computed at load": "k = Constant<value_float = 2.0>() root = Sqrt(k) c = Less(root, k)",
}


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("other", ["Hardmax", "Neg"], ids=["stays an If", "could be fused"])
@pytest.mark.parametrize("condition", CONSTANT_CONDITIONS)
def test_a_constant_if_around_an_op_that_is_expanded_at_two_depths(condition, other, target):
    """Once the Where has a definition, stock would give the inner HardSwish the outer's values."""
    model = parse(
        f"""(float[2,600] x, float[2,600] z, bool d) => (float[2,600] y) {{
        {CONSTANT_CONDITIONS[condition]}
        r = If(c) <else_branch = e0 () => (float[2,600] b0) {{ b0 = Neg(x) }},
            then_branch = t0 () => (float[2,600] a0) {{
                outer = HardSwish(x)
                r1 = If(d) <else_branch = e1 () => (float[2,600] b1) {{ b1 = {other}(z) }},
                    then_branch = t1 () => (float[2,600] a1) {{
                        a1 = If(d) <else_branch = e2 () => (float[2,600] b2) {{ b2 = {other}(x) }},
                            then_branch = t2 () => (float[2,600] a2) {{ a2 = HardSwish(z) }}> }}>
                a0 = Add(outer, r1) }}>
        less = Less(r, x) twice = Add(r, r) y = Where(less, twice, r) }}"""
    )
    feed = {"x": floats(2, 600), "z": floats(2, 600, seed=1), "d": np.array(True)}
    welded = weld(model, target, skip=["known-if"])
    expected = stock(model, feed)
    assert "SequenceAt" in standard_ops(welded)
    assert_all_same(run_kernels(welded, feed, "cpu"), expected, 1e-6)
    assert_all_same(stock(welded, feed), expected, 1e-6)


@pytest.mark.parametrize("other_reader", ["", "unread = Neg(s)"])
def test_no_new_add_is_left_before_a_softmax_on_cuda(provider, other_reader):
    model = parse(f"""(float[N,3,L] a, float[N,3,L] b, bool[N,3,L] c) => (float[] y, float[] z) {{
        s = Add(a, b) y = Softmax(s) {other_reader} e = Exp(a) z = Where(c, e, b) }}""")
    welded = weld(model, "cuda", {"Compute": 1})
    assert standard_ops(welded).keys() == {"Softmax", "Sum" if other_reader else "Add"}
    rows = 0 if other_reader else 2
    feed = {"a": floats(rows, 3, 4), "b": floats(rows, 3, 4, seed=1), "c": floats(rows, 3, 4) > 0}
    assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 1e-6)
