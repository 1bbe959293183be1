"""Compares what comes before a loop: a script's launch, or a test function's set-up.

Each launch or call gives one value and costs a whole set-up, so it is repeated only to confirm a
loss. A test's first call also pays for imports and downloads, so only its second call can do that.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from ..results.labels import Verdict
from ..results.metrics import Better, Figures
from ..results.result import Comparison, Result
from . import wording
from .facts import SETUP, BeforeAndAfter, Ruling, SlowerSetup, Span, Speed
from .policy import FEWEST_ROUNDS
from .slices import is_quiet
from .statistics import (
    COLD_TOLERANCE,
    FALSE_ALARMS,
    as_last_word,
    between_pairs,
    decide,
    with_noise,
)

MOST_LAUNCHES = 5
"""With the first, these take a few minutes for a script that needs half a minute to set up."""
_LEAST_GROWTH = 1.0
"""Seconds. Importing torch varies by a good part of this, and no training run would notice it."""
_NOISE = 0.15
"""Two launches of one script differ by about this share on a shared machine."""
_SHORTEST = 0.001
"""Seconds. A set-up may take no time at all, and a ratio needs some."""
_LEAST_REQUESTS = 10
"""A few more requests, as for a manifest, do not grow with the dataset."""
_LEAST_SHARE_OF_REQUESTS = 0.05
"""The requests of the loop itself may grow by as much."""
_SLACK_OF_TOTALS = 1.25
"""Requests that end between the set-up and the loop are counted in neither."""
_HAND_OVER = 0.05
"""A loop that takes less than this share of its set-up's time has only taken finished batches."""


# A script's launches, each of which also has the only cold read of its process.


def losses(before: Result, after: Result, tolerance: float, has_cache: bool) -> list[Ruling]:
    """Rule on the launches that both sides have had, and return the rulings that show a loss.

    Unless the loader `has_cache`, its slices were cold too, and are the better evidence.
    """
    if not (before.starts and after.starts):
        return []
    found = [_slower_start(before.starts, after.starts, tolerance)]
    if has_cache:
        rates = before.cold_rates, after.cold_rates
        found.append(_loss(Speed.COLD_ROUND, *rates, max(tolerance, COLD_TOLERANCE), Better.HIGHER))
    return [ruling for ruling in found if ruling]


def _slower_start(
    before: Sequence[float], after: Sequence[float], tolerance: float
) -> Ruling | None:
    tolerance = max(tolerance, round(_LEAST_GROWTH / statistics.median(before), 2))
    return _loss(Span.START, before, after, tolerance, Better.LOWER)


def _loss(
    subject: Span | Speed,
    before: Sequence[float],
    after: Sequence[float],
    tolerance: float,
    better: Better,
) -> Ruling | None:
    launches = min(len(before), len(after))
    if launches < FEWEST_ROUNDS:  # These say next to nothing about their own spread.
        changes = [math.log(new / old) for old, new in zip(before, after, strict=False)]
        estimate = with_noise(changes, _NOISE)
    else:
        estimate = between_pairs(before[:launches], after[:launches])
    decision = decide(estimate, tolerance, FALSE_ALARMS / MOST_LAUNCHES, better, _NOISE)
    if not decision.is_suspect:
        return None
    return Ruling(
        subject, as_last_word(decision, better), rounds=launches, value=statistics.median(after)
    )


def needs_launch(before: Result, after: Result, tolerance: float, has_cache: bool) -> bool:
    """Return whether another launch of each side could still change the verdict."""
    found = losses(before, after, tolerance, has_cache)
    if not found or found[0].rounds >= MOST_LAUNCHES:
        return False
    is_proven = any(loss.decision.has_regressed and loss.decision.is_settled for loss in found)
    fewest = 2 if is_quiet(*before.rounds, *after.rounds) else FEWEST_ROUNDS
    return found[0].rounds < fewest or not is_proven


# The work that a test function does before its loop, such as building the dataset.


def setup_growth(
    before: Figures, after: Figures, tolerance: float, is_timed: bool
) -> SlowerSetup | None:
    """Return how the set-up of a round grew, if notably. Work that left the loop is no growth."""
    if before.setup_seconds is None or after.setup_seconds is None:
        return None
    saved = max(0.0, before.seconds - after.seconds)
    old = max(before.setup_seconds, _SHORTEST)
    new = max(after.setup_seconds - saved, _SHORTEST)
    is_slower = is_timed and _slower_start([old], [new], max(tolerance, COLD_TOLERANCE))
    if not (is_slower or _has_more_requests(before, after)):
        return None
    return SlowerSetup(
        BeforeAndAfter(before.setup_seconds, after.setup_seconds),
        BeforeAndAfter(before.setup_requests, after.setup_requests),
    )


def _has_more_requests(before: Figures, after: Figures) -> bool:
    if before.setup_requests is None or after.setup_requests is None:
        return False
    old, new = (sum((side.requests or {}).values()) for side in (before, after))
    added = after.setup_requests - before.setup_requests - max(0, old - new)
    return added > max(_LEAST_REQUESTS, _LEAST_SHARE_OF_REQUESTS * (old + before.setup_requests))


def was_done_early(figures: Figures) -> bool:
    """Return whether a loader that was charged for its head start had no work left for its loop.

    Its figures are then those of the set-up, however early in it the loader had finished.
    """
    seconds = figures.setup_seconds or 0.0
    has_only_handed_over = figures.seconds - seconds < _HAND_OVER * seconds
    has_fetched_early = figures.bytes_fetched == 0 and bool(figures.setup_requests)
    return _is_charged(figures) and (has_fetched_early or has_only_handed_over)


def explains_counts(before: Figures, after: Figures) -> bool:
    """Return whether the loops' counts differ only by what each loader had fetched beforehand."""
    sides = (before, after)
    if not any(_is_charged(side) and side.setup_requests for side in sides):
        return False
    old, new = (
        (sum((side.requests or {}).values()) + (side.setup_requests or 0)) / max(side.samples, 1)
        for side in sides
    )
    return new <= old * _SLACK_OF_TOTALS


def _is_charged(figures: Figures) -> bool:
    """Return whether the set-up's time counts in the epoch, as that of a head start does."""
    return not figures.steady and 0 < (figures.setup_seconds or 0) <= figures.time_to_first_batch


def with_setup_growth(comparison: Comparison, grown: SlowerSetup, is_confirmed: bool) -> Comparison:
    """Return the verdict of a test whose set-up has grown, given the one on its loop."""
    return replace(
        comparison,
        verdict=Verdict.REGRESSED if is_confirmed else Verdict.INCONCLUSIVE,
        message=f"{wording.slower_setup(grown)}; in the loop, {comparison.message}",
        suspect=True,
        decided_by=SETUP,
        values=[seconds or 0.0 for seconds in grown.seconds],
        rate_unit=None,
        notes=[*wording.requests_of_setup(grown), *comparison.notes],
    )
