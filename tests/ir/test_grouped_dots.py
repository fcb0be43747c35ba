"""`dot ... by`, on programs written here, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from harness import CapturedRun, assert_same, floats, indices, run_kernels, session
from ir_evaluator import compute_model, evaluate, feed_of, program_of

from ortweld import _native

pytestmark = pytest.mark.kernel


def whole(*shape):
    """Their products are exact in every type, TF32 too."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def by_groups(rows, matrices, groups):
    result = np.zeros((len(groups), matrices.shape[2]))
    for group in np.unique(groups):
        result[groups == group] = rows[groups == group].astype(np.float64) @ matrices[group]
    return result.astype(np.float32)


def gathering(row_type="f32", matrix_type="f32", is_transposed=False, **attributes):
    """Takes a table of rows, matrices, groups and an index of the rows."""
    lines = ["input f32[N,K]", "input f32[G,?,?]", "input i32[E]", "input i64[E]"]
    lines += [f"cast {row_type} %0", f"gather {row_type} %4 %3", f"cast {matrix_type} %1"]
    lines += [f"transpose {matrix_type} %6 0 2 1", f"dot f32 %5 %{6 + is_transposed} by %2"]
    return compute_model(program_of(*lines, "output %8"), **attributes)


# Rows, groups, depth and columns. The later ones are large enough for CUDA to sort them, and the
# last for its large tiles.
SIZES = [(1, 4, 64, 48), (8, 32, 520, 1100), (3, 500, 5, 3), (700, 5, 33, 7), (900, 3, 1, 1)]
SIZES += [(60, 9, 12, 600), (60, 9, 300, 20)]
SIZES += [(9000, 7, 72, 40), (500, 40, 200, 136), (18000, 3, 40, 264), (6500, 50, 264, 456)]
TYPES = [("f32", "f32"), ("f16", "f16"), ("bf16", "bf16"), ("f32", "f16"), ("f32", "bf16")]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("types", TYPES, ids="-".join)
def test_each_row_meets_its_own_matrix(provider, types, is_transposed):
    model = gathering(*types, is_transposed)
    runners = [session(model, provider)]
    if provider == "cuda":
        runners.append(session(model, provider, use_tf32=1))
    for count, groups, depth, columns in SIZES:
        table, matrices = whole(50, depth), whole(groups, depth, columns)
        # One group is empty, and half of the indices are negative.
        chosen = indices(groups - 1, count, dtype=np.int32) - groups * (np.arange(count) % 2)
        sources = indices(100, count) - 50
        stored = matrices.transpose(0, 2, 1).copy() if is_transposed else matrices
        feed = feed_of([table, stored, chosen.astype(np.int32), sources])
        for runner in runners:
            (result,) = runner.run(None, feed)
            assert_same(result + 0, by_groups(table[sources], matrices, chosen) + 0)


@pytest.mark.parametrize("count", [5, 9000])
@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_the_kernel_rounds_its_own_results(provider, name, dtype, count):
    lines = [f"input {name}", f"input {name}", "input i64", "dot f32 %0 %1 by %2"]
    program = program_of(*lines, f"cast {name} %3", "output %4")
    inputs = [
        (31 * whole(count, 64)).astype(dtype),
        whole(7, 64, 64).astype(dtype),
        indices(7, count),
    ]
    assert program.show_kernels([x.shape for x in inputs]).count("kernel") == 1
    (result,) = run_kernels(compute_model(program), feed_of(inputs), provider)
    expected = by_groups(inputs[0], inputs[1].astype(np.float32), inputs[2]).astype(dtype)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("rows", "groups"),
    [
        ((6, 1, 8), (6, 3)),
        ((6, 3, 8), (6, 1)),
        ((3, 8), (6, 3)),
        ((6, 3, 8), (3,)),
        ((8,), (5,)),
        ((5, 8), ()),
        ((1, 8), (0,)),
        ((0, 8), (1,)),
    ],
)
def test_rows_and_groups_broadcast(provider, rows, groups):
    program = program_of("input f32", "input f32", "input i64", "dot f32 %0 %1 by %2", "output %3")
    inputs = [whole(*rows), whole(4, 8, 5), np.asarray(indices(4, *groups))]
    (result,) = run_kernels(compute_model(program), feed_of(inputs), provider)
    assert_same(result + 0, evaluate(program, inputs, [None] * 4)[0] + 0)


