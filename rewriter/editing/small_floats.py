"""Rounding to, encoding and decoding the float types that programs lack, in standard nodes.

Every value of these types is a float32, which is how the graph holds it.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from ortweld.customops.arrays import storage_of
from ortweld.rewriter.editing.editor import Editor


class Converter:
    """Adds its nodes before the anchor."""

    def __init__(self, editor: Editor, anchor: ir.Node, dtype: DataType) -> None:
        self._editor, self._anchor, self._dtype = editor, anchor, dtype
        self._info = ml_dtypes.finfo(dtype.numpy())  # type: ignore[no-untyped-call]
        # The smallest power of two is subnormal in float32, and the largest is near overflow.
        self._wide = DataType.DOUBLE if dtype == DataType.FLOAT8E8M0 else DataType.FLOAT

    def _add(self, op_type: str, *inputs: ir.Value | float, **attributes: Any) -> ir.Value:
        values = (
            x if isinstance(x, ir.Value) else self._editor.constant(np.array(x, self._wide.numpy()))
            for x in inputs
        )
        return self._editor.add(self._anchor, op_type, *values, **attributes)

    def _cast(self, x: ir.Value, dtype: DataType) -> ir.Value:
        return x if self._editor.facts[x].dtype == dtype else self._add("Cast", x, to=dtype)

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
        """What ONNX's Cast to the type gives."""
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
            return self._cast(
                add("Where", add("Greater", size, largest), beyond, power), DataType.FLOAT
            )
        # Adding this rounds to the spacing of the subnormals.
        shift = float(info.smallest_subnormal) * 2.0**23
        small = add("Sub", add("Add", size, shift), shift)
        size = add("Where", add("Less", size, float(info.tiny)), small, near)
        size = self._replaced(size, "Greater", largest, beyond)
        if not is_float4:  # the others have no -0.0
            return add("Where", add("Less", x, 0), add("Sub", 0, size), size)
        size = add("Where", add("IsNaN", x), largest, size)
        return add("Mul", size, add("Where", self._is_negative(x), -1, 1))

    def encoded(self, x: ir.Value) -> ir.Value:
        """The bits of a value that the type holds exactly."""
        add, info, x = self._add, self._info, self._cast(x, self._wide)
        size, least = add("Abs", x), float(info.tiny)
        normal = self._replaced(size, "Less", least, least)
        # No mantissa comes within this margin of the next power of two.
        octaves = add("Mul", add("Log", add("Div", normal, least)), 1 / np.log(2))
        code = add("Floor", add("Add", octaves, 0.01))
        sign = 2.0 ** (self._dtype.bitwidth - 1)
        if self._dtype != DataType.FLOAT8E8M0:
            mantissa = add("Div", size, add("Mul", add("Pow", 2, code), least))
            code = add("Round", add("Mul", add("Add", code, mantissa), 2.0**info.nmant))
            code = add("Add", code, add("Where", self._is_negative(x), sign, 0))
        code = add(
            "Where", add("IsNaN", x), 255 if self._dtype == DataType.FLOAT8E8M0 else sign, code
        )
        return self._cast(self._cast(code, DataType.UINT8), storage_of(self._dtype))

    def decoded(self, bits: ir.Value) -> ir.Value:
        codes = np.arange(2**self._dtype.bitwidth, dtype=np.uint8)
        table = self._editor.constant(codes.view(self._dtype.numpy()).astype(np.float32))
        return self._add("Gather", table, self._cast(bits, DataType.INT32))
