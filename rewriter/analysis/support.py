"""Which standard ops stock ONNX Runtime runs in which type.

`support.json` lists, per provider and type, each op's schema versions whose kernel gives the right
answer. tests/op_probes.py writes it by running each op, and a test checks it the same way.
"""

import functools
import json
from importlib import resources

import onnx_ir as ir

from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute
from ortweld.rewriter.analysis.signatures import schema_allows, schema_of
from ortweld.rewriter.targets import CPU, Target

OPSETS = range(13, 27)
"""Those that the table was made at. Others count as the nearest of them."""
WHOLLY_PROBED = (
    *(ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16),
    *(ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL),
)
"""In these types, an op that is listed for float32 on the CPU has no kernel unless it is listed."""


@functools.cache
def table() -> dict[str, dict[str, dict[str, list[int]]]]:
    text = resources.files(__package__).joinpath("support.json").read_text()
    loaded: dict[str, dict[str, dict[str, list[int]]]] = json.loads(text)
    return loaded


def kernel_type(facts: Facts, node: ir.Node) -> ir.DataType:
    """The type that ONNX Runtime picks the node's kernel by."""
    if node.op_type in ("Where", "ConstantOfShape") or not node.inputs:
        return facts[node.outputs[0]].dtype
    return facts[node.inputs[0]].dtype


def is_listed(target: Target, op_type: str, dtype: ir.DataType, opset: int) -> bool:
    schema = schema_of(op_type, max(opset, OPSETS[0]))
    versions = table()[target.name].get(dtype.name, {}).get(op_type, ())
    return schema is not None and schema.since_version in versions


def runs_natively(node: ir.Node, dtype: ir.DataType, target: Target, opset: int) -> bool:
    """For a narrow type, or an integer that imitates one."""
    # Stock's 16-bit scatter reductions fail at run time on the CPU, and round every step on CUDA.
    if node.op_type.startswith("Scatter") and attribute(node, "reduction", "none") != "none":
        return False
    if dtype == ir.DataType.FLOAT16:
        # Where it lacks a kernel, ONNX Runtime inserts the casts itself.
        return schema_allows(node.op_type, opset, dtype)
    return is_listed(target, node.op_type, dtype, opset)


def falls_back_to_cpu(facts: Facts, node: ir.Node, target: Target) -> bool:
    """Whether the provider lacks a kernel that the CPU has, so that tensors travel both ways."""
    dtype, opset = kernel_type(facts, node), min(facts.opset, OPSETS[-1])
    is_on_cpu = dtype in WHOLLY_PROBED and is_listed(CPU, node.op_type, dtype, opset)
    return is_on_cpu and not is_listed(target, node.op_type, dtype, opset)


def is_known_to_lack(target: Target, op_type: str, dtype: ir.DataType, opset: int) -> bool:
    """For a type that is not narrow. What another provider lacks, the CPU runs in its place."""
    is_probed = dtype in WHOLLY_PROBED and op_type in table()[CPU.name]["FLOAT"]
    opset = min(opset, OPSETS[-1])
    return is_probed and not any(is_listed(each, op_type, dtype, opset) for each in (target, CPU))
