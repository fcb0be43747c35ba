"""A product moves past the sum of its rows, and sums share an output. All stays standard ONNX.

ScatterElements<add>(zeros, i, m W + b)   ->   ScatterElements<add>(zeros, i, m) W + count b
ReduceMean(m W + b)                       ->   ReduceMean(m) W + b
Scatter(x, i, m) + Scatter(zeros, j, n)   ->   Scatter(Scatter(x, i, m), j, n)

`m` must be a hidden layer's. The sum of raw inputs would lose the digits that `W` and `b` keep.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import conditioning, dims, graphs, indexing, rowwise
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, operands, optional_input
from ortweld.rewriter.analysis.products import Product, as_product, fits_kernel
from ortweld.rewriter.analysis.row_scatters import SCATTER_OPS, Reach, RowScatter, as_row_scatter
from ortweld.rewriter.editing import spreading, weights
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.index_factors import factors, require_factors
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.narrow_types import FLOATS, NARROW
from ortweld.rewriter.rules.rule import Finding, each

_REASON = "the product before it moved after the sum"


def _summed_product(editor: Editor, value: ir.Value) -> Product | None:
    """A product, with the bias that is added after it, which only the sum reads."""
    facts, bias = editor.facts, None
    if add := made_by(value, "Add"):
        product, bias = sorted(operands(add), key=lambda x: facts[x].foldable)
        if not (graphs.is_read_once(value) and facts[bias].foldable):
            return None
        value = product
    found = as_product(facts, value.producer())
    if found is None or not graphs.is_read_once(value) or found.depth > 2 * found.width:
        return None
    if facts[value].dtype in NARROW and not editor.options.fast_math:
        return None  # the sum would be rounded where it was not
    if bias is None:
        return found
    is_plain = found.bias is None and facts[bias].shape == (found.width,)
    return replace(found, bias=bias) if is_plain else None


def _require_accuracy(editor: Editor, product: Product) -> None:
    constants = list(filter(None, (product.matrix, product.bias)))
    require(
        not any(conditioning.is_mask(editor.facts, each) for each in constants),
        "its product's weights are not finite, which would reach the rows that get no update",
    )
    if editor.options.fast_math:
        return
    require(
        conditioning.is_hidden(editor.facts, product.rows),
        "summing raw inputs before their product can lose accuracy, so it needs fast math",
    )
    require(
        all(conditioning.is_modest(editor.facts, each) for each in constants),
        "its product's weights may centre or mask the rows, so summing first needs fast math",
    )


def _match_scatter(editor: Editor, node: ir.Node) -> Finding | None:
    facts, scatter = editor.facts, as_row_scatter(editor.facts, node.outputs[0])
    if scatter is None or scatter.reduction != "add" or scatter.reach is Reach.OTHER_SIZE:
        return None
    product = _summed_product(editor, scatter.updates)
    if product is None or len(scatter.shape) != 2:
        return None
    counts = scatter.positions, scatter.shape[0]
    # A kernel does a narrow product on the way, at no risk of there being few edges.
    if editor.options.runs("fuse") and fits_kernel(facts, product):
        gains = not editor.target.is_device and editor.sizes.surely_outnumbers(*counts)
    else:
        gains = editor.sizes.outnumbers(*counts)
    sizes = SizeBuilder(editor, node, node.outputs)
    if not (gains and sizes.can_build(scatter.shape)):
        return None
    _require_accuracy(editor, product)
    chooses = editor.sizes.surely_outnumbers(*counts) is None
    if chooses:
        require_factors(editor, node, scatter.shape[0])
    return Finding(node, _REASON, partial(_sum_first, editor, scatter, product, sizes, chooses))


def _sum_first(
    editor: Editor, scatter: RowScatter, product: Product, sizes: SizeBuilder, chooses: bool
) -> None:
    """If it `chooses`, each run sums first only where that leaves fewer rows."""
    facts, node = editor.facts, scatter.node
    dtype, index = facts[product.rows].dtype, editor.value(scatter.index)
    length = editor.add(node, "Gather", editor.add(node, "Shape", product.rows), [0])
    pick, rows, height = None, scatter.shape[0], sizes.vector(scatter.shape[:1])
    if chooses:
        if scatter.reach is Reach.UPDATES:
            index = editor.add(node, "Expand", editor.add(node, "Reshape", index, [-1]), length)
        pick, index, rows, height = factors(editor, node, index, scatter.positions, rows)

    def total(updates: ir.Value, width: int) -> ir.Value:
        shape = editor.add(node, "Concat", height, [width], axis=0)
        zeros = spreading.filled(editor, node, 0, dtype, shape)
        facts[zeros] = replace(facts[zeros], shape=(rows, width))
        result = spreading.scattered(editor, node, scatter, zeros, index, updates)
        facts[result] = replace(facts[result], shape=(rows, width))
        return result

    summed = total(product.rows, product.depth)
    result = weights.multiply(editor, node, summed, product.matrix, product.is_transposed)
    if product.bias is not None:
        ones = spreading.filled(
            editor, node, 1, dtype, editor.add(node, "Concat", length, [1], axis=0)
        )
        result = editor.add(
            node, "Add", result, editor.add(node, "Mul", total(ones, 1), product.bias)
        )
    if pick is not None:
        result = spreading.scattered(editor, node, scatter, scatter.data, pick, result)
    elif not indexing.is_filled_with(facts, scatter.data, 0):
        result = editor.add(node, "Add", scatter.data, result)
    editor.replace(node.outputs, [result])


def _match_addition(editor: Editor, node: ir.Node) -> Finding | None:
    """With many updates to a row, the Add is nothing beside them, and one kernel can make both."""
    facts = editor.facts
    scatters = [as_row_scatter(facts, value) for value in operands(node)]
    for first, second in (scatters, scatters[::-1]):
        if not (first and second and first.reduction == second.reduction == "add"):
            return None
        is_private = graphs.is_read_once(second.node.outputs[0]) and first.node is not second.node
        is_from_zero = indexing.is_filled_with(facts, second.data, 0)
        if not (is_private and is_from_zero and first.shape == second.shape):
            continue
        if editor.sizes.outnumbers(second.positions, second.shape[0]):
            continue
        if facts[second.updates].dtype in NARROW or facts[node.outputs[0]].foldable:
            return None
        are_hidden = all(conditioning.is_hidden(facts, x.updates) for x in (first, second))
        is_even = are_hidden and _is_sum_from_zero(facts, first)
        require(
            is_even or editor.options.fast_math or facts[second.updates].dtype not in FLOATS,
            "its small updates may be lost beside large ones, so one output needs fast math",
        )
        return Finding(
            node, "its scatters share one output", partial(_chain, editor, node, first, second)
        )
    return None


def _is_sum_from_zero(facts: Facts, scatter: RowScatter) -> bool:
    while (earlier := as_row_scatter(facts, scatter.data)) and earlier.reduction == "add":
        if not conditioning.is_hidden(facts, earlier.updates):
            return False
        scatter = earlier
    return indexing.is_filled_with(facts, scatter.data, 0)


def _chain(editor: Editor, node: ir.Node, first: RowScatter, second: RowScatter) -> None:
    inputs = [first.node.outputs[0], *operands(second.node)[1:]]
    editor.replace_node(
        node, editor.add(node, second.node.op_type, *inputs, **second.node.attributes)
    )


def _terms(facts: Facts, node: ir.Node) -> int | None:
    """How many rows a reduction adds into one, if that is fixed and it leaves the last axis."""
    shape, given = facts[node.inputs[0]].shape or (), optional_input(node, 1)
    axes = attribute(node, "axes", ()) if given is None else facts[given].integers or ()
    if not axes or not all(-len(shape) <= axis < len(shape) - 1 and axis != -1 for axis in axes):
        return None
    count = dims.product(shape[axis] for axis in {axis % len(shape) for axis in axes})
    return count if isinstance(count, int) and count > 1 else None


def _match_reduction(editor: Editor, node: ir.Node) -> Finding | None:
    facts, source = editor.facts, operands(node)[0]
    count, view = _terms(facts, node), made_by(source, "Reshape")
    if count is None or (facts[node.outputs[0]].rank or 0) < 2:
        return None
    product = _summed_product(editor, operands(view)[0] if view else source)
    shape = facts[source].shape or ()
    if product is None or shape[-1] != product.width:
        return None
    if view and not (graphs.is_read_once(source) and rowwise.row_of(facts[source])):
        return None
    _require_accuracy(editor, product)

    def rewrite() -> None:
        rows, bias = product.rows, product.bias
        if view:
            row = rowwise.fixed_row(facts[source])[:-1]
            rows = editor.add(node, "Reshape", rows, [-1, *row, product.depth])
        settings = {name: attr.value for name, attr in node.attributes.items()}
        summed = editor.add(node, node.op_type, rows, *operands(node)[1:], **settings)
        if bias is not None and node.op_type == "ReduceSum":
            times = editor.constant(np.array(count, facts[bias].dtype.numpy()))
            bias = editor.add(node, "Mul", bias, times)
        result = weights.multiply(editor, node, summed, product.matrix, product.is_transposed, bias)
        editor.replace(node.outputs, [result])

    return Finding(node, _REASON, rewrite)


scatters = each(*SCATTER_OPS, match=_match_scatter)
of_scatters = each("Add", match=_match_addition)
reductions = each("ReduceSum", "ReduceMean", match=_match_reduction)
