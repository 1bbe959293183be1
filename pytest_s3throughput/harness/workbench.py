"""Servers and datasets that outlive a single test."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..backends.base import Backend
from ..backends.moto import MotoBackend
from ..backends.s3 import S3Backend
from ..backends.simulated import SimulatedBackend
from ..backends.simulator.folder import Folder
from ..backends.stores import FolderStore, Store
from ..clients.base import Client
from ..datasets import layout
from ..datasets.formats import OBJECTS, load_format
from ..datasets.index import Index
from ..datasets.shelf import Shelf, Shelved
from ..datasets.source import Source, split_pattern
from ..datasets.spec import Spec
from ..datasets.synthetic import encoder_version
from ..errors import SettingError
from ..location import Location, as_folder, is_s3_uri, split_uri
from ..progress import Progress
from ..units import format_size, plural, size_label
from ..verdict.cost import STORAGE_PRICE, request_cost
from .machine import describe_machine
from .settings import Case, Settings

if TYPE_CHECKING:
    from ..measure.team import Team

_UPLOAD_PART = 8 * 2**20


@dataclass
class Placed:
    """A dataset on a backend, ready to be read."""

    backend: Backend
    location: Location
    format: str
    spec: Spec
    names: Callable[[], list[str]]
    index: Callable[[], Index]
    """Cached. For a source's shards, the first call reads them."""
    warnings: list[str]
    is_intact: Callable[[], bool] = lambda: True


