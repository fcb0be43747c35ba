"""Finds the nodes around a product that its program should hold.

Only a region's last node is read from outside, so replacing the region cannot make a cycle.
"""

from collections.abc import Callable

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.graphs import op_of, operands
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.lowering.products import VIEWS, is_tensor_step

# With these, no program can pass its limits.
_MAX_AFTER, _MAX_NODES = 20, 56


class ProductRegions:
    def __init__(self, editor: Editor) -> None:
        self._facts = editor.facts
        self._places = {node: k for k, node in enumerate(graphs.all_nodes(editor.model.graph))}

    def with_arithmetic(self, start: ir.Node) -> list[ir.Node]:
        """The node, and the elementwise ones that follow: a bias, an activation, a residual."""
        return self._after(start, lambda _, node: self._is_arithmetic(node))

    def attention(self, product: ir.Node) -> list[ir.Node]:
        """A product of activations, a softmax and a second product, and all that arranges them."""
        nodes = self._after(product, self._continues_attention)
        factors = [x for n in nodes if n.op_type == "MatMul" for x in operands(n)]
        return self._before(nodes, factors)

    def rotation(self, concat: ir.Node) -> list[ir.Node]:
        nodes = self.with_arithmetic(concat)
        return self._before(nodes, [value for node in nodes for value in operands(node)])

    def _is_arithmetic(self, node: ir.Node) -> bool:
        # ONNX Runtime keeps float32 between float16 nodes, which a region's edge would lose.
        types = {self._facts[value].dtype for value in (*node.inputs, *node.outputs)}
        is_half = ir.DataType.FLOAT16 in types and node.op_type != "Cast"
        return is_elementwise(self._facts, node) and not is_half

    def _continues_attention(self, taken: list[ir.Node], node: ir.Node) -> bool:
        ops, op = [each.op_type for each in taken], op_of(node)
        is_step = is_tensor_step(self._facts, node)
        if op in ("Reshape", "Transpose"):
            return is_step and node.inputs[0] is taken[-1].outputs[0]
        if ops[-1] in ("Reshape", "Transpose"):
            return False
        if op in ("Softmax", "MatMul"):
            dtype = self._facts[node.outputs[0]].dtype
            is_typed = dtype in (ir.DataType.FLOAT, self._facts[taken[0].outputs[0]].dtype)
            is_left = op == "Softmax" or operands(node)[1].producer() not in taken
            return is_step and is_typed and is_left and ops.count("MatMul") == 1
        return self._is_arithmetic(node)

    def _after(
        self, start: ir.Node, takes: Callable[[list[ir.Node], ir.Node], bool]
    ) -> list[ir.Node]:
        """Takes readers in order for as long as it can, and ends where only one value leaves."""
        taken, count = [start], 1
        while len(taken) < _MAX_AFTER and not taken[-1].outputs[0].is_graph_output():
            readers = [n for node in taken for n in node.outputs[0].consumers() if n not in taken]
            if not readers or not all(
                n in self._places and n.graph is start.graph for n in readers
            ):
                break
            reader = min(readers, key=self._places.__getitem__)
            if not takes(taken, reader):
                break
            taken.append(reader)
            if set(readers) == {reader}:
                count = len(taken)
        return taken[:count]

    def _before(self, nodes: list[ir.Node], pending: list[ir.Value]) -> list[ir.Node]:
        """Adds the views and the arithmetic that lead to these values and to nothing else."""
        inside = set(nodes)
        while pending and len(inside) < _MAX_NODES:
            value = pending.pop()
            node, fact = value.producer(), self._facts[value]
            if node is None or node in inside or node.graph is not nodes[0].graph:
                continue
            if fact.foldable or value.is_graph_output() or not inside.issuperset(value.consumers()):
                continue
            if node.op_type in (*VIEWS, "Concat") and is_tensor_step(self._facts, node):
                inside.add(node)
                pending += operands(node) if node.op_type == "Concat" else operands(node)[:1]
            elif self._is_arithmetic(node) and not self._is_broadcast(value):
                inside.add(node)
                pending += operands(node)
        return sorted(inside, key=self._places.__getitem__)

    def _is_broadcast(self, value: ir.Value) -> bool:
        """Work on such a value would be repeated for each element of its reader's result."""

        def long_axes(each: ir.Value) -> int:
            return sum(size != 1 for size in self._facts[each].shape or ())

        readers = (n for n in value.consumers() if is_elementwise(self._facts, n))
        return any(long_axes(value) < long_axes(reader.outputs[0]) for reader in readers)
