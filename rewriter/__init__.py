"""The offline graph rewriter. docs/architecture.md is its map."""

from ortweld.rewriter.files import rewrite_file
from ortweld.rewriter.in_memory import rewrite
from ortweld.rewriter.options import RULES, Options
from ortweld.rewriter.pipeline import Result
from ortweld.rewriter.report import Decision, Report

__all__ = ["RULES", "Decision", "Options", "Report", "Result", "rewrite", "rewrite_file"]
