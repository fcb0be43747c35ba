"""Recognizes a product of rows with one matrix: a Gemm, or a MatMul along the last axis."""

from dataclasses import dataclass

import onnx_ir as ir

from ortweld import _native
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands, optional_input

_KERNEL_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
MAX_WIDTH = 256
"""Of the rows around a product in a kernel. On CUDA they lie in the registers of four lanes."""
THIN = 32
"""A product this shallow costs less than loading its result."""


@dataclass(frozen=True)
class Product:
    node: ir.Node
    rows: ir.Value
    matrix: ir.Value
    is_transposed: bool
    bias: ir.Value | None
    depth: int
    width: int

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def is_thin(self) -> bool:
        return self.depth <= THIN


def as_product(facts: Facts, node: ir.Node | None) -> Product | None:
    if node is None or op_of(node) not in ("Gemm", "MatMul") or is_quantized(node):
        return None
    (rows, matrix, *_), bias = operands(node), optional_input(node, 2)
    scales = attribute(node, "alpha", 1), attribute(node, "beta", 1)
    if scales != (1, 1) or attribute(node, "transA") or not facts[rows].dtype.is_floating_point():
        return None
    is_transposed, shape = bool(attribute(node, "transB")), facts[rows].shape or ()
    sizes = [size for size in facts[matrix].shape or () if isinstance(size, int) and size > 0]
    if not len(sizes) == facts[matrix].rank == 2 <= len(shape):
        return None
    depth, width = sizes[::-1] if is_transposed else sizes
    is_per_column = bias is None or facts[bias].shape in ((), (1,), (width,), (1, width))
    if shape[-1] != depth or not is_per_column or facts[node.outputs[0]].rank != len(shape):
        return None
    return Product(node, rows, matrix, is_transposed, bias, depth, width)


def is_quantized(node: ir.Node) -> bool:
    """ONNX Runtime makes such a node an integer kernel, as long as it finds it whole."""
    return any(made_by(value, "DequantizeLinear") for value in operands(node))


def fits_kernel(facts: Facts, product: Product, any_width: bool = False) -> bool:
    """Whether a row kernel can hold it. A wider one is better off in the BLAS."""
    return (
        facts[product.rows].dtype in _KERNEL_TYPES
        and (any_width or product.width <= MAX_WIDTH)
        and product.depth <= 2 * MAX_WIDTH
        and product.depth * product.width <= _native.MAX_MATRIX_SIZE
    )
