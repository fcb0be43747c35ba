"""Published models, beside stock, torch.compile and, on the CPU, OpenVINO.

The graph networks are PyG's layers with random weights. MiniLM, Piper and SmolLM2 come from Hugging
Face, and silero-vad from its makers' package on PyPI. A case may also be the path of NAME.onnx,
with its inputs in NAME.npz.
"""

from __future__ import annotations

import tempfile
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import checkpoints
import graph_networks
import language_model
import numpy as np
import onnx
import torch
import transformers
from common import (
    EXPORTS,
    MODES,
    THREADS,
    Contender,
    Feed,
    Table,
    arguments,
    compile_for,
    compiled,
    normal,
    power_law_graph,
    race,
    stock_and_welded,
)
from huggingface_hub import hf_hub_download
from networks import Net, build

from ortweld.checking.runners import on_stock

PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def on_openvino(path: Path, feed: Feed, **config: str) -> dict[str, Contender]:
    """Nothing, if it cannot run the model."""
    import openvino

    config |= {"INFERENCE_NUM_THREADS": str(THREADS), "PERFORMANCE_HINT": "LATENCY"}
    try:
        request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
        run = partial(request.infer, dict(feed), share_inputs=True, share_outputs=True)
        run()
    except RuntimeError as error:
        print("OpenVINO cannot run it:", " ".join(str(error).split())[:300])
        return {}
    return {"OpenVINO": Contender(run, lambda: run()[0].copy())}


def measure(
    model: onnx.ModelProto, feed: Feed, network: torch.nn.Module | None = None
) -> dict[str, float]:
    device = settings.device
    contenders = stock_and_welded(model, feed, device)
    if device == "cpu":
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder, "model.onnx"))
            # By default it would compute in bf16 wherever the processor can.
            contenders |= on_openvino(path, feed, INFERENCE_PRECISION_HINT="f32")
    if network is not None and not settings.no_compile:
        contenders |= compiled(network.to(device), feed, device)
    tolerance = 2e-2 if device == "cuda" else 1e-3
    # Stock's ScatterND loses updates on several threads, so one thread gives the expected result.
    if device == "cpu":
        contenders["stock"].result = lambda: next(iter(on_stock(model)(dict(feed)).values()))
    return race(contenders, tolerance)


def graph_network(name: str) -> dict[str, float]:
    feed = power_law_graph(*graph_networks.SIZES[settings.device])
    return measure(graph_networks.load(name), feed, build(name.rsplit("_", 1)[0]))


def from_file(path: Path) -> dict[str, float]:
    return measure(onnx.load(path), dict(np.load(path.with_suffix(".npz"))))


def silero_vad() -> dict[str, float]:
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    feed = {"input": normal(1, 576) / 8, "state": normal(2, 1, 128) / 8, "sr": np.array(16_000)}
    return measure(onnx.load(str(path)), feed)


def piper() -> dict[str, float]:
    feed = {
        "input": np.random.default_rng(0).integers(1, 120, (1, 40)),
        "input_lengths": np.array([40]),
        "scales": np.array([0, 1, 0], np.float32),  # no noise, so that runs can be compared
    }
    return measure(onnx.load(hf_hub_download("rhasspy/piper-voices", PIPER_VOICE)), feed)


def minilm() -> dict[str, float]:
    ids = np.random.default_rng(0).integers(1000, 30_000, (4, 64))
    feed = {
        "input_ids": ids,
        "attention_mask": (np.arange(64) < [[64], [50], [31], [9]]).astype(np.int64),
        "token_type_ids": np.zeros_like(ids),
    }
    encoder = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    network = Net(lambda net, *inputs: net.encoder(*inputs)[0], encoder=encoder).eval()
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return measure(model, feed, network)


def smollm() -> dict[str, float]:
    """One token after 32, on the CPU. Stock cannot load it in bf16, and OpenVINO converts it."""
    feed = language_model.text_feeds(1, 32)[0]
    wide = checkpoints.exported("smollm", torch.float32, EXPORTS)
    welded = checkpoints.welded("smollm", torch.bfloat16, EXPORTS)
    contenders = {
        "stock": checkpoints.running(wide, feed, torch.float32),
        "ortweld": checkpoints.running(welded, feed, torch.bfloat16),
    } | on_openvino(wide, checkpoints.as_arrays(feed, torch.float32))
    network = checkpoints.CHECKPOINTS["smollm"].build(torch.bfloat16)
    inputs = [x.bfloat16() if x.is_floating_point() else x for x in feed.values()]
    for mode in () if settings.no_compile else MODES:
        run = partial(compile_for("cpu", network, mode), *inputs)
        contenders[mode] = Contender(run, lambda run=run: run()[0].numpy())
    return race(contenders, tolerance=0.1)


CASES = {
    "gcn": partial(graph_network, "gcn_dynamo"),
    "sage": partial(graph_network, "sage_mean_dynamo"),
    "gat": partial(graph_network, "gat_legacy"),
    **{case.__name__: case for case in (minilm, piper, silero_vad, smollm)},
}

if __name__ == "__main__":
    settings = arguments(__doc__, "gcn", "sage", "gat", "minilm", "piper", "silero_vad")
    table = Table(settings.save)
    for case in settings.cases:
        times = CASES[case]() if case in CASES else from_file(Path(case))
        no_slower = {"no slower (5%)": times["ortweld"] <= 1.05 * times["stock"]}
        table.add(Path(case).stem, times, no_slower)
