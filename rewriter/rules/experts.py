"""Other spellings of a grouped product become the one that the fuser takes.

MatMul(x, Reshape(Gather(w[G,B,K,N], ids), [-1,K,N]))   ->   MatMul(x, Gather(w[G*B,K,N], blocks))
MatMul(x, Reshape(Gather(w[G,K*N], ids), [-1,K,N]))     ->   MatMul(x, Gather(w[G,K,N], ids))
Einsum<"ti,taoi->tao">(x, Gather(w, ids))               ->   MatMul(x[T,1,1,I], Transpose(Gather))
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import contractions, dims
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import is_read_once, op_of, operands
from ortweld.rewriter.analysis.grouped_products import (
    MATRIX_TYPES,
    as_chosen_matrices,
    as_lookup,
    is_large,
)
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.transposes import transposed
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.rules.rule import Finding, each

_MOST_BLOCKS = 1 << 20


def _gives_factors(facts: Facts, reshape: ir.Node) -> bool:
    """Whether only this Reshape reads its operand, for a product that a kernel could make."""
    is_multiplied = any(op_of(reader) == "MatMul" for reader in reshape.successors())
    is_taken = facts[reshape.outputs[0]].dtype in MATRIX_TYPES
    return is_multiplied and is_taken and is_read_once(operands(reshape)[0])


def _blocks(editor: Editor, node: ir.Node) -> Finding | None:
    """PyG's block-diagonal weights have several matrices for each edge type."""
    facts, gathered = editor.facts, operands(node)[0]
    lookup = as_lookup(facts, gathered)
    if lookup is None or not _gives_factors(facts, node):
        return None
    table, index, batch = lookup
    result = facts[node.outputs[0]]
    match facts[table].shape:
        case (int(groups), int(blocks), int(depth), int(width)) if (
            0 < groups * blocks <= _MOST_BLOCKS
        ):
            is_flattened = result.shape == (dims.product((*batch, blocks)), depth, width)
        case _:
            return None
    if not (is_flattened and is_large((depth, width))):
        return None
    require_weldable(editor, node)

    def rewrite() -> None:
        add = partial(editor.add, node)
        # Arithmetic on a bad index could overflow into a good one. A lookup fails, or on CUDA gives
        # a 0, which the offset then turns into a bad index.
        offset = groups * blocks + 1
        numbers = editor.constant(offset + np.arange(groups * blocks).reshape(groups, blocks))
        chosen = add("GatherND" if facts[index].rank != len(batch) else "Gather", numbers, index)
        chosen = add("Sub", add("Reshape", chosen, [-1]), editor.scalar(offset))
        matrices = add("Reshape", table, [groups * blocks, depth, width])
        editor.replace_node(node, add("Gather", matrices, chosen))

    return Finding(node, "chooses each block of its matrices", rewrite)


def _flat_matrices(editor: Editor, node: ir.Node) -> Finding | None:
    """An Embedding keeps each matrix as one row."""
    facts, gathered = editor.facts, operands(node)[0]
    lookup = as_lookup(facts, gathered)
    if lookup is None or not _gives_factors(facts, node):
        return None
    table, index, batch = lookup
    result = facts[node.outputs[0]]
    match facts[table].shape, result.shape:
        case (int(groups), int(size)), (*leading, int(depth), int(width)):
            is_unflattened = tuple(leading) == batch and depth * width == size and groups > 0
        case _:
            return None
    if not (is_unflattened and is_large((depth, width))):
        return None
    require_weldable(editor, node)

    def rewrite() -> None:
        matrices = editor.add(node, "Reshape", table, [groups, depth, width])
        editor.replace_node(node, editor.add(node, op_of(gathered.producer()), matrices, index))

    return Finding(node, "chooses its matrices in their own shape", rewrite)


def _einsum(editor: Editor, node: ir.Node) -> Finding | None:
    facts, given = editor.facts, operands(node)
    sides = [k for k, value in enumerate(given) if as_chosen_matrices(facts, value)]
    if len(given) != 2 or len(sides) != 1:
        return None
    side = sides[0]
    terms, output, shapes = contractions.read(facts, node)
    if not is_large(shapes[side][-2:]):
        return None
    (*batch, first, second), own = terms[side], terms[1 - side]
    is_transposed = own[-1:] == (second,)
    summed, kept = (second, first) if is_transposed else (first, second)
    has_rows = own == (*(label for label in batch if label in own), summed)
    fits = has_rows and shapes[1 - side][-1] == shapes[side][-1 if is_transposed else -2]
    require(fits and output == (*batch, kept), "it is no product of rows with their own matrices")
    require_weldable(editor, node)

    def rewrite() -> None:
        last = len(batch) + 1
        missing = [k for k, label in enumerate(batch) if label not in own]
        rows = editor.add_on_axes(node, "Unsqueeze", given[1 - side], [*missing, last - 1])
        matrices = given[side]
        if is_transposed:
            matrices = transposed(editor, node, matrices, [*range(last - 1), last, last - 1])
        product = editor.add(node, "MatMul", rows, matrices)
        editor.replace_node(node, editor.add_on_axes(node, "Squeeze", product, [last - 1]))

    return Finding(node, "multiplies rows by the matrices that an index chooses", rewrite)


blocks = each("Reshape", match=_blocks)
flat_matrices = each("Reshape", match=_flat_matrices)
einsums = each("Einsum", match=_einsum)
