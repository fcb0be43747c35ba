"""On the CPU, nodes with one program share their kernel, also across sessions."""

import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from harness import assert_same, floats, indices, parse, run_kernels, session, stock, weld

pytestmark = pytest.mark.kernel
BF16 = ml_dtypes.bfloat16
CHOICE = "c = Greater(x, z) a = Exp(x) b = Neg(z) y = Where(c, a, b)"


SUMS = parse(
    """(float[N,8] x, int64[E] i, int64[E] j) => (float[E,8] y) {
            a = Gather(x, i) b = Gather(x, j) s = Mul(a, b) y = Relu(s) }"""
)


def rows(count):
    return {"x": floats(5, 8), "i": indices(5, count), "j": indices(5, count)[::-1].copy()}


def test_a_session_outlives_the_one_that_made_its_kernel():
    welded = weld(SUMS, "cpu", {"Compute": 1})
    first, second = session(welded), session(welded)
    first.run(None, rows(3))
    del first
    gc.collect()
    for feed in map(rows, (3, 1, 70)):
        assert_same(second.run(None, feed)[0], stock(SUMS, feed)[0])


def test_sessions_come_and_go_while_others_run():
    welded = weld(SUMS, "cpu", {"Compute": 1})
    feeds = [rows(count) for count in range(100)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda feed: session(welded).run(None, feed)[0], feeds)
        for feed, result in zip(feeds, results, strict=True):
            assert_same(result, stock(SUMS, feed)[0])


def test_each_session_keeps_its_own_way_to_multiply(monkeypatch):
    """AMX's instructions take a subnormal factor for 0, and widening does not."""
    model = parse(
        "(bfloat16[1,64,512] a, bfloat16[1,512,64] b) => (bfloat16[1,64,64] y) { y = MatMul(a, b) }"
    )
    welded = weld(model, "cpu", {"CpuCompute": 1})
    feed = {"a": np.full((1, 64, 512), 2.0**-130, BF16), "b": np.full((1, 512, 64), 2.0**30, BF16)}
    sessions = {}
    for way in ("emulated", "float32"):
        monkeypatch.setenv("ORTWELD_BF16", way)
        sessions[way] = session(welded)
    assert (sessions["emulated"].run(None, feed)[0] == 0).all()
    assert (sessions["float32"].run(None, feed)[0] == 2.0**-91).all()


def test_shapes_with_more_axes_than_are_kept_in_place():
    sizes = ",".join("ABCDEFGH")
    model = parse(
        f"(float[{sizes}] x, float[?,?,?,?,?,?,?] z) => (float[{sizes}] y) {{ {CHOICE} }}"
    )
    feed = {"x": floats(2, 3, 2, 3, 2, 3, 2, 3), "z": floats(3, 1, 3, 1, 3, 1, 3)}
    (result,) = run_kernels(weld(model, "cpu", {"Compute": 1}), feed, "cpu")
    assert_same(result, stock(model, feed)[0], 1e-6)
