"""Replacing each custom node by its definition."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from ortweld.customops.schemas import DOMAIN, IMITATED_KEY, TARGET_KEY
from ortweld.errors import ModelError, first_cause
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.naming import Names
from ortweld.rewriter.old_runtimes import is_refusal


def inline_definitions(model: ir.Model) -> ir.Model:
    if IMITATED_KEY in model.metadata_props:
        raise ModelError(
            "a model made with --imitate cannot be restored, as its real types and its nodes' "
            "definitions are gone: go back to the original"
        )
    for function in list(filter(is_refusal, model.functions.values())):
        del model.functions[function.identifier()]
    bodies = graphs.bodies(model)
    for node in (node for body in bodies for node in body.all_nodes()):
        if node.domain == DOMAIN and node.op_identifier() not in model.functions:
            raise ModelError(
                f"the {node.op_type!r} node {node.name!r} has no definition to restore it from: "
                "go back to the original"
            )
    nodes = list(graphs.all_nodes(model.graph))
    calls = [
        (node, [value.name for value in node.outputs]) for node in nodes if node.domain == DOMAIN
    ]
    try:
        InlinePass(lambda function: function.domain == DOMAIN)(model)
        _give_names_back(model.graph, calls, set(nodes))
        # The inliner keeps names apart only from those in the graphs that it has entered so far.
        NameFixPass()(model)
    except (ir.passes.PassError, ir.passes.PreconditionError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot inline the definitions: {first_cause(error)}") from error
    for identifier in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[identifier]
    for body in bodies:
        body.opset_imports.pop(DOMAIN, None)
    model.metadata_props.pop(TARGET_KEY, None)
    return model


def _give_names_back(
    graph: ir.Graph, calls: list[tuple[ir.Node, list[str | None]]], known: set[ir.Node]
) -> None:
    """A definition's last node takes over from the custom node, and the others are named for it."""
    values = {value.name: value for value in graphs.all_values(graph)}
    names = Names(graph)
    for call, outputs in calls:
        results = [values[name] for name in outputs if name in values]
        inlined = graphs.nodes_between(results, lambda value: value.producer() in known)
        known.update(inlined)
        if not inlined or not call.name:
            continue
        last = results[0].producer()
        for node in inlined:
            node.name = names.like(call.name if node is last else f"{call.name}/{node.op_type}")
            if node is last:
                node.doc_string = call.doc_string
                node.metadata_props.update(call.metadata_props)
