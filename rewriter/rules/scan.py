"""A Loop, a Scan or an unrolled recurrence becomes one kernel.

h, all = Loop(n, true, h0) {next = Gather(a, i) * h + Gather(b, i)}
->  h, all = Compute(n, a, b, h0)
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from ortweld import _native
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.loops import LOOP_OPS, Loop, describe_loop
from ortweld.rewriter.analysis.recurrences import Recurrence, recurrence_of
from ortweld.rewriter.analysis.unrolled import Unrolled, Unrolling
from ortweld.rewriter.editing import weights
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.editing.welding import index_attributes, require_weldable, weld_in_place
from ortweld.rewriter.lowering.rows import NewConstant, Transposed
from ortweld.rewriter.lowering.scan_bodies import Iota
from ortweld.rewriter.lowering.scans import ScanLowering
from ortweld.rewriter.rules import device_loop
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_OF_BF16_LOOPS = 16


class _ScanWeld:
    """Declines unless one kernel can run all the iterations."""

    def __init__(self, editor: Editor, anchor: ir.Node, recurrence: Recurrence) -> None:
        require_weldable(editor, anchor)
        self._editor = editor
        self._anchor = anchor
        self._recurrence = recurrence
        try:
            self._lowering = ScanLowering(editor, recurrence)
            results = self._lowering.results()
            self._pass_what_the_definition_reads()
            program = self._lowering.program.finish(results)
            is_compiled_often = program.is_compiled_for_each_size()
            if editor.target.is_device:
                _native.render_cuda(program)
        except _native.ProgramError as error:
            raise Declined(f"one kernel cannot hold it: {error}") from error
        require(
            not (is_compiled_often and editor.target.is_device),
            "its kernel would be compiled again whenever a size changes",
        )
        lengths = [key.length for key in self._lowering.program.inputs if isinstance(key, Iota)]
        require(
            SizeBuilder(editor, anchor).can_build(lengths),
            "the length of an axis that it indexes is known only inside it",
        )
        self._text = str(program)

    def _pass_what_the_definition_reads(self) -> None:
        facts, program = self._editor.facts, self._lowering.program
        for value in graphs.outer_reads([*self._lowering.taken_in, *self._recurrence.nodes]):
            fact = facts[value]
            is_literal = fact.constant is not None and (fact.is_short or fact.is_single)
            if not is_literal and value not in self._controls():
                program.input_for(value, fact.dtype, fact.shape)
        if not program.inputs:  # a custom node needs one
            program.input_for(NewConstant.of(np.zeros((), np.float32)), ir.DataType.FLOAT)

    def _controls(self) -> list[ir.Value | None]:
        """A Loop's count and first condition, unless its body or its state has them too."""
        if graphs.op_of(self._anchor) != "Loop" or isinstance(self._recurrence.count, int):
            return []
        body = graphs.attribute(self._anchor, "body")
        others = {*self._anchor.inputs[2:], *graphs.outer_reads(body)}
        return [value for value in self._anchor.inputs[:2] if value not in others]

    def weld(self, heir_of: ir.Node, count: ir.Value | None, results: list[ir.Value]) -> None:
        editor = self._editor
        attributes: dict[str, int | str] = {"program": self._text}
        if " gather " in self._text:
            attributes |= index_attributes(editor)
            # Where stock's Gather reads zeros for a bad index, a check would only add a wait.
            others = ("GatherND", "GatherElements")
            is_strict = any(node.op_type in others for node in self._recurrence.body)
            if not (is_strict or editor.target.gather_checks_indices):
                attributes["check"] = 0
        inputs = [count, *(self._value(heir_of, key) for key in self._lowering.program.inputs)]
        weld_in_place(editor, heir_of, "Compute", inputs, results, attributes)

    def _value(self, anchor: ir.Node, key: Hashable) -> ir.Value:
        editor = self._editor
        if isinstance(key, NewConstant):
            return editor.constant(key.array)
        if isinstance(key, Transposed):
            return weights.transposed(editor, self._value(anchor, key.matrix))
        if isinstance(key, Iota):
            if isinstance(key.length, int):
                return editor.constant(np.arange(key.length, dtype=key.dtype.numpy()))
            length = editor.add(anchor, "Squeeze", SizeBuilder(editor, anchor).vector([key.length]))
            numbers = editor.add(anchor, "Range", editor.scalar(0), length, editor.scalar(1))
            return editor.cast(anchor, numbers, key.dtype)
        assert isinstance(key, ir.Value)
        return _copy_of_constant(editor, anchor, key)


