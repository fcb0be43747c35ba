"""The table of rules, the reasons that they give, and the net under them."""

import dataclasses

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from harness import (
    MODELS,
    all_nodes,
    assert_all_same,
    check_parity,
    custom_ops,
    floats,
    indices,
    parse,
    reasons,
    session,
    standard_ops,
    stock,
    weld,
)
from rules import test_message_passing as passing

import ortweld
from ortweld.rewriter.analysis import shape_rules
from ortweld.rewriter.pipeline import NO_RECOVERY
from ortweld.rewriter.rules import choose, table
from ortweld.rewriter.rules.rule import Rule
from ortweld.rewriter.running import RuleFailure

TWO_SCATTERS = parse(
    """(float[N] d, int64[E] i, int64[E] j, float[E] u) => (float[N] y) {
        [first] a = ScatterElements<reduction = "add">(d, i, u)
        [second] b = ScatterElements<reduction = "max">(a, j, u)
        c = Less(a, b) y = Where(c, a, d)
    }"""
)
FEED = {"d": floats(4), "i": indices(4, 9), "j": indices(4, 9, seed=2), "u": floats(9)}


def test_every_name_has_a_rule():
    named = {rule.name for rule in (*table.PREPARING, *table.REWRITING)}
    named.add("segment-softmax")  # the fuser reports under it
    assert set(ortweld.RULES) <= named | set(choose.NAMES)


def sabotage(monkeypatch, name, node_name, damage):
    """Has a rule's rewrite of one node do damage after its work."""

    def sabotaged(rule):
        def search(editor):
            for finding in rule.search(editor):
                if finding.rewrite and finding.node.name == node_name:

                    def rewrite(work=finding.rewrite):
                        work()
                        damage(next(n for n in editor.model.graph if n.name == node_name))

                    finding = dataclasses.replace(finding, rewrite=rewrite)
                yield finding

        is_meant = isinstance(rule, Rule) and rule.name == name
        return dataclasses.replace(rule, search=search) if is_meant else rule

    monkeypatch.setattr(table, "REWRITING", tuple(map(sabotaged, table.REWRITING)))


def crash(node):
    raise KeyError("oops")


def test_a_rule_that_raises_costs_that_one_rewrite(monkeypatch):
    sabotage(monkeypatch, "message-passing", "second", crash)
    with pytest.raises(RuleFailure):
        ortweld.rewrite(TWO_SCATTERS)
    monkeypatch.delenv(NO_RECOVERY)
    result = ortweld.rewrite(TWO_SCATTERS)
    assert custom_ops(result.model) == {"Compute": 2, "ScatterElements": 1}
    (warning,) = result.report.warnings
    assert all(words in warning for words in ("message-passing", "'second'", "KeyError"))
    assert_all_same(session(result.model).run(None, FEED), stock(TWO_SCATTERS, FEED))


