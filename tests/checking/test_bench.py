"""What `bench` reports. Nothing here depends on how fast anything is."""

import tempfile

import ml_dtypes
import numpy as np
import pytest
from model_files import BF16, MESSAGES, parse, snapshot, write

import ortweld
from ortweld.checking import measuring, runners
from ortweld.checking.benchmark import bench
from ortweld.checking.outcomes import outcomes
from ortweld.cli.check_view import show_benchmark
from ortweld.rewriter.files import load


def pair(folder, text, target="cpu"):
    ortweld.rewrite_file(write(folder / "a.onnx", text), folder / "b.onnx", target)
    return folder / "a.onnx", folder / "b.onnx"


@pytest.mark.slow
def test_times_memory_and_ops(tmp_path, monkeypatch, provider, capsys):
    models = pair(tmp_path, MESSAGES, provider)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    before = snapshot(tmp_path)
    result = bench(*models, dims={"N": 100, "E": 100_000}, seconds=0, threads=1)
    assert {path for path in snapshot(tmp_path) if "ortweld" in path.name} == set()
    assert not list(tmp_path.rglob("*.json"))
    assert before.items() <= snapshot(tmp_path).items()
    assert (result.target, result.shapes["edges"]) == (provider, [2, 100_000])
    assert result.speedup == result.a.timing.median_ms / result.b.timing.median_ms
    a, b = result.a.footprint, result.b.footprint
    assert "ScatterElements" in {op.op_type for op in a.ops}
    assert {op.op_type: op.calls for op in b.ops}["Compute"] >= 1
    # A makes the edges x features tensors that B does without.
    size = "device_bytes" if provider == "cuda" else "peak_bytes"
    assert getattr(a, size) > getattr(b, size) + 100_000 * 32 * 4
    show_benchmark(result)
    output = capsys.readouterr().out
    assert output.startswith("The rewritten model is") and "Compute" not in output
    kernel = next(node for node in b.nodes if node.node == "y")
    assert "one kernel for" in kernel.outcome and "ScatterElements" in kernel.outcome
    assert {node.node: node.outcome for node in a.nodes}["y"] == kernel.outcome


def test_an_unchanged_model_is_listed_once_and_open_sizes_are_named(tmp_path, capsys):
    path = write(tmp_path / "a.onnx", MESSAGES)
    show_benchmark(bench(path, path, dims={"N": 10}, seconds=0))
    output = capsys.readouterr().out
    assert output.count("What ortweld did") == 1
    assert "with --dim E=SIZE, or" in output


def test_a_node_that_was_left_has_its_reason():
    text = """g (float[N] x, int64[E, 1] i, float[E] u) => (float[N] y) <int64[1] last = {1}> {
        s = ScatterND(x, i, u)  t = Softmax(s)  j = ReduceMax<keepdims = 0>(i, last)
        y = ScatterElements<reduction = "add">(t, j, u) }"""
    model = parse(text)
    found = outcomes(model, load(model.SerializeToString()), ortweld.Options())
    reason = {d.node: d.reason for d in ortweld.rewrite(model).report.declined}["s"]
    assert found["s"] == f"ScatterND: left alone, since {reason}"
    assert "no rule applies" in found["t"]
    assert "but the rule" in found["y"]


@pytest.mark.slow
def test_original_that_stock_cannot_run(tmp_path, capsys):
    result = bench(*pair(tmp_path, BF16), seconds=0)
    assert result.to_dict()["speedup"] is None
    assert result.b.timing.runs > 0
    show_benchmark(result)
    assert "original cannot run on ONNX Runtime alone: Could not" in capsys.readouterr().out


def test_second_model_has_to_run(tmp_path):
    with pytest.raises(ortweld.ModelError, match=r"a\.onnx' does not run"):
        bench(*reversed(pair(tmp_path, BF16)), seconds=0)


@pytest.mark.parametrize("imitate", [None, "bf16"])
def test_bound_run_reads_its_inputs(provider, imitate):
    model = ortweld.rewrite(parse(BF16), provider, imitate=imitate).model
    session = runners.welded_session(model, runners.quiet_options(), provider)
    feed = {"x": np.ones((2, 32), ml_dtypes.bfloat16), "i": np.ones((2, 32), np.int64)}
    measuring.bound_run(session, feed, provider)()
    with pytest.raises(RuntimeError, match="77"):
        measuring.bound_run(session, feed | {"i": feed["i"] * 77}, provider)()


def test_b_is_not_blamed_for_what_a_does_too(tmp_path):
    models = pair(tmp_path, MESSAGES)
    feed = {"x": np.ones((2, 32), "f4"), "edges": np.full((2, 1), 7)}
    with pytest.raises(ortweld.ModelError, match="neither model runs on these inputs"):
        bench(*models, inputs=feed, seconds=0)
