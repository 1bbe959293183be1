"""Finds an epoch's steady rate, or else gives its whole rate. docs/measurement.md has the reasons.

A window leaves time out, and work that was done in that time would be free. So every second
outside the window must be accounted for: it is either shown to be no such work, or charged.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from dataclasses import replace
from typing import NamedTuple

from ..results.labels import Code
from ..results.result import Finding
from ..results.units import format_seconds
from .read_ahead import Prefetch, Service
from .timeline import Timeline, Window, between, too_short, whole_run

# The window that allows for a loader's queue of ready batches.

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


# An epoch's waits, wave by wave: those that recur, and those that came once.

_SHORTEST_STALL = 0.4
"""The tail of S3's latency stays below this."""
_STALL_SHARE = 0.05
_MANY_WAVES = 40
"""From here on, one wave more or less is within the tolerance."""


class Waves:
    """W workers deliver W batches at a time. Wave 0 ends with the last worker's first batch."""

    def __init__(self, line: Timeline, workers: int) -> None:
        self._line, self._period = line, max(workers, 1)
        self._row_waits = line.waits()
        rows = range(0, len(self._row_waits), self._period)
        self.waits = [sum(self._row_waits[row : row + self._period]) for row in rows]
        self.waits[0] += line.waited[0]
        later = self.waits[1:] or [0.0]
        self.usual_wait, self.longest = statistics.median(later), max(later)
        ends = line.arrived[self._period - 1 :: self._period]
        self.duration = statistics.median([b - a for a, b in itertools.pairwise(ends)] or [0.0])
        middle = (self.usual_wait + self.longest) / 2
        self.long = [wave for wave, wait in enumerate(self.waits) if wave and wait > middle]

    @property
    def burst(self) -> float:
        """How far the longest wait after start-up exceeds the usual one."""
        return self.longest - self.usual_wait

    def unpaid(self, window: Window) -> float:
        """The seconds of long waits that a late window lacks, if it spans no whole cycles."""
        first, last = (
            bisect.bisect_left(self._line.arrived, when) // self._period
            for when in (window.start, window.stop)
        )
        inside = [wave for wave in self.long if first < wave <= last]
        if first < 2 or not inside:
            return 0.0
        cycle = max(after - before for before, after in itertools.pairwise([first, *inside, last]))
        missing = max(0.0, (last - first) / cycle - len(inside))
        return (self.waits[inside[-1]] - self.usual_wait) * missing

    def whole_cycles(self) -> Window | None:
        """From the first long wait to the last, if they come like clockwork from end to end."""
        gaps = [after - before for before, after in itertools.pairwise(self.long)]
        if len(gaps) < 2 or self.burst < self.duration * max(0.5, len(self.waits) / 100):
            return None
        gap, tail = max(gaps), len(self.waits) - self.long[-1]
        slack = int(sum(gaps) >= _MANY_WAVES)
        if min(gaps) < gap - slack or max(self.long[0], tail) > gap + slack:
            return None
        waits = [self.waits[wave] for wave in self.long]
        half = len(waits) // 2
        drift = abs(statistics.fmean(waits[:half]) - statistics.fmean(waits[-half:]))
        if drift > TOLERANCE * (statistics.fmean(waits) + gap * self.duration):
            return None  # the waits were for different amounts of data, or had not settled
        first, last = ((wave + 1) * self._period - 1 for wave in (self.long[0], self.long[-1]))
        return between(self._line, first, last) if last < len(self._row_waits) else None

    def cycle_error(self) -> float:
        """The standard error of a cycle's length, as a share of it."""
        ends = [self._line.arrived[(wave + 1) * self._period - 1] for wave in self.long]
        pairs = zip(itertools.pairwise(ends), itertools.pairwise(self.long), strict=True)
        paces = [(stop - start) / (last - first) for (start, stop), (first, last) in pairs]
        return statistics.stdev(paces) / statistics.fmean(paces) / math.sqrt(len(paces))

    def stall(self) -> Finding | None:
        """A long wait that came once or twice, anywhere after the first batch."""
        line, waits = self._line, list(self.waits)
        waits[0] = max(0.0, waits[0] - 2 * line.waited[0])  # workers start one after another
        waits.append(line.wait_at_end / 2 if self._period > 1 else line.wait_at_end)
        order = sorted(range(len(waits)), key=waits.__getitem__, reverse=True)
        longest, second, third = [*(waits[wave] for wave in order[:3]), 0.0][:3]
        least = max(_SHORTEST_STALL, _STALL_SHARE * (line.ended - line.started), self.duration)
        if longest - second >= max(least, second):
            return self._finding(*self._wait_in(order[0]))
        # Two that are like the first batch's wait are the loader's rhythm, such as its shards.
        if second - third >= max(least, third) and second > 2 * line.waited[0]:
            (seconds, where), (later, where_later) = map(self._wait_in, sorted(order[:2]))
            return self._finding(seconds, f"{where}, and {format_seconds(later)} {where_later}")
        return None

    def _wait_in(self, wave: int) -> tuple[float, str]:
        line = self._line
        if wave == len(self.waits):
            return line.wait_at_end, "after its last batch, for the loader to end"
        rows = range(wave * self._period, min((wave + 1) * self._period, len(self._row_waits)))
        row = max(rows, key=self._row_waits.__getitem__)
        return self._row_waits[row], f"for batch {row * line.stride + 1:,} of {line.batches:,}"

    def slow_start(self, core_wait: float) -> Finding | None:
        """A start-up that takes most of the epoch, and would take a second on free cores."""
        line, seconds = self._line, self.waits[0] - max(self.duration, self.longest)
        if seconds * (1 - core_wait) < 1 or seconds < (line.ended - line.started) / 2:
            return None
        return self._finding(self.waits[0], "for its first batches")

    def _finding(self, seconds: float, where: str) -> Finding:
        epoch = format_seconds(self._line.ended - self._line.started)
        message = f"the loop waited {format_seconds(seconds)} of a {epoch} epoch {where}"
        fix = "find what the loader does during the long wait, and shorten it or do it earlier"
        return Finding.of(Code.STALL, message, fix)


