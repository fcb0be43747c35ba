"""A scatter into another's result, or into a bound cache, copies nothing."""

import math
import mmap
import re
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from harness import (
    assert_same,
    check_parity,
    floats,
    indices,
    parse,
    session,
    sum_tolerance,
    type_name,
    weld,
)
from ir_evaluator import compute_model, program_of

pytestmark = pytest.mark.kernel


def chain(links=4, outputs="", reads="x", reduction="add"):
    inputs = "".join(f", int64[E{k},1] from{k}, int64[E{k},1] to{k}" for k in range(links))
    body = "".join(
        f"""g{k} = GatherND({reads.format(k)}, from{k}) m{k} = Abs(g{k})
        y{k + 1} = ScatterND<reduction = "{reduction}">(y{k}, to{k}, m{k}) """
        for k in range(links)
    )
    return parse(f"""(float[N,8] x {inputs}) => (float[N,8] y {outputs})
        {{ y0 = Softmax(x) {body} y = Softmax(y{links}) }}""")


def chain_feed(links=4, rows=40, edges=25):
    pairs = (f"{end}{k}" for k in range(links) for end in ("from", "to"))
    return {"x": floats(rows, 8)} | {
        x: indices(rows, edges, 1, seed=k) for k, x in enumerate(pairs)
    }


@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("edges", [0, 25, 70_000])
def test_a_chain_of_scatters_updates_one_tensor(provider, reduction, edges):
    ops = {"Compute": 1, "ComputeInPlace": 3}
    model, feed = chain(reduction=reduction), chain_feed(edges=edges)
    tolerance = 0.05 if edges > 25 and provider == "cuda" else max(sum_tolerance(provider), 1e-6)
    check_parity(model, feed, provider, ops, tolerance=tolerance)


def test_a_start_that_others_read_is_kept(provider):
    ops = {"Compute": 2, "ComputeInPlace": 2}
    check_parity(chain(outputs=", float[N,8] y2"), chain_feed(), provider, ops, tolerance=1e-5)
    check_parity(chain(reads="y{}"), chain_feed(), provider, {"Compute": 4}, tolerance=1e-5)


@pytest.mark.parametrize(
    "lines",
    [
        ["gather f32 %0 %1", "scatter f32 %0 %3 %1 add", "output %4"],
        ["scatter f32 %2 %0 %1 add", "output %3"],
        ["scatter f32 %0 %2 %1 add", "gather f32 %3 %1", "output %3 %4"],
        ["scatter f32 %0 %2 %1 add", "output %3 %0"],
        ["neg f32 %0", "output %3"],
    ],
)
def test_a_program_that_would_read_what_it_overwrites_is_refused(lines):
    model = compute_model(program_of("input f32", "input i64", "input f32", *lines))
    model.graph.node[0].op_type = "ComputeInPlace"
    with pytest.raises(Exception, match="must be a scatter into the first input"):
        session(model)


def decoder(places, dtype):
    """It writes a token's keys as PyTorch exports a static cache, and reads one place back."""
    name = type_name(dtype)
    return parse(f"""({name}[1,2,{places},64] past, int64[1,1] at, {name}[1,1,2,64] keys)
        => ({name}[1,2,{places},64] present, {name}[] y) <int64[1] first = {{0}}> {{
        t = Transpose<perm = [2,0,1,3]>(past) s = ScatterND(t, at, keys)
        present = Transpose<perm = [1,2,0,3]>(s)
        g = Gather<axis = 2>(present, first) y = Neg(g) }}""")


def bind_as_the_manual_does(binding, cache):
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    (code,) = re.findall(r"```python\n(def bind_cache.*?)```", page, re.DOTALL)
    exec(code, names := {})
    names["bind_cache"](binding, "past", "present", cache)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_bound_cache_is_written_in_place(provider, dtype):
    # Pages that nothing has written are not resident, so a copy would show.
    places = 1 << 19 if provider == "cpu" else 16
    shape = (1, 2, places, 64)
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize)
    cache = ort.OrtValue.ortvalue_from_numpy(np.frombuffer(memory, dtype).reshape(shape), provider)
    runner = session(weld(decoder(places, dtype), provider, {"ScatterElements": 1}), provider)
    binding = runner.io_binding()
    bind_as_the_manual_does(binding, cache)
    binding.bind_output("y")
    keys, before = floats(3, 1, 1, 2, 64, dtype=dtype), resident_bytes()
    for at in range(3):
        binding.bind_cpu_input("at", np.array([[at]]))
        binding.bind_cpu_input("keys", keys[at])
        runner.run_with_iobinding(binding)
    assert provider == "cuda" or resident_bytes() - before < len(memory) / 4
    assert_same(binding.get_outputs()[1].numpy().ravel(), -keys[0].ravel())
    assert_same(cache.numpy()[0, :, :3], keys[:, 0, 0].swapaxes(0, 1))
    assert not cache.numpy()[0, :, 3:16].any()
