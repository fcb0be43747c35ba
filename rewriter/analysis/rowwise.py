"""Recognizes nodes that work on each row alone.

A tensor's leading axes count its rows, and may have any size. The other axes are the row, whose
sizes a kernel is compiled for. So a node can be in a kernel if every axis that it works along
lies in the row.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import TypeAlias

import onnx_ir as ir

from ortweld import _native
from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import (
    VIEW_OPS,
    attribute,
    made_by,
    op_of,
    operands,
    optional_input,
)
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.products import as_product
from ortweld.rewriter.analysis.shape_rules import slice_bounds
from ortweld.rewriter.narrow_types import FLOATS

Row: TypeAlias = tuple[int, ...]
REDUCERS = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"), "sum"),
    **{"ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min"},
}
NORMS = ("LayerNormalization", "RMSNormalization", "BatchNormalization")
CUTS = ("Slice", "Split", "Gather")
LONG_RUN = 32
"""From this many elements on, starting stock's loop costs less than running it."""


def as_row(sizes: dims.Shape) -> Row | None:
    row = tuple(size for size in sizes if isinstance(size, int))
    fits = len(sizes) == len(row) <= _native.MAX_ROW_RANK
    return row if fits and 0 < math.prod(row) <= _native.MAX_ROW_SIZE else None


def row_of(fact: Fact) -> Row | None:
    """The sizes after the first, if they are fixed and the tensor may have several rows."""
    if not fact.shape or fact.shape[0] in (0, 1) or fact.dtype not in TYPE_NAMES:
        return None
    return as_row(fact.shape[1:])


def fixed_row(fact: Fact) -> Row:
    """The sizes after the first, of a tensor that is known to have a row."""
    return tuple(size for size in (fact.shape or ())[1:] if isinstance(size, int))


def length_of(fact: Fact) -> dims.Dim:
    assert fact.shape
    return fact.shape[0]


def sources_of(facts: Facts, node: ir.Node) -> list[ir.Value] | None:
    """The operands that a kernel may compute along with the node, if it can hold the node."""
    results = [facts[value] for value in node.outputs]
    if not results or not all(map(_is_tensor, results)):
        return None
    given = operands(node)
    if is_elementwise(facts, node):
        # `choose` can skip a whole side of such a Where.
        is_choice = node.op_type == "Where" and facts[given[0]].is_single
        are_known = all(facts[value].nominal_shape is not None for value in given)
        return given if are_known and not is_choice else None
    find_axis = _FIRST_AXES.get(op_of(node))
    sources = given if node.op_type == "Concat" else given[:1]
    if find_axis is None or not all(facts[value].shape for value in sources):
        return None
    if flattens_a_broadcast(facts, node):
        return sources
    axis = find_axis(facts, node)
    shapes = [facts[value].shape or () for value in (*sources, *node.outputs)]
    if not axis or any(as_row(shape[axis:]) is None for shape in shapes):
        return None
    return sources


def _is_tensor(fact: Fact) -> bool:
    """Whether it is what kernels are for: several elements that are computed on each run."""
    if not fact.shape or 0 in fact.shape or fact.dtype not in TYPE_NAMES:
        return False
    return not (fact.is_single or fact.foldable or fact.on_host)


def row_size(facts: Facts, node: ir.Node) -> int:
    """The longest row that a node works along. It must not be elementwise, and have sources."""
    axis = _FIRST_AXES[node.op_type](facts, node) or 1
    shapes = (facts[value].shape or () for value in (node.inputs[0], *node.outputs))
    return max(math.prod(as_row(shape[axis:]) or ()) for shape in shapes)


def flattens_a_broadcast(facts: Facts, view: ir.Node) -> bool:
    """Whether it merges the leading axes of an outer product, which then need not be stored."""
    maker = operands(view)[0].producer() if op_of(view) in VIEW_OPS else None
    if maker is None or not is_elementwise(facts, maker):
        return False
    source, row = facts[view.inputs[0]].shape or (), row_of(facts[view.outputs[0]])
    keeps_row = bool(row) and source[2:] == row
    return keeps_row and all(facts[value].shape != source for value in operands(maker))


