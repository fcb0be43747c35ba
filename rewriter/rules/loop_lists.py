"""Takes TorchScript's lists out of a loop. They are steps of `loop_tidying`.

ys = [y0]; Loop {ys.append(y)}; torch.stack(ys)   ->   Concat(y0[None], a scan output)
xs = x.unbind(); Loop {xs[i]}                     ->   Loop {Gather(x, i)}
"""

from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands, optional_input
from ortweld.rewriter.analysis.loops import Loop, ScanOutput, State
from ortweld.rewriter.editing import looping
from ortweld.rewriter.editing.editor import OPSET_OF_ALLOWZERO, Editor
from ortweld.rewriter.editing.sizes import SizeBuilder


@dataclass(frozen=True)
class _Joined:
    """A list that a loop appends `item` to, and that one node then joins."""

    join: ir.Node
    earlier: list[ir.Value]
    """What it holds before the loop."""
    item: ir.Value
    axis: int


def appended(editor: Editor, loop: Loop) -> looping.Edit:
    lists = {x.final: found for x in loop.states if (found := _as_joined(editor, loop, x))}

    def edit() -> None:
        items = [each.item for each in lists.values()]
        stacks = looping.rebuild(editor, loop, lists.keys(), items).outputs[-len(items) :]
        for each, stacked in zip(lists.values(), stacks, strict=True):
            looping.give(editor, each.join, each.join.outputs[0], _joined(editor, each, stacked))

    return edit if lists and looping.can_lose_nodes(editor, loop) else None


def _as_joined(editor: Editor, loop: Loop, state: State) -> _Joined | None:
    insert = made_by(state.next, "SequenceInsert")
    earlier = _entries(state.initial)
    readers = state.final.consumers()
    if insert is None or earlier is None:
        return None
    if operands(insert)[:-1] != [state.current] or len(state.current.uses()) != 1:
        return None
    if state.next.uses() or state.final.is_graph_output() or len(readers) != 1:
        return None
    join = readers[0]
    item = operands(insert)[1]
    shape = editor.facts[item].shape
    if op_of(join) != "ConcatFromSequence" or shape is None:
        return None
    is_stack = bool(attribute(join, "new_axis", 0))
    rank = len(shape) + is_stack
    axis = attribute(join, "axis")
    if not -rank <= axis < rank or any(editor.facts[x].rank != len(shape) for x in earlier):
        return None
    # A scan output's items have one shape. The join itself asks that of their other axes.
    if not is_stack:
        is_even = SizeBuilder(editor, loop.node).can_build([shape[axis]])
        if not is_even or editor.opset < OPSET_OF_ALLOWZERO:
            return None
    return _Joined(join, earlier, item, axis % rank)


def _entries(sequence: ir.Value) -> list[ir.Value] | None:
    later: list[ir.Value] = []
    while (node := made_by(sequence, "SequenceInsert")) and len(operands(node)) == 2:
        sequence, entry = operands(node)
        later.insert(0, entry)
    start = made_by(sequence, "SequenceEmpty", "SequenceConstruct")
    return None if start is None else [*operands(start), *later]


def _joined(editor: Editor, found: _Joined, stacked: ir.Value) -> ir.Value:
    join = found.join
    result = looping.laid_out(editor, join, stacked, ScanOutput(found.item, stacked, found.axis))
    pieces = found.earlier
    if attribute(join, "new_axis", 0):
        pieces = [editor.add_on_axes(join, "Unsqueeze", x, [found.axis]) for x in pieces]
    else:
        result = looping.merged(editor, join, result, found.axis)
    return editor.add(join, "Concat", *pieces, result, axis=found.axis) if pieces else result


def unbound(editor: Editor, loop: Loop) -> looping.Edit:
    makers = (made_by(value, "SplitToSequence") for value in loop.invariants)
    splits = [node for node in makers if node and _is_unbind(editor.facts, node)]

    def edit() -> None:
        for split in splits:
            _read_in_place(editor, split)
        looping.refresh(editor, loop.node)

    # A position that is not in the list has to fail the run.
    return edit if splits and editor.target.gather_checks_indices else None


def _is_unbind(facts: Facts, split: ir.Node) -> bool:
    """Whether it makes a list of an axis's entries, which is only measured and indexed."""
    length = optional_input(split, 1)
    if length is not None and (facts[length].shape, facts[length].integers) != ((), [1]):
        return False
    rank = facts[split.inputs[0]].rank or 0
    if attribute(split, "keepdims", 1) or not -rank <= attribute(split, "axis", 0) < rank:
        return False

    def can_read_tensor(reader: ir.Node) -> bool:
        is_entry = op_of(reader) == "SequenceAt" and facts[reader.inputs[1]].shape == ()
        return is_entry or op_of(reader) == "SequenceLength"

    sequence = split.outputs[0]
    return not sequence.is_graph_output() and all(map(can_read_tensor, sequence.consumers()))


def _read_in_place(editor: Editor, split: ir.Node) -> None:
    tensor = operands(split)[0]
    axis = attribute(split, "axis", 0)
    for reader in split.outputs[0].consumers():
        add = partial(editor.add, reader)
        if reader.op_type == "SequenceAt":
            result = add("Gather", tensor, operands(reader)[1], axis=axis)
        else:
            result = add("Gather", add("Shape", tensor), editor.scalar(axis))
        looping.give(editor, reader, reader.outputs[0], result)
