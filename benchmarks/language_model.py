"""Real checkpoints on the CPU: 16 bits with ortweld, beside float32 and float16 on stock.

whisper-tiny's encoder, and SmolLM2-135M-Instruct with a KV cache. They are downloaded and exported
into FOLDER once. The targets are for a processor with only AVX2, which avx2_only.c imitates.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import transformers
from checkpoints import (
    CHECKPOINTS,
    SMOLLM,
    Feed,
    as_arrays,
    cached_tokens,
    exported,
    images,
    report_distance,
    running,
    welded,
)
from common import THREADS, Table, race, verdicts

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# The model, its new and its cached tokens, and its speed-up without and with fast math.
CASES = {
    "whisper": ("whisper", 0, 0, 1.0, 1.0),
    "prompt": ("smollm", 64, 0, 0.9, 1.0),
    "decode32": ("smollm", 1, 32, 1.8, 1.8),
    "decode1024": ("smollm", 1, 1024, 1.4, 1.4),
}
POSITIONS = 16
PEAK_MEMORY = """
import pickle, sys, onnxruntime, ortweld
from ortweld.customops.session import WeldedSession
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
session = WeldedSession(sys.argv[1], options)
session.run(None, pickle.load(sys.stdin.buffer))
status = dict(line.split(":") for line in open("/proc/self/status"))
print(status["VmHWM"].split()[0], status["VmRSS"].split()[0])
"""


def text_feeds(new: int, cached: int) -> list[Feed]:
    """With the cache that the model makes of some text. A random one would amplify errors.

    One position's error is mostly chance, so there are several, each a token further on.
    """
    text = Path(__file__).parents[1].joinpath("docs", "internals", "rewrites.md").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = tokenizer(text[:8000], return_tensors="pt").input_ids
    length = cached + POSITIONS
    start = cached_tokens(F32, length, 0) | {"ids": ids[:, :length]}
    _, *cache = CHECKPOINTS["smollm"].build(F32)(*start.values())
    return [
        {"ids": ids[:, seen : seen + new], "mask": torch.ones(1, seen + new, dtype=torch.int64)}
        | {f"past{k}": x[:, :, :seen].contiguous() for k, x in enumerate(cache)}
        for seen in range(cached, length)
    ]


def speed(table: Table, case: str, folder: Path) -> None:
    name, new, cached, factor, fast_factor = CASES[case]
    feeds = text_feeds(new, cached) if name == "smollm" else [images(1, 80, 3000)]
    feed, wide = feeds[0], exported(name, F32, folder)
    bf16, fast = welded(name, BF16, folder), welded(name, BF16, folder, fast_math=True)
    contenders = {
        "stock": running(wide, feed, F32),
        "ortweld": running(bf16, feed, BF16),
        "fast math": running(fast, feed, BF16),
        "float16 on stock": running(exported(name, F16, folder), feed, F16),
        "float16": running(welded(name, F16, folder), feed, F16),
    }
    times = race(contenders, tolerance=0.1)
    targets = {
        f">= {factor}x": times["stock"] >= factor * times["ortweld"],
        f"fast math >= {fast_factor}x": times["stock"] >= fast_factor * times["fast math"],
        "float16 no slower": times["float16"] <= times["float16 on stock"],
    }
    table.add(case, times, targets)
    report_distance(name, feeds, wide, bf16=bf16, fast_math=fast)


def megabytes(path: Path, dtype: torch.dtype) -> list[float]:
    """A process's peak and final resident memory, after a run of 128 tokens."""
    feed = pickle.dumps(as_arrays(cached_tokens(F32, 128, 0), dtype))
    command = [sys.executable, "-c", PEAK_MEMORY, str(path), str(THREADS)]
    return [int(kb) / 1e3 for kb in subprocess.check_output(command, input=feed).split()]


def memory(folder: Path) -> None:
    stock = megabytes(exported("smollm", F32, folder), F32)
    for dtype in (BF16, F16):
        ours = megabytes(welded("smollm", dtype, folder), dtype)
        for what, wide, narrow in zip(("peak", "final"), stock, ours, strict=True):
            figures = f"float32 on stock {wide:.0f}, {dtype} {narrow:.0f} ({narrow / wide:.2f}x)"
            targets = verdicts({"<= 0.6x": narrow <= 0.6 * wide})
            print(f"{what} memory [MB]: {figures}", *targets, sep=" | ")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(f"usage: language_model.py FOLDER [{' '.join(CASES)} memory]\n\n{__doc__}")
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.disable_progress_bar()
    folder, table = Path(sys.argv[1]), Table()
    for case in sys.argv[2:] or [*CASES, "memory"]:
        memory(folder) if case == "memory" else speed(table, case, folder)
