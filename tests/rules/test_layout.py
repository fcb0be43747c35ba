"""Large bf16 weights are stored in strips, which every way to multiply reads where they lie."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from harness import assert_same, parse, programs, run_kernels, weld
from kernels.test_products import BF16, check, model_of, rounded, whole, wide
from onnx import numpy_helper

import ortweld
from ortweld.customops.session import WeldedSession
from ortweld.rewriter.files import weights as weight_files

pytestmark = pytest.mark.kernel
ONE = {"Compute": 1}
SPELLINGS = {
    "MatMul": (False, "y = MatMul(x, w)"),
    "Gemm": (True, "y = Gemm<transB = 1>(x, w)"),
    "Transpose": (True, "t = Transpose(w) y = MatMul(x, t)"),
    "both": (False, "t = Transpose(w) y = Gemm<transB = 1>(x, t)"),
}


def shapes_in(model):
    return {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}


def layer(spelling, rows=3, depth=288, width=256):
    is_transposed, body = SPELLINGS[spelling]
    feed, w = {"x": whole(rows, depth)}, whole(depth, width)
    model = model_of(feed, body, 2, w=w.T.copy() if is_transposed else w)
    return model, feed, (wide(feed["x"]) @ wide(w)).astype(BF16)


def saved(model, folder):
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.data")
    return folder / "model.onnx"


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(provider, spelling):
    """A model for the CPU runs on CUDA too."""
    model, feed, expected = layer(spelling)
    welded = check(model, feed, expected, ONE)
    assert shapes_in(welded) == {"w": (16, 144, 16, 2)}
    assert_same(run_kernels(welded, feed, provider)[0] + 0, expected + 0)


@pytest.mark.parametrize("rows", [*range(1, 14), 20, 21, 33, 64, 130, 300])
@pytest.mark.parametrize(("depth", "width"), [(32, 2080), (512, 160), (1056, 352)])
def test_any_number_of_rows(way, rows, depth, width):
    w, bias = whole(depth, width), whole(width)
    feed = {"x": whole(rows, depth), "r": whole(rows, width, seed=1)}
    model = model_of(feed, "p = Gemm(x, w, bias) a = Relu(p) y = Add(a, r)", 2, w=w, bias=bias)
    expected = np.maximum(rounded(wide(feed["x"]) @ wide(w) + wide(bias)), 0) + wide(feed["r"])
    assert len(shapes_in(check(model, feed, expected, ONE))["w"]) == 4


@pytest.mark.parametrize("rows", [1, 40])
def test_an_infinity_keeps_to_its_column_and_a_pair_to_its_rows(way, rows):
    w, x = whole(288, 256), whole(rows, 288)
    w[6, 17], w[9, 40], w[287, 255] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ij,jk", wide(x), wide(w))
    check(model_of({"x": x}, "y = MatMul(x, w)", 2, w=w), {"x": x}, expected, ONE)


@pytest.mark.parametrize("rows", [2, 70])
def test_a_tile_may_start_inside_a_strip(way, rows):
    """The rewriter writes no such program, but a file may hold one."""
    x, w, before = whole(rows, 288), whole(288, 256), whole(rows, 37)
    welded = weld(model_of({"x": x}, "y = MatMul(x, w)", 2, w=w), "cpu", ONE)
    (node,) = welded.graph.node
    *lines, _ = programs(welded)[0].splitlines()
    last = len(lines) - 2
    lines += [f"%{last + 1} = input bf16", f"%{last + 2} = concat bf16 %{last + 1} %{last}"]
    node.attribute[0].s = "\n".join([*lines, f"output %{last + 2}"]).encode()
    node.input.append("before")
    welded.graph.initializer.append(numpy_helper.from_array(before, "before"))
    (result,) = run_kernels(welded, {"x": x}, "cpu")
    assert_same(result + 0, np.hstack([before, (wide(x) @ wide(w)).astype(BF16)]) + 0)


@pytest.mark.parametrize(
    ("body", "depth", "width", "options"),
    [
        ("a = MatMul(x, w) n = Neg(x) b = MatMul(n, w) y = Mul(a, b)", 288, 256, {}),
        ("y = MatMul(x, w)", 290, 256, {}),
        ("y = MatMul(x, w)", 288, 272, {}),
        ("y = MatMul(x, w)", 64, 256, {}),
        ("y = MatMul(x, w)", 2048, 64, {}),
        ("y = MatMul(x, w)", 288, 256, {"skip": "layout"}),
        ("y = MatMul(x, w)", 288, 256, {"skip": "dense"}),
        ("y = MatMul(x, w)", 288, 256, {"imitate": "bf16"}),
        ("y = MatMul(x, w)", 288, 256, {"standard_ops": True}),
        ("y = MatMul(x, w)", 288, 256, {"target": "cuda"}),
    ],
)
def test_other_weights_stay_as_they_are(body, depth, width, options):
    model = model_of({"x": whole(3, depth)}, body, 2, w=whole(depth, width))
    result = ortweld.rewrite(model, **options)
    assert "layout" not in result.report.counts()
    assert shapes_in(result.model)["w"] == (depth, width)


def test_weights_that_a_run_may_replace_stay_as_they_are():
    model = parse(
        "(bfloat16[N,288] x, bfloat16[288,256] w) => (bfloat16[N,256] y) { y = MatMul(x, w) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(whole(288, 256), "w"))
    assert shapes_in(weld(model, "cpu", ONE))["w"] == (288, 256)


def test_the_original_keeps_its_weights():
    model, feed, expected = layer("Gemm")
    given = ir.from_proto(model)
    welded = ir.to_proto(ortweld.rewrite(given).model)
    assert len(shapes_in(welded)["w"]) == 4
    assert shapes_in(ir.to_proto(given)) == {"w": (256, 288)}
    assert_same(run_kernels(welded, feed, "cpu")[0] + 0, expected + 0)


def test_a_restored_model_is_rewritten_with_its_strips():
    model, feed, expected = layer("Gemm")
    welded = weld(model, "cpu", ONE)
    again = weld(ortweld.restore(welded), "cpu")
    assert shapes_in(again)["w"] == shapes_in(welded)["w"]
    assert_same(run_kernels(again, feed, "cpu")[0] + 0, expected + 0)


@pytest.mark.parametrize("chunk", [30_000, 1 << 24])
@pytest.mark.parametrize("spelling", ["MatMul", "Gemm"])
def test_external_weights_are_laid_out_as_they_are_saved(spelling, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "_STRIPS_CHUNK", chunk)
    model, feed, expected = layer(spelling, width=352)
    inline = weld(model, "cpu", ONE)
    report = ortweld.rewrite_file(saved(model, tmp_path), tmp_path / "welded.onnx")
    assert report.counts()["layout"] == 1
    (stored,) = onnx.load(tmp_path / "welded.onnx").graph.initializer
    assert stored.raw_data == inline.graph.initializer[0].raw_data
    assert_same(WeldedSession(tmp_path / "welded.onnx").run(None, feed)[0] + 0, expected + 0)


def test_a_result_that_reads_the_originals_file_keeps_its_layout(tmp_path):
    model, feed, expected = layer("MatMul")
    path = saved(model, tmp_path)
    session = ortweld.InferenceSession(path)
    assert session.report.counts().keys() == {"dense"}
    assert_same(session.run(None, feed)[0] + 0, expected + 0)
    for given in (onnx.load(path, load_external_data=False), ir.load(path)):
        assert ortweld.rewrite(given).report.counts().keys() == {"dense"}


def test_tied_weights_in_a_file_are_still_stored_once(tmp_path):
    feed = {"x": whole(3, 256)}
    model = model_of(feed, "h = MatMul(x, w) y = MatMul(h, tied)", 2, w=whole(256, 256))
    model = onnx.load(saved(model, tmp_path), load_external_data=False)
    tied = model.graph.initializer.add()
    tied.CopyFrom(model.graph.initializer[0])
    tied.name = "tied"
    onnx.save(model, tmp_path / "model.onnx")
    ortweld.rewrite_file(tmp_path / "model.onnx", tmp_path / "welded.onnx")
    (data,) = tmp_path.glob("welded.onnx.*.data")
    assert data.stat().st_size == 2 * 256 * 256
