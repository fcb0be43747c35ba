"""bf16 convolutions on the CPU."""

import numpy as np
import pytest
from harness import (
    assert_same,
    custom_ops,
    floats,
    parse,
    reasons,
    run_kernels,
    signature,
    stock,
    weld,
)
from onnx import TensorProto, helper

import ortweld
from kernels.test_products import BF16, check, model_of, rounded, whole, wide

pytestmark = pytest.mark.kernel

CONVOLUTIONS = [
    ((2, 50, 7, 7), (40, 50, 3, 3), "pads = [1, 1, 1, 1]"),
    ((1, 3, 37, 90), (9, 3, 7, 7), "pads = [3, 3, 3, 3], strides = [2, 2]"),
    ((1, 16, 9, 30), (8, 16, 3, 3), "pads = [1, 1, 1, 1], strides = [2, 2]"),
    ((2, 5, 9, 11), (300, 5, 1, 1), "strides = [1, 1]"),
    ((1, 2, 11, 13), (8, 2, 2, 3), "pads = [0, 5, 4, 0], strides = [2, 3], dilations = [3, 2]"),
    ((3, 4, 150), (8, 4, 3), "pads = [1, 1], strides = [2]"),
    ((1, 2, 4, 5, 6), (8, 2, 2, 3, 2), "pads = [1, 0, 1, 0, 2, 1], strides = [1, 2, 1]"),
    ((1, 2, 21, 21), (8, 2, 21, 21), "strides = [1, 1]"),
    ((0, 2, 4, 4), (8, 2, 3, 3), "strides = [1, 1]"),
    ((2, 40, 9, 11), (30, 40, 1, 1), "strides = [1, 1]"),
    # Without bf16 instructions these take Winograd's way, in one patch or in several.
    ((1, 16, 8, 8), (24, 16, 3, 3), "pads = [1, 1, 1, 1]"),
    ((2, 150, 23, 17), (37, 150, 3, 3), "strides = [1, 1]"),
    ((1, 129, 3, 301), (25, 129, 3, 3), "pads = [1, 0, 2, 1]"),
    ((1, 17, 70, 1), (100, 17, 3, 3), "pads = [4, 5, 0, 1]"),
]


@pytest.mark.parametrize(("image", "kernel", "attributes"), CONVOLUTIONS)
def test_convolution_with_bias_and_residual(way, image, kernel, attributes):
    given = {"x": whole(*image), "w": whole(*kernel), "bias": whole(kernel[0])}
    floating = {name: wide(x) for name, x in given.items()}
    conv = f"Conv<{attributes}>(x, w, bias)"
    (exact,) = stock(parse(f"({signature(floating)}) => (float[] y) {{ y = {conv} }}"), floating)
    feed = {"x": given.pop("x"), "r": whole(*exact.shape)}
    model = model_of(feed, f"c = {conv} s = Add(c, r) y = Relu(s)", len(image), **given)
    check(model, feed, np.maximum(rounded(exact) + wide(feed["r"]), 0), {"CpuCompute": 1})


def convolved(x, w):
    """With a padding of 1, in float64, and by each tap's own product."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    with np.errstate(invalid="ignore"):
        return np.einsum("bcyxij,fcij->bfyx", windows, w.astype(np.float64))


def check_convolution(x, w, expected, tolerance=0):
    model = model_of({"x": x}, "y = Conv<pads = [1, 1, 1, 1]>(x, w)", 4, w=w)
    welded = weld(model, "cpu", {"CpuCompute": 1})
    alone, shared = (run_kernels(welded, {"x": x}, "cpu", threads)[0] for threads in (1, 3))
    assert_same(shared, alone)
    np.testing.assert_allclose(wide(alone), expected, rtol=tolerance)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_a_special_pixel_reaches_only_its_own_windows(way, special):
    x, w = whole(1, 20, 12, 19), whole(50, 20, 3, 3)
    x[0, 3, 5, 6] = x[0, 19, 11, 18] = special
    check_convolution(x, w, rounded(convolved(x, w)))


def test_small_pixels_survive_beside_huge_ones_that_a_filter_skips(way):
    rng = np.random.default_rng(0)
    x = np.exp2(rng.uniform(-30, 30, (1, 32, 14, 21))).astype(BF16)
    w = np.zeros((32, 32, 3, 3), BF16)
    w[range(32), range(32), rng.integers(3, size=32), rng.integers(3, size=32)] = 0.7
    check_convolution(x, w, convolved(x, w), tolerance=2**-5)


def test_a_huge_tap_on_the_padding_spoils_nothing(way):
    x, w = abs(floats(1, 24, 1, 70)).astype(BF16), abs(floats(30, 24, 3, 3)).astype(BF16)
    w[:, :, 0] *= BF16(1e9)
    check_convolution(x, w, convolved(x, w), tolerance=2**-7)


def test_float32_weights_of_a_folded_norm_are_rounded():
    feed, w, bias = {"x": whole(2, 8, 5)}, whole(8, 8, 1), whole(8)
    body = "c = Conv(x, w, bias) a = Relu(c) y = Conv(a, w)"
    model = model_of(feed, body, 3, w=wide(w) * np.float32(1.001), bias=wide(bias))
    model.graph.value_info.append(helper.make_tensor_value_info("c", TensorProto.BFLOAT16, None))
    hidden = np.maximum(wide(w)[..., 0] @ wide(feed["x"]) + wide(bias)[:, None], 0)
    check(model, feed, wide(w)[..., 0] @ hidden, {"CpuCompute": 2})


def test_grouped_convolution_is_emulated():
    model = model_of({"x": whole(1, 8, 4)}, "y = Conv<group = 8>(x, w)", 3, w=whole(8, 1, 3))
    assert "groups" in reasons(model)
    assert "CpuCompute" not in custom_ops(ortweld.rewrite(model).model)


@pytest.mark.parametrize(
    ("groups", "options", "kernels"), [(80, {}, 2), (80, {"imitate": ["bf16"]}, 4), (2, {}, 2)]
)
def test_filters_with_groups_are_left_for_stock_to_widen(groups, options, kernels):
    """Two kernels cast the images. Two more widen the weights and the bias in each run."""
    given = {"x": whole(2, 80, 5, 6), "w": whole(80, 80 // groups, 3, 3), "bias": whole(80)}
    floating = {name: wide(x) for name, x in given.items()}
    body = f"y = Conv<group = {groups}, pads = [1, 1, 1, 1]>(x, w, bias)"
    (exact,) = stock(parse(f"({signature(floating)}) => (float[] y) {{ {body} }}"), floating)
    feed = {"x": given.pop("x")}
    welded = weld(model_of(feed, body, 4, **given), "cpu", {"Compute": kernels}, **options)
    assert {tensor.data_type for tensor in welded.graph.initializer}.isdisjoint({TensorProto.FLOAT})
    assert_same(run_kernels(welded, feed, "cpu")[0] + 0, exact.astype(BF16) + 0)
