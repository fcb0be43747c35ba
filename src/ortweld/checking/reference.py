"""onnx.reference as an oracle, for models that stock ONNX Runtime cannot run."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_loop, op_scatter_elements, op_split_to_sequence

from ortweld.checking import runners
from ortweld.checking.feeds import Array, Feed
from ortweld.checking.runners import RunError, Runner
from ortweld.rewriter.editing.emulation import QUANTIZING_OPS
from ortweld.rewriter.files import LoadedModel, protos, weights
from ortweld.rewriter.narrow_types import NARROW

_NARROW = {np.dtype(dtype.numpy()) for dtype in NARROW}
_TYPE_AWARE_OPS = frozenset(
    {"Cast", "CastLike", "BitCast", "QuantizeLinear", "DequantizeLinear", "Constant", "Optional"}
    | {"SequenceConstruct", "SequenceInsert", "SequenceEmpty", "SplitToSequence", "ConstantOfShape"}
)
_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


class Reference(ReferenceEvaluator):
    """Computes each node on narrow floats in float32, and rounds once.

    Left alone, NumPy rounds every partial sum, and the oracle is less exact than what it judges.
    Each node runs on stock if stock has it, since the two differ where a tensor is empty or small.
    """

    own_ops: ClassVar[tuple[str, ...]] = ()
    """These never run on stock."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["new_ops"] = [ScatterElements, GatherElements, Loop, SplitToSequence]
        super().__init__(*args, **kwargs)

    def _load_impl(self, node: NodeProto, input_types: Any = None) -> Any:
        is_call = (node.domain, node.op_type) in self.functions_
        # The reference has no quantization before float8 came, in opset 19.
        is_old = node.op_type in QUANTIZING_OPS and self.opsets[""] < 19
        if (
            is_call
            or (node.op_type in _TYPE_AWARE_OPS and not is_old)
            or any(protos.subgraphs(node))
        ):
            return super()._load_impl(node, input_types)
        return partial(_WideNode, self)

    def rounded(self, result: Array, dtype: np.dtype[Any]) -> Array:
        return result.astype(dtype)

    def own_impl(self, node: NodeProto, types: Any) -> Any:
        return super()._load_impl(node, types)


class ReferenceKeepingNan(Reference):
    """Stock's max and min scatters let a later update erase a NaN."""

    own_ops = ("ScatterElements", "ScatterND")


class _Unrounded(Reference):
    def rounded(self, result: Array, dtype: np.dtype[Any]) -> Array:
        return result


class _WideNode:
    """Stands in the evaluator where an OpRun would."""

    def __init__(self, evaluator: Reference, node: NodeProto, run_params: dict[str, Any]) -> None:
        self.onnx_node, self.input, self.output = node, node.input, node.output
        self.op_type, self.domain = node.op_type, node.domain
        self.has_linked_attribute = any(each.ref_attr_name for each in node.attribute)
        self._evaluator, self._run_params = evaluator, run_params
        self._runners: dict[tuple[Any, ...], Runner | None] = {}

    def need_context(self) -> bool:
        return False

    def run(self, *inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        types = [getattr(each, "dtype", None) for each in inputs]
        narrow = next((dtype for dtype in types if dtype in _NARROW), None)
        pairs = zip(inputs, types, strict=True)
        results = self._run([x.astype("f4") if t in _NARROW else x for x, t in pairs], kwargs)
        if narrow is None:
            return tuple(results)
        rounded = self._evaluator.rounded
        return tuple(
            rounded(x, narrow) if getattr(x, "dtype", None) == "f4" else x for x in results
        )

    def _run(self, inputs: list[Any], kwargs: dict[str, Any]) -> Any:
        feed = {name: x for name, x in zip(self.input, inputs, strict=True) if name}
        types = [_type_of(x) for x in inputs]
        if self.has_linked_attribute or any(isinstance(x, list) for x in inputs):
            return self._run_own(inputs, types, kwargs)
        key = tuple(map(str, types))
        if key not in self._runners:
            self._runners[key] = self._on_stock(feed)
        if run := self._runners[key]:
            try:
                results = run({name: np.asarray(x) for name, x in feed.items()})
                return tuple(results.get(name) for name in self.output)
            except RunError as error:
                if not error.is_missing_kernel:
                    raise
        return self._run_own(inputs, types, kwargs)

    def _run_own(self, inputs: list[Any], types: list[Any], kwargs: dict[str, Any]) -> Any:
        implementation = self._evaluator.own_impl(self.onnx_node, types)
        return implementation(self.onnx_node, self._run_params).run(*inputs, **kwargs)

    def _on_stock(self, feed: dict[str, Any]) -> Runner | None:
        if self.op_type in self._evaluator.own_ops or any(x is None for x in feed.values()):
            return None
        inputs = [helper.make_value_info(name, _type_of(x)) for name, x in feed.items()]
        outputs = [ValueInfoProto(name=name) for name in self.output if name]
        graph = helper.make_graph([self.onnx_node], "node", inputs, outputs)
        opsets = [helper.make_opsetid(*item) for item in self._evaluator.opsets.items()]
        try:
            return runners.on_stock(helper.make_model(graph, ir_version=10, opset_imports=opsets))
        except RunError:
            return None


def _type_of(given: Any) -> Any:
    if not hasattr(given, "dtype"):
        return None
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(given.dtype), None)


