"""Rewrite ONNX models so that ONNX Runtime runs scatters, conditions and bf16 at full speed."""

from typing import TYPE_CHECKING, Any

from ortweld.customops import build_info, library_path, register
from ortweld.errors import ModelError, OptionError, OrtweldError, SetupError
from ortweld.rewriter import RULES, Decision, Options, Report, Result, rewrite, rewrite_file
from ortweld.rewriter.report import ExporterWarning
from ortweld.rewriter.restore import restore, restore_file

if TYPE_CHECKING:
    from ortweld.checking.verification import verify
    from ortweld.session import InferenceSession

__version__ = "0.1.0"

__all__ = [
    "RULES",
    "Decision",
    "ExporterWarning",
    "InferenceSession",
    "ModelError",
    "OptionError",
    "Options",
    "OrtweldError",
    "Report",
    "Result",
    "SetupError",
    "build_info",
    "library_path",
    "register",
    "restore",
    "restore_file",
    "rewrite",
    "rewrite_file",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Late, so that rewriting never imports ONNX Runtime.
    if name == "InferenceSession":
        from ortweld.session import InferenceSession

        return InferenceSession
    if name == "verify":
        from ortweld.checking.verification import verify

        return verify
    raise AttributeError(f"module 'ortweld' has no attribute {name!r}")
