"""Products with gathered matrices become grouped products."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import (
    MODELS,
    CapturedRun,
    assert_same,
    check_gpu_memory,
    check_parity,
    floats,
    indices,
    parse,
    programs,
    reasons,
    run_kernels,
    session,
    signature,
    standard_ops,
    stock,
    type_name,
    weld,
)

import ortweld

pytestmark = pytest.mark.kernel
EXPORTS = sorted(path.stem for path in (MODELS / "experts").glob("*.onnx"))
ONE = {"Compute": 1}
CONSTANTS = "<int64[1] last = {-1}, int64[1] one = {1}, int64[3] blocks = {-1,16,12}>"


def model_of(feed, body, dtype=np.float32):
    """The matrices `w` have fixed sizes, and so do the last axes of `x`."""
    x, w = feed["x"], feed["w"]
    fixed = f"{type_name(x.dtype)}[S,{','.join(map(str, x.shape[1:]))}] x"
    fixed += f", {type_name(w.dtype)}[{','.join(map(str, w.shape))}] w"
    index = feed["i"]
    fixed += f", {type_name(index.dtype)}[{','.join(['R', *map(str, index.shape[1:])])}] i"
    return parse(f"({fixed}) => ({type_name(dtype)}[] y) {CONSTANTS} {{ {body} }}")


def grouped_dots(model):
    return sum(len(re.findall(r"= dot .* by %", text)) for text in programs(model))


SPELLINGS = {
    "rows": ((9, 1, 16), (5, 16, 12), (9,), "m = Gather(w, i) y = MatMul(x, m)"),
    "columns": ((9, 16, 1), (5, 12, 16), (9, 1), "m = GatherND(w, i) y = MatMul(m, x)"),
    "several rows": ((9, 3, 16), (5, 16, 12), (9,), "m = Gather(w, i) y = MatMul(x, m)"),
    "several picks": ((9, 1, 1, 16), (5, 16, 12), (9, 2), "m = Gather(w, i) y = MatMul(x, m)"),
    "one row for all": ((1, 1, 16), (5, 16, 12), (9,), "m = Gather(w, i) y = MatMul(x, m)"),
    "one matrix for all": ((9, 1, 16), (5, 16, 12), (1,), "m = Gather(w, i) y = MatMul(x, m)"),
    "no rows": ((0, 1, 16), (5, 16, 12), (0,), "m = Gather(w, i) y = MatMul(x, m)"),
    "transposed": (
        *((9, 1, 16), (5, 12, 16), (9,)),
        "m = Gather(w, i) t = Transpose<perm = [0,2,1]>(m) y = MatMul(x, t)",
    ),
    "transposed columns": (
        *((9, 16, 1), (5, 16, 12), (9,)),
        "m = Gather(w, i) t = Transpose<perm = [0,2,1]>(m) y = MatMul(t, x)",
    ),
    "blocks": (
        *((18, 1, 16), (5, 2, 16, 12), (9,)),
        "m = Gather(w, i) b = Reshape(m, blocks) y = MatMul(x, b)",
    ),
    "flat": (
        *((9, 1, 16), (5, 192), (9,)),
        "m = Gather(w, i) b = Reshape(m, blocks) y = MatMul(x, b)",
    ),
    "einsum": (
        *((9, 16), (5, 12, 16), (9, 2)),
        'm = Gather(w, i) y = Einsum<equation = "ti,taoi->tao">(x, m)',
    ),
    "einsum for each pick": (
        *((9, 2, 16), (5, 16, 12), (9, 2)),
        'm = Gather(w, i) y = Einsum<equation = "taoi,tao->tai">(m, x)',
    ),
}


def feed_for(name, dtype=np.float32):
    x, w, i, _ = SPELLINGS[name]
    return {"x": floats(*x, dtype=dtype), "w": floats(*w, dtype=dtype), "i": indices(10, *i) - 5}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(provider, name):
    feed = feed_for(name)
    welded = check_parity(model_of(feed, SPELLINGS[name][-1]), feed, provider, ONE, tolerance=1e-5)
    assert grouped_dots(welded) == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["rows", "columns"])
def test_narrow_types_round_once(provider, name, dtype):
    feed = feed_for(name, dtype)
    wide = feed | {key: feed[key].astype(np.float32) for key in "xw"}
    (expected,) = stock(model_of(wide, SPELLINGS[name][-1]), wide)
    welded = weld(model_of(feed, SPELLINGS[name][-1], dtype), provider, ONE)
    (result,) = run_kernels(welded, feed, provider)
    assert_same(result, expected.astype(dtype), float(ml_dtypes.finfo(dtype).eps))


@pytest.mark.parametrize(
    "body", ["g = Gather(w, i) m = Cast<to=1>(g)", "c = Cast<to=1>(w) m = Gather(c, i)"]
)
def test_narrow_matrices_are_never_widened(provider, body):
    feed = feed_for("rows") | {"w": floats(5, 16, 12, dtype=np.float16)}
    model = model_of(feed, body + " y = MatMul(x, m)")
    welded = check_parity(model, feed, provider, ONE, tolerance=1e-5)
    assert "Cast" not in standard_ops(welded) and "cast" not in programs(welded)[0]


@pytest.mark.parametrize("name", ["rows", "columns", "blocks"])
@pytest.mark.parametrize("bad", [5, -6, 2**62])
def test_a_group_that_is_out_of_range_fails_the_run(provider, name, bad):
    feed = feed_for(name)
    runner = session(weld(model_of(feed, SPELLINGS[name][-1]), provider), provider)
    feed["i"][3] = bad
    with pytest.raises(Exception, match=r"ind(ex|ices)"):
        runner.run(None, feed)


def test_matrices_that_another_kernel_gathers_are_read_from_its_result():
    """That kernel reads past the Unsqueeze, which the grouped product would have needed."""
    model = parse(
        """(int64[E] i, float[3,19,16] w, float[N,19] h, int64[E] s, float[3,19] c)
        => (float[E,16,19] t, float[E,16,1] y) <int64[1] last = {-1}> {
            g = Gather(h, s) b = Gather(c, i) r = Add(g, b) x = Unsqueeze(r, last)
            u = Unsqueeze(i, last) m = GatherND(w, u) t = Transpose<perm = [0,2,1]>(m)
            y = MatMul(t, x) }"""
    )
    feed = {"i": indices(3, 9), "w": floats(3, 19, 16), "h": floats(5, 19)}
    feed |= {"s": indices(5, 9), "c": floats(3, 19)}
    welded = weld(model, "cuda", {"Compute": 2}, dims={"E": 10**6, "N": 10**5})
    for result, expected in zip(run_kernels(welded, feed, "cpu"), stock(model, feed), strict=True):
        assert_same(result, expected, 1e-5)


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_give_pytorchs_results(provider, name):
    feed = dict(np.load(MODELS / "experts" / f"{name}.npz"))
    expected = feed.pop("y")
    welded = weld(onnx.load(MODELS / "experts" / f"{name}.onnx"), provider)
    tolerance = 0.03 if "16" in name else 1e-5
    assert_same(run_kernels(welded, feed, provider)[0], expected, tolerance)
    if "bf16" not in name or provider == "cpu":
        assert_same(stock(welded, feed)[0], expected, tolerance)
    if name.startswith("rgcn"):
        assert grouped_dots(welded) == 1
        return
    # One node holds both products, the activation and the weighted sum.
    (program,) = (text for text in programs(welded) if " by %" in text)
    assert program.count(" by %") == 2 and "sigmoid" in program and " sum " in program
    assert not {"GatherND", "Sigmoid", "ReduceSum"} & standard_ops(welded).keys()


@pytest.mark.parametrize("name", ["granite_dynamo", "gpt_oss_dynamo"])
def test_a_routers_choice_costs_cuda_no_wait(name):
    result = ortweld.rewrite(onnx.load(MODELS / "experts" / f"{name}.onnx"), "cuda")
    (node,) = (n for n in result.model.graph.node if any(b" by %" in a.s for a in n.attribute))
    assert onnx.helper.get_node_attr_value(node, "check") == 0


def test_a_captured_run_follows_the_router(cuda):
    model = onnx.load(MODELS / "experts" / "granite_dynamo.onnx")
    welded = weld(model, cuda, shapes={"x": [7, 16]})
    run = CapturedRun(welded, {"x": floats(7, 16)}, [floats(7, 16)])
    for seed in range(4):
        feed = {"x": floats(7, 16, seed=seed)}
        assert_same(run(feed)[0], stock(model, feed)[0], 1e-5)


@pytest.mark.parametrize("choices", [5, 6])
def test_only_a_choice_among_no_more_than_the_matrices_goes_unchecked(choices):
    model = parse(f"""(float[S,1,16] x, float[5,16,12] w, float[S,{choices}] s) => (float[] y) {{
        i = ArgMax<axis = 1, keepdims = 0>(s) m = Gather(w, i) y = MatMul(x, m) }}""")
    (node,) = (n for n in weld(model, "cuda", ONE).graph.node if n.op_type == "Compute")
    assert any(each.name == "check" for each in node.attribute) == (choices == 5)


def test_matrices_of_any_size(provider):
    feed = feed_for("rows")
    model = parse("""(float[S,1,K] x, float[G,K,N] w, int64[S] i) => (float[] y) {
        m = Gather(w, i) y = MatMul(x, m) }""")
    check_parity(model, feed, provider, ONE, tolerance=1e-5)


def test_many_rows_for_each_matrix_are_left_to_stock():
    feed = {"x": floats(4, 64, 16), "w": floats(5, 16, 12), "i": indices(5, 4)}
    model = parse(f"({signature(feed)}) => (float[] y) {{ m = Gather(w, i) y = MatMul(x, m) }}")
    assert "may serve many rows" in reasons(model)
    assert not ortweld.rewrite(model).report.changed


def test_the_rule_can_be_chosen_and_skipped():
    feed = feed_for("rows")
    model = model_of(feed, SPELLINGS["rows"][-1])
    assert ortweld.rewrite(model, only=["experts"]).report.counts() == {"experts": 1}
    assert grouped_dots(ortweld.rewrite(model, skip=["experts"]).model) == 0


def test_the_gpu_holds_no_copy_of_the_matrices(cuda):
    """The copies would take 256 MB."""
    feed = {"x": floats(4096, 1, 128), "w": floats(4, 128, 128), "i": indices(4, 4096)}
    model = model_of(feed, SPELLINGS["rows"][-1])
    check_gpu_memory(model, weld(model, cuda, ONE), feed, 16 << 20, 1e-5)
