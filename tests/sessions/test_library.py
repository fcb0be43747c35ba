"""Loading the library into ONNX Runtime, and what it checks when a node loads."""

import ctypes
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from harness import assert_same, floats, parse, run_kernels, session, skip_before

import ortweld
from ortweld import _native

pytestmark = pytest.mark.kernel
# It has no definition, so it loads only with the kernels.
SCATTER = """(float[3] d, int64[2] i, float[2] u) => (float[3] y) {
    y = ai.ortweld.ScatterElements<reduction = "add">("", "", d, i, u) }"""
FEED = {"d": np.ones(3, np.float32), "i": np.zeros(2, np.int64), "u": np.ones(2, np.float32)}


def run_scatter(options):
    runner = ort.InferenceSession(
        parse(SCATTER).SerializeToString(), options, ["CPUExecutionProvider"]
    )
    assert runner.run(None, FEED)[0].tolist() == [3, 1, 1]
    return runner


def test_registering_twice_is_harmless():
    options = ort.SessionOptions()
    options.register_custom_ops_library(ortweld.library_path())
    ortweld.register(options)
    run_scatter(options)


def test_options_copied_from_a_session_can_be_registered():
    options = ort.SessionOptions()
    for _ in range(20):
        ortweld.register(options)
        options = run_scatter(options).get_session_options()


def test_a_copy_that_lies_where_the_first_options_did_can_be_registered():
    skip_before(1, 22)
    plain = parse("(float x) => (float y) { y = Neg(x) }").SerializeToString()
    for _ in range(10):
        first = ort.SessionOptions()
        ortweld.register(first)
        copy = run_scatter(first).get_session_options()
        del first
        last = ort.InferenceSession(plain, copy, ["CPUExecutionProvider"]).get_session_options()
        ortweld.register(last)
        ortweld.register(last)
        run_scatter(last)


def test_registering_again_writes_no_file_and_prints_nothing(tmp_path, capfd):
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.log_severity_level = 0
    ortweld.register(options)
    ortweld.register(options)
    assert list(tmp_path.iterdir()) == []
    assert capfd.readouterr() == ("", "")


def test_options_of_the_drop_in_class_keep_the_kernels():
    run_scatter(ortweld.InferenceSession(parse(SCATTER).SerializeToString()).get_session_options())


class StandInRuntime:
    """Every function succeeds and notes its slot. The table ends with `slots` of them."""

    ADD_DOMAIN, BUILD_INFO = 28, 254
    alive: ClassVar = []  # the library knows a runtime by its table's address

    def __init__(self, release, slots=512):
        self.calls, self.versions, self.messages = [], [], []
        self.alive.append(self)
        plain = ctypes.CFUNCTYPE(ctypes.c_void_p)
        create_status = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)
        self.functions = [plain(lambda k=k: self.calls.append(k)) for k in range(slots)]
        self.functions[0] = create_status(lambda code, text: self.messages.append(text.decode()))
        self.release = ctypes.create_string_buffer(release.encode())
        self.functions[self.BUILD_INFO] = plain(lambda: ctypes.addressof(self.release))
        self.table = addresses(self.functions)
        self.base = [
            ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint32)(self.get_api),
            plain(lambda: ctypes.addressof(self.release)),
        ]

    def get_api(self, version):
        self.versions.append(version)
        return ctypes.addressof(self.table)

    def register(self):
        library = ctypes.CDLL(ortweld.library_path())
        library.RegisterCustomOps(ctypes.c_void_p(8), addresses(self.base))


def addresses(functions):
    return (ctypes.c_void_p * len(functions))(*(ctypes.cast(f, ctypes.c_void_p) for f in functions))


def test_each_runtime_in_a_process_is_called_through_its_own_table():
    first, second = StandInRuntime("1.30.0"), StandInRuntime("1.30.0")
    first.register()
    calls = list(first.calls)
    second.register()
    assert StandInRuntime.ADD_DOMAIN in calls
    assert first.calls == second.calls == calls


@pytest.mark.parametrize(
    ("release", "version", "slots"), [("1.20.1", 20, 285), ("1.27.0", 27, 415), ("2.0.0", 28, 424)]
)
def test_library_asks_for_no_more_than_the_runtime_has(release, version, slots):
    """Under the sanitizers, a read past the table's end fails this too."""
    runtime = StandInRuntime(release, slots)
    runtime.register()
    assert (runtime.versions, runtime.messages) == ([version], [])


def test_too_old_a_runtime_is_named(monkeypatch):
    message = "ortweld needs ONNX Runtime 1.20 or newer, not 1.19.2"
    runtime = StandInRuntime("1.19.2")
    runtime.register()
    assert (runtime.calls, runtime.messages) == ([], [message])
    monkeypatch.setattr(ort, "__version__", "1.19.2")
    with pytest.raises(ortweld.SetupError, match=message):
        ortweld.register(ort.SessionOptions())


@pytest.mark.parametrize("attribute", ["reduction = 1", 'axis = "0"', "axis = [0]", "crop = 1.0"])
def test_attribute_of_the_wrong_type_fails_the_load(provider, attribute):
    with pytest.raises(Exception, match=f"'{attribute.split()[0]}' has the wrong type"):
        session(parse(SCATTER.replace('reduction = "add"', attribute)), provider)


@pytest.mark.parametrize(
    ("op", "attributes", "inputs", "message"),
    [
        ("Sum", {}, [1], "unknown op 'Sum'"),
        ("ScatterND", {}, [None, 1, 7], "input 3 is missing"),
        ("ScatterND", {}, [None, 1, 7, 1, 1], "has 5 inputs, but takes 4"),
        ("ScatterND", {"reduction": 1}, [None, 1, 7, 1], "wrong type"),
        ("Fused", {"program": "ortweld 1\n%0 = input f64\noutput %0"}, [1], "input 0 is f32"),
        ("Dense", {"chain": "ortweld 1\n%1 = program 0 %0\noutput %1"}, [1], "'program0'"),
    ],
)
def test_validator_refuses_what_the_load_would(op, attributes, inputs, message):
    with pytest.raises(_native.ProgramError, match=message):
        _native.validate_node(op, attributes, inputs, [1])


@pytest.mark.parametrize("strategy", ["branch", "predicate", "vote", "compact"])
def test_any_nonzero_byte_is_true(provider, strategy):
    model = parse(
        f"""(bool[N] c, bool[N] d, float[N] x) => (float[N] y) {{
        y = ai.ortweld.Fused<program = "ortweld 1
        %0 = input bool
        %1 = input bool
        %2 = input f32
        %3 = neg f32 %2
        %4 = select f32 %1 %3 %2 vote
        %5 = select f32 %0 %2 %4 {strategy}
        output %5">(c, d, x) }}"""
    )
    flags, x = np.tile(np.uint8([1, 255]), 300).view(bool), floats(600)
    assert_same(run_kernels(model, {"c": flags, "d": flags, "x": x}, provider)[0], x)


def test_one_index_serves_a_whole_softmax(provider):
    model = onnx.load(Path(__file__).parents[1] / "frozen" / "segment_softmax.onnx")
    feed = {"x": floats(4, 2, 3), "src": np.array([0]), "dst": np.array([3]), "w": floats(5, 2, 1)}
    weights = np.exp(feed["w"])
    assert_same(run_kernels(model, feed, provider)[0], weights / weights.sum(0), 1e-6)
