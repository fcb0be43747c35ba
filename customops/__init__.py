"""The custom-op library: where it is, what its ops take, and running models with it."""

from ortweld.customops.library import build_info, library_path, register

__all__ = ["build_info", "library_path", "register"]
