"""Programs with a `scan`, against the NumPy evaluator."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import assert_all_same, floats, indices, run_kernels, session
from ir_evaluator import compute_model, evaluate_scan, feed_of, program_of

from ortweld import _native

pytestmark = pytest.mark.kernel


def check(program, inputs, count, provider, shapes=None, tolerance=0.0):
    has_sizes = any(step.name == "sizes" for step in program.instructions)
    feed = feed_of(inputs, [count] if has_sizes else None)
    expected = evaluate_scan(program, inputs, count, shapes or {})
    assert_all_same(run_kernels(compute_model(program), feed, provider), expected, tolerance)


def recurrence(item="0 0 1", stack="0", claim=""):
    return program_of(
        "sizes i64[?]",
        "input f32",
        "input f32",
        f"input f32{claim}",
        "scan i64 %0 0",
        f"state f32{claim} %4 %3",
        f"item f32 %4 %1 {item}",
        f"item f32 %4 %2 {item}",
        "mul f32 %6 %5",
        "add f32 %8 %7",
        f"last f32{claim} %5 %9",
        f"reshape f32{claim} %9 %9",
        f"stack f32 %4 %11 {stack}",
        "output %10 %12",
    )


@pytest.mark.parametrize("shape", [(), (1,), (5,), (1000,), (3, 16), (70, 3), (2, 5000), (0, 4)])
@pytest.mark.parametrize("count", [1, 2, 19])
def test_a_linear_recurrence(provider, shape, count):
    inputs = [floats(20, *shape), floats(20, *shape, seed=1), floats(*shape, seed=2)]
    check(recurrence(), inputs, count, provider, {11: shape})


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("reads", "writes"), [(1, " reverse"), (-1, ""), (3, ""), (-2, "")])
def test_items_and_stacks_go_along_any_axis_either_way(provider, axis, reads, writes):
    # On the CPU, the items of an inner axis are lined up in several rounds.
    shape = [300, 17]
    shape.insert(axis, 111)
    program = recurrence(f"{axis} 2 {reads}", f"{axis}{writes}")
    inputs = [floats(*shape), floats(*shape, seed=1), floats(300, 17, seed=2)]
    check(program, inputs, 37, provider, {11: (300, 17)})


@pytest.mark.parametrize("first", [(1, 8), (8,), ()])
@pytest.mark.parametrize("item", [(6, 8), (6, 1), (1, 8), ()])
def test_a_state_is_broadcast_by_its_first_update(provider, first, item):
    inputs = [floats(5, 6, 8), floats(5, *item, seed=1), floats(*first, seed=2)]
    check(recurrence(), inputs, 5, provider, {11: (6, 8)})


def test_a_state_may_grow(provider):
    program = program_of(
        "input f32[T,2]",
        "input f32[K]",
        "scan i64 %0 0",
        "state f32 %2 %1",
        "item f32 %2 %0 0 0 1",
        "neg f32 %3",
        "concat f32 %5 %4 0",
        "last f32 %3 %6",
        "output %7",
    )
    check(program, [floats(4, 2), floats(3, seed=1)], 4, provider)


def test_states_are_updated_together_and_see_the_counter(provider):
    program = program_of(
        "sizes i64[?]",
        "input i64[N,3]",
        "input i64[]",
        "scan i64 %0 0",
        "state i64 %3 %1",
        "state i64 %3 %1",
        "state i64 %3 %2",
        "add i64 %4 %5",
        "mul i64 %3 %6",
        "add i64 %7 %8",
        "add i64 %6 %3",
        "last i64 %4 %5",
        "last i64 %5 %9",
        "last i64 %6 %10",
        "output %11 %12 %13 %12",
    )
    for rows in (0, 1, 700):
        check(program, [indices(9, rows, 3), np.array(4)], 11, provider)


@pytest.mark.parametrize("first", [(900, 3), (1, 3)])
@pytest.mark.parametrize("count", [2, 7, 8])
def test_all_positions_stop_together(provider, first, count):
    program = program_of(
        "sizes i64[?]",
        "input f32",
        "input f32",
        "input bool[]",
        "scan i64 %0 0",
        "state f32 %4 %1",
        "state bool %4 %3 while",
        "add f32 %5 %2",
        "const i64 3",
        "lt bool %4 %8",
        "last f32 %5 %7",
        "last bool %6 %9",
        "output %10 %11",
    )
    check(program, [floats(*first), floats(900, 3, seed=1), np.array(True)], count, provider)


def test_a_state_whose_rows_depend_on_one_another(provider):
    program = program_of(
        "sizes i64[?]",
        "input f32[N,C]",
        "scan i64 %0 0",
        "state f32[N,C] %2 %1",
        "reduce f32 %3 max 0",
        "reduce f32 %3 min 1",
        "sub f32 %4 %3",
        "max f32 %6 %5",
        "last f32 %3 %7",
        "output %8",
    )
    # The last is too large for one kernel, and on CUDA for any.
    for shape in [(4, 4), (50, 24), *[(600, 256)] * (provider == "cpu")]:
        check(program, [floats(*shape)], 3, provider)


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (5, 24), (70, 64), (2, 160), (1100, 128)])
def test_products_follow_one_another(provider, rows, width):
    program = program_of(
        f"input f32[T,B,{width}]",
        f"input f32[B,{width}]",
        f"input f32[{width},{width}]",
        "scan i64 %0 0",
        f"state f32[B,{width}] %3 %1",
        "item f32 %3 %0 0 0 1",
        "dot f32 %4 %2",
        "add f32 %6 %5",
        "relu f32 %7",
        "dot f32 %8 %2",
        "last f32 %4 %9",
        "output %10",
    )
    inputs = [floats(6, rows, width), floats(rows, width, seed=1), floats(width, width) / width]
    check(program, inputs, 6, provider, tolerance=1e-5)


def walk(row):
    """Follows links through a table, and keeps the rows that it meets."""
    return program_of(
        "sizes i64[?]",
        "input i32[N]",
        f"input f32[N,{row}]",
        "input i32[B,2]",
        "scan i64 %0 0",
        "state i32[B,2] %4 %3",
        "gather i32 %1 %5",
        "gather f32 %2 %6",
        "last i32 %5 %6",
        "stack f32 %4 %7 0",
        "output %8 %9",
    )


@pytest.mark.parametrize(("walkers", "row"), [(1, 3), (37, 1), (600, 20), (3, 300)])
def test_an_index_is_computed_in_the_kernel(provider, walkers, row):
    links = indices(100, 50, dtype=np.int32) - 50
    check(walk(row), [links, floats(50, row), indices(50, walkers, 2, dtype=np.int32)], 9, provider)


@pytest.mark.parametrize("bad", [4, -5])
def test_a_bad_index_fails_only_the_run_that_reaches_it(provider, bad):
    runner = session(compute_model(walk(3)), provider)
    inputs = [np.array([1, 2, 3, bad], np.int32), floats(4, 3), np.zeros((900, 2), np.int32)]
    with pytest.raises(Exception, match=f"index {bad} "):
        runner.run(None, feed_of(inputs, [4]))
    assert (runner.run(None, feed_of(inputs, [3]))[0] == 3).all()


@pytest.mark.parametrize("count", [0, -3])
def test_no_iterations(provider, count):
    inputs = [floats(0, 2, 8), floats(0, 2, 8), floats(2, 8)]
    results = run_kernels(
        compute_model(recurrence(claim="[B,8]")), feed_of(inputs, [count]), provider
    )
    assert_all_same(results, [inputs[2], np.zeros((0, 0, 8), np.float32)])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 4), (9, 4), (4,)], "index 3 "),
        ([(), (9, 4), (4,)], "has no axis 0"),
        ([(9, 4), (9, 5), (4,)], "cannot broadcast"),
    ],
)
def test_inputs_that_do_not_fit(provider, shapes, message):
    feed = feed_of([floats(*shape) for shape in shapes], [5])
    with pytest.raises(Exception, match=message):
        run_kernels(compute_model(recurrence()), feed, provider)


def test_concurrent_runs(provider):
    runner = session(compute_model(recurrence()), provider)

    def run(width):
        inputs = [floats(7, 3, width), floats(7, 3, width, seed=1), floats(3, width, seed=2)]
        expected = evaluate_scan(recurrence(), inputs, 7, {11: (3, width)})
        assert_all_same(runner.run(None, feed_of(inputs, [7])), expected)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, [2, 3, 4] * 4))


def test_the_text_is_read_back_as_it_is_printed():
    text = str(recurrence("1 2 -1", "1 reverse"))
    assert "item f32 %4 %1 1 2 -1" in text
    assert "stack f32 %4 %11 1 reverse" in text
    assert str(_native.Program.parse(text)) == text


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["scan i64 %0 0", "output %2"], "one scan at most"),
        (["state f32 %1 %0", "stack f32 %1 %2 0", "output %3"], "needs one 'last'"),
        (["state f32 %1 %0", "last f32 %2 %0", "last f32 %2 %2", "output %3"], "needs one 'last'"),
        (["stack f32 %1 %0 0", "neg f32 %2", "output %2"], "can only be an output"),
        (["state f32 %1 %0 while", "last f32 %2 %0", "output %3"], "must be bool"),
        (["output %0"], "must be made by 'last' or 'stack'"),
        (["neg f32 %0", "item f32 %1 %2 0 0 1", "output %3"], "must be made by 'input'"),
        (["last f32 %0 %0", "output %2"], "must be made by 'state'"),
        (["item f32 %1 %0 0 -1 1", "output %2"], "must be from 0"),
        (["item f32 %1 %0 0 0 0", "output %2"], "cannot be 0"),
        (["item f32 %1 %0 2 0 1", "output %2"], "has no axis 2"),
        (["stack f32 %1 %0 3", "output %2"], "cannot stack"),
    ],
)
def test_a_malformed_scan_is_refused(lines, message):
    with pytest.raises(_native.ProgramError, match=message):
        program_of("input f32[T,4]", "scan i64 %0 0", *lines)


def test_its_source_compiles():
    (source,) = _native.render_cuda(walk(300))
    assert _native.compile_cuda(source, 90).wait()
