"""Puts each test's dataset on its backend, once for the whole run."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from ..backends.base import Backend
from ..backends.location import Location, is_s3_uri, split_uri
from ..backends.stores import FolderStore, Store
from ..datasets import layout
from ..datasets.cache import CachedDataset, Claims, DatasetCache
from ..datasets.formats import FOR_ANY_SAMPLE, OBJECTS, TOKENS, WRITTEN, load_format
from ..datasets.formats.tokens import Tokens
from ..datasets.index import Index, IndexCache, Outline
from ..datasets.layout import encoder_version
from ..datasets.source import Source, split_pattern
from ..datasets.spec import DEFAULT_SEQUENCE_LENGTH, DatasetSpec
from ..results.errors import DataError, MissingPartError, SettingError
from ..results.labels import BackendKind
from ..results.units import format_size, size_label
from ..results.versions import DATASETS
from ..runtime.disk import Disk
from ..runtime.progress import Progress
from ..settings import CaseSpec, SessionSettings
from ..simulator.buckets import Folder
from .backends import BackendPool, RunFolders
from .transfers import TransferBudget

if TYPE_CHECKING:
    from ..ranks.group import RankGroup

_log = logging.getLogger(__name__)
_TOKEN_SHARD = 2**19
"""128 sequences of the default length, so that small datasets have work for many workers."""
_MOTO_SPILLS = 5 * 10**6
"""moto keeps a larger object in a temporary file."""


class Extent(NamedTuple):
    size: int
    objects: int
    samples: int | None
    """None for shards that were never indexed."""

    @classmethod
    def of(cls, index: Outline) -> Extent:
        return cls(int(index.sizes.sum()), index.objects, len(index))


@dataclass
class StagedDataset:
    """A dataset on a backend, ready to be read."""

    backend: Backend
    location: Location
    format: str
    spec: DatasetSpec
    names: Callable[[], list[str]]
    index: Callable[[], Index]
    """Cached. For a source's shards, the first call reads them."""
    outline: Callable[[], Outline]
    """Cached. The index, unless the format tells its counts more cheaply."""
    extent: Callable[[], Extent]
    """As far as it is known without reading from the store."""
    warnings: list[str]
    reuse: Callable[[], bool] = lambda: True
    """Called for each later test. Returns False if the dataset must be staged again."""
    estimate_samples: Callable[[int], int | None] = lambda most: None
    """For shards that were never indexed. Cached. Reads one, of at most that many bytes."""


