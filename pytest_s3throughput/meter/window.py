"""Finds the part of an epoch that shows its steady rate. docs/measurement.md gives the reasons."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from ..model.result import Finding
from .prefetch import Prefetch
from .timeline import Timeline

_MIN_BATCHES = 4
_TOLERANCE = 0.03
_NO_WAIT = 0.0002
_HAND_OVER = 0.005
"""Even a batch that is ready can take this long to come from a worker."""


@dataclass(frozen=True)
class Window:
    start: float
    stop: float
    seconds: float
    """Longer than from start to stop if some of the work was done before the start."""
    samples: float
    waited: float
    busy: float
    steady: bool = True
    samples_needed: int | None = None
    findings: tuple[Finding, ...] = ()

    @property
    def rate(self) -> float:
        return self.samples / max(self.seconds, 1e-9)

    def slowed_to(self, rate: float) -> Window:
        """The same window, had the consumer waited for a loader of this rate."""
        if rate >= self.rate:
            return self
        seconds = self.samples / rate
        return replace(self, seconds=seconds, waited=self.waited + seconds - self.seconds)


def find_window(line: Timeline, prefetch: Prefetch) -> Window:
    if line.stride > 1:  # so long a run that no wave or queue matters
        prefetch = Prefetch(depth=0)
    rows = range(len(line.arrived))
    waits = [0.0, *(line.waited[row] - line.waited[row - 1] for row in rows[1:])]
    period = prefetch.workers or _period_of(waits)
    last = _last_full_row(line, period) if line.stride == 1 else rows[-1]
    shortest = max(2 * period, _MIN_BATCHES)

    def opening_at(first: int) -> Window | None:
        length = (last - first) // period * period
        return _between(line, first, first + length) if length >= shortest else None

    def too_short(batches: float) -> Window:
        batches = max(batches, period + shortest + 1, (prefetch.depth or 0) + 2 * period + 1)
        needed = math.ceil(batches) * math.ceil(line.delivered[0])
        return replace(whole_run(line), samples_needed=max(needed, line.samples + 1))

    window = opening_at(period)
    if window is None:
        return too_short(0)
    if prefetch.depth == 0:
        return window

    batches = window.samples / max(line.delivered[0], 1)
    notable = max(window.waited / 2, 0.02 * window.seconds) / max(batches, 1)
    stalls = _stalls(line, prefetch, waits[: last + 1], period, notable)
    if stalls and stalls[0] == period and (prefetch.depth or len(stalls) > 1):
        return window
    starved = opening_at(stalls[0]) if stalls else None
    if starved and prefetch.depth is not None:
        explained = starved.rate >= window.rate * (1 - prefetch.depth / batches - _TOLERANCE)
        if starved.rate < window.rate and explained:
            return starved
    elif starved and len(stalls) >= 3:
        return min(window, starved, key=lambda candidate: candidate.rate)

    if prefetch.has_backlog and prefetch.depth:
        drained = _share_from_stock(line, prefetch.depth, period, last)
        if drained is None:
            return too_short(0)
        if drained <= _TOLERANCE:
            return window
        short = too_short(
            max(2 * line.batches, prefetch.depth / drained + prefetch.depth + shortest)
        )
        rate = max(window.rate * (1 - drained), short.rate)
        return replace(window.slowed_to(rate), steady=False, samples_needed=short.samples_needed)

    if prefetch.depth is not None:
        return (
            window
            if prefetch.depth / batches <= _TOLERANCE
            else too_short(prefetch.depth / _TOLERANCE)
        )
    # Nothing shows how much was prefetched, except how much time there was to do it.
    start_up = line.arrived[1] - line.started - (window.seconds / batches)
    long_enough = start_up * (10 if prefetch.in_background else 0.5)
    if window.seconds < long_enough or (len(stalls) >= 2 and _ends_starved(stalls, waits, window)):
        return too_short(line.batches * max(2, long_enough / max(window.seconds, 1e-3)))
    return window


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


def _stalls(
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
        if min(depth, end - row) - line.backlog[row] < period
        # One worker that is late in every wave holds the loop up, whatever the others have ready.
        or {row, row + period, row + 2 * period} <= long
    ]


def _ends_starved(stalls: list[int], waits: list[float], window: Window) -> bool:
    """Whether the last few batches, and only they, were waited for."""
    unbroken = stalls == list(range(stalls[0], stalls[-1] + 1)) and stalls[-1] >= len(waits) - 2
    return unbroken and window.waited > _TOLERANCE * window.seconds


def _between(line: Timeline, first: int, last: int) -> Window:
    start, stop = line.arrived[first], line.arrived[last]
    samples = min(
        line.delivered[last] - line.delivered[first], line.stepped[last] - line.stepped[first]
    )
    waited, busy = line.waited[last] - line.waited[first], line.busy[last] - line.busy[first]
    return Window(start, stop, stop - start, samples, waited, busy)


def whole_run(line: Timeline) -> Window:
    """Start-up included, so that the rate can only be too low."""
    seconds = line.ended - line.started
    return Window(
        line.started, line.ended, seconds, line.samples, line.total_wait, line.total_busy, False
    )


def _last_full_row(line: Timeline, period: int) -> int:
    """Each worker may end with a short batch."""
    last = len(line.arrived) - 1
    for _ in range(period):
        if last and line.delivered[last] - line.stepped[last] < line.delivered[0]:
            last -= 1
    return last


def _period_of(waits: list[float]) -> int:
    """The length of a burst, if the long waits come at regular intervals."""
    longest = max(waits)
    long_waits = [row for row, wait in enumerate(waits) if wait > longest / 2]
    gaps = {after - before for before, after in itertools.pairwise(long_waits)}
    if len(long_waits) < 3 or len(gaps) > 1 or long_waits[0] > max(gaps):
        return 1
    period = gaps.pop()
    return period if len(waits) > 3 * period and len(waits) - long_waits[-1] <= period else 1
