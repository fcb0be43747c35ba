"""A TopK or a NonZero joins the arithmetic on all pairs before it."""

import numpy as np
import pytest
from harness import (
    CapturedRun,
    assert_all_same,
    check_gpu_memory,
    check_parity,
    floats,
    parse,
    programs,
    reasons,
    run_kernels,
    skip_before,
    standard_ops,
    stock,
    weld,
)
from ir_evaluator import compute_model, feed_of, program_of

import ortweld
from ortweld import _native

ONE = {"Compute": 1}


def lattice(*shape, reach=3, seed=0):
    """Sums of these are exact in any order, and many are equal."""
    return np.random.default_rng(seed).integers(-reach, reach + 1, shape).astype(np.float32)


def neighbours(depth, k, settings="", product="MatMul(q, t)"):
    return parse(
        f"""(float[B,N,{depth}] q, float[B,M,{depth}] p, float[B,1,M] lengths)
        => (float[B,N,{k}] v, int64[B,N,{k}] i) <int64[1] k = {{{k}}}, float two = {{2}}> {{
            t = Transpose<perm=[0,2,1]>(p)
            inner = {product}
            twice = Mul(inner, two)
            scores = Sub(twice, lengths)
            v, i = TopK{settings}(scores, k)
        }}"""
    )


def clouds(batch, rows, columns, depth):
    points = lattice(batch, columns, depth, seed=1)
    return {"q": lattice(batch, rows, depth), "p": points, "lengths": (points**2).sum(-1)[:, None]}


@pytest.mark.parametrize(
    ("depth", "k", "largest"), [(3, 20, 1), (64, 16, 0), (1, 1, 1), (35, 33, 0), (250, 64, 1)]
)
def test_neighbours_by_a_product_with_ties_as_on_stock(provider, depth, k, largest):
    model = neighbours(depth, k, f"<largest={largest}>")
    welded = check_parity(model, clouds(2, 70, 150, depth), provider, ONE, tolerance=1e-9)
    assert not standard_ops(welded)
    # One row, as many columns as are kept, rows that are cut into segments, and no rows.
    cut = [(1, 3, 8200), (5, 9, 1100), (1, 40, 2100)]
    for sizes in [(3, 1, 300), (1, 200, k), *cut, (2, 0, 70), (0, 5, 70)]:
        feed = clouds(*sizes, depth)
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 1e-9)


# Stacks of small matrices, of which the last is short, single rows, and rows of one matrix that
# fill several tasks.
FEW_POINTS = [(301, 2, 2), (99, 5, 3), (50, 16, 16), (7, 17, 33), (400, 1, 19), (2, 500, 4)]
FEW_POINTS += [(3, 2, 70), (5, 2, 256), (5, 2, 257), (3, 1, 1025), (2, 90, 47), (2, 90, 48)]


@pytest.mark.parametrize(("depth", "k", "largest"), [(3, 1, 0), (3, 2, 1), (20, 2, 0), (40, 2, 1)])
def test_neighbours_among_few_points(provider, depth, k, largest):
    model = neighbours(depth, k, f"<largest={largest}>")
    welded = weld(model, provider, ONE)
    for sizes in FEW_POINTS:
        feed = clouds(*sizes, depth)
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 1e-9)


def close_pairs(points, others, bounds):
    return parse(
        f"""(float[{points}] q, float[{others}] p, float[{bounds}] least) => (int64[3,E] y) {{
            inner = MatMul(q, p)
            close = Greater(inner, least)
            y = NonZero(close)
        }}"""
    )


@pytest.mark.parametrize("bounds", ["B", 1])
def test_each_set_of_points_has_its_own_bound(provider, bounds):
    model = close_pairs("B,N,3", "B,3,M", f"{bounds},1,1")
    welded = weld(model, provider, ONE)
    for batch, rows, columns in FEW_POINTS:
        feed = {"q": lattice(batch, rows, 3), "p": lattice(batch, 3, columns, seed=1)}
        feed["least"] = lattice(batch if bounds == "B" else 1, 1, 1, seed=2)
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed))


