"""Keeps ONNX Runtime from misjudging the size of an Einsum that broadcasts.

It infers a label's size from the first operand that has it, even if that is the 1 which is
broadcast. It then gives the result, or what follows from it, a buffer that is too small.
"""

from __future__ import annotations

import string
from collections.abc import Iterator
from contextlib import suppress

import onnx_ir as ir

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.contractions import Labels, read
from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.graphs import operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.rules.rule import Finding, each


def _doubtful(
    terms: list[Labels], output: Labels, shapes: list[dims.Shape]
) -> Iterator[tuple[str, dims.Dim]]:
    """The result's labels whose first size may be a 1 that is broadcast, with that size."""
    axes = [pair for both in zip(terms, shapes, strict=True) for pair in zip(*both, strict=True)]
    for label in output:
        first, *others = (size for each, size in axes if each == label)
        if (first == 1 or not isinstance(first, int)) and set(others) - {first, 1}:
            yield label, first


def _fixed_ones(editor: Editor, node: ir.Node) -> Finding | None:
    try:
        terms, output, shapes = read(editor.facts, node)
    except Declined:
        return None
    dropped = {label for label, size in _doubtful(terms, output, shapes) if size == 1}
    labels = dict.fromkeys(label for term in terms for label in term)
    if not dropped or len(labels) > len(string.ascii_letters):
        return None
    letters = dict(zip(labels, string.ascii_letters, strict=False))

    def rewrite() -> None:
        spelled = []
        for position, (value, term) in enumerate(zip(operands(node), terms, strict=True)):
            axes = [k for k, x in enumerate(term) if x in dropped and shapes[position][k] == 1]
            editor.set_input(node, position, editor.add_on_axes(node, "Squeeze", value, axes))
            spelled.append("".join(letters[x] for k, x in enumerate(term) if k not in axes))
        equation = ",".join(spelled) + "->" + "".join(map(letters.__getitem__, output))
        node.attributes.add(ir.AttrString("equation", equation))

    reason = "its operands lose the axes that it broadcasts, by which ONNX Runtime misjudges it"
    return Finding(node, reason, rewrite)


def name_doubtful_sizes(editor: Editor, node: ir.Node) -> None:
    """A declared name overrules an inferred one, though not an inferred number."""
    result = node.outputs[0]
    with suppress(Declined):
        terms, output, shapes = read(editor.facts, node)
        if doubtful := dict(_doubtful(terms, output, shapes)):
            result.type = ir.TensorType(editor.facts[result].dtype)
            result.shape = ir.Shape(
                editor.fresh_name("size") if label in doubtful else None for label in output
            )


fixed_ones = each("Einsum", match=_fixed_ones)
