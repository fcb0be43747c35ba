"""When each workaround runs: after the other rules, but for these.

`reciprocal_product` comes first, since it is worth a rewrite by itself: the model does not load.
Those that must see a definition's surroundings run as it is made, and `fixed_reshape_size` and
`is_folded_wrongly` keep rules from making what ONNX Runtime would mishandle.
"""

from collections.abc import Iterable

from ortweld.rewriter.analysis.graphs import made_by
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.options import RULES
from ortweld.rewriter.ort_bugs import (
    declarations,
    empty_softmax,
    functions,
    fusions,
    host_reads,
    inferred_sizes,
)
from ortweld.rewriter.ort_bugs.optimizer import CROSSED_OPS, copy_operand
from ortweld.rewriter.rules.rule import Analysis, Matcher, Rule, each


def _guard(match: Matcher, *op_types: str) -> Rule:
    return Rule("guard", each(*op_types, match=match), is_finishing=True)


BEFORE_ANY_CHANGE = Analysis("guard", empty_softmax.find_pairs, serves=RULES)
FIRST = Rule("guard", each("Mul", match=fusions.reciprocal_product), serves=RULES)
_AFTER_CUSTOM_NODES = (
    _guard(fusions.quantized_result, "QuantizeLinear"),
    _guard(fusions.clip_after_relu, "Clip"),
)
# These run before branches become a DeviceIf's models, into which no rule can see.
BEFORE_NESTING = (
    _guard(fusions.float16_product, "MatMul"),
    *_AFTER_CUSTOM_NODES,
    _guard(fusions.dequantized_view, *CROSSED_OPS),
    _guard(fusions.captured_dequantized_view, *CROSSED_OPS),
    _guard(inferred_sizes.overcounted_pool, "MaxPool", "AveragePool", "LpPool"),
    _guard(fusions.captured_cast, "Cast"),
    _guard(fusions.empty_expand, "Expand"),
    _guard(empty_softmax.new_biased_softmax, "Softmax"),
    _guard(inferred_sizes.einsum_of_ones, "Einsum"),
    _guard(declarations.merged_view, *declarations.RESHAPING_OPS),
)
AFTER_NESTING = (
    *_AFTER_CUSTOM_NODES,
    _guard(functions.folded_if, "If"),
    _guard(host_reads.early_host_read),
)


def guard_silently(editor: Editor) -> None:
    """These concern names, declarations and the outputs' copies, and are not reported."""
    functions.equal_inlined_names(editor)
    declarations.stale_shapes(editor, editor.model.graph)
    for node in editor.nodes("Einsum"):
        inferred_sizes.einsum_of_named_sizes(editor, node)
    for output in editor.model.graph.outputs:
        copy = made_by(output, "Identity")
        if copy and fusions.copied_gemm_factor(editor, copy):
            copy_operand(editor, copy, op_type="Concat")


def guard_definition(editor: Editor, captured: Iterable[int]) -> None:
    """The editor's graph is a definition, and a subgraph reads the outputs that are `captured`."""
    found = [fusions.clip_after_relu(editor, n, in_definition=True) for n in editor.nodes("Clip")]
    found += [host_reads.early_host_read(editor, node) for node in editor.nodes()]
    for position in captured:
        if cast := made_by(editor.model.graph.outputs[position], "Cast"):
            found.append(fusions.captured_cast(editor, cast, is_known_captured=True))
    for finding in found:
        if finding and finding.rewrite:
            finding.rewrite()
