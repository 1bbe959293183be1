"""Notes the indices that each DataLoader draws, and the fetches that it makes with them.

torch has no hook that reaches a loader which is made already, hence the patches.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

from ..runtime.roles import Role
from ..runtime.threads import busy_native_threads
from . import agent, collector, tap
from .channel import Channel, Slot
from .generators import GeneratorWatch
from .imports import when_imported

FRAME_ROLE = Role.PASSES_THROUGH

_STATE = "_s3throughput_fetches"
_SIZES = "_s3throughput_sizes"
_THREAD = "_s3throughput_thread"
SAMPLING = "_s3throughput_sampling"
"""An iterator keeps here the seconds that its sampler took before the first batch."""
_FIRST_INDICES = 128
"""A worker reports this many of its indices, which is enough to tell whether they are shuffled."""
_MOST_DRAWN = 1 << 16
"""No loader draws so many batches ahead. This bounds an iterator that is no longer watched."""

TIMED_BATCHES = 512
"""Each worker reports the times of this many batches, which bounds the notes of a long epoch."""
SLOW_SAMPLE = 0.15
"""A busy machine or S3's usual tail holds a sample up for fewer seconds than this."""
_TIMES_THE_USUAL = 10
"""Images and clips that differ in size differ by less than this in their time."""
_BATCH_FOR_THREADS = 4
"""By this batch a library's threads have done enough work to be seen."""

_awaited: weakref.WeakValueDictionary[int, deque[int]] = weakref.WeakValueDictionary()
"""Maps a batch sampler's ID to a queue, in which its next iterator notes each batch's size."""
_at_work: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
"""The DataLoaders' iterators that have drawn indices since `follow_iterators`, by their ID."""


class Source(NamedTuple):
    """Tells one pass over a DataLoader from another."""

    seed: int
    dataset: str
    workers: int
    is_iterable: bool


class Fetched(NamedTuple):
    """One worker's totals so far. It sends them for its first batches, then ever less often."""

    pid: int
    source: Source
    worker: int
    began: float
    batches: int
    seconds: float
    """The time in its fetches, without the first and without the longest."""
    indices: tuple[int, ...]
    """The indices of this batch, if the dataset is map-style."""
    has_ended: bool


class Busy(NamedTuple):
    """The time that a worker spent on one batch, or on finding that it has no more."""

    pid: int
    began: float
    ended: float
    cpu: float
    """This is the CPU time of all its threads."""
    own_cpu: float
    in_requests: float
    """This and `own_cpu` are of the fetching thread, which is idle while it awaits a reply."""
    collecting: float
    native_threads: int = 0
    """The threads that compute beside Python's. They are counted for one of the first batches."""


def _read_clocks() -> tuple[float, float, float, float]:
    """Return the running totals behind `cpu`, `own_cpu`, `in_requests` and `collecting`."""
    return time.process_time(), time.thread_time(), tap.seconds_in_requests(), collector.total[0]


class SlowSample(NamedTuple):
    """A sample of a map-style dataset that took many times as long as those before it."""

    pid: int
    name: str
    seconds: float
    usual_seconds: float


class Restarted(NamedTuple):
    """A persistent worker has worked off what the last pass had ordered, and begins the next."""

    pid: int
    at: float


def sizes_drawn_from(batch_sampler: object) -> Iterator[int | None]:
    """Return the number of indices in each batch of the next pass, or None where it is unknown."""
    _note_draws()
    sizes: deque[int] = deque(maxlen=_MOST_DRAWN)
    _awaited[id(batch_sampler)] = sizes
    return iter(lambda: sizes.popleft() if sizes else None, -1)


def follow_iterators() -> None:
    """Begin anew to note which DataLoaders are at work, whatever they are wrapped in."""
    _note_draws()
    _at_work.clear()


def iterators_at_work() -> list[object]:
    """Return the iterators that have drawn indices, in the order in which they began."""
    iterators = [reference() for reference in _at_work.valuerefs()]
    return [iterator for iterator in iterators if iterator is not None]


def is_read_by_this_thread(iterator: object) -> bool:
    return vars(iterator).get(_THREAD) == threading.get_ident()