@pytest.mark.parametrize("depth", [3, 40])
@pytest.mark.parametrize("batches", [("B", "B"), ("B", 1), (1, "B")])
def test_pairs_of_few_points_whose_coordinates_lie_apart(provider, depth, batches):
    left, right = batches
    model = close_pairs(f"{left},N,{depth}", f"{right},{depth},M", "B,N,1")
    welded = weld(model, provider, ONE)
    for batch, rows, columns in FEW_POINTS:
        feed = {
            "q": lattice(batch if left == "B" else 1, rows, depth),
            "p": lattice(batch if right == "B" else 1, depth, columns, seed=1),
            "least": lattice(batch, rows, 1, seed=2),
        }
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed))


@pytest.mark.parametrize("batches", [("5,1", "1,7"), ("5,7", "7"), ("2,1,3,1", "1,4,1,5")])
def test_few_points_in_batches_that_broadcast(provider, batches):
    model = parse(
        f"""(float[{batches[0]},N,1] a, float[{batches[1]},1,M] b) => (int64[?,?] y) {{
            less = Less(a, b)
            y = NonZero(less)
        }}"""
    )
    welded = weld(model, provider, ONE)
    left, right = ([int(size) for size in batch.split(",")] for batch in batches)
    for rows, columns in [(1, 3), (3, 1), (4, 5), (30, 20)]:
        feed = {"a": lattice(*left, rows, 1), "b": lattice(*right, 1, columns, seed=1)}
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed))


def squared_distances(depth, tail, more_inputs=""):
    return parse(
        f"""(float[B,N,1,{depth}] a, float[B,1,M,{depth}] b{more_inputs})
        => (float[B,N,2] v, int64[B,N,2] i)
        <int64[1] last = {{-1}}, int64[1] k = {{2}}> {{
            d = Sub(a, b)
            distance = ReduceSumSquare<keepdims=0>(d, last)
            {tail}
            v, i = TopK<largest=0>(scores, k)
        }}"""
    )


@pytest.mark.parametrize("depth", [1, 3, 37])
def test_distances_among_few_points(provider, depth):
    model = squared_distances(depth, "scores = Sqrt(distance)")
    welded = weld(model, provider, ONE)
    for batch, rows, columns in FEW_POINTS:
        feed = {"a": lattice(batch, rows, 1, depth), "b": lattice(batch, 1, columns, depth, seed=1)}
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 1e-6)


def test_a_short_distance_leaves_the_product_to_the_features(provider):
    tail = "inner = MatMul(q, p)  scores = Sub(distance, inner)"
    model = squared_distances(3, tail, ", float[B,N,20] q, float[B,20,M] p")
    feed = {"a": lattice(2, 30, 1, 3), "b": lattice(2, 1, 40, 3, seed=1)}
    feed |= {"q": lattice(2, 30, 20), "p": lattice(2, 20, 40, seed=1)}
    assert not standard_ops(check_parity(model, feed, provider, ONE, tolerance=1e-9))


def test_a_gemm_is_a_product_too(provider):
    model = parse(
        """(float[N,9] x) => (int64[N,3] i) <int64[1] k = {3}> {
            scores = Gemm<transB=1>(x, x)
            v, i = TopK(scores, k)
        }"""
    )
    assert not standard_ops(check_parity(model, {"x": lattice(50, 9)}, provider, ONE))


@pytest.mark.parametrize("rows", ["N", 40])
@pytest.mark.parametrize(
    "mask",
    [
        "mask = Trilu(near, one)",
        "lower = Trilu<upper=0>(d)  mask = Less(lower, zero)",
        "eye = EyeLike<k=-2>(d)  other = Equal(eye, zero)  mask = And(near, other)",
    ],
)
def test_triangles_and_diagonals_are_not_stored(provider, rows, mask):
    model = parse(
        f"""(float[{rows},1] a, float[50] b) => (int64[2,E] y)
        <int64 one = {{1}}, float zero = {{0}}> {{
            d = Sub(a, b)
            near = Less(d, zero)
            {mask}
            y = NonZero(mask)
        }}"""
    )
    welded = check_parity(model, {"a": floats(40, 1), "b": floats(50)}, provider, ONE)
    assert standard_ops(welded).keys() <= {
        "Shape",
        "Gather",
        "Squeeze",
        "Unsqueeze",
        "Range",
        "Add",
    }


