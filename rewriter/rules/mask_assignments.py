"""`y[mask] = u` and `masked_scatter` need no coordinates.

    ScatterND(y, Transpose(NonZero(Expand(mask))), Slice(Reshape(u, [-1]), 0, count))
        ->   Compute(mask, y, u)

If u is elementwise work on `x[mask]`, the node takes that in, and runs as one select.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, indexing, masks
from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, made_by, operands
from ortweld.rewriter.analysis.loops import LOOP_OPS
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.row_scatters import REDUCIBLE_TYPES
from ortweld.rewriter.analysis.safety import cannot_fail
from ortweld.rewriter.analysis.shape_rules import slice_bounds
from ortweld.rewriter.editing import moves
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import select
from ortweld.rewriter.editing.narrowing import with_inputs
from ortweld.rewriter.lowering.elementwise import Lowering
from ortweld.rewriter.narrow_types import NARROW
from ortweld.rewriter.rules.rule import Finding, each

_MAX_NODES, _MAX_INPUTS = 96, 24


@dataclass(frozen=True)
class _Rows:
    """A mask, seen as choosing whole rows of the start."""

    mask: ir.Value
    axes: int
    """How many of the start's axes it spans."""
    is_aligned: bool = True
    """It has just those axes. Otherwise its last axis is the start's last, as in a broadcast."""
    expansion: ir.Value | None = None
    """The shape whose first sizes it is expanded to, if that is not the start's."""
    broadcasts: bool = False
    """It is expanded to the start's first sizes."""


@dataclass(frozen=True)
class _Assignment:
    node: ir.Node
    rows: _Rows
    source: ir.Value
    repeats: bool = False
    """The source is broadcast to the chosen rows. Otherwise its elements are taken in order."""
    is_expanded: bool = False
    """The export broadcasts it to the chosen rows, even if it has their shape already."""
    work: tuple[ir.Node, ...] = ()
    """The filters and elementwise nodes that make the source, if the kernel takes them in."""

    @property
    def accumulates(self) -> bool:
        return bool(attribute(self.node, "reduction", "none") == "add")


def recount(editor: Editor) -> None:
    """`tidy` has merged equal NonZeros, whose readers still have a count for each."""
    facts = editor.facts
    results = [node.outputs[0] for node in editor.nodes("NonZero")]
    for node in masks.up_to_scatters(facts, results) if editor.has("ScatterND") else ():
        if not graphs.subgraphs(node) and node.op_type != "NonZero":
            facts.infer(node)


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, (start, indices, _) = editor.facts, operands(node)
    mask, shape = masks.mask_of_coordinates(facts, indices), facts[start].shape
    reductions = ("none", "add") if facts[start].dtype in REDUCIBLE_TYPES - NARROW else ("none",)
    reduction = attribute(node, "reduction", "none")
    if mask is None or facts[mask].foldable or reduction not in reductions:
        return None
    moves.require_movable(editor, node)
    if not shape or len(shape) < (facts[mask].rank or 0):
        raise Declined("the rank of what it assigns to is unknown")
    found = _assignment(facts, node, _as_rows(facts, mask, shape))
    # Other updates may come flat, and could not be added to the chosen rows.
    if found.accumulates and not found.is_expanded:
        return None
    # By an index of rows, stock touches no others, and a GPU cannot sample the mask to do likewise.
    may_select = facts[mask].rank == len(shape) or not editor.target.is_device
    for rows in (found.rows, _Rows(mask, facts[mask].rank or 0)) if may_select else ():
        if work := _elementwise_work(editor, found, rows):
            found = replace(found, rows=rows, work=work)
            break
    if _is_where_in_loop(editor, found):
        reason = "assigns by a Where, which a scan can hold"
        return Finding(node, reason, partial(_as_where, editor, found))
    is_select = found.work or (found.repeats and _is_one_row(facts, found.source, found))
    reason = "assigns as a Where would" if is_select else "assigns straight by its mask"
    return Finding(node, reason, partial(_rewrite, editor, found))


def _is_where_in_loop(editor: Editor, found: _Assignment) -> bool:
    """Whether it lies in a loop, and can as well compute its source for every element."""
    facts, start = editor.facts, operands(found.node)[0]
    owners = editor.owners(found.node)
    if not (found.work and owners and graphs.op_of(owners[0]) in LOOP_OPS) or found.accumulates:
        return False
    tensors = [found.rows.mask]
    for step in found.work:
        if kept := masks.as_filter(facts, step):
            tensors.append(kept.table)
        elif not cannot_fail(facts, step):
            return False
    fits = all(facts[value].shape == facts[start].shape for value in tensors)
    return fits and facts[found.source].rank == 1


