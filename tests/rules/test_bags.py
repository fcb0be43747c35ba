"""Loops over bags, as both exporters write EmbeddingBag."""

import re

import numpy as np
import pytest
from harness import (
    assert_same,
    check_parity,
    custom_ops,
    floats,
    parse,
    programs,
    reasons,
    run_kernels,
    session,
    skip_before,
    standard_ops,
    stock,
    weld,
)
from spellings import exported

import ortweld

BOTH = ("sum", "mean", "max", "weighted", "closed_sum", "closed_mean", "float16", "bf16", "tables")
NAMES = [f"bag_{case}_{exporter}" for case in BOTH for exporter in ("dynamo", "legacy")]
NAMES += ["bag_closed_max_dynamo", "bag_mean_opset13"]
LOOP = """
(float[E, 3] x, int64[B] bounds) => (float[?, 3] y)
<int64 one = {1}, int64[1] first = {0}, bool yes = {1}, float half = {0.5}> {
    size = Size(bounds)  bags = Sub(size, one)
    y = Loop(bags, yes) <body = b (int64 i, bool going) => (bool more, float[3] row) {
        more = Identity(going)
        k = Unsqueeze(i, first)  next = Add(k, one)
        start = Gather(bounds, k)  end = Gather(bounds, next)
        bag = Slice(x, start, end, first)
        terms = Mul(bag, half)
        row = ReduceSum<keepdims = 0>(terms, first) }>
}
"""


@pytest.mark.kernel
@pytest.mark.parametrize("name", NAMES)
def test_export_gives_pytorchs_result_with_no_loop(provider, name):
    model, feed, expected = exported(name)
    if name == "bag_max_legacy":
        skip_before(1, 21)  # which fails on the maximum of nothing
        (expected,) = stock(model, feed)
        assert np.isneginf(expected[0]).all()  # which only a repair may change
    welded = weld(model, provider, repair=False)
    tolerance = {"float16": 2e-3, "bf16": 2e-2}.get(name.split("_")[1], 1e-5)
    assert_same(*run_kernels(welded, feed, provider), expected, tolerance)
    if provider == "cpu":
        assert_same(*stock(welded, feed), expected, tolerance)
    assert not standard_ops(welded).keys() & {"Loop", "If", "ScatterElements", "Mul"}
    tables = {tensor.name for tensor in welded.graph.initializer if tensor.dims == [10, 4]}
    readers = [node.op_type for node in welded.graph.node if tables & set(node.input)]
    assert readers and set(readers) <= {"Compute"}


@pytest.mark.parametrize("standard", [False, True], ids=["definitions", "standard ops"])
def test_bags_are_right_without_the_library(provider, standard):
    """Before 1.30, stock's CUDA provider loses a count in int32."""
    model, feed, expected = exported("bag_mean_dynamo")
    plain = ortweld.restore(weld(model, provider, standard_ops=standard))
    assert not custom_ops(plain) and "Loop" not in standard_ops(plain)
    assert_same(*session(plain, provider).run(None, feed), expected, 1e-5)


def test_a_16_bit_table_is_summed_as_it_is():
    assert "Compute" in custom_ops(weld(exported("bag_bf16_dynamo")[0], "cpu"))


