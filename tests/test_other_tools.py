"""Quantizers, converters and simplifiers, before and after a rewrite. See docs/guide.md."""

from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
import onnxsim
import onnxslim
import pytest
from harness import MODELS, custom_ops, floats, indices, programs, run_kernels, stock
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import ortweld
from ortweld.rewriter.files.other_tools import ADVICE, is_ready_to_run

ORIGINAL = MODELS / "gcn_dynamo.onnx"
FEED = {"x": floats(30, 64), "edge_index": indices(30, 2, 200)}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([FEED])

    def get_next(self):
        return next(self.feeds, None)


def save_optimized(source, output, with_library=False):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(output)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    if with_library:
        ortweld.register(options)
    ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def in_memory(change):
    return lambda source, output: onnx.save(change(onnx.load(source)), output)


TOOLS = {
    "quant_pre_process": quantization.quant_pre_process,
    # With signed weights, products saturate on some processors.
    "quantize_dynamic": partial(
        quantization.quantize_dynamic, weight_type=quantization.QuantType.QUInt8
    ),
    "quantize_static": lambda a, b: quantization.quantize_static(a, b, Calibration()),
    "float16": in_memory(lambda model: convert_float_to_float16(model, keep_io_types=True)),
    "onnxslim": in_memory(onnxslim.slim),
    "onnxsim": in_memory(lambda model: onnxsim.simplify(model)[0]),
    "optimized": save_optimized,
    "optimized with the library": lambda a, b: save_optimized(a, b, with_library=True),
}


@pytest.fixture
def apply(tmp_path, monkeypatch):
    """Runs a tool on the original or on its rewrite, and gives the result's path."""
    monkeypatch.chdir(tmp_path)  # some leave files behind

    def run(tool, is_rewritten):
        source, output = tmp_path / "in.onnx", tmp_path / "out.onnx"
        model = onnx.load(ORIGINAL)
        # This tool stops at a fused mask, whose shapes it cannot infer.
        skip = ["masks"] if tool == "quant_pre_process" else []
        onnx.save(ortweld.rewrite(model, skip=skip).model if is_rewritten else model, source)
        TOOLS[tool](source, output)
        return output

    return run


@pytest.mark.slow
@pytest.mark.parametrize("tool", TOOLS)
def test_every_tool_works_first(apply, tool):
    source = apply(tool, is_rewritten=False)
    assert ortweld.rewrite_file(source, "welded.onnx").warnings == []
    result = ortweld.verify(source, "welded.onnx")
    assert (result.problems, result.fallback) == ([], True)
    made = programs(onnx.load("welded.onnx"))
    assert sum("scatter" in program for program in made) == 3
    assert result.kernels["Compute"] == len(made)


@pytest.mark.parametrize("tool", ["quantize_dynamic", "quantize_static", "onnxsim"])
def test_these_keep_the_kernels_and_the_definitions(apply, tool):
    path = apply(tool, is_rewritten=True)
    model, (exact,) = onnx.load(path), stock(onnx.load(ORIGINAL), FEED)
    assert custom_ops(model)["Compute"] == 8 and is_ready_to_run(path.read_bytes())
    for (y,) in (run_kernels(model, FEED, "cpu"), stock(model, FEED)):
        assert np.linalg.norm(y - exact) < 0.2 * np.linalg.norm(exact)


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["quant_pre_process", "optimized"])
def test_lost_kernels_are_noticed_and_come_back(apply, tool):
    path = apply(tool, is_rewritten=True)
    assert not is_ready_to_run(path.read_bytes())
    assert "rewrite it again" in ortweld.verify(ORIGINAL, path).warnings[0]
    ortweld.rewrite_file(path, "again.onnx")
    result = ortweld.verify(ORIGINAL, "again.onnx")
    assert result.passed and result.kernels["Compute"] == 8


@pytest.mark.parametrize("tool", ["onnxslim", "optimized with the library"])
def test_lost_definitions_are_noticed(apply, tool):
    path = apply(tool, is_rewritten=True)
    assert run_kernels(onnx.load(path), FEED, "cpu")[0] == pytest.approx(
        stock(onnx.load(ORIGINAL), FEED)[0], abs=1e-5
    )
    (problem,) = ortweld.verify(ORIGINAL, path).problems
    assert "without the library" in problem and ADVICE in problem
    assert ortweld.rewrite_file(path, "again.onnx").needs_library
    with pytest.raises(ortweld.ModelError, match="go back to the original"):
        ortweld.restore_file(path, "restored.onnx")


def test_float16_afterwards_says_what_to_do(apply):
    path = apply("float16", is_rewritten=True)
    assert ADVICE in ortweld.verify(ORIGINAL, path).problems[0]
    with pytest.raises(ortweld.ModelError, match=ADVICE):
        ortweld.rewrite_file(path, "again.onnx")


@pytest.mark.slow
def test_a_session_gives_lost_kernels_back(apply):
    session = ortweld.InferenceSession(apply("quant_pre_process", is_rewritten=True))
    assert "message-passing" in session.report.counts()


def test_a_session_says_what_to_do(apply):
    with pytest.raises(Exception, match=ADVICE):
        ortweld.InferenceSession(apply("float16", is_rewritten=True))
