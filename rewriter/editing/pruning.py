"""Removes what edits have left unread."""

from collections.abc import Iterator

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.type_rules import CONTRIB_DOMAIN
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sizes import SizeBuilder

_PURE_DOMAINS = ("", "ai.onnx.ml", CONTRIB_DOMAIN, DOMAIN)


def prune(editor: Editor) -> None:
    """Remove what only the released values needed, if no more is read of them than their shapes."""
    while editor.released:
        value = editor.released.pop()
        node = value.producer()
        if node is None:
            if value.is_initializer() and not (is_read(value) or value.is_graph_input()):
                assert value.graph is not None and value.name is not None
                del value.graph.initializers[value.name]
        elif node.graph is not None and not any(map(_is_read_in_full, node.outputs)):
            if any(map(is_read, node.outputs)):
                _bypass_shape_readers(editor, node)
            elif is_removable(editor, node):
                editor.released += graphs.reads(node)
                _remove(node)


def remove_unread(editor: Editor, graph: ir.Graph) -> None:
    """Remove at once the nodes of a subgraph that its results do not need."""
    needed = set(graphs.nodes_between(graph.outputs, lambda value: value.graph is not graph))
    unread = [node for node in graph if node not in needed]
    editor.released += graphs.outer_reads(unread)
    for node in unread:
        _remove(node)


def is_removable(editor: Editor, node: ir.Node) -> bool:
    """Ops of a domain that is not known may have side effects."""
    return node.domain in _PURE_DOMAINS or node.op_identifier() in editor.model.functions


def is_read(value: ir.Value) -> bool:
    return value.is_graph_output() or any(True for _ in _readers(value))


def _is_read_in_full(value: ir.Value) -> bool:
    return value.is_graph_output() or any(graphs.op_of(n) != "Shape" for n in _readers(value))


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    # `uses()` copies, which would take quadratic time over a value with many readers.
    return (use.node for use in value._uses)


def _bypass_shape_readers(editor: Editor, node: ir.Node) -> None:
    """Have them compute the sizes from other tensors, if all of them can."""
    if not editor.facts.undeclarable.isdisjoint(node.outputs):
        return
    plans = []
    for reader in (reader for value in node.outputs for reader in value.consumers()):
        result = reader.outputs[0]
        contents = editor.facts[result].contents
        sizes = SizeBuilder(editor, reader, avoid=(result, *node.outputs))
        if is_read(result):
            if contents is None or result.is_graph_output() or not sizes.can_build(contents):
                return
            plans.append((result, sizes, contents))
    for result, sizes, contents in plans:
        editor.forward(result, sizes.vector(contents))
    for value in node.outputs:
        for reader in value.consumers():
            _remove(reader)
    editor.released.append(node.outputs[0])


def _remove(node: ir.Node) -> None:
    for body in graphs.subgraphs(node):
        for child in list(body):
            _remove(child)
    for position in range(len(node.inputs)):
        node.replace_input_with(position, None)
    assert node.graph is not None
    node.graph.remove(node)
