"""Types that ONNX's inference does not give: those of sequences, of ONNX Runtime's own ops, and
some after an unknown type."""

from collections.abc import Sequence

import onnx_ir as ir

from ortweld.rewriter.analysis.fact import NOTHING, Fact
from ortweld.rewriter.analysis.graphs import attribute, data_type

CONTRIB_DOMAIN = "com.microsoft"
_SAME, _FLOAT = 0, None
# ONNX Runtime's own ops that take bf16 and have a float32 kernel on the CPU. Each output has the
# type of the input at the position given, or is float32.
CONTRIB_TYPES: dict[tuple[str, str], tuple[int | None, ...]] = {
    ("", "SimplifiedLayerNormalization"): (1, _FLOAT),
    **{
        (CONTRIB_DOMAIN, op): types
        for ops, types in {
            "Gelu FastGelu BiasGelu QuickGelu RotaryEmbedding Trilu UnfoldTensor": (_SAME,),
            "FusedMatMul TransposeMatMul MatMulNBits MatMulBnb4 MoE QMoE": (_SAME,),
            "Attention": (_SAME, _SAME),
            "MultiHeadAttention GroupQueryAttention": (_SAME, _SAME, _SAME, _SAME),
            "SparseAttention": (_SAME, _SAME, _SAME),
            "SkipLayerNormalization SkipSimplifiedLayerNormalization": (
                *(_SAME, _FLOAT, _FLOAT, _SAME),
            ),
            "GatherBlockQuantized": (2,),
        }.items()
        for op in ops.split()
    },
}


def result_types(node: ir.Node, inputs: Sequence[Fact]) -> list[Fact]:
    """What the op itself says about its outputs' types. At least the first gets a fact."""
    sources = CONTRIB_TYPES.get((node.domain, node.op_type))
    if sources is None:
        return [_standard_type(node, inputs) if node.domain == "" else NOTHING]
    types = dict(enumerate(fact.dtype for fact in inputs))
    return [
        Fact(ir.DataType.FLOAT if k is None else types.get(k, ir.DataType.UNDEFINED))
        for k in sources
    ]


def _standard_type(node: ir.Node, inputs: Sequence[Fact]) -> Fact:
    match node.op_type:
        case "Shape" | "Size" | "SequenceLength":
            return Fact(ir.DataType.INT64)
        case "OptionalHasElement":
            return Fact(ir.DataType.BOOL)
        case "Cast":
            return Fact(data_type(attribute(node, "to")))
        case "SequenceAt" | "ConcatFromSequence":
            return Fact(inputs[0].item_type)
        case "SequenceEmpty":
            return Fact(item_type=data_type(attribute(node, "dtype", ir.DataType.FLOAT)))
        case "SequenceConstruct" | "SplitToSequence":
            return Fact(item_type=inputs[0].dtype)
        case "SequenceInsert":
            # The legacy exporter starts a bf16 list as an empty one of float.
            return Fact(item_type=inputs[1].dtype or inputs[0].item_type)
        case "SequenceErase" | "Identity":
            return Fact(item_type=inputs[0].item_type)
        case "LayerNormalization":  # ONNX Runtime has it before opset 17 too
            return Fact(inputs[0].dtype)
    return NOTHING
