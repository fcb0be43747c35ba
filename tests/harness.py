"""Building small models, and running them so that a test knows what really ran."""

import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import ortweld
from ortweld.customops.library import PROVIDERS, onnxruntime_release, require_cuda
from ortweld.customops.schemas import DOMAIN, KERNELS_ONLY_KEY, is_needed
from ortweld.customops.session import WeldedSession
from ortweld.rewriter.old_runtimes import OLDEST_RUNTIME_WITH_OVERLOADS, overloaded_ops

MODELS = Path(__file__).parents[1] / "models"
IGNORES_OVERLOADS = onnxruntime_release() < OLDEST_RUNTIME_WITH_OVERLOADS


def skip_before(*release):
    """For a test of what older releases of ONNX Runtime cannot load, or get wrong themselves."""
    if onnxruntime_release() < release:
        pytest.skip(f"needs ONNX Runtime {release[0]}.{release[1]}")


def parse(graph, opset=20, functions=""):
    domains = f'"" : {opset}, "{DOMAIN}" : 1' if DOMAIN in graph else f'"" : {opset}'
    domains += ', "local" : 1' * bool(functions)
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{domains}]> g {graph} {functions}"
    )


def type_name(dtype):
    return onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()


def tensor_type(dtype, rank):
    return type_name(dtype) + (f"[{','.join('?' * rank)}]" if rank else "")


def signature(feed):
    """Inputs with the feed's types and ranks, and a name for each dimension."""

    def declare(name, x):
        dims = ",".join(f"{name}{k}" for k in range(x.ndim))
        return f"{type_name(x.dtype)}{f'[{dims}]' if dims else ''} {name}"

    return ", ".join(declare(name, x) for name, x in feed.items())


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def custom_ops(model):
    return dict(Counter(n.op_type for n in all_nodes(model.graph) if n.domain == DOMAIN))


def standard_ops(model):
    return Counter(n.op_type for n in all_nodes(model.graph) if n.domain == "")


def text_attribute(model, op_type, name):
    (node,) = (n for n in all_nodes(model.graph) if (n.domain, n.op_type) == (DOMAIN, op_type))
    return helper.get_node_attr_value(node, name).decode()


def programs(model):
    """The text of each Compute node."""
    nodes = (n for n in all_nodes(model.graph) if (n.domain, n.op_type) == (DOMAIN, "Compute"))
    return [helper.get_node_attr_value(node, "program").decode() for node in nodes]


def session(model, provider="cpu", threads=2, profile=None, **provider_options):
    """A session in which only the kernels can run the custom nodes: their definitions are gone."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    del bare.functions[:]
    bare.functions.extend(f for f in model.functions if is_needed(f))
    options = ort.SessionOptions()
    options.add_session_config_entry(KERNELS_ONLY_KEY, "1" if provider == "cpu" else "0")
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # an arena would hide overruns from the sanitizers
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    if provider == "cuda":
        provider_options.setdefault("use_tf32", 0)
        provider_options.setdefault("arena_extend_strategy", "kSameAsRequested")
    return WeldedSession(
        bare.SerializeToString(), options, [(PROVIDERS[provider], provider_options)]
    )


def run_profiled(model, feed, provider, threads=2):
    """The outputs, and (op type, provider) for each node that ran."""
    with tempfile.TemporaryDirectory() as folder:
        runner = session(model, provider, threads, profile=Path(folder, "profile"))
        try:
            outputs = runner.run(None, feed)
        finally:
            events = json.loads(Path(runner.end_profiling()).read_text())
    nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    return outputs, [(node["op_name"], node["provider"]) for node in nodes]


def run_kernels(model, feed, provider, threads=2):
    """Asserts that the main graph's custom nodes ran, and on this provider."""
    outputs, ran = run_profiled(model, feed, provider, threads)
    for op_type in {node.op_type for node in model.graph.node if node.domain == DOMAIN}:
        expected = PROVIDERS["cpu" if op_type in ("CpuCompute", "Tiled") else provider]
        assert {where for op, where in ran if op == op_type} == {expected}, ran
    return outputs


