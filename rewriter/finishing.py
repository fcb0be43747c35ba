"""What a model needs after the rules have changed it."""

from __future__ import annotations

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, TARGET_KEY
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.opsets import lower_opset
from ortweld.rewriter.report import Report
from ortweld.rewriter.validation import put_in_order

_IR_VERSION_WITH_OVERLOADS = 10


def finish(editor: Editor, report: Report) -> None:
    model = editor.model
    called = {node.op_identifier() for node in editor.nodes() if node.domain == DOMAIN}
    for identifier in [key for key in model.functions if key[0] == DOMAIN and key not in called]:
        del model.functions[identifier]
    for graph in graphs.all_graphs(model.graph):
        _mend_declarations(editor, graph)
    oldest = _IR_VERSION_WITH_OVERLOADS if DOMAIN in model.opset_imports else 4
    model.ir_version = max(model.ir_version, oldest)
    model.metadata_props[TARGET_KEY] = report.target
    lower_opset(model, report)
    put_in_order(editor)


def _mend_declarations(editor: Editor, graph: ir.Graph) -> None:
    """ONNX Runtime overrules a stale shape where its own inference disagrees. A rewrite changes
    what it can infer, so only sizes that are proven may stay declared."""
    is_main = graph is editor.model.graph
    for value in [value for node in graph for value in node.outputs]:
        if value.shape is None or _is_confirmed(editor, value):
            continue
        if not (is_main and value.is_graph_output()):
            _keep_what_is_proven(editor, value)
        elif _is_contradicted(editor, value):
            editor.declare(value)
        elif value.uses():
            _part_from_readers(editor, value)


def _is_confirmed(editor: Editor, value: ir.Value) -> bool:
    declared, shape = value.shape or (), editor.facts[value].shape
    if shape is None or len(shape) != len(declared):
        return False
    return all(a == b or not isinstance(a, int) for a, b in zip(declared, shape, strict=True))


def _is_contradicted(editor: Editor, value: ir.Value) -> bool:
    declared, shape = value.shape or (), editor.facts[value].shape
    if shape is None:
        return False
    pairs = zip(declared, shape, strict=False)
    return len(shape) != len(declared) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs
    )


def _keep_what_is_proven(editor: Editor, value: ir.Value) -> None:
    declared, shape = list(value.shape or ()), editor.facts[value].shape
    if shape is None or len(shape) != len(declared):
        value.shape = None
        return
    pairs = zip(declared, shape, strict=True)
    value.shape = ir.Shape(None if isinstance(a, int) and a != b else a for a, b in pairs)


def _part_from_readers(editor: Editor, output: ir.Value) -> None:
    """The model's signature stays, but no node reads a custom node's result under that claim."""
    node = output.producer()
    if node is None or node.domain != DOMAIN:
        return
    identity = editor.insert(node, "Identity", [output], {})
    declared = identity.outputs[0]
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
    _keep_what_is_proven(editor, output)
