"""Other threads may wait for the GPU, load models or capture graphs while a model runs."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import onnx
import pytest
from harness import (
    MODELS,
    assert_all_same,
    floats,
    indices,
    parse,
    session,
    stock,
    weld,
)
from rules import test_device_if, test_device_loop, test_heavy_branches

THREAD_LOCAL_CAPTURE = 1


def conditional():
    model = test_heavy_branches.branching("uneven", "If")
    welded = weld(model, "cuda", test_heavy_branches.ON_DEVICE)
    return model, welded, list(test_heavy_branches.feeds())


def device_if():
    model = test_device_if.gated("nested")
    return model, test_device_if.on_device(model), list(test_device_if.feeds())


def device_loop():
    model = test_device_loop.built(test_device_loop.NESTED)
    return model, test_device_loop.on_device(model), list(test_device_loop.feeds("nested"))


def graph_network():
    model = onnx.load(MODELS / "gat_legacy.onnx")
    feeds = [{"x": floats(n, 64), "edge_index": indices(n, 2, 8 * n)} for n in (5, 300, 40_000)]
    return model, weld(model, "cuda"), feeds


def large_reduction():
    model = onnx.load(MODELS / "cond_elementwise_dynamo.onnx")
    return model, weld(model, "cuda"), [{"x": floats(900, 1024) + shift} for shift in (1, -1)]


CASES = [conditional, device_if, device_loop, graph_network, large_reduction]


def small_model():
    return parse("(float x) => (float y) { y = Neg(x) }")


def waiting_for_the_device():
    """This is what Optimum does around each run."""
    return session(small_model(), "cuda").io_binding().synchronize_inputs


def loading_models():
    model = small_model()
    return lambda: session(model, "cuda")


def loading_and_running_a_device_if():
    _, welded, feeds = device_if()
    return lambda: session(welded, "cuda").run(None, feeds[0])


@contextmanager
def repeated_meanwhile(action):
    done = threading.Event()

    def repeat():
        action()
        while not done.is_set():
            action()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        future.result()


def call_driver(function, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments) == 0, function


@contextmanager
def capture_in_another_thread():
    """As torch.compile captures. CUDA fails it if any thread waits for the whole device."""
    context = ctypes.c_void_p()
    stream = ctypes.c_void_p()
    graph = ctypes.c_void_p()
    non_blocking = 1

    def begin():
        call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        call_driver("cuCtxSetCurrent", context)
        call_driver("cuStreamCreate", ctypes.byref(stream), non_blocking)
        call_driver("cuStreamBeginCapture_v2", stream, THREAD_LOCAL_CAPTURE)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(begin).result()
        try:
            yield
        finally:
            thread.submit(call_driver, "cuStreamEndCapture", stream, ctypes.byref(graph)).result()


@pytest.mark.parametrize("case", [conditional, device_if, device_loop])
@pytest.mark.parametrize(
    "neighbour", [waiting_for_the_device, loading_models, loading_and_running_a_device_if]
)
def test_loads_and_first_runs_beside_a_busy_thread(cuda, case, neighbour):
    model, welded, feeds = case()
    expected = [stock(model, feed) for feed in feeds]
    with repeated_meanwhile(neighbour()):
        for _ in range(3):
            runner = session(welded, cuda)
            for feed, wanted in zip(feeds, expected, strict=True):
                assert_all_same(runner.run(None, feed), wanted, 2e-4)


@pytest.mark.parametrize("case", CASES)
def test_no_run_spoils_another_thread_s_capture(cuda, case):
    model, welded, feeds = case()
    runner = session(welded, cuda, use_tf32=1)
    with capture_in_another_thread():
        results = [runner.run(None, feed) for feed in feeds]
    for feed, result in zip(feeds, results, strict=True):
        assert_all_same(result, stock(model, feed), 3e-2)


def test_other_options_cost_a_device_if_one_wait_for_the_device(cuda):
    model, welded, feeds = device_if()
    runner = session(welded, cuda, use_tf32=0)
    runner.run(None, feeds[1])  # it takes the side that computes nothing
    with capture_in_another_thread():
        results = [runner.run(None, feed) for feed in feeds]
    for feed, result in zip(feeds, results, strict=True):
        assert_all_same(result, stock(model, feed), 2e-4)


def test_a_wait_for_the_device_does_spoil_such_a_capture(cuda):
    """So the tests above can fail."""
    with pytest.raises(AssertionError, match="cuStreamEndCapture"), capture_in_another_thread():
        ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()
