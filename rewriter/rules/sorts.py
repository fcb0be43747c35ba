"""A sort of which only the start is read becomes a TopK of that start.

Slice(TopK(x, k=M), 1, 17)   ->   Slice(TopK(x, k=17), 1, 17)
"""

import onnx_ir as ir

from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, op_of, operands, optional_input
from ortweld.rewriter.analysis.shape_rules import slice_bounds
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_OF_INTEGER_MIN = 12


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, given = editor.facts, optional_input(node, 1)
    shape = facts[node.inputs[0]].shape
    if given is None or not shape or attribute(node, "sorted", 1) != 1:
        return None
    if any(value.is_graph_output() for value in node.outputs):
        return None
    axis = attribute(node, "axis", -1) % len(shape)
    ends = [_end_read_by(facts, reader, axis, len(shape)) for reader in node.successors()]
    # Only a sort cannot fail on a k that is too large, which the shorter TopK would hide.
    if not ends or 0 in ends or facts[given].contents != (shape[axis],):
        return None
    end, length = max(ends), shape[axis]
    if end >= length if isinstance(length, int) else editor.opset < _OPSET_OF_INTEGER_MIN:
        return None

    def rewrite() -> None:
        count = editor.vector([end])
        if not isinstance(length, int):
            count = editor.add(node, "Min", given, count)
        shorter = editor.insert(node, "TopK", [operands(node)[0], count], node.attributes, 2)
        facts.infer(shorter)
        inherit(shorter, node)
        for old, new in zip(node.outputs, shorter.outputs, strict=True):
            editor.forward(old, new)

    return Finding(node, f"only the first {end} of its results are read", rewrite)


def _end_read_by(facts: Facts, reader: ir.Node, axis: int, rank: int) -> int:
    """0 unless it is a Slice that stays before a fixed entry of the axis."""
    bounds = slice_bounds([facts[x] for x in reader.inputs]) if op_of(reader) == "Slice" else None
    for along, start, end, step in bounds or ():
        if along % rank == axis and isinstance(start, int) and isinstance(end, int):
            return end if 0 <= start < end < 2**31 - 1 and step > 0 else 0
    return 0


search = each("TopK", match=_match)
