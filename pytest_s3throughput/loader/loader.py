"""The DataLoader that `s3_dataset.loader()` returns. Every pass audits itself."""

from __future__ import annotations

import contextlib
import gc
import heapq
import itertools
import math
import multiprocessing
import random
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

from ..clients.base import Client
from ..datasets.formats import OBJECTS
from ..datasets.index import Index
from ..hooks.torch_internals import drop_persistent_workers, shut_down
from ..meter.trace import LoaderStats, ReportsStats
from ..results.errors import AuditError, SettingError, StoreError, ThroughputError
from ..results.labels import CacheState
from ..results.redaction import public_options, redact
from ..results.result import LoaderSettings
from ..results.traffic import Traffic
from ..results.units import plural
from . import workers
from .batches import Assembler, Pending
from .reader import Fetched, Reader

# Who reads what, in which order. Pure functions of a seed and an epoch.

T = TypeVar("T")


def shuffled(count: int, seed: int | None, epoch: int) -> NDArray[np.int64]:
    """With no seed, the stored order."""
    if seed is None:
        return np.arange(count)
    return np.random.default_rng([seed, epoch]).permutation(count)


def deal(
    samples_per_shard: Sequence[int], readers: int, seed: int | None, epoch: int
) -> list[list[int]]:
    """Each reader's shards. Every shard goes to the reader that has the fewest samples so far."""
    hands: list[list[int]] = [[] for _ in range(readers)]
    loads = [(0, reader) for reader in range(readers)]
    for shard in shuffled(len(samples_per_shard), seed, epoch).tolist():
        load, reader = loads[0]
        hands[reader].append(shard)
        heapq.heapreplace(loads, (load + samples_per_shard[shard], reader))
    return hands


def through_buffer(items: Iterable[T], size: int, generator: random.Random) -> Iterator[T]:
    buffer: list[T] = []
    for item in items:
        if len(buffer) < size:
            buffer.append(item)
            continue
        slot = generator.randrange(size)
        yield buffer[slot]
        buffer[slot] = item
    generator.shuffle(buffer)
    yield from buffer


# The torch datasets: map-style for random access, iterable for shards read in order.


@dataclass
class Schedule:
    seed: int | None
    """None keeps the stored order."""
    rank: int = 0
    ranks: int = 1
    epoch: int = 0


class RandomSamples(Dataset[Any]):
    def __init__(self, reader: Reader, assemble: Assembler) -> None:
        self._reader, self._assemble = reader, assemble

    def __len__(self) -> int:
        return len(self._reader.index)

    def __getitems__(self, samples: list[int]) -> Pending:
        return Pending(len(samples), lambda: self._reader.connection.pick(samples))

    def __getitem__(self, sample: int) -> dict[str, Any]:
        sent = self._assemble(self.__getitems__([range(len(self))[sample]]), is_sent=False)
        if sent.error:
            raise sent.error
        return {name: values[0] for name, values in sent.batch.items()}


class RankSampler(Sampler[int]):
    """Unlike DistributedSampler, repeats no sample to even out the ranks."""

    def __init__(self, samples: int, schedule: Schedule) -> None:
        self._samples, self._schedule = samples, schedule

    def __len__(self) -> int:
        return len(range(self._schedule.rank, self._samples, self._schedule.ranks))

    def __iter__(self) -> Iterator[int]:
        schedule = self._schedule
        order = shuffled(self._samples, schedule.seed, schedule.epoch)
        return map(int, order[schedule.rank :: schedule.ranks])


class ShardSamples(IterableDataset[Any]):
    def __init__(self, reader: Reader, schedule: Schedule, workers: int, buffer: int) -> None:
        self._reader, self._schedule = reader, schedule
        self._workers, self._buffer = max(workers, 1), buffer

    def _counts(self) -> list[int]:
        counts: list[int] = np.diff(self._reader.index.sample_ends, prepend=0).tolist()
        return counts

    def hands(self) -> list[list[int]]:
        """The shards of each of this rank's workers, in the coming epoch."""
        schedule = self._schedule
        hands = deal(self._counts(), self._workers * schedule.ranks, schedule.seed, schedule.epoch)
        return hands[schedule.rank :: schedule.ranks]

    def samples_per_worker(self) -> list[int]:
        counts = self._counts()
        return [sum(counts[shard] for shard in hand) for hand in self.hands()]

    def __iter__(self) -> Iterator[Fetched | ThroughputError]:
        info, schedule = get_worker_info(), self._schedule
        worker = info.id if info else 0
        shards = self.hands()[worker]
        generator = random.Random(f"{schedule.seed} {schedule.epoch} {schedule.rank} {worker}")
        if info:
            schedule.epoch += 1  # a persistent worker is not sent the next epoch's number
        return self._read(shards, generator)

    def _read(self, shards: list[int], generator: random.Random) -> Iterator[Any]:
        if not shards:
            return
        try:
            samples = self._reader.connection.in_order(shards)
            if self._buffer:  # a copy, or each buffered sample would keep its whole block alive
                copies = (sample._replace(data=bytes(sample.data)) for sample in samples)
                samples = through_buffer(copies, self._buffer, generator)
            yield from samples
        except ThroughputError as error:
            # As a batch's worth at least, since drop_last would discard a short one unseen.
            yield from itertools.repeat(error)


