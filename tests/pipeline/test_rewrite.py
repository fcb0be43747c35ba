"""What `ortweld.rewrite` promises of any model."""

import onnx
import onnx_ir as ir
import pytest
from harness import MODELS, check_parity, custom_ops, floats, indices, parse

import ortweld

GRAPH = """(float[N,4] d, int64[E,1] i, float[E,4] u, float k) => (float[N,4] y) <float k = {2}> {
    s = Shape(u) ix = Expand(i, s) [pool] t = ScatterElements<reduction = "max">(d, ix, u)
    c = Less(t, k) y = Where(c, t, k)
}"""
FEED = {"d": floats(3, 4), "i": indices(3, 5, 1), "u": floats(5, 4)}


def test_signature_and_descriptions_survive():
    model = parse(GRAPH)
    model.doc_string, model.graph.doc_string, model.producer_name = "model", "graph", "producer"
    model.metadata_props.add(key="license", value="MIT")
    model.graph.output[0].doc_string = "result"
    model.graph.node[2].doc_string = "pools the edges"
    model.graph.node[2].metadata_props.add(key="layer", value="1")
    welded = check_parity(model, FEED, "cpu", {"Compute": 2})
    assert (welded.graph.input, welded.graph.output) == (model.graph.input, model.graph.output)
    assert welded.graph.initializer == model.graph.initializer
    assert (welded.doc_string, welded.graph.doc_string, welded.producer_name) == (
        "model",
        "graph",
        "producer",
    )
    assert model.metadata_props[0] in welded.metadata_props
    pool = welded.graph.node[0]
    assert (pool.name, pool.doc_string, pool.metadata_props[0].key) == (
        "pool",
        "pools the edges",
        "layer",
    )


@pytest.mark.parametrize("name", ["sage_max_legacy", "bf16_gcn_dynamo"])
def test_argument_is_untouched_and_its_type_is_kept(name):
    proto = onnx.load(MODELS / f"{name}.onnx")
    before = proto.SerializeToString()
    from_proto = ortweld.rewrite(proto, imitate="bf16").model
    assert proto.SerializeToString() == before

    model = ir.from_proto(proto)
    before = ir.to_proto(model).SerializeToString()
    from_ir = ortweld.rewrite(model, imitate="bf16").model
    assert ir.to_proto(model).SerializeToString() == before
    assert ir.to_proto(from_ir) == from_proto


def test_nothing_to_gain_changes_nothing():
    model = parse("(float[N] x) => (float[N] y) { a = Identity(x) unused = Neg(x) y = Relu(a) }")
    result = ortweld.rewrite(model)
    assert (result.model, result.report.applied) == (model, [])
    assert result.model is not model


def test_only_and_skip_choose_rules():
    model = parse(GRAPH)
    assert custom_ops(ortweld.rewrite(model, only="fuse").model) == {"Compute": 1}
    assert custom_ops(ortweld.rewrite(model, skip=["fuse", "message-passing"]).model) == {
        "ScatterElements": 1
    }
    in_two_steps = ortweld.rewrite(ortweld.rewrite(model, skip=["fuse"]).model).model
    assert custom_ops(in_two_steps) == {"Compute": 2}


@pytest.mark.parametrize(
    "options", [{"target": "tpu"}, {"only": ["fusion"]}, {"imitate": "int4"}, {"strategy": "guess"}]
)
def test_unknown_option_values_list_the_choices(options):
    with pytest.raises(ortweld.OptionError, match="choose from"):
        ortweld.rewrite(parse(GRAPH), **options)


def test_nodes_in_any_order():
    model = parse(GRAPH)
    model.graph.node.reverse()
    check_parity(model, FEED, "cpu", {"Compute": 2})


@pytest.mark.parametrize(
    "node",
    [
        "y = Where(c, x)",
        "y, z = ScatterElements(x, i, x)",
        "y = If(c)",
        'y = GatherElements(x, "")',
    ],
)
def test_malformed_candidates_are_named(node):
    with pytest.raises(ortweld.ModelError, match="wrong inputs, outputs or attributes"):
        ortweld.rewrite(parse(f"(bool c, float[2] x, int64[2] i) => (float[2] y) {{ {node} }}"))


def test_equal_layers_share_one_definition():
    welded = ortweld.rewrite(onnx.load(MODELS / "gat_legacy.onnx")).model
    *_, first, _, second = (n.overload for n in welded.graph.node if n.op_type == "Compute")
    assert first == second
    assert [function.overload for function in welded.functions].count(first) == 1
