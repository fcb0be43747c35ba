"""Einsum, spelled as products and sums."""

import numpy as np
import pytest
from harness import (
    assert_all_same,
    check_parity,
    custom_ops,
    floats,
    indices,
    parse,
    reasons,
    run_kernels,
    standard_ops,
    stock,
    tensor_type,
    type_name,
    weld,
)

import ortweld

Z = 37


def einsum(equation, *shapes, dtype=np.float32, opset=20):
    """A model, its feed and NumPy's result. The first size is symbolic where it is Z."""
    feed = {f"x{k}": floats(*shape, seed=k, dtype=dtype) for k, shape in enumerate(shapes)}
    expected = np.einsum(equation, *(x.astype(np.float64) for x in feed.values())).astype(dtype)
    inputs = ", ".join(
        f"{type_name(dtype)}[{','.join('Z' if n == Z else str(n) for n in x.shape)}] {name}"
        for name, x in feed.items()
    )
    node = f'y = Einsum<equation = "{equation}">({", ".join(feed)})'
    return (
        parse(f"({inputs}) => ({tensor_type(dtype, expected.ndim)} y) {{ {node} }}", opset),
        feed,
        expected,
    )


@pytest.mark.parametrize("opset", [12, 20])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("zui,zj->zuij", [(Z, 4, 3), (Z, 5)]),
        ("zui,zi->zu", [(Z, 4, 3), (Z, 3)]),
        ("zup,pk->zku", [(Z, 4, 9), (9, 5)]),
        ("ijk,zui,zuj->zuk", [(3, 5, 7), (Z, 4, 3), (Z, 4, 5)]),
        ("uvw,zui,zvi->zw", [(4, 2, 6), (Z, 4, 3), (Z, 2, 3)]),
        ("...i,...i", [(Z, 2, 16), (1, 2, 16)]),
        ("zi, zj -> z", [(Z, 3), (Z, 4)]),
        ("zui,zui->zi", [(Z, 1, 32), (1, 4, 32)]),
        ("bZ,aZ", [(Z, 3), (2, 3)]),
    ],
)
def test_equations(equation, shapes, opset):
    model, feed, expected = einsum(equation, *shapes, opset=opset)
    lowered = weld(model, "cpu", only=["einsum", "fuse"])
    assert "Einsum" not in standard_ops(lowered)
    assert_all_same(run_kernels(lowered, feed, "cpu"), [expected], 1e-5)
    assert_all_same(stock(lowered, feed), [expected], 1e-5)


def test_float16_is_summed_in_float32():
    model, feed, expected = einsum("zi,zi->z", (Z, 200), (Z, 200), dtype=np.float16)
    assert_all_same(stock(weld(model, "cpu", {}, only=["einsum"]), feed), [expected], 2**-10)


@pytest.mark.parametrize(
    ("equation", "shapes", "reason"),
    [
        ("zij,zjk->zik", [(Z, 16, 16), (Z, 16, 16)], "large enough for ONNX Runtime's batched"),
        ("zij,zjk->zik", [(Z, 6, 6), (Z, 6, 6)], "large enough for ONNX Runtime's batched"),
        ("zi,i->zi", [(Z, 3), (3,)], "no kernel can take them"),
        ("zi,i->iz", [(Z, 3), (3,)], "no kernel can take them"),
        ("zi,zj->ij", [(Z, 3), (Z, 3)], "sums over a size that is not fixed"),
        ("zii,zi->z", [(Z, 3, 3), (Z, 3)], "takes a diagonal"),
        ("zij->zji", [(Z, 3, 4)], "one operand"),
    ],
)
def test_what_stock_does_as_well_is_declined(equation, shapes, reason):
    assert reason in reasons(einsum(equation, *shapes)[0])


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [("zij,zj->zi", [(Z, 8, 3), (Z, 3)]), ("zui,zj->zuij", [(Z, 8, 3), (Z, 5)])],
)
def test_short_runs_are_spelled_out_only_for_a_kernel(equation, shapes, target):
    model = einsum(equation, *shapes)[0]
    welded = ortweld.rewrite(model, target).model
    if "zj->zuij" not in equation or target == "cpu":
        assert sum(custom_ops(welded).values()) == 1 and not standard_ops(welded)
    for options in ({"skip": ["fuse"]}, {"standard_ops": True}):
        assert "no kernel can take them" in reasons(model, target, **options)


def test_short_runs_behind_two_symbolic_sizes_stay():
    model = parse(
        """(float[B,T,8] a, float[B,T,8,32] b) => (float[B,T,32] y)
        { y = Einsum<equation = "bte,btec->btc">(a, b) }"""
    )
    assert "no kernel can take them" in reasons(model)


@pytest.mark.kernel
def test_a_tensor_product_on_edges_is_one_kernel(provider):
    model = parse(
        """(float[N,8,3] x, float[E,5] harmonics, float[E,8] weights, int64[E] src, float[3,5,7] c)
        => (float[?,8,7] y) {
            a = Gather(x, src)
            y = Einsum<equation = "ijk,zui,zj,zu->zuk">(c, a, harmonics, weights)
        }"""
    )
    feed = {"x": floats(9, 8, 3), "harmonics": floats(Z, 5), "weights": floats(Z, 8)}
    feed |= {"src": indices(9, Z), "c": floats(3, 5, 7)}
    check_parity(model, feed, provider, {"Compute": 1}, tolerance=2e-5)


def products_per_edge(width, lines=1):
    model = parse(
        f"""(float[N,{width},{width}] frames, float[N,{lines},{width}] x,
            int64[E] src, int64[E] dst) => (float[?,{lines},{width}] y) {{
            a = Gather(x, src) b = Gather(frames, dst) y = MatMul(a, b)
        }}"""
    )
    feed = {"frames": floats(9, width, width), "x": floats(9, lines, width, seed=1)}
    return model, feed | {"src": indices(9, Z), "dst": indices(9, Z, seed=1)}


@pytest.mark.kernel
@pytest.mark.parametrize("width", [3, 32])
def test_a_matrix_for_each_edge_joins_the_kernel(provider, width):
    welded = check_parity(*products_per_edge(width), provider, {"Compute": 1}, tolerance=2e-5)
    assert "MatMul" not in standard_ops(welded)


@pytest.mark.parametrize(("width", "options"), [(32, {}), (3, {"skip": ["fuse"]})])
def test_a_batched_product_that_would_not_gain_stays(width, options):
    model, _ = products_per_edge(width, lines=width)
    assert "MatMul" in standard_ops(ortweld.rewrite(model, **options).model)
