"""A function that is looked up gives the bits of the one that is computed."""

import ml_dtypes
import numpy as np
import pytest
from harness import assert_same, parse, run_kernels, weld

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_of_every_bf16(form):
    """Only the first Gelu is known to read bf16 values."""
    gelu = f'Gelu<approximate = "{form}">'
    model = parse(
        f"""(bfloat16[N] x, float[N] same) => (bfloat16[N] looked_up, bfloat16[N] computed) {{
            looked_up = {gelu}(x) wide = {gelu}(same) computed = Cast<to = 16>(wide) }}"""
    )
    welded = weld(model, "cpu")
    assert all(node.op_type != "Gelu" for node in welded.graph.node)
    x = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    assert_same(*run_kernels(welded, {"x": x, "same": x.astype(np.float32)}, "cpu"))
