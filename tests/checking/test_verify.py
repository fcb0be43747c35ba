"""Verification passes right rewrites and catches wrong ones."""

import subprocess

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from harness import MODELS
from model_files import BF16, MESSAGES, parse

import ortweld
from ortweld.checking import comparer, datasets
from ortweld.checking.comparison import compare
from ortweld.checking.feeds import FeedMaker, Recipe, recipes
from ortweld.rewriter.analysis.facts import Facts

# Ordinary data never takes the then side, nor the inner Where's true side.
RARE = """
g (float[N] x) => (float[N] y) <float limit = {250}, float big = {4000}> {
    mean = ReduceMean<keepdims = 0>(x)
    high = Greater(mean, limit)
    y = If(high) <
        then_branch = yes () => (float[N] a) {
            huge = Greater(x, big)  s = Sqrt(x)  a = Where(huge, s, x) },
        else_branch = no () => (float[N] b) { b = Neg(x) }>
}
"""
SELECT = """
g (float[N] x, float[N] z, bool c) => (float[N] y) { l = Log(x)  y = Where(c, l, z) }
"""
IN_A_LOOP = """
g (float[N] x) => (float[N] y) <int64 trips = {3}, float big = {250}> {
    y = Loop(trips, , x) <body = b (int64 k, bool going, float[N] h) => (bool more, float[N] next) {
        more = Identity(going)  high = Greater(h, big)  s = Sqrt(h)  next = Where(high, s, h) }>
}
"""
IN_A_SCAN = """
g (float[N, 2] x) => (float[2, N] y) <float big = {250}> {
    y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [1],
        body = b (float[2] h) => (float[2] next) {
            high = Greater(h, big)  s = Sqrt(h)  next = Where(high, s, h) }>
}
"""
PLANTED = {
    "duplicates dropped": (MESSAGES, '"add"', '"none"'),
    "wrong reduction": (MESSAGES, '"add"', '"max"'),
    "edges reversed": (MESSAGES, "zero = {0}, int64 one = {1}", "zero = {1}, int64 one = {0}"),
    "rare branch": (RARE, "Where(huge, s, x)", "Where(huge, s, s)"),
    "rare side in a rare branch": (RARE, "Sqrt", "Log"),
    "rare side in a loop": (IN_A_LOOP, "Sqrt", "Log"),
    "rare side in a scan": (IN_A_SCAN, "Sqrt", "Log"),
    "an iteration short": (
        IN_A_LOOP.replace("Where(high, s, h)", "Neg(h)"),
        "{3}",
        "{2}",
    ),
    "moved threshold": (RARE, "{250}", "{600}"),
    "NaN leaks": (SELECT, "y = Where(c, l, z)", "o = Sub(l, l) p = Add(z, o) y = Where(c, l, p)"),
    "renamed output": (SELECT, "y", "other"),
    "renamed input": (SELECT, "z", "other"),
    "does not load": (SELECT, "Log", "NoSuchOp"),
    "bf16": (BF16, "Tanh", "Sin"),
}


def serialized(text):
    return parse(text).SerializeToString()


def rewritten(text, target="cpu", **options):
    return ortweld.rewrite(parse(text), target, **options).model.SerializeToString()


@pytest.mark.parametrize("text", [MESSAGES, RARE, SELECT, BF16], ids=range(4))
def test_right_rewrite_passes_with_every_side_run(text, provider):
    result = ortweld.verify(serialized(text), rewritten(text, provider), provider)
    assert result.problems == []
    assert result.oracle.startswith("onnx.reference" if text is BF16 else "stock")
    expected = text.count("Where(") + text.count("If(")
    assert [condition.sides for condition in result.conditions] == [{False, True}] * expected


@pytest.mark.parametrize("fault", PLANTED)
def test_planted_fault_is_caught(fault):
    text, right, wrong = PLANTED[fault]
    assert not ortweld.verify(serialized(text), rewritten(text.replace(right, wrong))).passed


def test_verification_needs_the_kernels(tmp_path, monkeypatch):
    source = 'extern "C" void* RegisterCustomOps(void*, void*) { return nullptr; }'
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-o", tmp_path / "empty.so", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    result = ortweld.verify(serialized(MESSAGES), rewritten(MESSAGES))
    assert (result.passed, result.kernels, result.fallback) == (True, {"Compute": 1}, True)
    monkeypatch.setenv("ORTWELD_LIBRARY", str(tmp_path / "empty.so"))
    (problem,) = ortweld.verify(serialized(MESSAGES), rewritten(MESSAGES)).problems
    assert problem.startswith("the rewritten model does not load")


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_wrong_or_lost_definition_is_caught(is_lost):
    model = ortweld.rewrite(parse(MESSAGES)).model
    for attribute in model.functions[0].node[-1].attribute:
        attribute.s = b"max"
    if is_lost:
        del model.functions[:]
    problems = ortweld.verify(serialized(MESSAGES), model.SerializeToString()).problems
    assert problems and all("without the library" in problem for problem in problems)