@functools.cache
def _note_draws() -> None:
    def patch(module: Any) -> None:
        kind = module._BaseDataLoaderIter  # noqa: SLF001
        original = kind._next_index  # noqa: SLF001

        @functools.wraps(original)
        def next_index(self: Any, *arguments: object, **options: object) -> object:
            state = vars(self)
            state[_THREAD] = threading.get_ident()
            _at_work[id(self)] = self
            began = time.monotonic()
            indices = original(self, *arguments, **options)
            if not state.get("_num_yielded"):
                state[SAMPLING] = state.get(SAMPLING, 0.0) + time.monotonic() - began
            if (awaited := _awaited.pop(id(state.get("_index_sampler")), None)) is not None:
                state[_SIZES] = awaited
            if _SIZES in state and isinstance(indices, Sized):
                with contextlib.suppress(TypeError):  # An array of no axes has no length.
                    state[_SIZES].append(len(indices))
            return indices

        kind._next_index = next_index  # noqa: SLF001

    when_imported("torch.utils.data.dataloader", patch)


@functools.cache
def install() -> None:
    collector.install()
    _note_draws()

    def patch(module: Any) -> None:
        _follow(module._MapDatasetFetcher, is_iterable=False)  # noqa: SLF001
        _follow(module._IterableDatasetFetcher, is_iterable=True)  # noqa: SLF001

    when_imported("torch.utils.data._utils.fetch", patch)


def _follow(kind: Any, is_iterable: bool) -> None:
    original = kind.fetch
    initialise = kind.__init__
    served: set[int] = set()

    @functools.wraps(initialise)
    def begin(self: Any, *arguments: object, **options: object) -> None:
        initialise(self, *arguments, **options)
        about = sys.modules["torch.utils.data"].get_worker_info()
        if about and about.dataset is self.dataset:
            if os.getpid() in served and (channel := agent.listening()):
                agent.send(channel, Restarted(os.getpid(), time.monotonic()))
            served.add(os.getpid())

    @functools.wraps(original)
    def fetch(self: Any, indices: object) -> object:
        try:
            channel = agent.listening()
            return observed(self, indices, channel) if channel else original(self, indices)
        except StopIteration:
            agent.count(Slot.EXHAUSTED)
            raise

    def observed(self: Any, indices: object, channel: Channel) -> object:
        state = vars(self).get(_STATE)
        began = time.monotonic()
        # An iterator of a map-style dataset may be read on in another epoch.
        if not state or not (is_iterable or state.epoch == channel.slots[Slot.EPOCH]):
            state = vars(self)[_STATE] = _Fetches(self, is_iterable, channel, began)
        outer_batch = tap.batch_in_work
        tap.batch_in_work = state.next_batch
        clocks = _read_clocks() if state.is_timed else None
        timed = state.timing_each(indices)
        try:
            batch = original(self, timed)
        except StopIteration:
            state.send(channel, (), has_ended=True)
            raise
        finally:
            tap.batch_in_work = outer_batch
            if clocks:
                state.send_time(channel, began, clocks)
        state.add(channel, indices, time.monotonic() - began)
        if isinstance(timed, _TimedIndices):
            state.note_samples(channel, timed)
        return batch

    kind.__init__ = begin
    kind.fetch = fetch


def _loads_one_by_one(dataset: Any) -> bool:
    """Return whether only torch loops over a batch's indices, so that no other code sees ours."""
    if type(dataset) is sys.modules["torch.utils.data"].Subset:
        return _loads_one_by_one(dataset.dataset)
    return not getattr(dataset, "__getitems__", None)


class _TimedIndices(list[object]):
    """A batch's indices, which time each sample, since torch loads one between two indices."""

    def __init__(self, indices: list[object]) -> None:
        super().__init__(indices)
        self.times: list[float] = []
        """When each index was taken, and then the end, by a clock that skips garbage collection."""

    def __iter__(self) -> Iterator[object]:
        # A sample empties the CPU's caches, so Python code between two would cost far more.
        clock = map(operator.sub, iter(time.monotonic, None), collector.readings(collector.total))
        ticks = map(self.times.append, clock)
        return map(operator.itemgetter(1), zip(ticks, super().__iter__(), strict=False))


