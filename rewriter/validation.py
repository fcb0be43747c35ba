"""The last line of defence: checks that a rewritten model is one that ONNX Runtime can load."""

import functools
from typing import Any

import onnx_ir as ir

from ortweld import _native
from ortweld.customops.schemas import DOMAIN, INPUTS, TARGET_KEY
from ortweld.errors import ModelError
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.signatures import flaw_of, flaw_of_types, malformed
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.old_runtimes import is_refusal

_NATIVE_ATTRIBUTES = (ir.AttributeType.INT, ir.AttributeType.FLOAT, ir.AttributeType.STRING)


class InvalidGraph(Exception):
    """A bug in a rule, since the model was sound when it was read."""


def put_in_order(editor: Editor) -> None:
    """Sort the nodes, and then validate the model."""
    model = editor.model
    try:
        model.graph.sort()
    except ValueError as error:
        raise InvalidGraph("the graph has a cycle") from error
    _Validator(editor).check_graph(model.graph)
    for function in model.functions.values():
        if function.domain == DOMAIN and not is_refusal(function):
            _Validator(editor).check_graph(function.graph)


class _Validator:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._opset = editor.opset
        self._visible: dict[str | None, ir.Value] = {}

    def check_graph(self, graph: ir.Graph) -> None:
        """Each value is defined once, and before it is read."""
        outer = len(self._visible)
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
            self._define(value)
        names = [node.name for node in graph if node.name]
        if len(set(names)) < len(names):
            raise InvalidGraph("two nodes have one name")
        for node in graph:
            self._check_node(node)
        for value in graph.outputs:
            if self._visible.get(value.name) is not value:
                raise InvalidGraph(f"nothing defines the output {value.name!r}")
        while len(self._visible) > outer:
            self._visible.popitem()

    def _define(self, value: ir.Value) -> None:
        if value.name in self._visible:
            raise InvalidGraph(f"the value {value.name!r} is defined twice")
        self._visible[value.name] = value

    def _check_node(self, node: ir.Node) -> None:
        for value in node.inputs:
            if value is not None and self._visible.get(value.name) is not value:
                raise _fault(node, f"it reads {value.name!r}, which nothing before it defines")
        if flaw := flaw_of(node, self._opset):
            raise _fault(node, flaw)
        if node.domain == DOMAIN and node not in self._editor.welded_earlier:
            self._check_custom_node(node)
        for body in graphs.subgraphs(node):
            self.check_graph(body)
        for value in node.outputs:
            if value.name:
                self._define(value)

    def _check_custom_node(self, node: ir.Node) -> None:
        function = self._editor.model.functions.get(node.op_identifier())
        if function is None and node.overload:
            raise _fault(node, "its definition is missing")
        if function is not None and (
            len(function.outputs) != len(node.outputs) or len(function.inputs) < len(node.inputs)
        ):
            raise _fault(node, "it does not fit its definition")
        if problem := _load_error(self._editor, node):
            raise _fault(node, problem)


def check_types(editor: Editor) -> None:
    """A rewrite could replace a node that ONNX Runtime refuses for its types by one that runs."""
    if TARGET_KEY in editor.model.metadata_props:
        return  # its original was checked

    def type_of(value: ir.Value | None) -> ir.DataType:
        dtype = editor.facts[value].dtype
        is_disputed = value is not None and value.dtype not in (None, dtype)
        return ir.DataType.UNDEFINED if is_disputed else dtype

    for node in editor.nodes():
        dtypes = tuple(map(type_of, node.inputs))
        if flaw := flaw_of_types(graphs.op_of(node), editor.opset, dtypes):
            raise malformed(node.op_type, graphs.describe(node), flaw)


def check_earlier_nodes(editor: Editor) -> None:
    """A fault in a custom node that the model came with is the model's, and no rule's."""
    for node in editor.welded_earlier:
        values = filter(None, (*node.inputs, *node.outputs))
        is_known = node.op_type in INPUTS and all(editor.facts[value].dtype for value in values)
        if is_known and (problem := _load_error(editor, node)):
            raise ModelError(str(_fault(node, problem)))


def _load_error(editor: Editor, node: ir.Node) -> str | None:
    def type_of(value: ir.Value) -> int:
        return int(value.dtype or editor.facts[value].dtype)

    attributes = tuple(
        (name, attr.type, _native_value(attr)) for name, attr in node.attributes.items()
    )
    inputs = tuple(None if value is None else type_of(value) for value in node.inputs)
    # ONNX Runtime has only the declarations to go by for the outputs of a new node.
    declared = (type_of(v) if node in editor.welded_earlier else v.dtype for v in node.outputs)
    return _native_error(node.op_type, attributes, inputs, tuple(int(t or 0) for t in declared))


def _native_value(attr: ir.Attr) -> Any:
    if attr.type == ir.AttributeType.TENSOR and attr.value.dtype == ir.DataType.UINT8:
        return attr.value.tobytes()
    return attr.value if attr.type in _NATIVE_ATTRIBUTES else None


@functools.lru_cache(maxsize=256)
def _native_error(
    op_type: str,
    attributes: tuple[tuple[str, ir.AttributeType, Any], ...],
    inputs: tuple[int | None, ...],
    outputs: tuple[int, ...],
) -> str | None:
    """The attributes' types are part of the cache's key, since 1 equals 1.0."""
    values = {name: value for name, _, value in attributes}
    try:
        _native.validate_node(op_type, values, list(inputs), list(outputs))
    except _native.ProgramError as error:
        return str(error)
    return None


def _fault(node: ir.Node, problem: str) -> InvalidGraph:
    return InvalidGraph(f"the {node.op_type!r} node {graphs.describe(node)!r}: {problem}")
