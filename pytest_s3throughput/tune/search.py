"""The tuner: short trials that change one argument at a time, and a confirmation of the choice."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..meter.options import Step
from ..meter.session import MeterSession
from ..results.errors import SettingError
from ..results.labels import Code, Verdict
from ..results.metrics import RATE
from ..results.redaction import redact
from ..results.result import Comparison, Result
from ..runtime import limits
from .knobs import BATCH_SIZE, PREFETCH, WORKERS, Knobs, Settings, Vary

Outcome = Result | str
"""The result of a trial, or the reason why its settings were rejected."""

_MOST_WAIT = 0.05
"""A trainer counts as fed up to this data wait, since handing a batch over takes time too."""
_WORTHWHILE = 1.05
"""A smaller gain lies within the noise of a short trial."""
_SHORTEST_TRIAL = 2.0
"""Seconds from the first batch on, so that one slow request does not decide a trial."""
_LONGEST_TRIAL = 30.0
"""Seconds. Settings that have no steady rate by then are too slow to be chosen."""
_SHARE_FOR_SEARCH = 0.6
"""The rest of the budget is for the paired rounds."""
_PAIRS = 5
"""With fewer rounds, the interval is too wide to confirm a modest gain."""
_DUPLICATED = 1.5
"""Workers that do not split the data at least double an epoch. Padding adds far less."""
_HARMFUL = (Code.REPEATED_GET, Code.SAME_SEED, Code.SHARED_CONNECTION)
"""More workers can bring these findings, and look all the faster for it."""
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
        comparison: Paired rounds of the search's choice and `current`. None if they are equal.
        lines: Each line to change, with its place.
        trials: The settings that were tried, each with its result or why it was rejected.
        has_missed: Whether there was a step to feed or a rate to reach, and `best` falls short.

    Example:
        tuning = throughput_meter.tune(make_loader, gpu_trainer)
        assert tuning.best == tuning.current, str(tuning)
    """

    current: Settings
    best: Settings
    comparison: Comparison | None = None
    lines: list[str] = field(default_factory=list)
    trials: list[tuple[Settings, Outcome]] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    has_missed: bool = False

    @property
    def advice(self) -> str:
        if self.best == self.current:
            text = f"keep {as_arguments(self.current)}: nothing was shown to be better"
        else:
            text = f"use {as_arguments(self.best)}"
        comparison = self.comparison
        if comparison and comparison.ratio and comparison.interval:
            low, high = comparison.interval
            text += (
                f"; in {comparison.rounds} paired rounds, the best trial ran at "
                f"{comparison.ratio:.2f} ({low:.2f} to {high:.2f}) times today's rate"
            )
        return text

    def __str__(self) -> str:
        edits = [f"  {line}" for line in self.lines]
        warnings = [f"warning: {text}" for text in self.warnings]
        return redact("\n".join([self.advice, *edits, *warnings]))


def as_arguments(settings: Settings) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


@dataclass
class Climb:
    """Moves `best` to faster settings until they are fast enough, and then to cheaper ones.

    Args:
        space: The values of each setting, from the cheapest to the dearest.
        score: Gives the rate of some settings, or 0 if they were rejected.
        is_enough: Tells whether some settings reach the target.
    """

    space: Mapping[str, list[Any]]
    score: Callable[[Settings], float]
    is_enough: Callable[[Settings], bool]
    best: Settings

    def run(self, costly: Sequence[str]) -> None:
        """Search until nothing is faster, then lower the `costly` settings in the order given."""
        before = None
        while self.best != before:
            before = self.best
            for name in self.space:
                if not self._speed_up(name, upwards=True):
                    self._speed_up(name, upwards=False)
        if self.is_enough(self.best):
            for name in costly:
                self._save_on(name)

    def _neighbours(self, name: str, upwards: bool) -> list[Settings]:
        """Return the best settings with each higher or lower value of one, the nearest first."""
        values = self.space[name]
        at = values.index(self.best[name])
        others = values[at + 1 :] if upwards else values[:at][::-1]
        return [self.best | {name: value} for value in others]

    def _speed_up(self, name: str, upwards: bool) -> bool:
        """Change one setting for as long as that pays, and return whether it did."""
        start = self.best
        allowed_misses = 1 if upwards else 0  # A first worker often gains nothing over none.
        misses = 0
        for candidate in self._neighbours(name, upwards):
            if self.is_enough(self.best) or misses > allowed_misses:
                break
            is_faster = self.score(candidate) > _WORTHWHILE * self.score(self.best)
            if is_faster or self.is_enough(candidate):
                self.best = candidate
                misses = 0
            elif isinstance(candidate[name], int | float):  # Other values have no order.
                misses += 1
        return self.best != start

    def _save_on(self, name: str) -> None:
        """Lower one setting for as long as the target is still reached."""
        for cheaper in self._neighbours(name, upwards=False):
            if not self.is_enough(cheaper):
                break
            self.best = cheaper


