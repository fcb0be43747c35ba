"""Spells a grouped product in a program, and in its definition."""

import onnx_ir as ir

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.grouped_products import GroupedProduct
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.lowering.elementwise import Lowering


def lower_grouped(lowering: Lowering, product: GroupedProduct) -> int:
    """Its result in float32."""
    program, facts, matrices = lowering.program, lowering.facts, product.matrices

    def given(value: ir.Value) -> int:
        return program.input_for(value, facts[value].dtype, facts[value].shape)

    def turned(number: int, shape: dims.Shape) -> int:
        """Between rows and columns, one of the last two sizes being 1."""
        return program.reshaped(program.claimed(number, shape), (*shape[:-2], shape[-1], shape[-2]))

    # The bf16 instructions need rounded factors, with `fast_math` too.
    is_bf16 = facts[product.rows].dtype == ir.DataType.BFLOAT16
    rows = lowering.stored(product.rows) if is_bf16 else lowering.lower(product.rows)
    if product.has_columns:
        rows = turned(rows, facts[product.rows].shape or ())
    table = given(matrices.table)
    if matrices.is_transposed != product.has_columns:
        table = program.transpose(table, [0, 2, 1])
    index = program.reshaped(given(matrices.index), (*matrices.batch, 1))
    result = program.grouped_dot(rows, table, index)
    if not product.has_columns:
        return result
    *batch, width, _ = facts[product.node.outputs[0]].shape or ()
    return turned(result, (*batch, 1, width))


def define_grouped(
    editor: Editor, anchor: ir.Node, product: GroupedProduct, rows: ir.Value
) -> ir.Value:
    facts, matrices = editor.facts, product.matrices
    is_flat = facts[matrices.index].rank == len(matrices.batch)
    chosen = editor.add(anchor, "Gather" if is_flat else "GatherND", matrices.table, matrices.index)
    chosen = editor.cast(anchor, chosen, facts[product.rows].dtype)
    if matrices.is_transposed:
        last = len(matrices.batch) + 1
        chosen = editor.add(anchor, "Transpose", chosen, perm=[*range(last - 1), last, last - 1])
    return editor.add(
        anchor, "MatMul", *((chosen, rows) if product.has_columns else (rows, chosen))
    )
