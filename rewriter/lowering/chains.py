"""Writes matrix products and the elementwise nodes between them as a chain."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir import DataType

from ortweld import _native
from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands
from ortweld.rewriter.analysis.indexing import is_matrix_transpose
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.lowering.elementwise import Lowering
from ortweld.rewriter.lowering.programs import HEADER

_PRODUCT_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)


def is_product(facts: Facts, node: ir.Node) -> bool:
    """Whether it is a MatMul or Gemm that a chain can hold: rows times a matrix."""
    if op_of(node) not in ("MatMul", "Gemm") or attribute(node, "transA"):
        return False
    weights = facts[node.inputs[1]]
    return weights.rank == 2 and weights.dtype == facts[node.outputs[0]].dtype in _PRODUCT_TYPES


def _is_weight(facts: Facts, node: ir.Node, results: Collection[ir.Value]) -> bool:
    """Whether it is a constant, or a Transpose that products can do themselves."""
    result = node.outputs[0]
    if op_of(node) == "Constant":
        return facts[result].dtype in TYPE_NAMES
    only_weights = all(
        position == 1 and is_product(facts, user) for user, position in result.uses()
    )
    return is_matrix_transpose(facts, node) and only_weights and result not in results


@dataclass(frozen=True, eq=False)
class _Step:
    action: str
    sources: Sequence[_Step | ir.Value]
    suffix: str = ""


class ChainBuilder:
    """Collects the inputs and programs of one node, which may carry several chains."""

    def __init__(self, editor: Editor, first_inputs: Sequence[ir.Value] = ()) -> None:
        self._editor = editor
        self.inputs = list(first_inputs)
        self._programs: dict[str, int] = {}
        self._chains: dict[str, tuple[list[_Step], list[_Step]]] = {}
        self._inside: set[ir.Node] = set()
        self._spared: set[ir.Value] = set()
        self._steps: list[_Step] = []
        self._products: dict[ir.Node, _Step] = {}
        self._tensors: dict[ir.Value, _Step] = {}

    def add_chain(self, name: str, nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> None:
        """The nodes are in order. Declines those that a chain cannot hold."""
        facts = self._editor.facts
        for node in nodes:
            require(
                is_product(facts, node)
                or is_elementwise(facts, node)
                or _is_weight(facts, node, results),
                f"a branch holds {node.op_type}: neither elementwise nor rows times a matrix",
            )
        self._inside, self._steps, self._products, self._tensors = set(nodes), [], {}, {}
        for node in nodes:
            if is_product(facts, node):
                self._products[node] = self._product(node)
        outputs: list[_Step] = []
        for result in results:
            step = self._tensor(result)
            if not isinstance(step, _Step) or step in outputs:
                step = self._program(result)
            outputs.append(step)
        # The definition has all of the nodes, also those that no result needs.
        for value in graphs.outer_reads(nodes):
            if facts[value].constant is None and value not in self._spared:
                self._input(value)
        self._chains[name] = (self._steps, outputs)

    def attributes(self) -> dict[str, str]:
        texts = {name: self._text(*chain) for name, chain in self._chains.items()}
        return texts | {f"program{number}": text for text, number in self._programs.items()}

    def _product(self, node: ir.Node) -> _Step:
        facts, (rows, weights) = self._editor.facts, operands(node)[:2]
        transposed = bool(attribute(node, "transB"))
        if (swap := made_by(weights, "Transpose")) and is_matrix_transpose(facts, swap):
            self._spared.add(weights)
            weights, transposed = operands(swap)[0], not transposed
        sources = [self._tensor(rows), self._tensor(weights)]
        action = f"matmul {TYPE_NAMES[facts[weights].dtype]}"
        return self._append(_Step(action, sources, " transpose_b" if transposed else ""))

    def _tensor(self, value: ir.Value) -> _Step | ir.Value:
        """Where the value is in memory: the result of a step, or an input."""
        producer = value.producer()
        if producer not in self._inside or self._editor.facts[value].constant is not None:
            return self._input(value)
        if value not in self._tensors:
            self._tensors[value] = self._program(value, may_be_bare=True)
        return self._tensors[value]

    def _input(self, value: ir.Value) -> ir.Value:
        if value not in self.inputs:
            self.inputs.append(value)
        return value

    def _program(self, value: ir.Value, may_be_bare: bool = False) -> _Step:
        lowering = Lowering(self._editor, self._inside, self._products)
        text, program = lowering.text([value]), lowering.program
        require(not program.excess(), f"a step would have {program.excess()}")
        sources = [
            self._input(key) if isinstance(key, ir.Value) else key
            for key in program.inputs
            if isinstance(key, ir.Value | _Step)
        ]
        is_bare = len(program.instructions) == len(sources) == 1
        if may_be_bare and is_bare and isinstance(sources[0], _Step):
            return sources[0]  # a float32 product as it is
        number = self._programs.setdefault(text, len(self._programs))
        return self._append(_Step(f"program {number}", sources))

    def _append(self, step: _Step) -> _Step:
        most = _native.MAX_CHAIN_STEPS
        require(len(self._steps) < most, f"a branch would have more than {most} steps")
        self._steps.append(step)
        return step

    def _text(self, steps: Sequence[_Step], outputs: Sequence[_Step]) -> str:
        values: list[_Step | ir.Value] = [*self.inputs, *steps]
        names = {value: f"%{number}" for number, value in enumerate(values)}
        lines = [
            " ".join([names[step], "=", step.action, *(names[x] for x in step.sources)])
            + step.suffix
            for step in steps
        ]
        return "\n".join([HEADER, *lines, "output " + " ".join(names[step] for step in outputs)])
