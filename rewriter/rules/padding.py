"""The gradients of slices, and assignments to them, become Concats. All stays standard ONNX.

    Add(Pad(a, 0, 64), Pad(b, 64, 0))   ->   Concat(a, b)
    x[:, 16:] = u                       ->   Concat(x[:, :16], u)

The dynamo exporter spells a Pad as an assignment to zeros, and that as a ScatterND between
Transposes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing, ranges, rowwise
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import (
    attribute,
    is_read_once,
    made_by,
    op_of,
    operands,
    producer_of,
)
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.transposes import transposed
from ortweld.rewriter.narrow_types import WIDE_FLOATS
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_OF_PAD_INPUTS = 11
# This bounds both the recursion and the number of slices.
_MAX_DEPTH = 64


class _Piece(NamedTuple):
    span: range
    value: ir.Value
    order: list[int]
    """The Transpose that gives it the sum's axes."""


@dataclass(frozen=True)
class _Padded:
    """The sum of some pieces, in their order. It is 0 where none lies."""

    axis: int
    length: int
    pieces: list[_Piece]


def _as_padded(facts: Facts, value: ir.Value, depth: int = _MAX_DEPTH) -> _Padded | None:
    node = value.producer()
    if node is None or depth == 0 or facts[value].shape is None:
        return None

    def inner(operand: ir.Value) -> _Padded | None:
        is_candidate = made_by(operand, "Identity", "Pad", "Add", "Transpose") is not None
        return (
            _as_padded(facts, operand, depth - 1)
            if is_candidate and is_read_once(operand)
            else None
        )

    match op_of(node):
        case "Identity":
            return inner(operands(node)[0])
        case "Pad":
            return _pad(facts, node)
        case "Add" if len({facts[x].shape for x in node.inputs}) == 1:
            # The term comes before the running total, so a long plain sum is turned down at once.
            term, total = sorted(operands(node), key=lambda x: made_by(x, "Add") is not None)
            second = inner(term)
            first = second and inner(total)
            if first and second and first.axis == second.axis:
                return _sum(first, second)
        case "Transpose" if scatter := made_by(node.inputs[0], "ScatterND"):
            return _assignment(facts, node, scatter, inner)
    return None


def _sum(first: _Padded, second: _Padded) -> _Padded | None:
    """Additions keep their order only if one side has no sum of its own."""
    for left, right in ((first, second), (second, first)):
        if _are_disjoint(right.pieces):
            return replace(left, pieces=left.pieces + right.pieces)
    return None


def _are_disjoint(pieces: list[_Piece]) -> bool:
    spans = sorted((piece.span for piece in pieces), key=lambda span: span.start)
    return all(a.stop <= b.start for a, b in pairwise(spans))


def _pad(facts: Facts, node: ir.Node) -> _Padded | None:
    source, pads = operands(node)[0], rowwise.zero_pads(facts, node)
    if len(pads) != 1:
        return None
    ((axis, (before, after)),) = pads.items()
    shape = facts[source].shape or ()
    size = shape[axis]
    if not isinstance(size, int):
        return None
    piece = _Piece(range(before, before + size), source, [*range(len(shape))])
    return _Padded(axis, before + size + after, [piece])


def _assigned_span(facts: Facts, scatter: ir.Node) -> range | None:
    """For a ScatterND that overwrites consecutive rows, of a fixed number."""
    data, indices, updates = operands(scatter)
    span, (length, *others) = ranges.as_range(facts, indices), facts[data].shape or (None,)
    if not span or attribute(scatter, "reduction", "none") != "none":
        return None
    is_inside = isinstance(length, int) and span.start >= 0 and span.stop <= length
    fits = _are_related(facts[updates].shape or (), (len(span), *others))
    return span if is_inside and fits and facts[indices].shape == (len(span), 1) else None


def _assignment(
    facts: Facts, after: ir.Node, scatter: ir.Node, inner: Callable[[ir.Value], _Padded | None]
) -> _Padded | None:
    data, _, updates = operands(scatter)
    order, span = indexing.permutation(facts, after), _assigned_span(facts, scatter)
    length = (facts[data].shape or (None,))[0]
    if not (order and span and isinstance(length, int)):
        return None
    padded = _Padded(order.index(0), length, [_Piece(span, updates, order)])
    before = indexing.permutation(facts, data.producer())
    start = operands(producer_of(data))[0] if before else data
    if indexing.is_filled_with(facts, start, 0):
        return padded
    is_undone = before is not None and [before[k] for k in order] == sorted(order)
    earlier = inner(start) if is_undone and len(data.uses()) == 1 else None
    if earlier is None or earlier.axis != padded.axis:
        return None
    pieces = earlier.pieces + padded.pieces
    return replace(padded, pieces=pieces) if _are_disjoint(pieces) else None


