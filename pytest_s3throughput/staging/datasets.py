"""Puts each test's dataset on its backend, once for the whole run.

A source is read in place where a backend can serve it. Synthetic data, and a source that is
repacked or must be copied, is written into the backend's cache of datasets.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from ..backends.base import Backend
from ..backends.location import Location, is_s3_uri, split_uri
from ..backends.stores import FolderStore, Store
from ..datasets import layout
from ..datasets.cache import Claims, DatasetCache
from ..datasets.formats import FOR_ANY_SAMPLE, OBJECTS, TOKENS, WRITTEN, load_format
from ..datasets.formats.records import Tokens
from ..datasets.index import Index, IndexCache, Outline
from ..datasets.selection import split_pattern
from ..datasets.source import Source
from ..datasets.spec import DEFAULT_SEQUENCE_LENGTH, DatasetSpec
from ..results.errors import DataError, MissingPartError, SettingError
from ..results.labels import BackendKind
from ..results.units import format_size, size_label
from ..results.versions import DATASETS
from ..runtime.disk import Disk
from ..runtime.progress import Progress
from ..settings import SessionSettings
from ..simulator.buckets import Folder
from .backends import BackendPool, RunFolders
from .case import CaseSpec
from .transfers import TransferBudget

if TYPE_CHECKING:
    from ..ranks import RankGroup

_log = logging.getLogger(__name__)
_DEFAULT_SHARD_SIZE = 16 * 10**6
_DEFAULT_TOKEN_SHARD_SIZE = 2**19
"""Both hold about 128 default samples, so that small datasets have work for many workers."""
_MOTO_SPILLS = 5 * 10**6
"""moto keeps a larger object in a temporary file, and not in memory."""


class Extent(NamedTuple):
    size: int
    objects: int
    samples: int | None
    """None for shards that have not been counted."""


@dataclass
class StagedDataset:
    """A dataset on a backend: one that the plugin wrote, or a source that is read where it lies."""

    stager: DatasetStager
    backend: Backend
    location: Location
    spec: DatasetSpec
    warnings: list[str] = field(default_factory=list)
    source: Source | None = None
    """The source, if it is read in place. Its shards are read only if a test needs the counts."""
    known_index: Index | None = None
    known_outline: Outline | None = None
    reuse: Callable[[], bool] = lambda: True
    """Prepares for another test, or returns False if the dataset must be staged again."""

    @property
    def format(self) -> str:
        return str(self.spec.format)

    def refuse_mixture(self) -> None:
        """Raise if it holds several formats. Only a script, which is not audited, may read that."""
        if self.source:
            self.source.refuse_mixture()

    def index(self) -> Index:
        """Return the index. The first call may read every shard."""
        if self.known_index is None:
            assert self.source
            self.refuse_mixture()
            self.known_index = self.stager.shared(self.stager.index_of(self.source))
        return self.known_index

    def outline(self) -> Outline:
        """Return the index, or just the counts if the format tells them more cheaply."""
        if self.known_outline is None:
            self.refuse_mixture()
            if self.source and self.source.is_counted and self.known_index is None:
                self.known_outline = self.stager.outline_of(self.source)
            else:
                self.known_outline = self.index()
        return self.known_outline

    def names(self) -> list[str]:
        """Return the names of the data objects."""
        self.refuse_mixture()
        if self.source and not self.spec.samples:  # With a limit, only counting finds the objects.
            return [item.name for item in self.source.objects]
        outline = self.outline()
        return [outline.name(number) for number in range(outline.objects)]

    def extent(self) -> Extent:
        """Return as much of its extent as is known without reading the data."""
        source = self.source
        if source and source.format == OBJECTS:
            return Extent(source.size, len(source.objects), len(source.objects))
        if source and self.known_index is None and self.known_outline is None:
            with contextlib.suppress(MissingPartError, DataError):  # A user's loader may read it.
                if source.is_known(self.stager.indexes):
                    self.outline()
            if self.known_outline is None:
                return Extent(source.size, len(source.objects), None)
        outline = self.outline()
        return Extent(int(outline.sizes.sum()), outline.objects, len(outline))


class DatasetStager:
    """Stages the datasets of one run, and holds their claims and temporary folders."""

    def __init__(
        self,
        settings: SessionSettings,
        backends: BackendPool,
        transfers: TransferBudget,
        progress: Progress,
        ranks: RankGroup | None,
    ) -> None:
        self._settings = settings
        self._backends = backends
        self._transfers = transfers
        self._progress = progress
        self._ranks = ranks
        self._staged: dict[object, StagedDataset] = {}
        self._claims = Claims()
        self.folders = RunFolders(settings)
        data = Disk.for_data(settings.data_dir)
        self.indexes = IndexCache(FolderStore(data.folder / "indexes", data))
        if ranks and ranks.rank == 0:
            transfers.read.borrow()

    def close(self) -> None:
        self._claims.close()
        self._transfers.read.close()
        self.folders.close()

    def stage(self, case: CaseSpec) -> StagedDataset:
        """Return the test's dataset, and write it first if no earlier test or run has."""
        self.folders.open()
        spec = self._complete_spec(case)
        has_own_bucket = "{client}" in (self._settings.bucket or "")
        key = (spec, case.backend(self._settings), case.client if has_own_bucket else None)
        ranks = self._ranks
        if ranks and ranks.rank != 0:
            ranks.gather(None, patient=True)  # Rank 0 builds, and the others then find it.
        known = self._staged.get(key)
        if not known or not known.backend.alive or not known.reuse():
            _log.debug("staging %s", spec)
            stage = self._stage_source if spec.source else self._find_or_build
            self._staged[key] = stage(case, spec)
        if ranks:
            if ranks.rank == 0:
                ranks.gather(None, patient=True)
            ranks.gather(None, patient=True)  # Ranks on other machines build local data again.
        return self._staged[key]

    def open_source(
        self,
        text: str,
        format: str | None,
        limit: int | None,
        readers: int = 1,
        tokens: Tokens | None = None,
        to_pack: bool = False,
    ) -> tuple[Source, Backend | None]:
        """List a source, which `readers` processes will each read. A folder has no backend."""
        self.folders.open()
        if is_s3_uri(text):
            bucket, path = split_uri(text)
            folder, pattern = split_pattern(path)
            backend = self._backends.bucket(bucket, folder, read_only=True)
            account = self._transfers.account(backend, readers)
            return Source(backend.store, pattern, format, limit, account, tokens, to_pack), backend
        folder, pattern = (text, None) if os.path.isdir(text) else split_pattern(text)
        if not os.path.isdir(folder or "."):
            raise SettingError(f"the source {text} is neither a folder nor an s3:// prefix")
        store = FolderStore(Path(folder).resolve())
        return Source(store, pattern, format, limit, None, tokens, to_pack), None

    def index_of(self, source: Source, to_repack: bool = False) -> Index:
        return source.index(self._progress, self.indexes, to_repack)

    def outline_of(self, source: Source) -> Outline:
        return source.outline(self._progress, self.indexes)

    def shared(self, index: Index) -> Index:
        """Move an index into a file of this run, which workers map and do not copy."""
        folder = self.folders.open()
        with Disk.temporary().writing():
            return index.shared_through(folder)

    def _complete_spec(self, case: CaseSpec) -> DatasetSpec:
        spec = replace(case.dataset, shard_size=case.shard_size, repack=case.relaid)
        if spec.source and not spec.repack:
            return spec
        ranks = self._ranks.size if self._ranks else case.ranks
        is_measured = case.measured and case.backend(self._settings) != BackendKind.MOTO
        return _with_layout(spec).sized_for(max(case.workers, 1) * ranks, is_measured)

    def _stage_source(self, case: CaseSpec, spec: DatasetSpec) -> StagedDataset:
        assert spec.source
        readers = self._ranks.size if self._ranks and not spec.repack else 1
        tokens = Tokens(spec.sequence_length, spec.dtype) if spec.has_tokens else None
        stored_format = None if spec.repack else spec.format
        source, server = self.open_source(spec.source, stored_format, spec.samples, readers, tokens)
        if is_s3_uri(spec.source):  # Only a script reads several formats, and from a folder.
            source.refuse_mixture()
        if not spec.repack:
            if case.backend(self._settings) == BackendKind.SIMULATED and _can_serve(source):
                server = self._backends.simulator(Path(source.store.uri), is_source=True)
            if server:
                spec = replace(spec, format=source.format)
                return StagedDataset(self, server, server.location, spec, source.warnings, source)
        source.refuse_mixture()
        staged = self._find_or_build(case, spec, source)
        source.warn_if_too_few(len(staged.index()))  # Finding an earlier copy counted nothing.
        staged.warnings = source.warnings
        return staged

    def _find_or_build(
        self, case: CaseSpec, spec: DatasetSpec, source: Source | None = None
    ) -> StagedDataset:
        """Return a dataset from its backend's cache, and write it there first if it is missing."""
        identity = spec.identity()
        if source is None:
            identity |= {"encoder": layout.encoder_version(spec)}
        else:
            # The version is part of the key, since an earlier one read some labels wrongly.
            identity |= {"fingerprint": source.fingerprint, "rules": DATASETS.version}
            spec = spec if spec.repack else replace(spec, format=source.format)
        label = size_label(spec.shard_size) if spec.shard_size else OBJECTS
        backend = self._backends.home(case.backend(self._settings), case.client, label)
        is_private = backend.label is BackendKind.MOTO  # `clean` cannot reach a run's own moto.
        cache = DatasetCache(backend.store, None if is_private else self._claims)
        found = cache.get(identity, functools.partial(self._build, spec, source, backend))
        found = replace(found, index=self.shared(found.index))
        location = backend.location.under(found.folder)
        reuse = functools.partial(cache.reuse, found)
        return StagedDataset(self, backend, location, spec, known_index=found.index, reuse=reuse)

    def _build(
        self, spec: DatasetSpec, source: Source | None, backend: Backend, store: Store
    ) -> Index:
        """Write synthetic samples, a repacked source or a copy of a source into `store`."""
        if source is None:
            plan = layout.plan_synthetic(spec)
        elif spec.repack:
            index = self.index_of(source, to_repack=True)
            plan = layout.plan_repack(source, index, str(spec.format), spec.shard_size)
        else:
            index = self.index_of(source)
            self._check_upload(backend, int(index.sizes.sum()), index.objects)
            layout.copy(source, index, store, self._progress)
            return index
        self._check_upload(backend, plan.size, plan.objects)
        return layout.write(plan, store, self._progress)

    def _check_upload(self, backend: Backend, size: int, objects: int) -> None:
        self._transfers.announce_upload(backend, size, objects)
        if backend.label is not BackendKind.MOTO:
            return
        memory = psutil.virtual_memory().total
        if size / objects > _MOTO_SPILLS:
            Disk.temporary().require(size, "moto's copy of a dataset")
        elif size > memory:
            raise SettingError(
                f"moto keeps a dataset in memory, and this one is {format_size(size)} on a machine "
                f"with {format_size(memory)}; use fewer samples"
            )


