"""Making the nodes whose programs are moves, and the pieces of their definitions."""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from ortweld import _native
from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import operands, producer_of
from ortweld.rewriter.analysis.masks import Filter
from ortweld.rewriter.editing.editor import OPSET_OF_ALLOWZERO, Editor, inherit
from ortweld.rewriter.editing.welding import index_attributes, require_weldable, weld_in_place
from ortweld.rewriter.lowering.programs import Program

_OPSET_WITH_COORDINATES = 11


def require_movable(editor: Editor, node: ir.Node) -> None:
    """Declines unless a move may take this node's place."""
    require_weldable(editor, node)
    require(editor.opset >= _OPSET_WITH_COORDINATES, f"it needs opset {_OPSET_WITH_COORDINATES}")
    result = editor.facts[node.outputs[0]]
    require(result.dtype in TYPE_NAMES, f"no kernel moves {result.dtype.name.lower()}")
    require(not (result.foldable or result.on_host), "it works on shapes or constants alone")


def weld_move(
    editor: Editor, node: ir.Node, program: Program, move: int, result: ir.Value, check: bool = True
) -> None:
    """Puts a move in a node's place. `result` is its definition, from the program's inputs."""
    finished = program.finish([move])
    op_type = "ComputeInPlace" if _may_overwrite(editor, node, finished) else "Compute"
    attributes = {"program": str(finished), **index_attributes(editor)}
    editor.replace(node.outputs, [result])
    made = producer_of(result)
    inherit(made, node)
    settings = attributes if check else attributes | {"check": 0}
    weld_in_place(editor, made, op_type, inputs_of(program), [result], settings)


def _may_overwrite(editor: Editor, node: ir.Node, program: _native.Program) -> bool:
    """Stock's ScatterND takes over a start that nothing reads again, and so copies nothing."""
    start = operands(node)[0]
    reads = sum(step.operands.count(0) for step in program.instructions)
    is_alone = all(step.name == "input" for step in program.instructions[:-1]) and reads == 1
    is_made = start.producer() is not None and not editor.facts[start].foldable
    return node.op_type == "ScatterND" and is_alone and is_made


def inputs_of(program: Program) -> list[ir.Value | None]:
    return [None, *(value for value in program.inputs if isinstance(value, ir.Value))]


def input_for(editor: Editor, program: Program, value: ir.Value) -> int:
    return program.input_for(value, editor.facts[value].dtype)


def compact(editor: Editor, program: Program, kept: Filter) -> int:
    mask = input_for(editor, program, kept.mask)
    table = input_for(editor, program, kept.table)
    flags = {flag for flag, is_set in (("clip", kept.clips), ("number", kept.numbers)) if is_set}
    return program.move("compact", [table, mask], [kept.axis], [], flags)


def coordinates(editor: Editor, anchor: ir.Node, mask: ir.Value) -> ir.Value:
    return editor.add(anchor, "Transpose", editor.add(anchor, "NonZero", mask), perm=[1, 0])


def filtered(editor: Editor, anchor: ir.Node, kept: Filter, chosen: ir.Value) -> ir.Value:
    """A compact's definition. `chosen` holds the mask's coordinates."""
    add = partial(editor.add, anchor)
    if kept.numbers:
        rank = editor.facts[kept.mask].rank or 0
        sizes = sizes_of(editor, anchor, kept.table, kept.axis, kept.axis + rank)
        count = add("ReduceProd", sizes, keepdims=0)
        numbers = add("Range", editor.scalar(0), count, editor.scalar(1))
        kept = Filter(kept.node, reshaped(editor, anchor, numbers, sizes), kept.mask, 0)
    # On CUDA, stock's Compress fails on an empty mask.
    if kept.clips:
        length = sizes_of(editor, anchor, kept.table, kept.axis, kept.axis + 1)
        chosen = coordinates(editor, anchor, add("Slice", kept.mask, [0], length))
    if editor.facts[kept.mask].rank != 1:
        return add("GatherND", kept.table, chosen)
    return add("Gather", kept.table, add("Reshape", chosen, [-1]), axis=kept.axis)


def sizes_of(editor: Editor, anchor: ir.Node, value: ir.Value, first: int, end: int) -> ir.Value:
    return editor.add(anchor, "Slice", editor.add(anchor, "Shape", value), [first], [end])


def reshaped(
    editor: Editor, anchor: ir.Node, value: ir.Value, shape: ir.Value | Sequence[int]
) -> ir.Value:
    """A size of 0 means 0."""
    add = partial(editor.add, anchor)
    if editor.opset >= OPSET_OF_ALLOWZERO:
        return add("Reshape", value, shape, allowzero=1)
    if isinstance(shape, ir.Value):
        # A 0 copies the operand's size here, so the operand first gets a 0 at each such axis.
        is_filled = editor.cast(anchor, shape, ir.DataType.BOOL)
        leading = editor.cast(anchor, is_filled, ir.DataType.INT64)
        value = add("Expand", add("Reshape", value, [-1]), add("Concat", leading, [1], axis=0))
    return add("Reshape", value, shape)
