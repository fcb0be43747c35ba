"""Moves a model to another opset, where its nodes mean the same."""

import logging

import onnx
import onnx_ir as ir

from ortweld.errors import ModelError, first_cause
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


def with_raised_opset(original: ir.Model, opset: int) -> ir.Model:
    """A copy, converted by ONNX. Raises a ModelError if that cannot be done, or would be wrong."""
    from onnxscript import version_converter  # slow to import, and seldom needed

    nodes = [node for body in graphs.bodies(original) for node in graphs.all_nodes(body)]
    if original.opset_imports[""] == 10 and any(map(_resizes_to_nearest, nodes)):
        # ONNX Runtime rounds up there when it shrinks, and the converter always rounds down.
        raise ModelError("ONNX's converter would change the results of a Resize")
    if original.opset_imports[""] in (11, 12) and any(map(_resizes_in_a_dropped_mode, nodes)):
        # Before onnx 1.24 the converter keeps the mode, which makes the model invalid.
        raise ModelError("opset 13 dropped the coordinate mode of a Resize")
    model = original.clone()
    # It logs a warning even where all goes well, and a traceback where it does not.
    logger = logging.getLogger(version_converter.__name__)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        version_converter.convert_version(model, opset, fallback=True)
    except (ir.passes.PassError, RuntimeError, ValueError) as error:
        raise ModelError(f"ONNX's converter failed: {first_cause(error)}") from error
    finally:
        logger.disabled = was_disabled
    if model.opset_imports.get("") != opset:
        raise ModelError("ONNX's converter failed")
    _name_scatters_like(model, original)
    return model


def _resizes_to_nearest(node: ir.Node) -> bool:
    return graphs.op_of(node) == "Resize" and graphs.attribute(node, "mode", "nearest") == "nearest"


def _resizes_in_a_dropped_mode(node: ir.Node) -> bool:
    return bool(graphs.attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn")


def _name_scatters_like(model: ir.Model, original: ir.Model) -> None:
    """The converter turns each Scatter into a ScatterElements without a name."""
    olds = [n for n in graphs.all_nodes(original.graph) if graphs.op_of(n) == "Scatter"]
    news = [n for n in graphs.all_nodes(model.graph) if graphs.op_of(n) == "ScatterElements"]
    if len(olds) == len(news):
        for old, new in zip(olds, news, strict=True):
            new.name = graphs.describe(old)
