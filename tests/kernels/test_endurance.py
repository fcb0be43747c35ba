"""Long-running servers: many threads, many runs, many loads, and the kernel cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import MODELS, assert_all_same, floats, indices, parse, session, stock, weld


def graph_feed(nodes, seed=0):
    return {
        "x": floats(nodes, 64, seed=seed),
        "edge_index": indices(nodes, 2, 8 * nodes, seed=seed),
    }


def welded(name, provider):
    return weld(onnx.load(MODELS / f"{name}.onnx"), provider)


@pytest.mark.slow
@pytest.mark.kernel
@pytest.mark.parametrize("name", ["gcn_dynamo", "gat_legacy", "cond_elementwise_dynamo"])
def test_eight_threads_share_a_session(provider, name):
    runner = session(welded(name, provider), provider)
    feeds = [
        {"x": floats(40 * k + 1, 1024, seed=k) + (-1) ** k}
        if "cond" in name
        else graph_feed(90 * k + 5, k)
        for k in range(8)
    ]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: runner.run(None, feed), feeds * 12))
    expected = [stock(onnx.load(MODELS / f"{name}.onnx"), feed) for feed in feeds]
    for result, wanted in zip(results, expected * 12, strict=True):
        assert_all_same(result, wanted, 2e-5)


@pytest.mark.kernel
def test_sessions_with_equal_programs_come_and_go_independently(provider):
    def scaled(factor):
        model = parse(
            f"""(float[N] x, bool[N] c) => (float[N] y) <float k = {{{factor}}}> {{
                m = Mul(x, k) y = Where(c, m, x) }}"""
        )
        return session(weld(model, provider, {"Compute": 1}), provider)

    feed = {"x": floats(9), "c": np.ones(9, bool)}
    first, second = scaled(0.0), scaled(0.0)
    del first
    for factor in (-0.0, *range(1, 20), 1):
        assert_all_same(scaled(factor).run(None, feed), [feed["x"] * factor])
    assert_all_same(second.run(None, feed), [feed["x"] * 0.0])


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def growth(action, times):
    for _ in range(times // 10):
        action()
    before = resident_megabytes()
    for _ in range(times):
        action()
    return resident_megabytes() - before


def test_memory_is_flat_over_runs(provider):
    runner, feed = session(welded("bf16_gcn_dynamo", provider), provider), graph_feed(8)
    assert growth(lambda: runner.run(None, feed), 10_000) < 2


@pytest.mark.slow
def test_memory_is_flat_over_loads(provider):
    original, feed = onnx.load(MODELS / "gcn_dynamo.onnx"), graph_feed(8)
    on_stock, ours = (
        growth(lambda model=model: session(model, provider).run(None, feed), 200)
        for model in (original, welded("bf16_gcn_dynamo", provider))
    )
    print(f"growth in MB: stock {on_stock:.1f}, rewritten {ours:.1f}")
    assert ours < max(on_stock, 0) + 8


LOAD_AND_RUN = """
import sys, numpy, ortweld
session = ortweld.InferenceSession(sys.argv[1], providers=["CUDAExecutionProvider"])
print(session.run(None, {"x": numpy.full((1, 1024), 4, "f")})[0].max())
"""


def run_in_new_processes(cache, count=1):
    command = [sys.executable, "-c", LOAD_AND_RUN, str(MODELS / "where_sqrt_dynamo.onnx")]
    environment = os.environ | {"ORTWELD_CACHE_DIR": str(cache)}
    processes = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(count)
    ]
    assert [process.communicate()[0].split()[-1] for process in processes] == [b"3.0"] * count


def test_kernel_cache_is_shared_reused_and_mended(cuda, tmp_path):
    run_in_new_processes(tmp_path, 3)
    (entry,) = tmp_path.iterdir()
    whole, written = entry.read_bytes(), entry.stat().st_mtime_ns
    run_in_new_processes(tmp_path)
    assert entry.stat().st_mtime_ns == written
    entry.write_bytes(whole[:-900] + bytes(100) + whole[-800:-20] + b"damage" + whole[-14:])
    run_in_new_processes(tmp_path)
    assert b"damage" not in entry.read_bytes()[-20:]


def test_unwritable_kernel_cache_only_costs_time(cuda, tmp_path):
    (tmp_path / "file").touch()
    run_in_new_processes(tmp_path / "file" / "cache")