class Workbench:
    def __init__(
        self,
        settings: Settings,
        progress: Progress | None = None,
        registered: Mapping[str, type[Client]] | None = None,
        team: Team | None = None,
    ) -> None:
        self.settings, self.progress = settings, progress or Progress()
        self.registered, self.team = registered or {}, team
        self.checked_clients: set[tuple[str, str]] = set()
        self._backends: dict[object, Backend] = {}
        self._placed: dict[object, Placed] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="s3throughput-")

    @functools.cached_property
    def machine(self) -> dict[str, Any]:
        return describe_machine(self.settings.environment)

    def server_pids(self) -> list[int]:
        return [pid for backend in list(self._backends.values()) for pid in backend.pids]

    def close(self) -> None:
        for backend in self._backends.values():
            backend.stop()
        self._scratch.cleanup()

    def _backend(self, key: object, start: Callable[[], Backend]) -> Backend:
        if key not in self._backends or not self._backends[key].alive:
            self._backends[key] = start()
        return self._backends[key]

    def _simulator(self, folder: Path) -> Backend:
        profile = self.settings.latency.limited_to(self.settings.bandwidth)
        return self._backend(folder, lambda: SimulatedBackend(folder, profile))

    def bucket(self, name: str, prefix: str, read_only: bool = False) -> Backend:
        settings = self.settings
        return self._backend(
            (name, prefix, read_only),
            lambda: S3Backend(
                name,
                as_folder(prefix),
                region=settings.region,
                endpoint_url=settings.endpoint_url,
                profile=settings.profile,
                unsigned=settings.unsigned and read_only,
                read_only=read_only,
            ),
        )

    def _home(self, case: Case, spec: Spec) -> Backend:
        """The backend on which the plugin's own datasets lie."""
        kind = case.backend(self.settings)
        if kind == "moto":
            return self._backend("moto", MotoBackend)
        if kind == "simulated":
            folder = self.settings.data_dir / "datasets"
            folder.mkdir(parents=True, exist_ok=True)
            return self._simulator(folder)
        label = size_label(spec.shard_size) if spec.shard_size else OBJECTS
        return self.bucket(*self.settings.home_of(case.client, label))

    def open_source(
        self, text: str, format: str | None, limit: int | None
    ) -> tuple[Source, Backend | None]:
        if is_s3_uri(text):
            bucket, path = split_uri(text)
            folder, pattern = split_pattern(path)
            backend = self.bucket(bucket, folder, read_only=True)
            return Source(backend.store, pattern, format, limit), backend
        folder, pattern = (text, None) if os.path.isdir(text) else split_pattern(text)
        if not os.path.isdir(folder or "."):
            raise SettingError(f"the source {text} is neither a folder nor an s3:// prefix")
        return Source(FolderStore(Path(folder).resolve()), pattern, format, limit), None

    def index_of(self, source: Source) -> Index:
        def announce(size: int) -> None:
            if is_s3_uri(source.store.uri):
                self._allow(f"indexing {source.store.uri} reads", size)
                self.progress.say(
                    f"reading {format_size(size)} of {source.store.uri} once, to index it"
                )

        return source.index(
            self.progress, FolderStore(self.settings.data_dir / "indexes"), announce
        )

    def place(self, case: Case) -> Placed:
        spec = self._spec(case)
        key = (
            spec,
            case.backend(self.settings),
            "{client}" in (self.settings.bucket or "") and case.client,
        )
        if self.team and self.team.rank:
            self.team.gather(None, patient=True)  # rank 0 builds, and the others then find it
        known = self._placed.get(key)
        if not known or not known.backend.alive or not known.is_intact():
            self._placed[key] = (
                self._place_source(case, spec) if spec.source else self._synthesize(case, spec)
            )
        if self.team and not self.team.rank:
            self.team.gather(None, patient=True)
        if self.team:
            self.team.gather(None, patient=True)  # on other machines, local data is built again
        return self._placed[key]

    def _spec(self, case: Case) -> Spec:
        asked = {name: value for name, value in case.dataset.items() if name != "access"}
        spec = Spec(**asked, shard_size=case.shard_size, repack=case.relaid)
        if spec.source and not spec.repack:
            return spec
        if not spec.shard_size and not case.relaid and spec.format not in (None, OBJECTS):
            spec = replace(spec, shard_size=16 * 10**6)
        shard_format = "tar" if spec.format in (None, OBJECTS) else spec.format
        spec = replace(spec, format=shard_format if spec.shard_size else OBJECTS)
        if spec.shard_size:
            load_format(str(spec.format))
        ranks = self.team.size if self.team else case.ranks
        return spec.sized_for(
            max(case.workers, 1) * ranks, case.measured and case.backend(self.settings) != "moto"
        )

    def _synthesize(self, case: Case, spec: Spec) -> Placed:
        identity = spec.identity() | {"encoder": encoder_version()}
        return self._shelve(
            self._home(case, spec), spec, identity, lambda: layout.plan_synthetic(spec)
        )

    def _place_source(self, case: Case, spec: Spec) -> Placed:
        assert spec.source
        source, backend = self.open_source(
            spec.source, None if spec.repack else spec.format, spec.samples
        )
        identity = spec.identity() | {"fingerprint": source.fingerprint}
        if spec.repack:
            placed = self._shelve(
                self._home(case, spec),
                spec,
                identity,
                lambda: layout.plan_repack(
                    source, self.index_of(source), str(spec.format), spec.shard_size
                ),
            )
            return replace(placed, warnings=source.warnings)
        if case.backend(self.settings) == "simulated" and _can_serve(source):
            backend = self._simulator(Path(source.store.uri))
        if backend is None:
            home = self._home(case, spec)
            return self._shelve(home, replace(spec, format=source.format), identity, source)
        index = functools.cache(lambda: self._shared(self.index_of(source)))

        def names() -> list[str]:
            kept = index().objects if spec.samples else None
            return [item.name for item in source.objects[:kept]]

        return Placed(backend, backend.location, source.format, spec, names, index, source.warnings)

    def _shelve(
        self,
        backend: Backend,
        spec: Spec,
        identity: dict[str, Any],
        content: Callable[[], layout.Plan] | Source,
    ) -> Placed:
        def build(store: Store) -> Index:
            if isinstance(content, Source):
                index = self.index_of(content)
                self.announce_upload(backend, int(index.sizes.sum()), index.objects)
                layout.copy(content, index, store, self.progress)
                return index
            plan = content()
            self.announce_upload(backend, plan.size, plan.objects)
            return layout.write(plan, store, self.progress)

        shelf = Shelf(backend.store)
        found = shelf.get(identity, build)
        index = self._shared(found.index)
        shelved = Shelved(found.folder, index)
        return Placed(
            backend,
            backend.location.under(found.folder),
            str(spec.format),
            spec,
            lambda: [index.name(number) for number in range(index.objects)],
            lambda: index,
            content.warnings if isinstance(content, Source) else [],
            lambda: shelf.is_intact(shelved),
        )

    def _shared(self, index: Index) -> Index:
        return index.shared_through(Path(tempfile.mkdtemp(dir=self._scratch.name)))

    def _allow(self, what: str, size: int) -> None:
        if size > self.settings.max_transfer:
            raise SettingError(
                f"{what} {format_size(size)}, above the cap of "
                f"{format_size(self.settings.max_transfer)}; use fewer samples (--s3-samples), "
                "or raise --s3-max-transfer"
            )

    def announce_upload(self, backend: Backend, size: int, objects: int) -> None:
        if backend.label != "s3":
            return
        self._allow(f"the upload to {backend.location.uri} would be", size)
        in_parts = size / objects > _UPLOAD_PART
        requests = 3 + (3 * objects + size // _UPLOAD_PART if in_parts else objects)
        cost = request_cost({"PUT": requests}, backend.detail, self.settings.prices)
        self.progress.say(
            f"uploading {format_size(size)} in {plural(objects, 'object')} to "
            f"{backend.location.uri}: about {requests:,} requests, ${cost:.4f} once and "
            f"${size / 1e9 * STORAGE_PRICE:.4f} a month at S3's prices"
        )


def _can_serve(source: Source) -> bool:
    """The simulator follows no link out of its folder, so a folder with such links is copied."""
    folder = Folder(source.store.uri)
    return all(folder.find(item.name) for item in source.objects)
