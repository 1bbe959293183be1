"""What can be seen, from outside, of how a loader works ahead."""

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
    workers: int = 0
    depth: int | None = None
    """The most batches that the loader can have ready, if that is known."""
    has_backlog: bool = False
    is_bounded: bool = False
    """Whether `depth` is all the work that it does ahead, as with a map-style dataset."""
    set_up: float = 0.0
    """Seconds at its start that are known to be no work on data."""
    has_helpers: bool = False
    """Whether there are threads or processes that may be the loader's."""

    @property
    def in_background(self) -> bool:
        return bool(self.workers or self.depth or self.has_helpers)


class Inner(NamedTuple):
    """A DataLoader's iterator that is at work behind the one that the meter holds."""

    iterator: object
    busy_workers: int
    is_wrapped: bool


class PrefetchObserver:
    """Made before the loader starts, and asked after its first batch."""

    def __init__(self) -> None:
        self._children = set(multiprocessing.active_children())
        self._threads = threading.active_count()

    def observe(
        self, iterator: object, inner: Inner | None, declared: int | None, opening: float
    ) -> tuple[Prefetch, Callable[[], int]]:
        """Also returns a function that reads the workers' backlog. `opening` is `iter`'s time."""
        seen = inner.iterator if inner else iterator
        known = workers_and_prefetch(seen)
        if not known or (inner and inner.is_wrapped and not known[0]):
            workers = len(set(multiprocessing.active_children()) - self._children)
            has_helpers = bool(self._children) or threading.active_count() > self._threads
            is_bounded = declared is not None
            return Prefetch(workers, declared, is_bounded=is_bounded, has_helpers=has_helpers), int
        workers = min(known[0], inner.busy_workers) if inner else known[0]
        depth = workers * known[1]
        if declared is not None and declared > depth:
            return Prefetch(workers, declared, is_bounded=True), int
        backlog, is_bounded = backlog_reader(seen), declared is not None or is_map_style(seen)
        # Workers are sent their first task only when all have been started.
        set_up = opening if workers and seen is iterator else 0.0
        return Prefetch(workers, depth, bool(backlog), is_bounded, set_up), backlog or int


# When the store was asked for an epoch's bytes, and when it sent them.


@dataclass(frozen=True)
class Service:
    """Running totals from the epoch's start, on the meter's clock."""

    times: Sequence[float]
    asked: Sequence[float]
    sent: Sequence[float]

    @classmethod
    def of(cls, points: Sequence[Served], since: float, now: float) -> Service:
        first = points[0]
        return cls(
            [max(since, now - point.seconds_ago) for point in points],
            [point.asked - first.asked for point in points],
            [point.sent - first.sent for point in points],
        )

    @property
    def total(self) -> float:
        return self.sent[-1]

    def share_by(self, totals: Sequence[float], when: float) -> float:
        return totals[max(0, bisect.bisect_right(self.times, when) - 1)] / max(totals[-1], 1)

    def time_of(self, totals: Sequence[float], share: float) -> float:
        return self.times[bisect.bisect_left(totals, share * totals[-1])]