_MOST_OVER, _MOST_UNDER = 1.02, 0.955
"""A steady rate lies within these multiples of every rate that the evidence allows."""
_HICCUP = 0.2
"""A busy machine makes any loader pause for this many seconds."""
_TURN = 0.05
"""A loop that never has a core may see a batch this late, and so open its window late."""
_EVIDENCE = 0.25
"""The share of the bytes that the store must have served within the window, to vouch for it."""


class OwnWork(NamedTuple):
    """What a loader that times itself knows."""

    rate: float
    """That of its workers, first reads included, had they never been held up."""
    first_batch: float
    """The seconds of work that went into its first batch."""


def find_window(
    line: Timeline,
    prefetch: Prefetch,
    served: Service | None = None,
    own: OwnWork | None = None,
    core_wait: float = 0.0,
) -> Window:
    """`core_wait` is the share of the time for which the pipeline had no core."""
    if line.stride > 1:  # so long a run that no wave or queue matters
        prefetch = Prefetch(depth=0, is_bounded=prefetch.is_bounded, set_up=prefetch.set_up)
    waves = Waves(line, prefetch.workers)
    if stall := waves.stall():
        return replace(whole_run(line), findings=(stall,))
    window = _steady_window(line, prefetch, waves, served, own)
    shortest = _TURN * core_wait / TOLERANCE
    if window.steady and prefetch.workers and window.seconds < shortest:
        window = too_short(line, line.batches * max(2, shortest / max(window.seconds, 1e-3)))
    return replace(window, findings=(found,)) if (found := waves.slow_start(core_wait)) else window


