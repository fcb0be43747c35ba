"""Finds the nodes that need the host, and so keep a model from being captured as a CUDA graph."""

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, HOST_INPUTS
from ortweld.rewriter.analysis import support
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import (
    RANDOM_OPS,
    attribute,
    describe,
    op_of,
    operands,
    optional_input,
    subgraphs,
)
from ortweld.rewriter.analysis.masks import compacts_of
from ortweld.rewriter.analysis.signatures import schema_of
from ortweld.rewriter.narrow_types import SMALL_FLOATS
from ortweld.rewriter.targets import Target

_DATA_DEPENDENT_SHAPE_OPS = frozenset({"NonZero", "Unique", "Compress", "NonMaxSuppression"})
# The inputs that the CUDA provider reads on the host.
_HOST_POSITIONS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split"), (1,)),
    **dict.fromkeys(("TopK", "CumSum", "Trilu"), (1,)),
    **dict.fromkeys(("Slice", "Pad", "Resize", "OneHot"), (1, 2, 3, 4)),
    **dict.fromkeys(("ConstantOfShape", "Range"), (0, 1, 2)),
    "If": (0,),
    "Loop": (0, 1),
}


def capture_blockers(model: ir.Model, facts: Facts, target: Target) -> list[str] | None:
    """None if none is known and that proves nothing: at an opset too old for the table of kernels,
    with local functions, which are judged by one call each, or with the Shape of what is declared a
    scalar, which ONNX Runtime folds."""
    found: list[str] = []
    entered: set[ir.Function] = set()
    sizes: set[ir.Value] = set()
    pending = list(reversed(model.graph))
    while pending:
        node = pending.pop()
        function = None if node.domain == DOMAIN else model.functions.get(node.op_identifier())
        if function is None:
            copy = _copied_size(node, facts, sizes)
            if reason := blocker(node, facts, target) or copy:
                found.append(explained(node, reason))
        elif function not in entered:
            entered.add(function)
            facts.enter(node)
            pending += reversed(function)
    measured = (facts[node.inputs[0]] for node in model.graph if op_of(node) == "Shape")
    has_open_scalar = any(fact.shape is None and fact.nominal_shape == () for fact in measured)
    on_host = (v for v in model.graph.outputs if facts[v].on_host or facts[v].foldable)
    found += [f"the output {value.name}: it is made on the host" for value in on_host]
    is_proof = facts.opset >= support.OPSETS[0] and not entered and not has_open_scalar
    return found if found or is_proof else None


def explained(node: ir.Node, reason: str) -> str:
    kind = "a kernel of ortweld's" if node.domain == DOMAIN else node.op_type
    return f"{describe(node)} ({kind}): {reason}"


def blocker(node: ir.Node, facts: Facts, target: Target) -> str | None:
    opset = min(facts.opset, support.OPSETS[-1])
    if subgraphs(node) and not all(facts[value].foldable for value in operands(node)):
        return "control flow runs on the host"
    if op_of(node) == "Size" and facts[node.inputs[0]].constant is None:
        return "ONNX Runtime neither folds it nor treats it as shape arithmetic"
    if all(facts[value].foldable for value in node.outputs):
        return None
    if subgraphs(node):
        return "control flow runs on the host"
    if op_of(node) in RANDOM_OPS and (op_of(node) != "Dropout" or _may_train(node, facts)):
        return "every replay would draw the same numbers"
    is_unpadded = any("pad" not in each.flags for each in compacts_of(node))
    if op_of(node) in _DATA_DEPENDENT_SHAPE_OPS or _has_nonzero(node) or is_unpadded:
        return "its result's shape depends on the data"
    if all(facts[value].on_host for value in node.outputs):
        return None
    is_small = any(facts[value].dtype in SMALL_FLOATS for value in (*operands(node), *node.outputs))
    if is_small or not _has_kernel(node, support.kernel_type(facts, node), target, opset):
        return "it has no kernel on the device, so it runs on the host"
    if op_of(node) == "Mod" and _checks_divisor(node, facts):
        return "the host waits to learn whether its divisor is zero"
    for position, value in enumerate(node.inputs):
        fact, wanted_on_host = facts[value], reads_on_host(node, position)
        if value is not None and not fact.foldable and fact.on_host != wanted_on_host:
            return f"an operand is copied to the {'host' if wanted_on_host else 'device'}"
    return None


def is_on_device(node: ir.Node, facts: Facts, target: Target) -> bool:
    """Whether the device has a kernel for it, as far as the table's nearest opset tells."""
    if op_of(node) == "Sign" and facts.opset < support.OPSETS[0]:
        return False  # its first kernel is for that opset
    opset = min(max(facts.opset, support.OPSETS[0]), support.OPSETS[-1])
    dtype = support.kernel_type(facts, node)
    return bool(subgraphs(node)) or _has_kernel(node, dtype, target, opset)


def _copied_size(node: ir.Node, facts: Facts, sizes: set[ir.Value]) -> str | None:
    """`sizes` gathers what the host derives on each run, also where the result is known: ONNX
    Runtime folds a Shape only if all of it is fixed, as it is inside a DeviceIf."""
    if op_of(node) == "Shape":
        shape = facts[node.inputs[0]].shape
        if shape is None or not all(isinstance(size, int) for size in shape):
            sizes.update(node.outputs)
        return None
    on_host = {reads_on_host(node, k) for k, value in enumerate(node.inputs) if value in sizes}
    if not on_host:
        return None
    if not all(facts[value].on_host for value in node.outputs):
        return "an operand is copied to the device" if False in on_host else None
    if True in on_host:
        return "a computed size moves this shape arithmetic to the device"
    sizes.update(node.outputs)
    return None


def _has_nonzero(node: ir.Node) -> bool:
    is_compute = (node.domain, node.op_type) == (DOMAIN, "Compute")
    return is_compute and " nonzero " in attribute(node, "program", "")


def _may_train(dropout: ir.Node, facts: Facts) -> bool:
    mode = optional_input(dropout, 2)
    return mode is not None and facts[mode].truth is not False


def _checks_divisor(node: ir.Node, facts: Facts) -> bool:
    divisor = facts[node.inputs[1]]
    return not (divisor.dtype.is_floating_point() or divisor.foldable)


def _has_kernel(node: ir.Node, dtype: ir.DataType, target: Target, opset: int) -> bool:
    """True of what the table cannot judge: an op that ONNX does not define."""
    if node.domain != "" or schema_of(node.op_type, opset) is None:
        return True
    if attribute(node, "select_last_index") or node.op_type.startswith("Optional"):
        return False
    if dtype in support.WHOLLY_PROBED and node.op_type in support.table()["cpu"]["FLOAT"]:
        return support.is_listed(target, node.op_type, dtype, opset)
    return any(support.is_listed(target, node.op_type, t, opset) for t in support.WHOLLY_PROBED)


def reads_on_host(node: ir.Node, position: int) -> bool:
    if node.domain == DOMAIN:
        return position in HOST_INPUTS.get(node.op_type, ())
    if op_of(node).startswith("Reduce"):
        return position == 1
    return position in _HOST_POSITIONS.get(op_of(node), ())
