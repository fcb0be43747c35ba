"""A network on each point's neighbours becomes one on plain rows, as the other rules know them.

    Conv<1x1>(Concat(Tile(x), Transpose(Gather(x, knn))))   ->   Gemm(Concat(x[centre], x[other]))

What follows row by row comes along: batch norms, activations, further products, and a reduction
over the neighbours. All stays standard ONNX.
"""

from collections import deque
from collections.abc import Mapping

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing, neighbours
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands, optional_input
from ortweld.rewriter.analysis.neighbours import GATHERS, Features, Leaf
from ortweld.rewriter.editing import weights
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.flattening import Flattening
from ortweld.rewriter.rules.rule import Finding, each

_OPSET_OF_RANGE = 11
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts = editor.facts
    if not editor.has(*neighbours.GROWING_OPS):
        return None
    root = neighbours.multiplied(facts, node)
    leaves = root and neighbours.leaves_of(facts, root)
    if not root or not leaves or not _gains(editor, root, leaves):
        return None
    require(editor.opset >= _OPSET_OF_RANGE, f"it takes opset {_OPSET_OF_RANGE}")
    require(
        not facts.misleads_runtime and facts.undeclarable.isdisjoint(node.outputs),
        "ONNX Runtime infers other sizes around it",
    )
    reason = "its neighbours' features became plain rows"
    return Finding(node, reason, lambda: _Rewrite(editor, node, leaves).run(root))


def _gains(editor: Editor, root: Features, leaves: Mapping[Features, Leaf]) -> bool:
    """Whether a good part of its operand repeats fewer rows, and is not gathered rows already."""
    facts, count = editor.facts, dims.product(root.grid(editor.facts))
    if count == 0 or any(0 in leaf.source.grid(facts) for leaf in leaves.values()):
        return False
    moved = {end: leaf for end, leaf in leaves.items() if leaf.steps}
    is_last = root.axis == len(root.grid(facts))
    if is_last and all(indexing.as_row_gather(facts, end.value) for end in moved):
        return False
    ops = [{op_of(step.value.producer()) for step in leaf.steps} for leaf in moved.values()]
    gathers = sum(not each.isdisjoint(GATHERS) for each in ops)
    # As with edges, it takes two ends: one gather may as well pick a few rows of many.
    is_assumed = len(moved) > 1 or not gathers
    if not (gathers or _is_joined(root)):
        return False
    gaining = 0
    for end, leaf in moved.items():
        answer = editor.sizes.surely_outnumbers(count, dims.product(leaf.source.grid(facts)))
        gaining += end.width(facts) if answer or (answer is None and is_assumed) else 0
    return 4 * gaining >= root.width(facts)


def _is_joined(root: Features) -> bool:
    transpose = made_by(root.value, "Transpose")
    return bool(made_by(transpose.inputs[0] if transpose else root.value, "Concat"))


def _is_plain_batch_norm(facts: Facts, node: ir.Node) -> bool:
    if op_of(node) != "BatchNormalization" or len(node.outputs) > 1:
        return False
    return not attribute(node, "training_mode") and all(facts[x].rank == 1 for x in node.inputs[1:])


class _Rewrite:
    def __init__(self, editor: Editor, node: ir.Node, leaves: Mapping[Features, Leaf]) -> None:
        self._editor, self._facts, self._first = editor, editor.facts, node
        self._flat = Flattening(editor, node, leaves)

    def run(self, root: Features) -> None:
        self._flat.of(root)
        pending = deque([(self._first, root.axis)])
        done: set[ir.Node] = set()
        while pending:
            node, axis = pending.popleft()
            if node in done or node.graph is not self._first.graph or len(node.outputs) != 1:
                continue
            self._flat.anchor = node
            if self._reduce(node, axis):
                done.add(node)
            elif result := self._convert(node, axis):
                done.add(node)
                pending += ((reader, result.axis) for reader in result.value.consumers())

    def _convert(self, node: ir.Node, axis: int) -> Features | None:
        """Replaces a node whose operands are flat by its flat form, and a way back from that."""
        facts, flat, rank = self._facts, self._flat, self._facts[node.outputs[0]].rank
        source = Features(operands(node)[0], axis)
        if rank is None:
            return None
        if op_of(node) == "Transpose":
            axis = [*attribute(node, "perm", range(rank - 1, -1, -1))].index(axis)
        result = Features(node.outputs[0], axis)
        if axis >= rank or not result.width(facts):
            return None
        if source in flat.rows and neighbours.multiplied(facts, node) == source:
            rows = self._multiplied(node, flat.rows[source])
        elif source in flat.rows and axis == 1 and _is_plain_batch_norm(facts, node):
            rows = flat.add(node.op_type, flat.rows[source], *operands(node)[1:], **node.attributes)
        elif source in flat.rows and self._is_layer_norm(node, axis):
            settings = {**node.attributes, "axis": -1}
            rows = flat.add(node.op_type, flat.rows[source], *operands(node)[1:], **settings)
        elif (sources := neighbours.rowwise_operands(facts, result)) and all(
            each in flat.rows for each in sources
        ):
            rows = flat.of(result)
        else:
            return None
        back = Features(flat.unflattened(rows, result, flat.grid), axis)
        self._editor.replace(node.outputs, [back.value])
        flat.rows[back] = rows
        return back

    def _is_layer_norm(self, node: ir.Node, axis: int) -> bool:
        is_last = axis + 1 == self._facts[node.outputs[0]].rank
        are_vectors = all(self._facts[value].rank == 1 for value in operands(node)[1:])
        is_norm = op_of(node) == "LayerNormalization" and attribute(node, "axis", -1) in (-1, axis)
        return is_norm and is_last and are_vectors

    def _multiplied(self, node: ir.Node, rows: ir.Value) -> ir.Value:
        matrix, bias = operands(node)[1], optional_input(node, 2)
        is_transposed = bool(attribute(node, "transB"))
        if node.op_type == "Conv":
            matrix, is_transposed = weights.derived(self._editor, "Flatten", matrix), True
        return weights.multiply(self._editor, node, rows, matrix, is_transposed, bias)

    def _reduce(self, node: ir.Node, axis: int) -> bool:
        """A reduction over the neighbours is one over runs of rows."""
        facts, flat, source = self._facts, self._flat, Features(operands(node)[0], axis)
        if op_of(node) not in _REDUCTIONS or source not in flat.rows:
            return False
        given, grid = optional_input(node, 1), source.grid(facts)
        axes = attribute(node, "axes", ()) if given is None else facts[given].integers or ()
        last, run = len(grid) - (axis == len(grid)), grid[-1]
        if [k % (len(grid) + 1) for k in axes] != [last] or len(grid) < 2:
            return False
        if not isinstance(run, int) or run == 0 or facts[node.outputs[0]].shape is None:
            return False
        runs = flat.add("Reshape", flat.rows[source], [-1, run, source.width(facts)])
        if given is None:
            rows = flat.add(node.op_type, runs, axes=[1], keepdims=0)
        else:
            rows = flat.add(node.op_type, runs, [1], keepdims=0)
        shape = flat.add("Slice", flat.grid, [0], [len(grid) - 1])
        if attribute(node, "keepdims", 1):
            shape = flat.add("Concat", shape, [1], axis=0)
        elif axis > last:
            axis -= 1
        result = flat.unflattened(rows, Features(node.outputs[0], axis), shape)
        self._editor.replace(node.outputs, [result])
        return True


search = each("Conv", "MatMul", "Gemm", match=_match)