def _are_related(given: dims.Shape, expected: dims.Shape) -> bool:
    """Whether the sizes have one source. Stock fails a run in which they differ."""
    pairs = zip(given, expected, strict=False)
    return len(given) == len(expected) and all(
        dims.names_of(a) & dims.names_of(b) for a, b in pairs
    )


def _is_candidate(editor: Editor, result: ir.Value) -> bool:
    fact = editor.facts[result]
    if fact.dtype not in WIDE_FLOATS or fact.foldable or fact.on_host or not fact.shape:
        return False
    return editor.opset >= _OPSET_OF_PAD_INPUTS and result not in editor.facts.undeclarable


def _match_sum(editor: Editor, node: ir.Node) -> Finding | None:
    result = node.outputs[0]
    padded = _as_padded(editor.facts, result) if _is_candidate(editor, result) else None
    if padded is None:
        return None
    count = len(padded.pieces)
    reason = f"it joins {count} padded tensor{'s' * (count > 1)} without their zeros"
    return Finding(node, reason, partial(_rewrite, editor, node, padded))


def _rewrite(editor: Editor, node: ir.Node, padded: _Padded) -> None:
    add, axis = partial(editor.add, node), padded.axis
    shape = editor.facts[node.outputs[0]].shape or ()
    pieces = [
        (piece.span, transposed(editor, node, piece.value, piece.order)) for piece in padded.pieces
    ]
    edges = sorted({edge for span, _ in pieces for edge in (span.start, span.stop)})
    parts: list[tuple[range, ir.Value]] = []
    for start, stop in pairwise(edges):
        terms = [
            value
            if len(span) == stop - start
            else add("Slice", value, [start - span.start], [stop - span.start], [axis])
            for span, value in pieces
            if start in span
        ]
        if terms:
            parts.append((range(start, stop), reduce(partial(add, "Add"), terms)))
    # Each part takes the zeros before it, and the last also those after it.
    joined, end = [], 0
    for span, value in parts:
        pads = [0] * (2 * len(shape))
        pads[axis] = span.start - end
        end = span.stop
        if end == edges[-1]:
            pads[len(shape) + axis] = padded.length - end
        joined.append(add("Pad", value, pads) if any(pads) else value)
    total = add("Concat", *joined, axis=axis) if len(joined) > 1 else add("Identity", joined[0])
    editor.replace_node(node, total)


def _match_overwrite(editor: Editor, node: ir.Node) -> Finding | None:
    """For `x[:] = u`, which tracing puts around an assignment along a later axis."""
    facts, (data, indices, updates) = editor.facts, operands(node)
    shape = facts[data].shape or ()
    if not _is_candidate(editor, node.outputs[0]) or attribute(node, "reduction", "none") != "none":
        return None
    is_whole = facts[indices].shape == (shape[0], 1) and ranges.counts_to(facts, indices, shape[0])
    if not (is_whole and _are_related(facts[updates].shape or (), shape)):
        return None

    def rewrite() -> None:
        editor.replace_node(node, editor.add(node, "Identity", updates))

    return Finding(node, "it overwrites all of its data", rewrite)


def _match_columns(editor: Editor, after: ir.Node) -> Finding | None:
    """On a graph's rows, the kernels around it can take in a Concat."""
    facts, scatter = editor.facts, made_by(after.inputs[0], "ScatterND")
    order = indexing.permutation(facts, after)
    if not (scatter and order and order[0] and _is_candidate(editor, after.outputs[0])):
        return None
    span, (data, _, updates) = _assigned_span(facts, scatter), operands(scatter)
    if not (span and made_by(data, "Transpose") and is_read_once(scatter.outputs[0])):
        return None
    if not editor.sizes.is_of_graph(rowwise.length_of(facts[after.outputs[0]])):
        return None

    def rewrite() -> None:
        axis, (length, *_) = order.index(0), facts[data].shape or ()
        whole, part = (transposed(editor, after, x, order) for x in (data, updates))
        parts = [part]
        if span.start > 0:
            parts.insert(0, editor.add(after, "Slice", whole, [0], [span.start], [axis]))
        if isinstance(length, int) and span.stop < length:
            parts.append(editor.add(after, "Slice", whole, [span.stop], [length], [axis]))
        editor.replace_node(after, editor.add(after, "Concat", *parts, axis=axis))

    return Finding(after, "it joins its updates to the columns that they leave", rewrite)


sums = each("Add", "Transpose", match=_match_sum, backwards=True)
overwrites = each("ScatterND", match=_match_overwrite)
columns = each("Transpose", match=_match_columns)
