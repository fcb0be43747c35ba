"""onnx.reference as an oracle, for models that stock ONNX Runtime cannot run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_scatter_elements

from ortweld.checking.feeds import Array
from ortweld.rewriter.narrow_types import NARROW

_NARROW = {np.dtype(dtype.numpy()) for dtype in NARROW}
_TYPE_AWARE_OPS = frozenset(
    {"Cast", "CastLike", "BitCast", "QuantizeLinear", "DequantizeLinear", "If", "Loop", "Scan"}
    | {"SequenceConstruct", "SequenceInsert", "SplitToSequence", "SequenceMap", "Optional"}
)
_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


class Reference(ReferenceEvaluator):
    """Computes each node on narrow floats in float32, and rounds once.

    Left alone, NumPy rounds every partial sum, and the oracle is less exact than what it judges.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["new_ops"] = [ScatterElements, GatherElements]
        super().__init__(*args, **kwargs)
        for node in self.rt_nodes_:
            if node.onnx_node.domain == "" and node.onnx_node.op_type not in _TYPE_AWARE_OPS:
                node.run = _widened(node.run)


def _widened(run: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    def run_wide(*inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        types = [getattr(each, "dtype", None) for each in inputs]
        narrow = next((dtype for dtype in types if dtype in _NARROW), None)
        if narrow is None:
            return run(*inputs, **kwargs)
        pairs = zip(inputs, types, strict=True)
        results = run(*(x.astype(np.float32) if t == narrow else x for x, t in pairs), **kwargs)
        return tuple(
            x.astype(narrow) if getattr(x, "dtype", None) == np.float32 else x for x in results
        )

    return run_wide


def _positions(indices: Array, axis: int) -> tuple[Array, ...]:
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = indices
    return tuple(positions)


class GatherElements(OpRun):
    """The reference's own refuses indices that are smaller than the data."""

    def _run(self, data: Array, indices: Array, axis: int = 0) -> tuple[Array]:
        return (data[_positions(indices, axis)],)


class ScatterElements(OpRun):
    """The reference's own loops in Python, and lets a later update erase a NaN."""

    def _run(
        self, data: Array, indices: Array, updates: Array, axis: int = 0, reduction: str = "none"
    ) -> tuple[Array]:
        if reduction != "none" and reduction not in _COMBINERS:
            standard: Callable[..., Array] = op_scatter_elements.scatter_elements
            return (standard(data, indices, updates, axis=axis, reduction=reduction),)
        result = data.copy()
        if reduction in _COMBINERS:
            _COMBINERS[reduction].at(result, _positions(indices, axis), updates)
        else:
            result[_positions(indices, axis)] = updates
        return (result,)
