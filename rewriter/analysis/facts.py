"""Proves a Fact for every value, in one pass over the model.

Sizes come from the model's inputs, whose shapes ONNX Runtime enforces, and from the ops. Any other
declaration gives a type at most: nothing checks its shape, and edited models carry stale ones.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.dims import Dim, Polynomial
from ortweld.rewriter.analysis.fact import NOTHING, Fact
from ortweld.rewriter.analysis.node_inference import NodeInference
from ortweld.rewriter.analysis.signatures import flaw_of

# Each level of loops infers its bodies a few times, and each call its function's body.
_MAX_LOOP_DEPTH, _LOOP_ATTEMPTS, _MAX_CALL_DEPTH, _MAX_CALLED_NODES = 2, 3, 8, 2_000_000


def declared_type(value: ir.Value) -> Fact:
    if isinstance(value.type, ir.SequenceType) and isinstance(value.type.elem_type, ir.TensorType):
        return Fact(item_type=value.type.elem_type.dtype)
    return Fact(value.type.dtype) if isinstance(value.type, ir.TensorType) else NOTHING


def _enforced(value: ir.Value) -> Fact:
    """What ONNX Runtime checks of one of the model's inputs."""
    fact = declared_type(value)
    if not fact.dtype or value.shape is None:
        return fact
    if len(value.shape) == 0:
        return Fact(fact.dtype, loose_shape=())
    return Fact(fact.dtype, tuple(map(_input_size, value.shape)))


def _input_size(dim: int | ir.SymbolicDim) -> Dim:
    if isinstance(dim, int):
        return dim if dim >= 0 else dims.fresh()
    return dims.fresh(dim.value)


