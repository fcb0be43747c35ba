"""What a rule is: a search that gives, for each candidate, a match or a reason."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.editing.editor import Editor


@dataclass(frozen=True)
class Finding:
    """A rewrite that is proven and not yet made or, without `rewrite`, a candidate declined."""

    node: ir.Node
    reason: str
    rewrite: Callable[[], object] | None = None
    figures: dict[str, float] = field(default_factory=dict)
    rule: str | None = None
    """The name to report it under, if not that of the rule that found it."""


Search: TypeAlias = Callable[[Editor], Iterator[Finding]]
"""Changes nothing. Each match is applied before the search goes on."""
Matcher: TypeAlias = Callable[[Editor, ir.Node], Finding | None]
"""Gives None for a node that is no candidate, and raises Declined for one that is left alone."""


@dataclass(frozen=True)
class Rule:
    name: str
    search: Search
    serves: tuple[str, ...] = ()
    """`--only` with one of these names runs it too."""
    summary: str | None = None
    """For a rule that only prepares for others: what it does, reported once with a count."""
    is_finishing: bool = False
    """It runs whenever another rule has changed the model, and only then."""
    standard_ops: bool | None = None
    """If set, it runs only when the option of that name has this value."""


@dataclass(frozen=True)
class Analysis:
    """An entry of the table that leaves the graph alone, and updates what is known of it."""

    name: str
    update: Callable[[Editor], None]
    serves: tuple[str, ...] = ()
    """It runs if one of these rules does, or by default the rule of its name."""


def each(*op_types: str, match: Matcher, backwards: bool = False) -> Search:
    """The search that tries a matcher on the nodes of these types, or on all nodes."""

    def search(editor: Editor) -> Iterator[Finding]:
        for node in editor.nodes(*op_types, backwards=backwards):
            try:
                finding = match(editor, node)
            except Declined as refusal:
                finding = Finding(node, refusal.reason, figures=refusal.figures)
            if finding is not None:
                yield finding

    return search
