"""What ONNX's own inference claims of one node, with symbolic sizes carried through.

Its shapes are not all ONNX Runtime's: `shape_rules.trusted_shape` says which are.
"""

from collections.abc import Hashable, Mapping, Sequence

import onnx
import onnx_ir as ir
from onnx import helper

from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.dims import Dim
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.signatures import schema_of
from ortweld.rewriter.narrow_types import NARROW

UNSTATED = dims.fresh()
"""Stands in a claimed shape for every size that ONNX cannot state."""
# What the binding makes of the C++ exceptions that an invalid node sets off.
_FAILURES = (onnx.checker.ValidationError, ValueError, IndexError, RuntimeError)
_PLAIN_ATTRIBUTES = (ir.AttributeType.INT, ir.AttributeType.STRING)


def attribute_key(node: ir.Node) -> Hashable:
    """Equal for nodes with equal attributes."""
    return tuple(
        (name, attr.value)
        if attr.type in _PLAIN_ATTRIBUTES
        else ir.serde.serialize_attribute(attr).SerializeToString()
        for name, attr in sorted(node.attributes.data.items())
    )


class OnnxInference:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._names: dict[Dim, str] = {}
        self._dims: dict[str, Dim] = {}
        self._claims: dict[Hashable, list[Fact] | None] = {}

    def infer(self, node: ir.Node, inputs: Sequence[Fact]) -> list[Fact] | None:
        """The outputs' types and shapes: None if ONNX cannot tell, [] if it rejects the node."""
        key = (
            node.domain,
            node.op_type,
            attribute_key(node),
            tuple(value is None for value in node.inputs),
            tuple((fact.dtype, fact.shape, tuple(fact.integers or [None])) for fact in inputs),
            len(node.outputs),
        )
        if key not in self._claims:
            found = self._run(node, inputs, node.attributes)
            self._claims[key] = found or self._run_in_float32(node, inputs) or found
        return self._claims[key]

    def types_of_call(
        self, node: ir.Node, function: ir.Function, inputs: Sequence[Fact]
    ) -> list[Fact]:
        types = [self._to_proto(f.type_only) if f.dtype else onnx.TypeProto() for f in inputs]
        attributes = [ir.serde.serialize_attribute(attr) for attr in node.attributes.values()]
        try:
            found = onnx.shape_inference.infer_function_output_types(
                ir.serde.serialize_function(function), types, attributes
            )
        except (onnx.shape_inference.InferenceError, *_FAILURES):
            found = [onnx.TypeProto()] * len(function.outputs)
        return [self._to_fact(proto).type_only for proto in found]

    def _run_in_float32(self, node: ir.Node, inputs: Sequence[Fact]) -> list[Fact] | None:
        """For nodes like a bf16 Conv at opset 20, which exporters write and ONNX rejects."""
        named = [graphs.type_named_by(attr) for attr in node.attributes.values()]
        given = (*named, *(fact.dtype for fact in inputs))
        narrow = next((ir.DataType(dtype) for dtype in given if dtype in NARROW), None)
        if narrow is None:
            return None
        widened = [Fact(ir.DataType.FLOAT, f.shape) if f.dtype in NARROW else f for f in inputs]
        claims = self._run(node, widened, graphs.attributes_in_float32(node, NARROW))
        if not claims or (narrow not in named and inputs[0].dtype == ir.DataType.FLOAT):
            return claims
        return [Fact(narrow, f.shape) if f.dtype == ir.DataType.FLOAT else f for f in claims]

    def _run(
        self, node: ir.Node, inputs: Sequence[Fact], attributes: Mapping[str, ir.Attr]
    ) -> list[Fact] | None:
        opsets = self._model.opset_imports
        schema = schema_of(node.op_type, opsets.get(node.domain, 0), node.domain)
        names = ["" if value is None else f"x{k}" for k, value in enumerate(node.inputs)]
        given = {name: fact for name, fact in zip(names, inputs, strict=True) if name}
        if schema is None or not all(fact.dtype for fact in given.values()):
            return None
        types = {name: self._to_proto(fact) for name, fact in given.items()}
        outputs = [f"y{k}" for k in range(len(node.outputs))]
        proto = helper.make_node(node.op_type, names, outputs, domain=node.domain)
        proto.attribute.extend(map(ir.serde.serialize_attribute, attributes.values()))
        data = {
            name: helper.make_tensor(name, fact.dtype, [len(numbers)] if fact.rank else [], numbers)
            for name, fact in given.items()
            if (numbers := fact.integers) is not None
        }
        imports = [helper.make_opsetid(*item) for item in opsets.items()]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, data, opset_imports=imports
            )
        except onnx.shape_inference.InferenceError:
            return []
        except _FAILURES:
            return None
        return [self._to_fact(found.get(name, onnx.TypeProto())) for name in outputs]

    def _to_proto(self, fact: Fact) -> onnx.TypeProto:
        shape = None if fact.shape is None else [self._encode(dim) for dim in fact.shape]
        return helper.make_tensor_type_proto(fact.dtype, shape)

    def _encode(self, dim: Dim) -> int | str:
        if isinstance(dim, int):
            return dim
        name = self._names.setdefault(dim, f"size{len(self._names)}")
        self._dims[name] = dim
        return name

    def _decode(self, dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return self._dims.get(dim.dim_param, UNSTATED)

    def _to_fact(self, proto: onnx.TypeProto) -> Fact:
        tensor = proto.tensor_type
        dtype = graphs.data_type(tensor.elem_type)
        if not tensor.HasField("shape"):
            return Fact(dtype)
        return Fact(dtype, tuple(map(self._decode, tensor.shape.dim)))