@dataclass(frozen=True)
class LoaderConfig:
    """How to read, apart from what DataLoader itself is told."""

    client_name: str
    format: str
    access: str
    concurrency: int = 1
    streaming: bool = False
    decode: str | Callable[[bytes], Any] | None = "turbo"
    seed: int | None = 0
    shuffle_buffer: int = 0
    rank: int = 0
    ranks: int = 1
    fields: bool = False
    passed_on: dict[str, Any] = field(default_factory=dict)


class S3Loader(DataLoader[Any], ReportsStats):
    remake: Callable[..., object]
    """Gives its like, with other arguments."""

    def __init__(self, client: Client, index: Index, config: LoaderConfig) -> None:
        options = dict(config.passed_on)
        self._client, self._config, self.stats_listeners = client, config, []
        self._reader = Reader(
            client, index, config.format, config.concurrency, config.streaming, config.fields
        )
        self._schedule = Schedule(config.seed, config.rank, config.ranks)
        self._setup = workers.Setup(options.pop("worker_init_fn", None))
        self._started, self._passes_since_start, self._next_epoch = False, 0, 0
        self.open_passes = 0
        self._own_order = not options.keys() & {"sampler", "batch_sampler"}
        count, collate = options.get("num_workers", 0), options.pop("collate_fn", None)
        assemble = Assembler(self._reader, config.decode, collate, bool(count))
        dataset: Any
        if config.format != OBJECTS and config.access == "sequential":
            dataset = ShardSamples(self._reader, self._schedule, count, config.shuffle_buffer)
        else:
            dataset = RandomSamples(self._reader, assemble)
            if self._own_order:
                options["sampler"] = RankSampler(len(index), self._schedule)
        if "batch_sampler" in options:
            del options["batch_size"]
        if count and "multiprocessing_context" not in options:
            options["multiprocessing_context"] = workers.context()
            workers.warm_up()
        elif not count:  # so that one test can sweep over 0 workers too
            for name in ("prefetch_factor", "persistent_workers", "multiprocessing_context"):
                options.pop(name, None)
        try:
            super().__init__(dataset, collate_fn=assemble, worker_init_fn=self._setup, **options)
        except (TypeError, ValueError) as error:
            raise SettingError(f"loader(): {error}") from None

    def check_worker_number_rationality(self) -> None:
        """More workers than cores is the right choice for latency-bound reads."""

    def __len__(self) -> int:
        if not isinstance(self.dataset, ShardSamples):
            return super().__len__()
        whole = math.floor if self.drop_last else math.ceil
        return sum(whole(n / (self.batch_size or 1)) for n in self.dataset.samples_per_worker())

    def start(self) -> None:
        if not self._started:
            self._client.start()
            self._started, self._passes_since_start = True, 0
            prefix = self._client.location.prefix
            self._client.announce((prefix + name, n) for name, n in self._reader.index.files())

    def stop(self) -> None:
        """End the workers, and drop every mount and cache. The next pass starts cold."""
        if self._iterator is not None:
            shut_down(self._iterator)
            self._iterator = None
        self._reader.disconnect()
        if self._started:
            self._started = False
            self._client.stop()

    def forget_caches(self) -> None:
        if self._passes_since_start:
            self.stop()

    def read_one_sample(self) -> None:
        """Proves, before any worker starts, that this client can read this store."""
        try:
            self._reader.connection.read(self._reader.index.name(0), 0, 1)
        finally:
            self._reader.disconnect()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.start()
        self._setup.refresh()
        self._schedule.epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
        shares = self._samples_per_worker()
        current = LoaderStats(
            settings=self._settings(busy_workers=sum(map(bool, shares))),
            cache=self._cache_state(),
            idle=self._idle(shares),
            seen=np.zeros(len(self._reader.index), np.uint8),
            with_fields=self._config.fields,
            sequence_length=self._reader.index.remarks.sequence_length,
        )
        self._passes_since_start += 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*pin_memory.*")
            current.iterator = super().__iter__()
        for listener in self.stats_listeners:
            listener(current)
        return self._deliver(current, shares)

    def _deliver(self, current: LoaderStats, shares: list[int]) -> Iterator[Any]:
        self.open_passes += 1
        try:
            for sent in current.iterator:
                if sent.error:
                    failure = self._client.failure()
                    raise StoreError(f"{sent.error}\n{failure}") if failure else sent.error
                np.add.at(current.seen, sent.samples, 1)
                if not current.work.timed_samples:
                    current.first_batch_seconds = sent.work.read_seconds + sent.work.decode_seconds
                current.work.add(sent.work)
                if sent.traffic is not None:
                    current.traffic = (current.traffic or Traffic()) + sent.traffic
                yield sent.batch
                del sent
        except GeneratorExit:
            raise
        except BaseException:
            shut_down(current.iterator, at_once=True)
            self._iterator = None
            raise
        finally:
            if not self.persistent_workers:
                shut_down(current.iterator)
            current.iterator = None
            self.open_passes -= 1
        current.finished = True
        if self._own_order:
            dropped = sum(n % (self.batch_size or 1) for n in shares) if self.drop_last else 0
            self._audit(current.seen, sum(shares) - dropped)
            current.audit_ranks = self._audit_ranks

    def _samples_per_worker(self) -> list[int]:
        if isinstance(self.dataset, ShardSamples):
            return self.dataset.samples_per_worker()
        samples = len(self.sampler) if self._own_order else len(self._reader.index)  # type: ignore[arg-type]
        size, count = self.batch_size or 1, max(self.num_workers, 1)
        whole, rest = divmod(samples, size)
        shares = [len(range(worker, whole, count)) * size for worker in range(count)]
        shares[whole % count] += rest
        return shares

    def _audit(self, seen: Any, expected: int) -> None:
        if (repeated := np.flatnonzero(seen > 1)).size:
            raise AuditError(
                f"{plural(repeated.size, 'sample')} arrived more than once, "
                f"first {self._reader.describe(int(repeated[0]))}"
            )
        if (arrived := np.count_nonzero(seen)) != expected:
            raise AuditError(f"{arrived:,} samples of {self._reader.uri} arrived, not {expected:,}")

    def _audit_ranks(self, seen_by_rank: list[Any]) -> None:
        total = np.sum(seen_by_rank, axis=0)
        self._audit(total, int(np.count_nonzero(total)) if self.drop_last else len(total))

    def _cache_state(self) -> CacheState:
        if self._client.cache == "unknown":
            return CacheState.UNKNOWN
        is_warm = self._client.cache == "fresh" and self._passes_since_start
        return CacheState.WARM if is_warm else CacheState.COLD

    def _idle(self, shares: list[int]) -> tuple[str, str] | None:
        if not (idle := shares.count(0)):
            return None
        objects, readers = self._reader.index.objects, len(shares) * self._config.ranks
        cause, remedy = "too few batches", "more samples or smaller batches"
        if isinstance(self.dataset, ShardSamples):
            cause = f"{plural(objects, 'shard')} for {plural(readers, 'worker')}"
            remedy = "smaller shards or more samples"
        return f"{idle} of {len(shares)} workers have no work ({cause})", f"use {remedy}"

    def _settings(self, busy_workers: int) -> LoaderSettings:
        config, decode = self._config, self._config.decode
        try:
            client_settings = self._client.settings()
        except TypeError as error:
            raise SettingError(redact(f"client_options of {config.client_name}: {error}")) from None
        return LoaderSettings(
            client=config.client_name,
            client_options=public_options(client_settings),
            workers=self.num_workers,
            batch_size=self.batch_size,
            prefetch_factor=self.prefetch_factor,
            concurrency=config.concurrency,
            streaming=config.streaming,
            decode=getattr(decode, "__name__", "function") if callable(decode) else decode,
            format=config.format,
            access=config.access,
            objects=self._reader.index.objects,
            pin_memory=self.pin_memory,
            busy_workers=busy_workers,
        )


# Persistent workers that outlive a test, and with them its endpoint and keys.

_started_on: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()
"""For each worker process, the backend of the test that started it."""


@contextlib.contextmanager
def workers_for(backend: object) -> Iterator[None]:
    """Makes each DataLoader whose workers began elsewhere start new ones for its next epoch."""
    stale = {
        one for one in multiprocessing.active_children() if _started_on.get(one) is not backend
    }
    if stale and (data := sys.modules.get("torch.utils.data")):
        for found in gc.get_objects():
            if issubclass(type(found), data.DataLoader):
                drop_persistent_workers(found, stale)
    try:
        yield
    finally:
        _started_on.update(dict.fromkeys(set(multiprocessing.active_children()) - stale, backend))
