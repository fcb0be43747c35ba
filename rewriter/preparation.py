"""What a model needs before the rules run."""

import itertools

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortweld.customops.schemas import DOMAIN
from ortweld.errors import ModelError
from ortweld.rewriter.analysis import graphs
from ortweld.rewriter.analysis.signatures import flaw_of, malformed
from ortweld.rewriter.narrow_types import SMALL_FLOATS, STORAGE
from ortweld.rewriter.opsets import OLDEST_OPSET

MAX_NESTING = 30
_CANDIDATES = ("ScatterElements", "ScatterND", "GatherElements", "Where", "If", "Loop", "Scan")
_GUARDED = ("QuantizeLinear", "Clip")
"""After a custom node, these may need a guard."""
_INLINED_PREFIX = "_inlfunc_"


def prepare(original: ir.Model) -> ir.Model:
    """A copy for the rules to work on: in order, well formed, and with no name used twice."""
    _check_nesting(original)
    try:
        model = original.clone()
    except RuntimeError as error:
        raise ModelError(
            "the graph is out of order, or reads a value that nothing defines"
        ) from error
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    if model.ir_version < 4:
        # Then every initializer had to be listed as an input, and none could be overridden.
        for graph in graphs.all_graphs(model.graph):
            for value in [value for value in graph.inputs if value.is_initializer()]:
                graph.inputs.remove(value)
    _inline_functions(model)
    _check_nodes(model)
    _make_names_unique(model.graph)
    return model


def _check_nodes(model: ir.Model) -> None:
    """A rewrite could drop or replace a malformed node, and so make a broken model run."""
    opset = model.opset_imports.get("", 0)
    if opset < OLDEST_OPSET:
        return
    functions = {key: function for key, function in model.functions.items() if key[0] != DOMAIN}
    called = set()
    pending = [model.graph]
    while pending:
        body = pending.pop()
        for node in graphs.all_nodes(body):
            if flaw := flaw_of(node, opset, in_function=body is not model.graph):
                raise malformed(node.op_type, graphs.describe(node), flaw)
            key = node.op_identifier()
            if key not in functions:
                continue
            function = functions[key]
            if len(node.inputs) > len(function.inputs) or len(node.outputs) > len(function.outputs):
                flaw = "it has more than its function"
                raise malformed(node.op_type, graphs.describe(node), flaw)
            if key not in called:
                called.add(key)
                pending.append(function.graph)


def _check_nesting(model: ir.Model) -> None:
    """The rewriter recurses into subgraphs, and nowhere else."""
    level = graphs.bodies(model)
    for _ in range(MAX_NESTING + 1):
        level = [body for graph in level for node in graph for body in graphs.subgraphs(node)]
    if level:
        raise ModelError(f"subgraphs are nested too deeply: the limit is {MAX_NESTING} levels")


def _make_names_unique(main: ir.Graph) -> None:
    """Branches and functions may share names, which clash once nodes move between them."""
    values = list(dict.fromkeys((*main.inputs, *main.outputs, *graphs.all_values(main))))
    # ONNX Runtime would give these names again when it inlines the definitions.
    for value in values[len({*main.inputs, *main.outputs}) :]:
        if value.name and value.name.startswith(_INLINED_PREFIX):
            value.name = _free_name(value, value.name.replace(_INLINED_PREFIX, "inlined_", 1))
    for node in graphs.all_nodes(main):
        node.name = node.name and node.name.replace(_INLINED_PREFIX, "inlined_", 1)
    # onnx-ir's NameFixPass would let sibling branches keep equal names, and name omitted outputs.
    for things in (values, list(graphs.all_nodes(main))):
        taken, seen, serials = {thing.name for thing in things}, set(), itertools.count(1)
        for thing in things:
            if thing.name in seen:
                names = (f"{thing.name}_{serial}" for serial in serials)
                thing.name = next(name for name in names if name not in taken)
                taken.add(thing.name)
            if thing.name:
                seen.add(thing.name)


def _free_name(value: ir.Value, name: str) -> str:
    """A graph's initializers are looked up by name, so no two may share one even for a moment."""
    while value.graph is not None and name in value.graph.initializers:
        name += "_"
    return name


def _inline_functions(model: ir.Model) -> None:
    """Custom nodes get no types inside a function, so functions that might hold one are inlined."""
    functions = {key: function for key, function in model.functions.items() if key[0] != DOMAIN}
    if not functions:
        return
    bodies = [model.graph, *(function.graph for function in functions.values())]
    has_narrow_types = any(graphs.mentions(body, {*STORAGE, *SMALL_FLOATS}) for body in bodies)
    chosen = set(functions) if has_narrow_types else set()
    calls = {key: {node.op_identifier() for node in f.all_nodes()} for key, f in functions.items()}
    wanted = {("", op, "") for op in (*_CANDIDATES, *_GUARDED)}
    while found := {key for key in calls.keys() - chosen if calls[key] & (wanted | chosen)}:
        chosen |= found
    for key in chosen:
        opsets = functions[key].opset_imports
        # ONNX allows them to differ only where the ops in use mean the same in both.
        for domain in opsets.keys() & model.opset_imports.keys():
            opsets[domain] = model.opset_imports[domain]
    try:
        InlinePass(lambda function: function.identifier() in chosen)(model)
    except (ir.passes.PassError, ir.passes.PreconditionError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"cannot inline the model's functions: {error.__cause__ or error}"
        ) from error
