"""What force fields and their traced gradients are made of."""

import re

import numpy as np
import pytest
from harness import (
    assert_all_same,
    check_parity,
    custom_ops,
    floats,
    indices,
    parse,
    programs,
    run_kernels,
    standard_ops,
    stock,
    type_name,
    weld,
)
from onnx import numpy_helper

import ortweld

pytestmark = pytest.mark.kernel
ATOMS, PAIRS = 11, 70
TOLERANCES = {np.float32: 2e-5, np.float64: 1e-13}
both_types = pytest.mark.parametrize("dtype", TOLERANCES)


def model_of(graph, dtype=np.float32, **weights):
    model = parse(graph.replace("float", type_name(dtype)))
    for node in model.graph.node:  # ONNX Runtime 1.20 cannot merge Slices without names
        node.name = node.output[0]
    for name, array in weights.items():
        array = array.astype(dtype) if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def feed_of(dtype, pairs=PAIRS, **rows):
    """Inputs whose names start with x have a row for each atom, and others one for each pair."""
    feed = {"src": indices(ATOMS, pairs), "dst": indices(ATOMS, pairs, seed=2)}
    for seed, (name, row) in enumerate(rows.items()):
        feed[name] = floats(ATOMS if name[0] == "x" else pairs, *row, seed=seed, dtype=dtype)
    return feed


def sparse(depth, width, density):
    return floats(depth, width) * (np.random.default_rng(5).random((depth, width)) < density)


def padded_sum(starts):
    """As the dynamo exporter spells the gradient of slices of 4 out of 12 columns."""
    lines = [
        f"t{k} = Transpose(u{k}) c{k} = ScatterND(zeros, i{k}, t{k}) p{k} = Transpose(c{k})"
        for k in range(3)
    ]
    return model_of(
        f"""(float[E,4] u0, float[E,4] u1, float[E,4] u2) => (float[E,12] y)
        <int64[1] w = {{12}}> {{
            e = Shape<end = 1>(u0) s = Concat<axis = 0>(e, w) z = ConstantOfShape(s)
            zeros = Transpose(z) {" ".join(lines)} a = Add(p0, p1) y = Add(a, p2) }}""",
        **{f"i{k}": np.arange(start, start + 4)[:, None] for k, start in enumerate(starts)},
    )


@pytest.mark.parametrize("starts", [(0, 4, 8), (8, 0, 4), (1, 3, 3), (0, 0, 7)])
@pytest.mark.parametrize("options", [{}, {"standard_ops": True}])
def test_a_sum_of_padded_tensors_is_a_concat(provider, starts, options):
    feed = {f"u{k}": floats(PAIRS, 4, seed=k) for k in range(3)}
    welded = check_parity(padded_sum(starts), feed, provider, None, **options)
    assert standard_ops(welded).keys().isdisjoint({"ScatterND", "Transpose"})
    assert "ScatterElements" not in custom_ops(welded)


@pytest.mark.parametrize("start", [0, 3, 8])
def test_assigned_columns_stay_in_their_kernel(provider, start):
    model = model_of(
        """(float[N,12] x, float[E,4] u, int64[E] src, int64[E] dst) => (float[E,12] y)
        <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
            a = Gather(x, src) b = Gather(x, dst) m = Sub(a, b) t = Transpose(m) v = Transpose(u)
            c = ScatterND(t, columns, v) assigned = Transpose(c)
            s = Shape(m) e = Gather(s, zero) r = Range(zero, e, one) all = Unsqueeze(r, last)
            copy = ScatterND(m, all, assigned) y = Relu(copy) }""",
        columns=np.arange(start, start + 4)[:, None],
    )
    feed = feed_of(np.float32, x=[12], u=[4])
    assert not standard_ops(check_parity(model, feed, provider, {"Compute": 1}))


