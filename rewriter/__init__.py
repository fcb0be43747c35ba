"""The offline graph rewriter. docs/internals/architecture.md is its map."""

from ortweld.rewriter.files.rewriting import rewrite, rewrite_file
from ortweld.rewriter.options import RULES, Options
from ortweld.rewriter.pipeline import Result
from ortweld.rewriter.report import Decision, Report

__all__ = ["RULES", "Decision", "Options", "Report", "Result", "rewrite", "rewrite_file"]
