"""For `standard_ops`, a scatter gets the fastest standard spelling that loses no update.

    ScatterElements<add>(x, Expand(index), u)   ->   the sorted runs of `editing/sorted_rows.py`
    ScatterND<add>(x, index, u)                 ->   those, or for narrow rows ScatterElements
    ScatterElements<min>(x, Expand(index), Expand(c))   ->   ScatterND<min>(x, index, Expand(c))

A GPU's ScatterElements is both right and the fastest, so there nothing is sorted.
"""

from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.costs import DEFAULT_SIZE, known_size
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.definitions import fails_on_device
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, describe, made_by, operands
from ortweld.rewriter.analysis.row_scatters import (
    SCATTER_OPS,
    Operand,
    Reach,
    RowScatter,
    row_scatter,
)
from ortweld.rewriter.editing import sorted_rows, spreading
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sorted_rows import REDUCERS, Runs
from ortweld.rewriter.narrow_types import FLOATS
from ortweld.rewriter.rules.rule import Finding, each
from ortweld.rewriter.rules.scatter import spelled_mean

# Sorting costs what ScatterElements takes for some 30 elements a row, and 40 small nodes.
_LEAST_WIDTH, _LEAST_ELEMENTS = 48, 2**15
SLOWER = "slower, but it no longer loses updates on several threads"
_IDEMPOTENT = ("none", "max", "min")
_Shared = dict[Hashable, Runs]
"""Scatters by one index into as many rows are sorted once."""


def search(editor: Editor) -> Iterator[Finding]:
    yield from each(*SCATTER_OPS, match=_match_mean)(editor)
    shared: _Shared = {}

    def match(editor: Editor, node: ir.Node) -> Finding | None:
        if editor.facts[node.outputs[0]].foldable and node.op_type == "ScatterElements":
            return None
        matcher = _match_nd if node.op_type == "ScatterND" else _match_elements
        return matcher(editor, node, shared)

    yield from each(*SCATTER_OPS, match=match)(editor)


def faults_left(editor: Editor) -> Iterator[str]:
    """A warning, if a standard model keeps a scatter that stock gets wrong or cannot run."""
    is_promised = editor.options.standard_ops and editor.options.runs("scatter")
    nodes = editor.nodes("ScatterND") if is_promised else ()
    if editor.target.is_device:
        is_faulty = _fails_on_device
        fault = "on CUDA, the ScatterND {} cannot reduce its type"
    else:
        is_faulty = _can_lose_updates
        fault = "on several threads, the ScatterND {} can lose updates"
    if names := [describe(node) for node in nodes if is_faulty(editor.facts, node)]:
        yield fault.format(repr(names[0]) + f" and {len(names) - 1} more" * (len(names) > 1))


def _fails_on_device(facts: Facts, node: ir.Node) -> bool:
    dtype = facts[node.inputs[0]].dtype
    return bool(dtype) and fails_on_device(node, dtype)


def _can_lose_updates(facts: Facts, node: ir.Node) -> bool:
    """For a ScatterND on several CPU threads. Where all write the same, a race does no harm."""
    reduction, (_, indices, updates) = attribute(node, "reduction", "none"), operands(node)
    if reduction == "none" or _cannot_repeat(facts, indices):
        return False
    return reduction not in _IDEMPOTENT or indexing.fill_value(facts, updates) is None


def _cannot_repeat(facts: Facts, indices: ir.Value) -> bool:
    shape, tensor = facts[indices].shape, facts[indices].constant
    if not shape:
        return False
    if tensor is not None and tensor.size:
        tuples = tensor.numpy().reshape(-1, tensor.numpy().shape[-1])
        return bool(tuples.min() >= 0) and len(np.unique(tuples, axis=0)) == len(tuples)
    source = indexing.without_views(indices)
    if (transpose := made_by(source, "Transpose")) and shape[-1] == 1:
        source = operands(transpose)[0]
    places = made_by(source, "NonZero")
    is_mask = places is not None and facts[places.inputs[0]].rank == 1 and shape[-1] == 1
    return is_mask or dims.product(shape[:-1]) == 1


