"""QuantizeLinear and DequantizeLinear in plain arithmetic, for a float8 type that has to go.

QuantizeLinear<e4m3>(x, scale)   ->   Cast<e4m3>(Div(x, scale))
"""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import QUANTIZING_OPS
from ortweld.rewriter.editing.quantization import spell_out, stored_type
from ortweld.rewriter.narrow_types import is_float8
from ortweld.rewriter.rules.rule import Finding, each


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    stored = stored_type(editor, node)
    if not (
        is_float8(stored) and stored in editor.imitated and editor.facts[node.outputs[0]].dtype
    ):
        return None
    return Finding(node, "spelled as arithmetic and Casts", partial(spell_out, editor, node))


search = each(*QUANTIZING_OPS, match=_match)
