"""The general scatter kernels, against onnx.reference and stock ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import (
    CapturedRun,
    assert_all_same,
    assert_same,
    check_parity,
    floats,
    indices,
    parse,
    reference,
    run_kernels,
    session,
    signature,
    skip_before,
    stock,
    sum_tolerance,
    tensor_type,
    weld,
)
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.kernel
REDUCTIONS = ["none", "add", "mul", "max", "min"]
NUMBERS = [np.float32, np.float64, np.int32, np.int64]
GENERAL = {"only": ["scatter"]}


def elements_model(feed, reduction, axis=0):
    return parse(
        f"""({signature(feed)}) => ({tensor_type(feed["d"].dtype, feed["d"].ndim)} y) {{
            s = Shape(u)
            ix = Expand(i, s)
            y = ScatterElements<axis = {axis}, reduction = "{reduction}">(d, ix, u)
        }}"""
    )


def nd_model(feed, reduction):
    return parse(
        f"""({signature(feed)}) => ({tensor_type(feed["d"].dtype, feed["d"].ndim)} y) {{
            y = ScatterND<reduction = "{reduction}">(d, i, u)
        }}"""
    )


def exact_values(rng, shape, dtype):
    """Sums and products of a few of these are exact, so every order gives the same bits."""
    return rng.choice([-2, -1, 1, 2], shape).astype(dtype)


@st.composite
def element_scatters(draw, dtypes):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=1, max_size=4))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    space = [draw(st.sampled_from([size, size, size, size - 1])) for size in shape]
    space[axis] = draw(st.integers(0, 7))
    stored = [draw(st.sampled_from([size, 1])) for size in space][draw(st.integers(0, 1)) :]
    rng, dtype = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from(dtypes))
    index_type = draw(st.sampled_from([np.int32, np.int64]))
    index = rng.integers(-shape[axis], shape[axis], stored).astype(index_type)
    if draw(st.booleans()):
        index = np.broadcast_to(index, space).copy()
    return axis, {
        "d": exact_values(rng, shape, dtype),
        "i": index,
        "u": exact_values(rng, space, dtype),
    }


@pytest.mark.slow
@pytest.mark.parametrize("reduction", REDUCTIONS)
@given(element_scatters(NUMBERS), st.booleans())
def test_scatter_elements_matches_the_reference(provider, reduction, scatter, deterministic):
    axis, feed = scatter
    check_parity(
        elements_model(feed, reduction, axis), feed, provider, {"ScatterElements": 1},
        oracle=reference, deterministic=deterministic, **GENERAL,
    )  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("reduction", REDUCTIONS[1:])
@given(st.data())
def test_scatter_nd_matches_the_reference(provider, reduction, data):
    shape = data.draw(st.lists(st.sampled_from([1, 3, 4]), min_size=1, max_size=3))
    depth = data.draw(st.integers(1, len(shape)))
    batch = data.draw(st.lists(st.integers(0, 3), max_size=2))
    rng, dtype = np.random.default_rng(0), data.draw(st.sampled_from(NUMBERS))
    limits = np.array(shape[:depth])
    feed = {
        "d": exact_values(rng, shape, dtype),
        "i": rng.integers(-limits, limits, (*batch, depth)),
        "u": exact_values(rng, (*batch, *shape[depth:]), dtype),
    }
    expected = feed["d"].copy()
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
    combine.at(expected, tuple(np.moveaxis(feed["i"], -1, 0)), feed["u"])
    welded = weld(nd_model(feed, reduction), provider, {"ScatterND": 1}, **GENERAL)
    assert_same(run_kernels(welded, feed, provider)[0], expected)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    element_scatters(
        [
            np.bool_,
            np.int8,
            np.uint8,
            np.int16,
            np.uint16,
            np.uint32,
            np.uint64,
            np.float16,
            ml_dtypes.bfloat16,
        ]
    )
)
def test_overwriting_takes_every_fixed_width_type(provider, scatter):
    axis, feed = scatter
    model = elements_model(feed, "none", axis)
    check_parity(
        model, feed, provider, {"ScatterElements": 1}, oracle=reference, fallback=False, **GENERAL
    )


@given(element_scatters(NUMBERS))
def test_mean_counts_the_datum_and_rounds_integers_down(provider, scatter):
    axis, feed = scatter
    adding = elements_model(feed, "add", axis)
    (total,) = reference(adding, feed)
    (count,) = reference(adding, feed | {name: np.ones_like(feed[name]) for name in "du"})
    expected = total // count if total.dtype.kind == "i" else total / count
    model = elements_model(feed, "mean", axis)
    check_parity(model, feed, provider, {"ScatterElements": 1}, oracle=lambda *_: [expected])


def test_mean_does_not_overflow(provider):
    big = np.iinfo(np.int64).max
    feed = {"d": np.array([big, 0]), "i": np.array([0, 0]), "u": np.array([big, big - 3])}
    assert run_kernels(weld(elements_model(feed, "mean"), provider), feed, provider)[
        0
    ].tolist() == [big - 1, 0]


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx has no opset 29")
def test_opset_29_mean_runs_although_onnxruntime_stops_at_28(provider):
    feed = {"d": floats(3, 2), "i": indices(3, 9, 1), "u": floats(9, 2)}
    model = elements_model(feed, "mean")
    model.opset_import[0].version = 29
    skip_before(1, 32)  # its definition has a Cast, which changed at 28
    check_parity(model, feed, provider, {"ScatterElements": 1}, oracle=reference, tolerance=1e-6)


def skewed(rows, count):
    """Half of the updates go to one row."""
    index = indices(rows, count, 1)
    index[::2] = 3
    return index


@pytest.mark.arm
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("width", [1, 3, 47, 100, 1024])
@pytest.mark.parametrize("order", ["skewed", "sorted"])
def test_large_rows_equal_stock_at_any_thread_count(provider, reduction, width, order):
    count = 300_000 // width + 700
    index = skewed(90, count) if order == "skewed" else np.sort(indices(90, count, 1), axis=0)
    updates = floats(count, width) * 0.01 + (reduction == "mul")
    feed = {"d": floats(100, width), "i": index, "u": updates}
    model = elements_model(feed, reduction)
    expected = stock(model, feed)
    for threads, deterministic in ((1, False), (3, True)):
        welded = weld(model, provider, {"ScatterElements": 1}, deterministic=deterministic)
        tolerance = sum_tolerance(provider) * (10 if reduction in ("add", "mul") else 0)
        assert_all_same(run_kernels(welded, feed, provider, threads), expected, tolerance)


@pytest.mark.parametrize("rows", [2, 32, 33, 1000, 70_001])
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_grouping_on_several_threads_keeps_the_order_of_updates(rows, reduction):
    feed = {"d": floats(rows, 16), "i": indices(rows, 40_003, 1), "u": floats(40_003, 16)}
    model = elements_model(feed, reduction)
    welded = weld(model, "cpu", {"ScatterElements": 1}, **GENERAL)
    assert_all_same(run_kernels(welded, feed, "cpu", threads=3), stock(model, feed))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_large_general_scatter_equals_stock(provider, axis):
    feed = {"d": floats(40, 50, 64), "i": indices(40, 39, 50, 64), "u": floats(39, 50, 64)}
    model = elements_model(feed, "add", axis)
    check_parity(model, feed, provider, {"ScatterElements": 1}, tolerance=sum_tolerance(provider))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("shape", [(700, 2, 3), (3, 700, 2), (90, 7, 5)])
def test_general_scatter_with_short_last_axes_equals_stock(provider, shape, axis):
    data = floats(*(size + 1 for size in shape))
    feed = {"d": data, "i": indices(2 * shape[axis], *shape) - shape[axis], "u": floats(*shape)}
    model = elements_model(feed, "add", axis)
    check_parity(model, feed, provider, {"ScatterElements": 1}, tolerance=sum_tolerance(provider))


def test_full_size_index_with_one_row_that_spells_its_target_two_ways(provider):
    index = np.repeat(indices(4, 3000, 1), 32, axis=1)
    index[2999] = [-3, 1] * 16
    feed = {"d": floats(4, 32), "i": index, "u": floats(3000, 32)}
    check_parity(
        elements_model(feed, "add"), feed, provider, None, tolerance=sum_tolerance(provider)
    )


@pytest.mark.parametrize("reduction", ["max", "min"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_nan_survives_later_updates(provider, reduction, deterministic):
    feed = {"d": floats(2, 64), "i": np.zeros((2000, 1), np.int64), "u": floats(2000, 64)}
    feed["u"][700, 5] = np.nan
    welded = weld(elements_model(feed, reduction), provider, deterministic=deterministic)
    assert np.argwhere(np.isnan(run_kernels(welded, feed, provider)[0])).tolist() == [[0, 5]]


@pytest.mark.parametrize("count", [5, 50_000])
@pytest.mark.parametrize("bad", [7, -8, 2**62, -(2**63)])
@pytest.mark.parametrize("reduction", ["none", "add", "mean"])
def test_bad_index_is_named_and_leaves_the_session_usable(provider, count, bad, reduction):
    feed = {"d": floats(7, 16), "i": indices(7, count, 1), "u": floats(count, 16)}
    model = elements_model(feed, reduction)
    model.graph.node[-1].name = "pool"
    runner = session(weld(model, provider), provider)
    before = runner.run(None, feed)
    wrong = feed["i"].copy()
    wrong[-2] = bad
    with pytest.raises(Exception, match=rf"'pool'.*index {bad} is out of range \[-7, 6\]"):
        runner.run(None, feed | {"i": wrong})
    assert_all_same(runner.run(None, feed), before, 10 * sum_tolerance(provider))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_unchecked_bad_index_is_skipped_on_cuda(cuda, reduction, deterministic):
    feed = {"d": floats(7, 16), "i": np.array([[1], [99], [-99], [2]]), "u": floats(4, 16)}
    model = elements_model(feed, reduction)
    expected = stock(model, feed | {name: feed[name][[0, 3]] for name in "iu"})
    welded = weld(model, cuda, index_check=False, deterministic=deterministic)
    assert_all_same(run_kernels(welded, feed, cuda), expected)


@pytest.mark.parametrize("deterministic", [False, True])
def test_cuda_graph_replays_follow_the_index(cuda, deterministic):
    feed = {"d": floats(50, 32), "i": indices(50, 9000, 1), "u": floats(9000, 32)}
    model = elements_model(feed, "add")
    replay = CapturedRun(weld(model, cuda, deterministic=deterministic), feed, [feed["d"]])
    for seed in range(5):
        feed["i"] = indices(50, 9000, 1, seed=seed)
        assert_all_same(replay(feed), stock(model, feed), 1e-4)


@pytest.mark.parametrize("stored_width", [1, 24])
def test_deterministic_runs_give_the_same_bits(provider, stored_width):
    feed = {"d": floats(9, 24), "i": indices(9, 40_000, stored_width), "u": floats(40_000, 24)}
    runner = session(weld(elements_model(feed, "add"), provider, deterministic=True), provider)
    assert len({runner.run(None, feed)[0].tobytes() for _ in range(8)}) == 1


@pytest.mark.one_isa
@pytest.mark.slow
@pytest.mark.heavy
def test_more_than_2_to_the_31_elements(provider):
    width = 2**20
    model = parse(
        f"""(int64[2] shape, int64[2,1] i, uint8[2,{width}] u) => (uint8[3,1] y)
        <int64[2] ends = {{1, {width}}},
         int64[3,2] probes = {{2050, 9, 2049, {width - 1}, 3, 0}}> {{
            zeros = ConstantOfShape<value = uint8[1] {{4}}>(shape)
            ix = Expand(i, ends)
            all = ScatterElements(zeros, ix, u)
            some = GatherND(all, probes)
            last = Constant<value_ints = [1]>()
            y = Unsqueeze(some, last)
        }}"""
    )
    feed = {
        "shape": np.array([2051, width]),
        "i": np.array([[2050], [3]]),
        "u": indices(200, 2, width, dtype=np.uint8),
    }
    (y,) = run_kernels(weld(model, provider, {"ScatterElements": 1}), feed, provider)
    assert y.ravel().tolist() == [feed["u"][0, 9], 4, feed["u"][1, 0]]
