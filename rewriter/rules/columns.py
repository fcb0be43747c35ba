"""The exporters' spellings of `x[:, index] = columns` become one scatter along axis 1.

    Transpose(ScatterND(Transpose(x), index[P,1], rows))              the dynamo exporter's
    ScatterND(x, Concat(Expand(range[C,1]), Expand(index[P])), columns)   the legacy exporter's
        ->   ScatterElements<axis=1>(x, Expand(index[1,P]), columns)

The scatter rule then reads its index unexpanded.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, operands
from ortweld.rewriter.analysis.row_scatters import REDUCIBLE_TYPES
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.rules.rule import Finding, each


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    result = editor.facts[node.outputs[0]]
    if attribute(node, "reduction", "none") != "none" or result.foldable or result.on_host:
        return None
    if result.rank != 2 or result.dtype not in REDUCIBLE_TYPES or 0 in (result.shape or ()):
        return None
    rewrite = _between_transposes(editor, node) or _by_pairs(editor, node)
    if rewrite is None:
        return None
    require_weldable(editor, node)
    return Finding(node, "scatters whole columns", rewrite)


def _between_transposes(editor: Editor, node: ir.Node) -> Callable[[], None] | None:
    facts, (data, index, rows), result = editor.facts, operands(node), node.outputs[0]
    readers, before = result.consumers(), data.producer()
    if result.is_graph_output() or len(readers) != 1 or readers[0].graph is not node.graph:
        return None
    if not indexing.is_matrix_transpose(facts, readers[0]) or facts[rows].rank != 2:
        return None
    fill = indexing.fill_value(facts, data)
    is_transposed = before is not None and indexing.is_matrix_transpose(facts, before)
    if (facts[index].shape or ())[1:] != (1,) or (fill is None and not is_transposed):
        return None

    def rewrite() -> None:
        add = partial(editor.add, readers[0])
        if fill is None:
            start = operands(before)[0] if before else data
        else:
            sizes = facts[data].shape or ()
            numbers = [size for size in sizes if isinstance(size, int)]
            shape = (
                numbers[::-1] if len(numbers) == 2 else add("Gather", add("Shape", data), [1, 0])
            )
            start = add("Expand", editor.value(fill), shape)
        _scatter_columns(editor, readers[0], start, index, add("Transpose", rows))

    return rewrite


def _by_pairs(editor: Editor, node: ir.Node) -> Callable[[], None] | None:
    facts, (data, pairs, columns) = editor.facts, operands(node)
    concat, space = made_by(pairs, "Concat"), facts[pairs].shape or ()
    if concat is None or len(space) != 3 or attribute(concat, "axis") not in (2, -1):
        return None
    height = (facts[data].shape or ())[0]
    if len(concat.inputs) != 2 or space[::2] != (height, 2) or not isinstance(height, int):
        return None
    first, second = (_source(facts, value, space[:2]) for value in operands(concat))
    if first is None or second is None or (lines := facts[first].constant) is None:
        return None
    is_range = lines.shape == (height, 1) and np.array_equal(lines.numpy()[:, 0], range(height))
    sizes = facts[second].shape
    if not is_range or not indexing.varies_only_along(sizes, 1, 2):
        return None
    if dims.product(sizes or ()) != space[1]:
        return None
    return partial(_scatter_columns, editor, node, data, second, columns)


def _source(facts: Facts, value: ir.Value, space: dims.Shape) -> ir.Value | None:
    """What one coordinate of the pairs is expanded from."""
    expand = made_by(indexing.without_views(value), "Expand")
    fits = expand and facts[expand.outputs[0]].shape == space and facts[value].shape == (*space, 1)
    return operands(expand)[0] if expand and fits else None


def _scatter_columns(
    editor: Editor, last: ir.Node, start: ir.Value, index: ir.Value, columns: ir.Value
) -> None:
    add = partial(editor.add, last)
    height = add("Concat", add("Gather", add("Shape", columns), [0]), [1], axis=0)
    indices = add("Expand", add("Reshape", index, [1, -1]), height)
    result = add("ScatterElements", start, indices, columns, axis=1)
    if made := result.producer():
        inherit(made, last)
    editor.replace(last.outputs, [result])


search = each("ScatterND", match=_match)
