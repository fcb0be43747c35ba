"""For CUDA, an If over matrix products and elementwise nodes is decided on the device.

If(c) {Relu(Gemm(x, a))} {Gelu(Gemm(x, b))}   ->   ortweld.Conditional(c, x, a, b)
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ortweld import _native
from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.costs import Costs
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import weld_in_place
from ortweld.rewriter.lowering.chains import ChainBuilder, is_matrix_transpose, is_product
from ortweld.rewriter.lowering.opcodes import has_alike_branches, is_elementwise

_MAX_NODES = _native.MAX_CHAIN_STEPS - _native.MAX_OUTPUTS


def apply(editor: Editor) -> None:
    if editor.options.target != "cuda":
        return
    costs = Costs(editor.facts, editor.options)
    for node in editor.nodes("If", backwards=True):
        inner = [child for branch in graphs.branches(node) for child in branch]
        if any(graphs.op_of(child) in ("MatMul", "Gemm") for child in inner):
            figures = costs.compare(*graphs.branches(node))
            if reason := _obstacle(editor.facts, node, inner) or _rewrite(
                editor, node, inner, figures
            ):
                editor.declined(node, reason, figures)


def chain_obstacle(facts: Facts, nodes: Sequence[ir.Node]) -> str | None:
    """Why these nodes cannot be a Conditional's branches, if they cannot."""
    if len(nodes) > _MAX_NODES:
        return f"its branches have more than {_MAX_NODES} nodes"
    for node in nodes:
        if not (is_product(facts, node) or is_elementwise(facts, node) or _is_weight(facts, node)):
            return f"a branch holds {node.op_type}: neither elementwise nor rows times a matrix"
    return None


def _is_weight(facts: Facts, node: ir.Node) -> bool:
    result = node.outputs[0]
    only_weights = all(
        position == 1 and is_product(facts, user) for user, position in result.uses()
    )
    transposes = is_matrix_transpose(facts, node) and only_weights and not result.is_graph_output()
    return transposes or graphs.op_of(node) == "Constant"


def _obstacle(facts: Facts, node: ir.Node, inner: Sequence[ir.Node]) -> str | None:
    if facts[node.inputs[0]].on_host:
        return "its condition is already on the host"
    if reason := chain_obstacle(facts, inner):
        return reason
    if any(facts[value].dtype not in TYPE_NAMES for value in node.outputs):
        return "its result has a type that programs lack"
    return None if has_alike_branches(facts, node) else "its branches may differ in shape"


def _rewrite(
    editor: Editor, node: ir.Node, inner: Sequence[ir.Node], figures: dict[str, float]
) -> str | None:
    builder = ChainBuilder(editor, set(inner), graphs.operands(node))
    try:
        for name, branch in zip(("then_chain", "else_chain"), graphs.branches(node), strict=True):
            builder.add_chain(name, list(branch.outputs))
    except _native.ProgramError as error:
        return f"a branch is too large: {error}"
    editor.applied(node, "decides on the device, and runs only the branch taken", figures)
    weld_in_place(editor, node, "Conditional", builder.inputs, node.outputs, builder.attributes())
    return None
