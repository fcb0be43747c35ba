"""The commands, their output and their exit codes."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest
from model_files import BF16, MESSAGES, PLAIN, parse, snapshot, write
from typer.testing import CliRunner

import ortweld
from ortweld.checking import benchmark
from ortweld.cli import commands, rewrite_view, terminal

HEAVY_SIDES = """
g (float[N, 32] x, bool c) => (float[N, 32] y) {
    a = MatMul(x, w)  t = Tanh(x)  b = MatMul(t, w)  y = Where(c, a, b)
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in.onnx")


def run(line, code=0):
    result = CliRunner().invoke(commands.app, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def run_json(line, code=0):
    return json.loads(run(f"{line} --json", code).stdout)


def test_fast_math_allows_what_can_lose_accuracy():
    write(
        Path("differences.onnx"),
        """g (float[N, 32] x, int64[E] i, int64[E] j) => (float[E, 32] y) {
            a = Gather(x, i)  b = Gather(x, j)  d = Sub(a, b)  y = MatMul(d, w) }""",
    )
    assert not run_json("explain differences.onnx --only algebra")["changed"]
    assert run_json("explain differences.onnx --only algebra --fast-math")["changed"]


def test_rewrite_verify_restore():
    output = run("rewrite in.onnx -o out.onnx --verify").stdout
    assert all(words in output for words in ("message-passing", "Passed", "Wrote out.onnx"))
    assert output.endswith("ortweld bench in.onnx out.onnx\n")
    assert run("verify in.onnx out.onnx").stdout.startswith("Passed")
    checked = run_json("verify in.onnx out.onnx --dim N=5 --seed 3")
    assert checked["passed"]
    assert checked["data_sets"][0]["x"] == [5, 32]
    assert run_json("restore out.onnx -o back.onnx")["inlined"] == 1
    assert "Inlined 0" in run("restore back.onnx -o back.onnx").stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gcn_dynamo", "gat_legacy", "bf16_gcn_legacy"])
def test_real_export(tmp_path, name):
    shutil.copy(Path(__file__).parents[2] / "models" / f"{name}.onnx", tmp_path / "in.onnx")
    assert run_json("rewrite in.onnx -o out.onnx --verify")["changed"]
    run("restore out.onnx -o back.onnx")
    onnx.checker.check_model("back.onnx")
    assert run_json("verify in.onnx back.onnx")["passed"]


def test_options_reach_the_rewriter(monkeypatch):
    seen, real = [], commands.rewrite_loaded
    monkeypatch.setattr(
        commands, "rewrite_loaded", lambda *a, **k: seen.append(a[1]) or real(*a, **k)
    )
    options = "--target cuda --skip plan --skip gather --deterministic --no-index-check"
    options += " --imitate bf16 --strategy vote --dim N=4 --shape x=4x32"
    run(f"rewrite in.onnx -o out.onnx {options}")
    run(f"explain in.onnx {options}")
    expected = ortweld.Options(
        target="cuda", skip=["plan", "gather"], deterministic=True, index_check=False,
        imitate="bf16", strategy="vote", dims={"N": 4}, shapes={"x": (4, 32)},
    )  # fmt: skip
    assert seen == [expected, expected]
    applied = run_json("explain in.onnx --only scatter")["applied"]
    assert {decision["rule"] for decision in applied} == {"scatter"}


def test_report_in_words(tmp_path):
    for name, text in {"plain": PLAIN, "bf16": BF16, "heavy": HEAVY_SIDES}.items():
        write(tmp_path / f"{name}.onnx", text)
    assert "Nothing to gain" in run("rewrite plain.onnx -o out.onnx").stdout
    assert "only with ortweld's library" in run("explain bf16.onnx --imitate bf16").stdout
    assert "can be captured" in run("explain plain.onnx --target cuda").stdout
    assert " us" in run("explain heavy.onnx --dim N=100000").stdout
    text = "g (float[N] x) => (int64[1, M] y) { y = NonZero(x) }"
    write(tmp_path / "dynamic.onnx", text)
    assert "y (NonZero)" in run("explain dynamic.onnx --target cuda").stdout


def test_explain_groups_reasons_that_differ_only_in_a_count(capsys):
    reasons = [f"it has {n} dimensions" for n in (9, 12, 10, 9)] + ["it is in float32"]
    declined = [ortweld.Decision("fuse", f"n{k}", "Add", text) for k, text in enumerate(reasons)]
    declined.append(ortweld.Decision("fuse", "own", "Compute", "it is in float32"))
    rewrite_view.show_decisions(ortweld.Report("cpu", declined=declined))
    assert [line.strip() for line in capsys.readouterr().out.splitlines()[1:5]] == [
        "fuse: it has 9 to 12 dimensions",
        "n0 (Add), n1 (Add), n2 (Add) and 1 more",
        "fuse: it is in float32",
        "n4 (Add), own",
    ]


@pytest.mark.parametrize("rule", sorted(set(ortweld.RULES) - {"tidy", "plan"}))
def test_the_summary_leaves_out_no_rule_that_gains(rule, capsys):
    applied = [ortweld.Decision(name, "y", "Add", "a reason") for name in ("fuse", rule)]
    rewrite_view.show_summary(ortweld.Report("cpu", applied=applied))
    assert f"({rule}, " in capsys.readouterr().out


def test_explain_counts_one_node_and_several_together(capsys):
    applied = [ortweld.Decision("fuse", "y", "Add", text) for text in ("1 node", "3 nodes")]
    rewrite_view.show_decisions(ortweld.Report("cpu", applied=applied))
    assert "fuse: 1 to 3 nodes\n" in capsys.readouterr().out


def test_explain_does_not_call_a_replaced_loop_declined(capsys):
    applied = [ortweld.Decision("scan", "h", "Loop", "it is one kernel")]
    declined = [ortweld.Decision("vectorize", name, "Loop", f"not {name}") for name in "hk"]
    rewrite_view.show_decisions(ortweld.Report("cpu", applied, declined))
    output = capsys.readouterr().out
    assert "not k" in output and "not h" not in output


def test_what_blocks_a_capture_is_grouped_and_names_no_op_of_ours(tmp_path):
    text = """g (float[N] x) => (float[N] y, int64[1, K] a, int64[1, M] b) {
        s = Shape(x)  n = Cast<to = 1>(s)  c = Less(x, n)  m = Neg(x)  y = Where(c, x, m)
        a = NonZero(x)  b = NonZero(y) }"""
    write(tmp_path / "in.onnx", text)
    output = run("explain in.onnx --target cuda").stdout
    assert "a (NonZero), b (NonZero): " in output
    assert "y (a kernel of ortweld's)" in output and "Compute" not in output


def test_failed_verification_writes_nothing(tmp_path, monkeypatch):
    wrong = write(tmp_path / "wrong.onnx", MESSAGES.replace('"add"', '"max"'))
    assert "Failed" in run("verify in.onnx wrong.onnx", 1).stdout
    real = commands.load
    monkeypatch.setattr(commands, "load", lambda source: real(wrong))
    before = snapshot(tmp_path)
    result = run_json("rewrite in.onnx -o in.onnx --verify", 1)
    assert (result["written"], result["verification"]["passed"]) == ([], False)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("explain in.onnx --target tpu", 2, "unknown target"),
        ("explain in.onnx --only everything", 2, "unknown rule"),
        ("explain in.onnx --pin x", 2, "NAME=VALUE"),
        ("explain in.onnx --pin x=high", 2, "NAME=VALUE"),
        ("explain in.onnx --shape x=4x?", 2, "NAME=SIZES"),
        ("verify in.onnx in.onnx --dim N", 2, "NAME=SIZE"),
        ("verify in.onnx in.onnx --tolerance nan", 2, "tolerance"),
        ("rewrite in.onnx -o out.onnx --inputs feed.npz", 2, "--verify"),
        ("rewrite absent.onnx -o out.onnx", 3, "does not exist"),
        ("restore . -o out.onnx", 3, "directory"),
        ("bench in.onnx absent.onnx", 3, "does not exist"),
    ],
)
def test_error_is_one_line(line, code, cause):
    (message,) = run(line, code).stderr.splitlines()
    assert cause in message
    assert cause in run_json(line, code)["error"]


