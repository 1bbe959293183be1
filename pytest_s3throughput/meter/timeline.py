"""When each batch arrived, in bounded memory."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Sequence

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
