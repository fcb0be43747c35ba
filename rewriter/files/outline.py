"""Reads the outermost fields of a serialized model, without the copy that parsing makes."""

import mmap
from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

Buffer = bytes | mmap.mmap
_VARINT, _LENGTH_PREFIXED = 0, 2
_MAX_FIELDS = 100_000


def metadata_keys(data: Buffer) -> set[str]:
    """Empty if this is not a model."""
    try:
        return {
            onnx.StringStringEntryProto.FromString(data[start:end]).key
            for number, start, end in _fields(data)
            if number == onnx.ModelProto.METADATA_PROPS_FIELD_NUMBER
        }
    except DecodeError:
        return set()


def _fields(data: Buffer) -> Iterator[tuple[int, int, int]]:
    """The number and extent of each field, up to the first that no ModelProto has."""
    position = 0
    for _ in range(_MAX_FIELDS):
        if position >= len(data):
            return
        tag, start = _varint(data, position)
        number, kind = divmod(tag, 8)
        known = number in onnx.ModelProto.DESCRIPTOR.fields_by_number
        if not known or kind not in (_VARINT, _LENGTH_PREFIXED):
            return
        value, position = _varint(data, start)
        if kind == _LENGTH_PREFIXED:
            start, position = position, position + value
        yield number, start, position


def _varint(data: Buffer, start: int) -> tuple[int, int]:
    value = 0
    for k, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * k
        if byte < 0x80:
            return value, start + k + 1
    return 0, start + 10