@pytest.mark.parametrize(("error", "code"), [(KeyboardInterrupt, 130), (KeyError, 5)])
def test_unplanned_errors(monkeypatch, error, code):
    def fail(source):
        raise error

    monkeypatch.setattr(commands, "load", fail)
    assert len(run("explain in.onnx", code).stderr.splitlines()) == 1


def test_strict_fails_on_a_warning_and_writes_nothing(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "models" / "index_add_legacy.onnx", "lossy.onnx")
    assert (
        "repeated indices" in run("rewrite lossy.onnx -o out.onnx --strict --no-repair", 1).stderr
    )
    assert not (tmp_path / "out.onnx").exists()
    assert run_json("explain lossy.onnx --strict --no-repair", 1)["warnings"]
    run("rewrite lossy.onnx -o out.onnx --strict --verify")
    text = (
        "g (float[N] x) => (float[N] y) { never = Less(x, x)  n = Neg(x)  y = Where(never, x, n) }"
    )
    write(tmp_path / "in.onnx", text)
    run("verify in.onnx in.onnx")
    assert "both ways" in run("verify in.onnx in.onnx --strict", 1).stderr
    run("rewrite in.onnx -o other.onnx --verify --strict", 1)
    assert not (tmp_path / "other.onnx").exists()


@pytest.mark.parametrize(("a_ms", "code"), [(3.0, 0), (1.5, 1), (None, 1)])
def test_at_least(monkeypatch, a_ms, code):
    timings = (ms and benchmark.Timing(1, ms, ms, ms) for ms in (a_ms, 1.0))
    result = benchmark.Benchmark("cpu", *(benchmark.Contender("m", timing=t) for t in timings))
    monkeypatch.setattr(benchmark, "bench", lambda *args, **kwargs: result)
    run("bench in.onnx in.onnx --at-least 2", code)


