"""tf2onnx's and jax2onnx's segment reductions, block updates and windows."""

import numpy as np
import pytest
from harness import (
    CapturedRun,
    assert_all_same,
    assert_same,
    check_parity,
    floats,
    indices,
    parse,
    programs,
    reasons,
    run_kernels,
    standard_ops,
    stock,
    weld,
)
from spellings import exported

import ortweld

pytestmark = pytest.mark.kernel

EXPORTS = {
    **{f"segment_{name}_tf2onnx": "scatter" for name in ("sum", "mean", "max", "sorted_mean")},
    **{f"jax_{name}_jax2onnx": "scatter" for name in ("sum", "mean", "max", "layer")},
    **{
        f"jax_{name}_jax2onnx": "update_slice"
        for name in ("update_slice", "set_block", "add_block")
    },
    **dict.fromkeys(("jax_slices_jax2onnx", "jax_windows_jax2onnx", "unfold_dynamo"), "window"),
}
SEGMENTS = """
(float[E, 3] data, int64[E] ids, float[N] like) => (float[N, 3] y, float[E, 1] norms)
<int64[1] zero = {0}, int64[1] one = {1}, int64 first = {0}, int64 step = {1},
 float[1, 3] fill = {FILL, FILL, FILL}> {
    e = Shape(ids)  ordered, order = TopK<largest = 0>(ids, e)
    distinct, starts, segment, counts = Unique(ordered)  widest = ReduceMax<axes = [0]>(counts)
    length = Squeeze(e, zero)  counting = Range(first, length, step)
    size = Gather(counts, segment)  place = Mod(counting, size)
    r = Unsqueeze(ordered, one)  c = Unsqueeze(place, one)  cells = Concat<axis = 1>(r, c)
    n = Shape(like)  shape = Concat<axis = 0>(n, widest)
    nobody = ConstantOfShape<value = int64[1] {-1}>(shape)
    members = ScatterND(nobody, cells, order)
    padded = Concat<axis = 0>(data, fill)  table = Gather(padded, members)
    y = REDUCE<axes = [1], keepdims = 0>(table)
    a, b, d = Split<axis = 1>(data)  pair = Concat<axis = 1>(a, d)
    norms = ReduceL2<axes = [1]>(pair)
}
"""
BLOCK = """
(T[H, W, C] x, T[H2, W2, C] u, int64[2] corner) => (T[H, W, C] y)
<int64 zero = {0}, int64 one = {1}, int64[2] down = {1, 2}, int64[2] across = {0, 2},
 int64[1] single = {1}> {
    sizes = Shape<end = 2>(u)  h = Gather(sizes, zero)  w = Gather(sizes, one)
    space = Concat<axis = 0>(sizes, single)
    r = Range(zero, h, one)  r1 = Unsqueeze(r, down)  rows = Expand(r1, space)
    c = Range(zero, w, one)  c1 = Unsqueeze(c, across)  columns = Expand(c1, space)
    grid = Concat<axis = 2>(ORDER)  i = Add(grid, corner)
    y = ScatterND<reduction = "HOW">(x, i, u)
}
"""
WINDOWS = """
(float[B, L, 2] x, INDEX[K] starts) => (float[B, K, 9, 2] y)
<INDEX zero = {0}, INDEX step = {STEP}, INDEX end = {END}, int64[1] last = {-1}> {
    column = Unsqueeze(starts, last)  within = Range(zero, end, step)  i = Add(column, within)
    y = Gather<axis = 1>(x, i)
}
"""


def segment_model(reduce, fill):
    return parse(SEGMENTS.replace("REDUCE", reduce).replace("FILL", fill), opset=15)


def block_model(how="none", name="float", order="rows, columns"):
    return parse(BLOCK.replace("HOW", how).replace("T[", f"{name}[").replace("ORDER", order))


def window_model(index="int64", step=1):
    text = WINDOWS.replace("STEP", str(step)).replace("END", str(9 * step))
    return parse(text.replace("INDEX", index))


def has(model, instruction):
    return any(f" = {instruction} " in text for text in programs(model))


@pytest.mark.parametrize(("name", "instruction"), EXPORTS.items())
def test_export(provider, name, instruction):
    model, feed, expected = exported(name)
    welded = weld(model, provider)
    assert not standard_ops(welded).keys() & {"NonZero", "TopK", "Unique", "ScatterND"}
    assert has(welded, instruction) or "ScatterElements" in {n.op_type for n in welded.graph.node}
    assert_same(*run_kernels(welded, feed, provider), expected, 1e-5)
    assert_same(*stock(welded, feed), expected, 1e-5)


