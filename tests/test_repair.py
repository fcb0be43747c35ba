"""`repair` gives what PyTorch gave, and nothing is repaired unasked or on a guess."""

import numpy as np
import onnx
import pytest
from harness import (
    MODELS,
    assert_same,
    custom_ops,
    run_kernels,
    skip_before,
    standard_ops,
    stock,
    weld,
)
from spellings import exported
from typer.testing import CliRunner

import ortweld
from ortweld.cli.commands import app

BROKEN = {
    "index_add_legacy": "repeated indices",
    "index_add_opset11": "repeated indices",
    "index_add_columns_legacy": "repeated indices",
    "index_put_legacy": "repeated indices",
    "index_put_opset11": "repeated indices",
    "index_put_pairs_legacy": "repeated indices",
    "scatter_mean_opset11": "repeated indices",
    "mean_self_dynamo": "no mean",
    "mean_noself_dynamo": "no mean",
    "mean_integers_dynamo": "no mean",
    "mean_columns_dynamo": "no mean",
    "max_legacy": "negative maxima",
    "min_columns_legacy": "positive minima",
    "softmax_legacy": "weights of 0",
    "bag_max_legacy": "empty bag",
}


def without_metadata(model):
    for node in model.graph.node:
        del node.metadata_props[:]
    return model


@pytest.mark.kernel
@pytest.mark.parametrize("name", BROKEN)
def test_repaired_model_equals_pytorch(provider, name):
    model, feed, expected = exported(name)
    repaired = weld(model, provider, repair=True)
    assert custom_ops(repaired)
    assert not standard_ops(repaired).keys() & {"ScatterElements", "ScatterND"}
    assert_same(*run_kernels(repaired, feed, provider), expected, 1e-5)
    assert_same(*stock(repaired, feed), expected, 1e-5)
    onnx.checker.check_model(repaired, full_check=True)


@pytest.mark.parametrize("name", BROKEN)
def test_unasked_it_only_warns(name):
    if name == "bag_max_legacy":
        skip_before(1, 21)  # which fails on the maximum of nothing
    model, feed, expected = exported(name)
    result = ortweld.rewrite(model)
    (warning,) = result.report.warnings
    assert result.report.exporter_bugs == [warning]
    assert BROKEN[name] in warning and "--repair " in warning
    (wrong,) = stock(model, feed)
    assert not np.allclose(wrong, expected, atol=1e-3)
    assert_same(*run_kernels(result.model, feed, "cpu"), wrong, 1e-5)
    report = ortweld.rewrite(model, repair=True).report
    assert report.counts()["repair"] == int(warning.split()[0])
    assert report.exporter_bugs == []


@pytest.mark.parametrize("name", ["mean_self_dynamo", "mean_noself_dynamo"])
def test_a_mean_is_told_by_its_names_too(name):
    model, feed, expected = exported(name)
    repaired = ortweld.rewrite(without_metadata(model), repair=True).model
    assert_same(*run_kernels(repaired, feed, "cpu"), expected, 1e-5)


@pytest.mark.parametrize("name", ["marks_legacy", "marks_dynamo", "max_with_zeros_legacy"])
def test_what_only_looks_like_a_bug_keeps_its_results(name):
    model, feed, expected = exported(name)
    result = ortweld.rewrite(model, repair=True)
    assert "repair" not in result.report.counts()
    assert_same(*run_kernels(result.model, feed, "cpu"), expected)
    doubts = ["cannot tell" in warning for warning in result.report.warnings]
    assert doubts == [True] * (name == "marks_legacy")


def test_the_user_can_confirm_what_the_graph_cannot_tell():
    model, feed, expected = exported("scatter_add_opset11")
    (warning,) = ortweld.rewrite(model, repair=True).report.warnings
    assert "'/ScatterElements'" in warning and "--repair-node" in warning
    repaired = weld(model, "cpu", {"Aggregate": 1}, repair_nodes=["/ScatterElements"])
    assert_same(*run_kernels(repaired, feed, "cpu"), expected, 1e-5)
    assert ortweld.verify(model.SerializeToString(), repaired.SerializeToString()).passed
    with pytest.raises(ortweld.OptionError, match="is named '/Add'"):
        ortweld.rewrite(model, repair_nodes="/Add")


def test_one_warning_for_each_kind():
    (warning,) = ortweld.rewrite(onnx.load(MODELS / "gat_legacy.onnx")).report.warnings
    assert warning.startswith("2 nodes")


def test_it_does_not_depend_on_the_rules():
    model, feed, expected = exported("max_legacy")
    repaired = ortweld.rewrite(model, repair=True, skip=ortweld.RULES).model
    assert custom_ops(repaired) == {}
    assert_same(*stock(repaired, feed), expected)


def test_a_rewritten_model_is_too_late():
    rewritten = ortweld.rewrite(exported("max_legacy")[0]).model
    assert "repair the original" in ortweld.rewrite(rewritten, repair=True).report.warnings[0]


def test_the_command_lists_each_repair_and_verifies_it(tmp_path):
    source, output = MODELS / "spellings" / "scatter_mean_opset11.onnx", tmp_path / "out.onnx"
    result = CliRunner().invoke(app, f"rewrite {source} -o {output} --repair --verify".split())
    assert result.exit_code == 0
    assert result.stdout.count("Repaired /Scatter") == 2
    assert "A was given the same repairs" in result.stdout
    unrepaired = ortweld.rewrite(onnx.load(source)).model
    unrepaired.metadata_props.add(key="ortweld.repaired", value="[]")
    assert not ortweld.verify(source, unrepaired.SerializeToString()).passed


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["max_legacy", "index_put_legacy"])
def test_a_session_warns_once_or_repairs(name):
    model, feed, expected = exported(name)
    with pytest.warns(ortweld.ExporterWarning, match=BROKEN[name]) as caught:
        ortweld.InferenceSession(model.SerializeToString())
    assert [warning.filename for warning in caught] == [__file__]
    session = ortweld.InferenceSession(model.SerializeToString(), repair=True)
    assert_same(*session.run(None, feed), expected, 1e-5)
