"""A loop that reads back the rows it has written carries them instead. A step of `loop_tidying`.

    Loop {y[i + 1] = f(y[i], y[i + 1])}   ->   Loop {row = f(row, y0[i + 1]); y[i + 1] = row}

The tensor is then only written, which `vectorize` does once after the loop.
"""

from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, grids, indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands
from ortweld.rewriter.analysis.loop_updates import coordinates_of
from ortweld.rewriter.analysis.loops import Loop, State, number_in, step_of, swept_range
from ortweld.rewriter.editing import looping, moves
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sizes import SizeBuilder

_LONGEST_LAG = 8


@dataclass(frozen=True)
class _Rereads:
    state: State
    write: ir.Node
    axis: int
    lags: dict[ir.Node, int]
    """For each Gather, how many iterations ago its row was written. A 0 is this iteration's."""
    earlier: list[dims.Dim]
    """The positions before the first that is written, the nearest first."""


def carried(editor: Editor, loop: Loop) -> looping.Edit:
    if not (loop.is_counted and looping.can_lose_nodes(editor, loop)):
        return None
    found = [each for state in loop.states if (each := _rereads(editor, loop, state))]
    if not any(each.earlier for each in found):
        return None
    edit = partial(_carry, editor, loop, found)
    if looping.surely_runs(editor, loop):
        return edit
    # The first rows may not be there if it has no iterations. A CUDA graph could not hold the If.
    may_guard = looping.can_guard(editor, loop) and not editor.target.is_device
    return partial(looping.only_if_it_runs, editor, loop, edit) if may_guard else None


def _rereads(editor: Editor, loop: Loop, state: State) -> _Rereads | None:
    facts = editor.facts
    write = made_by(state.next, "ScatterND")
    shape = facts[state.current].shape
    if write is None or write.inputs[0] is not state.current or not shape:
        return None
    axis = _axis_of_rows(facts, operands(write)[1], shape)
    if axis is None or attribute(write, "reduction", "none") != "none":
        return None
    position = coordinates_of(facts, operands(write)[1])[axis]
    if not isinstance(position, dims.Polynomial) or not swept_range(facts, loop, position):
        return None
    step = step_of(facts, loop, position)

    lags = {}
    for reader in state.current.consumers():
        if reader is write:
            continue
        index = _row_read_by(facts, reader, state.current, axis)
        distance = None if index is None else dims.subtract(position, index)
        if reader.graph is not loop.body or not isinstance(distance, int):
            return None
        if distance not in range(0, step * (_LONGEST_LAG + 1), step):
            return None
        lags[reader] = distance // step

    first = dims.subtract(position, dims.multiply(number_in(facts, loop.counter) or 0, step))
    longest = max(lags.values(), default=0)
    earlier = [dims.subtract(first, lag * step) for lag in range(1, longest + 1)]
    # After the first iteration, a negative index could name a row that has been written.
    if longest > 1 and not dims.is_size(earlier[-1]):
        return None
    can_build = SizeBuilder(editor, loop.node, loop.node.outputs).can_build([*earlier, *shape])
    return _Rereads(state, write, axis, lags, earlier) if can_build else None


def _axis_of_rows(facts: Facts, indices: ir.Value, shape: dims.Shape) -> int | None:
    """The axis along which a ScatterND overwrites one whole entry, as `y[t]` or `y[:, t]`."""
    if facts[indices].shape and facts[indices].is_single:
        return 0
    ramps = grids.block_of(facts, indices) or []
    if not 0 < len(ramps) <= len(shape) or ramps[-1].length != 1:
        return None
    spans = [(ramp.length, ramp.shift, ramp.offsets) for ramp in ramps[:-1]]
    are_whole = spans == [(size, 0, ()) for size in shape[: len(spans)]]
    return len(spans) if are_whole else None


def _row_read_by(facts: Facts, reader: ir.Node, tensor: ir.Value, axis: int) -> dims.Dim | None:
    if op_of(reader) != "Gather" or reader.inputs[0] is not tensor:
        return None
    index = operands(reader)[1]
    is_along = attribute(reader, "axis", 0) in (axis, axis - (facts[tensor].rank or 0))
    return number_in(facts, index) if is_along and facts[index].shape == () else None


def _carry(editor: Editor, loop: Loop, found: list[_Rereads]) -> None:
    added = []
    for each in found:
        rows = []
        following = _written_row(editor, loop, each) if each.earlier else each.state.next
        for position in each.earlier:
            index = looping.sizes_before(editor, loop.node, [position], is_scalar=True)
            initial = editor.add(loop.node, "Gather", each.state.initial, index, axis=each.axis)
            current = ir.Value(name=editor.fresh_name("value"))
            editor.facts[current] = editor.facts[initial].type_and_shape
            editor.declare(current)
            added.append((initial, current, following))
            rows.append(current)
            following = current
        for reader, lag in each.lags.items():
            if lag:
                looping.give(editor, reader, reader.outputs[0], rows[lag - 1])
            else:
                reader.replace_input_with(0, each.state.initial)
    looping.rebuild(editor, loop, (), added=added)


def _written_row(editor: Editor, loop: Loop, found: _Rereads) -> ir.Value:
    row = list(editor.facts[found.state.current].shape or ())
    del row[found.axis]
    values = indexing.without_views(operands(found.write)[2])
    if editor.facts[values].shape == tuple(row):
        return values
    sizes = SizeBuilder(editor, loop.node, loop.node.outputs).vector(row)
    return moves.reshaped(editor, found.write, values, sizes)
