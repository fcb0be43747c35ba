"""`verify` passes right models whose results are noisy, and still fails wrong ones."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import MODELS, floats, parse
from onnx import numpy_helper

import ortweld
from ortweld.customops.schemas import DOMAIN


def verify(a, b, **options):
    return ortweld.verify(a.SerializeToString(), b.SerializeToString(), **options)


def network(layer, depth, dtype=np.float32, width=32, **constants):
    """`layer` makes h{next} from h{k} and the weights w{k}."""
    kind = {"float32": "float"}.get(np.dtype(dtype).name, np.dtype(dtype).name)
    body = " ".join(layer.format(k=k, next=k + 1) for k in range(depth))
    model = parse(f"({kind}[N, {width}] h0) => ({kind}[N, {width}] h{depth}) {{ {body} }}")
    weights = {f"w{k}": floats(width, width, seed=k) * 1.6 / width**0.5 for k in range(depth)}
    for name, array in (weights | constants).items():
        array = np.asarray(array)
        stored = array.astype(dtype) if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(stored, name))
    return model


LAYER = "p{k} = MatMul(h{k}, w{k})  q{k} = Mul(p{k}, gain)  h{next} = Tanh(q{k})"
# The same function, with other roundings.
REORDERED = "p{k} = Mul(h{k}, gain)  q{k} = MatMul(p{k}, w{k})  h{next} = Tanh(q{k})"


def test_a_deep_bf16_model_is_judged_by_its_distance_from_float64(provider):
    a, b = (network(layer, 16, ml_dtypes.bfloat16, gain=1.3) for layer in (LAYER, REORDERED))
    b = ortweld.rewrite(b, provider).model
    result = verify(a, b, target=provider)
    assert result.passed
    assert any("rounding explains" in note for note in result.notes)
    assert not verify(a, b, target=provider, tolerance=0.08).passed
    wrong = ortweld.rewrite(network(REORDERED, 16, ml_dtypes.bfloat16, gain=1.4), provider).model
    result = verify(a, wrong, target=provider)
    assert result.data_sets and not result.passed


@pytest.mark.parametrize(("dtype", "gain"), [(ml_dtypes.bfloat16, 1.05), (np.float16, 1.008)])
def test_a_small_fault_in_a_shallow_narrow_model_is_caught(dtype, gain):
    a, b = (network(LAYER, 1, dtype, gain=each) for each in (1.0, gain))
    assert not verify(a, ortweld.rewrite(b).model).passed


@pytest.mark.parametrize("end", ["Relu", "Tanh", "Softmax"])
def test_a_bf16_product_may_round_its_terms_where_they_cancel(end):
    layers = (layer.replace("Tanh", end) for layer in (LAYER, REORDERED))
    a, b = (network(layer, 1, ml_dtypes.bfloat16, gain=1.3) for layer in layers)
    assert verify(a, ortweld.rewrite(b).model, dims={"N": 1000}).problems == []


QUANTIZED = """p{k} = MatMul(h{k}, w{k})  q{k} = Mul(p{k}, gain)
    n{k} = QuantizeLinear(q{k}, step, zero)  h{next} = DequantizeLinear(n{k}, step, zero)"""
DYNAMIC = """p{k} = Mul(h{k}, gain)  n{k}, s{k}, z{k} = DynamicQuantizeLinear(p{k})
    d{k} = DequantizeLinear(n{k}, s{k}, z{k})  h{next} = MatMul(d{k}, w{k})"""


def quantized(layer, gain, step=0.05):
    return network(layer, 3, gain=gain, step=step, zero=np.int8(0))


@pytest.mark.slow
@pytest.mark.parametrize("layer", [QUANTIZED, DYNAMIC], ids=["static", "dynamic"])
def test_a_quantized_model_may_be_a_step_off(layer):
    a, b, dims = quantized(layer, 0.7), quantized(layer, 0.7000001), {"N": 4000}
    assert not verify(a, b, dims=dims, tolerance=1e-4).passed
    assert verify(a, b, dims=dims).passed
    assert not verify(a, quantized(layer, 0.71), dims=dims).passed


def test_a_wrong_step_is_caught():
    assert not verify(quantized(QUANTIZED, 0.7), quantized(QUANTIZED, 0.7, step=0.051)).passed


def test_float32_sums_in_another_order_may_differ_where_they_cancel():
    def cancelling(layer, gain):
        difference = " r{k} = MatMul(h{k}, w{k})  h{next} = Sub(q{k}, r{k})"
        return network(layer.rpartition("h{next}")[0] + difference, 1, gain=np.full(32, gain))

    a, b = cancelling(LAYER, 1.0001), cancelling(REORDERED, 1.0001)
    assert not verify(a, b, tolerance=1e-4).passed
    assert verify(a, b).passed
    assert not verify(a, cancelling(REORDERED, 1.00011)).passed
    result = verify(cancelling(LAYER, 1.000001), cancelling(REORDERED, 1.000001))
    assert result.passed and len(result.warnings) == 1
    assert "too unstable to compare" in result.warnings[0]


def test_many_noisy_outputs_make_one_note_and_one_warning():
    def model(order):
        outputs = ", ".join(f"float[N, 32] y{k}" for k in range(5))
        body = " ".join(f"y{k} = Sub(q, r)" for k in range(5))
        made = parse(f"(float[N, 32] x) => ({outputs}) {{ r = MatMul(x, w)  {order}  {body} }}")
        weights = {"w": floats(32, 32), "gain": np.full(32, 1.000001, np.float32)}
        made.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in weights.items())
        return made

    orders = ("p = MatMul(x, w)  q = Mul(p, gain)", "p = Mul(x, gain)  q = MatMul(p, w)")
    result = verify(*map(model, orders))
    (note,), (warning,) = result.notes, result.warnings
    assert result.passed and "and 4 more" in note and "--inputs" in warning


NOISY = """(float[N, 3] x) => (float[N, 3] y) {
    [first] a = RandomNormalLike<scale = 2.0>(x)
    [second] b = RandomNormalLike<scale = 2.0>(x)
    [third] u = RandomUniform<shape = [3]>()
    p = Sigmoid(x)  [fourth] heads = Bernoulli(p)  c = Greater(heads, u)
    n = Mul(a, x)  y = Where(c, n, b)
}"""


def test_random_nodes_draw_the_same_numbers(provider):
    result = verify(parse(NOISY), ortweld.rewrite(parse(NOISY), provider).model)
    assert result.passed
    assert result.kernels and result.conditions[0].sides == {False, True}


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("b = RandomNormalLike<scale = 2.0>", "b = RandomNormalLike<scale = 2.1>"),
        ("b = RandomNormalLike<scale = 2.0>(x)", "b = Identity(a)"),
        ("Mul(a, x)", "Add(a, x)"),
    ],
)
def test_a_fault_among_random_nodes_is_caught(right, wrong):
    assert not verify(parse(NOISY), parse(NOISY.replace(right, wrong))).passed


# Each breaks only the kernel's side of a real export's rewrite, in one place.
SWAPS = {
    r"= add ": "= sub ",
    r"= sub ": "= add ",
    r"= mul ": "= add ",
    r"= div ": "= mul ",
    r"= sqrt ": "= abs ",
    r"= tanh ": "= sin ",
    r"= (lt|le) ": "= gt ",
    r"= (gt|ge) ": "= lt ",
    r"part 0 of 2": "part 1 of 2",
    r"^add$": "max",
    r"^max$": "min",
    r"^relu$": "leaky_relu",
}


def broken_copies(model):
    for k, node in enumerate(model.graph.node):
        for j, attribute in enumerate(node.attribute if node.domain == DOMAIN else ()):
            for pattern, other in SWAPS.items():
                if re.search(pattern, text := attribute.s.decode()):
                    copy = onnx.ModelProto()
                    copy.CopyFrom(model)
                    copy.graph.node[k].attribute[j].s = re.sub(
                        pattern, other, text, count=1
                    ).encode()
                    yield f"{node.name}: {other}", copy


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("gcn_dynamo", "gine_dynamo", "sage_max_dynamo", "gat_noloops_dynamo", "bf16_sage_dynamo"),
        *("huber_dynamo", "softplus_dynamo", "cond_elementwise_dynamo"),
    ],
)
def test_every_broken_kernel_is_caught(name):
    original = onnx.load(MODELS / f"{name}.onnx")
    for tensor in original.graph.initializer:  # adding a bias of 0 is the same as subtracting it
        if "bias" in tensor.name and not (bias := onnx.numpy_helper.to_array(tensor)).any():
            tensor.raw_data = np.full_like(bias, 0.25).tobytes()
    rewritten = ortweld.rewrite(original).model
    assert verify(original, rewritten).passed
    verdicts = {fault: verify(original, b).passed for fault, b in broken_copies(rewritten)}
    assert len(verdicts) >= 2
    assert [fault for fault, passed in verdicts.items() if passed] == []
