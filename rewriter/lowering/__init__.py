"""Turning nodes into the programs that custom ops carry."""
