"""What rewritten models and the library agree on. docs/ops.md describes each op."""

from __future__ import annotations

from onnx_ir import DataType

from ortweld import _native

DOMAIN = _native.DOMAIN
OPSET_VERSION = _native.OPSET_VERSION

# The inputs of the ops that have a fixed list. Fused, Dense and Conditional take any number.
INPUTS = {
    "ScatterElements": ("data_shape", "indices_shape", "data", "indices", "updates"),
    "ScatterND": ("data_shape", "data", "indices", "updates"),
    "Group": ("rows", "index"),
    "Aggregate": (
        *("data_shape", "data", "index", "source", "source_index"),
        *("operand", "reset_value", "offsets", "order"),
    ),
    "SegmentSoftmax": ("rows", "index", "scores", "floor", "epsilon", "offsets", "order"),
}
HOST_INPUTS = frozenset({"data_shape", "indices_shape", "rows"})

# The names of types in programs and attributes.
TYPE_NAMES = {DataType(number): name for number, name in _native.PROGRAM_TYPES.items()}

# Model metadata: the provider a model was rewritten for, and a JSON object that maps each imitated
# input and output to the NumPy name of its real type.
TARGET_KEY = "ortweld.target"
IMITATED_KEY = "ortweld.imitated"
