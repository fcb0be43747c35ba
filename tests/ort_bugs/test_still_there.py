"""Each workaround's bug, shown on plain ONNX Runtime with no rewrite.

A test fails once the installed release is mended. Then write the last release that had the bug in
the entry's `seen_on` and in MENDED, and delete the entry when that release is no longer supported.
"""

import faulthandler
import multiprocessing
import os
import signal
from dataclasses import dataclass

import numpy as np
import pytest
from harness import assert_all_same, floats, parse, session, stock

from ortweld.customops.library import onnxruntime_release
from ortweld.rewriter.ort_bugs import SEEN_ON, table  # noqa: F401 (it imports every entry)

MENDED = ()
ON_CUDA = {"early_host_read", "new_biased_softmax"}


@dataclass
class Bug:
    graph: str
    """It goes wrong as it is, and runs well with the first of `cure` replaced by the second."""
    cure: tuple[str, str]
    feed: dict
    opset: int = 20
    functions: str = ""

    def model(self, is_cured):
        graph = self.graph.replace(*self.cure) if is_cured else self.graph
        return parse(graph, self.opset, self.functions)


FUNCTIONS = """<domain: "local", opset_import: ["" : 20]> F (x) => (y) { v = Sin(x) y = Neg(v) }
    <domain: "local", opset_import: ["" : 20]> G (x) => (y) { w = Sin(x) y = Neg(w) }"""
NESTED = """(float[2] x, float[2] z) => (float[2] y) <bool c = {1}, int64 zero = {0}> {
    r = If(c) <else_branch = e0 () => (float[2] b0) { b0 = Neg(x) },
        then_branch = t0 () => (float[2] a0) {
            outer = {op}(x) top = ReduceMax<keepdims = 0>(outer) d = Cast<to = 9>(top)
            r1 = If(d) <else_branch = e1 () => (float[2] b1) { b1 = Neg(z) },
                then_branch = t1 () => (float[2] a1) {
                    a1 = If(d) <else_branch = e2 () => (float[2] b2) { b2 = Neg(x) },
                        then_branch = t2 () => (float[2] a2) { a2 = {op}(z) }> }>
            a0 = Add(outer, r1) }>
    y = local.F(r) }"""
