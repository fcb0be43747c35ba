"""bf16, float8 and float16: conversions, emulation, 16-bit weights and imitation."""

import json

import ml_dtypes
import numpy as np
import onnx
import op_probes
import pytest
from harness import (
    all_nodes,
    assert_all_same,
    assert_same,
    check_parity,
    custom_ops,
    floats,
    parse,
    reference,
    run_kernels,
    session,
    signature,
    skip_before,
    standard_ops,
    stock,
    type_name,
    weld,
)
from onnx import TensorProto, helper, numpy_helper

import ortweld
from ortweld.rewriter.analysis import support

pytestmark = pytest.mark.kernel
BF16 = ml_dtypes.bfloat16
TYPES = {
    "bf16": BF16,
    "f16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def every_pattern(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def rounding_boundaries(dtype):
    """Each value, each tie between neighbours and the floats beside it, and what lies beyond."""
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.unique(np.abs(every_pattern(dtype).astype(np.float64)))
        values = values[np.isfinite(values)]
        values = np.append(values, 2 * values[-1] - values[-2])
        ties = ((values[1:] + values[:-1]) / 2).astype(np.float32)
        around = [np.nextafter(ties, np.float32(side)) for side in (0, np.inf)]
        nans = np.array([0x7F800001, 0x7FFFFFFF], np.uint32).view(np.float32)
        x = np.concatenate(
            [values.astype(np.float32), ties, *around, np.float32([1e-45, 3.4e38, np.inf]), nans]
        )
        return np.concatenate([x, -x])


def conversion(source, target, name, saturate=False):
    steps = "%0 = input {}\n%1 = cast {} %0{}\noutput %1"
    program = steps.format(
        *(("f32", name) if source is np.float32 else (name, "f32")), " saturate" * saturate
    )
    return parse(
        f"""({type_name(source)}[N] x) => ({type_name(target)}[N] y) {{
            y = ai.ortweld.Fused<program = "ortweld 1\n{program}">(x)
        }}"""
    )


@pytest.mark.parametrize("name", TYPES)
def test_widening_matches_ml_dtypes_on_every_pattern(provider, name):
    x = every_pattern(TYPES[name])
    (y,) = run_kernels(conversion(TYPES[name], np.float32, name), {"x": x}, provider)
    with np.errstate(invalid="ignore"):
        assert_same(y, x.astype(np.float32))


@pytest.mark.arm
@pytest.mark.parametrize("name", TYPES)
def test_narrowing_matches_ml_dtypes_on_every_boundary(provider, name):
    x = rounding_boundaries(TYPES[name])
    (y,) = run_kernels(conversion(np.float32, TYPES[name], name), {"x": x}, provider)
    with np.errstate(invalid="ignore", over="ignore"):
        assert_same(y, x.astype(TYPES[name]))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_float8_cast_honours_saturate(provider, name, saturate):
    dtype = TYPES[name]
    to, x = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), rounding_boundaries(dtype)
    model = parse(
        f"""(float[N] x) => (float[N] y) {{
            n = Cast<to = {to}, saturate = {saturate}>(x) y = Cast<to = 1>(n) }}"""
    )
    limit = float(ml_dtypes.finfo(dtype).max) if saturate else np.inf
    with np.errstate(invalid="ignore", over="ignore"):
        expected = np.clip(x, -limit, limit).astype(dtype).astype(np.float32)
    assert_same(run_kernels(weld(model, provider, {"Compute": 1}), {"x": x}, provider)[0], expected)


@pytest.mark.parametrize("name", TYPES)
def test_chains_fuse_and_round_at_every_node(provider, name):
    dtype = TYPES[name]
    t = type_name(dtype)
    model = parse(
        f"({t}[R,C] a, {t}[C] b) => ({t}[R,C] y) {{ p = Mul(a, b) s = Add(p, a) y = Div(s, b) }}"
    )
    feed = {"a": floats(40, 24).astype(dtype), "b": (floats(24, seed=1) + 4).astype(dtype)}
    welded = weld(model, provider, {"Compute": 1})
    assert not standard_ops(welded)
    # On the CPU, stock keeps float32 between float16 nodes.
    a, b = (x.astype("f4") if (name, provider) == ("f16", "cpu") else x for x in feed.values())
    assert_same(run_kernels(welded, feed, provider)[0], ((a * b + a) / b).astype(dtype))