def test_side_that_cannot_run_is_reported():
    text = SELECT.replace("y = Where(c", "never = Less(x, x) y = Where(never")
    (condition,) = ortweld.verify(serialized(text), serialized(text)).conditions
    assert condition.sides == {False}


def test_imitated_model_on_either_side():
    imitated = rewritten(BF16, imitate="bf16")
    assert ortweld.verify(serialized(BF16), imitated).passed
    assert ortweld.verify(imitated, rewritten(BF16)).passed
    assert not ortweld.verify(imitated, rewritten(BF16.replace("Tanh", "Neg"))).passed


def test_long_bf16_sums_are_rounded_once():
    feed = {"x": np.ones((600, 32), ml_dtypes.bfloat16), "i": np.zeros((600, 32), np.int64)}
    assert ortweld.verify(serialized(BF16), rewritten(BF16), inputs=feed, tolerance=0.01).passed


def test_nan_that_stock_erases_is_no_fault():
    text = """g (float[N] x, int64[E] i, float[E] u) => (float[N] y) {
        y = ScatterElements<reduction = "max">(x, i, u) }"""
    feed = {"x": np.zeros(2, "f4"), "i": np.zeros(2, "i8"), "u": np.array([np.nan, 1], "f4")}
    result = ortweld.verify(serialized(text), rewritten(text), inputs=feed)
    assert result.passed
    assert "erase NaN" in result.notes[0]


@pytest.mark.parametrize(
    "body",
    [
        "l = Log(x)  a = Cast<to = 16>(l)  s = Sign(a)  y = Cast<to = 1>(s)",
        "a = Cast<to = 16>(x)  l = Log(a)  s = Sign(l)  m = Mul(s, a)  y = Cast<to = 1>(m)",
    ],
    ids=["stock runs it", "stock cannot"],
)
def test_the_sign_of_a_bf16_nan_is_no_fault(body):
    text = f"g (float[N] x) => (float[N] y) {{ {body} }}"
    result = ortweld.verify(serialized(text), rewritten(text))
    assert result.kernels and result.problems == []
    assert not ortweld.verify(serialized(text), rewritten(text.replace("Log", "Sqrt"))).passed


@pytest.mark.parametrize(
    ("test", "is_warned"),
    [
        ("c = Less(x, x)", True),
        ("t = Tanh(x)  c = IsNaN(t)", False),
        ("t = Tanh(x)  i = Constant<value_float = inf>()  c = Equal(t, i)", False),
        ("n = Size(x)  f = Cast<to = 1>(n)  r = Range(zero, f, one)  c = Less(r, zero)", False),
    ],
    ids=["data", "NaN", "inf", "mask"],
)
def test_only_a_condition_that_other_data_may_turn_is_a_warning(test, is_warned):
    text = f"""g (float[N] x) => (float[N] y) <float zero = {{0}}, float one = {{1}}> {{
        {test}  y = Where(c, one, x) }}"""
    result = ortweld.verify(serialized(text), serialized(text))
    assert [condition.sides for condition in result.conditions] == [{False}]
    assert bool(result.warnings) == is_warned


def test_a_dimension_without_a_name_can_be_set():
    model = serialized("g (float[?, ?] x) => (float[?, ?] y) { y = Neg(x) }")
    assert ortweld.verify(model, model, dims={"x[1]": 9}).data_sets[0] == {"x": [19, 9]}


def test_generated_indices_are_valid_and_repeat():
    model = ir.from_proto(parse(MESSAGES))

    def edges(seed):
        maker = FeedMaker(model, Facts(model), {"N": 500, "E": 100}, seed)
        return maker.make("distinct", Recipe())["edges"]

    assert edges(0).shape == (2, 100)
    assert (edges(0).min(), edges(0).max()) == (0, 499)
    assert len(set(edges(0)[1])) < 80
    assert (edges(0) == edges(0)).all()
    assert (edges(0) != edges(1)).any()


def test_dimensions_that_must_match_under_two_names():
    text = "g (float[A] x, float[B] z) => (float[A] y) { y = Add(x, z) }"
    assert ortweld.verify(serialized(text), serialized(text)).passed
    with pytest.raises(ortweld.ModelError, match="does not run on generated inputs"):
        ortweld.verify(serialized(text), serialized(text), dims={"A": 2, "B": 3})
    with pytest.raises(ortweld.OptionError, match="no dimension 'C'"):
        ortweld.verify(serialized(text), serialized(text), dims={"C": 2})


def test_sizes_that_disagree_are_not_blamed_on_a_missing_kernel():
    text = "g (bfloat16[A] x, bfloat16[B] z) => (bfloat16[A] y) { y = Add(x, z) }"
    with pytest.raises(ortweld.ModelError, match="broadcast") as caught:
        ortweld.verify(serialized(text), rewritten(text), dims={"A": 2, "B": 3})
    assert "NOT_IMPLEMENTED" not in str(caught.value)


