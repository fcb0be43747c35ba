"""Products that the target lacks in 16 bits read their factors as they are, with no wide copy.

Add(Gelu(Gemm(x, w, bias)), residual)                   ->   Compute(x, w, bias, residual)
Relu(Conv(x, w))                                        ->   CpuCompute(x, w)
MatMul(Softmax(Add(MatMul(q, Transpose(k)), mask)), v)  ->   CpuCompute(q, k, mask, v)
Add(Mul(x, cos), Mul(Concat(Neg(Slice(x)), Slice(x)), sin))   ->   CpuCompute(x, cos, sin)

A few float32 rows times a batch of large matrices take the same kernel.
"""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis.graphs import attribute, is_read_once, made_by, operands
from ortweld.rewriter.analysis.indexing import without_views
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.fusion import admission
from ortweld.rewriter.fusion.matrices import PRODUCT_OPS, MatrixSteps, is_streamed, takes_tiles
from ortweld.rewriter.fusion.regions import Fuser, graphs_to_fuse
from ortweld.rewriter.fusion.steps import Schedule
from ortweld.rewriter.rules.float16 import has_large_weights
from ortweld.rewriter.rules.rule import Finding, each


def search(editor: Editor) -> Iterator[Finding]:
    keeps_halves = has_large_weights(editor)
    streams = any(is_streamed(editor, node) for node in editor.nodes("MatMul"))
    if not (keeps_halves or streams or editor.facts.has_any([DataType.BFLOAT16])):
        return
    for graph in graphs_to_fuse(editor):
        matrices = MatrixSteps(editor, keeps_halves)
        admitted = admission.admit(editor, graph, matrices.step)
        yield from admitted.refusals(PRODUCT_OPS, "dense")
        yield from Fuser(editor, graph, admitted.steps, Schedule.MATRIX).findings(matrices.gains)


def _swapped_keys(keeps_halves: bool, editor: Editor, node: ir.Node) -> Finding | None:
    """The dynamo exporter transposes keys between two Reshapes, which read the keys' Shape."""
    swap = made_by(node.inputs[0], "Transpose")
    merge = swap and made_by(swap.inputs[0], "Reshape")
    if not (swap and merge):
        return None
    keys = operands(merge)[0]
    is_half_cache = keeps_halves and editor.facts[keys].dtype == DataType.FLOAT16
    is_repeated = made_by(without_views(keys), "Expand", "Tile") and editor.options.runs("heads")
    if not (is_half_cache or is_repeated or takes_tiles(editor, node, keeps_halves)):
        return None
    match editor.facts[keys].shape:
        case (batch, int(heads), length, int(width)) if heads > 0 and width > 0:
            targets = [editor.facts[each.inputs[-1]].contents for each in (merge, node)]
            is_swap = targets == [(-1, length, width), (batch, heads, width, length)]
        case _:
            return None
    if not is_swap or tuple(attribute(swap, "perm", ())) != (0, 2, 1):
        return None

    def rewrite() -> None:
        swapped = editor.add(node, "Transpose", keys, perm=[0, 1, 3, 2])
        fact = editor.facts[swapped]
        editor.replace(node.outputs, [swapped])
        editor.facts[swapped] = fact

    return Finding(node, "one Transpose replaces the Reshapes of its keys", rewrite)


def swapped_keys(editor: Editor) -> Iterator[Finding]:
    return each("Reshape", match=partial(_swapped_keys, has_large_weights(editor)))(editor)


def _scaled_keys(editor: Editor, node: ir.Node) -> Finding | None:
    """Exporters scale every key, and stock moves that constant to the far fewer scores itself."""
    queries, scaled = operands(node)
    scaling = made_by(scaled, "Mul")
    if scaling is None or not is_streamed(editor, node) or not is_read_once(scaled):
        return None
    keys, scale = operands(scaling)
    if not editor.facts[scale].foldable or editor.facts[scale].shape not in ((), (1,)):
        return None
    require_weldable(editor, node)

    def rewrite() -> None:
        scores = editor.add(node, "MatMul", queries, keys)
        editor.replace_node(node, editor.add(node, "Mul", scores, scale))

    return Finding(node, "it scales its scores, and not all its keys", rewrite)


scaled_keys = each("MatMul", match=_scaled_keys)
