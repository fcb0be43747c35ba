"""Showing a rewrite's report."""

import re
from collections import defaultdict
from collections.abc import Sequence

import onnx

from ortweld.cli.terminal import DEVICES, count, listed, say, show_some
from ortweld.rewriter import Decision, Report
from ortweld.rewriter.rules.standard_scatter import SLOWER

_COUNT = re.compile(r"(?<!\S)[0-9]{1,9}(?!\S)")
_PLURAL = re.compile(r"s\b")
_REPLACING_A_LOOP = ("bags", "scan")
_COSTS = {
    "then_us": "true side",
    "else_us": "false side",
    "if_us": "an If",
    "product_us": "product",
    "scatter_us": "scatter",
}
# What the summary says of each rule. Rules that only prepare for these are left to `explain`.
_CHANGES = {
    "message-passing": "Rows are gathered, combined and scattered in one pass",
    "segment-softmax": "A softmax or another share of each node's total is one kernel",
    "scatter": "A scatter takes a faster or safer form",
    "bags": "An EmbeddingBag's Loop is one scatter",
    "segments": "TensorFlow's segment reduction is a scatter",
    "masks": "What a mask chooses needs no NonZero",
    "blocks": "A block or a window is copied by its corner",
    "one-hot": "A product with a one-hot matrix is a scatter",
    "experts": "Only the matrices that an index chooses are read, and none is copied",
    "heads": "What several heads share is no longer repeated",
    "gather": "A GatherElements copies whole rows",
    "gather-nd": "A GatherND copies whole rows",
    "algebra": "Products and other costly work are regrouped to do less",
    "einsum": "A small Einsum is plain arithmetic",
    "fuse": "Neighbouring nodes are one kernel",
    "dense": "A 16-bit product or convolution reads its weights in place",
    "layout": "Large bf16 weights are stored in the order in which the CPU reads them",
    "emulate": "A node is computed in a type that ONNX Runtime can run",
    "imitate": "A narrow float type is stored as integers",
    "known-if": "An If is replaced by the branch that it always takes",
    "where-to-if": "A Where computes only the side that it takes",
    "if-to-where": "A light If no longer waits for its condition",
    "device-if": "An If can be decided on the GPU",
    "hoist": "A loop no longer repeats what does not change",
    "vectorize": "A loop's iterations are done all at once",
    "scan": "All iterations of a recurrence are one kernel",
    "device-loop": "A loop can run on the GPU without the host",
    "pin": "An input is a constant",
    "shape": "An input has a fixed shape",
}


def show_summary(report: Report) -> None:
    _show_repairs(report)
    counts = report.counts()
    if counts:
        say(f"Rewritten for {DEVICES[report.target]}:", "bold")
    rules = [rule for rule in _CHANGES if rule in counts]
    for rule in rules:
        how_often = "once" if counts[rule] == 1 else count(counts[rule], "time")
        say(f"  {_CHANGES[rule]} ({rule}, {how_often}).")
    if not rules:
        show_some([f"  {d.rule}: {d.reason}" for d in report.applied])
    _show_outcome(report)


def show_decisions(report: Report) -> None:
    _show_repairs(report)
    _show_groups(f"Rewritten for {DEVICES[report.target]}:", report.applied)
    # Once a rule has replaced a loop, it does not matter why the others did not.
    gone = {(d.node, d.op_type) for d in report.applied if d.rule in _REPLACING_A_LOOP}
    _show_groups("Not applied:", [d for d in report.declined if (d.node, d.op_type) not in gone])
    _show_outcome(report)


def show_files(files: Sequence[object]) -> None:
    say(f"Wrote {' and '.join(map(str, files))}." if files else "Nothing was written.")


def show_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}", "yellow")


def _show_repairs(report: Report) -> None:
    if not report.repairs:
        return
    say("Exporter bugs were repaired: results are the source's, not the exported model's.", "bold")
    for text in report.repairs:
        say(f"  {text}.")
    show_some([f"  Repaired {d.node}: {d.reason}" for d in report.applied if d.rule == "repair"])
    say("  --no-repair keeps the exported results.")


def _show_groups(heading: str, decisions: Sequence[Decision]) -> None:
    """Reasons that differ only in their counts are one."""
    groups = defaultdict(list)
    for decision in decisions:
        if decision.rule != "repair":
            wording = _PLURAL.sub("", _COUNT.sub("", decision.reason))
            groups[decision.rule, wording].append(decision)
    if groups:
        say(heading, "bold")
    for (rule, _), group in sorted(groups.items(), key=lambda item: (item[0][0], -len(item[1]))):
        say(f"  {rule}: {_with_ranges([each.reason for each in group])}")
        if nodes := [_describe(each) for each in group if each.op_type != "Graph"]:
            say(f"      {listed(nodes, 3)}", "dim")


def _with_ranges(reasons: Sequence[str]) -> str:
    columns = zip(*(map(int, _COUNT.findall(reason)) for reason in reasons), strict=False)
    ranges = (" to ".join(map(str, sorted({min(each), max(each)}))) for each in columns)
    plural = max(reasons, key=len)
    return _COUNT.sub(lambda match: next(ranges, match[0]), plural)


def _describe(decision: Decision) -> str:
    # A custom node's op would mean nothing to the user.
    details = [decision.op_type] if onnx.defs.has(decision.op_type) else []
    costs = [f"{_COSTS[key]} {us:,.0f} us" for key, us in decision.figures.items() if key in _COSTS]
    if costs:
        details.append(f"estimates: {', '.join(costs)}")
    return f"{decision.node} ({'; '.join(details)})" if details else decision.node


def _show_blockers(blockers: Sequence[str]) -> None:
    nodes = defaultdict(list)
    for blocker in blockers:
        node, _, reason = blocker.rpartition(": ")
        nodes[reason].append(node)
    show_some([f"  {listed(each, 3)}: {reason}" for reason, each in nodes.items()])


def _show_outcome(report: Report) -> None:
    if not report.changed:
        say(f"Nothing to gain on {DEVICES[report.target]}, so the graph stays as it is.", "bold")
    if report.needs_library:
        say("The model runs only with ortweld's library loaded.", "bold")
    elif report.needs_library_before_1_27:
        say("Without ortweld's library it runs more slowly, and needs ONNX Runtime 1.27 or newer.")
    elif report.custom_nodes:
        say("Without ortweld's library it still runs, but more slowly.")
    elif report.changed:
        say("The model is standard ONNX, so it does not need ortweld's library.")
    if any(decision.reason == SLOWER for decision in report.applied):
        say("ScatterND loses updates on several threads, so it was given a slower spelling.")
        say("If the model will run on one thread, --skip scatter keeps it.")
    if report.capture_blockers:
        say("It cannot be captured as a CUDA graph. In the way:")
        _show_blockers(report.capture_blockers)
    elif report.capture_blockers is not None:
        say("It can be captured as a CUDA graph (enable_cuda_graph).")
    show_warnings(report.warnings)