TRUE = np.array(True)
BUGS = {
    "transposed_factors": Bug(
        """(float16[3,2,2] x, float[2,2] w) => (float[2,3,2] y) {
        t = Transpose<perm = [1, 0, 2]>(x) c = Cast<to = 1>(t) y = MatMul(c, w) }""",
        ("y = MatMul(c", "d = Concat<axis = 0>(c) y = MatMul(d"),
        {"x": floats(3, 2, 2, dtype=np.float16), "w": floats(2, 2)},
    ),
    "clip_after_relu": Bug(
        "(double[3] x) => (double[3] y) <double low = {-1}> { r = Relu(x) y = Clip(r, low) }",
        ("y = Clip(r", "m = Max(r) y = Clip(m"),
        {"x": floats(3, dtype=np.float64)},
    ),
    "captured_cast": Bug(
        """(float16[3] h, bool k) => (float[3] y) <float one = {1}> {
        w = Cast<to = 1>(h) p = Mul(w, one) n = Cast<to = 10>(p)
        y = If(k) <then_branch = t () => (float[3] a) { a = Cast<to = 1>(n) },
                   else_branch = e () => (float[3] b) { b = Cast<to = 1>(n) }> }""",
        ("n = Cast<to = 10>(p)", "m = Max(p) n = Cast<to = 10>(m)"),
        {"h": floats(3, dtype=np.float16), "k": TRUE},
    ),
    "copied_gemm_factor": Bug(
        """(float[3,4] x, float[4,4] w) => (float[3,4] copy, float[3,4] y) {
        h = Relu(x) copy = Identity(h) t = Transpose(w) y = Gemm(h, t) }""",
        ("Identity(h)", "Concat<axis = 0>(h)"),
        {"x": floats(3, 4), "w": floats(4, 4)},
    ),
    "reciprocal_product": Bug(
        """(float[3] x, float[3] n) => (float[3] y) <float one = {1}> {
        same = Cast<to = 1>(x) r = Div(one, n) y = Mul(r, same) }""",
        ("Mul(r, same)", "Mul(r, x)"),
        {"x": floats(3), "n": floats(3, seed=1)},
    ),
    "empty_expand": Bug(
        """(float[1,2] x) => (float[?,2] y) <int64[2] to = {0, 2}, int64[1] zero = {0}> {
        a = Sin(x) e = Expand(a, to) y = Neg(e) }""",
        ("e = Expand(a", "s = Slice(a, zero, zero, zero) e = Expand(s"),
        {"x": floats(1, 2)},
    ),
    "fixed_reshape_size": Bug(
        """(float[B,2,2,T,4] x) => (float[?,4,?,4] y)
        <int64[1] zero = {0}, int64[1] three = {3}, int64[1] four = {4}> {
        s = Shape(x) t = Gather(s, three) d = Gather(s, four)
        to = Concat<axis = 0>(zero, four, t, four) y = Reshape(x, to) }""",
        ("t, four)", "t, d)"),
        {"x": floats(0, 2, 2, 3, 4)},
    ),
    "quantized_result": Bug(
        """(float[2,2] x) => (int8[4] y)
        <float s = {0.5}, int8 z = {0}, int64[1] flat = {-1}, float[2,2] a> {
        a = ai.ortweld.Fused<program = "ortweld 1\n%0 = input f32\n%1 = neg f32 %0\noutput %1">(x)
        r = Reshape(a, flat) y = QuantizeLinear(r, s, z) }""",
        ("r = Reshape(a", "b = Sum(a) r = Reshape(b"),
        {"x": floats(2, 2)},
    ),
    "dequantized_view": Bug(
        """(float[3,4] x) => (float[4,3] y) <float s = {0.5}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Transpose(d) }""",
        ("y = Transpose(d)", "m = Max(d) y = Transpose(m)"),
        {"x": floats(3, 4)},
        opset=21,
    ),
    "captured_dequantized_view": Bug(
        """(int8[3,4] q, bool k) => (float[4,3] y) <float s = {0.5}, int8 z = {0}> {
        d = DequantizeLinear(q, s, z) v = Transpose(d)
        y = If(k) <then_branch = t () => (float[4,3] a) { a = Neg(v) },
                   else_branch = e () => (float[4,3] b) { b = Abs(v) }> }""",
        ("v = Transpose(d)", "m = Max(d) v = Transpose(m)"),
        {"q": np.ones((3, 4), np.int8), "k": TRUE},
    ),
    "einsum_of_ones": Bug(
        """(float[1,2] a, float[4,2] b) => (int64[2] y) {
        p = Einsum<equation = "zu,zu->zu">(a, b) y = Shape(p) }""",
        ("(a, b)", "(b, a)"),
        {"a": floats(1, 2), "b": floats(4, 2)},
    ),
    "einsum_of_named_sizes": Bug(
        """(float[K,2] a, float[E,2] b) => (float y) <float[?,2] p> {
        n = Sin(a) p = Einsum<equation = "zu,zu->zu">(n, b) q = Cos(p) r = Sin(p) s = Sum(p, q, r)
        y = ReduceSum<keepdims = 0>(s) }""",
        ("float[?,2] p", "float[other,2] p"),
        {"a": floats(1, 2), "b": floats(4, 2)},
    ),
    "overcounted_pool": Bug(
        """(float[1,1,5] x) => (int64[3] y) {
        p = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)
        y = Shape(p) }""",
        ("pads = [1, 1]", "pads = [1, 0]"),
        {"x": floats(1, 1, 5)},
    ),
    "merged_view": Bug(
        """(float[N,2] x) => (float[2,2,1] y) <int64[2] to = {-1, 2}, int64[1] last = {-1}> {
        a = Neg(x) b = Reshape(a, to) y = Unsqueeze(b, last) }""",
        ("y = Unsqueeze(b", "c = Concat<axis = 0>(b) y = Unsqueeze(c"),
        {"x": floats(3, 2)},
    ),
    "stale_shapes": Bug(
        "(float[N] x) => (int64[1] y) <float[2] a> { a = Neg(x) y = Shape(a) }",
        ("float[2] a", "float[?] a"),
        {"x": floats(3)},
    ),
    "folded_if": Bug(
        NESTED.replace("{op}", "HardSwish"),
        ("r = If(c)", "s = SequenceConstruct(c) hidden = SequenceAt(s, zero) r = If(hidden)"),
        {"x": floats(2), "z": floats(2, seed=1)},
        functions=FUNCTIONS,
    ),
    "shared_size_names": Bug(
        """(float[N] one, float[N] many) => (float[?] y) {
        a = Sin(one) b = Add(a, many) c = Cos(b) y = Neg(c) }""",
        ("float[N] one", "float[K] one"),
        {"one": floats(1), "many": floats(3)},
    ),
    "equal_inlined_names": Bug(
        NESTED.replace("{op}", "local.F"),
        ("local.F(z)", "local.G(z)"),
        {"x": floats(2), "z": floats(2, seed=1)},
        functions=FUNCTIONS,
    ),
}


