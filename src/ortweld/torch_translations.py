"""What PyTorch's exporter lacks for a backward pass, in onnxscript."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import opset18, optimizer, rewriter
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules import common as rules

# The exporter hands a translation numbers, lists and traced values alike.
op: Any = opset18
_ALL = (0, sys.maxsize, 1)


def _is_whole(start: Any = None, end: Any = None, step: Any = 1) -> bool:
    return all(isinstance(each, int) for each in (start, end, step)) and (start, end, step) == _ALL


def slice_backward(grad: Any, sizes: Any, dim: int, start: Any, end: Any, step: int) -> Any:
    """For a step of 1."""
    if _is_whole(start, end, step):
        return op.Identity(grad)
    dim %= len(sizes)
    size = sizes[dim]
    from_front = op.Where(op.Less(start, 0), op.Add(start, size), start)
    before = op.Clip(from_front, 0, size)
    kept = op.Shape(grad, start=dim, end=dim + 1)
    after = op.Sub(op.Sub(size, before), kept)
    is_padded = [int(axis == dim) for axis in range(len(sizes))]
    return op.Pad(grad, op.Concat(op.Mul(before, is_padded), op.Mul(after, is_padded), axis=0))


def select_backward(grad: Any, sizes: Any, dim: int, index: Any) -> Any:
    return slice_backward(op.Unsqueeze(grad, [dim]), sizes, dim, index, None, 1)


def index_add(data: Any, dim: int, index: Any, source: Any, alpha: float = 1) -> Any:
    rank = len(data.shape)
    if alpha != 1:
        source = op.Mul(source, alpha)
    index = op.Cast(index, to=ir.DataType.INT64)
    if dim % rank == 0:
        return op.ScatterND(data, op.Unsqueeze(index, [-1]), source, reduction="add")
    others = [axis for axis in range(rank) if axis != dim % rank]
    index = op.Expand(op.Unsqueeze(index, others), op.Shape(source))
    return op.ScatterElements(data, index, source, axis=dim, reduction="add")


def product(data: Any, dims: Sequence[int], output_dtype: Any = None) -> Any:
    """For the primitive that the gradient of a product decomposes into."""
    return op.ReduceProd(data, list(dims), keepdims=False)


def _exact(argument: Any) -> Any:
    if isinstance(argument, float):
        return op.Constant(value=ir.tensor(argument, dtype=ir.DataType.DOUBLE))
    return argument


def exactly(translation: Callable[..., Any]) -> Callable[..., Any]:
    """onnxscript would round the translation's numbers to float32, and then cast them."""
    return lambda *args, **kwargs: translation(*map(_exact, args), **kwargs)


def aten_translations() -> dict[str, Callable[..., Any]]:
    """By their names in torch.ops.aten. Only this function needs PyTorch."""
    from onnxscript.function_libs.torch_lib.ops import core

    def slice_scatter(data: Any, source: Any, dim: int = 0, *span: Any) -> Any:
        if _is_whole(*span):
            return op.Identity(source)
        return core.aten_slice_scatter(data, source, dim, *span)

    def arange(start: Any, end: Any, step: Any = 1, dtype: int = -1, **_: Any) -> Any:
        """onnxscript's would count in float32."""
        if dtype == ir.DataType.DOUBLE:
            return op.Range(*(op.Cast(_exact(each), to=dtype) for each in (start, end, step)))
        return core.aten_arange_start_step(start, end, step, dtype)

    return {
        "slice_backward.default": slice_backward,
        "slice_scatter.default": slice_scatter,
        "select_backward.default": select_backward,
        "index_add.default": index_add,
        "arange.start": arange,
        "arange.start_step": arange,
        "clamp.default": exactly(core.aten_clamp),
        "clamp_max.default": exactly(core.aten_clamp_max),
        "clamp_min.default": exactly(core.aten_clamp_min),
        "fill.Scalar": exactly(core.aten_fill),
        "full.default": exactly(core.aten_full),
        "full_like.default": exactly(core.aten_full_like),
        "linspace.default": exactly(core.aten_linspace),
        "masked_fill.Scalar": exactly(core.aten_masked_fill),
        "new_full.default": exactly(core.aten_new_full),
        "scalar_tensor.default": exactly(core.aten_scalar_tensor),
    }


def _no_op(op_type: str, neutral: int) -> rewriter.RewriteRule:
    exact = pattern.Constant(neutral, rel_tol=0, abs_tol=0)
    return rewriter.RewriteRule(
        lambda op, x: getattr(op, op_type)(x, exact), lambda op, x: op.Identity(x)
    )


# onnxscript's default rules take 1e-8 for 0 and 1.00001 for 1, and one is slow on large graphs.
_RULES: Sequence[rewriter.RewriteRule] = (
    *_no_op("Add", 0).commute(),
    *_no_op("Mul", 1).commute(),
    _no_op("Sub", 0),
    _no_op("Div", 1),
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.materialize_reshape_shape_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.reshape_reshape_rule,
    rules.squeeze_reshape_1d_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
)


def optimize(model: ir.Model) -> None:
    """The steps of onnxscript's optimizer, with only the rules that change no result."""
    passes.InlinePass()(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.rewrite(model, _RULES)
    passes.IdentityEliminationPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.OutputFixPass()(model)
    passes.NameFixPass()(model)
