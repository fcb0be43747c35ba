"""Checks a standard node's form against its schema, so that all later code can rely on it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from ortweld.rewriter.analysis import graphs

_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


@functools.cache
def schema_of(op_type: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    # The binding takes only a C int.
    if not (0 <= opset < 2**31 and onnx.defs.has(op_type, opset, domain)):
        return None
    return onnx.defs.get_schema(op_type, opset, domain)


@functools.cache
def schema_allows(op_type: str, opset: int, dtype: ir.DataType) -> bool:
    """Whether any of the op's operands may have this type. True of an op that ONNX lacks."""
    schema, name = schema_of(op_type, opset), f"tensor({dtype.name.lower()})"
    return schema is None or any(name in each.allowed_type_strs for each in schema.type_constraints)


@dataclass(frozen=True)
class _Form:
    """What is checked of a schema, whose own properties are slow to read."""

    inputs: range
    outputs: range
    optional_inputs: frozenset[int]
    attribute_types: dict[str, int]
    required_attributes: frozenset[str]


@functools.cache
def _form_of(op_type: str, opset: int) -> _Form | None:
    # ONNX Runtime has some ops, such as LayerNormalization, at opsets before ONNX had them.
    schema = schema_of(op_type, opset) or schema_of(op_type, onnx.defs.onnx_opset_version())
    if schema is None:
        return None
    return _Form(
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        frozenset(k for k, each in enumerate(schema.inputs) if each.option == _OPTIONAL),
        {
            name: int(each.type)  # type: ignore[call-overload]
            for name, each in schema.attributes.items()
        },
        frozenset(name for name, each in schema.attributes.items() if each.required),
    )


def is_well_formed(node: ir.Node, opset: int) -> bool:
    """Types are not checked: exporters write some that ONNX does not allow."""
    if node.domain != "":
        return True
    form, inputs, attributes = _form_of(node.op_type, opset), node.inputs, node.attributes.data
    if form is None:
        return bool(node.outputs)
    if len(inputs) not in form.inputs or len(node.outputs) not in form.outputs:
        return False
    # A Loop's first two inputs are optional, so its absent ones are among those.
    if any(value is None and k not in form.optional_inputs for k, value in enumerate(inputs)):
        return False
    if not form.required_attributes.issubset(attributes):
        return False
    for attr in attributes.values():
        if attr.is_ref() or form.attribute_types.get(attr.name, attr.type) != attr.type:
            return False
    return not attributes or _bodies_fit(node, opset)


def _bodies_fit(node: ir.Node, opset: int) -> bool:
    if node.op_type == "If":
        return all(len(branch.outputs) == len(node.outputs) for branch in graphs.branches(node))
    if node.op_type == "Loop":
        body, states = graphs.attribute(node, "body"), len(node.inputs) - 2
        return len(body.inputs) == states + 2 and states <= len(body.outputs) - 1 == len(
            node.outputs
        )
    if node.op_type == "Scan" and opset >= 9:
        body, scanned = graphs.attribute(node, "body"), graphs.attribute(node, "num_scan_inputs")
        axes = graphs.attribute(node, "scan_input_axes", range(scanned))
        fits = len(body.inputs) == len(node.inputs) and len(body.outputs) == len(node.outputs)
        return fits and 0 < scanned <= len(node.inputs) and len(axes) == scanned
    return True
