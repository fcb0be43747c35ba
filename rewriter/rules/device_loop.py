"""Any loop that is left becomes a node that a CUDA graph can hold. ONNX Runtime runs its body.

    Loop(n, go, x) {x = Tanh(x W); go = ...}   ->   ortweld.DeviceLoop<body_model>(n, x, go, W)

This comes after the other rules, which cannot see into a nested model.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis import dims, graphs, nesting
from ortweld.rewriter.analysis.costs import Costs
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.loops import (
    LOOP_OPS,
    Loop,
    describe_loop,
    has_count_on_host,
    is_bounded,
)
from ortweld.rewriter.editing import looping
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.editing.nested_models import NestedModel, prepare_for_nesting
from ortweld.rewriter.editing.welding import require_weldable, weld_in_place
from ortweld.rewriter.rules.device_if import require_flat, require_passable
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_OF_INTEGER_MAX = 12
# Running an inner session takes the host up to as long as this many launches.
_SESSION_LAUNCHES = 2


def match(editor: Editor, node: ir.Node) -> Finding | None:
    if not editor.target.is_device:
        return None
    facts = editor.facts
    loop = describe_loop(facts, node)
    require(editor.opset >= _OPSET_OF_INTEGER_MAX, "it needs opset 12 or newer")
    require(is_bounded(facts, loop), "it has no trip count, so a run could not be terminated")
    require(not all(facts[value].foldable for value in graphs.reads(node)), "it is a constant")
    require(not editor.imitated, "its body needs the real type, which --imitate removes")
    require_weldable(editor, node)
    require(facts.undeclarable.isdisjoint(node.outputs), "a later node needs its shapes unknown")
    if loop.counter is not None:
        require(facts[loop.counter].shape == (), "its counter is no scalar")
        conditions = filter(None, (loop.first_condition, loop.condition))
        require(all(facts[each].is_single for each in conditions), "its condition is no scalar")
        require(
            not loop.scan_outputs or (has_count_on_host(facts, loop) and not _has_condition(loop)),
            "the length of its scan outputs depends on the data",
        )
    require_passable(editor, list(loop.body), _results(loop))
    _require_fixed_shapes(facts, loop)
    require_flat(editor, node)
    sources = (nesting.source_of(result, loop.body).producer() for result in _results(loop))
    require(
        any(n and n.graph is loop.body and not facts[n.outputs[0]].foldable for n in sources),
        "its body computes nothing",
    )
    require(
        loop.counter is not None or _pays_for_a_session(editor, loop),
        "outside a CUDA graph a plain Scan is faster, so only `--only device-loop` takes it",
    )
    reason = "a CUDA graph can hold it, with its trip count and its condition on the device"
    return Finding(node, reason, partial(_rewrite, editor, loop))


def _pays_for_a_session(editor: Editor, loop: Loop) -> bool:
    """Stock's Scan never waits, so in an ordinary run the body has to make up for its session, by
    the launches that its kernels save, or by keeping the device busy meanwhile."""
    functions = editor.model.functions
    machine = editor.target.machine
    definitions = [functions[node.op_identifier()] for node in loop.body if node.domain == DOMAIN]
    idle = ("Constant", "Shape", *graphs.VIEW_OPS)
    saved = sum(sum(node.op_type not in idle for node in each) - 1 for each in definitions)
    time = Costs(editor.facts, machine, editor.options.dims).time(loop.body)
    is_busy = time >= machine.launch * 2 * (len(loop.body) + _SESSION_LAUNCHES)
    return saved >= _SESSION_LAUNCHES or is_busy or "device-loop" in editor.options.only


def _has_condition(loop: Loop) -> bool:
    if loop.counter is None:
        return False
    readers = looping.dependents(loop.body, loop.body.inputs[1:2])
    return not loop.is_counted or not readers.isdisjoint(loop.body.outputs[1:])


def _results(loop: Loop) -> list[ir.Value]:
    """In the order of a DeviceLoop's body."""
    if loop.counter is None:
        return list(loop.body.outputs)
    condition = loop.body.inputs[1] if loop.condition is None else loop.body.outputs[0]
    return [*loop.body.outputs[1:], *[condition] * _has_condition(loop)]


