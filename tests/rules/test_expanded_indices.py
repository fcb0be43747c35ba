"""GatherElements reads an index that is expanded over heads where it lies."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import (
    check_parity,
    floats,
    indices,
    parse,
    reasons,
    reference,
    session,
    signature,
    standard_ops,
    weld,
)
from ir_evaluator import program_of

from ortweld import _native

pytestmark = pytest.mark.kernel
ONE = {"Compute": 1}


def case(data, index, sizes, axis=-1, dtype=np.float32, index_type=np.int64):
    """Only the sizes of 1 in the index are fixed."""
    limit = data[axis]
    feed = {"x": (9 * floats(*data)).astype(dtype)}
    dims = ",".join("1" if size == 1 else f"I{k}" for k, size in enumerate(index))
    name = np.dtype(index_type).name
    model = parse(f"""({signature(feed)}, {name}[{dims}] i, int64[{len(sizes)}] s) => (float[] y)
        {{ e = Expand(i, s) y = GatherElements<axis = {axis}>(x, e) }}""")
    model.graph.output[0].type.tensor_type.elem_type = model.graph.input[
        0
    ].type.tensor_type.elem_type
    feed["i"] = (indices(max(2 * limit, 1), *index) - limit).astype(index_type)
    return model, feed | {"s": np.array(sizes)}


@pytest.mark.parametrize(
    "shapes",
    [
        ((12, 40, 33), (1, 40, 70), (12, 1, 1)),
        ((12, 40, 33), (40, 70), (12, 40, 70)),
        ((12, 40, 33), (1, 25, 3), (7, 1, 1)),
        ((2, 3, 9, 5), (2, 1, 4, 5), (1, 3, 1, 1), 2),
        ((6, 9, 5), (6, 4, 1), (1, 1, 3), 1),
        ((6, 9), (4, 1), (1, 7), 0),
        ((12, 40, 33), (1, 40, 70), (0, 1, 1)),
        ((12, 40, 0), (1, 40, 0), (12, 1, 1)),
    ],
)
def test_shapes(provider, shapes):
    welded = check_parity(*case(*shapes), provider, ONE)
    assert "Expand" not in standard_ops(welded)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int32, np.bool_])
def test_types(provider, dtype):
    model, feed = case((4, 6, 5), (1, 6, 7), (4, 1, 1), axis=2, dtype=dtype, index_type=np.int32)
    check_parity(model, feed, provider, ONE, oracle=reference, fallback=False)


def test_a_constant_that_repeats_is_stored_once(provider):
    index = np.broadcast_to(indices(33, 1, 40, 70), (12, 40, 70))
    model = parse("(float[12,40,33] x) => (float[] y) { y = GatherElements<axis = 2>(x, i) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(index, "i"))
    welded = check_parity(model, {"x": floats(12, 40, 33)}, provider, ONE)
    assert welded.ByteSize() < index.nbytes / 8


def test_a_bad_index_fails_the_run():
    model, feed = case((4, 6, 5), (1, 6, 7), (4, 1, 1))
    feed["i"][0, 5, 6] = 5
    with pytest.raises(Exception, match=r"index 5 is out of range \[-5, 4\]"):
        session(weld(model, "cpu", ONE)).run(None, feed)


@pytest.mark.parametrize(
    ("sizes", "message"), [((5, 1, 1), "do not fit"), ((4, 2, 1), "cannot expand")]
)
def test_sizes_that_do_not_fit_fail_the_run(provider, sizes, message):
    model, feed = case((4, 6, 5), (1, 6, 7), sizes)
    with pytest.raises(Exception, match=message):
        session(weld(model, provider, ONE), provider).run(None, feed)


def test_a_small_one_is_left_to_stock():
    model = parse("""(float[4,6] x, int64[1,3] i) => (float[] y) <int64[2] s = {4,1}>
        { e = Expand(i, s) y = GatherElements<axis = 1>(x, e) }""")
    assert "too small to gain" in reasons(model)


def test_a_take_needs_sizes():
    with pytest.raises(_native.ProgramError, match="take needs a table, an index and sizes"):
        program_of("input f32", "input i64", "take f32 %0 %1 %1 0", "output %2")
