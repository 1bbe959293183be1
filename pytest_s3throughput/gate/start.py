"""Compares the time that two revisions of a script take from their launch to their first batch.

Each launch gives one value and costs a whole set-up, so a script is launched again only to confirm
a loss.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from ..results.metrics import Better
from .facts import Ruling, Span
from .policy import FEWEST_ROUNDS
from .statistics import FALSE_ALARMS, between_pairs, decide, with_noise

START = "start_seconds"
"""The name of this time among a comparison's figures."""
MOST_LAUNCHES = 5
"""With the first, these take a few minutes for a script that needs half a minute to set up."""
_LEAST_GROWTH = 1.0
"""Seconds. Importing torch varies by a good part of this, and no training run would notice it."""
_NOISE = 0.15
"""Two launches of one script differ by about this share on a shared machine."""


def ruling(before: Sequence[float], after: Sequence[float], tolerance: float) -> Ruling | None:
    """Rule on the launches that both sides have had, or return None if they show no loss."""
    pairs = list(zip(before, after, strict=False))
    if not pairs:
        return None
    old, new = zip(*pairs, strict=True)
    tolerance = max(tolerance, round(_LEAST_GROWTH / statistics.median(old), 2))
    if len(pairs) < FEWEST_ROUNDS:  # These say next to nothing about their own spread.
        estimate = with_noise([math.log(now / was) for was, now in pairs], _NOISE)
    else:
        estimate = between_pairs(old, new)
    decision = decide(estimate, tolerance, FALSE_ALARMS / MOST_LAUNCHES, Better.LOWER, _NOISE)
    return Ruling(Span.START, decision, rounds=len(pairs)) if decision.is_suspect else None


def needs_launch(before: Sequence[float], after: Sequence[float], tolerance: float) -> bool:
    """Return whether another launch of each side could still change the verdict."""
    found = ruling(before, after, tolerance)
    if not found or found.rounds >= MOST_LAUNCHES:
        return False
    return found.rounds == 1 or not (found.decision.has_regressed and found.decision.is_settled)
