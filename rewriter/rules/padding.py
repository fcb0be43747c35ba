"""A sum of zero-padded tensors, which is the gradient of slicing, becomes a Concat of their parts.

    Add(Pad(a, 0, 64), Pad(b, 64, 0))   ->   Concat(a, b)

The dynamo exporter spells each Pad as a ScatterND into zeros, between Transposes. All stays
standard ONNX.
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
        return _as_padded(facts, operand, depth - 1) if is_read_once(operand) else None

    match op_of(node):
        case "Identity":
            return inner(operands(node)[0])
        case "Pad":
            return _pad(facts, node)
        case "Add" if len({facts[x].shape for x in node.inputs}) == 1:
            first, second = map(inner, operands(node))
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


def _assignment(
    facts: Facts, after: ir.Node, scatter: ir.Node, inner: Callable[[ir.Value], _Padded | None]
) -> _Padded | None:
    data, indices, updates = operands(scatter)
    order = indexing.permutation(facts, after)
    span = ranges.as_range(facts, indices)
    if not order or not span or attribute(scatter, "reduction", "none") != "none":
        return None
    if facts[indices].shape != (len(span), 1) or span.start < 0:
        return None
    length, *others = facts[data].shape or (None,)
    if not isinstance(length, int) or span.stop > length:
        return None
    if not _are_related(facts[updates].shape or (), (len(span), *others)):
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


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, result = editor.facts, node.outputs[0]
    fact = facts[result]
    if fact.dtype not in WIDE_FLOATS or fact.foldable or fact.on_host:
        return None
    if editor.opset < _OPSET_OF_PAD_INPUTS or result in facts.undeclarable:
        return None
    padded = _as_padded(facts, result)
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


search = each("Add", "Transpose", match=_match, backwards=True)