class _OutOfTime(Exception):
    """The budget has ended before a trial could begin."""


class Tuner:
    """Tunes the arguments of a function that makes a loader.

    The target is the session's `min_samples_per_second`, or else to keep the step fed.

    Args:
        options: Those of `run`.
        times_making: Whether the call of the function is part of the loader's start-up.
        describe: Formats the settings for the line that each trial prints.
    """

    def __init__(
        self,
        session: MeterSession,
        function: Callable[..., Any],
        step: Step | None,
        vary: Vary | None,
        options: Mapping[str, object],
        *,
        times_making: bool = True,
        describe: Callable[[Settings], str] = as_arguments,
    ) -> None:
        self.trials: list[tuple[Settings, Outcome]] = []
        self.has_run_out_of_time = False
        self._session = session
        self._step = step
        self._options = options
        self._times_making = times_making
        self._describe = describe
        self._knobs = Knobs(function, vary, session.context.files, limits.cores())
        self._target_rate = session.config.thresholds.get(str(RATE.threshold))
        self._deadline = 0.0
        self._say: Callable[[str], object] = print

    def run(self, budget: float, say: Callable[[str], object]) -> Tuning:
        """Search, and advise a change only if it wins paired rounds against today's settings."""
        knobs = self._knobs
        workers = knobs.name_of(WORKERS)
        costly = [workers] if workers in knobs.space else []
        choice = self._search(costly, _SHARE_FOR_SEARCH * budget, say)
        comparison = self._compare_with_current(choice)
        result = self._session.result()
        if comparison is None or self._is_confirmed(comparison, result):
            best = choice
            is_enough = self.reaches_target(result)
        else:
            best = knobs.current
            is_enough = self._is_enough(best)
        return Tuning(
            current=knobs.current,
            best=best,
            comparison=comparison,
            lines=knobs.lines(best),
            trials=self.trials,
            warnings=self._warnings(best, result),
            has_missed=bool(self._target_rate or self._step) and not is_enough,
        )

    def cheapest(
        self, costly: Sequence[str], budget: float, say: Callable[[str], object]
    ) -> tuple[Settings, Result]:
        """Search the settings of a loader that has no current ones to compare with.

        Returns the cheapest settings that reach the target twice, or else the fastest, with the
        result of a fresh trial, since the best of many trials is partly luck.
        """
        choice = self._search(costly, budget, say)

        def cost(settings: Settings) -> list[int]:
            return [self._knobs.space[name].index(settings[name]) for name in costly]

        reaching = [settings for settings, _ in self.trials if self._is_enough(settings)]
        for settings in sorted(reaching, key=cost) or [choice]:
            result = self.measure(settings)
            self._report(settings, result)
            if self.reaches_target(result) or time.monotonic() > self._deadline:
                break
        return settings, result

    def reaches_target(self, result: Result) -> bool:
        if self._target_rate:
            return result.samples_per_second >= self._target_rate
        return self._step is not None and result.data_wait <= _MOST_WAIT

    # The search, and its trials.

    def _search(
        self, costly: Sequence[str], seconds: float, say: Callable[[str], object]
    ) -> Settings:
        self._deadline = time.monotonic() + seconds
        self._say = say
        current = self._knobs.current
        first = self.measure(current)  # An error here is the loader's own.
        if first.unconfirmed_count and (self._target_rate or first.slept_by_count):
            raise SettingError(
                "the target needs the number of samples, and nothing confirms what was counted: "
                f"{first.unconfirmed_count}. If that is the samples in a batch, pass "
                f"{first.suggested_count}, or give the command --count N."
            )
        self._keep(current, first)
        climb = Climb(self._knobs.space, self._score, self._is_enough, current)
        try:
            climb.run(costly)
        except _OutOfTime:
            self.has_run_out_of_time = True
        return climb.best

    def _score(self, settings: Settings) -> float:
        outcome = self._outcome(settings)
        if isinstance(outcome, str):
            return 0
        return outcome.amount_per_second or outcome.samples_per_second

    def _is_enough(self, settings: Settings) -> bool:
        outcome = self._outcome(settings)
        return isinstance(outcome, Result) and self.reaches_target(outcome)

    def _outcome(self, settings: Settings) -> Outcome:
        """Return the outcome of these settings, after a trial if they have had none."""
        for tried, outcome in self.trials:
            if tried == settings:
                return outcome
        if time.monotonic() > self._deadline:
            raise _OutOfTime
        try:
            result = self.measure(settings)
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}".strip().rpartition("\n")[2]
        else:
            outcome = self._harm_in(result) or result
        self._keep(settings, outcome)
        return outcome

    def measure(self, settings: Settings) -> Result:
        """Run one trial."""
        make = functools.partial(self._knobs.make, settings)
        loader = make if self._times_making else make()
        drive = functools.partial(self._feed, settings)
        options = {"seconds": _LONGEST_TRIAL, **self._options, "epochs": 1}
        return self._session.try_out(loader, self._step, options, drive)

    def _feed(self, settings: Settings, batches: Iterable[object]) -> None:
        """Take batches until the trial has a steady rate."""
        workers = self._knobs.value_of(WORKERS, settings) or 0
        prefetch = self._knobs.value_of(PREFETCH, settings) or 2
        # The steady window begins after what was read ahead, and needs batches of every worker.
        fewest_batches = (prefetch + 3) * workers + 2
        end = None
        for count, batch in enumerate(batches, start=1):
            if self._step is not None:
                self._step(batch)
            if end is None:
                end = time.monotonic() + _SHORTEST_TRIAL
            if count >= fewest_batches and time.monotonic() >= end:
                return

    def _harm_in(self, result: Result) -> str | None:
        """Return what a trial did wrong that the first trial did not."""
        _, first = self.trials[0]
        assert isinstance(first, Result)
        if first.complete and result.complete and result.samples > _DUPLICATED * first.samples:
            return f"it delivers {result.samples:,} samples an epoch, not {first.samples:,}"
        known = {finding.code for finding in first.findings}
        for finding in result.findings:
            if finding.code in _HARMFUL and finding.code not in known:
                return finding.message
        return None

    def _keep(self, settings: Settings, outcome: Outcome) -> None:
        self.trials.append((settings, outcome))
        self._report(settings, outcome)

    def _report(self, settings: Settings, outcome: Outcome) -> None:
        if isinstance(outcome, str):
            line = f"{'out':>18}  {self._describe(settings)}: {outcome}"
        else:
            wait = "" if self._step is None else f", {outcome.data_wait:.0%} waiting"
            line = f"{RATE.cell(outcome):>8} samples/s{wait}  {self._describe(settings)}"
        self._say(redact(line))

    # The confirmation against today's settings.

    def _compare_with_current(self, choice: Settings) -> Comparison | None:
        """Measure the choice in full, which leaves its result as the session's latest."""
        current = self._knobs.current
        options = dict(self._options)
        outcomes = [self._outcome(current), self._outcome(choice)]
        results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
        if not all(result.complete for result in results) and not options.get("batches"):
            longest = max(result.seconds - result.time_to_first_batch for result in results)
            options.setdefault("seconds", max(longest, _SHORTEST_TRIAL))
        before = functools.partial(self._knobs.make, current)
        if choice == current:
            self._session.run(before, self._step, options)
            return None
        after = functools.partial(self._knobs.make, choice)
        return self._session.compare([before, after], self._step, {"rounds": _PAIRS, **options})

    def _is_confirmed(self, comparison: Comparison, result: Result) -> bool:
        if self._is_enough(self._knobs.current):  # The choice is cheaper, and need not be faster.
            return self.reaches_target(result)
        is_faster = comparison.interval is not None and comparison.interval[0] > 1
        return is_faster and comparison.verdict != Verdict.REGRESSED

    def _warnings(self, best: Settings, result: Result) -> list[str]:
        knobs = self._knobs
        warnings = []
        if self.has_run_out_of_time:
            warnings.append("the budget ran out before the search did; raise it to go on")
        if knobs.value_of(BATCH_SIZE, best) != knobs.value_of(BATCH_SIZE, knobs.current):
            warnings.append("another batch size changes the training too")
        workers_before = knobs.value_of(WORKERS, knobs.current) or 0
        workers_after = knobs.value_of(WORKERS, best) or 0
        is_known_to_split = knobs.is_indexed or result.complete or self._options.get("key")
        if workers_after > workers_before and not is_known_to_split:
            warnings.append(_UNAUDITED)
        return warnings
