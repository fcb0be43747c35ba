"""Clears the way for the other rules. It counts as a change only together with one of theirs.

The legacy exporter derives the same index anew for every layer, and wraps it in no-ops.
"""

from collections.abc import Hashable, Iterator
from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import indexing
from ortweld.rewriter.analysis.graphs import (
    RANDOM_OPS,
    attribute,
    made_by,
    op_of,
    operands,
    subgraphs,
)
from ortweld.rewriter.analysis.no_ops import does_nothing, node_key, value_key
from ortweld.rewriter.analysis.row_scatters import SCATTER_OPS, Operand
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.pruning import is_read, is_removable
from ortweld.rewriter.narrow_types import FLOATS
from ortweld.rewriter.ort_bugs.fusions import fixed_reshape_size
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_WITH_OPTIONAL_BIAS = 11


def _dead_node(editor: Editor, node: ir.Node) -> Finding | None:
    if any(map(is_read, node.outputs)) or not is_removable(editor, node):
        return None
    return Finding(node, "nothing reads it", partial(editor.released.extend, node.outputs))


def _cast_like(editor: Editor, node: ir.Node) -> Finding | None:
    source, like = operands(node)
    if not (dtype := editor.facts[like].dtype):
        return None

    def rewrite() -> None:
        cast = editor.add(node, "Cast", source, **{"to": dtype, **node.attributes})
        editor.replace_node(node, cast)

    return Finding(node, "it reads only the type of its second input", rewrite)


def _unused_bias(editor: Editor, node: ir.Node) -> Finding | None:
    """jax2onnx writes a plain product as a Gemm that adds 0 times 0."""
    is_zero = len(operands(node)) == 3 and indexing.is_filled_with(
        editor.facts, operands(node)[2], 0
    )
    if not is_zero or attribute(node, "beta") != 0 or editor.opset < _OPSET_WITH_OPTIONAL_BIAS:
        return None

    def rewrite() -> None:
        kept = {name: attr for name, attr in node.attributes.items() if name != "beta"}
        editor.replace_node(node, editor.add(node, "Gemm", *operands(node)[:2], **kept))

    return Finding(node, "its bias is 0", rewrite)


def repeats(editor: Editor) -> Iterator[Finding]:
    """The rules for gathers and scatters compare values, so equal ones have to be the same one."""
    has_indices = any(editor.nodes(*SCATTER_OPS, "GatherElements", "NonZero"))
    if not has_indices and "tidy" not in editor.options.only:
        return
    facts = editor.facts
    first: dict[Hashable, ir.Value] = {}
    for node in editor.nodes():
        if not op_of(node) or len(node.outputs) != 1 or subgraphs(node):
            continue
        result = node.outputs[0]
        if node.op_type in RANDOM_OPS or result in facts.undeclarable:
            continue
        if does_nothing(facts, node):
            twin = operands(node)[0]
        else:
            key = _identity(editor, node)
            twin = first.setdefault(key, result)
            producer = twin.producer()
            is_seen = producer and producer is not node and producer.graph in editor.scopes(node)
            # A computed bound would move a Slice of a shape to the device.
            is_worse = facts[twin].constant is None and facts[result].constant is not None
            if not is_seen or is_worse:
                first[key] = result
                continue
        if fixed_reshape_size(editor, result, twin):
            continue
        if result.uses():
            yield Finding(node, "its value is there already", partial(editor.forward, result, twin))


def _identity(editor: Editor, node: ir.Node) -> Hashable:
    """Equal for nodes that compute the same thing."""
    result = node.outputs[0]
    if node.op_type == "Constant" or editor.facts[result].on_host:
        return value_key(editor.facts, result)
    return node_key(editor.facts, node, node.inputs)


def filled_sides(editor: Editor) -> Iterator[Finding]:
    """`where(c, x, zeros_like(x))` needs no tensor of zeros."""
    facts = editor.facts
    for node in editor.nodes("Where"):
        result = facts[node.outputs[0]]
        for position in (1, 2):
            side = operands(node)[position]
            if result.on_host or result.shape is None:
                continue
            if not made_by(side, "Expand", "ConstantOfShape"):
                continue
            others = [facts[value].shape for k, value in enumerate(node.inputs) if k != position]
            fill = indexing.fill_value(facts, side)
            if fill is not None and facts.unknowns.broadcast(others) == result.shape:
                yield Finding(
                    node, "one value fills it", partial(_set, editor, node, position, fill)
                )


def _set(editor: Editor, node: ir.Node, position: int, fill: Operand) -> None:
    editor.set_input(node, position, editor.value(fill))


def _own_sizes(editor: Editor, node: ir.Node) -> Finding | None:
    """A decoder computes its cache's length in every layer, only to expand the cache to it."""
    source, target = (editor.facts[value] for value in operands(node))
    if source.dtype not in FLOATS or source.foldable or target.foldable:
        return None
    if source.shape is None or target.contents is None:
        return None
    own = (1,) * len(target.contents) + source.shape
    sizes = []
    for wanted, size in zip(target.contents, own[len(source.shape) :], strict=True):
        if not isinstance(wanted, int) and wanted != size:
            return None
        sizes.append(wanted if isinstance(wanted, int) else 1)

    def rewrite() -> None:
        editor.set_input(node, 1, editor.vector(sizes))

    return Finding(node, "only its operand's own sizes vary", rewrite)


dead_nodes = each(match=_dead_node, backwards=True)
cast_likes = each("CastLike", match=_cast_like)
unused_biases = each("Gemm", match=_unused_bias)
own_sizes = each("Expand", match=_own_sizes)
