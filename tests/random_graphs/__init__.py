"""Differential testing on seeded random graphs: `make soak`, or `python -m random_graphs -h`."""
