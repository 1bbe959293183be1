"""How many rounds a test gets, and its verdict against the saved runs."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field
from typing import Any

from ..result import Comparison, Result
from ..verdict import baseline, regression
from ..verdict.baseline import Saved


@dataclass
class History:
    """pytest-benchmark's saved runs, by test, the newest first."""

    requested: bool = False
    saving: bool = False
    tests: dict[str, list[Saved]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    collected: set[str] = field(default_factory=set)

    def why_new(self, test: str) -> str:
        if not self.requested:
            return "max_regression was not evaluated, since --benchmark-compare was not given"
        if not self.tests:
            return "no baseline was found; save one with --benchmark-autosave"
        vanished = self.tests.keys() - self.collected
        if close := difflib.get_close_matches(test, vanished, n=1):
            return f"the baseline has no such test. Was it renamed from {close[0]}?"
        return "the baseline has no such test; save one that has, with --benchmark-autosave"


@dataclass(frozen=True)
class Gate:
    history: History = field(default_factory=History)
    machine: dict[str, Any] = field(default_factory=dict)
    tolerance: float | None = None
    """None if nothing is gated."""
    budget: int = regression.MAX_ROUNDS

    def compare(self, result: Result, budget: int) -> Comparison | None:
        if self.tolerance is None or (self.history.saving and not self.history.requested):
            return None
        if saved := self.history.tests.get(result.test):
            return baseline.compare(result, self.machine, saved, self.tolerance, budget)
        return Comparison("new", self.history.why_new(result.test))

    def wants_another_round(self, result: Result, spent: int, fixed: int | None) -> bool:
        if fixed:
            return spent < fixed
        if result.backend == "moto":
            return False
        if self.history.saving and spent < min(regression.BASELINE_ROUNDS, self.budget):
            return True
        comparison = self.compare(result, self.budget)
        if comparison is None or comparison.baseline is None or spent >= self.budget:
            return False
        matched = next(
            s for s in self.history.tests[result.test] if s.origin == comparison.baseline
        )
        if len(matched.result.rounds) < 2 or baseline.grown_counts(
            matched.result.rounds, result.rounds
        ):
            return False  # more rounds cannot change either answer
        return not (regression.is_look(spent, self.budget) and regression.is_settled(comparison))
