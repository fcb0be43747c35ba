"""An ONNX Runtime session with the library loaded, which takes and returns ml_dtypes arrays."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ortweld.customops.arrays import value_class, view_of
from ortweld.customops.conversion import Conversion, ConvertingBinding, to_python
from ortweld.customops.library import (
    PROVIDERS,
    TENSORRT_PROVIDERS,
    import_onnxruntime,
    register,
    require_cuda,
)
from ortweld.errors import SetupError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession as StockSession
    from onnxruntime import IOBinding, OrtValue, RunOptions, SessionOptions
else:
    try:
        from onnxruntime import InferenceSession as StockSession
    except ImportError:
        StockSession = object  # making a session then says what to install

Provider = str | tuple[str, Mapping[str, Any]]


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
        self._conversion = Conversion(self)
        self._input_names = {each.name for each in self.get_inputs()}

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
        conversion = self._conversion
        if not conversion.is_needed:
            return list(super().run(output_names, input_feed, run_options))
        names = list(output_names or conversion.output_names)
        feed = {name: conversion.input(name, given) for name, given in input_feed.items()}
        if conversion.foreign.keys().isdisjoint(names):
            results = super().run(names, feed, run_options)
        else:
            values = {name: conversion.value(name, x) for name, x in feed.items() if x is not None}
            made = self._run_on_values(names, values, run_options)
            results = self._to_python(names, made, values)
        if not conversion.imitated:
            return list(results)
        return [conversion.output(*pair) for pair in zip(names, results, strict=True)]

    def _run_on_values(
        self, names: list[str], values: Mapping[str, OrtValue], run_options: RunOptions | None
    ) -> list[OrtValue]:
        """Stock's way iterates over its results, which ends in a C++ exception of 30 µs."""
        if self._enable_fallback or not self._input_names <= values.keys():
            return list(self.run_with_ort_values(names, values, run_options))
        feed = {name: value._get_c_value() for name, value in values.items()}
        made = self._sess.run_with_ort_values(feed, names, run_options)
        wrap = value_class()
        return [wrap(made[k]) for k in range(len(names))]

    def _to_python(
        self, names: list[str], made: list[OrtValue], feed: Mapping[str, OrtValue]
    ) -> list[Any]:
        foreign = self._conversion.foreign
        given = {value.data_ptr() for name, value in feed.items() if name in foreign}
        is_on_host = self.get_providers() == [PROVIDERS["cpu"]]
        results = []
        for name, value in zip(names, made, strict=True):
            is_near = name in foreign and (is_on_host or value.device_name() == "cpu")
            # An input that is passed through comes back in the caller's own memory.
            if is_near and value.data_ptr() not in given:
                results.append(view_of(value, foreign[name]))
            else:
                results.append(to_python(self, name, value))
        return results

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Stock's would have to convert the narrow results itself, so those take a thread."""
        if not self._conversion.is_needed:
            super().run_async(output_names, input_feed, callback, user_data, run_options)
            return
        self._validate_input(list(input_feed))
        feed = {name: self._conversion.input(name, given) for name, given in input_feed.items()}

        def finish() -> None:
            try:
                results, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        threading.Thread(target=finish).start()

    def io_binding(self) -> IOBinding:
        if self._conversion.is_needed:
            return ConvertingBinding(self, self._conversion)
        return super().io_binding()
