"""Gathers and scatters along an axis other than the first."""

import pytest
from harness import (
    CapturedRun,
    assert_all_same,
    check_parity,
    custom_ops,
    floats,
    indices,
    parse,
    run_kernels,
    session,
    standard_ops,
    stock,
    sum_tolerance,
    weld,
)

import ortweld

pytestmark = pytest.mark.kernel
ROWS, EDGES = 30, 200
CONSTANTS = "<int64[3] column = {1, -1, 1}, int64[3] wide = {1, 1, 8}, float low = {-9}>"
SHARED = """g = Gather<axis = 1>(x, src) c = Reshape(w, column) m = Mul(g, c)
    d = Reshape(dst, column) s = Shape(m) i = Expand(d, s)"""


def batch_first(scatter, width="C"):
    return parse(
        f"""(float[B,N,{width}] x, float[E] w, int64[E] src, int64[E] dst) => (float[B,N,?] y)
        {CONSTANTS} {{ {SHARED} {scatter} }}"""
    )


def shared_feed(batch=3, edges=EDGES, width=8):
    src, dst = (indices(2 * ROWS, edges, seed=seed) - ROWS for seed in (1, 2))
    return {"x": floats(batch, ROWS, width), "w": floats(edges, seed=3), "src": src, "dst": dst}


SUM = 'y = ScatterElements<axis = 1, reduction = "add">(x, i, m)'
MAXIMUM = """f = Expand(low, s) start = ScatterElements<axis = 1, reduction = "min">(x, i, f)
    y = ScatterElements<axis = -2, reduction = "max">(start, i, m)"""


@pytest.mark.parametrize(("batch", "edges"), [(3, EDGES), (1, EDGES), (3, 1), (3, 0), (0, 5)])
@pytest.mark.parametrize("scatter", [SUM, MAXIMUM])
@pytest.mark.parametrize("width", [8, "C"])
def test_a_batch_shares_its_edges(provider, scatter, width, batch, edges):
    model, feed = batch_first(scatter, width), shared_feed(batch, edges)
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=sum_tolerance(provider))
    assert standard_ops(welded).keys() <= {"Reshape"}


@pytest.mark.parametrize("name", ["src", "dst"])
@pytest.mark.parametrize("bad", [ROWS, -ROWS - 1])
def test_an_index_cannot_reach_into_another_entry_of_the_batch(provider, name, bad):
    feed = shared_feed()
    feed[name][7] = bad
    runner = session(weld(batch_first(SUM), provider, {"Compute": 1}), provider)
    with pytest.raises(Exception, match=rf"index {bad} is out of range \[-{ROWS}, {ROWS - 1}\]"):
        runner.run(None, feed)


@pytest.mark.parametrize(("last", "is_checked"), [(5, False), (-6, False), (6, True), (-7, True)])
def test_constant_edges_that_fit_are_not_checked_in_each_run(last, is_checked):
    model = parse(
        f"""(float[B,6,8] x) => (float[B,6,8] y)
        <int64[3] src = {{0, 2, 2}}, int64[1,3,1] dst = {{1, 1, {last}}}> {{
            g = Gather<axis = 1>(x, src) m = Abs(g) s = Shape(m) i = Expand(dst, s) {SUM} }}"""
    )
    (node,) = (n for n in weld(model, "cuda", {"Compute": 1}).graph.node if n.op_type == "Compute")
    assert all(attribute.name != "check" for attribute in node.attribute) == is_checked


OWN_EDGES = parse(
    f"""(float[B,N,8] x, int64[A,E,1] src, int64[A,E,1] dst) => (float[B,N,8] y) {CONSTANTS} {{
        j = Expand(src, wide) g = GatherElements<axis = 1>(x, j) m = Abs(g) i = Expand(dst, wide)
        {SUM} }}"""
)


def own_feed(batch, indexed):
    src, dst = (indices(ROWS, indexed, EDGES, 1, seed=seed) for seed in (1, 2))
    return {"x": floats(batch, ROWS, 8), "src": src, "dst": dst}


@pytest.mark.parametrize("indexed", [4, 2, 1])
def test_each_entry_has_its_own_edges_and_the_last_may_have_none(provider, indexed):
    feed, tolerance = own_feed(4, indexed), sum_tolerance(provider)
    welded = check_parity(OWN_EDGES, feed, provider, {"Compute": 1}, tolerance=tolerance)
    assert not standard_ops(welded)


def test_an_index_with_a_larger_batch_fails_the_run(provider):
    runner = session(weld(OWN_EDGES, provider, {"Compute": 1}), provider)
    with pytest.raises(Exception, match="Compute node"):
        runner.run(None, own_feed(2, 3))


def test_an_index_is_stretched_over_heads(provider):
    model = parse(
        """(float[B,H,N,8] x, int64[B,1,E,1] chosen) => (float[B,H,E,8] y)
        <int64[1] one = {1}, int64[2] row = {1, 8}> {
            h = Shape<start = 1, end = 2>(x) s = Concat<axis = 0>(one, h, row)
            i = Expand(chosen, s) y = GatherElements<axis = 2>(x, i) }"""
    )
    feed = {"x": floats(2, 3, ROWS, 8), "chosen": indices(ROWS, 2, 1, 9, 1)}
    assert not standard_ops(check_parity(model, feed, provider, {"Compute": 1}))


def test_single_elements_are_left_to_the_general_scatter():
    assert "ScatterElements" in custom_ops(ortweld.rewrite(batch_first(SUM, width=1)).model)


def test_a_batch_can_be_captured(cuda):
    model, feed = batch_first(SUM), shared_feed()
    run = CapturedRun(weld(model, cuda, {"Compute": 1}), feed, stock(model, feed))
    for seed in range(3):
        feed["dst"] = indices(ROWS, EDGES, seed=seed)
        assert_all_same(run(feed), stock(model, feed), 1e-4)


@pytest.mark.parametrize(("op", "keeps"), [("ReduceMean", 0), ("ReduceSum", 1)])
def test_a_few_stacked_layers_are_added_up_on_cuda(provider, op, keeps):
    model = parse(
        f"""(float[3,N,8] x, float[N,8] h, int64[E] src, int64[E] dst) => (float[] y, float[E,8] m)
        <int64[1] first = {{0}}> {{
            a = Gather(h, src) b = Gather(h, dst) m = Mul(a, b)
            y = {op}<keepdims = {keeps}>(x, first) }}"""
    )
    feed = {"x": floats(3, ROWS, 8), "h": floats(ROWS, 8)}
    feed |= {"src": indices(ROWS, EDGES), "dst": indices(ROWS, EDGES, seed=2)}
    welded = weld(model, "cuda")
    assert op not in standard_ops(welded)
    assert op in standard_ops(weld(model, "cpu"))
    assert op in standard_ops(weld(model, "cuda", dims={"N": 100}))
    assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 1e-6)
