"""Recognizes a Loop whose iteration i reduces `rows[bounds[i] : bounds[i + 1]]`.

The body is evaluated symbolically, once for each kind of bag: empty or not, last or not. That
decides the Ifs that the dynamo exporter writes for those cases.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TypeAlias

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, indexing
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands
from ortweld.rewriter.analysis.onnx_inference import attribute_key
from ortweld.rewriter.analysis.opcodes import may_divide_by_zero
from ortweld.rewriter.analysis.shape_rules import BROADCASTING_OPS, UNARY_OPS, slice_bounds

REDUCTIONS = {"ReduceSum": "add", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min"}
_TO_THE_END = 2**62
_MAX_NODES = 200


@dataclass(frozen=True, eq=False)
class Step:
    """A node that treats each row by itself, and so can be applied to all rows at once.
    The first steps are the Slices that cut a bag out.

    Equal steps are one object, since comparing their operands in turn can take exponential time.
    """

    operands: tuple[Step | ir.Value, ...]
    node: ir.Node


class LastBag(Enum):
    """What a last bag that is not empty does with the rows after its bound."""

    HAS_NO_REST = auto()
    IGNORES_THE_REST = auto()
    TAKES_THE_REST = auto()
    COUNTS_THE_REST = auto()
    """Its mean divides by them too."""


@dataclass(frozen=True)
class BagLoop:
    result: ir.Value
    bounds: ir.Value
    rows: Step
    sliced: ir.Value
    """A tensor that the Loop cuts its bags from."""
    count: dims.Dim
    """How many rows that has."""
    reduction: str
    reducer: ir.Node
    zeroes_empty_bags: bool
    """If not, an empty bag is reduced like any other."""
    last_bag: LastBag


@dataclass(frozen=True)
class _Counter:
    plus: int


@dataclass(frozen=True)
class _Bound:
    """bounds[i + plus]"""

    plus: int


@dataclass(frozen=True)
class _Size:
    """The same in every iteration."""

    dim: dims.Dim


@dataclass(frozen=True)
class _Rest:
    """size - bounds[i]"""

    size: dims.Dim


@dataclass(frozen=True)
class _Bag:
    rows: Step
    sliced: ir.Value
    count: dims.Dim
    is_open: bool
    """It runs to the last row."""


@dataclass(frozen=True)
class _Reduced:
    bag: _Bag
    reduction: str
    node: ir.Node = field(compare=False)
    counts_the_rest: bool = False


_Term: TypeAlias = _Counter | _Bound | _Size | _Rest | _Bag | _Reduced | bool | ir.Value


def is_candidate(loop: ir.Node) -> bool:
    ops = [op_of(node) for node in graphs.all_nodes(attribute(loop, "body"))]
    return len(ops) <= _MAX_NODES and not REDUCTIONS.keys().isdisjoint(ops) and "Slice" in ops


def as_bag_loop(facts: Facts, node: ir.Node) -> BagLoop | None:
    try:
        return bag_loop(facts, node) if op_of(node) == "Loop" and is_candidate(node) else None
    except Declined:
        return None


def bag_loop(facts: Facts, loop: ir.Node) -> BagLoop:
    result, row, keeps_axis = _stacked_result(loop)
    body = _Body(facts, loop)
    outcomes = {}
    for body.is_empty, body.is_last in itertools.product((False, True), repeat=2):
        outcomes[body.is_empty, body.is_last] = body.term(row)
        body.require_progress()
    usual, last = outcomes[False, False], outcomes[False, True]
    if not isinstance(usual, _Reduced) or usual.bag.is_open or body.bounds is None:
        raise Declined("its result is not a reduction of the rows between two offsets")
    require(
        bool(attribute(usual.node, "keepdims", 1)) == keeps_axis,
        "its results are not joined by rows",
    )
    endings: dict[_Term, LastBag] = {
        usual: LastBag.IGNORES_THE_REST,
        replace(usual, bag=replace(usual.bag, is_open=True)): LastBag.TAKES_THE_REST,
        replace(usual, counts_the_rest=True): LastBag.COUNTS_THE_REST,
    }
    require(last in endings and not usual.counts_the_rest, "it treats its last bag differently")
    empties = [outcomes[True, False], outcomes[True, True]]
    zeroes = all(_is_zero_row(facts, each, usual) for each in empties)
    require(zeroes or empties == [usual, usual], "an empty bag gives neither zeros nor a reduction")
    require(body.has_a_bound_more_than_bags(), "it does not provably go through all its offsets")
    closing = made_by(body.bounds, "Concat")
    is_closed = closing is not None and facts[closing.inputs[-1]].contents == (usual.bag.count,)
    last_bag = LastBag.HAS_NO_REST if is_closed else endings[last]
    return BagLoop(
        result=result,
        bounds=body.bounds,
        rows=usual.bag.rows,
        sliced=usual.bag.sliced,
        count=usual.bag.count,
        reduction=usual.reduction,
        reducer=usual.node,
        zeroes_empty_bags=zeroes,
        last_bag=last_bag,
    )


def _stacked_result(loop: ir.Node) -> tuple[ir.Value, ir.Value, bool]:
    """All rows, the body's value for one, and whether that has the rows' axis already."""
    body, states = attribute(loop, "body"), len(loop.inputs) - 2
    read = [k for k, value in enumerate(loop.outputs) if value.uses() or value.is_graph_output()]
    require(len(read) == 1, "it has several results")
    output, own = loop.outputs[read[0]], body.outputs[1 + read[0]]
    if read[0] >= states:
        return output, own, False
    insert, readers = made_by(own, "SequenceInsert"), output.consumers()
    require(
        insert is not None
        and operands(insert)[:-1] == [body.inputs[2 + read[0]]]
        and made_by(loop.inputs[2 + read[0]], "SequenceEmpty"),
        "it carries a state that is not a list of its results",
    )
    require(
        [op_of(reader) for reader in readers] == ["ConcatFromSequence"]
        and attribute(readers[0], "axis") == 0
        and readers[0].graph is loop.graph
        and not output.is_graph_output(),
        "its results are not joined by rows",
    )
    assert insert is not None
    return readers[0].outputs[0], operands(insert)[1], not attribute(readers[0], "new_axis", 0)


def _is_zero_row(facts: Facts, term: _Term, like: _Reduced) -> bool:
    if not isinstance(term, ir.Value) or not indexing.is_filled_with(facts, term, 0):
        return False
    last = like.bag.rows.node
    shape = facts[last.inputs[0] if op_of(last) == "Slice" else last.outputs[0]].shape
    kept = (1,) if attribute(like.node, "keepdims", 1) else ()
    return shape is not None and facts[term].shape == kept + shape[1:]


class _Body:
    def __init__(self, facts: Facts, loop: ir.Node) -> None:
        self._facts, self._loop, self._body = facts, loop, attribute(loop, "body")
        self._scopes = set(graphs.all_graphs(self._body))
        self._steps: dict[Hashable, Step] = {}
        self._terms: dict[tuple[ir.Value, bool, bool], _Term] = {}
        self._counters = [self._body.inputs[0], *filter(self._counts, self._body.inputs[2:])]
        self._lengths: set[dims.Dim] = set()
        """Sizes that are one less than the number of bounds."""
        self.is_empty = self.is_last = False
        self.bounds: ir.Value | None = None
        self._bags = self._number_of_bags()

    def _counts(self, state: ir.Value) -> bool:
        """Whether it starts at 0, and each iteration adds 1."""
        position = self._body.inputs.index(state)
        step = made_by(self._body.outputs[position - 1], "Add")
        starts_at_0 = self._facts[self._loop.inputs[position]].integers == [0]
        if step is None or not starts_at_0 or step.inputs[0] is not state:
            return False
        return self._as_size(operands(step)[1]) == _Size(1)

    def _number_of_bags(self) -> dims.Dim:
        """Its trip count, or the n of a first condition `0 < n`."""
        limit, start = (graphs.optional_input(self._loop, k) for k in (0, 1))
        if limit is not None:
            require(start is None or self._facts[start].truth, "it may not start")
        elif (less := made_by(start, "Less")) and self._facts[less.inputs[0]].integers == [0]:
            limit = less.inputs[1]
        elif self._facts[start].truth and (less := made_by(self._body.outputs[0], "Less")):
            limit = less.inputs[1]
            require(min(self._facts[limit].integers or [0]) > 0, "its number of bags is unknown")
        contents = self._facts[limit].contents
        if contents is None or len(contents) != 1:
            raise Declined("its number of bags is unknown")
        return contents[0]

    def require_progress(self) -> None:
        going, has_limit = self._body.outputs[0], self._loop.inputs[0] is not None
        if has_limit and indexing.without_views(going) is self._body.inputs[1]:
            return
        goes_on = self._facts[going].truth or self.term(going)
        require(
            goes_on is (not self.is_last) or (has_limit and goes_on is True),
            "it may not stop at its last bag",
        )

    def has_a_bound_more_than_bags(self) -> bool:
        length = (self._facts[self.bounds].shape or ())[0]
        return self._bags in (dims.subtract(length, 1), *self._lengths)

    def _is_fixed(self, value: ir.Value) -> bool:
        return value.graph not in self._scopes or self._facts[value].constant is not None

    def term(self, value: ir.Value) -> _Term:
        key = (value, self.is_empty, self.is_last)
        if key not in self._terms:
            self._terms[key] = self._evaluate(value)
        return self._terms[key]

    def _evaluate(self, value: ir.Value) -> _Term:
        fact, node = self._facts[value], value.producer()
        if value in self._counters:
            return _Counter(0)
        if self._is_fixed(value) or fact.integers is not None:
            return value
        if node is None:
            raise Declined("it carries a state from bag to bag")
        op, inputs = op_of(node), operands(node)
        if op in ("Shape", "Size") and self._is_fixed(inputs[0]):
            return value
        if op == "If":
            truth = self.term(inputs[0])
            require(isinstance(truth, bool), "it has an If on something other than a bag's place")
            branch = attribute(node, "then_branch" if truth else "else_branch")
            return self.term(branch.outputs[node.outputs.index(value)])
        if op == "Where" and isinstance(truth := self.term(inputs[0]), bool):
            chosen = inputs[1 if truth else 2]
            require(self._facts[chosen].shape == fact.shape, "its Where broadcasts a bag's result")
            return self.term(chosen)
        if op == "Identity":
            return self.term(inputs[0])
        if indexing.is_filled_with(self._facts, value, 0):
            return value
        terms = list(map(self.term, inputs))
        if any(isinstance(term, _Bag) for term in terms):
            found = self._on_bags(node, terms)
        elif op == "Slice":
            found = self._slice(node, terms)
        else:
            found = self._on_numbers(node, [self._as_size(term) for term in terms])
        if found is None:
            raise Declined(f"an EmbeddingBag's Loop would have no such {node.op_type} node")
        return found

    def _as_size(self, term: _Term) -> _Term:
        fact = self._facts[term if isinstance(term, ir.Value) else None]
        if fact.scalar is not None and fact.dtype.is_integer():
            return _Size(int(fact.scalar))
        return _Size(fact.contents[0]) if fact.contents and len(fact.contents) == 1 else term

    def _on_numbers(self, node: ir.Node, terms: list[_Term]) -> _Term | None:
        op, result = op_of(node), self._facts[node.outputs[0]]
        match op, terms:
            case "Reshape", [bool(truth), _]:
                return truth
            case _, [_Counter() | _Bound() | _Size() | _Rest() as number, *_] if (
                op in graphs.VIEW_OPS
            ):
                return number
            case "Cast", [number] if result.dtype == ir.DataType.INT64:
                return number if isinstance(number, _Counter | _Bound | _Size) else None
            case "Cast", [_Rest() as rest] if result.dtype in (
                ir.DataType.FLOAT,
                ir.DataType.DOUBLE,
            ):
                return rest
            case "Add", [_Counter(plus), _Size(int(more))]:
                return _Counter(plus + more)
            case "Sub", [_Size(a), _Size(b)]:
                return _Size(dims.subtract(a, b))
            case "Sub", [_Size(size), _Bound(0)]:
                return _Rest(size)
            case "Gather", [_, _Counter(plus)]:
                return self._bound(operands(node)[0], plus)
            case "Equal", [_Bound(0), _Bound(1)]:
                return self.is_empty
            case "Equal", [_Counter(plus), _Size(size)] if dims.add(size, 1 - plus) == self._bags:
                return self.is_last
            case "Less", [_Counter(1), _Size(size)] if size == self._bags:
                return not self.is_last
            case "Greater", [_Rest(size), _Size(0)] if not self.is_empty:
                return True if size in self._row_counts() else None
            case "Div", [_Reduced(bag, "add"), _Rest(size)] if size == bag.count and self.is_last:
                return _Reduced(bag, "mean", node, counts_the_rest=not bag.is_open)
        return None

    def _row_counts(self) -> set[dims.Dim]:
        return {term.count for term in self._terms.values() if isinstance(term, _Bag)}

    def _bound(self, vector: ir.Value, plus: int) -> _Bound | None:
        """The legacy exporter reads a bag's end from `bounds[1:]`."""
        if not self._is_fixed(vector) or self._facts[vector].rank != 1:
            return None
        if (tail := made_by(vector, "Slice")) and vector is not self.bounds and self.bounds:
            match slice_bounds([self._facts[value] for value in tail.inputs]):
                case [(_, 1, int(end), 1)] if end >= _TO_THE_END:
                    self._lengths.add((self._facts[vector].shape or ())[0])
                    vector, plus = operands(tail)[0], plus + 1
        elif self.bounds is not None and self._is_constant_tail(vector):
            vector, plus = self.bounds, plus + 1
        self.bounds = self.bounds or vector
        return _Bound(plus) if vector is self.bounds else None

    def _is_constant_tail(self, vector: ir.Value) -> bool:
        whole, part = (self._facts[value].constant for value in (self.bounds, vector))
        return whole is not None and part is not None and whole.tobytes()[8:] == part.tobytes()

    def _slice(self, node: ir.Node, terms: list[_Term]) -> _Term | None:
        source, shape = operands(node)[0], self._facts[node.inputs[0]].shape
        axes, steps = (graphs.optional_input(node, k) for k in (3, 4))
        if not self._is_fixed(source) or not shape or len(terms) < 3:
            return None
        if (axes and self._facts[axes].integers != [0]) or (
            steps and self._facts[steps].integers != [1]
        ):
            return None
        rows = self._steps.setdefault(source, Step((source,), node))
        match terms[1], self._as_size(terms[2]):
            case _Counter(plus), _Counter(end) if end == plus + 1:
                return self._bound(source, plus)
            case _Bound(0), _Bound(1):
                return _Bag(rows, source, shape[0], is_open=False)
            case _Bound(0), _Size(size) if size == shape[0]:
                return _Bag(rows, source, shape[0], is_open=True)
        return None

    def _on_bags(self, node: ir.Node, terms: list[_Term]) -> _Term | None:
        op, inputs, rank = op_of(node), operands(node), self._facts[node.outputs[0]].rank
        bags = [term for term in terms if isinstance(term, _Bag)]
        if op in REDUCTIONS and terms[0] is bags[0]:
            given = self._facts[inputs[1]].integers if inputs[1:] else attribute(node, "axes", ())
            return _Reduced(bags[0], REDUCTIONS[op], node) if list(given or ()) == [0] else None
        parts: list[Step | ir.Value] = []
        for term in terms:
            if isinstance(term, _Bag) and term.is_open == bags[0].is_open:
                parts.append(term.rows)
            elif isinstance(term, ir.Value) and self._is_fixed(term):
                parts.append(term)
            else:
                return None
        if rank is None or not self._keeps_rows_apart(node, terms, rank):
            return None
        step = self._steps.setdefault((op, attribute_key(node), *parts), Step(tuple(parts), node))
        return replace(bags[0], rows=step)

    def _keeps_rows_apart(self, node: ir.Node, terms: list[_Term], rank: int) -> bool:
        op, inputs = op_of(node), operands(node)
        if op == "Gather":
            return attribute(node, "axis", 0) == 0 and not isinstance(terms[0], _Bag)
        if op == "Unsqueeze" and len(inputs) == 2:
            axes = self._facts[inputs[1]].integers
            return axes is not None and all(axis % rank for axis in axes)
        if op not in UNARY_OPS | BROADCASTING_OPS or None in node.inputs:
            return False
        if may_divide_by_zero(self._facts, node):  # in a row that no bag holds
            return False
        ranks = (self._facts[value].rank for value in inputs)
        return all(
            own is not None and (own == rank if isinstance(term, _Bag) else own < rank)
            for term, own in zip(terms, ranks, strict=True)
        )
