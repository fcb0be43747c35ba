"""Runs of cheap float32 or bf16 arithmetic, which the CPU keeps in three registers and slots."""

import ml_dtypes
import numpy as np
import pytest
from harness import assert_same, floats, parse, run_kernels, signature, stock, type_name, weld
from onnx import numpy_helper

pytestmark = pytest.mark.kernel
BF16 = ml_dtypes.bfloat16
UNARY = {
    "Neg": np.negative,
    "Abs": np.abs,
    "Reciprocal": np.reciprocal,
    "Relu": lambda a: np.where(a < 0, np.zeros_like(a), a),
    "LeakyRelu<alpha = 0.25>": lambda a: np.where(a < 0, a / a.dtype.type(4), a),
}
BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": lambda a, b: np.where((b > a) | np.isnan(b), b, a),
    "Min": lambda a, b: np.where((b < a) | np.isnan(b), b, a),
}
TESTS = {
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}


def random_formula(random, feed):
    """Any value may be read again later, so that many are alive at once. All lead to the result."""
    values, unread, lines = dict(feed), list(feed), []

    def operand():
        is_new = unread and random.random() < 0.5
        return unread.pop(random.integers(len(unread))) if is_new else random.choice(list(values))

    def add(op, function, *names):
        result = f"v{len(lines)}"
        lines.append(f"{result} = {op}({', '.join(names)})")
        return result, function(*(values[name] for name in names))

    def define(name, value):
        values[name] = value
        unread.append(name)

    for _ in range(random.integers(2, 16)):
        table = random.choice([UNARY, BINARY, BINARY, TESTS])
        op = random.choice(list(table))
        name, value = add(op, table[op], *(operand() for _ in range(1 + (table is not UNARY))))
        if table is TESTS:
            sides = operand(), operand()
            values[name] = value
            chosen = add("Where", np.where, name, *sides)
            del values[name]
            name, value = chosen
        define(name, value)
    while len(unread) > 1:
        define(*add("Sub", np.subtract, unread.pop(), unread.pop(0)))
    lines.append(f"c = Less(a, b) y = Where(c, {unread[0]}, a)")
    return " ".join(lines), np.where(feed["a"] < feed["b"], values[unread[0]], feed["a"])


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("pair", [("a", "n"), ("n", "a")])
def test_a_comparison_of_equal_values_holds_whichever_is_in_a_register(test, pair):
    feed = {"a": np.float32([0, 1, -1, np.nan] * 40), "b": floats(160)}
    values = feed | {"n": -feed["a"]}
    body = f"n = Neg(a) c = {test}({', '.join(pair)}) y = Where(c, n, b)"
    welded = weld(parse(f"({signature(feed)}) => (float[?] y) {{ {body} }}"), "cpu")
    assert [node.op_type for node in welded.graph.node] == ["Compute"]
    holds = TESTS[test](*(values[name] for name in pair))
    expected = np.where(holds, values["n"], feed["b"])
    assert_same(run_kernels(welded, feed, "cpu")[0], expected)


@pytest.mark.parametrize("op", ["Max", "Min"])
@pytest.mark.parametrize("bound", [0.0, -0.0, 0.5, np.inf, np.nan])
@pytest.mark.parametrize("pair", [("b", "a"), ("k", "b")])
def test_a_constant_bound_keeps_nan_and_the_sign_of_zero(op, bound, pair):
    """The second comparison leaves the bound in a register."""
    feed = {"a": np.float32([0, -0.0, 1, -1, np.nan, np.inf, 0.5] * 43), "b": floats(301)}
    values = feed | {"k": np.float32(bound)}
    body = f"c = Less({', '.join(pair)}) w = Where(c, b, a) y = {op}(w, k)"
    model = parse(f"({signature(feed)}) => (float[?] y) {{ {body} }}")
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(values["k"]), "k"))
    welded = weld(model, "cpu")
    assert [node.op_type for node in welded.graph.node] == ["Compute"]
    chosen = np.where(values[pair[0]] < values[pair[1]], feed["b"], feed["a"])
    expected = BINARY[op](chosen, values["k"])
    (found,) = run_kernels(welded, feed, "cpu")
    assert_same(found, expected)
    assert np.array_equal(np.signbit(found), np.signbit(expected))


