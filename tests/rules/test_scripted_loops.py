"""TorchScript's spellings of a recurrence all end as one kernel."""

import numpy as np
import onnx
import pytest
from harness import (
    all_nodes,
    assert_all_same,
    check_parity,
    floats,
    programs,
    reasons,
    run_kernels,
    session,
    skip_before,
    standard_ops,
    stock,
    weld,
)
from loop_models import looped

import ortweld

SIZES = "sizes = Shape(x) rows = Gather(sizes, zero)"
STEP = "v = Gather(x, i) u = Mul(h, half) h_next = Add(u, v)"
LAST = "y = Identity(s_final)"


def range_length(length, step):
    """Makes `m`, as the exporter does for a `range` with a start or a step."""
    return f"""whole = Cast<to = 1>({length}) by = Constant<value_float = {step}.0>()
        ratio = Div(whole, by) up = Ceil(ratio) m = Cast<to = 7>(up)"""


def check(model, feeds, tolerance=0.0):
    welded = weld(model, "cpu")
    assert any(" = scan " in text for text in programs(welded))
    assert not any(op == "Loop" or "Sequence" in op for op in standard_ops(welded))
    for feed in feeds:
        expected = stock(model, feed)
        assert_all_same(run_kernels(welded, feed, "cpu"), expected, tolerance)
        assert_all_same(stock(welded, feed), expected, tolerance)
    return welded


def series(*shapes):
    return [{"x": floats(*shape)} for shape in shapes]


def row_written(row="new"):
    """Makes `s_next`, as for `s[t] = row`."""
    return f"""a = Unsqueeze(t, first) at = Unsqueeze(a, last) all = Shape(s)
        own = Slice(all, second, end) lead = Shape(a) shape = Concat<axis = 0>(lead, own)
        r = Reshape({row}, shape) s_next = ScatterND(s, at, r)"""


ROWS = series((9, 4), (3, 1), (2, 4), (1, 4), (0, 4))


@pytest.mark.parametrize("step", [1, -1])
def test_a_range_with_a_start_writes_its_rows_afterwards(step):
    position = "t = Add(i, one)" if step > 0 else "top = Sub(k, one) t = Sub(top, i)"
    body = f"{position} v = Gather(x, t) u = Mul(h, half) h_next = Add(u, v)"
    before = f"""{SIZES} k = Sub(rows, one) back = Sub(zero, k) width = Shape<start = 1>(x)
        {range_length("k" if step > 0 else "back", step)} h0 = ConstantOfShape(width)"""
    states = {"h": "h0", "s": "x"}
    body += " " + row_written("h_next")
    check(looped(ROWS[0], body, states, count="m", before=before, after=LAST), ROWS)


def test_a_state_that_may_be_broadcast_is_recorded_in_the_shape_that_is_written():
    feed = {"x": floats(9, 4), "h0": floats(4)}
    body = f"{STEP} t = Identity(i) {row_written('h_next')}"
    model = looped(feed, body, {"h": "h0", "s": "x"}, count="rows", before=SIZES, after=LAST)
    check(model, [feed, feed | {"h0": floats(1)}])


def rereading(reads, position="t = Add(i, two)", skipped="two"):
    body = f"{position} {reads} {row_written()}"
    before = f"{SIZES} m = Sub(rows, {skipped})"
    return looped(ROWS[0], body, {"s": "x"}, count="m", before=before, after=LAST)


def lagged(op, lag, result="old"):
    return f"{result}_at = {op}(t, {lag}) {result} = Gather(s, {result}_at)"


DECAY = "now = Gather(s, t) u = Mul(old, half) new = Add(u, now)"
REREADS = {
    "the last row": rereading(f"{lagged('Sub', 'one')} {DECAY}"),
    "the last but one": rereading(f"{lagged('Sub', 'two')} {DECAY}"),
    "two rows": rereading(
        f"{lagged('Sub', 'one')} {lagged('Sub', 'two', 'older')} new = Sub(old, older)"
    ),
    "from the end": rereading(f"{lagged('Sub', 'one')} {DECAY}", "t = Identity(i)", "zero"),
    "backwards": rereading(
        f"{lagged('Add', 'one')} {DECAY}", "top = Sub(m, one) t = Sub(top, i)", "one"
    ),
}


@pytest.mark.parametrize("name", REREADS)
def test_rows_that_are_read_back_are_carried(name):
    check(REREADS[name], ROWS)


@pytest.mark.parametrize(
    "model",
    [
        rereading(f"{lagged('Sub', 'two')} {DECAY}", "t = Identity(i)", "zero"),
        rereading(f"old = Gather(s, two) {DECAY}"),
    ],
    ids=["wraps", "fixed"],
)
def test_other_rows_are_read_from_the_tensor(model):
    welded = weld(model, "cpu")
    assert standard_ops(welded)["Loop"] == 1
    assert_all_same(session(welded).run(None, ROWS[0]), stock(model, ROWS[0]))


def test_columns_that_are_read_back_are_carried():
    body = """t = Add(i, one) old = Gather<axis = 1>(s, i) now = Gather<axis = 1>(s, t)
        u = Mul(old, half) new = Add(u, now) r = Unsqueeze(new, last)
        numbers = Range(zero, rows, one) both = Constant<value_ints = [1, 2]>()
        a = Unsqueeze(numbers, both) shape = Shape(a) b = Expand(t, shape)
        at = Concat<axis = -1>(a, b) s_next = ScatterND(s, at, r)"""
    before = f"{SIZES} columns = Gather(sizes, one) m = Sub(columns, one)"
    model = looped(ROWS[0], body, {"s": "x"}, count="m", before=before, after=LAST)
    check(model, series((4, 9), (4, 1), (1, 2)))


