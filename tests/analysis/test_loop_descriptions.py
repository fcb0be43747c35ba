"""A Loop and a Scan are read into the same description."""

import onnx_ir as ir
import pytest
from harness import parse

from ortweld.rewriter.analysis.declined import Declined
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.loops import describe_loop

LOOP = """(float[4,T] a, float[4] w, float[4] h0, int64 n, bool start) => (float[4] h, float[T,4] y)
<bool yes = {{1}}, float limit = {{9}}> {{
    h, y = Loop(n, {first}, h0) <body = step (int64 i, bool go, float[4] s)
        => (bool again, float[4] next, float[4] out) {{
        ai = Gather<axis = -1>(a, i)
        scaled = Mul(s, w)
        next = Add(scaled, ai)
        out = Identity(next)
        top = ReduceMax<keepdims = 0>(next)
        again = {condition}
    }}>
}}"""
SCAN = """(float[4,T] a, float[4] h0) => (float[4] h, float[4,T] y) {{
    h, y = Scan(h0, a) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
        scan_input_directions = {directions},
        body = step (float[4] s, float[4] ai) => (float[4] next, float[4] out) {{
            next = Add(s, ai)
            out = Identity(next)
        }}>
}}"""


def described(text):
    model = ir.from_proto(parse(text))
    return describe_loop(Facts(model), model.graph[-1])


def names(*values):
    return [value.name for value in values]


def test_a_counted_loop():
    loop = described(LOOP.format(first="yes", condition="Identity(go)"))
    (state,), (sliced,), (output,) = loop.states, loop.sliced_inputs, loop.scan_outputs
    assert loop.is_counted
    assert names(loop.trip_count, loop.counter) == ["n", "i"]
    assert names(state.initial, state.current, state.next, state.final) == ["h0", "s", "next", "h"]
    assert (*names(sliced.tensor, sliced.item), sliced.axis) == ("a", "ai", 1)
    assert names(output.item, output.stacked) == ["next", "y"]
    assert names(*loop.invariants) == ["a", "w"]


def test_a_loop_with_conditions():
    loop = described(LOOP.format(first="start", condition="Less(top, limit)"))
    assert not loop.is_counted
    assert names(loop.first_condition, loop.condition) == ["start", "again"]


def test_a_scan():
    loop = described(SCAN.format(directions=[1]))
    (sliced,), (output,) = loop.sliced_inputs, loop.scan_outputs
    assert loop.is_counted
    assert (*names(sliced.tensor, sliced.item), sliced.axis) == ("a", "ai", 1)
    assert sliced.is_reversed
    assert (output.item.name, output.axis, output.is_reversed) == ("next", 1, False)


def test_a_malformed_scan_is_declined():
    with pytest.raises(Declined, match="malformed"):
        described(SCAN.format(directions=[1, 0]))


@pytest.mark.parametrize(
    "text", [LOOP.format(first="yes", condition="Identity(go)"), SCAN.format(directions=[0])]
)
def test_the_facts_know_the_results_shapes(text):
    model = ir.from_proto(parse(text))
    facts = Facts(model)
    final, stacked = (facts[value].shape for value in model.graph.outputs)
    assert final == (4,)
    assert [size for size in stacked if isinstance(size, int)] == [4]
    assert len(stacked) == 2
