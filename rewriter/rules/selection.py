"""A TopK or a NonZero joins the arithmetic on all pairs before it, which is then never stored.

    TopK(Sub(MatMul(x, Transpose(x)), norms))            ->   Compute(x, norms)
    NonZero(Less(ReduceSumSquare(Sub(p, q)), cutoff))    ->   Compute(p, q)

The last two axes of the scores are the rows and the columns of the pairs.
"""

from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import islice

import onnx_ir as ir

from ortweld import _native
from ortweld.rewriter.analysis import dims, graphs, indexing, rowwise, sparse
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, op_of, operands, optional_input
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.products import as_product, is_quantized
from ortweld.rewriter.analysis.row_scatters import SCATTER_OPS
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.fusion import admission
from ortweld.rewriter.fusion.regions import Fuser, graphs_to_fuse
from ortweld.rewriter.fusion.steps import Region, Schedule, Step
from ortweld.rewriter.lowering.elementwise import Lowering
from ortweld.rewriter.rules import pairs
from ortweld.rewriter.rules.rule import Finding

_SELECTIONS = ("TopK", "NonZero")
_MAX_NODES = 64
_LEAST_COLUMNS = 16
_LEAST_ROWS_ON_DEVICE = 32
_LEAST_CODES = 512
# On CUDA a nonzero multiplies twice, and without tensor cores.
_MAX_DEPTH_ON_DEVICE = 64
# After these, the order of a point's neighbours shows at most in the rounding.
_POOLS = (*rowwise.REDUCERS, *SCATTER_OPS, "MaxPool", "GlobalMaxPool", "Shape")


def search(editor: Editor) -> Iterator[Finding]:
    if not editor.has(*_SELECTIONS):
        return
    for graph in graphs_to_fuse(editor):
        yield from _search_graph(editor, graph)


def _search_graph(editor: Editor, graph: ir.Graph) -> Iterator[Finding]:
    shown = _shown_in_order(graph)
    for node in _candidates(editor.facts, graph):
        try:
            _require_selection(editor, node, shown)
        except Declined as refusal:
            yield Finding(node, refusal.reason)
        else:
            yield from _prepare(editor, node)
    steps: dict[ir.Node, Step] = {}
    shown = _shown_in_order(graph)
    for node in _candidates(editor.facts, graph):
        with suppress(Declined):
            _require_selection(editor, node, shown)
            steps |= _steps_of(editor, node)
    admitted = admission.admit(editor, graph, lambda _, node: steps.get(node))
    yield from admitted.refusals(_SELECTIONS, "fuse")
    if admitted.steps:
        yield from Fuser(editor, graph, admitted.steps, Schedule.ROWS).findings(_selects)


def _selects(editor: Editor, region: Region) -> bool:
    return any(node.op_type in _SELECTIONS for node in region.steps)


def _shown_in_order(graph: ir.Graph) -> set[ir.Value]:
    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        is_inside = node is not None and node.graph is graph
        return graphs.reads(node) if node and is_inside and op_of(node) not in _POOLS else []

    return set(graphs.reachable(graph.outputs, sources))


def _candidates(facts: Facts, graph: ir.Graph) -> list[ir.Node]:
    selections = (node for node in graph if op_of(node) in _SELECTIONS)
    return [n for n in selections if any(_makes_pairs(facts, *x) for x in _upstream(facts, n))]


def _upstream(facts: Facts, node: ir.Node) -> list[tuple[ir.Value, int]]:
    """A selection's scores and what they are made of, as far as that has all pairs."""
    scores = operands(node)[0]
    if not _spans_pairs(facts, scores, 0) or facts[scores].foldable:
        return []
    found = graphs.reachable([(scores, 0)], lambda each: _pair_operands(facts, *each))
    return list(islice(found, _MAX_NODES))


def _prepare(editor: Editor, node: ir.Node) -> Iterator[Finding]:
    for value, inner in _upstream(editor.facts, node):
        if (maker := value.producer()) and maker.graph is node.graph:
            yield from pairs.drop_expansions(editor, maker)
            yield from pairs.compare_positions(editor, maker) if inner == 0 else ()
    if node.op_type == "TopK" and editor.facts[node.inputs[0]].dtype != ir.DataType.FLOAT:
        yield pairs.rank_as_floats(editor, node)


def _require_selection(editor: Editor, node: ir.Node, shown: Container[ir.Value]) -> None:
    facts = editor.facts
    shape = facts[node.inputs[0]].shape or ()
    require_weldable(editor, node)
    require(len(shape) <= _native.MAX_PROGRAM_RANK, "its scores have too many dimensions")
    count = known_size(dims.product(shape), editor.options.dims)
    require(count is None or count >= editor.target.least_fused, "it has too few pairs to gain")
    columns = known_size(shape[-1], editor.options.dims)
    require(columns is None or columns >= _LEAST_COLUMNS, "its rows are too short to gain")
    rows = known_size(dims.product(shape[:-1]), editor.options.dims)
    is_thin = rows is not None and rows < _LEAST_ROWS_ON_DEVICE
    require(not (is_thin and editor.target.is_device), "it has too few rows to fill a GPU")
    if node.op_type == "TopK":
        _require_small_topk(facts, node, shown)


