"""Matches an exporter's fixed spelling, written as an onnxscript pattern."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import onnx_ir as ir

Bindings: TypeAlias = dict[str, ir.Value]
"""The pattern's parameters, and the values that it names by `_outputs`."""


def matched(spelling: Callable[..., Any], model: ir.Model, node: ir.Node) -> Bindings | None:
    """For a pattern that ends at this node. Call it only for a likely one: the import is slow."""
    found = _compiled(spelling).match(model, node.graph, node, check_nodes_are_removable=False)
    return dict(found.bindings) if found else None


@cache
def _compiled(spelling: Callable[..., Any]) -> Any:
    from onnxscript.rewriter import pattern

    return pattern.Pattern(spelling)
