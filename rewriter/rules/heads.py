"""Heads that share their keys or values become more rows of one product, so nothing is repeated.

MatMul(q[B,G*R,T,K], Transpose(Reshape(Expand(k[B,G,1,L,K], [B,G,R,L,K]))))
    ->   Reshape(MatMul(Reshape(q, [B,G,R*T,K]), Transpose(k[B,G,L,K])), [B,G*R,T,L])
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, is_read_once, op_of, operands, producer_of
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.fusion.matrices import takes_tiles
from ortweld.rewriter.rules.float16 import has_large_weights
from ortweld.rewriter.rules.gather import require_allowzero
from ortweld.rewriter.rules.rule import Finding, each

_MOST_STEPS = 12
# The new nodes take as long as copying this many elements on the CPU.
_LEAST_ELEMENTS = 1 << 14
# Below this many results for each query, cuBLAS leaves most of a GPU idle over a long depth.
_LEAST_RESULTS, _SHALLOW = 8192, 256


@dataclass(frozen=True)
class _Repeated:
    """A batch of matrices, each of which comes several times in succession."""

    source: ir.Value
    repeats: int
    steps: list[ir.Node]
    """What is done to every matrix alike, the first first."""


def _keeps_matrices_apart(facts: Facts, node: ir.Node) -> bool:
    """Whether it treats all the matrices of its first operand alike, and keeps their order."""
    before, after = (facts[x].shape or () for x in (node.inputs[0], node.outputs[0]))
    if min(len(before), len(after)) < 3:
        return False
    if op_of(node) in VIEW_OPS:
        return before[-2:] == after[-2:]
    if op_of(node) in ("Mul", "Div"):
        scale = facts[node.inputs[1]]
        return scale.is_single and len(scale.nominal_shape or ()) <= 3
    return indexing.swaps_last_axes(facts, node) or op_of(node) == "Cast"


def _as_repeated(facts: Facts, value: ir.Value) -> _Repeated | None:
    steps: list[ir.Node] = []
    while (node := value.producer()) and node.inputs and _keeps_matrices_apart(facts, node):
        if len(steps) == _MOST_STEPS:
            return None
        steps.insert(0, node)
        value = operands(node)[0]
    if op_of(node) not in ("Expand", "Tile"):
        return None
    source = indexing.as_broadcast(facts, value).source
    if not isinstance(source, ir.Value):
        return None
    own, shape = facts[source].shape or (), facts[value].shape or ()
    if not len(own) == len(shape) > 2 or own[-3] != 1:
        return None
    repeats = shape[-3]
    if not isinstance(repeats, int) or repeats < 2 or own != (*shape[:-3], 1, *shape[-2:]):
        return None
    return _Repeated(source, repeats, [step for step in steps if step.op_type not in VIEW_OPS])


def _regrouped(
    editor: Editor, anchor: ir.Node, value: ir.Value, giver: int, taker: int, factor: int
) -> ir.Value:
    """Moves a factor from one axis's size to the next one's, or back."""
    add, fact = partial(editor.add, anchor), editor.facts[value]
    shape = list(fact.shape or ())
    shape[taker] = dims.multiply(shape[taker], factor)
    shape[giver] = dims.divide(shape[giver], factor) or 0
    fixed = [size if isinstance(size, int) else 0 for size in shape]
    if fixed[taker] and fixed[giver]:
        return add("Reshape", value, fixed)
    # In a Concat of sizes, ONNX Runtime would put a -1, which fails for an empty batch.
    up, down = (
        [factor if k == axis else 1 for k in range(-len(shape), 0)] for axis in (taker, giver)
    )
    sizes = add("Div", add("Mul", add("Shape", value), up), down)
    result = add("Reshape", value, sizes, allowzero=1)
    editor.facts[result] = replace(fact.type_and_shape, shape=tuple(shape))
    return result


def _fills_device(editor: Editor, left: dims.Shape, right: dims.Shape) -> bool:
    """cuBLAS spreads the depth of a single row's product over its blocks, and not that of a few."""
    rows, depth, results = (
        known_size(size, editor.options.dims)
        for size in (left[-2], left[-1], dims.product((*right[:-2], right[-1])))
    )
    is_shallow = depth is not None and depth <= _SHALLOW
    is_wide = (results or 0) >= _LEAST_RESULTS
    return not editor.target.is_device or (rows or 0) > 1 or is_shallow or is_wide


def _match(keeps_halves: bool, editor: Editor, node: ir.Node) -> Finding | None:
    facts, (left, right) = editor.facts, operands(node)
    repeated = _as_repeated(facts, right)
    # The matrix schedule reads repeated heads in place as they are.
    if repeated is None or facts[right].foldable or takes_tiles(editor, node, keeps_halves):
        return None
    own, shape = facts[left].shape or (), facts[right].shape or ()
    groups = dims.divide(shape[-3], repeated.repeats)
    fits = len(own) == len(shape) and own[-3] == shape[-3]
    if groups is None or not fits:
        raise Declined("its factors do not provably have the same heads")
    is_alone = all(is_read_once(step.outputs[0]) for step in repeated.steps)
    require(is_alone, "other nodes read its repeated heads too")
    size = dims.product(shape)
    is_large = editor.target.is_device or not isinstance(size, int) or size >= _LEAST_ELEMENTS
    require(is_large, "its repeated heads are too small to gain")
    require(_fills_device(editor, own, shape), "for one query, CUDA is faster with repeated values")
    sizes = SizeBuilder(editor, node, avoid=node.outputs)
    matrix = (facts[repeated.source].shape or ())[-2:]
    unrepeated = (*shape[:-3], groups, *matrix)
    require(sizes.can_build(unrepeated), "its sizes are unknown")
    require_allowzero(editor)

    def rewrite() -> None:
        matrices = indexing.without_views(repeated.source)
        if facts[matrices].shape != unrepeated:
            matrices = editor.add(node, "Reshape", matrices, sizes.vector(unrepeated), allowzero=1)
        last = len(shape) - 1
        for step in repeated.steps:
            attributes: dict[str, Any] = dict(step.attributes)
            if step.op_type == "Transpose":
                attributes = {"perm": [*range(last - 1), last, last - 1]}
            matrices = editor.add(node, step.op_type, matrices, *operands(step)[1:], **attributes)
        rows = _regrouped(editor, node, left, -3, -2, repeated.repeats)
        product = editor.add(node, "MatMul", rows, matrices)
        inherit(producer_of(product), node)
        editor.replace(node.outputs, [_regrouped(editor, node, product, -2, -3, repeated.repeats)])

    return Finding(node, f"reads each head once, and not {repeated.repeats} times", rewrite)


def search(editor: Editor) -> Iterator[Finding]:
    if editor.has("Expand", "Tile"):
        yield from each("MatMul", match=partial(_match, has_large_weights(editor)))(editor)
