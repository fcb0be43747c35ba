"""Finds the nodes that exporters write wrongly, and says whether the file proves it.

A structure alone proves nothing, since a model that is right can have it too. A proof is the name
or metadata that the exporter gave a node, or a spelling that only the exporter's own code writes.
This reads the graph as it was exported: tidying removes some of the evidence.
"""

import enum
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs, indexing, lost_sums
from ortweld.rewriter.analysis.bag_loops import as_bag_loop
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands

_NEVER_NEGATIVE_OPS = ("Relu", "Sigmoid", "Exp", "Abs", "Softmax")
_TRACED_MEAN = re.compile(r"aten\.scatter_reduce\.two\]\(args = \(.*, mean\), kwargs")


class Kind(enum.Enum):
    SUM = (
        "an overwrite of zeros whose result is added, as the legacy exporter writes index_add and "
        "index_put(accumulate=True), drops repeated indices"
    )
    SCATTER_ND = "an overwrite of zeros, as tf2onnx writes tf.scatter_nd, drops repeated indices"
    MEAN = 'an overwrite, as the dynamo exporter writes scatter_reduce("mean"), takes no mean'
    MAX = "a maximum from 0, as the legacy exporter writes PyG's, turns negative maxima into 0"
    MIN = "a minimum from 0, as the legacy exporter writes PyG's, turns positive minima into 0"
    SOFTMAX = (
        "a softmax whose maximum starts from 0, as the legacy exporter writes PyG's, gives weights "
        "of 0 where all scores are very negative"
    )
    EMPTY_BAG = "a max EmbeddingBag, as the legacy exporter writes it, gives -inf for an empty bag"


class Doubt(enum.Enum):
    """What the file cannot tell."""

    SUM = "whether a sum was meant"
    SOURCE = "whether the source computed the same"
    INCLUDE_SELF = "whether it was include_self=False"
    SHARED = "which of its readers want the overwrite that the exporter merged it with"

    @property
    def can_be_confirmed(self) -> bool:
        """Whether the repair is known, once the user says that the node is wrong."""
        return self in (Doubt.SUM, Doubt.SOURCE)


@dataclass(frozen=True)
class Bug:
    kind: Kind
    node: ir.Node
    first: ir.Node | None = None
    """For an extreme, the scatter before it that fails to keep the zeros out of the result.
    For a bag, the reduction."""
    counts_data: bool = False
    """For a mean, `include_self`."""
    doubt: Doubt | None = None
    """None if the file proves the bug."""


class _Export:
    """What is known of the file that a node lies in."""

    def __init__(self, model: ir.Model, facts: Facts, opset: int) -> None:
        self.facts = facts
        self.opset = opset
        self.producer = model.producer_name
        self.previous = {
            after: before
            for graph in graphs.all_graphs(model.graph)
            for before, after in itertools.pairwise(graph)
        }

    def is_legacy(self, node: ir.Node) -> bool:
        """Whether PyTorch's TorchScript-based exporter wrote the node."""
        return self.producer == "pytorch" and not _is_from_dynamo(node)


def has_suspects(model: ir.Model) -> bool:
    """A quick look, which needs no facts and no well-formed nodes."""
    nodes = (node for body in graphs.bodies(model) for node in graphs.all_nodes(body))
    return any(_detector_for(node, model.producer_name) for node in nodes)


def find_bugs(model: ir.Model, facts: Facts, opset: int) -> Iterator[Bug]:
    """`opset` is the one that the model was exported at."""
    export = _Export(model, facts, opset)
    for node in graphs.all_nodes(model.graph):
        detector = _detector_for(node, export.producer)
        if detector and (bug := detector(export, node)):
            yield bug


def _detector_for(
    node: ir.Node, producer: str | None
) -> Callable[[_Export, ir.Node], Bug | None] | None:
    op = op_of(node)
    if op == "Loop":
        # A loop that a user scripts collects its results in a state. The exporter's has none.
        return _unfilled_bag if len(node.inputs) == 2 else None
    if op not in ("Scatter", "ScatterElements", "ScatterND") or not node.outputs:
        return None
    reduction = attribute(node, "reduction", "none")
    if reduction != "none":
        is_extreme = op == "ScatterElements" and reduction in ("max", "min")
        return _clamped_extreme if is_extreme and not _is_from_dynamo(node) else None
    if producer == "tf2onnx":
        return _lost_scatter_nd if op == "ScatterND" else None
    if _is_from_dynamo(node):
        return _lost_mean if op == "ScatterElements" and _may_be_mean(node) else None
    return _lost_sum if lost_sums.addition_of(node) else None


def _is_from_dynamo(node: ir.Node) -> bool:
    return bool(_traced_call(node)) or (node.name or "").startswith("node_")


def _traced_call(node: ir.Node) -> str:
    return node.metadata_props.get("pkg.torch.onnx.fx_node", "")


def _may_be_mean(node: ir.Node) -> bool:
    """The exporter names the last node of a call after it, and the others after their ops."""
    if call := _traced_call(node):
        return bool(_TRACED_MEAN.search(call))
    return _is_named_scatter_reduce(node)


def _is_named_scatter_reduce(node: ir.Node) -> bool:
    return bool(re.fullmatch(r"node_scatter_reduce(_\d+)*", node.name or ""))


