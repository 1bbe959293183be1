"""How far a loader works ahead of its loop, as seen in its iterator and at the store."""

from __future__ import annotations

import bisect
import itertools
import multiprocessing
import statistics
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..hooks.fetches import follow_iterators, is_read_by_this_thread, iterators_at_work
from ..hooks.hand_over import first_arrivals
from ..hooks.torch_internals import (
    backlog_reader,
    batches_taken,
    is_map_style,
    workers_and_prefetch,
)
from ..results.traffic import Served
from .timeline import gaps

EVIDENCE = 0.25
"""The store's pace in a span is evidence only if it served this share of the bytes then."""
_LONGEST_OPENING = 0.2
"""A longer gap between two requests is other work, such as building a model."""
_PASSING_ON = (1, 2)
"""A wrapper with no queue has taken one batch when it hands its first on, or two if it peeks."""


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
    first_arrivals: Sequence[float] = ()
    """When each worker's first batch came, earliest first. It grows during the first wave."""
    within: Prefetch | None = None
    """The prefetching of the DataLoaders in a wrapper that only passes their batches on."""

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
    """Finds out how a loader works ahead. Make it before the loader starts."""

    def __init__(self) -> None:
        self._children = set(multiprocessing.active_children())
        self._threads = threading.active_count()
        self._first_arrivals: Sequence[float] = ()
        follow_iterators()

    def follow(self, iterator: object, clock: Callable[[], float]) -> None:
        """Note when each worker's first batch comes. Call this before asking for any batch."""
        self._first_arrivals = first_arrivals(iterator, clock)

    def observe(
        self, iterator: object, inner: Inner | None, declared: int | None, opening: float
    ) -> tuple[Prefetch, Callable[[], int]]:
        """Return how the loader works ahead, and a function that reads its workers' backlog.

        Call this after the first batch. `declared` is the user's `prefetch=`, and `opening` is the
        time that making the loader and its iterator took.
        """
        torch_iterator = inner.iterator if inner else iterator
        settings = workers_and_prefetch(torch_iterator)
        if settings is None:
            return self._from_outside(declared)
        workers, prefetch_factor = settings
        if inner and inner.is_wrapped and not workers:  # The wrapper may have workers of its own.
            return self._from_outside(declared)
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
            first_arrivals=self._first_arrivals,
        )
        return prefetch, backlog or no_backlog

    def _from_outside(self, declared: int | None) -> tuple[Prefetch, Callable[[], int]]:
        """Describe a loader that is no DataLoader, by the processes and threads that appeared."""
        within = _within_wrapper()
        if within and (declared or 0) > (within.depth or 0):  # The user knows of another queue.
            within = None
        prefetch = Prefetch(
            workers=len(set(multiprocessing.active_children()) - self._children),
            depth=declared,
            is_bounded=declared is not None,
            has_helpers=bool(self._children) or threading.active_count() > self._threads,
            within=within,
        )
        return prefetch, _backlog_of_all if within and within.workers else no_backlog


def _within_wrapper() -> Prefetch | None:
    """Describe the DataLoaders that made the first batch, unless a queue lies behind them."""
    found = []
    for iterator in iterators_at_work():
        if not is_read_by_this_thread(iterator) or batches_taken(iterator) not in _PASSING_ON:
            return None
        workers, prefetch_factor = workers_and_prefetch(iterator) or (0, 0)
        if workers and not backlog_reader(iterator):
            return None
        found.append(Prefetch(workers, workers * prefetch_factor, has_backlog=True))
    return max(found, key=lambda prefetch: prefetch.workers, default=None)


def _backlog_of_all() -> int:
    """Add up the backlogs of all DataLoaders at work, since a wrapper may switch at any batch."""
    readers = map(backlog_reader, iterators_at_work())
    return sum(max(0, read()) for read in readers if read)


@dataclass(frozen=True)
class Service:
    """When the store was asked for an epoch's bytes, and when it sent them.

    `asked` and `sent` are running totals from the epoch's start, and `times` are the meter's.
    A request for no bytes, such as a HEAD, has a point at which neither total grows.
    """

    times: Sequence[float]
    asked: Sequence[float]
    sent: Sequence[float]
    downloads: int = 0

    @classmethod
    def of(cls, points: Sequence[Served], downloads: int, since: float, now: float) -> Service:
        first = points[0]
        return cls(
            times=[max(since, now - point.seconds_ago) for point in points],
            asked=[point.asked - first.asked for point in points],
            sent=[point.sent - first.sent for point in points],
            downloads=downloads,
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

    def time_sent(self, share: float) -> float:
        """Return when the store had sent this share of the bytes."""
        return self.times[bisect.bisect_left(self.sent, share * self.total)]

    def most_share_owed(self) -> float:
        """Return the largest share of the bytes that had been asked for and not yet sent."""
        owed = (asked - sent for asked, sent in zip(self.asked, self.sent, strict=True))
        return max(owed) / self.total

    def busy_seconds(self, start: float, stop: float) -> float:
        """Return for how much of that span the store owed bytes that it had been asked for."""
        spans = zip(itertools.pairwise(self.times), self.asked, self.sent, strict=False)
        return sum(
            max(0.0, min(until, stop) - max(since, start))
            for (since, until), asked, sent in spans
            if asked > sent
        )

    def opening_seconds(self) -> float:
        """Return the time that went on requests before the first for bytes.

        Those list the objects or look each one up, so a longer epoch needs more of them.
        """
        times = self.times[1 : bisect.bisect_right(self.asked, 0)]
        return sum(min(gap, _LONGEST_OPENING) for gap in gaps(times))

    def slowest_pace_to_end(self, least: float, most: float) -> float:
        """Return the slowest pace from any point between those shares of the bytes to the end.

        A pace is a share of the bytes a second.
        """
        end = self.time_sent(1)
        paces = (
            (1 - sent / self.total) / max(end - when, 1e-9)
            for when, sent in zip(self.times, self.sent, strict=True)
            if least <= sent / self.total <= most
        )
        return min(paces, default=0.0)

    def usual_pace(self) -> float:
        """Return the share of the bytes a second that it sent between its pauses."""
        points = zip(self.times, self.sent, strict=True)
        steps = [next(same) for _, same in itertools.groupby(points, key=lambda point: point[1])]
        return statistics.median(
            (more - sent) / self.total / max(until - since, 1e-9)
            for (since, sent), (until, more) in itertools.pairwise(steps)
        )

    def _share_by(self, totals: Sequence[float], when: float) -> float:
        latest = max(0, bisect.bisect_right(self.times, when) - 1)
        return totals[latest] / max(totals[-1], 1)
