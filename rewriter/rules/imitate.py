"""Every tensor of an imitated type becomes the unsigned integer that holds the same bits.

    x: bf16 -> Gather -> Compute   ->   x: uint16 -> Gather -> Compute

By now only ortweld's kernels compute on such tensors, and stock nodes only move them. A Cast
that no kernel could take, as in a SequenceMap, is spelled in standard nodes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN
from ortweld.errors import ModelError
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.graphs import MOVING_OPS, holds_containers
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.imitation import (
    Converter,
    as_bits,
    record_signature,
    with_element_type,
)
from ortweld.rewriter.narrow_types import STORAGE, is_float8
from ortweld.rewriter.rules.rule import Finding

_TYPE_BLIND_OPS = MOVING_OPS | {"Constant", "BitCast", "If", "Loop", "Scan"}


def search(editor: Editor) -> Iterator[Finding]:
    types, facts = editor.imitated & STORAGE.keys(), editor.facts
    if not types:
        return
    graph = editor.model.graph
    values = [v for v in graphs.all_values(graph) if {facts[v].dtype, v.dtype} & types]
    if values and len(graph):
        reason = f"{len(values)} tensors are stored as unsigned integers"
        yield Finding(graph[0], reason, partial(_rewrite, editor, values))


def _rewrite(editor: Editor, values: list[ir.Value]) -> None:
    model, types = editor.model, editor.imitated
    signature = {
        value.name: value.dtype.numpy().name
        for value in (*model.graph.inputs, *model.graph.outputs)
        if value.dtype in types and isinstance(value.type, ir.TensorType)
    }
    imitated = set(values)
    casts = []
    for node in editor.nodes():
        if imitated.isdisjoint((*node.inputs, *node.outputs)):
            continue
        if graphs.op_of(node) in ("Cast", "CastLike"):
            casts.append((node, editor.facts[node.inputs[0]].dtype, _result_type(editor, node)))
        else:
            _imitate_node(editor, node)
    for value in values:
        if (fact := editor.facts[value]).dtype in types:
            editor.facts[value] = replace(fact, dtype=STORAGE[fact.dtype], constant=None)
        if value.type is not None and value.type.dtype in types:
            value.type = with_element_type(value.type, STORAGE[value.type.dtype])
        if value.const_value is not None:
            value.const_value = as_bits(value.const_value)
    for node, source, result in casts:
        _spell_cast(editor, node, source, result)
    record_signature(model, signature)


def _result_type(editor: Editor, cast: ir.Node) -> ir.DataType:
    return editor.facts[cast.inputs[1] if cast.op_type == "CastLike" else cast.outputs[0]].dtype


def _spell_cast(editor: Editor, node: ir.Node, source: ir.DataType, result: ir.DataType) -> None:
    """The types are the real ones, which the node's values no longer have."""
    types = editor.imitated & STORAGE.keys()
    value = graphs.operands(node)[0]
    if source in types:
        value = Converter(editor, node, source).decoded(value)
    if result not in types:
        editor.set_input(node, 0, value)
        return
    saturate = is_float8(result) and bool(graphs.attribute(node, "saturate", 1))
    value = editor.add(node, "Cast", value, to=ir.DataType.FLOAT)
    editor.replace(node.outputs, [Converter(editor, node, result).encoded(value, saturate)])


def _imitate_node(editor: Editor, node: ir.Node) -> None:
    if node.domain == DOMAIN:
        # Its definition needs the real type, of which nothing may remain.
        node.overload = ""
    elif graphs.op_of(node) not in _TYPE_BLIND_OPS and not _is_typed_container(editor, node):
        raise ModelError(
            f"cannot imitate the type: the {node.op_type!r} node {graphs.describe(node)!r} needs it"
        )
    types = editor.imitated
    for name, attr in list(node.attributes.items()):
        if attr.type == ir.AttributeType.TENSOR and attr.value.dtype in types:
            node.attributes[name] = ir.AttrTensor(name, as_bits(attr.value))
        elif attr.type == ir.AttributeType.INT and name in ("to", "dtype") and attr.value in types:
            node.attributes[name] = ir.AttrInt64(name, STORAGE[ir.DataType(attr.value)])


def _is_typed_container(editor: Editor, node: ir.Node) -> bool:
    """Past a value of unknown type, stock nodes would take the bits for numbers."""
    return holds_containers(node) and all(
        value.type or editor.facts[value].type_only != Fact() for value in node.outputs
    )
