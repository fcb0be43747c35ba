"""The drop-in InferenceSession."""

from __future__ import annotations

import gc
import mmap
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortweld.customops.library import PROVIDERS, import_onnxruntime
from ortweld.customops.schemas import TARGET_KEY
from ortweld.customops.session import Provider, WeldedSession, provider_names
from ortweld.rewriter import Options, Report
from ortweld.rewriter.files import PathLike, load, rewrite_loaded
from ortweld.rewriter.files.diagnosis import is_ort_format
from ortweld.rewriter.files.handover import Handover, weights_folder_of
from ortweld.rewriter.files.loading import BINARY, format_of
from ortweld.rewriter.files.outline import Buffer, metadata_keys

if TYPE_CHECKING:
    from onnxruntime import SessionOptions


class InferenceSession(WeldedSession):
    """`onnxruntime.InferenceSession` with ortweld's kernels.

    Unless the model is already rewritten, it is rewritten in memory for the first provider. Keyword
    arguments that `Options` has go to the rewriter.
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
        on_cuda = provider_names(providers)[:1] == [PROVIDERS["cuda"]]
        settings.setdefault("target", "cuda" if on_cuda else "cpu")

        handover, self.report = _prepare(
            path_or_bytes, Options(**settings), weights_folder_of(options)
        )
        if self.report is not None:
            gc.collect()  # the graphs have cycles, and hold inline weights
        borrowed = sess_options is not None
        with (
            handover.opened(options, borrowed) if handover else nullcontext(path_or_bytes) as model
        ):
            super().__init__(model, options, providers, provider_options, **kwargs)
        if handover:
            self._model_bytes = None  # stock keeps them only for `set_providers`

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Start again from the original model, which is rewritten for the new first provider."""
        source, sess_options, kwargs = self._arguments
        InferenceSession.__init__(self, source, sess_options, providers, provider_options, **kwargs)


def _prepare(
    source: PathLike | bytes, options: Options, weights_folder: str | None
) -> tuple[Handover | None, Report | None]:
    """No handover means that ONNX Runtime can take the source as it is."""
    if _is_final(source):
        return None, None
    loaded = load(source, weights_folder)
    if any(entry.key == TARGET_KEY for entry in loaded.proto.metadata_props):
        return Handover.of(loaded.proto), None
    result = rewrite_loaded(loaded, options)
    if not result.report.changed and (isinstance(source, bytes) or _is_binary(source)):
        return None, result.report
    del loaded
    gc.collect()  # so that the original's inline weights are gone before the next copy is made
    return Handover.of(result.model), result.report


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
    return is_ort_format(data[:8]) or TARGET_KEY in metadata_keys(data)


def _is_binary(source: PathLike) -> bool:
    return format_of(Path(source)) == BINARY
