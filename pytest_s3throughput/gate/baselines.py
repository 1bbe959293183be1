"""Which saved result a test is compared with, and the verdict against it."""

from __future__ import annotations

import contextlib
import difflib
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..results.errors import DataError
from ..results.labels import Verdict
from ..results.redaction import redact
from ..results.result import (
    Comparison,
    Machine,
    Result,
    changes,
    hardware_differences,
    series_differences,
    workload_differences,
)
from ..results.runs import Run, from_benchmarks, read_run
from . import compare as comparison
from . import machine as blame
from .compare import Judgement, Tolerances
from .machine import MachineChange
from .policy import FEWEST_ROUNDS

_UNGATED = (
    "nothing is gated: --benchmark-compare needs max_regression= on the marker, "
    "or --throughput-max-regression"
)


@dataclass(frozen=True)
class Baseline:
    result: Result
    machine: Machine
    origin: str

    @property
    def is_quick(self) -> bool:
        return len(self.result.rounds) + self.result.warm_rounds < FEWEST_ROUNDS


def may_be_baseline(result: Result) -> bool:
    """Not a run that regressed, or that looked as if it had."""
    seen = result.comparison
    if seen is None or seen.baseline is None:
        return True
    return seen.verdict != Verdict.REGRESSED and not seen.suspect


def _has_regressed(judgement: Judgement) -> bool:
    return judgement.comparison is not None and judgement.comparison.verdict == Verdict.REGRESSED


def _amended(judgement: Judgement, origin: str, if_regressed: str = "") -> Judgement:
    if not (seen := judgement.comparison) or seen.verdict == Verdict.INCOMPARABLE:
        return judgement
    message = seen.message + if_regressed * _has_regressed(judgement)
    seen = replace(seen, baseline=origin, message=message)
    return judgement._replace(comparison=seen)


