"""Large bf16 weights are stored as the CPU's kernels read them, so that no run has to pack them.

    MatMul(x, w[K,N])   ->   MatMul(x, Reshape(Transpose(w[N/16,K/2,16,2]), [K,N]))

`dense` then takes in the two new nodes, which remain only in its definition.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld.rewriter import strips
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.indexing import is_matrix_transpose
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.lowering.products import is_product
from ortweld.rewriter.rules.rule import Finding, each

# Smaller weights stay in the cache, and narrower ones make too few tasks for the threads.
_LEAST_WEIGHTS, _LEAST_WIDTH = 1 << 16, 128


def search(editor: Editor) -> Iterator[Finding]:
    is_wanted = editor.options.runs("dense") and not editor.target.has_bf16_kernels
    if not is_wanted or ir.DataType.BFLOAT16 in editor.imitated:
        return iter(())
    scopes = graphs.all_graphs(editor.model.graph)
    tensors = (value.const_value for graph in scopes for value in graph.initializers.values())
    match = partial(_match, Counter(map(_place_of, tensors)))
    return each("MatMul", "Gemm", match=match)(editor)


def _place_of(tensor: ir.TensorProtocol | None) -> Hashable:
    """Tied weights may be two tensors with the same bytes in a file."""
    if isinstance(tensor, ir.ExternalTensor):
        return str(tensor.location), tensor.offset
    return id(tensor)


def _match(places: Counter[Hashable], editor: Editor, node: ir.Node) -> Finding | None:
    facts, weights = editor.facts, graphs.operands(node)[1]
    if facts[weights].dtype != ir.DataType.BFLOAT16 or not is_product(facts, node):
        return None
    is_transposed = bool(graphs.attribute(node, "transB"))
    swap = graphs.made_by(weights, "Transpose")
    if swap and is_matrix_transpose(facts, swap) and _has_one_use(weights):
        weights, is_transposed = graphs.operands(swap)[0], not is_transposed
    tensor = facts[weights].constant
    # Any other reader would need a second copy.
    if tensor is None or not weights.is_initializer() or not _has_one_use(weights):
        return None
    depth, width = tensor.shape.numpy()[:: -1 if is_transposed else 1]
    is_large = depth * width >= _LEAST_WEIGHTS and width >= _LEAST_WIDTH
    if not is_large or depth % strips.UNIT or width % strips.UNIT or places[_place_of(tensor)] > 1:
        return None
    require_weldable(editor, node)

    def rewrite() -> None:
        stored = _laid_out(tensor, strips.shape_for(depth, width), is_transposed)
        weights.const_value, weights.shape = stored, ir.Shape(stored.shape.numpy())
        facts[weights] = Fact.of_tensor(stored)
        is_read_transposed = graphs.attribute(node, "transB")
        order = strips.TO_TRANSPOSED if is_read_transposed else strips.TO_MATRIX
        shape = [width, depth] if is_read_transposed else [depth, width]
        ordered = editor.add(node, "Transpose", weights, perm=order)
        editor.set_input(node, 1, editor.add(node, "Reshape", ordered, shape))

    return Finding(node, "its weights are stored as the kernel reads them", rewrite)


def _has_one_use(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def _laid_out(
    tensor: ir.TensorProtocol, sizes: tuple[int, ...], is_transposed: bool
) -> ir.TensorProtocol:
    """No weight is read until the model is written."""
    shape, name = ir.Shape(sizes), tensor.name or ""
    if isinstance(tensor, ir.ExternalTensor):
        location = strips.marked(str(tensor.location), is_transposed)
        return ir.ExternalTensor(
            location, tensor.offset, tensor.length, tensor.dtype, shape=shape, name=name,
            doc_string=tensor.doc_string, metadata_props=dict(tensor.metadata_props),
        )  # fmt: skip

    def read() -> ir.TensorProtocol:
        bits = strips.laid_out(tensor.numpy().view(np.uint16), is_transposed)
        return ir.Tensor(bits.view(tensor.dtype.numpy()), tensor.dtype)

    return ir.LazyTensor(
        read, tensor.dtype, shape, name=name,
        doc_string=tensor.doc_string, metadata_props=dict(tensor.metadata_props),
    )  # fmt: skip
