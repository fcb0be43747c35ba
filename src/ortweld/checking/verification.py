"""Checks that two models give the same results."""

import copy
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from ortweld.checking import runners
from ortweld.checking.comparer import Comparer, Verification
from ortweld.checking.datasets import Search
from ortweld.checking.feeds import GENERATED, FeedMaker
from ortweld.checking.input_files import Inputs, read_feeds
from ortweld.checking.judging import Excuse, Judge
from ortweld.checking.memory import OutOfMemory
from ortweld.checking.oracle import Oracle
from ortweld.checking.randomness import fix_draws
from ortweld.checking.runners import RunError, Runner
from ortweld.checking.subject import Analysis, load_lightly, metadata_of, repaired_like, target_of
from ortweld.customops.library import onnxruntime_release
from ortweld.customops.schemas import DOMAIN, IMITATED_KEY
from ortweld.errors import ModelError, OptionError
from ortweld.rewriter.analysis.definitions import lacks_definitions, needs_library
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.files import LoadedModel, PathLike, other_tools, protos
from ortweld.rewriter.narrow_types import NARROW, SMALL_FLOATS
from ortweld.rewriter.old_runtimes import (
    OLDEST_RUNTIME_WITH_OVERLOADS,
    REFUSAL,
    overloaded_ops,
    unguarded_ops,
)
from ortweld.rewriter.restore import restore
from ortweld.rewriter.running import Progress
from ortweld.rewriter.targets import TARGETS

_REPAIRED = "the original was given the same repairs of exporter bugs"
# Stock lacks a kernel, the opset lacks the type, or PyTorch wrote complex128 for bf16.
_ABOUT_TYPES = re.compile(r"NOT_IMPLEMENTED|Type 'tensor\((bfloat16|float[48]e\w+)\)'|complex128")


def verify(
    a: PathLike | bytes,
    b: PathLike | bytes,
    target: str | None = None,
    *,
    inputs: Inputs | None = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    progress: Progress = lambda stage: None,
) -> Verification:
    """Compare the original `a` with the rewritten `b`, run on `target` with and without kernels.

    Raises ModelError if `a` does not load or run, and SetupError if memory runs out.
    """
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise OptionError(f"the tolerance cannot be {tolerance}")
    progress("loading")
    try:
        with tempfile.TemporaryDirectory(prefix="ortweld-") as folder:
            first = load_lightly(a, Path(folder, "a.weights").resolve())
            second = load_lightly(b, Path(folder, "b.weights").resolve())
            return _verify(first, second, target, inputs, dims or {}, seed, tolerance, progress)
    except MemoryError as error:
        raise OutOfMemory.after(error) from error


def _verify(
    given: LoadedModel,
    second: LoadedModel,
    target: str | None,
    inputs: Inputs | None,
    dims: Mapping[str, int],
    seed: int,
    tolerance: float | None,
    progress: Progress,
) -> Verification:
    first, repairs = repaired_like(given, second.proto)
    target = target_of(second.proto, target)
    draws = fix_draws(first.proto, second.proto)
    analysis = Analysis.of(first, second.proto)
    notes = [_REPAIRED] if repairs else []
    if analysis.pinned:
        notes.append(f"the original was given the pinned values of {list(analysis.pinned)}")
    if draws:
        notes.append("both models' random nodes were given the same fixed draws")
    source = (
        FeedMaker(analysis.model, analysis.facts, dims, seed)
        if inputs is None
        else read_feeds(inputs, analysis.model, analysis.pinned, notes)
    )
    progress("loading the models into ONNX Runtime")
    cannot_load = f"cannot load {first.label} to compare with"
    try:
        oracle = Oracle(first.proto, analysis.pinned)
    except RunError as error:
        raise ModelError(f"{cannot_load}: {error}") from error
    judge = Judge(analysis, oracle, tolerance, target)
    result = Verification(
        target, judge.loosest_tolerance, oracle.name, notes=notes, repairs=repairs
    )
    candidates = _load_candidates(result, second)
    if not candidates and not oracle.stock_error:
        return result
    if not candidates and not _lacks_only_narrow_types(analysis, oracle):
        raise ModelError(f"{cannot_load}: {oracle.stock_error}")

    comparer = Comparer(result, judge, candidates, progress)
    search = Search(analysis, comparer)
    try:
        if isinstance(source, FeedMaker):
            search.compare_generated(source)
        else:
            search.compare_given(source)
    except RunError as error:
        if inputs is None and not candidates:
            raise ModelError(f"{cannot_load}: {oracle.stock_error}") from error
        number = len(result.data_sets) + 1
        data = GENERATED if inputs is None else f"these inputs (data set {number})"
        raise ModelError(f"{first.label} does not run on {data}: {error}") from error
    result.oracle = oracle.name
    if oracle.stock_error:
        cause = oracle.stock_error.rpartition(" : ")[2]
        notes.append(f"the original ran node by node, since ONNX Runtime cannot run it: {cause}")
    if candidates:
        result.conditions = search.finder.conditions
        _report_on_rounding(result, comparer.excuses, is_generated=inputs is None)
        _report_on_conditions(result, analysis)
    return result