class _Fetches:
    """The totals of one fetcher in one epoch."""

    def __init__(self, fetcher: Any, is_iterable: bool, channel: Channel, began: float) -> None:
        self.epoch = channel.slots[Slot.EPOCH]
        self._began = began
        about = sys.modules["torch.utils.data"].get_worker_info()
        self._worker: int = about.id if about else 0
        workers = about.num_workers if about else 0
        seed = about.seed - about.id if about else id(fetcher)
        self._source = Source(seed, type(fetcher.dataset).__name__, workers, is_iterable)
        # Without collation, a tuple is one index, such as a shard and a row.
        self._batch_kinds = (list, range, tuple) if fetcher.auto_collation else (list, range)
        self._batches = 0
        self._indices = 0
        self._seconds = 0.0
        self._longest = 0.0
        is_map_style = fetcher.auto_collation and not is_iterable
        self._times_samples = is_map_style and _loads_one_by_one(fetcher.dataset)
        self._usual_samples = 0
        self._usual_seconds = 0.0
        self._generators = None
        if workers > 1:
            self._generators = GeneratorWatch(fetcher.dataset, fetcher.collate_fn, is_iterable)

    @property
    def next_batch(self) -> int:
        """The next batch's number in the epoch, given that the workers take turns."""
        return self._batches * max(self._source.workers, 1) + self._worker

    @property
    def is_timed(self) -> bool:
        return bool(self._source.workers) and self._batches < TIMED_BATCHES

    def send_time(self, channel: Channel, began: float, before: tuple[float, ...]) -> None:
        """Report a fetch. `before` is what the clocks read when it began."""
        cpu, own_cpu, in_requests, collecting = map(operator.sub, _read_clocks(), before)
        ended = time.monotonic()
        threads = busy_native_threads() if self._batches == _BATCH_FOR_THREADS else 0
        note = Busy(os.getpid(), began, ended, cpu, own_cpu, in_requests, collecting, threads)
        agent.send(channel, note)

    def timing_each(self, indices: Any) -> object:
        """Return the indices for torch's fetcher, in a form that times each sample if it can."""
        if self._times_samples and type(indices) is list and self._batches < TIMED_BATCHES:
            return _TimedIndices(indices)
        return indices

    def note_samples(self, channel: Channel, indices: _TimedIndices) -> None:
        spans = itertools.pairwise(indices.times)
        for index, (began, ended) in zip(indices.copy(), spans, strict=False):
            self._note_sample(channel, index, ended - began)

    def _note_sample(self, channel: Channel, index: object, seconds: float) -> None:
        usual = self._usual_seconds / max(self._usual_samples - 1, 1)
        if seconds > SLOW_SAMPLE and seconds > _TIMES_THE_USUAL * usual > 0:
            name = str(index) if isinstance(index, int | str) else type(index).__name__
            agent.send(channel, SlowSample(os.getpid(), name, seconds, usual))
            return
        if self._usual_samples:  # The first sample pays for opening files and clients.
            self._usual_seconds += seconds
        self._usual_samples += 1

    def add(self, channel: Channel, indices: Any, seconds: float) -> None:
        self._batches += 1
        if self._batches > 1:
            self._seconds += seconds
            self._longest = max(self._longest, seconds)
        if self._generators:
            for drawn in self._generators.after_batch(self._source.seed):
                agent.send(channel, drawn)
            if self._generators.is_done:
                self._generators = None
        is_power_of_two = self._batches.bit_count() == 1
        if self._indices < _FIRST_INDICES or is_power_of_two:
            numbers: tuple[int, ...] = ()
            with contextlib.suppress(Exception):  # A sampler may give anything.
                is_batch = isinstance(indices, self._batch_kinds) or getattr(indices, "ndim", False)
                some = indices[:_FIRST_INDICES] if is_batch else [indices]
                numbers = tuple(map(operator.index, some))
            self._indices += len(numbers) or _FIRST_INDICES
            self.send(channel, numbers)

    def send(self, channel: Channel, indices: tuple[int, ...], has_ended: bool = False) -> None:
        note = Fetched(
            pid=os.getpid(),
            source=self._source,
            worker=self._worker,
            began=self._began,
            batches=self._batches,
            seconds=self._seconds - self._longest,
            indices=indices,
            has_ended=has_ended,
        )
        agent.send(channel, note)