@pytest.mark.parametrize(
    ("body", "fuses"),
    [
        ("p = Add(m, bias) q = Add(p, x) y = LayerNormalization(q, bias)", False),
        ("p = Add(m, bias) y = Gelu(p)", False),
        ("p = Mul(m, scale) q = Add(p, x) y = Softmax(q)", False),
        ("p = Mul(m, x) q = Add(p, x) y = Gelu(q)", True),
    ],
)
def test_what_stock_cuda_merges_is_left_to_it(provider, body, fuses):
    def typed(t, bias, scale):
        return parse(
            f"""({t}[B,T,2] x, {t}[2,2] w, bool[B,T,2] c) => ({t}[B,T,2] z)
            <{t}[2] bias = {{{bias}}}, {t} scale = {{{scale}}}> {{
                m = MatMul(x, w) {body} u = Transpose<perm = [0, 1, 2]>(y) z = Where(c, u, x) }}"""
        )

    model = typed("bfloat16", "16256, 16384", 16128)
    assert custom_ops(ortweld.rewrite(model, "cuda").model) == {"Compute": 1 + fuses}

    if provider == "cuda" and "LayerNormalization" in body:
        skip_before(1, 30)  # 1.21 merges these into a node that takes no bf16
    numbers = {"x": floats(3, 5, 2).astype(BF16), "w": floats(2, 2, seed=2).astype(BF16)}
    mask = {"c": floats(3, 5, 2, seed=1) > -1}
    wide = {name: x.astype(np.float32) for name, x in numbers.items()}
    (expected,) = stock(typed("float", "1, 2", 0.5), wide | mask)
    (z,) = run_kernels(weld(model, provider), numbers | mask, provider)
    assert_same(z, expected.astype(BF16), 0.02)


@pytest.mark.parametrize("made", ["Abs(w)", "MatMul(w, w)"])
def test_work_on_weights_that_stock_cannot_fold_is_fused(provider, made):
    model = parse(
        f"(bfloat16[9,9] x) => (bfloat16[9,9] y) {{ a = {made} n = Neg(a) y = Mul(x, n) }}"
    )
    w, x = -np.eye(9).astype(BF16), floats(9, 9).astype(BF16)
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    welded = weld(model, "cpu")
    assert not standard_ops(welded)
    np.testing.assert_array_equal(run_kernels(welded, {"x": x}, provider)[0], x * w)


def test_float16_node_between_upcast_neighbours(provider):
    model = parse(
        """(float[N,4] x, bool[N,4] c) => (float[N,4] y) {
            h = Cast<to = 10>(x) s = Softmax(h) n = Neg(s)
            w = Where(c, s, n) t = Softmax(w) y = Cast<to = 1>(t)
        }"""
    )
    feed = {"x": floats(5, 4), "c": floats(5, 4, seed=1) > 0}
    assert_all_same(run_kernels(weld(model, "cuda"), feed, provider), stock(model, feed), 2e-3)


def test_float16_arithmetic_between_upcast_neighbours_is_left_to_the_cpu():
    model = parse(
        """(float16[N,4] x, float16[4,4] w) => (float16[N,4] y) {
            m = MatMul(x, w) s = Sigmoid(m) p = Mul(m, s) y = MatMul(p, w) }"""
    )
    assert not ortweld.rewrite(model).report.changed
    assert custom_ops(ortweld.rewrite(model, "cuda").model) == {"Compute": 1}


