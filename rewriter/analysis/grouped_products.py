"""Recognizes a product of rows with the matrix that an index chooses for each of them.

MatMul(x[S,1,K], Gather(w[G,K,N], ids[S]))   ->   [S,1,N]
MatMul(Gather(w[G,N,K], ids[S]), x[S,K,1])   ->   [S,N,1]
"""

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands

MATRIX_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)
_INDEX_TYPES = (DataType.INT32, DataType.INT64)
# A smaller matrix is no more than a row, which a row kernel gathers and multiplies as it goes.
_LEAST_WEIGHTS = 128
# With more rows to each copy of a matrix, the copy costs little beside the BLAS's arithmetic.
_MOST_ROWS = 16


@dataclass(frozen=True)
class ChosenMatrices:
    """`table[index]`, perhaps transposed and widened."""

    table: ir.Value
    index: ir.Value
    """It has the elements of `batch`, in any shape."""
    batch: dims.Shape
    is_transposed: bool


@dataclass(frozen=True)
class GroupedProduct:
    node: ir.Node
    rows: ir.Value
    matrices: ChosenMatrices
    has_columns: bool
    """Its rows are single columns, with the matrices on their left."""


def is_large(matrix: dims.Shape) -> bool:
    count = dims.product(matrix)
    return not isinstance(count, int) or count >= _LEAST_WEIGHTS


def as_lookup(facts: Facts, value: ir.Value) -> tuple[ir.Value, ir.Value, dims.Shape] | None:
    """(table, index, the index's shape) for `table[index]`, by an index that each run gives."""
    node = made_by(value, "Gather", "GatherND")
    if node is None:
        return None
    table, index = operands(node)
    rank, fact = facts[table].rank, facts[index]
    if not (rank and fact.shape) or fact.foldable or fact.on_host:
        return None
    if fact.dtype not in _INDEX_TYPES:
        return None
    if node.op_type == "Gather":
        return (table, index, fact.shape) if attribute(node, "axis", 0) in (0, -rank) else None
    picks_rows = not attribute(node, "batch_dims") and fact.shape[-1] == 1
    return (table, index, fact.shape[:-1]) if picks_rows else None


def _before_widening(facts: Facts, value: ir.Value) -> ir.Value:
    cast = made_by(value, "Cast")
    if cast is None or facts[value].dtype != DataType.FLOAT:
        return value
    return operands(cast)[0] if facts[cast.inputs[0]].dtype in MATRIX_TYPES else value


def as_chosen_matrices(facts: Facts, value: ir.Value) -> ChosenMatrices | None:
    value = _before_widening(facts, value)
    order = indexing.permutation(facts, maker := value.producer())
    if maker and order:
        if order != [*range(len(order) - 2), len(order) - 1, len(order) - 2]:
            return None
        value = _before_widening(facts, operands(maker)[0])
    if (lookup := as_lookup(facts, value)) is None:
        return None
    table, index, batch = lookup
    table = _before_widening(facts, table)
    if facts[table].rank != 3 or facts[table].dtype not in MATRIX_TYPES:
        return None
    return ChosenMatrices(table, index, batch, is_transposed=bool(order))


def as_grouped_product(facts: Facts, node: ir.Node) -> GroupedProduct | None:
    """Declines one that is better left as it is."""
    if op_of(node) != "MatMul":
        return None
    left, right = operands(node)
    for rows, chosen in ((left, right), (right, left)):
        matrices = as_chosen_matrices(facts, chosen)
        shape = facts[rows].shape or ()
        if matrices is None or len(shape) < 2:
            continue
        if not is_large((facts[matrices.table].shape or ())[1:]):
            return None
        has_columns = chosen is left
        sharing = shape[-1] if has_columns else shape[-2]
        is_few = isinstance(sharing, int) and 0 < sharing <= (1 if has_columns else _MOST_ROWS)
        require(is_few, "each gathered matrix may serve many rows, which ONNX Runtime does as well")
        return GroupedProduct(node, rows, matrices, has_columns)
    return None


def is_grouped_product(facts: Facts, node: ir.Node) -> bool:
    try:
        return as_grouped_product(facts, node) is not None
    except Declined:
        return False
