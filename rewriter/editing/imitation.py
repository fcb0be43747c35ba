"""Narrow floats as the unsigned integers that hold their bits, and conversions in standard nodes.

The conversions serve the types that programs lack, and the places that no kernel can take. Every
value of these types is a float32, which is how the graph holds it.
"""

import json
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from ortweld.customops.arrays import bits_of, storage_of
from ortweld.customops.schemas import IMITATED_KEY
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.narrow_types import STORAGE


def with_element_type(original: ir.TypeProtocol, dtype: ir.DataType) -> ir.TypeProtocol:
    if isinstance(original, ir.SequenceType | ir.OptionalType):
        return type(original)(with_element_type(original.elem_type, dtype))
    return ir.TensorType(dtype)


def as_bits(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Weights on disk stay there, and those in memory are not copied until they are written."""
    dtype, shape = storage_of(tensor.dtype), ir.Shape(tensor.shape.numpy())
    if isinstance(tensor, ir.ExternalTensor):
        return ir.ExternalTensor(
            tensor.location, tensor.offset, tensor.length, dtype,
            shape=shape, name=tensor.name or "", base_dir=tensor.base_dir,
        )  # fmt: skip

    def read() -> ir.TensorProtocol:
        return ir.Tensor(bits_of(tensor.numpy()).view(dtype.numpy()))

    return ir.LazyTensor(read, dtype, shape, name=tensor.name)


def record_signature(model: ir.Model, types: Mapping[str | None, str]) -> None:
    """Notes the real types of imitated inputs and outputs, for the session that converts them."""
    earlier = json.loads(model.metadata_props.get(IMITATED_KEY, "{}"))
    model.metadata_props[IMITATED_KEY] = json.dumps(earlier | types)


class Converter:
    """Adds its nodes before the anchor."""

    def __init__(self, editor: Editor, anchor: ir.Node, dtype: DataType) -> None:
        self._editor, self._anchor, self._dtype = editor, anchor, dtype
        self._info = ml_dtypes.finfo(dtype.numpy())  # type: ignore[no-untyped-call]
        self._unsigned = DataType.UINT16 if dtype.bitwidth == 16 else DataType.UINT8
        # Float32 is enough for a type of short range, if `rounded` comes before `encoded`.
        needs_double = dtype in STORAGE or dtype == DataType.FLOAT8E8M0
        self._wide = DataType.DOUBLE if needs_double else DataType.FLOAT

    def _add(self, op_type: str, *inputs: ir.Value | float, **attributes: Any) -> ir.Value:
        values = (
            x if isinstance(x, ir.Value) else self._editor.scalar(x, self._wide) for x in inputs
        )
        return self._editor.add(self._anchor, op_type, *values, **attributes)

    def _cast(self, x: ir.Value, dtype: DataType) -> ir.Value:
        return self._editor.cast(self._anchor, x, dtype)

    def _replaced(
        self, x: ir.Value, test: str, bound: ir.Value | float, by: ir.Value | float
    ) -> ir.Value:
        return self._add("Where", self._add(test, x, bound), by, x)

    def _nearest(self, x: ir.Value) -> ir.Value:
        """With the type's number of mantissa bits and any exponent: Veltkamp's splitting."""
        spare = np.finfo(self._wide.numpy()).nmant - self._info.nmant
        scaled = self._add("Mul", x, 2.0**spare + 1)
        return self._add("Sub", scaled, self._add("Sub", scaled, x))

    def _is_negative(self, x: ir.Value) -> ir.Value:
        """Also -0.0."""
        return self._add("Less", self._add("Add", self._add("Reciprocal", x), x), 0)

    def rounded(self, x: ir.Value, saturate: bool, round_mode: str) -> ir.Value:
        """What ONNX's Cast gives, for a type that programs lack."""
        add, info, x = self._add, self._info, self._cast(x, self._wide)
        largest, is_float4 = float(info.max), self._dtype == DataType.FLOAT4E2M1
        beyond = largest if saturate or is_float4 else np.nan
        size = self._replaced(add("Abs", x), "Greater", 4 * largest, 4 * largest)
        near = self._nearest(size)
        if self._dtype == DataType.FLOAT8E8M0:
            power = add("Where", add("Greater", near, size), add("Mul", near, 0.5), near)
            if round_mode != "down":
                test, share = ("Greater", 1) if round_mode == "up" else ("GreaterOrEqual", 1.5)
                goes_up = add(test, size, add("Mul", power, share))
                power = add("Where", goes_up, add("Mul", power, 2), power)
            least = float(info.tiny)
            power = add("Where", add("Less", size, least), least if saturate else np.nan, power)
            power = add("Where", add("Greater", size, largest), beyond, power)
            return self._cast(power, DataType.FLOAT)
        # Adding this rounds to the spacing of the subnormals.
        shift = float(info.smallest_subnormal) * 2.0**23
        small = add("Sub", add("Add", size, shift), shift)
        size = add("Where", add("Less", size, float(info.tiny)), small, near)
        size = self._replaced(size, "Greater", largest, beyond)
        if not is_float4:  # the others have no -0.0
            return add("Where", add("Less", x, 0), add("Sub", 0, size), size)
        size = add("Where", add("IsNaN", x), largest, size)
        return add("Mul", size, add("Where", self._is_negative(x), -1, 1))

    def _code_of(self, number: float) -> float:
        return float(bits_of(np.array([number], self._dtype.numpy()))[0])

    def encoded(self, x: ir.Value, saturate: bool = False) -> ir.Value:
        """The bits of float32 values, rounded to the nearest even.

        A float's bits count the representable values from 0 up to it. Each binade has 2^mantissa
        of them, and the subnormals are spaced like the first.
        """
        add, x = self._add, self._cast(x, self._wide)
        least, largest = float(self._info.tiny), float(self._info.max)
        per_binade = 2.0**self._info.nmant
        size = add("Div", add("Min", add("Abs", x), 2 * largest), least)
        octaves = add("Mul", add("Log", add("Max", size, 1)), 1 / np.log(2))
        if self._dtype == DataType.FLOAT8E8M0:  # it has only an exponent, and `x` is `rounded`
            code = add("Round", octaves)
        else:
            # This can miss by one only at a power of two, where both binades give one count.
            binade = add("Floor", octaves)
            steps = add("Round", add("Mul", add("Div", size, add("Pow", 2, binade)), per_binade))
            code = add("Add", add("Mul", binade, per_binade), steps)
            # The code after the largest number's is infinity, or NaN in a type that has none.
            code = add("Min", code, self._code_of(largest) + (0 if saturate else 1))
            sign = add("Where", self._is_negative(x), 2.0 ** (self._dtype.bitwidth - 1), 0)
            code = add("Add", code, sign)
        code = add("Where", add("IsNaN", x), self._code_of(np.nan), code)
        return self._cast(self._cast(code, self._unsigned), storage_of(self._dtype))

    def decoded(self, bits: ir.Value) -> ir.Value:
        """The float32 values, from a table of them all."""
        codes = np.arange(2**self._dtype.bitwidth, dtype=self._unsigned.numpy())
        table = self._editor.constant(codes.view(self._dtype.numpy()).astype(np.float32))
        return self._add("Gather", table, self._cast(bits, DataType.INT32))
