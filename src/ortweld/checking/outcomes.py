"""Says what became of each node of a model, or why nothing did."""

from collections import Counter
from contextlib import suppress

import onnx

from ortweld.customops.schemas import DOMAIN
from ortweld.errors import ModelError
from ortweld.rewriter import Options
from ortweld.rewriter.analysis.graphs import VIEW_OPS
from ortweld.rewriter.files import LoadedModel, protos, rewrite_loaded

_PLUMBING = VIEW_OPS | {"Constant", "ConstantOfShape", "Shape", "Size", "Expand", "Cast"}
_MOST_OPS = 5


def name_of(node: onnx.NodeProto) -> str:
    """As a report has it."""
    return node.name or next(iter(node.output), "")


def outcomes(original: onnx.ModelProto, rewritten: LoadedModel, options: Options) -> dict[str, str]:
    """By the names of both models' nodes."""
    found = {name_of(n): f"{n.op_type}: fused or replaced" for n in protos.nodes(original)}
    # The file holds no report, but the rules decline the same nodes when they are asked again.
    reasons = {}
    with suppress(ModelError):
        report = rewrite_loaded(rewritten, options).report
        reasons = {d.node: f"left alone, since {d.reason}" for d in report.declined}
        reasons |= {d.node: f"left alone, but the rule {d.rule} applies" for d in report.applied}
    definitions = {(f.name, f.overload): f for f in rewritten.proto.functions}
    for node in protos.nodes(rewritten.proto):
        name = name_of(node)
        if node.domain == DOMAIN:
            found[name] = _kernel(node, definitions.get((node.op_type, node.overload)))
        else:
            reason = reasons.get(name, "left to ONNX Runtime, since no rule applies")
            found[name] = f"{node.op_type}: {reason}"
    return found


def _kernel(node: onnx.NodeProto, definition: onnx.FunctionProto | None) -> str:
    if node.op_type == "Group":
        return "sorts an index once, for the kernels that share it"
    ops = Counter(inner.op_type for inner in definition.node) if definition else Counter()
    ops = Counter({op: n for op, n in ops.items() if op not in _PLUMBING}) or ops
    names = [op if n == 1 else f"{n} {op}" for op, n in ops.items()] or ["a custom node"]
    if len(names) > _MOST_OPS:
        names[2:-2] = ["..."]
    return f"one kernel for {', '.join(names)}"
