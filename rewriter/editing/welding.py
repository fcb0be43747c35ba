"""Making custom nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, INPUTS, TYPE_NAMES
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.editing.definitions import define
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.ort_bugs.functions import is_folded_wrongly


def require_weldable(editor: Editor, node: ir.Node) -> None:
    """Declines unless a custom node may stand where this one does."""
    require(not editor.options.standard_ops, "it would take a custom node")
    # A guard can hide such an If's condition in the graph, but not in a definition.
    require(
        not any(is_folded_wrongly(editor.model, editor.facts, n) for n in graphs.all_nodes([node])),
        "ONNX Runtime would fold an If in its definition, and mix up the nested branches",
    )
    for owner in editor.owners(node):
        require(
            graphs.op_of(owner) in ("If", "Loop", "Scan"),
            f"ONNX Runtime would drop a custom node's types inside {owner.op_type}",
        )
        # It must infer the ranks that a Scan gives, and cannot through a custom node.
        facts = editor.facts
        shows_ranks = all(
            facts[value].rank is not None and value not in facts.undeclarable
            for value in node.outputs
        )
        require(
            shows_ranks or owner.op_type != "Scan",
            "its rank is unknown, and the Scan around it needs that",
        )


def require_fast_scatter(editor: Editor, node: ir.Node) -> None:
    """For a rule that writes a standard scatter, and counts on a later one to speed it up."""
    if not editor.options.standard_ops:
        require(
            editor.options.runs("message-passing"), "it gains only with the rule message-passing"
        )
        require_weldable(editor, node)


def weld(
    editor: Editor,
    anchor: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    results: Sequence[ir.Value],
    attributes: Mapping[str, Any],
) -> ir.Node:
    """Put a custom node before `anchor` that computes `results` from `inputs`.

    The nodes between the two become its definition.
    """
    overload = define(editor, op_type, inputs, results)
    inputs = [value and _in_scope(editor, anchor, value) for value in inputs]
    node = editor.insert(anchor, op_type, inputs, attributes, len(results), DOMAIN)
    node.overload = overload
    for result, output in zip(results, node.outputs, strict=True):
        editor.facts[output] = editor.facts[result].type_and_shape
        if result in editor.facts.undeclarable:
            editor.facts.undeclarable.add(output)
        editor.declare(output)
    return node


def weld_in_place(
    editor: Editor,
    anchor: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    results: Sequence[ir.Value],
    attributes: Mapping[str, Any],
) -> ir.Node:
    """Like `weld`, and the new node takes over the results' readers and the anchor's identity."""
    node = weld(editor, anchor, op_type, inputs, results, attributes)
    inherit(node, anchor)
    editor.replace(results, node.outputs)
    for output in node.outputs:
        # ONNX Runtime folds no custom node, and runs each on its provider.
        editor.facts[output] = replace(editor.facts[output], foldable=False, on_host=False)
    return node


def weld_scatter(
    editor: Editor,
    anchor: ir.Node,
    op_type: str,
    inputs: Mapping[str, ir.Value | None],
    definition: ir.Value,
    attributes: Mapping[str, Any],
) -> None:
    """Replace `anchor` by an op of the scatter family, whose definition was built from `inputs`."""
    attributes = {**attributes, **index_attributes(editor)}
    if (dtype := editor.facts[definition].dtype) in editor.imitated:
        attributes["type"] = TYPE_NAMES[dtype]
    editor.replace(anchor.outputs, [definition])
    made = definition.producer()
    assert made is not None
    inherit(made, anchor)
    ordered = [inputs.get(name) for name in INPUTS[op_type]]
    weld_in_place(editor, made, op_type, ordered, [definition], attributes)


def index_attributes(editor: Editor) -> dict[str, int]:
    attributes = {} if editor.options.index_check else {"check": 0}
    return {**attributes, "deterministic": 1} if editor.options.deterministic else attributes


def _in_scope(editor: Editor, anchor: ir.Node, value: ir.Value) -> ir.Value:
    """A constant of a branch that the node takes in has to move out of it."""
    tensor = editor.facts[value].constant
    if tensor is None or value.graph in editor.scopes(anchor):
        return value
    return editor.constant(tensor.numpy())
