"""A bf16 network of depthwise or grouped convolutions is computed in float32 from end to end.

    Conv(Clip(Conv<group>(x, u)), w)
        ->   Cast<bf16>(Conv(Clip(Conv<group>(Cast<float>(x), Cast<float>(u))), Cast<float>(w)))

Its weights are few, and its products too shallow to gain by 16 bits. Stock widens them at load, and
keeps its blocked layout from one convolution to the next. A rounding between them would break that.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, op_of
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import emulate, is_emulable
from ortweld.rewriter.rules.rule import Finding

# One convolution in this many must have groups. EfficientNet has one in five.
_MOST_PER_GROUPED = 8
# These may have large weights, which stay in 16 bits.
_PRODUCTS = ("MatMul", "Gemm", "Einsum", "ConvTranspose", "LSTM", "GRU", "RNN")


def search(editor: Editor) -> Iterator[Finding]:
    applies = editor.target.relayouts_convolutions and DataType.BFLOAT16 not in editor.imitated
    if not (applies and editor.has("Conv") and editor.facts.has_any([DataType.BFLOAT16])):
        return
    for graph in list(graphs.all_graphs(editor.model.graph)):
        for nodes in _networks(editor.facts, graph):
            convolutions = [node for node in nodes if node.op_type == "Conv"]
            grouped = [node for node in convolutions if attribute(node, "group", 1) != 1]
            if 1 < len(convolutions) <= _MOST_PER_GROUPED * len(grouped):
                reason = f"it has groups, so {len(convolutions)} convolutions stay in float32"
                yield Finding(grouped[0], reason, partial(_widen, editor, nodes))


def _can_join(facts: Facts, node: ir.Node) -> bool:
    if not is_emulable(node) or node.op_type in (*_PRODUCTS, *graphs.QUANTIZING_OPS):
        return False
    result = facts[node.outputs[0]]
    if op_of(node) == "Conv" and result.rank != 4:
        return False
    return result.dtype == DataType.BFLOAT16 and not result.foldable


def _networks(facts: Facts, graph: ir.Graph) -> list[list[ir.Node]]:
    """Convolutions that lead to one another, with the nodes between them, in the graph's order."""
    joinable = {node for node in graph if _can_join(facts, node)}
    convolutions = [node for node in graph if node in joinable and node.op_type == "Conv"]
    after = graphs.reachable(convolutions, lambda node: joinable.intersection(node.successors()))
    before = graphs.reachable(convolutions, lambda node: joinable.intersection(node.predecessors()))
    between = set(after).intersection(before)

    def neighbours(node: ir.Node) -> set[ir.Node]:
        return between.intersection((*node.predecessors(), *node.successors()))

    network_of: dict[ir.Node, list[ir.Node]] = {}
    networks: list[list[ir.Node]] = []
    for node in filter(between.__contains__, graph):
        if node not in network_of:
            networks.append([])
            network_of.update(dict.fromkeys(graphs.reachable([node], neighbours), networks[-1]))
        network_of[node].append(node)
    return networks


def _widen(editor: Editor, nodes: Sequence[ir.Node]) -> None:
    wide: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        twin = emulate(editor, node, {DataType.BFLOAT16: DataType.FLOAT})
        for position, value in enumerate(node.inputs):
            if value is not None and value in wide:
                editor.set_input(twin, position, wide[value])
        for result, old in zip(twin.outputs, node.outputs, strict=True):
            if editor.facts[old].dtype == DataType.BFLOAT16:
                wide.update((cast.outputs[0], result) for cast in result.consumers())
    # A rounded copy is not to be made only for its shape.
    for rounded, value in wide.items():
        for reader in rounded.consumers():
            if op_of(reader) in ("Shape", "Size"):
                editor.set_input(reader, 0, value)
