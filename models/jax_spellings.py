"""Exports JAX's segment reductions, block updates and windows into spellings/.

They are CASE_jax2onnx.onnx, and CASE.npz holds inputs and JAX's result "y". This needs jax2onnx.
"""

from __future__ import annotations

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax
from jax2onnx import to_onnx

FOLDER = Path(__file__).with_name("spellings")
RANDOM = np.random.default_rng(0)
# Some of the segments are out of range, and JAX drops those.
GRAPH = {
    "x": RANDOM.standard_normal((12, 4), np.float32),
    "sources": RANDOM.integers(-12, 12, 30, np.int32),
    "segments": RANDOM.integers(-2, 14, 30, np.int32),
}
IMAGES = {
    "x": RANDOM.standard_normal((3, 12, 12), np.float32),
    "u": RANDOM.standard_normal((3, 8, 8), np.float32),
}
CORNER = {"corner": np.array([3, 7], np.int32)}
SIGNAL = {
    "x": RANDOM.standard_normal(100, np.float32),
    "starts": np.array([0, 84, 7, -30, 51], np.int32),
}
WEIGHTS = RANDOM.standard_normal((4, 4), np.float32)


def mean(x, sources, segments):
    counts = jax.ops.segment_sum(jnp.ones(segments.shape), segments, 12)
    return jax.ops.segment_sum(x[sources], segments, 12) / jnp.maximum(counts, 1)[:, None]


CASES = {
    "jax_sum": (lambda x, s, i: jax.ops.segment_sum(x[s], i, 12), GRAPH),
    "jax_max": (lambda x, s, i: jax.ops.segment_max(jnp.tanh(x[s]), i, 12), GRAPH),
    "jax_layer": (
        lambda x, s, i: jax.ops.segment_sum(jnp.tanh(x[s] * x[s] @ WEIGHTS), i, 12),
        GRAPH,
    ),
    "jax_mean": (mean, GRAPH),
    "jax_update_slice": (
        lambda x, u, c: lax.dynamic_update_slice(x, u, (0, c[0], c[1])),
        IMAGES | CORNER,
    ),
    "jax_set_block": (lambda x, u: x.at[:, 2:10, 3:11].set(u), IMAGES),
    "jax_add_block": (lambda x, u: x.at[:, 2:10, 3:11].add(u), IMAGES),
    "jax_slices": (lambda x, s: jax.vmap(lambda k: lax.dynamic_slice(x, (k,), (16,)))(s), SIGNAL),
    "jax_windows": (lambda x, s: x[s[:, None] + jnp.arange(16)], SIGNAL),
}

if __name__ == "__main__":
    for name, (function, feed) in CASES.items():
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in feed.values()]
        model = to_onnx(function, specs, input_names=list(feed), output_names=["y"])
        for node in model.graph.node:
            node.ClearField("metadata_props")
        onnx.save(model, FOLDER / f"{name}_jax2onnx.onnx")
        np.savez(FOLDER / f"{name}.npz", **feed, y=function(*map(jnp.asarray, feed.values())))
