"""Tunes a user's own loader, one argument at a time, and confirms the choice side by side."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..meter.options import Step
from ..meter.session import MeterSession
from ..results.labels import Code, Verdict
from ..results.metrics import RATE
from ..results.redaction import redact
from ..results.result import Comparison, Result
from ..runtime import limits
from .knobs import BATCH_SIZE, PREFETCH, WORKERS, Knobs, Settings, Vary

# How long a trial of some settings lasts.

FED = 0.95
"""The share of time in the step from which a trainer counts as fed."""
TRIAL_SECONDS = 2.0


def batches_needed(workers: int, prefetch: int) -> int:
    """For a steady window."""
    return (prefetch + 3) * workers + 2


def feed(batches: Iterable[object], step: Step | None, workers: int, prefetch: int) -> None:
    deadline = None
    for count, batch in enumerate(batches, start=1):
        if step is not None:
            step(batch)
        deadline = deadline or time.monotonic() + TRIAL_SECONDS
        if count >= batches_needed(workers, prefetch) and time.monotonic() >= deadline:
            return


_WORTHWHILE = 1.05
_SEARCHING = 0.6
"""The share of the budget. The rest is for the confirmation."""
_PAIRS = 5
_LONGEST_TRIAL = 30
_HARMFUL = (Code.REPEATED_GET, Code.SAME_SEED, Code.SHARED_CONNECTION)
"""More workers can bring these, and look all the faster for it."""
_UNAUDITED = (
    "the trials were cut short, so no audit has shown that the workers split the data; "
    "pass key=, or run a whole epoch"
)


@dataclass(frozen=True)
class Tuning:
    """What `throughput_meter.tune` found. `print` shows all of it.

    Attributes:
        current, best: The varied arguments as they are, and as they should be. They are equal
            unless the comparison has confirmed a change.
        comparison: The search's choice against `current`, in turn. None if it chose `current`.
        lines: Each line to change, with its place.
        trials: The settings that were tried, each with its result or with why it is out.
        has_missed: Whether there was a step to feed or a rate to reach, and `best` falls short.

    Example:
        tuning = throughput_meter.tune(make_loader, gpu_trainer)
        assert tuning.best == tuning.current, str(tuning)
    """

    current: Settings
    best: Settings
    comparison: Comparison | None = None
    lines: list[str] = field(default_factory=list)
    trials: list[tuple[Settings, Result | str]] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    has_missed: bool = False

    @property
    def advice(self) -> str:
        seen, found = "", self.comparison
        if found and found.ratio and found.interval:
            seen = f"; in {found.rounds} paired rounds, the best trial ran at {found.ratio:.2f} "
            seen += "({:.2f} to {:.2f}) times today's rate".format(*found.interval)
        if self.best == self.current:
            return f"keep {shown(self.current)}: nothing was shown to be better{seen}"
        return f"use {shown(self.best)}{seen}"

    def __str__(self) -> str:
        warnings = (f"warning: {text}" for text in self.warnings)
        return redact("\n".join([self.advice, *(f"  {line}" for line in self.lines), *warnings]))


def shown(settings: Settings) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def describe_trial(settings: Settings, found: Result | str) -> str:
    if isinstance(found, str):
        return redact(f"{'out':>18}  {shown(settings)}: {found}")
    return redact(f"{RATE.cell(found):>8} samples/s  {shown(settings)}")


class _OutOfTime(Exception):
    pass


@dataclass
class Climb:
    """`score` is 0 for settings that are out. `is_enough` ends the search for speed."""

    space: Mapping[str, list[Any]]
    score: Callable[[Settings], float]
    is_enough: Callable[[Settings], bool]
    best: Settings

    def _beyond(self, name: str, upwards: bool) -> Iterator[Settings]:
        values, start = self.space[name], self.best
        at = values.index(start[name])
        return (start | {name: v} for v in (values[at + 1 :] if upwards else values[:at][::-1]))

    def run(self, dearest: str) -> None:
        """Once it is fast enough, takes as little of `dearest` as will do."""
        before = None
        while self.best != before:
            before = self.best
            for name in self.space:
                _ = self._along(name, upwards=True) or self._along(name, upwards=False)
        if dearest in self.space and self.is_enough(self.best):
            for cheaper in self._beyond(dearest, upwards=False):
                if not (self.score(cheaper) and self.is_enough(cheaper)):
                    break
                self.best = cheaper

    def _along(self, name: str, upwards: bool) -> bool:
        """Goes past one number that gains nothing, as a first worker does."""
        start, misses = self.best, 0
        for candidate in self._beyond(name, upwards):
            rate = self.score(self.best)
            if self.is_enough(self.best) or misses > upwards:
                break
            if self.score(candidate) > rate * _WORTHWHILE:
                self.best, misses = candidate, 0
            else:
                misses += isinstance(candidate[name], int | float)
        return self.best != start


class Tuner:
    def __init__(
        self,
        session: MeterSession,
        function: Callable[..., Any],
        step: Step | None,
        vary: Vary | None,
        options: Mapping[str, object],
    ) -> None:
        self._session, self._step, self._options = session, step, options
        self._knobs = Knobs(function, vary, session.context.files, limits.cores())
        self._goal = session.config.thresholds.get(str(RATE.threshold))
        self._trials: list[tuple[Settings, Result | str]] = []

    def run(self, budget: float, say: Callable[[str], object]) -> Tuning:
        knobs, warnings = self._knobs, []
        self._deadline, self._say = time.monotonic() + _SEARCHING * budget, say
        climb = Climb(knobs.space, self._score, self._is_enough, knobs.current)
        self._score(knobs.current)
        try:
            climb.run(knobs.name_of(WORKERS))
        except _OutOfTime:
            warnings.append("the budget ran out before the search did; raise it to go on")
        best, seen = climb.best, self._confirm(climb.best)
        if seen and not self._is_confirmed(seen):
            best = knobs.current
        if knobs.value_of(BATCH_SIZE, best) != knobs.value_of(BATCH_SIZE, knobs.current):
            warnings.append("another batch size changes the training too")
        result = self._session.result()
        has_more = (knobs.value_of(WORKERS, best) or 0) > (
            knobs.value_of(WORKERS, knobs.current) or 0
        )
        is_checked = result.complete or self._options.get("key")
        warnings += [_UNAUDITED] * (has_more and not is_checked and not knobs.is_indexed)
        is_enough = self._suffices(result) if best == climb.best else self._is_enough(best)
        has_missed = bool(self._goal or self._step) and not is_enough
        lines = knobs.lines(best)
        return Tuning(knobs.current, best, seen, lines, self._trials, warnings, has_missed)

    def _found(self, settings: Settings) -> Result | str:
        for tried, found in self._trials:
            if tried == settings:
                return found
        if self._trials and time.monotonic() > self._deadline:
            raise _OutOfTime
        try:
            found = self._trial(settings)
        except Exception as error:
            if not self._trials:  # the loader fails as it is
                raise
            found = f"{type(error).__name__}: {error}".strip().rpartition("\n")[2]
        self._trials.append((settings, found))
        self._say(describe_trial(settings, found))
        return found

    def _trial(self, settings: Settings) -> Result | str:
        knobs, first = self._knobs, self._trials[0][1] if self._trials else None
        workers, prefetch = (knobs.value_of(name, settings) for name in (WORKERS, PREFETCH))
        drive = functools.partial(
            feed, step=self._step, workers=workers or 0, prefetch=prefetch or 2
        )
        options = {"seconds": _LONGEST_TRIAL, **self._options, "epochs": 1}
        result = self._session.try_out(lambda: knobs.make(settings), self._step, options, drive)
        if isinstance(first, Result):
            if first.complete and result.complete and result.samples > 1.5 * first.samples:
                return f"it delivers {result.samples:,} samples an epoch, not {first.samples:,}"
            known = {one.code for one in first.findings}
            for finding in result.findings:
                if finding.code in _HARMFUL and finding.code not in known:
                    return finding.message
        return result

    def _score(self, settings: Settings) -> float:
        found = self._found(settings)
        return 0 if isinstance(found, str) else found.tokens_per_second or found.samples_per_second

    def _is_enough(self, settings: Settings) -> bool:
        return not isinstance(found := self._found(settings), str) and self._suffices(found)

    def _suffices(self, result: Result) -> bool:
        if self._goal:
            return result.samples_per_second >= self._goal
        return self._step is not None and 1 - result.data_wait >= FED

    def _confirm(self, best: Settings) -> Comparison | None:
        knobs, options = self._knobs, dict(self._options)
        tried = [self._found(one) for one in (knobs.current, best)]
        results = [one for one in tried if isinstance(one, Result)]
        if not all(one.complete for one in results) and not options.get("batches"):
            longest = max(one.seconds - one.time_to_first_batch for one in results)
            options.setdefault("seconds", max(longest, TRIAL_SECONDS))
        sides = [functools.partial(knobs.make, one) for one in (knobs.current, best)]
        if best == knobs.current:
            self._session.run(sides[0], self._step, options)
            return None
        return self._session.compare([*sides], self._step, {"rounds": _PAIRS, **options})

    def _is_confirmed(self, seen: Comparison) -> bool:
        if self._is_enough(self._knobs.current):  # so the choice is a cheaper one
            return self._suffices(self._session.result())
        return seen.verdict != Verdict.REGRESSED and bool(seen.interval and seen.interval[0] > 1)
