"""A choice between two sides, and turning it from a Where into an If or back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import select
from ortweld.rewriter.editing.sizes import SizeBuilder

# Protobuf refuses messages nested 100 deep, which is about 30 graphs.
MAX_NESTING = 16


@dataclass(frozen=True)
class Choice:
    node: ir.Node
    sides: list[list[ir.Node]]
    """The nodes, in order, that only the true side needs, and those that only the false does."""
    results: list[list[ir.Value]]
    """What each side gives."""

    @property
    def is_if(self) -> bool:
        return self.node.op_type == "If"

    @property
    def condition(self) -> ir.Value:
        return graphs.operands(self.node)[0]


def choice_at(editor: Editor, node: ir.Node) -> Choice | None:
    if node.op_type == "If":
        branches = graphs.branches(node)
        return Choice(node, list(map(list, branches)), [list(each.outputs) for each in branches])
    (condition, *values), result = graphs.operands(node), editor.facts[node.outputs[0]]
    if not editor.facts[condition].is_single or result.on_host or result.foldable:
        return None
    sides = [_needed_only_by(editor, node, value) for value in values]
    return Choice(node, sides, [[value] for value in values])


def _needed_only_by(editor: Editor, where: ir.Node, value: ir.Value) -> list[ir.Node]:
    """The nodes, in order, that exist only for one read of this value."""
    found: list[ir.Node] = []
    unseen_reads: Counter[ir.Node] = Counter()
    pending = [value]
    while pending:
        node = pending.pop().producer()
        if node is None or node.graph is not where.graph:
            continue
        if node not in unseen_reads:
            unseen_reads[node] = sum(len(output._uses) for output in node.outputs)
        unseen_reads[node] -= 1
        if unseen_reads[node] == 0 and _can_move(editor, node):
            found.append(node)
            pending.extend(graphs.reads(node))
    return found[::-1]


def _can_move(editor: Editor, node: ir.Node) -> bool:
    if node.op_type in graphs.RANDOM_OPS or any(value.is_graph_output() for value in node.outputs):
        return False
    if any(graphs.nesting_depth(body) >= MAX_NESTING // 2 for body in graphs.subgraphs(node)):
        return False
    # Other nodes may have left their index checks to this one.
    if node in editor.welded_earlier:
        return False
    return not all(editor.facts[value].foldable for value in node.outputs)


def grows(facts: Facts, choice: Choice) -> bool:
    """Whether the Where broadcasts a side to a larger shape."""
    shape = facts[choice.node.outputs[0]].shape
    return any(facts[value].shape != shape for (value,) in choice.results)


def _sizes(editor: Editor, choice: Choice) -> SizeBuilder:
    nodes = (*choice.sides[0], *choice.sides[1], choice.node)
    return SizeBuilder(editor, choice.node, avoid={v for node in nodes for v in node.outputs})


def require_branchable(editor: Editor, choice: Choice) -> None:
    """Declines unless `to_if` can be done."""
    result = editor.facts[choice.node.outputs[0]]
    depth = len(editor.scopes(choice.node))
    require(depth <= MAX_NESTING, f"it is already {MAX_NESTING} branches deep")
    require(result.dtype, "its type is unknown")
    require(
        result.shape is not None
        and (not grows(editor.facts, choice) or _sizes(editor, choice).can_build(result.shape)),
        "the result's shape is not known without running both sides",
    )
    require(0 not in (result.shape or ()), "it is empty")


def to_if(editor: Editor, choice: Choice) -> ir.Node:
    facts, node = editor.facts, choice.node
    result = facts[node.outputs[0]]
    assert result.shape is not None
    shape = _sizes(editor, choice).vector(result.shape) if grows(facts, choice) else None
    bodies = {}
    for name, side, (value,) in zip(("then", "else"), choice.sides, choice.results, strict=True):
        if shape is None or facts[value].shape == result.shape:
            end = editor.add(node, "Identity", value)
        else:
            end = editor.add(node, "Expand", value, shape)
        facts[end] = result.type_and_shape
        if node.outputs[0] in facts.undeclarable:
            facts.undeclarable.add(end)
        bodies[f"{name}_branch"] = _make_branch(editor, [*side, graphs.producer_of(end)], end)
    branch = editor.insert(node, "If", [choice.condition], bodies)
    editor.replace_node(node, branch.outputs[0])
    return branch


def to_where(editor: Editor, choice: Choice) -> None:
    node, condition = choice.node, choice.condition
    if editor.facts[condition].rank != 0:
        condition = editor.add(node, "Reshape", condition, [])
    yes, no = (_hoist(editor, branch, node) for branch in graphs.branches(node))
    picks = [select(editor, node, condition, a, b) for a, b in zip(yes, no, strict=True)]
    editor.replace(node.outputs, picks)


def inline(editor: Editor, node: ir.Node, truth: bool) -> None:
    """Replace an If by the branch that it is known to take."""
    branch = graphs.attribute(node, "then_branch" if truth else "else_branch")
    for old, result in zip(node.outputs, _hoist(editor, branch, node), strict=True):
        if old.is_graph_output():
            editor.replace([old], [editor.add(node, "Identity", result)])
        else:
            editor.forward(old, result)


def _hoist(editor: Editor, branch: ir.Graph, anchor: ir.Node) -> list[ir.Value]:
    """Move a branch's nodes to before `anchor`, and give the values that were its outputs."""
    results = list(branch.outputs)
    branch.outputs.clear()
    hoist_nodes(editor, branch, list(branch), anchor)
    editor.released += results
    return results


def hoist_nodes(editor: Editor, branch: ir.Graph, nodes: list[ir.Node], anchor: ir.Node) -> None:
    """Move some of a branch's nodes, and its initializers, to before `anchor`. No name clashes."""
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


def _make_branch(editor: Editor, nodes: Sequence[ir.Node], result: ir.Value) -> ir.Graph:
    """Move nodes, given in order, into a new graph whose output one of them makes."""
    for node in nodes:
        assert node.graph is not None
        node.graph.remove(node)
    editor.declare(result)
    return ir.Graph([], [result], nodes=nodes, name=editor.fresh_name("branch"))
