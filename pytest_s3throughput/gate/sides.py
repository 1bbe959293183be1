"""Like with like: which figures of which rounds two results are compared on."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, TypeVar

from ..results.metrics import BLOCKED, LOAD, MEMORY, RATE, SAVE, START_UP, Better, Figures, Metric
from ..results.result import SHUFFLE_BUFFER, LoaderSettings, Result
from .counts import are_whole
from .facts import Speed
from .statistics import Estimate, between_pairs, between_runs, drift_at

F = TypeVar("F", bound=Figures)
Values = list[float]

_ONE_OFF = 1.15
"""A first round that costs this much more than any other has paid for imports and the like."""
CACHED = 1.5
"""If every later round is this much faster than the first, a cache has served them."""
_SHORTEST_FILL = 1.0
"""Seconds. A first round with no steady rate that is over sooner may only have been warming up."""
_LEAST_WARM_SHARE = 0.1
"""Warm rounds that take less of a cold one's time are mostly noise."""
# One pause of the scheduler doubles an epoch of a few milliseconds, which halves its rate.
_SHORTEST_EPOCH = 0.005
_NOISE_OF_SHORT_EPOCHS = 0.5


@dataclass(frozen=True)
class Series:
    """One figure in each round of both sides."""

    subject: Speed | Metric
    before: Sequence[float]
    after: Sequence[float]
    better: Better = Better.HIGHER
    noise: float = RATE.noise
    paired: bool = False

    def estimate(self, tolerance: float) -> Estimate:
        if self.paired and len(self.before) == len(self.after) > 1:
            return between_pairs(self.before, self.after)
        return between_runs(self.before, self.after, self.noise, drift_at(tolerance))


class Terms(Enum):
    """What stands for the same amount of work on both sides."""

    SAMPLES = auto()
    AMOUNT = auto()
    EPOCHS = auto()
    NOTHING = auto()