def _as_where(editor: Editor, found: _Assignment) -> None:
    node = found.node
    wholes: dict[ir.Value, ir.Value] = {}
    for step in found.work:
        kept = masks.as_filter(editor.facts, step)
        wholes[step.outputs[0]] = kept.table if kept else with_inputs(editor, node, step, wholes)
    result = select(editor, node, found.rows.mask, wholes[found.source], operands(node)[0])
    editor.replace_node(node, result)


def _as_rows(facts: Facts, mask: ir.Value, start: dims.Shape) -> _Rows:
    space = facts[mask].shape or ()
    expand = made_by(mask, "Expand")
    if expand is None or len(space) != len(start):
        return _Rows(mask, len(space))
    small, target = operands(expand)
    sizes = facts[target].contents
    while (expand := made_by(small, "Expand")) and facts[expand.inputs[1]].contents == sizes:
        small = operands(expand)[0]
    own = facts[small].shape
    if own is None or sizes is None or len(sizes) != len(start):
        return _Rows(mask, len(space))
    own = (1,) * (len(space) - len(own)) + own
    axes = len(space)
    while axes > 1 and own[axes - 1] == 1 and space[axes - 1] == start[axes - 1]:
        axes -= 1
    rows = _Rows(small, axes, is_aligned=False)
    # The exporter has mostly added the last axes itself.
    for value in graphs.reachable([small], _viewed):
        rank = facts[value].rank or 0
        if rank >= axes and facts[value].shape == own[:rank] and set(space[axes:rank]) <= {1}:
            rows = _Rows(value, rank)
    if own[:axes] == space[:axes]:
        return rows
    if sizes[:axes] == start[:axes]:
        return replace(rows, broadcasts=True)
    return replace(rows, expansion=target)


def _viewed(value: ir.Value) -> list[ir.Value]:
    view = made_by(value, *VIEW_OPS)
    return operands(view)[:1] if view else []


def _assignment(facts: Facts, node: ir.Node, rows: _Rows) -> _Assignment:
    start, indices, updates = operands(node)
    count, rank = facts[indices].shape or ()
    shape, given = facts[start].shape or (), facts[updates].shape or ()
    assert isinstance(rank, int)
    cut = made_by(updates, "Slice")
    if cut and len(given) == 1 and rank == len(shape):
        bounds = slice_bounds([facts[value] for value in cut.inputs])
        if bounds == [(0, 0, count, 1)]:
            return _Assignment(node, rows, indexing.without_views(operands(cut)[0]))
    if given[:1] == (count,) and dims.alike(given[1:], shape[rank:]):
        return _Assignment(node, rows, indexing.without_views(updates))
    expand = made_by(indexing.without_views(updates), "Expand")
    if expand and len(given) == 1 and rank == len(shape) and rows.expansion is None:
        source, target = operands(expand)
        row = shape[rows.axes :]
        if _is_shape_of_rows(facts, target, rows.mask, row):
            own = facts[source].shape or ()
            is_whole = own[1:] == row and _is_count(facts, own[:1], rows.mask)
            return _Assignment(node, rows, source, repeats=not is_whole, is_expanded=True)
    raise Declined("its updates are not provably as many as its mask chooses")


def _is_shape_of_rows(facts: Facts, shape: ir.Value, mask: ir.Value, row: dims.Shape) -> bool:
    """The dynamo exporter counts the rows by a sum of the mask."""
    concat = made_by(shape, "Concat")
    total = made_by(operands(concat)[0] if concat else shape, "ReduceSum")
    cast = total and made_by(total.inputs[0], "Cast")
    if total is None or cast is None or facts[cast.outputs[0]].rank != 1:
        return False
    is_of_mask = indexing.without_views(operands(cast)[0]) is indexing.without_views(mask)
    sizes = facts[shape].contents or ()
    return is_of_mask and facts[total.outputs[0]].shape == (1,) and sizes[1:] == row


def _is_count(facts: Facts, sizes: dims.Shape, mask: ir.Value) -> bool:
    """Whether it is one size, the number of the mask's true elements."""
    readers = (node for node in mask.consumers() if graphs.op_of(node) == "NonZero")
    return bool(sizes) and any((facts[n.outputs[0]].shape or ())[1:] == sizes for n in readers)


def _is_one_row(facts: Facts, value: ir.Value, found: _Assignment) -> bool:
    shape = facts[value].nominal_shape
    row_rank = (facts[found.node.outputs[0]].rank or 0) - found.rows.axes
    return shape is not None and dims.product(shape[: max(len(shape) - row_rank, 0)]) == 1