def test_a_log_shows_progress(monkeypatch):
    real = commands.rewrite_loaded
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(
        commands, "rewrite_loaded", lambda *a, **k: time.sleep(0.5) or real(*a, **k)
    )
    assert " s: loading" in run("explain in.onnx").stderr


def test_model_text_is_inert(tmp_path):
    model = parse(MESSAGES)
    model.graph.node[-1].name = "[/bold]:smile:\x1b[2J\u202e"
    write(tmp_path / "in.onnx", model)
    assert r"[/bold]:smile:\x1b[2J\u202e" in run("explain in.onnx").stdout
    assert "\x1b" not in run("explain in.onnx --json").stdout
    model.graph.node[-1].input[0] = "ghost"
    write(tmp_path / "in.onnx", model)
    assert "\x1b" not in run("explain in.onnx", 3).stderr


def test_info_and_version():
    facts = run_json("info")
    assert facts["library"] == ortweld.library_path()
    assert "CPUExecutionProvider" in facts["providers"]
    assert ortweld.library_path() in run("info").stdout
    assert run("--version").stdout == f"ortweld {ortweld.__version__}\n"


@pytest.mark.slow
def test_without_onnxruntime():
    script = "import sys; sys.modules['onnxruntime'] = None; import ortweld.cli; ortweld.cli.main()"

    def launch(line):
        command = [sys.executable, "-c", script, *line.split()]
        return subprocess.run(command, capture_output=True, text=True)

    assert launch("rewrite in.onnx -o out.onnx").returncode == 0
    result = launch("verify in.onnx out.onnx")
    assert result.returncode == 4
    assert "pip install onnxruntime" in result.stderr


def test_usage():
    """Some releases of typer break on these with a newer click."""
    assert "rewrite" in run("--help").stdout
    assert "--target" in run("rewrite --help").stdout
    assert "Missing" in run("rewrite in.onnx", 2).output
    assert "Missing" in run("verify in.onnx", 2).output