def test_an_einsum_is_a_product_too(provider):
    model = neighbours(5, 4, product='Einsum<equation="bnd,bmd->bnm">(q, p)')
    welded = check_parity(model, clouds(2, 30, 40, 5), provider, ONE, tolerance=1e-9)
    assert not standard_ops(welded)


def test_too_few_columns_fail_the_run(provider):
    welded = weld(neighbours(3, 8), provider, ONE)
    with pytest.raises(Exception, match="cannot select 8 of 7 elements"):
        run_kernels(welded, clouds(1, 5, 7, 3), provider)


def test_it_can_be_captured(cuda):
    model, feed = neighbours(8, 5), clouds(1, 40, 2000, 8)
    expected = stock(model, feed)
    run = CapturedRun(weld(model, cuda, ONE), feed, expected)
    for _ in range(3):
        assert_all_same(run(feed), expected, 1e-9)


def test_the_gpu_holds_no_tensor_of_all_pairs(cuda):
    """One would take 64 MB."""
    model = neighbours(8, 5)
    check_gpu_memory(model, weld(model, cuda, ONE), clouds(1, 4096, 4096, 8), 8 << 20, 1e-9)


def outer_product(k, largest):
    return parse(
        f"""(float[N,1] a, float[M] b) => (float[N,{k}] v, int64[N,{k}] i) <int64[1] k = {{{k}}}> {{
            scores = Mul(a, b)
            v, i = TopK<largest={largest}>(scores, k)
        }}"""
    )


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [1, 7, 40])
def test_special_scores_rank_as_on_stock(provider, k, largest):
    skip_before(1, 30)  # older releases leave a NaN wherever their heap has it
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -2, 3], np.float32)
    a = np.array([[1], [-1], [0], [np.nan], [np.inf]] * 4, np.float32)
    model = outer_product(k, largest)
    for columns in (k + 1, 40, 3000):
        feed = {"a": a, "b": np.random.default_rng(0).choice(special, columns)}
        check_parity(model, feed, provider, ONE, fallback=False)


@pytest.mark.parametrize("slope", [1, -1])
def test_scores_in_order(provider, slope):
    feed = {"a": np.ones((3, 1), np.float32), "b": slope * np.arange(5000, dtype=np.float32)}
    check_parity(outer_product(20, 1), feed, provider, ONE)


def distances(last, batch="", keeps=0):
    squeeze = "Squeeze(kept, last)" if keeps else "Identity(kept)"
    return parse(
        f"""(float[{batch}N,3] a, float[{batch}M,3] b, float[3] box) => (int64[?,?] y)
        <int64[1] rows = {{-2}}, int64[1] columns = {{-3}}, int64[1] last = {{-1}},
            int64[1] k = {{4}}, float cutoff = {{5}}, float zero = {{0}}> {{
            p = Unsqueeze(a, rows)
            q = Unsqueeze(b, columns)
            d = Sub(p, q)
            f = Div(d, box)
            r = Round(f)
            shift = Mul(r, box)
            v = Sub(d, shift)
            kept = ReduceSumSquare<keepdims={keeps}>(v, last)
            d2 = {squeeze}
            {last}
        }}"""
    )


RADIUS = """near = Less(d2, cutoff)
    other = Greater(d2, zero)
    both = And(near, other)
    y = NonZero(both)"""


def points(*batch, rows=50, columns=70):
    a, b = lattice(*batch, rows, 3, reach=9), lattice(*batch, columns, 3, reach=9, seed=1)
    return {"a": a, "b": b, "box": np.array([8, 9, 11], np.float32)}


