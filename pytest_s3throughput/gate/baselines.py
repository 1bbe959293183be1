"""Saved runs: reading them, and choosing the one that a test is compared with."""

from __future__ import annotations

import contextlib
import difflib
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..results.errors import DataError
from ..results.labels import Verdict
from ..results.redaction import redact
from ..results.result import (
    Comparison,
    Machine,
    Result,
    differences,
    hardware_differences,
    series_differences,
    setting_differences,
    workload_differences,
)
from ..results.runs import Run, commit_times, from_benchmarks, read_run, sorted_by_commit
from ..results.versions import as_baseline
from . import wording
from .compare import Judgement, Tolerances, assess_counts, in_words, incomparable
from .evidence import main_figures
from .facts import Absence, Against, Assessment, Blame
from .machine import MachineChange, assess_on_machine, busy_while_saving
from .policy import FEWEST_ROUNDS

_SAVED_RUN = "[0-9][0-9][0-9][0-9]_"
_RUNS_CONSULTED = 100
"""This bounds the time for reading a long history. Older runs would be stale baselines anyway."""
_HEAD_BYTES = 64 * 1024
"""A saved run describes its machine and its commit first, in about a tenth of this."""


@dataclass(frozen=True)
class Baseline:
    result: Result
    machine: Machine
    origin: str

    @property
    def is_quick(self) -> bool:
        return len(self.result.rounds) + self.result.warm_rounds < FEWEST_ROUNDS

    def replaces(self, older: Baseline) -> bool:
        """Return whether no candidate would be compared with `older` while this one exists."""
        if self.is_quick and not older.is_quick:
            return False
        return not series_differences(older.result, older.machine, self.result, self.machine)


def may_be_baseline(result: Result) -> bool:
    """Return False for a run that regressed, or that looked as if it had."""
    comparison = result.comparison
    if comparison is None or comparison.baseline is None:
        return True
    return comparison.verdict != Verdict.REGRESSED and not comparison.suspect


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
    strict: bool = False
    """Whether a verdict may fail a test even if it is the machine that left it open."""

    def add(self, runs: Iterable[tuple[str, Run]]) -> None:
        """Take in runs, the newest first.

        What is held here counts in each test's peak memory, so only what can be chosen is kept.
        """
        for origin, run in runs:
            for result in run.results:
                newer = self.tests.setdefault(result.test, [])
                if not may_be_baseline(result):
                    continue
                slim = replace(result, series=[], request_log=[], comparison=None)
                baseline = Baseline(slim, run.machine, origin)
                if not any(kept.replaces(baseline) for kept in newer):
                    newer.append(baseline)

    def rename(self, old: str, new: str) -> None:
        """Let the results that were saved under `old` serve `new`, after its own."""
        for test in [test for test in self.tests if test == old or test.startswith(f"{old} #")]:
            saved = self.tests.pop(test)
            self.tests.setdefault(new + test.removeprefix(old), []).extend(saved)

    def reference_seconds(self, machine: Machine) -> float | None:
        """Return the reference workload's best time beside this machine's newest baselines."""
        times = []
        for baselines in self.tests.values():
            machines = [baseline.machine for baseline in baselines]
            alike = [saved for saved in machines if saved.environment == machine.environment]
            if alike and alike[0].reference_seconds:
                times.append(alike[0].reference_seconds)
        return min(times, default=None)

    def judge(
        self, result: Result, machine: Machine, tolerances: Tolerances, max_rounds: int
    ) -> Judgement:
        """Compare a result with its baseline. Without a tolerance, only the warnings are kept."""
        judgement = Judgement(None)
        if self.requested or (tolerances and not self.saving):
            judgement = self._compare(result, machine, tolerances, max_rounds)
        warnings = list(judgement.warnings)
        if self.requested and not tolerances and not self.has_other_gate:
            warnings.insert(0, wording.NOTHING_GATED)
        busy = busy_while_saving(result) if self.saving else None
        if busy:
            warnings.append(wording.busy_while_saving(busy))
        if not tolerances:
            return Judgement(None, warnings=tuple(warnings), before=judgement.before)
        return judgement._replace(warnings=tuple(warnings))

    def _compare(
        self, result: Result, machine: Machine, tolerances: Tolerances, max_rounds: int
    ) -> Judgement:
        stored = self.tests.get(result.test) or self.tests.get(redact(result.test))
        if not stored:
            return Judgement(self._without_baseline(result, tolerances))
        saved = [replace(old, result=as_baseline(old.result, result)) for old in stored]

        alike = [old for old in saved if not workload_differences(old.result, result)]
        if not alike:
            unlike = series_differences(saved[0].result, saved[0].machine, result, machine)
            found = incomparable(saved[0].result, result, Against.SAVED_RUN, unlike)
            return in_words(replace(found, origin=saved[0].origin))._replace(before=None)
        local = [
            old
            for old in alike
            if not hardware_differences(old.result, old.machine, result, machine)
        ]
        newest = (local or alike)[0]
        found = _assess(newest, result, machine, tolerances, max_rounds)

        # A quick save neither hides a regression against the last full one, nor is it ignored.
        full = next((old for old in local if not old.is_quick), newest)
        if full is not newest:
            against_full = _assess(full, result, machine, tolerances, max_rounds)
            if against_full.verdict == Verdict.REGRESSED or found.verdict != Verdict.REGRESSED:
                found = replace(against_full, newer_origin=newest.origin)
        is_excused = _is_left_open_by_machine(found, is_same_hardware=bool(local))
        return in_words(found, is_gated=self.strict or not is_excused)

    def _without_baseline(self, result: Result, tolerances: Tolerances) -> Comparison:
        test = result.test
        former_name = None
        if not self.requested:
            cause = Absence.NOT_REQUESTED
        elif not self.tests:
            cause = Absence.NO_SAVED_RUN
        elif test in self.tests:
            cause = Absence.ALL_REGRESSED
        else:
            cause = Absence.NO_SUCH_TEST
            gone = self.tests.keys() - set(self.collected)
            former_name = next(iter(difflib.get_close_matches(test, gone, n=1)), None)
        verdict = Verdict.INCOMPARABLE if cause is Absence.ALL_REGRESSED else Verdict.NEW
        message = wording.absence(cause, tolerances, former_name)
        return Comparison(verdict, message, figures=main_figures(None, result))


