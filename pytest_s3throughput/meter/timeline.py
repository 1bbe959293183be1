"""When each batch of an epoch arrived, and what was delivered in a span of that time."""

from __future__ import annotations

import bisect
import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import floor, log2
from typing import NamedTuple

from ..results.result import Finding

MAX_ROWS = 1 << 15
"""This bounds a timeline at 1.5 MB. A longer epoch keeps every second row, and so on."""
_BINS_PER_E = 50
"""Waits are counted in bins that are 2% wide, so their percentiles take little memory."""
_BINS_PER_DOUBLING = _BINS_PER_E * math.log(2)
_COLUMNS = ("arrived", "waited", "stepped", "delivered", "busy", "backlog")


def gaps(values: Iterable[float]) -> list[float]:
    """Return the difference between each value and the one before it."""
    return [after - before for before, after in itertools.pairwise(values)]


class Timeline:
    """A table with a row for each batch, or for every `stride`-th batch of a long epoch."""

    def __init__(self, started: float) -> None:
        self.started = started
        self.ended = started
        self.arrived = array("d")
        self.waited = array("d")
        """The seconds of waiting, up to and including this batch's."""
        self.stepped = array("d")
        """The samples before this batch."""
        self.delivered = array("d")
        """The samples up to and including this batch."""
        self.busy = array("d")
        """The seconds for which the accelerator had computed."""
        self.backlog = array("d")
        """The batches that workers had been asked for and had not finished."""
        self.stride = 1
        self.batches = 0
        self.samples = 0
        self.total_wait = 0.0
        self.total_busy = 0.0
        self.longest_wait = 0.0
        self.wait_at_end = 0.0
        self._wait_bins: defaultdict[int, int] = defaultdict(int)
        self._first_rows: tuple[Sequence[float], Sequence[float]] | None = None

    def add(
        self, asked: float, arrived: float, samples: int, busy: float = 0.0, backlog: int = 0
    ) -> None:
        """Note a batch. This runs between a batch and its step, so it is written for speed."""
        wait = arrived - asked
        batches = self.batches
        self.total_wait += wait
        if batches:  # The first wait is the time to the first batch.
            self._wait_bins[floor(log2(wait + 1e-9) * _BINS_PER_DOUBLING + 0.5)] += 1
            if wait > self.longest_wait:
                self.longest_wait = wait
        if not batches % self.stride:
            if len(self.arrived) == MAX_ROWS:
                self._thin()
            self.arrived.append(arrived)
            self.waited.append(self.total_wait)
            self.stepped.append(self.samples)
            self.delivered.append(self.samples + samples)
            self.busy.append(busy)
            self.backlog.append(backlog)
        self.batches = batches + 1
        self.samples += samples

    def end(self, now: float, busy: float = 0.0) -> None:
        """Note the end of the latest step."""
        self.ended = now
        self.total_busy = busy

    def add_last_wait(self, seconds: float) -> None:
        """Add the time that the loader took to say that it has no more batches."""
        self.wait_at_end = seconds
        self.total_wait += seconds
        self.ended += seconds

    def forget_busy(self) -> None:
        self.busy = array("d", [0.0] * len(self.busy))
        self.total_busy = 0.0

    @property
    def seconds(self) -> float:
        return self.ended - self.started

    @property
    def batch_size(self) -> float:
        """The samples in the first batch."""
        return self.delivered[0]

    def waits(self) -> list[float]:
        """Return each row's wait, with 0 for the first."""
        return [0.0, *gaps(self.waited)]

    def first_rows(self) -> tuple[Sequence[float], Sequence[float]]:
        """Return `arrived` and `waited` for each batch, up to the first thinning."""
        return self._first_rows or (self.arrived, self.waited)

    def step_seconds(self) -> list[float]:
        """Return the duration of each batch's step, up to the first thinning."""
        arrived, waited = self.first_rows()
        durations = [cycle - wait for cycle, wait in zip(gaps(arrived), gaps(waited), strict=True)]
        if len(arrived) == self.batches:
            durations.append(max(0.0, self.ended - self.wait_at_end - arrived[-1]))
        return durations

    def samples_by(self, when: float) -> float:
        """Return the samples of the steps that had ended when the latest batch arrived."""
        return self.stepped[self._row_at(when)]

    def waited_by(self, when: float) -> float:
        return self.waited[self._row_at(when)]

    def wait_at(self, share: float) -> float | None:
        """Return this quantile of the waits after the first, or None if there were none."""
        remaining = share * (self.batches - 1)
        for level, count in sorted(self._wait_bins.items()):
            remaining -= count
            if remaining <= 0:
                return min(math.exp(level / _BINS_PER_E), self.longest_wait)
        return None

    def __copy__(self) -> Timeline:
        """Return a copy that has whole rows, even while another thread adds to this one."""
        while True:
            rows = min(len(getattr(self, name)) for name in _COLUMNS)
            twin = Timeline(self.started)
            vars(twin).update(vars(self))
            twin._wait_bins = self._wait_bins.copy()
            for name in _COLUMNS:
                setattr(twin, name, getattr(self, name)[:rows])
            was_thinned = any(len(getattr(twin, name)) < rows for name in _COLUMNS)
            if not was_thinned:
                break
        if rows:  # The last batch's step may still be running.
            twin.ended = max(twin.ended, twin.arrived[-1])
        return twin

    def _row_at(self, when: float) -> int:
        return max(0, bisect.bisect_right(self.arrived, when) - 1)

    def _thin(self) -> None:
        if self._first_rows is None:
            self._first_rows = (self.arrived[:], self.waited[:])
        self.stride *= 2
        for name in _COLUMNS:
            del getattr(self, name)[1::2]


