"""What a rewrite did, and what it chose not to do."""

import warnings
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any


class ExporterWarning(UserWarning):
    """The exported model does not, or may not, compute what its source did."""


@dataclass(frozen=True)
class Decision:
    """One candidate. `node` is the model's own text: escape it before showing it."""

    rule: str
    node: str
    op_type: str
    reason: str
    figures: dict[str, float] = field(default_factory=dict)
    """The cost model's estimates in microseconds, where they decided."""


@dataclass
class Report:
    target: str
    applied: list[Decision] = field(default_factory=list)
    declined: list[Decision] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    needs_library: bool = False
    """Whether the model runs only with ortweld's library loaded."""
    capture_blockers: list[str] | None = None
    """For CUDA, the nodes that rule out `enable_cuda_graph`: empty if it can be captured."""
    exporter_bugs: list[str] = field(default_factory=list)
    """Those of the warnings that tell of results which differ, or may differ, from the source's."""
    needs_library_before_1_27: bool = False
    """Whether ONNX Runtime 1.20 to 1.26 load the model only with the library."""
    custom_nodes: int = 0
    """How many of the result's nodes are ortweld's. With none, it is standard ONNX."""
    repairs: list[str] = field(default_factory=list)
    """Each kind of exporter bug that was mended, so that results differ from the original's."""

    @property
    def changed(self) -> bool:
        return bool(self.applied)

    def counts(self) -> dict[str, int]:
        """How often each rule was applied."""
        return dict(Counter(decision.rule for decision in self.applied))

    def to_dict(self) -> dict[str, Any]:
        return {"repairs": self.repairs, "changed": self.changed, **asdict(self)}


def warn_of_exporter_bugs(report: Report, stacklevel: int) -> None:
    """For callers who would never see the report."""
    for text in report.exporter_bugs:
        warnings.warn(text, ExporterWarning, stacklevel=stacklevel + 1)


def warn_of_repairs(report: Report, stacklevel: int) -> None:
    """For callers who did not ask for them either."""
    for text in report.repairs:
        message = (
            f"ortweld repaired {text}. Results are the source's, and not the exported model's. "
            "Pass repair=False to keep those, or repair=True to silence this"
        )
        warnings.warn(message, ExporterWarning, stacklevel=stacklevel + 1)