@pytest.mark.parametrize(("function", "shares"), [("Tanh", True), ("Neg", False)])
def test_scatters_share_an_output_unless_updates_may_be_lost(provider, function, shares):
    model = model_of(
        f"""(float[A,4] u, float[B,4] v, int64[A,1] i, int64[B,1] j) => (float[500,4] y)
        <int64[2] shape = {{500, 4}}> {{
            z = ConstantOfShape(shape) a = {function}(u) b = {function}(v)
            p = ScatterND<reduction = "add">(z, i, a) q = ScatterND<reduction = "add">(z, j, b)
            y = Add(p, q) }}"""
    )
    feed = {"u": floats(30, 4), "v": floats(20, 4), "i": indices(40, 30, 1), "j": indices(9, 20, 1)}
    welded = check_parity(model, feed, provider, None, tolerance=1e-5)
    assert ("Add" not in standard_ops(welded)) == shares
    assert "Add" not in standard_ops(weld(model, provider, fast_math=True))


TENSOR_PRODUCT = """(float[N,128] x, float[E,5] harmonics, float[E,64] radial, int64[E] src,
    int64[E] dst) => (float[N,384] y, float[E,1,7] sums)
    <int64[1] k0 = {0}, int64[1] k1 = {1}, int64[1] k32 = {32}, int64[1] k64 = {64},
     int64[1] k128 = {128}, int64[1] k384 = {384}, int64[4] vectors = {-1, 32, 3, 1},
     int64[4] fives = {-1, 1, 1, 5}, int64[2] flat = {-1, 15}, int64[3] sevens = {-1, 32, 7},
     int64[3] column = {-1, 32, 1}, int64[3] line = {-1, 1, 5}> {
        g = Gather(x, src) scalars = Slice(g, k0, k32, k1) rest = Slice(g, k32, k128, k1)
        w0 = Slice(radial, k0, k32, k1) w1 = Slice(radial, k32, k64, k1)
        s = Mul(scalars, w0) s3 = Reshape(s, column) h3 = Reshape(harmonics, line) a = Mul(s3, h3)
        v = Reshape(rest, vectors) h4 = Reshape(harmonics, fives) outer = Mul(v, h4)
        pairs = Reshape(outer, flat) coupled = MatMul(pairs, coupling) c3 = Reshape(coupled, sevens)
        w3 = Reshape(w1, column) b = Mul(c3, w3) sums = ReduceSum(b, k1)
        a2 = Reshape(a, five_wide) b2 = Reshape(b, seven_wide) m = Concat<axis = 1>(a2, b2)
        n = Shape<end = 1>(x) shape = Concat<axis = 0>(n, k384)
        z = ConstantOfShape<value = float[1] {0}>(shape)
        d = Unsqueeze(dst, k1) ms = Shape(m) i = Expand(d, ms)
        y = ScatterElements<reduction = "add">(z, i, m) }"""


def tensor_product(dtype, coupling):
    shapes = {"five_wide": np.array([-1, 160]), "seven_wide": np.array([-1, 224])}
    return model_of(TENSOR_PRODUCT, dtype, coupling=coupling, **shapes)


@both_types
@pytest.mark.parametrize("pairs", [PAIRS, 1, 0])
def test_a_tensor_product_is_one_kernel_of_its_terms(provider, dtype, pairs):
    coupling = sparse(15, 7, 0.2)
    coupling[:, 3] = 0
    feed = feed_of(dtype, pairs, x=[128], harmonics=[5], radial=[64])
    model, tolerance = tensor_product(dtype, coupling), TOLERANCES[dtype]
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=tolerance)
    (program,) = programs(welded)
    assert " dot " not in program
    assert len(re.findall("= mul ", program)) < 2 * np.count_nonzero(coupling) + 15
    assert "MatMul" not in standard_ops(welded)


@pytest.mark.parametrize("pairs", [PAIRS, 3000, 0])
def test_the_tensor_products_of_two_layers_share_a_plan(provider, pairs):
    model = tensor_product(np.float32, sparse(15, 7, 0.2))
    given = {value.name: value.name for value in (*model.graph.input, *model.graph.initializer)}
    given["x"] = "y"
    for node in list(model.graph.node):
        inputs = [given.get(name, f"{name}_2") for name in node.input]
        model.graph.node.append(node)
        twin = model.graph.node[-1]
        twin.name = twin.output[0] = f"{node.name}_2"
        twin.input[:] = inputs
    model.graph.output[0].name = "y_2"
    feed = feed_of(np.float32, pairs, x=[128], harmonics=[5], radial=[64])
    feed["radial"] /= 16
    ops = {"Compute": 2, "Group": 1}
    welded = check_parity(model, feed, provider, ops, tolerance=1e-3, deterministic=True)
    assert all(" plan " in program for program in programs(welded))


