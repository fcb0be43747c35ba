"""Spells out the float32 in which stock computes a float16 model on the CPU.

    Relu(MatMul(x, w))   ->   Cast<float16>(Relu(MatMul(Cast<float>(x), Cast<float>(w))))

Later rules may then cut the graph anywhere, and round nothing that stock does not. `dense` keeps
large weights narrow.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis import dims, graphs, indexing, unrounded
from ortweld.rewriter.analysis.graphs import made_by, op_of, operands
from ortweld.rewriter.analysis.row_scatters import SCATTER_OPS
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import emulate, float_widening
from ortweld.rewriter.fusion.gain import must_fuse
from ortweld.rewriter.lowering.products import is_product, is_tensor_step, narrow_weights
from ortweld.rewriter.rules.rule import Finding

# Stock packs a float32 copy once, which is faster for as long as it stays in cache. With attention,
# what its Casts and passes over the scores cost outweighs that.
_LEAST_WEIGHTS, _LEAST_WITH_ATTENTION = 2**23, 2**19
_TO_FLOAT32 = {DataType.FLOAT16: DataType.FLOAT}


def _applies(editor: Editor) -> bool:
    return editor.target.widens_float16 and editor.facts.has_any([DataType.FLOAT16])


def _islands(editor: Editor) -> Iterator[unrounded.Island]:
    """Each without the unread nodes that widening an earlier one has swept away."""
    if not _applies(editor):
        return
    for graph in list(graphs.all_graphs(editor.model.graph)):
        for island in unrounded.islands(editor.facts, graph):
            if nodes := [node for node in island.nodes if node.graph is not None]:
                yield replace(island, nodes=nodes)


def _left_to_stock(obstacle: ir.Node) -> str:
    return f"ONNX Runtime decides where {obstacle.op_type} rounds to float16"


def lacking_islands(editor: Editor) -> Iterator[Finding]:
    """Stock may be unable to run these as they are, so widening them is a gain by itself."""
    for island in _islands(editor):
        lacking = next((node for node in island.nodes if float_widening(editor, node)), None)
        if lacking and island.obstacle is None:
            reason = "computed in float32: no kernel for float16"
            yield Finding(lacking, reason, partial(_widen, editor, island.nodes))


def islands(editor: Editor) -> Iterator[Finding]:
    for island in _islands(editor):
        if island.obstacle is None:
            rewrite = partial(_widen, editor, island.nodes)
            yield Finding(island.nodes[0], "ONNX Runtime keeps float32 after it", rewrite)


def find_nodes_left_to_stock(editor: Editor) -> None:
    for island in _islands(editor):
        for node in island.nodes:
            # Stock mostly lacks a float16 scatter that reduces, so the model needs ortweld's.
            is_needed = "reduction" in node.attributes or must_fuse(editor, node)
            if island.obstacle is not None and not is_needed:
                editor.left_to_stock[node] = _left_to_stock(island.obstacle)


def _half_weights(editor: Editor, product: ir.Node) -> ir.Value | None:
    """Its matrix if that is a float16 constant, which it may read through a Cast."""
    if not is_product(editor.facts, product):
        return None
    weights = narrow_weights(editor.facts, product) or operands(product)[1]
    is_half = editor.facts[weights].dtype == DataType.FLOAT16
    return weights if is_half and editor.facts[weights].foldable else None


def has_large_weights(editor: Editor) -> bool:
    """Whether the model gains by keeping its matrices in float16, which stock would widen."""
    if not _applies(editor):
        return False
    facts, products = editor.facts, list(editor.nodes("MatMul", "Gemm"))
    matrices = {weights for node in products if (weights := _half_weights(editor, node))}
    sizes = (dims.product(facts[matrix].shape or ()) for matrix in matrices)
    total = sum(size for size in sizes if isinstance(size, int))
    has_softmax = next(editor.nodes("Softmax"), None) is not None
    has_attention = has_softmax and any(is_tensor_step(facts, node) for node in products)
    return total >= (_LEAST_WITH_ATTENTION if has_attention else _LEAST_WEIGHTS)


def large_weights(editor: Editor) -> Iterator[Finding]:
    """Widens the whole model, whose products `dense` then takes."""
    facts = editor.facts
    products = editor.nodes("MatMul", "Gemm") if has_large_weights(editor) else ()
    first = next((n for n in products if _half_weights(editor, n) is n.inputs[1]), None)
    if first is None:
        return
    linked = {node for island in _islands(editor) for node in island.nodes}
    nodes = [node for node in editor.nodes() if node in linked or unrounded.computes(facts, node)]
    if obstacle := next((node for node in nodes if unrounded.is_obstacle(facts, node)), None):
        yield Finding(first, _left_to_stock(obstacle))
        return
    reason = "its float16 arithmetic is float32, as in ONNX Runtime"
    yield Finding(first, reason, partial(_widen, editor, nodes))


def _widen(editor: Editor, nodes: Iterable[ir.Node]) -> None:
    """Replaces the nodes by twins that read one another's float32 results."""
    facts = editor.facts
    wide: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        if op_of(node) in unrounded.CASTS:
            _widen_cast(editor, node, wide)
            continue
        twin = emulate(editor, node, _TO_FLOAT32)
        for position, old in enumerate(node.inputs):
            if old is None or old is twin.inputs[position]:
                continue
            if old in wide and old.graph is node.graph:
                editor.set_input(twin, position, wide[old])
            elif fill := _widened_fill(editor, twin, old):
                editor.set_input(twin, position, fill)
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            if facts[old].dtype == DataType.FLOAT16:
                wide.update((cast.outputs[0], new) for cast in new.consumers())


def _widen_cast(editor: Editor, cast: ir.Node, wide: dict[ir.Value, ir.Value]) -> None:
    source = operands(cast)[0]
    result = cast.outputs[0]
    if source in wide:
        source = wide[source]
        editor.set_input(cast, 0, source)
    else:
        source = editor.cast(cast, source, DataType.FLOAT)
    if editor.facts[result].dtype == DataType.FLOAT16:
        wide[result] = source
    elif editor.facts[result].dtype == DataType.FLOAT:
        editor.forward(result, source)


def _widened_fill(editor: Editor, reader: ir.Node, value: ir.Value) -> ir.Value | None:
    """A number, or a tensor full of one, made in float32. Behind a Cast no rule would know it."""
    tensor = editor.facts[value].constant
    if tensor is not None and tensor.size == 1:
        return editor.constant(tensor.numpy().astype(np.float32))
    if tensor is not None and reader.op_type not in SCATTER_OPS:
        return None  # these are weights
    fill = indexing.fill_value(editor.facts, value)
    if not isinstance(fill, np.ndarray):
        return None
    number = fill.astype(np.float32)
    if maker := made_by(value, "ConstantOfShape"):
        shape = operands(maker)[0]
    else:
        shape = editor.add(reader, "Shape", value)
    filled = editor.add(reader, "Expand", editor.constant(number), shape)
    editor.facts[filled] = replace(editor.facts[value], dtype=DataType.FLOAT, constant=None)
    return filled
