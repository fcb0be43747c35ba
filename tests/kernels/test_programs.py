"""The program parser, and the CUDA source rendered from programs."""

import numpy as np
import pytest
from harness import assert_all_same, assert_same, floats, parse, run_kernels, session, signature
from ir_evaluator import program_of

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
        (START + "%2 = neg f32", "too few operands"),
        (START + "%2 = neg f32 %0 %0", "too many operands"),
        (START + "%2 = add f32 %0 %1", "operand 2 of add is bool, not f32"),
        (START + "%2 = exp bool %1", "exp does not take bool"),
        (START + "%2 = lt f32 %0 %0", "lt gives bool"),
        (START + "%2 = const f32 1;exit()", "bad number"),
        (START + "%2 = const bool 2", "0 or 1"),
        (START + "%2 = const i32 2147483648", "bad number"),
        (START + "%2 = select f32 %1 %0 %0 guess", "unknown strategy"),
        (START + "%2 = reduce bool %1 mean", "cannot reduce"),
        (START + "%2 = \x1b[2J f32", r"unknown instruction '\?\[2J'"),
        (START + "output %0\noutput %0", "last line"),
        (
            START
            + "".join(f"%{k} = neg f32 %{k - 1 - (k == 2)}\n" for k in range(2, 4200))
            + "output %4199",
            "than 4096",
        ),
        (START + " " * 300_000, "the limit is 262144"),
    ],
    ids=lambda value: value[-24:],
)
def test_malformed_programs_are_refused(text, message):
    with pytest.raises(_native.ProgramError, match=message):
        _native.validate_node("Fused", {"program": text}, [1, 9], [1])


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
    return program_of(*lines, f"output {value} {' '.join(results)}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "architecture"), [("f32", 90), ("f64", 75), ("i64", 120), ("bool", 80)]
)
def test_rendered_source_compiles_with_nvrtc(dtype, architecture):
    (source,) = _native.render_cuda(program_with_everything(dtype))
    assert _native.compile_cuda(source, architecture).wait()


ROWS = "ortweld 1\n%0 = index i64 0\n%1 = load f32[4,6] 1 at %0\n"


def validate_rows(text, inputs=(7, 1), outputs=(1,)):
    _native.validate_node("Rows", {"program": text}, [None] * 4 + list(inputs), list(outputs))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no 'store' line"),
        ("%2 = index f32 0", "an index is i32 or i64"),
        ("%2 = index i64 0 part 2 of 2", r"part 2 is not in \[0, 1\]"),
        ("%2 = load f32[0] 1", "must be positive numbers"),
        ("%2 = load f32[4 1", "expected a type such as"),
        ("%2 = load f32[200,200] 1", "more than 16384 elements"),
        ("%2 = load f32[1,1,1,1,1,1,1,1,1] 1", "more than 8 dimensions"),
        ("%2 = load f32 1 at %1", "is not an index"),
        ("%2 = load f32 1 every 0", "the repeat 0"),
        ("%2 = neg i64 %0", "can only follow 'at'"),
        ("%2 = neg f32[24] %1", "more dimensions than the result"),
        ("%2 = load f32[4] 1\n%3 = add f32[4,6] %1 %2", "cannot broadcast"),
        ("%2 = const f32[2] 1", r"is f32\[\], not f32\[2\]"),
        ("%2 = load f32[4] 1 shared\n%3 = view f32[5] %2", "cannot reshape"),
        ("%2 = matrix f32[200,200] 1", "more than 32768 elements"),
        ("%2 = matrix f64[6,2] 1\n%3 = matmul f32[4,2] %1 %2", "a matrix is f32"),
        ("%2 = matrix f32[6,2] 1\n%3 = neg f32[6,2] %2", "only matmul can multiply by"),
        ("%2 = matrix f32[6,6] 1\n%3 = matmul f32[6,6] %2 %2", "only matmul can multiply by"),
        ("%2 = matmul f32[4,6] %1 %1", "is not a matrix"),
        ("%2 = matrix f32[4,2] 1\n%3 = matmul f32[4,2] %1 %2", "cannot multiply"),
        ("%2 = matrix f32[6,2] 1\n%3 = matmul f32[4,3] %1 %2", r"is f32\[4,2\]"),
        ("%2 = matrix f16[6,2] 1\n%3 = matmul f16[4,2] %1 %2", r"is f32\[4,2\], not f16"),
        ("%2 = expand f32[6] %1", "more dimensions than the result"),
        ("%2 = transpose f32[6,6] %1 1 1", "each axis once"),
        ("%2 = slice f32[4,3] %1 1 4", "runs out of"),
        ("%2 = slice f32[4,3] %1 1 1 -1", "runs out of"),
        ("%2 = slice f32[3,3] %1 1 0", r"is f32\[4,3\]"),
        ("%2 = fold f32[4] %1 sum 2", "axis 2 is not in"),
        ("%2 = fold f32[4] %1 sum 0", r"is f32\[6\]"),
        ("%2 = concat f32[8,5] 0 %1 %1", r"is f32\[8,6\]"),
        ("%2 = concat f32[9,6] 0 %1 %1", r"is f32\[8,6\]"),
        ("%2 = reduce f32 %1 sum", "unknown instruction"),
        ("store %1 at %0 none from 1", "cannot scatter f32 with the reduction none"),
        ("store %1 at %0 add from 1 shape 4", "shape 4 is not in"),
        ("store %1 at %0 add from 1 reset add 1", "the reset must be"),
        ("store %1 at %0 add from 0", "is i64, but the program has f32"),
        ("store %1 at %0 add from 2", "reads input 2, but the node has 2"),
        ("store %1\n%2 = neg f32[4,6] %1", "last lines"),
        ("store %1\nstore %1", "1 outputs, but its program has 2 and 2"),
    ],
    ids=lambda value: value[-24:],
)
def test_malformed_row_programs_are_refused(text, message):
    with pytest.raises(_native.ProgramError, match=message):
        validate_rows(ROWS + text)


