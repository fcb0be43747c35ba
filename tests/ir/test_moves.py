"""Programs of moves that no rule writes: the library runs them or refuses them clearly."""

import numpy as np
import pytest
from harness import assert_all_same, floats, run_kernels, session
from ir_evaluator import compute_model, feed_of, program_of

from ortweld import _native

pytestmark = pytest.mark.kernel

MASKED = ("input f32", "input bool")


def run(provider, lines, *inputs):
    return run_kernels(compute_model(program_of(*lines)), feed_of(inputs), provider)


def test_a_compact_of_inner_axes(provider):
    x, mask = floats(3, 4, 5, 2), floats(4, 5, seed=1) > 0
    lines = (*MASKED, "compact f32 %0 %1 1", "compact i64 %0 %1 1 number", "output %2 %3")
    assert_all_same(run(provider, lines, x, mask), [x[:, mask], np.flatnonzero(mask)])


def test_only_cuda_pads(provider):
    x, mask = floats(9), np.arange(9) % 4 == 1
    lines = (*MASKED, "compact f32 %0 %1 0 pad", "compact i64 %0 %1 0 number pad", "output %2 %3")
    spare = 7 * (provider == "cuda")
    numbers = np.pad([1, 5], (0, spare), constant_values=-2147441243)
    assert_all_same(run(provider, lines, x, mask), [np.pad(x[mask], (0, spare)), numbers])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compact f32 %0 %1 0 wrap", "bad settings"),
        ("compact f32 %0 %1 0 number", "numbered in i64"),
        ("compact f32 %0 %0 0", "not bool"),
        ("window f32 %0 %1 0 0", "bad width"),
        ("update_slice f32 %0 %0 %1", "not i64"),
        ("update_slice f32 %0 %0 %1 add max", "bad settings"),
    ],
)
def test_bad_instructions(line, message):
    with pytest.raises(_native.ProgramError, match=message):
        program_of(*MASKED, line, "output %2")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (("neg f32 %0", "compact f32 %2 %1 0", "output %3"), "must be an input"),
        (("compact f32 %0 %1 0", "neg f32 %2", "output %3"), "a move of its own"),
        (("compact f32 %0 %1 0", "output %2 %2"), "a move of its own"),
    ],
)
def test_bad_programs(lines, message):
    with pytest.raises(Exception, match=message):
        session(compute_model(program_of(*MASKED, *lines)))


@pytest.mark.parametrize(
    ("lines", "inputs", "message"),
    [
        ((*MASKED, "compact f32 %0 %1 1"), (floats(3), np.ones(3, bool)), "fewer than 2 axes"),
        ((*MASKED, "masked_scatter f32 %0 %0 %1"), (floats(3), np.ones((3, 1), bool)), "fewer"),
        (
            ("input f32", "input i64", "window f32 %0 %1 2 4"),
            (floats(9), np.zeros(1, int)),
            "fewer",
        ),
        (
            ("input f32", "input i64", "update_slice f32 %0 %0 %1"),
            (floats(3), np.zeros(2, int)),
            "fewer than 2 axes",
        ),
    ],
)
def test_shapes_that_do_not_fit(provider, lines, inputs, message):
    with pytest.raises(Exception, match=message):
        run(provider, (*lines, "output %2"), *inputs)
