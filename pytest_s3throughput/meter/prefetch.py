"""What can be seen, from outside, of how a loader works ahead."""

from __future__ import annotations

import multiprocessing
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .torch_internals import backlog_reader, workers_and_prefetch


@dataclass(frozen=True)
class Prefetch:
    workers: int = 0
    depth: int | None = None
    """The most batches that the loader can have ready, if that is known."""
    has_backlog: bool = False
    in_background: bool = False
    """Whether it started threads or processes."""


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
        self, iterator: object, inner: Inner | None, depth: int | None
    ) -> tuple[Prefetch, Callable[[], int]]:
        """Also returns a function that reads the workers' backlog."""
        seen = inner.iterator if inner else iterator
        if (known := workers_and_prefetch(seen)) and (known[0] or not (inner and inner.is_wrapped)):
            workers = min(known[0], inner.busy_workers) if inner else known[0]
            backlog = backlog_reader(seen)
            found = Prefetch(workers, workers * known[1], bool(backlog), bool(workers))
            return found, backlog or int
        workers = len(set(multiprocessing.active_children()) - self._children)
        in_background = bool(workers) or threading.active_count() > self._threads
        return Prefetch(workers, depth, False, in_background), int
