"""A sum over a few stacked copies of a graph's rows becomes additions. All stays standard ONNX.

    ReduceMean(x[2,N,C], axes=[0])   ->   (x[0] + x[1]) / 2

On CUDA, stock reduces a first axis at a tenth of the speed of memory.
"""

from functools import partial, reduce

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, rowwise
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.graphs import attribute, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.narrow_types import WIDE_FLOATS
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_OF_SLICE_INPUTS = 10
_MAX_STACKED = 4
# On fewer elements, the further launches take longer than the reduction.
_LEAST_ELEMENTS = 1 << 20


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    source = operands(node)[0]
    fact = editor.facts[source]
    if not editor.target.is_device or editor.opset < _OPSET_OF_SLICE_INPUTS:
        return None
    if fact.dtype not in WIDE_FLOATS or rowwise.reduced_axes(editor.facts, node) != [0]:
        return None
    count, *others = fact.shape or ()
    if not (isinstance(count, int) and 1 < count <= _MAX_STACKED and others):
        return None
    if fact.foldable or not editor.sizes.is_of_graph(others[0]):
        return None
    size = known_size(dims.product([count, *others]), editor.options.dims)
    if size is not None and size < _LEAST_ELEMENTS:
        return None

    def rewrite() -> None:
        add = partial(editor.add, node)
        total = reduce(
            partial(add, "Add"), (add("Slice", source, [k], [k + 1]) for k in range(count))
        )
        if node.op_type == "ReduceMean":
            total = add("Div", total, editor.scalar(count, fact.dtype))
        if not attribute(node, "keepdims", 1):
            total = editor.add_on_axes(node, "Squeeze", total, [0])
        editor.replace_node(node, total)

    return Finding(node, f"it adds {count} slices", rewrite)


search = each("ReduceSum", "ReduceMean", match=_match)