@dataclass(frozen=True)
class Sides:
    """Two results, restated so that a sample is the same amount of work in both."""

    before: Result
    after: Result
    terms: Terms
    paired: bool
    """Whether their rounds ran in turn."""
    scale: float
    """The factor by which the baseline's samples were restated."""
    gain_of_filling: float = 1.0
    """The ratio of the rates with the buffered samples counted, over the ratio without them."""

    @classmethod
    def aligned(cls, before: Result, after: Result, paired: bool = False) -> Sides:
        terms = _common_terms(before, after)
        measured_samples = max(before.samples, 1)
        if terms is Terms.AMOUNT:
            amount_per_sample = (after.amount or 0) / after.samples
            before = _in_amount(before, amount_per_sample)
            after = _in_amount(after, amount_per_sample)
        elif terms is Terms.EPOCHS:
            before = _scaled_result(before, max(after.samples, 1) / measured_samples)
        if before.wait_at_end is None and after.wait_at_end:
            # A part of the epoch that one side has not timed is left out of both.
            rounds = [_without_last_wait(figures) for figures in after.rounds]
            after = replace(_without_last_wait(after), rounds=rounds)
        sides = cls(before, after, terms, paired, before.samples / measured_samples)
        return sides._counting_buffered() if sides.added_buffer else sides

    def _counting_buffered(self) -> Sides:
        """Count the samples that a part of an epoch has left in its shuffle buffers.

        That is right for the work before the buffer, and too much for the work behind it.
        """
        old, new = (_read_for_each_delivered(side) for side in (self.before, self.after))
        before = _scaled_result(self.before, old)
        after = _scaled_result(self.after, new)
        return replace(self, before=before, after=after, gain_of_filling=new / old)

    @property
    def added_buffer(self) -> int:
        """The samples that a WebDataset's shuffle buffer has gained. It is negative for a loss.

        While it fills, two samples are read for each that is delivered, and the epoch's end makes
        up for that. So with different buffers, no part of an epoch stands for the whole.
        """
        sides = (self.before, self.after)
        old, new = (LoaderSettings.of(side).arguments.get(SHUFFLE_BUFFER) for side in sides)
        return new - old if isinstance(old, int) and isinstance(new, int) else 0

    def series(self, metric: Metric) -> list[Series]:
        """Return what is compared for the metric, which is nothing if a side lacks the figure."""
        if self.after.is_checkpoint and metric is not MEMORY:
            return self._checkpoint_speeds() if metric is RATE else []
        if metric is RATE:
            return self._reading_speeds()
        old = [value for value in map(metric.of, self.before.rounds) if value is not None]
        new = [value for value in map(metric.of, self.after.rounds) if value is not None]
        if not (old and new):
            return []
        if metric is MEMORY:
            old, new = self._without_inherited_memory(old, new)
        elif metric is START_UP:
            old, new = self._without_first_round(*_discounted(old, new))
        old = [max(value, metric.floor) for value in old]
        new = [max(value, metric.floor) for value in new]
        return [Series(metric, old, new, metric.better, metric.noise, self.paired)]

    def _without_inherited_memory(self, old: Values, new: Values) -> tuple[Values, Values]:
        # What the baseline's earlier tests left may be imports that this test now pays for.
        inherited = self.after.inherited_memory or 0
        shared = min(self.before.inherited_memory or 0, inherited)
        rounds = min(len(old), len(new))  # A leak grows with each round.
        old = [peak - shared for peak in old[:rounds]]
        # What the candidate's left may be such imports too, so taking it off never shows a gain.
        new = [
            max(peak - inherited, min(peak - shared, old_peak))
            for peak, old_peak in zip(new, old, strict=False)
        ]
        return old, new

    def _checkpoint_speeds(self) -> list[Series]:
        """Turn each time into a speed, so that a tolerance means what it does for reading."""
        subjects = {SAVE: Speed.SAVE, LOAD: Speed.LOAD}
        if any(BLOCKED.of(side) < SAVE.of(side) for side in (self.before, self.after)):
            subjects[BLOCKED] = Speed.RETURN_OF_SAVE
        series = []
        for metric, subject in subjects.items():
            old = [max(metric.of(figures), metric.floor) for figures in self.before.rounds]
            new = [max(metric.of(figures), metric.floor) for figures in self.after.rounds]
            series.append(self._speed_from_times(subject, *_discounted(old, new)))
        return series

    def _reading_speeds(self) -> list[Series]:
        series = [] if self.added_buffer else self._steady_rates()
        series.append(self._whole_epoch(has_steady_rate=bool(series)))
        old = self.before.warm_rates
        new = self.after.warm_rates
        if old and new and self.after.samples / max(new) > _LEAST_WARM_SHARE * self.after.seconds:
            series.append(Series(Speed.WARM_ROUNDS, old, new, paired=self.paired))
        if max(figures.seconds for figures in self.after.rounds) < _SHORTEST_EPOCH:
            return [replace(speed, noise=_NOISE_OF_SHORT_EPOCHS) for speed in series]
        return series

    def _steady_rates(self) -> list[Series]:
        old = self.before.rounds
        new = self.after.rounds
        series = []
        is_steady = old[0].steady and new[0].steady
        rate = RATE.of if is_steady else rate_after_start
        may_show_cache = is_steady or _after_start(new[0]) > _SHORTEST_FILL
        if may_show_cache and _starts_cold([*map(rate, old)], [*map(rate, new)]):
            series.append(Series(Speed.COLD_ROUND, [rate(old[0])], [rate(new[0])]))
            old = old[1:]
            new = new[1:]
        old_rates = [figures.samples_per_second for figures in old if figures.steady]
        new_rates = [figures.samples_per_second for figures in new if figures.steady]
        is_mostly_steady = 2 * len(old_rates) >= len(old) and 2 * len(new_rates) >= len(new)
        if old_rates and new_rates and is_mostly_steady:
            in_step = [figures.steady for figures in old] == [figures.steady for figures in new]
            paired = self.paired and in_step
            series.append(Series(Speed.STEADY, old_rates, new_rates, paired=paired))
        return series

    def _whole_epoch(self, has_steady_rate: bool) -> Series:
        old = self.before.rounds
        new = self.after.rounds
        old_starts, new_starts = _discounted([*map(START_UP.of, old)], [*map(START_UP.of, new)])
        old_rests, new_rests = _discounted([*map(_after_start, old)], [*map(_after_start, new)])
        # A dataset that has shrunk spreads the same start-up over fewer samples, and is no slower.
        is_whole = self.before.complete and self.after.complete
        fewest = self.before.samples if has_steady_rate and is_whole else 0

        def seconds_per_sample(figures: Figures, start: float, rest: float) -> float:
            samples = max(figures.samples, 1)
            return max(start / max(samples, fewest) + rest / samples, 1e-12)

        return self._speed_from_times(
            Speed.WHOLE_EPOCH,
            list(map(seconds_per_sample, old, old_starts, old_rests)),
            list(map(seconds_per_sample, new, new_starts, new_rests)),
        )

    def _speed_from_times(self, subject: Speed, old: Values, new: Values) -> Series:
        old, new = self._without_first_round(old, new)
        old_speeds = [1 / seconds for seconds in old]
        new_speeds = [1 / seconds for seconds in new]
        return Series(subject, old_speeds, new_speeds, paired=self.paired)

    def _without_first_round(self, old: Values, new: Values) -> tuple[Values, Values]:
        """Drop a first round that paid a one-off cost, and its partner if it has one."""
        drops_old = _has_one_off_cost(old)
        drops_new = _has_one_off_cost(new)
        if self.paired and len(old) == len(new):
            drops_old = drops_new = drops_old or drops_new
        return old[1:] if drops_old else old, new[1:] if drops_new else new


