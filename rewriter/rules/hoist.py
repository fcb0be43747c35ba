"""A loop's body loses the nodes that do nothing, and those that do the same in every iteration.

Loop {y = Gather(Exp(a), i)}   ->   e = Exp(a); Loop {y = Gather(e, i)}
"""

from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.costs import Costs
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import op_of, operands
from ortweld.rewriter.analysis.loops import LOOP_OPS, Loop, describe_loop
from ortweld.rewriter.analysis.no_ops import does_nothing
from ortweld.rewriter.analysis.safety import cannot_fail
from ortweld.rewriter.editing import looping
from ortweld.rewriter.editing.branching import hoist_nodes
from ortweld.rewriter.editing.editor import OPSET_OF_ALLOWZERO, Editor
from ortweld.rewriter.ort_bugs.fusions import fixed_reshape_size
from ortweld.rewriter.rules.rule import Finding, each


def _no_ops(editor: Editor, node: ir.Node) -> Finding | None:
    # ONNX Runtime removes an Identity by itself.
    nodes = [
        child
        for child in describe_loop(editor.facts, node).body
        if _is_idle(editor, child) and child.op_type != "Identity"
    ]

    def rewrite() -> None:
        for child in nodes:
            editor.forward(child.outputs[0], operands(child)[0])

    reason = f"its body loses {len(nodes)} node{'s' * (len(nodes) > 1)} that did nothing"
    return Finding(node, reason, rewrite) if nodes else None


def _is_idle(editor: Editor, node: ir.Node) -> bool:
    """Whether the node has readers, which can as well read its first operand."""
    if not op_of(node) or not does_nothing(editor.facts, node) or _may_be_a_guard(node):
        return False
    result = node.outputs[0]
    if result in editor.facts.undeclarable or not result.uses():
        return False
    return not fixed_reshape_size(editor, result, operands(node)[0])


def _may_be_a_guard(node: ir.Node) -> bool:
    """The workarounds for ONNX Runtime's bugs make such copies, and need them where they are."""
    return op_of(node) in ("Concat", "Max", "Sum", "And") and len(set(node.inputs)) == 1


def _sizes(editor: Editor, node: ir.Node) -> Finding | None:
    """Exporters take the shape of what changes, although that stays the same."""
    body = describe_loop(editor.facts, node).body
    shapes = [child.outputs[0] for child in body if op_of(child) in ("Shape", "Size")]
    derived = looping.dependents(body, shapes)
    values = (value for child in body for value in child.outputs if value in derived)
    known = dict.fromkeys(each for each in values if looping.is_known_before(editor, node, each))
    read = [
        value
        for value in known
        if any(result not in known for reader in value.consumers() for result in reader.outputs)
    ]

    def rewrite() -> None:
        for value in read:
            for reader in value.consumers():
                _allow_zero(editor, reader)
            editor.forward(value, looping.taken_before(editor, node, value))

    if not read or not editor.facts.undeclarable.isdisjoint(graphs.all_values(body)):
        return None
    return Finding(node, "its sizes are read once, and not in each iteration", rewrite)


def _allow_zero(editor: Editor, node: ir.Node) -> None:
    """Stock's optimizer puts a -1 for a Reshape's one computed size, so a 0 there stays a 0. It
    cannot do that once the sizes have left the body."""
    sizes = editor.facts[node.inputs[-1]].contents if op_of(node) == "Reshape" else None
    if not sizes or 0 in sizes or editor.facts[node.outputs[0]].shape != sizes:
        return
    numbers = [size if isinstance(size, int) else -1 for size in sizes]
    if editor.opset >= OPSET_OF_ALLOWZERO:
        node.attributes["allowzero"] = ir.AttrInt64("allowzero", 1)
    elif numbers.count(-1) == 1:
        editor.set_input(node, 1, editor.vector(numbers))


def _invariants(editor: Editor, node: ir.Node) -> Finding | None:
    facts = editor.facts
    loop = describe_loop(facts, node)
    runs = looping.surely_runs(editor, loop)
    nodes = _invariant_nodes(editor, loop, may_fail=True)
    if not _saves_work(editor, nodes):
        return None
    safe = _invariant_nodes(editor, loop, may_fail=False)
    time = Costs(facts, editor.target.machine, editor.options.dims).time(nodes)
    needs_guard = not runs and (len(safe) < len(nodes) or time > editor.target.machine.branch)
    # An If that the host decides would keep the loop out of a CUDA graph.
    if needs_guard and (editor.target.is_device or not looping.can_guard(editor, loop)):
        needs_guard = False
        nodes = safe
        require(_saves_work(editor, nodes), "what it repeats might fail if it has no iterations")

    move = partial(hoist_nodes, editor, loop.body, nodes, node)
    count = sum(op_of(each) != "Constant" for each in nodes)
    reason = f"moved {count} node{'s' * (count > 1)} out of its body"
    if needs_guard:
        reason += ", to run only if it has an iteration"
        return Finding(node, reason, partial(looping.only_if_it_runs, editor, loop, move))
    return Finding(node, reason, move)


def _saves_work(editor: Editor, nodes: list[ir.Node]) -> bool:
    """ONNX Runtime folds constants in a body too."""
    return not all(editor.facts[value].foldable for node in nodes for value in node.outputs)


def _invariant_nodes(editor: Editor, loop: Loop, may_fail: bool) -> list[ir.Node]:
    varying = set(loop.body.inputs)
    found = []
    for node in loop.body:
        is_safe = may_fail or op_of(node) == "Constant" or cannot_fail(editor.facts, node)
        if varying.isdisjoint(graphs.reads(node)) and is_safe and _can_move(editor, node):
            found.append(node)
        else:
            varying.update(node.outputs)
    return found


def _can_move(editor: Editor, node: ir.Node) -> bool:
    facts = editor.facts
    if not looping.is_pure(node) or _may_be_a_guard(node):
        return False
    for value in node.outputs:
        if value.is_graph_output() or value in facts.undeclarable or not facts[value].dtype:
            return False
        # Stock keeps float32 between float16 nodes, but not across the edge of a body.
        is_widened = editor.target.widens_float16 and facts[value].dtype == ir.DataType.FLOAT16
        if is_widened and op_of(node) not in ("Constant", *graphs.MOVING_OPS):
            return False
    # ONNX Runtime merges these into their readers, if they lie in one graph.
    if op_of(node) == "Transpose":
        return not {op_of(reader) for reader in node.outputs[0].consumers()} <= {"MatMul", "Gemm"}
    return op_of(node) not in graphs.QUANTIZING_OPS


no_ops = each(*LOOP_OPS, match=_no_ops)
sizes = each(*LOOP_OPS, match=_sizes, backwards=True)
invariants = each(*LOOP_OPS, match=_invariants, backwards=True)
