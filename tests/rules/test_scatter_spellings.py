"""Products with a one-hot matrix, and assignment to slices."""

import numpy as np
import onnx
import pytest
from harness import (
    assert_same,
    check_parity,
    floats,
    indices,
    parse,
    reasons,
    run_kernels,
    standard_ops,
    stock,
    weld,
)
from spellings import exported

import ortweld

LARGE = {"dims": {"N": 1000, "E": 100_000}}
PRODUCT = """
(int64[E] i, float[E, 4] u, float[N] x) => (float[N, 4] y)
<int64 zero = {0}, int64 one = {1}, int64[1] last = {1}, int64[2] pair = {0, 1}> {
    n = Size(x)  MATRIX  m = Cast<to = 1>(hot)  y = MatMul(m, u)
}
"""
ONE_HOT = "hot = OneHot<axis = 0>(i, n, pair)"
COMPARED = "r = Range(zero, n, one)  column = Unsqueeze(r, last)  hot = Equal(column, i)"


@pytest.mark.kernel
@pytest.mark.parametrize(
    "name", ["one_hot_legacy", "one_hot_compared_legacy", "one_hot_compared_dynamo"]
)
def test_exported_product(provider, name):
    model, feed, expected = exported(name)
    welded = weld(model, provider, {"Compute": 2}, **LARGE)
    assert not standard_ops(welded).keys() & {"MatMul", "OneHot", "Equal"}
    assert_same(*run_kernels(welded, feed, provider), expected, 1e-5)


@pytest.mark.kernel
@pytest.mark.parametrize("matrix", [ONE_HOT, COMPARED], ids=["one-hot", "compared"])
def test_negative_indices_and_those_in_no_row(provider, matrix):
    feed = {"i": indices(20, 200) - 10, "u": floats(200, 4), "x": floats(6)}
    model, ops = parse(PRODUCT.replace("MATRIX", matrix)), {"Compute": 2}
    check_parity(model, feed, provider, ops, tolerance=1e-4, **LARGE)


@pytest.mark.parametrize(
    "matrix",
    [
        ONE_HOT.replace("pair)", "other) other = Add(pair, one)"),
        ONE_HOT.replace("axis = 0", "axis = 1"),
        COMPARED.replace("Range(zero", "Range(one"),
        COMPARED.replace("Equal", "Less"),
    ],
)
def test_another_matrix_is_left_alone(matrix):
    result = ortweld.rewrite(parse(PRODUCT.replace("MATRIX", matrix)), **LARGE)
    assert "MatMul" in standard_ops(result.model)


def test_a_product_with_few_rows_stays():
    model = parse(
        PRODUCT.replace("MATRIX", ONE_HOT).replace("E, 4", "E, 64").replace("N, 4", "N, 64")
    )
    assert "the product is faster" in reasons(model, dims={"N": 2, "E": 100_000})


@pytest.mark.kernel
@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
@pytest.mark.parametrize(
    ("case", "cuts"), [("strided", 1), ("middle", 1), ("corner", 2), ("plane", 2)]
)
def test_exported_assignment(provider, exporter, case, cuts):
    model, feed, expected = exported(f"assign_{case}_{exporter}")
    welded = weld(model, provider, {"ScatterElements": cuts}, skip=["fuse"])
    assert "ScatterND" not in standard_ops(welded)
    assert "Transpose" not in standard_ops(welded) or case == "plane"  # two that cancel
    assert_same(*run_kernels(welded, feed, provider), expected)
    assert_same(*stock(welded, feed), expected)


def assigned_block(block):
    """`x[1:1+a, 1:1+b, 1:1+c] = u` in a cube of 32, as the legacy exporter writes it."""
    nodes = " ".join(f"e{k} = Expand(r{k}, space) c{k} = Unsqueeze(e{k}, last)" for k in range(3))
    model = parse(
        f"""(float[32,32,32] x, float{list(block)} u) => (float[32,32,32] y) {{
        {nodes} i = Concat<axis = -1>(c0, c1, c2) y = ScatterND(x, i, u) }}"""
    )
    arrays = {f"r{k}": np.arange(1, 1 + n).reshape(-1, *[1] * (2 - k)) for k, n in enumerate(block)}
    for name, x in (arrays | {"space": np.array(block), "last": np.array([-1])}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
    return model, {"x": floats(32, 32, 32), "u": floats(*block, seed=1)}


@pytest.mark.kernel
@pytest.mark.parametrize("block", [(31, 1, 31), (1, 31, 31)])
def test_a_face_is_cut_out_before_it_is_copied(provider, block):
    welded = check_parity(*assigned_block(block), provider, {"ScatterElements": 3})
    first = next(node for node in welded.graph.node if node.op_type == "Gather")
    assert onnx.helper.get_node_attr_value(first, "axis") == block.index(1)


@pytest.mark.parametrize("block", [(4, 4, 4), (31, 31, 1)])
def test_a_block_stays_if_cutting_it_out_reads_much_more(block):
    assert "would copy too much" in reasons(assigned_block(block)[0])


def test_a_diagonal_is_no_grid():
    text = """(float[3, 3] x, float[3, 1] u) => (float[3, 3] y)
    <int64[3, 1] r = {0, 1, 2}, int64[2] space = {3, 1}, int64[1] last = {2}> {
        grid = Expand(r, space)  part = Unsqueeze(grid, last)  i = Concat<axis = -1>(part, part)
        y = ScatterND(x, i, u) }"""
    welded = ortweld.rewrite(parse(text)).model
    feed = {"x": floats(3, 3), "u": floats(3, 1)}
    assert "ScatterND" in standard_ops(welded)
    assert np.array_equal(np.diag(stock(welded, feed)[0]), feed["u"][:, 0])
