"""The parts of ortweld.torch that need no PyTorch. onnxscript runs a translation on arrays."""

import importlib
import sys

import numpy as np
import onnx_ir as ir
import pytest
from harness import assert_all_same, floats, parse, standard_ops, stock
from onnxscript import opset18
from onnxscript.tensor import Tensor

from ortweld.torch_translations import exactly, index_add, optimize, select_backward, slice_backward

SIZES = [5, 4, 3]


def translated(translation, *args, **kwargs):
    args = (Tensor(each) if isinstance(each, np.ndarray) else each for each in args)
    result = translation(*args, **kwargs)
    return getattr(result, "value", result)


def along(dim, key):
    return (slice(None),) * (dim % len(SIZES)) + (key,)


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize(
    ("start", "end"), [(0, 2), (0, 2**63 - 1), (1, 2**63 - 1), (-2, -1), (-9, 1), (9, 12)]
)
def test_the_gradient_of_a_slice(dim, start, end):
    expected, key = np.zeros(SIZES, np.float32), along(dim, slice(start, end))
    expected[key] = grad = floats(*expected[key].shape)
    found = translated(slice_backward, grad, SIZES, dim, start, end, 1)
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("index", [0, 2, -1])
def test_the_gradient_of_a_selection(dim, index):
    expected, key = np.zeros(SIZES, np.float32), along(dim, index)
    expected[key] = grad = floats(*expected[key].shape)
    found = translated(select_backward, grad, SIZES, dim, index)
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dim", [0, 1, -1, -3])
@pytest.mark.parametrize("alpha", [1, 0.1])
def test_index_add_sums_repeated_indices(dim, alpha):
    data, index = floats(*SIZES, dtype=np.float64), np.int32([2, 0, 2, 2, 1, 0])
    source = floats(*data[along(dim, index)].shape, seed=1, dtype=np.float64)
    expected = data.copy()
    np.add.at(expected, along(dim, index), alpha * source)
    found = translated(index_add, data, dim, index, source, alpha=alpha)
    np.testing.assert_allclose(found, expected, rtol=1e-14, strict=True)


def test_numbers_are_not_rounded_to_float32():
    cast = exactly(lambda number: opset18.Cast(number, to=ir.DataType.DOUBLE))
    assert [translated(cast, number).item() for number in (0.1, 1e-60, 3)] == [0.1, 1e-60, 3]


@pytest.mark.parametrize(
    ("op", "neutral", "near"),
    [("Add", 0.0, 1e-12), ("Sub", 0.0, 1e-12), ("Mul", 1.0, 1 + 1e-9), ("Div", 1.0, 1 + 1e-9)],
)
def test_only_an_exact_no_op_is_removed(op, neutral, near):
    original = parse(
        f"""(double[N] x) => (double[N] y) <double a = {{{neutral}}}, double b = {{{near}}}> {{
            t = {op}(x, a)
            y = {op}(t, b)
        }}"""
    )
    model = ir.from_proto(original)
    optimize(model)
    optimized, feed = ir.to_proto(model), {"x": np.array([0.0, 1.0])}
    assert standard_ops(optimized) == {op: 1}
    assert_all_same(stock(optimized, feed), stock(original, feed))


def test_without_pytorch_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "ortweld.torch", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'ortweld\[torch\]'"):
        importlib.import_module("ortweld.torch")
