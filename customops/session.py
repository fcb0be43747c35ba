"""An ONNX Runtime session with the library loaded, which takes and returns ml_dtypes arrays."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from ortweld.customops.arrays import FOREIGN_TYPES, bits_of, to_array, to_ort_value
from ortweld.customops.library import (
    PROVIDERS,
    TENSORRT_PROVIDERS,
    import_onnxruntime,
    register,
    require_cuda,
)
from ortweld.customops.schemas import IMITATED_KEY
from ortweld.errors import ModelError, OptionError, SetupError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession as StockSession
    from onnxruntime import RunOptions, SessionOptions
else:
    try:
        from onnxruntime import InferenceSession as StockSession
    except ImportError:
        StockSession = object  # making a session then says what to install

Provider = str | tuple[str, Mapping[str, Any]]
_IMITABLE = {
    np.dtype(each).name: np.dtype(each)
    for each in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
}


def provider_names(providers: Sequence[Provider] | None) -> list[str]:
    return [each if isinstance(each, str) else each[0] for each in providers or ()]


class WeldedSession(StockSession):  # type: ignore[misc]
    """Runs a model as it is. `ortweld.InferenceSession` rewrites it first."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        sess_options = sess_options or import_onnxruntime().SessionOptions()
        register(sess_options)
        wants_cuda = PROVIDERS["cuda"] in provider_names(providers)
        if wants_cuda:
            require_cuda()
        # Stock would answer a failed run by moving the session to the CPU and trying again. But it
        # may drop a TensorRT that does not start.
        falls_back = kwargs.get("enable_fallback", False)
        wants_tensorrt = any(name in TENSORRT_PROVIDERS for name in provider_names(providers))
        kwargs.setdefault("enable_fallback", wants_tensorrt)
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        if not falls_back:
            self.disable_fallback()  # also since stock ignores the argument before 1.23
        if wants_cuda and PROVIDERS["cuda"] not in self.get_providers():
            raise SetupError("ONNX Runtime could not start its CUDA provider; its log says why")
        self._imitated = _imitated_types(self.get_modelmeta().custom_metadata_map)
        arguments = (*self.get_inputs(), *self.get_overridable_initializers(), *self.get_outputs())
        self._foreign = {
            a.name: FOREIGN_TYPES[a.type].numpy() for a in arguments if a.type in FOREIGN_TYPES
        }

    def get_session_options(self) -> SessionOptions:
        """Stock's copy leaves the library out, so a session made with it would lack the kernels."""
        options = super().get_session_options()
        register(options)
        return options

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        if not self._foreign and not self._imitated:
            return list(super().run(output_names, input_feed, run_options))
        names = list(output_names or (output.name for output in self.get_outputs()))
        feed = {name: self._prepare(name, given) for name, given in input_feed.items()}
        if self._foreign.keys().isdisjoint(names):
            results = super().run(names, feed, run_options)
        else:
            values = {name: to_ort_value(given) for name, given in feed.items()}
            results = map(to_array, self.run_with_ort_values(names, values, run_options))
        return [
            result.view(self._imitated[name]) if name in self._imitated else result
            for name, result in zip(names, results, strict=True)
        ]

    def _prepare(self, name: str, given: Any) -> Any:
        expected = self._imitated.get(name, self._foreign.get(name))
        if expected is None or not isinstance(given, np.ndarray | np.generic):
            return given
        array = np.asarray(given)
        if name in self._imitated and array.dtype in (expected, f"u{expected.itemsize}"):
            return bits_of(array)
        if array.dtype != expected:
            raise OptionError(f"the input {name!r} must be {expected.name}, not {array.dtype.name}")
        return to_ort_value(array)


def _imitated_types(metadata: Mapping[str, str]) -> dict[str, np.dtype[Any]]:
    try:
        return {
            name: _IMITABLE[kind]
            for name, kind in json.loads(metadata.get(IMITATED_KEY, "{}")).items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"the model's {IMITATED_KEY} metadata is damaged") from error
