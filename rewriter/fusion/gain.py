"""Whether one kernel is faster than a region's nodes.

It gains by the passes over memory that it saves. How many it takes depends on the step that stock
does worst: none for a scatter or a Where, two for a gather, and three for plain arithmetic.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, masks, opcodes, rowwise, stock_fusions, support
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import op_of, operands
from ortweld.rewriter.analysis.no_ops import does_nothing
from ortweld.rewriter.analysis.products import THIN, as_product
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.fusion.steps import Region, Step
from ortweld.rewriter.narrow_types import FLOATS, NARROW, STORAGE, is_float8

_LEAST_PASSES = 3
# ONNX Runtime folds a constant's Cast at load. Above this size, the wide copy would matter.
_MAX_FOLDED_ELEMENTS = 64

Test: TypeAlias = Callable[[Editor, Region], bool]


def of_indexing(editor: Editor, region: Region) -> bool:
    """For a region with a gather, a scatter, or other work on a graph's edges or nodes."""
    work = region.work()
    if not editor.options.runs("fuse"):
        return any(step.scatter or step.grouped for step in work)
    passes = len(work)
    # Stock also expands the index of these.
    passes += sum(step.node.op_type == "GatherElements" for step in work)
    if editor.target.adds_bias_apart:
        passes += sum(step.node.op_type == "Gemm" and len(step.loads) > 1 for step in work)
    return any(passes >= _least_passes(editor, step) for step in work)


def _least_passes(editor: Editor, step: Step) -> float:
    facts, result = editor.facts, editor.facts[step.node.outputs[0]]
    if step.scatter or step.grouped:
        return 0
    if step.node.op_type == "AveragePool":
        return 1
    if step.node.op_type == "GridSample" or rowwise.has_short_runs(facts, step.node):
        return 2 if editor.target.is_device else 1
    # A constant table is an embedding.
    if step.gather and result.dtype in FLOATS and not facts[step.gather[0]].foldable:
        return 2
    is_on_a_graph = editor.sizes.is_of_graph(rowwise.length_of(result))
    if is_on_a_graph and step.node.op_type in rowwise.REDUCERS:
        return 1 if editor.target.is_device else 2
    if is_on_a_graph and step.node.op_type == "Transpose" and editor.target.is_device:
        return 2
    if is_on_a_graph and (product := as_product(facts, step.node)):
        if editor.target.is_device and product.width <= THIN < product.depth:
            return 1  # cuBLAS has no tiles so narrow
        return 2 if editor.target.adds_bias_apart else _LEAST_PASSES
    return math.inf


def of_dense_rows(editor: Editor, region: Region) -> bool:
    """For a region that reduces or rearranges rows. Any other is left to an elementwise kernel."""
    facts = editor.facts
    nodes = [step.node for step in region.work()]
    if any(lacks_kernel(editor, node) for node in nodes):
        return True
    if all(opcodes.is_elementwise(facts, node) for node in nodes):
        return False
    if any(node.op_type in rowwise.REDUCERS for node in nodes):
        passes = sum(node.op_type != "Expand" for node in nodes)
        # Stock's CPU kernels start anew for each pair, which costs more than another pass.
        if not editor.target.is_device:
            passes += any(_meets_all_pairs(editor, node) for node in nodes)
        return passes >= _LEAST_PASSES and not stock_fusions.is_part_of_a_pattern(facts, nodes)
    # Only an elementwise kernel skips the side of a Where that it does not take.
    return all(node.op_type != "Where" for node in nodes) and of_plain_arithmetic(editor, region)


def _meets_all_pairs(editor: Editor, node: ir.Node) -> bool:
    """Whether it broadcasts two operands against each other, as in `p[:, None] - q[None]`."""
    facts = editor.facts
    shape = facts[node.outputs[0]].shape
    are_smaller = all(is_smaller(facts[value].shape, shape) for value in operands(node))
    return are_smaller and opcodes.is_elementwise(facts, node)


def of_conditions_and_types(editor: Editor, region: Region) -> bool:
    """For an elementwise region with a Where, an If, a condition's reduction or a narrow type."""
    facts, nodes = editor.facts, list(region.steps)
    if any(node.op_type in ("Where", "If") or must_fuse(editor, node) for node in nodes):
        return True
    working = [step.node for step in region.work() if not does_nothing(facts, step.node)]
    is_gate = editor.target.is_device and all(facts[n.outputs[0]].is_single for n in nodes)
    if is_gate or any(node.op_type in opcodes.REDUCTIONS for node in nodes):
        return len(working) > 1
    values = [value for node in working for value in (*operands(node), *node.outputs)]
    types = {facts[value].dtype for value in values} & NARROW
    # Where the type is not native even a lone Cast gains: stock's is not vectorized.
    if any(is_float8(t) or (t in STORAGE and not editor.target.has_bf16_kernels) for t in types):
        return True
    if editor.target.widens_float16:  # stock has these Casts too
        working = [node for node in working if node.op_type != "Cast"]
    # ORT fuses a spelled-out normalization itself, and computes it in float32.
    neighbours = (other for node in nodes for other in (*node.predecessors(), *node.successors()))
    return bool(types) and len(working) > 1 and all(n.op_type != "ReduceMean" for n in neighbours)


