"""An If whose condition is known offline is inlined.

If(Equal(Size(Shape(x)), 0), then, else)   ->   else
"""

from __future__ import annotations

from ortweld.rewriter.analysis.graphs import branches
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.moving import hoist


def apply(editor: Editor) -> None:
    for node in editor.nodes("If"):
        condition = editor.facts[node.inputs[0]].integers
        if condition not in ([0], [1]):
            continue
        if not editor.facts.fragile.isdisjoint(node.outputs):
            editor.declined(
                node, "without it, ONNX Runtime's shape check would reject a later node"
            )
            continue
        editor.applied(node, f"its condition is always {'true' if condition == [1] else 'false'}")
        results = hoist(editor, branches(node)[condition == [0]], node)
        for old, result in zip(node.outputs, results, strict=True):
            if old.is_graph_output():
                editor.replace([old], [editor.add(node, "Identity", result)])
            elif node.graph is not None:
                editor.forward(old, result)
        editor.release(*results)
