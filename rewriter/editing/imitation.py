"""Types and tensors as the unsigned integers that hold the same bits."""

from __future__ import annotations

import onnx_ir as ir

from ortweld.customops.arrays import bits_of, storage_of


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
