"""A Where with a one-element condition and a heavy side computes only the side it takes.

Where(c, Relu(Gemm(x, a)), Gelu(Gemm(x, b)))   ->   If(c) {Relu(Gemm(x, a))} {Gelu(Gemm(x, b))}
"""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.costs import Costs
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.moving import make_branch
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.lowering.opcodes import is_elementwise
from ortweld.rewriter.rules.device_if import chain_obstacle

# Protobuf refuses messages nested 100 deep, which is about 30 graphs.
MAX_NESTING = 16


def apply(editor: Editor) -> None:
    costs = Costs(editor.facts, editor.options)
    settled: set[ir.Node] = set()
    for node in editor.nodes("Where", backwards=True):
        condition, result = editor.facts[node.inputs[0]], editor.facts[node.outputs[0]]
        if node in settled or not condition.is_single or result.on_host or result.foldable:
            continue
        if len(editor.scopes(node)) > MAX_NESTING:
            editor.declined(node, f"it is already {MAX_NESTING} branches deep")
            continue
        sides = [_needed_only_by(editor, node, value) for value in graphs.operands(node)[1:]]
        if not _rewrite(editor, costs, node, sides):
            settled.update(*sides)  # whatever lies within is lighter still


def _needed_only_by(editor: Editor, where: ir.Node, value: ir.Value) -> list[ir.Node]:
    """The nodes, in order, that exist only for one read of this value."""
    found: list[ir.Node] = []
    reads: Counter[ir.Node] = Counter()
    pending = [value]
    while pending:
        node = pending.pop().producer()
        if node is None or node.graph is not where.graph or not _can_move(editor, node):
            continue
        reads[node] += 1
        if reads[node] == sum(len(output.uses()) for output in node.outputs):
            found.append(node)
            pending.extend(graphs.reads(node))
    return found[::-1]


def _can_move(editor: Editor, node: ir.Node) -> bool:
    if node.op_type in graphs.RANDOM_OPS or any(value.is_graph_output() for value in node.outputs):
        return False
    if any(graphs.nesting_depth(body) >= MAX_NESTING // 2 for body in graphs.subgraphs(node)):
        return False
    return not editor.facts[node.outputs[0]].foldable


def _rewrite(editor: Editor, costs: Costs, node: ir.Node, sides: list[list[ir.Node]]) -> bool:
    facts = editor.facts
    condition, *values = graphs.operands(node)
    both = [*sides[0], *sides[1]]
    if all(is_elementwise(facts, each) for each in both):
        return False  # the fused kernel skips a side by itself
    shape, figures = facts[node.outputs[0]].shape, costs.compare(*sides)
    grows = [facts[value].shape != shape for value in values]
    decides_on_device = (
        editor.options.target == "cuda"
        and editor.options.runs("device-if")
        and not (any(grows) or facts[condition].on_host or chain_obstacle(facts, both))
    )
    if decides_on_device:
        figures["if_us"] = 0
    if figures["saving_us"] <= figures["if_us"]:
        editor.declined(node, "computing both sides costs less than an If", figures)
        return False
    sizes = SizeBuilder(editor, node, avoid={v for each in (*both, node) for v in each.outputs})
    if shape is None or (any(grows) and not sizes.can_build(shape)):
        editor.declined(node, "the result's shape is not known without running both sides", figures)
        return False

    editor.applied(node, "computes only the side that it takes", figures)
    target = sizes.vector(shape) if any(grows) else None
    bodies = {}
    for name, side, value, grow in zip(("then", "else"), sides, values, grows, strict=True):
        if grow and target is not None:
            end = editor.add(node, "Expand", value, target)
        else:
            end = editor.add(node, "Identity", value)
        last = end.producer()
        assert last is not None
        facts[end] = facts[node.outputs[0]]
        bodies[f"{name}_branch"] = make_branch(editor, [*side, last], end)
    choice = editor.insert(node, "If", [condition], bodies)
    choice.name = node.name or choice.name
    editor.replace(node.outputs, choice.outputs)
    return True