def _steps_of(editor: Editor, node: ir.Node) -> dict[ir.Node, Step]:
    facts, scores = editor.facts, operands(node)[0]
    steps = {node: Step(node, [scores], spelling=_spell_selection)}
    pending = [(scores, 0)]
    while pending and len(steps) < _MAX_NODES:
        value, inner = pending.pop()
        maker = value.producer()
        if maker is None or maker in steps or not _is_only_for(value, steps):
            continue
        if _factors(facts, maker) is None:
            if _is_pairwise(facts, maker, inner):
                steps[maker] = Step(maker, _sources_of(facts, maker))
                pending += _pair_operands(facts, value, inner)
        elif inner == 0 and _takes_product(editor, maker, steps):
            steps[maker] = Step(maker, operands(maker), spelling=_spell_product)
            steps |= _transposes_before(facts, maker)
    return steps


def _require_small_topk(facts: Facts, node: ir.Node, shown: Container[ir.Value]) -> None:
    scores, most = facts[node.inputs[0]], _native.MAX_SELECTED
    is_float = scores.dtype == ir.DataType.FLOAT
    is_exact = is_float or pairs.is_exact_in_float32(facts, operands(node)[0])
    require(is_exact, "only float32 scores are ranked in a kernel")
    is_last = attribute(node, "axis", -1) in (-1, (scores.rank or 0) - 1)
    require(is_last, "it does not select along the last axis")
    require(0 < _count_of(facts, node) <= most, f"its k is not a fixed number from 1 to {most}")
    require(
        attribute(node, "sorted", 1) == 1 or not any(value in shown for value in node.outputs),
        "it is unsorted, and an output would show another order than before",
    )


def _count_of(facts: Facts, node: ir.Node) -> int:
    """0 if it is not known."""
    given = optional_input(node, 1)
    if given is None:
        return int(attribute(node, "k", 0))
    return (facts[given].integers or [0])[0] if facts[given].shape == (1,) else 0


def _spans_pairs(facts: Facts, value: ir.Value, inner: int) -> bool:
    """`inner` is how many axes follow those of the pairs."""
    shape = facts[value].shape or ()
    return len(shape) >= 2 + inner and {0, 1}.isdisjoint(shape[::-1][inner : inner + 2])


def _is_pairwise(facts: Facts, node: ir.Node, inner: int) -> bool:
    """Whether a selection can compute it for each pair: it unrolls a short last axis."""
    sources = _sources_of(facts, node)
    if not sources or is_elementwise(facts, node):
        return bool(sources)
    before, after = (facts[value].shape or () for value in (sources[0], node.outputs[0]))
    if node.op_type in VIEW_OPS:
        return inner == 0 and before == (*after, 1)
    if node.op_type not in rowwise.REDUCERS or len(before) != len(after) + 1 - inner:
        return False
    is_last = rowwise.reduced_axes(facts, node) == [len(before) - 1]
    is_short = rowwise.row_size(facts, node) <= _native.MAX_UNROLLED
    return is_last and (is_short or _is_distance(facts, node))


def _sources_of(facts: Facts, node: ir.Node) -> list[ir.Value]:
    """A mask that constants make counts too, or ONNX Runtime would store it at load."""
    result = facts[node.outputs[0]]
    if result.foldable and result.constant is None and is_elementwise(facts, node):
        return operands(node)
    return rowwise.sources_of(facts, node) or []


def _is_distance(facts: Facts, node: ir.Node) -> bool:
    """Whether a reduction sums the squared differences of float32 points, and alone reads them."""
    value = operands(node)[0]
    if node.op_type == "ReduceSum":
        square = graphs.made_by(value, "Mul", "Pow")
        if square is None or not _is_only_for(value, [node]):
            return False
        node = square
        value, other = operands(square)
        is_two = facts[other].shape == () and facts[other].scalar == 2
        if not (other is value if square.op_type == "Mul" else is_two):
            return False
    elif node.op_type not in ("ReduceSumSquare", "ReduceL2"):
        return False
    difference = graphs.made_by(value, "Sub")
    if difference is None or facts[value].dtype != ir.DataType.FLOAT:
        return False
    depth = (facts[value].shape or (0,))[-1]
    ends = [(1, 1, *(facts[x].shape or ()))[-3:] for x in pairs.unexpanded(facts, difference)]
    are_points = any(a[1:] == (1, depth) and b[::2] == (1, depth) for a, b in (ends, ends[::-1]))
    is_shallow = isinstance(depth, int) and depth <= _native.MAX_SELECTION_DEPTH
    return are_points and is_shallow and _is_only_for(value, [node])


