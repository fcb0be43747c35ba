"""The narrow float types, which the passes that handle them are generic over."""

from onnx_ir import DataType

# Types that stock ONNX Runtime cannot run whole models in, and the integers that can imitate them.
STORAGE = {
    DataType.BFLOAT16: DataType.UINT16,
    DataType.FLOAT8E4M3FN: DataType.UINT8,
    DataType.FLOAT8E5M2: DataType.UINT8,
}
NARROW = frozenset({*STORAGE, DataType.FLOAT16})
WIDE_FLOATS = frozenset({DataType.FLOAT, DataType.DOUBLE})
FLOATS = NARROW | {DataType.FLOAT, DataType.DOUBLE}
# Programs lack these. ONNX only casts, quantizes and moves them.
SMALL_FLOATS = {
    DataType.FLOAT4E2M1: "e2m1",
    DataType.FLOAT8E8M0: "e8m0",
    DataType.FLOAT8E4M3FNUZ: "e4m3fnuz",
    DataType.FLOAT8E5M2FNUZ: "e5m2fnuz",
}

IMITABLE = {
    **dict.fromkeys(("bf16", "bfloat16"), DataType.BFLOAT16),
    **dict.fromkeys(("e4m3", "e4m3fn", "float8e4m3fn"), DataType.FLOAT8E4M3FN),
    **dict.fromkeys(("e5m2", "float8e5m2"), DataType.FLOAT8E5M2),
    **{
        name: dtype for dtype, short in SMALL_FLOATS.items() for name in (short, dtype.name.lower())
    },
}


def wide(dtype: DataType) -> DataType:
    """The type that arithmetic on `dtype` is done in."""
    return DataType.FLOAT if dtype in NARROW else dtype


def is_float8(dtype: DataType) -> bool:
    return STORAGE.get(dtype) == DataType.UINT8
