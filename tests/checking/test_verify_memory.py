"""`verify` fits the memory it has, and blames B neither for a lack of it nor for a broken A."""

import json
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from harness import floats
from model_files import MESSAGES, parse, write

import ortweld
from ortweld.checking import memory, oracle, runners

# Each token gathers a matrix of 1 MB.
EXPERTS = """g (int64[N] chosen, float[N, 1, 512] x) => (float[N, 1, 512] y) {
    matrices = Gather(experts, chosen)  p = MatMul(x, matrices)  y = Tanh(p) }"""
# The data decides how many rows there are, so no estimate foresees that each takes 32 MB.
UNFORESEEN = """g (float[N] x) => (float[?] y) <int64[2] wide = {1, 8388608}, int64[1] k = {1}> {
    found = NonZero(x)  column = Transpose(found)  rows = Cast<to = 1>(column)
    all = Expand(rows, wide)  y = ReduceMax<keepdims = 0>(all, k) }"""
TINY = "g (float[2] x) => (float[2] y) { y = Neg(x) }"
GREEDY = """g (float[2] x) => (float[2] y)
    <int64[2] huge = {1125899906842624, 2}, int64[1] first = {0}> {
    all = Expand(x, huge)  least = ReduceMin<keepdims = 0>(all, first)  y = Neg(least) }"""
LIMITED = """
import functools, resource, onnxruntime
from ortweld.checking import memory, reference, runners, verification
from ortweld.cli import main
# Each thread's stack counts against the limit.
runners.with_library = functools.partial(runners.with_library, threads=1)
limit = memory.sizes_in("self/status")["VmData"] + 2**28
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
try:
    bytes(2**29)
except MemoryError:
    main()
"""


def serialized(text):
    return parse(text).SerializeToString()


def in_256_megabytes(*arguments):
    command = [sys.executable, "-c", LIMITED, *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 0 and not done.stdout:
        pytest.skip("this system does not enforce RLIMIT_DATA")
    return done.returncode, json.loads(done.stdout)


@pytest.fixture
def experts(tmp_path):
    model = parse(EXPERTS)
    weights = floats(2, 512, 512) / 23
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "experts"))
    return write(tmp_path / "experts.onnx", model)


def test_sizes_are_chosen_to_fit_before_anything_runs(experts, monkeypatch):
    roomy = ortweld.verify(experts, experts)
    monkeypatch.setattr(memory, "available", lambda: 50 * 2**20)
    tight = ortweld.verify(experts, experts)
    assert tight.passed and "made smaller" in tight.notes[0]
    assert 1 < tight.data_sets[0]["x"][0] < roomy.data_sets[0]["x"][0]
    with pytest.raises(ortweld.SetupError, match="out of memory: the model's largest tensor"):
        ortweld.verify(experts, experts, dims={"N": 100})


@pytest.mark.slow
def test_sizes_are_reduced_when_memory_runs_out(tmp_path):
    path = write(tmp_path / "in.onnx", UNFORESEEN)
    code, found = in_256_megabytes("verify", path, path)
    assert (code, found["passed"]) == (0, True)
    assert found["data_sets"][0]["x"][0] <= 8 and len(found["data_sets"]) == 4


@pytest.mark.slow
def test_given_inputs_that_do_not_fit_exit_with_4_and_write_nothing(tmp_path):
    path = write(tmp_path / "in.onnx", UNFORESEEN)
    np.save(tmp_path / "x.npy", np.ones(9, np.float32))
    options = ("-o", tmp_path / "out.onnx", "--verify", "--inputs", tmp_path / "x.npy")
    code, found = in_256_megabytes("rewrite", path, *options)
    assert code == 4 and found["error"].startswith("out of memory")
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("texts", [(GREEDY, TINY), (TINY, GREEDY)], ids=["A", "B"])
def test_a_lack_of_memory_is_no_mismatch(texts):
    with pytest.raises(ortweld.SetupError, match="out of memory"):
        ortweld.verify(*map(serialized, texts))


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (runners, "WeldedSession"),
        (oracle, "_node_by_node"),
        (np, "sort"),
        (threading.Thread, "start"),
    ],
    ids=["loading B", "measuring noise", "comparing", "starting a timer"],
)
def test_memory_may_run_out_at_any_stage(module, name, monkeypatch):
    def refuse(*arguments, **keywords):
        raise RuntimeError("can't start new thread") if name == "start" else MemoryError

    monkeypatch.setattr(module, name, refuse)
    with pytest.raises(ortweld.SetupError, match="out of memory"):
        ortweld.verify(serialized(MESSAGES), serialized(MESSAGES.replace('"add"', '"max"')))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/job/memory.max": "max",
                "pod/memory.max": "5000",
                "pod/memory.current": "3000",
                "pod/memory.stat": "anon 2500\ninactive_file 500",
            },
        ),
        (
            "5:cpu,cpuacct:/\n4:memory:/docker/unseen",
            {
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.usage_in_bytes": "3000",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_a_cgroup_limits_what_is_available(membership, files, tmp_path, monkeypatch):
    process = {
        "meminfo": "MemAvailable: 9 kB",
        "self/status": "VmData: 1 kB\nVmSize: 1 kB",
        "self/cgroup": membership,
    }
    for name, text in (process | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path / "none")
    assert memory.available() == 9 * 1024
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available() == 2500


BROKEN = {
    "wrong type": "g (float[3] x) => (float[N] y) <float[1] n = {2}> { y = Tile(x, n) }",
    "mixed types": "g (float[3] x, double[3] z) => (float[3] y) { y = Max(x, z) }",
    "wrong output type": "g (float[3] x) => (int64[3] y) { y = Neg(x) }",
    "unknown op": "g (float[3] x) => (float[3] y) { y = NoSuchOp(x) }",
    "unknown attribute": "g (float[3] x) => (float[3] y) { y = Neg<alpha = 1.0>(x) }",
    "no kernel": "g (double[1, 1, 3] x) => (double[1, 1, 1] y) { y = Conv(x, x) }",
    "bf16": "g (bfloat16[3] x) => (bfloat16[N] y) <float[1] n = {2}> { y = Tile(x, n) }",
    "float16": "g (float16[3] x, float[3] z) => (float16[3] y) { y = Max(x, z) }",
}


@pytest.mark.parametrize("fault", BROKEN)
def test_an_original_that_does_not_load_is_not_blamed_on_b(fault):
    original = serialized(BROKEN[fault])
    with pytest.raises(ortweld.ModelError, match="cannot load the model to compare with"):
        ortweld.verify(original, original)


def test_a_narrow_model_that_only_ortweld_can_run_has_to_load_as_b():
    original = serialized("g (bfloat16[3] x) => (bfloat16[3] y) { y = Tanh(x) }")
    (problem,) = ortweld.verify(original, original).problems
    assert problem.startswith("the rewritten model does not load")
