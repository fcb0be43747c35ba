"""The dynamo exporter's `x[index]` becomes Gather, which stock runs several times faster.

    GatherND(x, index[E,1])                          ->   Gather(x, index[E])
    Transpose(GatherND(Transpose(x), index[E,1]))    ->   Gather<axis=1>(x, index[E])

On CUDA only GatherND reports a bad index, so this is done just for an index that comes from a mask
or that one of ortweld's scatters checks as well.
"""

from __future__ import annotations

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis import indexing
from ortweld.rewriter.analysis.graphs import made_by, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.lowering.chains import is_matrix_transpose


def apply(editor: Editor) -> None:
    facts = editor.facts
    scattered = {value for node in editor.nodes() if node.domain == DOMAIN for value in node.inputs}
    for node in editor.nodes("GatherND"):
        result = node.outputs[0]
        gather = indexing.as_row_gather(facts, result)
        if gather is None or not (gather[1] in scattered or _lists_positions(gather[1])):
            continue
        (table, index), axis = gather, 0
        before, after = table.producer(), result.consumers()
        if (
            before
            and len(after) == 1
            and all(is_matrix_transpose(facts, n) for n in (before, *after))
        ):
            table, axis, result = operands(before)[0], 1, after[0].outputs[0]
        editor.applied(node, "gathers whole " + ("columns" if axis else "rows"))
        if facts[index].rank != 1:
            index = editor.add(node, "Reshape", index, [-1])
        editor.replace([result], [editor.add(node, "Gather", table, index, axis=axis)])


def _lists_positions(index: ir.Value) -> bool:
    """Whether it is what a boolean mask selects."""
    if transpose := made_by(index, "Transpose"):
        index = operands(transpose)[0]
    return made_by(index, "NonZero") is not None
