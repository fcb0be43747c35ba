"""Reads a Loop or a Scan into one description.

    h, all = Loop(n, true, h0) {(i, go, s) => (go, next, next)}     next = Gather(a, i) * s

has the trip count `n`, no condition, one state (h0, s, next, h), one sliced input (a, axis 0) and
one scan output (next, all).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, indexing
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands
from ortweld.rewriter.analysis.signatures import flaw_of

LOOP_OPS = ("Loop", "Scan")
# Exporters give a `while` the largest int32 or int64 as its trip count.
_NO_BOUND = 2**31 - 1


@dataclass(frozen=True)
class State:
    """A value that each iteration hands to the next."""

    initial: ir.Value
    current: ir.Value
    """The body's input."""
    next: ir.Value
    """The body's result, seen through Identity nodes."""
    final: ir.Value


@dataclass(frozen=True)
class SlicedInput:
    """Iteration i reads `item`, which is `tensor` at position i of an axis, without that axis.

    A Loop may run fewer iterations than the axis is long. With more, its Gather fails the run."""

    tensor: ir.Value
    item: ir.Value
    axis: int
    """Negative only if the tensor's rank is unknown."""
    is_reversed: bool = False


@dataclass(frozen=True)
class ScanOutput:
    """`stacked` holds each iteration's `item` along a new axis.

    After no iterations, a Loop gives it a 0 and then the sizes that ONNX Runtime inferred for the
    item, with 0 for each that is not a number."""

    item: ir.Value
    """The body's result, seen through Identity nodes."""
    stacked: ir.Value
    axis: int = 0
    """Negative only if the item's rank is unknown."""
    is_reversed: bool = False


@dataclass(frozen=True)
class Loop:
    node: ir.Node
    body: ir.Graph
    states: tuple[State, ...]
    sliced_inputs: tuple[SlicedInput, ...]
    scan_outputs: tuple[ScanOutput, ...]
    invariants: tuple[ir.Value, ...]
    """What the body reads from around it. Its own initializers are not among them."""
    counter: ir.Value | None = None
    """The body's input that numbers a Loop's iterations from 0."""
    trip_count: ir.Value | None = None
    """The most iterations that a Loop runs, which may be negative. A Scan has none, and runs for
    the length of its sliced inputs."""
    first_condition: ir.Value | None = None
    """Whether the first iteration runs. None if it always does."""
    condition: ir.Value | None = None
    """The body's result that says whether another iteration runs. None if it always does."""

    @property
    def is_counted(self) -> bool:
        """Whether the trip count, or a Scan's length, alone decides how often it runs."""
        has_end = self.trip_count is not None or op_of(self.node) == "Scan"
        return has_end and self.first_condition is None and self.condition is None


def describe_loop(facts: Facts, node: ir.Node) -> Loop:
    """Declines a node that is malformed."""
    require(not flaw_of(node, facts.opset), "it is malformed")
    body = attribute(node, "body")
    invariants = tuple(value for value in graphs.outer_reads(body) if value.graph is not body)
    describe = _describe_loop if op_of(node) == "Loop" else _describe_scan
    return describe(facts, node, body, invariants)


def _describe_loop(
    facts: Facts, node: ir.Node, body: ir.Graph, invariants: tuple[ir.Value, ...]
) -> Loop:
    require(len(node.inputs) >= 2 and None not in node.inputs[2:], "it is malformed")
    initial = [value for value in node.inputs[2:] if value is not None]
    condition, *results = map(without_copies, body.outputs)
    first_condition = node.inputs[1]
    # An iteration that runs was handed a true condition.
    goes_on = facts[condition].truth or indexing.without_views(condition) is body.inputs[1]
    count = len(initial)
    return Loop(
        node=node,
        body=body,
        states=tuple(map(State, initial, body.inputs[2:], results, node.outputs)),
        sliced_inputs=tuple(_gathered_by_counter(facts, body)),
        scan_outputs=tuple(map(ScanOutput, results[count:], node.outputs[count:])),
        invariants=invariants,
        counter=body.inputs[0],
        trip_count=node.inputs[0],
        first_condition=None if facts[first_condition].truth else first_condition,
        condition=None if goes_on else condition,
    )


def _gathered_by_counter(facts: Facts, body: ir.Graph) -> Iterator[SlicedInput]:
    for node in body:
        if op_of(node) != "Gather" or flaw_of(node, facts.opset):
            continue
        tensor, index = operands(node)
        is_counter = indexing.without_views(index) is body.inputs[0] and facts[index].shape == ()
        if is_counter and (tensor.graph is not body or tensor.is_initializer()):
            axis = _counted_from_front(attribute(node, "axis", 0), facts[tensor].rank)
            yield SlicedInput(tensor, node.outputs[0], axis)