class Facts:
    def __init__(self, model: ir.Model) -> None:
        self.unknowns = dims.Unknowns()
        self.opset: int = model.opset_imports.get("", 0)
        self._model = model
        self._facts: dict[ir.Value, Fact] = {}
        self._types: set[ir.DataType] = set()
        self._origins: dict[Dim, tuple[ir.Value, int]] = {}
        self._nodes = NodeInference(model, self.unknowns)
        self._rejected: list[ir.Node] = []
        self._loop_depth = self._call_depth = self._called_nodes = 0
        self._infer_graph(model.graph, [_enforced(value) for value in model.graph.inputs])
        self.undeclarable = graphs.upstream_of(self._rejected)
        """Values whose shapes must stay hidden. They lead to a node that ONNX Runtime runs, but
        would refuse to load if it knew what is proven here."""

    def __getitem__(self, value: ir.Value | None) -> Fact:
        return self._facts.get(value, NOTHING)  # type: ignore[arg-type]

    def __setitem__(self, value: ir.Value, fact: Fact) -> None:
        is_unread = fact.dtype == ir.DataType.INT64 and fact.contents is None
        if is_unread and (length := fact.short_length) is not None:
            fact = replace(fact, contents=tuple(dims.element(value, k) for k in range(length)))
        self._facts[value] = fact
        self._types.add(fact.dtype)
        if self._call_depth == 0:
            for axis, dim in enumerate(fact.shape or ()):
                if isinstance(dim, Polynomial) and dim not in self._origins:
                    self._origins[dim] = (value, axis)

    @property
    def misleads_runtime(self) -> bool:
        """ONNX Runtime infers a wrong size somewhere. It would give that tensor's buffer to a value
        that is declared with such a size, and then fail the run, or fold it into a new Shape."""
        return self._nodes.misleads_runtime

    def has_any(self, types: Iterable[ir.DataType]) -> bool:
        """Whether a value has, or once had, one of these types."""
        return not self._types.isdisjoint(types)

    def origin(self, size: Dim) -> tuple[ir.Value, int] | None:
        """The first value to have a symbolic size, and its axis."""
        value, axis = self._origins.get(size, (None, 0))
        if self.misleads_runtime and value is not None and value.producer() is not None:
            return None
        # A loop's body may have been inferred again since.
        if value is None or (self[value].shape or ())[axis : axis + 1] != (size,):
            return None
        return value, axis

    def hand_over(self, old: ir.Value, new: ir.Value) -> None:
        """Record that `new` holds what `old` did."""
        self[new] = self[old]
        if old in self.undeclarable:
            self.undeclarable.add(new)
        for axis, dim in enumerate(self[old].shape or ()):
            if self._origins.get(dim) == (old, axis):
                self._origins[dim] = self._first_with(dim, new)

    def _first_with(self, size: Dim, value: ir.Value) -> tuple[ir.Value, int]:
        """The nodes that were made to compute the value may have the size before it."""
        while node := value.producer():
            earlier = [each for each in graphs.operands(node) if size in (self[each].shape or ())]
            if not earlier:
                break
            value = earlier[0]
        return value, (self[value].shape or ()).index(size)

    def infer(self, node: ir.Node) -> None:
        """Derive the facts of a node's outputs, and of all that its subgraphs hold."""
        results = self._results_of(node, [self[value] for value in node.inputs])
        for k, value in enumerate(node.outputs):
            fact = results[k] if k < len(results) else NOTHING
            self[value] = fact if fact.dtype else fact.typed_like(declared_type(value))

    def enter(self, call: ir.Node) -> None:
        """Give the values in a function the facts that they have in this call of it."""
        self._results_of(call, [self[value] for value in call.inputs])

    def _results_of(self, node: ir.Node, inputs: list[Fact]) -> list[Fact]:
        if flaw_of(node, self.opset):
            return []
        match graphs.op_of(node):
            case "If":
                return self._infer_if(node, inputs[0])
            case "Loop":
                return self._infer_loop(node, inputs[2:])
            case "Scan" if self.opset >= 9:
                return self._infer_scan(node, inputs)
        if bodies := graphs.subgraphs(node):
            for body in bodies:
                self._infer_graph(body, [])
            return []
        if node.domain and (function := self._model.functions.get(node.op_identifier())):
            return self._infer_call(node, function, inputs)
        results = self._nodes.infer(node, inputs)
        if results.is_rejected:
            self._rejected.append(node)
        return results.facts

    def _infer_graph(self, graph: ir.Graph, inputs: Sequence[Fact]) -> list[Fact]:
        for value in graph.initializers.values():
            # An initializer that is also an input is only a default.
            if value.const_value is not None and not value.is_graph_input():
                self[value] = Fact.of_tensor(value.const_value)
        for k, value in enumerate(graph.inputs):
            passed, declared = inputs[k] if k < len(inputs) else NOTHING, declared_type(value)
            # The legacy exporter starts a bf16 list as an empty one of float.
            self[value] = declared if declared.item_type else passed.typed_like(declared)
        for node in graph:
            self.infer(node)
        return [self[value] for value in graph.outputs]

    def _infer_if(self, node: ir.Node, condition: Fact) -> list[Fact]:
        results = {}
        for side, branch in zip((True, False), graphs.branches(node), strict=True):
            earlier = len(self._rejected)
            results[side] = self._infer_graph(branch, [])
            if condition.truth not in (None, side):
                del self._rejected[earlier:]  # it never runs, and goes when the If is inlined
        if condition.truth is not None:
            return results[condition.truth]
        return [a.or_else(b) for a, b in zip(results[True], results[False], strict=True)]

    def _infer_loop(self, node: ir.Node, initial: Sequence[Fact]) -> list[Fact]:
        """The state may change shape, so a size holds only if an iteration is shown to keep it."""
        body, earlier = graphs.attribute(node, "body"), len(self._rejected)
        counters = [_counter(body.inputs[0]), Fact(ir.DataType.BOOL, loose_shape=())]
        self._loop_depth += 1
        start = [fact.type_and_shape for fact in initial]
        state = start
        for _ in range(_LOOP_ATTEMPTS if self._loop_depth <= _MAX_LOOP_DEPTH else 0):
            _, *results = self._infer_graph(body, [*counters, *state])
            widened = list(map(_widened, start, state, results))
            if widened == state:
                break
            state = widened
            del self._rejected[earlier:]
        else:
            state = [fact.type_only for fact in initial]
            _, *results = self._infer_graph(body, [*counters, *state])
        self._loop_depth -= 1
        finals = [a.or_else(b) for a, b in zip(start, results, strict=False)]
        items = zip(body.outputs[1 + len(start) :], results[len(start) :], strict=True)
        length = self._iterations(node)
        return finals + [_stacked_by_loop(value, fact, length) for value, fact in items]

    def _iterations(self, loop: ir.Node) -> Dim:
        """How often a Loop runs its body."""
        body = graphs.attribute(loop, "body")
        limit, start = (graphs.optional_input(loop, k) for k in (0, 1))
        condition = body.outputs[0]
        while copy := graphs.made_by(condition, "Identity"):
            condition = copy.inputs[0]
        goes_on = self[condition].truth or condition is body.inputs[1]
        starts = start is None or self[start].truth
        counts = self[limit].contents or ()
        if starts and goes_on and len(counts) == 1 and dims.is_size(counts[0]):
            return counts[0]
        return self.unknowns.derived("iterations", loop)

    def _infer_scan(self, node: ir.Node, inputs: Sequence[Fact]) -> list[Fact]:
        """ONNX Runtime holds the state to its first shape. The other inputs lose an axis."""
        scanned = graphs.attribute(node, "num_scan_inputs")
        state = [fact.type_and_shape for fact in inputs[: len(inputs) - scanned]]
        axes = graphs.attribute(node, "scan_input_axes", [0] * scanned)
        slices = list(map(_without_axis, inputs[len(state) :], axes))
        results = self._infer_graph(graphs.attribute(node, "body"), state + slices)
        items = results[len(state) :]
        length = _size_along(inputs[len(state)], axes[0])
        new_axes = graphs.attribute(node, "scan_output_axes", [0] * len(items))
        stacked = [_with_axis(*each, length) for each in zip(items, new_axes, strict=False)]
        return state + stacked

    def _infer_call(self, node: ir.Node, function: ir.Function, inputs: list[Fact]) -> list[Fact]:
        self._called_nodes += len(function.graph)
        if self._call_depth >= _MAX_CALL_DEPTH or self._called_nodes > _MAX_CALLED_NODES:
            return []
        self._call_depth += 1
        earlier = len(self._rejected)
        results = [fact.type_and_shape for fact in self._infer_graph(function.graph, inputs)]
        self._call_depth -= 1
        if len(self._rejected) > earlier:
            self._rejected[earlier:] = [node]
        if all(fact.dtype for fact in results):
            return results
        # A node that refers to the function's attributes has no facts of its own.
        types = self._nodes.onnx.types_of_call(node, function, inputs)
        return [fact.typed_like(other) for fact, other in zip(results, types, strict=False)]


