"""Keys and values that several heads share are not repeated."""

import numpy as np
import pytest
from harness import check_parity, floats, parse, reasons, standard_ops, text_attribute, type_name

import ortweld

SIZES = {"B": 1, "T": 3, "L": 5}
REPEATS = {
    "Expand": "r{0} = Expand(u{0}, thrice)",
    "Tile": "r{0} = Tile(u{0}, thrice)",
}
SWAPS = {
    "plain": "t = Transpose<perm = [0,1,3,2]>(hk)",
    "dynamo": """l = Shape<start = 2>(hk) flat = Concat<axis = 0>(any, l) m = Reshape(hk, flat)
        w = Transpose<perm = [0,2,1]>(m) a = Shape<end = 2>(hk) d = Shape<start = 3>(hk)
        n = Shape<start = 2, end = 3>(hk) back = Concat<axis = 0>(a, d, n) t = Reshape(w, back)""",
}


def attention(repeat="Expand", swap="plain", dtype=np.float32, queries="T", outputs=""):
    heads = "".join(
        f"""u{x} = Unsqueeze({x}, two) {REPEATS[repeat].format(x)} b{x} = Shape<end = 1>({x})
        l{x} = Shape<start = 2>({x}) s{x} = Concat<axis = 0>(b{x}, six, l{x})
        h{x} = Reshape<allowzero = 1>(r{x}, s{x}) """
        for x in "kv"
    )
    name = type_name(dtype)
    return parse(f"""({name}[B,6,{queries},8] q, {name}[B,2,L,8] k, {name}[B,2,L,8] v,
        {name}[1] scale) => ({name}[] y {outputs})
        <int64[1] two = {{2}}, int64[1] six = {{6}}, int64[1] any = {{-1}},
        int64[5] thrice = {{1,1,3,1,1}}> {{
        {heads} {SWAPS[swap]} scaled = Mul(t, scale) scores = MatMul(q, scaled) p = Softmax(scores)
        y = MatMul(p, hv) }}""")


def feed_of(batch=2, queries=3, keys=5, own_batch=None, dtype=np.float32):
    cache = {name: floats(batch, 2, keys, 8, seed=k, dtype=dtype) for k, name in enumerate("kv")}
    q = floats(own_batch or batch, 6, queries, 8, seed=2, dtype=dtype)
    return {"q": q, **cache, "scale": np.array([0.4], dtype)}


@pytest.mark.parametrize("repeat", REPEATS)
@pytest.mark.parametrize("swap", SWAPS)
def test_nothing_is_repeated(provider, repeat, swap):
    welded = check_parity(
        attention(repeat, swap), feed_of(), provider, None, dims=SIZES, tolerance=1e-5
    )
    assert repeat not in standard_ops(welded)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 9, None), (1, 2, 3, 4), (4, 2, 3, 1), (2, 0, 3, None), (0, 2, 3, None)]
)
def test_batches_broadcast_and_may_be_empty(provider, sizes):
    check_parity(attention(), feed_of(*sizes), provider, None, dims=SIZES, tolerance=1e-5)


def test_one_query(provider):
    welded = check_parity(
        attention(queries=1), feed_of(queries=1), provider, None, dims=SIZES, tolerance=1e-5
    )
    assert "Expand" not in standard_ops(welded)


def test_float16(provider):
    feed = feed_of(dtype=np.float16)
    welded = check_parity(
        attention(dtype=np.float16), feed, provider, None, dims=SIZES, tolerance=5e-3
    )
    assert "Expand" not in standard_ops(welded)


def test_cuda_keeps_few_repeated_values_for_one_query():
    assert "for one query, CUDA is faster" in reasons(attention(), "cuda")
    assert standard_ops(ortweld.rewrite(attention(), "cuda").model)["Expand"] == 1


def test_it_needs_no_library():
    welded = check_parity(attention(), feed_of(), "cpu", {}, tolerance=1e-5, standard_ops=True)
    assert "Expand" not in standard_ops(welded)


def test_work_that_others_read_is_not_done_twice():
    assert "other nodes read its repeated heads" in reasons(attention(outputs=", float[] scaled"))


def test_heads_that_come_round_again_are_left_alone():
    model = parse("""(float[1,6,1,L] p, float[1,1,2,L,8] v) => (float[] y)
        <int64[5] thrice = {1,3,1,1,1}, int64[4] heads = {1,6,-1,8}> {
        r = Expand(v, thrice) h = Reshape(r, heads) y = MatMul(p, h) }""")
    assert not ortweld.rewrite(model).report.changed


