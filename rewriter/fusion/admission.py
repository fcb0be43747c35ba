"""Which nodes a kernel may hold, and every reason why one may not."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from ortweld import _native
from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis import graphs, indexing, inner_axes, opcodes, rowwise, stock_fusions
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.graphs import attribute, op_of, operands
from ortweld.rewriter.analysis.grouped_products import as_grouped_product
from ortweld.rewriter.analysis.means import Mean, match_mean
from ortweld.rewriter.analysis.products import as_product, fits_kernel
from ortweld.rewriter.analysis.row_scatters import (
    REDUCTIONS,
    SCATTER_OPS,
    Operand,
    Reach,
    RowScatter,
    as_row_scatter,
    filled_updates,
    row_scatter,
    same_index,
    with_reset,
)
from ortweld.rewriter.analysis.sparse import is_spelled_out
from ortweld.rewriter.analysis.term_lists import as_term_list
from ortweld.rewriter.editing import spreading
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.fusion import gain, sampling
from ortweld.rewriter.fusion.steps import Step
from ortweld.rewriter.lowering.elementwise import Lowering
from ortweld.rewriter.lowering.products import is_conditional
from ortweld.rewriter.narrow_types import FLOATS, NARROW, is_float8
from ortweld.rewriter.rules.rule import Finding

MAX_IF_NODES = 96
# What scatters and softmaxes take in when `fuse` is skipped.
_MESSAGE_OPS = graphs.VIEW_OPS | {"Mul", "Add", "Relu", "LeakyRelu", "Sub", "Exp", "Div"}
# On CUDA a warp holds such a row in its registers.
_MAX_DENSE_ROW = 8192
# Stock moves longer rows of a Transpose in larger pieces than a kernel does.
_MAX_TRANSPOSED = 256


@dataclass
class Admitted:
    """The steps of one graph, in its order."""

    steps: dict[ir.Node, Step] = field(default_factory=dict)
    obstacles: dict[ir.Node, str] = field(default_factory=dict)
    """Why a scatter, a Where or a product is no step."""

    def refusals(self, ops: Container[str], rule: str) -> Iterator[Finding]:
        for node, reason in self.obstacles.items():
            if node.op_type in ops:
                yield Finding(node, reason, rule=rule)


def admit(
    editor: Editor, graph: ir.Graph, step_of: Callable[[Editor, ir.Node], Step | None]
) -> Admitted:
    admitted = Admitted()
    for node in graph:
        try:
            if step := step_of(editor, node):
                _require_custom_node(editor, node)
                admitted.steps[node] = step
        except Declined as refusal:
            admitted.obstacles[node] = refusal.reason
    return admitted


def _require_custom_node(editor: Editor, node: ir.Node) -> None:
    require_weldable(editor, node)
    # A region's edge would round a float16 value that stock keeps in float32.
    require(node not in editor.left_to_stock, editor.left_to_stock.get(node, ""))


def indexed_steps(editor: Editor, graph: ir.Graph) -> Admitted:
    """Gathers, scatters, samples and all that works row by row."""
    samples = sampling.steps_of(editor, graph)
    return admit(
        editor, graph, lambda _, n: samples[n] if n in samples else _indexed_step(editor, n)
    )


def _indexed_step(editor: Editor, node: ir.Node) -> Step | None:
    facts, op = editor.facts, op_of(node)
    if op in (*SCATTER_OPS, "Div") and (step := _scatter_step(editor, node)):
        return step
    if editor.options.runs("fuse") and (terms := as_term_list(facts, editor.sizes, node)):
        return Step(node, operands(node)[:1], term_list=terms)
    if op in ("Gather", "GatherND", "GatherElements") and (step := _gather_step(editor, node)):
        return step
    if editor.options.runs("experts") and (grouped := as_grouped_product(facts, node)):
        loads = grouped.matrices.table, grouped.matrices.index
        return Step(node, [grouped.rows], loads, grouped=grouped)
    if not (editor.options.runs("fuse") or op in _MESSAGE_OPS):
        return None
    if rowwise.regroups_rows(facts, node):
        before, after = (rowwise.length_of(facts[x]) for x in (node.inputs[0], node.outputs[0]))
        is_grouped = any(map(editor.sizes.counts_chosen_matrices, (before, after)))
        if (is_grouped or editor.sizes.is_of_graph(after)) and editor.options.runs("fuse"):
            return Step(node, operands(node)[:1])
    if product := as_product(facts, node):
        is_imitated = facts[product.rows].dtype in editor.imitated
        fits = fits_kernel(facts, product, any_width=product.is_thin)
        if is_imitated or not (fits or is_spelled_out(facts, product)):
            return None
    return _row_step(editor, node)


def _row_step(editor: Editor, node: ir.Node) -> Step | None:
    step = Step.by_rows(editor.facts, node)
    return step if step.sources else None


def _scatter_step(editor: Editor, node: ir.Node) -> Step | None:
    """The scatter that ends here, or whose mean does."""
    facts, result = editor.facts, editor.facts[node.outputs[0]]
    if not editor.options.runs("message-passing"):
        return None
    mean = _mean_at(editor, node) if node.op_type == "Div" else None
    if mean is None and attribute(node, "reduction") not in REDUCTIONS:
        return None
    scatter = with_reset(facts, mean.total if mean else row_scatter(facts, node, any_axis=True))
    require(not (result.on_host or result.foldable), "it works on shapes or constants alone")
    spreading.require_row_index(editor, node, scatter)
    loads = _scatter_loads(editor, scatter)
    if (fill := filled_updates(facts, scatter)) is not None:
        return Step(node, (), [*loads, *_values([fill])], scatter=scatter, mean=mean)
    if scatter.reach is Reach.OTHER_SIZE:
        # The length that its index is expanded to may be known only from the updates.
        loads += (scatter.updates, operands(scatter.node)[1])
        return Step(node, (), loads, scatter=scatter, mean=mean)
    return Step(node, [scatter.updates], loads, scatter=scatter, mean=mean, inner=scatter.inner)


def _mean_at(editor: Editor, division: ir.Node) -> Mean | None:
    """What is no mean is still a division."""
    try:
        return match_mean(editor.facts, division)
    except Declined:
        return None


def _scatter_loads(editor: Editor, scatter: RowScatter) -> list[ir.Value]:
    start = indexing.as_broadcast(editor.facts, scatter.data)
    reset = scatter.reset and scatter.reset[1]
    return _values([start.source, start.shape, scatter.index, reset])


def _values(tensors: Iterable[Operand | None]) -> list[ir.Value]:
    return [tensor for tensor in tensors if isinstance(tensor, ir.Value)]


def _gather_step(editor: Editor, node: ir.Node) -> Step | None:
    facts, result = editor.facts, editor.facts[node.outputs[0]]
    if result.foldable or result.on_host or result.dtype not in TYPE_NAMES or not result.shape:
        return None
    table, index = operands(node)
    if gather := rowwise.gathers_any_rows(facts, node):
        step = _segment_step(editor, node, *gather) or Step(node, (), gather, gather)
    elif inner_axes.inner_axis(facts, node) and not facts[index].is_single:
        inner = inner_axes.of_gather(facts, node)
        step = Step(node, (), _values([table, inner.source]), (table, index), inner=inner)
    else:
        return None
    row = step.row(facts)
    if rowwise.as_row(row) is not None:
        return step
    # At widths that it cannot compile, CUDA gathers only these types.
    is_float = result.dtype in FLOATS and not is_float8(result.dtype)
    are_widths = 0 not in row and all(map(editor.sizes.is_width, row))
    return step if is_float and are_widths and len(row) <= _native.MAX_ROW_RANK else None


def _segment_step(editor: Editor, node: ir.Node, table: ir.Value, index: ir.Value) -> Step | None:
    """For a gather of what the same index has just scattered, as in a softmax."""
    facts = editor.facts
    if not any(map(editor.options.runs, ("segment-softmax", "fuse"))):
        return None
    between: list[Step] = []
    value, reader = table, node
    while (maker := value.producer()) and _is_only_for(value, reader):
        if maker in editor.left_to_stock:
            return None
        if op_of(maker) in SCATTER_OPS:
            scatter = as_row_scatter(facts, value)
            if scatter is None or not _is_segment(editor, scatter, index):
                return None
            scatter = with_reset(facts, scatter)
            loads = _scatter_loads(editor, scatter)
            return Step(node, [scatter.updates], loads, (table, index), scatter, None, between)
        rest = [x for x in operands(maker) if facts[x].scalar is None]
        if not opcodes.is_elementwise(facts, maker) or maker.op_type == "Where":
            return None
        if len(rest) != 1 or facts[rest[0]].shape != facts[value].shape:
            return None
        between.insert(0, Step(maker, operands(maker)))
        value, reader = rest[0], maker
    return None


def _is_only_for(value: ir.Value, reader: ir.Node) -> bool:
    others = (n for n in value.consumers() if n is not reader and op_of(n) != "Shape")
    return value.graph is reader.graph and not value.is_graph_output() and not any(others)


def _is_segment(editor: Editor, scatter: RowScatter, index: ir.Value) -> bool:
    if scatter.reduction not in REDUCTIONS or scatter.reach is Reach.OTHER_SIZE:
        return False
    is_fill = indexing.fill_value(editor.facts, scatter.updates) is not None
    return same_index(editor.facts, scatter.index, index) and not is_fill


def dense_steps(editor: Editor, graph: ir.Graph) -> Admitted:
    """What works row by row, less what ONNX Runtime has a good kernel for."""
    return admit(editor, graph, _dense_step)


def _dense_step(editor: Editor, node: ir.Node) -> Step | None:
    facts, op = editor.facts, op_of(node)
    if op in ("MatMul", "Gemm", "BatchNormalization"):
        return None
    if op in ("Softmax", *rowwise.NORMS) and not gain.lacks_kernel(editor, node):
        return None
    step = _row_step(editor, node)
    if step is None:
        return None
    if opcodes.is_elementwise(facts, node):
        return None if stock_fusions.joins_a_product_or_norm(facts, node) else step
    longest = _MAX_TRANSPOSED if op == "Transpose" else _MAX_DENSE_ROW
    return step if rowwise.row_size(facts, node) <= longest else None


def elementwise_steps(editor: Editor, graph: ir.Graph) -> Admitted:
    """Reductions and reshapes count only on the way to a condition of one element."""
    facts = editor.facts
    admitted = admit(editor, graph, _elementwise_step)
    steps = admitted.steps
    pending = [
        operands(node)[0]
        for node in graph
        if (node in steps and node.op_type in ("Where", "If"))
        or is_conditional(node)
        or (node.op_type == "If" and editor.target.is_device)
    ]
    seen: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        maker, fact = value.producer(), facts[value]
        if maker is None or maker.graph is not graph or maker in seen or not fact.is_single:
            continue
        seen.add(maker)
        if not (fact.on_host or fact.foldable) and opcodes.is_predicate_step(facts, maker):
            steps[maker] = Step(maker, operands(maker))
        if maker in steps:
            pending += operands(maker)
    admitted.steps = {node: steps[node] for node in graph if node in steps}
    return admitted


def _elementwise_step(editor: Editor, node: ir.Node) -> Step | None:
    if op_of(node) not in ("Where", "If") and not opcodes.is_elementwise(editor.facts, node):
        return None
    require_elementwise(editor, node)
    return Step(node, graphs.reads(node))


def require_elementwise(editor: Editor, node: ir.Node) -> None:
    """Declines a node that no elementwise kernel should hold."""
    facts = editor.facts
    if op_of(node) == "If":
        _require_elementwise_if(editor, node)
    else:
        require(opcodes.is_elementwise(facts, node), "no kernel has its type")
    _require_custom_node(editor, node)
    if gain.must_fuse(editor, node):
        return
    results, most = [facts[value] for value in node.outputs], _native.MAX_PROGRAM_RANK
    require(all((fact.rank or 0) <= most for fact in results), f"it has over {most} dimensions")
    require(not _stock_merges_it(editor, node), "ONNX Runtime merges it into its neighbour")
    gain.require_whole_norms(editor, [node])
    require(not all(fact.foldable for fact in results), "it depends on constants alone")
    require(not all(fact.on_host for fact in results), "it is shape arithmetic")


def _require_elementwise_if(editor: Editor, node: ir.Node) -> None:
    facts, (_, *inner) = editor.facts, graphs.all_nodes([node])
    on_host = editor.target.is_device and facts[node.inputs[0]].on_host
    require(not on_host, "its condition is already on the host")
    require(len(inner) <= MAX_IF_NODES, f"its branches have more than {MAX_IF_NODES} nodes")
    for child in inner:
        require(child.op_type not in graphs.RANDOM_OPS, "a branch draws random numbers")
        is_constant = op_of(child) == "Constant" and facts[child.outputs[0]].constant is not None
        holds = opcodes.is_elementwise(facts, child) or opcodes.is_predicate_step(facts, child)
        require(
            holds or is_constant or op_of(child) == "If",
            f"a branch holds {child.op_type}, which is not elementwise in a supported type",
        )
    for each in (node, *(child for child in inner if op_of(child) == "If")):
        require(facts[each.inputs[0]].dtype == ir.DataType.BOOL, "its condition's type is unknown")
        require(opcodes.has_alike_branches(facts, each), "its branches may differ in shape")
        has_types = all(facts[value].dtype in TYPE_NAMES for value in each.outputs)
        require(has_types, "no kernel has its result's type")
    gain.require_faster_branches(editor, node)
    require(len(node.outputs) <= _native.MAX_OUTPUTS, "it has too many results for one kernel")
    lowering = Lowering(editor, {node, *inner})
    lowering.lower_node(node)
    require(not lowering.program.excess(), f"its kernel would have {lowering.program.excess()}")


def _stock_merges_it(editor: Editor, node: ir.Node) -> bool:
    """Whether it is a 16-bit bias, scale or residual that costs stock no launch."""
    is_narrow = editor.facts[node.outputs[0]].dtype in NARROW
    merges = is_narrow and editor.target.merges_16_bit_neighbours
    return merges and stock_fusions.joins_a_product_or_norm(editor.facts, node)
