"""What the `s3_dataset` fixture gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from concurrent import futures
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..backends.simulated import SimulatedBackend
from ..backends.simulator.conditions import Faults
from ..clients import CACHE_SUFFIX, client_class, parse_client
from ..clients.base import Client, LocalPaths
from ..clients.cache import CachedClient
from ..datasets.formats import OBJECTS
from ..datasets.spec import DEFAULT_BATCH_SIZE
from ..errors import MissingClientError, SettingError, StoreError
from ..ledger import Ledger, Traffic
from ..location import is_s3_uri
from ..threads import Pool
from ..units import parse_choice, parse_count, parse_size
from .settings import Case
from .workbench import Workbench

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from ..loading.loader import S3Loader

_CHECK_SECONDS = 20
MAX_CONCURRENCY = 1024


def require_client(name: str, bench: Workbench, backend: str) -> type[Client]:
    kind = client_class(name, bench.registered)
    if reason := kind.missing():
        raise MissingClientError(reason)
    if name.removesuffix(CACHE_SUFFIX) == "mount" and not (
        bench.settings.mount and backend == "s3"
    ):
        raise MissingClientError(
            "the mount client needs --s3-mount=FOLDER, and the --s3-bucket or s3:// source "
            "that is mounted there"
        )
    return kind


class S3Dataset:
    """A dataset in a bucket, and a reference loader for it."""

    def __init__(self, bench: Workbench, case: Case) -> None:
        require_client(case.client, bench, case.backend(bench.settings))
        self._bench, self._case = bench, case
        self._placed = placed = bench.place(case)
        self._backend = placed.backend
        self._ledger = Ledger()
        self._loaders: list[S3Loader] = []
        self._wants_pinned = False
        self._access = case.dataset.get("access") or (
            "random" if placed.format == OBJECTS else "sequential"
        )
        self.uri = placed.location.uri
        self.bucket = placed.location.bucket
        self.prefix = placed.location.prefix
        self.region = placed.location.region
        self.endpoint_url = placed.location.endpoint_url
        self.client = case.client
        self.workers = case.workers
        if isinstance(self._backend, SimulatedBackend):
            self._backend.set_faults(case.faults or Faults())

    def __repr__(self) -> str:
        return f"<S3Dataset {self.uri} on {self._backend.label}>"

    def __len__(self) -> int:
        return len(self._placed.index())

    @functools.cached_property
    def keys(self) -> list[str]:
        """The full keys of the data objects."""
        return [self.prefix + name for name in self._placed.names()]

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
        **dataloader_arguments: Any,
    ) -> DataLoader[Any]:
        """A DataLoader of dicts with `image`, `label` and `key`. See docs/reference.md."""
        from ..loading.decode import DECODERS
        from ..loading.loader import Recipe, S3Loader

        name = parse_client(client, self._bench.registered) if client else self.client
        if shuffle is None:  # objects read 'sequentially' come in the order of their keys
            shuffle = self._access == "random" or self._placed.format != OBJECTS
        if isinstance(decode, str):
            decode = parse_choice(decode, DECODERS, "decoder")
        team = self._bench.team
        recipe = Recipe(
            client_name=name,
            format=self._placed.format,
            access=self._access,
            concurrency=_named("concurrency", parse_count, concurrency, 1, MAX_CONCURRENCY),
            streaming=streaming,
            decode="turbo" if decode is True else decode or None,
            seed=_named("seed", parse_count, seed, 0) if shuffle else None,
            shuffle_buffer=_named("shuffle_buffer", parse_count, shuffle_buffer, 0),
            rank=team.rank if team else 0,
            ranks=team.size if team else 1,
            passed_on={
                "batch_size": _named("batch_size", parse_count, batch_size),
                "num_workers": self.workers,
                "pin_memory": self._wants_pinned,
                **dataloader_arguments,
            },
        )
        size = _named("cache_size", parse_size, cache_size) if cache_size else None
        reader = self._client(name, client_options or {}, size)
        loader = S3Loader(reader, self._placed.index(), recipe, self._ledger)
        self._loaders.append(loader)
        if self._backend.label == "s3" and (name, self.uri) not in self._bench.checked_clients:
            self._check(name, loader)
        return loader

    def _client(self, name: str, options: Mapping[str, Any], cache_size: int | None) -> Client:
        settings = self._bench.settings
        kind = require_client(name, self._bench, self._case.backend(settings))
        client = kind(self._placed.location, **options)
        client.paths = LocalPaths(
            settings.mount, settings.cache_dir, cache_size or settings.cache_size
        )
        return CachedClient(client) if name.endswith(CACHE_SUFFIX) else client

    def _check(self, name: str, loader: S3Loader) -> None:
        """Each client finds credentials in its own way, and some retry for minutes."""
        pool = Pool(1)
        try:
            loader.start()
            pool.submit(lambda _: loader.read_one_sample(), None).result(_CHECK_SECONDS)
        except futures.TimeoutError:
            raise StoreError(f"{name} read nothing of {self.uri} in {_CHECK_SECONDS} s") from None
        except StoreError as error:
            raise StoreError(f"{name}: {error}") from None
        finally:
            pool.close()
            loader.stop()
        self._bench.checked_clients.add((name, self.uri))

    def _close(self) -> None:
        for loader in self._loaders:
            loader.stop()
        self._loaders.clear()

    def _begin_round(self, loader: Any) -> None:
        self._backend.begin_round()
        for own in self._loaders:
            own.forget_caches()
        if any(loader is own for own in self._loaders):
            loader.start()  # mounting is not the loader's start-up

    def _traffic(self) -> Traffic | None:
        return self._backend.traffic()

    def _sample_bytes(self) -> int:
        return int(self._placed.index().lengths.sum())

    def _twin_keys(self) -> int:
        index = self._placed.index()
        return len(index) - len(set(map(index.key, range(len(index)))))

    def _workload(self) -> dict[str, Any]:
        identity = self._placed.spec.identity()
        if (source := identity.get("source")) and not is_s3_uri(source):
            identity["source"] = Path(source).resolve().name  # checkouts lie in different places
        return identity | {
            "format": self._placed.format,
            "access": self._access,
            "store": self._backend.detail,
            "faults": self._case.faults and vars(self._case.faults),
        }


def _named(name: str, parse: Callable[..., int], *arguments: Any) -> int:
    try:
        return parse(*arguments)
    except SettingError as error:
        raise SettingError(f"loader({name}=...): {error}") from None
