"""The Rows op, on programs written here, against NumPy."""

import numpy as np
import onnxruntime as ort
import pytest
from harness import (
    CapturedRun,
    assert_all_same,
    assert_same,
    floats,
    indices,
    parse,
    run_kernels,
    session,
    signature,
    sum_tolerance,
    tensor_type,
)
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto
from row_programs import BF16, Program

pytestmark = [pytest.mark.kernel, pytest.mark.arm]

N, E = 50, 700


def check(program, provider, /, tolerance=0.0, **attributes):
    outputs = run_kernels(program.model(**attributes), program.feed, provider)
    assert_all_same(outputs, program.expected, tolerance)
    return outputs


def whole_numbers(*shape, seed=0, dtype=np.float32):
    """Their sums are exact in any order."""
    return (indices(7, *shape, seed=seed) + 1).astype(dtype)


def with_hubs(rows, count):
    index = indices(rows, count, seed=5)
    index[::3], index[1::7] = 3, -1
    return index


def attention(heads, width, rows=N, count=E, group=None):
    p = Program(count)
    source, target = p.index(indices(rows, count)), p.index(with_hubs(rows, count), group=group)
    q, k, v = (floats(rows, heads, width, seed=seed) for seed in range(3))
    logits = (p.gather(q, target) * p.gather(k, source)).fold("sum") / width**0.5
    weights = p.softmax(logits, target, rows)
    p.scatter(weights * p.gather(v, source), target, "add", 0, rows)
    return p, weights


def gated_messages(width, rows=N, count=E, **group):
    p = Program(count)
    source, target = p.index(indices(rows, count)), p.index(with_hubs(rows, count), **group)
    x, y = floats(rows, width), floats(rows, width, seed=1)
    gate = (p.gather(x, target) + p.gather(y, source)).apply("relu")
    p.scatter(gate * p.gather(x, source), target, "add", 0, rows)
    p.store(gate)
    return p


@pytest.mark.parametrize("width", [1, 2, 3, 12, 20, 64, 100, 257, 2048])
def test_dot_products_of_gathered_rows(provider, width):
    p, x, edges = Program(E), whole_numbers(N, width), indices(2 * N, 2, E) - N
    a, b = (p.gather(x, p.index(edges, part)) for part in (0, 1))
    p.store((a * b).fold("sum", keep=False))
    check(p, provider)


@pytest.mark.parametrize("group", [None, N])
@pytest.mark.parametrize("width", [1, 3, 8, 48, 64, 1000])
def test_messages_are_stored_and_summed_in_order(provider, width, group):
    check(gated_messages(width, group=group), provider, sum_tolerance(provider))


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("widths", [(16, 48, 70), (32, 3, 64)])
def test_a_concatenation_is_scattered_in_its_columns(provider, widths, reduction, is_sorted):
    """Its pieces are gathered, gathered and scaled, and computed."""
    p, owners = Program(E), with_hubs(N, E) % N
    source = p.index(indices(N, E))
    target = p.index(np.sort(owners) if is_sorted else owners, group=N)
    a, b = (p.gather(whole_numbers(N, width, seed=width), source) for width in widths[:2])
    computed = p.load(whole_numbers(E, widths[2])).apply("relu")
    message = p.concat(0, a, b * p.load(whole_numbers(E, 1)), computed)
    p.scatter(message, target, reduction, 0, N)
    p.store(computed)
    check(p, provider)


@pytest.mark.parametrize(("heads", "width"), [(1, 1), (4, 16), (3, 20), (8, 32), (2, 200)])
def test_attention(provider, heads, width):
    p, weights = attention(heads, width, group=N if heads % 2 else None)
    check(p, provider, 2e-5)
    p.store(weights)
    outputs = check(p, provider, 2e-5)
    np.testing.assert_allclose(outputs[1], weights.rows, rtol=1e-4)


@pytest.mark.parametrize("width", [3, 32])
def test_many_tasks_and_hubs_give_the_same_bits_every_time(provider, width):
    for p in (gated_messages(width, 300, 60_000), attention(2, width, 300, 60_000)[0]):
        first = check(p, provider, 2e-3, deterministic=1)
        for threads in (1, 3):
            runner = session(p.model(deterministic=1), provider, threads)
            assert_all_same(runner.run(None, p.feed), first)


