"""Making custom nodes. Each carries the standard nodes it stands for, as a model-local function."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, INPUTS, OPSET_VERSION, TYPE_NAMES
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import emulate_all
from ortweld.rewriter.narrow_types import NARROW
from ortweld.rewriter.report import Report


def weld(
    editor: Editor,
    anchor: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    results: Sequence[ir.Value],
    attributes: Mapping[str, Any],
) -> ir.Node:
    """Put a custom node before `anchor` that computes `results` from `inputs`.

    The nodes between the two become its definition. They may read nothing else but constants.
    """
    overload = _define(editor, op_type, inputs, results)
    inputs = [value and _in_scope(editor, anchor, value) for value in inputs]
    node = editor.insert(anchor, op_type, inputs, attributes, len(results), DOMAIN)
    node.overload = overload
    for result, output in zip(results, node.outputs, strict=True):
        editor.facts[output] = replace(editor.facts[result], foldable=False)
        if result in editor.facts.fragile:
            editor.facts.fragile.add(output)
        editor.declare(output)
    return node


def weld_in_place(
    editor: Editor,
    anchor: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    results: Sequence[ir.Value],
    attributes: Mapping[str, Any],
) -> ir.Node:
    """Like `weld`, and the new node takes over the results' readers and the anchor's identity."""
    node = weld(editor, anchor, op_type, inputs, results, attributes)
    node.name = anchor.name or node.name
    node.doc_string = anchor.doc_string
    node.metadata_props.update(anchor.metadata_props)
    editor.replace(results, node.outputs)
    return node


def weld_scatter(
    editor: Editor,
    anchor: ir.Node,
    op_type: str,
    inputs: Mapping[str, ir.Value | None],
    definition: ir.Value,
    attributes: Mapping[str, Any],
) -> None:
    """Replace `anchor` by an op of the scatter family, whose definition was built from `inputs`."""
    attributes = {**attributes, **index_attributes(editor)}
    if (dtype := editor.facts[definition].dtype) in editor.imitated:
        attributes["type"] = TYPE_NAMES[dtype]
    editor.replace(anchor.outputs, [definition])
    made = definition.producer()
    assert made is not None
    made.name, made.doc_string = anchor.name, anchor.doc_string
    made.metadata_props.update(anchor.metadata_props)
    ordered = [inputs.get(name) for name in INPUTS[op_type]]
    weld_in_place(editor, made, op_type, ordered, [definition], attributes)


def index_attributes(editor: Editor) -> dict[str, int]:
    attributes = {} if editor.options.index_check else {"check": 0}
    return {**attributes, "deterministic": 1} if editor.options.deterministic else attributes


def _in_scope(editor: Editor, anchor: ir.Node, value: ir.Value) -> ir.Value:
    """A constant of a branch that the node takes in has to move out of it."""
    tensor = editor.facts[value].constant
    if tensor is None or value.graph in editor.scopes(anchor):
        return value
    return editor.constant(tensor.numpy())


def _define(
    editor: Editor, op_type: str, inputs: Sequence[ir.Value | None], results: Sequence[ir.Value]
) -> str:
    """Add the function unless an equal one is there, and give its overload."""
    body = _Copier(editor).function_body(inputs, results)
    overload = hashlib.sha256(ir.serde.serialize_graph(body).SerializeToString()).hexdigest()[:16]
    editor.model.opset_imports[DOMAIN] = OPSET_VERSION
    if (DOMAIN, op_type, overload) not in editor.model.functions:
        if any(value.dtype in NARROW for value in graphs.all_values(body)):
            _emulate(editor, body)
        for value in (*body.inputs, *(value for node in body for value in node.outputs)):
            value.type = None
        function = ir.Function(DOMAIN, op_type, overload, graph=body, attributes=())
        editor.model.functions[function.identifier()] = function
    return overload


def _emulate(editor: Editor, body: ir.Graph) -> None:
    """A definition has to run on stock ONNX Runtime too."""
    options = replace(editor.options, imitate=None)
    model = ir.Model(body, ir_version=editor.model.ir_version)
    emulate_all(Editor(model, options, Report(options.target)))


class _Copier:
    """Copies nodes under numbered names, so that equal definitions come out equal."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._copies: dict[ir.Value, ir.Value] = {}
        self._constants: list[ir.Node] = []
        self._count = 0

    def function_body(
        self, inputs: Sequence[ir.Value | None], results: Sequence[ir.Value]
    ) -> ir.Graph:
        formals = [self._new_value(value) for value in inputs]
        nodes = self._copy_nodes(self._needed(results))
        outputs = [self._copies[result] for result in results]
        opsets = {"": self._editor.opset}
        return ir.Graph(
            formals, outputs, nodes=self._constants + nodes, opset_imports=opsets, name="body"
        )

    def _needed(self, results: Sequence[ir.Value]) -> list[ir.Node]:
        """The nodes behind the results, producers first."""
        ordered: dict[ir.Node, None] = {}

        def visit(value: ir.Value) -> None:
            node = value.producer()
            if node is None or node in ordered or value in self._copies:
                return
            if value in results or self._editor.facts[value].constant is None:
                for read in graphs.reads(node):
                    visit(read)
                ordered[node] = None

        for result in results:
            visit(result)
        return list(ordered)

    def _new_value(self, original: ir.Value | None) -> ir.Value:
        dtype = self._editor.facts[original].dtype
        value = ir.Value(name=f"v{self._count}", type=ir.TensorType(dtype) if dtype else None)
        self._count += 1
        if original is not None:
            self._copies[original] = value
        return value

    def _operand(self, value: ir.Value | None) -> ir.Value | None:
        if value is not None and value not in self._copies:
            tensor = self._editor.facts[value].constant
            assert tensor is not None, "a definition reads a value that is not an input"
            attributes = {"value": ir.tensor(tensor.numpy().copy())}
            self._constants.append(
                ir.node("Constant", [], attributes, outputs=[self._new_value(value)])
            )
        return None if value is None else self._copies[value]

    def _copy_nodes(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        copies = []
        for node in nodes:
            inputs = [self._operand(value) for value in node.inputs]
            attributes = [self._copy_attribute(attr) for attr in node.attributes.values()]
            outputs = [self._new_value(value) for value in node.outputs]
            copies.append(ir.Node("", node.op_type, inputs, attributes, outputs=outputs))
        return copies

    def _copy_attribute(self, attr: ir.Attr) -> ir.Attr:
        if attr.type != ir.AttributeType.GRAPH:
            return attr
        branch = attr.as_graph()
        nodes, outputs = self._copy_nodes(branch), []
        for result in branch.outputs:
            outputs.append(self._new_value(None))
            outputs[-1].type = ir.TensorType(self._editor.facts[result].dtype)
            nodes.append(ir.node("Identity", [self._operand(result)], outputs=outputs[-1:]))
        return ir.AttrGraph(attr.name, ir.Graph([], outputs, nodes=nodes, name=attr.name))
