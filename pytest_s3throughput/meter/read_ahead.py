"""How far a loader works ahead of its loop, as seen in its iterator and at the store."""

from __future__ import annotations

import bisect
import multiprocessing
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..hooks.torch_internals import backlog_reader, is_map_style, workers_and_prefetch
from ..results.traffic import Served


@dataclass(frozen=True)
class Prefetch:
    """What is known of the work that a loader does ahead."""

    workers: int = 0
    depth: int | None = None
    """The most batches that the loader can have ready, if that is known."""
    has_backlog: bool = False
    """Whether we can read how many batches its workers were asked for and have not finished."""
    is_bounded: bool = False
    """Whether `depth` is all the work that it does ahead, as with a map-style dataset."""
    set_up: float = 0.0
    """The seconds at its start that are known to be no work on data."""
    has_helpers: bool = False
    """Whether there are threads or processes that may be the loader's."""

    @property
    def in_background(self) -> bool:
        """Whether the loader may work while the loop's step runs."""
        return bool(self.workers or self.depth or self.has_helpers)

    @property
    def batches_ahead(self) -> int | None:
        """The most batches that it can have read and not delivered, if that is known."""
        return self.depth if self.is_bounded else None

    def batches_begun(self, backlog: float) -> float:
        """Return how many batches are ready or being made, while `backlog` are unfinished."""
        if not self.has_backlog:
            return 0
        ready = max(0, (self.depth or 0) - backlog)
        return ready + min(self.workers, backlog)


class Inner(NamedTuple):
    """A DataLoader's iterator that is at work behind the one that the meter holds."""

    iterator: object
    busy_workers: int
    is_wrapped: bool
    """Whether the user's code lies between the two."""


def no_backlog() -> int:
    return 0


class PrefetchObserver:
    """Make it before the loader starts, and ask it after the first batch."""

    def __init__(self) -> None:
        self._children = set(multiprocessing.active_children())
        self._threads = threading.active_count()

    def observe(
        self, iterator: object, inner: Inner | None, declared: int | None, opening: float
    ) -> tuple[Prefetch, Callable[[], int]]:
        """Return how the loader works ahead, and a function that reads its workers' backlog.

        `declared` is the user's `prefetch=`, and `opening` is the time that `iter` took.
        """
        torch_iterator = inner.iterator if inner else iterator
        settings = workers_and_prefetch(torch_iterator)
        if settings is None:
            return self._from_outside(declared), no_backlog
        workers, prefetch_factor = settings
        if inner and inner.is_wrapped and not workers:  # The wrapper may have workers of its own.
            return self._from_outside(declared), no_backlog
        if inner:
            workers = min(workers, inner.busy_workers)
        depth = workers * prefetch_factor
        if declared is not None and declared > depth:
            return Prefetch(workers, declared, is_bounded=True), no_backlog
        backlog = backlog_reader(torch_iterator)
        prefetch = Prefetch(
            workers=workers,
            depth=depth,
            has_backlog=backlog is not None,
            is_bounded=declared is not None or is_map_style(torch_iterator),
            # Workers are sent their first task only when all have been started.
            set_up=opening if workers and torch_iterator is iterator else 0.0,
        )
        return prefetch, backlog or no_backlog

    def _from_outside(self, declared: int | None) -> Prefetch:
        """Describe a loader that is no DataLoader, by the processes and threads that appeared."""
        return Prefetch(
            workers=len(set(multiprocessing.active_children()) - self._children),
            depth=declared,
            is_bounded=declared is not None,
            has_helpers=bool(self._children) or threading.active_count() > self._threads,
        )


@dataclass(frozen=True)
class Service:
    """When the store was asked for an epoch's bytes, and when it sent them.

    `asked` and `sent` are running totals from the epoch's start, and `times` are the meter's.
    """

    times: Sequence[float]
    asked: Sequence[float]
    sent: Sequence[float]

    @classmethod
    def of(cls, points: Sequence[Served], since: float, now: float) -> Service:
        first = points[0]
        return cls(
            times=[max(since, now - point.seconds_ago) for point in points],
            asked=[point.asked - first.asked for point in points],
            sent=[point.sent - first.sent for point in points],
        )

    @property
    def total(self) -> float:
        return self.sent[-1]

    def share_asked_by(self, when: float) -> float:
        return self._share_by(self.asked, when)

    def share_sent_by(self, when: float) -> float:
        return self._share_by(self.sent, when)

    def time_asked_for(self, share: float) -> float:
        """Return when the store had been asked for this share of the bytes."""
        return self.times[bisect.bisect_left(self.asked, share * self.asked[-1])]

    def time_of_last_byte(self) -> float:
        return self.times[bisect.bisect_left(self.sent, self.total)]

    def _share_by(self, totals: Sequence[float], when: float) -> float:
        latest = max(0, bisect.bisect_right(self.times, when) - 1)
        return totals[latest] / max(totals[-1], 1)