@pytest.mark.parametrize("name", [name for name in EXPORTS if name.startswith("jax")])
def test_a_jax_export_is_captured(cuda, name):
    model, feed, expected = exported(name)
    run = CapturedRun(weld(model, cuda), feed, [expected])
    for given in (feed, feed, {key: x[::-1].copy() for key, x in feed.items()}):
        assert_all_same(run(given), stock(model, given), 1e-4)


@pytest.mark.parametrize("name", ["jax_max_jax2onnx", "jax_layer_jax2onnx"])
def test_jax_gathers_only_what_it_keeps(provider, name):
    model, feed, expected = exported(name)
    is_dropped = (feed["segments"] < 0) | (feed["segments"] > 11)
    feed["sources"][is_dropped] = 1000
    welded = weld(model, provider)
    assert any(" = tanh " in text and " = scatter " in text for text in programs(welded))
    assert_same(*run_kernels(welded, feed, provider), expected, 1e-5)


@pytest.mark.parametrize("extra", [0, 5])
@pytest.mark.parametrize(
    ("reduce", "fill", "opset"),
    [("ReduceProd", "1", 16), ("ReduceMax", "-inf", 18), ("ReduceMin", "inf", 18)],
)
def test_segments_raise_the_opset(provider, reduce, fill, opset, extra):
    feed = {"data": floats(40 + extra, 3), "ids": indices(9, 40), "like": floats(11)}
    welded = check_parity(segment_model(reduce, fill), feed, provider, None, tolerance=1e-5)
    assert "Unique" not in standard_ops(welded)
    assert welded.opset_import[0].version == opset


def test_segments_whose_padding_counts_are_left():
    assert "padded with a value that counts" in reasons(segment_model("ReduceMax", "0"))


def test_a_segment_out_of_range_fails(provider):
    feed = {"data": floats(3, 3), "ids": np.array([0, 4, 1]), "like": floats(4)}
    with pytest.raises(Exception, match="index 4 is out of range"):
        run_kernels(weld(segment_model("ReduceProd", "1"), provider), feed, provider)


@pytest.mark.parametrize("corner", [(0, 0), (80, 3), (-90, -40), (-5, -11), (7, 70)])
@pytest.mark.parametrize(
    ("how", "name", "dtype"),
    [("none", "float", np.float32), ("none", "float16", np.float16), ("max", "float", np.float32)],
)
def test_a_block_wraps_as_its_coordinates_do(provider, how, name, dtype, corner):
    x, u = floats(170, 100, 24, dtype=dtype), floats(90, 30, 24, seed=1, dtype=dtype)
    feed = {"x": x, "u": u, "corner": np.array(corner)}
    assert has(check_parity(block_model(how, name), feed, provider, None), "update_slice")


@pytest.mark.parametrize("block", [(3, 8, 1), (0, 4, 2), (2, 0, 2), (1, 1, 3)])
def test_blocks_of_odd_sizes(provider, block):
    feed = {"x": floats(5, 8, block[2]), "u": floats(*block, seed=1), "corner": np.array([1, 0])}
    check_parity(block_model("add"), feed, provider, None)


@pytest.mark.parametrize("corner", [(3, 0), (0, -9), (2**63 - 2, 0)])
def test_a_block_out_of_range_fails(provider, corner):
    feed = {"x": floats(5, 8, 2), "u": floats(3, 4, 2), "corner": np.array(corner)}
    with pytest.raises(Exception, match="is out of range"):
        run_kernels(weld(block_model(), provider), feed, provider)


def test_a_transposed_grid_is_no_block():
    assert not has(ortweld.rewrite(block_model(order="columns, rows"), "cpu").model, "update_slice")


@pytest.mark.parametrize("count", [0, 1, 9000])
@pytest.mark.parametrize(("index", "dtype"), [("int64", np.int64), ("int32", np.int32)])
def test_windows_wrap_as_their_indices_do(provider, index, dtype, count):
    feed = {"x": floats(3, 50, 2), "starts": indices(92, count, dtype=dtype) - 50}
    assert has(check_parity(window_model(index), feed, provider, {"Compute": 1}), "window")


def test_a_window_out_of_range_fails():
    feed = {"x": floats(3, 50, 2), "starts": np.array([0, 42])}
    with pytest.raises(Exception, match="index 50 is out of range"):
        run_kernels(weld(window_model(), "cpu"), feed, "cpu")


def test_jax_clamps_each_index_of_a_window(provider):
    model, feed, _ = exported("jax_slices_jax2onnx")
    feed["starts"] = np.array([-500, -105, 90, 2**31 - 3, 100], np.int32)
    check_parity(model, feed, provider, None)


def test_windows_with_gaps_are_no_windows():
    assert not has(ortweld.rewrite(window_model(step=2), "cpu").model, "window")
