"""Reading and writing model files. docs/internals/files.md says what users can rely on."""

from ortweld.rewriter.files.loading import LoadedModel, PathLike, load
from ortweld.rewriter.files.rewriting import rewrite_file, rewrite_loaded
from ortweld.rewriter.files.saving import save, staged

__all__ = ["LoadedModel", "PathLike", "load", "rewrite_file", "rewrite_loaded", "save", "staged"]
