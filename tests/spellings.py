"""The small exports in models/spellings, each with its source's result."""

import numpy as np
import onnx
from harness import MODELS, skip_before


def exported(name):
    """The model, a feed for it, and what PyTorch or TensorFlow gave."""
    model = onnx.load(MODELS / "spellings" / f"{name}.onnx")
    if name.endswith("jax2onnx"):
        skip_before(1, 23)  # for its opset
    arrays = np.load(MODELS / "spellings" / f"{name.rpartition('_')[0]}.npz")
    return model, {value.name: arrays[value.name] for value in model.graph.input}, arrays["y"]
