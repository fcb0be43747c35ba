"""Passing ml_dtypes arrays to and from ONNX Runtime, whose own `run` knows only NumPy's types."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from ortweld.customops.library import import_onnxruntime

if TYPE_CHECKING:
    from onnxruntime import OrtValue

_FOREIGN_TYPES = (
    *(DataType.BFLOAT16, DataType.FLOAT8E4M3FN, DataType.FLOAT8E5M2),
    *(DataType.FLOAT8E4M3FNUZ, DataType.FLOAT8E5M2FNUZ),
)
# By the name that ORT gives the type.
FOREIGN_TYPES = {f"tensor({dtype.name.lower()})": dtype for dtype in _FOREIGN_TYPES}


def bits_of(array: NDArray[Any]) -> NDArray[Any]:
    """The same elements as dense unsigned integers."""
    return np.asarray(array, order="C").view(f"u{array.itemsize}")


def to_ort_value(given: NDArray[Any] | OrtValue) -> OrtValue:
    factory = import_onnxruntime().OrtValue
    if isinstance(given, factory):
        return given
    array = np.asarray(given)
    for dtype in _FOREIGN_TYPES:
        if array.dtype == dtype.numpy():
            return factory.ortvalue_from_numpy_with_onnx_type(bits_of(array), int(dtype))
    return factory.ortvalue_from_numpy(np.asarray(array, order="C"))


def to_array(value: OrtValue) -> NDArray[Any]:
    """A copy of a tensor in host memory."""
    dtype = FOREIGN_TYPES.get(value.data_type())
    if dtype is None:
        return np.array(value.numpy())
    array = np.empty(value.shape(), dtype.numpy())
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
