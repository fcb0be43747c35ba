"""Writes a subgraph as a DeviceIf's or DeviceLoop's model. docs/internals/ops.md has the format."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, NESTED_MODEL
from ortweld.rewriter.analysis import graphs, nesting
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.editing.branching import hoist_nodes
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.pruning import remove_unread
from ortweld.rewriter.naming import name_new_nodes
from ortweld.rewriter.opsets import lower_opset
from ortweld.rewriter.report import Report


def prepare_for_nesting(editor: Editor, node: ir.Node) -> None:
    """Leaves in the node's subgraphs only what their nested models compute."""
    for graph in graphs.subgraphs(node):
        graph.sort()
        # Even without `tidy`: what unread nodes read would be no input of the new node.
        remove_unread(editor, graph)
        hoist_nodes(editor, graph, nesting.foldable_nodes(editor.facts, list(graph)), node)


class NestedModel:
    """Nothing in it is the user's text, so equal layers give equal bytes and share a session."""

    def __init__(self, editor: Editor, branch: ir.Graph, results: Sequence[ir.Value]) -> None:
        self._editor, self._branch = editor, branch
        facts, own = editor.facts, list(branch)
        self._results = [nesting.source_of(result, own) for result in results]
        needed = set(graphs.nodes_between(self._results, lambda value: value.graph is not branch))
        self._nodes = nesting.with_settings(facts, [node for node in own if node in needed])
        self._repeated = [value for value in self._results if value.producer() not in needed]
        read = graphs.outer_reads(self._nodes)
        self._settings = [value for value in read if _is_held(facts, value)]
        self._operands = [value for value in read if not _is_held(facts, value)]
        self.inputs = list(dict.fromkeys(self._operands + self._repeated))

    def attributes(self, side: str, inputs: Sequence[ir.Value | None]) -> dict[str, Any]:
        """`inputs` has what the model reads in the place of each of the node's inputs."""
        name_new_nodes(self._branch)
        names = (graphs.describe(node).replace("\n", " ") for node in self._nodes)
        data = ir.to_proto(self._model(inputs)).SerializeToString()
        tensor = ir.tensor(np.frombuffer(data, np.uint8), name=NESTED_MODEL)
        return {f"{side}_model": tensor, f"{side}_names": "\n".join(names)}

    def _model(self, inputs: Sequence[ir.Value | None]) -> ir.Model:
        positions = {value: k for k, value in enumerate(inputs)}
        formals = {value: self._declared(f"x{positions[value]}", value) for value in self.inputs}
        constants = {
            value: ir.Value(name=f"c{k}", const_value=_plain(self._editor.facts[value].constant))
            for k, value in enumerate(self._settings)
        }
        copies = formals | constants
        nodes = []
        for k, node in enumerate(self._nodes):
            for value in node.outputs:
                name = value.name and f"v{len(copies)}"
                # ONNX Runtime has only declarations to go by for a custom node's results.
                is_custom = node.domain == DOMAIN
                copies[value] = self._declared(name, value) if is_custom else ir.Value(name=name)
            operands = [value and copies[value] for value in node.inputs]
            attributes = list(map(_plain_attribute, node.attributes.values()))
            outputs = [copies[value] for value in node.outputs]
            name = f"node_{k}_"
            nodes.append(
                ir.Node(node.domain, node.op_type, operands, attributes, outputs=outputs, name=name)
            )
        results = []
        for k, result in enumerate(self._results):
            if result in self._repeated:
                results.append(formals[result])
                continue
            copy = copies[result]
            if copy in results:
                nodes.append(ir.node("Identity", [copy], name=f"copy{k}"))
                copy = nodes[-1].outputs[0]
            copy.name, copy.type = f"y{k}", ir.TensorType(self._editor.facts[result].dtype)
            results.append(copy)
        return self._wrapped(formals.values(), results, nodes, list(constants.values()))

    def _wrapped(
        self,
        inputs: Iterable[ir.Value],
        outputs: list[ir.Value],
        nodes: list[ir.Node],
        constants: list[ir.Value],
    ) -> ir.Model:
        versions = self._editor.model.opset_imports
        opsets = {domain: versions[domain] for domain in sorted({"", *(n.domain for n in nodes)})}
        graph = ir.Graph(
            list(inputs), outputs, nodes=nodes, initializers=constants, opset_imports=opsets,
            name="branch",
        )  # fmt: skip
        model = ir.Model(graph, ir_version=max(self._editor.model.ir_version, 4))
        lower_opset(model, Report(self._editor.target.name))
        return model

    def _declared(self, name: str | None, original: ir.Value) -> ir.Value:
        value = ir.Value(name=name)
        self._editor.declare(value, like=original)
        if value.shape is not None:
            value.shape = ir.Shape(
                [size if isinstance(size, int) else None for size in value.shape]
            )
        return value


def _is_held(facts: Facts, value: ir.Value) -> bool:
    return facts[value].constant is not None and nesting.is_setting(facts[value])


def _plain(tensor: ir.TensorProtocol | None) -> ir.TensorProtocol:
    """In memory, and with no name or description."""
    assert tensor is not None
    return ir.tensor(tensor.numpy().copy(), tensor.dtype)


def _plain_attribute(attr: ir.Attr) -> ir.Attr:
    is_tensor = attr.type == ir.AttributeType.TENSOR
    return ir.Attr(attr.name, attr.type, _plain(attr.value) if is_tensor else attr.value)
