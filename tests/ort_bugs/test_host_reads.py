"""On CUDA a product is still running when a subgraph starts, and the host reads what follows it."""

import numpy as np
import pytest
from harness import assert_all_same, floats, parse, session, standard_ops, stock, weld

import ortweld

LATE = """(float[N,N] x, bool k, int64 trips) => (float[?] y)
    <int64[1] first = {{0}}, int64[1] two = {{2}}, float[1] one = {{1}}> {{
    p = MatMul(x, x) m = ReduceMax<axes = [0], keepdims = 0>(p) n = Neg(m)
    c = Less(m, n) s = Sigmoid(n) a = Where(c, s, m) low = ReduceMin(a) at = Cast<to = 7>(low)
    odd = Mod(at, two) d = Cast<to = 9>(odd) {} }}"""


def branch(nodes):
    return f"""y = If(k) <then_branch = t () => (float[?] r) {{ {nodes} }},
        else_branch = e () => (float[?] q) {{ q = Hardmax<axis = 0>(a) }}>"""


def loop(start, nodes, kind="float", result="y"):
    return f"""{result} = Loop(trips, k, {start}) <
        body = b (int64 i, bool go, {kind}[?] v) => (bool on, {kind}[?] w) {{
            on = Identity(go) {nodes} }}>"""


def counting(start, nodes):
    return f"{loop(start, nodes, 'int64', 'count')} y = Cast<to = 1>(count)"


def scan(start, nodes):
    return f"""rows = Slice(p, first, two) y = Scan({start}, rows) <num_scan_inputs = 1,
        body = b (float[?] v, float[?] row) => (float[?] w) {{ {nodes} }}>"""


INNER_IF = """r = If(d) <then_branch = u () => (float[?] v) { v = Concat<axis = 0>(a, a) },
    else_branch = w () => (float[?] z) { z = Neg(a) }>"""
SLICED = "z = Slice(a, first, v) u = ReduceSum(z) t = Cast<to = 7>(u)"
ADDED = "h = Shape(a) g = Add(h, v)"
CASES = {
    "on the device": (branch("r = Softmax<axis = 0>(a)"), 1),
    "no kernel": (branch("r = Hardmax<axis = 0>(a)"), 2),
    "the model's input": (branch("z = Hardmax<axis = 1>(x) r = MatMul(a, z)"), 2),
    "a result of its own": (branch("z = Softsign(a) r = Hardmax<axis = 0>(z)"), 1),
    "an Identity": (branch("z = Identity(a) r = Hardmax<axis = 0>(z)"), 2),
    "a Cast to the same type": (branch("z = Cast<to = 1>(a) r = Hardmax<axis = 0>(z)"), 2),
    "a computed condition": (branch(INNER_IF), 1),
    "captured by a loop": (loop("one", "z = Hardmax<axis = 0>(a) w = Add(z, v)"), 1),
    "a loop's state": (loop("a", "z = Hardmax<axis = 0>(v) w = Add(z, v)"), 1),
    "a loop's state on the device": (loop("a", "w = Softmax<axis = 0>(v)"), 0),
    "a bound from the device": (counting("at", f"{SLICED} w = Identity(t)"), 0),
    "a bound that the CPU reads too": (counting("at", f"{ADDED} {SLICED} w = Add(t, g)"), 1),
    "a state that starts constant": (loop("one", "z = Hardmax<axis = 0>(v) w = Add(z, a)"), 0),
    "beside shape arithmetic": (counting("at", f"{ADDED} w = Identity(g)"), 1),
    "a scan's state": (scan("a", "z = Hardmax<axis = 0>(v) u = MatMul(z, p) w = Add(u, row)"), 1),
    "a scan's slice": (scan("a", "z = Hardmax<axis = 0>(row) w = Add(z, v)"), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("name", CASES)
def test_the_host_reads_in_a_subgraph_only_what_is_finished(provider, name, opset):
    nodes, copies = CASES[name]
    model = parse(LATE.format(nodes), opset)
    kept = ortweld.rewrite(model, "cuda", skip=["hoist", "vectorize", "device-loop"])
    assert kept.report.counts().get("guard", 0) == copies
    assert "guard" not in ortweld.rewrite(model, "cpu").report.counts()
    size = 2048 if provider == "cuda" else 64
    runner = session(weld(model, "cuda"), provider)
    for seed in range(4):
        feed = {"x": np.round(floats(size, size, seed=seed)), "trips": np.array(1 + seed % 2)}
        feed["k"] = np.array(seed < 3)
        assert_all_same(runner.run(None, feed), stock(model, feed), 1e-5)


@pytest.mark.parametrize(("op", "opset"), [("Atan", 17), ("Sign", 12)])
def test_a_definition_waits_too(provider, op, opset):
    model = parse(
        f"""(float[N,N] x, bool k) => (float[N,N] y) {{ p = MatMul(x, x)
        y = If(k) <then_branch = t () => (float[N,N] r) {{ r = {op}(p) }},
                   else_branch = e () => (float[N,N] q) {{ q = Neg(p) }}> }}""",
        opset,
    )
    restored = ortweld.restore(weld(model, "cuda", {"Compute": 1}))
    assert standard_ops(restored)["Max"] == 1
    runner, size = session(restored, provider), 2048 if provider == "cuda" else 64
    for seed in range(4):
        feed = {"x": np.round(floats(size, size, seed=seed)), "k": np.array(True)}
        assert_all_same(runner.run(None, feed), stock(model, feed), 1e-5)
