"""Moving nodes into and out of an If's branches."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ortweld.rewriter.editing.editor import Editor


def hoist(editor: Editor, branch: ir.Graph, anchor: ir.Node) -> list[ir.Value]:
    """Move a branch's nodes to before `anchor`, and give the values that were its outputs."""
    assert anchor.graph is not None
    results, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    # Names need only be unique within a scope, so these may clash in the outer one.
    for name in list(branch.initializers):
        value = branch.initializers.pop(name)
        value.name = editor.fresh_name("constant")
        if value.const_value is not None:
            editor.model.graph.register_initializer(value)
    branch.remove(nodes)
    for node in nodes:
        node.name = editor.fresh_name(node.op_type if node.op_type.isidentifier() else "node")
        for value in node.outputs:
            value.name = value.name and editor.fresh_name("value")
    anchor.prepend(nodes)
    return results


def make_branch(editor: Editor, nodes: Sequence[ir.Node], result: ir.Value) -> ir.Graph:
    """Move nodes, given in order, into a new graph whose output one of them makes."""
    for node in nodes:
        assert node.graph is not None
        node.graph.remove(node)
    editor.declare(result)
    return ir.Graph([], [result], nodes=nodes, name=editor.fresh_name("branch"))