def test_vector_messages_with_slices_and_two_results(provider):
    p, width = Program(E), 64
    source, target = p.index(indices(N, E)), p.index(indices(N, E, seed=2), group=N)
    filtered = p.gather(floats(N, 3 * width), source) * p.load(floats(E, 3 * width))
    filtered *= p.load(floats(E, 1))
    ds, along, across = (filtered.slice(0, k * width, width) for k in range(3))
    dv = along * p.load(floats(E, 3, 1)) + across * p.gather(floats(N, 3, width), source)
    p.scatter(ds, target, "add", floats(N, width))
    p.scatter(dv, target, "add", 0, N)
    check(p, provider, sum_tolerance(provider))


@pytest.mark.parametrize("deterministic", [0, 1])
def test_forces_scattered_by_two_indices(provider, deterministic):
    p, position, edges = Program(E), floats(N, 3), indices(N, 2, E, dtype=np.int32)
    ends = [p.index(edges, part) for part in (0, 1)]
    offset = p.gather(position, ends[0]) - p.gather(position, ends[1])
    square = (offset * offset).fold("sum") + 0.5
    force = square.apply("lt", 6.25).apply("select", square.apply("reciprocal"), 0.0) * offset
    for end in ends:
        p.scatter(force, end, "add", 0, N)
    check(p, provider, 1e-5, deterministic=deterministic)


