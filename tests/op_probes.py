"""A one-node model per standard op, to find out which ones stock ONNX Runtime runs in a type.

python tests/op_probes.py cpu|cuda    writes that provider's part of support.json anew

Run that with ONNX Runtime 1.30, then drop what the tests find an older or a newer one to lack.
"""

import functools
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper
from onnx.backend.test.case import node as node_cases

from ortweld.customops.arrays import to_array, to_ort_value
from ortweld.customops.library import PROVIDERS, onnxruntime_release, require_cuda
from ortweld.rewriter.analysis.graphs import MOVING_OPS
from ortweld.rewriter.analysis.support import OPSETS, WHOLLY_PROBED

PLAIN_TYPES = tuple(dtype.name for dtype in WHOLLY_PROBED)
TYPES = ("BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E5M2", "UINT16", "UINT8", *PLAIN_TYPES)
X, IMAGE = (2, 4), (1, 2, 4, 4)

UNARY = """Abs Neg Sign Reciprocal Sqrt Floor Ceil Round IsNaN IsInf Exp Log Sin Cos Tan Atan Tanh
    Erf Relu LeakyRelu Elu Selu Celu Sigmoid Softplus Softsign Gelu HardSigmoid HardSwish Mish
    Swish ThresholdedRelu Softmax LogSoftmax Identity Transpose Flatten Shape Size Squeeze Trilu
    ArgMax ArgMin NonZero Dropout ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1
    ReduceL2 ReduceSumSquare ReduceLogSumExp Expm1 Log1p Asin Acos Sinh Cosh Asinh Acosh Atanh"""
BINARY = """Add Sub Mul Div Pow Max Min Sum Mean PRelu Equal Less LessOrEqual Greater
    GreaterOrEqual"""

# op -> (inputs, attributes). A tuple is the shape of an input of the probed type; an array is fed.
PROBES = {
    **dict.fromkeys(UNARY.split(), ([X], {})),
    **dict.fromkeys(BINARY.split(), ([X, X], {})),
    "Mod": ([X, X], {"fmod": 1}),
    "Clip": ([X, (), ()], {}),
    "Where": ([np.eye(2, 4, dtype=bool), X, X], {}),
    "MatMul": ([X, (4, 2)], {}),
    "Gemm": ([X, (4, 2), (2,)], {}),
    "Einsum": ([X, X], {"equation": "ij,kj->ik"}),
    "Reshape": ([X, np.array([4, 2])], {}),
    "Unsqueeze": ([X, np.array([0])], {}),
    "Expand": ([X, np.array([2, 2, 4])], {}),
    "Tile": ([X, np.array([2, 1])], {}),
    "Concat": ([X, X], {"axis": 0}),
    "Split": ([X, np.array([2])], {}),
    "Slice": ([X, np.array([0]), np.array([1])], {}),
    "Pad": ([X, np.array([0, 1, 0, 1])], {}),
    "CumSum": ([X, np.array(1)], {}),
    "Gather": ([X, np.array([1, 0])], {}),
    "GatherElements": ([X, np.eye(2, 4, dtype=np.int64)], {}),
    "GatherND": ([X, np.array([[1]])], {}),
    "ScatterElements": ([X, np.eye(1, 4, dtype=np.int64), (1, 4)], {}),
    "ScatterND": ([X, np.array([[1]]), (1, 4)], {}),
    "ConstantOfShape": ([np.array([2, 4])], {"value": (1,)}),
    "LayerNormalization": ([X, (4,), (4,)], {}),
    "RMSNormalization": ([X, (4,)], {}),
    "BatchNormalization": ([IMAGE, (2,), (2,), (2,), (2,)], {}),
    "InstanceNormalization": ([IMAGE, (2,), (2,)], {}),
    "Conv": ([IMAGE, (2, 2, 1, 1)], {}),
    "ConvTranspose": ([IMAGE, (2, 2, 1, 1)], {}),
    "MaxPool": ([IMAGE], {"kernel_shape": [2, 2]}),
    "AveragePool": ([IMAGE], {"kernel_shape": [2, 2]}),
    "GlobalAveragePool": ([IMAGE], {}),
    "GlobalMaxPool": ([IMAGE], {}),
    "DepthToSpace": ([(1, 4, 2, 2)], {"blocksize": 2}),
    "Attention": ([IMAGE, IMAGE, IMAGE], {}),
    "RotaryEmbedding": ([IMAGE, (1, 4, 2), (1, 4, 2)], {}),
}


