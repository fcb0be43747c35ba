"""Exports a PyTorch function together with the gradients that it takes."""

import builtins
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from ortweld.checking.oracle import Oracle
from ortweld.errors import ModelError, OptionError, first_cause
from ortweld.torch_translations import aten_translations, optimize, product

try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError("ortweld.torch needs PyTorch: pip install 'ortweld[torch]'") from error
from torch.fx.experimental.proxy_tensor import make_fx

__all__ = ["export"]

Tensors = Mapping[str, torch.Tensor]
Axes = Mapping[int, str]
aten = torch.ops.aten


def export(
    function: Callable[..., Any],
    inputs: Tensors,
    dynamic_axes: Mapping[str, Axes],
    *,
    output_names: Sequence[str] | None = None,
    check_inputs: Tensors | None = None,
    tolerance: float | None = None,
    translations: Mapping[Any, Callable[..., Any]] | None = None,
) -> onnx.ModelProto:
    """A plain ONNX model of a function or module, which may call `torch.autograd.grad`.

    The function takes the `inputs` in their order, and returns a tensor or a sequence of them.
    `dynamic_axes` names the sizes that may change, as in `{"pairs": {1: "E"}}`. The model is
    compared with the function on `check_inputs`, by default the `inputs` with some rows repeated.
    An output may differ by `tolerance` times its largest element. `translations` adds to
    `torch.onnx.export`'s `custom_translation_table`.
    """
    _validate(inputs, dynamic_axes)
    axes = [dict(dynamic_axes.get(name, {})) for name in inputs]
    if check_inputs is None:
        check_inputs = {name: _grown(x, dynamic_axes.get(name, {})) for name, x in inputs.items()}
    if check_inputs.keys() != inputs.keys():
        raise OptionError(f"check_inputs must have the names of the inputs, {list(inputs)}")

    def call(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = zip(tensors, inputs.values(), strict=True)
        with torch.enable_grad():
            result = function(*(x.detach().requires_grad_(y.requires_grad) for x, y in given))
        outputs = result if isinstance(result, tuple | list) else [result]
        if not all(map(torch.is_tensor, outputs)):
            raise OptionError("the function must return a tensor, or a tuple of tensors")
        return tuple(output.detach() for output in outputs)

    expected = call(*(check_inputs[name].clone() for name in inputs))
    if not all(output.isfinite().all() for output in expected):
        raise OptionError("PyTorch's own outputs are not finite: give other check_inputs")
    names = output_names or [f"output_{number}" for number in range(len(expected))]
    if len(names) != len(expected) or len({*names, *inputs}) != len(names) + len(inputs):
        raise OptionError(f"output_names must be {len(expected)} names that nothing else has")

    examples = tuple(x.detach().contiguous().clone() for x in inputs.values())
    traced = _trace(call, examples, axes)
    table = {attrgetter(name)(aten): each for name, each in aten_translations().items()}
    table[torch.ops.prims.prod.default] = product
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*The axis name")  # that two axes share a name
            program = torch.onnx.export(
                traced.eval(),
                examples,
                input_names=list(inputs),
                output_names=names,
                dynamic_shapes=axes,
                custom_translation_table=table | dict(translations or {}),
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(f"cannot translate the function: {first_cause(error)}") from error
    optimize(program.model)
    _strip(program.model)
    model = ir.serde.serialize_model(program.model)
    _check(model, check_inputs, dict(zip(names, expected, strict=True)), tolerance)
    return model


def _validate(inputs: Tensors, dynamic_axes: Mapping[str, Axes]) -> None:
    sizes: dict[str, int] = {}
    for name, axes in dynamic_axes.items():
        for axis, label in axes.items():
            if name not in inputs or axis not in range(inputs[name].dim()):
                raise OptionError(f"no input {name!r} has an axis {axis}")
            size = inputs[name].shape[axis]
            if size != sizes.setdefault(label, size):
                raise OptionError(f"{label} is both {sizes[label]} and, in {name!r}, {size}")
            if size < 2:
                raise OptionError(f"{label} is {size}, which PyTorch would fix: make it 2 or more")


def _grown(x: torch.Tensor, axes: Axes) -> torch.Tensor:
    """Every table only grows, so every index stays in range."""
    for axis in axes:
        size = x.shape[axis]
        x = torch.cat([x, x.narrow(axis, 0, size // 3 + 1)], axis)
    return x


def _trace(call: Callable[..., Any], examples: Sequence[torch.Tensor], axes: Sequence[Axes]) -> Any:
    """torch.export cannot follow autograd, and make_fx cannot be told which sizes may change."""
    dynamic = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes)
    program = torch.export.export(torch.nn.Identity(), (examples,), dynamic_shapes=(dynamic,))
    fakes = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    symbols = {}
    for fake, example, labels in zip(fakes, examples, axes, strict=True):
        for axis, label in labels.items():
            symbols[fake.shape[axis].node.expr] = (label, example.shape[axis])

    # Python's own len() can only return a fixed number.
    def length(x: Any, fixed: Callable[[Any], int] = len) -> Any:
        return x.shape[0] if isinstance(x, torch.Tensor) else fixed(x)

    tracer = make_fx(call, _decompositions(), tracing_mode="symbolic")
    try:
        with mock.patch.object(builtins, "len", length):
            traced = tracer(*fakes)
    except RuntimeError as error:
        raise ModelError(f"cannot trace the function: {first_cause(error)}") from error
    _require_free_sizes(traced.shape_env.guards, symbols)
    for node in traced.graph.nodes:
        # The exporter takes PyTorch's default type to be float32.
        if "device" in node.kwargs:
            node.update_kwarg("dtype", node.meta["val"].dtype)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


def _require_free_sizes(guards: Sequence[Any], symbols: Mapping[Any, tuple[str, int]]) -> None:
    """A guard is something that the trace took for granted about the sizes."""
    labels = sorted(set(symbols.values()), key=lambda each: each[1])
    large = {key: 1001 * each[1] + 2 * labels.index(each) + 1 for key, each in symbols.items()}
    small = {key: 2 + labels.index(each) for key, each in symbols.items()}
    names = {str(key): label for key, (label, _) in symbols.items()}
    for guard in guards:
        named = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(guard.expr))
        text = f"the trace holds only where {named}, because of {guard.sloc}"
        if not guard.expr.subs(large):
            raise ModelError(f"a size is not dynamic: {text}")
        # PyTorch assumes at every turn that a size is not 1, which only chooses strides.
        if not guard.expr.subs(small) and not named.startswith("Ne("):
            warnings.warn(text, stacklevel=4)


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Each may return NotImplemented, which keeps the op."""
    known = torch.export.default_decompositions()
    table = {op: known[op] for op in known if "_backward" in str(op)}
    del table[aten.select_backward.default]

    def slice_backward(*args: Any) -> Any:
        return NotImplemented if args[-1] == 1 else known[aten.slice_backward.default](*args)

    def scaled(op: Any) -> Callable[..., Any]:
        return lambda x, y, alpha=1: NotImplemented if alpha == 1 else op(x, y * alpha)

    def in_float64(parts: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, *a, **k: parts(x, *a, **k) if x.dtype == torch.float64 else NotImplemented

    table[aten.slice_backward.default] = slice_backward
    table[aten.diagonal_backward.default] = lambda grad, _, *where: torch.diag_embed(grad, *where)
    table |= dict.fromkeys((aten.squeeze.dim, aten.squeeze.dims), _squeeze)
    table |= {op: scaled(op) for op in (aten.add.Tensor, aten.sub.Tensor)}
    # ONNX would hold the numbers of these in attributes, which are float32.
    table[aten.native_layer_norm.default] = in_float64(_layer_norm)
    table[aten.softplus.default] = in_float64(known[aten.softplus.default])
    table[aten.leaky_relu.default] = in_float64(lambda x, slope=0.01: x.where(x > 0, x * slope))
    table[aten.elu.default] = in_float64(_elu)
    table[aten.gelu.default] = in_float64(_gelu)
    return table


def _squeeze(x: Any, axes: int | Sequence[int]) -> Any:
    """PyTorch keeps a named axis whose size is not 1, where ONNX would fail."""
    named = [axes] if isinstance(axes, int) else axes
    ones = [axis for axis in named if x.dim() and x.shape[axis] == 1]
    if len(ones) == len(named):
        return NotImplemented
    return x.squeeze(ones) if ones else aten.alias(x)


def _layer_norm(x: Any, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Any:
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    scale = ((x - mean).square().mean(axes, keepdim=True) + epsilon).rsqrt()
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scale * x.where(x > 0, alpha * (x * input_scale).expm1())


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return NotImplemented
    return 0.5 * x * (1 + torch.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def _strip(model: ir.Model) -> None:
    """Stack traces go. The rewriter reads from a scatter's origin whether it was exported right."""
    key = "pkg.torch.onnx.fx_node"
    scatters = (node for node in model.graph if node.op_type.startswith("Scatter"))
    origins = {node: node.metadata_props.get(key, "") for node in scatters}
    ClearMetadataAndDocStringPass()(model)
    for node, origin in origins.items():
        node.metadata_props[key] = origin


def _check(model: onnx.ModelProto, feed: Tensors, wanted: Tensors, tolerance: float | None) -> None:
    try:
        outputs = Oracle(model).run({name: ir.tensor(x).numpy() for name, x in feed.items()})
    except ModelError as error:
        raise ModelError(f"the export does not run on check_inputs: {error}") from error
    for name, tensor in wanted.items():
        found, expected = outputs[name], ir.tensor(tensor).numpy()
        if (found.dtype, found.shape) != (expected.dtype, expected.shape):
            forms = [f"{each.dtype}{list(each.shape)}" for each in (found, expected)]
            raise ModelError(f"output {name!r} is {forms[0]}, and PyTorch's is {forms[1]}")
        usual = torch.finfo(tensor.dtype).eps ** 0.6 if tensor.is_floating_point() else 0
        limit = usual if tolerance is None else tolerance
        gap = np.abs(found.astype(float) - expected.astype(float)).max(initial=0)
        largest = np.abs(expected.astype(float)).max(initial=0)
        if not gap <= limit * largest:
            raise ModelError(
                f"output {name!r} differs from PyTorch's by {gap:.2g} in values up to "
                f"{largest:.2g}, which is beyond the tolerance of {limit:.2g}"
            )
