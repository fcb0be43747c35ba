"""Finding the shared library and loading it into ONNX Runtime."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ortweld import _native
from ortweld.errors import SetupError

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

OLDEST_ONNXRUNTIME = (1, 20)
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
TENSORRT_PROVIDERS = ("TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
NO_CUDA_KERNELS = (
    "this build of ortweld has no CUDA kernels: put nvcc 12.8 or newer on PATH and reinstall"
)


@dataclass(frozen=True)
class BuildInfo:
    """What was built. Without CUDA kernels, the two CUDA fields are empty."""

    compiler: str
    cuda_version: str
    cuda_architectures: tuple[str, ...]
    opset_version: int
    program_version: int


def build_info() -> BuildInfo:
    return BuildInfo(
        _native.COMPILER,
        _native.CUDA_VERSION,
        tuple(_native.CUDA_ARCHITECTURES.split()),
        _native.OPSET_VERSION,
        _native.PROGRAM_VERSION,
    )


def library_path() -> str:
    """The shared library, for `register_custom_ops_library` or its twin in another language."""
    installed = Path(_native.__file__).with_name("libortweld.so")
    path = Path(os.environ.get("ORTWELD_LIBRARY") or installed)
    if not path.is_file():
        raise SetupError(f"the custom-op library is missing: {path}")
    return str(path)


def register(session_options: SessionOptions) -> None:
    """Let sessions made with these options run ortweld's kernels."""
    import_onnxruntime()
    session_options.register_custom_ops_library(library_path())


def import_onnxruntime() -> ModuleType:
    """ONNX Runtime, which only running needs and so is imported late."""
    try:
        import onnxruntime
    except ImportError as error:
        raise SetupError(
            "running a model needs ONNX Runtime: pip install onnxruntime (ortweld's cpu extra) "
            "or onnxruntime-gpu (its gpu extra)"
        ) from error
    module: ModuleType = onnxruntime
    if _release_of(module.__version__) < OLDEST_ONNXRUNTIME:
        raise SetupError(f"ortweld needs ONNX Runtime 1.20 or newer, not {module.__version__}")
    return module


def onnxruntime_release() -> tuple[int, ...]:
    """The major and minor number of the ONNX Runtime in use."""
    return _release_of(import_onnxruntime().__version__)


@functools.cache
def _release_of(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def require_cuda() -> None:
    """Load CUDA's libraries, or say why ortweld's CUDA kernels cannot run here."""
    if not _native.CUDA_VERSION:
        raise SetupError(NO_CUDA_KERNELS)
    onnxruntime = import_onnxruntime()
    if PROVIDERS["cuda"] not in onnxruntime.get_available_providers():
        raise SetupError("this ONNX Runtime has no CUDA provider: install onnxruntime-gpu")
    if onnxruntime_release() >= (1, 21):
        onnxruntime.preload_dlls()
