"""Finds a recurrence that an exporter has unrolled, one copy of its body after another.

    h1 = x[0] * h0;  h2 = x[1] * h1;  ...  y = Concat(Unsqueeze(h1), Unsqueeze(h2), ...)

A node belongs to the iteration of the latest entry of a tensor that it depends on. The nodes of one
early iteration are the template, and each other iteration is compared with them node by node.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs, rowwise
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, op_of, operands
from ortweld.rewriter.analysis.loops import ScanOutput
from ortweld.rewriter.analysis.onnx_inference import attribute_key
from ortweld.rewriter.analysis.recurrences import Carried, Item, Recurrence

_LEAST_ITERATIONS = 8
_TEMPLATE = 3
"""The first few may differ, since exporters drop what they do to a state of zeros."""


@dataclass(frozen=True)
class _Family:
    """The entries of one axis of a tensor, in one shape."""

    tensor: ir.Value
    axis: int
    length: int
    rank: int | None


@dataclass
class _Iteration:
    number: int
    handed: dict[ir.Value, ir.Value]
    """What it reads in place of each value that the template has from the iteration before."""
    values: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """Its own, by the template's."""
    nodes: dict[ir.Node, ir.Node] = field(default_factory=dict)


@dataclass(frozen=True)
class Unrolled:
    recurrence: Recurrence
    """What it stacks is the result of a Concat, which may have other pieces too."""
    pieces: Sequence[Sequence[ir.Value]]
    """For each of its stacks: those of the Concat's pieces that are the iterations'."""
    anchor: ir.Node
    """It comes after all that the iterations read, and not after any reader of their results."""


