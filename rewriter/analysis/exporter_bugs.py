"""Signatures of PyTorch exporter bugs. The graph no longer says what was meant, so no rewrite can
mend them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, describe, op_of, operands
from ortweld.rewriter.analysis.row_scatters import as_row_scatter, with_reset

_NEVER_NEGATIVE_OPS = ("Relu", "Sigmoid", "Exp", "Abs", "Softmax")


def exporter_warnings(scatters: Iterable[ir.Node], facts: Facts) -> Iterator[str]:
    for node in scatters:
        if _is_lost_mean(facts, node):
            yield (
                f"{describe(node)}: scatter_reduce was exported with no reduction, as the dynamo "
                'exporter does for "mean", so the last update wins. Divide a sum by a count.'
            )
        if _is_lost_accumulation(facts, node):
            yield (
                f"{describe(node)}: this overwrites zeros and adds the result, as the legacy "
                "exporter writes index_add, so repeated indices are dropped. "
                "Export with dynamo=True."
            )
        if effect := _effect_of_clamped_maximum(facts, node):
            yield (
                f"{describe(node)}: this maximum starts from 0, as the legacy exporter writes "
                f"PyG's, so {effect}. Export with dynamo=True."
            )


def _is_lost_mean(facts: Facts, node: ir.Node) -> bool:
    if attribute(node, "reduction", "none") != "none" or node.op_type != "ScatterElements":
        return False
    # A scatter of one constant is the correct first half of include_self=False.
    if isinstance(indexing.fill_value(facts, operands(node)[2]), np.ndarray):
        return False
    origin = node.metadata_props.get("pkg.torch.onnx.fx_node", "")
    return "aten.scatter_reduce" in origin or (node.name or "").startswith("node_scatter_reduce")


def _is_lost_accumulation(facts: Facts, node: ir.Node) -> bool:
    data, result = operands(node)[0], node.outputs[0]
    if attribute(node, "reduction", "none") != "none" or not indexing.is_filled_with(
        facts, data, 0
    ):
        return False
    readers = result.consumers()
    if len(readers) != 1 or op_of(readers[0]) != "Add":
        return False
    return all(facts[value].shape == facts[result].shape for value in operands(readers[0]))


def _effect_of_clamped_maximum(facts: Facts, node: ir.Node) -> str | None:
    scatter = as_row_scatter(facts, node.outputs[0])
    if scatter is None or scatter.reduction != "max":
        return None
    whole = with_reset(facts, scatter)
    has_no_reset = whole is not scatter and whole.reset is None
    if not has_no_reset or not indexing.is_filled_with(facts, whole.data, 0):
        return None
    source, _ = indexing.as_row_gather(facts, scatter.updates) or (scatter.updates, None)
    if op_of(source.producer()) in _NEVER_NEGATIVE_OPS:
        return None
    users = (user for reader in node.successors() for user in reader.successors())
    if any(op_of(user) == "Sub" and scatter.updates in user.inputs for user in users):
        return "a softmax over scores that are all very negative gives weights of 0"
    return "negative maxima come out as 0"