def test_a_term_that_is_left_out_spreads_no_nan(provider):
    coupling = np.eye(15, 7)
    feed = feed_of(np.float32, x=[128], harmonics=[5], radial=[64])
    feed["harmonics"][0, 4] = np.nan
    _, sums = run_kernels(weld(tensor_product(np.float32, coupling), provider), feed, provider)
    assert np.flatnonzero(np.isnan(sums)).tolist() == [4]


FILTERS = """(float[N,128] x, float[E,8] basis, float[E,1] cutoff, int64[E] src, int64[E] dst)
    => (float[E,128] y, float[E,8] to_basis, float[E,1] to_cutoff) <int64[1] last = {1}> {
        a = Gather(x, src) b = Gather(x, dst) raw = Gemm<transB = 1>(basis, w, bias)
        all = Mul(raw, cutoff) f0, f1, f2 = Split<axis = 1, num_outputs = 3>(all)
        m0 = Mul(a, f0) m1 = Mul(b, f1) m = Add(m0, m1) y = Mul(m, f2)
        ab = Mul(a, b) gradient = Concat<axis = 1>(a, ab, b)
        scaled = Mul(gradient, cutoff) to_basis = MatMul(scaled, w)
        both = Mul(gradient, raw) to_cutoff = ReduceSum(both, last) }"""


@both_types
def test_filters_of_several_layers_are_never_joined(provider, dtype):
    model = model_of(FILTERS, dtype, w=floats(384, 8), bias=floats(384))
    feed = feed_of(dtype, x=[128], basis=[8], cutoff=[1])
    welded = check_parity(model, feed, provider, None, tolerance=10 * TOLERANCES[dtype])
    assert standard_ops(welded).keys().isdisjoint({"Concat", "Split"})
    assert programs(welded)
    assert not any("384]" in program for program in programs(welded))


def test_the_gradient_of_joined_rows_is_scattered_in_pieces(provider):
    model = model_of(
        """(float[N,32] x, float[E,32] g, float[E,32] h, int64[E] src, int64[E] dst)
        => (float[N,32] to_src, float[N,32] to_dst) <int64[1] one = {1}> {
            gw = MatMul(g, w) hv = MatMul(h, v) both = Add(gw, hv)
            a, b = Split<axis = 1, num_outputs = 2>(both) i = Unsqueeze(src, one)
            j = Unsqueeze(dst, one) to_src = ScatterND<reduction = "add">(x, i, a)
            to_dst = ScatterND<reduction = "add">(x, j, b) }""",
        w=floats(32, 64),
        v=floats(32, 64, seed=1),
    )
    welded = check_parity(
        model, feed_of(np.float32, x=[32], g=[32], h=[32]), provider, None, tolerance=1e-4
    )
    assert sum(program.count(" dot ") for program in programs(welded)) == 4
    assert not any("64]" in program for program in programs(welded))


def test_a_matrix_for_each_edge_is_made_in_the_kernel_that_uses_it(provider):
    model = model_of(
        """(float[N,1,40] x, float[E,16] hidden, int64[E] src, int64[E] dst) => (float[E,1,8] y)
        <int64[3] matrices = {-1, 40, 8}> {
            a = Gather(x, src) b = Gather(x, dst) d = Sub(a, b) flat = Gemm(hidden, w, bias)
            m = Reshape(flat, matrices) y = MatMul(d, m) }""",
        w=floats(16, 320),
        bias=floats(320),
    )
    feed = feed_of(np.float32, x=[1, 40], hidden=[16])
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-3)
    assert standard_ops(welded).keys().isdisjoint({"Gemm", "MatMul"})


