"""What nested models take from around an If or a loop, and whether CUDA can record them."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN
from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.capture import blocker, explained
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.fact import Fact
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.opcodes import has_alike_branches
from ortweld.rewriter.analysis.safety import cannot_fail
from ortweld.rewriter.analysis.type_rules import CONTRIB_DOMAIN
from ortweld.rewriter.targets import Target

_MOST_FLOAT_SETTINGS = 8


def is_setting(fact: Fact) -> bool:
    """A few numbers that ONNX Runtime wants on the host, or has to see in order to merge nodes.

    A nested model holds these, or computes them itself. All else is an input of the node."""
    if fact.on_host or not fact.foldable:
        return fact.on_host
    if fact.is_single or not fact.dtype.is_floating_point():
        return fact.is_single or fact.is_short
    return fact.is_short and (fact.short_length or 0) <= _MOST_FLOAT_SETTINGS


def with_settings(facts: Facts, nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """The nodes, after those from around them that compute their settings."""

    def is_given(value: ir.Value) -> bool:
        return facts[value].constant is not None or not is_setting(facts[value])

    return [*graphs.nodes_between(graphs.outer_reads(nodes), is_given), *nodes]


def foldable_nodes(facts: Facts, nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Those that may run before the If, where ONNX Runtime folds them once for all sessions."""
    left: set[ir.Node | None] = set(nodes)
    found = []
    for node in nodes:
        result, read = facts[node.outputs[0]], graphs.reads(node)
        # The numbers of `state * 0` are known, but only the body has the state.
        reads_state = any(value.graph is node.graph and value.is_graph_input() for value in read)
        if result.foldable and not reads_state and left.isdisjoint(x.producer() for x in read):
            is_filled = graphs.op_of(node) in ("ConstantOfShape", "Expand") and _is_fixed(result)
            if is_filled or cannot_fail(facts, node):
                left.remove(node)
                found.append(node)
    return found


def _is_fixed(fact: Fact) -> bool:
    return fact.shape is not None and all(isinstance(n, int) and n >= 0 for n in fact.shape)


def source_of(result: ir.Value, nodes: Iterable[ir.Node]) -> ir.Value:
    """The value that a branch's result is a copy of."""
    own = set(nodes)
    while (node := graphs.made_by(result, "Identity")) and node in own:
        result = graphs.operands(node)[0]
    return result


def require_alike(facts: Facts, node: ir.Node) -> None:
    """The kernel checks this too, so declarations may vouch for what is not proven."""
    pairs = zip(*(branch.outputs for branch in graphs.branches(node)), strict=True)
    is_declared = all(
        None in (facts[a].shape, facts[b].shape) and a.shape is not None and a.shape == b.shape
        for a, b in pairs
    )
    require(is_declared or has_alike_branches(facts, node), "its branches may differ in shape")


def shapes_follow_inputs(
    facts: Facts, results: Iterable[ir.Value], inputs: Sequence[ir.Value]
) -> bool:
    """Whether the shapes of the inputs alone decide those of the results."""
    given = {size for value in inputs for size in facts[value].shape or ()}

    def is_given(size: dims.Dim) -> bool:
        unknowns = (unknown for monomial, _ in dims.terms_of(size) for unknown in monomial)
        return size in given or all(map(is_decided, unknowns))

    def is_decided(unknown: dims.Unknown) -> bool:
        if dims.Polynomial.of(unknown) in given:
            return True
        return bool(unknown.parts) and all(map(is_given, unknown.parts))

    shapes = (facts[result].nominal_shape for result in results)
    return all(shape is not None and all(map(is_given, shape)) for shape in shapes)


def require_recordable(
    facts: Facts, target: Target, nodes: Sequence[ir.Node], results: Sequence[ir.Value]
) -> None:
    """Declines a side, by naming the node at fault. An If in it is taken to become a DeviceIf."""
    for node in with_settings(facts, nodes):
        if graphs.op_of(node) != "If":
            if reason := _obstacle(facts, target, node):
                raise Declined(f"a CUDA graph cannot hold {explained(node, reason)}")
            continue
        try:
            require(not facts[node.inputs[0]].on_host, "its condition is on the host")
            require_alike(facts, node)
        except Declined as refusal:
            raise Declined(f"a CUDA graph cannot hold {explained(node, refusal.reason)}") from None
        for branch in graphs.branches(node):
            require_recordable(facts, target, list(branch), branch.outputs)
    inside = set(nodes).difference(foldable_nodes(facts, nodes))
    for result in results:
        fact, maker = facts[result], source_of(result, nodes).producer()
        is_on_host = (fact.on_host and fact.constant is None) or (fact.foldable and maker in inside)
        require(not is_on_host, "it gives a result that ONNX Runtime makes on the host")


def _obstacle(facts: Facts, target: Target, node: ir.Node) -> str | None:
    if node.domain not in ("", DOMAIN, CONTRIB_DOMAIN):
        return "it is not one of ONNX Runtime's own ops"
    types = {facts[value].dtype for value in graphs.operands(node)}
    if ir.DataType.UNDEFINED in types:
        return "an operand is no tensor of a known type"
    if ir.DataType.STRING in types:
        return "it reads strings, which the device cannot hold"
    return blocker(node, facts, target)
