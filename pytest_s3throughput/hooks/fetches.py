"""Notes each DataLoader's fetches, in its workers or in the loop's own process.

torch has no hook that reaches a loader which is made already, hence the patch.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
import time
from typing import Any, NamedTuple

from ..runtime.roles import Role
from . import agent, tap
from .channel import Channel, Slot
from .generators import GeneratorWatch
from .imports import when_imported

FRAME_ROLE = Role.PASSES_THROUGH

_STATE = "_s3throughput_fetches"
_FIRST_INDICES = 128


class Source(NamedTuple):
    """Tells one pass over a DataLoader from another."""

    seed: int
    dataset: str
    workers: int
    is_iterable: bool


class Fetched(NamedTuple):
    """One worker's totals so far. Sent for its first batches, then ever less often."""

    pid: int
    source: Source
    worker: int
    began: float
    batches: int
    seconds: float
    """Without its first batch, and without its longest."""
    indices: tuple[int, ...]
    """Of this batch, for a map-style dataset."""
    has_ended: bool


class Restarted(NamedTuple):
    """A persistent worker has worked off what the last pass had ordered, and begins the next."""

    pid: int
    at: float


@functools.cache
def install() -> None:
    def patch(module: Any) -> None:
        _follow(module._MapDatasetFetcher, is_iterable=False)  # noqa: SLF001
        _follow(module._IterableDatasetFetcher, is_iterable=True)  # noqa: SLF001

    when_imported("torch.utils.data._utils.fetch", patch)


def _follow(kind: Any, is_iterable: bool) -> None:
    original, initialise, served = kind.fetch, kind.__init__, set()

    @functools.wraps(initialise)
    def begin(self: Any, *arguments: object, **options: object) -> None:
        initialise(self, *arguments, **options)
        about = sys.modules["torch.utils.data"].get_worker_info()
        if about and about.dataset is self.dataset:
            if os.getpid() in served and (channel := agent.listening()):
                channel.send(agent.attributed(channel, Restarted(os.getpid(), time.monotonic())))
            served.add(os.getpid())

    @functools.wraps(original)
    def fetch(self: Any, indices: object) -> object:
        if not (channel := agent.listening()):
            return original(self, indices)
        state, began = vars(self).get(_STATE), time.monotonic()
        # An iterator of a map-style dataset may be read on in another epoch.
        if not state or not (is_iterable or state.epoch == channel.slots[Slot.EPOCH]):
            state = vars(self)[_STATE] = _Fetches(self, is_iterable, channel, began)
        outer_batch = tap.batch_in_work
        tap.batch_in_work = state.next_batch
        try:
            batch = original(self, indices)
        except StopIteration:
            state.send(channel, (), has_ended=True)
            raise
        finally:
            tap.batch_in_work = outer_batch
        state.add(channel, indices, time.monotonic() - began)
        return batch

    kind.__init__, kind.fetch = begin, fetch


class _Fetches:
    def __init__(self, fetcher: Any, is_iterable: bool, channel: Channel, began: float) -> None:
        self.epoch, self._began = channel.slots[Slot.EPOCH], began
        about = sys.modules["torch.utils.data"].get_worker_info()
        self._worker: int = about.id if about else 0
        workers = about.num_workers if about else 0
        seed = about.seed - about.id if about else id(fetcher)
        self._source = Source(seed, type(fetcher.dataset).__name__, workers, is_iterable)
        # Without collation, a tuple is one index, such as a shard and a row.
        self._batch_kinds = (list, range, tuple) if fetcher.auto_collation else (list, range)
        self._batches = self._indices = 0
        self._seconds = self._longest = 0.0
        self._generators = None
        if workers > 1:
            self._generators = GeneratorWatch(fetcher.dataset, fetcher.collate_fn, is_iterable)

    @property
    def next_batch(self) -> int:
        """Its number in the epoch, given that a map-style dataset's workers take turns."""
        return self._batches * max(self._source.workers, 1) + self._worker

    def add(self, channel: Channel, indices: Any, seconds: float) -> None:
        self._batches = count = self._batches + 1
        if count > 1:
            self._seconds, self._longest = self._seconds + seconds, max(self._longest, seconds)
        if self._generators:
            for drawn in self._generators.after_batch(self._source.seed):
                channel.send(agent.attributed(channel, drawn))
            self._generators = None if self._generators.is_done else self._generators
        if self._indices < _FIRST_INDICES or not count & (count - 1):
            numbers: tuple[int, ...] = ()
            with contextlib.suppress(Exception):  # a sampler may give anything
                is_batch = isinstance(indices, self._batch_kinds) or getattr(indices, "ndim", False)
                some = indices[:_FIRST_INDICES] if is_batch else [indices]
                numbers = tuple(map(operator.index, some))
            self._indices += len(numbers) or _FIRST_INDICES
            self.send(channel, numbers)

    def send(self, channel: Channel, indices: tuple[int, ...], has_ended: bool = False) -> None:
        totals = self._began, self._batches, self._seconds - self._longest
        note = Fetched(os.getpid(), self._source, self._worker, *totals, indices, has_ended)
        channel.send(agent.attributed(channel, note))
