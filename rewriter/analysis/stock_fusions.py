"""What ONNX Runtime's optimizer fuses by itself, as long as it finds the standard nodes."""

import math
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import made_by, op_of, operands

_QUANTIZING = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})
_INTEGER_PRODUCTS = frozenset({"MatMulInteger", "ConvInteger"})
_IMAGE_OPS = frozenset({"Conv", "ConvTranspose", "BatchNormalization", "MaxPool", "AveragePool"})
_ACTIVATIONS = frozenset({"Relu", "LeakyRelu", "Sigmoid", "Tanh", "Elu", "Selu", "HardSigmoid"})
_ERF_SCALES, _TANH_CUBIC = (math.sqrt(2), math.sqrt(0.5)), 0.044715
_NORM_TAIL = ("Add", "Sqrt", "Div", "Mul")
_LAYER_NORM = ("ReduceMean", "Sub", "Pow", "ReduceMean", *_NORM_TAIL, "Add")


def _readers(node: ir.Node) -> set[str]:
    return {op_of(reader) for value in node.outputs for reader in value.consumers()}


def joins_a_product_or_norm(facts: Facts, node: ir.Node) -> bool:
    """Whether it is a bias, scale or residual that costs stock no pass."""
    follows_product = any(made_by(value, "MatMul") for value in operands(node))
    constants = [fact for value in operands(node) if (fact := facts[value]).foldable]
    if op_of(node) == "Add":
        is_bias = follows_product and bool(constants)
        return is_bias or not _readers(node).isdisjoint({"LayerNormalization", "Softmax"})
    is_scale = op_of(node) in ("Mul", "Div") and any(fact.is_single for fact in constants)
    return is_scale and (follows_product or _readers(node) == {"MatMul"})


def _is_swish(node: ir.Node) -> bool:
    """Whether it is the Mul of `x * sigmoid(x)` or `x * sigmoid(a * x)`."""
    for x, gate in (operands(node), operands(node)[::-1]) if op_of(node) == "Mul" else ():
        if sigmoid := made_by(gate, "Sigmoid"):
            scaling = made_by(sigmoid.inputs[0], "Mul")
            if sigmoid.inputs[0] is x or (scaling and x in scaling.inputs):
                return True
    return False


def is_merged(facts: Facts, node: ir.Node) -> bool:
    """Whether an elementwise node becomes part of another."""
    if op_of(node) in _ACTIVATIONS and (before := node.inputs[0] and node.inputs[0].producer()):
        is_bias = op_of(before) == "Add" and joins_a_product_or_norm(facts, before)
        if op_of(before) == "Gemm" or is_bias:
            return True
    is_gate = op_of(node) == "Sigmoid" and any(map(_is_swish, node.successors()))
    return is_gate or _is_swish(node) or joins_a_product_or_norm(facts, node)


def is_part_of_a_pattern(facts: Facts, nodes: Iterable[ir.Node]) -> bool:
    """Whether connected nodes belong to a Gelu, a norm, an attention mask, a quantized group or a
    stretch of convolutions, whose layout they would break."""
    for node in nodes:
        near = {op_of(other) for other in (*node.predecessors(), *node.successors())}
        if not near.isdisjoint(_QUANTIZING | _INTEGER_PRODUCTS | _IMAGE_OPS):
            return True
        if any(op_of(n) == "Add" and "Softmax" in _readers(n) for n in node.successors()):
            return True
        if _has_gelu_constant(facts, node) or _is_near_norm(node):
            return True
    return False


def _has_gelu_constant(facts: Facts, node: ir.Node) -> bool:
    numbers = (float(x) for value in operands(node) if (x := facts[value].scalar) is not None)
    is_scaling = op_of(node) in ("Mul", "Div")
    # Basis functions are scaled by a root of 2 as well.
    feeds_erf = not _readers(node).isdisjoint({"Erf", "Cast"})
    known = (_TANH_CUBIC, *_ERF_SCALES) if feeds_erf else (_TANH_CUBIC,)
    return is_scaling and any(math.isclose(x, y, rel_tol=1e-3) for x in numbers for y in known)


def _is_near_norm(node: ir.Node) -> bool:
    return any(map(_is_norm, (node, *node.predecessors(), *node.successors())))


def _is_norm(mean: ir.Node) -> bool:
    """Whether it is the mean of squares in the one spelling of a norm that is fused."""
    if op_of(mean) != "ReduceMean" or not made_by(mean.inputs[0], "Pow"):
        return False
    return bool(_follow(mean, _NORM_TAIL, ir.Node.successors))


def mean_of_its_layer_norm(facts: Facts, node: ir.Node) -> ir.Node | None:
    """The first ReduceMean of the spelled-out float32 LayerNormalization that holds the node.

    Stock's fused norm copes with a row of the lowest float, on which that ReduceMean overflows."""
    if op_of(node) not in _LAYER_NORM or facts[node.outputs[0]].dtype != ir.DataType.FLOAT:
        return None
    for position in (k for k, op_type in enumerate(_LAYER_NORM) if op_type == node.op_type):
        for mean in _follow(node, _LAYER_NORM[:position][::-1], ir.Node.predecessors):
            if _follow(mean, _LAYER_NORM[1:], ir.Node.successors):
                return mean
    return None


def _follow(
    start: ir.Node, op_types: Iterable[str], step: Callable[[ir.Node], Sequence[ir.Node]]
) -> list[ir.Node]:
    """The nodes at the end of a row of these ops, which may have Casts between them."""
    ends = [start]
    for op_type in op_types:
        near = [node for end in ends for node in step(end)]
        near += [node for cast in near if op_of(cast) == "Cast" for node in step(cast)]
        ends = [node for node in dict.fromkeys(near) if op_of(node) == op_type]
    return ends