@pytest.mark.parametrize(
    "body",
    [
        "p = Mul(x, x) q = Add(p, x) y = Softmax(q)",
        "p = MatMul(x, x) q = Div(p, x) c = Less(q, x) y = Where(c, x, q)",
        "p = Mul(x, x) c = Less(p, x) q = Where(c, x, p) y = Div(q, x)",
    ],
)
def test_float16_keeps_the_range_that_stock_has_between_nodes(body):
    model = parse(f"(float16[1,1] x) => (float16[1,1] y) {{ {body} }}")
    feed = {"x": np.array([[300]], np.float16)}
    (y,) = session(ortweld.rewrite(model).model).run(None, feed)
    assert np.isfinite(y)
    assert_same(y, stock(model, feed)[0])


def test_float16_product_of_a_batch_first_input():
    """Where stock's own Cast lands after the Transpose, it crashes at load."""
    model = parse(
        """(float16[B,T,2] x) => (float16[T,?,2] y) <float16[2,2] w = {0, 15360, 15360, 0},
                float16[2] g = {15360, 16384}> {
            p = Mul(x, x) q = Add(p, x) c = Concat<axis = 0>(q, q) n = LayerNormalization(c, g, g)
            t = Transpose<perm = [1, 0, 2]>(n) y = MatMul(t, w) }"""
    )
    feed = {"x": floats(3, 5, 2, dtype=np.float16)}
    check_parity(model, feed, "cpu", {"Compute": 1}, oracle=reference, tolerance=0.01)


