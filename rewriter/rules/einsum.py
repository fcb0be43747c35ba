"""An Einsum of small tensors becomes products and sums, which a row kernel can take.

Einsum<"zui,zj->zuij">(a, b)   ->   Mul(a[Z,U,I,1], b[Z,1,1,J])
Einsum<"zui,zi->zu">(a, b)     ->   ReduceSum(Mul(a, b[Z,1,I]))
Einsum<"zup,pk->zuk">(a, w)    ->   MatMul(a, w)

A MatMul with two small matrices for each edge is such an Einsum.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from ortweld import _native
from ortweld.rewriter.analysis import conditioning
from ortweld.rewriter.analysis.contractions import LARGE_PRODUCTS, Contraction, Labels, Step, plan
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import operands
from ortweld.rewriter.analysis.grouped_products import is_grouped_product
from ortweld.rewriter.analysis.rowwise import LONG_RUN, gathers_rows, length_of, row_of
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.narrow_types import FLOATS, wide
from ortweld.rewriter.rules.rule import Finding, each

# Above this many multiplications for a row, a CPU kernel with no other work loses to the BLAS.
_MOST_ALONE = 64


class _Term(NamedTuple):
    value: ir.Value
    labels: Labels


class _Speller:
    def __init__(self, editor: Editor, node: ir.Node, contraction: Contraction) -> None:
        self._editor, self._node, self._contraction = editor, node, contraction

    def rewrite(self) -> None:
        editor, node, contraction = self._editor, self._node, self._contraction
        dtype = editor.facts[node.outputs[0]].dtype
        terms = []
        for value, labels, kept in zip(
            operands(node), contraction.terms, contraction.reduced, strict=True
        ):
            ones = [k for k, label in enumerate(labels) if not label]
            value = self._on_axes("Squeeze", self._cast(value, wide(dtype)), ones)
            terms.append(self._summed(_Term(value, tuple(filter(None, labels))), kept))
        for step in contraction.steps:
            join = self._by_matrix if step.is_matrix else self._by_elements
            terms.append(join(step, terms[step.left], terms[step.right]))
        result = self._cast(self._arranged(terms[-1], contraction.output), dtype)
        if maker := result.producer():
            inherit(maker, node)
        editor.replace(node.outputs, [result])

    def _add(self, op_type: str, *inputs: ir.Value | Sequence[int], **attributes: Any) -> ir.Value:
        return self._editor.add(self._node, op_type, *inputs, **attributes)

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        is_done = self._editor.facts[value].dtype == dtype
        return value if is_done else self._add("Cast", value, to=dtype)

    def _on_axes(self, op_type: str, value: ir.Value, axes: list[int], **named: int) -> ir.Value:
        return self._editor.add_on_axes(self._node, op_type, value, axes, **named)

    def _summed(self, term: _Term, kept: Labels) -> _Term:
        axes = [k for k, label in enumerate(term.labels) if label not in kept]
        return _Term(self._on_axes("ReduceSum", term.value, axes, keepdims=0), kept)

    def _arranged(self, term: _Term, labels: Labels) -> ir.Value:
        """With the size 1 for the labels that it lacks."""
        order, value = [term.labels.index(x) for x in labels if x in term.labels], term.value
        if order != sorted(order):
            value = self._add("Transpose", value, perm=order)
        missing = [k for k, label in enumerate(labels) if label not in term.labels]
        return self._on_axes("Unsqueeze", value, missing)

    def _by_elements(self, step: Step, left: _Term, right: _Term) -> _Term:
        labels = step.labels
        product = self._add("Mul", self._arranged(left, labels), self._arranged(right, labels))
        return self._summed(_Term(product, labels), step.kept)

    def _by_matrix(self, step: Step, left: _Term, right: _Term) -> _Term:
        def sizes(labels: Labels) -> list[int]:
            return [self._contraction.sizes[label] or 0 for label in labels]

        rows, columns = (tuple(x for x in t.labels if x not in step.summed) for t in (left, right))
        a = self._arranged(left, (*rows, *step.summed))
        b = self._arranged(right, (*step.summed, *columns))
        depth, unchanged = math.prod(sizes(step.summed)), [0] * len(rows)
        if len(step.summed) != 1:
            a = self._add("Reshape", a, [*unchanged, depth])
        if len(step.summed) != 1 or len(columns) != 1:
            b = self._add("Reshape", b, [depth, math.prod(sizes(columns))])
        product = self._add("MatMul", a, b)
        if len(columns) != 1:
            product = self._add("Reshape", product, [*unchanged, *sizes(columns)])
        return _Term(product, (*rows, *columns))


def _is_product_per_row(editor: Editor, node: ir.Node) -> bool:
    """Whether a MatMul has two small matrices for each row. It gains only in a row kernel."""
    given = [editor.facts[value] for value in operands(node)]
    if not editor.options.runs("fuse") or given[0].rank != given[1].rank:
        return False
    if editor.options.runs("experts") and is_grouped_product(editor.facts, node):
        return False
    rows = [row_of(fact) or () for fact in given]
    if any(len(row) < 2 for row in rows) or any(fact.foldable for fact in given):
        return False
    if all(editor.sizes.is_of_graph(length_of(fact)) for fact in given):
        return True
    # Stock's CPU kernel calls the BLAS once for each pair, which is most of the time of tiny ones.
    is_tiny = len(rows[0]) == 2 and math.prod(rows[0]) * rows[1][-1] <= _MOST_ALONE
    return is_tiny and given[0].dtype == ir.DataType.FLOAT and not editor.target.is_device


def _may_cancel(editor: Editor, node: ir.Node) -> bool:
    """Whether stock may start by subtracting raw inputs exactly, by a constant like [1, -1]."""
    if editor.options.fast_math or len(node.inputs) <= 2:
        return False
    first_pair = operands(node)[:2]
    if all(conditioning.is_learned(editor.facts, value) for value in first_pair):
        return False
    return not all(conditioning.is_hidden(editor.facts, value) for value in first_pair)


def _require_row_program(
    editor: Editor, node: ir.Node, contraction: Contraction, step: Step
) -> None:
    """Declines unless the fuser is sure to take the step, and to be faster than stock."""
    result, output = editor.facts[node.outputs[0]], contraction.output
    reason = "its plain nodes would be slower, and no kernel can take them"
    require(editor.options.runs("fuse") and row_of(result) is not None, reason)
    require(step.is_by_rows(output[0]), reason)
    require_weldable(editor, node)
    sizes = [contraction.sizes[label] for label in (*step.kept[1:], *step.summed)]
    require(None not in sizes and len(sizes) <= _native.MAX_ROW_RANK, reason)
    size = math.prod(filter(None, sizes))
    is_on_a_graph = _is_on_a_graph(editor, node)
    require(is_on_a_graph or not step.is_large, LARGE_PRODUCTS)
    require(size <= _native.MAX_ROW_SIZE and (step.run < LONG_RUN or is_on_a_graph), reason)
    is_alone = len(contraction.steps) == 1 and not is_on_a_graph
    is_large = bool(step.summed) and size > _MOST_ALONE
    require(editor.target.is_device or not (is_alone and is_large), LARGE_PRODUCTS)


def _is_on_a_graph(editor: Editor, node: ir.Node) -> bool:
    """Whether a kernel would also save the gathers and scatters around it."""
    facts = editor.facts
    if any(gathers_rows(facts, maker) for maker in node.predecessors()):
        return True
    tensors = (facts[value] for value in (*operands(node), *node.outputs))
    return any(fact.shape and editor.sizes.is_of_graph(length_of(fact)) for fact in tensors)


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    result = editor.facts[node.outputs[0]]
    if result.foldable or result.on_host:
        return None
    if node.op_type == "MatMul" and not _is_product_per_row(editor, node):
        return None
    require(result.dtype in FLOATS, "it is not of floats")
    require(
        editor.facts.undeclarable.isdisjoint(node.outputs),
        "without it, ONNX Runtime's shape check would reject a later node",
    )
    contraction = plan(editor.facts, node, _may_cancel(editor, node))
    for step in contraction.steps:
        if not step.pays_alone:
            _require_row_program(editor, node, contraction, step)
    count = len(contraction.steps)
    reason = f"spelled out as {count} product{'s' * (count > 1)} in plain arithmetic"
    return Finding(node, reason, _Speller(editor, node, contraction).rewrite)


search = each("Einsum", "MatMul", match=_match)
