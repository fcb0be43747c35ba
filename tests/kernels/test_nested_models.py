"""The models that a DeviceIf carries are untrusted."""

import numpy as np
import onnx
import pytest
from harness import floats, parse, session
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from ortweld import _native
from ortweld.customops.schemas import DOMAIN

pytestmark = pytest.mark.kernel
BOOL, FLOAT = onnx.TensorProto.BOOL, onnx.TensorProto.FLOAT


def branch(body="y0 = Neg(x1)", inputs="bool x0, float[2] x1", output="float[?] y0"):
    return parse(f"({inputs}) => ({output}) {{ {body} }}")


def device_if(then_model, else_model=None):
    """A model that is also fit to be a branch."""
    sides = {"then_model": then_model, "else_model": else_model or branch()}
    model = branch(f"y0 = {DOMAIN}.DeviceIf(x0, x1)")
    for name, side in sides.items():
        data = side if isinstance(side, bytes) else side.SerializeToString()
        tensor = numpy_helper.from_array(np.frombuffer(data, np.uint8))
        model.graph.node[0].attribute.append(helper.make_attribute(name, tensor))
    return model


def run(model, taken=True):
    return session(model).run(None, {"x0": np.array(taken), "x1": floats(2)})[0]


def test_a_sound_one_runs():
    model = device_if(device_if(branch("y0 = Abs(x1)")))
    np.testing.assert_array_equal(run(model), abs(floats(2)))
    np.testing.assert_array_equal(run(model, False), -floats(2))


@pytest.mark.parametrize("where", ["initializer", "attribute", "nested"])
def test_it_can_name_no_file(where, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").write_bytes(floats(2).tobytes())
    tensor = numpy_helper.from_array(floats(2), "w")
    onnx.external_data_helper.set_external_data(tensor, "weights")
    tensor.ClearField("raw_data")
    model = branch("y0 = Add(x1, w)")
    if where == "attribute":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        model.graph.initializer.append(tensor)
    with pytest.raises(Exception, match="a nested tensor may not have field 13"):
        session(device_if(device_if(model) if where == "nested" else model))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (branch("y0 = com.microsoft.EPContext(x1)"), "may not have 'EPContext'"),
        (branch("y0 = other.Neg(x1)"), "of the domain 'other'"),
        (branch("y0 = If(x0) <then_branch = t () => (a) { a = Neg(x1) }>"), "may not have field 6"),
        (branch(inputs="float[2] x1, float[2] x2"), "no input for its model's 'x2'"),
        (branch(output="float[2] y0, float[2] x1"), "has 2 outputs, but the node has 1"),
        (branch("z = Neg(x1)", output="float[2] z"), "no input for its model's 'z'"),
        (branch("y0 = Cast<to = 8>(x1)", output="string[2] y0"), "output 0 is not f32"),
        (branch("", output="bool x0"), "output 0 is not f32"),
        (branch().SerializeToString()[:-1], "malformed"),
        (branch().SerializeToString() * 2, "model must have field 7 once"),
        (b"", "model must have field 7 once"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_one_is_refused_at_load(model, message):
    with pytest.raises(Exception, match=message):
        session(device_if(model))


def test_depth_count_and_size_are_limited():
    deep = wide = branch()
    for _ in range(_native.MAX_NESTED_DEPTH + 1):
        deep = device_if(deep)
    for _ in range(9):
        wide = device_if(wide, wide)
    limits = {"more than 16 deep": deep, "more than 256 models": wide}
    limits["more than 16777216 bytes"] = device_if(bytes(2**24 + 1))
    for message, model in limits.items():
        with pytest.raises(Exception, match=message):
            session(model)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (branch("y0 = Cast<to = 8>(x1)"), "string"),
        (branch(inputs="int8[2] x1", body="y0 = Cast<to = 1>(x1)"), "int8"),
        (branch("y0 = Unheard(x1)"), "Unheard"),
    ],
    ids=["output", "input", "op"],
)
def test_a_fault_that_only_running_shows_fails_only_that_side(provider, model, message):
    outer = device_if(model)
    # As the definition, which a DeviceIf needs on CUDA.
    opsets = [helper.make_opsetid("", 20)]
    nodes = [helper.make_node("Neg", ["x"], ["y"])]
    outer.functions.append(
        helper.make_function(DOMAIN, "DeviceIf", ["c", "x"], ["y"], nodes, opsets)
    )
    runner, x = session(outer, provider), floats(2)
    with pytest.raises(Exception, match=message):
        runner.run(None, {"x0": np.array(True), "x1": x})
    np.testing.assert_array_equal(runner.run(None, {"x0": np.array(False), "x1": x})[0], -x)


@settings(max_examples=300, deadline=None)
@given(st.data())
def test_damaged_bytes_are_refused_or_parse_as_protobuf_does(data):
    damaged = bytearray(device_if(branch()).SerializeToString())
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    sides = {"then_model": bytes(damaged), "else_model": branch().SerializeToString()}
    try:
        _native.validate_node("DeviceIf", sides, [BOOL, FLOAT], [FLOAT])
        model = onnx.load_from_string(bytes(damaged))
    except Exception as error:
        assert type(error).__name__ in ("ProgramError", "DecodeError")
        return
    assert len(model.graph.output) == 1
    assert {node.domain for node in model.graph.node} <= {"", DOMAIN}


def test_a_body_that_returns_a_counter_which_it_lacks_fails():
    body = parse("(float[2] x2) => (int64 x0, float[2] y1) { y1 = Neg(x2) }").SerializeToString()
    model = parse("(int64 n, int64 a, float[2] b) => (int64 p, float[2] q) { }")
    stored = numpy_helper.from_array(np.frombuffer(body, np.uint8))
    model.graph.node.append(
        helper.make_node("DeviceLoop", [*"nab"], [*"pq"], domain=DOMAIN, body_model=stored)
    )
    model.opset_import.add(domain=DOMAIN, version=1)
    with pytest.raises(Exception, match="x0"):
        session(model).run(None, {"n": np.array(3), "a": np.array(0), "b": floats(2)})
