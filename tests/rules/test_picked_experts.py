"""Where all experts run and a gather picks some, only those run."""

import numpy as np
import onnx
import pytest
from harness import (
    check_parity,
    floats,
    indices,
    parse,
    programs,
    reasons,
    session,
    standard_ops,
    stock,
    weld,
)

pytestmark = pytest.mark.kernel
EXPERTS, WIDTH, INNER = 8, 32, 64
PICK = "u = Unsqueeze(ids, last) i = Expand(u, wide) y = GatherElements<axis = 1>(every, i)"
BANK = "h = MatMul(x, up) a = Relu(h) o = MatMul(a, down) every = Transpose<perm = [1,0,2]>(o)"


def model_of(body, picks=2, inputs="", outputs="", tokens="T"):
    weights = {
        "up": floats(EXPERTS, WIDTH, INNER) / 6,
        "gated": floats(EXPERTS, 2 * INNER, WIDTH, seed=1) / 6,
        "down": floats(EXPERTS, INNER, WIDTH, seed=2) / 8,
        "bias": floats(EXPERTS, 1, INNER, seed=3),
        "shared": floats(WIDTH, WIDTH, seed=4) / 6,
        "low": np.float32(-0.5),
        **{name: np.array([k]) for name, k in (("last", -1), ("zero", 0), ("one", 1))},
        "wide": np.array([1, 1, WIDTH]),
        "copies": np.array([EXPERTS, 1, 1]),
    }
    for k in range(EXPERTS):
        weights |= {f"up{k}": weights["up"][k].T, f"down{k}": weights["down"][k]}
        weights[f"bias{k}"] = weights["bias"][k, 0]
    signature = f"float[{tokens},{WIDTH}] x, int64[{tokens},{picks}] ids {inputs}"
    model = parse(f"({signature}) => (float[] y {outputs}) {{ {body} }}")
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name)
        for name, x in weights.items()
        if name in used
    )
    return model


def feed_of(tokens=9, asked=None):
    ids = indices(2 * EXPERTS, tokens if asked is None else asked, 2) - EXPERTS
    return {"x": floats(tokens, WIDTH), "ids": ids}


def separate(activations=("Relu",) * EXPERTS):
    experts = (
        f"""h{k} = Gemm<transB = 1>(x, up{k}, bias{k}) a{k} = {op}(h{k})
        o{k} = MatMul(a{k}, down{k}) s{k} = Add(o{k}, x) e{k} = Unsqueeze(s{k}, one) """
        for k, op in enumerate(activations)
    )
    pieces = ", ".join(f"e{k}" for k in range(EXPERTS))
    return "".join(experts) + f"every = Concat<axis = 1>({pieces})"


NETWORKS = {
    "bank": f"{BANK} {PICK}",
    "separate": f"{separate()} {PICK}",
    "repeated input, bias and shared layer": f"""v = Unsqueeze(x, zero) r = Tile(v, copies)
        h = MatMul(r, up) b = Add(h, bias) a = Clip(b, low) o = MatMul(a, down)
        s = MatMul(o, shared) every = Transpose<perm = [1,0,2]>(s) {PICK}""",
    "gated einsums": f"""h = Einsum<equation = "td,ehd->teh">(x, gated)
        p, q = Split<axis = -1, num_outputs = 2>(h) s = Sigmoid(p) a = Mul(s, q)
        every = Einsum<equation = "teh,ehd->ted">(a, down) {PICK}""",
    "experts first": """h = MatMul(x, up) a = Relu(h) every = MatMul(a, down) t = Transpose(ids)
        u = Unsqueeze(t, last) i = Expand(u, wide) y = GatherElements<axis = 0>(every, i)""",
    "index shaped like the experts' results": f"""{BANK} u = Unsqueeze(ids, last)
        t = Shape<end = 1>(every) c = Shape<start = 2>(every) s = Concat<axis = 0>(t, one, c)
        i = Expand(u, s) y = GatherElements<axis = 1>(every, i)""",
    "pairs": f"""{BANK} u = Unsqueeze(ids, last) n = Abs(u) p = Concat<axis = 2>(n, u)
        y = GatherND(every, p)""",
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("tokens", ["T", 9])
def test_only_the_picked_experts_run(provider, name, tokens):
    model = model_of(NETWORKS[name], tokens=tokens)
    welded = check_parity(model, feed_of(), provider, None, tolerance=2e-5)
    assert sum(text.count(" by %") for text in programs(welded)) == 2
    assert not {"GatherElements", "Einsum", "Gemm"} & standard_ops(welded).keys()


@pytest.mark.parametrize(("tokens", "asked"), [(0, 0), (1, 1), (9, 4), (9, 1), (9, 0)])
def test_the_index_may_be_for_the_first_tokens_alone(provider, tokens, asked):
    check_parity(model_of(NETWORKS["bank"]), feed_of(tokens, asked), provider, None, tolerance=2e-5)


def test_a_single_token(provider):
    check_parity(
        model_of(NETWORKS["separate"], tokens=1), feed_of(1), provider, None, tolerance=2e-5
    )


@pytest.mark.parametrize("fault", ["one token", "few tokens", "no such expert"])
def test_what_fails_on_stock_still_fails(provider, fault):
    model = model_of(NETWORKS["bank"])
    feed = feed_of({"one token": 1, "few tokens": 3}.get(fault, 9), 9)
    feed["ids"][4, 1] = EXPERTS if fault == "no such expert" else 0
    for run in (
        lambda: stock(model, feed),
        lambda: session(weld(model, provider), provider).run(None, feed),
    ):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (model_of(NETWORKS["bank"], picks=5), "it picks too many experts"),
        (model_of(NETWORKS["bank"], outputs=", float[] a"), "other nodes read what all"),
        (model_of(f"{separate(['Relu'] * 7 + ['Tanh'])} {PICK}"), "its experts differ"),
    ],
    ids=["many picks", "shared", "unlike"],
)
def test_refusals(model, reason):
    assert reason in reasons(model)
