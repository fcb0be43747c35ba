"""Changing what a loop carries, and moving work to before or after it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.graphs import made_by, op_of, operands
from ortweld.rewriter.analysis.loops import Loop, ScanOutput, SlicedInput, conjuncts
from ortweld.rewriter.editing.branching import MAX_NESTING
from ortweld.rewriter.editing.editor import Editor, inherit
from ortweld.rewriter.editing.pruning import is_removable, remove_unread
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.editing.transposes import transposed

Edit = Callable[[], object] | None
"""What a step of tidying gives: its change, if it has one."""


def is_pure(node: ir.Node) -> bool:
    """Whether equal operands give equal results, and nothing else happens."""
    ops = [op_of(each) for each in graphs.all_nodes([node])]
    return all(ops) and graphs.RANDOM_OPS.isdisjoint(ops)


def can_lose_nodes(editor: Editor, loop: Loop) -> bool:
    """Whether `rebuild` may remove whatever the body's results do not need."""
    return all(is_removable(editor, node) for node in graphs.all_nodes(loop.body))


def dependents(body: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    """These values, and those that the body's nodes compute from them."""
    found = set(values)
    for node in body:
        if not found.isdisjoint(graphs.reads(node)):
            found.update(node.outputs)
    return found


def refresh(editor: Editor, node: ir.Node) -> None:
    """Infer a changed body anew. The results' facts stay as their readers saw them."""
    known = [editor.facts[value] for value in node.outputs]
    editor.facts.infer(node)
    for value, fact in zip(node.outputs, known, strict=True):
        if fact.shape is not None:
            editor.facts[value] = fact


def rebuild(
    editor: Editor,
    loop: Loop,
    dropped: Collection[ir.Value],
    items: Sequence[ir.Value] = (),
    added: Sequence[tuple[ir.Value, ir.Value, ir.Value]] = (),
) -> ir.Node:
    """Replace a Loop by one before it, without some results and with a last scan output for each
    of the `items`. The dropped results' readers have to be given other values.

    Its first states are the `added` ones, each as its initial, current and next value."""
    old = loop.node
    body = loop.body
    kept = [k for k, value in enumerate(old.outputs) if value not in dropped]
    states = [loop.states[k] for k in kept if k < len(loop.states)]
    results = list(body.outputs)
    nexts = [result_for(editor, body, following) for _, _, following in added]
    copies = [result_for(editor, body, item) for item in items]
    body.outputs[:] = [results[0], *nexts, *(results[1 + k] for k in kept), *copies]
    formals = [*body.inputs[:2], *(each[1] for each in added), *(x.current for x in states)]
    inputs = [*old.inputs[:2], *(each[0] for each in added), *(x.initial for x in states)]
    remove_unread(editor, body)
    body.inputs[:] = formals

    del old.attributes["body"]
    new = editor.insert(old, "Loop", inputs, {"body": body}, len(body.outputs) - 1)
    inherit(new, old)
    editor.facts.infer(new)
    editor.replace([old.outputs[k] for k in kept], new.outputs[len(added) :][: len(kept)])
    editor.released += old.outputs
    return new


def result_for(editor: Editor, body: ir.Graph, item: ir.Value) -> ir.Value:
    """Each of a body's results needs a node of its own."""
    copy = ir.Value(name=editor.fresh_name("value"))
    body.append(ir.node("Identity", [item], outputs=[copy], name=editor.fresh_name("Identity")))
    editor.facts[copy] = editor.facts[item].type_and_shape
    editor.declare(copy)
    return copy


def give(editor: Editor, anchor: ir.Node, old: ir.Value, value: ir.Value) -> None:
    """Have any value, new or not, take the place of a loop's result."""
    if old.is_graph_output():
        editor.replace([old], [editor.add(anchor, "Identity", value)])
    else:
        editor.forward(old, value)


def is_known_before(editor: Editor, node: ir.Node, value: ir.Value) -> bool:
    """Whether a value in a loop's body is made of sizes that can be taken before the loop."""
    fact = editor.facts[value]
    if not fact.on_host or fact.dtype != ir.DataType.INT64 or fact.shape is None:
        return False
    sizes = SizeBuilder(editor, node, node.outputs)
    return fact.contents is not None and sizes.can_build(fact.contents)


def sizes_before(
    editor: Editor, node: ir.Node, sizes: Sequence[dims.Dim], is_scalar: bool
) -> ir.Value:
    if is_scalar and isinstance(sizes[0], int):
        return editor.scalar(sizes[0])
    vector = SizeBuilder(editor, node, node.outputs).vector(sizes)
    return editor.add(node, "Reshape", vector, []) if is_scalar else vector


def taken_before(editor: Editor, node: ir.Node, value: ir.Value) -> ir.Value:
    """For a value of which `is_known_before` holds."""
    fact = editor.facts[value]
    return sizes_before(editor, node, fact.contents or (), is_scalar=fact.shape == ())


def with_iterations_first(editor: Editor, anchor: ir.Node, sliced: SlicedInput) -> ir.Value:
    """A tensor whose row i is what iteration i reads."""
    order = list(range(editor.facts[sliced.tensor].rank or 0))
    order.insert(0, order.pop(sliced.axis))
    rows = transposed(editor, anchor, sliced.tensor, order)
    return _reversed(editor, anchor, rows) if sliced.is_reversed else rows


def laid_out(editor: Editor, anchor: ir.Node, rows: ir.Value, output: ScanOutput) -> ir.Value:
    """A scan output, from a tensor whose row i is the item of iteration i."""
    if output.is_reversed:
        rows = _reversed(editor, anchor, rows)
    order = list(range(1, 1 + (editor.facts[output.item].rank or 0)))
    order.insert(output.axis, 0)
    return transposed(editor, anchor, rows, order)


def _reversed(editor: Editor, anchor: ir.Node, rows: ir.Value) -> ir.Value:
    result = editor.add(anchor, "Slice", rows, [-1], [-(2**63)], [0], [-1])
    editor.facts[result] = editor.facts[rows].type_and_shape
    return result


def merged(editor: Editor, anchor: ir.Node, value: ir.Value, axis: int) -> ir.Value:
    """The value with this axis and the next as one."""
    add = partial(editor.add, anchor)
    shape = add("Shape", value)
    size = add("Mul", add("Gather", shape, [axis]), add("Gather", shape, [axis + 1]))
    parts = add("Slice", shape, [0], [axis]), size, add("Slice", shape, [axis + 2], [2**62])
    return add("Reshape", value, add("Concat", *parts, axis=0), allowzero=1)


def empty_scan_output(editor: Editor, output: ScanOutput) -> NDArray[np.generic]:
    """What it is after no iterations."""
    item = editor.facts[output.item]
    sizes = [size if isinstance(size, int) else 0 for size in item.nominal_shape or ()]
    return np.empty((0, *sizes), item.dtype.numpy())


def surely_runs(editor: Editor, loop: Loop) -> bool:
    """Whether it has an iteration whenever it is reached."""
    facts = editor.facts
    node = loop.node
    if op_of(node) == "Scan":
        return True  # ONNX Runtime fails one that has none
    known: set[ir.Value] = set()
    for owner in editor.owners(node)[:1]:
        if op_of(owner) == "If" and node.graph is graphs.branches(owner)[0]:
            known.update(conjuncts(facts, operands(owner)[0]))
    if loop.first_condition is not None and loop.first_condition not in known:
        return False
    if loop.trip_count is None or min(facts[loop.trip_count].integers or [0]) > 0:
        return True
    tests = filter(None, (made_by(value, "Greater") for value in known))
    return any(n.inputs[0] is loop.trip_count and facts[n.inputs[1]].integers == [0] for n in tests)


def can_guard(editor: Editor, loop: Loop) -> bool:
    """Whether `only_if_it_runs` can be done."""
    facts = editor.facts
    depth = len(editor.scopes(loop.node)) + graphs.nesting_depth(loop.body)
    are_tensors = all(facts[value].dtype for value in loop.node.outputs)
    have_ranks = all(facts[each.item].shape is not None for each in loop.scan_outputs)
    is_declarable = facts.undeclarable.isdisjoint(loop.node.outputs)
    return depth < MAX_NESTING and are_tensors and have_ranks and is_declarable


def only_if_it_runs(editor: Editor, loop: Loop, edit: Callable[[], object]) -> None:
    """Move a Loop into an If on whether it has any iterations, and there edit it.

    Then what the edit puts around the Loop runs only if the Loop's body would have."""
    node = loop.node
    facts = editor.facts
    tests = [] if loop.first_condition is None else [loop.first_condition]
    if loop.trip_count is not None:
        tests.append(editor.add(node, "Greater", loop.trip_count, editor.scalar(0)))
    runs = tests[0] if len(tests) == 1 else editor.add(node, "And", *tests)

    unchanged = [state.initial for state in loop.states]
    unchanged += (editor.constant(empty_scan_output(editor, each)) for each in loop.scan_outputs)
    taken, skipped = (ir.Graph([], [], nodes=[], name=editor.fresh_name("branch")) for _ in "ab")
    branches = {"then_branch": taken, "else_branch": skipped}
    guard = editor.insert(node, "If", [runs], branches, len(node.outputs))
    editor.replace(node.outputs, guard.outputs)
    assert node.graph is not None
    node.graph.remove(node)
    taken.append(node)
    for result, start in zip(node.outputs, unchanged, strict=True):
        taken.outputs.append(result_for(editor, taken, result))
        skipped.outputs.append(result_for(editor, skipped, start))
        for branch in branches.values():
            branch.outputs[-1].shape = None
        facts[result] = facts[result].type_and_shape
    edit()
