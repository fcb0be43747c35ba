"""ONNX Runtime does not check a declared shape, which may be stale, and yet computes by it."""

from collections.abc import Hashable
from functools import cache, partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.no_ops import does_nothing, node_key
from ortweld.rewriter.analysis.support import WHOLLY_PROBED
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.ort_bugs import seen_on
from ortweld.rewriter.ort_bugs.optimizer import copy_operand
from ortweld.rewriter.rules.rule import Finding

RESHAPING_OPS = ("Reshape", "Squeeze", "Unsqueeze")


@seen_on("1.26", "1.32")
def merged_view(editor: Editor, node: ir.Node) -> Finding | None:
    """It merges a run of views into one Reshape to their declared shape."""
    result, source = node.outputs[0], graphs.operands(node)[0]
    if not result.is_graph_output() or result.shape is None or not result.shape.is_static():
        return None
    is_merged = graphs.made_by(source, *RESHAPING_OPS) and editor.facts[source].rank
    if not is_merged or editor.facts[result].shape == tuple(result.shape):
        return None
    reason = "a copy keeps ONNX Runtime from holding it to its declared shape"
    return Finding(node, reason, partial(copy_operand, editor, node, op_type="Concat"))


@seen_on("1.20", "1.32")
def stale_shapes(
    editor: Editor, graph: ir.Graph, owner: str | None = None, in_loop: bool = False
) -> None:
    """ONNX Runtime overrules a stale shape where its own inference disagrees. A rewrite changes
    what it can infer, so only sizes that are proven may stay declared.

    In a loop that goes for names too, since exporters declare the first iteration's."""
    values = [value for node in graph for value in node.outputs]
    repeated = cache(partial(_repeated_values, editor.facts, graph))
    for value in values + list(graph.inputs[2:]) if owner == "Loop" else values:
        if value.shape is None:
            continue
        proven = _proven_part(editor, value, in_loop)
        if proven is not None and proven.dims == value.shape.dims:
            continue
        if not value.is_graph_output() or owner in ("If", "Loop"):
            value.shape = proven
        elif _is_contradicted(editor, value):
            editor.declare(value)
        elif owner is None and _can_concatenate(editor, value) and value in repeated():
            # It would remove an Identity, and then give an equal value the declared size.
            _part_from_readers(editor, value, proven, "Concat", axis=0)
        elif owner is None and (value.uses() or _is_read_in_its_definition(editor, value)):
            _part_from_readers(editor, value, proven, "Identity")
    for node in graph:
        for body in graphs.subgraphs(node):
            stale_shapes(editor, body, node.op_type, in_loop or node.op_type == "Loop")


def _proven_part(editor: Editor, value: ir.Value, doubts_names: bool) -> ir.Shape | None:
    declared, shape = list(value.shape or ()), editor.facts[value].shape
    if shape is None or len(shape) != len(declared):
        return None

    def holds(claim: int | ir.SymbolicDim, size: dims.Dim) -> bool:
        if isinstance(claim, int):
            return claim == size
        return not doubts_names or claim.value == dims.name_of(size)

    return ir.Shape(a if holds(a, b) else None for a, b in zip(declared, shape, strict=True))


def _is_contradicted(editor: Editor, value: ir.Value) -> bool:
    declared, shape = value.shape or (), editor.facts[value].shape
    if shape is None:
        return False
    pairs = zip(declared, shape, strict=False)
    return len(shape) != len(declared) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs
    )


def _can_concatenate(editor: Editor, value: ir.Value) -> bool:
    return bool(editor.facts[value].rank) and editor.facts[value].dtype in WHOLLY_PROBED


def _is_read_in_its_definition(editor: Editor, value: ir.Value) -> bool:
    node = graphs.producer_of(value)
    definition = editor.model.functions.get(node.op_identifier())
    pairs = zip(node.outputs, definition.outputs if definition else (), strict=False)
    return any(result.uses() for output, result in pairs if output is value)


def _part_from_readers(
    editor: Editor, output: ir.Value, proven: ir.Shape | None, op_type: str, **attributes: int
) -> None:
    """The model's signature stays, but no node reads the value under a claim that is unproven."""
    declared = editor.insert(graphs.producer_of(output), op_type, [output], attributes).outputs[0]
    declared.type = output.type
    editor.replace_output(output, declared)
    output.shape = proven


def _repeated_values(facts: Facts, graph: ir.Graph) -> set[ir.Value | None]:
    """The values that more than one node computes, which it may merge."""
    firsts: dict[Hashable, ir.Node] = {}
    same: dict[ir.Value | None, ir.Value | None] = {}
    repeated: set[ir.Value] = set()
    for node in graph:
        if graphs.op_of(node) == "Constant" or graphs.subgraphs(node):
            continue
        inputs = [same.get(value, value) for value in node.inputs]
        if graphs.op_of(node) and does_nothing(facts, node):
            same[node.outputs[0]] = inputs[0]
            continue
        first = firsts.setdefault(node_key(facts, node, inputs), node)
        same.update(zip(node.outputs, first.outputs, strict=False))
        repeated.update(() if first is node else first.outputs)
    return {value for value, first in same.items() if first in repeated}
