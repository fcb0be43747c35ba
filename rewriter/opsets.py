"""Moves a model to an opset that ONNX Runtime can load it at, where its nodes mean the same."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.signatures import schema_of
from ortweld.rewriter.report import Report

OLDEST_OPSET = 9
NEWEST_LOADABLE_OPSET = 28
_OPSET_THAT_ALL_LOAD = 21
"""The newest of ONNX Runtime 1.20."""
_SCATTERS_WITHOUT_MEAN = 18


def lower_opset(model: ir.Model, report: Report) -> None:
    """Opset 29 has the mean reduction, but ONNX Runtime cannot load it yet.

    The model goes as low as its nodes allow, since each opset shuts out some older runtimes.
    """
    opset = model.opset_imports.get("", 0)
    if not NEWEST_LOADABLE_OPSET < opset <= onnx.defs.onnx_opset_version():
        return
    bodies = graphs.bodies(model)
    nodes = (node for body in bodies for node in graphs.all_nodes(body) if node.domain == "")
    lowest = max([_OPSET_THAT_ALL_LOAD, *(_unchanged_since(node, opset) for node in nodes)])
    if lowest > NEWEST_LOADABLE_OPSET:
        return
    for body in bodies:
        body.opset_imports[""] = lowest
    its_ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", lowest)])
    model.ir_version = min(model.ir_version, its_ir_version)
    report.warnings.append(
        f"the opset was lowered from {opset} to {lowest}, which ONNX Runtime can load and where "
        "these nodes mean the same"
    )


def _unchanged_since(node: ir.Node, opset: int) -> int:
    if node.op_type in ("ScatterElements", "ScatterND"):
        return opset if graphs.attribute(node, "reduction") == "mean" else _SCATTERS_WITHOUT_MEAN
    schema = schema_of(node.op_type, opset)
    return opset if schema is None else schema.since_version
