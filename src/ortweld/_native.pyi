"""The tables and the checks that the kernels use. The module is built from csrc/python."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class ProgramError(ValueError):
    """The library refuses a program or a node."""

class Opcode:
    name: str
    arity: int
    gives_bool: bool
    cost: int
    onnx: str
    def accepts(self, type_name: str, /) -> bool: ...

class Input:
    name: str
    on_host: bool

OPCODES: list[Opcode]
SIGNATURES: dict[str, list[Input]]
PROGRAM_TYPES: dict[int, str]
TENSOR_TYPES: frozenset[int]

MAX_INSTRUCTIONS: int
MAX_INPUTS: int
MAX_OUTPUTS: int
MAX_REDUCTIONS: int
MAX_SCATTER_RANK: int
MAX_PROGRAM_RANK: int
MAX_ROW_SIZE: int
MAX_MATRIX_SIZE: int
MAX_ROW_RANK: int
MAX_SELECTED: int
MAX_SELECTION_DEPTH: int
MAX_UNROLLED: int
MAX_NESTED_DEPTH: int
MAX_NESTED_MODELS: int

DOMAIN: str
OPSET_VERSION: int
PROGRAM_VERSION: int
COMPILER: str
CUDA_VERSION: str
CUDA_ARCHITECTURES: str

class Size:
    """A number, a product of named sizes, or unknown if made from None."""

    def __init__(self, number: int | None, /) -> None: ...
    @property
    def number(self) -> int | None: ...
    def __mul__(self, other: Size, /) -> Size: ...

class ScatterMode:
    def __init__(
        self,
        reduction: str,
        broadcasts_index: bool,
        divides: bool,
        counts_index: bool,
        reset: str | None,
    ) -> None: ...
    reduction: str
    divides: bool
    counts_index: bool
    reset: str | None
    has_plan: bool

class Instruction:
    name: str
    dtype: int
    sizes: list[Size]
    operands: list[int]
    axes: list[int]
    numbers: list[int]
    flags: set[str]
    bits: int
    fold: str
    range: tuple[int, int, int]
    """A slice's start, count and step."""
    scatter: ScatterMode

class Program:
    """The tensor IR, which csrc/ir/program.h describes. `str` gives its text."""

    @staticmethod
    def parse(text: str | bytes, /) -> Program: ...
    instructions: list[Instruction]
    outputs: list[int]
    def is_compiled_for_each_size(self) -> bool: ...
    def with_plan(self, scatters: Sequence[int], /) -> Program: ...
    def specialized(self, shapes: Sequence[Sequence[int]], /) -> Program: ...
    def show_kernels(self, shapes: Sequence[Sequence[int]], fuses: bool = True) -> str: ...

class Builder:
    """Verifies each instruction, and gives its number. Types are ONNX's numbers."""

    def __len__(self) -> int: ...
    def dtype(self, value: int, /) -> int: ...
    def size(self, name: str, /) -> Size: ...
    def input(self, dtype: int, sizes: Sequence[Size] | None, /) -> int: ...
    def sizes(self, sizes: Sequence[Size] | None, /) -> int: ...
    def constant(self, dtype: int, number: float, /) -> int: ...
    def integer(self, dtype: int, number: int, /) -> int: ...
    def apply(self, opcode: str, /, *operands: int) -> int: ...
    def cast(self, value: int, dtype: int, saturate: bool = False) -> int: ...
    def select(self, condition: int, a: int, b: int, strategy: str, /) -> int: ...
    def condition(self, condition: int, a: int, b: int, /) -> int: ...
    def reshape(self, value: int, sizes: Sequence[Size], /) -> int: ...
    def reshape_like(self, value: int, other: int, /) -> int: ...
    def claim(self, value: int, leading: Sequence[Size], /) -> int: ...
    def broadcast(self, value: int, sizes: Sequence[Size], /) -> int: ...
    def broadcast_with(self, value: int, other: int, /) -> int: ...
    def transpose(self, value: int, axes: Sequence[int], /) -> int: ...
    def slice(self, value: int, axis: int, start: int, count: int, step: int, /) -> int: ...
    def concat(self, pieces: Sequence[int], axis: int, /) -> int: ...
    def gather(self, table: int, index: int, axis: int = 0) -> int: ...
    def scatter(self, operands: Sequence[int], mode: ScatterMode, axis: int, /) -> int: ...
    def reduce(self, value: int, fold: str, axis: int | None, /) -> int: ...
    def dot(self, rows: int, matrix: int, /) -> int: ...
    def grouped_dot(self, rows: int, matrices: int, groups: int, /) -> int: ...
    def scan(self, extent: int, axis: int, /) -> int: ...
    def state(
        self, scan: int, initial: int, sizes: Sequence[Size] | None, is_condition: bool, /
    ) -> int: ...
    def item(self, scan: int, tensor: int, axis: int, skipped: int, step: int, /) -> int: ...
    def last(self, state: int, following: int, /) -> int: ...
    def stack(self, scan: int, value: int, axis: int, is_reversed: bool, /) -> int: ...
    def emit(self, name: str, operands: Sequence[int], numbers: Sequence[int], /) -> int:
        """A reshape, unsqueeze, crop, concat, softmax or conv, with the numbers of its text."""
    def move(
        self,
        name: str,
        operands: Sequence[int],
        axes: Sequence[int],
        numbers: Sequence[int],
        flags: set[str],
        /,
    ) -> int: ...
    def finish(self, outputs: Sequence[int], /) -> Program: ...

def validate_node(
    op_type: str,
    attributes: dict[str, int | float | str | bytes | None],
    inputs: Sequence[int | None],
    outputs: Sequence[int],
    /,
) -> None:
    """Raises what a load would. Types are ONNX's numbers, and None is an input that is left out."""

def array_at(
    address: int, shape: Sequence[int], dtype: np.dtype[Any], owner: object, /
) -> NDArray[Any]:
    """A dense array over memory that its owner holds. The array keeps the owner alive."""

def render_cuda(program: Program, planned: bool = True) -> list[str]:
    """The source of each kernel, for inputs as the program claims them."""

class PendingCode:
    def wait(self) -> bytes: ...

def compile_cuda(source: str, capability: int, reserve: int = 0) -> PendingCode:
    """Starts on the machine code or the PTX that such a GPU would get."""
