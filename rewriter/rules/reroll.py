"""TorchScript gives a loop of constant length eight copies of its body. One copy is enough.

    Loop(n) {out[8 * i] = f(h); ...; out[8 * i + 7] = f(h7)}   ->   Loop(8 * n) {out[i] = f(h)}

It is done where the copies append to a list or write to a tensor. Stock copies either each time,
and the rules after this one can then keep it out of the loop.
"""

from collections.abc import Hashable, Sequence
from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, indexing
from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import made_by, op_of, operands
from ortweld.rewriter.analysis.loops import Loop, State, describe_loop, is_bounded, number_in
from ortweld.rewriter.analysis.onnx_inference import attribute_key
from ortweld.rewriter.editing import looping
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.rules.rule import Finding, each

_COPIES = 8
_LARGEST_BATCH = 4096


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts = editor.facts
    try:
        loop = describe_loop(facts, node)
    except Declined:
        return None
    count = facts[loop.trip_count].integers
    if not (count and loop.is_counted and is_bounded(facts, loop)) or loop.scan_outputs:
        return None
    stateful = looping.dependents(loop.body, (state.current for state in loop.states))
    if not looping.is_pure(node) or not any(_is_record(x, stateful) for x in loop.states):
        return None
    # The copies count in steps of 8.
    scalings = loop.body.inputs[0].consumers()
    scaled = dims.multiply(number_in(facts, loop.counter) or 0, _COPIES)
    if any(op_of(n) != "Mul" or number_in(facts, n.outputs[0]) != scaled for n in scalings):
        return None
    if any(facts[n.outputs[0]].shape != facts[loop.counter].shape for n in scalings):
        return None
    nexts = _first_results(facts, loop)
    if nexts is None:
        return None
    rewrite = partial(_keep_one_copy, editor, loop, count[0], scalings, nexts)
    return Finding(node, "its body repeats itself", rewrite)


def _is_record(state: State, stateful: set[ir.Value]) -> bool:
    """Whether the loop only adds to it, at places that no state decides."""
    if made_by(state.next, "SequenceInsert"):
        return [op_of(reader) for reader in state.final.consumers()] == ["ConcatFromSequence"]
    write = made_by(state.next, "ScatterND")
    return write is not None and write.inputs[1] not in stateful and len(state.current.uses()) == 1


def _first_results(facts: Facts, loop: Loop) -> list[ir.Value] | None:
    """What the first copy makes of each state, if the others do the same in turn."""
    body = loop.body
    varying = looping.dependents(body, body.inputs)
    needed = set(graphs.nodes_between([x.next for x in loop.states], lambda x: x not in varying))
    nodes = [n for n in body if n in needed and _step(facts, loop, n.outputs[0]) is None]
    length, rest = divmod(len(nodes), _COPIES)
    if rest or not length or any(map(graphs.subgraphs, nodes)):
        return None
    first = nodes[:length]
    firsts = dict(zip(_outputs(nodes[-length:]), _outputs(first), strict=False))
    if not all(state.next in firsts for state in loop.states):
        return None

    equals = _first_of_equals(facts, body)
    # Each of the first copy's values, and its like in the copy at hand.
    likes = {value: value for value in _outputs(first)}
    for number in range(1, _COPIES):
        likes = {state.current: likes[firsts[state.next]] for state in loop.states}
        for node, copy in zip(first, nodes[number * length :], strict=False):
            if _outline(node) != _outline(copy):
                return None
            for value, other in zip(operands(node), operands(copy), strict=True):
                if (step := _step(facts, loop, value)) is not None:
                    later = dims.add(number_in(facts, value) or 0, number * step)
                    fits = (facts[other].shape, number_in(facts, other)) == (
                        facts[value].shape,
                        later,
                    )
                elif value in varying:
                    fits = other is likes.get(value)
                else:
                    fits = equals.get(other, other) is equals.get(value, value)
                if not fits:
                    return None
            likes.update(zip(node.outputs, copy.outputs, strict=True))
    return [firsts[state.next] for state in loop.states]


def _first_of_equals(facts: Facts, body: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Each copy may compute its constants anew."""
    firsts: dict[Hashable, ir.Value] = {}
    equals: dict[ir.Value, ir.Value] = {}
    for node in body:
        for position, value in enumerate(node.outputs if facts[node.outputs[0]].foldable else ()):
            fact = facts[value]
            elements = _integers(facts, value)
            key: Hashable = (fact.dtype, fact.shape, elements)
            if elements is None or fact.shape is None:
                key = (_outline(node), position, *(equals.get(x, x) for x in operands(node)))
            equals[value] = firsts.setdefault(key, value)
    return equals


def _integers(facts: Facts, value: ir.Value) -> tuple[int, ...] | None:
    """Those of a batch's numbers, too. The exporter folds that Range in the first copy alone."""
    source = indexing.without_views(value)
    fact = facts[source]
    if fact.integers is not None:
        return tuple(fact.integers)
    if fact.dtype != ir.DataType.INT64:
        return None
    if fact.constant is not None:
        return tuple(fact.constant.numpy().ravel().tolist())
    node = made_by(source, "Range")
    match [facts[bound].integers for bound in node.inputs] if node else None:
        case [[0], [end], [1]] if end <= _LARGEST_BATCH:
            return tuple(range(end))
    return None


def _step(facts: Facts, loop: Loop, value: ir.Value) -> int | None:
    """For `a * i + b` with numbers a and b: how much it grows from one copy to the next."""
    number, counter = (number_in(facts, x) for x in (value, loop.counter))
    if number is None or not isinstance(counter, dims.Polynomial):
        return None
    slope = dict(dims.terms_of(number)).get(counter.terms[0][0], 0)
    is_linear = isinstance(dims.subtract(number, dims.multiply(counter, slope)), int)
    return slope // _COPIES if slope and is_linear and slope % _COPIES == 0 else None


def _outputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.outputs]


def _outline(node: ir.Node) -> Hashable:
    given = tuple(value is not None for value in node.inputs)
    return node.op_type, attribute_key(node), given, len(node.outputs)


def _keep_one_copy(
    editor: Editor, loop: Loop, count: int, scalings: Sequence[ir.Node], nexts: list[ir.Value]
) -> None:
    body = loop.body
    editor.set_input(loop.node, 0, editor.scalar(count * _COPIES))
    for scaling in scalings:
        editor.forward(scaling.outputs[0], body.inputs[0])
    # A result has to declare its type, which may be that of a list.
    for position, value in enumerate(nexts, 1):
        old = body.outputs[position]
        if value.is_graph_output():
            value = looping.result_for(editor, body, value)
        value.type = old.type
        body.outputs[position] = value
        editor.released.append(old)
    looping.refresh(editor, loop.node)


search = each("Loop", match=_match, backwards=True)