def test_long_work_on_narrow_rows_gets_a_kernel_of_its_own(provider):
    steps = " ".join(f"n{k + 1} = Sin(n{k})" for k in range(40))
    model = model_of(
        f"""(float[N,4] x, float[N,4] xs, float[N,64] xw, int64[E] src, int64[E] dst)
        => (float[E,64] y) {{
            n0 = Gather(x, src) {steps} a = Gather(xs, dst) b = Gather(xw, src)
            narrow = Concat<axis = 1>(n40, a, a, a, a, a, a, a, a, a, a, a, a, a, a, a)
            y = Mul(narrow, b) }}"""
    )
    feed = feed_of(np.float32, x=[4], xs=[4], xw=[64])
    assert not standard_ops(check_parity(model, feed, provider, {"Compute": 2}, tolerance=1e-5))


def test_on_a_device_a_crowded_product_that_narrows_stores_its_result(provider):
    layers = " ".join(
        f"""a{k} = MatMul(u{k}, w) e{k} = Exp(g) m{k} = Mul(a{k}, e{k}) s{k} = Add(e{k}, u{k})
        d{k} = Sub(m{k}, s{k}) t{k} = Tanh(d{k}) n{k} = MatMul(t{k}, v)"""
        for k in range(4)
    )
    inputs = ", ".join(f"float[E,128] u{k}" for k in range(4))
    model = model_of(
        f"""(float[N,20] x, float[N,128] xw, {inputs}, int64[E] src, int64[E] dst)
        => (float[N,20] y) <int64[1] last = {{-1}}> {{
            g = Gather(xw, src) {layers} total = Sum(n0, n1, n2, n3) i = Unsqueeze(dst, last)
            y = ScatterND<reduction = "add">(x, i, total) }}""",
        w=floats(128, 128) / 11,
        v=floats(128, 20) / 11,
    )
    welded = weld(model, "cuda", {"Compute": 2})
    assert [program.count(" = dot ") for program in programs(welded)] == [8, 0]
    feed = feed_of(np.float32, x=[20], xw=[128], **{f"u{k}": [128] for k in range(4)})
    assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 1e-4)


def gradients(outputs, body, dtype=np.float32, **weights):
    """`g` is the gradient of a convolution's result, on the edges."""
    return model_of(
        f"""(float[N,32] x, float[N,32] xg, float[E,32] radial, int64[E] src, int64[E] dst)
        => ({outputs}) <int64[1] one = {{1}}> {{
            a = Gather(x, src) g = Gather(xg, dst) i = Unsqueeze(src, one) m = Mul(g, radial)
            to_x = ScatterND<reduction = "add">(x, i, m) {body} }}""",
        dtype,
        **weights,
    )


def count_kernels(model, provider, dtype=np.float32, pairs=PAIRS, tolerance=None):
    feed = feed_of(dtype, pairs, x=[32], xg=[32], radial=[32])
    welded = check_parity(model, feed, provider, None, tolerance=tolerance or TOLERANCES[dtype])
    return len(programs(welded))


@both_types
@pytest.mark.parametrize("pairs", [PAIRS, 0])
def test_the_gradients_of_a_convolution_are_one_kernel(provider, dtype, pairs):
    body = "to_radial = Mul(g, a) s = Sub(g, a) to_cutoff = ReduceSum(s, one)"
    model = gradients("float[N,32] to_x, float[E,32] to_radial, float[E,1] to_cutoff", body, dtype)
    assert count_kernels(model, provider, dtype, pairs) == 1


def test_a_sibling_brings_forward_what_it_reads(provider):
    body = "late = CumSum(radial, one) y = Mul(g, late) early = CumSum(to_x, one)"
    assert count_kernels(gradients("float[N,32] early, float[E,32] y", body), provider) == 1


@pytest.mark.parametrize("table", ["to_x", "sums"])
def test_a_reader_of_the_same_rows_that_needs_the_result_stays_apart(provider, table):
    body = f"sums = CumSum(to_x, one) b = Gather({table}, dst) y = Mul(g, b)"
    assert count_kernels(gradients("float[N,32] sums, float[E,32] y", body), provider) == 2


