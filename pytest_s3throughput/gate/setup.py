"""Compares what two revisions of a test do before their loop, such as building the dataset.

A call of the test function gives one value. The first call also pays for imports and downloads,
so only a second call can show that a growth is the code's.
"""

from __future__ import annotations

from dataclasses import replace

from ..results.labels import Verdict
from ..results.metrics import Figures
from ..results.result import Comparison
from . import start, wording
from .facts import SETUP, BeforeAndAfter, SlowerSetup
from .statistics import COLD_TOLERANCE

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


def growth(before: Figures, after: Figures, tolerance: float, is_timed: bool) -> SlowerSetup | None:
    """Return how the set-up of a round grew, if notably. Work that left the loop is no growth."""
    if before.setup_seconds is None or after.setup_seconds is None:
        return None
    saved = max(0.0, before.seconds - after.seconds)
    old = max(before.setup_seconds, _SHORTEST)
    new = max(after.setup_seconds - saved, _SHORTEST)
    is_slower = is_timed and start.slower_start([old], [new], max(tolerance, COLD_TOLERANCE))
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


def with_growth(comparison: Comparison, grown: SlowerSetup, is_confirmed: bool) -> Comparison:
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
