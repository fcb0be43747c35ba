"""All that differs between providers, as data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """Round figures, per microsecond or in microseconds."""

    operations: float
    bytes: float
    launch: float
    branch: float
    """What a stock If costs: on CUDA, mostly the wait for its condition."""


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    """Also its key in support.json."""
    machine: Machine
    is_device: bool
    """The host waits for whatever it reads of its results: a condition, or an index check."""
    gather_checks_indices: bool
    """Stock's Gather fails on a bad index, as its GatherND does."""
    overwrites_fast: bool
    """Stock's ScatterElements without a reduction is as fast as ortweld's on a full-size index."""
    widens_float16: bool
    """Stock adds Casts to compute float16 nodes in float32, and keeps float32 between them."""
    has_bf16_kernels: bool
    """Stock computes in bf16: its Casts are fast, and its own domain's ops take the type."""
    merges_16_bit_neighbours: bool
    """Stock merges a 16-bit bias, scale or residual into a MatMul, norm or Softmax."""
    relayouts_convolutions: bool
    """Stock gives convolutions a faster layout, but not inside a branch."""


CPU = Target(
    name="cpu",
    machine=Machine(operations=1e5, bytes=2e4, launch=0.5, branch=4),
    is_device=False,
    gather_checks_indices=True,
    overwrites_fast=False,
    widens_float16=True,
    has_bf16_kernels=False,
    merges_16_bit_neighbours=False,
    relayouts_convolutions=True,
)
CUDA = Target(
    name="cuda",
    machine=Machine(operations=2e8, bytes=2.5e6, launch=5, branch=20),
    is_device=True,
    gather_checks_indices=False,
    overwrites_fast=True,
    widens_float16=False,
    has_bf16_kernels=True,
    merges_16_bit_neighbours=True,
    relayouts_convolutions=False,
)
TARGETS = {target.name: target for target in (CPU, CUDA)}
