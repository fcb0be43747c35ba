"""Passing ml_dtypes arrays to and from ONNX Runtime, whose own `run` knows only NumPy's types."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx_ir import DataType

from ortweld import _native
from ortweld.customops.library import PROVIDERS, import_onnxruntime

if TYPE_CHECKING:
    from onnxruntime import OrtValue

_FOREIGN_TYPES = (
    *(DataType.BFLOAT16, DataType.FLOAT8E4M3FN, DataType.FLOAT8E5M2),
    *(DataType.FLOAT8E4M3FNUZ, DataType.FLOAT8E5M2FNUZ, DataType.FLOAT8E8M0),
    *(DataType.FLOAT4E2M1, DataType.UINT4),
)
# By the name that ORT gives the type.
FOREIGN_TYPES = {f"tensor({dtype.name.lower()})": dtype for dtype in _FOREIGN_TYPES}
NUMPY_TYPES = {dtype: np.dtype(dtype.numpy()) for dtype in _FOREIGN_TYPES}
_BY_NUMPY_TYPE = {kind: dtype for dtype, kind in NUMPY_TYPES.items()}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_PACKED = {dtype for dtype in _FOREIGN_TYPES if dtype.bitwidth < 8}


@functools.cache
def value_class() -> type[OrtValue]:
    """ONNX Runtime is imported late, and a decoder would pay for that with each of its arrays."""
    found: type[OrtValue] = import_onnxruntime().OrtValue
    return found


def foreign_type(dtype: Any) -> DataType | None:
    return _BY_NUMPY_TYPE.get(np.dtype(dtype))


def storage_of(dtype: DataType) -> DataType:
    """The unsigned integer of its width."""
    return DataType[f"UINT{dtype.bitwidth}"]


def bits_of(array: NDArray[Any]) -> NDArray[Any]:
    """The same elements as dense unsigned integers."""
    return np.asarray(array, order="C").view(_UNSIGNED[array.itemsize])


def to_ort_value(given: NDArray[Any] | OrtValue) -> OrtValue:
    factory = value_class()
    if isinstance(given, factory):
        return given
    array = np.asarray(given, order="C")
    if array.dtype.kind in "OSU":
        texts = onnx.numpy_helper.from_array(array.astype(object))
        return _made_by(onnx.helper.make_node("Constant", [], ["made"], value=texts), {})
    dtype = foreign_type(array.dtype)
    return factory.ortvalue_from_numpy(array) if dtype is None else to_foreign_value(array, dtype)


def to_foreign_value(array: NDArray[Any], dtype: DataType) -> OrtValue:
    factory = value_class()
    if dtype not in _PACKED:
        return factory.ortvalue_from_numpy_with_onnx_type(bits_of(array), int(dtype))
    halves = np.append(bits_of(array).ravel() & 15, np.zeros(array.size % 2, np.uint8))
    packed = halves[::2] | halves[1::2] << 4
    value = factory.ortvalue_from_shape_and_type(array.shape, int(dtype))
    ctypes.memmove(value.data_ptr(), packed.ctypes.data, packed.nbytes)
    return value


def to_sequence(items: Sequence[NDArray[Any]], dtype: DataType) -> OrtValue:
    if not items:
        return _made_by(onnx.helper.make_node("SequenceEmpty", [], ["made"], dtype=int(dtype)), {})
    feed = {f"item{k}": to_ort_value(item) for k, item in enumerate(items)}
    return _made_by(onnx.helper.make_node("SequenceConstruct", [*feed], ["made"]), feed, dtype)


def _made_by(node: onnx.NodeProto, feed: dict[str, OrtValue], dtype: int = 0) -> OrtValue:
    """ONNX Runtime makes an OrtValue of strings, or a sequence, only as the result of a run."""
    helper = onnx.helper
    inputs = [helper.make_tensor_value_info(name, dtype, None) for name in feed]
    graph = helper.make_graph(
        [node], "value", inputs, [helper.make_empty_tensor_value_info("made")]
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    session = runtime.InferenceSession(model.SerializeToString(), options, [PROVIDERS["cpu"]])
    return session.run_with_ort_values(None, feed)[0]


def byte_count(dtype: DataType, shape: Sequence[int]) -> int:
    return (math.prod(shape) * dtype.bitwidth + 7) // 8


def from_bytes(data: NDArray[np.uint8], dtype: DataType, shape: Sequence[int]) -> NDArray[Any]:
    if dtype.bitwidth < 8:
        data = np.stack([data & 15, data >> 4], -1).ravel()[: math.prod(shape)]
    return data.view(dtype.numpy()).reshape(shape)


def to_array(value: OrtValue) -> NDArray[Any]:
    """A copy of a tensor in host memory."""
    dtype = FOREIGN_TYPES.get(value.data_type())
    return np.array(value.numpy() if dtype is None else view_of(value, dtype))


def view_of(value: OrtValue, dtype: DataType) -> NDArray[Any]:
    """A tensor of a foreign type in host memory. Only a packed type's is copied."""
    address, shape = value.data_ptr(), value.shape()
    if dtype not in _PACKED:
        return _native.array_at(address, shape, NUMPY_TYPES[dtype], value)
    data = _native.array_at(address, [byte_count(dtype, shape)], _UNSIGNED[1], value)
    return from_bytes(data, dtype, shape)
