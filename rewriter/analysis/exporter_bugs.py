"""Finds the nodes that PyTorch's exporters write wrongly, by the way that they spell them.

This reads the graph as it was exported: tidying removes some of the evidence.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import graphs, indexing
from ortweld.rewriter.analysis.bag_loops import as_bag_loop
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands

SUSPECTS = ("Scatter", "ScatterElements", "ScatterND", "Loop")
OPSET_WITH_REDUCTIONS = 16
_NEVER_NEGATIVE_OPS = ("Relu", "Sigmoid", "Exp", "Abs", "Softmax")
_NAMES_SHOWN = 3


class Kind(enum.Enum):
    SUM = (
        "an overwrite of zeros whose result is added, as the legacy exporter writes index_add and "
        "index_put(accumulate=True), drops repeated indices"
    )
    MEAN = 'an overwrite, as the dynamo exporter writes scatter_reduce("mean"), takes no mean'
    MAX = "a maximum from 0, as the legacy exporter writes PyG's, turns negative maxima into 0"
    MIN = "a minimum from 0, as the legacy exporter writes PyG's, turns positive minima into 0"
    SOFTMAX = (
        "a softmax whose maximum starts from 0, as the legacy exporter writes PyG's, gives weights "
        "of 0 where all scores are very negative"
    )
    EMPTY_BAG = "a max EmbeddingBag, as the legacy exporter writes it, gives -inf for an empty bag"


@dataclass(frozen=True)
class Bug:
    kind: Kind
    node: ir.Node
    first: ir.Node | None = None
    """For an extreme, the scatter before it that fails to keep the zeros out of the result.
    For a bag, the reduction."""
    counts_data: bool = False
    """For a mean, `include_self`."""
    doubt: str | None = None
    """What the graph cannot tell."""


def find_bugs(suspects: Iterable[ir.Node], facts: Facts, opset: int) -> Iterator[Bug]:
    """`opset` is the one that the model was exported at."""
    for node in suspects:
        if node.op_type == "Loop":
            bug = _unfilled_bag(facts, node)
        elif attribute(node, "reduction", "none") != "none":
            bug = _clamped_extreme(facts, node)
        elif _is_from_dynamo(node):
            bug = _lost_mean(facts, node)
        else:
            bug = _lost_sum(facts, node, opset)
        if bug is not None:
            yield bug


def describe_bugs(bugs: Iterable[Bug]) -> list[str]:
    """One warning for each kind."""
    groups = defaultdict(list)
    for bug in bugs:
        groups[bug.kind, bug.doubt].append(graphs.describe(bug.node))
    warnings = []
    for (kind, doubt), names in groups.items():
        shown = ", ".join(map(repr, names[:_NAMES_SHOWN])) + ", ..." * (len(names) > _NAMES_SHOWN)
        subject = f"{len(names)} node{'s' * (len(names) > 1)} ({shown})"
        if doubt is None:
            warnings.append(f"{subject}: {kind.value}. --repair (repair=True) mends that")
        else:
            warnings.append(f"{subject}: {kind.value}. The graph cannot tell {doubt}")
    return warnings


def _is_from_dynamo(node: ir.Node) -> bool:
    return bool(_traced_call(node)) or (node.name or "").startswith("node_")


def _traced_call(node: ir.Node) -> str:
    return node.metadata_props.get("pkg.torch.onnx.fx_node", "")


def _lost_mean(facts: Facts, node: ir.Node) -> Bug | None:
    call, name = _traced_call(node), node.name or ""
    is_reduction = "aten.scatter_reduce" in call or name.startswith("node_scatter_reduce")
    if node.op_type != "ScatterElements" or not is_reduction:
        return None
    data, indices, updates = operands(node)
    # A scatter of one constant is the correct first half of include_self=False.
    if isinstance(indexing.fill_value(facts, updates), np.ndarray):
        return None
    if call:
        return Bug(Kind.MEAN, node, counts_data="include_self: False" not in call)
    first = made_by(data, "ScatterElements")
    # Nodes are named after the user's calls, and the exporter's own steps after their ops.
    if first and first.inputs[1] is indices and (first.name or "").startswith("node_Scatter"):
        return Bug(Kind.MEAN, node)
    if facts[data].foldable and facts[indices].foldable:
        doubt = "whether it was include_self=False: export it again, and keep the nodes' metadata"
        return Bug(Kind.MEAN, node, doubt=doubt)
    return Bug(Kind.MEAN, node, counts_data=True)


def _lost_sum(facts: Facts, node: ir.Node, opset: int) -> Bug | None:
    data, result = operands(node)[0], node.outputs[0]
    readers = result.consumers()
    if len(readers) != 1 or op_of(readers[0]) != "Add" or result.is_graph_output():
        return None
    base, addend = operands(readers[0])
    if addend is not result or base is result or not indexing.is_filled_with(facts, data, 0):
        return None
    if not _has_shape_of(facts, data, base):
        return None
    if node.op_type == "ScatterND":
        is_certain = _is_accumulating_put(node)
    else:
        # Before reductions, that was how scatter_add was written, and most often to zeros.
        to_zeros = opset < OPSET_WITH_REDUCTIONS and indexing.is_filled_with(facts, base, 0)
        is_certain = to_zeros or _is_index_add(node)
    doubt = "whether a sum was meant. If so, name each with --repair-node (repair_nodes=[...])"
    return Bug(Kind.SUM, node, doubt=None if is_certain else doubt)


def _has_shape_of(facts: Facts, zeros: ir.Value, base: ir.Value) -> bool:
    filling = made_by(zeros, "ConstantOfShape")
    shape = made_by(filling.inputs[0], "Shape") if filling else None
    if shape is not None and shape.inputs[0] is base:
        return True
    return facts[zeros].shape is not None and facts[zeros].shape == facts[base].shape


def _is_index_add(node: ir.Node) -> bool:
    """It expands the updates to one slice of the data, and then the index to the updates."""
    _, indices, updates = operands(node)
    base = node.outputs[0].consumers()[0].inputs[0]
    like = _expanded_like(updates)
    if like is not None and _expanded_like(indices) is updates:
        piece = made_by(like, "Slice")
        return piece is not None and piece.inputs[0] is base
    # For constant data it works out that slice's shape, which is 1 along the axis.
    expand = made_by(updates, "Expand")
    sizes = ir.convenience.get_const_tensor(operands(expand)[1]) if expand else None
    if sizes is None or sizes.size == 0 or _expanded_like(indices) is not updates:
        return False
    return bool(sizes.numpy().ravel()[attribute(node, "axis", 0) % sizes.size] == 1)


def _expanded_like(value: ir.Value) -> ir.Value | None:
    expand = made_by(value, "Expand")
    shape = made_by(expand.inputs[1], "Shape") if expand else None
    return shape.inputs[0] if shape else None


def _is_accumulating_put(node: ir.Node) -> bool:
    """It makes the zeros last. Zeros that the user made come before the updates are reshaped."""
    data, _, updates = operands(node)
    zeros, reshape = made_by(data, "ConstantOfShape"), made_by(updates, "Reshape")
    if zeros is None or reshape is None or len(data.consumers()) != 1 or node.graph is None:
        return False
    if zeros.graph is not node.graph or reshape.graph is not node.graph:
        return False
    order = [each for each in node.graph if each is zeros or each is reshape]
    return order == [reshape, zeros]


def _clamped_extreme(facts: Facts, node: ir.Node) -> Bug | None:
    """PyG first scatters the least of all updates, to displace the zeros. With a max it cannot."""
    reduction = attribute(node, "reduction")
    opposite = {"max": "ReduceMin", "min": "ReduceMax"}.get(reduction)
    data, indices, updates = (_origin(facts, value) for value in operands(node))
    first = made_by(data, "ScatterElements")
    if opposite is None or first is None or node.op_type != first.op_type:
        return None
    if any(attribute(first, name, 0) != attribute(node, name, 0) for name in ("reduction", "axis")):
        return None
    zeros, first_indices, fills = (_origin(facts, value) for value in operands(first))
    if first_indices is not indices or not indexing.is_filled_with(facts, zeros, 0):
        return None
    least = made_by(_filling(facts, fills), opposite)
    if least is None or least.inputs[0] is not updates:
        return None
    if reduction == "min":
        return Bug(Kind.MIN, node, first)
    source, _ = indexing.as_row_gather(facts, updates) or (updates, None)
    if op_of(source.producer()) in _NEVER_NEGATIVE_OPS:
        return None
    for reader in updates.consumers():
        gather = made_by(reader.inputs[-1], "Gather") if op_of(reader) == "Sub" else None
        if gather is not None and _origin(facts, operands(gather)[0]) is node.outputs[0]:
            return Bug(Kind.SOFTMAX, node, first)
    return Bug(Kind.MAX, node, first)


def _unfilled_bag(facts: Facts, node: ir.Node) -> Bug | None:
    found = as_bag_loop(facts, node)
    if found is None or found.reduction != "max" or found.zeroes_empty_bags:
        return None
    rows = made_by(found.reducer.inputs[0], "Gather")
    return (
        Bug(Kind.EMPTY_BAG, node, found.reducer)
        if rows and made_by(rows.inputs[1], "Slice")
        else None
    )


def _origin(facts: Facts, value: ir.Value) -> ir.Value:
    """Looks through the Ifs on the rank that the legacy exporter wraps a scatter_reduce in."""
    while node := made_by(value, "Identity", "If"):
        truth = facts[node.inputs[0]].truth
        if node.op_type == "Identity":
            value = operands(node)[0]
        elif truth is None:
            break
        else:
            branch = attribute(node, "then_branch" if truth else "else_branch")
            value = branch.outputs[node.outputs.index(value)]
    return value


def _filling(facts: Facts, value: ir.Value) -> ir.Value | None:
    """`torch.full` of a tensor's value adds that to zeros."""
    fill = indexing.fill_value(facts, value)
    if not isinstance(fill, ir.Value):
        return None
    if node := made_by(fill, "Add"):
        rest = [each for each in operands(node) if not indexing.is_filled_with(facts, each, 0)]
        fill = rest[0] if len(rest) == 1 else fill
    return indexing.without_views(fill)
