"""The corner cases in which docs/numerics.md says that a kernel differs from stock."""

import ml_dtypes
import numpy as np
import pytest
from harness import (
    assert_same,
    parse,
    run_kernels,
    session,
    signature,
    skip_before,
    stock,
    type_name,
    weld,
)

import ortweld

pytestmark = pytest.mark.kernel


def fused(provider, body, result_type, **feed):
    """Runs a body that makes `a` inside a kernel."""
    feed["c"] = np.ones(1, bool)
    outputs = f"{type_name(result_type)}[?] y"
    model = parse(f"({signature(feed)}) => ({outputs}) {{ {body} y = Where(c, a, a) }}")
    return run_kernels(weld(model, "cpu", {"Compute": 1}), feed, provider)[0]


def test_integer_powers_are_exact_and_never_fail(provider):
    x, n = np.array([0, 3, 2]), np.array([-1, 39, -1])
    assert fused(provider, "a = Pow(x, n)", np.int64, x=x, n=n).tolist() == [0, 3**39, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_first_power_is_its_base(provider, dtype):
    x = np.array([-0.0, -3, 7] if dtype is np.int64 else [-0.0, np.nan, -np.inf, 1e-44], dtype)
    body = "one = Constant<value_float = 1.0>() a = Pow(x, one)"
    assert_same(fused(provider, body, dtype, x=x), x)


def test_sign_of_nan_is_nan_in_bf16(provider):
    x = np.array([np.nan, -2], ml_dtypes.bfloat16)
    assert_same(fused(provider, "a = Sign(x)", x.dtype, x=x), np.array([np.nan, -1], x.dtype))


def deciding(op, x):
    feed = {"x": x, "zero": np.zeros(1, x.dtype), "v": np.ones(2, np.float32)}
    body = f"r = {op}(x) c = Greater(r, zero) n = Neg(v) y = Where(c, v, n)"
    model = parse(f"({signature(feed)}) => (float[?] y) {{ {body} }}".replace("[zero0]", "[1]"))
    return model, feed


@pytest.mark.races
def test_a_conditions_maximum_keeps_nan(provider):
    model, feed = deciding("ReduceMax", np.float32([1, np.nan, 2]))
    assert run_kernels(weld(model, provider, {"Compute": 1}), feed, provider)[0][0] == -1


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_conditions_sum_of_integers_does_not_wrap(dtype, sign):
    skip_before(1, 32)
    model, feed = deciding("ReduceSum", np.full(2, sign * (np.iinfo(dtype).max - 1), dtype))
    assert run_kernels(weld(model, "cpu", {"Compute": 1}), feed, "cpu")[0][0] == sign


@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod = 1>"])
@pytest.mark.parametrize(
    "body",
    [
        "q = OP(x, d) n = Neg(x) y = Where(c, q, n)",
        "a = Gather(x, i) b = Gather(d, i) q = OP(a, b) f = Cast<to = 1>(q) y = Sqrt(f)",
        """k = Size(i) t = Greater(k, two) y = If(t) <
            then_branch = b () => (int64[?] q) { q = OP(x, d) },
            else_branch = e () => (int64[?] n) { n = Neg(x) }>""",
    ],
    ids=["where", "rows", "if"],
)
def test_integer_division_by_zero_fails_as_on_stock(op, body):
    skip_before(1, 32)  # older releases end the process
    feed = {"x": np.array([7, 8]), "d": np.array([2, 0]), "c": np.ones(2, bool)}
    feed["i"] = np.array([0, 1, 1])
    result = "float" if "Sqrt" in body else "int64"
    model = parse(
        f"({signature(feed)}) => ({result}[?] y) <int64 two = {{2}}> {{ {body.replace('OP', op)} }}"
    )
    runner = session(ortweld.rewrite(model).model)
    with pytest.raises(Exception, match="by zero"):
        runner.run(None, feed)
    feed["d"] += 1
    assert_same(*runner.run(None, feed), *stock(model, feed))


def test_a_constant_integer_divisor_is_fused(provider):
    body = "k = Constant<value = int64 {-3}>() a = Div(x, k)"
    assert fused(provider, body, np.int64, x=np.array([7, -7])).tolist() == [-2, 2]
