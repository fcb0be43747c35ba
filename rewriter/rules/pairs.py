"""Spellings of pairs become those that a selection kernel takes.

    Sub(Tile(p[N,1,3]), Tile(q[1,M,3]))   ->   Sub(p, q)
    Trilu(x, k)                           ->   Where(Less(Range[N,1] + k - 1, Range[M]), x, 0)
    TopK(Where(far, M, Range(0, M)))      ->   Cast(TopK(Cast<float>(Where(far, M, Range(0, M)))))

The last is a ball query, which keeps the first points that are near.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing, ranges
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands, optional_input
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.rules.rule import Finding

_EXACT_IN_FLOAT32 = 2**24
_OPSET_OF_RANGE = 11
_MASK_TYPES = (ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64)


def unexpanded(facts: Facts, node: ir.Node) -> list[ir.Value]:
    """An elementwise node's operands before any Expand or Tile, if they broadcast as far anyway."""
    given = operands(node)
    if not is_elementwise(facts, node) or len(given) != len(node.inputs):
        return given
    sources = [_before_expansion(facts, value) for value in given]
    shape = facts.unknowns.broadcast([facts[value].shape for value in sources])
    return sources if shape is not None and shape == facts[node.outputs[0]].shape else given


def _before_expansion(facts: Facts, value: ir.Value) -> ir.Value:
    source = (
        indexing.as_broadcast(facts, value).source if made_by(value, "Expand", "Tile") else None
    )
    return source if isinstance(source, ir.Value) else value


def drop_expansions(editor: Editor, node: ir.Node) -> Iterator[Finding]:
    sources = unexpanded(editor.facts, node)

    def rewrite() -> None:
        for position, source in enumerate(sources):
            editor.set_input(node, position, source)

    if sources != operands(node):
        yield Finding(node, "it broadcasts its operands itself", rewrite)


def is_diagonal(facts: Facts, node: ir.Node) -> bool:
    """Whether it is an EyeLike or a Trilu that comparing a row's and a column's numbers can do."""
    if op_of(node) not in ("EyeLike", "Trilu") or facts.opset < _OPSET_OF_RANGE:
        return False
    return facts[node.outputs[0]].dtype in _MASK_TYPES and abs(_offset_of(facts, node)) < 2**31


def _offset_of(facts: Facts, node: ir.Node) -> int:
    """One that is not known is too large."""
    given = optional_input(node, 1)
    return int(attribute(node, "k", 0)) if given is None else (facts[given].integers or [2**31])[0]


def compare_positions(editor: Editor, node: ir.Node) -> Iterator[Finding]:
    result = editor.facts[node.outputs[0]]
    sizes = (result.shape or ())[-2:]
    builder = SizeBuilder(editor, node, avoid=node.outputs)
    add = partial(editor.add, node)

    def numbers(size: dims.Dim) -> ir.Value:
        end = editor.add_on_axes(node, "Squeeze", builder.vector([size]), [0])
        return add("Range", editor.scalar(0), end, editor.scalar(1))

    def diagonal(offset: int) -> ir.Value:
        rows = editor.add_on_axes(node, "Unsqueeze", numbers(sizes[0]), [1])
        return add("Add", rows, editor.scalar(_offset_of(editor.facts, node) + offset))

    def rewrite() -> None:
        columns, source = numbers(sizes[1]), operands(node)[0]
        if node.op_type == "EyeLike":
            mask = add("Equal", diagonal(0), columns)
            return editor.replace_node(node, editor.cast(node, mask, result.dtype))
        is_upper = attribute(node, "upper", 1)
        mask = add("Less", diagonal(-1), columns) if is_upper else add("Less", columns, diagonal(1))
        if result.dtype == ir.DataType.BOOL:
            return editor.replace_node(node, add("And", mask, source))
        return editor.replace_node(node, add("Where", mask, source, editor.scalar(0, result.dtype)))

    if is_diagonal(editor.facts, node) and builder.can_build(sizes):
        yield Finding(node, "it compares the numbers of rows and columns", rewrite)


def is_exact_in_float32(facts: Facts, value: ir.Value) -> bool:
    """For integers that a Where picks among small constants and ranges."""
    if facts[value].dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return False
    choice = made_by(value, "Where")
    sides = (_before_expansion(facts, side) for side in operands(choice)[1:]) if choice else ()
    return bool(choice) and all(_largest(facts, side) <= _EXACT_IN_FLOAT32 for side in sides)


def _largest(facts: Facts, value: ir.Value) -> float:
    """The largest magnitude that it can have."""
    if (tensor := facts[value].constant) is not None:
        return float(np.abs(tensor.numpy(), dtype=np.float64).max(initial=0))
    span = ranges.as_range(facts, value)
    return np.inf if span is None else max(abs(span.start), abs(span.stop))


def rank_as_floats(editor: Editor, node: ir.Node) -> Finding:
    return Finding(
        node, "its integers are ranked as floats", partial(_rank_as_floats, editor, node)
    )


def _rank_as_floats(editor: Editor, node: ir.Node) -> None:
    scores, *others = operands(node)
    inputs = [editor.cast(node, scores, ir.DataType.FLOAT), *others]
    ranked = editor.insert(node, "TopK", inputs, node.attributes, 2)
    editor.facts.infer(ranked)
    for old, new in zip(node.outputs, ranked.outputs, strict=True):
        if old.uses() or old.is_graph_output():
            editor.replace([old], [editor.cast(node, new, editor.facts[old].dtype)])
