"""Brings the exporters' spellings of a loop to the one that the other rules read.

    while i < n and go: ...; i += 1        ->   a trip count of n, and the condition `go`
    for i in range(1, n)                   ->   a trip count of n - 1
    a state that is constant or unread     ->   no state
    x[i : i + 1]                           ->   a Gather

These count as a change only together with one of another rule.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.fact import MAX_CONTENTS
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import made_by, op_of, operands
from ortweld.rewriter.analysis.loops import (
    LOOP_OPS,
    Loop,
    State,
    conjuncts,
    describe_loop,
    is_bounded,
    number_in,
    swept_range,
    without_copies,
)
from ortweld.rewriter.analysis.safety import cannot_fail
from ortweld.rewriter.analysis.shape_rules import slice_bounds
from ortweld.rewriter.editing import looping
from ortweld.rewriter.editing.branching import hoist_nodes
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.pruning import is_read
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.rules import loop_lists, loop_rereads
from ortweld.rewriter.rules.rule import Finding

_OLDEST_OPSET = 12
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_MOST_TESTS = 12
# No loop gets this far.
_FARTHEST = 2**62


def search(editor: Editor) -> Iterator[Finding]:
    if editor.opset < _OLDEST_OPSET:
        return
    for step in _STEPS:
        ops = LOOP_OPS if step is _constant_states else ("Loop",)
        for node in editor.nodes(*ops, backwards=True):
            try:
                loop = describe_loop(editor.facts, node)
            except Declined:
                continue
            values = graphs.all_values(loop.body)
            if editor.facts.undeclarable.isdisjoint(values) and (edit := step(editor, loop)):
                yield Finding(node, "it has a simpler form", edit)


def _vector_counter(editor: Editor, loop: Loop) -> looping.Edit:
    counter = loop.body.inputs[0]

    def edit() -> None:
        readers = counter.uses()
        counter.shape = ir.Shape([])
        vector = editor.add(loop.body[0], "Reshape", counter, [1])
        for reader, position in readers:
            reader.replace_input_with(position, vector)
        looping.refresh(editor, loop.node)

    is_vector = editor.facts[counter].shape == (1,) and not counter.is_graph_output()
    return edit if is_vector and len(loop.body) else None


def _constant_states(editor: Editor, loop: Loop) -> looping.Edit:
    states = [each for each in loop.states if each.next is each.current and _is_used(each)]

    def edit() -> None:
        for state in states:
            looping.give(editor, loop.node, state.final, state.initial)
            editor.forward(state.current, state.initial)
        looping.refresh(editor, loop.node)

    return edit if states else None


def _is_used(state: State) -> bool:
    return is_read(state.final) or bool(state.current.uses())


def _counters(editor: Editor, loop: Loop) -> looping.Edit:
    """A state that goes up or down by a constant is computed from the iteration's number."""
    facts = editor.facts
    steps = {}
    for state in loop.states:
        now, later = (number_in(facts, value) for value in (state.current, state.next))
        keeps_shape = facts[state.current].nominal_shape == facts[state.next].nominal_shape
        if now is not None and later is not None and keeps_shape and state.current.uses():
            step = dims.subtract(later, now)
            if isinstance(step, int):
                steps[state] = step

    def edit() -> None:
        for state, step in steps.items():
            add = partial(editor.add, loop.body[0])
            value = loop.body.inputs[0]
            if step != 1:
                value = add("Mul", value, editor.scalar(step))
            if facts[state.initial].integers != [0] or facts[state.initial].shape != ():
                value = add("Add", value, state.initial)
            editor.forward(state.current, value)
        looping.refresh(editor, loop.node)

    return edit if steps and facts[loop.counter].shape == () else None


