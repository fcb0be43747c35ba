"""Which nodes a program can hold, read from the kernels' own opcode table."""

from collections import defaultdict
from typing import Any

import onnx
import onnx_ir as ir

from ortweld import _native
from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.signatures import schema_of
from ortweld.rewriter.narrow_types import FLOATS, wide

OPCODES = {opcode.name: opcode for opcode in _native.OPCODES}
REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min"}
# Ops that are spelled with other opcodes, and the opcode whose types they take.
_DERIVED = {"Sum": "add", "Mean": "sqrt", "Clip": "max", "PRelu": "leaky_relu"}
_TYPE_BLIND = frozenset({"Where", "Cast", "Identity"})

_BY_ONNX_OP: dict[str, list[_native.Opcode]] = defaultdict(list)
for _opcode in _native.OPCODES:
    _BY_ONNX_OP[_opcode.onnx.split()[0]].append(_opcode)


def setting(node: ir.Node, name: str) -> Any:
    """An attribute's value, or its default in the standard."""
    if name in node.attributes:
        return graphs.attribute(node, name)
    schema = schema_of(node.op_type, onnx.defs.onnx_opset_version())
    assert schema is not None
    return ir.serde.deserialize_attribute(schema.attributes[name].default_value).value


def opcode_of(node: ir.Node) -> _native.Opcode | None:
    for opcode in _BY_ONNX_OP.get(graphs.op_of(node), ()):
        required = (word.split("=") for word in opcode.onnx.split() if "=" in word)
        if all(str(setting(node, name)) == value for name, value in required):
            return opcode
    return None


def attribute_operands(node: ir.Node, opcode: _native.Opcode) -> list[float]:
    return [setting(node, word) for word in opcode.onnx.split()[1:] if "=" not in word]


def is_elementwise(facts: Facts, node: ir.Node) -> bool:
    """Whether it is an elementwise node in types that a program has."""
    op, inputs = graphs.op_of(node), graphs.operands(node)
    opcode = opcode_of(node) or OPCODES.get(_DERIVED.get(op, ""))
    if (opcode is None and op not in _TYPE_BLIND) or not inputs or len(node.outputs) != 1:
        return False
    types = [facts[value].dtype for value in (*inputs, *node.outputs)]
    if not all(dtype in TYPE_NAMES for dtype in types):
        return False
    if op == "Clip" and not all(facts[bound].is_single for bound in inputs[1:]):
        return False
    if may_divide_by_zero(facts, node):
        return False
    return opcode is None or opcode.accepts(TYPE_NAMES[wide(types[0])])


def may_divide_by_zero(facts: Facts, node: ir.Node) -> bool:
    """Stock fails such a run. A program cannot, so the node has to stay where it is."""
    if graphs.op_of(node) not in ("Div", "Mod"):
        return False
    divisor = facts[node.inputs[1]]
    if divisor.dtype in FLOATS:
        return False
    if divisor.constant is not None:
        return not divisor.constant.numpy().all()
    return divisor.integers is None or 0 in divisor.integers


def is_predicate_step(facts: Facts, node: ir.Node) -> bool:
    """Whether it reduces a whole tensor to one element, or reshapes one element."""
    op, inputs = graphs.op_of(node), graphs.operands(node)
    if not inputs or not all(facts[value].constant is not None for value in inputs[1:]):
        return False
    source = facts[inputs[0]]
    result = facts[node.outputs[0]]
    if source.dtype not in TYPE_NAMES or result.rank is None or not result.is_single:
        return False
    if op == "ReduceMean":
        return source.dtype in FLOATS
    if op == "ReduceSum":
        # Stock saturates a sum of integers, where a program wraps. A count reaches neither limit.
        cast = graphs.made_by(inputs[0], "Cast")
        is_count = cast is not None and facts[cast.inputs[0]].dtype == ir.DataType.BOOL
        return source.dtype in FLOATS or (is_count and source.dtype != ir.DataType.BOOL)
    if op == "Gather":
        return source.is_single and facts[inputs[1]].integers in ([0], [-1])
    return op in REDUCTIONS or (op in graphs.VIEW_OPS and source.is_single)


def has_alike_branches(facts: Facts, node: ir.Node) -> bool:
    yes, no = (branch.outputs for branch in graphs.branches(node))
    return all(
        dims.alike(facts[a].nominal_shape, facts[b].nominal_shape)
        for a, b in zip(yes, no, strict=True)
    )
