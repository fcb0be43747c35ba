"""Recognizes a state that its loop only scatters or reduces into.

next = state + u                                          a reduction into the whole state
next = ScatterND(state, j, u)                             an overwrite
next = ScatterND(state, j, Gather(state, j) + u)          `state[j] += u`, a reduction
"""

from collections.abc import Container, Hashable
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortweld._native import MAX_SCATTER_RANK
from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, made_by, op_of, operands
from ortweld.rewriter.analysis.loops import Loop, State, number_in, swept_range, without_copies
from ortweld.rewriter.analysis.row_scatters import SCATTER_OPS

RECURRENCE = "an iteration reads what the one before has computed"
_REDUCERS = {"Add": "add", "Sub": "add", "Mul": "mul", "Max": "max", "Min": "min"}
UPDATING_OPS = (*SCATTER_OPS, *_REDUCERS)


@dataclass(frozen=True)
class Update:
    """`state[indices] = reduce(state[indices], values)`"""

    node: ir.Node
    reduction: str
    values: ir.Value
    indices: ir.Value | None = None
    """None for the whole state."""
    depth: int = 0
    """How many of the state's axes an index of a ScatterND names."""
    arithmetic: str | None = None
    """The op that reduces, if the scatter does not. It broadcasts the values."""


@dataclass(frozen=True)
class Updates:
    state: State
    steps: tuple[Update, ...]
    """In the order of one iteration. They have one reduction and one depth."""
    are_disjoint: bool = False
    """There is one ScatterND, and no two iterations write the same element."""
    own_reads: tuple[ir.Node, ...] = ()
    """The Gathers of what only this iteration writes. They can as well read the initial state."""


def state_updates(facts: Facts, loop: Loop, state: State, stateful: Container[ir.Value]) -> Updates:
    """`stateful` has the values that depend on any state. The caller checks that an update's
    indices and values are not among them."""
    if found := disjoint_writes(facts, loop, state):
        return found
    steps = []
    value = state.next
    while value is not state.current:
        node = made_by(value, *UPDATING_OPS)
        if node is None or node.graph is not loop.body:
            raise Declined(RECURRENCE)
        if node.op_type in SCATTER_OPS:
            value = operands(node)[0]
            steps.append(_scatter(facts, node))
        else:
            value, term = _sides(node, stateful)
            steps.append(Update(node, _REDUCERS[node.op_type], term, arithmetic=node.op_type))
        value = without_copies(value)
    kinds = {(step.reduction, step.depth) for step in steps}
    is_by_elements = any(step.node.op_type == "ScatterElements" for step in steps)
    is_one_kind = len(steps) == 1 if is_by_elements else len(kinds) == 1
    require(is_one_kind, "it updates one state in several ways")
    return Updates(state, tuple(reversed(steps)))


def disjoint_writes(facts: Facts, loop: Loop, state: State) -> Updates | None:
    """For a state that each iteration overwrites at its own position of an axis."""
    node = made_by(state.next, "ScatterND")
    if node is None or node.inputs[0] is not state.current:
        return None
    _, indices, values = operands(node)
    coordinates = coordinates_of(facts, indices)
    if attribute(node, "reduction", "none") != "none" or not facts[state.current].rank:
        return None
    swept = {
        axis: coordinate
        for axis, coordinate in enumerate(coordinates)
        if isinstance(coordinate, dims.Polynomial) and swept_range(facts, loop, coordinate)
    }

    def is_own(reader: ir.Node) -> bool:
        if op_of(reader) == "GatherND" and not attribute(reader, "batch_dims"):
            read = dict(enumerate(coordinates_of(facts, operands(reader)[1])))
        elif op_of(reader) == "Gather":
            axis = attribute(reader, "axis", 0) % (facts[state.current].rank or 1)
            read = {axis: _key(facts, operands(reader)[1])}
        else:
            return False
        return reader.inputs[0] is state.current and any(read.get(k) == swept[k] for k in swept)

    readers = [each for each in state.current.consumers() if each is not node]
    reads = tuple(filter(is_own, readers))
    if not swept or any(each not in reads and op_of(each) != "Shape" for each in readers):
        return None
    return Updates(state, (Update(node, "none", values, indices, len(coordinates)),), True, reads)