@pytest.mark.parametrize("keeps", [0, 1])
@pytest.mark.parametrize(("declared", "batch"), [("", ()), ("B,3,", (2, 3))])
def test_a_radius_graph(provider, declared, batch, keeps):
    model = distances(RADIUS, declared, keeps)
    welded = check_parity(model, points(*batch), provider, ONE)
    assert standard_ops(welded) == {"Unsqueeze": 2}
    for rows, columns in [(1, 1), (70, 7), (9, 20), (0, 9), (9, 0), (2, 9000), (400, 1030)]:
        feed = points(*batch, rows=rows, columns=columns)
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed))


def test_no_tensor_holds_all_pairs():
    (text,) = programs(weld(distances(RADIUS), "cpu", ONE))
    kernels = _native.Program.parse(text).show_kernels([[50, 1, 3], [1, 70, 3], [3]])
    tensors = [line for line in kernels.splitlines() if line.startswith("t")]
    assert "selection kernel" in kernels
    assert all(line.count("s") < 2 for line in tensors), kernels


def test_a_nonzero_keeps_a_model_from_being_captured():
    report = ortweld.rewrite(distances(RADIUS), "cuda").report
    assert "depends on the data" in report.capture_blockers[0]


def test_the_nearest_by_distance(provider):
    model = distances("w, y = TopK<largest=0>(d2, k)")
    check_parity(model, points(), provider, ONE)


def test_scores_that_are_read_elsewhere_stay_in_memory(provider):
    model = parse(
        """(float[N,1] a, float[M] b) => (int64[2,E] y, float[N,M] d) {
            d = Sub(a, b)
            positive = Relu(d)
            y = NonZero(positive)
        }"""
    )
    welded = check_parity(model, {"a": floats(30, 1), "b": floats(90)}, provider, ONE)
    assert standard_ops(welded) == {"Sub": 1}


def test_a_mask_of_graphs_and_a_product_before_a_nonzero(provider):
    model = parse(
        """(float[N,6] x, int64[N,1] row, int64[N] column) => (int64[2,E] y) <float least = {4}> {
            t = Transpose<perm=[1,0]>(x)
            inner = MatMul(x, t)
            close = Greater(inner, least)
            same = Equal(row, column)
            both = And(close, same)
            y = NonZero(both)
        }"""
    )
    graph = np.arange(300) // 40
    feed = {"x": lattice(300, 6), "row": graph[:, None], "column": graph}
    assert not standard_ops(check_parity(model, feed, provider, ONE))


def test_an_unsorted_topk_is_taken_if_its_order_never_shows(provider):
    model = parse(
        """(float[N,1] a, float[M] b) => (float[N,1] y) <int64[1] k = {5}, int64[1] last = {-1}> {
            scores = Mul(a, b)
            v, i = TopK<sorted=0>(scores, k)
            y = ReduceMin(v, last)
        }"""
    )
    check_parity(model, {"a": floats(30, 1), "b": floats(90)}, provider, ONE)


@pytest.mark.parametrize(
    "distance",
    [
        "square = Mul(d, d)  distance = ReduceSum<keepdims=0>(square, last)",
        "square = Pow(d, two)  distance = ReduceSum<keepdims=0>(square, last)",
        "distance = ReduceL2<keepdims=0>(d, last)",
    ],
)
def test_distances_between_wide_points(provider, distance):
    model = parse(
        f"""(float[B,1,M,37] b, float[B,N,1,37] a) => (float[B,N,6] v, int64[B,N,6] i)
        <int64[1] last = {{-1}}, int64[1] k = {{6}}, float two = {{2}}> {{
            d = Sub(b, a)
            {distance}
            v, i = TopK<largest=0>(distance, k)
        }}"""
    )
    welded = weld(model, provider, ONE)
    assert not standard_ops(welded)
    for batch, rows, columns in [(2, 75, 1100), (1, 1, 6), (3, 2, 64)]:
        feed = {"b": lattice(batch, 1, columns, 37), "a": lattice(batch, rows, 1, 37, seed=1)}
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 1e-6)
        kernels = _native.Program.parse(programs(welded)[0]).show_kernels(
            [x.shape for x in feed.values()]
        )
        assert kernels.count("kernel") == 1


