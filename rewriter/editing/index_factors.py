"""Splits an index in two, so that work between them is done on the fewer rows, without an If.

For E entries into N rows, `x[index]` is `x[pick][place]`, and `pick` has min(E, N) entries:

    E < N:     pick = index,       place = range(E)
    E >= N:    pick = range(N),    place = index
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sizes import SizeBuilder

_OPSET_OF_RANGE = 11


class Factors(NamedTuple):
    pick: ir.Value
    place: ir.Value
    rows: dims.Dim
    """The length of `pick`."""
    length: ir.Value
    """The same, as a vector."""


def can_factor(editor: Editor, anchor: ir.Node, rows: dims.Dim) -> bool:
    """On a device, the launches that make the factors take longer than most products."""
    if editor.target.is_device or editor.opset < _OPSET_OF_RANGE or editor.facts.misleads_runtime:
        return False
    return SizeBuilder(editor, anchor, anchor.outputs).can_build([rows])


def require_factors(editor: Editor, anchor: ir.Node, rows: dims.Dim) -> None:
    require(can_factor(editor, anchor, rows), "its rows are not known to outnumber their table's")


def factors(
    editor: Editor, anchor: ir.Node, index: ir.Value, count: dims.Dim, rows: dims.Dim
) -> Factors:
    """`index` has `count` entries, in any shape."""
    facts, add = editor.facts, partial(editor.add, anchor)
    index = add("Reshape", index, [-1])
    e, n = add("Shape", index), SizeBuilder(editor, anchor, anchor.outputs).vector([rows])
    are_few = add("Cast", add("Less", e, n), to=ir.DataType.INT64)
    least = add("Add", n, add("Mul", are_few, add("Sub", e, n)))
    zero, one = editor.scalar(0), editor.scalar(1)
    numbers = add("Range", zero, add("Gather", least, zero), one)
    index = editor.cast(anchor, index, ir.DataType.INT64)
    both, shift = add("Concat", index, numbers, axis=0), add("Mul", are_few, e)

    def part(start: ir.Value, length: ir.Value, size: dims.Dim) -> ir.Value:
        value = add("Slice", both, start, add("Add", start, length))
        facts[value] = replace(facts[value], shape=(size,))
        return value

    fewer = dims.fresh()
    editor.sizes.add(count, fewer)
    return Factors(part(add("Sub", e, shift), least, fewer), part(shift, e, count), fewer, least)
