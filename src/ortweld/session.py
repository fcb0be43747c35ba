"""The drop-in InferenceSession."""

from __future__ import annotations

import gc
import mmap
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortweld.customops.library import PROVIDERS, TENSORRT_PROVIDERS, import_onnxruntime
from ortweld.customops.session import Provider, WeldedSession, provider_names
from ortweld.errors import ModelError, OrtweldError
from ortweld.rewriter import Options, Report
from ortweld.rewriter.files import LoadedModel, PathLike, load, other_tools, rewrite_loaded
from ortweld.rewriter.files.diagnosis import is_ort_format
from ortweld.rewriter.files.handover import Handover, weights_folder_of
from ortweld.rewriter.files.loading import BINARY, format_of
from ortweld.rewriter.files.outline import Buffer
from ortweld.rewriter.report import warn_of_exporter_bugs, warn_of_repairs
from ortweld.supplied_weights import add_inputs, remove_inputs, supplied_initializers

if TYPE_CHECKING:
    from onnxruntime import SessionOptions


class InferenceSession(WeldedSession):
    """`onnxruntime.InferenceSession` with ortweld's kernels.

    Unless the model is already rewritten, it is rewritten in memory for its providers. Keyword
    arguments that `Options` has go to the rewriter. Without any, a model that cannot be rewritten
    runs as it is, with a warning. An `ExporterWarning` tells of each kind of exporter bug that is
    mended or left.
    """

    report: Report | None
    """What that rewrite did, if there was one."""

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        options = sess_options or import_onnxruntime().SessionOptions()
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"expected a path or bytes, not {type(path_or_bytes).__name__}")
        self._arguments = (path_or_bytes, sess_options, dict(kwargs))
        settings = {f.name: kwargs.pop(f.name) for f in fields(Options) if f.name in kwargs}
        rewriting = Options(**{"target": target_of(providers), **settings})
        borrowed = sess_options is not None

        handover, self.report, refusal = None, None, None
        try:
            handover, self.report = _prepare(path_or_bytes, rewriting, sess_options)
        except ModelError as error:
            # repair=False asks for nothing but the model as it is.
            if settings.keys() - {"repair"} or rewriting.repair:
                raise
            refusal = error
        if self.report is not None:
            gc.collect()  # the graphs have cycles, and hold inline weights
        opened = handover.opened(options, borrowed) if handover else nullcontext(path_or_bytes)
        try:
            with opened as model:
                super().__init__(model, options, providers, provider_options, **kwargs)
        except Exception as error:
            if self.report is None and refusal is None:
                other_tools.add_advice(error)
            if refusal is None or isinstance(error, OrtweldError):
                raise
            raise refusal from error
        # Providers that were added to the options, as a plugin is, show only in a session.
        target = target_of(self.get_providers())
        if self.report is not None and "target" not in settings and target != rewriting.target:
            arguments = self._arguments
            InferenceSession.__init__(
                self, path_or_bytes, sess_options, providers, provider_options,
                target=target, **settings, **kwargs,
            )  # fmt: skip
            self._arguments = arguments
            return
        # Optimum finds a model's files by these, so they name what the caller gave.
        is_bytes = isinstance(path_or_bytes, bytes)
        self._model_path = None if is_bytes else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if is_bytes else None
        unheeded = self.report.warnings if self.report and not self.report.changed else []
        if self.report is not None:
            if not rewriting.repair:
                warn_of_repairs(self.report, stacklevel=2)
            warn_of_exporter_bugs(self.report, stacklevel=2)
            unheeded = [text for text in unheeded if text not in self.report.exporter_bugs]
        for reason in [refusal] if refusal else unheeded:
            warnings.warn(f"ortweld runs the model as it is: {reason}", stacklevel=2)

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Start again from the original model, which is rewritten for the new providers."""
        source, sess_options, kwargs = self._arguments
        InferenceSession.__init__(self, source, sess_options, providers, provider_options, **kwargs)


def target_of(providers: Sequence[Provider] | None) -> str:
    """TensorRT takes no custom node, and leaves it to the provider after it."""
    names = [name for name in provider_names(providers) if name not in TENSORRT_PROVIDERS]
    return "cuda" if names[:1] == [PROVIDERS["cuda"]] else "cpu"


def _prepare(
    source: PathLike | bytes, options: Options, sess_options: SessionOptions | None
) -> tuple[Handover | None, Report | None]:
    """No handover means that ONNX Runtime can take the source as it is."""
    is_asked = bool(options.pin or options.shapes or options.repair or options.standard_ops)
    if not is_asked and _is_final(source):
        return None, None
    loaded = _load(source, sess_options and weights_folder_of(sess_options))
    is_ready = other_tools.is_rewritten(loaded.proto) and other_tools.has_kernels(loaded.proto)
    if is_ready and not is_asked:
        return Handover.of(loaded.proto), None
    supplied = supplied_initializers(loaded, sess_options) if sess_options else set()
    added = add_inputs(loaded.proto, supplied)
    result = rewrite_loaded(loaded, options)
    remove_inputs(result.model, added)
    if not result.report.changed and (isinstance(source, bytes) or _is_binary(source)):
        return None, result.report
    del loaded
    gc.collect()  # so that the original's inline weights are gone before the next copy is made
    return Handover.of(result.model), result.report


def _load(source: PathLike | bytes, weights_folder: str | None) -> LoadedModel:
    if isinstance(source, bytes) or format_of(Path(source)) == BINARY or not _is_binary(source):
        return load(source, weights_folder)
    return load(Path(source).read_bytes(), Path(source).parent)


def _is_final(source: PathLike | bytes) -> bool:
    """Whether it is a rewritten or .ort model, which needs no parsing here."""
    if isinstance(source, bytes):
        return _is_final_content(source)
    if not (_is_binary(source) and Path(source).is_file()):
        return False
    try:
        with Path(source).open("rb") as stream:
            data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return False  # the loader says why
    with data:
        return _is_final_content(data)


def _is_final_content(data: Buffer) -> bool:
    return is_ort_format(data[:8]) or other_tools.is_ready_to_run(data)


def _is_binary(source: PathLike) -> bool:
    """Stock takes a binary model under any name, even one that ONNX keeps for a text form."""
    path = Path(source)
    if format_of(path) == BINARY:
        return True
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False  # the loader says why
    with path.open("rb") as stream:
        return stream.read(1) == b"\x08"  # the IR version's tag, which writers put first
