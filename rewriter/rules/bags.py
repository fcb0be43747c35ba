"""A Loop that reduces one bag of rows in each iteration, as EmbeddingBag is exported, is a scatter.

    Loop(i) {ReduceSum(Gather(table, ids[bounds[i] : bounds[i + 1]]))}
        ->   ScatterElements<add>(zeros, bag_of_each_row, Gather(table, ids))

`message-passing` then takes the gather in.
"""

from collections.abc import Hashable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis import bag_loops, dims, indexing
from ortweld.rewriter.analysis.bag_loops import BagLoop, LastBag, Step
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.graphs import made_by, op_of, operands
from ortweld.rewriter.editing import spreading
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.editing.welding import require_fast_scatter
from ortweld.rewriter.narrow_types import FLOATS, is_float8, wide
from ortweld.rewriter.rules.opsets import raise_to_16
from ortweld.rewriter.rules.plan import add_group, define_plan
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_NEEDED = {"add": 13, "mean": 13, "max": 18, "min": 18}
_OPSET_WITH_SUMS = 16
# Finding each row's bag takes about as long as this many iterations.
_FEW_BAGS = 8


class _Membership(NamedTuple):
    bag: ir.Value
    """For each row, the number of its bag, counted from 1."""
    is_in_a_bag: ir.Value
    end: ir.Value | None
    """Where the rows are cut off, if they are."""


_Memberships = dict[Hashable, _Membership]
"""Tables with the same offsets share one."""


def search(editor: Editor) -> Iterator[Finding]:
    return each("Loop", match=partial(_match, memberships={}))(editor)


def _match(editor: Editor, node: ir.Node, memberships: _Memberships) -> Finding | None:
    if not bag_loops.is_candidate(node):
        return None
    require(editor.opset >= min(_OPSET_NEEDED.values()), "it needs opset 13 or newer")
    found = bag_loops.bag_loop(editor.facts, node)
    rows = editor.facts[operands(found.reducer)[0]]
    needed = _OPSET_NEEDED[found.reduction]
    require(editor.opset >= needed, f"a {found.reduction} scatter needs opset {needed} or newer")
    require(rows.dtype in FLOATS and not is_float8(rows.dtype), "its rows are not floats")
    require(rows.shape is not None and 0 not in rows.shape, "its rows' shape is unknown or empty")
    require(not _has_few_bags(editor, found), "it has so few bags that the Loop is as fast")
    require_fast_scatter(editor, node)
    name = {"add": "sum"}.get(found.reduction, found.reduction)
    reason = f"takes the {name} of all bags in one scatter"
    if editor.opset < _OPSET_WITH_SUMS:
        reason += f", for which the model's opset was raised to {_OPSET_WITH_SUMS}"
    return Finding(node, reason, partial(_rewrite, editor, node, found, memberships))


def _has_few_bags(editor: Editor, found: BagLoop) -> bool:
    """On a device, each iteration waits for its bounds."""
    shape = editor.facts[found.bounds].shape
    bounds = known_size(shape[0], editor.options.dims) if shape else None
    return not editor.target.is_device and bounds is not None and bounds <= _FEW_BAGS


def _rewrite(editor: Editor, node: ir.Node, found: BagLoop, memberships: _Memberships) -> None:
    if editor.opset < _OPSET_WITH_SUMS:
        raise_to_16(editor)
    add = partial(editor.add, node)
    given = _in_scope(editor, node, found.bounds)
    count = add("Gather", add("Shape", _in_scope(editor, node, found.sliced)), [0])
    bounds = _bounds(editor, node, found, given, count)
    key = (node.graph, _identity(editor, given), found.count, found.last_bag)
    if key not in memberships:
        memberships[key] = _membership(editor, node, found, bounds, count)
    index = memberships[key].bag
    rows = _hoisted(editor, node, found.rows, memberships[key])
    rows = _without_ones(editor, node, rows)
    dtype, rank = editor.facts[rows].dtype, editor.facts[rows].rank or 0
    if wide(dtype) != dtype and found.reduction == "mean":
        rows = add("Cast", rows, to=wide(dtype))  # a sum may overflow where its mean does not
    elif found.reduction != "mean":
        rows = _unwidened(editor, rows, found.result)

    # The first and last row take what lies before the first bag and after the last.
    row_shape = spreading.row_shape(editor, node, rows, rank)
    shape = add("Concat", add("Add", add("Shape", bounds), [1]), row_shape, axis=0)
    spread = add("Concat", [1], row_shape, axis=0)
    spread = add("Expand", spreading.as_column(editor, node, index, rank), spread)
    total = _scattered(editor, node, found, shape, spread, rows)
    counts_the_rest = found.last_bag is LastBag.COUNTS_THE_REST
    if found.reduction == "mean" and not counts_the_rest:
        total = spreading.averaged(editor, node, total, index, None)
    if made := total.producer():
        inherit(made, node)
    result = add("Slice", total, [1], [-1])
    if counts_the_rest:
        lengths = _differences(
            editor, node, add("Concat", add("Slice", bounds, [0], [-1]), count, axis=0)
        )
        divisors = add("Cast", add("Max", lengths, [1]), to=editor.facts[result].dtype)
        result = add("Div", result, spreading.as_column(editor, node, divisors, rank))
    if editor.facts[result].dtype != dtype:
        result = add("Cast", result, to=dtype)
    fact = editor.facts[result]
    editor.replace([found.result], [result])
    editor.facts[result] = fact


