"""A custom node's definition: the standard nodes that it stands for, as a model-local function."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, OPSET_VERSION
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.loops import LOOP_OPS
from ortweld.rewriter.analysis.onnx_inference import attribute_key
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import (
    WHERE_WIDENING,
    emulate,
    float_widening,
    integer_widening,
)
from ortweld.rewriter.editing.pruning import prune
from ortweld.rewriter.narrow_types import NARROW
from ortweld.rewriter.ort_bugs.functions import hide_size_names, number_values, shared_size_names
from ortweld.rewriter.ort_bugs.fusions import is_captured
from ortweld.rewriter.ort_bugs.table import guard_definition


def define(
    editor: Editor, op_type: str, inputs: Sequence[ir.Value | None], results: Sequence[ir.Value]
) -> str:
    """Add the function that computes `results` from `inputs`, and give its overload.

    The nodes between the two may read nothing else but constants. Equal functions are added once.
    """
    nodes = graphs.nodes_between(
        results,
        lambda v: v in inputs or (v not in results and editor.facts[v].constant is not None),
    )
    captured = [k for k, value in enumerate(results) if is_captured(editor, value)]
    unnamed = shared_size_names(editor, inputs, nodes)
    summary = _Summary(editor, inputs).of(nodes, results), captured, unnamed
    overload = hashlib.sha256(repr((editor.definition_prefix, summary)).encode()).hexdigest()[:16]
    editor.model.opset_imports[DOMAIN] = OPSET_VERSION
    if (DOMAIN, op_type, overload) not in editor.model.functions:
        body = _Copier(editor).function_body(inputs, nodes, results)
        for position in unnamed:
            hide_size_names(body, position)
        _make_runnable(editor, body, captured)
        number_values(editor, body)
        for value in (*body.inputs, *(value for node in body for value in node.outputs)):
            value.type = None
        function = ir.Function(DOMAIN, op_type, overload, graph=body, attributes=())
        editor.model.functions[function.identifier()] = function
    return overload


def _make_runnable(editor: Editor, body: ir.Graph, captured: Sequence[int]) -> None:
    """A definition has to run on stock ONNX Runtime too."""
    types = {value.dtype for value in graphs.all_values(body)}
    clips = any(node.op_type == "Clip" for node in graphs.all_nodes(body))
    nests = editor.target.is_device and any(graphs.subgraphs(node) for node in body)
    if types.isdisjoint(NARROW) and types.isdisjoint(WHERE_WIDENING) and not (clips or nests):
        return
    model = ir.Model(body, ir_version=editor.model.ir_version)
    inner = Editor(model, replace(editor.options, imitate=None))
    for node in inner.nodes():
        if widening := float_widening(inner, node) or integer_widening(inner, node):
            emulate(inner, node, widening)
            prune(inner)
    guard_definition(inner, captured)


class _Summary:
    """Plain data that is equal for equal definitions, and much cheaper to make than they are."""

    def __init__(self, editor: Editor, inputs: Sequence[ir.Value | None]) -> None:
        self._facts = editor.facts
        self._types = [int(self._facts[value].dtype) for value in inputs]
        self._numbers = {value: k for k, value in enumerate(inputs)}
        self._count = len(inputs)

    def of(self, nodes: Iterable[ir.Node], results: Iterable[ir.Value]) -> Hashable:
        steps = tuple(map(self._node, nodes))
        return tuple(self._types), steps, tuple(map(self._value, results))

    def _node(self, node: ir.Node) -> Hashable:
        inputs = tuple(map(self._value, node.inputs))
        if node.op_type == "If":
            details: Hashable = tuple(self.of(b, b.outputs) for b in graphs.branches(node))
        elif node.op_type in LOOP_OPS:
            details = self._loop(node)
        else:
            details = attribute_key(node)
        self._number(node.outputs)
        return node.op_type + node.overload, inputs, details, len(node.outputs)

    def _loop(self, node: ir.Node) -> Hashable:
        body = graphs.attribute(node, "body")
        settings = [(name, attr.value) for name, attr in node.attributes.items() if name != "body"]
        shapes = [_fixed_sizes(self._facts[value]) for value in (*body.inputs, *body.outputs)]
        self._number(body.inputs)
        return repr((settings, shapes)), self.of(body, body.outputs)

    def _number(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            self._numbers[value] = self._count
            self._count += 1

    def _value(self, value: ir.Value | None) -> Hashable:
        if value is None or value in self._numbers:
            return value and self._numbers[value]
        tensor = self._facts[value].constant
        assert tensor is not None, "a definition reads a value that is not an input"
        return int(tensor.dtype), tensor.shape.numpy(), tensor.tobytes()


class _Copier:
    """Copies nodes under numbered names."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._copies: dict[ir.Value, ir.Value] = {}
        self._constants: list[ir.Node] = []
        self._count = 0
        self._domains = {"": None}

    def function_body(
        self,
        inputs: Sequence[ir.Value | None],
        nodes: Sequence[ir.Node],
        results: Sequence[ir.Value],
    ) -> ir.Graph:
        formals = [self._new_value(value) for value in inputs]
        copies = self._copy_nodes(nodes)
        outputs = [self._copies[result] for result in results]
        opsets = {domain: self._editor.model.opset_imports[domain] for domain in self._domains}
        return ir.Graph(
            formals, outputs, nodes=self._constants + copies, opset_imports=opsets, name="body"
        )

    def _new_value(self, original: ir.Value | None) -> ir.Value:
        dtype = self._editor.facts[original].dtype
        name = f"{self._editor.definition_prefix}{self._count}"
        value = ir.Value(name=name, type=ir.TensorType(dtype) if dtype else None)
        self._count += 1
        if original is not None:
            self._copies[original] = value
        return value

    def _operand(self, value: ir.Value | None) -> ir.Value | None:
        if value is not None and value not in self._copies:
            tensor = self._editor.facts[value].constant
            assert tensor is not None
            attributes = {"value": ir.tensor(tensor.numpy().copy())}
            self._constants.append(
                ir.node("Constant", [], attributes, outputs=[self._new_value(value)])
            )
        return None if value is None else self._copies[value]

    def _copy_nodes(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        copies = []
        for node in nodes:
            inputs = [self._operand(value) for value in node.inputs]
            if node.domain == DOMAIN:
                copies += self._expand(node, inputs)
                continue
            self._domains[node.domain] = None
            attributes = [self._copy_attribute(node, attr) for attr in node.attributes.values()]
            outputs = [self._new_value(value) for value in node.outputs]
            copies.append(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs))
        return copies

    def _expand(self, call: ir.Node, inputs: Sequence[ir.Value | None]) -> list[ir.Node]:
        """A custom node gets no types inside a function, so its definition stands in for it."""
        function = self._editor.model.functions[call.op_identifier()]
        self._editor.facts.enter(call)
        pairs = zip(function.inputs, inputs, strict=False)
        self._copies.update((formal, actual) for formal, actual in pairs if actual is not None)
        copies = self._copy_nodes(function)
        results = (self._copies[value] for value in function.outputs)
        self._copies.update(zip(call.outputs, results, strict=True))
        return copies

    def _copy_attribute(self, node: ir.Node, attr: ir.Attr) -> ir.Attr:
        if attr.type != ir.AttributeType.GRAPH:
            return attr
        graph = attr.as_graph()
        inputs = [self._new_value(value) for value in graph.inputs]
        nodes, outputs = self._copy_nodes(graph), []
        for result in graph.outputs:
            outputs.append(self._new_value(None))
            outputs[-1].type = ir.TensorType(self._editor.facts[result].dtype)
            nodes.append(ir.node("Identity", [self._operand(result)], outputs=outputs[-1:]))
        # ONNX Runtime needs the ranks of a Loop's counter and condition, and of stacked results.
        if node.op_type == "Loop":
            for copy, given in zip(inputs[:2], graph.inputs, strict=False):
                copy.shape = ir.Shape([1] if given.shape else [])
        if node.op_type in LOOP_OPS:
            for copy, result in zip(outputs, graph.outputs, strict=True):
                sizes = _fixed_sizes(self._editor.facts[result])
                copy.shape = None if sizes is None else ir.Shape(sizes)
        return ir.AttrGraph(attr.name, ir.Graph(inputs, outputs, nodes=nodes, name=attr.name))


def _fixed_sizes(fact: Fact) -> list[int | None] | None:
    if fact.shape is None:
        return None
    return [size if isinstance(size, int) else None for size in fact.shape]