def _elementwise_work(editor: Editor, found: _Assignment, rows: _Rows) -> tuple[ir.Node, ...]:
    """Nothing, unless the source comes by elementwise nodes from what this mask has chosen."""
    facts, found = editor.facts, replace(found, rows=rows)
    if rows.expansion or not rows.is_aligned or (found.repeats and rows.axes != found.rows.axes):
        return ()

    def is_filter(node: ir.Node | None) -> bool:
        kept = masks.as_filter(facts, node)
        return kept is not None and kept.mask is rows.mask and kept.axis == 0

    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        is_step = node is not None and is_elementwise(facts, node)
        given = operands(node) if node and is_step else []
        return [each for each in given if not _is_one_row(facts, each, found)]

    values = set(islice(graphs.reachable([found.source], sources), _MAX_NODES + 1))
    if len(values) > _MAX_NODES or not all(sources(x) or is_filter(x.producer()) for x in values):
        return ()
    leaves = {x for x in values if not sources(x)}
    steps = graphs.nodes_between([found.source], lambda x: x not in values or x in leaves)
    read = [found.source, *(value for step in steps for value in operands(step))]
    work = (*dict.fromkeys(graphs.producer_of(x) for x in read if x in leaves), *steps)
    if any(node in editor.left_to_stock or node.graph is not found.node.graph for node in work):
        return ()
    lowering = _MaskLowering(editor, work)
    lowering.stored(found.source)
    return () if lowering.program.excess() or len(lowering.program.inputs) > _MAX_INPUTS else work


class _MaskLowering(Lowering):
    def _needs(self, value: ir.Value) -> list[ir.Value]:
        return [] if self._filter(value) else list(super()._needs(value))

    def _lower_alone(self, value: ir.Value) -> int:
        kept = self._filter(value)
        return (
            moves.compact(self._editor, self.program, kept) if kept else super()._lower_alone(value)
        )

    def _filter(self, value: ir.Value) -> masks.Filter | None:
        return masks.as_filter(self.facts, self._maker(value))


def _leading_mask(editor: Editor, node: ir.Node, rows: _Rows) -> ir.Value:
    mask, rank = rows.mask, editor.facts[node.inputs[0]].rank or 0
    if not rows.is_aligned:
        lacking = list(range(rank - (editor.facts[mask].rank or 0)))
        mask = editor.add_on_axes(node, "Unsqueeze", mask, lacking)
        mask = editor.add_on_axes(node, "Squeeze", mask, list(range(rows.axes, rank)))
    if rows.expansion is None:
        return mask
    sizes = editor.add(node, "Slice", rows.expansion, [0], [rows.axes])
    return editor.add(node, "Expand", mask, sizes)


def _rewrite(editor: Editor, found: _Assignment) -> None:
    node, start = found.node, operands(found.node)[0]
    mask = _leading_mask(editor, node, found.rows)
    lowering = _MaskLowering(editor, found.work)
    program = lowering.program
    numbers = [moves.input_for(editor, program, value) for value in (start, mask)]
    source = lowering.stored(found.source)
    if found.repeats or found.accumulates:
        rows = moves.compact(editor, program, masks.Filter(node, start, mask, 0))
        if found.accumulates:
            source = program.apply("add", rows, source)
        else:
            source = program.broadcast_with(source, rows)
    flags = {"broadcast"} if found.rows.broadcasts else set()
    move = program.move("masked_scatter", [numbers[0], source, numbers[1]], [], [], flags)
    moves.weld_move(editor, node, program, move, _definition(editor, found, mask))


def _definition(editor: Editor, found: _Assignment, mask: ir.Value) -> ir.Value:
    node, start = found.node, operands(found.node)[0]
    add, axes = partial(editor.add, node), found.rows.axes
    chosen = moves.coordinates(editor, node, mask)
    copies: dict[ir.Value, ir.Value] = {}
    for step in found.work:
        if kept := masks.as_filter(editor.facts, step):
            copies[step.outputs[0]] = moves.filtered(editor, node, kept, chosen)
        else:
            copies[step.outputs[0]] = with_inputs(editor, node, step, copies)
    source = copies.get(found.source, found.source)
    if found.accumulates:
        source = add("Add", add("GatherND", start, chosen), source)
    elif found.repeats:
        source = add("Expand", source, add("Shape", add("GatherND", start, chosen)))
    if found.rows.broadcasts:
        whole = add("Expand", mask, moves.sizes_of(editor, node, start, 0, axes))
        chosen = moves.coordinates(editor, node, whole)
    row = moves.sizes_of(editor, node, start, axes, editor.facts[start].rank or 0)
    shape = add("Concat", moves.sizes_of(editor, node, chosen, 0, 1), row, axis=0)
    taken = add("Slice", add("Reshape", source, [-1]), [0], add("ReduceProd", shape))
    return add("ScatterND", start, chosen, moves.reshaped(editor, node, taken, shape))


search = each("ScatterND", match=_match)
