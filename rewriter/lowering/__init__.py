"""Turning nodes into the text that the Fused, Dense and Conditional ops carry."""