def _describe_scan(
    facts: Facts, node: ir.Node, body: ir.Graph, invariants: tuple[ir.Value, ...]
) -> Loop:
    inputs = operands(node)
    count = len(inputs) - attribute(node, "num_scan_inputs")
    require(None not in node.inputs and count <= len(node.outputs), "it is malformed")
    results = list(map(without_copies, body.outputs))

    sliced_inputs = []
    walks = _walks(node, "input", len(inputs) - count)
    for tensor, item, walk in zip(inputs[count:], body.inputs[count:], walks, strict=True):
        axis = _counted_from_front(walk[0], facts[tensor].rank)
        sliced_inputs.append(SlicedInput(tensor, item, axis, bool(walk[1])))

    scan_outputs = []
    walks = _walks(node, "output", len(results) - count)
    for item, stacked, walk in zip(results[count:], node.outputs[count:], walks, strict=True):
        rank = facts[item].rank
        axis = _counted_from_front(walk[0], None if rank is None else rank + 1)
        scan_outputs.append(ScanOutput(item, stacked, axis, bool(walk[1])))

    states = tuple(map(State, inputs[:count], body.inputs, results, node.outputs))
    return Loop(node, body, states, tuple(sliced_inputs), tuple(scan_outputs), invariants)


def _walks(node: ir.Node, side: str, count: int) -> list[tuple[int, int]]:
    """The axis and the direction of each of a Scan's inputs or outputs."""
    axes = attribute(node, f"scan_{side}_axes", [0] * count)
    directions = attribute(node, f"scan_{side}_directions", [0] * count)
    require(len(axes) == len(directions) == count and set(directions) <= {0, 1}, "it is malformed")
    return list(zip(axes, directions, strict=True))


def _counted_from_front(axis: int, rank: int | None) -> int:
    if rank is None:
        return axis
    require(-rank <= axis < rank, "it is malformed")
    return axis % rank


def without_copies(value: ir.Value) -> ir.Value:
    while node := made_by(value, "Identity"):
        value = operands(node)[0]
    return value


def is_bounded(facts: Facts, loop: Loop) -> bool:
    """Whether it ends even if its condition stays true."""
    if loop.trip_count is None:
        return op_of(loop.node) == "Scan"
    return max(facts[loop.trip_count].integers or [0]) < _NO_BOUND


def has_count_on_host(facts: Facts, loop: Loop) -> bool:
    """Whether its trip count is a size or a constant, which no device has to be asked for."""
    return facts[loop.trip_count].on_host or facts[loop.trip_count].foldable


def number_in(facts: Facts, value: ir.Value | None) -> dims.Dim | None:
    """The one element of an int64 value, as a polynomial."""
    contents = facts[value].contents or ()
    return contents[0] if len(contents) == 1 and facts[value].dtype == ir.DataType.INT64 else None


def step_of(facts: Facts, loop: Loop, index: dims.Dim) -> int:
    """The factor of the iteration's number in an index."""
    counter = number_in(facts, loop.counter)
    if not isinstance(counter, dims.Polynomial):
        return 0
    return dict(dims.terms_of(index)).get(counter.terms[0][0], 0)


def swept_range(facts: Facts, loop: Loop, index: dims.Dim) -> tuple[dims.Dim, dims.Dim] | None:
    """The least and the greatest value of an index that each iteration moves by a constant step.

    None if it is no such index or may be negative, so that two iterations might name one row."""
    counter, count = (number_in(facts, value) for value in (loop.counter, loop.trip_count))
    step = step_of(facts, loop, index)
    if counter is None or count is None or not step:
        return None
    first = dims.subtract(index, dims.multiply(counter, step))
    last = dims.add(first, dims.multiply(dims.subtract(count, 1), step))
    ends = (first, last) if step > 0 else (last, first)
    # A size that the body makes may be another in each iteration.
    unknowns = (unknown for monomial, _ in dims.terms_of(first) for unknown in monomial)
    origins = [facts.origin(dims.Polynomial.of(unknown)) for unknown in unknowns]
    inside = graphs.all_graphs(loop.body)
    is_fixed = all(origins) and {each[0].graph for each in origins if each}.isdisjoint(inside)
    return ends if is_fixed and dims.is_size(ends[0]) else None


def conjuncts(facts: Facts, condition: ir.Value) -> Iterator[ir.Value]:
    """The values that are all true if a condition of one element is, the condition first."""

    def parts(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        if node is None:
            return []
        if op_of(node) == "If":
            position = node.outputs.index(value)
            taken, otherwise = (branch.outputs[position] for branch in graphs.branches(node))
            return [*operands(node), taken] if facts[otherwise].truth is False else []
        if op_of(node) in graphs.VIEW_OPS or op_of(node) == "Cast":
            return operands(node)[:1] if facts[node.inputs[0]].dtype == ir.DataType.BOOL else []
        return operands(node) if op_of(node) == "And" else []

    return graphs.reachable([condition], parts)
