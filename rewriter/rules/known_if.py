"""An If whose condition is known offline is inlined.

If(Equal(Size(Shape(x)), 0), then, else)   ->   else
"""

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.graphs import operands
from ortweld.rewriter.analysis.settling import needs_of
from ortweld.rewriter.editing.branching import inline
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.rules.rule import Finding, each


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    truth = editor.facts[node.inputs[0]].truth
    if truth is None:
        return None
    require(
        editor.facts.undeclarable.isdisjoint(node.outputs),
        "without it, ONNX Runtime's shape check would reject a later node",
    )
    reason = f"its condition is always {str(truth).lower()}"
    return Finding(node, reason, partial(inline, editor, node, truth))


def _unsettled(editor: Editor, node: ir.Node) -> None:
    """Says how to be rid of an If that no rule has removed."""
    needs = needs_of(editor.model, editor.facts, operands(node)[0])
    if needs is None:
        return
    options = [f"--pin {value.name}=VALUE" for value in needs.values]
    for value in needs.shapes:
        sizes = (str(n) if isinstance(n, int) else "?" for n in editor.facts[value].shape or ())
        options.append(f"--shape {value.name}={'x'.join(sizes) or 'SHAPE'}")
    verb = "would" if needs.is_certain else "may"
    if options:
        raise Declined(f"its condition is not known offline: {' '.join(options)} {verb} settle it")


search = each("If", match=_match)
unsettled = each("If", match=_unsettled)
