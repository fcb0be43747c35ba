"""Applies what rules find, and reports it."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from ortweld.errors import OrtweldError
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.pruning import prune
from ortweld.rewriter.naming import as_reported
from ortweld.rewriter.options import RULES
from ortweld.rewriter.report import Decision, Report
from ortweld.rewriter.rules.rule import Analysis, Finding, Rule
from ortweld.rewriter.validation import put_in_order

Progress: TypeAlias = Callable[[str], None]
"""Told the name of each stage as it starts."""
_FAILURES_BEFORE_A_RULE_GOES = 3


class RuleFailure(Exception):
    """A rule raised, or left the graph invalid. `decision` is the rewrite, if it is known."""

    def __init__(self, rule: Rule, decision: Decision | None) -> None:
        self.rule, self.decision = rule, decision
        self.name = decision.rule if decision else rule.name
        super().__init__(f"the rule {self.name} failed")


@dataclass
class Exclusions:
    """What has failed, and is left out from then on."""

    rules: set[Rule] = field(default_factory=set)
    nodes: set[tuple[Rule, str]] = field(default_factory=set)

    def add(self, failure: RuleFailure) -> str:
        """Says what is left out."""
        earlier = Counter(rule for rule, _ in self.nodes)[failure.rule]
        if failure.decision is None or earlier + 1 >= _FAILURES_BEFORE_A_RULE_GOES:
            self.rules.add(failure.rule)
            return "it"
        self.nodes.add((failure.rule, failure.decision.node))
        return f"its rewrite of {failure.decision.node!r}"


@dataclass
class RuleRunner:
    editor: Editor
    report: Report
    progress: Progress
    exclusions: Exclusions
    is_wary: bool
    """Validate after every rule."""
    has_gained: bool = False
    """Whether a rule has applied that does more than prepare for others."""

    def run(self, rules: Iterable[Rule | Analysis]) -> None:
        for rule in rules:
            if isinstance(rule, Analysis):
                if any(map(self.editor.options.runs, rule.serves or [rule.name])):
                    rule.update(self.editor)
            elif self._is_wanted(rule) and rule not in self.exclusions.rules:
                self.progress(rule.name)
                self._run(rule)

    def _is_wanted(self, rule: Rule) -> bool:
        options = self.editor.options
        if rule.standard_ops not in (None, bool(options.standard_ops)):
            return False
        if rule.is_finishing:
            return self.has_gained
        if rule.summary and rule.name in options.skip:
            return False
        names = (rule.name, *rule.serves) if rule.name in RULES else rule.serves
        return any(map(options.runs, names))

    def _run(self, rule: Rule) -> None:
        applied: list[Decision] = []
        current = None
        try:
            for finding in rule.search(self.editor):
                reason = self.editor.left_to_stock.get(finding.node)
                if reason and finding.rewrite and _is_optional(rule):
                    finding = replace(finding, reason=reason, rewrite=None)
                decision = _decision(rule, finding)
                if finding.rewrite is None:
                    self.report.declined.append(decision)
                elif (rule, decision.node) not in self.exclusions.nodes:
                    current = decision
                    finding.rewrite()
                    prune(self.editor)
                    applied.append(decision)
                    current = None
            if self.is_wary and applied:
                put_in_order(self.editor)
        except (OrtweldError, MemoryError):
            raise
        except Exception as error:
            raise RuleFailure(rule, current) from error
        self._record(rule, applied)

    def _record(self, rule: Rule, applied: list[Decision]) -> None:
        if not applied:
            return
        self.has_gained |= rule.summary is None or rule.name in self.editor.options.only
        # Nothing of an imitated type may remain, so tidying it away counts too.
        self.has_gained |= self.editor.facts.has_any(self.editor.imitated)
        if rule.summary is None:
            self.report.applied += applied
        else:
            name = self.editor.model.graph.name or ""
            reason = f"{rule.summary} in {len(applied)} place{'s' * (len(applied) > 1)}"
            self.report.applied.append(Decision(rule.name, name, "Graph", reason))


def _is_optional(rule: Rule) -> bool:
    """Whether the model runs as well without it."""
    return not rule.is_finishing and rule.name not in ("emulate", "imitate")


def _decision(rule: Rule, finding: Finding) -> Decision:
    node, name = finding.node, finding.rule or rule.name
    return Decision(name, as_reported(node), node.op_type, finding.reason, finding.figures)