def with_plain_definitions(model):
    """Inlined, if an old runtime could not tell them apart."""
    return ortweld.restore(model) if overloaded_ops(ir.from_proto(model)) else model


def stock(model, feed):
    """Plain ONNX Runtime on one thread, without the library."""
    if IGNORES_OVERLOADS and any(function.overload for function in model.functions):
        model = with_plain_definitions(model)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options, [PROVIDERS["cpu"]]).run(
        None, feed
    )


def reference(model, feed):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feed)


def assert_same(actual, expected, tolerance=0.0):
    """Without a tolerance, equal down to the sign of zero; any NaN equals any other."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
        return
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    if not tolerance:
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def assert_all_same(actual, expected, tolerance=0.0):
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair, tolerance)


def weld(model, provider, ops=None, **options):
    """Rewrites, and asserts which custom nodes result and that a second rewrite does nothing."""
    result = ortweld.rewrite(model, provider, **options)
    assert result.report.changed
    if ops is not None:
        assert custom_ops(result.model) == ops
    again = ortweld.rewrite(result.model, provider, **options)
    assert again.report.applied == []
    assert again.model == result.model
    return result.model


def check_parity(
    model, feed, provider, ops, *, oracle=stock, tolerance=0.0, fallback=True, **options
):
    """The kernels, and their definitions on plain ONNX Runtime, agree with the original model."""
    welded, expected = weld(model, provider, ops, **options), oracle(model, feed)
    assert_all_same(run_kernels(welded, feed, provider), expected, tolerance)
    if fallback:
        assert_all_same(stock(welded, feed), expected, tolerance)
    return welded


def check_gpu_memory(model, welded, feed, limit, tolerance):
    """The rewritten model runs within so many bytes, and the original does not."""
    results = session(welded, "cuda", gpu_mem_limit=limit).run(None, feed)
    assert_all_same(results, stock(model, feed), tolerance)
    with pytest.raises(Exception, match="Available memory"):
        session(model, "cuda", gpu_mem_limit=limit).run(None, feed)


def sum_tolerance(provider):
    """The CPU adds in stock's order; CUDA may add in any."""
    return 0.0 if provider == "cpu" else 1e-4


def reasons(model, provider="cpu", **options):
    report = ortweld.rewrite(model, provider, **options).report
    return " / ".join(decision.reason for decision in report.declined)


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def indices(limit, *shape, seed=1, dtype=np.int64):
    return np.random.default_rng(seed).integers(0, limit, shape).astype(dtype)


class CapturedRun:
    """A session under `enable_cuda_graph`, whose buffers stay put between replays.

    `source` is a model, or such a session.
    """

    def __init__(self, source, feed, outputs_like, graph_id=0):
        require_cuda()
        is_model = isinstance(source, onnx.ModelProto)
        self.session = session(source, "cuda", enable_cuda_graph=1) if is_model else source
        self.options = ort.RunOptions()
        self.options.add_run_config_entry("gpu_graph_id", str(graph_id))
        self.binding = self.session.io_binding()
        self.inputs = {
            name: ort.OrtValue.ortvalue_from_numpy(x, "cuda") for name, x in feed.items()
        }
        self.outputs = [
            ort.OrtValue.ortvalue_from_numpy(np.zeros_like(y), "cuda") for y in outputs_like
        ]
        for name, value in self.inputs.items():
            self.binding.bind_ortvalue_input(name, value)
        for output, value in zip(self.session.get_outputs(), self.outputs, strict=True):
            self.binding.bind_ortvalue_output(output.name, value)

    def __call__(self, feed):
        for name, x in feed.items():
            self.inputs[name].update_inplace(x)
        self.binding.synchronize_inputs()
        self.session.run_with_iobinding(self.binding, self.options)
        return [value.numpy() for value in self.outputs]
