"""The library finds an NVRTC, and gives each GPU code that it can run. Most of this needs none."""

import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import check_parity, floats, parse

from ortweld import _native

PROGRAM = "ortweld 2\n%0 = input f32\n%1 = mul f32 %0 %0\n%2 = add f32 %1 %0\noutput %2"


def code_for(capability):
    return _native.compile_cuda(
        *_native.render_cuda(_native.Program.parse(PROGRAM)), capability
    ).wait()


def test_a_known_gpu_gets_machine_code():
    assert code_for(90).startswith(b"\x7fELF")


@pytest.mark.parametrize(("capability", "nearest"), [(79, 75), (109, 100), (129, 120)])
def test_an_unknown_gpu_gets_the_nearest_ptx(capability, nearest):
    code = code_for(capability).decode()
    assert f".target sm_{nearest}\n" in code
    # The driver would be free to contract these if they named no rounding.
    assert "mul.rn.f32" in code
    assert "add.rn.f32" in code


def test_too_old_a_gpu_is_named():
    with pytest.raises(_native.ProgramError, match=r"no code for a GPU of compute capability 3\.5"):
        code_for(35)


def source_of(factor):
    return f'extern "C" __global__ void scale(int* x) {{ *x *= {factor}; }}'


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ORTWELD_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_each_of_many_threads_gets_the_code_of_its_own_source(cache):
    factors = [1001 + 2 * (k % 5) for k in range(20)]
    with ThreadPoolExecutor(8) as threads:
        codes = threads.map(lambda n: _native.compile_cuda(source_of(n), 79).wait(), factors)
        for factor, code in zip(factors, codes, strict=True):
            assert f", {factor};" in code.decode()
    assert len(list(cache.iterdir())) == 5


def test_equal_sources_compile_once_while_one_is_held(cache):
    held = _native.compile_cuda(source_of(3), 90)
    code = held.wait()
    (entry,) = cache.iterdir()
    entry.unlink()
    assert _native.compile_cuda(source_of(3), 90).wait() == code
    assert not entry.exists()


def test_a_reserve_starts_whole_when_one_of_it_is_awaited(cache):
    first, second = (_native.compile_cuda(source_of(n), 90, reserve=1) for n in (11, 13))
    other = _native.compile_cuda(source_of(15), 90, reserve=2)
    _native.compile_cuda(source_of(17), 90).wait()
    assert len(list(cache.iterdir())) == 1
    first.wait()
    deadline = time.monotonic() + 60
    while len(list(cache.glob("*.kernel"))) < 3 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(list(cache.iterdir())) == 3
    assert second.wait() != other.wait()


def test_code_on_disk_is_used_unless_it_is_damaged(cache):
    """No compilation is held, so none stays in memory."""
    code = _native.compile_cuda(source_of(7), 90).wait()
    (entry,) = cache.iterdir()
    whole, written = entry.read_bytes(), entry.stat().st_ino
    assert _native.compile_cuda(source_of(7), 90).wait() == code
    assert entry.stat().st_ino == written
    entry.write_bytes(whole[:-99])
    assert _native.compile_cuda(source_of(7), 90).wait() == code
    assert entry.read_bytes() == whole


def test_a_failure_reaches_every_wait_and_no_other_source(cache):
    bad = _native.compile_cuda(source_of("unknown"), 90)
    good = _native.compile_cuda(source_of(5), 90)
    for _ in range(2):
        with pytest.raises(_native.ProgramError, match=r'NVRTC failed: .*"unknown" is undefined'):
            bad.wait()
    assert good.wait().startswith(b"\x7fELF")


def run_script(*parts):
    script = "\n".join(map(textwrap.dedent, ["from ortweld import _native", *parts]))
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


# More than the threads can finish before the script goes on.
MANY = f"""
    import ctypes, os
    (source,) = _native.render_cuda(_native.Program.parse({PROGRAM!r}))
    pending = [_native.compile_cuda(f"{{source}} // {{k}}", 90) for k in range(300)]
"""


@pytest.mark.slow
def test_exit_finishes_what_has_begun_and_drops_the_rest(cache):
    """The C library's exit frees no Python object, as in a server that keeps its sessions."""
    run_script(MANY, "ctypes.CDLL(None).exit(0)")
    names = [entry.name for entry in cache.iterdir()]
    assert len(names) < 300
    assert all(name.endswith(".kernel") for name in names)


@pytest.mark.slow
def test_a_forked_child_neither_hangs_nor_harms_its_parent(cache):
    run_script(
        MANY,
        """
        if os.fork() == 0:
            try:
                pending[-1].wait()
            except _native.ProgramError as error:
                ctypes.CDLL(None).exit("after a fork" not in str(error))
            os._exit(1)
        assert os.wait()[1] == 0
        assert pending[-1].wait()
        """,
    )


def test_ptx_runs(cuda, monkeypatch, tmp_path):
    """The driver read the variable when it started, so only ortweld's programs heed it here."""
    monkeypatch.setenv("CUDA_FORCE_PTX_JIT", "1")
    monkeypatch.setenv("ORTWELD_CACHE_DIR", str(tmp_path))
    model = parse(
        """(float[N] x, bool[N] c) => (float[N] y) <float k = {1.2345}> {
            m = Mul(x, k) a = Add(m, x) y = Where(c, a, x) }"""
    )
    check_parity(model, {"x": floats(999), "c": floats(999, seed=1) > 0}, cuda, {"Compute": 1})
    (entry,) = tmp_path.iterdir()
    assert b"\n.target sm_" in entry.read_bytes()