def runner(model: ModelProto, keeps_nan: bool = False) -> Runner:
    return _runner(_own_copy(model), ReferenceKeepingNan if keeps_nan else Reference)


def unrounded(model: ModelProto) -> Runner:
    """In float32 throughout, from the same weights and inputs."""
    model = _own_copy(model)
    _retarget_casts(model, (TensorProto.FLOAT16, TensorProto.BFLOAT16), TensorProto.FLOAT)
    return _runner(model, _Unrounded)


def reshuffled(model: ModelProto) -> Runner:
    """Rounds at each node, and on each run some results go to their other neighbour."""
    random = np.random.default_rng(0)

    class Reshuffled(Reference):
        def rounded(self, result: Array, dtype: np.dtype[Any]) -> Array:
            # Too little to move a result that is exact.
            span = 2.0 ** -ir.DataType.from_numpy(dtype).mantissa_bitwidth / 5
            moved = result * (1 + span * (2 * random.random(result.shape, np.float32) - 1))
            return np.asarray(moved).astype(dtype)

    return _runner(_own_copy(model), Reshuffled)


def _own_copy(model: ModelProto) -> ModelProto:
    model = copy.deepcopy(model)
    for tensor in weights.external_tensors(model):
        weights.read_inline(tensor)
    if not protos.unrepresentable(model):
        # ONNX Runtime takes nodes in any order, and its float16 converter relies on that.
        model = ir.to_proto(LoadedModel(model, "A", frozenset()).to_ir())
    if model.producer_name == "pytorch":
        # The legacy exporter writes a promotion to bf16 as a Cast to complex128.
        _retarget_casts(model, (TensorProto.COMPLEX128,), TensorProto.BFLOAT16)
    return model


def _runner(model: ModelProto, kind: type[Reference]) -> Runner:
    with runners.running():
        evaluator = kind(model)

    def run(feed: Feed) -> dict[str, Any]:
        with runners.running(), np.errstate(all="ignore"):
            return dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))

    return run


def _retarget_casts(model: ModelProto, old: tuple[int, ...], new: int) -> None:
    for cast in (node for node in protos.nodes(model) if node.op_type == "Cast"):
        for attribute in cast.attribute:
            if attribute.name == "to" and attribute.i in old:
                attribute.i = new


def _positions(indices: Array, axis: int) -> tuple[Array, ...]:
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = indices
    return tuple(positions)


class GatherElements(OpRun):
    """The reference's own refuses indices that are smaller than the data."""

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
        return (*carried, *(stacks or [np.empty(0)] * self.K))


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
