"""The main job, for check_packages.sh to run on each installed ortweld."""

import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
from harness import MODELS, assert_all_same, stock
from test_frozen import test_frozen_model_still_runs  # noqa: F401
from test_readme import ROOT, examples

import ortweld


def test_it_is_not_the_checkout():
    assert not ortweld.__file__.startswith(str(ROOT / "src"))


def test_first_example_of_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").symlink_to(MODELS)
    words = shlex.split(examples("sh")[0].splitlines()[-1], comments=True)
    subprocess.run([sys.executable, "-m", *words], check=True)
    names = {}
    exec(examples("python")[0], names)

    feed = {"x": names["x"], "edge_index": np.array([[0, 1], [1, 2]])}
    expected = stock(onnx.load(MODELS / "gcn_dynamo.onnx"), feed)
    assert_all_same([names["y"]], expected, 1e-5)
    # Only ortweld's kernels word this error so.
    with pytest.raises(Exception, match=r"index 3 is out of range \[-3, 2\]"):
        names["session"].run(None, feed | {"edge_index": np.array([[0], [3]])})
