"""Assignment by a mask, masked_scatter, and edges that a mask filters before a scatter."""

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
    session,
    standard_ops,
    stock,
    weld,
)
from spellings import exported

import ortweld

EXPORTS = [
    *(
        f"{name}_{exporter}"
        for name in ("mask_both_sides", "mask_rows", "mask_layer", "mask_positions")
        for exporter in ("legacy", "dynamo")
    ),
    *(
        f"{name}_{exporter}"
        for name in ("masked_scatter", "mask_no_loops", "mask_cutoff", "mask_gcn")
        for exporter in ("legacy", "dynamo")
    ),
    "mask_fill_dynamo",
]
PADDING = -2147441243
DENSITIES = [0, 0.02, 0.5, 1]

ROOT_TOLERANCE = 1e-6  # older releases approximate Sqrt
ASSIGN = """
(float[N, C] y, float[N, C] x, bool[N, C] mask) => (float[N, C] z) {
    found = NonZero(mask)  i = Transpose(found)  kept = GatherND(x, i)
    root = Sqrt(kept)  u = Mul(root, kept)  z = ScatterND(y, i, u)
}
"""
FILL_ROWS = """
(T[B, S, 6] y, T[K, 6] v, bool[B, S] mask) => (T[B, S, 6] z)
<int64[1] last = {-1}, int64[1] zero = {0}> {
    column = Unsqueeze(mask, last)  shape = Shape(y)  whole = Expand(column, shape)
    found = NonZero(whole)  i = Transpose(found)  count = Shape<end = 1>(i)
    flat = Reshape(v, last)  u = Slice(flat, zero, count)  z = ScatterND(y, i, u)
}
"""
EDGES = """
(float[N, 32] x, int64[E] src, int64[E] dst, float[E, 1] w, bool[E] mask) => (float[N, 32] y)
<int64[1] last = {-1}, int64[1] zero = {0}> {
    FILTERS
    rows = Gather(x, s)  MESSAGES  i = Unsqueeze(d, last)
    y = ScatterND<reduction = "REDUCTION">(x, i, m)
}
"""
FILTERS = {
    "nonzero": "f = NonZero(mask) k = Squeeze(f, zero) s = Gather(src, k) d = Gather(dst, k) "
    "v = Gather(w, k)",
    "compress": "s = Compress(src, mask) d = Compress(dst, mask) v = Compress<axis = 0>(w, mask)",
}
SCALED, GATED = "m = Mul(rows, v)", "a = Mul(rows, v)  b = Tanh(a)  m = Mul(b, rows)"
LAYER = """
(float[B, S, 8] x, bool[B, S] mask, float[8, W] a, float[W, 8] b) => (float[B, S, 8] z) {
    found = NonZero(mask)  i = Transpose(found)  kept = GatherND(x, i)
    hidden = MatMul(kept, a)  active = Relu(hidden)  u = MatMul(active, b)  z = ScatterND(x, i, u)
}
"""


def flags(density, *shape, seed=2):
    return np.random.default_rng(seed).random(shape) < density


def edge_model(filters="nonzero", messages=SCALED, reduction="add"):
    text = EDGES.replace("FILTERS", FILTERS[filters]).replace("MESSAGES", messages)
    return parse(text.replace("REDUCTION", reduction))


def edge_feed(density, edges=3000, nodes=50):
    """What the mask drops is out of range, or no number."""
    mask = flags(density, edges)
    return {
        "x": floats(nodes, 32),
        "src": np.where(mask, indices(2 * nodes, edges) - nodes, 10**12),
        "dst": np.where(mask, indices(2 * nodes, edges, seed=3) - nodes, -(10**12)),
        "w": np.where(mask[:, None], floats(edges, 1), np.nan).astype(np.float32),
        "mask": mask,
    }


def parity(model, feed, provider, tolerance=0.0, **options):
    welded = check_parity(model, feed, provider, None, tolerance=tolerance, **options)
    assert not standard_ops(welded).keys() & {"NonZero", "Compress", "GatherND", "ScatterND"}
    return welded


