"""Which spellings of a scatter the rewriter sees through, and what it leaves of them."""

import numpy as np
import onnx
import pytest
from harness import (
    check_parity,
    custom_ops,
    floats,
    indices,
    parse,
    reasons,
    reference,
    standard_ops,
    stock,
    sum_tolerance,
    weld,
)

INPUTS = "(float[N,4] d, int64[E] i, float[E,4] u)"
CONSTANTS = """<int64[1] last = {-1}, int64[2] column = {-1, 1}, int64[2] wide = {1, 4},
    int64[2] ones = {1, 1}, int64[2] origin = {0, 0}, float zero = {0}>"""
FEED = {"d": floats(5, 4), "i": indices(5, 11), "u": floats(11, 4, seed=2)}
SPELLINGS = {
    "reshape": "c = Reshape(i, column) s = Shape(u) ix = Expand(c, s) y = SCATTER(d, ix, u)",
    "unsqueeze": "c = Unsqueeze(i, last) ix = Expand(c, wide) y = SCATTER(d, ix, u)",
    "repeat": "c = Unsqueeze(i, last) e = Expand(c, ones) ix = Tile(e, wide) y = SCATTER(d, ix, u)",
    "cropped": """c = Unsqueeze(i, last) ix = Tile(c, wide) s = Shape(ix)
        v = Slice(u, origin, s) y = SCATTER(d, ix, v)""",
    "zeros": """c = Reshape(i, column) ix = Expand(c, wide) s = Shape(d)
        z = ConstantOfShape(s) y = SCATTER(z, ix, u)""",
    "index_add": """c = Unsqueeze(i, last) s = Shape(d) z = Expand(zero, s)
        y = ScatterND<reduction = "add">(z, c, u)""",
}


def spelled(body, outputs="float[N,4] y", opset=20):
    body = body.replace("SCATTER", 'ScatterElements<reduction = "add">')
    return parse(f"{INPUTS} => ({outputs}) {CONSTANTS} {{ {body} }}", opset)


@pytest.mark.parametrize("skip", [[], ["message-passing"]])
@pytest.mark.parametrize("name", SPELLINGS)
def test_no_spelling_leaves_a_full_size_tensor(provider, name, skip):
    model = spelled(SPELLINGS[name])
    welded = check_parity(model, FEED, provider, None, tolerance=sum_tolerance(provider), skip=skip)
    assert sum(custom_ops(welded).values()) == 1
    assert not standard_ops(welded).keys() & {"Expand", "Tile", "Slice", "ConstantOfShape"}
    onnx.checker.check_model(welded, full_check=True)


@pytest.mark.parametrize("opset", [11, 12, 13, 16, 18, 21, 25])
def test_every_opset(provider, opset):
    body = "c = Reshape(i, column) s = Shape(u) ix = Expand(c, s) y = ScatterElements(d, ix, u)"
    welded = check_parity(spelled(body, opset=opset), FEED, provider, {"ScatterElements": 1})
    assert welded.opset_import[0].version == opset


def test_updates_larger_than_the_index_are_cropped(provider):
    body = SPELLINGS["cropped"].replace("SCATTER", 'ScatterElements<reduction = "max">')
    model = parse(
        f"(float[N,4] d, int64[E] i, float[F,C] u) => (float[N,4] y) {CONSTANTS} {{ {body} }}"
    )
    for shape in ((11, 4), (13, 4), (12, 6)):
        welded = check_parity(model, FEED | {"u": floats(*shape)}, provider, {"ScatterElements": 1})
    assert "Slice" not in standard_ops(welded)


def test_expand_stays_for_a_real_reader_and_goes_for_a_shape(provider):
    body = SPELLINGS["reshape"]
    tolerance = sum_tolerance(provider)
    kept = spelled(f"{body} z = Neg(ix)", "float[N,4] y, int64[E,4] z")
    assert (
        standard_ops(check_parity(kept, FEED, provider, None, tolerance=tolerance))["Expand"] == 1
    )
    gone = spelled(f"{body} t = Shape(ix) z = Neg(t)", "float[N,4] y, int64[2] z")
    assert "Expand" not in standard_ops(
        check_parity(gone, FEED, provider, None, tolerance=tolerance)
    )


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_constant_index_is_shrunk(provider, reduction):
    model = parse(
        f"""(float[50,64] d, float[300,64] u) => (float[50,64] y) {{
            y = ScatterElements<reduction = "{reduction}">(d, ix, u)
        }}"""
    )
    index = np.repeat(indices(50, 300, 1) - 25, 64, axis=1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(index, "ix"))
    feed = {"d": floats(50, 64), "u": floats(300, 64)}
    welded = check_parity(model, feed, provider, None, tolerance=sum_tolerance(provider))
    assert custom_ops(welded)
    assert welded.ByteSize() < model.ByteSize() / 20


