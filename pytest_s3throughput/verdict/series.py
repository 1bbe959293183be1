"""Like with like: which figures of which rounds two results are compared on."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..model.metrics import BLOCKED, LOAD, MEMORY, RATE, SAVE, START_UP, Better, Figures, Metric
from ..model.result import Result
from ..model.setup import LoaderSettings, Workload
from .regression import Series

F = TypeVar("F", bound=Figures)
_ONE_OFF = 1.15
"""A first round that costs this much more than any other has paid for imports and the like."""
_CACHED = 1.5
_LEAST_WARM_SHARE = 0.1
"""Warm rounds that take less of a cold one's time are mostly noise."""
WARM = "the warm rounds"
_SHORTEST_EPOCH = 0.005
_NOISE_OF_SHORT_EPOCHS = 0.5
"""One pause of the scheduler doubles them."""


@dataclass(frozen=True)
class Sides:
    before: Result
    after: Result
    paired: bool = False
    by_tokens: tuple[Result, Result] | None = None
    """Both as they were measured, if they are compared on their tokens."""

    @classmethod
    def aligned(cls, before: Result, after: Result, paired: bool = False) -> Sides:
        """With both in the same terms, where they were counted or timed in different ways."""
        if before.tokens and after.tokens:
            each = after.tokens / after.samples
            return cls(_by_tokens(before, each), _by_tokens(after, each), paired, (before, after))
        if (factor := _recount(before, after)) != 1:
            rounds = [_recounted(one, factor) for one in before.rounds]
            warm = [rate * factor for rate in before.warm_rates]
            before = replace(_recounted(before, factor), rounds=rounds, warm_rates=warm)
        if before.method < after.method:
            rounds = [replace(one, seconds=_without_last_wait(one)) for one in after.rounds]
            after = replace(after, seconds=_without_last_wait(after), rounds=rounds)
        return cls(before, after, paired)

    @property
    def shown(self) -> tuple[Result, Result]:
        return self.by_tokens or (self.before, self.after)

    @property
    def may_be_overstated(self) -> bool:
        """The baseline's steady rate: version 1 trusted the window for a user's own loader."""
        return self.before.method == 1 and not LoaderSettings.of(self.before).client

    def series(self, metric: Metric) -> list[Series]:
        """Empty if a side lacks the figure."""
        if self.after.is_checkpoint and metric is not MEMORY:
            return self._checkpoint() if metric is RATE else []
        if metric is RATE:
            unit = " in tokens" * bool(self.by_tokens)
            return [replace(one, name=one.name + unit) for one in self._speed()]
        old, new = (
            [value for value in map(metric.of, side.rounds) if value is not None]
            for side in (self.before, self.after)
        )
        if not (old and new):
            return []
        name = metric.name
        if metric is MEMORY:
            # What the baseline's earlier tests left may be imports that this test now pays for.
            left = self.after.inherited_memory or 0
            shared = min(self.before.inherited_memory or 0, left)
            rounds = min(len(old), len(new))  # a leak grows with each round
            old = [value - shared for value in old[:rounds]]
            # The candidate's may be such imports too, so taking them off never shows a gain.
            new = [max(v - left, min(v - shared, was)) for v, was in zip(new, old, strict=False)]
            name += " less what earlier tests left" * (left > metric.floor)
        elif metric is START_UP:
            old, new = self._without_one_off(*_discounted(old, new))
        old, new = ([max(value, metric.floor) for value in side] for side in (old, new))
        return [Series(name, old, new, metric.better, metric.noise, self.paired)]

    def _checkpoint(self) -> list[Series]:
        """Each time as a speed, so that a tolerance means what it does for reading."""
        names = {SAVE: "the speed of the save", LOAD: "the speed of the load"}
        if any(BLOCKED.of(side) < SAVE.of(side) for side in (self.before, self.after)):
            names[BLOCKED] = "the speed with which the save returns"
        found = []
        for metric, name in names.items():
            times = (
                [max(metric.of(one), metric.floor) for one in side.rounds]
                for side in (self.before, self.after)
            )
            old, new = ([1 / t for t in one] for one in self._without_one_off(*_discounted(*times)))
            found.append(Series(name, old, new, paired=self.paired))
        return found

    def _speed(self) -> list[Series]:
        steady = self._steady_rates()
        found = [*steady, self._whole_epoch(has_steady=bool(steady))]
        old, new = self.before.warm_rates, self.after.warm_rates
        if old and new and self.after.samples / max(new) > _LEAST_WARM_SHARE * self.after.seconds:
            found.append(Series(WARM, old, new, paired=self.paired))
        if max(one.seconds for one in self.after.rounds) < _SHORTEST_EPOCH:
            return [replace(one, noise=_NOISE_OF_SHORT_EPOCHS) for one in found]
        return found

    def _steady_rates(self) -> list[Series]:
        if self.may_be_overstated:
            return []
        old, new, found = self.before.rounds, self.after.rounds, []
        if old[0].steady and new[0].steady and _starts_cold(old, new):
            was, now = ([side[0].samples_per_second] for side in (old, new))
            found.append(Series("the first, cold round", was, now))
            old, new = old[1:], new[1:]
        is_paired = self.paired and [r.steady for r in old] == [r.steady for r in new]
        rates = [[one.samples_per_second for one in side if one.steady] for side in (old, new)]
        if all(rates) and 2 * len(rates[0]) >= len(old) and 2 * len(rates[1]) >= len(new):
            found.append(Series("the steady rate", rates[0], rates[1], paired=is_paired))
        return found

    def _whole_epoch(self, has_steady: bool) -> Series:
        before, after = self.before, self.after

        def part(of: Callable[[Figures], float]) -> tuple[list[float], list[float]]:
            return _discounted([*map(of, before.rounds)], [*map(of, after.rounds)])

        starts = part(lambda one: one.time_to_first_batch)
        rests = part(lambda one: one.seconds - one.time_to_first_batch)
        # A dataset that has shrunk spreads the same start-up over fewer samples.
        least = before.samples if has_steady and before.complete and after.complete else 0
        old, new = (
            [
                max(start / max(one.samples, least, 1) + rest / max(one.samples, 1), 1e-12)
                for one, start, rest in zip(side.rounds, starts[n], rests[n], strict=True)
            ]
            for n, side in enumerate((before, after))
        )
        old, new = ([1 / cost for cost in side] for side in self._without_one_off(old, new))
        return Series("the whole epoch", old, new, Better.HIGHER, paired=self.paired)

    def _without_one_off(
        self, old: list[float], new: list[float]
    ) -> tuple[list[float], list[float]]:
        paid = [bool(side[1:]) and side[0] > _ONE_OFF * max(side[1:]) for side in (old, new)]
        if self.paired and len(old) == len(new):
            paid = [any(paid)] * 2
        return old[paid[0] :], new[paid[1] :]