def _int32_counters(editor: Editor, loop: Loop) -> looping.Edit:
    """TensorFlow and JAX count in int32, whose values the facts do not follow."""
    facts = editor.facts

    def counts(state: State) -> bool:
        step = made_by(state.next, "Add")
        start = facts[state.initial]
        if step is None or start.dtype != ir.DataType.INT32 or start.integers != [0]:
            return False
        is_scalar = start.shape == facts[state.next].shape == facts[loop.counter].shape == ()
        return (
            is_scalar and step.inputs[0] is state.current and facts[step.inputs[1]].integers == [1]
        )

    def widen(narrow: ir.Value, wide: ir.Value) -> None:
        for reader, position in narrow.uses():
            if op_of(reader) == "Gather" and position == 1:
                reader.replace_input_with(position, wide)
            elif op_of(reader) in _COMPARISONS and reader.graph is loop.body:
                other = operands(reader)[1 - position]
                anchor = reader if other.graph is loop.body else loop.node
                if numbers := facts[other].integers if facts[other].shape == () else None:
                    limit = editor.scalar(numbers[0])
                else:
                    limit = editor.cast(anchor, other, ir.DataType.INT64)
                editor.set_input(reader, 1 - position, limit)
                reader.replace_input_with(position, wide)

    def edit() -> None:
        add = partial(editor.add, loop.body[0])
        counter = loop.body.inputs[0]
        for state in states:
            widen(state.current, counter)
            widen(state.next, add("Add", counter, editor.scalar(1)))
            editor.forward(state.current, add("Cast", counter, to=ir.DataType.INT32))
        looping.refresh(editor, loop.node)

    states = list(filter(counts, loop.states))
    return edit if states else None


def _range_length(editor: Editor, loop: Loop) -> looping.Edit:
    """TorchScript divides the length of `range(a, b)` by its step as a float, even if that is 1."""
    facts = editor.facts
    value = loop.trip_count
    for op in ("Cast", "Ceil", "Div"):
        node = made_by(value, op)
        if node is None:
            return None
        value = operands(node)[0]
    assert node is not None
    step = facts[node.inputs[1]].scalar
    cast = made_by(value, "Cast")
    if cast is None or facts[value].dtype != ir.DataType.FLOAT or step not in (1, -1):
        return None
    length = operands(cast)[0]

    def edit() -> None:
        count = length if step == 1 else editor.add(loop.node, "Sub", editor.scalar(0), length)
        editor.set_input(loop.node, 0, count)
        looping.refresh(editor, loop.node)

    return edit if number_in(facts, length) is not None else None


def _window(editor: Editor, loop: Loop, node: ir.Node) -> tuple[int, int] | None:
    """The axis and the length of a Slice that moves with the counter and never meets the edge."""
    facts = editor.facts
    shape = facts[node.inputs[0]].shape or ()
    match slice_bounds([facts[value] for value in node.inputs]):
        case [(axis, start, end, 1)] if -len(shape) <= axis < len(shape):
            length = dims.subtract(end, start)
            span = swept_range(facts, loop, start)
            if span is None or not isinstance(length, int) or not 0 < length <= MAX_CONTENTS:
                return None
            room = dims.subtract(shape[axis], dims.add(span[1], length))
            # Along an inner axis, a Gather of several entries is slower than a Slice.
            is_fast = length == 1 or axis % len(shape) == 0
            return (axis, length) if is_fast and dims.is_size(room) else None
    return None


def _windows(editor: Editor, loop: Loop) -> looping.Edit:
    slices = [node for node in loop.body if op_of(node) == "Slice"]
    windows = {node: found for node in slices if (found := _window(editor, loop, node))}

    def edit() -> None:
        for node, (axis, length) in windows.items():
            tensor, start, *_ = operands(node)
            index = start if length == 1 else editor.add(node, "Add", start, list(range(length)))
            editor.replace_node(node, editor.add(node, "Gather", tensor, index, axis=axis))
        looping.refresh(editor, loop.node)

    return edit if windows else None


def _margin(facts: Facts, test: ir.Value) -> dims.Dim | None:
    """For a comparison of two integers, the number that is positive just where it is true."""
    negation = made_by(test, "Not")
    node = made_by(negation.inputs[0] if negation else test, *_COMPARISONS)
    if node is None:
        return None
    a, b = (number_in(facts, value) for value in node.inputs)
    if a is None or b is None:
        return None
    is_less = node.op_type.startswith("Less") == (negation is None)
    may_equal = node.op_type.endswith("Equal") == (negation is None)
    return dims.add(dims.subtract(b, a) if is_less else dims.subtract(a, b), int(may_equal))


