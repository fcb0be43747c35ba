"""SmolLM2-135M-Instruct on the CPU: bf16 with ortweld beside float32 on stock ONNX Runtime.

No KV cache, and the last position's logits. The model is downloaded and exported into FOLDER once.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from common import THREADS, Table, on_ort, race, verdicts

import ortweld

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = {1: 1.4, 128: 0.8}
PEAK_MEMORY = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[3])
options.register_custom_ops_library(sys.argv[2])
session = onnxruntime.InferenceSession(sys.argv[1], options)
session.run(None, {"ids": numpy.arange(128)[None]})
status = dict(line.split(":") for line in open("/proc/self/status"))
print(status["VmHWM"].split()[0], status["VmRSS"].split()[0])
"""


class LastLogits(torch.nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.net = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.net(input_ids=ids, use_cache=False, logits_to_keep=1).logits.float()


def exported(folder: Path, dtype: torch.dtype) -> Path:
    path = folder / f"{str(dtype).removeprefix('torch.')}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(
            LastLogits(dtype).eval(), (torch.arange(9)[None],), path, input_names=["ids"],
            dynamic_shapes=({1: "T"},), verbose=False,
        )  # fmt: skip
    return path


def megabytes(path: Path) -> list[float]:
    """A process's peak and final resident memory, after a run of 128 tokens."""
    command = [sys.executable, "-c", PEAK_MEMORY, str(path), ortweld.library_path(), str(THREADS)]
    return [int(kb) / 1e3 for kb in subprocess.check_output(command).split()]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: language_model.py FOLDER\n\n{__doc__}")
    folder, table = Path(sys.argv[1]), Table()
    paths = {"stock": exported(folder, torch.float32), "ortweld": folder / "welded.onnx"}
    ortweld.rewrite_file(exported(folder, torch.bfloat16), paths["ortweld"])
    for tokens, factor in TARGETS.items():
        feed = {"ids": np.random.default_rng(0).integers(0, 49_000, (1, tokens))}
        times = race(
            {name: on_ort(path, feed, "cpu") for name, path in paths.items()}, tolerance=0.1
        )
        table.add(
            f"{tokens} tokens",
            times,
            {f">= {factor}x": times["stock"] >= factor * times["ortweld"]},
        )
    for what, wide, narrow in zip(("peak", "final"), *map(megabytes, paths.values()), strict=True):
        targets = verdicts({"<= 0.65x": narrow <= 0.65 * wide})
        print(
            f"{what} memory [MB]: stock {wide:.0f}, ortweld {narrow:.0f} ({narrow / wide:.2f}x)",
            *targets,
            sep=" | ",
        )
