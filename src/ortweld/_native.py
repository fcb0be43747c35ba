"""The tables and the checks that the kernels use, for the rewriter.

They come through the library's C functions in csrc/python, so one build serves every Python.
"""

from __future__ import annotations

import ctypes
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ortweld.errors import SetupError


class ProgramError(ValueError):
    """The library refuses a program or a node."""


@dataclass(frozen=True)
class Opcode:
    name: str
    arity: int
    gives_bool: bool
    cost: int
    onnx: str
    types: frozenset[str]

    def accepts(self, type_name: str, /) -> bool:
        return type_name in self.types


@dataclass(frozen=True)
class Input:
    name: str
    on_host: bool


class _Text(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t))

    def __init__(self, text: str | bytes) -> None:
        data = text.encode() if isinstance(text, str) else text
        super().__init__(data, len(data))


class _Attribute(ctypes.Structure):
    _fields_ = (
        ("name", _Text),
        ("kind", ctypes.c_char),
        ("integer", ctypes.c_int64),
        ("real", ctypes.c_float),
        ("text", _Text),
    )


class _Reply(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char_p), ("status", ctypes.c_int))


def _find_library() -> Path:
    # An editable install has two folders: the sources, and what was built.
    paths = [Path(folder, "libortweld.so") for folder in sys.modules["ortweld"].__path__]
    for path in paths:
        if path.is_file():
            return path
    raise SetupError(f"the custom-op library is missing: {paths[0]}")


LIBRARY = _find_library()
_library = ctypes.CDLL(str(LIBRARY))
_ERRORS = {1: ProgramError, 2: MemoryError, 3: RuntimeError}


def _call(name: str, *arguments: object) -> str:
    function = getattr(_library, f"ortweld_{name}")
    function.restype = _Reply
    reply = function(*arguments)
    text: str = reply.text.decode(errors="replace")
    if reply.status:
        raise _ERRORS[reply.status](text)
    return text


_tables = json.loads(_call("tables"))

SIGNATURES: dict[str, list[Input]] = {
    op: [Input(*each) for each in inputs] for op, inputs in _tables["signatures"].items()
}
OPCODES = [
    Opcode(name, arity, gives_bool, cost, onnx, frozenset(types))
    for name, arity, gives_bool, cost, onnx, types in _tables["opcodes"]
]
PROGRAM_TYPES: dict[int, str] = dict(_tables["program_types"])
TENSOR_TYPES: frozenset[int] = frozenset(_tables["tensor_types"])
DOMAIN: str = _tables["domain"]
OPSET_VERSION: int = _tables["opset_version"]
PROGRAM_VERSION: int = _tables["program_version"]
MAX_INSTRUCTIONS: int = _tables["max_instructions"]
MAX_INPUTS: int = _tables["max_inputs"]
MAX_OUTPUTS: int = _tables["max_outputs"]
MAX_REDUCTIONS: int = _tables["max_reductions"]
MAX_CHAIN_STEPS: int = _tables["max_chain_steps"]
MAX_SCATTER_RANK: int = _tables["max_scatter_rank"]
MAX_PROGRAM_RANK: int = _tables["max_program_rank"]
MAX_ROW_SIZE: int = _tables["max_row_size"]
MAX_MATRIX_SIZE: int = _tables["max_matrix_size"]
MAX_ROW_RANK: int = _tables["max_row_rank"]
MAX_LOADS: int = _tables["max_loads"]
MAX_SEGMENTS: int = _tables["max_segments"]
MAX_SHAPE_INPUTS: int = _tables["max_shape_inputs"]
MAX_NESTED_DEPTH: int = _tables["max_nested_depth"]
MAX_NESTED_MODELS: int = _tables["max_nested_models"]
CUDA_ARCHITECTURES: str = _tables["cuda_architectures"]
CUDA_VERSION: str = _tables["cuda_version"]
COMPILER: str = _tables["compiler"]


def validate_program(text: str | bytes, /) -> None:
    _call("validate_program", _Text(text))


def validate_node(
    op_type: str,
    attributes: Mapping[str, int | float | str | bytes | None],
    inputs: Sequence[int | None],
    outputs: Sequence[int],
    /,
) -> None:
    """Raises what a load would. Types are ONNX's numbers, and None is an input that is left out."""
    described = [_attribute(name, value) for name, value in attributes.items()]
    types = [-1 if each is None else each for each in (*inputs, *outputs)]
    _call(
        "validate_node",
        _Text(op_type),
        (_Attribute * len(described))(*described),
        (ctypes.c_int * len(types))(*types),
        *map(len, (described, inputs, outputs)),
    )


def _attribute(name: str, value: int | float | str | bytes | None) -> _Attribute:
    if isinstance(value, int):
        return _Attribute(_Text(name), b"i", integer=value)
    if isinstance(value, float):
        return _Attribute(_Text(name), b"f", real=value)
    if isinstance(value, str | bytes):
        return _Attribute(_Text(name), b"s", text=_Text(value))
    return _Attribute(_Text(name), b"?")


def render_cuda(text: str, /) -> str:
    return _call("render_cuda", _Text(text))


def render_cuda_rows(text: str, planned: bool, /) -> list[str]:
    """The source of each stage."""
    return _call("render_cuda_rows", _Text(text), int(planned)).split("\f")[:-1]


def compile_cuda(source: str, capability: int, /) -> str:
    """What a GPU would get, up to the first zero byte: all of PTX, or machine code's signature."""
    return _call("compile_cuda", _Text(source), capability)
