"""Slices, broadcasts and short sums which the CPU reads in place or by shuffles."""

import ctypes
import mmap

import numpy as np
import pytest
from harness import assert_all_same, floats, indices, parse, run_kernels, signature, weld
from row_programs import BF16, Program

pytestmark = [pytest.mark.kernel, pytest.mark.arm]


def check(program, provider="cpu"):
    assert_all_same(run_kernels(program.model(), program.feed, provider), program.expected)


def random_program(seed, dtype, numbers):
    """Any value may be read again, whole or in part. `numbers` fills an array of a shape."""
    random = np.random.default_rng(seed)
    p = Program(int(random.choice([1, 5, 16, 257, 700])))
    index = p.index(indices(9, p.count, seed=seed), group=random.choice([None, 9]))

    def source(shape):
        kind = random.integers(4)
        array = numbers(random, {0: (9,), 1: ()}.get(kind, (p.count,)) + tuple(shape)).astype(dtype)
        value = (
            p.gather(array, index) if kind == 0 else p.shared(array) if kind == 1 else p.load(array)
        )
        return value.cast(np.float32) if array.itemsize == 2 else value

    def derive(value):
        shape, axis = value.shape, random.integers(len(value.shape))
        step = random.choice(
            ["slice", "slice", "mul", "sub", "fold", "transpose", "concat", "outer"]
        )
        if step == "slice":
            start, stride = random.integers(shape[axis]), random.choice([1, 1, 2, -1])
            room = len(range(start, shape[axis] if stride > 0 else -1, stride))
            return value.slice(axis, start, random.integers(room) + 1, stride)
        if step == "fold":
            return value.fold(random.choice(["sum", "sum", "max", "min"]), axis)
        if step == "transpose":
            return value.transpose(*random.permutation(len(shape)))
        if step == "concat" and np.prod(shape) < 500:
            return p.concat(axis, value, source([*shape[:axis], 2, *shape[axis + 1 :]]), value)
        if step == "outer" and np.prod(shape) < 500 and len(shape) < 4:
            return value.view(*shape, 1) + source([random.choice([3, 5, 16])])
        known = [other for other in values if other.shape == shape]
        if step == "sub":
            return value.apply("relu") - known[random.integers(len(known))]
        return value * source([n if random.random() < 0.6 else 1 for n in shape])

    sizes = random.choice([1, 2, 3, 5, 7, 9, 16, 20, 64], random.integers(1, 4))
    values = [source(sizes if sizes.prod() < 1000 else sizes[:1])]
    for _ in range(random.integers(2, 9)):
        values.append(derive(values[-1 if random.random() < 0.7 else random.integers(len(values))]))
    p.store(values[-1])
    p.scatter(values[-2], index, "max", 0, 9)
    return p


def small_numbers(random, shape):
    """Their sums and products are exact in any order, and none of them is 0."""
    return random.integers(1, 3, shape)


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.int32, np.float64])
def test_random_views(dtype):
    for seed in range(60):
        check(random_program(seed, dtype, small_numbers))


@pytest.mark.parametrize("side", [2, 3, 6, 7])
def test_small_matrix_products_are_summed_in_order(side):
    a, b = floats(1000, side, side), floats(1000, side, side, seed=1)
    p = Program(1000)
    terms = p.load(a).view(side, side, 1) * p.load(b).view(1, side, side)
    p.store(terms.fold("sum", 1, keep=False))
    p.expected[0] = np.add.accumulate(terms.rows, 2)[:, :, -1]
    check(p)


def test_a_mean_of_a_short_axis_divides_the_sum():
    x = floats(1000, 4, 3)
    p = Program(1000)
    p.store(p.load(x).fold("mean", keep=False))
    p.expected[0] = (x[..., 0] + x[..., 1] + x[..., 2]) / np.float32(3)
    check(p)


def before_a_guard_page(array):
    """A copy that ends where readable memory does."""
    length = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + length)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    copy = memory[length - array.nbytes : length].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("count", [1, 255, 256, 512, 513])
def test_nothing_is_read_past_an_input(count):
    p = Program(count)
    x, scale = (p.load(before_a_guard_page(floats(count, width))) for width in (3, 1))
    p.store(x.slice(0, 2, 3, -1) * scale)
    p.store(p.concat(0, scale, x))
    check(p)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "shapes",
    [
        [(700, 3), (700, 1)],
        [(700, 5), (5,)],
        [(7, 1, 3), (1, 100, 3)],
        [(300, 3, 1), (300, 1, 3)],
        [(2, 1, 2, 1), (1, 90, 1, 9)],
    ],
)
def test_a_flat_program_broadcasts_along_short_axes(shapes, dtype):
    a, b = (before_a_guard_page(floats(*s, seed=k).astype(dtype)) for k, s in enumerate(shapes))
    feed, result = {"a": a, "b": b}, "float" if dtype == np.float32 else "double"
    body = "c = Less(a, b) d = Sub(a, b) y = Where(c, d, b)"
    welded = weld(parse(f"({signature(feed)}) => ({result}[] y) {{ {body} }}"), "cpu")
    assert_all_same(run_kernels(welded, feed, "cpu"), [np.where(a < b, a - b, b)])


@pytest.mark.parametrize("count", [1, 37])
@pytest.mark.parametrize("channels", [8, 16, 20, 64])
@pytest.mark.parametrize(("step", "columns"), [(5, range(5)), (15, range(15)), (40, (1, 2, 30))])
def test_interleaved_columns_behind_other_elements(count, channels, step, columns):
    p = Program(count)
    row = p.load(floats(count, 3 + channels * step))
    pieces = [row.slice(0, 3 + k, channels, step) * float(k) for k in columns]
    p.store(p.concat(0, *reversed(pieces)))
    check(p)


@pytest.mark.parametrize("group", [None, 6])
@pytest.mark.parametrize("width", [1, 2, 16, 24, 64, 256])
def test_long_runs_of_one_row_beside_shared_rows(width, group):
    """Some tiles lie within a run, and one only starts and ends with the same row."""
    members = np.repeat([0, 2, 4, 2, 3, 5], [700, 1, 1, 599, 40, 2 * 256 + 3])
    p = Program(len(members))
    index = p.index(members, group=group)
    centred = p.load(floats(p.count, width)) - p.gather(floats(6, width, seed=1), index)
    scaled = centred * p.shared(floats(width, seed=2)) + p.shared(floats(width, seed=3))
    p.store(scaled)
    p.scatter(scaled, index, "add", 0, 6)
    check(p)
