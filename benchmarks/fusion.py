"""Where and If over elementwise sides."""

from __future__ import annotations

import numpy as np
import onnx
from common import (
    MODELS,
    MODES,
    Table,
    arguments,
    compiled,
    memory_floor,
    normal,
    on_ort,
    parse,
    race,
    stock_and_welded,
)
from networks import build

# model -> speed-up over stock
CPU_TARGETS = {
    "where_sqrt": 12,
    "huber": 15,
    "softplus": 6,
    "srgb": 5,
    "select_elementwise": 6,
    "cond_elementwise": 1.2,
}
# model -> elements -> microseconds
CUDA_TARGETS = {
    "cond_elementwise": {128: 17, 2**20: 21, 2**26: 305},
    "select_elementwise": {128: 17, 2**20: 21, 2**26: 305},
    "where_sqrt": {2**26: 205},
}


def measure(name: str, x: np.ndarray, device: str, compiles: bool) -> dict[str, float]:
    model = onnx.load(MODELS / f"{name}_dynamo.onnx")
    if x.shape[-1] == 128:
        del model.graph.value_info[:]
        for branch in (a.g for node in model.graph.node for a in node.attribute if a.HasField("g")):
            del branch.value_info[:]
            branch.output[0].type.tensor_type.shape.dim[1].dim_value = 128
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[1].dim_value = 128
    contenders = stock_and_welded(model, {"x": x}, device)
    if compiles:
        contenders |= compiled(build(name), {"x": x}, device)
    if device == "cuda" and x.size <= 2**20:
        least = parse("(float[R,C] x) => (float[R,C] y) { y = Neg(x) }")
        contenders["one stock Neg"] = on_ort(least, {"x": x}, device)
    passes = 3 if name.endswith("elementwise") else 2
    return race(contenders, inexact=["one stock Neg"]) | (
        {"floor": memory_floor(passes * x.nbytes, device)} if x.size > 128 else {}
    )


if __name__ == "__main__":
    settings = arguments(__doc__, *CPU_TARGETS)
    table, compiles = Table(settings.save), not settings.no_compile
    for name in settings.cases:
        if settings.device == "cpu":
            x = normal(1024, 1024) * (4 if name == "softplus" else 1)
            x = (
                np.random.default_rng(0).random((2, 3, 512, 512), np.float32)
                if name == "srgb"
                else x
            )
            times, factor = measure(name, x, "cpu", compiles), CPU_TARGETS[name]
            targets = {f">= {factor}x stock": times["stock"] >= factor * times["ortweld"]}
            if compiles:
                best = min(times[mode] for mode in MODES)
                targets["level with torch.compile"] = times["ortweld"] <= 1.1 * best
            table.add(name, times, targets)
            continue
        for count, limit in CUDA_TARGETS.get(name, {}).items():
            x = normal(max(count // 1024, 1), min(count, 1024)) + 0.01
            times = measure(name, x, "cuda", compiles)
            table.add(f"{name}, {count}", times, {f"<= {limit}": times["ortweld"] <= limit})
