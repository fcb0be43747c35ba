"""Rewritten models under the CUDA plugin provider, on the plain `onnxruntime` package.

ORTWELD_TEST_PLUGIN names the plugin's library. `make abi` builds a stand-in, which shows how
ONNX Runtime assigns nodes, but runs nothing on a GPU. With the real one, every GPU is tried.
"""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from harness import MODELS, assert_all_same, custom_ops, floats, indices, parse, stock

import ortweld

CUDA = "CUDAExecutionProvider"
PLUGIN = Path(os.environ["ORTWELD_TEST_PLUGIN"]).resolve()
IS_STAND_IN = "stand_in" in PLUGIN.name
if CUDA not in ort.get_available_providers():
    ort.register_execution_provider_library(CUDA, str(PLUGIN))
DEVICES = [device for device in ort.get_ep_devices() if device.ep_name == CUDA]
pytestmark = [
    pytest.mark.parametrize("device", DEVICES or [None]),
    pytest.mark.skipif(
        IS_STAND_IN and ort.get_device() == "GPU", reason="the stand-in needs the plain package"
    ),
]
GATED = """(bool c, float[1, 16, 32, 32] x, float[16, 16, 3, 3] w) => (float[1, 16, 32, 32] y) {
    y = If(c) <then_branch = a () => (float[1, 16, 32, 32] t) {
                   t = Conv<pads = [1, 1, 1, 1]>(x, w) },
               else_branch = b () => (float[1, 16, 32, 32] e) { e = Identity(x) }> }"""


def options_for(device, folder):
    options = ort.SessionOptions()
    options.add_provider_for_devices([device], {"use_tf32": "0"})
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    return options


def providers_by_op(session):
    events = json.loads(Path(session.end_profiling()).read_text())
    details = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    return {each["op_name"]: each["provider"] for each in details}


def assert_both_sides_run(session):
    for side in (True, False):
        feed = {"c": np.array(side), "x": floats(1, 16, 32, 32), "w": floats(16, 16, 3, 3)}
        assert_all_same(session.run(None, feed), stock(parse(GATED), feed), 1e-4)


def test_a_device_if_falls_back_on_its_definition(device, tmp_path):
    model = ortweld.rewrite(parse(GATED), "cuda").model
    assert "DeviceIf" in custom_ops(model)
    options = options_for(device, tmp_path)
    ortweld.register(options)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert session.get_providers()[0] == CUDA
    assert_both_sides_run(session)
    assert "If" in providers_by_op(session)


def test_a_device_loop_falls_back_on_its_definition(device, tmp_path):
    original = parse(
        """(float[8,300] b, float[300,300] w, int64 most) => (float[8,300] y) <bool yes = {1}> {
        y = Loop(most, yes, b) <body = step (int64 i, bool go, float[8,300] x)
            => (bool again, float[8,300] next) {
            p = MatMul(x, w) next = Softmax(p) top = ReduceMax<keepdims = 0>(next)
            low = ReduceMin<keepdims = 0>(next) again = Greater(top, low) }> }"""
    )
    model = ortweld.rewrite(original, "cuda").model
    assert "DeviceLoop" in custom_ops(model)
    options = options_for(device, tmp_path)
    ortweld.register(options)
    session = ort.InferenceSession(model.SerializeToString(), options)
    feed = {"b": floats(8, 300) / 9, "w": floats(300, 300), "most": np.array(3)}
    assert_all_same(session.run(None, feed), stock(original, feed), 1e-4)
    assert "Loop" in providers_by_op(session)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_session_rewrites_for_the_plugin(device, is_named, tmp_path):
    choice = {"providers": [CUDA]} if is_named else {"sess_options": options_for(device, tmp_path)}
    if is_named and not ortweld.build_info().cuda_version:
        pytest.skip("no CUDA kernels were built")
    session = ortweld.InferenceSession(parse(GATED).SerializeToString(), **choice)
    assert (session.report.target, session.get_providers()[0]) == ("cuda", CUDA)
    assert_both_sides_run(session)


def test_the_plugin_takes_the_kernels(device, tmp_path):
    if not ortweld.build_info().cuda_version:
        pytest.skip("no CUDA kernels were built")
    original = onnx.load(MODELS / "gcn_dynamo.onnx")
    model = ortweld.rewrite(original, "cuda").model
    options = options_for(device, tmp_path)
    ortweld.register(options)
    if IS_STAND_IN:
        # Only a CUDA kernel asks for the driver.
        with pytest.raises(Exception, match=r"ai\.ortweld.*CUDA"):
            ort.InferenceSession(model.SerializeToString(), options)
        return
    session = ort.InferenceSession(model.SerializeToString(), options)
    feed = {"x": floats(50, 64), "edge_index": indices(50, 2, 300)}
    assert_all_same(session.run(None, feed), stock(original, feed), 1e-4)
    ran_on = providers_by_op(session)
    assert {ran_on[op] for op in custom_ops(model)} == {CUDA}