@dataclass(frozen=True)
class Window:
    """A span of an epoch, and what was delivered in it."""

    start: float
    stop: float
    seconds: float
    """This exceeds the time from start to stop if some of the work was done before the start."""
    samples: float
    waited: float
    busy: float
    steady: bool = True
    samples_needed: int | None = None
    """The samples that an epoch needs for a steady rate, if this one was too short."""
    findings: tuple[Finding, ...] = ()

    @property
    def rate(self) -> float:
        return self.samples / max(self.seconds, 1e-9)

    def slowed_to(self, rate: float) -> Window:
        """Return the same window, had the loop waited for a loader of at most this rate."""
        if rate >= self.rate:
            return self
        seconds = self.samples / rate
        return replace(self, seconds=seconds, waited=self.waited + seconds - self.seconds)


def between(line: Timeline, first: int, last: int) -> Window:
    """Return the window from the arrival of one row to that of another."""
    delivered = line.delivered[last] - line.delivered[first]
    stepped = line.stepped[last] - line.stepped[first]
    return Window(
        start=line.arrived[first],
        stop=line.arrived[last],
        seconds=line.arrived[last] - line.arrived[first],
        samples=min(delivered, stepped),
        waited=line.waited[last] - line.waited[first],
        busy=line.busy[last] - line.busy[first],
    )


def whole_run(line: Timeline) -> Window:
    """Return the whole epoch. It includes the start-up, so its rate can only be too low."""
    return Window(
        start=line.started,
        stop=line.ended,
        seconds=line.seconds,
        samples=line.samples,
        waited=line.total_wait,
        busy=line.total_busy,
        steady=False,
    )


# The time that ranks lose in their steps while they wait for a peer that has no batch yet.


class Steps(NamedTuple):
    """One rank's seconds for each batch of an epoch, or for the first ones of a very long epoch."""

    waits: Sequence[float]
    durations: Sequence[float]
    window: range
    """The batches that arrived in the window of the epoch's figures."""


def steps_of(line: Timeline, window: Window) -> Steps:
    arrived, waited = line.first_rows()
    first = bisect.bisect_right(arrived, window.start) if window.steady else 0
    return Steps(
        waits=array("f", gaps([0.0, *waited])),
        durations=array("f", line.step_seconds()),
        window=range(first, bisect.bisect_right(arrived, window.stop)),
    )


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
        behind = 0.0
        outlasted = 0.0
        seconds = 0.0
        for batch in range(len(shortest)):
            if whole_epoch or batch in rank.window:
                behind += longest_waits[batch] - rank.waits[batch]
                outlasted += rank.durations[batch] - shortest[batch]
                seconds += rank.waits[batch] + rank.durations[batch]
        shares.append(min(behind, outlasted) / seconds if seconds else 0.0)
    return shares
