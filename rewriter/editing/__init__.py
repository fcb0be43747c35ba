"""Changing a graph while keeping its facts true."""
