"""GridSample joins a row kernel, with the arithmetic before it and the sums after it."""

import itertools

import numpy as np
import onnxruntime as ort
import pytest
from harness import (
    CapturedRun,
    assert_all_same,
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

from ortweld import _native
from ortweld.customops.library import PROVIDERS

ONE = {"Compute": 1}
SETTINGS = list(itertools.product(("linear", "nearest"), ("zeros", "border", "reflection"), (0, 1)))


def places(*shape, reach=1.4, seed=2):
    return np.random.default_rng(seed).uniform(-reach, reach, (*shape, 2)).astype(np.float32)


def weighted_sum(channels, mode="linear", padding="zeros", aligns=0, points=3):
    return parse(
        f"""(float[N,{channels},H,W] x, float[N,Q,{points},2] at, float[N,1,Q,{points}] w)
        => (float[N,{channels},Q] y) <int64[1] last = {{-1}}> {{
            s = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligns}>(x, at)
            m = Mul(s, w)
            y = ReduceSum<keepdims=0>(m, last)
        }}"""
    )


def feed_for(channels, batch=2, height=5, width=7, queries=33, points=3):
    return {
        "x": floats(batch, channels, height, width),
        "at": places(batch, queries, points, reach=3.5),
        "w": floats(batch, 1, queries, points, seed=1),
    }


@pytest.mark.parametrize(("mode", "padding", "aligns"), SETTINGS)
def test_every_mode_with_its_weights_and_sum(provider, mode, padding, aligns):
    model = weighted_sum(19, mode, padding, aligns)
    welded = check_parity(model, feed_for(19), provider, ONE, tolerance=1e-5)
    assert standard_ops(welded).keys() <= {"Squeeze", "Unsqueeze", "Transpose"}


@pytest.mark.parametrize("channels", [1, 2, 32, 71])
def test_any_sizes_with_one_node(provider, channels):
    """Few points in a large image are read in place, and others from a copy."""
    model = weighted_sum(channels, padding="border")
    welded = weld(model, provider, ONE)
    for sizes in [(1, 1, 1, 1), (3, 1, 9, 700), (2, 40, 50, 2), (1, 6, 1, 40), (2, 4, 4, 0)]:
        feed = feed_for(channels, *sizes)
        assert_all_same(run_kernels(welded, feed, provider), stock(model, feed), 1e-4)


@pytest.mark.parametrize(("mode", "padding", "aligns"), SETTINGS)
def test_wild_coordinates_give_what_stock_gives(provider, mode, padding, aligns):
    skip_before(1, 28)  # older releases convert them to integers unchecked
    wild = [np.nan, np.inf, -np.inf, 1e30, -1e30, 3e38, 1e18, -1e10, 3e7, -3e7, 1e5, -100.3, 1, -1]
    pairs = list(itertools.product([*wild, 0.3], repeat=2))
    model = weighted_sum(2, mode, padding, aligns, points=1)
    welded = weld(model, provider)
    oracle = ort.InferenceSession(model.SerializeToString(), providers=[PROVIDERS[provider]])
    for height, width in [(3, 5), (1, 2)]:
        feed = feed_for(2, 1, height, width, len(pairs), 1)
        feed["at"] = np.array(pairs, np.float32).reshape(1, -1, 1, 2)
        assert_all_same(run_kernels(welded, feed, provider), oracle.run(None, feed), 1e-4)


def test_padding_never_reads_a_pixel_that_is_not_finite(provider):
    feed = feed_for(4)
    feed["x"][:, :, 0, 0] = np.nan
    feed["x"][:, :, -1, -1] = np.inf
    check_parity(weighted_sum(4), feed, provider, ONE, tolerance=1e-5)


def deformable_attention(batch):
    levels = [(6, 8), (3, 4)]
    body = "".join(
        f"""
        flat{k} = Reshape(v{k}, flat_shape{k})
        planes{k} = Transpose<perm=[0,2,1]>(flat{k})
        image{k} = Reshape(planes{k}, image_shape{k})
        sampled{k} = GridSample(image{k}, at{k})
        level{k} = Unsqueeze(sampled{k}, before_last)"""
        for k in range(2)
    )
    shapes = "".join(
        f"int64[3] flat_shape{k} = {{0,{h * w},48}}, int64[4] image_shape{k} = {{-1,16,{h},{w}}}, "
        for k, (h, w) in enumerate(levels)
    )
    return parse(
        f"""(float[{batch},60,3,16] value, float[N,50,4,2] at0, float[N,50,4,2] at1,
            float[N,1,50,8] w) => (float[N,16,50] y)
        <{shapes} int64[2] sizes = {{48,12}}, int64[1] before_last = {{-2}}, int64[1] last = {{-1}},
            int64[4] merged = {{0,0,0,8}}> {{
            v0, v1 = Split<axis=1>(value, sizes)
            {body}
            stack = Concat<axis=-2>(level0, level1)
            all = Reshape(stack, merged)
            m = Mul(all, w)
            y = ReduceSum<keepdims=0>(m, last)
        }}""".replace("[N,", "[6," if batch == 2 else "[N,")
    )


def attention_feed():
    at = {f"at{k}": places(6, 50, 4, seed=k) for k in range(2)}
    return {"value": floats(2, 60, 3, 16), **at, "w": floats(6, 1, 50, 8)}


@pytest.mark.parametrize("batch", [2, "B"])
def test_deformable_attention_reads_its_heads_in_place(provider, batch):
    welded = check_parity(
        deformable_attention(batch), attention_feed(), provider, ONE, tolerance=1e-5
    )
    assert programs(welded)[0].count("sample") == 2
    assert standard_ops(welded)["Transpose"] == 1


def test_it_can_be_captured(cuda):
    model, feed = deformable_attention(2), attention_feed()
    expected = stock(model, feed)
    run = CapturedRun(weld(model, cuda, ONE), feed, expected)
    for _ in range(3):
        assert_all_same(run(feed), expected, 1e-5)


def test_lookups_in_a_pyramid_follow_one_another_in_one_kernel(provider):
    lookups = "".join(
        f"""
        centre{k} = Reshape(at{k}, centres)
        fine{k} = Add(centre{k}, window)
        coarse{k} = Mul(fine{k}, half)
        a{k} = GridSample<align_corners=1>(x0, fine{k})
        b{k} = GridSample<align_corners=1>(x1, coarse{k})
        c{k} = Reshape(a{k}, maps)
        d{k} = Reshape(b{k}, maps)
        y{k} = Concat<axis=-1>(c{k}, d{k})
        step{k} = Slice(y{k}, start, end, last)
        small{k} = Mul(step{k}, half)
        at{k + 1} = Add(at{k}, small{k})"""
        for k in range(2)
    )
    model = parse(
        f"""(float[N,1,8,8] x0, float[N,1,4,4] x1, float[B,4,5,2] at0, float[3,3,2] window)
        => (float[B,4,5,18] y1) <int64[4] centres = {{-1,1,1,2}}, int64[4] maps = {{-1,4,5,9}},
            float half = {{0.5}}, int64[1] start = {{8}}, int64[1] end = {{10}},
            int64[1] last = {{-1}}> {{ {lookups} }}"""
    )
    feed = {"x0": floats(60, 1, 8, 8), "x1": floats(60, 1, 4, 4), "at0": places(3, 4, 5)}
    feed["window"] = places(3, 3, reach=0.3)
    welded = check_parity(model, feed, provider, ONE, tolerance=1e-4)
    assert programs(welded)[0].count("sample") == 4


@pytest.mark.parametrize("size", [(48, 64), (55, 127), (4, 5)])
def test_the_levels_of_a_pyramid(provider, size):
    model = parse(
        f"""(float[N,1,{size[0]},{size[1]}] x, float[N,3,3,2] at) => (float[N,1,3,3] y) {{
            half = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)
            quarter = AveragePool<kernel_shape=[2,2], strides=[2,2]>(half)
            a = GridSample(half, at)
            b = GridSample(quarter, at)
            y = Add(a, b)
        }}"""
    )
    feed = {"x": floats(40, 1, *size), "at": places(40, 3, 3)}
    welded = check_parity(model, feed, provider, {"Compute": 3}, tolerance=1e-5)
    assert not standard_ops(welded)


def test_planes_that_are_added_and_scaled_by_channel(provider):
    model = parse(
        """(float[N,5,H,W] a, float[N,5,H,W] b, float[N,1,Q,2] at, float[5,1,1] scale)
        => (float[N,5,1,Q] y, float[N,5,1,Q] s) {
            s = GridSample(a, at)
            t = GridSample<padding_mode="border">(b, at)
            u = Mul(t, scale)
            y = Add(s, u)
        }"""
    )
    feed = {"a": floats(2, 5, 4, 6), "b": floats(2, 5, 4, 6, seed=3), "at": places(2, 1, 90)}
    feed["scale"] = floats(5, 1, 1)
    welded = check_parity(model, feed, provider, None, tolerance=1e-5)
    assert "GridSample" not in standard_ops(welded)


@pytest.mark.parametrize("keeps", [0, 1])
def test_a_cost_volume_sums_over_the_channels(provider, keeps):
    model = parse(
        f"""(float[N,24,H,W] x, float[N,Q,9,2] at, float[N,24,Q,1] other)
        => (float[N,{"1," * keeps}Q,9] y) <int64[1] channels = {{1}}> {{
            s = GridSample(x, at)
            m = Mul(s, other)
            y = ReduceMean<keepdims={keeps}>(m, channels)
        }}"""
    )
    feed = {"x": floats(2, 24, 6, 7), "at": places(2, 30, 9), "other": floats(2, 24, 30, 1)}
    welded = check_parity(model, feed, provider, ONE, tolerance=1e-5)
    assert standard_ops(welded).keys() <= {"Transpose", "Unsqueeze"}


def lone(image="float[N,3,H,W]", grid="float[N,P,Q,2]", settings=""):
    rank = image.count(",") + 1
    result = f"{image.split('[')[0]}[{','.join('?' * rank)}]"
    return parse(f"({image} x, {grid} at) => ({result} y) {{ y = GridSample{settings}(x, at) }}")


def test_a_lone_sample_gains_only_on_the_cpu():
    feed = {"x": floats(2, 3, 9, 8), "at": places(2, 11, 13)}
    model = lone(settings="<align_corners=1>")
    check_parity(model, feed, "cpu", ONE, tolerance=1e-6)
    assert "no sum after it" in reasons(model, "cuda")


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lone(settings='<mode="cubic">'), "neither bilinear nor nearest"),
        (lone("double[N,3,H,W]", "double[N,P,Q,2]"), "only float32"),
        (lone("float[N,3,D,H,W]", "float[N,O,P,Q,3]"), "not known to be in 2-D"),
        (lone(), "no sum after it"),
        (lone("float[N,C,H,W]"), "a fixed number of channels"),
        (lone("float[1,3,8,8]", "float[1,4,4,2]"), "too few samples"),
    ],
)
def test_refusals(model, reason):
    assert reason in reasons(model)


