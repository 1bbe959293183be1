"""A source's samples with all their fields, to be laid out anew."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ...model.errors import DataError, SettingError
from ...runtime.threads import parallel_map
from . import names
from .formats import OBJECTS, TOKENS
from .formats.base import Entry, Fields, Sample, digest
from .formats.files import local_shard
from .index import Index
from .reads import SharedCopies
from .source import Source


class SourceSamples:
    def __init__(self, source: Source, index: Index) -> None:
        if source.format in ("mds", "litdata"):
            raise SettingError(
                f"{source.store.uri} cannot be repacked: only its own library can decode "
                f"{source.format} records"
            )
        self._source, self._index, self._uri = source, index, source.store.uri
        self._copy: Callable[[str], contextlib.AbstractContextManager[Path]] = source.fetch

    @contextlib.contextmanager
    def reading(self, parts: Iterable[range]) -> Iterator[None]:
        """Around a call of `read` for each of `parts`, which share their shards' copies."""
        source, index = self._source, self._index
        uses = [number for part in parts for number in self._objects_of(part)]
        if distinct := list(set(uses)):
            size = int(index.sizes[distinct].sum())
            size += int(index.extras[distinct].sum()) if source.format == OBJECTS else 0
            source.account.announce(f"repacking {self._uri}", size, len(distinct))
        shards = map(index.name, uses if source.format != OBJECTS else ())
        with contextlib.closing(SharedCopies(source.fetch, shards)) as copies:
            self._copy = copies.use
            try:
                yield
            finally:
                self._copy = source.fetch

    def read(self, wanted: range) -> Iterator[Sample]:
        source, index = self._source, self._index
        if source.format == OBJECTS:
            yield from parallel_map(self._of_objects, wanted, source.store.threads)
            return
        for number in self._objects_of(wanted):
            name, inside = index.name(number), index.samples_of(number)
            shared = range(max(inside.start, wanted.start), min(inside.stop, wanted.stop))
            entries = [index.entry(sample, with_parts=True) for sample in shared]
            with self._copy(name) as path:
                contents = source.reader.in_order(local_shard(path, name), entries, whole=True)
                try:
                    for entry, (data, fields) in zip(entries, contents, strict=False):
                        if digest(data) != entry.digest:
                            raise DataError("it changed while it was read")
                        yield self._sample(entry, data, fields or {})
                except DataError as error:
                    raise DataError(f"cannot read {self._uri}{name}: {error}") from None

    def _objects_of(self, samples: range) -> range:
        return range(self._index.object_of(samples[0]), self._index.object_of(samples[-1]) + 1)

    def _sample(self, entry: Entry, data: bytes, fields: Fields) -> Sample:
        traits, sniffed = entry.traits, names.sniff_extension(data)
        extension = traits.extension or sniffed
        if {extension.lower(), sniffed} <= names.IMAGE_EXTENSIONS:
            extension = sniffed
        if traits.dtype and self._source.format != TOKENS:
            fields = fields | {"array": {"dtype": traits.dtype, "shape": [*traits.shape]}}
        return Sample(entry.key, extension, data, int(entry.label), fields, traits)

    def _of_objects(self, sample: int) -> Sample:
        index = self._index
        entry = index.entry(sample, with_parts=True)
        data = self._object(index.name(sample), entry.length)
        fields = {
            it.name: self._object(index.companion(it.offset), it.length) for it in entry.parts
        }
        return Sample(entry.key, entry.traits.extension, data, int(entry.label), fields)

    def _object(self, name: str, size: int) -> bytes:
        data = self._source.read(name)
        if data is None or len(data) != size:
            raise DataError(f"{self._uri}{name} was changed or deleted after it was listed")
        return data
