"""What rewritten models and the library agree on. docs/internals/ops.md describes each op."""

from onnx import FunctionProto
from onnx_ir import DataType

from ortweld import _native

DOMAIN = _native.DOMAIN
OPSET_VERSION = _native.OPSET_VERSION

# These carry a program, and run on both devices.
COMPUTE_OPS = ("Compute", "ComputeInPlace")
# Each op's inputs by name. Some have just one, which stands for any number.
INPUTS = {op: tuple(each.name for each in inputs) for op, inputs in _native.SIGNATURES.items()}
# The positions that are read on the host.
HOST_INPUTS = {
    op: tuple(k for k, each in enumerate(inputs) if each.on_host)
    for op, inputs in _native.SIGNATURES.items()
}

# The ops that carry nested models.
NESTING_OPS = ("DeviceIf", "DeviceLoop")
# Without this session setting, they need their definitions, which run in their place on the CPU.
KERNELS_ONLY_KEY = "ortweld.kernels_only"
# The name of each tensor that holds a nested model.
NESTED_MODEL = "ortweld_nested_model"

# The names of types in programs and attributes.
TYPE_NAMES = {DataType(number): name for number, name in _native.PROGRAM_TYPES.items()}

# Model metadata: the provider a model was rewritten for, and a JSON object that maps each imitated
# input and output to the NumPy name of its real type.
TARGET_KEY = "ortweld.target"
IMITATED_KEY = "ortweld.imitated"


def is_needed(function: FunctionProto) -> bool:
    """Whether a model needs this function even with the library."""
    return function.domain != DOMAIN or function.name in NESTING_OPS