def run(bug, is_cured):
    model = bug.model(is_cured)
    if "ortweld" in bug.graph:
        return session(model, threads=1).run(None, bug.feed)
    return stock(model, bug.feed)


def exit_with_verdict(bug, expected):
    faulthandler.disable()
    try:
        assert_all_same(run(bug, is_cured=False), expected, 1e-5)
    except Exception:
        os._exit(1)
    os._exit(0)


def skip_unless_affected(name):
    oldest, newest = (tuple(map(int, release.split("."))) for release in SEEN_ON[name])
    installed = onnxruntime_release()[:2]
    if installed < oldest or (name in MENDED and installed > newest):
        pytest.skip("the bug has not been seen on this release")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", sorted(SEEN_ON.keys() - ON_CUDA))
def test_the_bug_is_still_there(name):
    """In a process of its own, since it may be a crash."""
    skip_unless_affected(name)
    expected = run(BUGS[name], is_cured=True)
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=exit_with_verdict, args=(BUGS[name], expected))
    process.start()
    process.join()
    assert process.exitcode != 0, f"this release of ONNX Runtime may not need `{name}`"


def test_the_host_still_reads_too_early(cuda):
    """Hardmax runs on the host, while the products may still run on the device."""
    skip_unless_affected("early_host_read")
    model = parse(
        """(float[N,N] x, bool k) => (float[?] y) {
        p = MatMul(x, x) m = ReduceMax<axes = [0], keepdims = 0>(p)
        y = If(k) <then_branch = t () => (float[?] r) { r = Hardmax<axis = 0>(m) },
                   else_branch = e () => (float[?] q) { q = Neg(m) }> }""",
        opset=17,
    )
    runner = session(model, cuda)
    feeds = ({"x": np.round(floats(2048, 2048, seed=seed)), "k": TRUE} for seed in range(32))
    assert any(not np.array_equal(runner.run(None, feed), stock(model, feed)) for feed in feeds)


def run_an_empty_softmax():
    graph = "(float[N,3,L] a, float[N,3,L] b) => (float[] y) { s = Add(a, b) y = Softmax(s) }"
    session(parse(graph), "cuda").run(None, {"a": floats(0, 3, 4), "b": floats(0, 3, 4)})


def test_an_empty_biased_softmax_still_crashes(cuda):
    skip_unless_affected("new_biased_softmax")
    process = multiprocessing.get_context("spawn").Process(target=run_an_empty_softmax)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGFPE
