"""Real exports from both PyTorch exporters, and ONNX's own node tests."""

import functools

import numpy as np
import onnx
import op_probes
import pytest
from harness import (
    MODELS,
    all_nodes,
    assert_all_same,
    check_parity,
    custom_ops,
    floats,
    indices,
    run_kernels,
    session,
    standard_ops,
    stock,
    weld,
)

import ortweld

FAMILIES = {
    "gcn_dynamo gcn_legacy": {"Group": 1, "Compute": 8},
    "sage_mean_dynamo sage_mean_legacy sage_max_dynamo sage_max_legacy": {"Group": 1, "Compute": 4},
    "gat_legacy": {"Group": 1, "Compute": 6},
    "gat_noloops_dynamo gat_noloops_legacy": {"Group": 1, "Compute": 4},
    "fixed_tiny_dynamo fixed_tiny_legacy gine_dynamo": {"Compute": 2},
    "index_add_dynamo": {"Compute": 1},
    "index_add_legacy reduce_mean_self_dynamo": {"ScatterElements": 1},
    "where_sqrt_dynamo huber_dynamo softplus_dynamo srgb_dynamo": {"Compute": 1},
    "cond_elementwise_dynamo select_elementwise_dynamo select_elementwise_legacy": {"Compute": 1},
    # These depend on the provider.
    "select_linear16_dynamo select_linear16_legacy transformerconv_dynamo": None,
}
EXPECTED_OPS = {name: ops for names, ops in FAMILIES.items() for name in names.split()}
EXPORTER_BUGS = {
    "sage_max_legacy": "negative maxima",
    "gat_legacy": "softmax",
    "gat_noloops_legacy": "softmax",
    "index_add_legacy": "repeated indices",
    "reduce_mean_self_dynamo": "mean",
}


def feed_for(model):
    sizes = {"N": 300, "E": 2000, "B": 2}
    feed = {}
    for value in model.graph.input:
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in value.type.tensor_type.shape.dim]
        is_index = value.type.tensor_type.elem_type == onnx.TensorProto.INT64
        feed[value.name] = indices(sizes["N"] - 9, *shape) if is_index else floats(*shape)
    return feed


@pytest.mark.kernel
@pytest.mark.parametrize("name", EXPECTED_OPS)
def test_export_gives_stock_results(provider, name):
    model = onnx.load(MODELS / f"{name}.onnx")
    exact = provider == "cpu" and name.startswith(("index_add", "huber"))
    welded = check_parity(
        model,
        feed_for(model),
        provider,
        EXPECTED_OPS[name],
        tolerance=0 if exact else 2e-5,
        repair=False,
    )
    assert not standard_ops(welded).keys() & {"ScatterElements", "ScatterND", "If"}
    onnx.checker.check_model(welded, full_check=True)


@pytest.mark.parametrize("name", ["gcn_dynamo", "sage_mean_legacy", "gine_dynamo"])
def test_without_its_products_a_graph_network_gives_the_same_bits_on_the_cpu(name):
    model = onnx.load(MODELS / f"{name}.onnx")
    welded = check_parity(model, feed_for(model), "cpu", None, skip=["algebra", "fuse"])
    assert "Compute" in custom_ops(welded)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED_OPS)
def test_warns_of_exporter_bugs_and_only_of_those(name):
    found = ortweld.rewrite(onnx.load(MODELS / f"{name}.onnx"), repair=False).report.warnings
    assert bool(found) == (name in EXPORTER_BUGS)
    assert all(EXPORTER_BUGS[name] in warning for warning in found)


@pytest.mark.slow
@pytest.mark.kernel
@pytest.mark.parametrize("imitate", [None, "bf16"])
@pytest.mark.parametrize("name", ["bf16_gcn_dynamo", "bf16_gcn_legacy", "bf16_sage_dynamo"])
def test_bf16_export_is_as_close_to_float32_as_pytorch(provider, name, imitate):
    feed = dict(np.load(MODELS / f"{name}.npz"))
    from_torch, exact = feed.pop("y"), feed.pop("y_fp32")
    (y,) = run_kernels(
        weld(onnx.load(MODELS / f"{name}.onnx"), provider, imitate=imitate), feed, provider
    )
    assert np.linalg.norm(y - exact) <= 1.5 * np.linalg.norm(from_torch - exact)


def onnx_node_tests():
    cases = op_probes.node_tests()
    wanted = {"ScatterElements", "ScatterND", "GatherElements", "Where", "If"}
    return [
        case for case in cases if wanted & {node.op_type for node in all_nodes(case.model.graph)}
    ]


def passes(case, run):
    names = [value.name for value in case.model.graph.input]
    for inputs, expected in case.data_sets:
        feed = {
            name: x if isinstance(x, list | None) else np.asarray(x)
            for name, x in zip(names, inputs, strict=True)
        }
        for actual, wanted in zip(run(feed), expected, strict=True):
            np.testing.assert_allclose(
                actual, wanted, rtol=case.rtol, atol=case.atol, err_msg=case.name
            )


@pytest.mark.slow
def test_onnx_node_tests_pass_wherever_they_pass_on_stock():
    checked = rewritten = 0
    for case in onnx_node_tests():
        result = ortweld.rewrite(case.model)
        try:
            passes(case, functools.partial(stock, case.model))
        except Exception:
            continue
        passes(case, functools.partial(session(result.model).run, None))
        checked, rewritten = checked + 1, rewritten + result.report.changed
    print(f"{checked} node tests passed, {rewritten} of them rewritten")
    assert rewritten > checked / 2 > 50


def test_a_model_rewritten_for_one_provider_runs_on_the_other(provider):
    model = onnx.load(MODELS / "gat_legacy.onnx")
    feed, other = feed_for(model), {"cpu": "cuda", "cuda": "cpu"}[provider]
    assert_all_same(run_kernels(weld(model, other), feed, provider), stock(model, feed), 2e-5)