def _require_fixed_shapes(facts: Facts, loop: Loop) -> None:
    """Sizes that come from different inputs are seldom provably equal. It is enough that none
    provably differs or grows, since the kernel checks them and an ordinary run follows a change."""
    given = [*loop.invariants, *loop.body.inputs]
    sizes = {size for value in given for size in facts[value].nominal_shape or ()}
    sizes = {part for size in sizes for part in dims.parts_of(size)}

    def stays(first: dims.Dim, later: dims.Dim) -> bool:
        if first == later or first == 1 or isinstance(later, int):
            return first == later or not isinstance(first, int)
        return dims.parts_of(later) <= sizes

    for state in loop.states:
        first, later = (facts[value].nominal_shape for value in (state.initial, state.next))
        is_alike = first is not None and later is not None and len(first) == len(later)
        require(
            is_alike and all(map(stays, first or (), later or ())), "its state may change shape"
        )
    values = [each.item for each in loop.scan_outputs] + [x.tensor for x in loop.sliced_inputs]
    require(
        all(facts[value].shape is not None for value in values),
        "the rank of a scan input or output is unknown",
    )


def _rewrite(editor: Editor, loop: Loop) -> None:
    if loop.counter is None:
        loop = _scanning_rows(editor, loop)
    node = loop.node
    body = loop.body
    prepare_for_nesting(editor, node)
    # One that is known to be true may come of values that the new node does not get.
    if loop.counter is not None and node.inputs[1] is not None and loop.first_condition is None:
        editor.set_input(node, 1, editor.constant(np.array(True)))
    empties = [editor.constant(looping.empty_scan_output(editor, x)) for x in loop.scan_outputs]
    attributes = {"scan_outputs": len(empties)}

    # Each of the node's inputs, and what the body reads in its place.
    leading: list[tuple[ir.Value, ir.Value | None]] = [(_trip_count(editor, loop), loop.counter)]
    leading += ((state.initial, state.current) for state in loop.states)
    leading += ((empty, None) for empty in empties)
    if _has_condition(loop):
        leading.append((loop.first_condition or editor.constant(np.array(True)), body.inputs[1]))
        attributes["has_condition"] = 1
    sliced = [(x.tensor, x.item) for x in loop.sliced_inputs] if loop.counter is None else []
    attributes["scan_inputs"] = len(sliced)
    attributes["count_is_size"] = int(bool(sliced) or has_count_on_host(editor.facts, loop))

    model = NestedModel(editor, body, _results(loop))
    invariants = [(value, value) for value in model.inputs if value.graph is not body]
    inputs = [value for value, _ in (*leading, *invariants, *sliced)]
    formals = [value for _, value in (*leading, *invariants, *sliced)]
    if nesting.shapes_follow_inputs(editor.facts, _results(loop), model.inputs):
        attributes["shapes_follow_inputs"] = 1
    attributes = {name: value for name, value in attributes.items() if value}
    attributes |= model.attributes("body", formals)
    weld_in_place(editor, node, "DeviceLoop", inputs, node.outputs, attributes)


def _trip_count(editor: Editor, loop: Loop) -> ir.Value:
    """A count that the host knows is passed as the first size of an empty tensor, since a copy to
    the device would keep ONNX Runtime from capturing the model."""
    if loop.trip_count is None:
        return loop.sliced_inputs[0].tensor
    if not has_count_on_host(editor.facts, loop):
        return loop.trip_count
    add = partial(editor.add, loop.node)
    fact = editor.facts[loop.trip_count]
    if fact.integers:
        carrier = editor.constant(np.empty((max(fact.integers[0], 0), 0), np.float32))
    else:
        count = add("Reshape", loop.trip_count, [1])
        if not (fact.contents and dims.is_size(fact.contents[0])):
            count = add("Max", count, [0])
        carrier = add("ConstantOfShape", add("Concat", count, [0], axis=0))
    editor.set_input(loop.node, 0, add("Gather", add("Shape", carrier), editor.scalar(0)))
    return carrier


def _scanning_rows(editor: Editor, loop: Loop) -> Loop:
    """Replaces a Scan by one that goes forwards along the first axis of its inputs and outputs."""
    old = loop.node
    rows = [looping.with_iterations_first(editor, old, sliced) for sliced in loop.sliced_inputs]
    inputs = [*(state.initial for state in loop.states), *rows]
    attributes = {"body": old.attributes.pop("body").as_graph(), "num_scan_inputs": len(rows)}
    new = editor.insert(old, "Scan", inputs, attributes, len(old.outputs))
    inherit(new, old)
    editor.facts.infer(new)
    results = list(new.outputs)
    for position, output in enumerate(loop.scan_outputs, len(loop.states)):
        results[position] = looping.laid_out(editor, old, results[position], output)
    editor.replace(old.outputs, results)
    return describe_loop(editor.facts, new)


search = each(*LOOP_OPS, match=match, backwards=True)