def test_the_report_names_new_nodes_after_the_users():
    report = ortweld.rewrite(exported("bag_sum_legacy")[0]).report
    names = {d.node for d in (*report.applied, *report.declined)}
    assert names == {"/tables.0/Loop", "/tables.0/Loop/Where"}


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
def test_tables_share_the_work_on_their_offsets(exporter):
    welded = weld(exported(f"bag_tables_{exporter}")[0], "cpu")
    assert sum("scatter" not in program for program in programs(welded)) == 1


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("rows", "bounds"),
    [
        (9, [2, 4, 4, 7]),
        (9, [0, 9]),
        (1, [0, 0, 1, 1]),
        (0, [0, 0, 0]),
        (9, [3, 3]),
        (3000, range(0, 3001, 3)),
    ],
)
def test_rows_outside_every_bag_and_empty_bags(provider, rows, bounds):
    feed = {"x": floats(rows, 3), "bounds": np.array(bounds)}
    check_parity(parse(LOOP), feed, provider, {"Group": 1, "Compute": 2}, tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.kernel
@pytest.mark.parametrize(
    "name", ["sum_legacy", "mean_legacy", "sum_dynamo", "mean_dynamo", "max_dynamo"]
)
@pytest.mark.parametrize("offsets", [[0, 2, 4], [1, 3, 3], [2, 2, 5], [0, 0], [0, 3, 7]])
def test_padding_around_the_bags(provider, name, offsets):
    """The legacy Loop reads no id there. Dynamo's last mean and maximum reach into it."""
    skip_before(1, 21)
    model = exported(f"bag_closed_{name}")[0]
    ids = np.array([3, 1, 4, 1, 5, 9, 2])
    if "legacy" in name:
        ids[: offsets[0]], ids[offsets[-1] :] = 10**6, -77
    feed = {"ids": ids, "offsets": np.array(offsets)}
    welded = check_parity(model, feed, provider, None, tolerance=1e-6)
    assert "Loop" not in standard_ops(welded)


@pytest.mark.kernel
def test_padding_after_the_bags_is_cut_off_on_the_cpu():
    feed = {"x": floats(1000, 3), "bounds": np.array([0, 2, 5])}
    welded = check_parity(parse(LOOP), feed, "cpu", None, tolerance=1e-6)
    (cut,) = (node for node in welded.graph.node if node.op_type == "Slice" and "x" in node.input)
    welded.graph.output.add(name=cut.output[0])
    assert run_kernels(welded, feed, "cpu")[-1].shape == (5, 3)


@pytest.mark.kernel
def test_a_bad_id_within_a_bag_fails_the_run(provider):
    welded = weld(exported("bag_closed_sum_legacy")[0], provider)
    with pytest.raises(Exception, match="out of range"):
        run_kernels(welded, {"ids": np.array([1, 77, 2]), "offsets": np.array([0, 2])}, provider)


@pytest.mark.kernel
@pytest.mark.parametrize("bounds", [[0, 5, 3, 9], [-2, 9], [0, 10], [0, -1]])
def test_offsets_that_pytorch_refuses_fail_the_run(provider, bounds):
    welded, feed = weld(parse(LOOP), provider), {"x": floats(9, 3), "bounds": np.array(bounds)}
    with pytest.raises(Exception, match="out of range"):
        run_kernels(welded, feed, provider)
    with pytest.raises(Exception, match="out of"):
        stock(welded, feed)


@pytest.mark.parametrize(
    ("right", "other", "reason"),
    [
        ("Sub(size, one)", "Sub(size, two) two = Add(one, one)", "all its offsets"),
        ("more = Identity(going)", "more = Less(i, one)", "Less node"),
        ("Add(k, one)", "Add(k, k)", "Add node"),
        ("Mul(bag, half)", "Softmax<axis = 0>(bag)", "Softmax node"),
        ("Mul(bag, half)", "Mul(bag, x)", "Mul node"),
        ("terms = Mul(bag, half)", "f = Cast<to = 1>(i) terms = Mul(bag, f)", "Cast node"),
        ("Slice(x, start, end, first)", "Slice(x, end, start, first)", "Slice node"),
        ("keepdims = 0", "keepdims = 1", "joined by rows"),
    ],
)
def test_another_loop_is_left_alone(right, other, reason):
    model = parse(LOOP.replace(right, other))
    assert "Loop" in standard_ops(ortweld.rewrite(model).model)
    assert reason in reasons(model)


def test_a_value_that_the_body_reads_twice_is_computed_once():
    steps = " ".join(f"t{k} = Sin(r{k}) r{k + 1} = Add(r{k}, t{k})" for k in range(24))
    body = f"r0 = Neg(bag) {steps} terms = Neg(r24)"
    model = parse(LOOP.replace("terms = Mul(bag, half)", body))
    standard = weld(model, "cpu", standard_ops=True)
    assert (standard_ops(standard)["Loop"], standard_ops(standard)["Sin"]) == (0, 24)
    feed = {"x": floats(9, 3), "bounds": np.array([0, 4, 9])}
    assert_same(*stock(standard, feed), *stock(model, feed), 1e-5)


def test_a_few_bags_keep_their_loop_on_the_cpu():
    model = parse(LOOP.replace("int64[B]", "int64[4]"))
    assert "so few bags" in reasons(model)
    assert "Loop" not in standard_ops(weld(model, "cuda"))


def test_a_maximum_needs_opset_18():
    text = LOOP.replace(
        "ReduceSum<keepdims = 0>(terms, first)", "ReduceMax<keepdims = 0, axes = [0]>(terms)"
    )
    assert "needs opset 18" in reasons(parse(text, opset=17))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["bag_weighted_dynamo", "bag_closed_mean_dynamo", "bag_max_legacy"]
)
def test_verify_makes_up_valid_offsets(name):
    model = exported(name)[0]
    welded = ortweld.rewrite(model).model
    assert ortweld.verify(model.SerializeToString(), welded.SerializeToString()).passed
    attributes = (each for node in welded.graph.node for each in node.attribute)
    (program,) = (each for each in attributes if b"scatter" in each.s)
    program.s = re.sub(rb"(scatter \S+ %\d+ %\d+ %\d+) \w+", rb"\1 min", program.s)
    assert not ortweld.verify(model.SerializeToString(), welded.SerializeToString()).passed
