"""The DataLoader that `s3_dataset.loader()` returns. Every epoch audits itself.

Who reads what, and in which order, is a pure function of the seed and the epoch.
"""

from __future__ import annotations

import heapq
import itertools
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

from ..clients.base import Client
from ..datasets.formats import OBJECTS
from ..datasets.index import Index
from ..hooks.torch_internals import shut_down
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

T = TypeVar("T")


@dataclass
class Schedule:
    """What decides the order of an epoch, and which part of it this rank reads."""

    seed: int | None
    """None keeps the stored order."""
    rank: int = 0
    ranks: int = 1
    epoch: int = 0


def shuffled(count: int, seed: int | None, epoch: int) -> NDArray[np.int64]:
    if seed is None:
        return np.arange(count)
    return np.random.default_rng([seed, epoch]).permutation(count)


def deal(
    samples_per_shard: Sequence[int], readers: int, seed: int | None, epoch: int
) -> list[list[int]]:
    """Return each reader's shards. A shard goes to the reader with the fewest samples so far."""
    hands: list[list[int]] = [[] for _ in range(readers)]
    loads = [(0, reader) for reader in range(readers)]
    for shard in shuffled(len(samples_per_shard), seed, epoch).tolist():
        load, reader = loads[0]
        hands[reader].append(shard)
        heapq.heapreplace(loads, (load + samples_per_shard[shard], reader))
    return hands


def through_buffer(items: Iterable[T], size: int, generator: random.Random) -> Iterator[T]:
    """Shuffle a stream while holding at most `size` of its items."""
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


class RandomSamples(Dataset[Any]):
    """The map-style dataset, which fetches each sample by requests of its own."""

    def __init__(self, reader: Reader, assemble: Assembler) -> None:
        self._reader = reader
        self._assemble = assemble

    def __len__(self) -> int:
        return len(self._reader.index)

    def __getitems__(self, samples: list[int]) -> Pending:
        return Pending(len(samples), lambda: self._reader.connection.pick(samples))

    def __getitem__(self, sample: int) -> dict[str, Any]:
        number = range(len(self))[sample]  # This allows negative numbers, and raises IndexError.
        assembled = self._assemble(self.__getitems__([number]), is_sent=False)
        if assembled.error:
            raise assembled.error
        return {name: values[0] for name, values in assembled.batch.items()}


class RankSampler(Sampler[int]):
    """Gives one rank's samples. Unlike DistributedSampler, it repeats none to even out ranks."""

    def __init__(self, samples: int, schedule: Schedule) -> None:
        self._samples = samples
        self._schedule = schedule

    def __len__(self) -> int:
        return len(range(self._schedule.rank, self._samples, self._schedule.ranks))

    def __iter__(self) -> Iterator[int]:
        schedule = self._schedule
        order = shuffled(self._samples, schedule.seed, schedule.epoch)
        return map(int, order[schedule.rank :: schedule.ranks])


class ShardSamples(IterableDataset[Any]):
    """The iterable dataset, in which each worker reads its own shards from start to end."""

    def __init__(self, reader: Reader, schedule: Schedule, workers: int, buffer: int) -> None:
        self._reader = reader
        self._schedule = schedule
        self._workers = max(workers, 1)
        self._buffer = buffer

    def _samples_per_shard(self) -> list[int]:
        counts: list[int] = np.diff(self._reader.index.sample_ends, prepend=0).tolist()
        return counts

    def _shards_per_worker(self) -> list[list[int]]:
        """Return the shards that each of this rank's workers reads in the coming epoch."""
        schedule = self._schedule
        readers = self._workers * schedule.ranks
        hands = deal(self._samples_per_shard(), readers, schedule.seed, schedule.epoch)
        return hands[schedule.rank :: schedule.ranks]

    def samples_per_worker(self) -> list[int]:
        counts = self._samples_per_shard()
        return [sum(counts[shard] for shard in shards) for shards in self._shards_per_worker()]

    def __iter__(self) -> Iterator[Fetched | ThroughputError]:
        info = get_worker_info()
        worker = info.id if info else 0
        schedule = self._schedule
        shards = self._shards_per_worker()[worker]
        generator = random.Random(f"{schedule.seed} {schedule.epoch} {schedule.rank} {worker}")
        if info:
            schedule.epoch += 1  # A persistent worker is not sent the next epoch's number.
        return self._read(shards, generator)

    def _read(self, shards: list[int], generator: random.Random) -> Iterator[Any]:
        if not shards:
            return
        try:
            samples = self._reader.connection.in_order(shards)
            if self._buffer:  # Without a copy, each buffered sample would keep its block alive.
                copies = (sample._replace(data=bytes(sample.data)) for sample in samples)
                samples = through_buffer(copies, self._buffer, generator)
            yield from samples
        except ThroughputError as error:
            # The error must fill its batch, since drop_last would discard a short one unseen.
            yield from itertools.repeat(error)