@dataclass
class History:
    """Saved results by test, the newest first."""

    requested: bool = False
    saving: bool = False
    tests: dict[str, list[Baseline]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    collected: Collection[str] = ()
    missing: str | None = None
    """Set if a run was asked for by name, and none could be read."""
    has_other_gate: bool = False
    """Whether pytest-benchmark's own --benchmark-compare-fail is in force."""

    def add(self, runs: Iterable[tuple[str, Run]]) -> None:
        for origin, run in runs:
            for result in run.results:
                self.tests.setdefault(result.test, []).append(Baseline(result, run.machine, origin))

    def rename(self, old: str, new: str) -> None:
        """Results that were saved under `old` serve `new`, after its own."""
        for test in [test for test in self.tests if test == old or test.startswith(f"{old} #")]:
            saved = self.tests.pop(test)
            self.tests.setdefault(new + test.removeprefix(old), []).extend(saved)

    def reference_seconds(self, machine: Machine) -> float | None:
        """The reference workload's best time beside the newest baselines from such a machine."""
        times = []
        for saved in self.tests.values():
            usable = (one.machine for one in saved if may_be_baseline(one.result))
            alike = (on.reference_seconds for on in usable if on.environment == machine.environment)
            times.append(next(alike, None))
        return min(filter(None, times), default=None)

    def judge(
        self, result: Result, machine: Machine, tolerances: Tolerances, budget: int
    ) -> Judgement:
        on_saving = blame.warnings_on_saving(result) if self.saving else ()
        if not self.requested and (self.saving or not tolerances):
            return Judgement(None, warnings=on_saving)
        found = self._judge(result, machine, tolerances, budget)
        found = found._replace(warnings=(*found.warnings, *on_saving))
        if tolerances:
            return found
        warnings = (*[_UNGATED] * (not self.has_other_gate), *found.warnings)
        return Judgement(None, warnings=warnings, before=found.before)

    def _judge(
        self, result: Result, machine: Machine, tolerances: Tolerances, budget: int
    ) -> Judgement:
        stored = self.tests.get(result.test) or self.tests.get(redact(result.test), [])
        usable = [one for one in stored if may_be_baseline(one.result)]
        if not usable:
            figures = comparison.main_figures(None, result)
            message = self._why_new(result.test, tolerances)
            return Judgement(Comparison(Verdict.NEW, message, figures=figures))

        def hardware(saved: Baseline) -> list[str]:
            return hardware_differences(saved.result, saved.machine, result, machine)

        def why_not(saved: Baseline) -> str:
            differences = series_differences(saved.result, saved.machine, result, machine)
            return f"{saved.origin} measured something else: {'; '.join(differences)}"

        def against(saved: Baseline, note: str = "") -> Judgement:
            changed = [
                *changes(saved.machine.versions, machine.versions),
                *changes(saved.result.settings, result.settings),
            ]
            note = f". Changed since the baseline: {', '.join(changed)}" * bool(changed) + note
            if hardware(saved):
                found = comparison.across_hardware(saved.result, result, tolerances, why_not(saved))
            else:
                change = MachineChange(saved.result, saved.machine, result, machine)
                found = blame.judge(change, tolerances, budget)
            return _amended(found, saved.origin, note)._replace(before=saved.result)

        alike = [one for one in usable if not workload_differences(one.result, result)]
        if not alike:
            figures = comparison.main_figures(usable[0].result, result)
            return Judgement(Comparison(Verdict.INCOMPARABLE, why_not(usable[0]), figures=figures))
        series = [one for one in alike if not hardware(one)] or alike[:1]
        newest, full = series[0], next((one for one in series if not one.is_quick), series[0])
        if newest is full:
            return against(newest)
        note = (
            f". {newest.origin} is newer, but it takes {FEWEST_ROUNDS} rounds to replace this one"
        )
        both = against(full, note), against(newest)
        return next(filter(_has_regressed, both), both[0])

    def _why_new(self, test: str, tolerances: Tolerances) -> str:
        if not self.requested:
            names = ", ".join(str(metric.tolerance) for metric in tolerances)
            return f"{names} was not evaluated without --throughput-against or --benchmark-compare"
        if not self.tests:
            return "no baseline was found; save one with --benchmark-autosave"
        if test in self.tests:
            return "every saved run of this test had regressed; save a new baseline"
        if close := difflib.get_close_matches(test, self.tests.keys() - set(self.collected), n=1):
            return f"the baseline has no such test. Was it renamed from {close[0]}?"
        return "the baseline has no such test; save one that has, with --benchmark-autosave"


# Saved runs out of pytest-benchmark's storage, whose own loading passes over a damaged file.

_SAVED_RUN = "[0-9][0-9][0-9][0-9]_"
_RUNS_CONSULTED = 100


def saved_runs(storage: Any, wanted: str | bool, problems: list[str]) -> list[tuple[str, Run]]:
    """The newest first. `wanted` is the value of --benchmark-compare."""
    if not hasattr(storage, "path"):  # Elasticsearch
        found = storage.load() if wanted is True else storage.load(wanted)
        return [(str(at), from_benchmarks(data, str(at))) for at, data in found][::-1]
    runs = []
    paths = list(dict.fromkeys(storage.query(_SAVED_RUN if wanted is True else wanted)))
    for path in paths[::-1][:_RUNS_CONSULTED]:
        try:
            runs.append((path.stem[:16], read_run(path)))
        except DataError as error:
            if not runs:  # an older one does no harm
                problems.append(str(error))
    return runs


@contextlib.contextmanager
def whole_or_nothing(storage: Any) -> Iterator[None]:
    """Remove the file that a failed save leaves, which would be the next run's baseline."""
    earlier = set(storage.query(_SAVED_RUN))
    try:
        yield
    except BaseException:
        for path in set(storage.query(_SAVED_RUN)) - earlier:
            with contextlib.suppress(OSError):
                try:
                    json.loads(path.read_bytes())  # Another run may have saved meanwhile.
                except ValueError:
                    path.unlink()
        raise
