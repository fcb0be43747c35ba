"""What is proven about one value."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.dims import Dim, Shape

MAX_CONTENTS = 32
_TRACKED_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


@dataclass(frozen=True, slots=True)
class Fact:
    dtype: ir.DataType = ir.DataType.UNDEFINED
    shape: Shape | None = None
    contents: Shape | None = None
    """The elements of a short integer vector or scalar."""
    constant: ir.TensorProtocol | None = None
    foldable: bool = False
    """It depends on constants alone, so ONNX Runtime computes it at load."""
    on_host: bool = False
    """It is shape arithmetic, which ONNX Runtime keeps on the CPU."""
    item_type: ir.DataType = ir.DataType.UNDEFINED
    """It is no tensor, but a sequence of tensors of this type."""
    loose_shape: Shape | None = None
    """In place of `shape`: it has this one, or this one after a 1. ONNX Runtime does not check an
    input that is declared as a scalar, and callers often pass a vector of one element."""

    @staticmethod
    def of_tensor(tensor: ir.TensorProtocol) -> Fact:
        shape = tuple(tensor.shape.numpy())
        contents = None
        if tensor.dtype in _TRACKED_TYPES and len(shape) <= 1 and tensor.size <= MAX_CONTENTS:
            contents = tuple(int(element) for element in tensor.numpy().flat)
        return Fact(tensor.dtype, shape, contents, tensor, foldable=True)

    @property
    def type_only(self) -> Fact:
        return Fact(self.dtype, item_type=self.item_type)

    @property
    def type_and_shape(self) -> Fact:
        return Fact(self.dtype, self.shape, item_type=self.item_type, loose_shape=self.loose_shape)

    def typed_like(self, other: Fact) -> Fact:
        """With the other's type, if this fact has none."""
        if self.dtype or self.item_type:
            return self
        return replace(self, dtype=other.dtype, item_type=other.item_type)

    def or_else(self, other: Fact) -> Fact:
        """What holds of a value that is one of the two."""
        a, b, typed = self.nominal_shape, other.nominal_shape, self.type_only.typed_like(other)
        if a is None or b is None or len(a) != len(b):
            return typed
        shape = tuple(dims.either(x, y) for x, y in zip(a, b, strict=True))
        if self.shape is None or other.shape is None:
            return replace(typed, loose_shape=shape)
        return replace(typed, shape=shape)

    @property
    def nominal_shape(self) -> Shape | None:
        """Its shape if scalars are passed as scalars. The number of elements is the same anyway."""
        return self.loose_shape if self.shape is None else self.shape

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def is_single(self) -> bool:
        """Whether it has exactly one element."""
        shape = self.nominal_shape
        return shape is not None and all(dim == 1 for dim in shape)

    @property
    def short_length(self) -> int | None:
        """The number of elements, if it is a scalar or a vector of a few."""
        shape = self.nominal_shape
        if shape is None or len(shape) > 1:
            return None
        length: Dim = shape[0] if shape else 1
        return length if isinstance(length, int) and 0 <= length <= MAX_CONTENTS else None

    @property
    def is_short(self) -> bool:
        return self.short_length is not None

    @property
    def integers(self) -> list[int] | None:
        """The contents, if all are known numbers."""
        if self.contents is None:
            return None
        numbers = [dim for dim in self.contents if isinstance(dim, int)]
        return numbers if len(numbers) == len(self.contents) else None

    @property
    def truth(self) -> bool | None:
        """A condition's one element, if it is known."""
        numbers = self.integers
        return bool(numbers[0]) if numbers is not None and len(numbers) == 1 else None

    @property
    def scalar(self) -> NDArray[Any] | None:
        """A constant's one element, at rank 0."""
        if self.constant is None or not self.is_single or self.dtype == ir.DataType.STRING:
            return None
        return np.asarray(self.constant.numpy()).reshape(())


NOTHING = Fact()
