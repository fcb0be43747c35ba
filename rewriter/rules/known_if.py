"""An If whose condition is known offline is inlined.

If(Equal(Size(Shape(x)), 0), then, else)   ->   else
"""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis.declined import require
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


search = each("If", match=_match)
