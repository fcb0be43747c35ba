"""Blocks and windows are copied by their corners, and not by a coordinate for each element.

ScatterND(x, Add(grid, corner), u)              ->   Compute(x, u, corner)
Gather(x, Add(starts[:, None], Range(width)))   ->   Compute(x, starts)
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis import dims, grids, indexing, masks
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import attribute, made_by, operands
from ortweld.rewriter.analysis.patterns import matched
from ortweld.rewriter.analysis.row_scatters import REDUCIBLE_TYPES, REDUCTIONS, Operand
from ortweld.rewriter.editing import moves, spreading
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.lowering.programs import Program
from ortweld.rewriter.narrow_types import NARROW
from ortweld.rewriter.rules.rule import Finding, each

_SHORTEST_RUN = 8
"""Stock copies fewer elements as fast, one by one."""
_WIDEST_ENTRY = 4
"""Stock gathers longer rows well enough, and a row kernel can take them in."""


def _match_block(editor: Editor, node: ir.Node) -> Finding | None:
    facts, (data, indices, _) = editor.facts, operands(node)
    shape, reduction = facts[data].shape, attribute(node, "reduction", "none")
    ramps = grids.block_of(facts, indices)
    if ramps is None or shape is None or len(shape) < len(ramps) or 0 in shape:
        return None
    moves.require_movable(editor, node)
    require(
        reduction == "none"
        or (reduction in REDUCTIONS and facts[data].dtype in REDUCIBLE_TYPES - NARROW),
        f"no kernel has the reduction {reduction} for a block of {facts[data].dtype.name.lower()}",
    )
    block = (*(ramp.length for ramp in ramps), *shape[len(ramps) :])
    first = max((axis for axis, size in enumerate(block) if size != shape[axis]), default=0)
    run = dims.product(block[first:])
    require(not isinstance(run, int) or run >= _SHORTEST_RUN, "its block's lines are too short")
    require(SizeBuilder(editor, node).can_build(block), "the size of its block is unknown")
    return Finding(
        node, "copies a block to its corner", partial(_update, editor, node, ramps, block)
    )


def _update(editor: Editor, node: ir.Node, ramps: Sequence[grids.Ramp], block: dims.Shape) -> None:
    facts, (data, _, updates) = editor.facts, operands(node)
    add, corner = partial(editor.add, node), _corner(editor, node, ramps)
    if facts[indexing.without_views(updates)].shape == block:
        updates = indexing.without_views(updates)
    elif facts[updates].shape != block:
        updates = moves.reshaped(editor, node, updates, SizeBuilder(editor, node).vector(block))
    program, reduction = Program(), attribute(node, "reduction", "none")
    numbers = [moves.input_for(editor, program, value) for value in (data, updates, corner)]
    move = program.move("update_slice", numbers, [], [], {reduction} - {"none"})

    rank, sizes = len(ramps), add("Shape", updates)
    space = add("Concat", add("Slice", sizes, [0], [rank]), [1], axis=0)
    columns = []
    for axis in range(rank):
        length = add("Gather", sizes, editor.scalar(axis))
        steps = add("Range", editor.scalar(0), length, editor.scalar(1))
        others = [k for k in range(rank + 1) if k != axis]
        columns.append(add("Expand", editor.add_on_axes(node, "Unsqueeze", steps, others), space))
    indices = add("Add", add("Concat", *columns, axis=rank), corner)
    result = add("ScatterND", data, indices, updates, **node.attributes)
    moves.weld_move(editor, node, program, move, result)


def _corner(editor: Editor, node: ir.Node, ramps: Sequence[grids.Ramp]) -> ir.Value:
    add = partial(editor.add, node)

    def flat(value: ir.Value) -> ir.Value:
        return editor.cast(node, add("Reshape", value, [-1]), DataType.INT64)

    def coordinate(ramp: grids.Ramp) -> ir.Value:
        terms = [
            flat(x) if editor.facts[x].is_single else add("Gather", flat(x), [k])
            for x, k in ramp.offsets
        ]
        terms += [editor.vector([ramp.shift])] if ramp.shift or not terms else []
        return reduce(partial(add, "Add"), terms)

    if not any(ramp.offsets for ramp in ramps):
        return editor.vector([ramp.shift for ramp in ramps])
    for vector, _ in ramps[0].offsets:
        if all((ramp.shift, ramp.offsets) == (0, ((vector, k),)) for k, ramp in enumerate(ramps)):
            return flat(vector)
    return add("Concat", *map(coordinate, ramps), axis=0)


def _clamp(op: Any, index: Any, zero: Any, bound: Any) -> Any:
    return op.Min(op.Max(index, zero), bound)


def _wrap(op: Any, index: Any, zero: Any, bound: Any) -> Any:
    return op.Where(op.Less(index, zero), op.Add(index, bound), index)


_BOUNDS = {"Min": ("clamp", _clamp, -1), "Where": ("wrap", _wrap, 0)}
"""How JAX brings an index into range, and its bound beside the length of the axis."""


def _without_bounds(editor: Editor, index: ir.Value, length: dims.Dim) -> tuple[ir.Value, set[str]]:
    facts, node = editor.facts, made_by(masks.origin(editor.facts, index), *_BOUNDS)
    if node is None:
        return index, set()
    flag, spelling, excess = _BOUNDS[node.op_type]
    found = matched(spelling, editor.model, node)
    if not found or facts[found["zero"]].integers != [0]:
        return index, set()
    is_the_bound = facts[found["bound"]].contents == (dims.add(length, excess),)
    return (found["index"], {flag}) if is_the_bound else (index, set())


def _match_windows(editor: Editor, node: ir.Node) -> Finding | None:
    facts, (table, index) = editor.facts, operands(node)
    shape, space, axis = facts[table].shape, facts[index].shape or (), attribute(node, "axis", 0)
    if not shape or len(space) < 2 or not -len(shape) <= axis < len(shape) or 0 in (*shape, *space):
        return None
    axis %= len(shape)
    width, entry = space[-1], dims.product(shape[axis + 1 :])
    if not isinstance(width, int) or not isinstance(entry, int) or entry > _WIDEST_ENTRY:
        return None
    if width < 2 or width * entry < _SHORTEST_RUN:
        return None
    unbounded, flags = _without_bounds(editor, index, shape[axis])
    starts = grids.window_starts(facts, unbounded, width)
    if starts is None:
        return None
    moves.require_movable(editor, node)
    is_folded = editor.target.is_device and facts[index].foldable
    require(not is_folded, "with a constant index, ONNX Runtime is as fast on CUDA")
    is_known = len(space) == 2 or SizeBuilder(editor, node).can_build(space[:-1])
    require(is_known, "the number of its windows is unknown")
    return Finding(node, "copies whole windows", partial(_read, editor, node, starts, axis, flags))


def _read(editor: Editor, node: ir.Node, given: Operand, axis: int, flags: set[str]) -> None:
    facts, (table, index) = editor.facts, operands(node)
    add, (*space, width) = partial(editor.add, node), facts[index].shape or ()
    assert isinstance(width, int)
    shape = SizeBuilder(editor, node).vector(space) if len(space) > 1 else [-1]
    starts = moves.reshaped(editor, node, editor.value(given), shape)
    program = Program()
    numbers = [moves.input_for(editor, program, value) for value in (table, starts)]
    move = program.move("window", numbers, [axis], [width], flags)

    steps = add("Range", *(editor.scalar(k, facts[starts].dtype) for k in (0, width, 1)))
    index = add("Add", editor.add_on_axes(node, "Unsqueeze", starts, [len(space)]), steps)
    index, zero = editor.cast(node, index, DataType.INT64), editor.scalar(0)
    length = add("Gather", add("Shape", table), editor.scalar(axis))
    if "clamp" in flags:
        index = add("Min", add("Max", index, zero), add("Sub", length, editor.scalar(1)))
    if "wrap" in flags:
        index = spreading.wrapped(editor, node, index, length)
    result = add("Gather", table, index, axis=axis)
    moves.weld_move(editor, node, program, move, result, editor.target.gather_checks_indices)


updates = each("ScatterND", match=_match_block)
windows = each("Gather", match=_match_windows)