@pytest.mark.parametrize("text", [IN_A_LOOP, IN_A_SCAN], ids=["loop", "scan"])
def test_conditions_in_a_body_are_watched(text):
    result = ortweld.verify(serialized(text), rewritten(text))
    assert (result.passed, result.warnings) == (True, [])
    assert [condition.sides for condition in result.conditions] == [{False, True}]


def test_a_pool_gets_sizes_that_its_windows_fit():
    text = """g (bfloat16[B, 16, H, W] x) => (bfloat16[B, 16, ?, ?] y) {
        y = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(x) }"""
    result = ortweld.verify(serialized(text), rewritten(text))
    assert result.passed
    assert all(min(shapes["x"][2:]) >= 8 for shapes in result.data_sets)
    assert result.data_sets[-1]["x"][0] == 1


def test_a_setting_that_sizes_depend_on_stays_near_1():
    text = """g (float[1] speed) => (float[?] y) <float[1] base = {100}> {
        frames = Div(base, speed)  size = Cast<to = 7>(frames)  y = ConstantOfShape(size) }"""
    model = ir.from_proto(parse(text))
    maker = FeedMaker(model, Facts(model), {}, 0)
    assert all(0.5 < maker.make("distinct", each)["speed"] < 2 for each in recipes([]))


def test_an_endless_run_is_stopped(monkeypatch):
    endless = IN_A_LOOP.replace("{3}", "{9000000000000}")
    monkeypatch.setattr(comparer, "_SHORTEST_LIMIT", 0.1)
    monkeypatch.setattr(datasets, "_FIRST_RUN_SECONDS", 0.1)
    with pytest.raises(ortweld.ModelError, match=r"--inputs.*a run was stopped"):
        ortweld.verify(serialized(endless), serialized(endless))
    monkeypatch.setattr(datasets, "_FIRST_RUN_SECONDS", 60)
    feed = {"x": np.ones(2, "f4")}
    (problem,) = ortweld.verify(serialized(IN_A_LOOP), serialized(endless), inputs=feed).problems
    assert "a run was stopped" in problem


@pytest.mark.parametrize("name", ["jax_sum_jax2onnx", "bag_mean_dynamo"])
def test_an_exporters_own_condition_gets_no_warning(name):
    path = MODELS / "spellings" / f"{name}.onnx"
    result = ortweld.verify(path, path)
    assert any(len(condition.sides) < 2 for condition in result.conditions)
    assert result.warnings == []


def test_the_search_ends_in_time(monkeypatch):
    monkeypatch.setattr(datasets, "SEARCH_SECONDS", -1)
    result = ortweld.verify(serialized(RARE), rewritten(RARE))
    assert len(result.data_sets) == 2
    assert "search for more data sets ended" in result.notes[0]
    assert "did not run both ways" in result.warnings[0]


@pytest.mark.parametrize(
    ("a", "b", "problem"),
    [
        ([1.0, np.nan, np.inf, 0.0], [1.00001, np.nan, np.inf, -0.0], None),
        ([1.0, 2.0, 1e-9], [1.0, 2.0, 1e-7], None),
        ([], [], None),
        ([1.0, 2.0], [1.0, np.nan], "NaN or inf"),
        ([np.inf], [-np.inf], "NaN or inf"),
        ([1e-9, 2e-9], [1e-9, 3e-9], "differ"),
        ([-1e9, -1e9, -1e9, 1.0], [-1e9, -1e9, -1e9, 2.0], "differ"),
        ([0.0], [1e-3], "differ"),
        (1.0, 2.0, "differ"),
        ([2**60], [2**60 + 1], "differ"),
        ([1.0], [[1.0]], "shape"),
        ([1.0], [1], "type"),
    ],
)
def test_comparison(a, b, problem):
    found = compare(np.array(a), np.array(b), 1e-4).problem
    assert found is None if problem is None else problem in found


@pytest.mark.parametrize("dims", [{}, {"T": 1, "P": 30}])
def test_a_decoders_mask_covers_its_cache_and_the_new_tokens(dims):
    decoder = parse(
        """g (float[B, T, 4] x, float[B, S] attention_mask, float[B, P, 4] past) => (float[B, S] y)
        <int64[1] last = {2}> {
            keys = Concat<axis = 1>(past, x)  scores = ReduceSum<keepdims = 0>(keys, last)
            y = Mul(scores, attention_mask) }"""
    ).SerializeToString()
    result = ortweld.verify(decoder, decoder, dims=dims)
    assert result.passed and len(result.data_sets) >= 3
    for shapes in result.data_sets:
        assert shapes["attention_mask"][1] == shapes["past"][1] + shapes["x"][1]
