"""A loop whose iterations are independent, or only update a state, becomes whole-tensor work.

    Loop(n) {out[i] = Tanh(x[i]); total[j[i]] += x[i]}
        ->   ScatterND(out, Range(n), Tanh(x)), ScatterElements<add>(total, j, x)

A loop with a recurrence stays. But stock copies a state in each iteration, so one of which each
iteration only writes its own part becomes a scan output, and is written once after the loop.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, indexing
from ortweld.rewriter.analysis.costs import DEFAULT_SIZE, known_size
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands
from ortweld.rewriter.analysis.loop_updates import Update, Updates, disjoint_writes, state_updates
from ortweld.rewriter.analysis.loops import (
    LOOP_OPS,
    Loop,
    describe_loop,
    has_count_on_host,
    is_bounded,
    step_of,
    without_copies,
)
from ortweld.rewriter.analysis.ranges import is_in_range
from ortweld.rewriter.analysis.safety import cannot_fail
from ortweld.rewriter.editing import looping
from ortweld.rewriter.editing.batched_updates import StateUpdater, is_in_any_order
from ortweld.rewriter.editing.batched_work import BatchedWork
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.pruning import is_read
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.editing.welding import require_fast_scatter
from ortweld.rewriter.rules.opsets import raise_to_16
from ortweld.rewriter.rules.rule import Finding, each

_OLDEST_OPSET = 13
_OPSET_WITH_SUMS = 16
_OPSET_WITH_MAXIMA = 18
# Stock rounds a sum of any other type after each update, and a scatter does not.
_SUMMED_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64)
# A batch may have this many times the elements that the loop reads or writes anyway.
_MOST_GROWTH = 8
_FEW_ELEMENTS = 32
_SMALL_BATCH = 2**18
# An iteration on this many elements hides the cost of the loop, and gains from the cache.
# A reduction into a whole state gains nothing else, so its limit is lower.
_LARGE_ITEM = 2**16
_LARGE_TOTAL = 2**12
# Stock's ScatterElements takes as long for a row this wide as an iteration does.
_WIDEST_STANDARD_ROW = 64


def counted_loop(editor: Editor, node: ir.Node) -> Loop:
    """Declines a loop of which no part can be done for all iterations at once."""
    facts = editor.facts
    loop = describe_loop(facts, node)
    require(editor.opset >= _OLDEST_OPSET, f"it needs opset {_OLDEST_OPSET} or newer")
    require(loop.is_counted and is_bounded(facts, loop), "a condition decides when it ends")
    require(facts[loop.counter].shape != (1,), "its counter is no scalar")
    require(not all(facts[value].foldable for value in graphs.reads(node)), "it is a constant")
    values = (*graphs.all_values(loop.body), *node.outputs)
    require(facts.undeclarable.isdisjoint(values), "a later node needs its shapes unknown")
    return loop


def _match(editor: Editor, node: ir.Node) -> Finding:
    loop = counted_loop(editor, node)
    try:
        return _without_a_loop(editor, loop)
    except Declined:
        if finding := _written_afterwards(editor, loop):
            return finding
        raise


def _without_a_loop(editor: Editor, loop: Loop) -> Finding:
    facts = editor.facts
    stateful = looping.dependents(loop.body, (state.current for state in loop.states))
    read = [state for state in loop.states if is_read(state.final)]
    # Such a state only holds what the last iteration computed.
    replaced = [state for state in read if state.next not in stateful]
    updates = [state_updates(facts, loop, each, stateful) for each in read if each not in replaced]
    outputs = [output for output in loop.scan_outputs if is_read(output.stacked)]
    items = [output.item for output in outputs]
    work = BatchedWork(editor, loop, updates, items + [state.next for state in replaced])
    require(all(facts[x.tensor].rank for x in loop.sliced_inputs), "its ranks are unknown")
    for each_state in updates:
        _require_scatter(editor, loop, each_state)
    require_gain(editor, loop, work, items)

    is_exact_when_empty = (
        not replaced and all(_is_fixed(facts[x].shape) for x in items) and _is_safe(facts, work)
    )
    needs_guard = not (is_exact_when_empty or looping.surely_runs(editor, loop))
    require(not needs_guard or looping.can_guard(editor, loop), "it may have no iterations")

    def edit() -> None:
        anchor = loop.node
        batcher = work.emit(anchor, {})
        updater = StateUpdater(editor, anchor, batcher)
        for found in updates:
            may_grow = loop.counter is not None and not _all_fit(facts, found)
            looping.give(editor, anchor, found.state.final, updater.final_state(found, may_grow))
        for state in replaced:
            last = editor.add(anchor, "Gather", batcher.batch_of(state.next), editor.scalar(-1))
            looping.give(editor, anchor, state.final, last)
        for output in outputs:
            stacked = looping.laid_out(editor, anchor, batcher.batch_of(output.item), output)
            looping.give(editor, anchor, output.stacked, stacked)
        editor.released += anchor.outputs

    rewrite = partial(looping.only_if_it_runs, editor, loop, edit) if needs_guard else edit
    return at_opset_16(editor, Finding(loop.node, "does all its iterations at once", rewrite))


def _written_afterwards(editor: Editor, loop: Loop) -> Finding | None:
    facts = editor.facts
    # A device has to know the length of a scan output.
    if editor.target.is_device and not has_count_on_host(facts, loop):
        return None
    records = dict(_records(editor, loop))
    if not 0 < len(records) < len(loop.node.outputs) or not looping.is_pure(loop.node):
        return None
    items = list(dict.fromkeys(filter(None, records.values())))
    try:
        work = BatchedWork(editor, loop, list(records), stacked=items)
        require_gain(editor, loop, work, [])
    except Declined:
        return None
    is_exact_when_empty = all(_is_fixed(facts[x].shape) for x in items) and _is_safe(facts, work)
    needs_guard = not (is_exact_when_empty or looping.surely_runs(editor, loop))
    if needs_guard and (editor.target.is_device or not looping.can_guard(editor, loop)):
        return None

    def edit() -> None:
        # The old node stays until it is pruned, and marks the place after the new one.
        anchor = loop.node
        node = looping.rebuild(editor, loop, (), items)
        stacks = dict(zip(items, node.outputs[len(anchor.outputs) :], strict=True))
        updater = StateUpdater(editor, anchor, work.emit(anchor, stacks))
        finals = dict(zip(anchor.outputs, node.outputs, strict=False))
        for updates in records:
            written = updater.final_state(updates, may_grow=False)
            looping.give(editor, anchor, finals[updates.state.final], written)
        dropped = {finals[updates.state.final] for updates in records}
        looping.rebuild(editor, describe_loop(facts, node), dropped)

    rewrite = partial(looping.only_if_it_runs, editor, loop, edit) if needs_guard else edit
    reason = "writes its results once after it, where each iteration copied them"
    return at_opset_16(editor, Finding(loop.node, reason, rewrite))


def _records(editor: Editor, loop: Loop) -> Iterator[tuple[Updates, ir.Value | None]]:
    """The states that a Loop writes and never reads. Each comes with what it records of the other
    states, if anything."""
    facts = editor.facts
    body = loop.body
    stateful = looping.dependents(body, (state.current for state in loop.states))
    results = Counter(map(without_copies, body.outputs))

    def is_even(item: ir.Value) -> bool:
        """Only items of one shape can be stacked."""
        shape = facts[item].shape
        return shape is not None and SizeBuilder(editor, loop.node).can_build(shape)

    for state in loop.states:
        updates = disjoint_writes(facts, loop, state)
        if updates is None or len(state.current.uses()) > 1:
            continue
        if results[state.current] or results[state.next] > 1:
            continue
        if any(op_of(n) != "Identity" or n.outputs[0].uses() for n in state.next.consumers()):
            continue
        spellings = [updates.steps[0].values]
        while (view := made_by(spellings[-1], "Expand", *graphs.VIEW_OPS)) and view.graph is body:
            spellings.append(operands(view)[0])
        item = next(filter(is_even, reversed(spellings)), None)
        if item and is_read(state.final) and updates.steps[0].indices not in stateful:
            yield updates, item if item in stateful else None


def at_opset_16(editor: Editor, finding: Finding) -> Finding:
    def rewrite() -> None:
        raise_to_16(editor)
        assert finding.rewrite is not None
        finding.rewrite()

    if editor.opset >= _OPSET_WITH_SUMS:
        return finding
    reason = f"{finding.reason}, for which the model's opset was raised to {_OPSET_WITH_SUMS}"
    return Finding(finding.node, reason, rewrite)


def _require_scatter(editor: Editor, loop: Loop, updates: Updates) -> None:
    """Declines unless one scatter can apply these updates as the loop does, and faster."""
    step = updates.steps[0]
    start = editor.facts[updates.state.initial]
    may_be_loose = step.indices is None and loop.counter is not None and start.loose_shape == ()
    require(start.shape is not None or may_be_loose, "its ranks are unknown")
    if is_in_any_order(editor.facts, updates):
        return
    is_summed = start.dtype in _SUMMED_TYPES
    require(
        is_summed or step.reduction == "none",
        f"it rounds each update to {start.dtype.name.lower()}",
    )
    keeps_last = step.reduction == "none" and editor.target.is_device
    is_by_elements = step.node.op_type == "ScatterElements"
    require(not (keeps_last and is_by_elements), "a device would not keep the order of its writes")
    if is_by_elements:
        # The iterations' indices are joined in full, which hides that they move whole rows.
        shape = editor.facts[step.indices].shape or (0,)
        length = shape[attribute(step.node, "axis", 0) % len(shape)]
        is_short = isinstance(length, int) and length <= _FEW_ELEMENTS
        require(is_short, "each iteration may scatter so much that it is as fast")
    if keeps_last or step.reduction in ("max", "min"):
        require(editor.opset >= _OPSET_WITH_MAXIMA, f"it needs opset {_OPSET_WITH_MAXIMA} or newer")
    require_fast_scatter(editor, loop.node)
    if editor.options.standard_ops and step.indices is None:
        shapes = (
            editor.facts[value].nominal_shape for value in (updates.state.initial, step.values)
        )
        sizes = [known_size(dims.product(shape or ()), editor.options.dims) for shape in shapes]
        is_narrow = all(size is not None and size <= _WIDEST_STANDARD_ROW for size in sizes)
        require(is_narrow, "no standard op adds such wide rows faster, in their order")


def require_gain(editor: Editor, loop: Loop, work: BatchedWork, items: list[ir.Value]) -> None:
    """A loop may be there to save memory. So the batches have to be in proportion to what it
    streams: the rows that it reads or writes one after another."""
    facts = editor.facts

    def elements(shape: dims.Shape | None) -> float:
        sizes = (known_size(size, editor.options.dims, DEFAULT_SIZE) for size in shape or ())
        return math.prod(size or 0 for size in sizes)

    streams = [*work.given, *items]
    streams += (each.steps[0].values for each in work.updates if each.are_disjoint)
    lookups = []
    for node in work.nodes:
        if op_of(node) == "Gather" and node.inputs[0] not in work.batched:
            numbers = facts[indexing.without_views(operands(node)[1])].contents
            if numbers and step_of(facts, loop, numbers[0]):
                streams.append(node.outputs[0])
            elif node.inputs[1] in work.batched and not editor.options.standard_ops:
                lookups.append(node.outputs[0])  # a kernel reads these in place

    shapes = [facts[value].nominal_shape for value in work.batched]
    for each_state in work.updates:
        whole = facts[each_state.state.initial].nominal_shape or ()
        shapes += (
            whole[s.depth :] if s.arithmetic else facts[s.values].shape for s in each_state.steps
        )
    largest = max(map(elements, shapes))
    streamed = max((elements(facts[value].shape) for value in streams + lookups), default=0)
    is_in_proportion = streams and largest <= max(_MOST_GROWTH * streamed, _FEW_ELEMENTS)
    count = facts[loop.trip_count].integers
    is_small = count is not None and count[0] * largest <= _SMALL_BATCH
    require(is_in_proportion or is_small, "all iterations at once would take much more memory")
    saves_copies = any(step.indices for step in work.steps)
    is_light = largest <= (_LARGE_TOTAL if work.steps else _LARGE_ITEM)
    require(saves_copies or is_light, "its iterations are so large that it is as fast")
    # On the CPU, a scan reduces rows of any width without a tensor of them all.
    if work.steps and not (saves_copies or editor.target.is_device):
        sizes = (known_size(dims.product(shape or ()), editor.options.dims) for shape in shapes)
        require(None not in sizes, "it reduces rows whose width is not known")


def _is_safe(facts: Facts, work: BatchedWork) -> bool:
    """Whether the work cannot fail on batches of no iterations."""

    def is_safe(node: ir.Node) -> bool:
        op = op_of(node)
        inputs = [facts[value] for value in operands(node)]
        if op == "Gather" and inputs[0].shape:
            table, index = operands(node)
            axis = attribute(node, "axis", 0)
            return index in work.batched or is_in_range(facts, index, table, axis)
        if op == "Reshape":
            shapes = inputs[0].shape, facts[node.outputs[0]].shape
            counts = {dims.product(shape or ()) for shape in shapes}
            return all(map(_is_fixed, shapes)) and len(counts) == 1
        if op == "MatMul" and _broadcasts_a_factor(facts, work, node):
            return False
        if op == "MatMul" and inputs[0].rank == 1 and inputs[1].rank in (1, 2):
            return (inputs[0].shape or ())[0] == (inputs[1].shape or ())[0]
        if op == "If":
            return True  # its branches' nodes are judged by themselves
        if op == "Expand":
            sizes = inputs[1].contents
            return inputs[0].is_single and sizes is not None and all(map(dims.is_size, sizes))
        return cannot_fail(facts, node)

    return all(map(is_safe, work.nodes)) and all(_all_fit(facts, each) for each in work.updates)


def _broadcasts_a_factor(facts: Facts, work: BatchedWork, node: ir.Node) -> bool:
    """Older releases of ONNX Runtime cannot broadcast a matrix against an empty batch of them."""
    left, right = operands(node)
    if right in work.batched:
        return left not in work.batched and (facts[left].rank, facts[right].rank) != (2, 1)
    return left in work.batched and (facts[right].rank or 0) > 2


def _is_fixed(shape: dims.Shape | None) -> bool:
    return shape is not None and all(isinstance(size, int) and size > 0 for size in shape)


def _all_fit(facts: Facts, updates: Updates) -> bool:
    """Whether the values provably have the shape of what they update, or broadcast to it."""
    shape = facts[updates.state.initial].shape

    def fits(step: Update) -> bool:
        values = facts[step.values].shape
        if shape is None or values is None or step.node.op_type == "ScatterElements":
            return False
        row = shape[step.depth :]
        if step.arithmetic is None:
            return values == (facts[step.indices].shape or ())[:-1] + row
        pairs = zip(reversed(values), reversed(row), strict=False)
        return len(values) <= len(row) and all(own in (1, size) for own, size in pairs)

    return all(map(fits, updates.steps))


search = each(*LOOP_OPS, match=_match, backwards=True)