@pytest.mark.kernel
@pytest.mark.parametrize("name", EXPORTS)
def test_export(provider, name):
    model, feed, expected = exported(name)
    welded = weld(model, provider)
    assert "NonZero" not in standard_ops(welded)
    assert_same(*run_kernels(welded, feed, provider), expected, 1e-5)
    assert_same(*stock(welded, feed), expected, 1e-5)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_for_cuda_needs_no_host_and_runs_on_the_cpu(name):
    model, feed, expected = exported(name)
    result = ortweld.rewrite(model, "cuda")
    assert result.report.capture_blockers == []
    assert_same(*run_kernels(result.model, feed, "cpu"), expected, 1e-5)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_captured_export_follows_its_mask(cuda, name):
    model, feed, expected = exported(name)
    welded = weld(model, cuda)
    run = CapturedRun(welded, feed, [expected])
    changed = {key: 0.7 - x if key == "t" else x[..., ::-1].copy() for key, x in feed.items()}
    for given in (feed, feed, changed, feed):
        assert_all_same(run(given), stock(welded, given), 1e-4)


@pytest.mark.kernel
@pytest.mark.parametrize("density", DENSITIES)
def test_elementwise_work_is_one_node(provider, density):
    mask = flags(density, 300, 251)
    x = np.where(mask, np.abs(floats(300, 251)), -1).astype(np.float32)
    feed = {"y": floats(300, 251, seed=1), "x": x, "mask": mask}
    welded = parity(parse(ASSIGN), feed, provider, ROOT_TOLERANCE)
    assert [node.op_type for node in welded.graph.node] == ["Compute"]


@pytest.mark.kernel
@pytest.mark.parametrize("shapes", [((5, 9), (4, 7)), ((4, 7), (6, 8)), ((3, 7), (4, 5))])
def test_tensors_need_not_have_the_masks_shape(provider, shapes):
    mask = flags(0.5, 4, 7)
    mask[3:] = mask[:, 5:] = False
    feed = {"y": floats(*shapes[0]), "x": np.abs(floats(*shapes[1])), "mask": mask}
    parity(parse(ASSIGN), feed, provider, ROOT_TOLERANCE)


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["x", "y"])
def test_a_mask_that_chooses_beyond_a_tensor_fails(provider, name):
    feed = {"y": floats(4, 7), "x": floats(4, 7), "mask": flags(1, 4, 7), name: floats(4, 6)}
    with pytest.raises(Exception, match=r"index 6 is out of range \[-6, 5\]"):
        run_kernels(weld(parse(ASSIGN), provider), feed, provider)


@pytest.mark.kernel
@pytest.mark.parametrize("density", DENSITIES)
@pytest.mark.parametrize(
    ("name", "dtype"), [("float", np.float32), ("float16", np.float16), ("int64", np.int64)]
)
def test_masked_scatter_takes_rows_in_order(provider, name, dtype, density):
    mask = flags(density, 3, 5000)
    feed = {"y": 9 * floats(3, 5000, 6), "v": 9 * floats(mask.sum(), 6, seed=1)}
    feed = {key: x.astype(dtype) for key, x in feed.items()}
    parity(parse(FILL_ROWS.replace("T[", f"{name}[")), feed | {"mask": mask}, provider)


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(1, 9), (3, 1), (3, 0)])
def test_masked_scatter_broadcasts_its_mask(provider, shape):
    feed = {"y": floats(3, 9 * bool(shape[1]), 6), "v": floats(40, 6), "mask": flags(0.6, *shape)}
    parity(parse(FILL_ROWS.replace("T[", "float[")), feed, provider)


@pytest.mark.kernel
def test_masked_scatter_fails_with_too_few_rows(provider):
    feed = {"y": floats(2, 4, 6), "v": floats(7, 6), "mask": flags(1, 2, 4)}
    welded = weld(parse(FILL_ROWS.replace("T[", "float[")), provider)
    with pytest.raises(Exception, match="index 7 is out of range"):
        run_kernels(welded, feed, provider)