def _discounted(old: list[float], new: list[float]) -> tuple[list[float], list[float]]:
    """A lone round is a first round: it is excused up to twice what the other side's first paid."""

    def discounted(own: list[float], other: list[float]) -> list[float]:
        if own[1:] or not other[1:]:
            return own
        usual = statistics.median(other[1:])
        return [own[0] - max(0.0, min(own[0] - usual, 2 * (other[0] - usual)))]

    return discounted(old, new), discounted(new, old)


def _starts_cold(*sides: Sequence[Figures]) -> bool:
    """Whether a cache that no counter shows speeds up the later rounds of every side with any."""
    gains = [
        min(one.samples_per_second for one in side[1:]) / side[0].samples_per_second
        for side in sides
        if side[1:]
    ]
    return min(gains, default=0) > _CACHED


def _without_last_wait(figures: Figures) -> float:
    return figures.seconds - (figures.wait_at_end or 0)


def _by_tokens(result: Result, each: float) -> Result:
    """As if every sample held `each` tokens, so that packing them better is no loss."""

    def restated(one: F) -> F:
        factor = (one.tokens or 0) / max(one.samples, 1) / each or 1
        rate = (one.tokens_per_second or 0) / each or one.samples_per_second
        samples: Any = one.samples * factor  # not rounded, since there may be few
        return replace(_recounted(one, factor), samples=samples, samples_per_second=rate)

    whole = restated(result)
    warm = [rate * whole.samples / result.samples for rate in result.warm_rates]
    return replace(whole, rounds=[*map(restated, result.rounds)], warm_rates=warm)


def _recount(before: Result, after: Result) -> float:
    """The candidate's samples for each of the baseline's, if either may be miscounted."""
    in_doubt = any(one.fewest_samples != one.most_samples for one in (before, after))
    if not in_doubt and before.method == after.method:
        return 1
    if Workload.of(after).seconds and not (before.complete and after.complete):
        old, new = (LoaderSettings.of(one) for one in (before, after))
        if new.client or not (old.batch_size and new.batch_size):
            return 1
        return new.batch_size / old.batch_size  # the totals depend on the speed
    return max(after.samples, 1) / max(before.samples, 1)


def _recounted(figures: F, factor: float) -> F:
    requests = figures.requests_per_sample
    return replace(
        figures,
        samples=round(figures.samples * factor),
        samples_per_second=figures.samples_per_second * factor,
        requests_per_sample=requests and requests / factor,
    )