def _copy_of_constant(editor: Editor, anchor: ir.Node, value: ir.Value) -> ir.Value:
    """A body may hold constants, or compute them, which the new node needs before it."""
    scopes = editor.scopes(anchor)
    copies: dict[ir.Value, ir.Value] = {}

    def is_given(each: ir.Value) -> bool:
        fact = editor.facts[each]
        return each.graph in scopes or fact.constant is not None or fact.integers is not None

    def outside(each: ir.Value) -> ir.Value:
        fact = editor.facts[each]
        if each.graph in scopes or not is_given(each):
            return copies.get(each, each)
        if fact.constant is not None:
            return editor.constant(fact.constant.numpy())
        numbers = np.array(fact.integers, fact.dtype.numpy())
        return editor.constant(numbers if fact.shape else numbers[0, ...])

    for node in graphs.nodes_between([value], is_given):
        inputs = [given and outside(given) for given in node.inputs]
        copy = editor.insert(anchor, node.op_type, inputs, node.attributes, len(node.outputs))
        editor.facts.infer(copy)
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    return outside(value)


def _match_loop(editor: Editor, node: ir.Node) -> Finding | None:
    loop = describe_loop(editor.facts, node)
    types = {editor.facts[value].dtype for value in (*node.inputs, *node.outputs)}
    require(
        ir.DataType.BFLOAT16 not in types or editor.opset >= _OPSET_OF_BF16_LOOPS,
        f"its definition could carry bf16 only from opset {_OPSET_OF_BF16_LOOPS} on",
    )
    require(
        not _needs_a_device_loop(editor, loop),
        "the host would wait for its trip count, which device-loop leaves on the GPU",
    )
    weld = _ScanWeld(editor, node, recurrence_of(editor.facts, loop))
    reason = "all its iterations run in one kernel"
    return Finding(node, reason, partial(_replace_loop, editor, loop, weld))


def _needs_a_device_loop(editor: Editor, loop: Loop) -> bool:
    """Whether only that would let a CUDA graph hold it. A scan reads its count on the host."""
    controls = (loop.trip_count, None if loop.condition else loop.first_condition)
    facts = (editor.facts[value] for value in controls if value is not None)
    if all(fact.foldable or fact.on_host for fact in facts):
        return False
    try:
        return editor.options.runs("device-loop") and bool(device_loop.match(editor, loop.node))
    except Declined:
        return False


def _replace_loop(editor: Editor, loop: Loop, weld: _ScanWeld) -> None:
    node, count = loop.node, loop.trip_count
    if count is not None and loop.condition is None:
        if loop.first_condition is not None:
            count = editor.add(node, "Where", loop.first_condition, count, editor.scalar(0))
            editor.set_input(node, 0, count)
        editor.set_input(node, 1, editor.constant(np.array(True)))
    weld.weld(node, count, list(node.outputs))


loops = each(*LOOP_OPS, match=_match_loop)


def unrolled(editor: Editor) -> Iterator[Finding]:
    for graph in list(graphs.all_graphs(editor.model.graph)):
        for is_reversed in (False, True):
            unrolling = Unrolling(editor.facts, graph, is_reversed)
            for body in unrolling.bodies():
                try:
                    if found := unrolling.roll(body):
                        yield _match_unrolled(editor, found)
                except Declined as refusal:
                    yield Finding(body[0], f"an unrolled recurrence stays: {refusal.reason}")


def _match_unrolled(editor: Editor, found: Unrolled) -> Finding:
    recurrence = found.recurrence
    types = {editor.facts[value].dtype for node in recurrence.body for value in node.outputs}
    require(
        ir.DataType.FLOAT16 not in types or not editor.target.widens_float16,
        "ONNX Runtime keeps its float16 state in float32",
    )
    weld = _ScanWeld(editor, found.anchor, recurrence)
    reason = f"{recurrence.count} unrolled iterations run in one kernel"
    return Finding(found.anchor, reason, partial(_replace_unrolled, editor, found, weld))


def _replace_unrolled(editor: Editor, found: Unrolled, weld: _ScanWeld) -> None:
    recurrence = found.recurrence
    assert isinstance(recurrence.count, int)
    results = [state.final for state in recurrence.states.values() if state.final]
    for stack, pieces in zip(recurrence.stacks, found.pieces, strict=True):
        results.append(_joined(editor, found.anchor, graphs.producer_of(stack.stacked), pieces))
    # The new node takes this one's place, and so leaves the anchor its name.
    placeholder = graphs.producer_of(editor.add(found.anchor, "Identity", results[0]))
    weld.weld(placeholder, editor.vector([recurrence.count]), results)


def _joined(
    editor: Editor, anchor: ir.Node, concat: ir.Node, pieces: Sequence[ir.Value]
) -> ir.Value:
    """Has a Concat read some of its pieces from a Concat of their own."""
    given = graphs.operands(concat)
    if len(given) == len(pieces):
        return concat.outputs[0]
    joined = editor.add(anchor, "Concat", *pieces, axis=graphs.attribute(concat, "axis"))
    first = given.index(pieces[0])
    given[first : first + len(pieces)] = [joined]
    for position, value in enumerate(given):
        editor.set_input(concat, position, value)
    concat.resize_inputs(len(given))
    return joined
