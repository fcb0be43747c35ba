"""Runs the export in docs/guide.md into guide/, for the test that has no PyTorch."""

import contextlib
import re
from pathlib import Path

import onnx_ir as ir

HERE = Path(__file__).parent

if __name__ == "__main__":
    page = (HERE.parent / "docs" / "guide.md").read_text()
    (HERE / "guide").mkdir(exist_ok=True)
    with contextlib.chdir(HERE / "guide"):
        exec(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[0], {})
        model = ir.load("model.onnx")
        for node in model.graph:
            node.metadata_props.clear()  # stack traces, with local paths
        ir.save(model, "model.onnx")
