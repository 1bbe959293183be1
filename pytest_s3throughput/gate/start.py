"""Compares what only a new launch of a script shows: its start, and its first, cold read.

Each launch gives one value of each and costs a whole set-up, so a script is launched again only to
confirm a loss.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from ..results.metrics import Better
from ..results.result import Result
from .facts import Ruling, Span, Speed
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


def losses(before: Result, after: Result, tolerance: float, has_cache: bool) -> list[Ruling]:
    """Rule on the launches that both sides have had, and return the rulings that show a loss.

    Unless the loader `has_cache`, its slices were cold too, and are the better evidence.
    """
    if not (before.starts and after.starts):
        return []
    found = [slower_start(before.starts, after.starts, tolerance)]
    if has_cache:
        rates = before.cold_rates, after.cold_rates
        found.append(_loss(Speed.COLD_ROUND, *rates, max(tolerance, COLD_TOLERANCE), Better.HIGHER))
    return [ruling for ruling in found if ruling]


def slower_start(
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