def _trip_count(editor: Editor, loop: Loop) -> looping.Edit:
    """For a condition with a test whose margin shrinks by 1 in each iteration."""
    facts = editor.facts
    counter = number_in(facts, loop.counter)
    if loop.condition is None or counter is None or is_bounded(facts, loop):
        return None
    for test in islice(conjuncts(facts, loop.condition), _MOST_TESTS):
        if (margin := _margin(facts, test)) is not None:
            count = dims.add(dims.add(margin, counter), 1)
            if SizeBuilder(editor, loop.node, loop.node.outputs).can_build([count]):
                return partial(_count_trips, editor, loop, test, count)
    return None


def _count_trips(editor: Editor, loop: Loop, test: ir.Value, count: dims.Dim) -> None:
    facts = editor.facts
    node = loop.node
    add = partial(editor.add, node)
    start = loop.first_condition
    is_tested_first = start is not None and _margin(facts, without_copies(start)) == count
    # A limit that comes as data may be the largest integer, past which a sum wraps round.
    is_data = any(u.element for monomial, _ in dims.terms_of(count) for u in monomial)
    may_wrap = is_data and isinstance(count, dims.Polynomial) and count.unknown is None

    # Without a test before it, the first iteration runs whatever the limit is.
    if isinstance(count, int) and not is_tested_first:
        count = max(count, 1)
    trips = looping.sizes_before(editor, node, [count], is_scalar=True)
    if may_wrap:
        wraps = add("Less", trips, editor.scalar(-_FARTHEST))
        trips = add("Where", wraps, editor.scalar(_FARTHEST), trips)
    if not is_tested_first and not isinstance(count, int):
        trips = add("Max", trips, editor.scalar(1))
    if loop.trip_count is not None and min(facts[loop.trip_count].integers or [0]) < _FARTHEST:
        trips = add("Min", trips, loop.trip_count)
    editor.set_input(node, 0, trips)

    if not may_wrap:
        if is_tested_first:
            editor.set_input(node, 1, editor.constant(np.array(True)))
        rest = _assuming(editor, test, loop.body.outputs[0])
        editor.released.append(loop.body.outputs[0])
        loop.body.outputs[0] = looping.result_for(editor, loop.body, rest)
    looping.refresh(editor, node)


def _assuming(editor: Editor, test: ir.Value, condition: ir.Value) -> ir.Value:
    """What is left of a condition if one of its conjuncts is true."""
    facts = editor.facts
    if condition is test:
        return editor.constant(np.array(True))
    if test not in islice(conjuncts(facts, condition), _MOST_TESTS):
        return condition
    node = graphs.producer_of(condition)
    if op_of(node) == "And":
        a, b = (_assuming(editor, test, value) for value in operands(node))
        return b if facts[a].truth else a if facts[b].truth else editor.add(node, "And", a, b)
    rest = _assuming(editor, test, operands(node)[0])
    if op_of(node) != "If":
        return rest
    taken = graphs.branches(node)[0]
    result = taken.outputs[node.outputs.index(condition)]
    if without_copies(result) is test:
        return rest
    # In `while i < n and x[i] > 0`, the test keeps the last iteration from failing.
    if not facts[rest].truth or not all(cannot_fail(facts, each) for each in taken):
        return condition
    hoist_nodes(editor, taken, list(taken), node)
    return result


def _unread_results(editor: Editor, loop: Loop) -> looping.Edit:
    body = loop.body
    results = dict(zip(loop.node.outputs, body.outputs[1:], strict=True))
    following = {state.current: results[state.final] for state in loop.states}

    def sources(value: ir.Value) -> list[ir.Value]:
        if value in following:
            return [following[value]]
        node = value.producer()
        return graphs.reads(node) if node and node.graph is body else []

    read = [result for output, result in results.items() if is_read(output)]
    needed = set(graphs.reachable([body.outputs[0], *read], sources))
    unread = {output for output in results if not is_read(output)}
    unread -= {state.final for state in loop.states if state.current in needed}
    can_go = read and unread and looping.can_lose_nodes(editor, loop)
    return partial(looping.rebuild, editor, loop, unread) if can_go else None


_STEPS = (
    _vector_counter,
    _range_length,
    loop_lists.unbound,
    _constant_states,
    _counters,
    _int32_counters,
    _trip_count,
    _windows,
    loop_lists.appended,
    loop_rereads.carried,
    _unread_results,
)
