"""The cost model: a node takes as long as its arithmetic or its traffic, plus a launch."""

import math
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, op_of, operands, subgraphs
from ortweld.rewriter.targets import Machine

DEFAULT_SIZE = 64
"""What a symbolic dimension is taken to be unless the caller says otherwise."""
_FREE_OPS = VIEW_OPS | {"Shape", "Size", "Constant"}
_ASSUMED_ITERATIONS = 16


def known_size(size: dims.Dim, sizes: Mapping[str, int], default: float = math.nan) -> float | None:
    """Its typical value, given those of names. Without a default, None if one is missing."""

    def of_unknown(unknown: dims.Unknown) -> float:
        if not unknown.parts:
            return sizes.get(unknown.name or "", default)
        parts = [known_size(part, sizes, default) for part in unknown.parts]
        return max((part for part in parts if part is not None), default=default)

    total = sum(c * math.prod(map(of_unknown, monomial)) for monomial, c in dims.terms_of(size))
    return None if math.isnan(total) else max(0, total)


class Costs:
    """Times in microseconds. `sizes` are the caller's typical sizes, by name."""

    def __init__(self, facts: Facts, machine: Machine, sizes: Mapping[str, int]) -> None:
        self.machine = machine
        self._facts = facts
        self._sizes = sizes

    def time(self, nodes: Iterable[ir.Node]) -> float:
        return sum(map(self._node_time, nodes))

    def _node_time(self, node: ir.Node) -> float:
        results = [self._facts[value] for value in node.outputs]
        if op_of(node) in _FREE_OPS or all(fact.foldable or fact.on_host for fact in results):
            return 0
        if bodies := subgraphs(node):
            repeats = 1 / len(bodies) if op_of(node) == "If" else _ASSUMED_ITERATIONS
            return self.machine.branch + repeats * sum(self.time(body) for body in bodies)
        # A gather reads as much as it writes, not its whole table.
        read = node.outputs if op_of(node).startswith("Gather") else operands(node)
        traffic = sum(self.bytes_of(value) for value in (*read, *node.outputs))
        busy = max(self._operations(node) / self.machine.operations, traffic / self.machine.bytes)
        return self.machine.launch + busy

    def _operations(self, node: ir.Node) -> float:
        results = self._count(self._facts[node.outputs[0]].nominal_shape)
        shapes = [self._facts[value].shape for value in operands(node)]
        if op_of(node) in ("MatMul", "Gemm") and shapes[0]:
            return 2 * results * self._size(shapes[0][0 if attribute(node, "transA") else -1])
        if op_of(node) in ("Conv", "ConvTranspose") and shapes[1]:
            return 2 * results * self._count(shapes[1][1:])
        return 10 * results

    def bytes_of(self, value: ir.Value) -> float:
        fact = self._facts[value]
        sized = fact.dtype not in (ir.DataType.UNDEFINED, ir.DataType.STRING)
        return self._count(fact.nominal_shape) * (fact.dtype.itemsize if sized else 4)

    def _count(self, shape: dims.Shape | None) -> float:
        return DEFAULT_SIZE**2 if shape is None else math.prod(map(self._size, shape))

    def _size(self, dim: dims.Dim) -> float:
        return known_size(dim, self._sizes, DEFAULT_SIZE) or 0
