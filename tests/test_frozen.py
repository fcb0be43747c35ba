"""Models that an earlier release rewrote keep running, and hand-edited ones never crash."""

import contextlib
import functools
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import all_nodes, assert_same, custom_ops, parse, run_kernels, session
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from ortweld.customops.schemas import DOMAIN, INPUTS

pytestmark = pytest.mark.kernel
FROZEN = Path(__file__).with_name("frozen")
NAMES = sorted(path.stem for path in FROZEN.glob("*.onnx"))
NARROW = (TensorProto.BFLOAT16, TensorProto.UINT16)


def load(name):
    model, arrays = onnx.load(FROZEN / f"{name}.onnx"), np.load(FROZEN / f"{name}.npz")

    def array_for(value):
        is_narrow = value.type.tensor_type.elem_type in NARROW
        return arrays[value.name].astype(ml_dtypes.bfloat16) if is_narrow else arrays[value.name]

    feed = {value.name: array_for(value) for value in model.graph.input}
    return model, feed, [array_for(value) for value in model.graph.output]


@pytest.mark.parametrize("name", NAMES)
def test_frozen_model_still_runs(provider, name):
    model, feed, expected = load(name)
    for actual, wanted in zip(run_kernels(model, feed, provider), expected, strict=True):
        assert_same(actual, wanted, 1e-5 if wanted.dtype == np.float32 else 0.02)


def test_every_op_has_a_frozen_model():
    frozen = {op for name in NAMES for op in custom_ops(load(name)[0])}
    assert frozen == set(INPUTS)


ODD_TENSORS = [
    *(
        np.zeros(shape, np.float32)
        for shape in ((), (0,), (0, 3), (3, 0), (5,), (9, 7), (2, 2, 2, 2))
    ),
    *(np.array(values) for values in (7, [-1], [0, 0], [3, 2, 1], [2**40, 2**40], [[2**62]] * 9)),
    *(np.full(size, value, np.int32) for size in (1, 61, 90) for value in (-5, 2**31 - 1)),
    np.arange(61, dtype=np.int32)[::-1] * 3,
    np.ones(3, bool),
    np.ones((4, 2), np.float64),
    np.ones((4, 2), np.uint16),
    np.array(["text"], object),
]
ODD_ATTRIBUTES = [
    *(("axis", value) for value in (-9, 1, 2**40)),
    *(("reduction", value) for value in ("none", "mean", "mul", "sum", 3)),
    *(("type", value) for value in ("bf16", "e4m3", "bool", "")),
    *(
        ("crop", 1),
        ("combine", "mul"),
        ("activation", "relu"),
        ("divide_by_count", 1),
        ("reset", "add"),
    ),
    *(
        ("deterministic", 1),
        ("check", 0),
        ("program", ""),
        ("program0", "ortweld 1"),
        ("program", 1.5),
    ),
    ("chain", "ortweld 1\n%2 = matmul f32 %0 %0\noutput %2"),
    ("then_chain", "ortweld 1\noutput %0"),
]


def edit(model, data):
    node = data.draw(st.sampled_from([n for n in all_nodes(model.graph) if n.domain == DOMAIN]))
    kind = data.draw(
        st.sampled_from(["tensor", "tensor", "tensor", "swap", "drop", "attribute", "type"])
    )
    position = data.draw(st.integers(0, len(node.input) - 1))
    if kind == "tensor":
        node.input[position] = name = f"odd{len(model.graph.initializer)}"
        model.graph.initializer.append(
            numpy_helper.from_array(data.draw(st.sampled_from(ODD_TENSORS)), name)
        )
    elif kind == "swap":
        node.input[position] = data.draw(st.sampled_from(list(node.input)))
    elif kind == "drop":
        node.input[position] = ""
    elif kind == "attribute":
        name, value = data.draw(st.sampled_from(ODD_ATTRIBUTES))
        kept = [attribute for attribute in node.attribute if attribute.name != name]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(name, value)])
    else:
        for value in (*model.graph.value_info, *model.graph.output):
            if value.name == node.output[0]:
                value.type.tensor_type.elem_type = data.draw(st.sampled_from([1, 2, 7, 8, 11]))


@functools.lru_cache(maxsize=1)
def sound_session(name, provider):
    """Kept, since loading takes most of the time under compute-sanitizer."""
    return session(load(name)[0], provider)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=120)
@given(st.data())
def test_hand_edited_nodes_give_errors_or_results_and_harm_nothing(provider, name, data):
    """A crash ends the process, and the sanitizers report any stray access."""
    model, feed, expected = load(name)
    for _ in range(data.draw(st.integers(1, 3))):
        edit(model, data)
    with contextlib.suppress(Exception):
        session(model, provider).run(None, feed)
    # On CUDA a stray access would poison every later run.
    assert_same(sound_session(name, provider).run(None, feed)[0], expected[0], 0.02)


def test_a_string_output_is_refused_at_load(provider):
    model, _, _ = load("scatter_nd")
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.STRING
    with pytest.raises(Exception, match="an output is declared as an unsupported type"):
        session(model, provider)


@pytest.mark.parametrize("given", ["input", "constant", "computed"])
def test_one_value_can_be_both_the_shape_and_the_updates(provider, given):
    size, index = np.array([5]), np.array([3])
    body = {"input": "", "constant": "s = Constant<value_ints = [5]>()", "computed": "s = Abs(t)"}
    model = parse(
        f"""(int64[1] i, int64[1] {"s" if given == "input" else "t"}) => (int64[?] y)
        <int64 zero = {{0}}> {{
            {body[given]} y = ai.ortweld.ScatterElements<reduction = "add">(s, "", zero, i, s)
        }}"""
    )
    (y,) = run_kernels(model, {"i": index, model.graph.input[1].name: size}, provider)
    assert y.tolist() == [0, 0, 0, 5, 0]


@pytest.mark.parametrize(
    ("position", "tensor", "message"),
    [
        (1, np.ones((4, 2), np.float64), "data is f64, but the source is f32"),
        (2, np.zeros(9, np.float32), "indices must be int32 or int64"),
        (3, np.zeros((9, 3), np.float32), r"rows \[9,3\] are not like the data's \[4,2\]"),
        (3, np.zeros((8, 2), np.float32), "there are 9 indices, but 8 messages"),
        (0, np.array([3, 2]), r"cannot expand \[4,2\] to \[3,2\]"),
    ],
)
def test_errors_name_the_fault(provider, position, tensor, message):
    model, feed, _ = load("aggregate_sum")
    model.graph.node[-1].input[position] = "odd"
    model.graph.initializer.append(numpy_helper.from_array(tensor, "odd"))
    with pytest.raises(Exception, match=message):
        session(model, provider).run(None, feed)
