"""An exporter bug that the file proves is mended by default, and nothing is mended on a guess."""

import json
import warnings

import numpy as np
import onnx
import pytest
from harness import (
    MODELS,
    assert_same,
    custom_ops,
    parse,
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
from ortweld.rewriter import repairs

BROKEN = {
    "index_add_legacy": "repeated indices",
    "index_add_opset9": "repeated indices",
    "index_add_opset11": "repeated indices",
    "index_add_columns_legacy": "repeated indices",
    "index_add_constant_legacy": "repeated indices",
    "index_put_legacy": "repeated indices",
    "index_put_opset11": "repeated indices",
    "index_put_pairs_legacy": "repeated indices",
    "scatter_mean_opset11": "repeated indices",
    "scatter_nd_tf2onnx": "tf.scatter_nd",
    "scatter_nd_fixed_tf2onnx": "tf.scatter_nd",
    "scatter_nd_named_tf2onnx": "tf.scatter_nd",
    "mean_self_dynamo": "no mean",
    "mean_noself_dynamo": "no mean",
    "mean_integers_dynamo": "no mean",
    "mean_columns_dynamo": "no mean",
    "mean_of_ones_dynamo": "no mean",
    "max_legacy": "negative maxima",
    "min_columns_legacy": "positive minima",
    "softmax_legacy": "weights of 0",
    "bag_max_legacy": "empty bag",
}
ONE_OF_EACH_KIND = [
    *("index_put_opset11", "scatter_nd_tf2onnx", "mean_noself_dynamo", "max_legacy"),
    *("min_columns_legacy", "softmax_legacy", "bag_max_legacy"),
]
# These exports are right. The first are so like a bug that they get a warning.
SUSPECTED = [
    *("marks_legacy", "marks_expanded_legacy", "marks_expanded_opset11"),
    *("marks_like_slice_legacy", "marks_accumulated_opset11"),
    *("max_with_least_legacy", "min_with_largest_legacy", "weights_from_zeros_legacy"),
]
UNSUSPECTED = [
    *("marks_dynamo", "update_zeros_tf2onnx", "update_zeros_named_tf2onnx"),
    *("overwrite_dynamo", "sum_noself_dynamo", "max_with_zeros_legacy", "max_with_least_dynamo"),
    *("bag_scripted_legacy", "bag_max_dynamo"),
]


def without_metadata(model):
    for node in model.graph.node:
        del node.metadata_props[:]
    return model


def tidied_by_onnxruntime(model, folder):
    """That folds constants, merges equal nodes and puts them in another order."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "tidied.onnx")
    options.log_severity_level = 4
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(options.optimized_model_filepath)


def run(line):
    return CliRunner().invoke(app, line.split())


@pytest.mark.kernel
@pytest.mark.parametrize("name", BROKEN)
def test_by_default_the_result_is_the_sources(provider, name):
    model, feed, expected = exported(name)
    repaired = weld(model, provider)
    assert custom_ops(repaired)
    assert not standard_ops(repaired).keys() & {"ScatterElements", "ScatterND"}
    assert_same(*run_kernels(repaired, feed, provider), expected, 1e-5)
    assert_same(*stock(repaired, feed), expected, 1e-5)
    onnx.checker.check_model(repaired, full_check=True)


@pytest.mark.parametrize("name", BROKEN)
def test_the_report_starts_with_the_repairs(name):
    report = ortweld.rewrite(exported(name)[0]).report
    (summary,) = report.repairs
    assert BROKEN[name] in summary
    assert report.counts()["repair"] == int(summary.split()[0])
    assert report.applied[0].rule == "repair"
    assert report.applied[0].node in {node.name for node in exported(name)[0].graph.node}
    assert report.warnings == []


@pytest.mark.parametrize("name", BROKEN)
def test_without_repair_it_only_warns(name):
    if name == "bag_max_legacy":
        skip_before(1, 21)  # which fails on the maximum of nothing
    model, feed, expected = exported(name)
    result = ortweld.rewrite(model, repair=False)
    (warning,) = result.report.warnings
    assert result.report.exporter_bugs == [warning]
    assert result.report.repairs == []
    assert BROKEN[name] in warning and "--no-repair" in warning
    (wrong,) = stock(model, feed)
    assert not np.allclose(wrong, expected, atol=1e-3)
    assert_same(*run_kernels(result.model, feed, "cpu"), wrong, 1e-5)


@pytest.mark.parametrize("name", SUSPECTED + UNSUSPECTED)
def test_what_only_looks_like_a_bug_keeps_its_results(name, tmp_path):
    model, feed, expected = exported(name)
    result = ortweld.rewrite(model)
    assert result.model == ortweld.rewrite(model, repair=False).model
    assert_same(*run_kernels(result.model, feed, "cpu"), expected, 1e-5)
    doubts = ["cannot tell" in warning for warning in result.report.warnings]
    assert doubts == [True] * (name in SUSPECTED)
    for form in (tidied_by_onnxruntime(model, tmp_path), without_metadata(model)):
        assert ortweld.rewrite(form, repair=True).report.repairs == []


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_the_same_nodes_from_another_producer_prove_nothing(name):
    model = without_metadata(exported(name)[0])
    model.producer_name = "another"
    report = ortweld.rewrite(model).report
    assert report.repairs == []
    assert bool(report.exporter_bugs) == ("tf2onnx" not in name)


@pytest.mark.parametrize("name", ["mean_self_dynamo", "mean_noself_dynamo"])
def test_a_mean_is_told_by_its_names_too(name):
    model, feed, expected = exported(name)
    repaired = ortweld.rewrite(without_metadata(model)).model
    assert_same(*run_kernels(repaired, feed, "cpu"), expected, 1e-5)


def test_a_mean_stays_if_its_include_self_is_lost():
    model = without_metadata(exported("mean_noself_dynamo")[0])
    restored = ortweld.restore(ortweld.rewrite(model, repair=False).model)
    report = ortweld.rewrite(restored).report
    assert report.repairs == []
    assert "include_self" in report.exporter_bugs[0]


def test_a_mean_stays_if_the_exporter_merged_it_with_an_overwrite():
    report = ortweld.rewrite(exported("mean_and_overwrite_dynamo")[0]).report
    assert report.repairs == []
    assert "merged" in report.exporter_bugs[0]


def test_the_user_can_confirm_what_the_graph_cannot_tell():
    model, feed, expected = exported("scatter_add_opset11")
    (warning,) = ortweld.rewrite(model).report.warnings
    assert "'/ScatterElements'" in warning and "--repair-node" in warning
    repaired = weld(model, "cpu", {"Compute": 1}, repair_nodes=["/ScatterElements"])
    assert_same(*run_kernels(repaired, feed, "cpu"), expected, 1e-5)
    assert ortweld.verify(model.SerializeToString(), repaired.SerializeToString()).passed
    with pytest.raises(ortweld.OptionError, match="is named '/Add'"):
        ortweld.rewrite(model, repair_nodes="/Add")


def test_any_kind_of_suspect_can_be_confirmed():
    model, feed, expected = exported("max_legacy")
    model.producer_name = "onnx.quantize"
    repaired = weld(model, "cpu", repair_nodes="/ScatterElements_1")
    assert_same(*run_kernels(repaired, feed, "cpu"), expected, 1e-5)


def test_one_line_for_each_kind():
    model = onnx.load(MODELS / "gat_legacy.onnx")
    (summary,) = ortweld.rewrite(model).report.repairs
    (warning,) = ortweld.rewrite(model, repair=False).report.warnings
    assert summary.startswith("2 nodes") and warning.startswith(summary)


@pytest.mark.parametrize("options", [{"skip": ortweld.RULES}, {"standard_ops": True}], ids=str)
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_it_does_not_depend_on_the_rules(name, options):
    if name == "bag_max_legacy":
        skip_before(1, 21)
    model, feed, expected = exported(name)
    repaired = weld(model, "cpu", {}, **options)
    assert_same(*stock(repaired, feed), expected, 1e-5)
    if "skip" in options:
        assert "ScatterND" not in standard_ops(repaired)  # which loses sums on several threads


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_restored_model_keeps_its_repairs(name):
    model, feed, expected = exported(name)
    restored = ortweld.restore(ortweld.rewrite(model).model)
    assert ortweld.verify(model.SerializeToString(), restored.SerializeToString()).passed
    again = ortweld.rewrite(restored)
    assert again.report.repairs == again.report.warnings == []
    assert_same(*run_kernels(again.model, feed, "cpu"), expected, 1e-5)


@pytest.mark.parametrize("options", [{}, {"standard_ops": True}], ids=str)
def test_a_rewritten_model_keeps_the_results_that_it_was_written_with(options):
    model, feed, _ = exported("mean_self_dynamo")
    rewritten = ortweld.rewrite(model, repair=False).model
    again = ortweld.rewrite(rewritten, **options)
    assert again.report.repairs == []
    assert_same(*stock(again.model, feed), *stock(model, feed))
    assert "repair the original" in ortweld.rewrite(rewritten, repair=True).report.warnings[0]


def test_a_model_without_suspects_is_not_analysed_for_them(monkeypatch):
    monkeypatch.setattr(repairs, "prepare", None)
    for name in ("gcn_legacy", "sage_max_dynamo", "transformerconv_dynamo"):
        assert ortweld.rewrite(onnx.load(MODELS / f"{name}.onnx")).report.warnings == []


UNCONVERTIBLE = {
    "refused": (11, 'Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(t, e, s)'),
    "wrong": (10, "Resize(t, s)"),
}


def with_resize(how):
    """A lost sum, and then a node that ONNX's converter refuses or gets wrong."""
    opset, resize = UNCONVERTIBLE[how]
    model, feed, _ = exported("index_add_opset11" if opset == 11 else "index_add_opset9")
    tail = parse(
        f"""(float[N,4] t) => (float[?,?] y) {{
          e = Constant<value = float[0] {{}}>()
          s = Constant<value = float[2] {{0.6, 1}}>()
          y = {resize}
        }}"""
    )
    model.graph.node[-1].output[0] = "t"
    model.graph.node.extend(tail.graph.node)
    model.graph.output[0].CopyFrom(tail.graph.output[0])
    model.opset_import[0].version = opset
    for node in model.graph.node:
        if node.op_type == "Slice" and node.attribute:  # opset 10 takes these as inputs
            for name in ("starts", "ends", "axes"):
                numbers = np.array(onnx.helper.get_node_attr_value(node, name))
                model.graph.initializer.append(onnx.numpy_helper.from_array(numbers, name))
                node.input.append(name)
            del node.attribute[:]
    return model, feed


@pytest.mark.parametrize("how", UNCONVERTIBLE)
def test_a_repair_that_cannot_be_made_is_a_warning_unless_it_was_asked_for(how, caplog):
    model, feed = with_resize(how)
    with pytest.warns(ortweld.ExporterWarning, match="Export it at opset 16"):
        session = ortweld.InferenceSession(model.SerializeToString())
    assert session.report.repairs == []
    assert_same(*session.run(None, feed), *stock(model, feed))
    assert caplog.records == []
    with pytest.raises(ortweld.ModelError, match="Export it at opset 16"):
        ortweld.rewrite(model, repair=True)


def test_a_failure_of_the_repair_is_told_and_loses_nothing(monkeypatch):
    monkeypatch.delenv("ORTWELD_NO_RECOVERY")
    monkeypatch.setattr(repairs, "prune", None)
    model, feed, _ = exported("max_legacy")
    result = ortweld.rewrite(model)
    assert result.report.repairs == [] and "repair" not in result.report.counts()
    assert "bug in ortweld" in result.report.exporter_bugs[0]
    assert_same(*run_kernels(result.model, feed, "cpu"), *stock(model, feed))


@pytest.mark.parametrize("flag", ["", "--repair"])
def test_the_commands_tell_of_repairs_first(tmp_path, flag):
    source, output = MODELS / "spellings" / "scatter_mean_opset11.onnx", tmp_path / "out.onnx"
    for line in (f"rewrite {source} -o {output} --verify --strict", f"explain {source}"):
        result = run(f"{line} {flag}")
        assert result.exit_code == 0
        assert result.stdout.startswith("Exporter bugs were repaired")
        assert result.stdout.count("Repaired /Scatter") == 2
    assert json.loads(run(f"explain {source} --json {flag}").stdout)["repairs"]


def test_the_command_can_keep_the_exported_results(tmp_path):
    model, feed, _ = exported("scatter_mean_opset11")
    line = (
        f"rewrite {MODELS}/spellings/scatter_mean_opset11.onnx -o {tmp_path}/out.onnx --no-repair"
    )
    assert run(line).exit_code == 0
    assert_same(*stock(onnx.load(tmp_path / "out.onnx"), feed), *stock(model, feed))
    assert run(f"{line} --repair-node /ScatterElements").exit_code == 2


def test_verify_tells_of_repairs_first(tmp_path):
    source = MODELS / "spellings" / "scatter_mean_opset11.onnx"
    output = tmp_path / "out.onnx"
    repairs = ortweld.rewrite_file(source, output).repairs
    result = run(f"verify {source} {output} --strict")
    assert result.exit_code == 0
    assert result.stdout.startswith("Passed: the rewritten model matches the repaired original")
    assert json.loads(run(f"verify {source} {output} --json").stdout)["repairs"] == repairs != []
    ortweld.rewrite_file(source, output, repair=False)
    assert "repaired" not in run(f"verify {source} {output}").stdout


def test_verify_repairs_a_file_that_ortweld_wrote_as_b_was():
    kept = ortweld.rewrite(exported("scatter_mean_opset11")[0], repair=False, only="plan").model
    kept.metadata_props.add(key="ortweld.target", value="cpu")
    repaired = ortweld.rewrite(kept, repair=True).model
    result = ortweld.verify(kept.SerializeToString(), repaired.SerializeToString())
    assert result.passed and result.repairs


def test_verify_does_not_take_the_claim_of_a_repair_on_trust():
    model = exported("scatter_mean_opset11")[0]
    unrepaired = ortweld.rewrite(model, repair=False).model
    unrepaired.metadata_props.add(key="ortweld.repaired", value="[]")
    assert not ortweld.verify(model.SerializeToString(), unrepaired.SerializeToString()).passed


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["max_legacy", "index_put_legacy", "scatter_nd_tf2onnx"])
def test_a_session_repairs_and_says_so_unless_it_was_asked_to(name):
    model, feed, expected = exported(name)
    data = model.SerializeToString()
    with pytest.warns(ortweld.ExporterWarning, match=f"repaired .*{BROKEN[name]}") as caught:
        session = ortweld.InferenceSession(data)
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(*session.run(None, feed), expected, 1e-5)
    assert_same(*ortweld.InferenceSession(data, repair=True).run(None, feed), expected, 1e-5)
    with pytest.warns(ortweld.ExporterWarning, match="--no-repair"):
        session = ortweld.InferenceSession(data, repair=False)
    assert_same(*session.run(None, feed), *stock(model, feed))


@pytest.mark.parametrize("options", [{}, {"repair": False}], ids=str)
def test_a_session_still_runs_what_cannot_be_rewritten(options):
    model, feed, _ = exported("max_legacy")
    sparse = model.graph.sparse_initializer.add(dims=[2])
    sparse.values.CopyFrom(onnx.numpy_helper.from_array(np.ones(1, np.float32), "unused"))
    sparse.indices.CopyFrom(onnx.numpy_helper.from_array(np.zeros(1, np.int64)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = ortweld.InferenceSession(model.SerializeToString(), **options)
    assert ["runs the model as it is" in str(each.message) for each in caught] == [True]
    assert_same(*session.run(None, feed), *stock(model, feed))
