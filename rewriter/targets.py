"""All that differs between providers, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """Round figures, per microsecond or in microseconds."""

    operations: float
    bytes: float
    launch: float
    branch: float
    """What a stock If costs: on CUDA, mostly the wait for its condition."""
    scattered_bytes: float
    """The updates that stock's ScatterElements applies."""
    device_branch: float = 0
    """What a DeviceIf costs in an ordinary run, in which it waits too."""
    conditional: float = 0
    """What the wait of a Compute with products costs, less what its launches save on stock's."""


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    """Also its key in support.json."""
    machine: Machine
    least_fused: int
    """Below this many elements, a few of stock's nodes take no longer than one fused kernel."""
    rough_functions: frozenset[str]
    """Stock has faster float32 kernels for these than a program, by being less exact."""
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
    adds_bias_apart: bool
    """Stock's Gemm spreads its bias over the result in a pass of its own."""
    relayouts_convolutions: bool
    """Stock gives convolutions a faster layout, but not inside a branch."""


CPU = Target(
    name="cpu",
    machine=Machine(operations=1e5, bytes=2e4, launch=0.5, branch=4, scattered_bytes=400),
    least_fused=1024,
    rough_functions=frozenset({"Exp", "Sigmoid", "Tanh", "Erf", "Gelu"}),
    is_device=False,
    gather_checks_indices=True,
    overwrites_fast=False,
    widens_float16=True,
    has_bf16_kernels=False,
    merges_16_bit_neighbours=False,
    adds_bias_apart=False,
    relayouts_convolutions=True,
)
CUDA = Target(
    name="cuda",
    machine=Machine(
        operations=2e8,
        bytes=2.5e6,
        launch=5,
        branch=20,
        scattered_bytes=4e5,
        device_branch=15,
        conditional=4,
    ),
    least_fused=2,
    rough_functions=frozenset(),
    is_device=True,
    gather_checks_indices=False,
    overwrites_fast=True,
    widens_float16=False,
    has_bf16_kernels=True,
    merges_16_bit_neighbours=True,
    adds_bias_apart=True,
    relayouts_convolutions=False,
)
TARGETS = {target.name: target for target in (CPU, CUDA)}