def _steady_window(
    line: Timeline, prefetch: Prefetch, waves: Waves, served: Service | None, own: OwnWork | None
) -> Window:
    window, batches_needed = past_the_queue(line, prefetch)
    if window is None or not window.samples:
        return too_short(line, batches_needed)
    epoch, idle = line.ended - line.started, _idle_seconds(line, prefetch, served)
    outside = epoch - line.samples / window.rate
    is_bounded = _is_bounded(line, prefetch, window, served)
    is_lumpy = waves.burst > TOLERANCE * window.seconds
    # A map-style dataset may fetch a shard for one index, and serve the next ones from it.
    has_bursts = waves.burst > (max(_HICCUP, 2 * waves.duration) if is_bounded else 0)
    spared = 0.0  # by which the window may be too long, as it may be too short by `charged`
    if has_bursts and not own and (cycles := waves.whole_cycles()):
        # The start is one more of the long waits. A few cycles may also have been lucky.
        window, error = cycles, waves.cycle_error()
        unexplained = 0.0 if is_bounded else waves.waits[0] - idle - waves.longest
        charged = max(0.0, unexplained) + 3 * error * line.samples / window.rate
        spared = error * window.seconds
    elif batches_needed:
        charged = outside - idle
    elif own:
        hidden = max(waves.usual_wait, bridged_seconds(line, prefetch, window))
        charged = min(outside, own.first_batch - hidden)
    elif is_bounded:
        charged = min(outside, waves.burst) * has_bursts
    else:
        charged = outside - _explained(line, prefetch, window, served, is_lumpy)
        if is_lumpy:
            charged = max(charged, waves.unpaid(window) * line.samples / window.samples)
        spared = max(idle - outside, waves.burst * (waves.burst > waves.duration / 2), 0.0)

    lowest = line.samples / (line.samples / window.rate + max(charged, 0.0))
    window = window.slowed_to(own.rate) if own else window
    if _MOST_OVER * lowest >= _MOST_UNDER * window.samples / max(window.seconds - spared, 1e-9):
        return window.slowed_to(_MOST_OVER * lowest)
    longer = (max(charged, 0.0) + spared) / epoch / (_MOST_OVER / _MOST_UNDER - 1)
    short = too_short(line, batches_needed or line.batches * max(2, longer))
    return short if is_lumpy else short.slowed_to(window.rate)


def _is_bounded(line: Timeline, prefetch: Prefetch, window: Window, served: Service | None) -> bool:
    """Whether the loader's known depth is believed: not if the store was further ahead."""
    if not prefetch.is_bounded or not served:
        return prefetch.is_bounded
    in_flight = ((prefetch.depth or 0) + 1) * line.delivered[0]
    due = line.samples_by(window.start) + in_flight
    return served.share_sent_by(window.start) <= 1.1 * due / line.samples + TOLERANCE


def _idle_seconds(line: Timeline, prefetch: Prefetch, served: Service | None) -> float:
    """At the start, before anything but an index or the like was asked of the store."""
    asked = served.time_asked_for(0.005) - line.started if served else 0.0
    return min(line.waited[0], max(prefetch.set_up, asked))


def _explained(
    line: Timeline, prefetch: Prefetch, window: Window, served: Service | None, is_lumpy: bool
) -> float:
    """The seconds outside the window that are shown to be no work for it."""
    idle = _idle_seconds(line, prefetch, served)
    explained = idle + min(line.waited[0] - idle, bridged_seconds(line, prefetch, window))
    steps = window.start - line.started - line.waited_by(window.start)
    usual = line.samples_by(window.start) * (window.seconds - window.waited) / window.samples
    slow_steps = max(0.0, steps - usual)
    # Jitter moves the lead by a wave. After a slow first step, that could also be stock.
    jitter = (prefetch.workers or 1) * line.delivered[0] * (slow_steps < TOLERANCE * window.seconds)
    if not served or not _keeps_pace(line, window, served, jitter):
        return explained
    asked_before = served.share_asked_by(window.start)
    if asked_before <= 1 - _EVIDENCE:  # what an object costs to open is in the window too
        if not is_lumpy:
            return line.ended - line.started
    elif asked_before > served.share_asked_by(line.arrived[0]):
        return explained
    return explained + slow_steps + line.wait_at_end


def _keeps_pace(line: Timeline, window: Window, served: Service, jitter: float) -> bool:
    """Whether, until its last byte, the store kept its lead and the loop the window's rate."""
    stop = min(window.stop, served.time_of_last_byte())
    leads = [
        served.share_sent_by(when) * line.samples - delivered
        for when, delivered in zip(line.arrived, line.delivered, strict=True)
        if window.start <= when <= stop
    ]
    half, due = len(leads) // 2, window.rate * (stop - window.start)
    if half < 2 or served.share_sent_by(window.start) > 1 - _EVIDENCE:
        return False
    lost_lead = max(leads[:half]) - max(leads[half:])
    lag = due - (len(leads) + 1) * line.delivered[0]
    return max(2 * lost_lead, leads[0] - leads[-1], lag) <= TOLERANCE / 2 * due + jitter