@pytest.mark.arm
@pytest.mark.parametrize("rows", [0, 1, 4, 5, 200])
@pytest.mark.parametrize(("depth", "width"), [(1, 1), (70, 33), (400, 129), (9, 5000), (0, 3)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_dense_sums_in_float32_and_rounds_once(provider, rows, depth, width, transposed):
    """Multiples of 1/4 make each float32 sum exact, whatever its order."""
    x, w, bias = (
        np.round(floats(*s, seed=len(s)) * 4) / 4 for s in ((rows, depth), (depth, width), (width,))
    )
    model = parse(
        f"""(bfloat16[M,{depth}] x) => (bfloat16[M,{width}] y) {{
            y = Gemm<transB = {transposed}, alpha = 0.5>(x, w, bias)
        }}"""
    )
    for name, array in (("w", w.T if transposed else w), ("bias", bias)):
        model.graph.initializer.append(numpy_helper.from_array(array.astype(BF16), name))
    welded = weld(model, "cpu", {"Compute": 1})
    assert {tensor.data_type for tensor in welded.graph.initializer} == {TensorProto.BFLOAT16}
    (y,) = run_kernels(welded, {"x": x.astype(BF16)}, provider)
    np.testing.assert_array_equal(y, (0.5 * (x @ w) + bias).astype(BF16), strict=True)


@pytest.mark.parametrize("scale", [np.float32(0.3), np.array([0.25, 0.01, 3], np.float32)])
def test_float8_quantization_can_be_imitated(provider, scale):
    feed = {"x": floats(3, 50) * 9, "scale": np.asarray(scale)}
    model = parse(
        f"""({signature(feed)}) => (float[?,?] y) {{
            q = QuantizeLinear<axis = 0, output_dtype = 17>(x, scale)
            y = DequantizeLinear<axis = 0>(q, scale)
        }}""",
        opset=21,
    )
    welded = weld(model, provider, imitate="e4m3")
    assert not standard_ops(welded).keys() & {"QuantizeLinear", "DequantizeLinear"}
    assert_all_same(run_kernels(welded, feed, provider), reference(model, feed))


def test_integers_dequantize_to_bf16(provider):
    feed = {"q": np.arange(-128, 128).astype(np.int8), "scale": np.array(0.3, BF16)}
    model = parse(
        "(int8[N] q, bfloat16 scale) => (bfloat16[N] y) { y = DequantizeLinear(q, scale) }",
        opset=21,
    )
    (y,) = session(weld(model, provider), provider).run(None, feed)
    assert_same(y, (feed["q"] * np.float32(feed["scale"])).astype(BF16))


def small_network():
    """Conv is invalid in bf16 at this opset; the Loop and the function hold the type too."""
    function = """<domain: "local", opset_import: ["" : 20]> squash (x) => (y) { y = Tanh(x) }"""
    model = parse(
        """(bfloat16[N,2,4,4] x, int64[N] ids) => (bfloat16[N,8] y, int64[N] best)
        <int64 twice = {2}, int64[2] flat = {-1, 32}> {
            c = Conv(x, kernel) f = Reshape(c, flat) h = MatMul(f, w) e = Gather(table, ids)
            s = Shape(h) half = ConstantOfShape<value = bfloat16[1] {16128}>(s) a = Add(h, half)
            l = Loop(twice, "", a) <body = b (int64 k, bool go, bfloat16[N,8] v)
                    => (bool on, bfloat16[N,8] next) {
                on = Identity(go) p = Softmax(v) next = Add(p, e)
            }>
            y = local.squash(l)
            k = Cast<to = 3>(e) best = ArgMax<axis = 1, keepdims = 0>(k)
        }""",
        functions=function,
    )
    weights = {
        "kernel": floats(2, 2, 1, 1),
        "w": floats(32, 8) / 4,
        "table": floats(10, 8, seed=2) * 2,
    }
    model.graph.initializer.extend(
        numpy_helper.from_array(x.astype(BF16), name) for name, x in weights.items()
    )
    feed = {"x": floats(3, 2, 4, 4).astype(BF16), "ids": np.array([9, 0, 4])}

    kernel, w, table = (x.astype(BF16).astype(np.float32) for x in weights.values())
    v = (
        np.einsum("nchw,oc->nohw", feed["x"].astype(np.float32), kernel[..., 0, 0]).reshape(3, 32)
        @ w
        + 0.5
    )
    for _ in range(2):
        v = np.exp(v) / np.exp(v).sum(-1, keepdims=True) + table[feed["ids"]]
    return model, feed, [np.tanh(v).astype(BF16), table[feed["ids"]].astype(np.int8).argmax(1)]


@pytest.mark.parametrize("imitate", [None, "bf16"])
def test_whole_model_runs_with_16_bit_weights(provider, imitate):
    model, feed, expected = small_network()
    welded = weld(model, provider, imitate=imitate)
    assert_all_same(run_kernels(welded, feed, provider), expected, 0.02)
    assert TensorProto.FLOAT not in {tensor.data_type for tensor in welded.graph.initializer}
    strided = np.asfortranarray(feed["x"])
    assert_all_same(session(welded, provider).run(None, feed | {"x": strided}), expected, 0.02)
    if not imitate:
        assert (welded.graph.input, welded.graph.output) == (model.graph.input, model.graph.output)
        assert standard_ops(welded)["Gather"] == 1


def test_emulated_model_runs_without_the_library():
    model = parse(
        """(float[N,4] x, float[4,4] w) => (float[N,4] y) {
            h = Cast<to = 16>(x) v = Cast<to = 16>(w) m = MatMul(h, v)
            r = Relu(m) s = Softmax(r) y = Cast<to = 1>(s)
        }"""
    )
    feed = {"x": floats(3, 4), "w": floats(4, 4)}
    result = ortweld.rewrite(model)
    assert not result.report.needs_library
    assert_all_same(stock(result.model, feed), run_kernels(result.model, feed, "cpu"), 0.01)


def test_imitation_leaves_no_trace_of_the_type(provider):
    model, feed, expected = small_network()
    result = ortweld.rewrite(model, provider, imitate="bf16")
    assert result.report.needs_library
    assert "bfloat16" not in onnx.printer.to_text(result.model.graph)
    attributes = [a for node in all_nodes(result.model.graph) for a in node.attribute]
    assert not any(a.name == "to" and a.i == TensorProto.BFLOAT16 for a in attributes)
    assert not any("16" in onnx.printer.to_text(f) for f in result.model.functions)
    metadata = {entry.key: entry.value for entry in result.model.metadata_props}
    assert json.loads(metadata["ortweld.imitated"]) == {"x": "bfloat16", "y": "bfloat16"}
    runner = session(result.model, provider)
    y, _ = op_probes.ort.InferenceSession.run(runner, None, feed | {"x": feed["x"].view(np.uint16)})
    assert y.dtype == np.uint16
    assert_same(y.view(BF16), expected[0], 0.02)


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_float8_is_imitated_too(provider, name):
    t, x = type_name(TYPES[name]), floats(6, 4).astype(TYPES[name])
    model = parse(f"({t}[N,4] x) => ({t}[4,N] y) {{ t = Transpose(x) y = Mul(t, t) }}", 21)
    welded = weld(model, provider, imitate=name)
    assert welded.graph.input[0].type.tensor_type.elem_type == TensorProto.UINT8
    assert_same(run_kernels(welded, {"x": x}, provider)[0], (x * x).T)


def test_imitated_scatter(provider):
    model = parse(
        """(bfloat16[1] d, int64[4] i, bfloat16[4] u) => (bfloat16[1] y) {
            y = ScatterElements<reduction = "add">(d, i, u) }"""
    )
    feed = {"d": np.array([256], BF16), "i": np.zeros(4, np.int64), "u": np.ones(4, BF16)}
    welded = weld(model, provider, {"Compute": 1}, imitate="bf16")
    assert_same(run_kernels(welded, feed, provider)[0], np.array([260], BF16))


@pytest.mark.parametrize("imitate", [None, "bf16"])
def test_unread_output_of_an_emulated_node_is_not_narrowed(provider, imitate):
    model = parse(
        """(bfloat16[N] x) => (int64[2] best) <int64[1] k = {2}> { unread, best = TopK(x, k) }"""
    )
    welded = weld(model, "cpu", {"Compute": 1}, imitate=imitate)
    assert standard_ops(welded) == {"TopK": 1}
    (best,) = run_kernels(welded, {"x": np.array([1, 5, 2, 4], BF16)}, provider)
    assert_same(best, np.array([1, 3]))


@pytest.mark.parametrize(("axis", "scales"), [(0, (2, 10)), (-1, (5, 3))])
def test_blocked_float8_quantization_can_be_imitated(provider, axis, scales):
    feed = {"x": floats(5, 10) * 99, "scale": abs(floats(*scales, seed=1))}
    blocks = f"axis = {axis}, block_size = 4"
    model = parse(
        f"""({signature(feed)}) => (float[?,?] y) {{
            q = QuantizeLinear<{blocks}, output_dtype = 17>(x, scale)
            y = DequantizeLinear<{blocks}>(q, scale)
        }}""",
        opset=21,
    )
    welded = weld(model, provider, imitate="e4m3")
    assert "float8" not in onnx.printer.to_text(welded.graph)
    assert_all_same(run_kernels(welded, feed, provider), reference(model, feed))


def test_a_node_that_needs_the_real_type_refuses_imitation():
    model = parse("(float8e4m3fn[4] x) => (float[4] y) { y = local.unknown(x) }", 21, " ")
    with pytest.raises(ortweld.ModelError, match="unknown"):
        ortweld.rewrite(model, imitate="e4m3")


def test_wrong_input_type_is_named():
    model, feed, _ = small_network()
    with pytest.raises(ortweld.OptionError, match="'x' must be bfloat16, not float32"):
        session(weld(model, "cpu")).run(None, feed | {"x": feed["x"].astype(np.float32)})


def test_nodes_that_the_target_runs_are_left_alone():
    model = parse(
        "(bfloat16[N,4] x) => (bfloat16[4,?] y) { n = Concat<axis = 0>(x, x) y = Transpose(n) }"
    )
    result = ortweld.rewrite(model)
    assert not result.report.changed
    assert not custom_ops(result.model)


@pytest.mark.slow
@pytest.mark.stock
@pytest.mark.parametrize("dtype", op_probes.TYPES)
def test_stock_runs_all_that_the_support_table_claims(provider, dtype):
    if provider == "cuda":
        skip_before(1, 30)
    claimed, found = support.table()[provider][dtype], op_probes.supported(provider, dtype)
    assert claimed
    loadable = set(range(op_probes.newest_opset() + 1))
    assert {
        op: lacking
        for op, versions in claimed.items()
        if (lacking := loadable.intersection(versions).difference(found.get(op, ())))
    } == {}
