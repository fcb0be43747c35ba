"""Moving nodes into and out of an If's branches. Every name in the model is unique."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ortweld.rewriter.editing.editor import Editor


def hoist(editor: Editor, branch: ir.Graph, anchor: ir.Node) -> list[ir.Value]:
    """Move a branch's nodes to before `anchor`, and give the values that were its outputs."""
    results = list(branch.outputs)
    branch.outputs.clear()
    hoist_nodes(editor, branch, list(branch), anchor)
    editor.released += results
    return results


def hoist_nodes(editor: Editor, branch: ir.Graph, nodes: list[ir.Node], anchor: ir.Node) -> None:
    """Move some of a branch's nodes, and its initializers, to before `anchor`."""
    moving = {*branch.initializers.values(), *(value for node in nodes for value in node.outputs)}
    for position, result in enumerate(branch.outputs):
        if result in moving:
            copy = ir.Value(name=editor.fresh_name("value"))
            branch.append(ir.node("Identity", [result], outputs=[copy]))
            branch.outputs[position] = copy
            editor.facts[copy] = editor.facts[result].type_and_shape
    for name in list(branch.initializers):
        editor.model.graph.register_initializer(branch.initializers.pop(name))
    branch.remove(nodes)
    anchor.prepend(nodes)


def make_branch(editor: Editor, nodes: Sequence[ir.Node], result: ir.Value) -> ir.Graph:
    """Move nodes, given in order, into a new graph whose output one of them makes."""
    for node in nodes:
        assert node.graph is not None
        node.graph.remove(node)
    editor.declare(result)
    return ir.Graph([], [result], nodes=nodes, name=editor.fresh_name("branch"))