def _is_left_open_by_machine(found: Assessment, is_same_hardware: bool) -> bool:
    """Return whether the same code could have got this verdict, on a busy or different machine."""
    if found.verdict == Verdict.INCOMPARABLE:
        return not is_same_hardware
    blames = {machine.blame for machine in found.machine}
    is_undecided = found.verdict == Verdict.INCONCLUSIVE
    return is_undecided and bool(blames & {Blame.MAY_BE_THE_CAUSE, Blame.ROUNDS_LEFT_OUT})


def _assess(
    baseline: Baseline, result: Result, machine: Machine, tolerances: Tolerances, max_rounds: int
) -> Assessment:
    unlike = hardware_differences(baseline.result, baseline.machine, result, machine)
    if unlike:
        found = assess_counts(baseline.result, result, tolerances, unlike)
    else:
        change = MachineChange(baseline.result, baseline.machine, result, machine)
        found = assess_on_machine(change, tolerances, max_rounds)
    changed = setting_differences(baseline.result, result)
    # A library that one run does not list may be one that its release did not look for.
    versions = differences(baseline.machine.versions, machine.versions)
    packages = [version for version in versions if version.before]
    return replace(found, origin=baseline.origin, changed=changed, packages=packages)


def saved_runs(storage: Any, wanted: str | bool, problems: list[str]) -> Iterator[tuple[str, Run]]:
    """Yield the runs in pytest-benchmark's storage with their names, the newest commit's first.

    `wanted` is the value of --benchmark-compare. The files are read here, since pytest-benchmark
    passes over a damaged one. Those that are newer than any sound run are added to `problems`.
    """
    if not hasattr(storage, "path"):  # Elasticsearch has no files.
        stored = storage.load() if wanted is True else storage.load(wanted)
        runs = [(str(name), from_benchmarks(content, str(name))) for name, content in stored]
        yield from reversed(sorted_by_commit(runs, lambda named: named[1].commit_times))
        return
    paths = dict.fromkeys(storage.query(_SAVED_RUN if wanted is True else wanted))
    has_sound_run = False
    for path in reversed(sorted_by_commit(paths, _commit_times_in)[-_RUNS_CONSULTED:]):
        try:
            run = read_run(path)
        except DataError as error:
            if not has_sound_run:
                problems.append(str(error))
        else:
            has_sound_run = True
            yield path.stem[:16], run


def _commit_times_in(path: Path) -> list[float]:
    """Read only the head of a saved run, since a history may have thousands."""
    try:
        with path.open(encoding="utf-8") as file:
            text = file.read(_HEAD_BYTES).partition('"commit_info":')[2]
        commit_info, _ = json.JSONDecoder().raw_decode(text.lstrip())
    except (OSError, ValueError):
        return []
    return commit_times(commit_info) if isinstance(commit_info, dict) else []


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
