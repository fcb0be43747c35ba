"""The matrix schedule, on programs written here, against the NumPy evaluator."""

import numpy as np
import pytest
from harness import assert_all_same, run_kernels, session
from ir_evaluator import compute_model, evaluate, feed_of, program_of

from ortweld import _native

pytestmark = pytest.mark.kernel


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def expected_of(program, inputs, shapes=()):
    """`shapes` has those of the reshapes and broadcasts, by instruction."""
    return evaluate(program, inputs, [*map(dict(shapes).get, range(len(program.instructions)))])


def check(provider, lines, inputs, shapes=(), sizes=None, tolerance=0.0):
    program = program_of(*lines)
    results = run_kernels(compute_model(program), feed_of(inputs, sizes), provider)
    # The sign of a sum of zeros depends on its order.
    expected = [x + 0 for x in expected_of(program, inputs, shapes)]
    assert_all_same([x + 0 for x in results], expected, tolerance)


@pytest.mark.parametrize("left", [(300,), (0, 300), (2, 9, 300)])
@pytest.mark.parametrize("types", [("f32", "f32"), ("f32", "f16"), ("f16", "f16")])
def test_a_large_transposed_matrix(provider, left, types):
    a, b = ({"f32": np.float32, "f16": np.float16}[name] for name in types)
    lines = [f"input {types[0]}", f"input {types[1]}[200,300]", f"transpose {types[1]} %1 1 0"]
    lines += ["dot f32 %0 %2", "relu f32 %3", "output %4 %3"]
    check(provider, lines, [whole(*left, dtype=a), whole(200, 300, dtype=b)])


def test_views_by_stated_sizes_surround_a_product(provider):
    lines = ["input f32[B,T,8]", "input f32", "transpose f32 %0 1 0 2", "reshape f32[B*T,8] %2"]
    lines += ["slice f32[?,5] %3 1 2 5", "dot f32 %4 %1", "output %5"]
    check(provider, lines, [whole(3, 4, 8), whole(5, 6)], {3: (12, 8)})


def test_outputs_may_repeat_and_be_inputs(provider):
    lines = ["input f32", "dot f32 %0 %0", "output %1 %0" + " %1" * 20]
    check(provider, lines, [whole(4, 4)])


def test_attention_follows_its_lengths():
    lines = ["input f32", "input f32", "transpose f32 %1 0 2 1", "dot f32 %0 %2", "softmax f32 %3"]
    program = program_of(*lines, "dot f32 %4 %1", "output %5")
    runner = session(compute_model(program))
    for length in (1, 2, 70, 3, 0):
        inputs = [whole(2, 3, 5, 8) / 4, whole(3, length, 8) / 4]
        assert_all_same(runner.run(None, feed_of(inputs)), expected_of(program, inputs), 1e-6)


@pytest.mark.parametrize("bounds", ["1 -1", "-99 99", "4 2", "-2 9223372036854775807"])
def test_crops_are_clamped(bounds):
    lines = ["input f32", f"crop f32 %0 {bounds}", "neg f32 %1", "concat f32 %2 %0", "output %3 %1"]
    check("cpu", lines, [whole(2, 3, 7)])


def test_a_convolution_with_its_bias():
    lines = ["input f32", "input f16", "input f32", "conv f32 %0 %1 2 1 1 3 0 2 1 0"]
    lines += ["unsqueeze f32 %2 -1", "unsqueeze f32 %4 1", "add f32 %3 %5", "output %6"]
    inputs = [whole(2, 3, 9, 11), whole(5, 3, 2, 3, dtype=np.float16), whole(5)]
    check("cpu", lines, inputs, {4: (5, 1), 5: (5, 1, 1)})


def test_a_reshape_reads_its_sizes_as_onnx_does(provider):
    lines = ["sizes i64", "input f32", "reshape f32 %1 %0 0", "output %2"]
    check(provider, lines, [whole(2, 3, 4)], {2: (2, 6, 2)}, sizes=[0, -1, 2])


@pytest.mark.parametrize("taken", [False, True])
@pytest.mark.parametrize("width", [4, 6])
def test_the_sides_of_an_if_may_differ_in_shape(provider, taken, width):
    lines = ["input bool", "input f32", "input f32", "dot f32 %1 %2", "neg f32 %3"]
    lines += ["if f32 %0 %4 %1", "if f32 %0 %1 %3", "output %5 %6"]
    check(provider, lines, [np.array([taken]), whole(3, 4), whole(4, width)])


