"""The window that allows for a loader's queue of ready batches."""

from __future__ import annotations

from typing import NamedTuple

from .prefetch import Prefetch
from .span import Window, between
from .timeline import Timeline

TOLERANCE = 0.03
_MIN_BATCHES = 4
_NO_WAIT = 0.0002
_HAND_OVER = 0.005
"""Even a batch that is ready can take this long to come from a worker."""


class Estimate(NamedTuple):
    window: Window | None
    batches_needed: float = 0
    """Above 0 if the window may have lived on batches that were ready before it."""


def past_the_queue(line: Timeline, prefetch: Prefetch) -> Estimate:
    period, depth, waits = prefetch.workers or 1, prefetch.depth, line.waits()
    last = last_full_row(line, period) if line.stride == 1 else len(waits) - 1
    shortest = max(2 * period, _MIN_BATCHES)
    fewest = max(period + shortest, (depth or 0) + 2 * period) + 1

    def opening_at(first: int) -> Window | None:
        length = (last - first) // period * period
        return between(line, first, first + length) if length >= shortest else None

    window = opening_at(period)
    if window is None or depth == 0:
        return Estimate(window, 0 if window else fewest)

    batches = window.samples / max(line.delivered[0], 1)
    notable = max(window.waited / 2, 0.02 * window.seconds) / max(batches, 1)
    rows = _starved_rows(line, prefetch, waits[: last + 1], period, notable)
    if rows and rows[0] == period and (depth or len(rows) > 1):
        return Estimate(window)
    starved = opening_at(rows[0]) if rows else None
    if starved and starved.waited > TOLERANCE * starved.seconds and (depth or len(rows) >= 3):
        most_from_stock = 1 if depth is None else depth / batches + TOLERANCE
        if starved.rate >= window.rate * (1 - most_from_stock):
            return Estimate(min(window, starved, key=lambda candidate: candidate.rate))

    if prefetch.has_backlog and depth:
        drained = _share_from_stock(line, depth, period, last)
        if drained is None or drained <= TOLERANCE:
            return Estimate(window, fewest if drained is None else 0)
        return Estimate(window, max(fewest, 2 * line.batches, depth / drained + depth + shortest))
    if depth is not None:
        return Estimate(window, 0 if depth / batches <= TOLERANCE else depth / TOLERANCE)
    is_running_out = len(rows) >= 2 and _ends_starved(rows, waits, window)
    return Estimate(window, 2 * line.batches * is_running_out)


def bridged_seconds(line: Timeline, prefetch: Prefetch, window: Window) -> float:
    """The pause of the workers that the loop would not notice, if they had filled their queue."""
    depth, row = prefetch.depth or 0, len(line.arrived) - 2 - (prefetch.depth or 0)
    if not prefetch.has_backlog or row < prefetch.workers:
        return 0.0
    ready = depth - max(line.backlog[row - prefetch.workers : row + 1])
    step = (window.seconds - window.waited) / window.samples * line.delivered[0]
    return max(0.0, ready * step)


def _share_from_stock(line: Timeline, depth: int, period: int, last: int) -> float | None:
    """The share of batches that workers did not replace, judging by their backlog."""
    last_request = last - depth  # later rows ask for nothing more
    span = (last_request - period) // period * period or period
    row = period + span
    if span < 0 or row > last_request + 1:
        return None
    backlog = line.backlog[row] + (row + depth >= len(line.arrived))
    growth = backlog - line.backlog[period]
    if backlog <= period:  # each batch is ready within a wave, and a growth of one is jitter
        return growth / span if growth > 1 else 0.0
    # The backlog does not show how much of each worker's current batch was done.
    return (growth + period) / span


def _starved_rows(
    line: Timeline, prefetch: Prefetch, waits: list[float], period: int, notable: float
) -> list[int]:
    """Rows whose wait proves that the stock of prefetched batches had run out."""
    rows = [row for row in range(period, len(waits)) if waits[row] >= max(notable, _NO_WAIT)]
    long = {row for row in rows if waits[row] >= _HAND_OVER}
    if not prefetch.has_backlog or not prefetch.depth:
        return sorted(long) if prefetch.workers else rows
    depth, end = prefetch.depth, len(line.arrived) - 1
    return [
        row
        for row in rows
        if min(depth, end - row) - line.backlog[row] < (period if row in long else 1)
        # One worker that is late in every wave holds the loop up, whatever the others have ready.
        or {row, row + period, row + 2 * period} <= long
    ]


def _ends_starved(rows: list[int], waits: list[float], window: Window) -> bool:
    """Whether the last few batches, and only they, were waited for."""
    unbroken = rows == list(range(rows[0], rows[-1] + 1)) and rows[-1] >= len(waits) - 2
    return unbroken and window.waited > TOLERANCE * window.seconds


def last_full_row(line: Timeline, period: int) -> int:
    """Each worker may end with a short batch."""
    last = len(line.arrived) - 1
    for _ in range(period):
        if last and line.delivered[last] - line.stepped[last] < line.delivered[0]:
            last -= 1
    return last