def _with_layout(spec: DatasetSpec) -> DatasetSpec:
    """Fill in the format and the shard size that the dataset is to be written in."""
    format = TOKENS if spec.has_tokens else spec.format or OBJECTS
    if spec.has_tokens and not spec.source:
        length = spec.sequence_length or DEFAULT_SEQUENCE_LENGTH
        spec = replace(spec, sequence_length=length, sample_size=2 * length)  # They are uint16.
    shard_size = spec.shard_size
    if not shard_size:
        if spec.repack or format == OBJECTS:
            return replace(spec, format=OBJECTS)
        shard_size = _DEFAULT_TOKEN_SHARD_SIZE if spec.has_tokens else _DEFAULT_SHARD_SIZE
    if format == OBJECTS:
        format = "tar"
    writable = WRITTEN if spec.source else FOR_ANY_SAMPLE
    if format not in (TOKENS, *writable):
        raise SettingError(f"{format} is only read, from a source; we write {', '.join(writable)}")
    load_format(format)  # This raises now if its library is missing.
    return replace(spec, format=format, shard_size=shard_size)


def _can_serve(source: Source) -> bool:
    """Return whether the simulator finds every file. It follows no link out of its folder."""
    folder = Folder(source.store.uri)
    return all(folder.find(item.name) for item in (*source.objects, *source.companions()))
