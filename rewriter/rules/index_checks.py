"""On a device each index check is a wait, and one node's is enough to fail the run.

    Compute(x, src, dst, plan); Compute(y, src, dst, plan)   ->   the second gets check = 0

This runs once no node can move, so the node that checks runs whenever the others do.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from ortweld.customops.schemas import COMPUTE_OPS, DOMAIN
from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.graphs import attribute
from ortweld.rewriter.analysis.index_uses import Index, index_uses
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.rules.rule import Finding


class Check(NamedTuple):
    """Whenever the graph runs, it fails unless the index lies within this many rows."""

    graph: object
    indices: Index | None
    rows: dims.Dim


def checking_nodes(editor: Editor) -> Iterator[ir.Node]:
    return (n for n in editor.nodes(*COMPUTE_OPS, domain=DOMAIN) if attribute(n, "check", 1) != 0)


def checks_of(editor: Editor, node: ir.Node) -> set[Check]:
    return {Check(node.graph, use.index, use.rows) for use in index_uses(editor.facts, node)}


def search(editor: Editor) -> Iterator[Finding]:
    made: set[Check] = set()
    for node in checking_nodes(editor) if editor.target.is_device else ():
        checks = checks_of(editor, node)
        # A Group does not count, since it checks nothing in a run in which a plan would not pay.
        if checks and checks <= made:
            rewrite = partial(node.attributes.add, ir.AttrInt64("check", 0))
            yield Finding(node, "an earlier node checks its indices", rewrite)
        made |= {check for check in checks if check.indices}
