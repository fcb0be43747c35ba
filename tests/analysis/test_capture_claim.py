"""What `explain` says can be captured as a CUDA graph, ONNX Runtime captures and replays."""

import numpy as np
import onnx
import op_probes
import pytest
from harness import CapturedRun, assert_all_same, custom_ops, parse, session
from onnx import helper, numpy_helper

import ortweld

PARTS = 12
PLAIN = {np.dtype(name) for name in ("float32", "float16", "int32", "int64", "bool", "uint8")}


def is_plain(case):
    inputs, outputs = case.data_sets[0]
    if case.name.startswith("test_attention") and case.name != "test_attention_4d":
        return False  # stock crashes on some of the others
    return len(inputs) > 0 and all(
        isinstance(x, np.ndarray | np.generic) and x.dtype in PLAIN and x.size
        for x in (*inputs, *outputs)
    )


def exists_at(case, opset):
    (node,) = case.model.graph.node
    if not onnx.defs.has(node.op_type, opset):
        return False
    known = onnx.defs.get_schema(node.op_type, opset).attributes
    return all(attribute.name in known for attribute in node.attribute)


def plain_cases():
    """Two of ONNX's own tests for each op, at a version that the runtime has."""
    newest = op_probes.newest_opset()
    for op, cases in sorted(op_probes.one_node_tests().items()):
        usable = [case for case in cases if is_plain(case) and exists_at(case, newest)]
        for case in {case.name: case for case in usable[:1] + usable[-1:]}.values():
            yield op, case, min(case.model.opset_import[0].version, newest)


def spellings(case, opset):
    """Alone and in an If, with its small operands as inputs and as constants."""
    graph, arrays = case.model.graph, list(map(np.asarray, case.data_sets[0][0]))
    given = dict(zip((value.name for value in graph.input), arrays, strict=True))
    small = [name for name in list(given)[1:] if given[name].size <= 8]
    for constants in [[], small] if small else [[]]:
        feed = {name: x for name, x in given.items() if name not in constants}
        inputs = [value for value in graph.input if value.name in feed]
        weights = [numpy_helper.from_array(given[name], name) for name in constants]
        yield model_of(graph.node, inputs, graph.output, weights, opset), feed
        side = helper.make_graph(graph.node, "side", [], graph.output)
        outputs = [onnx.ValueInfoProto(name=f"if_{y.name}", type=y.type) for y in graph.output]
        names = [y.name for y in outputs]
        node = helper.make_node("If", ["taken"], names, then_branch=side, else_branch=side)
        inputs.append(helper.make_tensor_value_info("taken", onnx.TensorProto.BOOL, [1]))
        yield model_of([node], inputs, outputs, weights, opset), feed | {"taken": np.array([True])}


def model_of(nodes, inputs, outputs, weights, opset):
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def check_claim(model, feed):
    """Gives the custom ops of a model that was captured, or None."""
    result = ortweld.rewrite(model, "cuda", only=["device-if"])
    if result.report.capture_blockers:  # first, since stock can crash on a CPU node in an If
        return None
    try:
        expected = session(model, "cuda").run(None, feed)
    except Exception:  # stock cannot run it at all
        return None
    blank = {name: np.zeros_like(x) for name, x in feed.items()}
    replay = CapturedRun(result.model, feed, expected)
    for _ in range(3):
        replay(feed)
    replay(blank)
    assert_all_same(replay(feed), expected, 1e-3)
    return custom_ops(result.model)


@pytest.mark.parametrize("part", range(PARTS))
def test_every_op_that_is_said_to_be_capturable_is(cuda, part):
    captured = []
    for op, case, opset in list(plain_cases())[part::PARTS]:
        for model, feed in spellings(case, opset):
            try:
                captured.append(check_claim(model, feed))
            except Exception as error:
                raise AssertionError(f"{op}: {onnx.printer.to_text(model)}") from error
    assert {} in captured
    assert {"DeviceIf": 1} in captured


SLICED = """s = Shape(x) d = Gather(s, one) t = Slice(s, {}, three) top = ReduceMax<keepdims = 0>(x)
    y = Expand(top, t)"""
SCALED = "s = Shape(x) d = Gather(s, one) f = Cast<to = 1>(d) y = Div(x, f)"
FUNCTIONS = """<domain: "local", opset_import: ["" : 20]> F (a) => (b) { b = Hardmax(a) }
    <domain: "local", opset_import: ["" : 20, "local" : 1]> G (a) => (b) { b = local.F(a) }
    <domain: "local", opset_import: ["" : 20]> H (a) => (b) { b = Neg(a) }"""
CLAIMS = [
    ("N", "y = Neg(x)", []),
    ("N", "n = Neg(x) y = Hardmax(n)", ["y (Hardmax): it has no kernel"]),
    ("N", "y = Hardmax(x)", ["y (Hardmax): it has no kernel"]),
    ("N", SLICED.format("one"), []),
    ("N", SLICED.format("d"), ["t (Slice): a computed size"]),
    ("4", SLICED.format("d"), []),
    ("N", SCALED, ["y (Div): an operand is copied"]),
    ("4", SCALED, []),
    ("N", "unread = Hardmax(x) y = Neg(x)", ["unread (Hardmax): it has no kernel"]),
    ("N", "n = Neg(x) y = local.G(n)", ["b (Hardmax): it has no kernel"]),
    ("N", "y = local.H(x)", None),
]


def claimed(rows, body):
    constants = "<int64[1] one = {1}, int64[1] three = {3}>"
    graph = f"(float[{rows},2,3] x) => (float[] y) {constants} {{ {body} }}"
    model = parse(graph, functions=FUNCTIONS if "local." in body else "")
    return model, ortweld.rewrite(model, "cuda").report.capture_blockers


@pytest.mark.parametrize(("rows", "body", "starts"), CLAIMS)
def test_the_node_in_the_way_is_named(rows, body, starts):
    blockers = claimed(rows, body)[1]
    assert (blockers is None) == (starts is None)
    for blocker, start in zip(blockers or (), starts or (), strict=True):
        assert blocker.startswith(start)


@pytest.mark.parametrize(("rows", "body"), [*(each[:2] for each in CLAIMS), ("N", "y = Mish(x)")])
def test_what_is_said_of_capture_is_what_onnx_runtime_does(cuda, rows, body):
    model, blockers = claimed(rows, body)
    try:
        session(model, cuda, enable_cuda_graph=1)
        refused = False
    except Exception as error:
        refused = "graph capture" in str(error)
    assert bool(blockers) == refused


def test_a_float_type_that_only_the_host_moves_is_a_blocker():
    to = onnx.TensorProto.FLOAT8E5M2FNUZ
    body = f"a = Cast<to = {to}>(x) b = Transpose(a) y = Cast<to = 1>(b)"
    report = ortweld.rewrite(parse(f"(float[N,C] x) => (float[C,N] y) {{ {body} }}"), "cuda").report
    assert any("Transpose" in each for each in report.capture_blockers)
