"""A user's prefix or folder, which is read as it is stored and never written to."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import math
import random
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..backends.stores import Store, Stored
from ..results.errors import DataError, StoreError, ThroughputError
from ..results.units import format_size, plural
from ..runtime.progress import Progress
from ..runtime.threads import parallel_map
from . import names
from .formats import OBJECTS, TOKENS, load_format
from .formats.base import Format, Shard, check_not_empty, local_shard, naming, scan_shard
from .formats.records import Tokens
from .index import Index, IndexBuilder, IndexCache, Outline, OutlineT
from .samples import Count, Entry, Part, Remarks, Traits, check_size
from .selection import matching, select

_SHARDS_AT_ONCE = 4
"""Each shard that is downloaded takes up room in the temporary folder."""


class ReadAccount:
    """Accounts for reads of a source. This one allows anything; a real store's has a cap."""

    def check(self, what: str, size: int) -> None:
        """Raise if reading `size` more bytes would pass the cap."""

    def announce(self, what: str, size: int, requests: int) -> None:
        """Check the cap, and tell the user what the read will cost."""

    def charge(self, size: int) -> None:
        """Count bytes that have been read."""


class _ShardContent(NamedTuple):
    total: Count
    remarks: Remarks
    entries: Sequence[Entry] = ()
    """This is empty if the shard was only counted."""


_Inspect = Callable[[Stored], _ShardContent]


