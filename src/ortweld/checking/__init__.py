"""Comparing two models: their results (verification) and their speed (benchmark)."""
