"""The `S3Dataset` that the `s3_dataset` fixture gives, and the meter's view of that dataset."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..backends.base import LocalBackend, SimulatedBackend
from ..backends.location import is_s3_uri, request_cost
from ..clients import CACHE_SUFFIX, client_class, parse_client
from ..clients.base import Client, LocalPaths
from ..clients.cache import DEFAULT_SIZE, CachedClient
from ..datasets.formats import OBJECTS
from ..datasets.index import Index, Outline
from ..datasets.spec import DEFAULT_BATCH_SIZE, MAX_WORKERS
from ..loader.workers import workers_for
from ..meter.context import KnownDataset
from ..meter.options import ReadingOptions
from ..meter.reads import ReadHistory
from ..meter.recording import Sources
from ..results.errors import MissingClientError, SettingError, StoreError
from ..results.labels import BackendKind
from ..results.metrics import Figures
from ..results.result import Workload, build
from ..results.units import parse_choice, parse_count, parse_size
from ..runtime.threads import Pool
from ..simulator.conditions import Faults
from .case import CaseSpec
from .epoch_budget import BuiltInLoader, EpochBudget
from .resources import SessionResources

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from ..loader.loader import LoaderConfig, S3Loader

MAX_CONCURRENCY = 1024
"""Each request in flight takes a thread, so a mistyped number must be refused."""
_CHECK_SECONDS = 20
"""Fetching one byte takes far less, even with a slow search for credentials."""


class DatasetAccess(KnownDataset):
    """One test's access to its dataset: clients, built-in loaders, and the store's counters."""

    def __init__(
        self, resources: SessionResources, case: CaseSpec, pin_memory: bool = False
    ) -> None:
        self.resources = resources
        self.case = case
        self.pin_memory = pin_memory
        self._client_class(case.client)  # A missing client is reported before any data is made.
        self.staged = resources.stager.stage(case)
        self.backend = self.staged.backend
        self.has_shards = self.staged.format != OBJECTS
        self.order = case.access or ("sequential" if self.has_shards else "random")
        self.prefix = self.staged.location.prefix
        server = self.backend.server if isinstance(self.backend, LocalBackend) else None
        if server:
            server.take_reads()  # Discard the reads of earlier tests.
        self.reads = ReadHistory(server.take_reads if server else None)
        self.stats_listeners = []
        self._loaders: list[S3Loader] = []
        if isinstance(self.backend, SimulatedBackend):
            self.backend.set_faults(case.faults or Faults())
        self._budget = self._open_budget() if self.backend.label is BackendKind.S3 else None

    def _open_budget(self) -> EpochBudget:
        resources = self.resources
        case = self.case
        ranks = resources.ranks.size if resources.ranks else case.ranks
        by_sample = self.order == "random"
        budget = EpochBudget(resources.transfers, self.staged, by_sample, ranks, case.workers)
        if ranks > 1 and not resources.ranks:  # The ranks have yet to be started.
            resources.lend_tally()
            budget.announce_epoch()
        return budget

    @contextlib.contextmanager
    def in_use(self) -> Iterator[DatasetAccess]:
        """Point the environment at the backend, and stop the loaders afterwards."""
        with self.backend.environment(), workers_for(self.backend), contextlib.closing(self):
            if not self.reads.sees_every_client:
                self.reads.listen_between_epochs()
            yield self

    def _client_class(self, name: str) -> type[Client]:
        kind = client_class(name, self.resources.clients)
        if reason := kind.missing():
            raise MissingClientError(reason)
        settings = self.resources.settings
        has_mount = settings.mount and self.case.backend(settings) is BackendKind.S3
        if name.removesuffix(CACHE_SUFFIX) == "mount" and not has_mount:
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
        from ..loader.loader import S3Loader

        loader = S3Loader(client, self.staged.index(), config)
        loader.stats_listeners = self.stats_listeners
        self._loaders.append(loader)
        if self._budget:
            self._budget.loaders.append(BuiltInLoader(loader.batch_size or 1, _cache_size(client)))
            self._check_access(config.client_name, loader)
        return loader

    def _check_access(self, name: str, loader: S3Loader) -> None:
        """Read one byte now. Each client finds its own credentials, and some retry for minutes."""
        uri = self.staged.location.uri
        if (name, uri) in self.resources.checked_clients:
            return
        pool = Pool(1)
        try:
            loader.start()
            pool.submit(lambda _: loader.read_one_byte(), None).result(_CHECK_SECONDS)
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
        self.staged.refuse_mixture()
        if self._budget:
            self._budget.begin_epoch(options)

    def after_epoch(self, figures: Figures) -> None:
        if self._budget:
            self._budget.end_epoch(figures)

    def begin_round(self, loader: object, alone: bool) -> None:
        if self._budget:
            self._budget.turn_cold()
        for built_in in self._loaders:
            if alone or (built_in is loader and not built_in.open_passes):
                built_in.forget_caches()
            if built_in is loader:
                built_in.start()  # Mounting is no part of the loader's start-up.
        if alone:  # This comes last, or a mount's listing would use up a latency spike.
            self.backend.begin_round()

    def keys(self) -> list[str]:
        return [self.prefix + name for name in self.staged.names()]

    def outline(self) -> Outline:
        return self.staged.outline()

    def index(self) -> Index:
        return self.staged.index()

    def twin_keys(self) -> int:
        index = self.staged.index()
        return len(index) - len(set(map(index.key, range(len(index)))))

    def sources(self) -> Sources:
        """Describe where a result's data came from."""
        backend = self.backend
        faults = self.case.faults
        spec = self.staged.spec
        prices = self.resources.settings.prices
        about = spec.identity() | {"access": self.order}
        about |= {"store": backend.detail, "faults": vars(faults) if faults else None}
        if spec.source and not is_s3_uri(spec.source):
            # Only the folder's name counts, since checkouts lie in different places.
            about["source"] = Path(spec.source).resolve().name
        return Sources(
            build(Workload, about),
            backend.label,
            backend.link_bandwidth,
            (*backend.warnings, *self.staged.warnings),
            lambda requests, size: request_cost(requests, backend.detail, prices, read=size),
        )


