"""On a device each index check is a wait, and one node's is enough to fail the run.

    Aggregate(dst, x, src, plan); Aggregate(dst, y, src, plan)   ->   the second gets check = 0

This runs once no node can move, so the node that checks runs whenever the others do.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.graphs import attribute
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import named_input
from ortweld.rewriter.rules.rule import Finding


class Check(NamedTuple):
    """Whenever the graph runs, it fails unless the index lies within this many rows."""

    graph: object
    indices: ir.Value
    rows: dims.Dim


def row_nodes(editor: Editor) -> Iterator[ir.Node]:
    """The custom nodes that scatter by a row index."""
    return editor.nodes("Aggregate", "SegmentSoftmax", domain=DOMAIN)


def rows_of(editor: Editor, node: ir.Node) -> dims.Dim | None:
    """How many rows such a node scatters to."""
    if node.op_type == "Aggregate":
        sizes = editor.facts[node.outputs[0]].shape
    else:
        sizes = editor.facts[named_input(node, "rows")].contents
    return sizes[0] if sizes else None


def checks_of(editor: Editor, node: ir.Node) -> list[Check]:
    if attribute(node, "check", 1) == 0:
        return []
    index, rows = named_input(node, "index"), rows_of(editor, node)
    checks = [] if index is None or rows is None else [Check(node.graph, index, rows)]
    return checks + list(filter(None, [_source_check(editor, node)]))


def _source_check(editor: Editor, node: ir.Node) -> Check | None:
    index = named_input(node, "source_index")
    table = editor.facts[named_input(node, "source")].shape
    return Check(node.graph, index, table[0]) if index is not None and table else None


def search(editor: Editor) -> Iterator[Finding]:
    made: set[Check] = set()
    for node in row_nodes(editor) if editor.target.is_device else ():
        check = _source_check(editor, node)
        if check is None or attribute(node, "check", 1) == 0:
            continue
        # A plan has checked the other index.
        if check in made and named_input(node, "offsets") is not None:
            rewrite = partial(node.attributes.add, ir.AttrInt64("check", 0))
            yield Finding(node, "an earlier node checks its source index", rewrite)
        made.add(check)
