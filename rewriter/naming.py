"""Names the nodes that the rewriter made after the user's, since errors and profiles show them."""

import itertools

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs

_OWN_PREFIX = "ortweld_"


class Names:
    """Hands out node names that the model does not have yet."""

    def __init__(self, graph: ir.Graph) -> None:
        self._taken = {node.name for node in graphs.all_nodes(graph)}
        self._serials: dict[str, itertools.count[int]] = {}

    def like(self, wanted: str) -> str:
        name, serials = wanted, self._serials.setdefault(wanted, itertools.count(2))
        while name in self._taken:
            name = f"{wanted}_{next(serials)}"
        self._taken.add(name)
        return name


def name_new_nodes(graph: ir.Graph) -> None:
    """A new node is named for the first of the user's that it serves, as `conv/scatter/Group`."""
    names, nodes = Names(graph), list(graphs.all_nodes(graph))
    positions = {node: k for k, node in enumerate(nodes)}
    served: dict[ir.Node, str] = {}
    for node in reversed(nodes):
        results = [value.name for value in node.outputs if _is_the_users(value.name)]
        if not (node.name or "").startswith(_OWN_PREFIX):
            served[node] = graphs.describe(node)
        elif results:
            # The user's node had no name, or a neighbour has taken it over.
            served[node] = node.name = names.like(results[0] or "")
        elif readers := [reader for reader in node.successors() if reader in served]:
            served[node] = served[min(readers, key=positions.__getitem__)]
            node.name = names.like(f"{served[node]}/{node.op_type}")


def as_reported(node: ir.Node) -> str:
    """The user's name for it. While the rules run, a new node has none yet."""
    reader: ir.Node | None = node
    while reader is not None and (reader.name or "").startswith(_OWN_PREFIX):
        if results := [value.name for value in reader.outputs if _is_the_users(value.name)]:
            return results[0] or ""
        reader = next(iter(reader.successors()), None)
    if reader is None or reader is node:
        return graphs.describe(node)
    return f"{graphs.describe(reader)}/{node.op_type}"


def _is_the_users(name: str | None) -> bool:
    return bool(name) and not (name or "").startswith(_OWN_PREFIX)
