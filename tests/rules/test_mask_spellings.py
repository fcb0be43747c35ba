"""Assignments by a mask that accumulate, take its coordinates apart, or lie in a loop."""

import numpy as np
import pytest
from harness import check_parity, floats, parse, programs, standard_ops

import ortweld

CONSTANTS = """<int64[1] first = {0}, int64[1] second = {1}, int64[1] last = {-1},
    int64[1] third = {2}, int64[2] halves = {1, 1}, bool yes = {1}>"""
# As the dynamo exporter writes `y.index_put((mask,), u, accumulate=True)`.
ACCUMULATE = """(T[N, 6] y, T[N, 6] x, T[1] c, bool[N, 6] mask) => (T[N, 6] z) CONSTANTS {
    f = NonZero(mask)  k = Transpose(f)  kept = GatherND(x, k)
    shape = Shape(y)  whole = Expand(mask, shape)  found = NonZero(whole)  i = Transpose(found)
    flat = Reshape(mask, last)  ones = Cast<to = 7>(flat)  count = ReduceSum(ones)
    spread = Expand(SOURCE, count)  u = Reshape(spread, last)
    z = ScatterND<reduction = "add">(y, i, u) }""".replace("CONSTANTS", CONSTANTS)
TUPLE = """(float[N, C] y, float[N, C] x, bool[N, C] mask) => (float[N, C] z) CONSTANTS {
    found = NonZero(mask)  k = Transpose(found)  p, q = Split<axis = 1>(k, halves)
    i = Squeeze(p, second)  j = Squeeze(q, second)
    a = Unsqueeze(i, last)  b = Unsqueeze(j, last)  cells = Concat<axis = -1>(a, b)
    READ  u = Mul(kept, kept)  z = ScatterND(y, cells, u) }""".replace("CONSTANTS", CONSTANTS)
READS = {
    "dynamo": "kept = GatherND(x, cells)",
    "legacy": """sizes = Shape(x)  width = Gather(sizes, second)  all = Flatten<axis = 2>(x)
        start = Mul(i, width)  at = Add(j, start)  column = Gather(all, at)
        kept = Reshape(column, last)""",
}
IN_A_LOOP = """(T[5, 8] d0, T[9, 5, 8] x, int64 n) => (T[5, 8] y) CONSTANTS {
    y = Loop(n, yes, d0) <body = b (int64 t, bool go, T[5, 8] d) => (bool again, T[5, 8] next) {
        again = Identity(go)  e = Gather(x, t)  mask = Less(d, e)
        found = NonZero(mask)  i = Transpose(found)  kept = GatherND(e, i)
        u = OP(kept, kept)  next = ScatterND(d, i, u) }> }""".replace("CONSTANTS", CONSTANTS)


def feed_for(density, rows=40, dtype=np.float32):
    mask = np.random.default_rng(2).random((rows, 6)) < density
    x = (9 * floats(rows, 6, seed=1)).astype(dtype)
    return {"y": (9 * floats(rows, 6)).astype(dtype), "x": x, "mask": mask}


def without_coordinates(model, feed, provider):
    welded = check_parity(model, feed, provider, None)
    assert not standard_ops(welded).keys() & {"NonZero", "GatherND", "ScatterND"}
    return welded


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 1])
@pytest.mark.parametrize("source", ["kept", "c"])
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("int64", np.int64)])
def test_an_accumulation(provider, density, source, name, dtype):
    model = parse(ACCUMULATE.replace("T[", f"{name}[").replace("SOURCE", source))
    feed = feed_for(density, dtype=dtype) | {"c": np.array([3], dtype)}
    without_coordinates(model, feed, provider)


@pytest.mark.parametrize("density", [0, 0.5])
@pytest.mark.parametrize("exporter", READS)
def test_coordinates_that_are_taken_apart(provider, exporter, density):
    without_coordinates(parse(TUPLE.replace("READ", READS[exporter])), feed_for(density), provider)


@pytest.mark.parametrize(
    ("old", "new"),
    [("(a, b)", "(b, a)"), ("Gather(sizes, second)", "Gather(sizes, first)"), ("(j, s", "(i, s")],
    ids=["swapped", "another stride", "one column"],
)
def test_coordinates_that_name_other_elements_stay(old, new):
    model = parse(TUPLE.replace("READ", READS["legacy"]).replace(old, new))
    assert "masks" not in ortweld.rewrite(model, "cpu").report.counts()


@pytest.mark.parametrize("count", [0, 9])
def test_an_assignment_in_a_loop_joins_a_scan(provider, count):
    model = parse(IN_A_LOOP.replace("T[", "float[").replace("OP", "Mul"))
    feed = {"d0": floats(5, 8), "x": floats(9, 5, 8, seed=1), "n": np.array(count)}
    welded = check_parity(model, feed, provider, {"Compute": 1}, skip=["device-loop"])
    assert " = scan " in programs(welded)[0]


def test_work_that_may_fail_is_done_only_where_the_mask_chooses():
    model = parse(IN_A_LOOP.replace("T[", "int64[").replace("OP", "Div"))
    x = np.arange(9 * 5 * 8).reshape(9, 5, 8) % 3
    check_parity(model, {"d0": np.zeros((5, 8), np.int64), "x": x, "n": np.array(9)}, "cpu", None)
