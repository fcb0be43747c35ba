"""The steps of a kernel that samples images.

A kernel holds all the channels of a point in one row, so it takes a GridSample of one channel, or
one whose channels are then moved last. `rules/sampling.py` brings the others into that form.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce
from itertools import accumulate

import onnx_ir as ir

from ortweld import _native
from ortweld.rewriter.analysis import dims, graphs, indexing, rowwise
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, made_by, op_of, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.fusion.steps import Step
from ortweld.rewriter.lowering.elementwise import Lowering

_MODES = {"linear": 0, "bilinear": 0, "nearest": 1}
_PADDINGS = ("zeros", "border", "reflection")
_TO_LAST, _FROM_LAST = [0, 2, 3, 1], [0, 3, 1, 2]
_MAX_TRANSPOSED = 256
MAX_ROW = _native.MAX_ROW_SIZE // 4


def require_sample(editor: Editor, node: ir.Node) -> int:
    """Declines a GridSample that no kernel should hold, and gives its number of channels."""
    image, grid, result = (editor.facts[value] for value in (*operands(node), *node.outputs))
    require_weldable(editor, node)
    require(not result.foldable, "it depends on constants alone")
    require(image.dtype == grid.dtype == ir.DataType.FLOAT, "only float32 is sampled in a kernel")
    require(attribute(node, "mode", "linear") in _MODES, "it is neither bilinear nor nearest")
    require(attribute(node, "padding_mode", "zeros") in _PADDINGS, "its padding mode is unknown")
    if image.shape is None or grid.shape is None or result.shape is None:
        raise Declined("its shapes are unknown")
    require((image.rank, grid.rank, grid.shape[-1]) == (4, 4, 2), "it is not known to be in 2-D")
    channels = image.shape[1]
    if not isinstance(channels, int) or channels > MAX_ROW:
        raise Declined(f"a kernel needs a fixed number of channels, of {MAX_ROW} at most")
    count = known_size(dims.product(result.shape), editor.options.dims)
    require(count is None or count >= editor.target.least_fused, "it has too few samples to gain")
    return channels


def moves_channels_last(facts: Facts, node: ir.Node) -> ir.Node | None:
    """The Transpose that does so, if it alone reads the GridSample."""
    readers = _readers(node.outputs[0])
    is_alone = len(readers) == 1 and readers[0].graph is node.graph
    is_last = is_alone and indexing.permutation(facts, readers[0]) == _TO_LAST
    return readers[0] if is_last and not node.outputs[0].is_graph_output() else None


def steps_of(editor: Editor, graph: ir.Graph) -> dict[ir.Node, Step | None]:
    """The samples, the views that their kernels take in, and as None what they must leave out."""
    if not (editor.has("GridSample") and editor.options.runs("fuse")):
        return {}
    facts = editor.facts
    steps = {
        step.node: step
        for node in graph
        if op_of(node) == "GridSample"
        for step in _steps_of_sample(editor, node)
    }
    # As in optical flow, a batch of planes may count the pixels of another tensor.
    shapes = (facts[n.outputs[0]].shape or () for n in steps if n.op_type == "GridSample")
    batches = {batch for batch, channels, *_ in shapes if channels == 1 != batch}
    others: dict[ir.Node, Step | None] = {}
    for node in graph if steps else ():
        if op_of(node) in VIEW_OPS and _has_fixed_row(facts, node):
            ends = (facts[value].shape or () for value in (node.inputs[0], node.outputs[0]))
            if batches.intersection(*map(_row_counts, ends)):
                others[node] = Step(node, operands(node)[:1])
        elif _is_long_transpose(facts, node):
            others[node] = None
    return others | steps


def _steps_of_sample(editor: Editor, node: ir.Node) -> list[Step]:
    try:
        channels = require_sample(editor, node)
    except Declined:
        return []
    last = moves_channels_last(editor.facts, node)
    if channels > 1 and last is None:
        return []
    image, grid = operands(node)
    steps = _steps_of_image(editor.facts, image)
    sample = Step(node, [image, grid], () if steps else [image], spelling=_spell)
    if (pool := made_by(image, "AveragePool")) and channels == 1 and _halves(editor.facts, pool):
        steps.append(Step(pool, (), operands(pool), spelling=_spell_pool))
    steps.append(sample)
    return steps if last is None else [*steps, Step(last, node.outputs)]


def _steps_of_image(facts: Facts, image: ir.Value) -> list[Step]:
    """An image that is a Transpose, or a view of one, is read where it lay before."""
    view = made_by(image, *VIEW_OPS)
    transpose = (operands(view)[0] if view else image).producer()
    if transpose is None or not indexing.permutation(facts, transpose) or facts[image].foldable:
        return []
    if "perm" not in transpose.attributes or (view and not _has_fixed_row(facts, view)):
        return []
    if view and _readers(transpose.outputs[0]) != [view]:
        return []
    if any(
        op_of(reader) != "GridSample" or reader.inputs[1] is image for reader in _readers(image)
    ):
        return []
    steps = [Step(transpose, operands(transpose), operands(transpose))]
    return [*steps, Step(view, transpose.outputs)] if view else steps


def _halves(facts: Facts, pool: ir.Node) -> bool:
    """Whether it makes a pyramid's next level, which stock does slowly with one channel."""
    source, result = facts[pool.inputs[0]], facts[pool.outputs[0]]
    plane = rowwise.as_row((source.shape or ())[1:]) or ()
    windows = [list(attribute(pool, name, ())) for name in ("kernel_shape", "strides")]
    is_plain = not any(attribute(pool, "pads", ())) and set(attribute(pool, "dilations", ())) <= {1}
    if result.foldable or len(plane) != 3 or windows != [[2, 2]] * 2 or not is_plain:
        return False
    is_floor = (result.shape or ())[2:] == (plane[1] // 2, plane[2] // 2)
    return is_floor and min(plane[1:]) > 1 and math.prod(plane) <= 2 * MAX_ROW


def _spell_pool(lowering: Lowering, node: ir.Node, result: ir.Value) -> int:
    program, x = lowering.program, lowering.stored(operands(node)[0])
    _, height, width = rowwise.fixed_row(lowering.facts[result])
    rows = [program.slice(x, 2, first, height, 2) for first in (0, 1)]
    corners = (program.slice(row, 3, first, width, 2) for row in rows for first in (0, 1))
    total = reduce(partial(program.apply, "add"), corners)
    return program.apply("mul", total, program.scalar(ir.DataType.FLOAT, 0.25))


def _is_long_transpose(facts: Facts, node: ir.Node) -> bool:
    """As a step, it would leave the samples' kernel few positions."""
    is_step = op_of(node) == "Transpose" and bool(rowwise.sources_of(facts, node))
    return is_step and rowwise.row_size(facts, node) > _MAX_TRANSPOSED


def _readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if graphs.op_of(node) != "Shape"]