@pytest.mark.parametrize(
    ("lines", "sizes", "message"),
    [
        (["input f32[2,4]", "softmax f32 %1"], [], r"expected the shape \[2,4\]"),
        (["input f32", "softmax f32[N,N] %1"], [], r"expected the shape \[2,2\]"),
        (["input f32", "broadcast f32 %1 %0", "softmax f32 %2"], [-1, 3], "negative"),
        (["input f32", "reshape f32 %1 %0 0"], [-1, -1], "negative"),
        (["input f32", "reshape f32 %1 %0 0"], [6, 1, 0], "has no axis 2"),
    ],
)
def test_a_run_must_fit(lines, sizes, message):
    model = compute_model(program_of("sizes i64", *lines, f"output %{len(lines)}"))
    with pytest.raises(Exception, match=message):
        session(model).run(None, feed_of([whole(2, 3)], sizes))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["softmax f32 %1", "reduce f32 %2 sum 0"], "'softmax' of %2 cannot share"),
        (["dot f32 %1 %1", "if f32 %0 %2 %1", "neg f32 %3"], "must give all the outputs"),
        (["dot f32 %1 %1", "logical_not bool %0", "if f32 %3 %2 %1"], "which is an input"),
        ([f"softmax f32 %{k}" for k in range(1, 258)], "more than 256 steps"),
        (["crop f32 %1 0"], "a start and an end"),
        (["reshape f32 %1 %1 0"], "allowzero needs sizes"),
    ],
)
def test_what_no_schedule_holds_fails_the_load(lines, message):
    def load():
        program = program_of("input bool", "input f32", *lines, f"output %{len(lines) + 1}")
        _native.validate_node("Compute", {"program": str(program)}, [None, 9, 1], [1])

    with pytest.raises(_native.ProgramError, match=message):
        load()


def test_only_a_small_stated_matrix_runs_in_a_row_kernel():
    def kernels(matrix):
        program = program_of("input f32[E,8]", f"input f32{matrix}", "dot f32 %0 %1", "output %2")
        return program.show_kernels([[5, 8], [8, 16]])

    assert "matmul" in kernels("[8,16]")
    with pytest.raises(_native.ProgramError, match="the matrix schedule"):
        kernels("")


@pytest.mark.parametrize("line", ["neg f32 %0", "transpose f32 %0 1 0"])
def test_the_other_schedules_have_few_outputs(line):
    program = program_of("input f32", line, "output" + " %1" * 17)
    with pytest.raises(_native.ProgramError, match="more than 16 outputs"):
        _native.validate_node("Compute", {"program": str(program)}, [None, 1], [1] * 17)


def random_program(seed):
    """Its lines, its inputs, and the shapes of its values. Sizes of 0 and 1 are common."""
    random, lines, inputs, shapes = np.random.default_rng(seed), [], [], []

    def sizes(rank):
        return random.choice([0, 1, 2, 3, 6, 20], rank, p=[0.02, 0.2, 0.28, 0.2, 0.2, 0.1]).tolist()

    def emit(line, shape):
        lines.append(line)
        shapes.append(tuple(shape))
        return len(lines) - 1

    def operand(shape):
        alike = [k for k, other in enumerate(shapes) if other == tuple(shape)]
        if alike and random.random() < 0.6:
            return random.choice(alike)
        inputs.append(np.sign(whole(*shape)))
        return emit("input f32", shape)

    def some_ones(shape):
        return [size if random.random() < 0.6 else 1 for size in shape]

    x = emit(f"crop f32 %{operand(start := sizes(random.integers(2, 5)))} 0 99", start)
    for move in random.integers(7, size=7):
        *leading, last = shape = shapes[x]
        (width,), order = sizes(1), random.permutation(len(shape))
        if move == 0:
            x = emit(f"sub f32 %{x} %{operand(some_ones(shape))}", shape)
        elif move == 1:
            right = operand([*some_ones(leading[:-1])[random.integers(3) :], last, width])
            x = emit(f"dot f32 %{x} %{right}", [*leading, width])
        elif move == 2:
            x = emit(f"transpose f32 %{x} {' '.join(map(str, order))}", np.take(shape, order))
        elif move == 3:
            x = emit(f"reshape f32 %{x} %{operand(other := np.take(shape, order))}", other)
        elif move == 4:
            grown = [width if size == 1 else size for size in shape]
            x = emit(f"broadcast f32 %{x} %{operand(grown)}", grown)
        elif move == 5:
            x = emit(f"crop f32 %{x} -4 5", [*leading, len(range(last)[-4:5])])
        else:
            x = emit(f"concat f32 %{operand([*leading, width])} %{x}", [*leading, width + last])
    return [*lines, f"output %{x} %{random.integers(x)}"], inputs, shapes


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    lines, inputs, shapes = random_program(seed)
    check("cpu", lines, inputs, enumerate(shapes))
