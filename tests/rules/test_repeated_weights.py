"""Linear layers that tracing leaves as batched products."""

import numpy as np
import pytest
from harness import check_parity, floats, indices, skip_before, standard_ops

import ortweld
from rules.test_force_fields import ATOMS, TOLERANCES, both_types, feed_of, model_of

pytestmark = pytest.mark.kernel


def repeated_weights(factor, dtype=np.float32, source="Identity(w)", **weights):
    return model_of(
        f"""(float[N,3,8] x, float[N,8] xs, int64[E] src, int64[E] dst) => (float[N,3,8] y)
        <int64[3] tail = {{1, 8, 8}}, int64[3] flat = {{-1, 8, 8}}> {{
            n = Shape<end = 1>(x) s = Concat<axis = 0>(n, tail) v = {source} e = Expand(v, s)
            r = Reshape(e, flat) f = {factor} y = MatMul(x, f) }}""",
        dtype,
        **weights or {"w": floats(8, 8)},
    )


@both_types
@pytest.mark.parametrize("options", [{}, {"standard_ops": True}])
@pytest.mark.parametrize("factor", ["Identity(r)", "Transpose<perm = [0, 2, 1]>(r)"])
def test_a_batch_of_one_matrix_is_never_made(provider, dtype, factor, options):
    if dtype == np.float64 and "Transpose" in factor:
        skip_before(1, 21)  # 1.20 makes a FusedMatMul of the original, and lacks it in float64
    model, feed = repeated_weights(factor, dtype), feed_of(dtype, x=(3, 8), xs=[8])
    welded = check_parity(model, feed, provider, None, tolerance=TOLERANCES[dtype], **options)
    assert "Expand" not in standard_ops(welded)


@pytest.mark.parametrize(
    ("source", "weights"),
    [
        ("Identity(w)", {"w": floats(1, 8)}),
        ("Identity(w)", {"w": floats(ATOMS, 1, 8, 8)}),
        ("DequantizeLinear(w, c)", {"w": indices(9, 8, 8).astype(np.int8), "c": np.array(0.5)}),
    ],
)
def test_other_batches_of_weights_stay(source, weights):
    model = repeated_weights("Identity(r)", source=source, **weights)
    assert "algebra" not in ortweld.rewrite(model).report.counts()
