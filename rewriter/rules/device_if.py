"""Any If that is left becomes a node that a CUDA graph can hold. ONNX Runtime runs its branches.

    If(c) {Relu(Conv(x, w))} {x}   ->   ortweld.DeviceIf<then_model, else_model>(c, x, w)

This comes after the other rules, which cannot see into a nested model.
"""

from functools import partial

import onnx_ir as ir

from ortweld import _native
from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis import graphs, nesting
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.editing import branching
from ortweld.rewriter.editing.branching import Choice
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.nested_models import NestedModel
from ortweld.rewriter.editing.welding import require_weldable, weld_in_place
from ortweld.rewriter.rules.rule import Finding, each

_MOST_NODES = 50_000
"""With their attributes, this many are well within the bytes that a nested model may have."""


def require_nestable(editor: Editor, choice: Choice) -> None:
    """Declines unless the choice, written as an If, can become a DeviceIf."""
    facts, node = editor.facts, choice.node
    require(not facts[choice.condition].on_host, "its condition is already on the host")
    require(not facts[choice.condition].foldable, "its condition is a constant")
    require(facts[choice.condition].dtype == ir.DataType.BOOL, "its condition's type is unknown")
    require(not editor.imitated, "its branches need the real type, which --imitate removes")
    require_weldable(editor, node)
    if choice.is_if:
        nesting.require_alike(facts, node)
    for nodes, results in zip(choice.sides, choice.results, strict=True):
        nesting.require_recordable(facts, editor.target, nodes, results)
        taken_in = nesting.with_settings(facts, nodes)
        for value in (*graphs.outer_reads(taken_in), *results):
            dtype = facts[value].dtype
            require(dtype in _native.TENSOR_TYPES, f"a kernel cannot pass on a {dtype.name} value")


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    choice = branching.choice_at(editor, node)
    if choice is None or not editor.target.is_device:
        return None
    require_nestable(editor, choice)
    children = [child for side in choice.sides for child in side]
    for child in children:
        require(not graphs.subgraphs(child), "it holds an If that is decided on the host")
        is_defined = child.domain != DOMAIN or child.op_identifier() in editor.model.functions
        require(is_defined, "it holds a custom node that has lost its standard form")
    definitions = (editor.model.functions.get(child.op_identifier()) for child in children)
    size = len(children) + sum(len(list(each.all_nodes())) for each in definitions if each)
    require(size <= _MOST_NODES, f"its branches have more than {_MOST_NODES} nodes")
    depth, count = _nested_models(editor, children)
    require(depth < _native.MAX_NESTED_DEPTH, f"it holds Ifs that are {depth} deep")
    require(count < _native.MAX_NESTED_MODELS, f"it holds {count // 2} other Ifs")
    reason = "a CUDA graph can hold it, and ONNX Runtime runs only the branch taken"
    return Finding(node, reason, partial(_rewrite, editor, choice))


def _nested_models(editor: Editor, nodes: list[ir.Node]) -> tuple[int, int]:
    """How deep the nodes' models are nested, and how many there are. Each If in the definition
    of a DeviceIf stands for at most two."""
    calls = (node for node in nodes if (node.domain, node.op_type) == (DOMAIN, "DeviceIf"))
    bodies = [editor.model.functions[node.op_identifier()].graph for node in calls]
    count = sum(len(graphs.subgraphs(node)) for body in bodies for node in graphs.all_nodes(body))
    return max(map(graphs.nesting_depth, bodies), default=0), count


def _remove_unread(editor: Editor, branch: ir.Graph) -> None:
    """Even without `tidy`: what such nodes read would be no input of the DeviceIf."""
    needed = set(graphs.nodes_between(branch.outputs, lambda value: value.graph is not branch))
    unread = [node for node in branch if node not in needed]
    editor.released += graphs.outer_reads(unread)
    branch.remove(unread, safe=True)


def _rewrite(editor: Editor, choice: Choice) -> None:
    node = choice.node
    for branch in graphs.branches(node):
        branch.sort()
        _remove_unread(editor, branch)
        foldable = nesting.foldable_nodes(editor.facts, list(branch))
        branching.hoist_nodes(editor, branch, foldable, node)
    yes, no = (NestedModel(editor, branch) for branch in graphs.branches(node))
    inputs = list(dict.fromkeys([choice.condition, *yes.inputs, *no.inputs]))
    attributes = yes.attributes("then", inputs) | no.attributes("else", inputs)
    if nesting.shapes_follow_inputs(editor.facts, node, inputs):
        attributes["shapes_follow_inputs"] = 1
    weld_in_place(editor, node, "DeviceIf", inputs, node.outputs, attributes)


search = each("If", match=_match, backwards=True)
