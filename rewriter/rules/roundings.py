"""With `fast_math`, a narrowing that is widened again at once is dropped.

    Cast<float>(Cast<bf16>(x: float))   ->   x

Inside kernels, `Lowering.kept_type` does the same.
"""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis.graphs import made_by, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.rules.rule import Finding, each


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    narrowing = made_by(node.inputs[0], "Cast")
    if narrowing is None or node.outputs[0].is_graph_output():
        return None
    source, result = operands(narrowing)[0], node.outputs[0]
    types = [editor.facts[value].dtype for value in (source, node.inputs[0], result)]
    if types != [DataType.FLOAT, DataType.BFLOAT16, DataType.FLOAT]:
        return None
    return Finding(node, "skips a rounding to bfloat16", partial(editor.forward, result, source))


def search(editor: Editor) -> Iterator[Finding]:
    if editor.options.fast_math:
        yield from each("Cast", match=_match)(editor)
