"""A bf16 MatMul or Gemm that the target lacks reads its weights as they are, with no wide copy.

Gemm(x, w, bias)   ->   ortweld.Dense(x, w, bias)
"""

from __future__ import annotations

import onnx_ir as ir

from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.support import runs_natively
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import require_weldable, weld_in_place
from ortweld.rewriter.editing.workarounds import guard_product
from ortweld.rewriter.lowering.chains import ChainBuilder, is_product
from ortweld.rewriter.rules.rule import Finding, each


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    dtype = editor.facts[node.outputs[0]].dtype
    if dtype != ir.DataType.BFLOAT16:
        return None
    if runs_natively(node, dtype, editor.target, editor.opset) and dtype not in editor.imitated:
        return None
    require(is_product(editor.facts, node), "it is not provably rows times one matrix")
    require_weldable(editor, node)
    builder = ChainBuilder(editor)
    builder.add_chain("chain", [node], node.outputs)

    def rewrite() -> None:
        guard_product(editor, node)  # in the definition alone, which gets the Casts
        weld_in_place(editor, node, "Dense", builder.inputs, node.outputs, builder.attributes())

    return Finding(node, "multiplies by 16-bit weights directly", rewrite)


search = each("MatMul", "Gemm", match=_match)
