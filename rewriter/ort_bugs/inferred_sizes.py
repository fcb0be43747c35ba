"""Sizes that ONNX Runtime infers wrongly. It plans its buffers by them, and then fails the run.

An Einsum's label gets its size from the first operand that has it, even if that is the 1 which is
broadcast. A pool with `ceil_mode` gets a last window that is never made.
"""

import string
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.contractions import Labels, read
from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.graphs import attribute, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.ort_bugs import seen_on
from ortweld.rewriter.rules.rule import Finding


def _doubtful(
    terms: list[Labels], output: Labels, shapes: list[dims.Shape]
) -> Iterator[tuple[str, dims.Dim]]:
    """The result's labels whose first size may be a 1 that is broadcast, with that size."""
    axes = [pair for both in zip(terms, shapes, strict=True) for pair in zip(*both, strict=True)]
    for label in output:
        first, *others = (size for each, size in axes if each == label)
        if (first == 1 or not isinstance(first, int)) and set(others) - {first, 1}:
            yield label, first


@seen_on("1.20", "1.32")
def einsum_of_ones(editor: Editor, node: ir.Node) -> Finding | None:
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


@seen_on("1.20", "1.32")
def einsum_of_named_sizes(editor: Editor, node: ir.Node) -> None:
    """A declared name overrules an inferred one, though not an inferred number."""
    result = node.outputs[0]
    if not editor.facts[result].dtype or result in editor.model.graph.outputs:
        return
    with suppress(Declined):
        terms, output, shapes = read(editor.facts, node)
        if doubtful := dict(_doubtful(terms, output, shapes)):
            result.type = ir.TensorType(editor.facts[result].dtype)
            result.shape = ir.Shape(
                editor.fresh_name("size") if label in doubtful else None for label in output
            )


@seen_on("1.23", "1.32")
def overcounted_pool(editor: Editor, node: ir.Node) -> Finding | None:
    sizes, kernel = (editor.facts[node.inputs[0]].shape or ())[2:], attribute(node, "kernel_shape")
    if not attribute(node, "ceil_mode") or not kernel or len(sizes) != len(kernel):
        return None
    given, ones = list(attribute(node, "pads", ())), [1] * len(kernel)
    strides, dilations = attribute(node, "strides", ones), attribute(node, "dilations", ones)
    pads = given.copy()
    for axis, (size, k, stride, dilation) in enumerate(
        zip(sizes, kernel, strides, dilations, strict=False)
    ):
        if isinstance(size, int) and stride > 0 and len(pads) == 2 * len(kernel):
            last_start = (size + pads[axis] - 1) // stride * stride - pads[axis]
            reach = max(last_start + dilation * (k - 1) + 1 - size, 0)
            pads[len(kernel) + axis] = min(pads[len(kernel) + axis], reach)
    if pads == given:
        return None
    reason = "it loses padding that no window reaches, by which ONNX Runtime misjudges its size"
    return Finding(node, reason, partial(node.attributes.add, ir.AttrInt64s("pads", pads)))
