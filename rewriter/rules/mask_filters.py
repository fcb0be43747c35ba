"""What a mask chooses is compacted in one kernel, with no NonZero.

    k = Transpose(NonZero(mask)); GatherND(dst, k); GatherND(w, k); GatherND(x, k)
        ->   dst', w', rows = Compute(mask, dst, w, x); Gather(x, rows)

Indices and weights are copied. Wider rows are gathered by their numbers, which a row kernel does
in place. First the choice moves up, so that what it drops is not computed:

    Gather(Tanh(Gather(x, src)), k)   ->   Tanh(Gather(x, Gather(src, k)))
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis import dims, folding, graphs, indexing, masks
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import op_of, operands
from ortweld.rewriter.analysis.masks import Filter
from ortweld.rewriter.editing import moves, narrowing
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import (
    index_attributes,
    require_fast_scatter,
    require_weldable,
    weld,
)
from ortweld.rewriter.lowering.programs import Program
from ortweld.rewriter.rules.rule import Finding, each

_MAX_TENSORS = 16
_OLDEST_OPSET = 11


def _match_updates(editor: Editor, scatter: ir.Node) -> Finding | None:
    """JAX computes every update, and then drops those whose index is out of range."""
    facts, updates = editor.facts, operands(scatter)[2]
    kept = masks.as_filter(facts, updates.producer())
    if kept is None or kept.axis != 0 or facts[kept.mask].rank != 1:
        return None
    node, table = kept.node, kept.table
    fill = (
        indexing.fill_value(facts, table) if facts[table].shape == facts[kept.mask].shape else None
    )
    is_made = graphs.is_read_once(table) and narrowing.carriers(editor, table, is_crop=False)
    if masks.as_filter(facts, table.producer()) or facts[kept.mask].foldable:
        return None
    indices = masks.as_filter(facts, operands(scatter)[1].producer())
    if indices is None or indices.mask is not kept.mask or not (is_made or fill is not None):
        return None
    require_fast_scatter(editor, scatter)

    def choose(rows: ir.Value) -> ir.Value:
        return narrowing.with_inputs(editor, node, node, {table: rows})

    def rewrite() -> None:
        if fill is not None:
            length = moves.sizes_of(editor, scatter, operands(scatter)[1], 0, 1)
            one = editor.add(scatter, "Reshape", editor.value(fill), [1])
            editor.set_input(scatter, 2, editor.add(scatter, "Expand", one, length))
        else:
            editor.replace_node(node, narrowing.narrowed(editor, node, table, choose, False))

    return Finding(node, "only the updates that its mask keeps are computed", rewrite)


@dataclass
class _Uses:
    """What a graph does with one mask."""

    mask: ir.Value
    sources: list[ir.Node] = field(default_factory=list)
    """Its NonZero and Compress nodes."""
    filters: list[Filter] = field(default_factory=list)
    reads_positions: bool = False

    def nonzeros(self) -> list[ir.Node]:
        return [node for node in self.sources if node.op_type == "NonZero"]

    def results(self) -> list[ir.Value]:
        return [node.outputs[0] for node in self.sources]


def search(editor: Editor) -> Iterator[Finding]:
    facts = editor.facts
    order: dict[ir.Node, int] = {}
    seen: set[ir.Node] = set()
    for node in editor.nodes("NonZero", "Compress"):
        mask = operands(node)[-1]
        if node in seen or not masks.is_mask(facts, mask):
            continue
        order = order or {each: k for k, each in enumerate(editor.nodes())}
        uses = _uses_of(facts, node, mask, order)
        seen.update(uses.sources)
        is_used = uses.filters or (uses.reads_positions and facts[mask].rank == 1)
        after = masks.up_to_scatters(facts, uses.results()) if is_used else []
        if not (any(map(masks.is_scatter, after)) or _gains_alone(editor, uses)):
            continue
        try:
            if finding := _match(editor, uses, after, order):
                yield finding
        except Declined as refusal:
            yield Finding(node, refusal.reason)


def _gains_alone(editor: Editor, uses: _Uses) -> bool:
    """On a device, only padding up to a scatter saves the wait for the count."""
    length = known_size(dims.product(editor.facts[uses.mask].shape or ()), editor.options.dims)
    is_large = length is None or length >= editor.target.least_fused
    return is_large and bool(uses.filters) and not (uses.reads_positions or editor.target.is_device)


def _uses_of(facts: Facts, first: ir.Node, mask: ir.Value, order: dict[ir.Node, int]) -> _Uses:
    readers = (node for node in mask.consumers() if node.graph is first.graph and node in order)
    sources = [n for n in readers if op_of(n) in ("NonZero", "Compress") and n.inputs[-1] is mask]
    uses = _Uses(mask, sorted(sources, key=order.__getitem__))
    found = [masks.as_filter(facts, node) for node in sources]
    pending = [node.outputs[0] for node in uses.nonzeros()]
    while pending:
        value = pending.pop()
        uses.reads_positions |= value.is_graph_output()
        for reader, position in value.uses():
            kept = masks.as_filter(facts, reader) if position == 1 else None
            if reader.graph is not first.graph or reader not in order:
                uses.reads_positions = True
            elif kept and kept.mask is mask:
                found.append(kept)
            elif position == 0 and (masks.passes_on(facts, reader) or op_of(reader) == "Transpose"):
                pending += reader.outputs
            else:
                uses.reads_positions = True
    uses.filters = list(filter(None, found))
    return uses


def _match(
    editor: Editor, uses: _Uses, after: Sequence[ir.Node], order: dict[ir.Node, int]
) -> Finding | None:
    facts, first = editor.facts, uses.sources[0]
    if facts[uses.mask].foldable:
        flags = folding.evaluated(facts, uses.mask) if facts[uses.mask].rank == 1 else None
        if flags is None or not flags.all() or len(uses.nonzeros()) < len(uses.sources):
            return None
        return Finding(first, "its mask keeps everything", partial(_keep_all, editor, uses, after))
    require(editor.opset >= _OLDEST_OPSET, f"it needs opset {_OLDEST_OPSET}")
    require(not facts[uses.mask].on_host, "it works on shapes alone")
    is_vector = facts[uses.mask].rank == 1
    require(is_vector or not uses.reads_positions, "its coordinates are needed as well")
    for kept in uses.filters:
        require_weldable(editor, kept.node)
        require(kept.node not in editor.left_to_stock, editor.left_to_stock.get(kept.node, ""))
        dtype = facts[kept.table].dtype
        require(dtype in TYPE_NAMES, f"no kernel moves {dtype.name.lower()}")
    rewrite = _Compaction(editor, uses, after, order).rewrite
    return Finding(first, "one kernel copies what its mask keeps", rewrite)


def _keep_all(editor: Editor, uses: _Uses, after: Sequence[ir.Node]) -> None:
    """JAX checks even an index that is a constant."""
    facts = editor.facts
    (length,) = facts[uses.mask].shape or ()
    assert isinstance(length, int)
    for kept in uses.filters:
        if (facts[kept.table].shape or ())[kept.axis] == length:
            editor.forward(kept.node.outputs[0], kept.table)
    for node in uses.nonzeros():
        editor.forward(node.outputs[0], editor.constant(np.arange(length)[None]))
    for node in after:
        facts.infer(node)


class _Compaction:
    """One node takes all the tensors that are there when the first is needed."""

    def __init__(
        self, editor: Editor, uses: _Uses, after: Sequence[ir.Node], order: dict[ir.Node, int]
    ) -> None:
        self._editor = editor
        self._facts = editor.facts
        self._mask = uses.mask
        self._after = after
        self._order = order
        self._count = dims.fresh()
        nonzeros = uses.nonzeros() if uses.reads_positions else []
        self._filters = [Filter(node, uses.mask, uses.mask, 0, numbers=True) for node in nonzeros]
        self._filters += map(self._untransposed, uses.filters)
        self._filters.sort(key=lambda kept: order[kept.node])
        self._anchor = self._filters[0].node
        self._pending: dict[Filter, None] = {}
        self._compacted: dict[Filter, ir.Value] = {}
        self._numberings: dict[tuple[dims.Shape, bool], Filter] = {}

    def rewrite(self) -> None:
        requests = {kept: self._request(kept) for kept in self._filters}
        self._weld()
        for kept, request in requests.items():
            result = self._compacted[request]
            if kept.numbers:
                result = self._editor.add_on_axes(kept.node, "Unsqueeze", result, [0])
            elif request.numbers:
                result = self._gathered(kept, result)
            self._take_over(kept.node, result)
        # Each NonZero and Compress had a count of its own.
        for node in self._after:
            self._facts.infer(node)

    def _untransposed(self, kept: Filter) -> Filter:
        """The dynamo exporter's `edge_index[:, mask]` lies between two Transposes."""
        facts, result = self._facts, kept.node.outputs[0]
        ends = [kept.table.producer(), *result.consumers()]
        is_swapped = all(end and indexing.is_matrix_transpose(facts, end) for end in ends)
        if len(ends) != 2 or not is_swapped or result.is_graph_output() or kept.clips:
            return kept
        before, after = ends
        assert before is not None and after is not None
        is_beside = after in self._order and after.graph is kept.node.graph
        if not is_beside or facts[kept.mask].rank != 1:
            return kept
        return Filter(after, operands(before)[0], kept.mask, 1 - kept.axis)

    def _take_over(self, node: ir.Node, result: ir.Value) -> None:
        fact = self._facts[result]
        self._editor.replace(node.outputs, [result])
        self._facts[result] = fact

    def _request(self, kept: Filter) -> Filter:
        """Has the table compacted, or else its rows' numbers, and gives that filter."""
        facts, shape = self._facts, self._facts[kept.table].shape or ()
        end = kept.axis + (facts[kept.mask].rank or 0)
        space, row = shape[kept.axis : end], dims.product(shape[end:])
        dtype = facts[kept.table].dtype
        is_narrow = row == 1 or dtype in masks.INDEX_TYPES
        can_flatten = len(space) == 1 or (isinstance(row, int) and row > 0)
        if kept.numbers or (can_flatten and not is_narrow):
            kept = self._numberings.setdefault((space, kept.clips), replace(kept, numbers=True))
        if kept in self._pending or kept in self._compacted:
            return kept
        maker, here = kept.table.producer(), self._order[self._anchor]
        is_late = maker is not None and self._order.get(maker, here) >= here
        if is_late or len(self._pending) == _MAX_TENSORS:
            self._weld()
            self._anchor = kept.node
        self._pending[kept] = None
        return kept

    def _gathered(self, kept: Filter, numbers: ir.Value) -> ir.Value:
        add, table = partial(self._editor.add, kept.node), kept.table
        if (rank := self._facts[kept.mask].rank or 0) > 1:
            row = (self._facts[table].shape or ())[rank:]
            table = add("Reshape", table, [-1, *(size for size in row if isinstance(size, int))])
        return add("Gather", table, numbers, axis=kept.axis)

    def _weld(self) -> None:
        if not self._pending:
            return
        editor, facts, anchor, program = self._editor, self._facts, self._anchor, Program()
        chosen = moves.coordinates(editor, anchor, self._mask)
        # Equal filters are one instruction.
        numbers = {kept: moves.compact(editor, program, kept) for kept in self._pending}
        distinct = {number: kept for kept, number in numbers.items()}
        results = [moves.filtered(editor, anchor, kept, chosen) for kept in distinct.values()]
        attributes = {"program": str(program.finish(list(distinct))), **index_attributes(editor)}
        node = weld(editor, anchor, "Compute", moves.inputs_of(program), results, attributes)
        outputs = dict(zip(distinct, node.outputs, strict=True))
        # A size is taken from the first value to have it, which must not lie in the definition.
        for kept, output in zip(distinct.values(), node.outputs, strict=True):
            shape = list(facts[output].shape or ())
            shape[0 if kept.numbers else kept.axis] = self._count
            facts[output] = Fact(facts[output].dtype, tuple(shape))
        for kept, number in numbers.items():
            output = outputs[number]
            is_first = distinct[number] is kept
            self._compacted[kept] = output if is_first else editor.add(anchor, "Identity", output)
        self._pending.clear()


updates = each("ScatterND", match=_match_updates)
