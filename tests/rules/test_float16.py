"""Large float16 weights stay narrow on the CPU, and what stock keeps in float32 is not rounded."""

import numpy as np
import pytest
from harness import (
    check_parity,
    custom_ops,
    floats,
    parse,
    reasons,
    skip_before,
    standard_ops,
    stock,
)
from kernels.test_attention import ATTENTION, attention_feed
from onnx import TensorProto, helper, numpy_helper

import ortweld

pytestmark = pytest.mark.kernel
F16, DEPTH, WIDTH = np.float16, 2048, 4096


def whole(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape, np.int8).astype(F16)


def with_weights(model, **weights):
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def layer(body, w=None, **others):
    model = parse(f"(float16[N,{DEPTH}] x) => (float16[N,?] y) {{ {body} }}")
    return with_weights(model, w=whole(DEPTH, WIDTH) if w is None else w, **others)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("rows", [1, 7, 40])
def test_weights_are_read_as_they_are(rows, transposed):
    w = whole(WIDTH, DEPTH) if transposed else whole(DEPTH, WIDTH)
    model = layer(f"p = Gemm<transB = {transposed}>(x, w, b) y = Relu(p)", w, b=whole(WIDTH))
    welded = check_parity(model, {"x": whole(rows, DEPTH)}, "cpu", None)
    (dense,) = (node for node in welded.graph.node if "w" in node.input)
    assert dense.op_type == "Compute"
    assert {tensor.data_type for tensor in welded.graph.initializer} == {TensorProto.FLOAT16}


def test_nothing_is_rounded_between_nodes():
    """The products overflow float16, and their softmax does not."""
    model = layer("p = MatMul(x, w) s = Softmax(p) y = CumSum(s, axis)", axis=np.array(1))
    feed = {"x": whole(3, DEPTH) * 2000}
    assert "Compute" in custom_ops(check_parity(model, feed, "cpu", None, tolerance=1e-3))


def test_attention_reads_a_float16_cache_in_place():
    text = ATTENTION.replace("bfloat16", "float16").replace("16053", "13736")
    model = parse(text.replace("y = Reshape(ot, flat)", "r = Reshape(ot, flat) y = MatMul(r, out)"))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 6000
    with_weights(model, out=floats(96, 6000, dtype=F16) / 10)
    feed = {name: x.astype(F16) for name, x in attention_feed(3, 50).items()}
    welded = check_parity(model, feed, "cpu", None, tolerance=2e-3)
    assert standard_ops(welded) == {"Cast": 1}  # the mask, which layers share
    (tiled,) = (node for node in welded.graph.node if node.op_type == "CpuCompute")
    assert {"k", "v"} <= set(tiled.input)


def test_a_table_is_gathered_before_it_is_widened():
    model = parse("(int64[N] ids) => (float16[N,?] y) { x = Gather(table, ids) y = MatMul(x, w) }")
    with_weights(model, table=whole(9, DEPTH), w=whole(DEPTH, WIDTH))
    welded = check_parity(model, {"ids": np.array([8, 0, 3])}, "cpu", None)
    assert [node.op_type for node in welded.graph.node if "table" in node.input] == ["Gather"]


def test_weights_that_fit_in_cache_are_left_to_stock():
    assert not ortweld.rewrite(layer("y = MatMul(x, w)", whole(DEPTH, 512))).report.changed


def test_cuda_multiplies_float16_itself():
    assert not ortweld.rewrite(layer("y = MatMul(x, w)"), "cuda").report.changed


def test_an_op_of_another_domain_leaves_the_model_to_stock():
    model = layer("p = MatMul(x, w) y = com.microsoft.FastGelu(p)")
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert "ONNX Runtime decides where FastGelu rounds" in reasons(model)


def spelled(body, outputs="float16[?,?] y"):
    model = parse(f"(float16[N,4] x, int64[E] i, bool c) => ({outputs}) {{ {body} }}")
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    lists = {"flat": np.array([2, -1]), "one": np.array([1]), "nine": np.array([9])}
    used = {name: x for name, x in (lists | {"w": np.eye(4, dtype=F16)}).items() if name in body}
    return with_weights(model, **used)


