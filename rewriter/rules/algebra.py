"""Products and costly functions move to where there are fewer rows. All stays standard ONNX.

Concat(x[i], x[j], e) W   ->   x[i] W1 + x[j] W2 + e W3
(h[i] + h[j]) W           ->   h[i] W + h[j] W                raw inputs only with fast math
f(x[i])                   ->   f(x)[i]

The last is left undone for work that a row kernel can hold, since its kernel chooses the side.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce

import onnx_ir as ir

from ortweld.rewriter.analysis import conditioning, graphs, rowwise
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.gathered import Gathered, as_gathered
from ortweld.rewriter.analysis.graphs import attribute, made_by, operands
from ortweld.rewriter.analysis.products import Product, as_product, fits_kernel
from ortweld.rewriter.editing import weights
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.editing.index_factors import can_factor, factors, require_factors
from ortweld.rewriter.fusion.definitions import Definition
from ortweld.rewriter.fusion.steps import Region, Step
from ortweld.rewriter.narrow_types import NARROW
from ortweld.rewriter.rules.rule import Finding, each

_MAX_DEPTH = 3


def _is_left_to_kernel(editor: Editor, products: Iterable[Product | None]) -> bool:
    fits = all(fits_kernel(editor.facts, product) for product in products if product)
    return fits and editor.options.runs("fuse")


def _movable(editor: Editor, value: ir.Value, product: Product) -> bool:
    """Whether a product of these rows, as wide as this one, would be done before their gather."""
    found = as_gathered(editor.facts, value)
    if found is None or not found.is_outnumbered(editor.facts, editor.sizes):
        return False
    piece = replace(product, depth=rowwise.fixed_row(editor.facts[value])[-1])
    if _is_left_to_kernel(editor, [piece]) or not _must_choose(editor, found):
        return True
    return can_factor(editor, product.node, rowwise.length_of(editor.facts[found.table]))


def _gains(editor: Editor, product: Product, value: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    """Whether some of a product with these rows could move."""
    if _movable(editor, value, product):
        return True
    return depth > 0 and _parts(editor, product, value, depth - 1) is not None


def _parts(editor: Editor, product: Product, value: ir.Value, depth: int) -> ir.Node | None:
    """The Concat, Add or Sub that makes the rows, if a product gains by taking it apart."""
    facts, node = editor.facts, made_by(value, "Concat", "Add", "Sub")
    if node is None or node.graph is not value.graph or _movable(editor, value, product):
        return None
    rows = [rowwise.row_of(facts[x]) for x in (value, *operands(node))]
    gains = (_gains(editor, product, x, depth) for x in operands(node))
    if None in rows:
        return None
    if node.op_type == "Concat":
        is_last = attribute(node, "axis") in (-1, len(rows[0] or ()))
        return node if is_last and any(gains) else None
    if len(set(rows)) > 1 or not all(gains):
        return None
    return node if editor.options.fast_math or _cannot_cancel(editor, node) else None


def _cannot_cancel(editor: Editor, node: ir.Node) -> bool:
    return node.op_type == "Add" and conditioning.is_hidden(editor.facts, node.outputs[0])


def splits(editor: Editor) -> Iterator[Finding]:
    pending = deque(editor.nodes("Gemm", "MatMul") if editor.has("Gather", "GatherND") else ())
    while pending:
        node = pending.popleft()
        product = as_product(editor.facts, node) if node.graph is not None else None
        if product is None:
            continue
        try:
            parts = _match_split(editor, product)
        except Declined as refusal:
            yield Finding(node, refusal.reason)
            continue
        if parts is not None:
            reason = f"one product for each part of its {parts.op_type}"
            yield Finding(node, reason, partial(_split, editor, product, parts, pending))


def _match_split(editor: Editor, product: Product) -> ir.Node | None:
    parts = _parts(editor, product, product.rows, _MAX_DEPTH)
    if parts is None:
        total = made_by(product.rows, "Add", "Sub")
        require(
            total is None
            or _cannot_cancel(editor, total)
            or not all(_gains(editor, product, x) for x in operands(total)),
            "the products of its terms may cancel and lose accuracy, so it needs fast math",
        )
        return None
    require(
        editor.options.fast_math or conditioning.rounds_anyway(editor.facts, product),
        "it may subtract its parts exactly, so taking it apart needs fast math",
    )
    require(
        editor.facts[product.rows].dtype not in NARROW or editor.options.fast_math,
        "each part's product would be rounded, so it needs fast math",
    )
    return parts


def _pieces(editor: Editor, product: Product, concat: ir.Node) -> Iterator[ir.Value]:
    """Neighbours that cannot move stay together."""
    for gains, run in itertools.groupby(operands(concat), partial(_gains, editor, product)):
        pieces = list(run)
        stay_apart = gains or len(pieces) == 1
        yield from pieces if stay_apart else [editor.add(product.node, "Concat", *pieces, axis=-1)]


def _split(editor: Editor, product: Product, parts: ir.Node, pending: deque[ir.Node]) -> None:
    facts, node, is_concat = editor.facts, product.node, parts.op_type == "Concat"
    pieces = list(_pieces(editor, product, parts)) if is_concat else operands(parts)
    # The bias goes with a product that moves. In a difference that is the first.
    biased = next(k for k, piece in enumerate(pieces) if _gains(editor, product, piece))
    terms, start = [], 0
    for k, piece in enumerate(pieces):
        stop = start + rowwise.fixed_row(facts[piece])[-1]
        matrix = weights.depths(editor, product, start, stop)
        bias = product.bias if k == biased else None
        terms.append(weights.multiply(editor, node, piece, matrix, product.is_transposed, bias))
        start = stop if is_concat else 0
    pending += map(graphs.producer_of, terms)
    total = reduce(partial(editor.add, node, "Add" if is_concat else parts.op_type), terms)
    editor.replace_node(node, total)


def _match_move(editor: Editor, node: ir.Node) -> Finding | None:
    facts = editor.facts
    if len(node.outputs) != 1 or node.op_type in graphs.VIEW_OPS:
        return None
    result = node.outputs[0]
    found = as_gathered(facts, result)
    if found is None or facts[found.table].foldable:
        return None
    if not found.is_costly(facts, result):
        return None
    if _is_left_to_kernel(editor, (as_product(facts, step) for step in found.steps)):
        return None
    if not found.is_outnumbered(facts, editor.sizes):
        require(not as_product(facts, node), "its rows are not known to outnumber their table's")
        return None
    if _must_choose(editor, found):
        require_factors(editor, node, rowwise.length_of(facts[found.table]))
    reason = f"{len(found.steps)} node{'s' * (len(found.steps) > 1)} moved before the gather"
    return Finding(node, reason, partial(_move, editor, node, found))


def _must_choose(editor: Editor, found: Gathered) -> bool:
    """Whether the graph has to find the fewer rows on each run, as a kernel would by itself."""
    lengths = (rowwise.length_of(editor.facts[x]) for x in (found.gather.outputs[0], found.table))
    return editor.sizes.surely_outnumbers(*lengths) is None


def _move(editor: Editor, node: ir.Node, found: Gathered) -> None:
    rows, result = found.gather.outputs[0], node.outputs[0]
    steps = {each: Step.by_rows(editor.facts, each) for each in found.steps}
    count, length = (rowwise.length_of(editor.facts[x]) for x in (rows, found.table))
    # The gather keeps its op, since only some check their indices.
    op, source, index = found.gather.op_type, found.table, operands(found.gather)[1]
    if _must_choose(editor, found):
        pick, index, length, _ = factors(editor, node, index, count, length)
        if op == "GatherND":
            pick, index = (editor.add(node, "Reshape", x, [-1, 1]) for x in (pick, index))
        source = editor.add(node, op, source, pick)
    table = Definition(
        editor, node, Region(steps, [result]), {rows: source}, length=length
    ).copy_of(result)
    inherit(graphs.producer_of(table), node)
    editor.replace([result], [editor.add(node, op, table, index)])


def moves(editor: Editor) -> Iterator[Finding]:
    """Going backwards, the longest `f` is found first."""
    facts = editor.facts

    def readers(node: ir.Node) -> list[ir.Node]:
        return [each for each in node.successors() if rowwise.sources_of(facts, each)]

    # A constant table is an embedding.
    gathers = (n for n in editor.nodes("Gather", "GatherND") if not facts[n.inputs[0]].foldable)
    starts = (node for node in gathers if rowwise.gathers_rows(facts, node))
    reached = set(graphs.reachable(starts, readers))

    def match(editor: Editor, node: ir.Node) -> Finding | None:
        return _match_move(editor, node) if node in reached else None

    if reached:
        yield from each(match=match, backwards=True)(editor)


def _match_batch_norm(editor: Editor, norm: ir.Node) -> Finding | None:
    """It would stand between a product and the sum of its parts, as a pass of its own."""
    facts, source = editor.facts, operands(norm)[0]
    product = as_product(facts, source.producer())
    if product is None or facts[source].rank != 2 or not rowwise.sources_of(facts, norm):
        return None
    is_alone = len(source.uses()) == 1 and not source.is_graph_output()
    settings = [facts[value] for value in (product.matrix, *operands(norm)[1:])]
    are_constant = all(fact.foldable and fact.dtype == ir.DataType.FLOAT for fact in settings)
    is_of_graph = editor.sizes.is_of_graph(rowwise.length_of(facts[source]))
    if not (is_alone and are_constant and is_of_graph):
        return None
    if not (editor.options.fast_math or conditioning.rounds_anyway(facts, product)):
        return None

    def rewrite() -> None:
        matrix, bias = weights.absorb_batch_norm(
            editor, norm, product.matrix, product.is_transposed, product.bias
        )
        result = weights.multiply(editor, norm, product.rows, matrix, product.is_transposed, bias)
        inherit(graphs.producer_of(result), product.node)
        editor.replace(norm.outputs, [result])

    return Finding(norm, "folded into the product before it", rewrite)


batch_norms = each("BatchNormalization", match=_match_batch_norm)
