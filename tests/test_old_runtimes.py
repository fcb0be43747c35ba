"""What a rewritten file needs for the oldest ONNX Runtimes. CI runs this on several releases."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import (
    assert_same,
    check_parity,
    floats,
    parse,
    reference,
    run_kernels,
    skip_before,
    stock,
    weld,
)

pytestmark = pytest.mark.kernel
FEED = {"d": np.ones(2, np.float32), "i": np.zeros(2, np.int64), "u": np.float32([2, 3])}


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx has no opset 29")
def test_an_opset_that_no_runtime_loads_is_lowered_as_far_as_its_nodes_allow():
    model = parse(
        """(float[N] d, int64[2] i, float[2] u) => (float[N] y) {
            y = ScatterElements<reduction = "add">(d, i, u) }""",
        opset=29,
    )
    model.ir_version = 14
    welded = weld(model, "cpu")
    assert (welded.opset_import[0].version, welded.ir_version) == (25, 13)  # for a Shape
    skip_before(1, 26)
    check_parity(model, FEED, "cpu", {"Aggregate": 1}, oracle=reference)


def test_a_bf16_norm_runs_although_older_runtimes_have_no_kernel():
    def norm(t):
        return parse(f"({t}[N,8] x, {t}[8] g) => ({t}[N,8] y) {{ y = LayerNormalization(x, g) }}")

    feed = {"x": floats(3, 8, dtype=ml_dtypes.bfloat16), "g": floats(8, dtype=ml_dtypes.bfloat16)}
    (expected,) = stock(norm("float"), {name: x.astype(np.float32) for name, x in feed.items()})
    (actual,) = run_kernels(weld(norm("bfloat16"), "cpu"), feed, "cpu")
    assert_same(actual, expected.astype(ml_dtypes.bfloat16))