@pytest.mark.parametrize("matrices", [(4, 0, 5), (4, 8, 0)])
def test_empty_matrices(provider, matrices):
    program = program_of("input f32", "input f32", "input i64", "dot f32 %0 %1 by %2", "output %3")
    inputs = [whole(6, matrices[1]), whole(*matrices), indices(4, 6)]
    (result,) = run_kernels(compute_model(program), feed_of(inputs), provider)
    assert_same(result, np.zeros((6, matrices[2]), np.float32))


def test_repeated_rows_and_transposed_matrices_are_not_copied():
    lines = ["input f32[T,8]", "input f32[G,6,8]", "input i64[2*T]", "reshape f32[T,1,8] %0"]
    lines += ["broadcast f32[T,2,8] %3", "reshape f32[2*T,8] %4", "transpose f32 %1 0 2 1"]
    program = program_of(*lines, "dot f32 %5 %6 by %2", "output %7")
    assert str(program).splitlines()[-2].endswith("%5 %6 by %2")
    kernels = program.show_kernels([[5, 8], [4, 6, 8], [10]])
    assert [line for line in kernels.splitlines() if "kernel" in line] == ["grouped kernel for t3"]


@pytest.mark.parametrize("count", [3, 9000])
@pytest.mark.parametrize("bad", [2, 3])
def test_a_bad_index_fails_the_run(provider, count, bad):
    inputs = [whole(7, 64), whole(7, 64, 64), indices(7, count, dtype=np.int32), indices(7, count)]
    runner = session(gathering(), provider)
    inputs[bad][-1] = -8
    with pytest.raises(Exception, match=r"index -8 is out of range \[-7, 6\]"):
        runner.run(None, feed_of(inputs))
    inputs[bad][-1] = 0
    (result,) = runner.run(None, feed_of(inputs))
    assert_same(result + 0, by_groups(inputs[0][inputs[3]], *inputs[1:3]) + 0)


@pytest.mark.parametrize("count", [5, 9000])
def test_a_captured_run_follows_its_groups_and_gives_zeros_for_bad_ones(cuda, count):
    table, matrices, sources = whole(7, 64), whole(7, 64, 64), indices(7, count)
    feed = feed_of([table, matrices, np.zeros(count, np.int32), sources])
    run = CapturedRun(gathering(), feed, [np.zeros((count, 64), np.float32)])
    for _ in range(3):  # the first runs are ordinary ones, which would report a bad group
        run(feed)
    for seed in range(4):
        groups = indices(7, count, seed=seed, dtype=np.int32)
        expected = by_groups(table[sources], matrices, groups)
        groups[seed] = 7
        expected[seed] = 0
        assert_same(run({"x2": groups})[0] + 0, expected + 0)


def test_the_bits_do_not_depend_on_the_threads():
    groups = (indices(40, 900) ** 2 // 200).astype(np.int32)
    feed = feed_of([floats(50, 300), floats(8, 300, 600), groups, indices(50, 900)])
    one, many = (session(gathering(), threads=n).run(None, feed)[0] for n in (1, 3))
    assert_same(one, many)


@pytest.mark.parametrize(
    ("types", "message"),
    [
        (["f32[E,8]", "f32[8,4]", "i64[E]"], "cannot choose among the matrices"),
        (["f32[E,8]", "f32[G,7,4]", "i64[E]"], "cannot multiply"),
        (["f32[3,8]", "f32[G,8,4]", "i64[2]"], "cannot broadcast"),
        (["f32[E,8]", "f32[G,8,4]", "f32[E]"], "an index is i32 or i64"),
    ],
)
def test_malformed_programs_are_refused(types, message):
    with pytest.raises(_native.ProgramError, match=message):
        program_of(*(f"input {each}" for each in types), "dot f32 %0 %1 by %2", "output %3")