def _after_start(figures: Figures) -> float:
    return figures.seconds - figures.time_to_first_batch


def rate_after_start(figures: Figures) -> float:
    """Return the samples per second from the first batch on, whether that was steady or not."""
    return max(figures.samples, 1) / max(_after_start(figures), 1e-9)


def _has_one_off_cost(times: Values) -> bool:
    return len(times) > 1 and times[0] > _ONE_OFF * max(times[1:])


def _discounted(old: Values, new: Values) -> tuple[Values, Values]:
    """Excuse a side's only round up to twice the extra time that the other side's first took."""

    def discounted(own: Values, other: Values) -> Values:
        if len(own) > 1 or len(other) < 2:
            return own
        usual = statistics.median(other[1:])
        return [own[0] - max(0.0, min(own[0] - usual, 2 * (other[0] - usual)))]

    return discounted(old, new), discounted(new, old)


def _starts_cold(*sides: Values) -> bool:
    """Return whether a cache that no counter shows speeds up the later rounds of both sides."""
    gains = [min(rates[1:]) / rates[0] for rates in sides if len(rates) > 1]
    return min(gains, default=0) > CACHED


def _common_terms(before: Result, after: Result) -> Terms:
    if before.amount and after.amount and before.unit == after.unit:
        return Terms.AMOUNT
    if before.unconfirmed_count == after.unconfirmed_count:
        return Terms.SAMPLES  # Both are right, or both are wrong by the same factor.
    is_one_confirmed = not (before.unconfirmed_count and after.unconfirmed_count)
    batch_size = LoaderSettings.of(before).batch_size
    if is_one_confirmed and batch_size and batch_size == LoaderSettings.of(after).batch_size:
        return Terms.SAMPLES
    if are_whole(before, after) and not (before.slept_by_count or after.slept_by_count):
        return Terms.EPOCHS
    return Terms.NOTHING


def _in_amount(result: Result, amount_per_sample: float) -> Result:
    """Restate a result as if each sample held that amount, so that packing is no loss."""

    def restated(figures: F) -> F:
        if not figures.amount:
            return figures
        factor = figures.amount / max(figures.samples, 1) / amount_per_sample
        if not figures.amount_per_second:
            return replace(_scaled(figures, factor), samples_per_second=figures.samples_per_second)
        rate = figures.amount_per_second / amount_per_sample
        return replace(_scaled(figures, factor), samples_per_second=rate)

    overall = restated(result)
    warm_rates = [rate * overall.samples / result.samples for rate in result.warm_rates]
    return replace(overall, rounds=[*map(restated, result.rounds)], warm_rates=warm_rates)


def _read_for_each_delivered(result: Result) -> float:
    """Return the samples that were read for each that was delivered."""
    if result.complete:
        return 1.0
    settings = LoaderSettings.of(result)
    return 1 + settings.buffered(result.samples) / max(result.samples, 1)


def _scaled_result(result: Result, factor: float) -> Result:
    """Restate a result as if it had that many times its samples."""
    rounds = [_scaled(figures, factor) for figures in result.rounds]
    warm_rates = [rate * factor for rate in result.warm_rates]
    return replace(_scaled(result, factor), rounds=rounds, warm_rates=warm_rates)


def _scaled(figures: F, factor: float) -> F:
    samples: Any = figures.samples * factor  # It is not rounded, since there may be few.
    requests = figures.requests_per_sample
    return replace(
        figures,
        samples=samples,
        samples_per_second=figures.samples_per_second * factor,
        requests_per_sample=None if requests is None else requests / factor,
    )


def _without_last_wait(figures: F) -> F:
    return replace(figures, seconds=figures.seconds - (figures.wait_at_end or 0))
