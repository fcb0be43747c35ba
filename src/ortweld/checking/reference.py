"""Runs a model node by node: where stock ONNX Runtime cannot, and to measure its rounding."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_loop, op_scatter_elements, op_split_to_sequence

from ortweld.checking import runners
from ortweld.checking.arithmetic import CASTS, Arithmetic
from ortweld.checking.feeds import Array, Feed
from ortweld.checking.runners import RunError, Runner
from ortweld.rewriter.analysis.graphs import QUANTIZING_OPS
from ortweld.rewriter.files import LoadedModel, protos, weights

_TYPE_AWARE_OPS = frozenset(
    {*CASTS, "BitCast", "QuantizeLinear", "DequantizeLinear", "Constant", "Optional"}
    | {"SequenceConstruct", "SequenceInsert", "SequenceEmpty", "SplitToSequence", "ConstantOfShape"}
)
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
# The evaluators of subgraphs and functions are made by onnx, so these cannot be passed to them.
_ARITHMETIC: ContextVar[Arithmetic] = ContextVar("arithmetic")
_KEEPS_NAN: ContextVar[bool] = ContextVar("keeps_nan")


class NodeByNode:
    """Runs a model on onnx.reference, in any arithmetic."""

    def __init__(self, model: ModelProto) -> None:
        with runners.running():
            self._evaluator = _Evaluator(_own_copy(model))

    def run(
        self, feed: Feed, arithmetic: Arithmetic | None = None, keeps_nan: bool = False
    ) -> dict[str, Any]:
        """Stock's max and min scatters and its bf16 Sign erase NaN, and by default so does this."""
        _ARITHMETIC.set(arithmetic or Arithmetic())
        _KEEPS_NAN.set(keeps_nan)
        with runners.running(), np.errstate(all="ignore"):
            results = self._evaluator.run(None, feed)
        return dict(zip(self._evaluator.output_names, results, strict=True))


