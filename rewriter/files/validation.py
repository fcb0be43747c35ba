"""Refuses graphs that no runtime could load. onnx.checker would also refuse some that run."""

import math
from collections import ChainMap

import onnx
import onnx_ir as ir

from ortweld.errors import ModelError
from ortweld.rewriter.analysis.signatures import malformed
from ortweld.rewriter.files import protos
from ortweld.rewriter.preparation import MAX_NESTING

_COMPLEX_TYPES = (onnx.TensorProto.COMPLEX64, onnx.TensorProto.COMPLEX128)
_VALUE_FIELDS = {
    "f": onnx.AttributeProto.FLOAT,
    "i": onnx.AttributeProto.INT,
    "s": onnx.AttributeProto.STRING,
    "t": onnx.AttributeProto.TENSOR,
    "g": onnx.AttributeProto.GRAPH,
    "floats": onnx.AttributeProto.FLOATS,
    "ints": onnx.AttributeProto.INTS,
    "strings": onnx.AttributeProto.STRINGS,
    "tensors": onnx.AttributeProto.TENSORS,
    "graphs": onnx.AttributeProto.GRAPHS,
}


def check_names(model: onnx.ModelProto) -> None:
    """Every name that is read must be defined, and only once in its graph."""
    for body in (model.graph, *model.functions):
        _check_body(body, ChainMap(), 0)


def check_attributes(model: onnx.ModelProto) -> None:
    """Finds what ONNX Runtime refuses, and onnx-ir would silently drop as it reads the model."""
    for body in protos.bodies(model):
        for node in body.node:
            # It takes a Constant's value, and a function's attributes by name, before it checks.
            if node.op_type == "Constant":
                continue
            if flaw := _flaw_of_attributes(node, may_repeat=isinstance(body, onnx.FunctionProto)):
                name = node.name or next(iter(node.output), node.op_type)
                raise malformed(node.op_type, name, flaw)


def _flaw_of_attributes(node: onnx.NodeProto, may_repeat: bool) -> str | None:
    names = set()
    for attribute in node.attribute:
        if attribute.name in names and not may_repeat:
            return f"it has the attribute {attribute.name!r} twice"
        names.add(attribute.name)
        for field, _ in attribute.ListFields():
            if _VALUE_FIELDS.get(field.name, attribute.type) != attribute.type:
                return f"its attribute {attribute.name!r} holds a value of the wrong type"
    return None


def byte_size(tensor: onnx.TensorProto) -> int:
    """What the tensor's type and shape call for."""
    try:
        bits = ir.DataType(tensor.data_type).bitwidth
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"the tensor {tensor.name!r} has the unusable type {tensor.data_type}"
        ) from error
    if any(dim < 0 for dim in tensor.dims):
        raise ModelError(f"the tensor {tensor.name!r} has a negative dimension")
    return -(-math.prod(tensor.dims) * bits // 8)


def check_inline_tensor(tensor: onnx.TensorProto) -> None:
    if tensor.data_type == onnx.TensorProto.STRING:
        return
    needed = byte_size(tensor)
    if tensor.HasField("raw_data"):
        fits = len(tensor.raw_data) == needed
    else:
        entries = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
        count = math.prod(tensor.dims) * (2 if tensor.data_type in _COMPLEX_TYPES else 1)
        # Types below 8 bits may be packed, a byte to an entry.
        fits = min(needed, count) <= entries <= count
    if not fits:
        raise ModelError(f"the data of the tensor {tensor.name!r} does not fit its type and shape")


def _check_body(body: protos.Body, outer: ChainMap[str, None], depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs are nested too deeply: the limit is {MAX_NESTING} levels")
    if isinstance(body, onnx.GraphProto):
        given = [value.name for value in body.input]
        given += (tensor.name for tensor in body.initializer)
        given += (sparse.values.name for sparse in body.sparse_initializer)
        results = [value.name for value in body.output]
    else:
        given, results = list(body.input), list(body.output)
    defined = dict.fromkeys(given)
    for node in body.node:
        for name in filter(None, node.output):
            if name in defined:
                raise ModelError(f"the value {name!r} is defined twice")
            defined[name] = None
    visible = outer.new_child(defined)
    for node in body.node:
        for name in filter(None, node.input):
            if name not in visible:
                raise ModelError(
                    f"the node {node.name or node.op_type!r} reads {name!r}, which nothing defines"
                )
        for graph in protos.subgraphs(node):
            _check_body(graph, visible, depth + 1)
    for name in results:
        if name not in visible:
            raise ModelError(f"nothing defines the output {name!r}")