class Unrolling:
    """Of one graph, for iterations that read entries from the first on, or from the last."""

    def __init__(self, facts: Facts, graph: ir.Graph, is_reversed: bool) -> None:
        self._facts = facts
        self._graph = graph
        self._is_reversed = is_reversed
        self._families: dict[ir.Value, _Family] = {}
        self._entries: dict[tuple[_Family, int], ir.Value] = {}
        self._numbers: dict[ir.Value, int] = {}
        self._places = {node: place for place, node in enumerate(graph)}
        self._find_entries()
        template = self._number_nodes() if self._entries else []
        following = self._match(template, _Iteration(_TEMPLATE + 1, {}))
        self._template = list(following.nodes)
        self._nexts = following.handed

    def bodies(self) -> Iterator[list[ir.Node]]:
        """The connected parts of the template that update a state from its last value."""
        neighbours: dict[ir.Node, list[ir.Node]] = defaultdict(list)
        left = dict.fromkeys(self._template)
        for node in self._template:
            for maker in self._makers(node):
                if maker in left:
                    neighbours[node].append(maker)
                    neighbours[maker].append(node)
        for node in self._template:
            if node not in left:
                continue
            part = sorted(graphs.reachable([node], neighbours.__getitem__), key=self._place)
            for member in part:
                del left[member]
            if not self._stateful(part).isdisjoint(map(self._nexts.get, self._states(part))):
                yield part

    def roll(self, part: list[ir.Node]) -> Unrolled | None:
        """Nothing if there are too few iterations."""
        body = self._needed(part)
        iterations = self._iterations(body)
        if len(iterations) < _LEAST_ITERATIONS:
            return None
        first, last = iterations[0], iterations[-1]
        entries = [x for node in body for x in operands(node) if self._is_entry(x)]
        own = {node: None for each in iterations for node in each.nodes.values()}
        states = {x: Carried(first.handed[x], self._nexts[x], None) for x in self._states(body)}
        stacks: list[ScanOutput] = []
        pieces: list[Sequence[ir.Value]] = []
        readers: list[ir.Node] = []
        stateful = self._stateful(body)
        for value in (x for node in body for x in node.outputs if x in stateful):
            column = [each.values.get(value) for each in iterations]
            concats = list(self._concats(column))
            stacks += (self._stack(value, concat, run) for concat, run in concats)
            pieces += (operands(concat)[min(run) : max(run) + 1] for concat, run in concats)
            readers += (concat for concat, _ in concats)
            own_readers = {concat for concat, _ in concats}
            for copy in filter(None, column):
                others = [n for n in copy.consumers() if n not in own and n not in own_readers]
                if not others and not copy.is_graph_output():
                    continue
                require(copy is column[-1], "other nodes read single iterations' results")
                readers += others
                # A value that is no state becomes one, which starts as that of the first iteration.
                current = next((x for x in states if states[x].next is value), ir.Value())
                initial = states[current].initial if current in states else first.values[value]
                states[current] = Carried(initial, value, last.values[value])

        if not stacks and not any(state.final for state in states.values()):
            return None
        anchor = min(readers, key=self._place, default=self._graph[-1])
        # The Unsqueezes of a stack often come last, and read nothing new.
        early = [node for node in first.nodes.values() if node.op_type != "Unsqueeze"]
        early += filter(None, (state.initial.producer() for state in states.values()))
        require(
            max(map(self._place, early), default=0) < self._place(anchor),
            "its results are read before all of its inputs are there",
        )
        cuts = (
            each.values[x].producer() for each in iterations for x in entries if x in each.values
        )
        items = {x: self._item(x, first.number) for x in entries}
        nodes = {**own, **dict.fromkeys(filter(None, cuts))}
        recurrence = Recurrence(set(body), nodes, len(iterations), states, items, stacks)
        return Unrolled(recurrence, pieces, anchor)

    def _place(self, node: ir.Node) -> int:
        return self._places.get(node, -1)

    def _find_entries(self) -> None:
        facts, found = self._facts, {}
        for node in self._graph:
            if op_of(node) not in rowwise.CUTS or not facts[node.inputs[0]].shape:
                continue
            tensor, *settings = operands(node)
            if any(facts[x].constant is None for x in settings) or facts[tensor].on_host:
                continue
            # A number that is known would be taken for the same in all iterations.
            if any(facts[x].shape is None or facts[x].integers for x in node.outputs):
                continue
            shape = facts[tensor].shape or ()
            for value in node.outputs:
                match list(rowwise.cuts(facts, node, value).items()):
                    case [(axis, kept)] if len(kept) == 1 and isinstance(
                        length := shape[axis], int
                    ):
                        number = length - 1 - kept.start if self._is_reversed else kept.start
                        found[_Family(tensor, axis, length, facts[value].rank), number] = value
        sizes = Counter(family for family, _ in found)
        for (family, number), value in found.items():
            if sizes[family] >= _LEAST_ITERATIONS:
                self._entries[family, number] = value
                self._families[value] = family
                self._numbers[value] = number

    def _number_nodes(self) -> list[ir.Node]:
        """It gives the template. A node that joins many iterations belongs to none."""
        template = []
        for node in self._graph:
            numbers = [self._numbers[x] for x in operands(node) if x in self._numbers]
            if not numbers or max(numbers) - min(numbers) > 1:
                continue
            if not op_of(node) or graphs.subgraphs(node) or node.outputs[0] in self._families:
                continue
            self._numbers.update(dict.fromkeys(node.outputs, max(numbers)))
            if max(numbers) == _TEMPLATE:
                template.append(node)
        return template

    def _is_entry(self, value: ir.Value) -> bool:
        return value in self._families and self._numbers[value] == _TEMPLATE

    def _states(self, nodes: Sequence[ir.Node]) -> list[ir.Value]:
        return [x for node in nodes for x in operands(node) if x in self._nexts]

    def _makers(self, node: ir.Node) -> list[ir.Node]:
        """Those of the template that it reads, in the same iteration or through a state."""
        values = (self._nexts.get(x, x) for x in operands(node))
        made = (x for x in values if self._numbers.get(x) == _TEMPLATE and not self._is_entry(x))
        return [graphs.producer_of(x) for x in made]

    def _stateful(self, nodes: Sequence[ir.Node]) -> set[ir.Value | None]:
        found: set[ir.Value | None] = set()
        for node in nodes:
            if any(x in found or x in self._nexts for x in operands(node)):
                found.update(node.outputs)
        return found

    def _needed(self, part: list[ir.Node]) -> list[ir.Node]:
        """Without work on the entries alone that only other nodes read."""
        stateful = self._stateful(part)
        starts = [node for node in part if node.outputs[0] in stateful]
        needed = set(graphs.reachable(starts, self._makers))
        return [node for node in part if node in needed]

    def _iterations(self, body: list[ir.Node]) -> list[_Iteration]:
        nexts = {x: self._nexts[x] for x in self._states(body)}
        found = [self._match(body, _Iteration(_TEMPLATE, {x: x for x in nexts}))]
        if not all(x in found[0].values for x in nexts.values()):
            return []
        while True:
            earlier = self._match(body, _Iteration(found[0].number - 1, {}))
            handed = {x: earlier.values.get(nexts[x]) for x in nexts}
            if len(earlier.nodes) < len(body) or handed != found[0].handed:
                break
            found.insert(0, earlier)
        while len(found[-1].nodes) == len(body):
            handed_on = {x: found[-1].values[nexts[x]] for x in nexts}
            later = self._match(body, _Iteration(found[-1].number + 1, handed_on))
            # The last one lacks what only another would read. To compute that too must not fail.
            lacking = [node for node in body if node not in later.nodes]
            may_fail = any(node.op_type.startswith("Gather") for node in lacking)
            entries = (x for node in body for x in operands(node) if self._is_entry(x))
            has_entries = all(self._copy_of(x, later) for x in entries)
            if may_fail or 2 * len(lacking) > len(body) or not has_entries:
                break
            found.append(later)
        return found

    def _match(self, nodes: Sequence[ir.Node], iteration: _Iteration) -> _Iteration:
        taken: set[ir.Node] = set()
        for node in nodes:
            lead = next(x for x in operands(node) if self._numbers.get(x) == _TEMPLATE)
            copy = self._copy_of(lead, iteration)
            for other in copy.consumers() if copy else ():
                if other not in taken and self._is_copy(node, other, iteration):
                    taken.add(other)
                    iteration.nodes[node] = other
                    iteration.values.update(zip(node.outputs, other.outputs, strict=True))
                    break
        return iteration

    def _copy_of(self, value: ir.Value, iteration: _Iteration) -> ir.Value | None:
        if self._is_entry(value) and (
            entry := self._entries.get((self._families[value], iteration.number))
        ):
            iteration.values[value] = entry
        return iteration.values.get(value)

    def _is_copy(self, node: ir.Node, other: ir.Node, iteration: _Iteration) -> bool:
        """If it is, the iteration learns what it is handed."""
        if other.graph is not self._graph or self._outline(node) != self._outline(other):
            return False
        handed = dict(iteration.handed)
        for value, given in zip(operands(node), operands(other), strict=True):
            number = self._numbers.get(value)
            if number is None:
                fits = self._identity(value) == self._identity(given)
            elif number == _TEMPLATE:
                fits = given is self._copy_of(value, iteration)
            else:
                fits = given is handed.setdefault(value, given)
            if not fits:
                return False
        iteration.handed = handed
        return True

    def _outline(self, node: ir.Node) -> Hashable:
        given = [value and self._facts[value].dtype for value in node.inputs]
        results = [self._facts[value].type_and_shape for value in node.outputs]
        return node.op_identifier(), attribute_key(node), tuple(given), tuple(results)

    def _identity(self, value: ir.Value) -> Hashable:
        fact = self._facts[value]
        if fact.constant is None or not (fact.is_short or fact.is_single):
            return value
        return fact.shape, fact.constant.tobytes()

    def _item(self, entry: ir.Value, skipped: int) -> Item:
        family = self._families[entry]
        return Item(family.tensor, family.axis, skipped, -1 if self._is_reversed else 1)

    def _concats(self, column: Sequence[ir.Value | None]) -> Iterator[tuple[ir.Node, range]]:
        """Those that join all of these values once, in their order or its reverse."""
        values = set(column)
        for node in column[0].consumers() if column[0] and column[-1] else ():
            if op_of(node) != "Concat" or node.graph is not self._graph:
                continue
            places = [k for k, value in enumerate(node.inputs) if value in values]
            run = range(places[0], places[-1] + 1)
            shape = self._facts[column[0]].shape
            if not shape or shape[attribute(node, "axis") % len(shape)] != 1:
                continue
            for order in (run, run[::-1]):
                if [node.inputs[k] for k in order] == column:
                    yield node, order

    def _stack(self, value: ir.Value, concat: ir.Node, run: range) -> ScanOutput:
        axis = attribute(concat, "axis") % len(self._facts[value].shape or ())
        return ScanOutput(value, concat.outputs[0], axis, is_reversed=run.step < 0)
