"""Walking a ModelProto, and finding what in it onnx-ir would lose."""

from collections.abc import Iterable, Iterator, Sequence

import onnx

Body = onnx.GraphProto | onnx.FunctionProto
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def bodies(model: onnx.ModelProto) -> Iterator[Body]:
    """Every graph and function, at any depth."""
    pending: list[Body] = [*model.functions]
    for info in model.training_info:
        pending += (info.initialization, info.algorithm)
    pending.append(model.graph)
    while pending:
        body = pending.pop()
        yield body
        pending.extend(graph for node in body.node for graph in subgraphs(node))


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for body in bodies(model) for node in body.node)


def replace_node(body: Body, position: int, new: Sequence[onnx.NodeProto]) -> None:
    del body.node[position]
    for node in reversed(new):
        body.node.insert(position, node)


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for body in bodies(model):
        sparse: list[onnx.SparseTensorProto] = []
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            sparse += body.sparse_initializer
        for attribute in _attributes(body):
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
            if attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
            sparse += attribute.sparse_tensors
        for each in sparse:
            yield from (
                getattr(each, part) for part in ("values", "indices") if each.HasField(part)
            )


def clear_data(tensor: onnx.TensorProto) -> None:
    for field in _DATA_FIELDS:
        tensor.ClearField(field)  # type: ignore[arg-type, unused-ignore]


def unrepresentable(model: onnx.ModelProto) -> str | None:
    """Something in the model that would not survive a trip through onnx-ir."""
    if model.training_info:
        return "training information"
    for body in bodies(model):
        values = [*body.value_info]
        if isinstance(body, onnx.GraphProto):
            if body.sparse_initializer:
                return "sparse initializers"
            values += (*body.input, *body.output)
        types = [value.type for value in values]
        for attribute in _attributes(body):
            if attribute.HasField("sparse_tensor") or attribute.sparse_tensors:
                return "sparse constants"
            if not attribute.type:
                return "attributes with no type"
            if attribute.ref_attr_name and attribute.type in (attribute.GRAPH, attribute.GRAPHS):
                return "functions that take a graph as an attribute"
            if not _are_text(attribute.strings):
                return "string attributes that are not UTF-8"
            if attribute.HasField("tp"):
                types.append(attribute.tp)
            types += attribute.type_protos
        if any(map(_is_map_or_opaque, types)):
            return "map or opaque types"
    return None


def _attributes(body: Body) -> Iterator[onnx.AttributeProto]:
    if isinstance(body, onnx.FunctionProto):
        yield from body.attribute_proto
    for node in body.node:
        yield from node.attribute


def _are_text(strings: Iterable[bytes]) -> bool:
    return all(each.decode(errors="ignore").encode() == each for each in strings)


def _is_map_or_opaque(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _is_map_or_opaque(getattr(kind, which).elem_type)
    return which in ("map_type", "opaque_type")
