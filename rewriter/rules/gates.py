"""A product that gives one number for a condition becomes a sum, which `fuse` then takes.

    Greater(MatMul(x[1,K], w[K,1]), 0)   ->   Greater(ReduceSum(Mul(x, w[K])), 0)

On a device the gate is then one launch, where the BLAS takes one or two more.
"""

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, op_of, operands, optional_input
from ortweld.rewriter.analysis.opcodes import is_elementwise, is_predicate_step
from ortweld.rewriter.analysis.products import is_quantized
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.rules.rule import Finding, each

_MOST_STEPS = 8


def _only_decides(facts: Facts, value: ir.Value) -> bool:
    """Whether a few steps, which nothing else reads, lead from it to a condition."""
    for _ in range(_MOST_STEPS):
        if not facts[value].is_single or value.is_graph_output():
            return False
        uses = list(value.uses())
        if uses and all(op_of(node) in ("If", "Where") and k == 0 for node, k in uses):
            return True
        if len(uses) != 1 or (node := uses[0].node).graph is not value.graph:
            return False
        if not (is_elementwise(facts, node) or is_predicate_step(facts, node)):
            return False
        value = node.outputs[0]
    return False


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, result = editor.facts, node.outputs[0]
    if not editor.target.is_device or not _only_decides(facts, result) or is_quantized(node):
        return None
    row, column = (facts[value] for value in operands(node)[:2])
    settings = attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0)
    if settings != (1, 1, 0) or row.dtype != ir.DataType.FLOAT or row.foldable:
        return None
    depth = row.shape[-1] if row.shape else None
    shape = (1, depth) if attribute(node, "transB") else (depth, 1)
    if not isinstance(depth, int) or depth < 2 or column.shape != shape:
        return None
    return Finding(node, "became part of its condition's kernel", partial(_rewrite, editor, node))


def _rewrite(editor: Editor, node: ir.Node) -> None:
    add, (row, column, *_) = partial(editor.add, node), operands(node)
    total = add("ReduceSum", add("Mul", row, add("Reshape", column, [-1])))
    if (bias := optional_input(node, 2)) is not None:
        total = add("Add", total, bias)
    editor.replace_node(node, total)


search = each("MatMul", "Gemm", match=_match)