@pytest.mark.kernel
@pytest.mark.parametrize("density", DENSITIES)
@pytest.mark.parametrize(
    ("filters", "messages", "reduction"),
    [("nonzero", SCALED, "add"), ("compress", GATED, "add"), ("nonzero", GATED, "max")],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_dropped_edges_are_never_read(
    provider, filters, messages, reduction, density, deterministic
):
    model = edge_model(filters, messages, reduction)
    welded = parity(model, edge_feed(density), provider, 1e-4, deterministic=deterministic)
    assert any(" pad" in text for text in programs(welded)) == (provider == "cuda")


@pytest.mark.kernel
@pytest.mark.parametrize("edges", [0, 1, 70_000])
def test_any_number_of_edges(provider, edges):
    parity(edge_model(), edge_feed(0.9, edges, nodes=2000), provider, 1e-4)


@pytest.mark.kernel
@pytest.mark.parametrize("filters", list(FILTERS))
def test_edges_beyond_the_mask_are_dropped(provider, filters):
    feed = edge_feed(0.5, 100)
    parity(edge_model(filters), feed | {"mask": feed["mask"][:80]}, provider, 1e-4)


@pytest.mark.kernel
def test_compress_ignores_a_longer_mask(provider):
    feed = edge_feed(0.5, 100)
    parity(edge_model("compress"), feed | {"mask": np.append(feed["mask"], True)}, provider, 1e-4)


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["src", "dst"])
@pytest.mark.parametrize("messages", [SCALED, GATED])
@pytest.mark.parametrize("bad", [50, PADDING])
def test_a_bad_index_that_is_kept_fails(provider, name, messages, bad):
    feed = edge_feed(0.5)
    feed[name][np.flatnonzero(feed["mask"])[-1]] = bad
    runner = session(weld(edge_model(messages=messages), provider), provider)
    with pytest.raises(Exception, match=r"index (50|-214744124[23]) is out of range"):
        runner.run(None, feed)


@pytest.mark.kernel
@pytest.mark.parametrize("messages", [SCALED, GATED])
def test_without_a_mask_the_padding_is_a_bad_index(provider, messages):
    text = EDGES.replace("FILTERS", "s = Identity(src) d = Identity(dst) v = Identity(w)")
    model = parse(text.replace("MESSAGES", messages).replace("REDUCTION", "add"))
    feed = edge_feed(1) | {"src": np.full(3000, PADDING)}
    with pytest.raises(Exception, match=f"index {PADDING} is out of range"):
        run_kernels(weld(model, provider), feed, provider)


def test_a_long_mask_is_padded_at_first_and_under_capture(cuda):
    model, feed = edge_model(), edge_feed(0.01, 600_000, nodes=500)
    welded, expected = weld(model, cuda), stock(model, feed)
    runner, captured = session(welded, cuda), CapturedRun(welded, feed, expected)
    for _ in range(3):
        assert_all_same(runner.run(None, feed), expected, 1e-3)
        assert_all_same(captured(feed), expected, 1e-3)


def test_captured_edges_at_each_density(cuda):
    model = edge_model(messages=GATED)
    run = CapturedRun(weld(model, cuda), edge_feed(0.5), [floats(50, 32)])
    for feed in map(edge_feed, [0.5, *DENSITIES]):
        assert_all_same(run(feed), stock(model, feed), 1e-4)


@pytest.mark.kernel
@pytest.mark.parametrize("density", DENSITIES)
@pytest.mark.parametrize("width", [32, 5000])
def test_a_layer_on_chosen_tokens(provider, width, density):
    model = parse(LAYER.replace("W", str(width)))
    mask = flags(density, 3, 70)
    x = np.where(mask[..., None], floats(3, 70, 8), np.inf).astype(np.float32)
    feed = {"x": x, "mask": mask, "a": floats(8, width) / 8, "b": floats(width, 8) / 8}
    parity(model, feed, provider, 1e-3)


def test_a_large_product_is_padded_only_if_it_has_few_rows():
    model = parse(LAYER.replace("W", "5000"))
    assert "a large product would also multiply" in reasons(model, "cuda")
    assert ortweld.rewrite(model, "cuda").report.capture_blockers
    assert ortweld.rewrite(model, "cuda", dims={"B": 2, "S": 64}).report.capture_blockers == []


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("messages", "reader"),
    [
        ("mean = ReduceMean(rows, zero)  m = Sub(rows, mean)", "ReduceMean"),
        ("n = Shape(s)  count = Cast<to = 1>(n)  m = Div(rows, count)", "Cast"),
        ("a = Constant<value_int = 0>()  m = CumSum(rows, a)", "CumSum"),
        ("half = Abs(s)  m = Gather(x, half)", "Gather"),
        ("m = Softmax<axis = 0>(rows)", "Softmax"),
    ],
)
def test_no_padding_where_it_would_be_seen(provider, messages, reader):
    model, feed = edge_model(messages=messages), edge_feed(0.5, 200)
    feed["src"] = np.maximum(feed["src"], -49)
    assert f"the host waits for its count: {reader} node" in reasons(model, "cuda")
    welded = parity(model, feed, provider, 1e-3)
    assert not any(" pad" in text for text in programs(welded))