def _lost_mean(export: _Export, node: ir.Node) -> Bug | None:
    facts = export.facts
    data, indices, updates = operands(node)
    # With include_self=False, the call starts with a scatter of zeros, which is right.
    if indexing.is_filled_with(facts, updates, 0) and not _is_named_scatter_reduce(node):
        return None
    if call := _traced_call(node):
        doubt = Doubt.SHARED if _is_also_an_overwrite(node) else None
        return Bug(Kind.MEAN, node, counts_data="include_self: False" not in call, doubt=doubt)
    doubt = None if export.producer == "pytorch" else Doubt.SOURCE
    first = made_by(data, "ScatterElements", "ScatterND")
    if first and first.inputs[1] is indices and (first.name or "").startswith("node_Scatter"):
        return Bug(Kind.MEAN, node, doubt=doubt)
    # A tool may have respelled the scatter of zeros, or folded it into the data.
    is_respelled = first is not None and indexing.is_filled_with(facts, operands(first)[2], 0)
    if is_respelled or (facts[data].foldable and facts[indices].foldable):
        doubt = Doubt.INCLUDE_SELF
    return Bug(Kind.MEAN, node, counts_data=True, doubt=doubt)


def _is_also_an_overwrite(node: ir.Node) -> bool:
    """The exporter merges equal nodes, so a mean and a `scatter` of the same operands become one.

    A reader of the `scatter` then still names it in its traced call, and does not name the mean.
    """
    own_name = _traced_call(node).partition(" ")[0]
    for reader in node.outputs[0].consumers():
        names = re.findall(r"%scatter\w*", _traced_call(reader).partition("args = ")[2])
        if own_name not in names and any(re.fullmatch(r"%scatter(_\d+)?", n) for n in names):
            return True
    return False


def _lost_sum(export: _Export, node: ir.Node) -> Bug | None:
    if not lost_sums.is_added_overwrite(export.facts, node):
        return None
    is_spelled_so = lost_sums.is_proven(export.facts, node, export.opset, export.previous)
    is_proven = is_spelled_so and export.is_legacy(node)
    return Bug(Kind.SUM, node, doubt=None if is_proven else Doubt.SUM)


def _lost_scatter_nd(export: _Export, node: ir.Node) -> Bug | None:
    """tf2onnx keeps the names of TensorFlow's ops, and names a node of its own as `Op__7`."""
    data = operands(node)[0]
    if not indexing.is_filled_with(export.facts, data, 0):
        return None
    name = (node.name or "").rpartition("/")[2]
    if re.fullmatch(r"ScatterNd(_\d+)*", name):
        return Bug(Kind.SCATTER_ND, node)
    zeros = made_by(data, "ConstantOfShape")
    if zeros is None or name.startswith(("TensorScatterUpdate", "ScatterND__")):
        return None
    # The user chose the name. Then the zeros tell, as tf.scatter_nd has no op that makes them.
    if zeros.name and not re.search(r"(^|/)ConstantOfShape__\d+$", zeros.name):
        return None
    # Zeros with several readers may have been merged with the user's.
    is_proven = bool(name and zeros.name) and len(data.uses()) == 1
    return Bug(Kind.SCATTER_ND, node, doubt=None if is_proven else Doubt.SUM)


def _clamped_extreme(export: _Export, node: ir.Node) -> Bug | None:
    """PyG first scatters the least of all updates, to displace the zeros. With a max it cannot.

    It does that only while it is exported. Otherwise it passes include_self=False.
    """
    facts = export.facts
    reduction = attribute(node, "reduction")
    data, indices, updates = (_origin(facts, value) for value in operands(node))
    first = made_by(data, "ScatterElements")
    if first is None:
        return None
    if any(attribute(first, name, 0) != attribute(node, name, 0) for name in ("reduction", "axis")):
        return None
    zeros, first_indices, fills = (_origin(facts, value) for value in operands(first))
    if first_indices is not indices or not indexing.is_filled_with(facts, zeros, 0):
        return None
    fill = indexing.fill_value(facts, fills)
    if not isinstance(fill, ir.Value):
        return None
    argument = indexing.argument_of_full(facts, fill)
    opposite = "ReduceMin" if reduction == "max" else "ReduceMax"
    least = made_by(indexing.without_views(argument or fill), opposite)
    if least is None or least.inputs[0] is not updates:
        return None
    kind = _kind_of_extreme(facts, node, updates)
    if kind is None:
        return None
    # PyG's fill is `torch.full((1,), least).expand_as(updates)`.
    is_proven = export.is_legacy(node) and argument is not None and facts[fill].shape == (1,)
    return Bug(kind, node, first, doubt=None if is_proven else Doubt.SOURCE)


def _kind_of_extreme(facts: Facts, node: ir.Node, updates: ir.Value) -> Kind | None:
    """None if starting from 0 does no harm."""
    if attribute(node, "reduction") == "min":
        return Kind.MIN
    source, _ = indexing.as_row_gather(facts, updates) or (updates, None)
    if op_of(source.producer()) in _NEVER_NEGATIVE_OPS:
        return None
    for reader in updates.consumers():
        gather = made_by(reader.inputs[-1], "Gather") if op_of(reader) == "Sub" else None
        if gather is not None and _origin(facts, operands(gather)[0]) is node.outputs[0]:
            return Kind.SOFTMAX
    return Kind.MAX


def _unfilled_bag(export: _Export, node: ir.Node) -> Bug | None:
    found = as_bag_loop(export.facts, node)
    if found is None or found.reduction != "max" or found.zeroes_empty_bags:
        return None
    rows = made_by(found.reducer.inputs[0], "Gather")
    if rows is None or made_by(rows.inputs[1], "Slice") is None:
        return None
    doubt = None if export.is_legacy(node) else Doubt.SOURCE
    return Bug(Kind.EMPTY_BAG, node, found.reducer, doubt=doubt)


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