LARGE = {"x": whole(6, 4) * F16(150), "i": np.array([5, 0, 0, 2, 3, 3]), "c": np.array(True)}
SQUARES = {
    "elementwise": "a = Add(x, x) p = Mul(a, a)",
    "einsum": 'p = Einsum<equation = "zi,zi->zi">(x, x)',
    "rows": "a = Gather(x, i) b = Abs(a) p = Mul(b, b)",
    "where": "a = Abs(x) m = MatMul(a, w) s = Mul(m, m) n = Add(s, s) p = Where(c, n, s)",
}
MOVES = {
    "nothing": "q = Identity(p)",
    "reshape": "q = Reshape(p, flat)",
    "transpose": "q = Transpose(p)",
    "slice": "q = Slice(p, one, nine)",
    "gather": "q = Gather(p, i)",
    "concat with an input": "q = Concat<axis = 0>(x, p)",
    "cast to its own type": "q = Cast<to = 10>(p)",
    "product": "q = MatMul(p, w)",
    "scatter": """u = Unsqueeze(i, one) z = Shape(x) e = Expand(u, z)
        q = ScatterElements<reduction = "add">(x, e, p)""",
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("square", SQUARES)
def test_a_value_past_the_limit_comes_back(square, move):
    model = spelled(f"{SQUARES[square]} {MOVES[move]} r = Abs(q) t = Sqrt(r) y = Neg(t)")
    welded = check_parity(model, LARGE, "cpu", None, tolerance=1e-3)
    assert custom_ops(welded)
    assert np.isfinite(stock(model, LARGE)[0]).all()


@pytest.mark.parametrize(("to", "name"), [(1, "float"), (11, "double"), (7, "int64")])
def test_a_cast_reads_the_unrounded_value(to, name):
    model = spelled(f"{SQUARES['rows']} y = Cast<to = {to}>(p)", f"{name}[?,?] y")
    assert custom_ops(check_parity(model, LARGE, "cpu", None))
    assert stock(model, LARGE)[0].max() == 90_000


def test_an_output_is_rounded_but_not_for_its_readers():
    model = spelled(f"{SQUARES['elementwise']} y = Sqrt(p)", "float16[?,?] y, float16[?,?] p")
    check_parity(model, LARGE, "cpu", {"Compute": 1})


@pytest.mark.parametrize("to", [1, 11, 7])
@pytest.mark.parametrize(
    ("reader", "overflows"),
    [
        ("s = Sqrt(h)", False),
        ("g = Identity(h) s = Sqrt(g)", False),
        ("g = Where(c, h, x) s = Sqrt(g)", False),
        ("g = Transpose(h) s = Sqrt(g)", True),
        ("g = Cast<to = 1>(h) r = Sqrt(g) s = Cast<to = 10>(r)", True),
    ],
)
def test_a_cast_to_float16_rounds_where_it_does_on_stock(to, reader, overflows):
    skip_before(1, 32)  # 1.20 takes the root of inf for NaN
    model = spelled(
        f"f = Cast<to = {to}>(x) p = Mul(f, f) h = Cast<to = 10>(p) {reader} y = Neg(s)"
    )
    assert custom_ops(check_parity(model, LARGE, "cpu", None))
    assert np.isinf(stock(model, LARGE)[0]).any() == overflows


@pytest.mark.parametrize("square", SQUARES)
def test_nothing_is_fused_around_an_op_of_another_domain(square):
    model = spelled(f"{SQUARES[square]} g = com.microsoft.Gelu(p) t = Sqrt(g) y = Neg(t)")
    assert not ortweld.rewrite(model).report.changed


@pytest.mark.parametrize(("width", "ops"), [(64, {}), (WIDTH, {"Compute": 1})])
def test_a_float32_model_that_stores_float16_weights(width, ops):
    nodes = "c = Cast<to = 1>(w) y = MatMul(x, c)"
    model = parse(f"(float[N,{DEPTH}] x) => (float[N,{width}] y) {{ {nodes} }}")
    weights = np.resize(floats(1001, dtype=F16), (DEPTH, width))
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    assert custom_ops(ortweld.rewrite(model).model) == ops
    if ops:
        check_parity(model, {"x": floats(2, DEPTH)}, "cpu", ops, tolerance=1e-3)