def _pair_operands(facts: Facts, value: ir.Value, inner: int) -> list[tuple[ir.Value, int]]:
    node = value.producer()
    if node and inner == 0 and node.op_type == "Trilu" and pairs.is_diagonal(facts, node):
        return [(operands(node)[0], 0)]
    if node is None or not _is_pairwise(facts, node, inner):
        return []
    inner = inner if is_elementwise(facts, node) else 1
    sources = _sources_of(facts, node)
    return [(source, inner) for source in sources if _spans_pairs(facts, source, inner)]


def _makes_pairs(facts: Facts, value: ir.Value, inner: int) -> bool:
    """Whether it meets each row with each column. A layer, such as a router, does not count."""
    node = value.producer()
    if node is None:
        return False
    if _factors(facts, node) is not None:
        columns = (facts[value].shape or (0,))[-1]
        is_codebook = (
            isinstance(columns, int) and columns >= _LEAST_CODES and _is_shallow(facts, node)
        )
        return inner == 0 and (is_codebook or not facts[node.inputs[1]].foldable)
    is_larger = not any(
        _spans_pairs(facts, source, inner) for source in pairs.unexpanded(facts, node)
    )
    return is_larger and is_elementwise(facts, node)


def _is_only_for(value: ir.Value, steps: Container[ir.Node]) -> bool:
    readers = [node for node in value.consumers() if op_of(node) != "Shape"]
    are_taken = all(node in steps and node.graph is value.graph for node in readers)
    return are_taken and not value.is_graph_output()


def _factors(facts: Facts, node: ir.Node) -> list[list[int]] | None:
    """For a product of matrices, the order in which a MatMul would have each operand's axes."""
    ranks = [facts[value].rank or 0 for value in operands(node)]
    if op_of(node) not in ("MatMul", "Gemm", "Einsum") or len(ranks) != 2 or min(ranks) < 2:
        return None
    if node.op_type == "Gemm":
        orders = [[1, 0] if attribute(node, name) else [0, 1] for name in ("transA", "transB")]
        return orders if attribute(node, "alpha", 1) == 1 and ranks == [2, 2] else None
    if node.op_type == "MatMul":
        return [list(range(rank)) for rank in ranks]
    given, _, result = str(attribute(node, "equation")).replace(" ", "").partition("->")
    terms, summed = given.split(","), "".join(set(given) - {*result, ","})
    wanted = (result[:-1] + summed, result[:-2] + summed + result[-1:])
    if len(terms) != 2 or len(summed) != 1 or "." in given or len(set(result)) != len(result):
        return None
    if [sorted(term) for term in terms] != [sorted(term) for term in wanted]:
        return None
    if ranks != [len(result)] * 2:
        return None
    return [list(map(term.index, order)) for term, order in zip(terms, wanted, strict=True)]


def _depth_of(facts: Facts, node: ir.Node) -> int:
    """0 unless both factors are known to have it."""
    left, right = _factors(facts, node) or ([], [])
    shapes = [facts[value].shape or () for value in operands(node)]
    depth = shapes[0][left[-1]]
    return depth if isinstance(depth, int) and depth == shapes[1][right[-2]] else 0


def _is_shallow(facts: Facts, node: ir.Node) -> bool:
    return 0 < _depth_of(facts, node) <= _native.MAX_SELECTION_DEPTH


def _takes_product(editor: Editor, node: ir.Node, steps: dict[ir.Node, Step]) -> bool:
    facts, product = editor.facts, as_product(editor.facts, node)
    if any(step.spelling is _spell_product for step in steps.values()):
        return False
    if is_quantized(node) or (product and sparse.is_spelled_out(facts, product)):
        return False
    counts_first = editor.target.is_device and next(iter(steps)).op_type == "NonZero"
    if counts_first and _depth_of(facts, node) > _MAX_DEPTH_ON_DEVICE:
        return False
    return facts[node.outputs[0]].dtype == ir.DataType.FLOAT and _is_shallow(facts, node)


def _transposes_before(facts: Facts, product: ir.Node) -> dict[ir.Node, Step]:
    """A factor is read where it lay before them."""
    makers = (value.producer() for value in operands(product) if not facts[value].foldable)
    return {
        node: Step(node, operands(node), operands(node))
        for node in makers
        if node and indexing.permutation(facts, node) and "perm" in node.attributes
    }


def _spell_product(lowering: Lowering, node: ir.Node, result: ir.Value) -> int:
    program, orders = lowering.program, _factors(lowering.facts, node) or ()
    left, right = (
        lowering.stored(x)
        if order == sorted(order)
        else program.transpose(lowering.stored(x), order)
        for x, order in zip(operands(node), orders, strict=True)
    )
    return program.dot(left, right)


def _spell_selection(lowering: Lowering, node: ir.Node, result: ir.Value) -> int:
    program, scores = lowering.program, lowering.stored(operands(node)[0])
    if node.op_type == "NonZero":
        return program.emit("nonzero", [program.cast(scores, ir.DataType.BOOL)], [])
    settings = [_count_of(lowering.facts, node), int(attribute(node, "largest", 1) == 1)]
    return program.emit("topk" if result is node.outputs[0] else "argtopk", [scores], settings)
