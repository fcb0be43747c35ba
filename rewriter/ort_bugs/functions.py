"""What goes wrong when ONNX Runtime inlines functions, as it does without the library."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import onnx_ir as ir

from ortweld.customops.schemas import DOMAIN, INPUTS
from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.signatures import schema_of
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.ort_bugs import seen_on
from ortweld.rewriter.rules.rule import Finding

_OPSET_OF_SEQUENCES = 11
_NAMES_PER_DEPTH = 10_000


@seen_on("1.20", "1.32")
def folded_if(editor: Editor, node: ir.Node) -> Finding | None:
    """In a model with any local function, it expands the ops that ONNX defines as functions, such
    as HardSwish, before it folds constants. Two expansions of one op get equal names if they lie in
    different graphs. When it folds an If around both, the inner one reads the outer one's values.
    """
    if not editor.model.functions or editor.opset < _OPSET_OF_SEQUENCES:
        return None
    if not is_folded_wrongly(editor.model, editor.facts, node):
        return None

    def rewrite() -> None:
        sequence = editor.add(node, "SequenceConstruct", graphs.operands(node)[0])
        editor.set_input(node, 0, editor.add(node, "SequenceAt", sequence, editor.scalar(0)))

    reason = "a sequence keeps ONNX Runtime from folding it, which would mix up its nested branches"
    return Finding(node, reason, rewrite)


def is_folded_wrongly(model: ir.Model, facts: Facts, node: ir.Node) -> bool:
    """Whether that may happen to this node, once the model has a local function."""
    if graphs.op_of(node) != "If":
        return False
    condition = facts[node.inputs[0]]
    if not condition.foldable and condition.truth is None:
        return False
    return any(_repeats_an_expansion(model, facts.opset, each) for each in graphs.branches(node))


def _repeats_an_expansion(model: ir.Model, opset: int, branch: ir.Graph) -> bool:
    depths: dict[str, set[int]] = defaultdict(set)
    for op_type, depth in _standard_ops(model, branch, 0, set()):
        depths[op_type].add(depth)
    repeated = [op_type for op_type, found in depths.items() if len(found) > 1]
    return any(_is_function(op_type, opset) for op_type in repeated)


def _standard_ops(
    model: ir.Model, nodes: Iterable[ir.Node], depth: int, entered: set[tuple[ir.Function, int]]
) -> Iterator[tuple[str, int]]:
    """Each with the depth of its graph, as they lie once all local functions are inlined."""
    for node in nodes:
        function = model.functions.get(node.op_identifier())
        if function is None:
            yield graphs.op_of(node), depth
        elif (function, depth) not in entered:
            entered.add((function, depth))
            yield from _standard_ops(model, function, depth, entered)
        for subgraph in graphs.subgraphs(node):
            yield from _standard_ops(model, subgraph, depth + 1, entered)


def _is_function(op_type: str, opset: int) -> bool:
    schema = schema_of(op_type, opset)
    if schema is None:
        return False
    # ONNX's stubs lack these two properties.
    return bool(
        schema.has_function  # type: ignore[attr-defined]
        or schema.has_context_dependent_function  # type: ignore[attr-defined]
    )


@seen_on("1.20", "1.32")
def shared_size_names(
    editor: Editor, inputs: Sequence[ir.Value | None], nodes: Sequence[ir.Node]
) -> list[int]:
    """ONNX Runtime gives one buffer to values whose sizes have the same names, and fails the run if
    they differ, as when one broadcasts. Which values meet depends on the order of the nodes, so the
    original may run where its definition would not. Gives the inputs with such names."""
    facts = editor.facts
    shapes: dict[Hashable, set[dims.Shape]] = defaultdict(set)
    for value in (value for node in nodes for value in node.outputs):
        shape = facts[value].shape or ()
        spelling = tuple(dims.name_of(size) or size for size in shape)
        shapes[spelling].add(shape)
    confused = (shape for alike in shapes.values() if len(alike) > 1 for shape in alike)
    names = {dims.name_of(size) for shape in confused for size in shape} - {None}
    return [
        position
        for position, value in enumerate(inputs)
        if not names.isdisjoint(map(dims.name_of, facts[value].shape or ()))
    ]


def hide_size_names(body: ir.Graph, position: int) -> None:
    """A Reshape to its own shape gives the input sizes that equal no others by name."""
    given = body.inputs[position]
    readers = given.uses()
    shape = ir.node("Shape", [given])
    view = ir.node("Reshape", [given, *shape.outputs])
    view.outputs[0].type = given.type
    body[0].prepend([shape, view])
    for reader, operand in readers:
        reader.replace_input_with(operand, view.outputs[0])


@seen_on("1.20", "1.32")
def equal_inlined_names(editor: Editor) -> None:
    """ONNX Runtime can give equal names to what it inlines in a graph and in a subgraph of it, and
    then confuse the two. So each level of subgraphs gets definitions with names of its own."""
    functions = editor.model.functions
    for node in editor.nodes(*INPUTS, domain=DOMAIN):
        depth, function = len(editor.scopes(node)) - 1, functions.get(node.op_identifier())
        if depth == 0 or function is None or node in editor.welded_earlier:
            continue
        node.overload += f"-{depth}"
        if node.op_identifier() not in functions:
            body = function.graph.clone()
            number_values(editor, body, depth * _NAMES_PER_DEPTH)
            copy = ir.Function(DOMAIN, node.op_type, node.overload, graph=body, attributes=())
            functions[copy.identifier()] = copy


def number_values(editor: Editor, body: ir.Graph, first: int = 0) -> None:
    for k, value in enumerate(graphs.all_values(body), first):
        value.name = value.name and f"{editor.definition_prefix}{k}"
    for node in graphs.all_nodes(body):
        node.name = None