def _counter(value: ir.Value) -> Fact:
    """ONNX Runtime passes the iteration's number as a scalar if the body declares one."""
    if value.shape is None:
        return Fact(ir.DataType.INT64, loose_shape=())
    return Fact(ir.DataType.INT64, (1,) if len(value.shape) else ())


def _widened(start: Fact, assumed: Fact, result: Fact) -> Fact:
    """What to assume of a loop's state next, given what an iteration made of the last guess."""
    first, old, new = start.nominal_shape, assumed.nominal_shape, result.nominal_shape
    if first is None or old is None or new is None or len(old) != len(new):
        return assumed.type_only
    # A size that already differs from the first one is an unknown that stands for any.
    shape = tuple(
        dims.either(size, after) if size == before else size
        for before, size, after in zip(first, old, new, strict=True)
    )
    if assumed.shape is None or result.shape is None:
        return replace(assumed.type_only, loose_shape=shape)
    return replace(assumed.type_only, shape=shape)


def _stacked_by_loop(result: ir.Value, item: Fact, length: Dim) -> Fact:
    """After no iterations, ONNX Runtime gives 0 for each size that it did not know at load."""
    if item.shape is None:
        return item.type_only
    if isinstance(length, int) and length > 0:
        return _with_axis(item, 0, length)
    if result.shape is None or len(result.shape) != len(item.shape):
        return item.type_only
    pairs = zip(item.shape, result.shape, strict=True)
    sizes = [
        size if isinstance(size, int) and size == declared else dims.fresh(dims.name_of(size))
        for size, declared in pairs
    ]
    return Fact(item.dtype, (length, *sizes))


def _size_along(fact: Fact, axis: int) -> Dim:
    shape = fact.shape or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else dims.fresh()


def _with_axis(fact: Fact, axis: int, length: Dim) -> Fact:
    if fact.shape is None or not -len(fact.shape) - 1 <= axis <= len(fact.shape):
        return fact.type_only
    sizes = list(fact.shape)
    sizes.insert(axis % (len(sizes) + 1), length)
    return Fact(fact.dtype, tuple(sizes))


def _without_axis(fact: Fact, axis: int) -> Fact:
    if not fact.shape or not -len(fact.shape) <= axis < len(fact.shape):
        return fact.type_only
    sizes = list(fact.shape)
    del sizes[axis]
    return Fact(fact.dtype, tuple(sizes))
