"""What a model needs after the rules have changed it."""

from __future__ import annotations

from functools import cache, partial

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, TARGET_KEY
from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.support import WHOLLY_PROBED
from ortweld.rewriter.analysis.twins import with_twins
from ortweld.rewriter.editing import workarounds
from ortweld.rewriter.editing.definitions import part_by_depth
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.naming import name_new_nodes
from ortweld.rewriter.opsets import lower_opset
from ortweld.rewriter.report import Report
from ortweld.rewriter.rules.einsum_sizes import name_doubtful_sizes
from ortweld.rewriter.validation import put_in_order

_IR_VERSION_WITH_OVERLOADS = 10


def finish(editor: Editor, report: Report) -> None:
    model = editor.model
    part_by_depth(editor)
    called = {node.op_identifier() for node in editor.nodes() if node.domain == DOMAIN}
    for identifier in [key for key in model.functions if key[0] == DOMAIN and key not in called]:
        del model.functions[identifier]
    _mend_declarations(editor, model.graph, None, in_loop=False)
    for node in editor.nodes("Einsum"):
        if editor.facts[node.outputs[0]].dtype and node.outputs[0] not in model.graph.outputs:
            name_doubtful_sizes(editor, node)
    for copy in filter(None, (graphs.made_by(value, "Identity") for value in model.graph.outputs)):
        if workarounds.shares_its_operand_with_a_gemm(editor, copy):
            workarounds.concatenate_operand(editor, copy)
    oldest = _IR_VERSION_WITH_OVERLOADS if DOMAIN in model.opset_imports else 4
    model.ir_version = max(model.ir_version, oldest)
    model.metadata_props[TARGET_KEY] = report.target
    lower_opset(model, report)
    put_in_order(editor)
    name_new_nodes(model.graph)


def _mend_declarations(editor: Editor, graph: ir.Graph, owner: str | None, in_loop: bool) -> None:
    """ONNX Runtime overrules a stale shape where its own inference disagrees. A rewrite changes
    what it can infer, so only sizes that are proven may stay declared.

    In a loop that goes for names too, since exporters declare the first iteration's."""
    values = [value for node in graph for value in node.outputs]
    twins = cache(partial(with_twins, editor.facts, graph))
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
        elif owner is None and _can_concatenate(editor, value) and value in twins():
            # It would remove an Identity, and then give the twin's readers the declared size.
            _part_from_readers(editor, value, proven, "Concat", axis=0)
        elif owner is None and (value.uses() or _is_read_in_its_definition(editor, value)):
            _part_from_readers(editor, value, proven, "Identity")
    for node in graph:
        for body in graphs.subgraphs(node):
            _mend_declarations(editor, body, node.op_type, in_loop or node.op_type == "Loop")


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
    node, position = value.producer(), value.index()
    assert node is not None and position is not None
    definition = editor.model.functions.get(node.op_identifier())
    return definition is not None and any(
        result.uses() for result in definition.outputs[position : position + 1]
    )


def _part_from_readers(
    editor: Editor, output: ir.Value, proven: ir.Shape | None, op_type: str, **attributes: int
) -> None:
    """The model's signature stays, but no node reads the value under a claim that is unproven."""
    node = output.producer()
    assert node is not None
    declared = editor.insert(node, op_type, [output], attributes).outputs[0]
    declared.name, output.name = output.name, declared.name
    declared.type, declared.shape, declared.doc_string = (
        output.type,
        output.shape,
        output.doc_string,
    )
    declared.metadata_props.update(output.metadata_props)
    outputs = editor.model.graph.outputs
    for position in [k for k, value in enumerate(outputs) if value is output]:
        outputs[position] = declared
    output.shape = proven
