"""The commands. Those that run models import what they need late, so the others start sooner."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import ortweld
from ortweld.cli import check_view, rewrite_view, terminal
from ortweld.cli import parameters as p
from ortweld.cli.installation import describe_installation, show_installation
from ortweld.cli.terminal import ExitCode, one_line_errors, progress_line, show_json
from ortweld.errors import OptionError
from ortweld.rewriter import Options, Report
from ortweld.rewriter.files import load, rewrite_loaded, staged
from ortweld.rewriter.files.rewriting import leftover_warnings
from ortweld.rewriter.restore import restore_to_files

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_SAME_IN_OPTIONS = (
    *("target", "only", "skip", "deterministic", "imitate"),
    *("strategy", "fast_math", "repair", "standard_ops"),
)


def _print_version(asked: bool) -> None:
    if asked:
        terminal.say(f"ortweld {ortweld.__version__}")
        raise typer.Exit


@app.callback(
    epilog="Exit codes: 0 done, 1 a check failed, 2 bad usage, 3 bad model, "
    "4 something is missing or cannot be written, 5 a bug, 130 interrupted."
)
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Rewrite ONNX models so that ONNX Runtime runs scatters, conditions and bf16 at full speed."""


def _options(context: typer.Context) -> Options:
    """From the parameters that `rewrite` and `explain` share."""
    given = context.params
    if given["repair"] is False and given["repair_node"]:
        raise OptionError("--no-repair rules out --repair-node")
    return Options(
        index_check=not given["no_index_check"],
        dims=p.parse_dims(given["dim"]),
        pin=p.parse_pins(given["pin"]),
        shapes=p.parse_shapes(given["shape"]),
        repair_nodes=given["repair_node"] or (),
        **{name: given[name] for name in _SAME_IN_OPTIONS},
    )


def _gate(strict: bool, warnings: list[str]) -> None:
    if strict and warnings:
        _fail(f"--strict allows no warning, and there was one: {warnings[0]}")


def _fail(reason: str) -> None:
    terminal.say(f"failed: {reason}", "red", stderr=True)
    raise typer.Exit(ExitCode.MISMATCH)


@app.command()
def rewrite(
    context: typer.Context,
    source: p.Source,
    output: p.Output,
    target: p.Target = "cpu",
    only: p.Only = None,
    skip: p.Skip = None,
    deterministic: p.Deterministic = False,
    no_index_check: p.NoIndexCheck = False,
    imitate: p.Imitate = None,
    strategy: p.Strategy = "auto",
    fast_math: p.FastMath = False,
    dim: p.Dims = None,
    pin: p.Pins = None,
    shape: p.Shapes = None,
    repair: p.Repair = None,
    repair_node: p.RepairNodes = None,
    standard_ops: p.StandardOps = False,
    verify: p.Verify = False,
    inputs: p.Inputs = None,
    tolerance: p.Tolerance = None,
    strict: p.Strict = False,
    as_json: p.Json = False,
) -> None:
    """Rewrite a model, and show what changed."""
    with one_line_errors(as_json):
        options = _options(context)
        if not verify and (inputs or tolerance is not None):
            raise OptionError("--inputs and --tolerance are for --verify")
        verification, files = None, []
        with progress_line() as progress:
            loaded = load(source)
            result = rewrite_loaded(loaded, options, progress, will_be_saved=True)
            progress("writing")
            with staged(result.model, output, loaded.weight_files) as draft:
                if verify:
                    verification = ortweld.verify(
                        source, draft.path, target, dims=options.dims,
                        inputs=inputs, tolerance=tolerance, progress=progress,
                    )  # fmt: skip
                warnings = result.report.warnings + (verification.warnings if verification else [])
                if (verification is None or verification.passed) and not (strict and warnings):
                    files = draft.commit()
                    result.report.warnings += leftover_warnings(files)
        if as_json:
            checked = verification and verification.to_dict()
            written = list(map(str, files))
            show_json({**result.report.to_dict(), "written": written, "verification": checked})
        else:
            rewrite_view.show_summary(result.report)
            if verification:
                check_view.show_verification(verification)
            rewrite_view.show_files(files)
            if files:
                _show_next_step(result.report, source, files[0], verify)
        _gate(strict, result.report.warnings or warnings)
        if not files:
            raise typer.Exit(ExitCode.MISMATCH)