def _has_fixed_row(facts: Facts, view: ir.Node) -> bool:
    """Whether a definition can spell its shape with numbers, and one size left open."""
    result = facts[view.outputs[0]]
    is_computed = bool(result.shape) and not (result.foldable or result.on_host)
    sizes = (result.shape or ())[1:]
    are_fixed = all(isinstance(size, int) and size > 0 for size in sizes)
    return is_computed and are_fixed and result.dtype == ir.DataType.FLOAT


def _row_counts(shape: dims.Shape) -> Iterator[dims.Dim]:
    """The numbers of rows that a kernel can see in this shape."""
    for axes, count in enumerate(accumulate(shape, dims.multiply), 1):
        if rowwise.as_row(shape[axes:]) is not None:
            yield count


def _spell(lowering: Lowering, node: ir.Node, result: ir.Value) -> int:
    program, shape = lowering.program, lowering.facts[result].shape or ()
    settings = [
        _MODES[attribute(node, "mode", "linear")],
        _PADDINGS.index(attribute(node, "padding_mode", "zeros")),
        int(attribute(node, "align_corners", 0) != 0),
    ]
    samples = program.emit("sample", list(map(lowering.stored, operands(node))), settings)
    if shape[1] != 1:
        return program.transpose(samples, _FROM_LAST)
    return program.reshaped(program.claimed(samples, (shape[0], *shape[2:], 1)), shape)
