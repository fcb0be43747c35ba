"""The facts of one node's outputs, from those of its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.contents import contents_of, rearranged
from ortweld.rewriter.analysis.fact import NOTHING, Fact
from ortweld.rewriter.analysis.graphs import RANDOM_OPS, VIEW_OPS, attribute, op_of
from ortweld.rewriter.analysis.onnx_inference import OnnxInference
from ortweld.rewriter.analysis.shape_rules import SHAPE_RULES, overcounts_windows, trusted_shape
from ortweld.rewriter.analysis.type_rules import result_types
from ortweld.rewriter.narrow_types import FLOATS, is_float8


@dataclass(frozen=True, slots=True)
class Inferred:
    facts: list[Fact]
    is_rejected: bool = False
    """ONNX's inference refuses the node on such inputs."""


class NodeInference:
    """For nodes without subgraphs."""

    def __init__(self, model: ir.Model, unknowns: dims.Unknowns) -> None:
        self._unknowns = unknowns
        self.onnx = OnnxInference(model)
        self.misleads_runtime = False

    def infer(self, node: ir.Node, inputs: Sequence[Fact]) -> Inferred:
        if all(fact.loose_shape is None for fact in inputs):
            return self._infer(node, inputs)
        # What comes out alike whether scalars are passed as such or as vectors holds for both.
        plain, padded = (self._infer(node, _tightened(inputs, pad)) for pad in ((), (1,)))
        if padded.is_rejected and not plain.is_rejected:
            return plain
        return Inferred(list(map(_reconciled, plain.facts, padded.facts)), plain.is_rejected)

    def _infer(self, node: ir.Node, inputs: Sequence[Fact]) -> Inferred:
        op = op_of(node)
        if op == "Constant":
            return Inferred(_constant(node))
        claims = self.onnx.infer(node, inputs)
        is_rejected = claims == []
        if not claims or not claims[0].dtype:
            claims = result_types(node, inputs)
        if not op:
            return Inferred([claim.type_only for claim in claims])

        shapes = [trusted_shape(node, inputs, claim.shape, self._unknowns) for claim in claims]
        if op in SHAPE_RULES and (own := SHAPE_RULES[op](node, inputs, self._unknowns)) is not None:
            shapes[0] = own
        # A CastLike reads only the type of its second input.
        read = [f for f, value in zip(inputs, node.inputs, strict=True) if value is not None]
        read = read[:1] if op == "CastLike" else read
        # ONNX Runtime folds no sequence, and so nothing that is taken from one.
        is_pure = op not in RANDOM_OPS and op != "SequenceAt" and not _needs_a_kernel(node)
        foldable = is_pure and all(fact.foldable for fact in read)
        from_shapes = is_pure and all(f.on_host or (f.foldable and f.is_short) for f in read)

        self.misleads_runtime |= overcounts_windows(node, inputs, claims[0].shape)
        if op == "Einsum":
            sizes = zip(claims[0].shape or (), shapes[0] or (), strict=False)
            self.misleads_runtime |= any(claimed == 1 != size for claimed, size in sizes)

        results = []
        for claim, shape in zip(claims, shapes, strict=True):
            fact = Fact(claim.dtype, shape, foldable=foldable, item_type=claim.item_type)
            if op in ("Shape", "Size") or (from_shapes and fact.is_short):
                fact = replace(fact, on_host=True)
            results.append(fact)
        if (array := rearranged(node, inputs, results[0])) is not None:
            results[0] = replace(Fact.of_tensor(ir.tensor(array)), on_host=results[0].on_host)
        elif results[0].is_short or results[0].is_single or op == "Identity":
            results[0] = _with_contents(node, inputs, results[0])
        return Inferred(results, is_rejected)


def _needs_a_kernel(node: ir.Node) -> bool:
    """Stock cannot be left to fold it: it has no mean, and its ScatterND loses updates."""
    reduction = attribute(node, "reduction", "none")
    return reduction != "none" and (node.op_type == "ScatterND" or reduction == "mean")


def _tightened(inputs: Sequence[Fact], padding: dims.Shape) -> list[Fact]:
    return [
        fact
        if fact.loose_shape is None
        else replace(fact, shape=padding + fact.loose_shape, loose_shape=None)
        for fact in inputs
    ]


def _reconciled(plain: Fact, padded: Fact) -> Fact:
    if plain.shape == padded.shape:
        return plain
    if plain.shape is not None and (1, *plain.shape) == padded.shape:
        return replace(plain, shape=None, loose_shape=plain.shape)
    return replace(plain.or_else(padded), on_host=plain.on_host)


def _constant(node: ir.Node) -> list[Fact]:
    if len(node.attributes) != 1 or "sparse_value" in node.attributes:
        return [NOTHING]
    # The helper would rename a tensor that the caller's model shares.
    tensor = attribute(node, "value")
    if tensor is None and next(iter(node.attributes)).startswith("value_"):
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
    return [NOTHING if tensor is None else Fact.of_tensor(tensor)]


def _with_contents(node: ir.Node, inputs: Sequence[Fact], result: Fact) -> Fact:
    constant, length = _folded_constant(node.op_type, inputs, result), result.short_length
    if constant is not None:
        result = replace(result, constant=constant)
    if length is None or result.dtype not in (ir.DataType.INT64, ir.DataType.BOOL):
        return result
    found = contents_of(node, inputs, result.dtype, length)
    if found is None or len(found) != length:
        return result
    if result.dtype == ir.DataType.BOOL and None in found:
        return result
    contents = tuple(
        dims.element(node.outputs[0], k) if dim is None else dim for k, dim in enumerate(found)
    )
    is_known = bool(contents) and all(isinstance(dim, int) for dim in contents)
    return replace(result, contents=contents, foldable=result.foldable or is_known)


def _folded_constant(op: str, inputs: Sequence[Fact], result: Fact) -> ir.TensorProtocol | None:
    """Exporters wrap literals in views and casts; rules want to see the number."""
    if op == "Identity":
        return inputs[0].constant
    scalar = inputs[0].scalar if op in VIEW_OPS or op in ("Cast", "CastLike") else None
    if scalar is None or not result.is_single:
        return None
    # NumPy converts to these as Cast does. Float8 may saturate, and integers may overflow.
    if op not in VIEW_OPS and is_float8(result.dtype):
        return None
    if result.dtype != inputs[0].dtype and (result.dtype not in FLOATS or scalar.dtype.kind == "c"):
        return None
    with np.errstate(over="ignore"):
        return ir.tensor(scalar.astype(result.dtype.numpy()).reshape((1,) * (result.rank or 0)))