def _lacks_only_narrow_types(analysis: Analysis, oracle: Oracle) -> bool:
    """Then the rewritten model ought to load, although stock does not load the original."""
    has_narrow_types = analysis.facts.has_any(NARROW | SMALL_FLOATS.keys())
    return has_narrow_types and bool(_ABOUT_TYPES.search(oracle.stock_error or ""))


def _report_on_rounding(result: Verification, excuses: list[Excuse], is_generated: bool) -> None:
    def name(chosen: list[Excuse]) -> tuple[str, str]:
        worst = max(chosen, key=lambda excuse: excuse.distance)
        others = len({excuse.name for excuse in chosen}) - 1
        return f"{worst.name!r}" + f" and {others} more" * bool(others), worst.figures

    if excuses:
        names, figures = name(excuses)
        result.notes.append(f"rounding explains what is past the tolerance in {names}: {figures}")
    if unstable := [excuse for excuse in excuses if excuse.is_unstable]:
        names, _ = name(unstable)
        remedy = ": pass real data with --inputs" if is_generated else ""
        result.warnings.append(
            f"in {names}, the original is too unstable to compare closely{remedy}"
        )


def _report_on_conditions(result: Verification, analysis: Analysis) -> None:
    if not analysis.whole:
        result.warnings.append("no index or condition could be traced: cover them with --inputs")
    untested = [each for each in result.conditions if each.follows_data and len(each.sides) < 2]
    if untested:
        first, *others = untested
        names = f"{first.node} ({first.op_type})" + f" and {len(others)} more" * bool(others)
        result.warnings.append(f"{names} did not run both ways: test the rest with --inputs")


def _load_candidates(result: Verification, model: LoadedModel) -> dict[str, Runner]:
    """The ways that it has to run, by the words that tell them apart in a problem."""
    ways: dict[str, Callable[..., Runner]] = {"": runners.with_library}
    custom = Counter(n.op_type for n in protos.nodes(model.proto) if n.domain == DOMAIN)
    del custom[REFUSAL]
    can_be_read = custom and not protos.unrepresentable(model.proto)
    parsed = replace(model, proto=copy.deepcopy(model.proto)).to_ir() if can_be_read else None
    if custom and _runs_without_library(model, parsed, result.target):
        ways[" without the library"] = runners.on_stock
        if parsed and _is_refused(parsed):
            ways[" without the library"] = lambda b, on: runners.on_stock(restore(b), on)
            result.notes.append(
                "this ONNX Runtime needs the library to load it, so its definitions were inlined"
            )
    if parsed and unguarded_ops(parsed):
        result.warnings.append(
            "without the library, ONNX Runtime before 1.27 can run it wrongly: rewrite it again"
        )
    candidates = {}
    for label, load_on in ways.items():
        try:
            candidates[label] = load_on(model.proto, result.target)
        except RunError as error:
            problem = f"the rewritten model does not load{label}: {str(error).rstrip('.')}"
            if other_tools.is_rewritten(model.proto):
                problem += f". {other_tools.ADVICE}"
            result.problems.append(problem)
            return {}
    if other_tools.has_lost_its_kernels(model.proto):
        result.warnings.append(
            "another tool has replaced the custom nodes by their definitions, so the model is as "
            "slow as before: rewrite it again"
        )
    if other_tools.has_merged_definitions(model.proto):
        result.warnings.append(
            f"the custom nodes no longer each have their own definition. {other_tools.ADVICE}"
        )
    result.kernels, result.fallback = dict(custom), len(candidates) > 1
    return candidates


def _is_refused(model: ir.Model) -> bool:
    is_old = onnxruntime_release() < OLDEST_RUNTIME_WITH_OVERLOADS
    return is_old and bool(overloaded_ops(model)) and not lacks_definitions(model)


def _runs_without_library(loaded: LoadedModel, model: ir.Model | None, target: str) -> bool:
    """Whether it should. Only imitation takes definitions away on purpose."""
    if IMITATED_KEY in metadata_of(loaded.proto):
        return False
    if model is None:
        return True
    if not other_tools.is_rewritten(loaded.proto) and not loaded.proto.functions:
        return False  # written by hand
    if other_tools.has_merged_definitions(loaded.proto):
        return True
    return lacks_definitions(model) or not needs_library(model, Facts(model), TARGETS[target])