def of_plain_arithmetic(editor: Editor, region: Region) -> bool:
    if any(leaves_device(editor, node) for node in region.steps):
        return True
    # Stock takes 6 ns for each GreaterOrEqual of integers, as in JAX's check of an index.
    if len(region.work()) > 1 and any(map(masks.is_compacted_by, region.results)):
        return True
    passes = _large_passes(editor, (step.node for step in region.work()))
    if len(passes) < _LEAST_PASSES or _loses_to_stock(editor, passes):
        return False
    return not stock_fusions.is_part_of_a_pattern(editor.facts, region.steps)


def lacks_kernel(editor: Editor, node: ir.Node) -> bool:
    """Whether it is a norm or softmax that would be computed between Casts, or slowly."""
    is_bf16 = editor.facts[node.outputs[0]].dtype == ir.DataType.BFLOAT16
    is_norm = op_of(node) in ("Softmax", *rowwise.NORMS)
    return is_norm and is_bf16 and not editor.target.has_bf16_kernels


def leaves_device(editor: Editor, node: ir.Node) -> bool:
    """Whether stock would compute a function of floats, such as Atan, on the host."""
    is_float = editor.facts[node.outputs[0]].dtype in FLOATS
    return is_float and support.falls_back_to_cpu(editor.facts, node, editor.target)


def must_fuse(editor: Editor, node: ir.Node) -> bool:
    """Whether it is a Cast that stock cannot do, or would fold into a wide copy of weights."""
    if op_of(node) != "Cast":
        return False
    source, result = editor.facts[node.inputs[0]], editor.facts[node.outputs[0]]
    if {source.dtype, result.dtype} & editor.imitated:
        return True
    if source.dtype not in STORAGE or not source.foldable:
        return False
    size = dims.product(source.shape or ())
    is_large = isinstance(size, int) and size > _MAX_FOLDED_ELEMENTS
    return is_large and not _serves_convolutions(editor, node.outputs[0])


def _serves_convolutions(editor: Editor, value: ir.Value) -> bool:
    """Stock's fast 2-D kernels need constant filters, and merge a constant norm or scale."""

    def is_served(reader: ir.Node, position: int) -> bool:
        if editor.facts[reader.outputs[0]].rank != 4:
            return False
        if op_of(reader) in ("Conv", "BatchNormalization"):
            return position > 0
        return any(op_of(node) == "Conv" for node in reader.predecessors())

    uses = value.uses()
    return bool(uses) and all(is_served(*use) for use in uses) and not editor.target.is_device


def require_whole_norms(editor: Editor, nodes: Collection[ir.Node]) -> None:
    """Declines a region that breaks up stock's LayerNormalization, unless it centres the rows."""
    for node in nodes if editor.has("ReduceMean") else ():
        mean = stock_fusions.mean_of_its_layer_norm(editor.facts, node)
        require(
            mean is None or all(each in nodes for each in (mean, *mean.successors())),
            "ONNX Runtime merges it into a LayerNormalization",
        )


def require_faster_branches(editor: Editor, node: ir.Node) -> None:
    """Declines an If that stock runs faster."""
    require(
        not any(_loses_to_stock(editor, _large_passes(editor, b)) for b in graphs.branches(node)),
        "a branch is mostly functions that ONNX Runtime computes faster",
    )
    require(
        editor.target.is_device or not _is_one_broadcast(editor, node),
        "its branches make one pass, with a broadcast that ONNX Runtime does faster",
    )


def _large_passes(editor: Editor, nodes: Iterable[ir.Node]) -> list[ir.Node]:
    def is_large(node: ir.Node) -> bool:
        result = editor.facts[node.outputs[0]]
        if result.shape is None or result.dtype not in FLOATS or does_nothing(editor.facts, node):
            return False
        count = known_size(dims.product(result.shape), editor.options.dims)
        return count is None or count >= editor.target.least_fused

    return list(filter(is_large, nodes))


def _is_one_broadcast(editor: Editor, node: ir.Node) -> bool:
    """Whether an If has no pass over memory to save, and an operand that a kernel must repeat."""
    facts, broadcasts = editor.facts, False
    for branch in graphs.branches(node):
        whole = facts[branch.outputs[0]].shape if branch.outputs else None
        passes = _large_passes(editor, branch)
        passes = [each for each in passes if not is_smaller(facts[each.outputs[0]].shape, whole)]
        if len(passes) > 1:
            return False
        given = [facts[value] for each in passes for value in operands(each)]
        broadcasts |= any(is_smaller(x.shape, whole) and not x.is_single for x in given)
    return broadcasts


def _loses_to_stock(editor: Editor, passes: Sequence[ir.Node]) -> bool:
    """Each pass saved pays for one function that stock computes faster, and less exactly."""
    rough = sum(
        node.op_type in editor.target.rough_functions
        and editor.facts[node.outputs[0]].dtype == ir.DataType.FLOAT
        for node in passes
    )
    return 2 * rough > len(passes)


def is_smaller(shape: dims.Shape | None, result: dims.Shape | None) -> bool:
    if shape is None or result is None:
        return False
    return sum(dim != 1 for dim in shape) < sum(dim != 1 for dim in result)