class _Evaluator(ReferenceEvaluator):
    """Each node runs on stock if it can, since the two differ where a tensor is empty or small."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.sessions: dict[tuple[Any, ...], Runner | None] = {}
        """Shared by the nodes that have the same op, attributes and types."""
        kwargs["new_ops"] = [ScatterElements, GatherElements, Loop, SplitToSequence, Erf]
        super().__init__(*args, **kwargs)
        for position in _computing_sizes(self.nodes_, {each.name for each in self.inits_}):
            if isinstance(node := self.rt_nodes_[position], Kernel):
                node.computes_a_size = True
        self._release_after_last_use()

    def retrieve_external_data(self, initializer: TensorProto) -> Array:
        inline = copy.deepcopy(initializer)
        weights.read_inline(inline)
        return numpy_helper.to_array(inline)

    def own_impl(self, node: NodeProto, types: Any) -> Any:
        return super()._load_impl(node, types)

    def _load_impl(self, node: NodeProto, input_types: Any = None) -> Any:
        is_call = (node.domain, node.op_type) in self.functions_
        # The reference has no quantization before float8 came, in opset 19.
        is_old = node.op_type in QUANTIZING_OPS and self.opsets[""] < 19
        is_type_aware = node.op_type in _TYPE_AWARE_OPS and not is_old
        is_exact = is_type_aware and node.op_type not in (*CASTS, "QuantizeLinear")
        if is_call or is_exact or any(protos.subgraphs(node)):
            return super()._load_impl(node, input_types)
        return partial(Kernel, self, is_type_aware)

    def _release_after_last_use(self) -> None:
        """The reference would keep every value until the run ends."""
        last_uses = {}
        for position, node in enumerate(self.nodes_):
            last_uses.update(dict.fromkeys(_names_in(node), position))
        dead = defaultdict(list)
        for name in last_uses.keys() - {"", *self.output_names}:
            dead[last_uses[name]].append(name)
        steps: list[Any] = []
        for position, step in enumerate(self.rt_nodes_):
            steps += (step, _Release(dead[position]))
        self.rt_nodes_ = steps


def _computing_sizes(nodes: Sequence[NodeProto], constants: set[str]) -> Iterator[int]:
    """The positions of the nodes that work out a size or an index from shapes and constants.

    Exporters do that in floats, as in `int(n ** 0.5)`, where another rounding gives another size.
    """
    static = {"", *constants}
    for node in nodes:
        is_from_static = static.issuperset(node.input) and not any(protos.subgraphs(node))
        if is_from_static or node.op_type in ("Shape", "Size"):
            static.update(node.output)
    needed: set[str] = set()
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        if node.op_type in ("Shape", "Size"):
            continue
        is_needed = not needed.isdisjoint(filter(None, node.output))
        makes_integers = any(each.name == "to" and each.i in _INTEGERS for each in node.attribute)
        if is_needed or makes_integers or node.op_type in ("Range", "Resize", "Floor", "Ceil"):
            needed.update(static.intersection(node.input))
        if is_needed:
            yield position


def _names_in(node: NodeProto) -> list[str]:
    names = [*node.input, *node.output]
    for graph in protos.subgraphs(node):
        names += (output.name for output in graph.output)
        names += (name for inner in graph.node for name in _names_in(inner))
    return names


class _Release:
    """Stands in the evaluator where an OpRun would, and drops values from the run."""

    op_type = "Release"
    input = output = ()
    has_linked_attribute = False

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def need_context(self) -> bool:
        return True

    def run(self, context: dict[str, Any], **unused: Any) -> tuple[()]:
        for name in self._names:
            context.pop(name, None)
        return ()


class Kernel:
    """One node, which stands in the evaluator where an OpRun would."""

    def __init__(
        self, evaluator: _Evaluator, is_type_aware: bool, node: NodeProto, params: dict[str, Any]
    ) -> None:
        self.onnx_node = node
        self.op_type = node.op_type
        self.input = list(node.input)
        self.output = list(node.output)
        self.has_linked_attribute = any(each.ref_attr_name for each in node.attribute)
        self.is_type_aware = is_type_aware
        """It takes narrow inputs as they are."""
        self.is_reducing = any(each.s in (b"add", b"mul") for each in node.attribute)
        self.computes_a_size = False
        self._evaluator = evaluator
        self._params = params
        self._links: dict[str, Any] = {}
        self._nameless = _without_names(node)
        self._key = self._nameless.SerializeToString()

    def need_context(self) -> bool:
        return False

    def run(self, *inputs: Any, **links: Any) -> Sequence[Any]:
        self._links = links
        is_bf16_sign = self.op_type == "Sign" and inputs[0].dtype.name == "bfloat16"
        if is_bf16_sign and not _KEEPS_NAN.get():
            inputs = (np.where(np.isnan(inputs[0]), np.zeros_like(inputs[0]), inputs[0]),)
        arithmetic = Arithmetic() if self.computes_a_size else _ARITHMETIC.get()
        return arithmetic.run(self, list(inputs))

    def compute(self, inputs: list[Any]) -> Sequence[Any]:
        results = None if self.is_type_aware else self.on_stock(inputs)
        if results is not None:
            return results
        implementation = self._evaluator.own_impl(self.onnx_node, list(map(_type_of, inputs)))
        own: Sequence[Any] = implementation(self.onnx_node, self._params).run(
            *inputs, **self._links
        )
        return own

    def on_stock(self, inputs: list[Any]) -> Sequence[Any] | None:
        """None if stock has no kernel for these types."""
        given = {name: x for name, x in zip(self._nameless.input, inputs, strict=True) if name}
        is_plain = all(hasattr(x, "dtype") for x in given.values())
        is_own = _KEEPS_NAN.get() and self.op_type in ("ScatterElements", "ScatterND")
        if self.has_linked_attribute or is_own or not is_plain:
            return None
        feed = {name: np.asarray(x) for name, x in given.items()}
        sessions = self._evaluator.sessions
        key = (self._key, *(x.dtype for x in feed.values()))
        if key not in sessions:
            sessions[key] = self._session(feed)
        if (session := sessions[key]) is None:
            return None
        try:
            results = session(feed)
        except RunError as error:
            if error.is_missing_kernel:
                return None
            raise RunError(f"in the node that makes {self.output[0]!r}: {error}") from None
        return [results.get(name) for name in self._nameless.output]

    def _session(self, feed: Feed) -> Runner | None:
        inputs = [helper.make_value_info(name, _type_of(x)) for name, x in feed.items()]
        outputs = [ValueInfoProto(name=name) for name in self._nameless.output if name]
        graph = helper.make_graph([self._nameless], "node", inputs, outputs)
        opsets = [helper.make_opsetid(*item) for item in self._evaluator.opsets.items()]
        try:
            return runners.on_stock(helper.make_model(graph, ir_version=10, opset_imports=opsets))
        except RunError:
            return None


def _without_names(node: NodeProto) -> NodeProto:
    return NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        attribute=node.attribute,
        input=[name and f"input{k}" for k, name in enumerate(node.input)],
        output=[name and f"output{k}" for k, name in enumerate(node.output)],
    )


def _type_of(given: Any) -> Any:
    if not hasattr(given, "dtype"):
        return None
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(given.dtype), None)


def _own_copy(model: ModelProto) -> ModelProto:
    model = copy.deepcopy(model)
    for attribute in (each for node in protos.nodes(model) for each in node.attribute):
        if weights.is_external(attribute.t):
            weights.read_inline(attribute.t)
    if not protos.unrepresentable(model):
        # ONNX Runtime takes nodes in any order, and its float16 converter relies on that.
        model = ir.to_proto(LoadedModel(model, "the original", frozenset()).to_ir())
    # PyTorch's legacy exporter writes a promotion to bf16 as a Cast to complex128.
    casts = (node for node in protos.nodes(model) if node.op_type == "Cast")
    for attribute in (each for node in casts for each in node.attribute if each.name == "to"):
        if model.producer_name == "pytorch" and attribute.i == TensorProto.COMPLEX128:
            attribute.i = TensorProto.BFLOAT16
    return model


class Erf(OpRun):
    """The reference's own rounds to float32."""

    def _run(self, x: Array) -> tuple[Array]:
        return (np.vectorize(math.erf, otypes=[x.dtype])(x),)