def _sides(node: ir.Node, stateful: Container[ir.Value]) -> tuple[ir.Value, ir.Value]:
    """The operand that is reduced into, and the other."""
    require(len(node.inputs) == 2, RECURRENCE)
    a, b = operands(node)
    return (a, b) if a in stateful or node.op_type == "Sub" else (b, a)


def _scatter(facts: Facts, node: ir.Node) -> Update:
    data, indices, values = operands(node)
    update = Update(node, attribute(node, "reduction", "none"), values, indices)
    require(None not in (facts[x].shape for x in (data, indices, values)), "its shapes are unknown")
    if node.op_type == "ScatterElements":
        return update
    coordinates = coordinates_of(facts, indices)
    require(0 < len(coordinates) <= (facts[data].rank or 0), "its shapes are unknown")
    update = replace(update, depth=len(coordinates))

    # With several indices, one that repeats would be added to only once.
    reducer = made_by(indexing.without_views(values), *_REDUCERS)
    is_one_index = dims.product((facts[indices].shape or ())[:-1]) == 1
    if reducer is None or update.reduction != "none" or not is_one_index or None in coordinates:
        return update
    row = _without_leading_ones((facts[data].shape or ())[update.depth :])
    reads = [
        value
        for value in operands(reducer)
        if _read_at(facts, value, data) == coordinates
        and facts[value].shape is not None
        and _without_leading_ones(facts[value].shape or ()) == row
    ]
    if not reads:
        return update
    old, term = _sides(reducer, reads)
    require(old in reads, RECURRENCE)
    return replace(
        update, reduction=_REDUCERS[reducer.op_type], values=term, arithmetic=reducer.op_type
    )


def _without_leading_ones(shape: dims.Shape) -> dims.Shape:
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape


def _read_at(facts: Facts, value: ir.Value, tensor: ir.Value) -> list[Hashable] | None:
    """The coordinates of `tensor[a][b]` or `tensor[a, b]`."""
    value = indexing.without_views(value)
    if (node := made_by(value, "GatherND")) and node.inputs[0] is tensor:
        return None if attribute(node, "batch_dims") else coordinates_of(facts, operands(node)[1])
    found: list[Hashable] = []
    while value is not tensor:
        node = made_by(value, "Gather")
        if node is None or attribute(node, "axis", 0) != 0:
            return None
        value, index = operands(node)
        if found and facts[index].shape != ():
            return None
        found.insert(0, _key(facts, index))
    return found


def coordinates_of(facts: Facts, indices: ir.Value) -> list[Hashable]:
    """A key for each axis that the indices of a ScatterND name, or none if the depth is unknown."""
    shape = facts[indices].shape or ()
    depth = shape[-1] if shape else None
    if not isinstance(depth, int) or depth > MAX_SCATTER_RANK:
        return []
    if depth == 1:
        return [_key(facts, indices)]
    source = indexing.without_views(indices)
    if len(contents := facts[source].contents or ()) == depth:
        return list(contents)
    concat = made_by(source, "Concat")
    joined = facts[source].shape or ()
    if concat is None or joined[-1:] != (depth,) or len(concat.inputs) != depth:
        return [None] * depth
    are_columns = all((facts[part].shape or ())[-1:] == (1,) for part in concat.inputs)
    return [_key(facts, part) if are_columns else None for part in operands(concat)]


def _key(facts: Facts, index: ir.Value) -> Hashable:
    """Equal for indices that are filled with the same number. None if it may hold several."""
    while node := made_by(index, "Expand", "Cast", *VIEW_OPS):
        source = operands(node)[0]
        is_widened = facts[source].dtype in (ir.DataType.INT32, facts[index].dtype)
        if not is_widened:
            break
        index = source
    number = number_in(facts, index)
    return number if number is not None else index if facts[index].is_single else None