def _cache_size(client: Client) -> float:
    """Return the bytes that a client's disk cache may hold."""
    if client.cache != "fresh":
        return 0
    default = DEFAULT_SIZE if isinstance(client, CachedClient) else math.inf
    return client.paths.cache_size or default


class S3Dataset:
    """A dataset in a bucket, and a reference loader for it. `len()` gives its samples.

    Attributes:
        uri, bucket, prefix, region, endpoint_url: Where it lies.
        client, workers: The test's place in its matrix.

    Example:
        def test_listing(s3_dataset):
            assert my_listing(s3_dataset.uri) == s3_dataset.keys
    """

    def __init__(self, access: DatasetAccess) -> None:
        self._access = access
        location = access.staged.location
        self.uri = location.uri
        self.bucket = location.bucket
        self.prefix = location.prefix
        self.region = location.region
        self.endpoint_url = location.endpoint_url
        self.client = access.case.client
        self.workers = access.case.workers

    def __repr__(self) -> str:
        return f"<S3Dataset {self.uri} on {self._access.backend.label}>"

    def __len__(self) -> int:
        return len(self._access.outline())

    @functools.cached_property
    def keys(self) -> list[str]:
        """The full keys of the data objects."""
        return self._access.keys()

    def loader(
        self,
        batch_size: int = DEFAULT_BATCH_SIZE,
        concurrency: int = 1,
        decode: bool | str | Callable[[bytes], Any] = True,
        *,
        client: str | None = None,
        client_options: Mapping[str, Any] | None = None,
        shuffle: bool | None = None,
        shuffle_buffer: int = 0,
        seed: int = 0,
        streaming: bool = False,
        cache_size: int | str | None = None,
        fields: bool = False,
        **dataloader_arguments: Any,
    ) -> DataLoader[Any]:
        """Return a DataLoader of dicts with `image`, `label` and `key`, or `input_ids` and `key`.

        Args:
            concurrency: Requests in flight for each worker.
            decode: True or "turbo", "pillow", False for bytes, or a function of bytes.
            client, client_options: Another client than the test's, and its own settings.
            shuffle, seed: A new order of samples, or of shards, in each epoch.
            shuffle_buffer: Samples to mix across shards.
            streaming: Read shards in ranges, so that memory does not grow with their size.
            cache_size: The bound on a caching client's disk cache.
            fields: Add `fields`: for each sample, a dict of its captions, masks and the like.
            dataloader_arguments: For DataLoader, such as `prefetch_factor` or `drop_last`.

        Example:
            throughput_meter.run(s3_dataset.loader(64, concurrency=8), gpu_trainer)
        """
        from ..loader.batches import DECODERS
        from ..loader.loader import LoaderConfig

        access = self._access
        name = parse_client(client, access.resources.clients) if client else self.client
        if shuffle is None:  # Objects that are read sequentially come in the order of their keys.
            shuffle = access.order == "random" or access.has_shards
        if isinstance(decode, str):
            decode = parse_choice(decode, DECODERS, "decoder")
        ranks = access.resources.ranks
        config = LoaderConfig(
            client_name=name,
            format=access.staged.format,
            access=access.order,
            workers=dataloader_arguments.pop("num_workers", self.workers),
            concurrency=_named("concurrency", parse_count, concurrency, 1, MAX_CONCURRENCY),
            streaming=streaming,
            decode="turbo" if decode is True else decode or None,
            seed=_named("seed", parse_count, seed, 0) if shuffle else None,
            shuffle_buffer=_named("shuffle_buffer", parse_count, shuffle_buffer, 0),
            rank=ranks.rank if ranks else 0,
            ranks=ranks.size if ranks else 1,
            fields=bool(fields),
            dataloader_arguments={
                "batch_size": _named("batch_size", parse_count, batch_size),
                "pin_memory": access.pin_memory,
                **dataloader_arguments,
            },
        )
        size = _named("cache_size", parse_size, cache_size) if cache_size else None

        def make(num_workers: int) -> S3Loader:
            workers = _named("num_workers", parse_count, num_workers, 0, MAX_WORKERS)
            own_client = access.client(name, client_options or {}, size)
            loader = access.loader(own_client, replace(config, workers=workers))
            loader.remake = make
            return loader

        return make(config.workers)


def _named(name: str, parse: Callable[..., int], *arguments: object) -> int:
    """Parse an argument of `loader()`, and name it in any error."""
    try:
        return parse(*arguments)
    except SettingError as error:
        raise SettingError(f"loader({name}=...): {error}") from None
