"""When each batch arrived, in bounded memory."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..results.result import Finding

MAX_ROWS = 1 << 15
_BINS_PER_E = 50
"""Waits are counted in bins 2% wide."""


class Timeline:
    """Columns hold running totals at a batch's arrival. Long runs keep every `stride`-th row."""

    def __init__(self, started: float) -> None:
        self.started = self.ended = started
        self.arrived = array("d")
        self.waited = array("d")
        self.delivered = array("d")
        self.stepped = array("d")
        """Samples before this batch."""
        self.busy = array("d")
        self.backlog = array("d")
        self.stride = 1
        self.batches = self.samples = 0
        self.total_wait = self.total_busy = self.longest_wait = self.wait_at_end = 0.0
        self._wait_bins: defaultdict[int, int] = defaultdict(int)
        self._first_rows: tuple[Sequence[float], Sequence[float]] | None = None

    def add(
        self, asked: float, arrived: float, samples: int, busy: float = 0.0, backlog: int = 0
    ) -> None:
        wait = arrived - asked
        self.total_wait += wait
        if self.batches:  # the first wait is the time to the first batch
            self._wait_bins[round(math.log(wait + 1e-9) * _BINS_PER_E)] += 1
            if wait > self.longest_wait:
                self.longest_wait = wait
        if self.batches % self.stride == 0:
            if len(self.arrived) == MAX_ROWS:
                self._thin()
            self.arrived.append(arrived)
            self.waited.append(self.total_wait)
            self.stepped.append(self.samples)
            self.delivered.append(self.samples + samples)
            self.busy.append(busy)
            self.backlog.append(backlog)
        self.batches += 1
        self.samples += samples

    def end(self, now: float, busy: float = 0.0) -> None:
        self.ended, self.total_busy = now, busy

    def add_last_wait(self, seconds: float) -> None:
        """For the loader to say that it has no more."""
        self.wait_at_end = seconds
        self.total_wait += seconds
        self.ended += seconds

    def forget_busy(self) -> None:
        self.busy, self.total_busy = array("d", [0.0] * len(self.busy)), 0.0

    def waits(self) -> list[float]:
        """For each row, but 0 for the first."""
        return [0.0, *(after - before for before, after in itertools.pairwise(self.waited))]

    def first_rows(self) -> tuple[Sequence[float], Sequence[float]]:
        """Return `arrived` and `waited` for each batch, up to the first thinning."""
        return self._first_rows or (self.arrived, self.waited)

    def samples_by(self, when: float) -> float:
        """Those of the steps that had ended when the latest batch arrived."""
        return self.stepped[max(0, bisect.bisect_right(self.arrived, when) - 1)]

    def waited_by(self, when: float) -> float:
        return self.waited[max(0, bisect.bisect_right(self.arrived, when) - 1)]

    def __copy__(self) -> Timeline:
        """Whole even while another thread adds to it, and with its last batch in."""
        twin, rows = Timeline(self.started), min(len(self.arrived), len(self.backlog))
        for name, value in list(vars(self).items()):
            setattr(twin, name, value[:rows] if isinstance(value, array) else copy.copy(value))
        if {len(value) for value in vars(twin).values() if isinstance(value, array)} != {rows}:
            return copy.copy(self)  # it was thinned meanwhile
        twin.ended = max(twin.ended, *twin.arrived[-1:], twin.started)
        return twin

    def _thin(self) -> None:
        self._first_rows = self._first_rows or (self.arrived[:], self.waited[:])
        self.stride *= 2
        for column in vars(self).values():
            if isinstance(column, array):
                del column[1::2]

    def wait_at(self, share: float) -> float | None:
        remaining = share * (self.batches - 1)
        for level, count in sorted(self._wait_bins.items()):
            remaining -= count
            if remaining <= 0:
                return min(math.exp(level / _BINS_PER_E), self.longest_wait)
        return None


# A span of an epoch, and what was delivered in it.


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


def between(line: Timeline, first: int, last: int) -> Window:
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


def too_short(line: Timeline, batches: float) -> Window:
    """The whole run, and the samples with which `batches` batches would come."""
    needed = math.ceil(batches) * math.ceil(line.delivered[0])
    return replace(whole_run(line), samples_needed=max(needed, line.samples + 1))


# The time that ranks lose in their steps while they wait for a peer that has no batch yet.


class Steps(NamedTuple):
    """One rank's seconds for each batch of an epoch, or for the first ones of a very long epoch."""

    waits: Sequence[float]
    durations: Sequence[float]
    window: range
    """The batches that arrived in the window of the epoch's figures."""


def steps_of(line: Timeline, window: Window) -> Steps:
    arrived, waited = line.first_rows()
    waits = array("f")
    durations = array("f")
    for batch, arrival in enumerate(arrived):
        waits.append(waited[batch] - (waited[batch - 1] if batch else 0.0))
        if batch + 1 < len(arrived):
            next_wait = waited[batch + 1] - waited[batch]
            durations.append(arrived[batch + 1] - next_wait - arrival)
    if len(arrived) == line.batches:
        durations.append(max(0.0, line.ended - line.wait_at_end - arrived[-1]))
    first = bisect.bisect_right(arrived, window.start) if window.steady else 0
    return Steps(waits, durations, range(first, bisect.bisect_right(arrived, window.stop)))


def shares_lost_to_peers(ranks: Sequence[Steps], whole_epoch: bool) -> list[float]:
    """Return the share of its time for which each rank's steps waited for another's loader.

    A step cannot end before the rank with the longest wait has its batch. Ranks that do not meet
    in each step, as in validation or while they accumulate gradients, lose less. So no more is
    charged than the time by which a rank's steps outlasted the shortest of the same number.
    """
    longest_waits = [max(waits) for waits in zip(*(rank.waits for rank in ranks), strict=False)]
    shortest = [min(times) for times in zip(*(rank.durations for rank in ranks), strict=False)]
    shares = []
    for rank in ranks:
        behind = outlasted = seconds = 0.0
        for batch in range(len(shortest)):
            if whole_epoch or batch in rank.window:
                behind += longest_waits[batch] - rank.waits[batch]
                outlasted += rank.durations[batch] - shortest[batch]
                seconds += rank.waits[batch] + rank.durations[batch]
        shares.append(min(behind, outlasted) / seconds if seconds else 0.0)
    return shares
