"""A graph holds float4e2m1, float8e8m0 and the fnuz types as float32, if stock lacks a node in them
or they are imitated.

    Pad(Cast<float4e2m1>(x))          ->   Pad(x, rounded by arithmetic)
    DequantizeLinear(w: float4e2m1)   ->   Mul(Gather(the 16 values, w: uint4), scale)
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.customops.arrays import storage_of
from ortweld.errors import ModelError
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import QUANTIZING_OPS, attribute, op_of, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import TO_FLOAT32, emulate
from ortweld.rewriter.editing.imitation import (
    Converter,
    as_bits,
    record_signature,
    with_element_type,
)
from ortweld.rewriter.editing.pruning import prune
from ortweld.rewriter.narrow_types import SMALL_FLOATS
from ortweld.rewriter.rules.quantization import spell_out, stored_type
from ortweld.rewriter.rules.rule import Finding

_ON_STOCK = {
    DataType.FLOAT4E2M1: ("Constant", "Shape"),
    DataType.FLOAT8E8M0: ("Constant", "Shape", "Cast"),
    **dict.fromkeys(
        (DataType.FLOAT8E4M3FNUZ, DataType.FLOAT8E5M2FNUZ),
        ("Constant", "Shape", "Cast", "Identity", "Transpose", "Reshape", *QUANTIZING_OPS),
    ),
}


def _users(editor: Editor, dtype: DataType) -> list[ir.Node]:
    facts = editor.facts
    return [
        n for n in editor.nodes() if any(facts[x].dtype == dtype for x in (*n.inputs, *n.outputs))
    ]


def search(editor: Editor) -> Iterator[Finding]:
    for dtype in SMALL_FLOATS:
        users = _users(editor, dtype) if editor.facts.has_any([dtype]) else []
        is_imitated = dtype in editor.imitated
        lacking = [n for n in users if is_imitated or op_of(n) not in _ON_STOCK[dtype]]
        if not lacking:
            continue
        name = dtype.name.lower()
        if obstacle := _obstacle(editor, dtype, users):
            if is_imitated:
                raise ModelError(f"cannot imitate the type: {obstacle}")
            yield Finding(lacking[0], obstacle)
        else:
            reason = f"{name} is held as float32 in {len(users)} nodes"
            yield Finding(lacking[0], reason, partial(_rewrite, editor, dtype))


def _obstacle(editor: Editor, dtype: DataType, users: list[ir.Node]) -> str | None:
    graph = editor.model.graph
    ends = [x for x in (*graph.inputs, *graph.outputs) if x.type and x.type.dtype == dtype]
    if not all(isinstance(value.type, ir.TensorType) for value in ends):
        return "an input or output holds it in a container"
    if ends and dtype == DataType.FLOAT4E2M1 and dtype not in editor.imitated:
        return "ONNX Runtime cannot pass a float4e2m1 input or output: use --imitate e2m1"
    for node in users:
        is_untyped = not all(editor.facts[value].dtype for value in node.outputs)
        is_conversion = node.op_type in ("BitCast", *QUANTIZING_OPS)
        if op_of(node) in ("", "QLinearMatMul", "CastLike") or (is_conversion and is_untyped):
            return f"the {node.op_type!r} node {graphs.describe(node)!r} needs it"
    return None


def _rewrite(editor: Editor, dtype: DataType) -> None:
    facts, graph = editor.facts, editor.model.graph
    for node in _users(editor, dtype):
        # Stock on CUDA cannot dequantize blocks of 8-bit types.
        by_blocks = node.op_type == "DequantizeLinear" and attribute(node, "block_size")
        if by_blocks or (node.op_type in QUANTIZING_OPS and stored_type(editor, node) == dtype):
            spell_out(editor, node)
        elif node.op_type in QUANTIZING_OPS:
            halves = (DataType.FLOAT16, DataType.BFLOAT16)
            emulate(editor, node, {dtype: DataType.FLOAT} | {t: TO_FLOAT32[t] for t in halves})
        prune(editor)
    users = _users(editor, dtype)
    values = {x for x in graphs.all_values(graph) if dtype in (facts[x].dtype, x.dtype)}
    for value in values:
        if facts[value].dtype == dtype:
            facts[value] = replace(facts[value], dtype=DataType.FLOAT, constant=None)
        if value.type is not None:
            value.type = with_element_type(value.type, DataType.FLOAT)
    for node in users:
        _convert(editor, node, dtype, values)
    signature = [x.name for x in (*graph.inputs, *graph.outputs) if x in values]
    for position, value in enumerate(graph.outputs):
        if value in values and value.producer() is not None:
            _give_back(editor, position, dtype)
    for each in list(graphs.all_graphs(graph)):
        given = [*(graph.inputs if each is graph else ()), *each.initializers.values()]
        for value in dict.fromkeys(x for x in given if x in values):
            _take_in(editor, each, value, dtype)
    if dtype in editor.imitated:
        record_signature(editor.model, dict.fromkeys(signature, dtype.numpy().name))
    prune(editor)
    editor.facts = Facts(editor.model)


def _convert(editor: Editor, node: ir.Node, dtype: DataType, values: set[ir.Value]) -> None:
    converter, gives_it = Converter(editor, node, dtype), node.outputs[0] in values
    if node.op_type == "Cast" and gives_it:
        settings = bool(attribute(node, "saturate", 1)), attribute(node, "round_mode", "up")
        result = converter.rounded(operands(node)[0], *settings)
    elif node.op_type == "BitCast":
        x = operands(node)[0]
        x = converter.encoded(x) if x in values else x
        to = storage_of(dtype) if gives_it else attribute(node, "to")
        x = x if editor.facts[x].dtype == to else editor.add(node, "BitCast", x, to=to)
        result = converter.decoded(x) if gives_it else x
    else:
        node.attributes.update(graphs.attributes_in_float32(node, [dtype]))
        return
    editor.replace(node.outputs, [result])
    if gives_it:
        values.add(result)


def _take_in(editor: Editor, graph: ir.Graph, value: ir.Value, dtype: DataType) -> None:
    """An input or an initializer is converted before the first node."""
    tensor = value.const_value
    if tensor is not None and graph is not editor.model.graph:
        value.const_value = ir.tensor(tensor.numpy().astype("f4"), name=value.name)
        return
    is_signature = value.is_graph_input() or value.is_graph_output()
    stored = dtype if is_signature and dtype not in editor.imitated else storage_of(dtype)
    value.type = ir.TensorType(stored)
    editor.facts[value] = replace(editor.facts[value], dtype=stored)
    if tensor is not None and stored != dtype:
        value.const_value = as_bits(tensor)
    readers = list(value.uses())
    if stored == dtype:
        wide = editor.add(graph[0], "Cast", value, to=DataType.FLOAT)
    else:
        wide = Converter(editor, graph[0], dtype).decoded(value)
    for reader, position in readers:
        reader.replace_input_with(position, wide)


def _give_back(editor: Editor, position: int, dtype: DataType) -> None:
    graph = editor.model.graph
    value = graph.outputs[position]
    last = graphs.producer_of(editor.add(graph[-1], "Identity", value))
    graph.append(last)
    if dtype in editor.imitated:
        result = Converter(editor, last, dtype).encoded(value)
    else:
        result = editor.add(last, "Cast", value, to=dtype, saturate=0)
    result.type = ir.TensorType(editor.facts[result].dtype)
    editor.replace_output(value, result)
