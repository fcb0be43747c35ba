"""Products that the target lacks in 16 bits read their factors as they are, with no wide copy.

Add(Gelu(Gemm(x, w, bias)), residual)                   ->   Compute(x, w, bias, residual)
Relu(Conv(x, w))                                        ->   CpuCompute(x, w)
MatMul(Softmax(Add(MatMul(q, Transpose(k)), mask)), v)  ->   CpuCompute(q, k, mask, v)
Add(Mul(x, cos), Mul(Concat(Neg(Slice(x)), Slice(x)), sin))   ->   CpuCompute(x, cos, sin)
"""

from collections.abc import Iterator, Sequence
from functools import partial

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import attribute, made_by, operands
from ortweld.rewriter.analysis.support import runs_natively
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import require_weldable, weld_in_place
from ortweld.rewriter.lowering.product_regions import ProductRegions
from ortweld.rewriter.lowering.products import (
    is_product,
    is_tensor_step,
    lower_products,
    narrow_weights,
)
from ortweld.rewriter.ort_bugs.fusions import guard_product
from ortweld.rewriter.rules.float16 import has_large_weights
from ortweld.rewriter.rules.rule import Finding, each

# Below these, what a tile costs to set up outweighs stock's float32 kernel and the Casts.
_LEAST_MULTIPLICATIONS, _FEW_MATRICES, _LEAST_CHANNELS = 4096, 64, 8


def _lacks(editor: Editor, node: ir.Node) -> bool:
    dtype = editor.facts[node.outputs[0]].dtype
    if dtype != DataType.BFLOAT16:
        return False
    return dtype in editor.imitated or not runs_natively(node, dtype, editor.target, editor.opset)


def _takes_tiles(editor: Editor, node: ir.Node, keeps_halves: bool) -> bool:
    """These are for the CPU alone. A model that `keeps_halves` as weights computes in float32."""
    dtype = editor.facts[node.outputs[0]].dtype
    is_narrow = dtype == DataType.BFLOAT16 or (keeps_halves and dtype == DataType.FLOAT)
    return is_narrow and not editor.target.has_bf16_kernels


def _has_narrow_weights(editor: Editor, node: ir.Node, keeps_halves: bool) -> bool:
    """Whether it is a float32 product whose weights would otherwise be widened whole."""
    weights = narrow_weights(editor.facts, node)
    if weights is None or editor.target.has_bf16_kernels or not editor.facts[weights].foldable:
        return False
    return keeps_halves or editor.facts[weights].dtype == DataType.BFLOAT16


def _product(
    regions: ProductRegions, keeps_halves: bool, editor: Editor, node: ir.Node
) -> Finding | None:
    facts = editor.facts
    if _takes_tiles(editor, node, keeps_halves) and is_tensor_step(facts, node):
        return _batched(editor, regions, node)
    if not (_lacks(editor, node) or _has_narrow_weights(editor, node, keeps_halves)):
        return None
    require(is_product(facts, node), "it is not provably a product of matrices")
    reason = "multiplies by 16-bit weights directly"
    return _match(editor, node, "Compute", regions.with_arithmetic(node), reason)


def _batched(editor: Editor, regions: ProductRegions, node: ir.Node) -> Finding:
    left, right = (editor.facts[value].shape or () for value in operands(node))
    size, batch = (
        known_size(dims.product(sizes), editor.options.dims)
        for sizes in ((*left[-2:], right[-1]), max(left[:-2], right[:-2], key=len))
    )
    is_few = batch is not None and batch <= _FEW_MATRICES
    require(is_few or size is None or size >= _LEAST_MULTIPLICATIONS, "its matrices are too small")
    return _match(editor, node, "CpuCompute", regions.attention(node), "multiplies tile by tile")


def _convolution(regions: ProductRegions, editor: Editor, node: ir.Node) -> Finding | None:
    if not _takes_tiles(editor, node, keeps_halves=False):
        return None
    require(
        is_tensor_step(editor.facts, node), "it has groups, automatic padding or an unknown kernel"
    )
    channels = (editor.facts[node.inputs[1]].shape or (0,))[0]
    require(not isinstance(channels, int) or channels >= _LEAST_CHANNELS, "it has few channels")
    reason = "convolves with 16-bit weights directly"
    return _match(editor, node, "CpuCompute", regions.with_arithmetic(node), reason)


def _rotation(
    regions: ProductRegions, keeps_halves: bool, editor: Editor, node: ir.Node
) -> Finding | None:
    if not (_takes_tiles(editor, node, keeps_halves) and is_tensor_step(editor.facts, node)):
        return None
    nodes = regions.rotation(node)
    if nodes[-1] is node or not any(each.op_type == "Slice" for each in nodes):
        return None
    return _match(editor, node, "CpuCompute", nodes, "rotates halves of rows in place")


def _match(
    editor: Editor, start: ir.Node, op_type: str, nodes: Sequence[ir.Node], reason: str
) -> Finding:
    last = nodes[-1]
    require_weldable(editor, last)
    inputs, attributes = lower_products(editor, op_type, nodes, [last.outputs])

    def rewrite() -> None:
        for node in nodes:
            guard_product(editor, node)  # in the definition alone, which gets the Casts
        made = weld_in_place(editor, last, op_type, inputs, last.outputs, attributes)
        if start is not last and start.name:
            made.name, start.name = start.name, made.name

    others = len(nodes) - 1
    joined = f", with {others} more node{'s' * (others > 1)}" if others else ""
    return Finding(start, reason + joined, rewrite)


def search(editor: Editor) -> Iterator[Finding]:
    keeps_halves = has_large_weights(editor)
    if not (keeps_halves or editor.facts.has_any([DataType.BFLOAT16])):
        return
    regions = ProductRegions(editor)
    yield from each("Conv", match=partial(_convolution, regions))(editor)
    yield from each("MatMul", "Gemm", match=partial(_product, regions, keeps_halves))(editor)
    yield from each("Concat", match=partial(_rotation, regions, keeps_halves))(editor)


def _swapped_keys(keeps_halves: bool, editor: Editor, node: ir.Node) -> Finding | None:
    """The dynamo exporter transposes keys between two Reshapes, which read the keys' Shape."""
    swap = made_by(node.inputs[0], "Transpose")
    merge = swap and made_by(swap.inputs[0], "Reshape")
    if not (swap and merge):
        return None
    keys = operands(merge)[0]
    is_half_cache = keeps_halves and editor.facts[keys].dtype == DataType.FLOAT16
    if not (is_half_cache or _takes_tiles(editor, node, keeps_halves)):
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

    return Finding(node, "is one Transpose", rewrite)


def swapped_keys(editor: Editor) -> Iterator[Finding]:
    return each("Reshape", match=partial(_swapped_keys, has_large_weights(editor)))(editor)