@pytest.mark.parametrize("function", ["Exp", "Sigmoid"])
def test_a_function_gives_the_same_bits_among_other_steps_and_in_any_lane(function):
    x = np.append(np.linspace(-125, 110, 3001), [np.inf, -np.inf, np.nan]).astype(np.float32)

    def run(before, values):
        body = f"t = Abs(x) c = Equal(t, x) {before} f = {function}(a) y = Where(c, f, f)"
        welded = weld(parse(f"(float[N] x) => (float[N] y) {{ {body} }}"), "cpu")
        assert [node.op_type for node in welded.graph.node] == ["Compute"]
        return np.concatenate([run_kernels(welded, {"x": part}, "cpu")[0] for part in values])

    # So few elements take the function's scalar form.
    expected = run("a = Identity(x)", np.array_split(x, 50))
    assert_same(run("a = Identity(x)", [x]), expected)
    assert_same(run("n = Neg(x) a = Neg(n)", [x]), expected)


@pytest.mark.parametrize("lower_half", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_a_rounding_among_other_steps_takes_ties_to_even_and_keeps_every_nan(lower_half):
    x = (np.arange(1 << 16, dtype=np.uint32) << 16 | lower_half).view(np.float32)
    body = "n = Neg(x) r = Cast<to = 16>(n) y = Neg(r)"
    welded = weld(parse(f"(float[N] x) => (bfloat16[N] y) {{ {body} }}"), "cpu", {"Compute": 1})
    with np.errstate(all="ignore"):
        assert_same(run_kernels(welded, {"x": x}, "cpu")[0], x.astype(BF16))


@pytest.mark.parametrize("size", [3, 33, 129, 1 << 16])
def test_a_choice_replaces_the_nans_of_bf16(size):
    x = np.arange(-size, 0).astype(np.uint16).view(BF16)
    feed = {"x": x, "other": floats(size).astype(BF16)}
    body = "c = IsNaN(x) y = Where(c, other, x)"
    welded = weld(parse(f"({signature(feed)}) => (bfloat16[?] y) {{ {body} }}"), "cpu")
    with np.errstate(invalid="ignore"):
        expected = np.where(np.isnan(x), feed["other"], x)
    assert_same(run_kernels(welded, feed, "cpu")[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("size", [5, 128, 200, 1500])
def test_random_formulas_give_the_bits_of_separate_nodes(size, dtype):
    random = np.random.default_rng(size)
    # Halves, so that comparisons meet equal values.
    feed = {name: np.round(4 * floats(size, seed=k)) / 2 for k, name in enumerate("ab")}
    feed |= {"d": floats(size, seed=2), "s": np.float32([0.5]), "t": np.float32([-1.5])}
    feed = {name: x.astype(dtype) for name, x in feed.items()}
    for _ in range(40):
        with np.errstate(all="ignore"):
            body, expected = random_formula(random, feed)
        model = parse(f"({signature(feed)}) => ({type_name(feed['a'].dtype)}[?] y) {{ {body} }}")
        welded = weld(model, "cpu")
        assert welded.graph.node[-1].op_type == "Compute"
        assert_same(run_kernels(welded, feed, "cpu")[0], expected)


@pytest.mark.parametrize("dtype", ["float", "double"])
@pytest.mark.parametrize("reduction", ["ReduceMax", "ReduceMin", "ReduceSum"])
@pytest.mark.parametrize("side", ["Neg(x)", "Mul(x, two)", "Identity(x)", "Sub(x, row)"])
def test_an_if_whose_sides_need_no_buffer_goes_past_the_end_of_a_block(dtype, reduction, side):
    model = parse(f"""({dtype}[N,7] x, {dtype}[7] row) => ({dtype}[N,7] y) {{
        two = Constant<value = {dtype} {{2}}>() total = {reduction}<keepdims = 0>(x)
        size = Abs(total) c = Greater(size, two)
        y = If(c) <then_branch = a () => ({dtype}[N,7] p) {{ p = {side} }},
                   else_branch = b () => ({dtype}[N,7] q) {{ n = Neg(x) q = Abs(n) }}> }}""")
    x = np.resize([1, -1], (10_002, 7)).astype({"float": np.float32, "double": np.float64}[dtype])
    for last in (1, 5, -5):
        x[-1, -1] = last
        welded = weld(model, "cpu")
        feed = {"x": x, "row": np.arange(7, dtype=x.dtype)}
        assert_same(run_kernels(welded, feed, "cpu")[0], stock(model, feed)[0])
