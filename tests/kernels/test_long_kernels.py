"""Row kernels so long that CUDA renders them with loops. Small whole numbers keep them exact."""

import numpy as np
import pytest
from harness import assert_all_same, indices, run_kernels, session
from row_programs import Program

pytestmark = pytest.mark.kernel

N, E = 9, 37


def numbers(*shape, seed=0):
    return (indices(3, *shape, seed=seed) - 1).astype(np.float32)


def lengthened(value):
    """The same value, after enough arithmetic for loops."""
    one = value.program.const(1, np.float32)
    for _ in range(60):
        value = (value + one) - one
    return value


def check(p, provider):
    """Adding 0 hides the sign that a sum of zeros gets."""
    runs = [run_kernels(p.model(), p.feed, provider)]
    if provider == "cuda":
        runs.append(session(p.model(), provider, use_tf32=1).run(None, p.feed))
    for outputs in runs:
        assert_all_same([y + 0 for y in outputs], [y + 0 for y in p.expected])


@pytest.mark.parametrize("shape", [(3, 256), (200, 5), (64, 3, 5), (37, 31)])
@pytest.mark.parametrize("kind", ["sum", "max"])
def test_a_fold_along_each_axis(provider, shape, kind):
    p = Program(E)
    x = lengthened(p.gather(numbers(N, *shape), p.index(indices(N, E))))
    p.store(x.fold(kind, 0))
    p.store(x * x.fold(kind, -1))
    check(p, provider)


@pytest.mark.parametrize("group", [None, N])
def test_a_tensor_product_in_pieces(provider, group):
    p = Program(E)
    source, target = p.index(indices(N, E)), p.index(indices(N, E, seed=1), group=group)
    x, weights = p.gather(numbers(N, 96, 3), source), p.load(numbers(E, 288, seed=1))
    pieces = []
    for k, count in enumerate((1, 3, 5)):
        terms = lengthened(x.view(96, 3, 1) * p.load(numbers(E, 3, count, seed=k)))
        piece = terms.fold("sum", 1, keep=False) * weights.slice(0, 96 * k, 96).view(96, 1)
        pieces.append(piece.view(96 * count))
    message = p.concat(0, *pieces)
    p.scatter(message, target, "add", 0, N)
    p.store(message)
    check(p, provider)


@pytest.mark.parametrize("group", [None, N])
@pytest.mark.parametrize("widths", [(128, 64, 128), (40, 200, 24), (32, 256), (16, 150)])
def test_a_network(provider, widths, group):
    p = Program(E)
    index = p.index(indices(N, E), group=group)
    x = p.concat(0, p.gather(numbers(N, widths[0] - 8), index), p.load(numbers(E, 8)))
    for k, width in enumerate(widths[1:]):
        product = lengthened(x) @ numbers(x.shape[0], width, seed=k)
        x = product.apply("min", 2).apply("relu")
    p.store(product - product.fold("max"))
    p.scatter(lengthened(x), index, "add", 0, N)
    check(p, provider)


def test_products_of_several_rows(provider):
    p = Program(E)
    y = lengthened(p.load(numbers(E, 3, 48))) @ numbers(48, 160)
    p.store(y.slice(1, 16, 128))
    p.store((y * y).fold("sum", 0))
    check(p, provider)


def test_sixteen_results(provider):
    p = Program(E)
    x = p.load(numbers(E, 1500))
    for k in range(16):
        x = x + p.shared(numbers(1500, seed=k)) * 2 - 1
        p.store(x.fold("min") if k % 5 == 0 else x.slice(0, k % 2, 1500 - 6 * (k % 2)))
    check(p, provider)


@pytest.mark.parametrize("group", [None, N])
@pytest.mark.parametrize("widths", [(128, 64, 32), (64, 192), (48, 5)])
def test_a_message_of_many_short_pieces(provider, widths, group):
    p = Program(E)
    index = p.index(indices(N, E), group=group)
    x, scalars = p.gather(numbers(N, 256), index), p.load(numbers(E, 9, seed=1))
    pieces = [
        x.slice(0, 32 * (k % 3), width) * scalars.slice(0, k, 1)
        for width in widths
        for k in range(5)
    ]
    p.scatter(p.concat(0, *pieces), index, "add", 0, N)
    p.store(p.concat(0, *pieces[::-1]))
    check(p, provider)
