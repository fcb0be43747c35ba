"""What a caller can ask of a rewrite."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from ortweld.errors import OptionError
from ortweld.rewriter.narrow_types import IMITABLE
from ortweld.rewriter.targets import TARGETS

STRATEGIES = ("auto", "branch", "predicate", "vote", "compact")
# The names that `only` and `skip` take. rules/table.py has the rules themselves, in order.
RULES = (
    *("known-if", "gather", "einsum", "algebra"),
    *("segment-softmax", "message-passing", "scatter", "plan", "gather-nd"),
    *("where-to-if", "device-if", "if-to-where", "dense", "emulate", "fuse", "tidy"),
    *("bags", "one-hot", "hoist", "vectorize", "scan", "device-loop"),
    *("experts", "heads", "masks", "segments", "blocks", "layout"),
)
_CUSTOM_RULES = (
    *("segment-softmax", "message-passing", "plan", "dense", "fuse"),
    *("device-if", "scan", "device-loop", "experts", "masks", "blocks", "layout"),
)
"""These write nothing but custom nodes."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `rewrite`, `rewrite_file` and `InferenceSession`."""

    target: str = "cpu"
    """The provider that will run the model: "cpu" or "cuda"."""
    only: Collection[str] = ()
    """Run just these rules."""
    skip: Collection[str] = ()
    """Run all rules but these."""
    deterministic: bool = False
    """Have CUDA scatters give the same bits on every run. CPU ones always do."""
    index_check: bool = True
    """On CUDA, wait for each index tensor's check, so that a bad index fails the run."""
    imitate: Collection[str] | None = None
    """Store this type (such as "bf16", "e4m3" or "e2m1"), or these, as unsigned integers."""
    strategy: str = "auto"
    """How fused kernels treat a per-element condition."""
    dims: Mapping[str, int] = field(default_factory=dict)
    """Typical sizes of symbolic dimensions. They steer cost decisions, never results."""
    fast_math: bool = False
    """Allow rewrites that can lose accuracy."""
    pin: Mapping[str, Any] = field(default_factory=dict)
    """Small inputs that become constants, with their values."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Inputs whose shapes become fixed."""
    repair: bool | None = None
    """By default, exporter bugs that the file proves are mended, so that results are the source's.
    False keeps the exported results. With True, a repair that cannot be made is an error."""
    repair_nodes: Collection[str] = ()
    """Also mend these nodes, which the report only suspects. Naming any sets `repair` to True."""
    standard_ops: bool = False
    """Write no custom node, for runtimes that cannot load the library."""

    def __post_init__(self) -> None:
        _check_choices("target", [self.target], TARGETS)
        _check_choices("strategy", [self.strategy], STRATEGIES)
        for name, choices in (("only", RULES), ("skip", RULES), ("imitate", IMITABLE)):
            given = getattr(self, name) or ()
            names = (given,) if isinstance(given, str) else tuple(given)
            _check_choices("type" if name == "imitate" else "rule", names, choices)
            object.__setattr__(self, name, names)
        for name, size in self.dims.items():
            if size < 0:
                raise OptionError(f"the dimension {name!r} cannot have the size {size}")
        shapes = {name: _as_shape(name, shape) for name, shape in self.shapes.items()}
        object.__setattr__(self, "shapes", shapes)
        nodes = (self.repair_nodes,) if isinstance(self.repair_nodes, str) else self.repair_nodes
        object.__setattr__(self, "repair_nodes", tuple(nodes))
        if self.repair_nodes or self.repair is not None:
            object.__setattr__(self, "repair", bool(self.repair or self.repair_nodes))
        if self.standard_ops and self.imitate:
            raise OptionError("imitating a type needs custom nodes, which standard ops rule out")
        if lost := [rule for rule in self.only if self.standard_ops and rule in _CUSTOM_RULES]:
            raise OptionError(f"the rule {lost[0]} writes custom nodes, so not standard ops")
        if self.imitate and not (self.runs("emulate") and self.runs("fuse")):
            raise OptionError("imitating a type needs the rules emulate and fuse")

    @property
    def changes_meaning(self) -> bool:
        """Whether the caller counts on more than speed, so that doing nothing is no answer."""
        return bool(self.imitate or self.pin or self.shapes or self.repair)

    def runs(self, rule: str) -> bool:
        if self.standard_ops and rule in _CUSTOM_RULES:
            return False
        return rule not in self.skip and (not self.only or rule in self.only)


def _as_shape(name: str, given: Any) -> tuple[int, ...]:
    is_list = isinstance(given, Collection)
    if not is_list or not all(isinstance(n, Integral) and 0 <= int(n) < 2**63 for n in given):
        raise OptionError(f"the shape of {name!r} must be a list of sizes, not {given!r}")
    return tuple(map(int, given))


def _check_choices(what: str, given: Collection[str], choices: Collection[str]) -> None:
    for name in given:
        if name not in choices:
            raise OptionError(f"unknown {what} {name!r}: choose from {', '.join(choices)}")