def _show_next_step(report: Report, source: Path, output: Path, is_verified: bool) -> None:
    models = shlex.join([str(source), str(output)])
    if report.declined and not report.changed:
        terminal.say(f"To see why: ortweld explain {shlex.quote(str(source))}")
    elif report.changed and source.resolve() != output.resolve():
        if not is_verified:
            terminal.say(f"To check it: ortweld verify {models}")
        terminal.say(f"To time it: ortweld bench {models}")


@app.command()
def explain(
    context: typer.Context,
    source: p.Source,
    target: p.Target = "cpu",
    only: p.Only = None,
    skip: p.Skip = None,
    deterministic: p.Deterministic = False,
    no_index_check: p.NoIndexCheck = False,
    imitate: p.Imitate = None,
    strategy: p.Strategy = "auto",
    fast_math: p.FastMath = False,
    dim: p.Dims = None,
    pin: p.Pins = None,
    shape: p.Shapes = None,
    repair: p.Repair = None,
    repair_node: p.RepairNodes = None,
    standard_ops: p.StandardOps = False,
    strict: p.Strict = False,
    as_json: p.Json = False,
) -> None:
    """Say what a rewrite would change, what it would leave, and why. Writes nothing."""
    with one_line_errors(as_json):
        options = _options(context)
        with progress_line() as progress:
            report = rewrite_loaded(load(source), options, progress, will_be_saved=True).report
        if as_json:
            show_json(report.to_dict())
        else:
            rewrite_view.show_decisions(report)
        _gate(strict, report.warnings)


@app.command()
def verify(
    a: p.Original,
    b: p.Rewritten,
    target: p.RunTarget = None,
    inputs: p.Inputs = None,
    dim: p.Dims = None,
    seed: p.Seed = 0,
    tolerance: p.Tolerance = None,
    strict: p.Strict = False,
    as_json: p.Json = False,
) -> None:
    """Check that the rewritten model gives the original's results."""
    with one_line_errors(as_json):
        with progress_line() as progress:
            result = ortweld.verify(
                a, b, target, inputs=inputs, dims=p.parse_dims(dim),
                seed=seed, tolerance=tolerance, progress=progress,
            )  # fmt: skip
        if as_json:
            show_json(result.to_dict())
        else:
            check_view.show_verification(result)
            terminal.show_some([f"  repaired: {repair}" for repair in result.repairs])
        if not result.passed:
            raise typer.Exit(ExitCode.MISMATCH)
        _gate(strict, result.warnings)


@app.command()
def bench(
    a: p.Original,
    b: p.Rewritten,
    target: p.RunTarget = None,
    inputs: p.Inputs = None,
    dim: p.Dims = None,
    seed: p.Seed = 0,
    seconds: p.Seconds = 2.0,
    threads: p.Threads = 0,
    at_least: p.AtLeast = None,
    as_json: p.Json = False,
) -> None:
    """Time both models in turns, and show their memory and their costliest nodes."""
    from ortweld.checking import benchmark

    with one_line_errors(as_json):
        if at_least is not None and not 0 < at_least < float("inf"):
            raise OptionError(f"--at-least takes a factor above 0, not {at_least}")
        with progress_line() as progress:
            result = benchmark.bench(
                a, b, target, inputs=inputs, dims=p.parse_dims(dim),
                seed=seed, seconds=seconds, threads=threads, progress=progress,
            )  # fmt: skip
        if as_json:
            show_json(result.to_dict())
        else:
            check_view.show_benchmark(result)
        if at_least is not None and (result.speedup or 0) < at_least:
            found = "unknown" if result.speedup is None else f"{result.speedup:.3g}"
            _fail(f"the speed-up is {found}, and --at-least asks for {at_least:g}")


@app.command()
def restore(
    source: p.Source, output: p.Output, strict: p.Strict = False, as_json: p.Json = False
) -> None:
    """Turn a rewritten model back into standard ONNX."""
    with one_line_errors(as_json):
        with progress_line() as progress:
            progress("restoring")
            inlined, files = restore_to_files(source, output)
        warnings = leftover_warnings(files)
        if as_json:
            show_json({"inlined": inlined, "written": list(map(str, files)), "warnings": warnings})
        else:
            terminal.say(f"Inlined {terminal.count(inlined, 'ortweld node')}.")
            rewrite_view.show_warnings(warnings)
            rewrite_view.show_files(files)
        _gate(strict, warnings)


@app.command()
def info(as_json: p.Json = False) -> None:
    """Show the versions, what was built, the library's path and the providers."""
    with one_line_errors(as_json):
        (show_json if as_json else show_installation)(describe_installation())
