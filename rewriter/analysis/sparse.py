"""Recognizes products with a constant matrix that are better spelled out term by term."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortweld.rewriter.analysis import indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, made_by, operands
from ortweld.rewriter.analysis.products import Product
from ortweld.rewriter.narrow_types import WIDE_FLOATS

LEAST_LANES = 16
"""An axis this long fills a vector."""
MAX_TERMS = 128
_MAX_INSPECTED = 1 << 22


def matrix_of(facts: Facts, product: Product) -> NDArray[Any] | None:
    """Its depth by its width, if that is a constant in some arrangement."""
    if product.depth * product.width > _MAX_INSPECTED:
        return None
    value, moves = product.matrix, []
    while facts[value].constant is None:
        node = made_by(value, "Transpose", *VIEW_OPS)
        if node is None:
            return None
        moves.append(node)
        value = operands(node)[0]
    tensor = facts[value].constant
    assert tensor is not None
    array = tensor.numpy()
    for node in reversed(moves):
        shape = facts[node.outputs[0]].shape or ()
        sizes = [size for size in shape if isinstance(size, int)]
        if np.prod(sizes) != array.size or len(sizes) != len(shape):
            return None
        array = array.transpose(indexing.permutation(facts, node) or range(array.ndim)).reshape(
            sizes
        )
    return array.T if product.is_transposed else array


def has_few_terms(facts: Facts, product: Product, lines: int) -> bool:
    """Whether a row has enough lines to fill a vector, and the matrix has few terms."""
    is_wide = facts[product.rows].dtype in WIDE_FLOATS
    if lines < LEAST_LANES or not is_wide or product.bias is not None:
        return False
    matrix = matrix_of(facts, product)
    return matrix is not None and int(np.count_nonzero(matrix)) <= MAX_TERMS


def is_spelled_out(facts: Facts, product: Product) -> bool:
    """Whether a kernel computes only its terms."""
    lines = (facts[product.rows].shape or ())[1:-1]
    numbers = [size for size in lines if isinstance(size, int)]
    return len(numbers) == len(lines) and has_few_terms(facts, product, max(numbers, default=1))


def count_terms(facts: Facts, product: Product) -> int:
    """The multiplications that a kernel makes for one line."""
    matrix = matrix_of(facts, product) if is_spelled_out(facts, product) else None
    return product.depth * product.width if matrix is None else int(np.count_nonzero(matrix))
