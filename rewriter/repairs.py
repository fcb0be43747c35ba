"""Mends the exporter bugs that a file proves or the user confirms, and warns of the others."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from ortweld.customops.schemas import TARGET_KEY
from ortweld.errors import ModelError, OptionError
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.exporter_bugs import Bug, Doubt, Kind, find_bugs, has_suspects
from ortweld.rewriter.analysis.lost_sums import OPSET_WITH_REDUCTIONS
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.pruning import prune
from ortweld.rewriter.fixed_inputs import IR_VERSION_WITH_CONSTANTS
from ortweld.rewriter.opsets import OLDEST_OPSET, with_raised_opset
from ortweld.rewriter.options import Options
from ortweld.rewriter.preparation import prepare
from ortweld.rewriter.report import Decision, Report
from ortweld.rewriter.rules.mending import mend
from ortweld.rewriter.validation import put_in_order

REPAIRED_KEY = "ortweld.repaired"
"""Its value lists the nodes that the user confirmed, so that `verify` can repair A alike."""
_NAMES_SHOWN = 3


def repaired(original: ir.Model, options: Options, report: Report) -> ir.Model:
    """A copy with the repairs that the options call for, or the model itself if there are none."""
    metadata = original.metadata_props
    confirmed = set(options.repair_nodes)
    if options.repair:
        confirmed -= set(confirmed_nodes(metadata))
        if TARGET_KEY in metadata and REPAIRED_KEY not in metadata:
            report.warnings.append(
                "the model is already rewritten, which hides exporter bugs: repair the original"
            )
    if not (confirmed or has_suspects(original)):
        return original

    editor = Editor(prepare(original), options)
    exported_at = editor.opset
    bugs = _find(editor, exported_at, confirmed)
    advice = _why_none_is_mended(original, options)
    chosen = [] if advice else _certain(bugs, confirmed)
    if exported_at < OPSET_WITH_REDUCTIONS and any(map(_needs_reductions, chosen)):
        try:
            raised = with_raised_opset(editor.model, OPSET_WITH_REDUCTIONS)
        except ModelError as error:
            advice = f"Export it at opset {OPSET_WITH_REDUCTIONS} or newer for a repair, as {error}"
            if options.repair:
                raise ModelError(advice) from error
            chosen = [bug for bug in chosen if not _needs_reductions(bug)]
        else:
            editor = Editor(raised, options)
            bugs = _find(editor, exported_at, confirmed)
            chosen = _certain(bugs, confirmed)

    mended = set(chosen)
    report.exporter_bugs += _warnings((bug for bug in bugs if bug not in mended), advice)
    if not chosen:
        return original
    _mend_all(editor, chosen, report)
    if editor.opset != exported_at:
        reason = f"raised from {exported_at} to {editor.opset}, where a scatter can add"
        report.applied.append(Decision("opset", original.graph.name or "", "Graph", reason))
    return editor.model


def confirmed_nodes(metadata: Mapping[str, str]) -> list[str]:
    try:
        return [str(name) for name in json.loads(metadata.get(REPAIRED_KEY, "[]"))]
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"the model's {REPAIRED_KEY} metadata is damaged") from error


def _why_none_is_mended(model: ir.Model, options: Options) -> str | None:
    if options.repair is False:
        return "Without --no-repair (repair=False), that is mended"
    # Whoever wrote that file has chosen its results, and the rules have changed the evidence.
    is_ours = TARGET_KEY in model.metadata_props or REPAIRED_KEY in model.metadata_props
    if is_ours and not options.repair:
        return "To mend that, rewrite the original model"
    return None


def _find(editor: Editor, exported_at: int, confirmed: Collection[str]) -> list[Bug]:
    bugs = []
    if editor.opset >= OLDEST_OPSET:
        bugs = list(find_bugs(editor.model, editor.facts, exported_at))
    known = (bug for bug in bugs if bug.doubt is None or bug.doubt.can_be_confirmed)
    if unknown := set(confirmed) - {graphs.describe(bug.node) for bug in known}:
        raise OptionError(f"no node that --repair-node could mend is named {min(unknown)!r}")
    return bugs


def _certain(bugs: Iterable[Bug], confirmed: Collection[str]) -> list[Bug]:
    return [bug for bug in bugs if bug.doubt is None or graphs.describe(bug.node) in confirmed]


def _needs_reductions(bug: Bug) -> bool:
    return bug.kind in (Kind.SUM, Kind.SCATTER_ND, Kind.MEAN)


def _mend_all(editor: Editor, bugs: list[Bug], report: Report) -> None:
    """The report changes only once the model is known to be sound."""
    kinds: dict[Kind, list[str]] = defaultdict(list)
    decisions = []
    for bug in bugs:
        name = graphs.describe(bug.node)
        kinds[bug.kind].append(name)
        decisions.append(Decision("repair", name, bug.node.op_type, mend(editor, bug)))
    prune(editor)
    put_in_order(editor)
    model = editor.model
    model.ir_version = max(model.ir_version, IR_VERSION_WITH_CONSTANTS)
    confirmed = {*confirmed_nodes(model.metadata_props), *editor.options.repair_nodes}
    model.metadata_props[REPAIRED_KEY] = json.dumps(sorted(confirmed))
    report.applied += decisions
    report.repairs += (f"{_listed(names)}: {kind.value}" for kind, names in kinds.items())


def _warnings(bugs: Iterable[Bug], advice: str | None) -> list[str]:
    """One for each kind and doubt. The advice is for the bugs that are proven."""
    groups: dict[tuple[Kind, Doubt | None], list[str]] = defaultdict(list)
    for bug in bugs:
        groups[bug.kind, bug.doubt].append(graphs.describe(bug.node))
    return [
        f"{_listed(names)}: {kind.value}. {advice if doubt is None else _advice_on(doubt)}"
        for (kind, doubt), names in groups.items()
    ]


def _advice_on(doubt: Doubt) -> str:
    if doubt.can_be_confirmed:
        remedy = "Name each node that is wrong with --repair-node (repair_nodes=[...])"
    elif doubt is Doubt.INCLUDE_SELF:
        remedy = "Export it again, and keep the nodes' metadata"
    else:
        remedy = "Export it again with optimize=False"
    return f"The graph cannot tell {doubt.value}. {remedy}"


def _listed(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        shown += ", ..."
    return f"1 node ({shown})" if len(names) == 1 else f"{len(names)} nodes ({shown})"
