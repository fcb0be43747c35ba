"""The drop-in InferenceSession."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from ortweld.customops.library import PROVIDERS, import_onnxruntime
from ortweld.customops.schemas import TARGET_KEY
from ortweld.customops.session import Provider, WeldedSession, provider_names
from ortweld.rewriter import Options, Report
from ortweld.rewriter.pipeline import rewrite_ir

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
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        import_onnxruntime()
        settings = {f.name: kwargs.pop(f.name) for f in fields(Options) if f.name in kwargs}
        settings.setdefault(
            "target", "cuda" if provider_names(providers)[:1] == [PROVIDERS["cuda"]] else "cpu"
        )
        if isinstance(path_or_bytes, bytes):
            model = ir.from_proto(onnx.load_from_string(path_or_bytes))
        else:
            model = ir.load(path_or_bytes)
        self.report = None
        if TARGET_KEY not in model.metadata_props:
            result = rewrite_ir(model, Options(**settings))
            self.report = result.report
            if result.report.changed:
                path_or_bytes = ir.to_proto(result.model).SerializeToString()
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
