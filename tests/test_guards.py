"""Rewritten graphs that ONNX Runtime's optimizer would break, were it not kept from them."""

import onnx
from harness import check_parity, floats, parse


def test_reshapes_are_not_held_to_a_stale_output_shape():
    graph = '(float[E,2] x) => (float[2,1] y) { y = Einsum<equation = "zu,uo->zo">(x, w) }'
    model = parse(graph, opset=14)
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(2, 1), "w"))
    check_parity(model, {"x": floats(3, 2)}, "cpu", {}, tolerance=1e-5)


def test_an_output_that_a_gemm_reads_too():
    graph = """(float[N,20] x, float[20,20] w, float[8] p, float[8] q)
        => (float[7,20] h, float[?,20] y, float[8] z) {
        h = Relu(x) t = Transpose(w) y = Gemm(h, t)
        c = Less(p, q) n = Neg(p) z = Where(c, n, q) }"""
    model = parse(graph)
    feed = {"x": floats(7, 20), "w": floats(20, 20), "p": floats(8), "q": floats(8, seed=1)}
    check_parity(model, feed, "cpu", {"Fused": 1}, tolerance=1e-5)
