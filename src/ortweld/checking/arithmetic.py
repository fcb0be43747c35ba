"""The ways to compute one node: as its types say, nearly exactly, or with other roundings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ortweld.checking import memory
from ortweld.checking.feeds import Array, limits_of
from ortweld.rewriter.analysis.graphs import MOVING_OPS
from ortweld.rewriter.narrow_types import NARROW

if TYPE_CHECKING:
    from ortweld.checking.reference import Kernel

DType = np.dtype[Any]
_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
_NARROW = frozenset(np.dtype(dtype.numpy()) for dtype in NARROW)
_FLOATS: frozenset[DType] = _NARROW | {_FLOAT32, _FLOAT64}

CASTS = ("Cast", "CastLike")
_SCATTERS = frozenset({"ScatterElements", "ScatterND"})
# These only move or choose elements, so they round nothing.
_MOVES = (MOVING_OPS - _SCATTERS) | {
    *("Pad", "Trilu", "Compress", "DepthToSpace", "SpaceToDepth", "ReverseSequence"),
    *("Where", "Min", "Max", "Clip", "Relu", "Abs", "Neg", "Sign", "Floor", "Ceil", "Round"),
    *("ReduceMin", "ReduceMax", "MaxPool", "GlobalMaxPool", "TopK", "ArgMin", "ArgMax", "Unique"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "IsNaN", "IsInf", "NonZero"),
    *("OneHot", "Dropout", "Range", "Mod", "NonMaxSuppression"),
}
# Every provider rounds these correctly.
_BASIC = frozenset({"Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal"})
# Each provider has its own approximations of these.
_FUNCTIONS = frozenset(
    {"Exp", "Log", "Pow", "Erf", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh"}
    | {"Tanh", "Asinh", "Acosh", "Atanh", "Sigmoid", "Softplus", "Softsign", "Elu", "Selu"}
    | {"Celu", "Gelu", "Mish", "Swish", "LeakyRelu", "PRelu"}
)
# Stock takes these from a difference with 1, so below 0 they are only as exact as 1 is. The second
# kind is that difference times x.
_GATES = frozenset({"Sigmoid", "Elu", "Selu", "Celu"})
_GATED = frozenset({"Gelu", "FastGelu", "QuickGelu", "Swish"})
# On CUDA it takes that difference in the node's own type, even if that has 16 bits.
_NARROW_ON_CUDA = frozenset({"Elu", "Selu", "Celu", "Gelu", "FastGelu"})
_UNDERFLOW = -104
"""Below it, exp(x) is 0 in float32."""
_PRODUCTS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"})
QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul")

# How far a value is nudged at most, in steps of its type. Sums in float32 come in any order and
# its functions are approximate, while a narrow result is always a float32 one, rounded.
_WIDE_STEPS = 1.5
_NARROW_STEPS = 0.35
_QUANTIZER_NUDGE = 1e-4
"""Relative, and far more than the float32 values that are about to be quantized can differ by."""


class Arithmetic:
    """Computes each node on narrow floats in float32, and rounds once.

    Left alone, NumPy rounds every partial sum, and the oracle is less exact than what it judges.
    """

    def run(self, kernel: Kernel, inputs: list[Any]) -> Sequence[Any]:
        if kernel.is_type_aware:
            return kernel.compute(inputs)
        narrow = next((x.dtype for x in inputs if _has_type(x, _NARROW)), None)
        results = self._in_float32(kernel, _converted(inputs, _NARROW, _FLOAT32))
        if narrow is None:
            return results
        return [self._rounded(x, narrow) if _has_type(x, {_FLOAT32}) else x for x in results]

    def _in_float32(self, kernel: Kernel, inputs: list[Any]) -> Sequence[Any]:
        return kernel.compute(inputs)

    def _rounded(self, result: Array, dtype: DType) -> Array:
        return result.astype(dtype)


class Float64(Arithmetic):
    """Computes in float64, and rounds only where the model quantizes or casts to 8 bits or fewer.

    An op that stock lacks in float64, and NumPy would take long over, is computed in float32.
    """

    def __init__(self) -> None:
        self.inexact_products: set[Kernel] = set()
        """Those with a result that float32 cannot hold."""

    def run(self, kernel: Kernel, inputs: list[Any]) -> Sequence[Any]:
        if kernel.op_type in CASTS:
            (result,) = kernel.compute(inputs)
            if _has_type(result, _FLOATS) and result.itemsize > 1 and _has_type(inputs[0], _FLOATS):
                return inputs[:1] if inputs[0].itemsize > 1 else [result]
            return [result]
        if kernel.is_type_aware:
            return kernel.compute(inputs)
        in_float32 = kernel.op_type in _MOVES and not any(_has_type(x, {_FLOAT64}) for x in inputs)
        results = None if in_float32 else self._in_float64(kernel, inputs)
        is_exact = results is not None
        if results is None:
            results = kernel.compute(_converted(inputs, _FLOATS, _FLOAT32))
        if kernel.op_type in _PRODUCTS and not (is_exact and _fits(results[0], _FLOAT32).all()):
            self.inexact_products.add(kernel)
        return results

    def _in_float64(self, kernel: Kernel, inputs: list[Any]) -> Sequence[Any] | None:
        wide = _converted(inputs, _FLOATS, _FLOAT64)
        is_quick_in_numpy = kernel.op_type in _FUNCTIONS | _SCATTERS | {"Where"}
        if is_quick_in_numpy or any(isinstance(x, list) for x in inputs):
            return kernel.compute(wide)
        return kernel.on_stock(wide)


class Nudged(Arithmetic):
    """Moves each inexact value at random before it is rounded, and leaves exact ones alone.

    Each nudge is in proportion to its own element, and to `gain`. Two runs with one seed and
    opposite gains move every value in opposite directions.
    """

    def __init__(self, inexact_products: set[Kernel], seed: int, gain: float, target: str) -> None:
        self._target = target
        self._inexact_products = inexact_products
        self._random = np.random.default_rng(seed)
        self._gain = gain

    def run(self, kernel: Kernel, inputs: list[Any]) -> Sequence[Any]:
        if kernel.op_type in CASTS:
            return [self._cast(kernel, inputs)]
        if kernel.op_type in QUANTIZERS:
            return self._quantized(kernel, inputs)
        if kernel.op_type in _PRODUCTS and self._is_loud and _has_type(inputs[0], _NARROW):
            # A product that is split or scaled first rounds its terms, and not only their sum.
            first, *others = inputs
            nudged = self._nudged(first, _NARROW_STEPS * _step(first.dtype))
            inputs = [nudged.astype(first.dtype), *others]
        results = super().run(kernel, inputs)
        is_coarse = self._target == "cuda" and kernel.op_type in _NARROW_ON_CUDA
        if is_coarse and _has_type(inputs[0], _NARROW):
            return [results[0] + self._noise_of_gate(kernel.op_type, inputs[0])]
        return results

    def _cast(self, kernel: Kernel, inputs: list[Any]) -> Any:
        source, *like = inputs
        (result,) = kernel.compute(inputs)
        is_to_float = result.dtype.kind == "f" or "float" in result.dtype.name
        if not (is_to_float and _has_type(source, _FLOATS)) or result.itemsize > source.itemsize:
            return result
        if result.itemsize > 1:
            return self._rounded(source, result.dtype)
        is_exact = result.astype(_FLOAT64) == source.astype(_FLOAT64)
        nudged = np.where(is_exact, source, self._before_quantizing(source, result.dtype))
        return kernel.compute([nudged, *like])[0]

    def _quantized(self, kernel: Kernel, inputs: list[Any]) -> Sequence[Any]:
        source, *settings = inputs
        if not _has_type(source, _FLOATS):
            return super().run(kernel, inputs)
        nudged = self._nudged(source, _QUANTIZER_NUDGE).astype(source.dtype)
        result, *others = super().run(kernel, [nudged, *settings])
        if self._is_loud and result.dtype.kind in "iu":
            limits = np.iinfo(result.dtype)
            moved = result + np.sign(self._noise(result.shape))
            result = np.asarray(np.clip(moved, limits.min, limits.max)).astype(result.dtype)
        return [result, *others]

    def _before_quantizing(self, source: Array, dtype: DType) -> Array:
        size = _step(dtype) / abs(self._gain) if self._is_loud else _QUANTIZER_NUDGE
        return self._nudged(source, size).astype(source.dtype)

    @property
    def _is_loud(self) -> bool:
        """Such a run also makes the errors that are rare, as a quantized value a step off is."""
        return abs(self._gain) > 1

    def _in_float32(self, kernel: Kernel, inputs: list[Any]) -> Sequence[Any]:
        op_type = kernel.op_type
        if op_type in _BASIC and _has_type(inputs[0], {_FLOAT32}):
            (exact,) = kernel.compute(_converted(inputs, _FLOATS, _FLOAT64))
            return [self._rounded(exact, _FLOAT32)]
        if self._is_exact(kernel):
            return kernel.compute(inputs)
        if inputs and op_type not in _BASIC | _FUNCTIONS:
            # A sum is as inexact as its terms are large, so those are what is nudged.
            inputs = inputs.copy()
            position = 2 if op_type in _SCATTERS else 0
            inputs[position] = self._last_bits_moved(inputs[position])
        results = kernel.compute(inputs)
        if op_type in _GATES | _GATED:
            results = [results[0] + self._noise_of_gate(op_type, inputs[0])]
        # The rows of a scatter that no update reaches are exact.
        return results if op_type in _SCATTERS else list(map(self._last_bits_moved, results))

    def _noise_of_gate(self, op_type: str, x: Array) -> Array:
        noise = _step(x.dtype) / 2 * self._noise(x.shape) * (x if op_type in _GATED else 1)
        return np.where((x < 0) & (x > _UNDERFLOW), noise, 0).astype(x.dtype)

    def _is_exact(self, kernel: Kernel) -> bool:
        if kernel.op_type in _PRODUCTS:
            return kernel not in self._inexact_products
        if kernel.op_type in _SCATTERS:
            return not kernel.is_reducing
        return kernel.op_type in _MOVES or kernel.op_type in QUANTIZERS

    def _last_bits_moved(self, value: Any) -> Any:
        if not _has_type(value, {_FLOAT32, _FLOAT64}):
            return value
        return self._nudged(value, _WIDE_STEPS * _step(value.dtype))

    def _rounded(self, result: Array, dtype: DType) -> Array:
        steps = _NARROW_STEPS if dtype in _NARROW else _WIDE_STEPS
        is_exact = _fits(result, dtype)
        if is_exact.all():
            return result.astype(dtype)
        nudged = self._nudged(result, steps * _step(dtype), float(limits_of(dtype).tiny))
        return np.where(is_exact, result, nudged).astype(dtype)

    def _nudged(self, value: Array, size: float, smallest_normal: float = 0) -> Array:
        """Subnormals lie as far apart as the smallest normal numbers do."""
        wide = value.astype(_FLOAT32) if value.dtype in _NARROW else value
        reach = size * np.maximum(np.abs(wide), smallest_normal)
        nudged = wide + reach * self._noise(value.shape)
        # An infinity stays, and the lowest float, which masks use, does not become one.
        return np.where(np.isfinite(nudged), nudged, wide)

    def _noise(self, shape: tuple[int, ...]) -> Array:
        return np.asarray(self._gain * (2 * self._random.random(shape, np.float32) - 1))


def _step(dtype: DType) -> float:
    return float(limits_of(dtype).eps)


def _fits(array: Array, dtype: DType) -> Array:
    return np.asarray(array.astype(dtype).astype(array.dtype) == array)


def _has_type(value: Any, types: frozenset[DType] | set[DType]) -> bool:
    """Sequences and omitted inputs have none."""
    return hasattr(value, "dtype") and value.dtype in types


def _converted(inputs: list[Any], types: frozenset[DType], dtype: DType) -> list[Any]:
    changing = [x for x in inputs if _has_type(x, types) and x.dtype != dtype]
    memory.require(2 * dtype.itemsize * sum(x.size for x in changing), f"a node in {dtype.name}")
    return [np.asarray(x, dtype) if _has_type(x, types) else x for x in inputs]
