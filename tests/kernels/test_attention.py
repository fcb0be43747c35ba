"""bf16 attention and rotary embeddings on the CPU."""

import numpy as np
import pytest
from harness import (
    assert_same,
    floats,
    parse,
    run_kernels,
    standard_ops,
    weld,
)

from kernels.test_products import BF16, check, rounded, whole, wide

pytestmark = pytest.mark.kernel

ATTENTION = """(bfloat16[B,T,6,16] q, bfloat16[B,2,S,16] k, bfloat16[B,2,S,16] v,
    bfloat16[B,1,T,S] mask) => (bfloat16[B,T,96] y)
    <int64[1] two = {2}, int64[5] thrice = {1, 1, 3, 1, 1}, int64[4] heads = {0, 6, -1, 16},
     int64[3] flat = {0, 0, 96}, bfloat16 scale = {16053}, bfloat16 zero = {0}> {
    qt = Transpose<perm = [0, 2, 1, 3]>(q) qs = Mul(qt, scale)
    ku = Unsqueeze(k, two) ke = Expand(ku, thrice) kr = Reshape(ke, heads)
    kt = Transpose<perm = [0, 1, 3, 2]>(kr) ks = Mul(kt, scale)
    vu = Unsqueeze(v, two) ve = Expand(vu, thrice) vr = Reshape(ve, heads)
    p = MatMul(qs, ks) m = Add(p, mask) s = Softmax(m) bad = IsNaN(s) w = Where(bad, zero, s)
    o = MatMul(w, vr) ot = Transpose<perm = [0, 2, 1, 3]>(o) y = Reshape(ot, flat)
}"""


def attention_feed(queries, keys):
    mask = np.where(floats(2, 1, queries, keys) > 1, -np.inf, 0)
    mask[1, 0, 0] = -np.inf
    tensors = {"q": floats(2, queries, 6, 16), "k": floats(2, 2, keys, 16), "mask": mask}
    return {n: x.astype(BF16) for n, x in (tensors | {"v": floats(2, 2, keys, 16, seed=1)}).items()}


@pytest.mark.slow
@pytest.mark.parametrize("imitate", [(), "bf16"])
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 700), (4, 64), (11, 90), (37, 65), (130, 410)]
)
def test_attention_reads_grouped_heads_in_place(way, queries, keys, imitate):
    feed, scale = attention_feed(queries, keys), wide(np.uint16(16053).view(BF16))
    k, v = (wide(feed[name]).repeat(3, 1) for name in "kv")
    q = rounded(wide(feed["q"]).transpose(0, 2, 1, 3) * scale)
    scores = rounded(q @ rounded(k.transpose(0, 1, 3, 2) * scale)) + wide(feed["mask"])
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights = np.nan_to_num(rounded(weights / weights.sum(-1, keepdims=True)))
    expected = (weights @ v).transpose(0, 2, 1, 3).reshape(2, queries, 96)
    options = {"imitate": imitate} if imitate else {}
    welded = check(parse(ATTENTION), feed, expected, {"CpuCompute": 1}, 0.008, **options)
    one, three = (run_kernels(welded, feed, "cpu", threads)[0] for threads in (1, 3))
    assert_same(one, three)
    assert (one == expected.astype(BF16)).mean() > 0.98


def test_dynamo_keys_need_no_shape():
    feed = {"q": whole(2, 3, 5, 8), "k": whole(2, 3, 7, 8)}
    model = parse(
        """(bfloat16[B,3,T,8] q, bfloat16[B,3,S,8] k) => (bfloat16[?,3,T,S] y)
        <int64[1] any = {-1}> {
            lead = Shape<end = 2>(k) s = Shape<start = 2, end = 3>(k) d = Shape<start = 3>(k)
            flat = Concat<axis = 0>(any, s, d) back = Concat<axis = 0>(lead, d, s)
            r = Reshape(k, flat) t = Transpose<perm = [0, 2, 1]>(r) kt = Reshape(t, back)
            y = MatMul(q, kt) }"""
    )
    check(model, feed, wide(feed["q"]) @ wide(feed["k"]).transpose(0, 1, 3, 2), {"CpuCompute": 1})


ROTATION = """(bfloat16[B,T,3,10] x, bfloat16[1,T,10] cos, bfloat16[1,T,10] sin)
    => (bfloat16[B,3,?,10] y)
    <int64[1] start = {0}, int64[1] cut = {-6}, int64[1] end = {99}, int64[1] axis = {3}> {
    t = Transpose<perm = [0, 2, 1, 3]>(x) a = Mul(t, cos)
    low = Slice(t, start, cut, axis) high = Slice(t, cut, end, axis) n = Neg(high)
    turned = Concat<axis = -1>(n, low) b = Mul(turned, sin) y = Add(a, b) }"""


@pytest.mark.parametrize("length", [0, 1, 300])
def test_rotary_embedding_is_one_pass(length):
    x, cos, sin = whole(2, length, 3, 10), whole(1, length, 10), whole(1, length, 10, seed=1)
    t = wide(x).transpose(0, 2, 1, 3)
    expected = t * wide(cos) + np.concatenate([-t[..., 4:], t[..., :4]], -1) * wide(sin)
    check(parse(ROTATION), {"x": x, "cos": cos, "sin": sin}, expected, {"CpuCompute": 1})


@pytest.mark.parametrize(("length", "is_constant"), [("past", True), ("other", False)])
def test_a_cache_is_expanded_to_its_own_length_by_a_constant(length, is_constant):
    """Another input's size proves nothing, though it has the same name."""
    model = parse(
        f"""(bfloat16[2,3,4,S] p, bfloat16[2,1,P,8] past, bfloat16[2,1,1,8] new,
            bfloat16[2,1,P,8] other) => (bfloat16[2,3,4,8] y, bfloat16[2,1,S,8] cache)
            <int64[1] one = {{1}}, int64[2] heads = {{2, 3}}, int64[1] width = {{8}}> {{
            cache = Concat<axis = 2>(past, new) seen = Shape<start = 2, end = 3>({length})
            total = Add(seen, one) sizes = Concat<axis = 0>(heads, total, width)
            repeated = Expand(cache, sizes) y = MatMul(p, repeated) }}"""
    )
    welded = weld(model, "cpu", {"CpuCompute": 1})
    assert ("Shape" not in standard_ops(welded)) == is_constant
    for seen in (0, 5):
        past = whole(2, 1, seen, 8)
        feed = {
            "p": whole(2, 3, 4, seen + 1),
            "past": past,
            "new": whole(2, 1, 1, 8),
            "other": past,
        }
        result, cache = run_kernels(welded, feed, "cpu")
        assert_same(wide(result) + 0, wide(feed["p"]) @ wide(cache) + 0)