@dataclass(frozen=True)
class LoaderConfig:
    """The arguments of `S3Dataset.loader`, checked, with the test's format and rank."""

    client_name: str
    format: str
    access: str
    workers: int = 0
    concurrency: int = 1
    streaming: bool = False
    decode: str | Callable[[bytes], Any] | None = "turbo"
    seed: int | None = 0
    shuffle_buffer: int = 0
    rank: int = 0
    ranks: int = 1
    fields: bool = False
    dataloader_arguments: dict[str, Any] = field(default_factory=dict)


class S3Loader(DataLoader[Any], ReportsStats):
    """A DataLoader that checks each epoch for lost and repeated samples, and reports its work."""

    remake: Callable[..., object]
    """Makes a loader like this one, with another `num_workers`."""

    def __init__(self, client: Client, index: Index, config: LoaderConfig) -> None:
        options: dict[str, Any] = config.dataloader_arguments | {"num_workers": config.workers}
        self.stats_listeners = []
        self.open_passes = 0
        self._client = client
        self._config = config
        self._reader = Reader(
            client, index, config.format, config.concurrency, config.streaming, config.fields
        )
        self._schedule = Schedule(config.seed, config.rank, config.ranks)
        self._setup = workers.Setup(options.pop("worker_init_fn", None))
        self._started = False
        self._passes_since_start = 0
        self._next_epoch = 0
        # With a user's sampler, we cannot know which samples are due.
        self._chooses_order = "sampler" not in options and "batch_sampler" not in options

        collate = options.pop("collate_fn", None)
        assemble = Assembler(self._reader, config.decode, collate, has_workers=bool(config.workers))
        dataset: Any
        if config.format != OBJECTS and config.access == "sequential":
            buffer = config.shuffle_buffer
            dataset = ShardSamples(self._reader, self._schedule, config.workers, buffer)
        else:
            dataset = RandomSamples(self._reader, assemble)
            if self._chooses_order:
                options["sampler"] = RankSampler(len(index), self._schedule)
        if "batch_sampler" in options:
            del options["batch_size"]
        if not config.workers:
            # DataLoader would refuse these, but a test may sweep over 0 workers.
            for name in ("prefetch_factor", "persistent_workers", "multiprocessing_context"):
                options.pop(name, None)
        elif "multiprocessing_context" not in options:
            options["multiprocessing_context"] = workers.context()
            workers.warm_up()
        try:
            super().__init__(dataset, collate_fn=assemble, worker_init_fn=self._setup, **options)
        except (TypeError, ValueError) as error:
            raise SettingError(f"loader(): {error}") from None

    def check_worker_number_rationality(self) -> None:
        """Do not warn: more workers than cores is the right choice for latency-bound reads."""

    def __len__(self) -> int:
        if not isinstance(self.dataset, ShardSamples):
            return super().__len__()
        rounded = math.floor if self.drop_last else math.ceil
        shares = self.dataset.samples_per_worker()
        return sum(rounded(samples / (self.batch_size or 1)) for samples in shares)

    def start(self) -> None:
        """Make the client's mount or cache ready, unless that has been done."""
        if self._started:
            return
        self._client.start()
        self._started = True
        self._passes_since_start = 0
        prefix = self._client.location.prefix
        self._client.announce((prefix + name, size) for name, size in self._reader.index.files())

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
        """Make the next pass cold, unless no pass has warmed anything."""
        if self._passes_since_start:
            self.stop()

    def read_one_byte(self) -> None:
        """Prove, before any worker starts, that this client can read this store."""
        try:
            self._reader.connection.read(self._reader.index.name(0), 0, 1)
        finally:
            self._reader.disconnect()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.start()
        self._setup.refresh()
        self._schedule.epoch = self._next_epoch
        self._next_epoch += 1
        shares = self._samples_per_worker()
        stats = LoaderStats(
            settings=self._settings(busy_workers=len(shares) - shares.count(0)),
            cache=self._cache_state(),
            idle=self._idle_workers(shares),
            seen=np.zeros(len(self._reader.index), np.uint8),
            with_fields=self._config.fields,
            sequence_length=self._reader.index.remarks.sequence_length,
        )
        self._passes_since_start += 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*pin_memory.*")
            stats.iterator = super().__iter__()
        for listener in self.stats_listeners:
            listener(stats)
        return self._deliver(stats, shares)

    def _deliver(self, stats: LoaderStats, shares: list[int]) -> Iterator[Any]:
        """Yield the batches that workers send, keep their receipts, and audit them at the end."""
        self.open_passes += 1
        try:
            for sent in stats.iterator:
                if sent.error:
                    failure = self._client.failure()
                    raise StoreError(f"{sent.error}\n{failure}") if failure else sent.error
                np.add.at(stats.seen, sent.samples, 1)
                if not stats.work.timed_samples:
                    stats.first_batch_seconds = sent.work.read_seconds + sent.work.decode_seconds
                stats.work.add(sent.work)
                if sent.traffic is not None:
                    stats.traffic = (stats.traffic or Traffic()) + sent.traffic
                yield sent.batch
                del sent  # Its shared memory can be used again while we wait for the next batch.
        except GeneratorExit:
            raise
        except BaseException:
            shut_down(stats.iterator, at_once=True)
            self._iterator = None
            raise
        finally:
            if not self.persistent_workers:
                shut_down(stats.iterator)
            stats.iterator = None
            self.open_passes -= 1
        stats.finished = True
        if self._chooses_order:
            expected = sum(shares)
            if self.drop_last:
                expected -= sum(samples % (self.batch_size or 1) for samples in shares)
            self._audit(stats.seen, expected)
            stats.audit_ranks = self._audit_ranks

    def _samples_per_worker(self) -> list[int]:
        """Return how many samples each of this rank's workers delivers in the coming epoch."""
        if isinstance(self.dataset, ShardSamples):
            return self.dataset.samples_per_worker()
        samples: Any = self.sampler if self._chooses_order else self._reader.index
        batch_size = self.batch_size or 1
        count = max(self.num_workers, 1)
        batches, rest = divmod(len(samples), batch_size)
        # DataLoader hands the batches to its workers in turn.
        shares = [len(range(worker, batches, count)) * batch_size for worker in range(count)]
        shares[batches % count] += rest
        return shares

    def _audit(self, seen: Any, expected: int) -> None:
        repeated = np.flatnonzero(seen > 1)
        if repeated.size:
            raise AuditError(
                f"{plural(repeated.size, 'sample')} arrived more than once, "
                f"first {self._reader.describe(int(repeated[0]))}"
            )
        arrived = np.count_nonzero(seen)
        if arrived != expected:
            raise AuditError(f"{arrived:,} samples of {self._reader.uri} arrived, not {expected:,}")

    def _audit_ranks(self, seen_by_rank: list[Any]) -> None:
        seen = np.sum(seen_by_rank, axis=0)
        self._audit(seen, int(np.count_nonzero(seen)) if self.drop_last else len(seen))

    def _cache_state(self) -> CacheState:
        if self._client.cache == "unknown":
            return CacheState.UNKNOWN
        is_warm = self._client.cache == "fresh" and self._passes_since_start
        return CacheState.WARM if is_warm else CacheState.COLD

    def _idle_workers(self, shares: list[int]) -> tuple[str, str] | None:
        """Return a warning and its remedy, if some workers have nothing to read."""
        idle = shares.count(0)
        if not idle:
            return None
        if isinstance(self.dataset, ShardSamples):
            readers = len(shares) * self._config.ranks
            cause = f"{plural(self._reader.index.objects, 'shard')} for {plural(readers, 'worker')}"
            remedy = "use smaller shards or more samples"
        else:
            cause = "too few batches"
            remedy = "use more samples or smaller batches"
        return f"{idle} of {len(shares)} workers have no work ({cause})", remedy

    def _settings(self, busy_workers: int) -> LoaderSettings:
        config = self._config
        decode = config.decode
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