def run_probe(op, opset, dtype, provider):
    inputs, attributes = PROBES[op]
    rng = np.random.default_rng(0)

    def make(spec):
        if not isinstance(spec, tuple):
            return spec
        return rng.integers(1, 3, spec).astype(helper.tensor_dtype_to_np_dtype(dtype))

    feed = {f"x{k}": make(spec) for k, spec in enumerate(inputs)}
    if "value" in attributes:
        attributes = {"value": onnx.numpy_helper.from_array(make(attributes["value"]))}
    described = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    node = helper.make_node(op, list(feed), ["y"], **attributes)
    graph = helper.make_graph([node], "probe", described, [onnx.ValueInfoProto(name="y")])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    session = load(model, provider)
    # An older runtime cannot tell, so it serves to check the table but not to write it.
    parts = session.get_provider_graph_assignment_info() if onnxruntime_release() >= (1, 26) else ()
    is_expanded = {n.op_type for p in parts for n in p.get_nodes()} - {op}
    if is_expanded and TensorProto.DataType.Name(dtype) not in PLAIN_TYPES:
        raise NotImplementedError("no kernel, and its expansion loads at some opsets only")
    values = {name: to_ort_value(x) for name, x in feed.items()}
    return to_array(session.run_with_ort_values(["y"], values)[0]).astype(np.float32)


def load(model, provider):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if provider == "cuda":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ort.InferenceSession(
        model.SerializeToString(), options, [PROVIDERS[provider]], enable_fallback=False
    )


def newest_opset():
    """Of those in the table, that this runtime loads."""
    return max(opset for opset in OPSETS if probe_passes("Neg", opset, "FLOAT", "cpu"))


@functools.cache
def node_tests():
    """ONNX's own test cases."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return node_cases.collect_testcases(None)


@functools.cache
def one_node_tests():
    """op -> ONNX's test cases that are one such node."""
    found = {}
    for case in node_tests():
        if len(nodes := case.model.graph.node) == 1 and nodes[0].domain == "":
            found.setdefault(nodes[0].op_type, []).append(case)
    return found


def versions_of(op):
    """Each of the op's schema versions, and the first opset that has it."""
    schemas = {k: onnx.defs.get_schema(op, k) for k in reversed(OPSETS) if onnx.defs.has(op, k)}
    return {schema.since_version: (k, schema) for k, schema in schemas.items()}


def probe_passes(op, opset, type_name, provider):
    try:
        result = run_probe(op, opset, getattr(TensorProto, type_name), provider)
    except Exception:  # whatever the reason, stock does not run it
        return False
    if type_name in PLAIN_TYPES:
        return True
    return np.allclose(result, run_probe(op, opset, TensorProto.FLOAT, "cpu"), rtol=0.05, atol=0.02)


def a_node_test_loads(op, opset, type_name, provider):
    """For the ops with no probe. A test counts by its first input, as float32 if that is exotic."""
    for case in one_node_tests()[op]:
        first = (*case.model.graph.input, *case.model.graph.output)[0]
        own = TensorProto.DataType.Name(first.type.tensor_type.elem_type)
        if type_name == (own if own in PLAIN_TYPES else "FLOAT"):
            model = onnx.ModelProto()
            model.CopyFrom(case.model)
            model.ir_version, model.opset_import[0].version = 10, opset
            try:
                load(model, provider)
            except Exception:
                continue
            return True
    return False


def supported(provider, type_name):
    """op -> the schema versions that run. In a narrow type, they also agree with float32."""
    ops = MOVING_OPS if type_name.startswith("UINT") else PROBES.keys()
    if provider == "cuda" and type_name in PLAIN_TYPES:
        ops |= one_node_tests().keys()  # any op that runs on the host rules out a CUDA graph
    found = {}
    for op in sorted(ops):
        passes = probe_passes if op in PROBES else a_node_test_loads
        for version, (opset, schema) in sorted(versions_of(op).items()):
            allowed = {name for c in schema.type_constraints for name in c.allowed_type_strs}
            is_valid = op not in PROBES or f"tensor({type_name.lower()})" in allowed
            if is_valid and passes(op, opset, type_name, provider):
                found.setdefault(op, []).append(version)
    return found


def write_table(provider):
    path = Path(__file__).parents[1] / "rewriter" / "analysis" / "support.json"
    table = json.loads(path.read_text())
    table[provider] = {name: supported(provider, name) for name in TYPES}
    text = json.dumps(table, indent=1)
    path.write_text(" ".join(text.split("\n    ")).replace("\n   ]", " ]") + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "cuda":
        require_cuda()
    write_table(sys.argv[1])
