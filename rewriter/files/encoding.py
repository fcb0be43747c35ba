"""Finds text in a model that is not UTF-8, which protobuf reads as bytes and then cannot write."""

import functools
from typing import Any

import onnx
from google.protobuf import (  # type: ignore[import-untyped, unused-ignore]
    descriptor_pb2,
    descriptor_pool,
    message_factory,
)
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from ortweld.errors import ModelError
from ortweld.rewriter.files import protos


def not_utf8(label: str) -> ModelError:
    return ModelError(
        f"{label} holds a name, doc string or other text that is not UTF-8, which ONNX requires: "
        "export it again with that encoding"
    )


def parses_strictly(data: bytes) -> bool:
    """For bytes that parse as a model, whether all its text is UTF-8."""
    try:
        _strict_model_class().FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return False
    return True


def require_utf8(model: onnx.ModelProto, label: str) -> None:
    """The check needs the model serialized, which its weights could take past protobuf's limit."""
    outline = onnx.ModelProto()
    outline.CopyFrom(model)
    for tensor in protos.tensors(outline):
        protos.clear_data(tensor)
    if not parses_strictly(outline.SerializeToString()):
        raise not_utf8(label)


@functools.cache
def _strict_model_class() -> Any:
    """ONNX's schema is proto2. As proto3, protobuf's own parser checks every string."""
    schema = descriptor_pb2.FileDescriptorProto()
    onnx.ModelProto.DESCRIPTOR.file.CopyToProto(schema)
    schema.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))
