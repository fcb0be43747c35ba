"""The dynamo exporter's `x[index]` becomes Gather, which stock runs several times faster.

    GatherND(x, index[E,1])                          ->   Gather(x, index[E])
    Transpose(GatherND(Transpose(x), index[E,1]))    ->   Gather<axis=1>(x, index[E])

Where only GatherND reports a bad index, the index has to be in range, or checked by another node.
"""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import made_by, operands
from ortweld.rewriter.analysis.index_uses import Index
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.rules.gather import gather_unless_empty, require_allowzero
from ortweld.rewriter.rules.index_checks import Check, checking_nodes, checks_of
from ortweld.rewriter.rules.rule import Finding, each

_TALLEST_COLUMN = 2


def search(editor: Editor) -> Iterator[Finding]:
    checks = {check for node in checking_nodes(editor) for check in checks_of(editor, node)}
    return each("GatherND", match=partial(_match, checks))(editor)


def _match(checks: set[Check], editor: Editor, node: ir.Node) -> Finding:
    facts, result = editor.facts, node.outputs[0]
    gather = indexing.as_row_gather(facts, result)
    if gather is None:
        raise Declined("its indices do not provably each name one row")
    table, index = gather
    rows = (facts[table].shape or ())[0]
    is_in_range = _positions_below(facts, index) == rows
    may_be_empty = not (is_in_range or indexing.has_filled_rows(facts[table]))
    if may_be_empty:
        require_allowzero(editor)
    require(
        editor.target.gather_checks_indices
        or not editor.options.index_check
        or any(
            Check(graph, Index.of(facts, index), rows) in checks for graph in editor.scopes(node)
        )
        or is_in_range,
        "a Gather would not report a bad index here, and no other node checks this one",
    )
    before, readers = table.producer(), result.consumers()
    if before and len(readers) == 1 and not result.is_graph_output():
        after = readers[0]
        swaps = all(indexing.is_matrix_transpose(facts, each) for each in (before, after))
        if swaps and after.graph is node.graph and _gathers_columns_faster(editor, table):
            rewrite = partial(_rewrite, editor, after, operands(before)[0], index, 1, may_be_empty)
            return Finding(node, "gathers whole columns", rewrite)
    rewrite = partial(_rewrite, editor, node, table, index, 0, may_be_empty)
    return Finding(node, "gathers whole rows", rewrite)


def _gathers_columns_faster(editor: Editor, table: ir.Value) -> bool:
    """On the CPU stock copies a column's elements one by one, which is slower than transposing."""
    height = known_size((editor.facts[table].shape or ())[-1], editor.options.dims)
    return editor.target.is_device or (height is not None and height <= _TALLEST_COLUMN)


def _positions_below(facts: Facts, index: ir.Value) -> dims.Dim | None:
    """The length of the boolean mask that selected the index, if one did."""
    if transpose := made_by(index, "Transpose"):
        index = operands(transpose)[0]
    node = made_by(index, "NonZero")
    mask = facts[node.inputs[0]].shape if node else None
    return mask[0] if mask and len(mask) == 1 else None


def _rewrite(
    editor: Editor, last: ir.Node, table: ir.Value, index: ir.Value, axis: int, may_be_empty: bool
) -> None:
    add = partial(editor.add, last)
    if editor.facts[index].rank != 1:
        index = add("Reshape", index, [-1])
    if may_be_empty:
        sizes = add("Shape", table)
        before = add("Slice", sizes, [0], [axis])
        after = add("Slice", sizes, [axis + 1], [editor.facts[table].rank or 0])
        shape = add("Concat", before, add("Shape", index), after, axis=0)
        result = gather_unless_empty(editor, last, table, index, axis, shape)
    else:
        result = add("Gather", table, index, axis=axis)
    editor.replace(last.outputs, [result])
