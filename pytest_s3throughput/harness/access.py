"""One test's access to its dataset: clients, built-in loaders, and the store's counters."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import TYPE_CHECKING

from ..model.errors import MissingClientError, StoreError
from ..model.labels import BackendKind
from ..model.metrics import Figures
from ..model.result import build
from ..model.setup import Workload
from ..model.traffic import Served, Traffic
from ..runtime.threads import Pool
from ..storage.backends.base import LocalBackend
from ..storage.backends.simulated import SimulatedBackend
from ..storage.backends.simulator.conditions import Faults
from ..storage.clients import CACHE_SUFFIX, client_class
from ..storage.clients.base import Client, LocalPaths
from ..storage.clients.cache import DEFAULT_SIZE, CachedClient
from ..storage.location import is_s3_uri
from ..storage.prices import request_cost
from ..storage.tap import Sent
from ..workloads.datasets.formats import OBJECTS
from ..workloads.datasets.index import Index
from ..workloads.datasets.outline import Outline
from ..workloads.inspection.reads import ReadHistory
from ..workloads.loading.leftovers import workers_for
from ..workloads.reading.context import KnownDataset
from ..workloads.reading.options import ReadingOptions
from .epoch_budget import BuiltInLoader, EpochBudget
from .measurement import Sources
from .resources import SessionResources
from .settings import CaseSpec

if TYPE_CHECKING:
    from ..workloads.loading.loader import LoaderConfig, S3Loader

_CHECK_SECONDS = 20


class DatasetAccess(KnownDataset):
    def __init__(
        self, resources: SessionResources, case: CaseSpec, pin_memory: bool = False
    ) -> None:
        self.resources, self.case, self.pin_memory = resources, case, pin_memory
        self._client_class(case.client)
        self.staged = resources.stager.stage(case)
        self.backend = self.staged.backend
        self.has_shards = self.staged.format != OBJECTS
        self.order = case.access or ("sequential" if self.has_shards else "random")
        self.prefix = self.staged.location.prefix
        server = self.backend.server if isinstance(self.backend, LocalBackend) else None
        if server:
            server.take_reads()  # Those were an earlier test's.
        self.reads = ReadHistory(server.take_reads if server else None)
        self.stats_listeners = []
        self._loaders: list[S3Loader] = []
        if isinstance(self.backend, SimulatedBackend):
            self.backend.set_faults(case.faults or Faults())
        self._budget = self._open_budget() if self.backend.label is BackendKind.S3 else None

    def _open_budget(self) -> EpochBudget:
        resources, case = self.resources, self.case
        ranks = resources.ranks.size if resources.ranks else case.ranks
        by_sample = self.order == "random"
        budget = EpochBudget(resources.transfers, self.staged, by_sample, ranks, case.workers)
        if ranks > 1 and not resources.ranks:  # they are yet to be started
            resources.lend_tally()
            budget.announce_epoch()
        return budget

    @contextlib.contextmanager
    def in_use(self) -> Iterator[DatasetAccess]:
        """Points the environment at the backend, and stops the loaders afterwards."""
        with self.backend.environment(), workers_for(self.backend), contextlib.closing(self):
            if not self.reads.sees_every_client:
                self.reads.listen_between_epochs()
            yield self

    def _client_class(self, name: str) -> type[Client]:
        kind, settings = client_class(name, self.resources.clients), self.resources.settings
        if reason := kind.missing():
            raise MissingClientError(reason)
        if name.removesuffix(CACHE_SUFFIX) == "mount" and not (
            settings.mount and self.case.backend(settings) is BackendKind.S3
        ):
            raise MissingClientError(
                "the mount client needs --s3-mount=FOLDER, and the --s3-bucket or s3:// source "
                "that is mounted there"
            )
        return kind

    def client(self, name: str, options: Mapping[str, object], cache_size: int | None) -> Client:
        settings = self.resources.settings
        client = self._client_class(name)(self.staged.location, **options)
        client.paths = LocalPaths(
            settings.mount, settings.cache_dir, cache_size or settings.cache_size
        )
        return CachedClient(client) if name.endswith(CACHE_SUFFIX) else client

    def loader(self, client: Client, config: LoaderConfig) -> S3Loader:
        from ..workloads.loading.loader import S3Loader

        loader = S3Loader(client, self.staged.index(), config)
        loader.stats_listeners = self.stats_listeners
        self._loaders.append(loader)
        if self._budget:
            self._budget.loaders.append(BuiltInLoader(loader.batch_size or 1, _room_of(client)))
            self._check(config.client_name, loader)
        return loader

    def _check(self, name: str, loader: S3Loader) -> None:
        """Each client finds credentials in its own way, and some retry for minutes."""
        if (name, uri := self.staged.location.uri) in self.resources.checked_clients:
            return
        pool = Pool(1)
        try:
            loader.start()
            pool.submit(lambda _: loader.read_one_sample(), None).result(_CHECK_SECONDS)
        except futures.TimeoutError:
            raise StoreError(f"{name} read nothing of {uri} in {_CHECK_SECONDS} s") from None
        except StoreError as error:
            raise StoreError(f"{name}: {error}") from None
        finally:
            pool.close()
            loader.stop()
        self.resources.checked_clients.add((name, uri))

    def close(self) -> None:
        self.reads.close()
        while self._loaders:
            self._loaders.pop().stop()

    def plan_reading(self, options: ReadingOptions, fewest_rounds: int, most_rounds: int) -> None:
        if self._budget:
            self._budget.plan(options, fewest_rounds, most_rounds)

    def before_epoch(self, options: ReadingOptions) -> None:
        if self._budget:
            self._budget.begin_epoch(options)

    def after_epoch(self, figures: Figures) -> None:
        if self._budget:
            self._budget.end_epoch(figures)

    def begin_round(self, loader: object, alone: bool) -> None:
        if self._budget:
            self._budget.turn_cold()
        for own in self._loaders:
            if alone or (own is loader and not own.open_passes):
                own.forget_caches()
            if own is loader:
                own.start()  # mounting is not the loader's start-up
        if alone:  # only now, or a mount's listing would use up a spike
            self.backend.begin_round()

    def keys(self) -> list[str]:
        return [self.prefix + name for name in self.staged.names()]

    def outline(self) -> Outline:
        return self.staged.outline()

    def traffic(self) -> Traffic | None:
        return self.backend.traffic()

    def served(self, seconds: float) -> list[Served]:
        return self.backend.served(seconds)

    def reseed(self, number: int) -> None:
        self.backend.reseed(number)

    def take_log(self) -> list[Sent] | None:
        return self.backend.take_log()

    def without_latency(self) -> contextlib.AbstractContextManager[None] | None:
        return self.backend.without_latency()

    def index(self) -> Index:
        return self.staged.index()

    def twin_keys(self) -> int:
        index = self.staged.index()
        return len(index) - len(set(map(index.key, range(len(index)))))

    def sources(self) -> Sources:
        backend, faults, spec = self.backend, self.case.faults, self.staged.spec
        prices = self.resources.settings.prices
        about = spec.identity() | {"format": self.staged.format, "access": self.order}
        about |= {"store": backend.detail, "faults": faults and vars(faults)}
        if spec.source and not is_s3_uri(spec.source):
            about["source"] = Path(spec.source).resolve().name  # checkouts lie in different places
        return Sources(
            build(Workload, about),
            backend.label,
            backend.link_bandwidth,
            (*backend.warnings, *self.staged.warnings),
            lambda requests, size: request_cost(requests, backend.detail, prices, read=size),
        )


def _room_of(client: Client) -> float:
    """The bytes that its disk cache may hold."""
    if client.cache != "fresh":
        return 0
    return client.paths.cache_size or (
        DEFAULT_SIZE if isinstance(client, CachedClient) else math.inf
    )
