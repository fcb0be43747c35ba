"""Rewriting from file to file."""

from __future__ import annotations

import os
from typing import Any

import onnx_ir as ir

from ortweld.rewriter.options import Options
from ortweld.rewriter.pipeline import rewrite_ir
from ortweld.rewriter.report import Report


def rewrite_file(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    target: str = "cpu",
    **options: Any,
) -> Report:
    result = rewrite_ir(ir.load(source), Options(target=target, **options))
    ir.save(result.model, destination)
    return result.report
