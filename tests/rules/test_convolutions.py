"""bf16 networks of depthwise convolutions, which are left to stock in float32."""

import ml_dtypes
import numpy as np
import pytest
from harness import assert_same, custom_ops, floats, parse, run_kernels, standard_ops, stock, weld
from onnx import TensorProto, numpy_helper

import ortweld

BF16 = ml_dtypes.bfloat16
# An inverted residual block with a gate, as in EfficientNet.
BLOCK = """
    wide = Conv(x, expand) active = Relu(wide)
    filtered = Conv<group = 96, pads = [1, 1, 1, 1]>(active, filters, bias)
    scaled = Mul(filtered, scale)
    pooled = GlobalAveragePool(scaled) logit = Conv(pooled, squeeze) gate = Sigmoid(logit)
    gated = Mul(scaled, gate) narrow = Conv(gated, project)"""
SHAPES = {
    "expand": (96, 16, 1, 1),
    "filters": (96, 1, 3, 3),
    "bias": (96,),
    "scale": (96, 1, 1),
    "squeeze": (96, 96, 1, 1),
    "project": (16, 96, 1, 1),
    "head": (9, 9),
}
X = floats(2, 16, 9, 9).astype(BF16)


def network(body, dtype=BF16, outputs="TYPE[N,C,9,9] y"):
    graph = f"(TYPE[N,16,9,9] x) => ({outputs}) {{ {body} }}"
    model = parse(graph.replace("TYPE", "bfloat16" if dtype is BF16 else "float"))
    for name, shape in SHAPES.items():
        weights = (floats(*shape, seed=len(name)) / 4).astype(BF16).astype(dtype)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


def in_float32(body, **options):
    return stock(network(body, np.float32, **options), {"x": X.astype(np.float32)})


def test_only_the_ends_are_rounded():
    body = f"{BLOCK} y = Identity(narrow)"
    welded = weld(network(body), "cpu", {"Compute": 2})
    assert standard_ops(welded)["Conv"] == 4
    # The file keeps its size, and every Cast that is left is one that stock folds.
    weights = {tensor.name: tensor.data_type for tensor in welded.graph.initializer}
    assert set(weights.values()) == {TensorProto.BFLOAT16}
    assert all(n.input[0] in weights for n in welded.graph.node if n.op_type == "Cast")
    result, expected = run_kernels(welded, {"x": X}, "cpu")[0], in_float32(body)[0].astype(BF16)
    assert (result == expected).mean() > 0.99
    assert_same(result, expected, 0.008)


def test_a_value_that_leaves_is_rounded_and_one_read_for_its_shape_is_not():
    body = f"{BLOCK} y = Identity(narrow) sizes = Shape(active)"
    outputs = "TYPE[N,C,9,9] y, TYPE[N,96,9,9] filtered, int64[4] sizes"
    welded = weld(network(body, outputs=outputs), "cpu", {"Compute": 3})
    *results, sizes = run_kernels(welded, {"x": X}, "cpu")
    for result, expected in zip(results, in_float32(body, outputs=outputs), strict=False):
        assert_same(result, expected.astype(BF16), 0.008)
    assert sizes.tolist() == [2, 96, 9, 9]


def test_a_product_between_two_networks_keeps_its_weights_narrow():
    body = f"""{BLOCK} mixed = MatMul(narrow, head)
        again = Conv(mixed, expand) y = Conv<group = 96, pads = [1, 1, 1, 1]>(again, filters)"""
    welded = weld(network(body), "cpu")
    assert standard_ops(welded)["Conv"] == 6
    assert "MatMul" not in standard_ops(welded)
    result, expected = run_kernels(welded, {"x": X}, "cpu")[0], in_float32(body)[0]
    assert np.linalg.norm(result.astype(np.float32) - expected) < 0.01 * np.linalg.norm(expected)


def test_a_network_without_groups_keeps_16_bits():
    model = network("wide = Conv(x, expand) active = Relu(wide) y = Conv(active, project)")
    assert not standard_ops(weld(model, "cpu", {"CpuCompute": 2}))


@pytest.mark.parametrize("options", [{"skip": "dense"}, {"imitate": "bf16"}])
def test_each_node_is_rounded_without_the_rule(options):
    body = f"{BLOCK} y = Identity(narrow)"
    welded = ortweld.rewrite(network(body), **options).model
    assert custom_ops(welded)["Compute"] > 2
    result, expected = run_kernels(welded, {"x": X}, "cpu")[0], in_float32(body)[0].astype(BF16)
    assert (result == expected).mean() < 0.9
