"""Moves a model to an opset that ONNX Runtime can load it at, where its nodes mean the same."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.signatures import schema_of
from ortweld.rewriter.report import Report

OLDEST_OPSET = 9
NEWEST_LOADABLE_OPSET = 28


def lower_opset(model: ir.Model, report: Report) -> None:
    """Opset 29 has the mean reduction, but ONNX Runtime cannot load it yet."""
    opset = model.opset_imports.get("", 0)
    if not NEWEST_LOADABLE_OPSET < opset <= onnx.defs.onnx_opset_version():
        return
    bodies = graphs.bodies(model)
    if all(_is_unchanged_since(node, opset) for body in bodies for node in graphs.all_nodes(body)):
        for body in bodies:
            body.opset_imports[""] = NEWEST_LOADABLE_OPSET
        report.warnings.append(
            f"the opset was lowered from {opset} to {NEWEST_LOADABLE_OPSET}, which ONNX Runtime "
            "can load and where these nodes mean the same"
        )


def _is_unchanged_since(node: ir.Node, opset: int) -> bool:
    if graphs.op_of(node) in ("ScatterElements", "ScatterND"):
        return bool(graphs.attribute(node, "reduction") != "mean")
    schema = schema_of(node.op_type, opset)
    return node.domain != "" or (
        schema is not None and schema.since_version <= NEWEST_LOADABLE_OPSET
    )