def regroups_rows(facts: Facts, view: ir.Node) -> bool:
    """Whether it merges the first two axes, the second of a fixed size, or takes them apart."""
    if op_of(view) not in VIEW_OPS:
        return False
    ends = (facts[view.inputs[0]], facts[view.outputs[0]])
    if not all(map(_is_tensor, ends)):
        return False
    shapes = [fact.shape or () for fact in ends]
    return any(
        len(apart) > 2
        and isinstance(apart[1], int)
        and apart[0] != merged[0]
        and None not in (as_row(apart[2:]), as_row(merged[1:]))
        and dims.product(apart[2:]) == dims.product(merged[1:])
        for apart, merged in (shapes, shapes[::-1])
    )


def _rank(facts: Facts, node: ir.Node) -> int:
    return facts[node.inputs[0]].rank or 0


def _from_front(axis: int, rank: int) -> int | None:
    return axis % rank if -rank <= axis < rank else None


def reduced_axes(facts: Facts, node: ir.Node) -> list[int]:
    """Last first. There are none if they are not known, or not given."""
    given = optional_input(node, 1)
    listed = attribute(node, "axes", ()) if given is None else facts[given].integers or ()
    found = (_from_front(axis, _rank(facts, node)) for axis in listed)
    axes = {axis for axis in found if axis is not None}
    return sorted(axes, reverse=True) if len(axes) == len(listed) else []


def cuts(facts: Facts, node: ir.Node, result: ir.Value) -> dict[int, range]:
    """The entries that a Slice, a Split or a Gather of one entry keeps, by axis, if known."""
    shape = facts[node.inputs[0]].shape or ()
    bounds = _bounds(facts, node, result)
    found = {}
    for given, start, end, step in bounds:
        axis = _from_front(given, len(shape))
        if axis is None or step <= 0:
            return {}
        size = shape[axis]
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
            found[axis] = range(size)[start:end:step]
    return found if len(found) == len(bounds) else {}


def _bounds(
    facts: Facts, node: ir.Node, result: ir.Value
) -> Sequence[tuple[int, dims.Dim, dims.Dim, int]]:
    if node.op_type == "Slice":
        return slice_bounds([facts[value] for value in node.inputs]) or ()
    axis = _from_front(attribute(node, "axis", 0), _rank(facts, node))
    if axis is None:
        return ()
    if node.op_type == "Split":
        sizes = [(facts[value].shape or ())[axis] for value in node.outputs]
        edges = [0, *accumulate(sizes, dims.add)]
        position = node.outputs.index(result)
        return [(axis, edges[position], edges[position + 1], 1)]
    size = (facts[node.inputs[0]].shape or ())[axis]
    match facts[node.inputs[1]].integers:
        case [entry] if isinstance(size, int) and -size <= entry < size:
            return [(axis, entry % size, entry % size + 1, 1)]
    return ()


def zero_pads(facts: Facts, node: ir.Node) -> dict[int, tuple[int, int]]:
    """How many zeros a Pad puts before and after, by axis, if that is all that it does."""
    rank, pads = _rank(facts, node), facts[optional_input(node, 1)].integers or ()
    fill = optional_input(node, 2)
    fills_zeros = fill is None or indexing.is_filled_with(facts, fill, 0)
    is_plain = attribute(node, "mode", "constant") == "constant" and not optional_input(node, 3)
    if not (fills_zeros and is_plain) or len(pads) != 2 * rank or min(pads, default=0) < 0:
        return {}
    return {k: (pads[k], pads[rank + k]) for k in range(rank) if pads[k] or pads[rank + k]}


def _first_reduced(facts: Facts, node: ir.Node) -> int | None:
    is_float = facts[node.inputs[0]].dtype in FLOATS
    return min(reduced_axes(facts, node), default=None) if is_float else None


def _first_cut(facts: Facts, node: ir.Node) -> int | None:
    # A definition spells the bounds as constants.
    are_known = all(facts[value].integers is not None for value in operands(node)[1:])
    found = [cuts(facts, node, value) for value in node.outputs]
    return min(found[0]) if are_known and all(found) else None


def _first_changed(facts: Facts, node: ir.Node) -> int | None:
    """For a view or an Expand, which a definition spells anew from its result's sizes."""
    before, after = (facts[value].shape or () for value in (node.inputs[0], node.outputs[0]))
    pairs = list(zip(before, after, strict=False))
    axis = next((k for k, (old, new) in enumerate(pairs) if old != new), len(pairs))
    rows = as_row(before[axis:]), as_row(after[axis:])
    if rows[0] is None or rows[1] is None:
        return None
    if node.op_type == "Expand":
        return axis if len(before) == len(after) else None
    return axis if math.prod(rows[0]) == math.prod(rows[1]) else None


