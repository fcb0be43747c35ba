"""What a `scan` computes, in the graph's values. It comes of a Loop, a Scan or unrolled nodes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, op_of, operands
from ortweld.rewriter.analysis.loops import Loop, ScanOutput, is_bounded, number_in


@dataclass(frozen=True)
class Item:
    """Each iteration reads the next entry of a tensor's axis, from one of its ends on."""

    tensor: ir.Value
    axis: int
    skipped: int = 0
    step: int = 1
    """It is negative from the last entry on."""


@dataclass(frozen=True)
class Carried:
    initial: ir.Value
    next: ir.Value
    final: ir.Value | None


@dataclass(frozen=True)
class Recurrence:
    body: Collection[ir.Node]
    """The nodes of one iteration, with those in its branches."""
    nodes: Collection[ir.Node]
    """Those of the graph around it that compute all the iterations."""
    count: ir.Value | int | None
    """Without one, it is the length of the items' axes."""
    states: Mapping[ir.Value, Carried]
    """By the value that the body reads."""
    items: Mapping[ir.Value, Item]
    """Likewise. Such a value may keep the axis, with a size of 1."""
    stacks: Sequence[ScanOutput]
    counter: ir.Value | None = None
    condition: ir.Value | None = None
    """The key of the state that says whether an iteration runs."""


def recurrence_of(facts: Facts, loop: Loop) -> Recurrence:
    """Unless it has a condition, its count holds only if the loop's first condition does."""
    require(
        loop.condition is None or not loop.scan_outputs,
        "its condition decides how long its results are",
    )
    if loop.counter is None:
        items = {
            x.item: Item(x.tensor, x.axis, 0, -1 if x.is_reversed else 1)
            for x in loop.sliced_inputs
        }
    else:
        require(is_bounded(facts, loop), "it has no bound, so a run could not be terminated")
        found = {node.outputs[0]: _as_item(facts, loop, node) for node in loop.body}
        items = {value: item for value, item in found.items() if item}
    in_branches = [node for node in graphs.all_nodes(loop.body) if node.graph is not loop.body]
    for node in in_branches if loop.counter else ():
        # An entry that every iteration reads anyway is sure to be there.
        if (item := _as_item(facts, loop, node)) and item in items.values():
            items[node.outputs[0]] = item
    states = {x.current: Carried(x.initial, x.next, x.final) for x in loop.states}
    condition = None
    if loop.condition is not None:
        require(loop.node.inputs[1] is not None, "it has a condition, but no first one")
        condition = loop.body.inputs[1]
        states[condition] = Carried(operands(loop.node)[1], loop.condition, None)
    return Recurrence(
        {*loop.body, *in_branches},
        [loop.node],
        loop.trip_count,
        states,
        items,
        loop.scan_outputs,
        loop.counter,
        condition,
    )


def _as_item(facts: Facts, loop: Loop, node: ir.Node) -> Item | None:
    """For x[k + s * i], x[-1 - k - s * i] and x[len(x) - 1 - k - s * i]."""
    if op_of(node) != "Gather" or len(operands(node)) != 2:
        return None
    tensor, index = operands(node)
    shape, axis = facts[tensor].shape or (), attribute(node, "axis", 0)
    entry, counter, count = (number_in(facts, x) for x in (index, loop.counter, loop.trip_count))
    is_outside = tensor.graph not in list(graphs.all_graphs(loop.body))
    is_invariant = is_outside or facts[tensor].constant is not None
    if not is_invariant or entry is None or not isinstance(counter, dims.Polynomial):
        return None
    if not -len(shape) <= axis < len(shape):
        return None
    step = dict(dims.terms_of(entry)).get(counter.terms[0][0], 0)
    skipped = dims.subtract(entry, dims.multiply(counter, step))
    if step < 0:
        # An index that fell below 0 would come round again.
        last = (
            None if count is None else dims.add(skipped, dims.multiply(dims.add(count, -1), step))
        )
        is_from_front = last is not None and dims.is_size(last)
        skipped = dims.subtract(shape[axis] if is_from_front else 0, dims.add(skipped, 1))
    if not isinstance(skipped, int) or skipped < 0 or step == 0:
        return None
    return Item(tensor, axis % len(shape), skipped, step)
