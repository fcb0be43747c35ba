"""A loop that updates its states only under a condition runs just the iterations that meet it.

    Loop(n) {If(keep[i]) {s[j[i]] = x[i]} {s}}
        ->   kept = NonZero(keep); Loop(len(kept)) {i = kept[k]; s[j[i]] = x[i]}

`vectorize` then takes the rest. The condition must not depend on a state.
"""

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.graphs import made_by, operands
from ortweld.rewriter.analysis.loop_updates import UPDATING_OPS
from ortweld.rewriter.analysis.loops import Loop, State, without_copies
from ortweld.rewriter.editing import branching, looping
from ortweld.rewriter.editing.batched_work import BatchedWork
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.rules.rule import Finding, each
from ortweld.rewriter.rules.vectorize import at_opset_16, counted_loop, require_gain


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    # A device would wait for the number of iterations, and a CUDA graph could not hold the loop.
    if editor.target.is_device:
        return None
    try:
        loop = counted_loop(editor, node)
        side = _updating_side(editor, loop)
        if side is None:
            return None
        choice = graphs.producer_of(loop.states[0].next)
        work = BatchedWork(editor, loop, [], operands(choice))
        require_gain(editor, loop, work, [])
    except Declined:
        return None  # `vectorize` says why it stays

    def edit() -> None:
        add = partial(editor.add, node)
        flags = add("Reshape", work.emit(node, {}).batch_of(operands(choice)[0]), [-1])
        kept = add("Squeeze", add("NonZero", flags if side else add("Not", flags)), [0])
        editor.set_input(node, 0, add("Squeeze", add("Shape", kept), [0]))
        branching.inline(editor, choice, side)
        counter = loop.body.inputs[0]
        readers = counter.uses()
        number = editor.add(loop.body[0], "Gather", kept, counter)
        for reader, position in readers:
            reader.replace_input_with(position, number)
        looping.refresh(editor, node)

    # The condition might fail on no iterations.
    needs_guard = not looping.surely_runs(editor, loop)
    if needs_guard and not looping.can_guard(editor, loop):
        return None
    rewrite = partial(looping.only_if_it_runs, editor, loop, edit) if needs_guard else edit
    return at_opset_16(editor, Finding(node, "runs only the iterations that update", rewrite))


def _updating_side(editor: Editor, loop: Loop) -> bool | None:
    """Of the one If that gives all states, the side that updates them. The other keeps them."""
    choices = {made_by(state.next, "If") for state in loop.states}
    if loop.scan_outputs or len(choices) != 1 or not looping.is_pure(loop.node):
        return None
    (choice,) = choices
    if (
        choice is None
        or choice.graph is not loop.body
        or not editor.facts[choice.inputs[0]].is_single
    ):
        return None

    def result(branch: ir.Graph, state: State) -> ir.Value:
        return without_copies(branch.outputs[choice.outputs.index(state.next)])

    yes, no = graphs.branches(choice)
    for side, taken, other in ((True, yes, no), (False, no, yes)):
        keeps = all(result(other, state) is state.current for state in loop.states)
        if keeps and all(made_by(result(taken, state), *UPDATING_OPS) for state in loop.states):
            return side
    return None


search = each("Loop", match=_match, backwards=True)