def test_points_that_are_repeated_are_read_in_place(provider):
    model = parse(
        """(float[40,1,2] a, float[1,50,2] b) => (int64[40,3] i) <int64[3] wide = {1,50,1},
            int64[3] all = {40,50,2}, int64[1] last = {-1}, int64[1] k = {3}> {
            p = Tile(a, wide)
            q = Expand(b, all)
            d = Sub(p, q)
            distance = ReduceL1<keepdims=0>(d, last)
            v, i = TopK<largest=0>(distance, k)
        }"""
    )
    feed = {"a": lattice(40, 1, 2), "b": lattice(1, 50, 2, seed=1)}
    assert not standard_ops(check_parity(model, feed, provider, ONE))


def test_a_ball_query_sorts_nothing(provider):
    model = parse(
        """(float[N,1] a, float[90] b) => (int64[N,8] y) <int64 zero = {0}, int64 one = {1},
            int64 size = {90}, int64[1] all = {90}, int64[1] start = {0}, int64[1] end = {8},
            int64[1] last = {-1}> {
            far = Greater(a, b)
            numbers = Range(zero, size, one)
            near = Where(far, size, numbers)
            sorted, order = TopK<largest=0>(near, all)
            y = Slice(sorted, start, end, last)
        }"""
    )
    welded = check_parity(model, {"a": 2 * floats(30, 1), "b": floats(90)}, provider, ONE)
    assert "topk f32" in programs(welded)[0]
    assert "TopK" not in standard_ops(welded)


@pytest.mark.parametrize("columns", [3, 40])
def test_a_sort_of_any_length_stops_where_its_readers_do(columns):
    model = parse(
        """(float[N,M] x) => (int64[N,?] y) <int64[1] start = {1}, int64[1] end = {5}> {
            all = Shape<start=1>(x)
            v, i = TopK(x, all)
            y = Slice(i, start, end, start)
        }"""
    )
    welded = check_parity(model, {"x": lattice(6, columns)}, "cpu", {})
    assert "Min" in standard_ops(welded)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (neighbours(3, 65), "k is not a fixed number from 1 to 64"),
        (neighbours(3, 4, "<axis=1>"), "along the last axis"),
        (neighbours(3, 4, "<sorted=0>"), "it is unsorted"),
    ],
)
def test_refusals(model, reason):
    assert reason in reasons(model)


def test_a_few_queries_are_left_to_stock_on_cuda():
    assert "too few rows" in reasons(neighbours(8, 4), "cuda", dims={"B": 1, "N": 16})


def test_a_topk_of_a_layer_is_no_candidate():
    model = parse(
        """(float[N,M] x, float[M] b) => (float[N,2] v, int64[N,2] i) <int64[1] k = {2}> {
            scores = Add(x, b)
            v, i = TopK(scores, k)
        }"""
    )
    assert not ortweld.rewrite(model, "cpu").report.changed


@pytest.mark.parametrize(
    ("lines", "error"),
    [
        (("topk f32 %0 65 1", "output %1"), "must be from 1 to 64"),
        (("argtopk i32 %0 3 1", "output %1"), "argtopk i64"),
        (("nonzero i64 %0", "output %1"), "not bool"),
        (("topk f32 %0 3 1", "neg f32 %1", "output %2"), "can only be an output"),
    ],
)
def test_bad_programs_are_refused(lines, error):
    with pytest.raises(_native.ProgramError, match=error):
        program_of("input f32[N,M]", *lines)


def test_each_result_may_be_asked_for_twice(provider):
    program = program_of(
        "input f32[N,M]", "topk f32 %0 2 1", "argtopk i64 %0 2 1", "output %1 %1 %2 %2"
    )
    x = floats(5, 9)
    order = np.argsort(-x)[:, :2]
    values = np.take_along_axis(x, order, 1)
    found = run_kernels(compute_model(program), feed_of([x]), provider)
    assert_all_same(found, [values, values, order, order])


@pytest.mark.parametrize("model", [neighbours(35, 33), distances(RADIUS)])
def test_its_cuda_source_compiles(model):
    (text,) = programs(weld(model, "cuda", ONE))
    source = _native.render_cuda(_native.Program.parse(text))[-1]
    assert _native.compile_cuda(source, 90).wait().startswith(b"\x7fELF")
