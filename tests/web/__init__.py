"""Runs a model on onnxruntime-web's WebAssembly build, under Node. `make web` installs it."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

PACKAGES = Path(__file__).parents[2] / "build/web/node_modules"


class WebRun(NamedTuple):
    outputs: list
    microseconds: list
    """Of each further run."""
    version: str


def run_on_web(model, feed, threads=2, seconds=0):
    with tempfile.TemporaryDirectory() as folder:
        job = {"model": f"{folder}/model.onnx", "folder": folder, "inputs": []}
        Path(job["model"]).write_bytes(model.SerializeToString())
        for k, (name, array) in enumerate(feed.items()):
            array.tofile(path := f"{folder}/input{k}")
            described = {"name": name, "type": array.dtype.name, "shape": array.shape, "path": path}
            job["inputs"].append(described)
        Path(folder, "job").write_text(json.dumps(job | {"threads": threads, "seconds": seconds}))
        run = subprocess.run(
            ["node", Path(__file__).with_name("run.cjs"), f"{folder}/job"],
            env=os.environ | {"NODE_PATH": str(PACKAGES)},
            capture_output=True,
            text=True,
        )
        if run.returncode:
            raise RuntimeError(run.stderr)
        done = json.loads(run.stdout)
        outputs = [np.fromfile(y["path"], y["type"]).reshape(y["shape"]) for y in done["outputs"]]
        return WebRun(outputs, done["times"], done["version"])