def _positions(indices: Array, axis: int) -> tuple[Array, ...]:
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = indices
    return tuple(positions)


class GatherElements(OpRun):
    """Before onnx 1.24, the reference's own refuses indices that are smaller than the data."""

    def _run(self, data: Array, indices: Array, axis: int = 0) -> tuple[Array]:
        return (data[_positions(indices, axis)],)


class Loop(op_loop.Loop):
    """The reference's own never starts if the condition is left out, and joins the results of the
    iterations along their first axis and not along a new one."""

    op_domain = ""

    def _run(self, M: Array | None, cond: Array | None, *state: Any, **kwargs: Any) -> Any:
        run_body: Callable[..., list[Any]] = self._run_body  # type: ignore[attr-defined]
        names = self.body.input_names  # type: ignore[attr-defined]
        settings = {name: kwargs.get(name) for name in ("attributes", "bindings")}
        going, carried = np.array(True) if cond is None else cond, list(state)
        scanned: list[list[Array]] = []
        while going and (M is None or len(scanned) < M):
            given = zip(names, [np.array(len(scanned)), going, *carried], strict=True)
            going, *results = run_body((kwargs.get("context") or {}) | dict(given), **settings)
            carried = results[: len(state)]
            scanned.append(results[len(state) :])
        stacks = [np.stack(each) for each in zip(*scanned, strict=True)]
        items = self.body.proto_.output[1 + len(state) :]  # type: ignore[attr-defined]
        return (*carried, *(stacks or map(_no_items, items)))


def _no_items(declared: ValueInfoProto) -> Array:
    """A scan output after no iterations. Like stock's, it has 0 for each size that is a name."""
    tensor = declared.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type or TensorProto.FLOAT)
    return np.empty((0, *(size.dim_value for size in tensor.shape.dim)), dtype)


class SplitToSequence(op_split_to_sequence.SplitToSequence):
    """Like ONNX Runtime, drops the axis under a split of 1 too, as PyTorch's `unbind` expects."""

    op_domain = ""

    def _run(self, mat: Array, split: Array | None = None, axis: int = 0, keepdims: int = 1) -> Any:
        is_one = split is not None and split.ndim == 0 and split == 1
        return super()._run(mat, None if is_one else split, axis, keepdims)


class ScatterElements(OpRun):
    """The reference's own loops in Python, and lets a later update erase a NaN."""

    def _run(
        self, data: Array, indices: Array, updates: Array, axis: int = 0, reduction: str = "none"
    ) -> tuple[Array]:
        if reduction != "none" and reduction not in _COMBINERS:
            standard: Callable[..., Array] = op_scatter_elements.scatter_elements
            return (standard(data, indices, updates, axis=axis, reduction=reduction),)
        result = data.copy()
        if reduction in _COMBINERS:
            _COMBINERS[reduction].at(result, _positions(indices, axis), updates)
        else:
            result[_positions(indices, axis)] = updates
        return (result,)
