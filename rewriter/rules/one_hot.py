"""A product with a one-hot matrix that sums rows by an index becomes a scatter.

MatMul(Transpose(OneHot(index, N)), u)
MatMul(Cast(Equal(range[N,1], index[1,E])), u)
    ->   ScatterElements<add>(zeros[N,C], index, u)
"""

from dataclasses import dataclass
from functools import partial

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.costs import Costs
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, operands, producer_of
from ortweld.rewriter.analysis.ranges import counts_to
from ortweld.rewriter.analysis.row_scatters import REDUCIBLE_TYPES
from ortweld.rewriter.editing import spreading
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.editing.welding import require_fast_scatter
from ortweld.rewriter.narrow_types import FLOATS
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_WITH_SUMS = 16
_LAUNCHES = 3
"""Setting bad indices aside, the scatter, and dropping their row."""


@dataclass(frozen=True)
class _OneHot:
    index: ir.Value
    rows: ir.Value
    """How many there are or, if `is_compared`, their numbers."""
    is_compared: bool
    """Then a negative index is in no row, where OneHot counts it from the end."""
    nodes: list[ir.Node]


def _one_hot(facts: Facts, matrix: ir.Value) -> _OneHot | None:
    """An [N, E] matrix whose column e has its only 1 in row index[e]."""
    nodes, row_axis = [], 0
    while node := made_by(matrix, "Cast", "Transpose", "Identity"):
        if indexing.is_matrix_transpose(facts, node):
            row_axis = 1 - row_axis
        nodes.append(node)
        matrix = operands(node)[0]
    node, shape = made_by(matrix, "OneHot", "Equal"), facts[matrix].shape
    if node is None or shape is None or len(shape) != 2:
        return None
    if node.op_type == "OneHot":
        index, depth, values = operands(node)
        pair = facts[values].constant
        is_plain = pair is not None and pair.numpy().tolist() == [0, 1]
        fits = attribute(node, "axis", -1) % 2 == row_axis and facts[depth].dtype == DataType.INT64
        return _OneHot(index, depth, False, [*nodes, node]) if is_plain and fits else None
    for numbers, index in (operands(node), operands(node)[::-1]):
        if (
            indexing.varies_only_along(facts[numbers].shape, row_axis, 2)
            and indexing.varies_only_along(facts[index].shape, 1 - row_axis, 2)
            and counts_to(facts, numbers, shape[row_axis])
        ):
            return _OneHot(index, numbers, True, [*nodes, node])
    return None


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, (matrix, updates) = editor.facts, operands(node)
    found, result = _one_hot(facts, matrix), facts[node.outputs[0]]
    if found is None or result.foldable or not facts[found.index].dtype.is_signed():
        return None
    require(facts[found.index].dtype.is_integer(), "its index is not an integer")
    require(facts[updates].rank == 2, "it does not multiply a matrix")
    require(result.dtype in REDUCIBLE_TYPES & FLOATS, "it is not in a float type of the scatters")
    require(editor.opset >= _OPSET_WITH_SUMS, f"a scatter needs opset {_OPSET_WITH_SUMS} to add")
    sizes = (*(facts[matrix].shape or ()), *(result.shape or ()))
    require(0 not in sizes and dims.product(sizes[1:2]) != 1, "it is empty, or has one update")
    require_fast_scatter(editor, node)

    machine = editor.target.machine
    costs, saved, reader = Costs(facts, machine, editor.options.dims), [node], node
    for step in found.nodes:
        if step.outputs[0].is_graph_output() or list(step.outputs[0].consumers()) != [reader]:
            break
        saved.append(reader := step)
    wait = machine.branch if editor.target.is_device and editor.options.index_check else 0
    traffic = costs.bytes_of(updates) + 3 * costs.bytes_of(node.outputs[0])
    scatter = _LAUNCHES * machine.launch + wait + 2 * traffic / machine.bytes
    if editor.options.standard_ops:
        scatter += costs.bytes_of(updates) / machine.scattered_bytes
    figures = {"product_us": round(costs.time(saved), 1), "scatter_us": round(scatter, 1)}
    if figures["product_us"] <= scatter:
        raise Declined("at these sizes the product is faster than a scatter", figures)
    return Finding(node, "sums rows by an index", partial(_rewrite, editor, node, found), figures)


def _rewrite(editor: Editor, node: ir.Node, found: _OneHot) -> None:
    add, updates = partial(editor.add, node), operands(node)[1]
    index = editor.cast(node, add("Reshape", found.index, [-1]), DataType.INT64)
    rows = add("Reshape", add("Size", found.rows) if found.is_compared else found.rows, [1])
    zero = editor.vector([0])
    if not found.is_compared:
        index = spreading.wrapped(editor, node, index, rows)
    # An index that is in no row adds to a spare one.
    index = add("Where", add("Less", index, zero), rows, add("Min", index, rows))
    width = spreading.row_shape(editor, node, updates, 2)
    shape = add("Concat", add("Add", rows, [1]), width, axis=0)
    zeros = spreading.filled(editor, node, 0, editor.facts[updates].dtype, shape)
    spread = add("Expand", add("Reshape", index, [-1, 1]), add("Concat", [1], width, axis=0))
    total = add("ScatterElements", zeros, spread, updates, reduction="add")
    inherit(producer_of(total), node)
    editor.replace(node.outputs, [add("Slice", total, [0], [-1])])


search = each("MatMul", match=_match)
