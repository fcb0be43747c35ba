"""load -> facts -> the table of rules -> validate, and what happens when a step of that fails."""

import os
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import onnx
import onnx_ir as ir

from ortweld.customops.library import NO_CUDA_KERNELS, build_info
from ortweld.customops.schemas import DOMAIN, TARGET_KEY
from ortweld.errors import OrtweldError, first_cause
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.capture import capture_blockers
from ortweld.rewriter.analysis.definitions import lacks_definitions, needs_library
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.emulation import TO_FLOAT32, WHERE_WIDENING
from ortweld.rewriter.editing.inlining import inline_definitions
from ortweld.rewriter.fixed_inputs import IR_VERSION_WITH_CONSTANTS, FixedInputs
from ortweld.rewriter.naming import name_new_nodes
from ortweld.rewriter.narrow_types import SMALL_FLOATS
from ortweld.rewriter.old_runtimes import add_refusals, overloaded_ops, unguarded_ops
from ortweld.rewriter.opsets import OLDEST_OPSET, lower_opset
from ortweld.rewriter.options import Options
from ortweld.rewriter.ort_bugs.table import guard_silently
from ortweld.rewriter.preparation import prepare
from ortweld.rewriter.repairs import repaired
from ortweld.rewriter.report import Decision, Report
from ortweld.rewriter.rules import standard_scatter, table
from ortweld.rewriter.running import Exclusions, Progress, RuleFailure, RuleRunner
from ortweld.rewriter.validation import InvalidGraph, check_earlier_nodes, check_types, put_in_order

Model = TypeVar("Model", onnx.ModelProto, ir.Model)
NO_RECOVERY = "ORTWELD_NO_RECOVERY"
"""With this environment variable set, a rule's failure is raised."""
_MAX_ROUNDS, _MAX_ATTEMPTS = 4, 12
_IR_VERSION_WITH_OVERLOADS = 10


@dataclass(frozen=True)
class Result(Generic[Model]):
    model: Model
    report: Report


def rewrite_ir(
    original: ir.Model, options: Options, progress: Progress = lambda stage: None
) -> Result[ir.Model]:
    """A copy, rewritten if any rule applies, which shares its weights with the original."""
    asked = Report(options.target)
    original = _with_repairs(original, options, asked)
    if options.standard_ops:
        original = _without_custom_nodes(original, asked)
    original = _with_fixed_inputs(original, options, asked)
    last = _recovering(original, options, progress)
    report = last.report
    # A rewrite can remove an earlier rule's reason to decline, or show sizes that were hidden.
    for _ in range(_MAX_ROUNDS - 1):
        if not last.report.applied:
            break
        last = _recovering(last.model, options, progress)
        taken = {decision.node for decision in last.report.applied}
        report.declined = [decision for decision in report.declined if decision.node not in taken]
        report.applied += last.report.applied
        report.warnings += (each for each in last.report.warnings if each not in report.warnings)
        report.needs_library = last.report.needs_library
        report.capture_blockers = last.report.capture_blockers
    report.applied[:0] = asked.applied
    report.repairs = asked.repairs
    report.exporter_bugs = asked.exporter_bugs
    report.warnings[:0] = asked.warnings + asked.exporter_bugs
    _guard_old_runtimes(last.model, report)
    return Result(last.model, report)


def _guard_old_runtimes(model: ir.Model, report: Report) -> None:
    """Also in a model that an earlier release wrote, or from which a tool took the guard."""
    if unguarded_ops(model) and not report.changed:
        reason = "ONNX Runtime before 1.27 now refuses it without the library, and is not misled"
        report.applied.append(Decision("guard", model.graph.name or "", "Graph", reason))
    add_refusals(model)
    report.needs_library_before_1_27 = report.needs_library or bool(overloaded_ops(model))
    report.custom_nodes = _count_custom_nodes(model)


def _without_custom_nodes(original: ir.Model, report: Report) -> ir.Model:
    if not (count := _count_custom_nodes(original)):
        return original
    reason = f"replaced {count} custom node{'s' * (count > 1)} by standard ones"
    report.applied.append(Decision("restore", original.graph.name or "", "Graph", reason))
    return inline_definitions(original.clone())


def _count_custom_nodes(model: ir.Model) -> int:
    return sum(node.domain == DOMAIN for node in graphs.all_nodes(model.graph))


