"""Spells out the float32 in which stock computes a float16 model, so that `dense` can keep the
weights narrow without rounding anything between nodes.

    Relu(MatMul(x, w))   ->   Cast<float16>(Relu(MatMul(Cast<float>(x), Cast<float>(w))))
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.tensor_steps import tensor_step
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import MOVING_OPS, QUANTIZING_OPS, emulate, is_emulable
from ortweld.rewriter.lowering.chains import is_product
from ortweld.rewriter.rules.rule import Finding

# Stock packs a float32 copy once, which is faster for as long as it stays in cache. With attention,
# what its Casts and passes over the scores cost outweighs that.
_LEAST_WEIGHTS, _LEAST_WITH_ATTENTION = 2**23, 2**19


def _weight_count(editor: Editor, node: ir.Node) -> int:
    if not is_product(editor.facts, node):
        return 0
    weights = editor.facts[node.inputs[1]]
    size = dims.product(weights.shape or ())
    is_half = weights.dtype == DataType.FLOAT16 and weights.foldable
    return size if is_half and isinstance(size, int) else 0


def search(editor: Editor) -> Iterator[Finding]:
    facts = editor.facts
    if not (editor.target.widens_float16 and facts.has_any([DataType.FLOAT16])):
        return
    products = list(editor.nodes("MatMul", "Gemm"))
    counts = {node: count for node in products if (count := _weight_count(editor, node))}
    total = sum({node.inputs[1]: count for node, count in counts.items()}.values())
    has_attention = bool([*editor.nodes("Softmax")]) and any(
        tensor_step(facts, n) for n in products
    )
    if total < (_LEAST_WITH_ATTENTION if has_attention else _LEAST_WEIGHTS):
        return
    first = next(iter(counts))
    nodes = [
        node
        for node in editor.nodes()
        if any(facts[value].dtype == DataType.FLOAT16 for value in (*node.inputs, *node.outputs))
    ]
    for node in nodes:
        is_untyped = any(value.name and not facts[value].dtype for value in node.outputs)
        is_foreign = node.domain not in ("", DOMAIN) or node.op_type in QUANTIZING_OPS
        if is_foreign or (is_untyped and is_emulable(node)):
            yield Finding(first, f"stock decides where {node.op_type} rounds to float16")
            return
    yield Finding(
        first, "float16 arithmetic is float32, as on stock", partial(_widen, editor, nodes)
    )


def _widen(editor: Editor, nodes: list[ir.Node]) -> None:
    facts = editor.facts
    wide: dict[ir.Value, ir.Value] = {}
    for node in filter(is_emulable, nodes):
        if all(facts[value].foldable for value in node.outputs):
            continue
        halves = [
            value for value in graphs.operands(node) if facts[value].dtype == DataType.FLOAT16
        ]
        # Tables and caches are moved as they are.
        if node.op_type in MOVING_OPS and not all(value in wide for value in halves):
            continue
        twin = emulate(editor, node, {DataType.FLOAT16: DataType.FLOAT})
        editor.widened.add(twin)
        for position, (old, new) in enumerate(zip(node.inputs, twin.inputs, strict=True)):
            if old is not None and old in wide and old.graph is node.graph and new is not old:
                editor.set_input(twin, position, wide[old])
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            if facts[old].dtype == DataType.FLOAT16:
                wide.update((cast.outputs[0], new) for cast in new.consumers())
