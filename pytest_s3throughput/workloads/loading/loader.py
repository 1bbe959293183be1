"""The DataLoader that `s3_dataset.loader()` returns. Every pass audits itself."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from ...meter.torch_internals import shut_down
from ...model.errors import AuditError, SettingError, StoreError
from ...model.labels import CacheState
from ...model.redaction import public_options, redact
from ...model.setup import LoaderSettings
from ...model.traffic import Traffic
from ...model.units import plural
from ...storage.clients.base import Client
from ..datasets.formats import OBJECTS
from ..datasets.index import Index
from ..reading.stats import LoaderStats, ReportsStats
from . import workers
from .batches import Assembler
from .datasets import RandomSamples, RankSampler, Schedule, ShardSamples
from .reader import Reader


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