def _with_repairs(original: ir.Model, options: Options, report: Report) -> ir.Model:
    """They come first, while the file is as it was exported, and stay if the rules fail."""
    try:
        return repaired(original, options, report)
    except (OrtweldError, MemoryError):
        raise
    except Exception as error:
        if options.repair or os.environ.get(NO_RECOVERY):
            raise
        outcome = "the model keeps any that it has"
        report.exporter_bugs.append(_failure("the repair of exporter bugs", error, outcome))
        return original


def _with_fixed_inputs(original: ir.Model, options: Options, report: Report) -> ir.Model:
    """The caller counts on them, whatever becomes of the rules."""
    if not (options.pin or options.shapes):
        return original
    model = prepare(original)
    changes = FixedInputs(dict(options.pin), dict(options.shapes)).apply(model)
    report.applied += [
        Decision("pin" if name in options.pin else "shape", name, "input", change)
        for name, change in changes.items()
    ]
    return model if changes else original


def _recovering(original: ir.Model, options: Options, progress: Progress) -> Result[ir.Model]:
    """An attempt that fails is thrown away, and the next leaves out the rewrite at fault."""
    exclusions, warnings, is_wary = Exclusions(), [], False
    for _ in range(_MAX_ATTEMPTS):
        try:
            result = _attempt(original, options, progress, exclusions, is_wary)
        except (OrtweldError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, InvalidGraph) and not is_wary:
                is_wary = True  # validating after each rule shows which one it was
                continue
            if os.environ.get(NO_RECOVERY):
                raise
            if not isinstance(error, RuleFailure) or error.rule.is_finishing:
                warnings.append(_failure("the rewriter", error, "the model is left as it was"))
                break
            left_out = exclusions.add(error)
            warnings.append(_failure(f"the rule {error.name}", error, f"{left_out} was left out"))
        else:
            result.report.warnings += warnings
            return result
    else:
        warnings.append("too many rules failed, so the model is left as it was")
    report = Report(options.target, warnings=warnings, needs_library=lacks_definitions(original))
    return Result(original.clone(), report)


def _failure(who: str, error: Exception, outcome: str) -> str:
    cause = error.__cause__ if isinstance(error, RuleFailure) and error.__cause__ else error
    detail = f"{type(cause).__name__}: {first_cause(cause)}"
    return f"{who} failed, so {outcome}. This is a bug in ortweld ({detail})"


def _attempt(
    original: ir.Model, options: Options, progress: Progress, exclusions: Exclusions, is_wary: bool
) -> Result[ir.Model]:
    report = Report(options.target)
    progress("analysis")
    editor = Editor(prepare(original), options)
    check_earlier_nodes(editor)
    if editor.target.is_device and not build_info().cuda_version:
        report.warnings.append(NO_CUDA_KERNELS)
    runner = RuleRunner(editor, report, progress, exclusions, is_wary)
    if editor.opset >= OLDEST_OPSET:
        check_types(editor)
        runner.run(table.PREPARING)
        runner.run(table.REWRITING)
        report.warnings += standard_scatter.faults_left(editor)
    elif editor.opset:
        report.warnings.append(f"opset {editor.opset} is older than {OLDEST_OPSET}, so no rule ran")
    if editor.target.is_device:
        is_undone = report.applied and not runner.has_gained
        kept = Editor(prepare(original), options) if is_undone else editor
        report.capture_blockers = capture_blockers(kept.model, kept.facts, kept.target)
    report.needs_library = needs_library(editor.model, editor.facts, editor.target)
    if not runner.has_gained:
        has_tidied = "tidy" in report.counts()
        if has_tidied and editor.facts.has_any({*TO_FLOAT32, *WHERE_WIDENING, *SMALL_FLOATS}):
            # What was tidied away comes back with the original, and stock may lack it.
            untidy = replace(options, skip=(*options.skip, "tidy"))
            return _attempt(original, untidy, progress, exclusions, is_wary)
        report.applied.clear()
        return Result(original.clone(), report)
    progress("validation")
    _finish(editor, report)
    return Result(editor.model, report)


def _finish(editor: Editor, report: Report) -> None:
    """What a model needs after the rules have changed it."""
    model = editor.model
    guard_silently(editor)
    called = {node.op_identifier() for node in editor.nodes() if node.domain == DOMAIN}
    for identifier in [key for key in model.functions if key[0] == DOMAIN and key not in called]:
        del model.functions[identifier]
    may_overload = DOMAIN in model.opset_imports
    oldest = _IR_VERSION_WITH_OVERLOADS if may_overload else IR_VERSION_WITH_CONSTANTS
    model.ir_version = max(model.ir_version, oldest)
    model.metadata_props[TARGET_KEY] = report.target
    lower_opset(model, report)
    put_in_order(editor)
    name_new_nodes(model.graph)