@pytest.mark.parametrize(("index", "kernels"), [("src", 1), ("dst", 2)])
def test_siblings_scatter_by_one_index(provider, index, kernels):
    body = f'n = Mul(g, a) j = Unsqueeze({index}, one) y = ScatterND<reduction = "add">(xg, j, n)'
    assert count_kernels(gradients("float[N,32] to_x, float[N,32] y", body), provider) == kernels


def test_on_a_device_a_product_joins_no_sibling(provider):
    body = "n = Mul(g, a) y = MatMul(n, w)"
    model = gradients("float[N,32] to_x, float[E,32] y", body, w=floats(32, 32))
    assert count_kernels(model, provider, tolerance=1e-3) == 1 + (provider == "cuda")
    assert len(programs(weld(model, "cuda"))) == 2


def test_siblings_fill_kernels_up_to_their_limit_of_results(provider):
    outputs = ", ".join(f"float[E,32] y{k}" for k in range(20))
    body = " ".join(f"y{k} = Mul(g, w{k})" for k in range(20))
    weights = {f"w{k}": floats(32, seed=k) for k in range(20)}
    assert count_kernels(gradients(f"float[N,32] to_x, {outputs}", body, **weights), provider) == 2


def test_long_narrow_work_leaves_each_layers_sum_in_its_layer(provider):
    steps = " ".join(f"n{k + 1} = Sin(n{k})" for k in range(40))
    body = f"""p = Mul(g, a) first = ReduceSum(p, one)
        h = Gather(to_x, dst) q = Mul(h, a) second = ReduceSum(q, one)
        r = Mul(h, radial) to_input = ScatterND<reduction = "add">(xg, i, r)
        n0 = Add(first, second) {steps}"""
    model = gradients("float[N,32] to_input, float[E,1] n40", body)
    feed = feed_of(np.float32, x=[32], xg=[32], radial=[32])
    welded = check_parity(model, feed, provider, None, tolerance=1e-3)
    counts = [(text.count(" scatter "), text.count(" reduce ")) for text in programs(welded)]
    assert counts == [(1, 1), (1, 1), (0, 0)]


def linear_by_degree(channels):
    """Features of 3 and of 5 components have a matrix each."""
    lines = [
        f"""r{k} = Reshape(s{k}, shape{k}) t{k} = Transpose<perm = [0, 2, 1]>(r{k})
        p{k} = MatMul(t{k}, w{k}) y{k} = Tanh(p{k})"""
        for k in (3, 5)
    ]
    return model_of(
        f"""(float[N,{8 * channels}] x, int64[E] src, int64[E] dst)
        => (float[N,3,40] y3, float[N,5,40] y5) <int64[1] one = {{1}}> {{
            g = Gather(x, src) i = Unsqueeze(dst, one) sums = ScatterND<reduction = "add">(x, i, g)
            s3, s5 = Split<axis = 1>(sums, sizes) {" ".join(lines)} }}""",
        sizes=np.array([3, 5]) * channels,
        **{f"shape{k}": np.array([-1, channels, k]) for k in (3, 5)},
        **{f"w{k}": floats(channels, 40, seed=k) / channels for k in (3, 5)},
    )


@pytest.mark.parametrize(("channels", "left_to_stock"), [(32, 0), (96, 2)])
def test_on_a_device_products_beside_wide_rows_of_nodes_go_to_stock(
    provider, channels, left_to_stock
):
    model, feed = linear_by_degree(channels), feed_of(np.float32, x=[8 * channels])
    check_parity(model, feed, provider, None, tolerance=1e-3)
    assert "MatMul" not in standard_ops(weld(model, "cpu"))
    welded = weld(model, "cuda")
    assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 1e-3)
    assert standard_ops(welded)["MatMul"] == left_to_stock
    assert standard_ops(welded).keys().isdisjoint({"Split", "Transpose"})