def test_a_row_that_serves_several_positions(provider):
    p = Program(E)
    lifted = p.every(floats(E // 7, 64), 7) * p.load(floats(E))
    p.scatter(lifted, p.index(indices(N, E // 7, 7)), "add", 0, N)
    check(p, provider, sum_tolerance(provider))


@pytest.mark.parametrize("width", [5, 96, 768])
def test_a_row_norm_keeps_its_leading_dimensions(provider, width):
    p, x = Program(60), floats(60, width)
    centred = p.load(x)
    centred -= centred.fold("mean")
    deviation = ((centred * centred).fold("mean") + 1e-5).apply("sqrt")
    p.store(centred / deviation * p.shared(floats(width, seed=1)))
    p.stores[0] += " like 0 2"
    p.feed["x0"], p.expected[0] = x.reshape(3, 20, width), p.expected[0].reshape(3, 20, width)
    check(p, provider, 1e-5)


@pytest.mark.races
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64, np.float16, BF16])
@pytest.mark.parametrize("resets", [False, True])
def test_each_reduction(provider, dtype, resets):
    p = Program(150)
    index = p.index(indices(N, 150))
    values, start = p.load(whole_numbers(150, 6, dtype=dtype)), whole_numbers(N, 6, dtype=dtype)
    p.scatter(values, index, "add", start, reset=("none", 0) if resets else None)
    p.scatter(values, index, "max", start[0], N, ("min", -9) if resets else None)
    p.scatter(values, index, "min", 4, N, ("max", 9) if resets else None)
    p.scatter(p.load(indices(2, 150, 6).astype(dtype) + np.array(1, dtype)), index, "mul", start)
    if resets and np.dtype(dtype).kind != "i":
        p.scatter(values, index, "mean", start)
    check(p, provider)


def test_nan_reaches_folds_and_maxima(provider):
    p, x = Program(E), floats(E, 20)
    x[::90, 17] = np.nan
    with np.errstate(invalid="ignore"):
        p.store(p.load(x).fold("min"))
        p.scatter(p.load(x), p.index(indices(N, E)), "max", 0, N)
    check(p, provider)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("imitated", [False, True])
def test_narrow_types_round_at_each_cast(provider, dtype, imitated):
    p = Program(E)
    index = p.index(indices(N, E))
    x, scale = p.gather(floats(N, 24, dtype=dtype), index), p.shared(floats(24, dtype=dtype))
    product = (x.cast(np.float32) * scale.cast(np.float32)).cast(dtype)
    p.store(product)
    p.store(p.segment(product, index, "max", 0, N))
    model, feed, expected = p.model(), p.feed, p.expected
    if imitated:
        for value in (*model.graph.input[1:], *model.graph.output):
            value.type.tensor_type.elem_type = TensorProto.UINT16
        feed = {name: x.view(np.uint16) if x.dtype == dtype else x for name, x in feed.items()}
        expected = [y.copy().view(np.uint16) for y in expected]
    assert_all_same(run_kernels(model, feed, provider), expected)


def test_float32_tensors_may_stand_in_for_float16(provider):
    p = Program(E)
    p.scatter(p.load(whole_numbers(E, 8)), p.index(indices(N, E)), "add", 0, N)
    check(p, provider, program=p.text.replace("f32", "f16"))


def rearrange(p, value, data):
    """One random step that keeps whole numbers whole and small."""

    def draw(low, high):
        return data.draw(st.integers(low, high))

    shape, size = value.shape, value.rows[0].size
    axis = draw(0, len(shape) - 1)
    step = data.draw(st.sampled_from(["fold", "spread", "slice", "concat", "transpose", "view"]))
    if step in ("fold", "spread"):
        folded = value.fold(data.draw(st.sampled_from(["sum", "max", "min"])), axis)
        return folded if step == "fold" else folded.expand(*shape) + value
    if step == "slice":
        start, stride = draw(0, shape[axis] - 1), data.draw(st.sampled_from([1, 1, 2, -1]))
        room = len(range(start, shape[axis] if stride > 0 else -1, stride))
        return value.slice(axis, start, draw(1, room), stride)
    if step == "concat" and size < 500:
        other = [draw(1, 5) if d == axis else n for d, n in enumerate(shape)]
        return p.concat(axis, value, p.shared(whole_numbers(*other, dtype=np.float64)), value)
    if step == "transpose":
        return value.transpose(*data.draw(st.permutations(range(len(shape)))))
    first = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    return value.view(first, size // first)


@given(data=st.data())
def test_random_folds_and_views(provider, data):
    sizes = st.sampled_from([1, 2, 3, 4, 8, 10, 16])
    shape = data.draw(st.lists(sizes, min_size=1, max_size=3).filter(lambda s: np.prod(s) < 400))
    p = Program(37)
    index = p.index(indices(9, 37), group=data.draw(st.sampled_from([None, 9])))
    value = p.gather(whole_numbers(9, *shape, dtype=np.float64), p.index(indices(9, 37, seed=3)))
    for _ in range(data.draw(st.integers(1, 4))):
        value = rearrange(p, value, data)
    p.store(value)
    p.scatter(value, index, "add", 0, 9)
    check(p, provider)


def test_segments_of_two_indices_and_results_of_two_lengths(provider):
    p = Program(E)
    first, second = p.index(indices(N, E) - 9), p.index(indices(N, E, seed=2))
    sums = p.load(whole_numbers(E, 32)).fold("sum")
    peaks = p.segment(sums, first, "max", 0, N, ("none", 0))
    both = p.segment(peaks + sums, second, "min", 0, N, ("max", 999)) + sums
    both += p.gather(whole_numbers(N + 5, 1), first)
    p.scatter(both, first, "mean", 0, N)
    p.scatter(both, first, "mean", 0, N + 3)
    check(p, provider)


@pytest.mark.parametrize("rows", [0, N])
def test_no_positions(provider, rows):
    p = Program(0)
    index = p.index(np.zeros(0, np.int64), group=rows)
    value = p.gather(floats(rows, 16), index) * p.shared(floats(16))
    p.store(p.softmax(value, index, rows))
    p.scatter(value, index, "mean", floats(rows, 16))
    p.scatter(value, p.index(np.zeros(0, np.int32)), "add", 2, rows)
    check(p, provider)


@pytest.mark.parametrize("reduction", ["add", "mean"])
def test_one_element_serves_all_only_where_the_program_says(provider, reduction):
    p = Program(E)
    value = p.load(whole_numbers(E, 4)) * p.load(whole_numbers(1, 4), "broadcast")
    p.scatter(value, p.index(np.array([-2]), broadcast=True, group=N), reduction, 0, N)
    check(p, provider)
    for line in ("load f32[4] 1", "index i64[] 2"):
        strict = p.model(program=p.text.replace(f"{line} broadcast", line))
        with pytest.raises(Exception, match=rf"cannot reshape \[1(,4)?\] to \[{E}"):
            session(strict, provider).run(None, p.feed)


@pytest.mark.races
@pytest.mark.parametrize(("row_bytes", "planned"), [(4, False), (1 << 20, True)])
def test_a_group_that_would_not_pay_gives_no_plan(provider, row_bytes, planned):
    p = gated_messages(32, group=N, row_bytes=row_bytes)
    model = p.model()
    model.graph.output.extend(model.graph.value_info)
    *outputs, offsets, order = run_kernels(model, p.feed, provider)
    assert (len(offsets), len(order)) == ((N + 1, E) if planned else (0, 0))
    assert_all_same(outputs, p.expected, sum_tolerance(provider))


@pytest.mark.parametrize("name", ["x0", "x1"])
@pytest.mark.parametrize("bad", [N, -N - 1, 2**40])
def test_a_bad_index_fails_the_run_and_not_the_session(provider, name, bad):
    for p in (gated_messages(3), gated_messages(64, group=N), attention(4, 16)[0]):
        runner, index = session(p.model(), provider), p.feed[name].copy()
        index[E // 2] = bad
        with pytest.raises(Exception, match=rf"index {bad} is out of range \[-{N}, {N - 1}\]"):
            runner.run(None, p.feed | {name: index})
        assert_all_same(runner.run(None, p.feed), p.expected, 1e-4)


def test_a_gather_from_nothing_fails(provider):
    p = Program(E)
    p.store(p.gather(floats(N, 4), p.index(indices(N, E))))
    with pytest.raises(Exception, match="the dimension is empty"):
        session(p.model(), provider).run(None, p.feed | {"x1": floats(0, 4)})


@pytest.mark.parametrize("deterministic", [0, 1])
def test_unchecked_bad_indices_gather_zeros_and_scatter_nothing(cuda, deterministic):
    p, table = Program(E), whole_numbers(N + 1, 8)
    table[N] = 0
    source, target = indices(N + 1, E), np.minimum(indices(2 * N, E, seed=2), N)
    value = p.gather(table, p.index(source)) + 1.0
    p.store(value)
    p.scatter(value, p.index(target), "add", 0, N + 1)
    p.feed["x1"], p.shapes[0], p.expected[1] = table[:N], (N, 8), p.expected[1][:N]
    check(p, cuda, check=0, deterministic=deterministic)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("x0", indices(N, 3, E), r"expected the shape \[2,...\], not \[3,700\]"),
        ("x1", floats(N, 5), r"cannot reshape \[50,5\] to \[50,4\]"),
        ("x1", floats(), r"expected the shape .*, not \[\]"),
        ("x2", floats(E + 1, 4), r"cannot reshape \[701,4\] to \[700,4\]"),
        ("x2", floats(7), r"cannot reshape \[7\] to \[700,4\]"),
        ("x3", floats(2, 4), r"cannot reshape \[2,4\] to \[1,4\]"),
        ("x4", floats(N, 3), r"cannot reshape \[50,3\] to \[50,4\]"),
        ("x5", floats(2), "the reset value must have one element"),
    ],
)
def test_tensors_that_do_not_fit_the_program(provider, name, tensor, message):
    p = Program(E)
    index = p.index(indices(N, 2, E), 1)
    value = p.gather(floats(N, 4), index) * p.load(floats(E, 4)) * p.shared(floats(4))
    p.scatter(value, index, "add", floats(N, 4), reset=("none", 0))
    with pytest.raises(Exception, match=message):
        session(p.model(), provider).run(None, p.feed | {name: tensor})


@pytest.mark.races
def test_a_forged_plan_stays_in_bounds(provider):
    p, weights = attention(4, 16, count=2000, group=N)
    p.store(weights)
    model = p.model()
    del model.graph.node[0]
    model.graph.input.extend(model.graph.value_info)
    del model.graph.value_info[:]
    runner, target = session(model, provider), p.feed["x1"] % N
    for seed, limit in enumerate([100, 2500, 2**31 - 1]):
        offsets, order = (indices(limit, n, seed=seed, dtype=np.int32) - 9 for n in (N + 1, 2000))
        runner.run(None, p.feed | {"offsets0": offsets, "order0": order})
    plan = {
        "offsets0": np.r_[0, np.bincount(target, minlength=N).cumsum()].astype(np.int32),
        "order0": np.argsort(target, kind="stable").astype(np.int32),
    }
    assert_all_same(runner.run(None, p.feed | plan), p.expected, 2e-5)


def test_graph_capture_replays_with_new_inputs(cuda):
    p = attention(4, 16, group=N)[0]
    run = CapturedRun(p.model(), p.feed, p.expected)
    for _ in range(3):
        assert_all_same(run(p.feed), p.expected, 2e-5)
    other = p.feed | {"x0": p.feed["x0"][::-1].copy(), "x1": np.roll(p.feed["x1"], 1)}
    assert_all_same(run(other), session(p.model()).run(None, other), 2e-5)


def test_a_misaligned_input(cuda):
    p = Program(E)
    x = floats(E * 8 + 1)
    p.store(p.load(x[1:].reshape(E, 8)) * 2.0)
    runner, memory = session(p.model(), cuda), ort.OrtValue.ortvalue_from_numpy(x, "cuda")
    binding = runner.io_binding()
    binding.bind_input("x0", "cuda", 0, np.float32, (E, 8), memory.data_ptr() + 4)
    binding.bind_output("y0")
    runner.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu()[0], p.expected[0])


def bare_node(text, feed, outputs="float[?,?] y"):
    return parse(f"({signature(feed)}) => ({outputs}) {{ {text} }}")


# The second width is more than CUDA renders, so there it is interpreted, as without NVRTC.
@pytest.mark.parametrize("width", [12, 16390])
@pytest.mark.parametrize(("dtype", "averages"), [(np.float32, 0), (np.float64, 1), (np.float16, 1)])
def test_an_aggregate_runs_as_a_row_program(provider, width, dtype, averages):
    feed = {
        "data": whole_numbers(5, 2, width // 2, dtype=dtype),
        "target": indices(5, 40),
        "x": floats(7, 2, width // 2, dtype=dtype),
        "source": indices(7, 40, seed=2, dtype=np.int32),
        "bias": floats(40, 2, 1, dtype=dtype),
    }
    node = f"""y = ai.ortweld.Aggregate<reduction = "max", combine = "add", slope = 0.25,
        activation = "leaky_relu", divide_by_count = {averages}>
        ("", data, target, x, source, bias)"""
    feed["data"] -= 8
    messages, expected = feed["x"][feed["source"]] + feed["bias"], feed["data"].copy()
    np.maximum.at(expected, feed["target"], np.where(messages < 0, messages / 4, messages))
    if averages:
        expected /= np.bincount(feed["target"]).astype(dtype)[:, None, None]
    model = bare_node(node, feed, f"{tensor_type(dtype, 3)} y")
    assert_all_same(run_kernels(model, feed, provider), [expected])
    with pytest.raises(Exception, match=r"index 7 is out of range \[-7, 6\]"):
        session(model, provider).run(None, feed | {"source": feed["source"] + 1})


@pytest.mark.parametrize("width", [3, 16390])
@pytest.mark.parametrize("deterministic", [0, 1])
def test_a_segment_softmax_runs_as_a_row_program(provider, width, deterministic):
    scores, index = floats(40, width), indices(5, 40)
    feed = {"rows": np.array([5]), "index": index, "scores": scores}
    feed |= {"floor": np.array(-9, np.float32), "epsilon": np.array(0.5, np.float32)}
    node = f"""y = ai.ortweld.SegmentSoftmax<deterministic = {deterministic}, broadcast_index = 0>
        (rows, index, scores, floor, epsilon)"""
    expected = np.empty_like(scores)
    for row in range(5):
        weights = np.exp(scores[index == row] - scores[index == row].max(0))
        expected[index == row] = weights / (weights.sum(0) + 0.5)
    model = bare_node(node, feed)
    assert_all_same(run_kernels(model, feed, provider), [expected], 1e-6)
    with pytest.raises(Exception, match="there are 1 indices, but the updates have the shape"):
        session(model, provider).run(None, feed | {"index": index[:1]})


@pytest.mark.parametrize(("lines", "inner"), [(11, ()), (12, ()), (11, (4,))])
def test_the_last_update_wins_where_all_lines_share_an_index(provider, lines, inner):
    cell = indices(120, 90) - 60
    updates, expected = floats(11, 90, *inner), floats(lines, 60, *inner, seed=1)
    feed = {"data": expected.copy(), "cell": cell.reshape(1, 90, *[1] * len(inner))}
    feed |= {"shape": np.array(updates.shape), "updates": updates}
    node = 'y = ai.ortweld.ScatterElements<axis = 1>("", shape, data, cell, updates)'
    for position, column in enumerate(cell):
        expected[:11, column] = updates[:, position]
    model = bare_node(node, feed, f"{tensor_type(np.float32, updates.ndim)} y")
    assert_all_same(run_kernels(model, feed, provider), [expected])


def test_a_bad_index_of_one_element_fails_only_if_it_is_read(provider):
    for count in (0, 1):
        p = Program(count)
        index = p.index(np.array([0]), broadcast=True, group=N)
        p.scatter(p.load(floats(count, 4)), index, "mean", 3, N)
        p.feed["x0"] = np.array([N])
        if count == 0:
            check(p, provider)
        else:
            with pytest.raises(Exception, match=f"index {N} is out of range"):
                session(p.model(), provider).run(None, p.feed)
