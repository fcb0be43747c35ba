"""Matrix products in row kernels, against NumPy."""

import numpy as np
import onnxruntime as ort
import pytest
from harness import CapturedRun, assert_all_same, floats, indices, run_kernels, session
from row_programs import BF16, Program

pytestmark = pytest.mark.kernel

N, E = 50, 700


def whole_numbers(*shape, seed=0, dtype=np.float32):
    """Their products and sums are exact in any order, and in TF32."""
    return (indices(7, *shape, seed=seed) - 3).astype(dtype)


def check(p, provider, tolerance=0.0):
    """On CUDA, with TF32 and without. Adding 0 hides the sign that a sum of zeros gets."""
    outputs = [run_kernels(p.model(), p.feed, provider)]
    if provider == "cuda" and not tolerance:
        outputs.append(session(p.model(), provider, use_tf32=1).run(None, p.feed))
    for each in outputs:
        assert_all_same([y + 0 for y in each], [y + 0 for y in p.expected], tolerance)


def network(width, count=E, group=N):
    p, scale = Program(count), np.float32(width**-0.5)
    source, target = p.index(indices(N, count)), p.index(indices(N, count, seed=2), group=group)
    x, edge = floats(N, width), p.load(floats(count, width, seed=1))
    a, b, c = (floats(width, width, seed=k) * scale for k in range(3))
    hidden = edge @ a + p.gather(x, source) @ b + p.shared(floats(width))
    y = (hidden * hidden.apply("sigmoid")) @ c
    y -= y.fold("mean")
    y = edge + y / ((y * y).fold("mean") + 1e-5).apply("sqrt")
    p.scatter(y, target, "add", 0, N)
    p.store(y)
    return p


@pytest.mark.parametrize(
    "shape",
    [(1, 1), (3, 40), (8, 8), (20, 192), (64, 1), (33, 17), (129, 64), (2, 16, 9), (5, 9, 5)],
)
def test_a_product_of_any_size(provider, shape):
    *row, width = shape
    p = Program(E + 1)
    product = p.load(whole_numbers(E + 1, *row)) @ whole_numbers(row[-1], width, seed=3)
    p.store(product)
    p.store(product.slice(len(row) - 1, width - 1, 1) * p.load(whole_numbers(E + 1, 12)))
    check(p, provider)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_16_bit_factors_are_summed_in_float32(provider, dtype):
    p = Program(E)
    matrix = (whole_numbers(40, 24, seed=3) * 65).astype(dtype)
    rows = p.load(whole_numbers(E, 40, dtype=dtype))
    p.store(rows @ matrix)
    p.store(rows.cast(np.float32) @ matrix)
    check(p, provider)


@pytest.mark.parametrize("shape", [(32, 32), (64, 128), (33, 47), (3, 40, 64), (420, 35)])
def test_bf16_products_on_each_kind_of_instruction(way, shape):
    *row, width = shape
    p = Program(E + 1)
    rows = p.load(whole_numbers(E + 1, *row, dtype=BF16))
    hidden = (rows @ whole_numbers(row[-1], width, seed=3, dtype=BF16)).cast(BF16)
    p.store(hidden @ whole_numbers(width, 32, seed=4, dtype=BF16))
    check(p, "cpu")


@pytest.mark.parametrize(("width", "group"), [(12, None), (32, N), (128, N)])
def test_a_network_with_a_norm_and_a_residual(provider, width, group):
    check(network(width, group=group), provider, 5e-5)


@pytest.mark.parametrize("count", [0, 1, N - 1, N, 20_001])
@pytest.mark.parametrize("reduction", ["add", "max"])
def test_products_of_gathered_rows_with_few_positions_and_many(provider, count, reduction):
    p, x, target = Program(count), whole_numbers(N, 40), indices(N, count, seed=2)
    target[::3] = 7
    ends = p.index(indices(N, count)), p.index(target, group=N)
    a, b = (p.gather(x, end) @ whole_numbers(40, 16, seed=k) for k, end in enumerate(ends))
    p.scatter((a + b).apply("relu") @ np.sign(whole_numbers(16, 16)), ends[1], reduction, 0, N)
    check(p, provider)


def test_a_bad_index_fails_the_run_whichever_side_the_product_is_on(provider):
    for count in (2, E):
        p, index = Program(count), indices(N, count)
        p.store(p.gather(floats(N, 40), p.index(index)) @ floats(40, 16))
        index[1] = N
        with pytest.raises(Exception, match=f"index {N} is out of range"):
            session(p.model(), provider).run(None, p.feed)


def test_a_matrix_of_another_size_fails_the_run(provider):
    p = Program(E)
    p.store(p.load(floats(E, 16)) @ floats(16, 16))
    with pytest.raises(Exception, match=r"cannot reshape \[16,15\]"):
        session(p.model(), provider).run(None, p.feed | {"x1": floats(16, 15)})


def test_infinities_and_nan_stay_in_their_rows(provider):
    p, x = Program(E), whole_numbers(E, 20)
    x[3, 19], x[4, 0], x[12, 5] = np.inf, np.nan, -np.inf
    p.store(p.load(x) @ np.abs(whole_numbers(20, 10)).clip(1))
    check(p, provider)


@pytest.mark.parametrize(
    ("rows", "matrix"), [(-140, 0), (-140, 100), (-70, -70), (100, 0), (0, 100), (0, 0)]
)
def test_subnormal_and_huge_products_are_exact_on_the_cpu(rows, matrix):
    p = Program(E)
    factors = np.ldexp(whole_numbers(E, 20), rows)
    factors[0] = 2.0**-145  # so that the rows after it are lifted
    p.store(p.load(factors) @ np.ldexp(whole_numbers(20, 40), matrix))
    assert p.expected[0].any()
    check(p, "cpu")


def test_more_matrices_than_shared_memory_holds(provider):
    p = Program(40)
    rows = p.load(whole_numbers(40, 256))
    p.store(rows @ whole_numbers(256, 128) + rows @ whole_numbers(256, 128, seed=3))
    check(p, provider)


def test_tf32_is_used_only_where_the_session_allows(cuda):
    p = Program(E)
    p.store(p.load(floats(E, 64)) @ floats(64, 64, seed=1))
    exact, rough = (
        np.abs(session(p.model(), cuda, use_tf32=k).run(None, p.feed)[0] - p.expected[0]).max()
        for k in (0, 1)
    )
    assert exact < 2e-5 < rough < 2e-2


def test_graph_capture_replays_a_network(cuda):
    p = network(32)
    run = CapturedRun(p.model(), p.feed, p.expected)
    for _ in range(3):
        assert_all_same(run(p.feed), p.expected, 5e-5)


def test_misaligned_rows(cuda):
    p, x = Program(E), whole_numbers(E * 16 + 1)
    p.store(p.load(x[1:].reshape(E, 16)) @ whole_numbers(16, 16))
    runner, memory = session(p.model(), cuda), ort.OrtValue.ortvalue_from_numpy(x, "cuda")
    binding = runner.io_binding()
    binding.bind_input("x0", "cuda", 0, np.float32, (E, 16), memory.data_ptr() + 4)
    binding.bind_cpu_input("x1", p.feed["x1"])
    binding.bind_output("y0")
    runner.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], p.expected[0])
