"""A model's inputs and outputs, between what a caller has and what ONNX Runtime takes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx_ir import DataType

from ortweld.customops.arrays import (
    FOREIGN_TYPES,
    NUMPY_TYPES,
    byte_count,
    foreign_type,
    from_bytes,
    storage_of,
    to_array,
    to_foreign_value,
    to_ort_value,
    to_sequence,
    value_class,
)
from ortweld.customops.library import PROVIDERS
from ortweld.customops.schemas import IMITATED_KEY
from ortweld.errors import ModelError, OptionError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, IOBinding, OrtValue
else:
    try:
        from onnxruntime import IOBinding
    except ImportError:
        IOBinding = object

_IMITABLE = {np.dtype(dtype.numpy()).name: dtype for dtype in FOREIGN_TYPES.values()}


class Conversion:
    def __init__(self, session: InferenceSession) -> None:
        given = (*session.get_inputs(), *session.get_overridable_initializers())
        self._declared = {each.name: each.type for each in (*given, *session.get_outputs())}
        self.output_names = [each.name for each in session.get_outputs()]
        self.imitated = imitated_types(session.get_modelmeta().custom_metadata_map)
        self.foreign = {
            name: FOREIGN_TYPES[kind]
            for name, kind in self._declared.items()
            if kind in FOREIGN_TYPES
        }
        self._real_types = self.foreign | self.imitated
        self.is_needed = bool(self._real_types)

    def input(self, name: str, given: Any) -> Any:
        """As stock's `run` takes it."""
        real = self._real_types.get(name)
        if real is None or given is None:
            return given
        kind = NUMPY_TYPES[real]
        if not isinstance(given, (np.ndarray, np.generic)):
            if isinstance(given, value_class()):
                return given
            given = np.asarray(given, kind)
        is_imitated = name in self.imitated
        if given.dtype != kind and not (is_imitated and given.dtype == storage_of(real).numpy()):
            raise OptionError(f"the input {name!r} must be {kind.name}, not {given.dtype.name}")
        if not is_imitated:
            return to_foreign_value(given, real)
        stored = np.asarray(given, order="C").view(storage_of(real).numpy())
        return to_ort_value(stored) if name in self.foreign else stored

    def value(self, name: str, given: Any) -> OrtValue:
        """What `input` gave, as an OrtValue. As in stock's `run`, a list takes its input's type."""
        if name in self.foreign or isinstance(given, value_class()):
            return given
        declared = re.fullmatch(
            r"(?:optional\()?(seq\()?tensor\((\w+)\)+", self._declared.get(name, "")
        )
        if declared is None:
            raise OptionError(f"the model has no tensor or sequence input {name!r}")
        dtype = DataType[declared[2].upper()]

        def array(item: Any) -> Any:
            return item if isinstance(item, np.ndarray) else np.array(item, dtype.numpy())

        if declared[1]:
            return to_sequence([array(item) for item in given], dtype)
        return to_ort_value(array(given))

    def output(self, name: str, result: Any) -> Any:
        is_imitated = name in self.imitated and isinstance(result, np.ndarray)
        return result.view(self.imitated[name].numpy()) if is_imitated else result


def to_python(session: InferenceSession, name: str, value: OrtValue) -> Any:
    """What stock's `run` would give for an output, from any device."""
    dtype = FOREIGN_TYPES.get(value.data_type()) if value.has_value() else None
    if dtype is not None and value.device_name() == "cpu":
        return to_array(value)
    if value.has_value() and value.data_type() == "tensor(string)":
        return value.numpy()  # a binding would copy them as bytes, and crash
    binding = IOBinding(session)
    if dtype is None:
        binding.bind_ortvalue_output(name, value)
        return binding.copy_outputs_to_cpu()[0] if value.has_value() else None
    size, data = byte_count(dtype, value.shape()), np.empty(0, np.uint8)
    if size > 0:
        device = int(session.get_provider_options().get(PROVIDERS["cuda"], {}).get("device_id", 0))
        binding.bind_output(name, value.device_name(), device, np.uint8, [size], value.data_ptr())
        (data,) = binding.copy_outputs_to_cpu()
    return from_bytes(data, dtype, value.shape())


class ConvertingBinding(IOBinding):  # type: ignore[misc]
    """Takes and gives ml_dtypes arrays, and takes their types as element types."""

    def __init__(self, session: InferenceSession, conversion: Conversion) -> None:
        super().__init__(session)
        self._owner, self._conversion = session, conversion
        self._kept: dict[str, OrtValue] = {}
        self._output_names: dict[str, None] = {}

    def _element_type(self, name: str, given: Any) -> Any:
        dtype = None if given is None or isinstance(given, int) else foreign_type(given)
        if dtype is None:
            return given
        return int(storage_of(dtype) if name in self._conversion.imitated else dtype)

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        given = self._conversion.input(name, arr_on_cpu)
        if isinstance(given, value_class()):
            self._kept[name] = given
            self.bind_ortvalue_input(name, given)
        else:
            super().bind_cpu_input(name, given)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        element_type = self._element_type(name, element_type)
        super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        element_type = self._element_type(name, element_type)
        super().bind_output(name, device_type, device_id, element_type, shape, buffer_ptr)
        self._output_names[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        super().bind_ortvalue_output(name, ortvalue)
        self._output_names[name] = None

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self._output_names.clear()

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            self._conversion.output(name, to_python(self._owner, name, value))
            for name, value in zip(self._output_names, self.get_outputs(), strict=True)
        ]


def imitated_types(metadata: Mapping[str, str]) -> dict[str, DataType]:
    try:
        return {
            name: _IMITABLE[kind]
            for name, kind in json.loads(metadata.get(IMITATED_KEY, "{}")).items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"the model's {IMITATED_KEY} metadata is damaged") from error
