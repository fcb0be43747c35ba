"""The main job, for check_packages.sh to run on each installed ortweld."""

import subprocess
import sys

import onnx
import pytest
from harness import MODELS, assert_all_same, floats, indices, stock
from test_frozen import test_frozen_model_still_runs  # noqa: F401

import ortweld


def test_it_is_not_the_checkout():
    assert not ortweld.__file__.startswith(str(MODELS.parent / "src"))


def test_an_export_is_rewritten_checked_and_run(tmp_path):
    source, output = MODELS / "gcn_dynamo.onnx", tmp_path / "gcn.onnx"
    command = ["-m", "ortweld", "rewrite", source, "-o", output, "--verify", "--strict"]
    subprocess.run([sys.executable, *command], check=True)
    session = ortweld.InferenceSession(output)
    feed = {"x": floats(3, 64), "edge_index": indices(3, 2, 5)}
    assert_all_same(session.run(None, feed), stock(onnx.load(source), feed), 1e-5)
    # Only ortweld's kernels word this error so.
    with pytest.raises(Exception, match=r"index 3 is out of range \[-3, 2\]"):
        session.run(None, feed | {"edge_index": feed["edge_index"] * 0 + [[0], [3]]})
