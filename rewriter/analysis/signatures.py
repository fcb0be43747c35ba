"""Checks a standard node against its schema, so that all later code can rely on it."""

import functools

import onnx
import onnx_ir as ir

from ortweld.errors import ModelError
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.narrow_types import SMALL_FLOATS, STORAGE

_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional
_EARLY_IN_ONNX_RUNTIME = ("LayerNormalization", "ThresholdedRelu")
"""It has these ops at opsets before ONNX had them."""
_WITHDRAWN = ("Scatter", "Upsample")
"""It refuses these from the opset on that deprecates them."""
_WITH_ANY_ATTRIBUTES = ("LayerNormalization", "Constant")
"""It does not check the attributes of these."""
_EMULATED = frozenset({*STORAGE, *SMALL_FLOATS})
_INTERNAL_PREFIX = "__"
"""Any node may have attributes with such names."""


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


def malformed(op_type: str, name: str, flaw: str) -> ModelError:
    return ModelError(
        f"the {op_type!r} node {name!r} has the wrong inputs, outputs or attributes: {flaw}"
    )


def flaw_of(node: ir.Node, opset: int, in_function: bool = False) -> str | None:
    """Why ONNX Runtime would refuse the node. In a function, attributes may refer to the call's."""
    if node.domain != "":
        return None
    are_present = tuple(value is not None for value in node.inputs)
    attributes = node.attributes.data
    types = tuple((name, None if attr.is_ref() else attr.type) for name, attr in attributes.items())
    references = tuple(name for name, attr in attributes.items() if attr.is_ref())
    if flaw := _flaw_of_form(node.op_type, opset, are_present, len(node.outputs), types):
        return flaw
    if references:
        return None if in_function else f"its attribute {references[0]!r} has no value"
    return None if _bodies_fit(node, opset) else "its subgraphs do not fit its inputs and outputs"


@functools.lru_cache(maxsize=4096)  # A schema's properties are slow to read.
def _flaw_of_form(
    op_type: str,
    opset: int,
    are_present: tuple[bool, ...],
    outputs: int,
    attributes: tuple[tuple[str, ir.AttributeType | None], ...],
) -> str | None:
    """An attribute that is a reference has no type to check."""
    newest = onnx.defs.onnx_opset_version()
    own = schema_of(op_type, opset)
    schema = own or schema_of(op_type, newest)
    if schema is None:
        return None if outputs else "it has no output"
    is_withdrawn = schema.deprecated and op_type in _WITHDRAWN
    if is_withdrawn or (own is None and op_type not in _EARLY_IN_ONNX_RUNTIME):
        return f"opset {opset} has no such op"
    if not schema.min_input <= len(are_present) <= schema.max_input:
        return f"the op does not take {len(are_present)} inputs"
    if not schema.min_output <= outputs <= schema.max_output:
        return f"the op does not give {outputs} outputs"
    for position, is_present in enumerate(are_present):
        if not is_present and _formal_input(schema, position).option != _OPTIONAL:
            return f"its input {position} is missing"
    known = schema.attributes
    if missing := {name for name in known if known[name].required} - dict(attributes).keys():
        return f"its attribute {min(missing)!r} is missing"
    takes_any = op_type in _WITH_ANY_ATTRIBUTES or opset > newest
    for name, kind in attributes:
        if name not in known and not (takes_any or name.startswith(_INTERNAL_PREFIX)):
            return f"the op has no attribute {name!r}"
        if name in known and kind not in (None, int(known[name].type)):  # type: ignore[call-overload]
            return f"its attribute {name!r} has the wrong type"
    return None


@functools.lru_cache(maxsize=4096)
def flaw_of_types(op_type: str, opset: int, dtypes: tuple[ir.DataType, ...]) -> str | None:
    """Why no opset would let a well-formed node take inputs of these types. Some may be UNDEFINED.

    Narrow types pass: exporters write them where ONNX does not allow them, and rules see to that.
    """
    schema = schema_of(op_type, opset)
    newest = schema_of(op_type, onnx.defs.onnx_opset_version())
    if schema is None or newest is None or op_type in _EARLY_IN_ONNX_RUNTIME:
        return None
    if opset > onnx.defs.onnx_opset_version() or any(t in _EMULATED for t in dtypes):
        return None
    bound: dict[str, ir.DataType] = {}
    for position, dtype in enumerate(dtypes):
        if not dtype:
            continue
        name = dtype.name.lower()
        formal = _formal_input(schema, position)
        allowed = {*formal.types, *_formal_input(newest, position).types}
        if "tensor(float)" in allowed:
            allowed.add("tensor(float16)")
        if f"tensor({name})" not in allowed:
            return f"its input {position} has the wrong type, {name}"
        first = bound.setdefault(formal.type_str, dtype)
        if first != dtype and formal.is_homogeneous:
            return f"its input {position} has the wrong type, {name} and not {first.name.lower()}"
    return None


def _formal_input(schema: onnx.defs.OpSchema, position: int) -> onnx.defs.OpSchema.FormalParameter:
    """The last stands for all that follow it."""
    inputs = schema.inputs
    return inputs[min(position, len(inputs) - 1)]


def _bodies_fit(node: ir.Node, opset: int) -> bool:
    if node.op_type == "If":
        return all(len(branch.outputs) == len(node.outputs) for branch in graphs.branches(node))
    if node.op_type == "Loop":
        body, states = graphs.attribute(node, "body"), len(node.inputs) - 2
        results = len(node.outputs)
        return len(body.inputs) == states + 2 and states <= results == len(body.outputs) - 1
    if node.op_type == "Scan" and opset >= 9:
        body, scanned = graphs.attribute(node, "body"), graphs.attribute(node, "num_scan_inputs")
        axes = graphs.attribute(node, "scan_input_axes", range(scanned))
        fits = len(body.inputs) == len(node.inputs) and len(body.outputs) == len(node.outputs)
        return fits and 0 < scanned <= len(node.inputs) and len(axes) == scanned
    return True