class DatasetStager:
    def __init__(
        self,
        settings: SessionSettings,
        backends: BackendPool,
        transfers: TransferBudget,
        progress: Progress,
        ranks: RankGroup | None,
    ) -> None:
        self._settings, self._progress = settings, progress
        self._backends, self._transfers, self._ranks = backends, transfers, ranks
        self._staged: dict[object, StagedDataset] = {}
        self._claims = Claims()
        self.folders = RunFolders(settings)
        data = Disk.for_data(settings.data_dir)
        self._indexes = IndexCache(FolderStore(data.folder / "indexes", data))
        if ranks and not ranks.rank:
            transfers.read.borrow()

    def close(self) -> None:
        self._claims.close()
        self._transfers.read.close()
        self.folders.close()

    def _home(self, case: CaseSpec, spec: DatasetSpec) -> Backend:
        label = size_label(spec.shard_size) if spec.shard_size else OBJECTS
        return self._backends.home(case.backend(self._settings), case.client, label)

    def open_source(
        self,
        text: str,
        format: str | None,
        limit: int | None,
        readers: int = 1,
        tokens: Tokens | None = None,
    ) -> tuple[Source, Backend | None]:
        self.folders.open()
        if is_s3_uri(text):
            bucket, path = split_uri(text)
            folder, pattern = split_pattern(path)
            backend = self._backends.bucket(bucket, folder, read_only=True)
            account = self._transfers.account(backend, readers)
            return Source(backend.store, pattern, format, limit, account, tokens), backend
        folder, pattern = (text, None) if os.path.isdir(text) else split_pattern(text)
        if not os.path.isdir(folder or "."):
            raise SettingError(f"the source {text} is neither a folder nor an s3:// prefix")
        store = FolderStore(Path(folder).resolve())
        return Source(store, pattern, format, limit, tokens=tokens), None

    def index_of(self, source: Source, to_repack: bool = False) -> Index:
        return source.index(self._progress, self._indexes, to_repack)

    def stage(self, case: CaseSpec) -> StagedDataset:
        self.folders.open()
        spec = self._spec(case)
        key = (
            spec,
            case.backend(self._settings),
            "{client}" in (self._settings.bucket or "") and case.client,
        )
        if self._ranks and self._ranks.rank:
            self._ranks.gather(None, patient=True)  # rank 0 builds, and the others then find it
        known = self._staged.get(key)
        if not known or not known.backend.alive or not known.reuse():
            _log.debug("staging %s", spec)
            self._staged[key] = (
                self._stage_source(case, spec) if spec.source else self._synthesize(case, spec)
            )
        if self._ranks and not self._ranks.rank:
            self._ranks.gather(None, patient=True)
        if self._ranks:
            self._ranks.gather(None, patient=True)  # on other machines, local data is built again
        return self._staged[key]

    def _spec(self, case: CaseSpec) -> DatasetSpec:
        spec = replace(case.dataset, shard_size=case.shard_size, repack=case.relaid)
        if spec.source and not spec.repack:
            return spec
        spec = _laid_out(spec)
        ranks = self._ranks.size if self._ranks else case.ranks
        return spec.sized_for(
            max(case.workers, 1) * ranks,
            case.measured and case.backend(self._settings) != BackendKind.MOTO,
        )

    def _synthesize(self, case: CaseSpec, spec: DatasetSpec) -> StagedDataset:
        identity = spec.identity() | {"encoder": encoder_version(spec.has_tokens)}
        return self._from_cache(
            self._home(case, spec), spec, identity, lambda: layout.plan_synthetic(spec)
        )

    def _stage_source(self, case: CaseSpec, spec: DatasetSpec) -> StagedDataset:
        assert spec.source
        indexers = self._ranks.size if self._ranks and not spec.repack else 1
        tokens = Tokens(spec.sequence_length, spec.dtype) if spec.has_tokens else None
        source, backend = self.open_source(
            spec.source, None if spec.repack else spec.format, spec.samples, indexers, tokens
        )
        # With the version, since an earlier one read some sources' labels wrongly.
        identity = spec.identity() | {"fingerprint": source.fingerprint, "rules": DATASETS.version}
        if spec.repack:
            staged = self._from_cache(
                self._home(case, spec),
                spec,
                identity,
                lambda: layout.plan_repack(
                    source, self.index_of(source, to_repack=True), str(spec.format), spec.shard_size
                ),
            )
            return _with_warnings(staged, source)
        if case.backend(self._settings) == BackendKind.SIMULATED and _can_serve(source):
            backend = self._backends.simulator(Path(source.store.uri), is_source=True)
        if backend is None:
            home = self._home(case, spec)
            staged = self._from_cache(home, replace(spec, format=source.format), identity, source)
            return _with_warnings(staged, source)
        index = functools.cache(lambda: self._shared(self.index_of(source)))

        @functools.cache
        def outline() -> Outline:
            if index.cache_info().currsize or not source.is_counted:
                return index()
            return source.outline(self._progress, self._indexes)

        def names() -> list[str]:
            kept = outline().objects if spec.samples else None
            return [item.name for item in source.objects[:kept]]

        def extent() -> Extent:
            if source.format == OBJECTS:
                return Extent(source.size, len(source.objects), len(source.objects))
            with contextlib.suppress(MissingPartError, DataError):  # a loader may read it still
                if outline.cache_info().currsize or source.is_known(self._indexes):
                    return Extent.of(outline())
                if index.cache_info().currsize:
                    return Extent.of(index())
            return Extent(source.size, len(source.objects), None)

        return StagedDataset(
            backend,
            backend.location,
            source.format,
            spec,
            names,
            index,
            outline,
            extent,
            source.warnings,
            estimate_samples=functools.cache(source.estimate_samples),
        )

    def _from_cache(
        self,
        backend: Backend,
        spec: DatasetSpec,
        identity: dict[str, object],
        content: Callable[[], layout.Plan] | Source,
    ) -> StagedDataset:
        def build(store: Store) -> Index:
            if isinstance(content, Source):
                index = self.index_of(content)
                self._before_upload(backend, int(index.sizes.sum()), index.objects)
                layout.copy(content, index, store, self._progress)
                return index
            plan = content()
            self._before_upload(backend, plan.size, plan.objects)
            return layout.write(plan, store, self._progress)

        is_private = backend.label is BackendKind.MOTO  # `clean` cannot reach a run's own moto.
        cache = DatasetCache(backend.store, None if is_private else self._claims)
        found = cache.get(identity, build)
        index = self._shared(found.index)
        cached = CachedDataset(found.folder, index)
        return StagedDataset(
            backend,
            backend.location.under(found.folder),
            str(spec.format),
            spec,
            lambda: [index.name(number) for number in range(index.objects)],
            lambda: index,
            lambda: index,
            lambda: Extent.of(index),
            [],
            lambda: cache.reuse(cached),
        )

    def _before_upload(self, backend: Backend, size: int, objects: int) -> None:
        self._transfers.announce_upload(backend, size, objects)
        if backend.label is not BackendKind.MOTO:
            return
        if size / objects > _MOTO_SPILLS:
            Disk.temporary().require(size, "moto's copy of a dataset")
        elif size > (memory := psutil.virtual_memory().total):
            raise SettingError(
                f"moto keeps a dataset in memory, and this one is {format_size(size)} on a machine "
                f"with {format_size(memory)}; use fewer samples"
            )

    def _shared(self, index: Index) -> Index:
        with Disk.temporary().writing():
            return index.shared_through(self.folders.new_folder())


def _with_warnings(copy: StagedDataset, source: Source) -> StagedDataset:
    """Add the source's warnings. If the copy was already there, the source was not counted."""
    source.warn_if_too_few(len(copy.index()))
    return replace(copy, warnings=source.warnings)


def _laid_out(spec: DatasetSpec) -> DatasetSpec:
    """With the format and the shard size that it is to be written in."""
    format, size = spec.format, spec.shard_size
    if spec.has_tokens:
        format = TOKENS
        if not spec.source:
            length = spec.sequence_length or DEFAULT_SEQUENCE_LENGTH
            spec = replace(spec, sequence_length=length, sample_size=2 * length)
    if not size and not spec.repack and format not in (None, OBJECTS):
        size = _TOKEN_SHARD if spec.has_tokens else 16 * 10**6
    if not size:
        return replace(spec, format=OBJECTS)
    format = "tar" if format is None or format == OBJECTS else format
    if format not in (TOKENS, *(known := WRITTEN if spec.source else FOR_ANY_SAMPLE)):
        raise SettingError(f"{format} is only read, from a source; we write {', '.join(known)}")
    load_format(format)
    return replace(spec, format=format, shard_size=size)


def _can_serve(source: Source) -> bool:
    """The simulator follows no link out of its folder, so a folder with such links is copied."""
    folder = Folder(source.store.uri)
    return all(folder.find(item.name) for item in source.files())
