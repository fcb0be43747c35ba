"""Published models with little to gain. They must give the same results and be no slower.

MiniLM and Piper come from Hugging Face, and silero-vad from its makers' package on PyPI.
"""

from __future__ import annotations

from importlib.metadata import distribution

import numpy as np
import onnx
from common import Feed, Table, arguments, normal, race, stock_and_welded
from huggingface_hub import hf_hub_download

import ortweld

PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def silero_vad() -> tuple[str, Feed]:
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    feed = {"input": normal(1, 576) / 8, "state": normal(2, 1, 128) / 8, "sr": np.array(16_000)}
    return str(path), feed


def piper() -> tuple[str, Feed]:
    feed = {
        "input": np.random.default_rng(0).integers(1, 120, (1, 40)),
        "input_lengths": np.array([40]),
        "scales": np.array([0, 1, 0], np.float32),  # no noise, so that runs can be compared
    }
    return hf_hub_download("rhasspy/piper-voices", PIPER_VOICE), feed


def minilm() -> tuple[str, Feed]:
    ids = np.random.default_rng(0).integers(1000, 30_000, (4, 64))
    feed = {
        "input_ids": ids,
        "attention_mask": (np.arange(64) < [[64], [50], [31], [9]]).astype(np.int64),
        "token_type_ids": np.zeros_like(ids),
    }
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feed


MODELS = {model.__name__: model for model in (silero_vad, piper, minilm)}

if __name__ == "__main__":
    settings = arguments(__doc__, *MODELS)
    table = Table(settings.save)
    for name in settings.cases:
        path, feed = MODELS[name]()
        model = onnx.load(path)
        print(name, "rules applied:", ortweld.rewrite(model, settings.device).report.counts())
        times = race(stock_and_welded(model, feed, settings.device), tolerance=1e-3)
        table.add(name, times, {"no slower (5%)": times["ortweld"] <= 1.05 * times["stock"]})