def _unwidened(editor: Editor, rows: ir.Value, result: ir.Value) -> ir.Value:
    """A 16-bit scatter adds in float32 and rounds once, so it needs no Casts around it."""
    facts, cast = editor.facts, made_by(rows, "Cast")
    if cast is None or facts[rows].dtype != DataType.FLOAT or result.is_graph_output():
        return rows
    narrow = facts[operands(cast)[0]].dtype
    rounds_back = all(
        op_of(reader) == "Cast" and facts[reader.outputs[0]].dtype == narrow
        for reader in result.consumers()
    )
    is_16_bit = narrow in (DataType.FLOAT16, DataType.BFLOAT16)
    return operands(cast)[0] if is_16_bit and rounds_back else rows


def _scattered(
    editor: Editor, node: ir.Node, found: BagLoop, shape: ir.Value, index: ir.Value, rows: ir.Value
) -> ir.Value:
    add, dtype = partial(editor.add, node), editor.facts[rows].dtype
    if found.reduction in ("add", "mean"):
        zeros = spreading.filled(editor, node, 0, dtype, shape)
        return add("ScatterElements", zeros, index, rows, reduction="add")
    extreme = -np.inf if found.reduction == "max" else np.inf
    start = spreading.filled(editor, node, 0 if found.zeroes_empty_bags else extreme, dtype, shape)
    if found.zeroes_empty_bags:
        resets = spreading.filled(editor, node, extreme, dtype, add("Shape", index))
        start = add("ScatterElements", start, index, resets)
    return add("ScatterElements", start, index, rows, reduction=found.reduction)


def _bounds(
    editor: Editor, node: ir.Node, found: BagLoop, given: ir.Value, count: ir.Value
) -> ir.Value:
    """Where the bags really start and end, in int64."""
    add = partial(editor.add, node)
    if editor.facts[given].dtype != DataType.INT64:
        given = add("Cast", given, to=DataType.INT64)
    if found.last_bag is not LastBag.TAKES_THE_REST:
        return given
    # With no bag at all there is one bound, which then stands for its own start.
    start = add("Gather", add("Concat", given, given, axis=0), [-2])
    end = add("Gather", given, [-1])
    end = add("Where", add("Equal", start, end), end, count)
    return add("Concat", add("Slice", given, [0], [-1]), end, axis=0)


def _cuts_padding_off(editor: Editor, found: BagLoop) -> bool:
    """Most rows may be padding that the Loop never reads. A cut would make a device wait, and
    would keep rows that are computed before the Loop out of the scatter's kernel."""
    are_computed = found.sliced.producer() and editor.facts[found.sliced].dtype in FLOATS
    return not (editor.target.is_device or are_computed or found.last_bag is LastBag.HAS_NO_REST)


