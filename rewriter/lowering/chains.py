"""Writes matrix products and the elementwise nodes between them as a chain."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.lowering.programs import HEADER, ProgramBuilder

_PRODUCT_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)


def is_product(facts: Facts, node: ir.Node) -> bool:
    """Whether it is a MatMul or Gemm that a chain can hold: rows times a matrix."""
    if (
        op_of(node) not in ("MatMul", "Gemm")
        or attribute(node, "transA")
        or len(operands(node)) < 2
    ):
        return False
    weights = facts[operands(node)[1]]
    return weights.rank == 2 and weights.dtype == facts[node.outputs[0]].dtype in _PRODUCT_TYPES


def is_matrix_transpose(facts: Facts, node: ir.Node) -> bool:
    swaps = tuple(attribute(node, "perm", (1, 0))) == (1, 0)
    return op_of(node) == "Transpose" and swaps and facts[node.outputs[0]].rank == 2


class ChainBuilder:
    """Collects the inputs and programs of one node, which may carry several chains."""

    def __init__(
        self, editor: Editor, inside: Container[ir.Node], first_inputs: Sequence[ir.Value] = ()
    ) -> None:
        self.editor = editor
        self.inside = inside
        self.inputs = list(first_inputs)
        self._programs: dict[str, int] = {}
        self._chains: dict[str, tuple[list[_Step], list[_Step]]] = {}
        self._steps: list[_Step] = []
        self._known: dict[Hashable, _Step] = {}

    def add_chain(self, name: str, results: Sequence[ir.Value]) -> None:
        """Raises ProgramError if a program in it would be too large."""
        self._steps, self._known = [], {}
        outputs: list[_Step] = []
        for result in results:
            step = self._tensor(result)
            outputs.append(
                step if isinstance(step, _Step) and step not in outputs else self._program(result)
            )
        self._chains[name] = (self._steps, outputs)

    def attributes(self) -> dict[str, str]:
        texts = {name: self._text(*chain) for name, chain in self._chains.items()}
        return texts | {f"program{number}": text for text, number in self._programs.items()}

    def product(self, node: ir.Node) -> _Step:
        if node not in self._known:
            rows, weights = operands(node)[:2]
            transposed = bool(attribute(node, "transB"))
            transpose = made_by(weights, "Transpose")
            if transpose is not None and is_matrix_transpose(self.editor.facts, transpose):
                weights, transposed = operands(transpose)[0], not transposed
            action = f"matmul {TYPE_NAMES[self.editor.facts[weights].dtype]}"
            sources = [self._tensor(rows), self._tensor(weights)]
            self._known[node] = self._append(action, sources, " transpose_b" * transposed)
        return self._known[node]

    def _tensor(self, value: ir.Value) -> _Step | ir.Value:
        """Where the value is in memory: the result of a step, or an input."""
        if value.producer() not in self.inside or self.editor.facts[value].constant is not None:
            return self._input(value)
        if value not in self._known:
            self._known[value] = self._program(value)
        return self._known[value]

    def _input(self, value: ir.Value) -> ir.Value:
        if value not in self.inputs:
            self.inputs.append(value)
        return value

    def _program(self, value: ir.Value) -> _Step:
        builder = _StepBuilder(self)
        text = builder.text([value])
        sources = [
            self._input(key) if isinstance(key, ir.Value) else key
            for key in builder.inputs
            if isinstance(key, ir.Value | _Step)
        ]
        if (
            len(text.splitlines()) == 3
            and sources
            and isinstance(sources[0], _Step)
            and value not in self._known
        ):
            return sources[0]  # a bare float32 product needs no program
        return self._append(
            f"program {self._programs.setdefault(text, len(self._programs))}", sources
        )

    def _append(self, action: str, sources: Sequence[_Step | ir.Value], suffix: str = "") -> _Step:
        self._steps.append(_Step(action, sources, suffix))
        return self._steps[-1]

    def _text(self, steps: Sequence[_Step], outputs: Sequence[_Step]) -> str:
        values: list[_Step | ir.Value] = [*self.inputs, *steps]
        names = {value: f"%{number}" for number, value in enumerate(values)}
        lines = [
            " ".join([names[step], "=", step.action, *(names[x] for x in step.sources)])
            + step.suffix
            for step in steps
        ]
        return "\n".join([HEADER, *lines, "output " + " ".join(names[step] for step in outputs)])


class _Step:
    def __init__(self, action: str, sources: Sequence[_Step | ir.Value], suffix: str) -> None:
        self.action, self.sources, self.suffix = action, sources, suffix


class _StepBuilder(ProgramBuilder):
    """A program that reads products as inputs, and applies a Gemm's scales and bias itself."""

    def __init__(self, chain: ChainBuilder) -> None:
        super().__init__(chain.editor.facts, chain.editor.options, chain.inside)
        self._chain = chain

    def _lower_arithmetic(self, node: ir.Node) -> int:
        if node.op_type not in ("MatMul", "Gemm"):
            return super()._lower_arithmetic(node)
        result = self._scaled(self.input(self._chain.product(node), DataType.FLOAT), node, "alpha")
        for bias in operands(node)[2:]:
            if attribute(node, "beta", 1) != 0:
                result = self.apply("add", result, self._scaled(self.widened(bias), node, "beta"))
        return result

    def _scaled(self, operand: int, node: ir.Node, name: str) -> int:
        scale = attribute(node, name, 1)
        return (
            operand
            if scale == 1
            else self.apply("mul", operand, self.constant(DataType.FLOAT, scale))
        )
