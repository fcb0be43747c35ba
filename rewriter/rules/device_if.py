"""Any If that is left becomes a node that a CUDA graph can hold. ONNX Runtime runs its branches.

    If(c) {Relu(Conv(x, w))} {x}   ->   ortweld.DeviceIf<then_model, else_model>(c, x, w)

This comes after the other rules, which cannot see into a nested model.
"""

from functools import partial

import onnx_ir as ir

from ortweld import _native
from ortweld.customops.schemas import DOMAIN, NESTING_OPS
from ortweld.rewriter.analysis import graphs, nesting
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.editing import branching
from ortweld.rewriter.editing.branching import Choice
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.nested_models import NestedModel, prepare_for_nesting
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
        require_passable(editor, nodes, results)


def require_passable(editor: Editor, nodes: list[ir.Node], results: list[ir.Value]) -> None:
    """Declines unless a CUDA graph can hold these nodes, and a kernel can pass their values."""
    nesting.require_recordable(editor.facts, editor.target, nodes, results)
    taken_in = nesting.with_settings(editor.facts, nodes)
    for value in (*graphs.outer_reads(taken_in), *results):
        dtype = editor.facts[value].dtype
        require(dtype in _native.TENSOR_TYPES, f"a kernel cannot pass on a {dtype.name} value")


def require_flat(editor: Editor, node: ir.Node) -> None:
    """Declines unless the node's subgraphs are within the limits of nested models."""
    functions = editor.model.functions
    children = [child for graph in graphs.subgraphs(node) for child in graph]
    for child in children:
        require(not graphs.subgraphs(child), f"the {child.op_type} in it is decided on the host")
        is_defined = child.domain != DOMAIN or child.op_identifier() in functions
        require(is_defined, "it holds a custom node that has lost its standard form")
    definitions = (functions.get(child.op_identifier()) for child in children)
    size = len(children) + sum(len(list(each.all_nodes())) for each in definitions if each)
    require(size <= _MOST_NODES, f"it holds more than {_MOST_NODES} nodes")

    calls = (child for child in children if child.domain == DOMAIN and child.op_type in NESTING_OPS)
    bodies = [functions[call.op_identifier()].graph for call in calls]
    depth = max(map(graphs.nesting_depth, bodies), default=0)
    require(depth < _native.MAX_NESTED_DEPTH, f"it holds control flow that is {depth} deep")
    count = sum(_recordings(inner) for body in bodies for inner in body)
    require(count < _native.MAX_NESTED_MODELS, f"it would record {count} other branches and bodies")


def _recordings(node: ir.Node) -> int:
    """The most nested models that a node of a definition stands for. A body is recorded twice."""
    count = sum(1 + sum(map(_recordings, graph)) for graph in graphs.subgraphs(node))
    return count if node.op_type == "If" else 2 * count


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    choice = branching.choice_at(editor, node)
    if choice is None or not editor.target.is_device:
        return None
    require_nestable(editor, choice)
    require_flat(editor, node)
    reason = "a CUDA graph can hold it, and ONNX Runtime runs only the branch taken"
    return Finding(node, reason, partial(_rewrite, editor, choice))


def _rewrite(editor: Editor, choice: Choice) -> None:
    node = choice.node
    prepare_for_nesting(editor, node)
    yes, no = (NestedModel(editor, branch, branch.outputs) for branch in graphs.branches(node))
    inputs = list(dict.fromkeys([choice.condition, *yes.inputs, *no.inputs]))
    attributes = yes.attributes("then", inputs) | no.attributes("else", inputs)
    results = [result for branch in graphs.branches(node) for result in branch.outputs]
    if nesting.shapes_follow_inputs(editor.facts, results, inputs):
        attributes["shapes_follow_inputs"] = 1
    weld_in_place(editor, node, "DeviceIf", inputs, node.outputs, attributes)


search = each("If", match=_match, backwards=True)
