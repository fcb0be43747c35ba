"""Nodes become one kernel with a program. `rewriter/fusion` decides which.

    Scatter<add>(zeros, dst, Relu(Mul(Gather(x, src), w)))   ->   Compute(shape, x, src, w, 0, dst)
    Mul(x, Reciprocal(Sqrt(ReduceMean(Pow(x, 2)))))          ->   Compute(x)
    If(Greater(ReduceMean(x), 0)) {Mul(x, 2)} {Neg(x)}       ->   Compute(x)

The table of rules runs the fuser several times, each time on the nodes that are ready for it.
"""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs, indexing, rowwise
from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.means import match_mean
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.row_scatters import SCATTER_OPS
from ortweld.rewriter.analysis.stock_fusions import is_merged
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.fusion import admission, gain
from ortweld.rewriter.fusion.regions import Fuser, graphs_to_fuse
from ortweld.rewriter.fusion.steps import Schedule
from ortweld.rewriter.narrow_types import FLOATS, NARROW
from ortweld.rewriter.rules.rule import Finding, each

_INDEXING_OPS = ("Gather", "GatherND", "GatherElements", "GridSample", *SCATTER_OPS)
_REARRANGING_OPS = (*rowwise.REDUCERS, *rowwise.CUTS, "Concat", "Transpose", "Expand", "Pad")


def indexing_regions(editor: Editor) -> Iterator[Finding]:
    facts = editor.facts
    has_outer_products = any(rowwise.has_short_runs(facts, node) for node in editor.nodes("Mul"))
    if not (editor.has(*_INDEXING_OPS) or has_outer_products):
        return
    for graph in graphs_to_fuse(editor):
        admitted = admission.indexed_steps(editor, graph)
        yield from admitted.refusals(SCATTER_OPS, "message-passing")
        yield from admitted.refusals(["MatMul"], "experts")
        yield from Fuser(editor, graph, admitted.steps, Schedule.ROWS).findings(gain.of_indexing)


def dense_regions(editor: Editor) -> Iterator[Finding]:
    if not (editor.has(*_REARRANGING_OPS) or editor.facts.has_any([ir.DataType.BFLOAT16])):
        return
    for graph in graphs_to_fuse(editor):
        steps = admission.dense_steps(editor, graph).steps
        yield from Fuser(editor, graph, steps, Schedule.ROWS).findings(gain.of_dense_rows)


def conditions_and_types(editor: Editor) -> Iterator[Finding]:
    if not (editor.has("Where", "If", "Compute") or editor.facts.has_any(NARROW)):
        return
    for graph in graphs_to_fuse(editor):
        admitted = admission.elementwise_steps(editor, graph)
        yield from admitted.refusals(["Where"], "fuse")
        fuser = Fuser(editor, graph, admitted.steps, Schedule.FLAT)
        yield from fuser.findings(gain.of_conditions_and_types)


def plain_arithmetic(editor: Editor) -> Iterator[Finding]:
    """What is left, without the nodes that ONNX Runtime merges itself."""
    facts = editor.facts
    for graph in graphs_to_fuse(editor):
        linked = {n for n in graph if is_elementwise(facts, n) and not is_merged(facts, n)}
        has_chain = any(other in linked for node in linked for other in node.predecessors())
        if not (has_chain or any(gain.leaves_device(editor, node) for node in linked)):
            continue
        steps = admission.elementwise_steps(editor, graph).steps
        steps = {node: step for node, step in steps.items() if node in linked}
        yield from Fuser(editor, graph, steps, Schedule.FLAT).findings(gain.of_plain_arithmetic)


def _missed_gather(editor: Editor, node: ir.Node) -> None:
    """Says why rows are still gathered into a tensor. A constant table is an embedding."""
    result = node.outputs[0]
    gather, fact = indexing.as_row_gather(editor.facts, result), editor.facts[result]
    if gather is None or fact.dtype not in FLOATS or editor.facts[gather[0]].foldable:
        return
    strangers = (node for node in result.consumers() if not is_elementwise(editor.facts, node))
    readers = sorted(set(map(graphs.op_of, strangers)) - {"Shape", ""})
    if readers and not result.is_graph_output():
        raise Declined(f"its rows go to {', '.join(readers)}, which cannot join its kernel")


def _missed_mean(editor: Editor, node: ir.Node) -> None:
    """Says why a sum is still divided apart from its scatter."""
    match_mean(editor.facts, node)


missed_gathers = each("Gather", "GatherND", match=_missed_gather)
missed_means = each("Div", match=_missed_mean)


def review_folding(editor: Editor) -> None:
    """ONNX Runtime folds no custom node, and so nothing after one."""
    facts = editor.facts
    for node in editor.nodes():
        for value in node.outputs:
            fact = facts[value]
            if not fact.foldable or fact.constant is not None or fact.integers is not None:
                continue
            is_cut_off = not all(facts[operand].foldable for operand in graphs.operands(node))
            if is_cut_off or gain.must_fuse(editor, node):
                facts[value] = replace(fact, foldable=False, on_host=False)
