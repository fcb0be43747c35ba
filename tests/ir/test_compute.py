"""The Compute op, on programs written here, against the NumPy evaluator."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from harness import assert_all_same, indices, run_kernels, session
from ir_evaluator import compute_model, evaluate, feed_of, program_of

pytestmark = pytest.mark.kernel


def whole_numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


class RandomProgram:
    """Its choices depend on the seed alone, and its sizes on what the names stand for."""

    def __init__(self, seed, sizes):
        self.random, self.sizes = np.random.default_rng(seed), sizes
        self.lines, self.shapes, self.inputs, self.values = [], [], [], []
        self.input(
            self.pick([("E", 3), ("E", "C"), ("N", 2, "C"), ("E", "N", 2), ("E", "N", 3), ("E",)])
        )
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        while len(self.values) < 9:
            value = self.pick(self.values[-3:])
            self.pick(moves)(value, self.shapes[value])
        outputs = {self.values[-1], self.pick(self.values)}
        self.program = program_of(*self.lines, "output " + " ".join(f"%{k}" for k in outputs))

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def size(self, dim):
        return math.prod(int(self.sizes.get(part, part)) for part in str(dim).split("*"))

    def concrete(self, shape):
        return [self.size(dim) for dim in shape]

    def emit(self, line, shape, is_value=True):
        self.lines.append(line)
        self.shapes.append(tuple(shape))
        self.values += [len(self.lines) - 1] * is_value
        return len(self.lines) - 1

    def input(self, shape):
        self.inputs.append(whole_numbers(*self.concrete(shape), seed=len(self.lines)))
        return self.emit(f"input f32[{','.join('?' * len(shape))}]", shape)

    def index(self, rows, count):
        shape = self.concrete([count])
        self.inputs.append(indices(2 * self.size(rows), *shape) - self.size(rows))
        return self.emit("input i64[?]", [count], is_value=False)

    def like(self, shape):
        """Lends its shape."""
        self.inputs.append(np.zeros(self.concrete(shape), np.float32))
        return self.emit("input f32", shape, is_value=False)

    def add_unary(self, x, shape):
        self.emit(f"{self.pick(['neg', 'abs', 'relu'])} f32 %{x}", shape)

    def add_binary(self, x, shape):
        kept = [dim if self.random.random() < 0.6 else 1 for dim in shape]
        others = [k for k in self.values if self.shapes[k] == shape]
        y = (
            self.pick(others)
            if self.random.random() < 0.3
            else self.input(kept[self.pick([0, 0, 1]) :])
        )
        self.emit(f"{self.pick(['add', 'sub', 'mul', 'max'])} f32 %{x} %{y}", shape)

    def add_broadcast(self, x, shape):
        wider = [self.pick([2, "C"]) if dim == 1 else dim for dim in shape]
        self.emit(f"broadcast f32 %{x} %{self.like(wider)}", wider)

    def add_reshape(self, x, shape):
        if len(shape) > 1 and self.random.random() < 0.6:
            k = self.pick(range(len(shape) - 1))
            new = (*shape[:k], f"{shape[k]}*{shape[k + 1]}", *shape[k + 2 :])
        else:
            k = self.pick(range(len(shape) + 1))
            new = self.pick([(*shape[:k], 1, *shape[k:]), shape[::-1]])
        self.emit(f"reshape f32 %{x} %{self.like(new)}", new)

    def add_transpose(self, x, shape):
        axes = self.random.permutation(len(shape))
        self.emit(f"transpose f32 %{x} {' '.join(map(str, axes))}", [shape[k] for k in axes])

    def add_slice(self, x, shape):
        if axes := [k for k, dim in enumerate(shape) if isinstance(dim, int) and dim > 1]:
            k = self.pick(axes)
            start, step = self.pick([(0, 1), (1, 1), (shape[k] - 1, -1)])
            new = (*shape[:k], shape[k] - 1, *shape[k + 1 :])
            self.emit(f"slice f32 %{x} {k} {start} {shape[k] - 1} {step}", new)

    def add_concat(self, x, shape):
        if shape:
            k = self.pick(range(len(shape)))
            new = (*shape[:k], f"2*{shape[k]}", *shape[k + 1 :])
            self.emit(f"concat f32 %{x} %{self.input(shape)} {k}", new)

    def add_reduce(self, x, shape):
        if shape:
            k = self.pick(range(len(shape)))
            self.emit(f"reduce f32 %{x} sum {k}", (*shape[:k], 1, *shape[k + 1 :]))

    def add_dot(self, x, shape):
        if shape and isinstance(shape[-1], int):
            self.emit(f"dot f32 %{x} %{self.input((shape[-1], 3))}", (*shape[:-1], 3))
            self.values.pop(-2)

    def add_gather(self, x, shape):
        if shape and "E" not in str(shape[0]) and "C" not in str(shape[0]):
            self.emit(f"gather f32 %{x} %{self.index(shape[0], 'E')}", ("E", *shape[1:]))

    def add_scatter(self, x, shape):
        if not shape:
            return
        table, index = ("N", *shape[1:]), self.index("N", shape[0])
        start = self.input([dim if self.random.random() < 0.7 else 1 for dim in table])
        start = self.emit(f"broadcast f32 %{start} %{self.like(table)}", table)
        reduction = self.pick(["add", "max", "min"])
        result = self.emit(f"scatter f32 %{start} %{x} %{index} {reduction}", table)
        if self.random.random() < 0.5:
            self.emit(f"gather f32 %{result} %{index}", shape)

    def expected(self):
        return evaluate(self.program, self.inputs, [self.concrete(shape) for shape in self.shapes])


# One session meets them in turn, so a key that claims too much would serve the wrong sizes.
SIZES = [(7, 4, 5), (4, 4, 4), (9, 3, 5), (1, 4, 5), (7, 1, 1), (0, 4, 5), (7, 4, 0), (7, 4, 5)]


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_at_changing_sizes(provider, seed):
    if provider == "cuda" and seed >= 12:
        pytest.skip("each key takes NVRTC some time")
    runner = None
    for sizes in SIZES:
        case = RandomProgram(seed, dict(zip("ENC", sizes, strict=True)))
        runner = runner or session(compute_model(case.program), provider)
        assert_all_same(runner.run(None, feed_of(case.inputs)), case.expected(), 1e-5)


DISTANCES = program_of(
    *("input f32[N,C]", "input i64[E]", "input i64[E]", "gather f32 %0 %1", "gather f32 %0 %2"),
    *("sub f32 %3 %4", "abs f32 %5", "scatter f32 %0 %6 %2 add", "output %7"),
)


def distances(width, edges=11):
    x, source, target = whole_numbers(5, width), indices(5, edges), indices(5, edges, seed=2)
    expected = x.copy()
    np.add.at(expected, target, abs(x[source] - x[target]))
    return feed_of([x, source, target]), [expected]


# The last is more than CUDA compiles into one kernel.
@pytest.mark.parametrize("width", [0, 1, 100, 16390])
def test_a_width_that_only_the_run_knows(provider, width):
    feed, expected = distances(width)
    assert_all_same(run_kernels(compute_model(DISTANCES), feed, provider), expected)


def test_threads_that_meet_more_widths_than_the_cache_holds():
    runner = session(compute_model(DISTANCES))

    def check(width):
        feed, expected = distances(width % 50, edges=width)
        assert_all_same(runner.run(None, feed), expected)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(200)))


TWO_SHAPES = program_of(
    *("sizes i64[N,2]", "sizes i64[M]", "input f32[E,2]", "input i64[E]", "const f32 0"),
    *("broadcast f32 %4 %0", "broadcast f32 %4 %1", "const f32 1"),
    *("scatter f32 %5 %2 %3 add", "scatter f32 %6 %7 %3 add", "output %8 %9"),
)


def test_sizes_read_the_host_vector_in_turn(provider):
    feed = feed_of([np.ones((3, 2), np.float32), np.array([1, 1, 0])], [2, 2, 3])
    sums, counts = run_kernels(compute_model(TWO_SHAPES), feed, provider)
    assert (sums.tolist(), counts.tolist()) == ([[1, 1], [2, 2]], [1, 2, 0])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([2], "must be a vector of all the program's sizes"),
        ([2, 2, 3, 4], r"expected the shape \[M\], not \[3,4\]"),
        ([2, 3, 3], r"expected the shape \[2,2\], not \[2,3\]"),
        ([-2, 2, 3], "negative or too large"),
        ([2**60, 2, 3], "too large"),
        ([1, 2, 3], r"index 1 is out of range \[-1, 0\]"),
    ],
)
def test_sizes_that_do_not_fit(provider, sizes, message):
    feed = feed_of([np.ones((3, 2), np.float32), np.array([1, 1, 0])], sizes)
    with pytest.raises(Exception, match=message):
        session(compute_model(TWO_SHAPES), provider).run(None, feed)


def test_a_computed_index_that_is_bad_fails_the_run(provider):
    program = program_of(
        "input f32[N,2]", "input i64[E]", "mul i64 %1 %1", "gather f32 %0 %2", "output %3"
    )
    runner, x = session(compute_model(program), provider), whole_numbers(5, 2)
    assert_all_same(runner.run(None, feed_of([x, np.array([2, -1])])), [x[[4, 1]]])
    with pytest.raises(Exception, match="index 9 is out of range"):
        runner.run(None, feed_of([x, np.array([2, 3])]))


ALONG_AXIS_1 = program_of(
    *("input f32[B,N,2]", "input i64[B,E]", "input f32[B,M,2]", "input i64[B,E]"),
    *("gather f32 %0 %1 1", "scatter f32 %2 %4 %3 add divide axis 1", "output %4 %5"),
)


@pytest.mark.parametrize(("batch", "edges"), [(3, 7), (1, 1), (0, 4), (2, 0)])
def test_a_gather_and_a_scatter_along_an_inner_axis(provider, batch, edges):
    sources, targets = indices(5, batch, edges), indices(4, batch, edges, seed=1)
    inputs = [whole_numbers(batch, 5, 2), sources - 2, whole_numbers(batch, 4, 2), targets - 1]
    results = run_kernels(compute_model(ALONG_AXIS_1), feed_of(inputs), provider)
    assert_all_same(results, evaluate(ALONG_AXIS_1, inputs, [None] * 6), 1e-6)


@pytest.mark.parametrize("bad", [5, -6])
def test_an_inner_index_does_not_reach_into_another_batch(provider, bad):
    x, sources = whole_numbers(3, 5, 2), np.array([[0], [bad], [0]])
    with pytest.raises(Exception, match=f"index {bad} is out of range"):
        run_kernels(compute_model(ALONG_AXIS_1), feed_of([x, sources, x, sources * 0]), provider)


def test_an_if_beside_a_gather_is_refused_at_load(provider):
    program = program_of(
        *("input f32[N]", "input i64[N]", "input bool[]", "gather f32 %0 %1", "if f32 %2 %0 %3"),
        "output %4",
    )
    with pytest.raises(Exception, match=r"Compute node.*cannot share a program"):
        session(compute_model(program), provider)


@pytest.mark.parametrize("last", ["neg f32 %4", "scatter f32 %2 %4 %1 add"])
def test_no_rows_can_be_reshaped_into_any_width(provider, last):
    program = program_of(
        *("input f32[E,2]", "input i64[E]", "input f32[1,4000]", "slice f32 %0 1 1 2 -1"),
        *("reshape f32[E,4000] %3", last, "output %5"),
    )
    start = whole_numbers(1, 4000)
    feed = feed_of([whole_numbers(0, 2), indices(1, 0), start])
    expected = start if "scatter" in last else start[:0]
    assert_all_same(run_kernels(compute_model(program), feed, provider), [expected])


def test_work_on_two_views_of_one_table_is_hoisted_apart(provider):
    program = program_of(
        *("input f32[4,64]", "input i64[E]", "input i64[E]", "reshape f32[256,1] %0"),
        *("gather f32 %0 %1", "exp f32 %4", "gather f32 %3 %2", "exp f32 %6", "mul f32 %5 %7"),
        "output %8",
    )
    x, rows, elements = whole_numbers(4, 64), indices(4, 300), indices(256, 300)
    runner = session(compute_model(program), provider)
    expected = np.exp(x[rows]) * np.exp(x.reshape(256, 1)[elements])
    assert_all_same(runner.run(None, feed_of([x, rows, elements])), [expected], 1e-5)
    with pytest.raises(Exception, match=r"out of range \[-4, 3\]"):
        runner.run(None, feed_of([x, elements, elements]))


def test_too_many_kernels_in_a_row_are_refused_at_load():
    gathers = [f"gather f32 %{k} %0" for k in range(1, 2040)]
    program = program_of("input i64[N]", "input f32[N,4]", *gathers, "output %2040")
    with pytest.raises(Exception, match="more than 200 kernels"):
        session(compute_model(program))


def test_a_stored_float16_scatter_may_come_as_float32():
    program = program_of(
        *("input f16[N,4]", "input i64[N]", "input i64[E]", "scatter f16 %0 %0 %1 add"),
        *("gather f16 %3 %2", "output %4"),
    )
    model = compute_model(program)
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    x = np.full((2, 4), 40000, np.float32)
    (y,) = run_kernels(model, feed_of([x, np.array([0, 0]), np.array([0])]), "cpu")
    assert y.tolist() == [[120000] * 4]


@pytest.mark.parametrize(("count", "kernels"), [(500, 1), (50_000, 2)])
def test_a_flat_kernel_makes_the_terms_of_one_long_sum(count, kernels):
    program = program_of(
        *("input f32[N]", "input f32[N]", "sub f32 %0 %1", "abs f32 %2", "reduce f32 %3 sum 0"),
        "output %4",
    )
    inputs = [whole_numbers(count), whole_numbers(count, seed=1)]
    assert program.show_kernels([[count]] * 2).count("kernel") == kernels
    outputs = run_kernels(compute_model(program), feed_of(inputs), "cpu")
    assert_all_same(outputs, [np.abs(inputs[0] - inputs[1]).sum(keepdims=True)])
