"""An index that is expanded over heads, or along any other axis, is read where it lies.

GatherElements<axis=-1>(scores[H,T,S], Expand(index[1,T,T], s))   ->   Compute(s, scores, index)
"""

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import attribute, operands, producer_of
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.moves import require_movable
from ortweld.rewriter.editing.welding import weld_in_place
from ortweld.rewriter.fusion.gain import is_smaller
from ortweld.rewriter.lowering.programs import Program
from ortweld.rewriter.rules.rule import Finding, each


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, (data, indices) = editor.facts, operands(node)
    spread, space = indexing.as_broadcast(facts, indices), facts[indices].shape or ()
    shape, rank, axis = spread.shape, len(space), attribute(node, "axis", 0)
    if shape is None or not is_smaller(spread.source_shape(facts), space):
        return None
    require(facts[data].rank == rank and -rank <= axis < rank, "its axis is out of range")
    require(
        facts[indices].dtype in (ir.DataType.INT32, ir.DataType.INT64), "its index is no integer"
    )
    count = known_size(dims.product(space), editor.options.dims)
    require(count is None or count >= editor.target.least_fused, "it is too small to gain")
    require(spread.source is not data, "it gathers from its own index")
    require_movable(editor, node)

    def rewrite() -> None:
        index, sizes = editor.value(spread.source), editor.value(shape)
        program = Program()
        given = [program.input_for(value, facts[value].dtype) for value in (data, index)]
        taken = program.move("take", [*given, program.sizes(None)], [axis % rank], [], set())
        attributes: dict[str, str | int] = {"program": str(program.finish([taken]))}
        # Where stock does not report a bad index, a check would only add a wait.
        if not editor.target.gather_checks_indices:
            attributes["check"] = 0
        expanded = editor.add(node, "Expand", index, sizes)
        result = editor.add(node, "GatherElements", data, expanded, axis=axis)
        editor.replace_node(node, result)
        weld_in_place(
            editor, producer_of(result), "Compute", [sizes, data, index], [result], attributes
        )

    return Finding(node, "its index is no longer expanded", rewrite)


search = each("GatherElements", match=_match)
