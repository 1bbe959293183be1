"""A user's prefix or folder, read as it is stored and never written to."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

from ...model.errors import DataError, StoreError, ThroughputError
from ...model.units import format_size, plural
from ...runtime.progress import Progress
from ...runtime.threads import parallel_map
from ...storage.backends.stores import Store, Stored
from . import names, patterns
from .formats import OBJECTS, SHARD_FORMATS, load_format
from .formats.base import Entry, Sample, check_size, digest
from .index import Index, IndexBuilder
from .index_cache import IndexCache
from .reads import ReadAccount, SharedCopies, local_shard

_SHARD_NAME = re.compile(
    "(?:" + "|".join(f"(?P<{name}>{it.pattern})" for name, it in SHARD_FORMATS.items()) + ")$", re.I
)
_MINOR_SHARE = 0.1
_MAX_LABEL_SIZE = 4096
"""A larger file holds no single number, and is not read."""


def split_pattern(path: str) -> tuple[str, str | None]:
    """The folder, and below it a brace pattern or the name of one shard, if there is one."""
    brace = re.search(r"\{[^{}]*(\.\.|,)[^{}]*\}", path)
    if not brace and not _SHARD_NAME.search(path):
        return path, None
    cut = path.rfind("/", 0, brace.start() if brace else None) + 1
    return path[:cut], path[cut:]


class Source:
    """Lists its objects at once. Reads them only when their samples must be known."""

    def __init__(
        self,
        store: Store,
        pattern: str | None = None,
        format: str | None = None,
        limit: int | None = None,
        account: ReadAccount | None = None,
    ) -> None:
        self.store, self._limit, self._account = store, limit, account or ReadAccount()
        self._copy: Callable[[str], contextlib.AbstractContextManager[Path]] = self._fetch
        self.warnings: list[str] = []
        listed = patterns.matching(store, pattern) if pattern else sorted(store.list())
        self.format, self.objects = self._choose(listed, format)
        self._label_files = {
            names.without_extension(item.name): item
            for item in listed
            if names.extension(item.name) in names.LABEL_EXTENSIONS
        }
        if self.format == OBJECTS and limit and limit > len(self.objects):
            self._note_too_few(len(self.objects))
        elif self.format == OBJECTS and limit:
            # Evenly spaced, so that every class folder takes part.
            self.objects = [self.objects[n * len(self.objects) // limit] for n in range(limit)]
        self.size = sum(item.size for item in self.objects)

    def _note_too_few(self, found: int) -> None:
        self.warnings.append(
            f"{self.store.uri} has only {found:,} of the {self._limit:,} samples asked for"
        )

    def shuffle(self) -> None:
        """Always into the same order, so that packing can resume."""
        random.Random(0).shuffle(self.objects)

    def _choose(self, listed: list[Stored], format: str | None) -> tuple[str, list[Stored]]:
        kinds: dict[str, list[Stored]] = {}
        for item in listed:
            if not names.is_clutter(item.name):
                kinds.setdefault(_kind(item.name), []).append(item)
        notes, labels = kinds.pop("notes", []), kinds.pop("labels", [])
        candidates = list(kinds)
        if format:  # what was named need not have the usual extension
            preferred: list[str] = ["images" if format == OBJECTS else format, "other"]
            candidates = [kind for kind in preferred if kind in kinds][:1]
        if not candidates and notes and not kinds and format in (None, OBJECTS):
            return OBJECTS, notes
        if not candidates:
            found = plural(len(listed), "object") if listed else "nothing at all"
            wanted = "samples" if format in (None, OBJECTS) else f"{format} shards"
            hint = ", only labels" if labels and not kinds else ""
            raise DataError(f"{self.store.uri} holds no {wanted}: found {found}{hint}")
        sizes = Counter({kind: sum(item.size for item in kinds[kind]) for kind in candidates})
        (kind, size), *rest = sizes.most_common()
        for rival, rival_size in rest:
            if rival_size > _MINOR_SHARE * size and len(kinds[rival]) > 1:
                raise DataError(
                    f"{self.store.uri} holds both {kinds[kind][0].name} and {kinds[rival][0].name}"
                    ", and more like each; choose with s3_dataset(format=...) or a longer prefix"
                )
        if others := [item.name for other in kinds if other != kind for item in kinds[other]]:
            self.warnings.append(
                f"{plural(len(others), 'object')} under {self.store.uri} left out, as not of the "
                f"dataset's kind: {', '.join(others[:3])}"
            )
        return format or (kind if kind in SHARD_FORMATS else OBJECTS), kinds[kind]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes when any object does."""
        content = hashlib.sha256(f"{self.store.uri} {self.format} {self._limit}".encode())
        for item in self.objects:
            content.update(repr(tuple(item)).encode())
        content.update(repr(sorted(self._label_files)).encode())
        return content.hexdigest()[:24]

    def index(
        self, progress: Progress, cache: IndexCache | None = None, to_repack: bool = False
    ) -> Index:
        """`to_repack` refuses at once if there is room under the cap for the index alone."""
        if self.format == OBJECTS:
            if to_repack and self._label_files:
                self._account.check(f"repacking {self.store.uri}", self.size)
            return self._index_objects()
        if cache and (stored := cache.get(self.fingerprint)) is not None:
            return stored
        builder, done = IndexBuilder(), 0
        scans = self._scan_enough(self._limit) if self._limit else self._scan_all(to_repack)
        with contextlib.closing(scans):
            for item, entries in zip(self.objects, scans, strict=False):
                builder.add(item.name, item.size, entries)
                done += item.size
                progress.update(
                    f"indexing {self.store.uri}: {format_size(done)} of {format_size(self.size)}"
                )
        progress.clear()
        if not len(builder):
            raise DataError(f"the shards under {self.store.uri} hold no samples")
        if self._limit and len(builder) < self._limit:
            self._note_too_few(len(builder))
        index = builder.finish()
        try:
            if cache:
                cache.put(self.fingerprint, index)
        except StoreError as error:
            progress.say(f"warning: the next run must index {self.store.uri} again: {error}")
        return index

    def _scan_all(self, to_repack: bool) -> Generator[list[Entry], None, None]:
        if to_repack:
            self._account.check(f"indexing and then repacking {self.store.uri}", 2 * self.size)
        self._account.announce(f"indexing {self.store.uri}", self.size, len(self.objects))
        yield from parallel_map(self._scan, self.objects, 4)

    def _scan_enough(self, limit: int) -> Generator[list[Entry], None, None]:
        """One shard at a time. The first tells about how many more will be needed."""
        what, samples, done = f"indexing {limit:,} samples of {self.store.uri}", 0, 0
        for number, item in enumerate(self.objects):
            needed = (limit - samples) * done // samples if samples else 0
            due = max(item.size, min(needed, self.size - done))
            if number < 2:
                part = f"{what}, {'after' if number else 'in'} its first shard,"
                self._account.announce(part, due, -(-due // max(item.size, 1)))
            else:
                self._account.check(f"{what}, after {number:,} shards,", due)
            yield (entries := self._scan(item))
            samples, done = samples + len(entries), done + item.size
            if samples >= limit:
                return

    def estimate_samples(self, most: int) -> int | None:
        """From one shard of the usual size, unless that is more than `most` bytes."""
        item = sorted(self.objects, key=lambda one: one.size)[len(self.objects) // 2]
        if not 0 < item.size <= most:
            return None
        try:
            self._account.announce(f"sizing the samples of {self.store.uri}", item.size, 1)
            return len(self._scan(item)) * self.size // item.size or None
        except ThroughputError:  # a user's loader may read what we cannot
            return None

    @contextlib.contextmanager
    def _fetch(self, name: str) -> Iterator[Path]:
        with self.store.local_copy(name) as path:
            self._account.charge(path.stat().st_size)
            yield path

    def _read(self, name: str) -> bytes | None:
        data = self.store.read(name)
        self._account.charge(len(data or b""))
        return data

    def _scan(self, item: Stored) -> list[Entry]:
        with self._fetch(item.name) as path:
            return scan_shard(self.format, path, item.name, self.store.uri)

    def _index_objects(self) -> Index:
        builder = IndexBuilder()
        labels: Iterator[int] = itertools.repeat(-1)
        if sizes := [file.size for file in map(self._label_file, self.objects) if file]:
            self._account.announce(
                f"indexing the labels of {self.store.uri}", sum(sizes), len(sizes)
            )
            labels = parallel_map(self._read_label, self.objects, self.store.threads)
        for item, label in zip(self.objects, labels, strict=False):
            if not item.size:
                raise DataError(f"{self.store.uri}{item.name} is empty")
            check_size(self.store.uri + item.name, item.size)
            entry = Entry(names.without_extension(item.name), 0, item.size, label, 0)
            builder.add(item.name, item.size, [entry])
        return builder.finish()

    def _label_file(self, item: Stored) -> Stored | None:
        file = self._label_files.get(names.without_extension(item.name))
        return file if file and file.size <= _MAX_LABEL_SIZE else None

    def _read_label(self, item: Stored) -> int:
        file = self._label_file(item)
        label = names.parse_label(self._read(file.name) or b"") if file else None
        return -1 if label is None else label

    @contextlib.contextmanager
    def reading(self, index: Index, parts: Iterable[range]) -> Iterator[None]:
        """Around a call of `samples` for each of `parts`, which share their shards' copies."""
        uses = [number for part in parts for number in _objects_of(index, part)]
        if distinct := list(set(uses)):
            size = int(index.sizes[distinct].sum())
            self._account.announce(f"repacking {self.store.uri}", size, len(distinct))
        shards = map(index.name, uses if self.format != OBJECTS else ())
        with contextlib.closing(SharedCopies(self._fetch, shards)) as copies:
            self._copy = copies.use
            try:
                yield
            finally:
                self._copy = self._fetch

    def samples(self, index: Index, wanted: range) -> Iterator[Sample]:
        """The samples themselves, for repacking."""
        if self.format == OBJECTS:
            read = functools.partial(self._read_object, index)
            yield from parallel_map(read, wanted, self.store.threads)
            return
        for number in _objects_of(index, wanted):
            name, inside = index.name(number), index.samples_of(number)
            with self._copy(name) as path:
                shard = local_shard(path, name)
                contents = load_format(self.format).in_order(shard, map(index.entry, inside))
                for sample, data in zip(inside, contents, strict=True):
                    if sample in wanted:
                        entry = index.entry(sample)
                        if digest(data) != entry.digest:
                            raise DataError(f"{self.store.uri}{name} changed while it was read")
                        yield Sample(entry.key, names.sniff_extension(data), data, entry.label)

    def _read_object(self, index: Index, sample: int) -> Sample:
        name, entry = index.name(sample), index.entry(sample)
        data = self._read(name)
        if data is None or len(data) != entry.length:
            raise DataError(f"{self.store.uri}{name} was changed or deleted after it was listed")
        return Sample(entry.key, names.extension(name), data, entry.label)


def _objects_of(index: Index, samples: range) -> range:
    return range(index.object_of(samples[0]), index.object_of(samples[-1]) + 1)


def scan_shard(format: str, path: Path, name: str, folder: str = "") -> list[Entry]:
    try:
        if not path.stat().st_size:
            raise DataError("it is empty")
        return [
            entry if entry.key else entry._replace(key=f"{name.replace('/', '-')}#{number}")
            for number, entry in enumerate(load_format(format).scan(path))
        ]
    except DataError as error:
        raise DataError(f"cannot read {folder}{name}: {error}") from None


def _kind(name: str) -> str:
    extension = names.extension(name)
    if extension in names.IMAGE_EXTENSIONS:
        return "images"
    if shard := _SHARD_NAME.search(name):
        return next(format for format in SHARD_FORMATS if shard[format])
    if extension in names.LABEL_EXTENSIONS:
        return "labels"
    return "notes" if extension in names.NOTE_EXTENSIONS else "other"
