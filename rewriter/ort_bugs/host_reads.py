"""Orders the host's reads in a stock If, Loop or Scan after the kernels that they depend on.

A value that enters a subgraph, and is read there by a node on the CPU, is fetched as the subgraph
starts, with no wait for the device. A result of the subgraph's own is fetched in order, and so is
what a node on the device reads on the host, such as a condition or a Slice's bounds.
"""

from collections.abc import Iterator

import onnx_ir as ir

from ortweld.rewriter.analysis.capture import is_on_device, reads_on_host
from ortweld.rewriter.analysis.graphs import op_of, optional_input
from ortweld.rewriter.analysis.support import WHOLLY_PROBED
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.ort_bugs import seen_on
from ortweld.rewriter.ort_bugs.optimizer import copy_operand, passed_on
from ortweld.rewriter.rules.rule import Finding

_OPSET_OF_INTEGER_MAX = 12


def _entry(editor: Editor, node: ir.Node, value: ir.Value) -> ir.Value | None:
    """The value from outside the node's graph that this operand may turn out to be."""
    while (maker := value.producer()) and maker.graph is node.graph:
        earlier = passed_on(editor, value)
        if earlier is None or not is_on_device(maker, editor.facts, editor.target):
            return None
        value = earlier
    return value


def _may_be_unfinished(editor: Editor, node: ir.Node, value: ir.Value) -> bool:
    facts = editor.facts
    if facts[value].on_host or facts[value].foldable:
        return False
    if maker := value.producer():
        return is_on_device(maker, facts, editor.target)
    for body, owner in zip(editor.scopes(node), editor.owners(node), strict=False):
        if value.graph is body and op_of(owner) == "Loop":
            # It counts on the host, and waits after each iteration.
            position = body.inputs.index(value)
            return position >= 2 and not facts[optional_input(owner, position)].foldable
    return True  # even the model's input, whose upload is not waited for


def _unordered_reads(editor: Editor, node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
    facts = editor.facts
    has_kernel = is_on_device(node, facts, editor.target)
    # A node that joins shape arithmetic may be moved to the host, with its graph's inputs.
    on_device = (facts[x] for k, x in enumerate(node.inputs) if not reads_on_host(node, k))
    may_move = any(fact.on_host and not fact.foldable for fact in on_device)
    for position, value in enumerate(node.inputs if may_move or not has_kernel else ()):
        if value is None or (entry := _entry(editor, node, value)) is None:
            continue
        if has_kernel and entry.graph is not node.graph:
            continue
        if _may_be_unfinished(editor, node, entry) and _can_copy(editor, value):
            yield position, value


@seen_on("1.32", "1.32")
def early_host_read(editor: Editor, node: ir.Node) -> Finding | None:
    if not editor.target.is_device or node.graph is editor.model.graph:
        return None
    reads = list(_unordered_reads(editor, node))

    def rewrite() -> None:
        for position, value in reads:
            _copy_on_device(editor, node, position, value)

    reason = "a copy makes ONNX Runtime wait for its operand before the host reads it"
    return Finding(node, reason, rewrite) if reads else None


def _can_copy(editor: Editor, value: ir.Value) -> bool:
    fact = editor.facts[value]
    has_max = editor.opset >= _OPSET_OF_INTEGER_MAX and fact.dtype in WHOLLY_PROBED
    return bool(fact.rank) or has_max or fact.dtype in (ir.DataType.BOOL, ir.DataType.FLOAT)


def _copy_on_device(editor: Editor, node: ir.Node, position: int, value: ir.Value) -> None:
    if editor.facts[value].rank:
        copy_operand(editor, node, position, "Concat")
    else:
        op_type = "And" if editor.facts[value].dtype == ir.DataType.BOOL else "Max"
        editor.set_input(node, position, editor.add(node, op_type, value, value))