@pytest.mark.parametrize("opset", [13, 20])
def test_rows_of_no_elements_are_written_as_on_stock(opset):
    """Stock's optimizer keeps the Reshape from failing, as long as its sizes lie beside it."""
    skip_before(1, 32)
    model = rereading(f"old = Gather(s, two) {DECAY}")
    model.opset_import[0].version = opset
    body = onnx.helper.get_node_attr_value(model.graph.node[-2], "body")
    body.input[2].type.CopyFrom(model.graph.input[0].type)
    (feed,) = series((9, 0))
    assert_all_same(session(weld(model, "cpu")).run(None, feed), stock(model, feed))


@pytest.mark.parametrize("join", ["axis = 0", "axis = 1, new_axis = 1"])
@pytest.mark.parametrize(
    "start",
    [
        "l0 = SequenceConstruct(h0, h0)",
        "empty = SequenceEmpty() l0 = SequenceInsert(empty, h0)",
    ],
)
def test_a_list_that_starts_with_entries(start, join):
    feed = {"x": floats(9, 1, 4), "h0": floats(1, 4, seed=1), "n": np.array(9)}
    model = looped(
        feed,
        f"{STEP} l_next = SequenceInsert(l, h_next)",
        {"h": "h0", "l": "l0"},
        before=start,
        after=f"y = ConcatFromSequence<{join}>(l_final)",
    )
    # Only the joined axis needs a size that is known to stay.
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_value = 1
    check(model, [feed, feed | {"n": np.array(1)}, feed | {"n": np.array(0)}])


def unbinding(axis, count):
    feed = {"x": floats(4, 4), "h0": floats(4, seed=1), "n": np.array(4)}
    before = f"""xs = SplitToSequence<axis = {axis}, keepdims = 0>(x) m = SequenceLength(xs)"""
    body = STEP.replace("Gather(x, i)", "SequenceAt(xs, i)")
    after = "y = Identity(h_final)"
    return looped(feed, body, {"h": "h0"}, count=count, before=before, after=after), feed


@pytest.mark.parametrize("axis", [0, -1])
def test_an_unbound_tensor_is_read_in_place(axis):
    model, feed = unbinding(axis, "m")
    check(model, [feed])


def test_a_position_that_is_not_in_the_list_fails_the_run():
    model, feed = unbinding(0, "n")
    with pytest.raises(Exception, match=r"(?i)range|entries|bounds"):
        session(check(model, [feed])).run(None, feed | {"n": np.array(5)})
    on_cuda = ortweld.rewrite(model, "cuda").model
    assert any(node.op_type == "SequenceAt" for node in all_nodes(on_cuda.graph))


@pytest.mark.parametrize("scale", [0.1, 5, 1e30])
def test_a_limit_that_is_tested_second_bounds_the_loop(scale):
    feed = {"x": np.full(4, scale, np.float32)}
    body = """s_next = Mul(s, half) k_next = Add(k, one) top = ReduceMax<keepdims = 0>(s_next)
        is_large = Greater(top, half) again = If(is_large) <
        then_branch = t () => (bool b) { most = Constant<value_int = 9>() b = Less(k_next, most) },
        else_branch = e () => (bool d) { d = Identity(no) }>"""
    check(looped(feed, body, {"s": "x", "k": "zero"}, count="forever", after=LAST), [feed])


def branching(yes, no, width=4):
    """A state that a test of itself sends through one of two branches."""
    body = f"""v = Gather(x, i) top = ReduceMax<keepdims = 0>(h) is_large = Greater(top, half)
        h_next = If(is_large) <then_branch = t () => (made) {{ {yes} }},
                               else_branch = e () => (kept) {{ {no} }}> item = Add(h_next, v)"""
    feed = {"x": floats(9, 4), "h0": floats(4, seed=1), "n": np.array(9)}
    model = looped(feed, body, {"h": "h0"}, ["item"])
    for value in model.graph.input[:2]:
        value.type.tensor_type.shape.dim[-1].dim_value = width
    return model, feed


def test_light_branches_are_both_computed(provider):
    model, feed = branching("w = Gather(x, i) made = Sub(w, h)", "l = Abs(v) kept = Add(h, l)")
    welded = check_parity(model, feed, provider, {"Compute": 1}, skip=["device-loop"])
    assert " = scan " in programs(welded)[0]


def test_a_branch_that_may_fail_runs_only_when_it_is_taken():
    model, _ = branching("j = Add(i, one) made = Gather(x, j)", "kept = Sub(h, half)")
    assert "more than light arithmetic" in reasons(model)


def test_a_large_branch_runs_only_when_it_is_taken():
    model, _ = branching("made = Erf(h)", "kept = Identity(h)", width=60000)
    assert "too large to compute in every iteration" in reasons(model)


@pytest.mark.parametrize("scale", [0, 0.1, 9])
def test_a_break(provider, scale):
    feed = {"x": np.full((9, 4), scale, np.float32), "h0": np.zeros(4, np.float32)}
    body = """v = Gather(x, i) h_next = Add(h, v) top = ReduceMax<keepdims = 0>(h_next)
        is_large = Greater(top, half) again = If(is_large) <
        then_branch = t () => (bool b) { b = Identity(no) },
        else_branch = e () => (bool d) { d = Identity(yes) }>"""
    model = looped(feed, body, {"h": "h0"}, count="rows", before=SIZES)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[-1].dim_value = 4
    welded = check_parity(model, feed, provider, {"Compute": 1}, skip=["device-loop"])
    assert " = scan " in programs(welded)[0]