OVER_A_LIMIT = {
    "more than 64 indices and loads": [
        line for k in range(3, 133, 2) for line in ("input f32[E,8]", f"add f32 %{k - 1} %{k}")
    ],
    "more than 8 segments": [
        line
        for k in range(3, 21, 2)
        for line in (f"scatter f32 %0 %{k - 1} %1 add", f"gather f32 %{k} %1")
    ],
    "more than 1024 instructions follow": [f"neg f32 %{k}" for k in range(2, 1100)],
    "too long for rows this wide": [
        *("input f32[E,16383]", "reduce f32 %3 sum 1", "sub f32 %3 %4"),
        *(f"neg f32 %{k}" for k in range(5, 99)),
        *("input f32[N,16383]", "scatter f32 %100 %99 %1 add divide"),
    ],
}


@pytest.mark.parametrize("message", OVER_A_LIMIT)
def test_a_row_kernel_over_a_limit_is_refused_at_load(message):
    lines = ["input f32[N,8]", "input i64[E]", "gather f32 %0 %1", *OVER_A_LIMIT[message]]
    program = program_of(*lines, f"output %{len(lines) - 1}")
    types = [step.dtype for step in program.instructions if step.name == "input"]
    with pytest.raises(_native.ProgramError, match=message):
        _native.validate_node("Compute", {"program": str(program)}, [None, *types], [1])


def row_program_with_everything(dtype, width):
    return program_of(
        *("input i32[E]", "input i64[E]", f"input {dtype}[N,2,{width}]", f"input f16[P,1,{width}]"),
        *(
            f"gather {dtype} %2 %0",
            f"broadcast f16[P,5,{width}] %3",
            f"reshape f16[?,1,{width}] %5",
        ),
        *(f"cast {dtype} %6", f"gather {dtype} %2 %1", "lt bool %4 %7", f"select {dtype} %9 %4 %8"),
        *(f"reduce {dtype} %10 max 2", f"input {dtype}[N,2,1]", f"scatter {dtype} %12 %11 %1 min"),
        *(f"gather {dtype} %13 %1", f"concat {dtype} %14 %4 2", "reduce bool %9 min 1"),
        *(f"input {dtype}[N,2,{width + 1}]", f"scatter {dtype} %17 %15 %1 add"),
        *(f"input f16[N,1,{width}]", "scatter f16 %19 %6 %0 add divide", "output %18 %16 %20"),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width", "planned", "architecture"),
    [("f32", 30, False, 90), ("i64", 3, False, 75), ("f64", 16, True, 120)],
)
def test_rendered_stages_compile_with_nvrtc(dtype, width, planned, architecture):
    sources = _native.render_cuda(row_program_with_everything(dtype, width), planned)
    assert len(sources) == 3
    for source in sources:
        assert _native.compile_cuda(source, architecture).wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "planned", "architecture"),
    [("f32", True, 90), ("bf16", False, 80), ("f16", False, 75)],
)
def test_rendered_products_compile_with_nvrtc(dtype, planned, architecture):
    program = program_of(
        *(f"input {dtype}[N,20]", "input i64[E]", f"input {dtype}[20,9]", "input f32[9,2]"),
        *("input f32[N,2]", f"gather {dtype} %0 %1", "dot f32 %5 %2", "dot f32 %6 %3"),
        *("scatter f32 %4 %7 %1 add", "output %8"),
    )
    sources = _native.render_cuda(program, planned)
    assert "".join(sources).count("::multiply(") == 2
    for source in sources:
        assert _native.compile_cuda(source, architecture).wait()