SAMPLE = ("input f32[N,2,H,W]", "input f32[M,P,Q,2]", "sample f32 %0 %1 0 1 0", "output %2")


def test_an_image_without_pixels_gives_zeros(provider):
    feed = feed_of([floats(2, 2, 0, 3), places(2, 3, 4)])
    (result,) = run_kernels(compute_model(program_of(*SAMPLE)), feed, provider)
    assert result.shape == (2, 3, 4, 2)
    assert not result.any()


def test_batches_that_differ_fail_the_run(provider):
    feed = feed_of([floats(2, 2, 3, 3), places(3, 3, 4)])
    with pytest.raises(Exception, match=r"cannot sample \[2,2,3,3\] at \[3,3,4,2\]"):
        run_kernels(compute_model(program_of(*SAMPLE)), feed, provider)


@pytest.mark.parametrize("settings", ["0 3 0", "0 0", "-1 0 0"])
def test_bad_settings_are_refused(settings):
    with pytest.raises(_native.ProgramError, match="setting"):
        program_of(*SAMPLE[:2], f"sample f32 %0 %1 {settings}", "output %2")


def test_its_cuda_source_compiles():
    (text,) = programs(weld(deformable_attention(2), "cuda", ONE))
    (source,) = _native.render_cuda(_native.Program.parse(text))
    assert _native.compile_cuda(source, 90).wait().startswith(b"\x7fELF")
