"""Finds what a model's inputs are used for: which are indices, and what they are compared with."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.bag_loops import as_bag_loop
from ortweld.rewriter.analysis.dims import Dim
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.settling import size_operands

_ALONG_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
_FROM_FIRST_INPUT = graphs.VIEW_OPS | {
    *("Gather", "GatherElements", "GatherND", "Slice", "Split", "Compress", "Pad"),
    *("Expand", "Tile", "Transpose", "Cast", "CastLike", "Abs", "Unique"),
}
_FROM_ANY_INPUT = frozenset({"Concat", "Where", "Add", "Sub", "Min", "Max"})
_POOLS = ("MaxPool", "AveragePool", "LpPool")
_COMPARISONS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"})
# However large their operands' elements, theirs are not.
_BOUNDED = _COMPARISONS | {"Shape", "Size", "NonZero", "ArgMax", "ArgMin"}


def index_bounds(model: ir.Model, facts: Facts) -> dict[ir.Value, list[Dim | None]]:
    """For each input that is an index, the sizes of the axes that it indexes."""
    bounds: dict[ir.Value, list[Dim | None]] = {}
    inputs = set(model.graph.inputs)
    uses = (use for node in graphs.all_nodes(model.graph) for use in _index_uses(node, facts))
    for value, bound in graphs.reachable(uses, lambda use: [(s, use[1]) for s in _sources(use[0])]):
        if value in inputs:
            bounds.setdefault(value, []).append(bound)
    return bounds


def offset_inputs(model: ir.Model, facts: Facts) -> dict[ir.Value, tuple[Dim, bool]]:
    """For each input that says where bags start: how many rows it cuts up, and whether it also
    says where the last bag ends."""
    found = {}
    for bags in filter(None, (as_bag_loop(facts, n) for n in graphs.all_nodes(model.graph))):
        closing = graphs.made_by(bags.bounds, "Concat")
        start = graphs.operands(closing)[0] if closing else bags.bounds
        for value in graphs.reachable([start], lambda value: _sources(value)[:1]):
            if value in model.graph.inputs:
                found[value] = (bags.count, closing is None)
    return found


def sizing_inputs(model: ir.Model) -> set[ir.Value]:
    """The inputs whose elements decide a tensor's size or a loop's length, such as a speed."""

    def causes(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return graphs.reads(node) if node and graphs.op_of(node) not in _BOUNDED else []

    nodes = list(graphs.all_nodes(model.graph))
    sizes = [value for node in nodes for value in size_operands(node)]
    sizes += (n.inputs[0] for n in nodes if graphs.op_of(n) == "Loop" and n.inputs[0] is not None)
    return set(graphs.reachable(sizes, causes)) & set(model.graph.inputs)


def pooled_inputs(model: ir.Model, facts: Facts) -> set[ir.Value]:
    """The inputs that reach a pool. Stock runs one whose window does not fit, to any result."""
    pools = []
    for node in graphs.all_nodes(model.graph):
        if graphs.op_of(node) in _POOLS:
            shape = facts[node.inputs[0]].shape
            if not shape or not all(isinstance(size, int) for size in shape[2:]):
                pools.append(node)
    return graphs.upstream_of(pools) & set(model.graph.inputs)


def following_data(model: ir.Model, facts: Facts) -> set[ir.Value]:
    """The values that the inputs' elements reach, other than by a size or a test for NaN or inf."""
    found = set(model.graph.inputs)
    for node in graphs.all_nodes(model.graph):
        op = graphs.op_of(node)
        if op in ("Shape", "Size", "IsNaN", "IsInf") or found.isdisjoint(graphs.reads(node)):
            continue
        if op == "Equal" and any(facts[v].scalar in (math.inf, -math.inf) for v in node.inputs):
            continue
        found.update(node.outputs)
        for body in graphs.subgraphs(node):
            found.update(body.inputs[1:] if op == "Loop" else body.inputs)
    return found


def exporters_conditions(model: ir.Model, facts: Facts) -> set[ir.Value]:
    """Those that follow the data, but only spell out what indexing or an EmbeddingBag means."""
    found = set()
    for node in graphs.all_nodes(model.graph):
        if _wraps_an_index(node, facts):
            found.add(graphs.operands(node)[0])
        elif as_bag_loop(facts, node):
            ifs = (inner for inner in graphs.all_nodes([node]) if graphs.op_of(inner) == "If")
            found.update(graphs.operands(inner)[0] for inner in ifs)
    return found


def _wraps_an_index(node: ir.Node, facts: Facts) -> bool:
    """Whether it is Where(i < 0, i + size, i), which JAX puts before each gather."""
    operands = graphs.operands(node)
    if graphs.op_of(node) != "Where" or len(operands) != 3:
        return False
    condition, wrapped, index = operands
    test = graphs.made_by(condition, "Less")
    addition = graphs.made_by(wrapped, "Add")
    if not (test and addition and facts[index].dtype.is_integer()):
        return False
    tests_sign = test.inputs[0] is index and facts[test.inputs[-1]].scalar == 0
    return tests_sign and index in addition.inputs


def thresholds(model: ir.Model, facts: Facts) -> list[float]:
    """The constants that the model compares data with."""
    found: dict[float, None] = {}
    for node in graphs.all_nodes(model.graph):
        if graphs.op_of(node) not in _COMPARISONS or facts[node.outputs[0]].on_host:
            continue
        for value in node.inputs:
            scalar = facts[value].scalar
            if scalar is not None and math.isfinite(number := float(scalar.real)):
                found[number] = None
    return list(found)


def _index_uses(node: ir.Node, facts: Facts) -> Iterator[tuple[ir.Value, Dim | None]]:
    op, index = graphs.op_of(node), graphs.optional_input(node, 1)
    if index is None:
        return
    shape = facts[node.inputs[0]].shape or ()
    if op in _ALONG_AXIS:
        axis = graphs.attribute(node, "axis", 0)
        known = isinstance(axis, int) and -len(shape) <= axis < len(shape)
        yield index, shape[axis] if known else None
    elif op in ("GatherND", "ScatterND"):
        first = graphs.attribute(node, "batch_dims", 0)
        depth = (facts[index].shape or (None,))[-1]
        known = isinstance(first, int) and isinstance(depth, int)
        axes = shape[first : first + depth] if known else shape
        yield from ((index, dim) for dim in axes or (None,))


def _sources(value: ir.Value) -> list[ir.Value]:
    """The values whose elements this one's are, more or less."""
    node = value.producer()
    op = graphs.op_of(node)
    if node is None:
        return []
    if op == "If":
        position = node.outputs.index(value)
        return [out for g in graphs.subgraphs(node) for out in g.outputs[position : position + 1]]
    operands = graphs.operands(node)
    if op in _FROM_ANY_INPUT:
        return operands[1:] if op == "Where" else operands
    return operands[:1] if op in _FROM_FIRST_INPUT else []
