"""The program parser, and the CUDA source rendered from programs."""

import ctypes
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import parse, session

from ortweld import _native

START = "ortweld 1\n%0 = input f32\n%1 = input bool\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no 'output' line"),
        ("ortweld 2\n", "format version 2"),
        (START + "%3 = neg f32 %0", "line 4: expected '%2 ='"),
        (START + "%2 = neg f32 %2", "%2 is not defined yet"),
        (START + "%2 = neg f32 %-1", "%-1 is not defined yet"),
        (START + "%2 = neg f32", "ends early"),
        (START + "%2 = neg f32 %0 %0", "unexpected '%0'"),
        (START + "%2 = add f32 %0 %1", "%1 is bool, not f32"),
        (START + "%2 = exp bool %1", "exp does not take bool"),
        (START + "%2 = lt f32 %0 %0", "lt gives bool"),
        (START + "%2 = const f32 1;exit()", "bad number"),
        (START + "%2 = const bool 2", "0 or 1"),
        (START + "%2 = const i32 2147483648", "bad number"),
        (START + "%2 = select f32 %1 %0 %0 guess", "unknown strategy"),
        (START + "%2 = reduce bool %1 mean", "cannot reduce"),
        (START + "%2 = \x1b[2J f32", r"unknown instruction '\?\[2J'"),
        (START + "output %0\noutput %0", "last line"),
        (START + "output" + " %0" * 17, "more than 16 outputs"),
        (START + "".join(f"%{k} = neg f32 %0\n" for k in range(2, 600)), "more than 512"),
        (START + " " * 70_000, "the limit is 65536"),
    ],
    ids=lambda value: value[-24:],
)
def test_malformed_programs_are_refused(text, message):
    with pytest.raises(_native.ProgramError, match=message):
        _native.validate_program(text)


@pytest.mark.kernel
def test_load_error_names_the_node(provider):
    model = parse(
        """(float[N] x) => (float[N] y) {
            [gate] y = ai.ortweld.Fused<program = "ortweld 1\n%0 = nope f32">(x) }"""
    )
    with pytest.raises(
        Exception, match="Fused node 'gate': bad program: line 2: unknown instruction"
    ):
        session(model, provider)


def program_with_everything(dtype):
    """Every opcode that takes the type, under each strategy, with every cast and reduction."""
    lines = [f"input {dtype}", "input bool", f"const {dtype} 1"]
    results = []

    def emit(line):
        lines.append(line)
        return f"%{len(lines) - 1}"

    value = "%0"
    for opcode in (opcode for opcode in _native.OPCODES if opcode.accepts(dtype)):
        operands = " ".join([value, "%0", "%2"][: opcode.arity])
        value = emit(f"{opcode.name} {'bool' if opcode.gives_bool else dtype} {operands}")
        value = emit(f"cast {dtype} {value}")
    for other in _native.PROGRAM_TYPES.values():
        results.append(emit(f"cast {other} %0 saturate"))
    for strategy in ("branch", "predicate", "compact", "vote", "compact"):
        value = emit(f"select {dtype} %1 {value} %0 {strategy}")
    for fold in ("max", "sum") if dtype != "bool" else ("min",):
        total = emit(f"reduce {dtype} %0 {fold}")
        value = emit(f"if {dtype} {emit(f'eq bool {total} %2')} {value} %0")
    body = (f"%{k} = {line}" for k, line in enumerate(lines))
    return "\n".join(["ortweld 1", *body, f"output {value} {' '.join(results)}"])


@pytest.mark.parametrize(
    ("dtype", "architecture"), [("f32", 90), ("f64", 75), ("i64", 120), ("bool", 80)]
)
def test_rendered_source_compiles_with_nvrtc(dtype, architecture):
    spec = find_spec("nvidia")
    found = [
        p
        for root in (spec.submodule_search_locations if spec else ())
        for p in Path(root).glob("*/lib/libnvrtc.so.13")
    ]
    if not found:
        pytest.skip("nvidia-cuda-nvrtc is not installed")
    ctypes.CDLL(str(next(found[0].parent.glob("libnvrtc-builtins.so.*"))))
    nvrtc, program = ctypes.CDLL(str(found[0])), ctypes.c_void_p()
    source = _native.render_cuda(program_with_everything(dtype)).encode()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"fused.cu", 0, None, None) == 0
    options = [
        f"-I{Path(__file__).parents[1] / 'csrc'}",
        f"-arch=sm_{architecture}",
        "--std=c++20",
        "-default-device",
    ]
    status = nvrtc.nvrtcCompileProgram(program, 4, (ctypes.c_char_p * 4)(*map(str.encode, options)))
    size = ctypes.c_size_t()
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, log.value.decode()