CONTRACTION = """(float[N,1,16,16] x, float[E,20,16,1] weights, int64[E] src, int64[E] dst)
    => (float[E,16,20] y, float[E,1,16,16] back)
    <int64[2] flat = {-1, 320}, int64[4] square = {-1, 16, 20, 16}, int64[3] left = {-1, 1, 16},
     int64[3] right = {-1, 16, 20}, int64[3] result = {-1, 16, 20}, int64[1] first = {1}> {
        a = Gather(x, src) b = Gather(x, dst) d = Sub(a, b) outer = Mul(weights, d)
        turned = Transpose<perm = [0, 2, 1, 3]>(outer) rows = Reshape(turned, flat)
        made = MatMul(rows, u) m4 = Reshape(made, square)
        swapped = Transpose<perm = [0, 1, 3, 2]>(m4) r = Reshape(swapped, right)
        l = Reshape(d, left) p = MatMul(l, r) y = Reshape(p, result)
        t = Transpose<perm = [0, 2, 1, 3]>(m4) terms = Mul(t, weights)
        back = ReduceSum(terms, first)
    }"""


@both_types
@pytest.mark.parametrize("pairs", [5, 0])
def test_a_large_sparse_constant_costs_only_its_terms(provider, dtype, pairs):
    model = model_of(CONTRACTION, dtype, u=sparse(320, 320, 0.005))
    feed = feed_of(dtype, pairs, x=[1, 16, 16], weights=[20, 16, 1])
    welded = weld(model, provider)
    assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), TOLERANCES[dtype])
    assert standard_ops(welded).keys().isdisjoint({"MatMul", "ScatterElements"})
    assert max(np.prod(each.dims) for each in welded.graph.initializer) < 1000


def test_a_dense_constant_stays_a_product():
    result = ortweld.rewrite(model_of(CONTRACTION, u=sparse(320, 320, 0.1)))
    assert standard_ops(result.model)["MatMul"] == 1
    assert sum("transposed instead" in each.reason for each in result.report.applied) == 2


def test_a_layer_norm_gives_its_statistics_in_a_kernel(provider):
    model = model_of(
        """(float[N,24] x, int64[E] src, int64[E] dst)
        => (float[E,24] y, float[E,1] mean, float[E,1] inverse) {
            a = Gather(x, src) b = Gather(x, dst) m = Mul(a, b)
            y, mean, inverse = LayerNormalization(m, scale, shift) }""",
        scale=floats(24),
        shift=floats(24, seed=1),
    )
    feed = feed_of(np.float32, x=[24])
    assert not standard_ops(check_parity(model, feed, provider, {"Compute": 1}, tolerance=2e-5))


def test_a_flattened_product_keeps_the_rows_of_its_gather(provider):
    model = model_of(
        """(float[N,3,96] x, int64[E] src, int64[E] dst) => (float[E,3,96] y)
        <int64[2] flat = {-1, 96}, int64[3] apart = {-1, 3, 96}> {
            a = Gather(x, src) f = Reshape(a, flat) p = MatMul(f, w) b = Reshape(p, apart)
            c = Gather(x, dst) y = Mul(b, c) }""",
        w=floats(96, 96) / 10,
    )
    feed = feed_of(np.float32, x=(3, 96))
    welded = check_parity(model, feed, provider, {"Compute": 1}, tolerance=1e-4)
    assert re.search(r"dot f32\[\w+,3,96\]", programs(welded)[0])


def test_rows_that_are_padded_as_the_run_computes_are_gathered_in_a_kernel(provider):
    model = model_of(
        """(float[N,32] x, float[N,32] xs, int64[E] src, int64[E] dst) => (float[E,32] y)
        <int64[2] none = {0, 0}, int64[2] first = {1, 0}, int64[1] last = {-1},
         int64[1] width = {32}> {
            a = Shape(xs) b = Shape(x) c = Sub(a, b) d = Mul(c, first) p = Concat<axis = 0>(none, d)
            t = Pad(x, p) e = Shape(src) s = Concat<axis = 0>(e, width) u = Unsqueeze(src, last)
            i = Expand(u, s) g = GatherElements(t, i) h = Gather(xs, dst) y = Mul(g, h) }"""
    )
    feed = feed_of(np.float32, x=[32], xs=[32])
    feed["x"] = feed["x"][:-4]
    (program,) = programs(check_parity(model, feed, provider, {"Compute": 1}))
    assert program.count(" = gather ") == 2
