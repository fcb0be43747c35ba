"""Keeps ONNX Runtime 1.20 to 1.26 from running a custom node on another node's definition.

They ignore overloads, and take the last function of a name for every node of that name. So an op
with several definitions gets one more at the end, which no node names and which cannot be loaded.
Its only node is an unknown op, whose name the error shows. With the library no function is used.
"""

from collections import Counter

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, OPSET_VERSION
from ortweld.rewriter.analysis import graphs

OLDEST_RUNTIME_WITH_OVERLOADS = (1, 27)
REFUSAL = (
    "Before_ONNX_Runtime_1_27_this_model_needs_libortweld_so__"
    "Load_that_library_or_rewrite_with_standard_ops"
)
_OVERLOAD = "before-1.27"


def overloaded_ops(model: ir.Model) -> list[str]:
    """The custom ops for whose nodes one function would not do."""
    calls = {n.op_identifier() for n in graphs.all_nodes(model.graph) if n.domain == DOMAIN}
    defined = {key for key in model.functions if key[0] == DOMAIN and key[2] != _OVERLOAD}
    counts = Counter(op_type for _, op_type, _ in calls | defined)
    return sorted(op for op in {op for _, op, _ in calls} if counts[op] > 1)


def unguarded_ops(model: ir.Model) -> list[str]:
    """Those that an old runtime would get wrong."""
    last = {name: overload for domain, name, overload in model.functions if domain == DOMAIN}
    return [op for op in overloaded_ops(model) if last.get(op, _OVERLOAD) != _OVERLOAD]


def is_refusal(function: ir.Function) -> bool:
    return (function.domain, function.overload) == (DOMAIN, _OVERLOAD)


def add_refusals(model: ir.Model) -> None:
    nodes = [node for node in graphs.all_nodes(model.graph) if node.domain == DOMAIN]
    for op_type in unguarded_ops(model):
        calls = [node for node in nodes if node.op_type == op_type]
        inputs = [ir.Value(name=f"x{k}") for k in range(max(len(n.inputs) for n in calls))]
        outputs = [ir.Value(name=f"y{k}") for k in range(max(len(n.outputs) for n in calls))]
        refusal = ir.node(REFUSAL, inputs, domain=DOMAIN, outputs=outputs, name="refusal")
        body = ir.Graph(inputs, outputs, nodes=[refusal], opset_imports={DOMAIN: OPSET_VERSION})
        function = ir.Function(DOMAIN, op_type, _OVERLOAD, graph=body, attributes=())
        model.functions.pop(function.identifier(), None)
        model.functions[function.identifier()] = function
