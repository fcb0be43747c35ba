"""Exports tf.scatter_nd, what only looks like it, and the segment reductions into spellings/.

They are CASE_tf2onnx.onnx, and CASE.npz holds inputs and TensorFlow's result "y". This needs
tensorflow and tf2onnx.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx

FOLDER = Path(__file__).with_name("spellings")
SIGNATURE = [
    tf.TensorSpec([None, 4], tf.float32, "x"),
    tf.TensorSpec([None, 1], tf.int32, "i"),
    tf.TensorSpec([None, 4], tf.float32, "u"),
]
CASES = {
    "scatter_nd": lambda x, i, u: tf.scatter_nd(i, u, tf.shape(x)),
    "scatter_nd_fixed": lambda x, i, u: x * tf.scatter_nd(i, u, [12, 4]),
    "scatter_nd_named": lambda x, i, u: tf.scatter_nd(i, u, tf.shape(x), name="pool"),
    # These are right as they are.
    "update_zeros": lambda x, i, u: tf.tensor_scatter_nd_update(
        tf.zeros_like(x), i, tf.gather_nd(x, i)
    ),
    "update_zeros_named": lambda x, i, u: tf.tensor_scatter_nd_update(
        tf.zeros_like(x), i, tf.gather_nd(x, i), name="pool"
    ),
    "segment_sum": lambda x, i, u: tf.math.unsorted_segment_sum(
        u * tf.gather(x, i[:, 0]), i[::-1, 0], tf.shape(x)[0]
    ),
    "segment_mean": lambda x, i, u: tf.math.unsorted_segment_mean(u, i[:, 0], tf.shape(x)[0]),
    # An empty segment is -inf in the export, and the lowest float in TensorFlow.
    "segment_max": lambda x, i, u: tf.maximum(
        tf.math.unsorted_segment_max(u, i[:, 0], 12), tf.reduce_min(x, 0)
    ),
    "segment_sorted_mean": lambda x, i, u: tf.math.segment_mean(u, tf.range(tf.shape(u)[0]) // 4),
}

if __name__ == "__main__":
    random = np.random.default_rng(0)
    feed = {
        "x": random.standard_normal((12, 4), np.float32),
        "i": random.integers(10, size=(30, 1), dtype=np.int32),
        "u": random.standard_normal((30, 4), np.float32),
    }
    for name, function in CASES.items():
        model, _ = tf2onnx.convert.from_function(tf.function(function), SIGNATURE)
        onnx.save(model, FOLDER / f"{name}_tf2onnx.onnx")
        np.savez(FOLDER / f"{name}.npz", **feed, y=function(**feed).numpy())
