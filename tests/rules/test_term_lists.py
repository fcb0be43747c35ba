"""Tensor products that list their terms, as the dynamo exporter spells them."""

import numpy as np
import pytest
from harness import assert_all_same, check_parity, floats, programs, session, standard_ops, stock

import ortweld
from rules.test_force_fields import ATOMS, PAIRS, TOLERANCES, both_types, feed_of, model_of

pytestmark = pytest.mark.kernel
SHAPE_OPS = {"Shape", "Concat", "Gather", "Reshape", "Unsqueeze", "Slice", "Expand"}
SIGNATURE = "float[N,4,32] x, float[N,5,1] xp, int64[E] src, int64[E] dst"


def turned(name):
    return f"Transpose<perm = [1, 0, 2]>({name})"


def grid(name, index, sizes):
    """`name` gets the indices of `x[index[:, None], first[None, :]]`."""
    return f"""{name}c = Unsqueeze({index}, last) {sizes.replace("@", name)}
        {name}i = Expand({name}c, {name}s) {name}j = Expand(first, {name}s)
        {name}a = Unsqueeze({name}i, last) {name}b = Unsqueeze({name}j, last)
        {name} = Concat<axis = -1>({name}a, {name}b)"""


BY_VALUES = "@m = Max(@c, first) @s = Shape(@m)"
BY_SIZES = "@m = Shape(@c) @s = Max(@m, line)"
TERMS = f"""p0 = Gather(xp, src) p1 = Gather(xp, dst) y = Sub(p0, p1)
    {grid("g", "src", BY_VALUES)} a = GatherND(x, g)
    t = {turned("y")} p = GatherND(t, second) b = {turned("p")} q = Mul(a, b) m = Mul(q, c)"""
FORWARD = """n = Shape(m) e = Shape<end = 1>(m) s = Concat<axis = 0>(e, row)
    zeros = Expand(zero, s) i = Expand(third, n)
    u = ScatterElements<axis = 1, reduction = "add">(zeros, i, m)
    d = Unsqueeze(dst, last) r = ScatterND<reduction = "add">(x, d, u)"""
BACKWARD = f"""{grid("h", "dst", BY_SIZES)} r = ScatterND<reduction = "add">(x, h, m)
    v = ReduceSum(m, last) w = {turned("v")} s = Shape(y) z = Expand(zero, s) zeros = {turned("z")}
    o = ScatterND<reduction = "add">(zeros, second, w) dy = {turned("o")}"""


def product(body, count, dtype=np.float32, results="float[N,4,32] r", **changed):
    random = np.random.default_rng(count)
    constants = {
        "first": random.integers(-4, 4, (1, count)),
        "second": random.choice([0, 2, 3], (count, 1)),
        "third": random.choice([0, 1, 3], (1, count, 1)),
        "c": floats(1, count, 1),
        "line": np.array([1, count]),
        **{"last": np.array([-1]), "row": np.array([4, 32]), "zero": np.array(0.0)},
    }
    return model_of(
        f"({SIGNATURE}) => ({results}) {{ {TERMS} {body} }}", dtype, **constants | changed
    )


def feed(dtype=np.float32, pairs=PAIRS):
    return feed_of(dtype, pairs, x=(4, 32), xp=(5, 1))


@both_types
@pytest.mark.parametrize("pairs", [PAIRS, 1, 0])
@pytest.mark.parametrize("count", [9, 32, 83])
def test_a_listed_product_is_one_kernel_of_its_terms(provider, dtype, count, pairs):
    model, tolerance = product(FORWARD, count, dtype), 10 * TOLERANCES[dtype]
    ops = {"Compute": 1}
    welded = check_parity(model, feed(dtype, pairs), provider, ops, tolerance=tolerance)
    assert standard_ops(welded).keys() <= SHAPE_OPS
    assert f"{count},32]" not in programs(welded)[0]


@both_types
def test_its_gradients_add_up_terms_before_they_reduce_or_scatter(provider, dtype):
    model = product(BACKWARD, 40, dtype, "float[N,4,32] r, float[E,5,1] dy")
    ops, tolerance = {"Compute": 1}, 10 * TOLERANCES[dtype]
    welded = check_parity(model, feed(dtype), provider, ops, tolerance=tolerance)
    assert standard_ops(welded).keys() <= SHAPE_OPS
    assert programs(welded)[0].count(" = reduce ") == 3


def test_a_long_list_is_message_passing_along_its_axis(provider):
    model = product(BACKWARD, 200, results="float[N,4,32] r, float[E,5,1] dy")
    welded = check_parity(model, feed(), provider, None, tolerance=1e-3)
    assert standard_ops(welded).keys().isdisjoint({"ScatterND", "ScatterElements"})


def test_a_special_value_reaches_only_its_own_terms(provider):
    model, given = product(FORWARD, 9), feed(pairs=3)
    given["xp"][:, 1], given["xp"][given["src"][0], 2] = np.nan, np.inf
    assert np.isfinite(stock(model, given)[0]).any()
    check_parity(model, given, provider, {"Compute": 1}, tolerance=1e-4)


@pytest.mark.parametrize("name", ["first", "second", "third"])
def test_an_entry_off_its_axis_still_fails_the_run(name):
    """Its node is left to stock, whose GatherND checks an index only on the CPU."""
    shape = {"first": (1, 9), "second": (9, 1), "third": (1, 9, 1)}[name]
    model = product(FORWARD, 9, **{name: np.full(shape, 5)})
    with pytest.raises(Exception, match=r"[Ii]nd(ex|ices)"):
        session(ortweld.rewrite(model).model).run(None, feed())


def test_a_row_off_its_table_still_fails_the_run(provider):
    given = feed()
    given["src"][3] = ATOMS
    with pytest.raises(Exception, match=f"index {ATOMS} is out of range"):
        session(ortweld.rewrite(product(FORWARD, 9), provider).model, provider).run(None, given)


def test_a_grid_that_is_expanded_further_is_not_taken_for_its_rows(provider):
    body = f'{grid("h", "one", "@s = Shape(gm)")} r = ScatterND<reduction = "add">(x, h, m)'
    model, given = product(body, 9, one=np.array([2])), feed()
    welded = ortweld.rewrite(model, provider).model
    assert_all_same(session(welded, provider).run(None, given), stock(model, given), 1e-3)
