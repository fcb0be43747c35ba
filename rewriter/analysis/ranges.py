"""Recognizes an index that counts through a whole axis."""

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import made_by


def counts_to(facts: Facts, value: ir.Value, size: dims.Dim) -> bool:
    """Whether its elements are 0, 1, ..., size - 1, in whatever shape."""
    value = indexing.without_views(value)
    if (tensor := facts[value].constant) is not None:
        return tensor.size == size and np.array_equal(tensor.numpy().ravel(), range(tensor.size))
    node = made_by(value, "Range")
    if node is None or facts[value].shape != (size,):
        return False
    return facts[node.inputs[0]].integers == [0] and facts[node.inputs[2]].integers == [1]