@pytest.mark.slow
def test_matrices_that_overflow_shared_memory_are_packed():
    program = program_of(
        *("input f32[E,256]", "input f32[256,128]", "input f32[256,128]"),
        *("dot f32 %0 %1", "dot f32 %0 %2", "add f32 %3 %4", "output %5"),
    )
    (source,) = _native.render_cuda(program, False)
    assert (source.count("::share("), source.count("::pack(")) == (1, 1)
    assert b"pack_matrices" in _native.compile_cuda(source, 89).wait()


def numbered(*lines):
    body = (f"%{k} = {line}" for k, line in enumerate(lines[:-1]))
    return "\n".join(["ortweld 1", *body, lines[-1]])


def fused(program, feed, outputs):
    names = ", ".join(f"y{k}" for k in range(outputs))
    results = ", ".join(f"float[] y{k}" for k in range(outputs))
    node = f'{names} = ai.ortweld.Fused<program = "{program}">({", ".join(feed)})'
    return parse(f"({signature(feed)}) => ({results}) {{ {node} }}")


@pytest.mark.parametrize(
    ("side", "strategy"),
    [("neg f32 %0", "predicate"), ("exp f32 %0", "branch"), ("pow f32 %0 %0", "compact")],
)
def test_cuda_resolves_auto_by_the_cost_of_the_sides(side, strategy):
    def render(word):
        lines = ("input f32", "input bool", side, f"select f32 %1 %2 %0 {word}", "output %3")
        return _native.render_cuda(program_of(*lines))

    assert render("auto") == render(strategy)


@pytest.mark.kernel
def test_costly_work_on_broadcast_operands(provider):
    """Large enough that each device computes the two small values first."""
    program = numbered(
        *("input f32", "input f32", "input f32", "pow f32 %1 %1", "sin f32 %2", "lt bool %4 %2"),
        *("mul f32 %0 %3", "select f32 %5 %6 %0 auto", "output %7"),
    )
    x, row, column = floats(4096, 4096), abs(floats(4096, seed=1)), floats(4096, 1, seed=2)
    feed = {"x": x, "row": row, "column": column}
    (y,) = run_kernels(fused(program, feed, 1), feed, provider)
    assert_same(y[::61], np.where(column > 0, x * row**row, x)[::61], 1e-6)


@pytest.mark.races
@pytest.mark.kernel
def test_outputs_of_two_shapes_share_a_reduction(provider):
    program = numbered(
        *("input f32", "input f32", "reduce f32 %0 max", "mul f32 %0 %2", "sub f32 %1 %2"),
        "output %3 %4 %2",
    )
    x, z = floats(3000), floats(2, 5, seed=1)
    feed = {"x": x, "z": z}
    outputs = run_kernels(fused(program, feed, 3), feed, provider)
    assert_all_same(outputs, [x * x.max(), z - x.max(), x.max()])


def test_an_output_of_another_shape_needs_no_reduction(provider):
    program = numbered("input f32", "neg f32 %0", "reduce f32 %1 max", "neg f32 %2", "output %1 %3")
    feed = {"x": floats(3000)}
    outputs = run_kernels(fused(program, feed, 2), feed, provider)
    assert_all_same(outputs, [-feed["x"], feed["x"].min()])


@pytest.mark.kernel
@pytest.mark.parametrize("width", [256, 1024, 1300])
@pytest.mark.parametrize("order", [("row", "column"), ("column", "row")])
def test_blocks_that_repeat_a_broadcast_operand(provider, width, order):
    program = numbered(*["input f32"] * 3, "mul f32 %0 %1", "sub f32 %3 %2", "output %4")
    operands = {"row": floats(width, seed=1), "column": floats(45, 1, seed=2)}
    feed = {"x": floats(45, width)} | {name: operands[name] for name in order}
    x, first, second = feed.values()
    assert_all_same(run_kernels(fused(program, feed, 1), feed, provider), [x * first - second])


def test_a_wide_copy_beside_a_product_is_a_loop():
    program = program_of(
        *("input f32[E,16]", "input f32[16,16]", "dot f32 %0 %1", "input f32[E,128,48]"),
        *("transpose f32 %3 0 2 1", "output %2 %4"),
    )
    assert sum(source.count("\n") for source in _native.render_cuda(program)) < 300


def source_of_a_chain(width, links):
    lines = [f"input f32[E,{width}]"]
    for k in range(links):
        lines += [
            f"input f32[E,{width}]",
            f"tanh f32 %{3 * k}",
            f"mul f32 %{3 * k + 1} %{3 * k + 2}",
        ]
    last = 3 * links
    lines += [f"reduce f32 %{last} mean 1", f"sub f32 %{last} %{last + 1}", f"output %{last + 2}"]
    (source,) = _native.render_cuda(program_of(*lines))
    return source


def test_a_long_kernels_source_grows_with_the_program_and_not_with_its_rows():
    lines = source_of_a_chain(4096, 15).count("\n")
    assert source_of_a_chain(16384, 15).count("\n") == lines
    assert source_of_a_chain(4096, 30).count("\n") < 2 * lines
    assert "for (" not in source_of_a_chain(256, 15)
