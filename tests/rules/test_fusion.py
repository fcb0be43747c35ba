"""Where and If as one kernel."""

import numpy as np
import onnx
import pytest
from harness import (
    CapturedRun,
    assert_all_same,
    check_parity,
    custom_ops,
    floats,
    parse,
    reasons,
    reference,
    run_kernels,
    run_profiled,
    session,
    signature,
    standard_ops,
    stock,
    tensor_type,
    text_attribute,
    weld,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import ortweld

pytestmark = pytest.mark.kernel
FUSED = {"Compute": 1}
STRATEGIES = ["branch", "predicate", "vote", "compact"]
NUMBERS = "<float zero = {0}, float one = {1}, float two = {2}>"

# Ops whose results are exact, so that kernels and reference must agree to the bit.
UNARY = ["Neg", "Abs", "Sign"]
BINARY = ["Add", "Sub", "Mul", "Max", "Min"]
COMPARISONS = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]
SHAPES = [(), (1,), (36,), (19, 1), (19, 36), (19, 36), (3, 1, 36), (3, 19, 36)]


@st.composite
def expression_graphs(draw):
    dtype = draw(st.sampled_from([np.float32, np.float64, np.int32, np.int64]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    width = draw(st.sampled_from([36, 7]))
    shapes = [tuple(width if n == 36 else n for n in draw(st.sampled_from(SHAPES))) for _ in "abc"]
    feed = {
        name: np.asarray(rng.standard_normal(s) * 4).astype(dtype)
        for name, s in zip("abc", shapes, strict=True)
    }
    numbers, lines, ranks = list(feed), [], {name: x.ndim for name, x in feed.items()}
    floating = np.dtype(dtype).kind == "f"

    def emit(op, *operands):
        name = f"v{len(lines)}"
        lines.append(f"{name} = {op}({', '.join(operands)})")
        ranks[name] = max(ranks[operand] for operand in operands)
        return name

    def pick():
        return draw(st.sampled_from(numbers[-4:] + numbers))

    def condition():
        flag = emit(draw(st.sampled_from(COMPARISONS)), pick(), pick())
        logic = draw(st.sampled_from([None, None, "Not", "And", "Or", "Xor"]))
        if logic == "Not":
            return emit(logic, flag)
        return emit(logic, flag, emit("Less", pick(), pick())) if logic else flag

    for kind in [*draw(st.lists(st.integers(0, 3), min_size=2, max_size=12)), 0]:
        if kind == 0:
            numbers.append(emit("Where", condition(), pick(), pick()))
        elif kind == 1:
            numbers.append(
                emit(
                    draw(st.sampled_from(UNARY + ["Floor", "Ceil", "Round", "Relu"] * floating)),
                    pick(),
                )
            )
        else:
            numbers.append(emit(draw(st.sampled_from(BINARY)), pick(), pick()))
    results = {numbers[-1], *draw(st.lists(st.sampled_from(numbers[3:]), max_size=2))}
    outputs = ", ".join(f"{tensor_type(dtype, ranks[name])} {name}" for name in sorted(results))
    return parse(f"({signature(feed)}) => ({outputs}) {{ {' '.join(lines)} }}"), feed


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(max_examples=30)
@given(expression_graphs())
def test_random_expressions_match_the_reference(provider, strategy, graph):
    model, feed = graph
    welded = weld(model, provider, strategy=strategy)
    assert "Where" not in standard_ops(welded)
    for actual, expected in zip(
        run_kernels(welded, feed, provider), reference(model, feed), strict=True
    ):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(
            actual, expected, strict=True
        )  # NumPy's max(0, -0) may be either


NESTED = f"""(float[N] x, float[N] w) => (float[N] y, float[N] e) {NUMBERS} {{
    c = GreaterOrEqual(x, zero) r = Sqrt(x) up = Add(r, w) big = Greater(x, one) l = Log(x)
    yes = Where(big, l, up) n = Neg(x) e = Exp(n) t = Tanh(w) no = Mul(e, t)
    pick = Where(c, yes, no) y = Mul(pick, two)
}}"""


@pytest.mark.races
@pytest.mark.parametrize("strategy", ["auto", *STRATEGIES])
@pytest.mark.parametrize("order", ["random", "sorted", "rare"])
def test_every_strategy_gives_the_same_answer(provider, strategy, order):
    x = floats(70_001) - 2.3 * (order == "rare")
    feed = {"x": np.sort(x) if order == "sorted" else x, "w": floats(70_001, seed=1)}
    welded = check_parity(parse(NESTED), feed, provider, FUSED, tolerance=1e-6, strategy=strategy)
    assert not standard_ops(welded)
    assert strategy == "auto" or text_attribute(welded, "Compute", "program").count(strategy) == 2


def test_the_strategy_is_left_to_the_device_unless_it_is_named():
    model = parse("(bool[N] c, float[N] x) => (float[N] y) { a = Neg(x) y = Where(c, a, x) }")
    for options, strategy in (({}, ""), ({"strategy": "branch"}, " branch")):
        program = text_attribute(weld(model, "cpu", **options), "Compute", "program")
        assert program.splitlines()[-2].endswith(f"%0{strategy}")


SIDES = """then_branch = t () => (float[?,?] a) { a = Mul(x, two) },
    else_branch = e () => (float[?,?] b) { b = Sub(one, x) }"""
CHOICES = {
    "If": f"y = If(c) <{SIDES}>",
    "Where": "a = Mul(x, two) b = Sub(one, x) y = Where(c, a, b)",
}


def reduced_condition(choice, reduction="Mean", keepdims=0):
    return parse(
        f"""(float[R,C] x, float[C] w, float limit) => (float[R,C] y) {NUMBERS} {{
            e = Mul(x, w) m = Reduce{reduction}<keepdims = {keepdims}>(e)
            c = Greater(m, limit) {CHOICES[choice]}
        }}"""
    )


@pytest.mark.races
@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize(
    ("reduction", "keepdims"), [("Mean", 1), ("Sum", 0), ("Max", 0), ("Min", 1)]
)
def test_reduced_condition_is_part_of_the_kernel(provider, choice, reduction, keepdims):
    model = reduced_condition(choice, reduction, keepdims)
    welded = weld(model, provider, FUSED)
    assert not standard_ops(welded)
    runner = session(welded, provider)
    for shape in ((1, 1), (3, 5), (600, 1), (700, 1028), (701, 333)):
        feed = {"x": floats(*shape), "w": floats(shape[1], seed=1)}
        value = getattr(np, reduction.lower())(feed["x"] * feed["w"].astype(np.float64))
        for limit in (value - 1e-3 * abs(value), value + 1e-3 * abs(value)):
            feed["limit"] = np.array(limit, np.float32)
            assert_all_same(runner.run(None, feed), stock(model, feed))
    assert_all_same(run_kernels(welded, feed, provider), stock(welded, feed))


def test_reduction_does_not_depend_on_the_thread_count():
    model = parse(
        """(float[N] x) => (float y) { y = ai.ortweld.Fused<program = "ortweld 1
        %0 = input f32
        %1 = reduce f32 %0 sum
        output %1">(x) }"""
    )
    feed = {"x": floats(1_000_003) * 1e3}
    sums = {run_kernels(model, feed, "cpu", threads)[0].item() for threads in (1, 2, 5)}
    assert len(sums) == 1
    assert sums.pop() == pytest.approx(feed["x"].sum(dtype=np.float64), rel=1e-5)


@pytest.mark.races
def test_one_reduction_may_feed_the_next(provider):
    model = parse(
        f"""(float[R,C] x) => (float[R,C] y) {NUMBERS} {{
            m = ReduceMean(x) d = Sub(x, m) s = Mul(d, d) v = ReduceMean(s) top = ReduceMax(x)
            low = Less(v, two) high = Greater(top, one) c = And(low, high) {CHOICES["If"]}
        }}"""
    )
    for scale in (0.1, 1, 3):
        # Far from 0, so that the variance is small only if the first mean is right.
        check_parity(model, {"x": floats(300, 400) * scale + 5}, provider, FUSED)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("rows", [2, 3000])
def test_cuda_graph_replays_follow_the_condition(cuda, choice, rows):
    model = reduced_condition(choice)
    feed = {"x": floats(rows, 64), "w": floats(64), "limit": np.array(0, np.float32)}
    welded = weld(model, cuda, FUSED)
    assert run_profiled(welded, feed, cuda)[1] == [("Compute", "CUDAExecutionProvider")]
    replay = CapturedRun(welded, feed, [feed["x"]])
    for _ in range(6):
        feed["x"] = -feed["x"]
        assert_all_same(replay(feed), stock(model, feed))


def test_if_with_several_results_and_a_condition_from_outside(provider):
    model = parse(
        """(bool[1] c, float[N] x, int64[M] k) => (float[N] y, int64[M] z) {
            y, z = If(c) <
                then_branch = t () => (float[N] a, int64[M] b) { a = Neg(x) b = Mul(k, k) },
                else_branch = e () => (float[N] p, int64[M] q) { p = Identity(x) q = Add(k, k) }>
        }"""
    )
    feed = {"x": floats(5), "k": np.arange(1, 4)}
    for taken in (True, False):
        check_parity(model, feed | {"c": np.array([taken])}, provider, FUSED)


@pytest.mark.parametrize("other", [1, 2, 5])
def test_untaken_branch_cannot_fail_when_dimension_names_lie(provider, other):
    model = parse(
        """(bool c, float[N] x, float[N] w) => (float[?] y) {
            y = If(c) <then_branch = t () => (float[?] a) { a = Neg(w) },
                       else_branch = e () => (float[?] b) { b = Add(x, w) }>
        }"""
    )
    feed = {"c": np.array(True), "x": floats(3), "w": floats(other)}
    welded = check_parity(model, feed, provider, FUSED, oracle=reference, fallback=False)
    if other > 1:
        with pytest.raises(Exception, match=rf"cannot broadcast \[3\] with \[{other}\]"):
            run_kernels(welded, feed | {"c": np.array(False)}, provider)


def test_region_is_cut_rather_than_close_a_cycle(provider):
    model = parse(
        f"""(float[4,4] x) => (float[4,4] y) {NUMBERS} {{
            c = Less(x, zero) a = Where(c, x, one) t = Transpose(a) s = Add(a, t) y = Where(c, s, a)
        }}"""
    )
    onnx.checker.check_model(
        check_parity(model, {"x": floats(4, 4)}, provider, {"Compute": 2}), full_check=True
    )


def test_long_chain_is_cut_into_programs_that_fit(provider):
    steps = " ".join(
        f"c{k} = Less(v{k}, w{k}) n{k} = Add(v{k}, w{k}) v{k + 1} = Where(c{k}, n{k}, w{k})"
        for k in range(70)
    )
    feed = {name: floats(9, seed=k) for k, name in enumerate(["v0", *(f"w{k}" for k in range(70))])}
    welded = check_parity(
        parse(f"({signature(feed)}) => (float[?] v70) {{ {steps} }}"), feed, provider, None
    )
    assert not standard_ops(welded)


def test_zeros_like_is_not_materialized(provider):
    model = parse(
        """(bool[N,1] c, float[N,C] x) => (float[N,C] y) {
            s = Shape(x) z = ConstantOfShape(s) y = Where(c, x, z) }"""
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    welded = check_parity(model, {"c": np.array([[False]]), "x": floats(3, 2)}, provider, FUSED)
    assert not standard_ops(welded)


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (
            """(float[N,M] x) => (int64[2] y) <int64[2] k = {3, 3}> {
            s = Shape(x) c = Less(s, k) y = Where(c, s, k) }""",
            "shape arithmetic",
        ),
        ("(bool[N] c, uint8[N] x) => (uint8[N] y) { y = Where(c, x, x) }", "type"),
        (
            """(bool c, float[2] x) => (float[2] y) { y = If(c) <
                then_branch = t () => (float[2] a) { a = RandomNormalLike(x) },
                else_branch = e () => (float[2] b) { b = Neg(x) }> }""",
            "random",
        ),
        (
            """(bool c, float[2] x, float[3] w) => (float[?] y) { y = If(c) <
                then_branch = t () => (float[2] a) { a = Neg(x) },
                else_branch = e () => (float[3] b) { b = Neg(w) }> }""",
            "differ in shape",
        ),
    ],
)
def test_declined_candidates_say_why(graph, reason):
    assert reason in reasons(parse(graph))


@pytest.mark.parametrize("flag", [True, False])
def test_constants_of_a_branch_move_out_with_it(provider, flag):
    model = parse(
        """(bool c, float[3] x) => (float[3] y) { y = If(c) <
            then_branch = t () => (float[3] a) <float[3] k = {1, 2, 3}> { a = Mul(x, k) },
            else_branch = e () => (float[3] b) { b = Constant<value = float[3] {4, 5, 6}>() }> }"""
    )
    check_parity(model, {"c": np.array(flag), "x": floats(3)}, provider, FUSED)


def test_cast_like_needs_only_the_type_of_its_second_input(provider):
    model = parse(
        """(bool[N] c, float[N] x, double[M] like) => (double[N] y) {
            n = Neg(x) w = Where(c, x, n) y = CastLike(w, like) }"""
    )
    check_parity(model, {"c": floats(5) > 0, "x": floats(5), "like": np.ones(2)}, provider, FUSED)


@pytest.mark.parametrize(("source", "ops"), [("Identity", FUSED), ("com.microsoft.Gelu", {})])
def test_scan_body_keeps_the_ranks_that_onnx_runtime_needs(provider, source, ops):
    model = parse(
        f"""(float[C] start, float[T,C] x) => (float[C] last, float[T,C] y) {{
            last, y = Scan(start, x) <num_scan_inputs = 1, body = b (total, row) => (sum, out) {{
                v = {source}(row) less = Less(v, total) sum = Where(less, total, v) out = Neg(sum)
            }}>
        }}"""
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    feed = {"start": floats(3), "x": floats(6, 3)}
    welded = ortweld.rewrite(model, provider, skip=["device-loop"]).model
    assert custom_ops(welded) == ops
    assert_all_same(session(welded, provider).run(None, feed), stock(model, feed), 1e-6)