LAYOUTS = {
    # The legacy exporter's `repeat_interleave`.
    "sizes that copy a 0": (
        "B,2,L,8",
        """u = Unsqueeze(k, two) r = Tile(u, thrice) b = Shape<end = 1>(r) l = Shape<start = 3>(r)
        s = Concat<axis = 0>(b, any, l) h = Reshape(r, s) t = Transpose<perm = [0,1,3,2]>(h)""",
    ),
    "heads after tokens": (
        "B,L,2,8",
        """u = Unsqueeze(k, three) b = Shape<end = 2>(k) wide = Concat<axis = 0>(b, split)
        r = Expand(u, wide) s = Concat<axis = 0>(b, joined) h = Reshape(r, s)
        t = Transpose<perm = [0,2,3,1]>(h)""",
    ),
    "the queries' batch": (
        "B,L,2,8",
        """u = Unsqueeze(k, three) b = Shape<end = 1>(q) l = Shape<start = 1, end = 2>(k)
        wide = Concat<axis = 0>(b, l, split) r = Expand(u, wide) s = Concat<axis = 0>(b, l, joined)
        h = Reshape<allowzero = 1>(r, s) t = Transpose<perm = [0,2,3,1]>(h)""",
    ),
}


def scores(layout):
    shape, body = LAYOUTS[layout]
    return parse(f"""(float[B,6,T,8] q, float[{shape}] k) => (float[] y)
        <int64[1] two = {{2}}, int64[1] three = {{3}}, int64[1] any = {{-1}},
        int64[5] thrice = {{1,1,3,1,1}}, int64[3] split = {{2,3,8}}, int64[2] joined = {{6,8}}> {{
        {body} y = MatMul(q, t) }}""")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [1, 2])
def test_other_layouts(provider, layout, batch):
    keys = floats(batch, 2, 5, 8) if "2,L" in LAYOUTS[layout][0] else floats(batch, 5, 2, 8)
    feed = {"q": floats(2, 6, 3, 8, seed=1), "k": keys}
    model = scores(layout)
    assert "heads" in ortweld.rewrite(model, provider, dims=SIZES).report.counts()
    check_parity(model, feed, provider, {}, dims=SIZES, tolerance=1e-5)


@pytest.mark.parametrize("only", ["tidy", "heads"])
@pytest.mark.parametrize("sizes", [(0, 5), (2, 0)])
def test_another_layout_may_be_empty(only, sizes):
    feed = {"q": floats(sizes[0], 6, 3, 8), "k": floats(*sizes, 2, 8)}
    check_parity(scores("the queries' batch"), feed, "cpu", {}, only=[only])


def decoder(rows=3, width=32):
    return parse(f"""(float[B,2,{rows},{width}] q, float[B,2,L,{width}] k, float[B,2,L,{width}] v,
        float[B,1,1,L] mask) => (float[] y) <float scale = {{0.3}}> {{
        t = Transpose<perm = [0,1,3,2]>(k) u = Mul(t, scale) s = MatMul(q, u)
        m = Add(s, mask) p = Softmax(m) y = MatMul(p, v) }}""")


@pytest.mark.kernel
@pytest.mark.parametrize("keys", [1, 37, 3000])
def test_a_few_queries_stream_a_float32_cache(keys):
    feed = {name: floats(2, 2, keys, 32, seed=k) for k, name in enumerate("kv")}
    feed |= {"q": floats(2, 2, 3, 32, seed=2), "mask": floats(2, 1, 1, keys)}
    feed["mask"][..., 1::3] = -np.inf
    welded = check_parity(decoder(), feed, "cpu", {"CpuCompute": 1}, tolerance=1e-5)
    assert not standard_ops(welded)
    program = text_attribute(welded, "CpuCompute", "program")
    assert program.index(" dot ") < program.index(" mul ")


@pytest.mark.parametrize(
    ("model", "target"),
    [(decoder(), "cuda"), *((decoder(*sizes), "cpu") for sizes in [(1,), (9,), ("T",), (3, 8)])],
)
def test_other_float32_attention_stays_with_stock(model, target):
    assert standard_ops(ortweld.rewrite(model, target).model)["MatMul"] == 2
