"""On CUDA, an Add and the Softmax after it become a BiasSoftmax, which divides by its sizes.

On an empty tensor that ends the process. A model that has such a pair keeps it, since it is faster.
But a rewrite must not make a new one, as by removing the Add's other reader.
"""

import onnx_ir as ir

from ortweld.rewriter.analysis.graphs import is_read_once, made_by, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.ort_bugs import seen_on
from ortweld.rewriter.ort_bugs.optimizer import without_no_ops
from ortweld.rewriter.rules.rule import Finding


def _merged_addition(editor: Editor, softmax: ir.Node) -> ir.Node | None:
    scores = without_no_ops(editor, operands(softmax)[0])
    return made_by(scores, "Add") if is_read_once(scores) else None


def find_pairs(editor: Editor) -> None:
    softmaxes = editor.nodes("Softmax") if editor.target.is_device else ()
    editor.biased_softmaxes = {node for node in softmaxes if _merged_addition(editor, node)}


@seen_on("1.32", "1.32")
def new_biased_softmax(editor: Editor, node: ir.Node) -> Finding | None:
    if not editor.target.is_device or node in editor.biased_softmaxes:
        return None
    addition, shape = _merged_addition(editor, node), editor.facts[node.outputs[0]].shape
    if addition is None or (shape and all(isinstance(size, int) and size for size in shape)):
        return None

    def rewrite() -> None:
        editor.replace_node(addition, editor.add(addition, "Sum", *operands(addition)))

    reason = "a Sum keeps ONNX Runtime from merging an Add into it, which crashes on no elements"
    return Finding(node, reason, rewrite)