def _match_mean(editor: Editor, node: ir.Node) -> Finding | None:
    if attribute(node, "reduction") != "mean":
        return None
    require(editor.facts[node.outputs[0]].dtype, "its type is unknown")

    def rewrite() -> None:
        data, indices, updates = operands(node)
        indices = editor.cast(node, indices, DataType.INT64)
        settings = {name: attribute(node, name) for name in node.attributes}
        editor.replace_node(node, spelled_mean(editor, node, data, indices, updates, settings))

    return Finding(node, "a sum over a count, as no runtime has the mean", rewrite)


def _why_unsorted(editor: Editor, node: ir.Node, positions: dims.Dim, depth: int = 1) -> str | None:
    """Sizes that are unknown are taken to be large."""
    hints, shape = editor.options.dims, editor.facts[node.inputs[0]].shape or ()
    width = known_size(dims.product(shape[depth:]), hints, DEFAULT_SIZE) or 0
    count, rows = (known_size(size, hints) for size in (positions, dims.product(shape[:depth])))
    if editor.target.is_device:
        return "its spelling is already the fastest on a GPU"
    if editor.facts[node.outputs[0]].dtype not in (DataType.FLOAT, DataType.DOUBLE):
        return "it holds integers, which ONNX Runtime's reductions round"
    are_few = count is not None and (count * width < _LEAST_ELEMENTS or count < (rows or 0))
    if width < _LEAST_WIDTH or are_few:
        return "its updates are too narrow or too few to repay a sort"
    return None


def _match_elements(editor: Editor, node: ir.Node, shared: _Shared) -> Finding | None:
    facts, reduction = editor.facts, attribute(node, "reduction", "none")
    if _takes_later_runs(node):
        return None
    scatter = row_scatter(facts, node)
    if reason := _why_unsorted(editor, node, scatter.positions):
        raise Declined(reason)
    require(editor.opset >= 11, "ScatterND needs opset 11")
    spreading.require_row_index(editor, node, scatter)
    fill = indexing.fill_value(facts, scatter.updates)
    if fill is not None and reduction in _IDEMPOTENT:
        rewrite = partial(_fill_rows, editor, scatter, fill)
        return Finding(node, "writes one value by whole rows", rewrite)
    require(reduction in REDUCERS, "only a sum, a maximum or a minimum can be taken in any order")

    def sort() -> None:
        key = (_identity(scatter.index), scatter.positions, scatter.shape[0])
        index = _whole_index(editor, scatter)
        result = _sorted(editor, node, scatter.data, index, scatter.updates, shared, key)
        editor.replace_node(node, result)

    return Finding(node, "sorts its updates, and reduces them by whole rows", sort)


def _takes_later_runs(node: ir.Node) -> bool:
    spread = made_by(operands(node)[1], "Expand")
    rows = spread and made_by(indexing.without_views(operands(spread)[0]), "Gather")
    return bool(
        rows and made_by(operands(rows)[0], "TopK") and made_by(node.inputs[0], "ScatterND")
    )


def _identity(index: Operand) -> Hashable:
    return index if isinstance(index, ir.Value) else (index.dtype.name, index.tobytes())


def _whole_index(editor: Editor, scatter: RowScatter) -> ir.Value:
    node, add = scatter.node, partial(editor.add, scatter.node)
    index = add("Reshape", spreading.row_index(editor, node, scatter), [-1])
    index = editor.cast(node, index, DataType.INT64)
    if scatter.reach is not Reach.UPDATES:
        return index
    return add("Expand", index, add("Gather", add("Shape", scatter.updates), [0]))


def _fill_rows(editor: Editor, scatter: RowScatter, fill: Operand) -> None:
    node, add = scatter.node, partial(editor.add, scatter.node)
    index = _whole_index(editor, scatter)
    row = spreading.row_shape(editor, node, scatter.data, len(scatter.shape))
    value = add("Reshape", editor.value(fill), [])
    rows = add("Expand", value, add("Concat", add("Shape", index), row, axis=0))
    settings = {} if scatter.reduction == "none" else {"reduction": scatter.reduction}
    column = spreading.as_column(editor, node, index, 2)
    editor.replace_node(node, add("ScatterND", scatter.data, column, rows, **settings))


