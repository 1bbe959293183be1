"""A verdict from short rounds, for a loader that cannot be paused and so cannot be sliced.

A glimpse is a round that ends a few seconds after its first batch. It has no pause, so no work is
free. It sees only the start of an epoch, so one pair of whole rounds must show the same change.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..results.labels import CacheState
from ..results.metrics import RATE, Figures
from .facts import Ruling, Speed
from .sides import CACHED, Sides, rate_after_start
from .slices import is_quiet, whole_ratios
from .statistics import FALSE_ALARMS, decide, from_spread, is_plain, plain_loss, with_noise

_LOOKS = (3, 5, 8)
"""A verdict is sought after this many pairs, the whole one included."""
_MOST_WHOLE_ROUNDS = 2
"""A verdict from whole rounds needs this many more, so glimpses must take less time than those."""
_AGREEMENT = 0.5
"""The whole pair's change must lie within this share of the tolerance of the glimpses' change."""


class Glimpse(NamedTuple):
    """Both sides' figures over one short round, start-up included."""

    base: Figures
    candidate: Figures


class GlimpsedTrial:
    """The glimpses of both sides, beside their results, which have at most one whole round."""

    def __init__(self, sides: Sides, glimpses: Sequence[Glimpse], tolerance: float) -> None:
        self._sides = sides
        self._tolerance = tolerance
        if sides.added_buffer:
            glimpses = ()
        results = (sides.before, sides.after)
        has_one_round = all(
            len(result.rounds) == 1 and not result.warm_rounds for result in results
        )
        are_cached = [_has_cache(*of_side) for of_side in zip(*glimpses, strict=True)]
        self._glimpses = glimpses if has_one_round and not any(are_cached) else ()
        # If only one side has warmed up, its first read may just have come from a cold disk.
        self._cold = glimpses[0] if glimpses and all(are_cached) else None
        self._has_whole = not any(result.is_cut_short for result in results)

    def ruling(self) -> Ruling | None:
        """Return the ruling on the rate, once that is settled."""
        if not self._glimpses:
            return None
        ratios = self._all_ratios()
        decision = plain_loss(ratios[-2:], self._tolerance) if self._is_loss_plain() else None
        if not decision and len(ratios) in _LOOKS and self._whole_agrees():
            changes = [math.log(ratio) for ratio in ratios]
            estimate = from_spread(statistics.fmean(changes), changes)
            decision = decide(estimate, self._tolerance, FALSE_ALARMS / len(_LOOKS))
        if not (decision and decision.is_settled):
            return None
        subject = Speed.WHOLE_EPOCH if self._has_whole else Speed.STEADY
        return Ruling(subject, decision, int(self._has_whole), glimpses=len(self._glimpses))

    def cold_loss(self) -> Ruling | None:
        """Rule on the first pair, if that filled a cache and plainly lost time over it.

        No later round is cold, so this stands whatever those show.
        """
        if not (self._cold and is_quiet(*self._cold)):
            return None
        ratio = self._ratio(self._cold, rate_after_start)
        if not is_plain(ratio, self._tolerance):
            return None
        decision = decide(with_noise([math.log(ratio)], RATE.noise), self._tolerance, FALSE_ALARMS)
        cold_rate = rate_after_start(self._cold.candidate)
        return Ruling(Speed.COLD_ROUND, decision, rounds=1, value=cold_rate)

    def wants_another(self) -> bool:
        """Return whether another pair of glimpses may spare whole rounds."""
        if not self._glimpses or self.ruling():
            return False
        ratios = self._all_ratios()
        if not self._has_whole:  # A second plain loss would spare even the first whole round.
            return len(ratios) == 1 and self._is_loss_plain()
        look = next((look for look in _LOOKS if look > len(ratios)), None)
        if look is None or (len(ratios) in _LOOKS and not self._whole_agrees()):
            return False
        # The first glimpse and the whole round have been paid for.
        seconds = (look - 2) * self._glimpses[-1].candidate.seconds
        return seconds < _MOST_WHOLE_ROUNDS * self._sides.after.seconds

    def _ratio(self, glimpse: Glimpse, rate: Callable[[Figures], float]) -> float:
        return rate(glimpse.candidate) / (self._sides.scale * rate(glimpse.base))

    def _ratios(self, rate: Callable[[Figures], float]) -> list[float]:
        return [self._ratio(glimpse, rate) for glimpse in self._glimpses]

    def _all_ratios(self) -> list[float]:
        """Return the candidate's rate over the base's, for each pair of rounds of either length."""
        of_whole_rounds = whole_ratios(self._sides) if self._has_whole else []
        return [*self._ratios(_overall_rate), *of_whole_rounds]

    def _is_loss_plain(self) -> bool:
        """Judge by the last two pairs, since one-off costs dilute the loss in the first."""
        ratios = self._all_ratios()[-2:]
        if not self._has_whole:  # A glimpse makes too much of a slower start.
            ratios += self._ratios(rate_after_start)
        glimpsed = (figures for glimpse in self._glimpses for figures in glimpse)
        rounds = (*self._sides.before.rounds, *self._sides.after.rounds, *glimpsed)
        return is_plain(max(ratios), self._tolerance) and is_quiet(*rounds)

    def _whole_agrees(self) -> bool:
        """Return whether every rate of the whole pair has changed as the glimpses' has."""
        if not self._has_whole:
            return False
        expected = statistics.geometric_mean(self._ratios(_overall_rate))
        least = 1 - self._tolerance
        for series in self._sides.series(RATE):
            ratio = series.after[0] / series.before[0]
            is_near = abs(math.log(ratio / expected)) <= _AGREEMENT * self._tolerance
            if not is_near or (ratio < least) != (expected < least):
                return False
        return True


def _has_cache(first: Figures, *later: Figures) -> bool:
    """Return whether one side's later glimpses read what an earlier round had kept."""
    for figures in later:
        has_warmed = figures.cache == CacheState.WARM != first.cache
        if has_warmed or rate_after_start(figures) > CACHED * rate_after_start(first):
            return True
    return False


def _overall_rate(figures: Figures) -> float:
    return max(figures.samples, 1) / figures.seconds
