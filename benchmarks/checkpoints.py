"""Whole models at the sizes that people deploy, exported in any float type."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import transformers
from common import Contender, on_ort, open_session, verdicts
from torch import Tensor, nn

import ortweld

SMOLLM, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
Feed = dict[str, Tensor]


class Wrapped(nn.Module):
    """Takes tensors in order. Images come, and the first result leaves, in float32."""

    def __init__(self, net: nn.Module, call: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.net, self.call = net, call

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        first, *others = self.call(self.net, *inputs)
        return first.float(), *others


@dataclass(frozen=True)
class Checkpoint:
    net: Callable[[], nn.Module]
    call: Callable[..., list[Tensor]]
    example: Callable[[torch.dtype], Feed]
    axes: Callable[[str], dict[int, str]] = field(default=lambda name: {})

    def build(self, dtype: torch.dtype) -> nn.Module:
        torch.manual_seed(0)
        net = self.net()
        # As `from_pretrained` has it. Rounded, they would turn late positions by wrong angles.
        rotations = [(x, x.inv_freq) for x in net.modules() if hasattr(x, "inv_freq")]
        net.to(dtype)
        for module, frequencies in rotations:
            module.inv_freq = frequencies
        return Wrapped(net, self.call).eval()


def bert(width: int) -> nn.Module:
    config = transformers.BertConfig(
        hidden_size=width, intermediate_size=4 * width, num_attention_heads=width // 64,
        num_hidden_layers=4, vocab_size=1000,
    )  # fmt: skip
    return transformers.BertModel(config, add_pooling_layer=False)


def llama() -> nn.Module:
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_attention_heads=16, num_key_value_heads=4,
        num_hidden_layers=4, vocab_size=1000, use_cache=False,
    )  # fmt: skip
    return transformers.LlamaModel(config)


def resnet(labels: int) -> nn.Module:
    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic", num_labels=labels
    )
    return transformers.ResNetForImageClassification(config)


def convnext() -> nn.Module:
    return transformers.ConvNextModel(transformers.ConvNextConfig(layer_scale_init_value=0.5))


def mobilenet() -> nn.Module:
    config = transformers.MobileNetV2Config(tf_padding=False)
    return calibrated(transformers.MobileNetV2Model(config))


def efficientnet() -> nn.Module:
    """B0, initialized as PyTorch does. With transformers' own weights, its gates are all a half."""
    config = transformers.EfficientNetConfig(
        width_coefficient=1.0, depth_coefficient=1.0, image_size=224, hidden_dim=1280
    )
    net = transformers.EfficientNetModel(config)
    for convolution in (x for x in net.modules() if isinstance(x, nn.Conv2d)):
        convolution.reset_parameters()
    return calibrated(net)


def calibrated(net: nn.Module) -> nn.Module:
    """With statistics from one batch. With the initial ones, its activations vanish."""
    for norm in (x for x in net.modules() if isinstance(x, nn.BatchNorm2d)):
        norm.momentum = 1.0
        nn.init.constant_(norm.weight, 0.5)
        nn.init.normal_(norm.bias, 1.0, 0.3)
    with torch.no_grad():
        net.train()(images(4, 3, 224, 224)["x"])
    return net


def encode(net: nn.Module, ids: Tensor, mask: Tensor) -> list[Tensor]:
    return [net(input_ids=ids, attention_mask=mask)[0]]


def perceive(net: nn.Module, x: Tensor) -> list[Tensor]:
    return [net(x.to(net.dtype))[0]]


def decode(net: nn.Module, ids: Tensor, mask: Tensor, *past: Tensor) -> list[Tensor]:
    """The last position's logits, and the cache with the new keys and values."""
    cache = transformers.DynamicCache(config=net.config)
    for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    result = net(input_ids=ids, attention_mask=mask, past_key_values=cache, logits_to_keep=1)
    return [result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]


def randomness() -> torch.Generator:
    return torch.Generator().manual_seed(1)


