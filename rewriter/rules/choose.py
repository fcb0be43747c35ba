"""Settles the form of each choice between two sides: a Where with one condition, or an If.

    Where(c, Relu(Gemm(x, a)), Gelu(Gemm(x, b)))  ->  If(c) {Relu(Gemm(x, a))} {Gelu(Gemm(x, b))}
    either of those                               ->  ortweld.Compute(c, x, a, b)
    If(c) {Conv(x, w)} {x}                        ->  left for `device_if`
    If(c) {Softmax(x)} {Neg(x)}                   ->  Where(c, Softmax(x), Neg(x))
    If(c) {Mul(x, 2)} {Neg(x)}                    ->  left for a fused kernel

One cost model prices the forms that are possible, with each side taken half the time:

    a fused kernel, or the side known to be taken    half of both sides
    products under an `if`, or an If                 that, and a wait or a launch
    a Where                                          both sides
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from ortweld.customops.schemas import TYPE_NAMES
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.costs import Costs
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.opcodes import has_alike_branches, is_elementwise
from ortweld.rewriter.analysis.safety import cannot_fail
from ortweld.rewriter.editing import branching
from ortweld.rewriter.editing.branching import Choice
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.welding import require_weldable, weld_in_place
from ortweld.rewriter.fusion.admission import require_elementwise
from ortweld.rewriter.lowering.products import lower_products
from ortweld.rewriter.rules.device_if import require_nestable
from ortweld.rewriter.rules.rule import Finding

NAMES = ("where-to-if", "device-if", "if-to-where", "fuse")


@dataclass(frozen=True)
class _Form:
    rule: str
    reason: str
    overhead: float
    """The time that it takes beyond half of both sides."""
    too_slow: str
    make: Callable[[], Callable[[], object]]
    """Declines, or gives the rewrite."""


def search(editor: Editor) -> Iterator[Finding]:
    costs = Costs(editor.facts, editor.target.machine, editor.options.dims)
    settled: set[ir.Node] = set()
    for node in editor.nodes("Where", "If", backwards=True):
        choice = None if node in settled else branching.choice_at(editor, node)
        if choice is None:
            continue
        refusals = []
        try:
            if _fuses(editor, choice):
                settled.update(*choice.sides)
                continue
        except Declined as refusal:
            refusals.append(Finding(node, refusal.reason, rule="fuse"))
        findings = _weigh(editor, costs, choice)
        if findings and findings[-1].rewrite:
            yield findings[-1]
            continue
        yield from refusals + findings
        if not choice.is_if:
            settled.update(*choice.sides)  # whatever lies within is lighter still


def _fuses(editor: Editor, choice: Choice) -> bool:
    """No form is cheaper than one kernel that skips a side by itself."""
    if not editor.options.runs("fuse"):
        return False
    if not choice.is_if:
        return all(is_elementwise(editor.facts, node) for side in choice.sides for node in side)
    require_elementwise(editor, choice.node)
    return True


def _weigh(editor: Editor, costs: Costs, choice: Choice) -> list[Finding]:
    """The forms declined, cheapest first, and then the one taken, if any is."""
    then_us, else_us = map(costs.time, choice.sides)
    saving, wait = (then_us + else_us) / 2, _cost_of_if(editor, choice)
    current = wait if choice.is_if else saving
    findings: list[Finding] = []
    for form in sorted(_forms(editor, choice, saving, wait), key=lambda form: form.overhead):
        figures = {"then_us": then_us, "else_us": else_us, "saving_us": saving}
        figures["if_us"] = form.overhead if form.rule == "device-if" and not choice.is_if else wait
        figures = {name: round(us, 1) for name, us in figures.items()}
        finding = Finding(choice.node, form.reason, figures=figures, rule=form.rule)
        try:
            require(form.overhead < current, form.too_slow)
            return [*findings, replace(finding, rewrite=form.make())]
        except Declined as refusal:
            findings.append(replace(finding, reason=refusal.reason))
    return findings


def _cost_of_if(editor: Editor, choice: Choice) -> float:
    if editor.target.is_device and editor.options.runs("device-if"):
        with suppress(Declined):
            require_nestable(editor, choice)
            return editor.target.machine.device_branch
    return editor.target.machine.branch


def _forms(editor: Editor, choice: Choice, saving: float, wait: float) -> Iterator[_Form]:
    runs, is_device = editor.options.runs, editor.target.is_device
    truth = editor.facts[choice.condition].truth
    if truth is not None and not choice.is_if and runs("known-if") and runs("where-to-if"):
        reason = f"its condition is always {str(truth).lower()}"
        make = partial(_as_one_side, editor, choice, truth)
        yield _Form("known-if", reason, -math.inf, "", make)
    has_product = any(graphs.op_of(n) in ("MatMul", "Gemm") for side in choice.sides for n in side)
    if is_device and has_product and runs("device-if") and (choice.is_if or runs("where-to-if")):
        yield _Form(
            "device-if",
            "runs only the branch taken, and a CUDA graph can hold it",
            editor.target.machine.conditional,
            "computing both sides costs less than waiting for the condition",
            partial(_as_conditional, editor, choice),
        )
    if choice.is_if and is_device and runs("if-to-where"):
        yield _Form(
            "if-to-where",
            "running both sides costs less than waiting for the condition",
            saving,
            "running one side saves more than waiting for the condition costs",
            partial(_as_where, editor, choice),
        )
    if not choice.is_if and runs("where-to-if"):
        yield _Form(
            "where-to-if",
            "computes only the side that it takes",
            wait,
            "computing both sides costs less than an If",
            partial(_as_if, editor, choice),
        )


def _require_device_condition(editor: Editor, choice: Choice) -> None:
    require(not editor.facts[choice.condition].on_host, "its condition is already on the host")


def _as_if(editor: Editor, choice: Choice) -> Callable[[], object]:
    branching.require_branchable(editor, choice)
    nodes = [node for side in choice.sides for node in side]
    near = {graphs.op_of(each) for node in nodes for each in (node, *node.predecessors())}
    require(
        near.isdisjoint({"QuantizeLinear", "DequantizeLinear"}),
        "ONNX Runtime would not fuse its quantized nodes inside an If",
    )
    require(
        not editor.facts.misleads_runtime,
        "ONNX Runtime infers a wrong size in this model, and would hold a branch to it",
    )
    # A dense one loses less than skipping a side saves.
    is_grouped = any(n.op_type == "Conv" and graphs.attribute(n, "group", 1) > 1 for n in nodes)
    require(
        not (is_grouped and editor.target.relayouts_convolutions),
        "ONNX Runtime runs grouped convolutions far more slowly inside an If",
    )
    return partial(branching.to_if, editor, choice)


def _as_one_side(editor: Editor, choice: Choice, truth: bool) -> Callable[[], object]:
    branching.require_branchable(editor, choice)
    return lambda: branching.inline(editor, branching.to_if(editor, choice), truth)


def _as_where(editor: Editor, choice: Choice) -> Callable[[], object]:
    facts = editor.facts
    _require_device_condition(editor, choice)
    require(facts[choice.condition].is_single, "its condition does not provably have one element")
    for a, b in zip(*choice.results, strict=True):
        has_one_shape = facts[a].shape is not None and facts[a].shape == facts[b].shape
        require(has_one_shape, "its branches may differ in shape")
        require(facts[a].dtype in TYPE_NAMES, "no kernel has its result's type")
    for child in (child for side in choice.sides for child in side):
        reason = f"{child.op_type} is not provably safe to run on the side not taken"
        require(cannot_fail(facts, child), reason)
    require(
        facts.undeclarable.isdisjoint(choice.node.outputs),
        "without it, ONNX Runtime's shape check would reject a later node",
    )
    return partial(branching.to_where, editor, choice)


def _as_conditional(editor: Editor, choice: Choice) -> Callable[[], object]:
    facts, node = editor.facts, choice.node
    _require_device_condition(editor, choice)
    require_weldable(editor, node)
    require(facts[choice.condition].dtype == ir.DataType.BOOL, "its condition's type is unknown")
    has_types = all(facts[value].dtype in TYPE_NAMES for value in node.outputs)
    require(has_types, "no kernel has its result's type")
    if choice.is_if:
        require(has_alike_branches(facts, node), "its branches may differ in shape")
    else:
        branching.require_branchable(editor, choice)
        require(not branching.grows(facts, choice), "a side is smaller than the result")
    nodes = [child for side in choice.sides for child in side]
    inputs, attributes = lower_products(editor, "Compute", nodes, choice.results, choice.condition)

    def rewrite() -> None:
        branch = node if choice.is_if else branching.to_if(editor, choice)
        weld_in_place(editor, branch, "Compute", inputs, branch.outputs, attributes)

    return rewrite
