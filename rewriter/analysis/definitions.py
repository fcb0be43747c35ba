"""Whether a model runs without the library, on its custom nodes' definitions."""

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis import graphs, support
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.narrow_types import is_float8
from ortweld.rewriter.targets import Target

_DEVICE_REDUCTIONS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
"""The types in which stock's ScatterND reduces on CUDA."""


def lacks_definitions(model: ir.Model) -> bool:
    return any(
        node.domain == DOMAIN and node.op_identifier() not in model.functions
        for node in graphs.all_nodes(model.graph)
    )


def needs_library(model: ir.Model, facts: Facts, target: Target) -> bool:
    """It does if a definition is gone, or holds a node that stock lacks in its type."""
    if DOMAIN not in model.opset_imports:
        return False
    calls = {n.op_identifier(): n for n in graphs.all_nodes(model.graph) if n.domain == DOMAIN}
    if not calls.keys() <= model.functions.keys():
        return True
    opset = model.opset_imports.get("", 0)
    for identifier, call in calls.items():
        facts.enter(call)
        for node in graphs.all_nodes(model.functions[identifier].graph):
            dtype = support.kernel_type(facts, node)
            if support.is_known_to_lack(target, graphs.op_of(node), dtype, opset):
                return True
            if target.is_device and fails_on_device(node, dtype):
                return True
    return False


def fails_on_device(node: ir.Node, dtype: ir.DataType) -> bool:
    """Stock loads these on CUDA, and then fails the run."""
    if node.op_type == "Cast" and dtype == ir.DataType.BFLOAT16:
        result = graphs.data_type(graphs.attribute(node, "to"))
        return is_float8(result) and bool(graphs.attribute(node, "saturate", 1))
    reduces = node.op_type == "ScatterND" and graphs.attribute(node, "reduction", "none") != "none"
    return reduces and dtype not in _DEVICE_REDUCTIONS