def test_padding_is_taken_back_if_stock_keeps_the_scatter():
    result = ortweld.rewrite(edge_model(), "cuda", only=["masks"])
    assert "ScatterND" in standard_ops(result.model)
    assert not any(" pad" in text for text in programs(result.model))
    assert any("would not skip padding" in each.reason for each in result.report.applied)


def test_a_mask_that_is_expanded_to_its_own_shape_is_taken_at_once():
    model = parse("""
    (float[N] x) => (float[N] z) <float half = {0.5}, int64[1] zero = {0}> {
        mask = Greater(x, half)  found = NonZero(mask)  i = Transpose(found)
        kept = GatherND(x, i)  u = Log(kept)  shape = Shape(x)  whole = Expand(mask, shape)
        again = NonZero(whole)  j = Transpose(again)  count = Shape<end = 1>(j)
        taken = Slice(u, zero, count)  z = ScatterND(x, j, taken)
    }""")
    check_parity(model, {"x": floats(99)}, "cpu", {"Compute": 1}, tolerance=1e-6)


@pytest.mark.kernel
@pytest.mark.parametrize("density", DENSITIES)
def test_rows_are_assigned_by_a_filtered_index(provider, density):
    model = parse("""
    (float[N, 4] x, int64[E] dst, float[E, 4] u, bool[E] mask) => (float[N, 4] y)
    <int64[1] last = {-1}> {
        found = NonZero(mask)  k = Transpose(found)  d = GatherND(dst, k)  v = GatherND(u, k)
        i = Unsqueeze(d, last)  y = ScatterND(x, i, v)
    }""")
    feed = {"x": floats(90, 4), "dst": np.arange(80) - 40, "u": floats(80, 4, seed=1)}
    check_parity(model, feed | {"mask": flags(density, 80)}, provider, None)
    assert ortweld.rewrite(model, "cuda").report.capture_blockers == []


@pytest.mark.parametrize("density", DENSITIES)
def test_a_filter_without_a_scatter_is_compacted_on_the_cpu_alone(density):
    text = """(float[N, C] x, bool[N, C] mask) => (float[K] y) {
        found = NonZero(mask)  i = Transpose(found)  y = GatherND(x, i) }"""
    parity(parse(text), {"x": floats(70, 9), "mask": flags(density, 70, 9)}, "cpu")
    assert not ortweld.rewrite(parse(text), "cuda").report.changed
    assert not ortweld.rewrite(parse(text.replace("N, C", "7, 9")), "cpu").report.changed


def test_a_compacted_length_is_not_taken_from_the_definition():
    """Only the shape of one filter is read."""
    messages = "m = Mul(rows, v)  all = Gather(x, src)  some = Gather(all, k)  size = Shape(some)"
    text = EDGES.replace("FILTERS", FILTERS["nonzero"]).replace("MESSAGES", messages)
    text = text.replace("REDUCTION", "add").replace("32] y)", "32] y, int64[2] count)")
    model = parse(text.replace("    y = Scatter", "    count = Neg(size)  y = Scatter"))
    parity(model, edge_feed(0.5) | {"src": indices(50, 3000)}, "cpu")
    assert ortweld.rewrite(model, "cpu").report.counts()["masks"] == 1


@pytest.mark.kernel
@pytest.mark.parametrize("other", ["", ", float[B, S, 6] y"], ids=["unread", "read again"])
def test_masked_scatter_overwrites_only_a_start_that_is_not_read_again(provider, other):
    text = FILL_ROWS.replace("T[", "float[").replace("] y,", "] x,").replace("] z)", f"] z{other})")
    model = parse(text.replace("column =", "y = Neg(x)  column ="))
    feed = {"x": floats(3, 50, 6), "v": floats(150, 6, seed=1), "mask": flags(0.3, 3, 50)}
    check_parity(model, feed, provider, {"ComputeInPlace": 1})


def test_rows_without_elements_are_assigned_before_reshape_allows_zeros():
    model = parse(
        """(float[N, C] x, bool[N] mask) => (float[N, C] y) <int64 down = {0}> {
            found = NonZero(mask)  i = Transpose(found)  kept = GatherND(x, i)
            sums = CumSum(kept, down)  y = ScatterND(x, i, sums) }""",
        opset=13,
    )
    welded = weld(model, "cuda")
    assert "ScatterND" not in standard_ops(welded)
    for columns, density in ((0, 1), (3, 0), (3, 0.5)):
        feed = {"x": floats(6, columns), "mask": flags(density, 6)}
        assert_all_same(stock(welded, feed), stock(model, feed))