def test_an_overridable_index_is_no_constant(provider):
    model = parse(
        """(float[3,2] d, int64[2,2] ix, float[2,2] u) => (float[3,2] y)
        <int64[2,2] ix = {1, 1, 0, 0}> {
            y = ScatterElements<reduction = "add">(d, ix, u)
        }"""
    )
    feed = {"d": floats(3, 2), "u": floats(2, 2)}
    for given in (feed, feed | {"ix": np.array([[2, 0], [1, 1]])}):
        check_parity(model, given, provider, {"ScatterElements": 1})


def test_dimension_names_prove_nothing(provider):
    """N and E have one name here, and different sizes."""
    model = spelled(SPELLINGS["zeros"])
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "N"
    check_parity(model, FEED, provider, {"Compute": 1}, tolerance=sum_tolerance(provider))


def test_scatter_in_a_loop_in_a_function(provider):
    function = """<domain: "local", opset_import: ["" : 20]>
    twice (d, i, u) => (y) {
        n = Constant<value_int = 2>()
        y = Loop(n, "", d) <body = b (int64 k, bool go, float[N,4] acc)
                => (bool on, float[N,4] next) {
            on = Identity(go)
            column = Constant<value_ints = [-1, 1]>()
            c = Reshape(i, column)
            s = Shape(u)
            ix = Expand(c, s)
            next = ScatterElements<reduction = "add">(acc, ix, u)
        }>
    }
    <domain: "local", opset_import: ["" : 20]>
    plain (x) => (y) { y = Neg(x) }"""
    graph = f"{INPUTS} => (float[N,4] y) {{ n = local.plain(d) y = local.twice(n, i, u) }}"
    model = parse(graph, functions=function)
    settings = {"tolerance": sum_tolerance(provider), "skip": ["device-loop"]}
    welded = check_parity(model, FEED, provider, {"Compute": 1}, **settings)
    assert [f.name for f in welded.functions if f.domain == "local"] == ["plain"]


@pytest.mark.parametrize("axis", [0, 1, -2])
def test_gather_elements_of_whole_rows_becomes_gather(provider, axis):
    view = [1, 1, 1]
    view[axis] = -1
    space = [3, 3, 3]
    space[axis] = 1
    model = parse(
        f"""(float[3,3,3] x, int64[E] i) => (float[?,?,?] y)
        <int64[3] view = {{{str(view)[1:-1]}}}, int64[3] space = {{{str(space)[1:-1]}}}> {{
            c = Reshape(i, view) ix = Expand(c, space) y = GatherElements<axis = {axis}>(x, ix)
        }}"""
    )
    welded = check_parity(model, {"x": floats(3, 3, 3), "i": indices(6, 7) - 3}, provider, {})
    assert not standard_ops(welded).keys() & {"GatherElements", "Expand"}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("c = Unsqueeze(i, last) y = GatherElements(d, c)", "not provably the same"),
        ("c = Unsqueeze(i, last) y = ScatterND(d, c, u)", "without a reduction"),
        (
            "two = Constant<value_ints = [1, 2]>() c = Unsqueeze(i, last) ix = Expand(c, two)"
            " y = GatherElements(d, ix)",
            "span whole rows",
        ),
    ],
)
def test_declined_candidates_say_why(body, reason):
    assert reason in reasons(spelled(body, "float[?,?] y"))


def test_tile_that_is_no_broadcast_stays(provider):
    model = parse(
        """(float[N,4] d, int64[E,2] i, float[E,4] u) => (float[N,4] y) <int64[2] twice = {1, 2}> {
            ix = Tile(i, twice) y = ScatterElements<reduction = "max">(d, ix, u)
        }"""
    )
    welded = check_parity(model, FEED | {"i": indices(5, 11, 2)}, provider, {"ScatterElements": 1})
    assert "Tile" in standard_ops(welded)


def test_definitions_run_on_the_reference_evaluator():
    model = spelled(SPELLINGS["zeros"])
    np.testing.assert_array_equal(reference(weld(model, "cpu"), FEED), stock(model, FEED))


@pytest.mark.parametrize(("last", "is_checked"), [(5, False), (-6, False), (6, True), (-7, True)])
def test_a_constant_index_that_fits_is_not_checked_in_each_run(last, is_checked):
    model = parse(
        f"""(float[N,6] x, float[N,2] u) => (float[N,6] y) <int64[1,2] line = {{0, {last}}}> {{
            s = Shape(u) i = Expand(line, s) y = ScatterElements<axis = 1>(x, i, u) }}"""
    )
    scatter = weld(model, "cuda", {"ScatterElements": 1}).graph.node[-1]
    assert all(attribute.name != "check" for attribute in scatter.attribute) == is_checked
