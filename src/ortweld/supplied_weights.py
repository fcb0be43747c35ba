"""Weights that a caller puts in SessionOptions, where they overrule the model's own."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import helper

from ortweld.customops.arrays import to_ort_value
from ortweld.errors import ModelError
from ortweld.rewriter.files import LoadedModel, protos

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

_SMALLEST_MODEL = '<ir_version: 8, opset_import: ["" : 13]> g (float x) => (float y) { y = Neg(x) }'
_IR_VERSION_WITH_OVERRIDES = 4


def supplied_initializers(loaded: LoadedModel, options: SessionOptions) -> set[str]:
    """Those that `add_initializer` gave. Weights that came in another way are a ModelError."""
    graphs = [body for body in protos.bodies(loaded.proto) if isinstance(body, onnx.GraphProto)]
    names = {tensor.name for graph in graphs for tensor in graph.initializer}
    # Options cannot be asked what they hold, but they refuse a name twice.
    copy, value = _copy_of(options), to_ort_value(np.zeros(1, np.float32))
    replaced = _refused(names, lambda name: copy.add_external_initializers([name], [value]))
    if add_files := getattr(copy, "add_external_initializers_from_files_in_memory", None):
        files = {file.name for file in loaded.weight_files}
        replaced |= _refused(files, lambda name: add_files([name], [b"0"], [1]))
    supplied = _refused(names, lambda name: copy.add_initializer(name, value))
    nested = {tensor.name for graph in graphs[1:] for tensor in graph.initializer}
    can_be_inputs = loaded.proto.ir_version >= _IR_VERSION_WITH_OVERRIDES
    if unknown := replaced | (supplied & nested if can_be_inputs else supplied):
        raise ModelError(f"the session's options replace {min(unknown)!r} in {loaded.label}")
    return supplied


def add_inputs(model: onnx.ModelProto, names: set[str]) -> set[str]:
    """Make these initializers inputs too, so that no rule relies on their contents.

    Gives those that were not inputs before.
    """
    added = names - {value.name for value in model.graph.input}
    model.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims))
        for tensor in model.graph.initializer
        if tensor.name in added
    )
    return added


def remove_inputs(model: onnx.ModelProto, names: set[str]) -> None:
    for value in [value for value in model.graph.input if value.name in names]:
        model.graph.input.remove(value)


def _refused(names: Iterable[str], add: Callable[[str], object]) -> set[str]:
    refused = set()
    for name in names:
        try:
            add(name)
        except RuntimeError:
            refused.add(name)
    return refused


def _copy_of(options: SessionOptions) -> SessionOptions:
    """Only a session copies options. This one is never initialized, which would apply them."""
    bindings = importlib.import_module("onnxruntime.capi._pybind_state")
    model = onnx.parser.parse_model(_SMALLEST_MODEL).SerializeToString()
    profiles, options.enable_profiling = options.enable_profiling, False
    try:
        return bindings.InferenceSession(options, model, False, False).session_options
    finally:
        options.enable_profiling = profiles