class Source:
    """The dataset in a store. Its objects are read only when their samples must be known."""

    def __init__(
        self,
        store: Store,
        pattern: str | None = None,
        format: str | None = None,
        limit: int | None = None,
        account: ReadAccount | None = None,
        tokens: Tokens | None = None,
        to_pack: bool = False,
    ) -> None:
        """List the store, and choose the objects that are the dataset.

        A mixture of formats is refused at once with `to_pack`, and otherwise by `refuse_mixture`.
        """
        self.store = store
        self.account = account or ReadAccount()
        self._limit = limit
        self._tokens = tokens
        listed = matching(store, pattern) if pattern else sorted(store.list())
        format = TOKENS if tokens else format
        self._selection = select(listed, format, store.uri, self._peek, to_pack)
        if to_pack:
            self.refuse_mixture()
        self.format = self._selection.format
        self.objects = self._selection.objects
        self.clutter = self._selection.clutter
        self.warnings: list[str] = []
        if (left_out := self._selection.left_out) and not self._selection.mixture:
            self.warnings.append(
                f"{plural(len(left_out), 'object')} under {store.uri} left out, as another "
                f"kind of file than the dataset's: {', '.join(left_out[:3])}"
            )
        self.warnings += self._warnings_about_manifests()
        if self.format == OBJECTS and limit:
            found = len(self.objects)
            self.warn_if_too_few(found)
            if limit < found:  # Space them evenly, so that every class folder takes part.
                self.objects = [self.objects[number * found // limit] for number in range(limit)]
        self.size = sum(item.size for item in self.objects)
        self.estimate_samples = functools.cache(self._estimate_samples)

    def _warnings_about_manifests(self) -> Iterator[str]:
        for name, manifest in self._selection.manifests.items():
            if missing := manifest.missing:
                yield (
                    f"{self.store.uri}{name} lists {plural(len(missing), 'file')} that the source "
                    f"lacks, such as {missing[0]}"
                )

    def refuse_mixture(self) -> None:
        if self._selection.mixture:
            raise DataError(self._selection.mixture)

    @property
    def shard_format(self) -> Format:
        return self._tokens or load_format(self.format)

    def warn_if_too_few(self, found: int) -> None:
        if not self._limit or found >= self._limit:
            return
        text = f"{self.store.uri} has only {found:,} of the {self._limit:,} samples asked for"
        if text not in self.warnings:
            self.warnings.append(text)

    def shuffle(self) -> None:
        """Shuffle the objects, always into the same order so that packing can resume."""
        random.Random(0).shuffle(self.objects)

    def companions(self) -> list[Stored]:
        """Return the files that hold no payload, but that a loader may read."""
        return [*self._selection.companions.values(), *self._selection.notes]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Return a hash that changes when any object does.

        Caches and pack records are found by it, so the text that is hashed must never change.
        """
        parts = [
            f"Stored(name={item.name!r}, size={item.size}, version={item.version!r})"
            for item in self.companions()
        ]
        if tokens := self._tokens:
            parts.append(
                f"Tokens(sequence_length={tokens.sequence_length}, dtype={tokens.dtype!r})"
            )
        else:
            parts.append("None")
        return _hash([self.first_fingerprint, *parts])

    @functools.cached_property
    def first_fingerprint(self) -> str:
        """Return the fingerprint as pack records of version 1 have it."""
        labelled = {
            names.without_extension(name)
            for name in (*self._selection.companions, *self._selection.left_out)
            if names.extension(name) in names.LABEL_EXTENSIONS
        }
        head = f"{self.store.uri} {self.format} {self._limit}"
        objects = (repr((item.name, item.size, item.version)) for item in self.objects)
        return _hash(itertools.chain([head], objects, [repr(sorted(labelled))]))

    @property
    def _outline_fingerprint(self) -> str:
        return _hash([self.fingerprint])

    @property
    def is_counted(self) -> bool:
        """Return whether the samples can be counted more cheaply than they can be indexed."""
        return self.format != OBJECTS and self.shard_format.is_counted

    def is_known(self, cache: IndexCache) -> bool:
        """Return whether the samples can be counted while reading next to nothing."""
        if self.is_counted:
            return self.shard_format.counts_cheaply or cache.has(self._outline_fingerprint)
        return cache.has(self.fingerprint)

    def outline(self, progress: Progress, cache: IndexCache | None = None) -> Outline:
        """Return the number of samples in each shard, from `cache` if it is there."""

        def count_shards() -> Outline:
            builder = IndexBuilder()
            builder.remarks.doubt = self._selection.doubt
            reads_all = not self.shard_format.counts_cheaply
            for item, content in self._visit(self._count, "counting", reads_all, progress):
                builder.remarks.add(content.remarks, item.name)
                builder.add_counted(item.name, item.size, content.total)
            return builder.outline()

        return self._cached(Outline, self._outline_fingerprint, count_shards, progress, cache)

    def index(
        self, progress: Progress, cache: IndexCache | None = None, to_repack: bool = False
    ) -> Index:
        """Return the index. With `to_repack`, raise first if reading twice would pass the cap."""
        builder = IndexBuilder()
        builder.remarks.doubt = self._selection.doubt
        for note in self._selection.notes:
            builder.add_companion(note.name, note.size)
        if self.format == OBJECTS:
            listed = self._selection.manifests.values()
            builder.remarks.manifests = [
                (manifest.rows, len(manifest.files)) for manifest in listed
            ]
            builder.remarks.rival("every file", len(self._selection.unlisted))
            return self._index_loose_files(builder, to_repack)

        def scan_shards() -> Index:
            if to_repack and not self._limit:
                self.account.check(f"indexing and then repacking {self.store.uri}", 2 * self.size)
            for item, content in self._visit(self._scan, "indexing", True, progress):
                builder.remarks.add(content.remarks, item.name)
                builder.add(item.name, item.size, content.entries)
            return builder.index(is_loose=False)

        return self._cached(Index, self.fingerprint, scan_shards, progress, cache)

    def _estimate_samples(self, most: int) -> int | None:
        """Estimate the samples from a shard of the median size, unless it exceeds `most` bytes."""
        median = sorted(self.objects, key=lambda item: item.size)[len(self.objects) // 2]
        if not 0 < median.size <= most:
            return None
        try:
            self.account.announce(f"sizing the samples of {self.store.uri}", median.size, 1)
            return self._count(median).total.samples * self.size // median.size or None
        except ThroughputError:  # A user's loader may read what we cannot.
            return None

    @contextlib.contextmanager
    def fetch(self, name: str) -> Iterator[Path]:
        with self.store.local_copy(name) as path:
            self.account.charge(path.stat().st_size)
            yield path

    def read(self, name: str) -> bytes | None:
        data = self.store.read(name)
        self.account.charge(len(data or b""))
        return data

    def _read_range(self, name: str, start: int, stop: int) -> bytes:
        self.account.charge(stop - start)
        return self.store.read_range(name, start, stop) if stop > start else b""

    def _peek(self, item: Stored, most: int) -> bytes:
        return self._read_range(item.name, 0, min(item.size, most))

    def _cached(
        self,
        kind: type[OutlineT],
        fingerprint: str,
        make: Callable[[], OutlineT],
        progress: Progress,
        cache: IndexCache | None,
    ) -> OutlineT:
        found = cache.get(fingerprint, kind) if cache else None
        if found is None:
            found = make()
            if not len(found):
                reasons = "".join(f"; {text}" for text in found.remarks.warnings())
                raise DataError(f"the shards under {self.store.uri} hold no samples{reasons}")
            try:
                if cache:
                    cache.put(fingerprint, found)
            except StoreError as error:
                progress.say(f"warning: the next run must index {self.store.uri} again: {error}")
        self.warn_if_too_few(len(found))
        return found

    def _index_loose_files(self, builder: IndexBuilder, to_repack: bool) -> Index:
        """Index a source that has an object for each sample. Only its label files are read."""
        label_files = self._label_files()
        labels = self._read_labels(label_files.values(), to_repack)
        for item in self.objects:
            if not item.size:
                raise DataError(f"{self.store.uri}{item.name} is empty")
            check_size(self.store.uri + item.name, item.size)
            label_file = label_files.get(item.name, "")
            entry = self._loose_entry(item, label_file, labels.get(label_file), builder)
            builder.add(item.name, item.size, [entry])
        return builder.index(is_loose=True)

    def _loose_entry(
        self, item: Stored, label_file: str, stored_label: bytes | None, builder: IndexBuilder
    ) -> Entry:
        alone = names.Group(names.without_extension(item.name), [item.name])
        group = self._selection.groups.get(item.name, alone)
        parts = []
        for name in group.members[1:]:
            companion = self._selection.companions[name]
            number = builder.add_companion(name, companion.size)
            if name != label_file or not names.is_plain_label(stored_label):
                parts.append(Part(group.field(name), number, companion.size))
            if names.extension(name) in names.IMAGE_EXTENSIONS:
                builder.remarks.rival("each image", 1)
        label = builder.remarks.label_of(stored_label, label_file)
        traits = Traits(group.field(item.name).lower())
        return Entry.of(group.key, Part("", 0, item.size), label, traits, parts)

    def _label_files(self) -> dict[str, str]:
        """Map the name of each payload that has a label file to the name of that file."""
        label_files: dict[str, str] = {}
        for item in self.objects:
            group = self._selection.groups.get(item.name)
            for name in group.members[1:] if group else ():
                if names.extension(name) in names.LABEL_EXTENSIONS:
                    label_files.setdefault(item.name, name)
        return label_files

    def _read_labels(self, files: Collection[str], to_repack: bool) -> dict[str, bytes | None]:
        """Return the content of each label file. One that is too large for a label is empty."""
        sizes = {name: self._selection.companions[name].size for name in files}
        small = {name: size for name, size in sizes.items() if size <= names.MAX_LABEL_FILE_SIZE}
        labels: dict[str, bytes | None] = dict.fromkeys(files, b"")
        if small:
            uri = self.store.uri
            if to_repack:
                self.account.check(f"repacking {uri}", self.size)
            self.account.announce(f"indexing the labels of {uri}", sum(small.values()), len(small))
            labels |= zip(small, parallel_map(self.read, small, self.store.threads), strict=True)
        return labels

    def _visit(
        self, inspect: _Inspect, doing: str, reads_all: bool, progress: Progress
    ) -> Iterator[tuple[Stored, _ShardContent]]:
        """Inspect the shards that are needed. `reads_all` says that each is read whole."""
        if self._limit:
            contents = self._inspect_enough(inspect, doing, reads_all, self._limit)
        elif reads_all:
            self.account.announce(f"{doing} {self.store.uri}", self.size, len(self.objects))
            contents = parallel_map(inspect, self.objects, _SHARDS_AT_ONCE)
        else:
            contents = parallel_map(inspect, self.objects, self.store.threads)
        total = format_size(self.size)
        done = 0
        with contextlib.closing(contents):
            for item, content in zip(self.objects, contents, strict=False):
                yield item, content
                done += item.size
                progress.update(f"{doing} {self.store.uri}: {format_size(done)} of {total}")
        progress.clear()

    def _inspect_enough(
        self, inspect: _Inspect, doing: str, reads_all: bool, limit: int
    ) -> Generator[_ShardContent, None, None]:
        """Inspect shards until they hold `limit` samples. The first one predicts the cost."""
        what = f"{doing} {limit:,} samples of {self.store.uri}"
        samples = 0
        bytes_done = 0
        for number, item in enumerate(self.objects):
            likely_bytes = (limit - samples) * bytes_done // samples if samples else 0
            due = max(item.size, min(likely_bytes, self.size - bytes_done))
            if reads_all and number < 2:
                when = "after" if number else "in"
                requests = math.ceil(due / max(item.size, 1))
                self.account.announce(f"{what}, {when} its first shard,", due, requests)
            elif reads_all:
                self.account.check(f"{what}, after {number:,} shards,", due)
            content = inspect(item)
            yield content
            samples += content.total.samples
            bytes_done += item.size
            if samples >= limit:
                return

    def _scan(self, item: Stored) -> _ShardContent:
        with self.fetch(item.name) as path:
            return self._scan_copy(item, path)

    def _scan_copy(self, item: Stored, path: Path) -> _ShardContent:
        remarks = Remarks()
        entries = scan_shard(self.shard_format, path, item.name, self.store.uri, remarks)
        listed = self._selection.counts.get(item.name, len(entries))
        if listed != len(entries):
            raise DataError(
                f"{self.store.uri}{item.name} holds {len(entries):,} samples, "
                f"and its index says {listed:,}"
            )
        count = Count(len(entries), sum(entry.length for entry in entries))
        return _ShardContent(count, remarks, entries)

    def _count(self, item: Stored) -> _ShardContent:
        """Count a shard's samples in the cheapest way that its format allows."""
        if item.name in self._selection.counts:
            return _ShardContent(Count(self._selection.counts[item.name], item.size), Remarks())
        if not self.shard_format.counts_cheaply:
            with self.fetch(item.name) as path:
                return self._ask_format(local_shard(path, item.name)) or self._scan_copy(item, path)
        read = functools.partial(self._read_range, item.name)
        if content := self._ask_format(Shard(item.name, item.size, True, read, lambda: iter(()))):
            return content
        self.account.check(f"counting the rows of {self.store.uri}{item.name}", item.size)
        return self._scan(item)

    def _ask_format(self, shard: Shard) -> _ShardContent | None:
        """Return the format's own count of a shard, or None if the shard must be scanned."""
        remarks = Remarks()
        with naming(self.store.uri + shard.name):
            check_not_empty(self.shard_format, shard)
            count = self.shard_format.count(shard, remarks)
        return _ShardContent(count, remarks) if count else None


def _hash(parts: Iterable[str]) -> str:
    content = hashlib.sha256()
    for part in parts:
        content.update(part.encode(errors="replace"))
    return content.hexdigest()[:24]