def padded_tokens(batch: int, length: int) -> Feed:
    lengths = torch.linspace(length // 2, length, batch).long()
    return {
        "ids": torch.randint(1, 1000, (batch, length), generator=randomness()),
        "mask": (torch.arange(length) < lengths[:, None]).long(),
    }


def images(*shape: int) -> Feed:
    return {"x": torch.randn(shape, generator=randomness())}


def cached_tokens(dtype: torch.dtype, new: int = 3, cached: int = 5) -> Feed:
    generator = randomness()
    ids = torch.randint(49_000, (1, new), generator=generator)
    past = (torch.randn(1, 3, cached, 64, generator=generator).to(dtype) for _ in range(60))
    mask = torch.ones(1, cached + new, dtype=torch.int64)
    return {"ids": ids, "mask": mask} | {f"past{k}": x for k, x in enumerate(past)}


def encoder(net: Callable[[], nn.Module]) -> Checkpoint:
    return Checkpoint(net, encode, lambda _: padded_tokens(3, 9), lambda _: {0: "B", 1: "T"})


def vision(net: Callable[[], nn.Module]) -> Checkpoint:
    return Checkpoint(net, perceive, lambda _: images(2, 3, 224, 224), lambda _: {0: "B"})


CHECKPOINTS = {
    **{f"bert{width}": encoder(partial(bert, width)) for width in (64, 256, 768)},
    "llama1024": encoder(llama),
    "resnet18": vision(partial(resnet, 10)),
    "resnet18_imagenet": vision(partial(resnet, 1000)),
    "convnext": vision(convnext),
    "mobilenet": vision(mobilenet),
    "efficientnet": vision(efficientnet),
    "whisper": Checkpoint(
        lambda: transformers.WhisperModel.from_pretrained(WHISPER, dtype=torch.float32).encoder,
        perceive,
        lambda _: images(1, 80, 3000),
    ),
    "smollm": Checkpoint(
        lambda: transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32),
        decode,
        cached_tokens,
        lambda name: {"ids": {1: "T"}, "mask": {1: "S"}}.get(name, {2: "P"}),
    ),
}


@torch.no_grad()
def exported(name: str, dtype: torch.dtype, folder: Path) -> Path:
    """Made once for each folder."""
    path = folder / f"{name}_{str(dtype).removeprefix('torch.')}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        checkpoint = CHECKPOINTS[name]
        feed = checkpoint.example(dtype)
        torch.onnx.export(
            checkpoint.build(dtype), tuple(feed.values()), path, input_names=list(feed),
            dynamic_shapes=(tuple(map(checkpoint.axes, feed)),), verbose=False,
        )  # fmt: skip
    return path


def as_arrays(feed: Feed, dtype: torch.dtype) -> dict[str, np.ndarray]:
    """The cache is in the model's own type."""
    kind = {torch.bfloat16: ml_dtypes.bfloat16, torch.float16: np.float16}.get(dtype, np.float32)
    return {n: x.numpy().astype(kind) if "past" in n else x.numpy() for n, x in feed.items()}


def welded(name: str, dtype: torch.dtype, folder: Path, **options: Any) -> Path:
    source = exported(name, dtype, folder)
    path = source.with_suffix(".".join(["", *options, "welded", "onnx"]))
    ortweld.rewrite_file(source, path, **options)
    return path


def running(path: Path, feed: Feed, dtype: torch.dtype) -> Contender:
    return on_ort(path, as_arrays(feed, dtype), "cpu")


def report_distance(name: str, feeds: list[Feed], wide: Path, **narrow: Path) -> None:
    """From the float32 model's results, beside that of PyTorch's bf16."""

    def results(path: Path, dtype: torch.dtype) -> np.ndarray:
        session = open_session(path, "cpu")
        return np.array([session.run(None, as_arrays(feed, dtype))[0] for feed in feeds])

    network, exact = CHECKPOINTS[name].build(torch.bfloat16), results(wide, torch.float32)
    from_torch = [
        network(*(x.bfloat16() if "past" in key else x for key, x in feed.items()))[0].numpy()
        for feed in feeds
    ]
    for label, path in narrow.items():
        error = np.linalg.norm(results(path, torch.bfloat16) - exact)
        ratio = error / np.linalg.norm(from_torch - exact)
        print(
            f"  {label}: {ratio:.2f}x PyTorch's error",
            *verdicts({"<= 1.5x": ratio <= 1.5}),
            sep=" | ",
        )
