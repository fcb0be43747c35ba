"""Which nodes a chain has a step for, and that step's text. docs/programs.md gives the format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, op_of, operands, optional_input
from ortweld.rewriter.analysis.shape_rules import slice_bounds

VIEWS = ("Reshape", "Unsqueeze", "Expand", "Transpose", "Slice")
_MAX_WINDOW_RANK, _MAX_WINDOW_NUMBER, _MAX_PIECES = 3, 2**20, 32


@dataclass(frozen=True)
class TensorStep:
    action: str
    sources: Sequence[ir.Value]
    numbers: Sequence[int] = ()


def tensor_step(facts: Facts, node: ir.Node) -> TensorStep | None:
    spell = _SPELLINGS.get(op_of(node))
    if spell is None or not node.inputs or facts[node.inputs[0]].dtype not in TYPE_NAMES:
        return None
    return spell(facts, node, operands(node))


def _is_last(facts: Facts, node: ir.Node, axis: int) -> bool:
    return axis in (-1, (facts[node.inputs[0]].rank or 0) - 1)


def _reshape(facts: Facts, node: ir.Node, given: list[ir.Value]) -> TensorStep | None:
    if len(given) != 2 or not facts[given[1]].is_short or facts[given[1]].rank != 1:
        return None
    if node.op_type == "Expand":
        return TensorStep("expand", given)
    return TensorStep("reshape", given, [int(attribute(node, "allowzero") == 1)])


def _unsqueeze(facts: Facts, node: ir.Node, given: list[ir.Value]) -> TensorStep | None:
    axes = attribute(node, "axes") or facts[optional_input(node, 1)].integers or ()
    return TensorStep("unsqueeze", given[:1], axes) if len(axes) == 1 else None


def _transpose(facts: Facts, node: ir.Node, given: list[ir.Value]) -> TensorStep | None:
    order = list(attribute(node, "perm", range(facts[given[0]].rank or 0)[::-1]))
    is_valid = order and sorted(order) == list(range(len(order)))
    return TensorStep("transpose", given, order) if is_valid else None


def _slice(facts: Facts, node: ir.Node, given: list[ir.Value]) -> TensorStep | None:
    match slice_bounds([facts[value] for value in node.inputs]):
        case [(axis, int(start), int(end), 1)] if _is_last(facts, node, axis):
            return TensorStep("slice", given[:1], [start, end])
    return None


def _concat(facts: Facts, node: ir.Node, given: list[ir.Value]) -> TensorStep | None:
    # ONNX Runtime lets an empty piece have any other sizes, and the step does not.
    leading = {shape[:-1] if (shape := facts[value].shape) else None for value in given}
    is_plain = len(leading) == 1 and None not in leading and 1 < len(given) <= _MAX_PIECES
    is_last = _is_last(facts, node, attribute(node, "axis"))
    return TensorStep("concat", given) if is_plain and is_last else None


def _softmax(facts: Facts, node: ir.Node, given: list[ir.Value]) -> TensorStep | None:
    is_last = _is_last(facts, node, attribute(node, "axis", -1 if facts.opset >= 13 else 1))
    is_wider = facts[given[0]].dtype == ir.DataType.DOUBLE
    return TensorStep("softmax", given) if is_last and not is_wider else None


def _batched(facts: Facts, node: ir.Node, given: list[ir.Value]) -> TensorStep | None:
    left, right = (facts[value] for value in given)
    if (left.rank or 0) < 2 or (right.rank or 0) < 3:
        return None
    return TensorStep(f"batched {TYPE_NAMES[left.dtype]}", given)


def _conv(facts: Facts, node: ir.Node, given: list[ir.Value]) -> TensorStep | None:
    image, kernel = (facts[value] for value in given[:2])
    sizes = (kernel.shape or ())[2:]
    rank = len(sizes)
    steps = [*attribute(node, "strides", [1] * rank), *attribute(node, "dilations", [1] * rank)]
    pads = list(attribute(node, "pads", [0] * 2 * rank))
    is_plain = (
        0 < rank <= _MAX_WINDOW_RANK
        and attribute(node, "group", 1) == 1
        and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
        and tuple(attribute(node, "kernel_shape", sizes)) == sizes
        and len(steps) == len(pads) == 2 * rank
        and all(0 < k < _MAX_WINDOW_NUMBER for k in steps)
        and all(0 <= k < _MAX_WINDOW_NUMBER for k in pads)
        and all(facts[bias].shape == (kernel.shape or ())[:1] for bias in given[2:])
    )
    action = f"conv {TYPE_NAMES[image.dtype]}"
    return TensorStep(action, given[:2], steps + pads) if is_plain else None


_SPELLINGS: dict[str, Callable[[Facts, ir.Node, list[ir.Value]], TensorStep | None]] = {
    "Reshape": _reshape,
    "Expand": _reshape,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Slice": _slice,
    "Concat": _concat,
    "Softmax": _softmax,
    "MatMul": _batched,
    "Conv": _conv,
}
