"""For CUDA, a light If that cannot be fused runs both sides rather than wait for its condition.

If(c) {Softmax(x)} {Neg(x)}   ->   Where(c, Softmax(x), Neg(x))
"""

from __future__ import annotations

import onnx_ir as ir

from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.costs import Costs
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.safety import cannot_fail
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.moving import hoist
from ortweld.rewriter.lowering.opcodes import if_obstacle


def apply(editor: Editor) -> None:
    if editor.options.target != "cuda":
        return
    facts, costs = editor.facts, Costs(editor.facts, editor.options)
    for node in editor.nodes("If", backwards=True):
        if editor.options.runs("fuse") and if_obstacle(facts, node) is None:
            continue
        figures = costs.compare(*graphs.branches(node))
        if reason := _obstacle(facts, node, figures):
            editor.declined(node, reason, figures)
            continue
        editor.applied(
            node, "running both sides costs less than waiting for the condition", figures
        )
        condition = graphs.operands(node)[0]
        if facts[condition].rank:
            condition = editor.add(node, "Reshape", condition, [])
        yes, no = (hoist(editor, branch, node) for branch in graphs.branches(node))
        picks = [editor.add(node, "Where", condition, a, b) for a, b in zip(yes, no, strict=True)]
        editor.replace(node.outputs, picks)
        editor.release(*picks)


def _obstacle(facts: Facts, node: ir.Node, figures: dict[str, float]) -> str | None:
    condition = facts[node.inputs[0]]
    if condition.on_host:
        return "its condition is already on the host"
    if figures["saving_us"] > figures["if_us"]:
        return "running one side saves more than waiting for the condition costs"
    if not condition.is_single:
        return "its condition does not provably have one element"
    yes, no = graphs.branches(node)
    for a, b in zip(yes.outputs, no.outputs, strict=True):
        if facts[a].shape is None or facts[a].shape != facts[b].shape:
            return "its branches may differ in shape"
        if facts[a].dtype not in TYPE_NAMES:
            return "its result has a type that programs lack"
    for child in (*yes, *no):
        if not cannot_fail(facts, child):
            return f"{child.op_type} is not provably safe to run on the side not taken"
    return None