def _sorted(
    editor: Editor,
    node: ir.Node,
    data: ir.Value,
    index: ir.Value,
    updates: ir.Value,
    shared: _Shared,
    key: Hashable,
) -> ir.Value:
    runs = shared.get(key)
    maker = runs.members.producer() if runs else None
    if runs is None or maker is None or maker.graph is not node.graph:
        runs = shared[key] = sorted_rows.cut_into_runs(editor, node, index, data)
    return sorted_rows.by_runs(editor, node, data, runs, updates, attribute(node, "reduction"))


def respell_unsorted(editor: Editor, node: ir.Node) -> None:
    """Gives a faulty ScatterND the spelling that the other rules can still read."""
    finding = _match_nd(editor, node, {}, may_sort=False)
    if finding is not None and finding.rewrite is not None:
        finding.rewrite()


def _match_nd(
    editor: Editor, node: ir.Node, shared: _Shared, may_sort: bool = True
) -> Finding | None:
    facts, (data, indices, _) = editor.facts, operands(node)
    fails = editor.target.is_device and _fails_on_device(facts, node)
    if not (fails or _can_lose_updates(facts, node)):
        return None
    shape, space = facts[data].shape, facts[indices].shape
    if not shape or not space or not isinstance(depth := space[-1], int):
        raise Declined("its shapes are unknown")
    require(0 < depth <= len(shape), "its indices do not fit its data")
    if editor.target.is_device:
        require(fails or depth == 1, "on a GPU it loses no update")
        require(facts[data].dtype in FLOATS, "on CUDA before 1.30, only floats are reduced rightly")
    positions = dims.product(space[:-1])
    unsorted = _why_unsorted(editor, node, positions, depth)
    sorts = may_sort and unsorted is None and attribute(node, "reduction") in REDUCERS

    def rewrite() -> None:
        rows, index, updates = _as_rows(editor, node, depth)
        if sorts:
            source = indexing.without_views(indices) if depth == 1 else node
            key = (source, positions, shape[0])
            result = _sorted(editor, node, rows, index, updates, shared, key)
        else:
            reduction = attribute(node, "reduction")
            result = sorted_rows.by_elements(editor, node, rows, index, updates, reduction)
        if rows is not data:
            sizes = editor.add(node, "Shape", data)
            result = editor.add(node, "Reshape", result, sizes, allowzero=1)
        editor.replace_node(node, result)

    if editor.target.is_device:
        gain = "takes its type" if fails else "is faster"
        return Finding(node, f"ScatterElements {gain} on a GPU", rewrite)
    return Finding(node, SLOWER, rewrite)


def _as_rows(editor: Editor, node: ir.Node, depth: int) -> tuple[ir.Value, ir.Value, ir.Value]:
    """A ScatterND's operands, with the axes that it indexes merged into one."""
    add, facts, (data, indices, updates) = partial(editor.add, node), editor.facts, operands(node)
    indices = editor.cast(node, indices, DataType.INT64)
    shape = facts[data].shape or ()
    sizes = add("Shape", data)
    row = add("Slice", sizes, [depth], [len(shape)])

    def as_rows(value: ir.Value, count: ir.Value, length: dims.Dim) -> ir.Value:
        rows = add("Reshape", value, add("Concat", count, row, axis=0), allowzero=1)
        facts[rows] = Fact(facts[data].dtype, (length, *shape[depth:]))
        return rows

    if depth > 1:
        # GatherND checks each coordinate, which arithmetic on them would not.
        leading = add("Slice", sizes, [0], [depth])
        count = add("ReduceProd", leading)
        numbers = add("Range", editor.scalar(0), add("Squeeze", count), editor.scalar(1))
        indices = add("GatherND", add("Reshape", numbers, leading, allowzero=1), indices)
        data = as_rows(data, count, dims.product(shape[:depth]))
    index = add("Reshape", indices, [-1])
    if facts[node.inputs[1]].rank != 2:
        updates = as_rows(updates, add("Shape", index), dims.fresh())
    return data, index, updates
