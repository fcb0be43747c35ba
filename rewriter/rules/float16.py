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
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import MOVING_OPS, QUANTIZING_OPS, emulate, is_emulable
from ortweld.rewriter.lowering.chains import is_product
from ortweld.rewriter.rules.rule import Finding

# Smaller weights stay in cache, and their float32 copy does not matter.
_LEAST_WEIGHTS = 256 * 256


def _has_large_weights(editor: Editor, node: ir.Node) -> bool:
    if not is_product(editor.facts, node):
        return False
    weights = editor.facts[node.inputs[1]]
    size = dims.product(weights.shape or ())
    is_large = isinstance(size, int) and size >= _LEAST_WEIGHTS
    return weights.dtype == DataType.FLOAT16 and weights.foldable and is_large


def search(editor: Editor) -> Iterator[Finding]:
    facts = editor.facts
    if not (editor.target.widens_float16 and facts.has_any([DataType.FLOAT16])):
        return
    first = next((n for n in editor.nodes("MatMul", "Gemm") if _has_large_weights(editor, n)), None)
    if first is None:
        return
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
