"""Which saved result a test is compared with, and the verdict against it."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from ..model.labels import Verdict
from ..model.result import Comparison, Result
from ..model.setup import Machine, changes, series_differences
from ..verdict.comparison import Judgement, Tolerances, against_baseline
from .runs import Run


@dataclass(frozen=True)
class Baseline:
    result: Result
    machine: Machine
    origin: str


def may_be_baseline(result: Result) -> bool:
    """Not a run that regressed, or that looked as if it had."""
    seen = result.comparison
    if seen is None or seen.baseline is None:
        return True
    suspect = seen.verdict == Verdict.INCONCLUSIVE and (seen.ratio or 1) < 1 - (seen.tolerance or 0)
    return seen.verdict != Verdict.REGRESSED and not suspect


@dataclass
class History:
    """Saved results by test, the newest first."""

    requested: bool = False
    saving: bool = False
    tests: dict[str, list[Baseline]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    collected: Collection[str] = ()

    def add(self, runs: Iterable[tuple[str, Run]]) -> None:
        for origin, run in runs:
            for result in run.results:
                self.tests.setdefault(result.test, []).append(Baseline(result, run.machine, origin))

    def judge(
        self, result: Result, machine: Machine, tolerances: Tolerances, budget: int
    ) -> Judgement:
        if not tolerances or (self.saving and not self.requested):
            return Judgement(None)
        usable = [
            (saved, series_differences(saved.result, saved.machine, result, machine))
            for saved in self.tests.get(result.test, ())
            if may_be_baseline(saved.result)
        ]
        if not usable:
            return Judgement(Comparison(Verdict.NEW, self._why_new(result.test)))
        saved, differences = next((pair for pair in usable if not pair[1]), usable[0])
        if differences:
            message = f"{saved.origin} measured something else: {'; '.join(differences)}"
            return Judgement(Comparison(Verdict.INCOMPARABLE, message))
        seen, standing = against_baseline(saved.result, result, tolerances, budget)
        changed = [
            *changes(saved.machine.versions, machine.versions),
            *changes(saved.result.settings, result.settings),
        ]
        if changed and seen.verdict == Verdict.REGRESSED:
            note = f". Changed since the baseline: {', '.join(changed)}"
            seen = replace(seen, message=seen.message + note)
        return Judgement(replace(seen, baseline=saved.origin), standing)

    def _why_new(self, test: str) -> str:
        if not self.requested:
            return "max_regression was not evaluated, since --benchmark-compare was not given"
        if not self.tests:
            return "no baseline was found; save one with --benchmark-autosave"
        if test in self.tests:
            return "every saved run of this test had regressed; save a new baseline"
        if close := difflib.get_close_matches(test, self.tests.keys() - set(self.collected), n=1):
            return f"the baseline has no such test. Was it renamed from {close[0]}?"
        return "the baseline has no such test; save one that has, with --benchmark-autosave"