DAMAGE = {
    "nothing before it defines": lambda node: node.replace_input_with(1, ir.Value(name="stray")),
    "cycle": lambda node: node.replace_input_with(1, node.outputs[0]),
    "defined twice": lambda node: setattr(node.outputs[0], "name", "d"),
    "wrong type": lambda node: node.attributes.add(ir.AttrString("deterministic", "yes")),
    "output is declared": lambda node: setattr(node.outputs[0], "type", None),
    "definition is missing": lambda node: setattr(node, "overload", "other"),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_rule_that_breaks_the_graph_is_left_out(monkeypatch, problem):
    sabotage(monkeypatch, "message-passing", "second", DAMAGE[problem])
    with pytest.raises(RuleFailure):
        ortweld.rewrite(TWO_SCATTERS, skip="fuse")
    monkeypatch.delenv(NO_RECOVERY)
    result = ortweld.rewrite(TWO_SCATTERS, skip="fuse")
    assert custom_ops(result.model) == {"ScatterElements": 2}
    (warning,) = result.report.warnings
    assert "message-passing" in warning and problem in warning
    assert_all_same(session(result.model).run(None, FEED), stock(TWO_SCATTERS, FEED))


def test_a_bug_in_a_shape_rule_is_not_swallowed(monkeypatch):
    monkeypatch.setitem(shape_rules.SHAPE_RULES, "Less", lambda: None)
    with pytest.raises(TypeError):
        ortweld.rewrite(TWO_SCATTERS)
    monkeypatch.delenv(NO_RECOVERY)
    result = ortweld.rewrite(TWO_SCATTERS)
    assert result.model == TWO_SCATTERS
    assert "TypeError" in result.report.warnings[0]


def test_tidy_is_reported_and_can_be_skipped():
    model = onnx.load(MODELS / "gcn_dynamo.onnx")
    assert "tidy" in ortweld.rewrite(model).report.counts()
    assert "tidy" not in ortweld.rewrite(model, skip="tidy").report.counts()
    assert set(ortweld.rewrite(model, only="tidy").report.counts()) == {"tidy"}
    fused = ortweld.rewrite(model, only="fuse")
    assert standard_ops(fused.model)["Shape"] == standard_ops(model)["Shape"]


LAYER = f"m = Gather(x, src) {passing.MEAN}"
NEAR_MISSES = [
    (LAYER, "(zn, dst, ones)", "(zn, src, ones)", "counts another index"),
    (LAYER, "Expand(one, e)", "Expand(low, e)", "does not add ones to zeros"),
    (LAYER, "Reshape(dst, column)", "Reshape(dst, rows)", "not provably the same across each row"),
    (LAYER, "m = Gather(x, src)", "g = Gather(x, src) m = Hardmax(g)", "its rows go to Hardmax"),
    (LAYER, "m = Gather(x, src)", "m = GatherND(x, src)", "do not provably each name one row"),
]


@pytest.mark.parametrize(("body", "right", "near", "reason"), NEAR_MISSES)
def test_a_near_miss_has_a_reason(body, right, near, reason):
    feed, body = passing.graph_feed(1, 2), f"rows = Constant<value_ints = [-1, 1, 2]>() {body}"
    assert right in body
    assert reason not in reasons(passing.layer(feed, body))
    assert reason in reasons(passing.layer(feed, body.replace(right, near)))


GATHER_ND = """(float[N,2] x, float[M,2] z, int64[E,1] i, float[E,2] u)
    => (float[N,2] y, float[E,2] g) <int64[2] wide = {1, 2}> {
    ix = Expand(i, wide) y = ScatterElements<reduction = "add">(x, ix, u)
    g = GatherND(TABLE, i) }"""


@pytest.mark.parametrize(
    ("source", "target", "stays"), [("y", "cuda", False), ("z", "cuda", True), ("z", "cpu", False)]
)
def test_gather_nd_keeps_its_index_check(source, target, stays):
    welded = ortweld.rewrite(parse(GATHER_ND.replace("TABLE", source)), target).model
    assert ("GatherND" in standard_ops(welded)) == stays


@pytest.mark.parametrize(("height", "transposes"), [(2, 0), (64, 2)])
def test_tall_columns_are_gathered_as_rows_on_the_cpu(height, transposes):
    model = parse(f"""(float[{height},N] x, int64[E,1] i) => (float[{height},E] y) {{
        t = Transpose(x) g = GatherND(t, i) y = Transpose(g) }}""")
    feed = {"x": floats(height, 9), "i": indices(9, 20, 1)}
    ops = standard_ops(check_parity(model, feed, "cpu", {}))
    assert (ops["GatherND"], ops["Transpose"]) == (0, transposes)


def test_index_checks_merge_only_within_one_graph():
    cases = MODELS.parent / "tests" / "cases"
    model = onnx.parser.parse_model((cases / "index_check_in_untaken_branch.onnxtxt").read_text())

    def unchecked(**options):
        nodes = all_nodes(ortweld.rewrite(model, "cuda", **options).model.graph)
        return sum(any(a.name == "check" for a in node.attribute) for node in nodes)

    assert (unchecked(), unchecked(skip="where-to-if")) == (0, 1)


@pytest.mark.parametrize(("op", "needs"), [("Neg", False), ("Softsign", True)])
def test_needs_library_if_stock_lacks_a_node_of_a_definition(op, needs):
    model = parse(f"(bool[2] c, double[2] x) => (double[2] y) {{ a = {op}(x) y = Where(c, a, x) }}")
    result, feed = ortweld.rewrite(model), {"c": np.ones(2, bool), "x": np.ones(2)}
    session(result.model).run(None, feed)
    assert (
        result.report.needs_library == needs == ortweld.rewrite(result.model).report.needs_library
    )
    if needs:
        with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
            stock(result.model, feed)
    else:
        stock(result.model, feed)


def test_imitation_with_no_custom_node_needs_no_library():
    model = parse("(bfloat16[2,3] x) => (bfloat16[3,2] y) { y = Transpose(x) }")
    once = ortweld.rewrite(model, imitate="bf16")
    assert not once.report.needs_library
    assert not ortweld.rewrite(once.model).report.needs_library


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs onnx 1.24")
def test_lowering_the_opset_keeps_an_int32_scatter_nd_valid():
    model = parse(
        """(float[3] d, int32[1,1] i, float[1] u, bool[3] c) => (float[3] y) {
            s = ScatterND(d, i, u) y = Where(c, s, d) }""",
        opset=29,
    )
    feed = {"d": floats(3), "i": np.array([[1]], np.int32), "u": floats(1), "c": np.ones(3, bool)}
    (y,) = session(ortweld.rewrite(model).model).run(None, feed)
    assert y.tolist() == [feed["d"][0], feed["u"][0], feed["d"][2]]


@pytest.mark.slow
def test_a_long_chain_needs_no_recursion():
    adds = " ".join(f"x{k + 1} = Add(x{k}, x0)" for k in range(3000))
    model = parse(f"(bool[2] c, float[2] x0) => (float[2] y) {{ {adds} y = Where(c, x3000, x0) }}")
    check_parity(model, {"c": np.array([True, False]), "x0": floats(2)}, "cpu", None)


def test_tidy_leaves_a_reshape_its_computed_sizes():
    """With one left, stock would put -1 in its place and fail on an empty batch."""
    model = parse(
        """(float[B,2,2,T,4] x) => (float[?,4,?,4] y) <int64[1] zero = {0}, int64[1] three = {3}> {
            four = Constant<value_ints = [4]>() s = Shape(x) t = Gather(s, three)
            d = Gather(s, four) to = Concat<axis = 0>(zero, four, t, d) same = Identity(x)
            y = Reshape(same, to)
        }"""
    )
    tidied = weld(model, "cpu", only=["tidy"])
    assert stock(tidied, {"x": floats(0, 2, 2, 3, 4)})[0].shape == (0, 4, 3, 4)


def test_tidy_does_not_put_a_computed_size_in_place_of_a_constant():
    """As a Slice's bound, it would move that to the device."""
    model = parse(
        """(float[N,2,3] x) => (float[?,?] y) <int64[1] one = {1}, int64[1] three = {3}> {
            s = Shape(x) d = Gather(s, one) two = Constant<value_ints = [2]>()
            t = Slice(s, two, three) to = Concat<axis = 0>(d, t) top = ReduceMax<keepdims = 0>(x)
            same = Identity(top) y = Expand(same, to)
        }"""
    )
    assert ortweld.rewrite(weld(model, "cuda", only=["tidy"]), "cuda").report.capture_blockers == []