def _membership(
    editor: Editor, node: ir.Node, found: BagLoop, bounds: ir.Value, count: ir.Value
) -> _Membership:
    """How many bounds are at or below each row. A plan of the bounds holds just that, and stock's
    CumSum takes quadratic time on CUDA."""
    add = partial(editor.add, node)
    end, length = None, found.count
    if _cuts_padding_off(editor, found):
        # One row stays, for bounds that descend to fail on.
        end = count = add("Min", add("Max", add("ReduceMax", bounds), [1]), count)
        length = dims.fresh()
    past_the_end = add("Add", count, [1])
    if editor.options.standard_ops:
        counts = define_plan(editor, node, past_the_end, bounds)[0]
    else:
        counts = add_group(editor, node, past_the_end, bounds, {"check": 0}).outputs[0]
    index = add("Slice", counts, [1], past_the_end)
    editor.facts[index] = Fact(DataType.INT32, (length,))

    # Bags that overlap are no scatter. PyTorch refuses such offsets, and here a bad index does.
    steps = _differences(editor, node, add("Concat", [0], bounds, count, axis=0))
    descends = add("Less", add("ReduceMin", steps), [0])
    past_the_bags = add("Cast", add("Shape", bounds), to=DataType.INT32)
    no_row = add("Add", past_the_bags, editor.constant(np.array(1, np.int32)))
    index = add("Where", descends, no_row, index)
    has_started = add("Greater", index, editor.constant(np.array(0, np.int32)))
    return _Membership(index, add("And", has_started, add("Less", index, past_the_bags)), end)


def _differences(editor: Editor, node: ir.Node, vector: ir.Value) -> ir.Value:
    add = partial(editor.add, node)
    return add("Sub", add("Slice", vector, [1], [2**62]), add("Slice", vector, [0], [-1]))


def _without_padding(
    editor: Editor, node: ir.Node, ids: ir.Value, is_in_a_bag: ir.Value
) -> ir.Value:
    """The Loop looks up no id that lies outside every bag, so such an id becomes 0."""
    fact = editor.facts[ids]
    is_read = editor.add_on_axes(node, "Unsqueeze", is_in_a_bag, [*range(1, fact.rank or 0)])
    zero = editor.constant(np.zeros((), fact.dtype.numpy()))
    masked = editor.add(node, "Where", is_read, ids, zero)
    editor.facts[masked] = fact.type_and_shape
    return masked


def _identity(editor: Editor, bounds: ir.Value) -> Hashable:
    """Each table's export appends the number of rows to the offsets anew."""
    concat = made_by(bounds, "Concat")
    return (
        tuple(editor.facts[part].contents or part for part in operands(concat))
        if concat
        else bounds
    )


def _hoisted(editor: Editor, node: ir.Node, result: Step, membership: _Membership) -> ir.Value:
    @cache
    def copy(rows: Step | ir.Value) -> ir.Value:
        if not isinstance(rows, Step):
            return _in_scope(editor, node, rows)
        inputs = list(map(copy, rows.operands))
        if rows.node.op_type == "Slice":
            return inputs[0] if membership.end is None else cut(inputs[0], membership.end)
        if rows.node.op_type == "Gather":
            inputs[1] = _without_padding(editor, node, inputs[1], membership.is_in_a_bag)
        return editor.add(node, rows.node.op_type, *inputs, **rows.node.attributes)

    def cut(rows: ir.Value, end: ir.Value) -> ir.Value:
        whole, length = editor.facts[rows], editor.facts[membership.bag].shape or ()
        kept = editor.add(node, "Slice", rows, [0], end)
        editor.facts[kept] = Fact(whole.dtype, (*length, *(whole.shape or ())[1:]))
        return kept

    return copy(result)


def _in_scope(editor: Editor, node: ir.Node, value: ir.Value) -> ir.Value:
    tensor = editor.facts[value].constant
    if value.graph in editor.scopes(node) or tensor is None:
        return value
    return editor.constant(tensor.numpy())


def _without_ones(editor: Editor, node: ir.Node, rows: ir.Value) -> ir.Value:
    """Without weights, the dynamo exporter multiplies by ones."""
    facts, step = editor.facts, made_by(rows, "Identity", "Cast", "Mul")
    if step is None:
        return rows
    source = operands(step)[0]
    if step.op_type == "Mul":
        factor = indexing.without_views(operands(step)[1])
        if cast := made_by(factor, "Cast"):
            factor = operands(cast)[0]
        is_idle = (
            indexing.is_filled_with(facts, factor, 1) and facts[source].shape == facts[rows].shape
        )
        return source if is_idle else rows
    inner = _without_ones(editor, node, source)
    if facts[inner].dtype == facts[rows].dtype:
        return inner
    return rows if inner is source else editor.add(node, "Cast", inner, **step.attributes)