def _first_moved(facts: Facts, node: ir.Node) -> int | None:
    order = attribute(node, "perm", ())
    return next((axis for axis, source in enumerate(order) if axis != source), len(order))


def last_if_normalized(facts: Facts, node: ir.Node) -> int | None:
    source, *settings = (facts[value] for value in operands(node))
    shape = source.shape or ()
    are_vectors = all((x.shape, x.dtype) == (shape[-1:], source.dtype) for x in settings)
    gives_statistics = node.op_type == "LayerNormalization" and source.dtype == ir.DataType.FLOAT
    if source.dtype not in FLOATS or not are_vectors or (node.outputs[1:] and not gives_statistics):
        return None
    if node.op_type == "BatchNormalization":
        return 1 if len(shape) == 2 and not attribute(node, "training_mode") else None
    # Before opset 13, Softmax spans all axes from its own on, and the default axis is another.
    is_softmax = node.op_type == "Softmax"
    axis = attribute(node, "axis", 1 if is_softmax and facts.opset < 13 else -1)
    is_wide = source.dtype != ir.DataType.DOUBLE and attribute(node, "stash_type", 1) == 1
    return len(shape) - 1 if axis in (-1, len(shape) - 1) and (is_softmax or is_wide) else None


def _last_if_multiplied(facts: Facts, node: ir.Node) -> int | None:
    return _rank(facts, node) - 1 if as_product(facts, node) else None


_FIRST_AXES: dict[str, Callable[[Facts, ir.Node], int | None]] = {
    **dict.fromkeys((*VIEW_OPS, "Expand"), _first_changed),
    **dict.fromkeys(REDUCERS, _first_reduced),
    **dict.fromkeys(CUTS, _first_cut),
    **dict.fromkeys((*NORMS, "Softmax"), last_if_normalized),
    **dict.fromkeys(("MatMul", "Gemm"), _last_if_multiplied),
    "Concat": lambda facts, node: _from_front(attribute(node, "axis"), _rank(facts, node)),
    "Transpose": _first_moved,
    "Pad": lambda facts, node: min(zero_pads(facts, node), default=None),
}
"""The first axis that a node works along. None if a kernel has no such instruction."""


def run_length(left: Sequence[int], right: Sequence[int]) -> int:
    """How many elements stock's loop takes at once, for two shapes of one rank that broadcast."""
    axes = [(a, b) for a, b in zip(left, right, strict=True) if a * b > 1]
    for _, run in groupby(reversed(axes), lambda sizes: (sizes[0] == 1, sizes[1] == 1)):
        return math.prod(map(max, run))
    return 1


def has_short_runs(facts: Facts, node: ir.Node) -> bool:
    """Whether it is a Mul of two small tensors for each row, which broadcast within the row."""
    if op_of(node) != "Mul":
        return False
    shapes = [facts[value].shape or () for value in (*node.inputs, *node.outputs)]
    first = 1 if row_of(facts[node.outputs[0]]) else 2
    left, right, result = (
        as_row(shape[first:]) if shape and shape[0] != 1 else None for shape in shapes
    )
    if left is None or right is None or result is None or len(left) != len(right):
        return False
    return run_length(left, right) < min(LONG_RUN, math.prod(result))


def gathers_any_rows(facts: Facts, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """(table, index) for a gather of rows whose sizes may be known only at run time."""
    gather = indexing.as_row_gather(facts, node.outputs[0])
    is_integer = gather and facts[gather[1]].dtype in (ir.DataType.INT32, ir.DataType.INT64)
    return gather if is_integer else None


def gathers_rows(facts: Facts, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """(table, index) for a gather of rows of a fixed shape."""
    return None if row_of(facts[node.outputs[0]]) is None else gathers_any_rows(facts, node)


def as_part(facts: Facts, index: ir.Value) -> tuple[ir.Value, int, int] | None:
    """(pairs, k, how many) for an index that is row `k` of a tensor, as in `edge_index[k]`."""
    node = made_by(index, "Gather")
    if node is None or attribute(node, "axis", 0) != 0:
        return None
    pairs, entry = operands(node)
    count, chosen = (facts[pairs].shape or (None,))[0], facts[entry].integers
    if not isinstance(count, int) or not chosen or len(chosen) > 1:
        return None
    return (pairs, chosen[0] % count, count) if -count <= chosen[0] < count else None
