"""Removes what does nothing and merges what is computed twice, so that rules can compare values.

The legacy exporter derives the same index anew for every layer, and wraps it in no-ops.
"""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from ortweld.rewriter.analysis.graphs import RANDOM_OPS, VIEW_OPS, op_of, operands, subgraphs
from ortweld.rewriter.analysis.onnx_inference import attribute_key
from ortweld.rewriter.analysis.shape_rules import slice_bounds
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.narrow_types import is_float8


def resolve_cast_like(editor: Editor) -> None:
    """A CastLike reads only the type of its second input, so rules see it as a Cast."""
    for node in editor.nodes("CastLike"):
        if len(operands(node)) == 2 and (dtype := editor.facts[node.inputs[1]].dtype):
            cast = editor.add(node, "Cast", operands(node)[0], to=dtype, **node.attributes)
            editor.replace(node.outputs, [cast])


def tidy(editor: Editor) -> None:
    first: dict[Hashable, ir.Value] = {}
    for node in editor.nodes():
        if (
            not op_of(node)
            or len(node.outputs) != 1
            or subgraphs(node)
            or node.op_type in RANDOM_OPS
        ):
            continue
        result = node.outputs[0]
        if result in editor.facts.fragile:
            continue
        if does_nothing(editor, node):
            editor.forward(result, operands(node)[0])
            continue
        key = _identity(editor, node)
        twin = first.setdefault(key, result)
        producer = twin.producer()
        if twin is not result and producer is not None and producer.graph in editor.scopes(node):
            editor.forward(result, twin)
        else:
            first[key] = result


def does_nothing(editor: Editor, node: ir.Node) -> bool:
    inputs, result = [editor.facts[value] for value in node.inputs], editor.facts[node.outputs[0]]
    if not inputs or node.inputs[0] is None:
        return False
    if node.op_type in ("Identity", "Concat", "Max", "Min", "Sum"):
        return len(inputs) == 1
    if node.op_type == "Cast":
        # A float8 Cast saturates infinities even when it keeps the type.
        return result.dtype == inputs[0].dtype != ir.DataType.UNDEFINED and not is_float8(
            result.dtype
        )
    if result.shape is None or result.shape != inputs[0].shape:
        return False
    if node.op_type == "Slice":
        bounds = slice_bounds(inputs)
        return bounds is not None and all(step > 0 for *_, step in bounds)
    return node.op_type in VIEW_OPS or node.op_type in ("Expand", "Tile")


def _identity(editor: Editor, node: ir.Node) -> Hashable:
    """Equal for nodes that compute the same thing."""

    def value_key(value: ir.Value | None) -> Hashable:
        fact = editor.facts[value]
        if fact.contents is not None:
            return fact.dtype, fact.shape, fact.contents
        return value if fact.scalar is None else (fact.dtype, fact.shape, fact.scalar.tobytes())

    result = node.outputs[0]
    if node.op_type == "Constant" or editor.facts[result].on_host:
        return value_key(result)
    return node.op_type, attribute_key(node), tuple(map(value_key, node.inputs))
