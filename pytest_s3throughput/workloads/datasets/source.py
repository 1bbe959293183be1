"""A user's prefix or folder, read as it is stored and never written to."""

from __future__ import annotations

import functools
import hashlib
import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from ...model.errors import DataError, StoreError
from ...model.units import format_size, plural
from ...runtime.progress import Progress
from ...runtime.threads import parallel_map
from ...storage.backends.stores import Store, Stored
from . import names, patterns
from .formats import OBJECTS, SHARD_FORMATS, load_format
from .formats.base import Entry, Remote, Sample, check_size, digest
from .index import Index, IndexBuilder
from .index_cache import IndexCache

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
    ) -> None:
        self.store, self._limit = store, limit
        self.warnings: list[str] = []
        listed = _expand(store, pattern) if pattern else sorted(store.list())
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
        self,
        progress: Progress,
        cache: IndexCache | None = None,
        before_reading: Callable[[int], None] = lambda size: None,
    ) -> Index:
        if self.format == OBJECTS:
            return self._index_objects()
        if cache and (stored := cache.get(self.fingerprint)) is not None:
            return stored
        if not self._limit:
            before_reading(self.size)
        builder, done = IndexBuilder(), 0
        scans = parallel_map(self._scan, self.objects, 1 if self._limit else 4)
        for item, entries in zip(self.objects, scans, strict=True):
            builder.add(item.name, item.size, entries)
            done += item.size
            progress.update(
                f"indexing {self.store.uri}: {format_size(done)} of {format_size(self.size)}"
            )
            if self._limit and len(builder) >= self._limit:
                break
        scans.close()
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

    def _scan(self, item: Stored) -> list[Entry]:
        with self.store.local_copy(item.name) as path:
            return scan_shard(self.format, path, item.name, self.store.uri)

    def _index_objects(self) -> Index:
        builder = IndexBuilder()
        labels: Iterator[int] = itertools.repeat(-1)
        if self._label_files:
            labels = parallel_map(self._read_label, self.objects, self.store.threads)
        for item, label in zip(self.objects, labels, strict=False):
            if not item.size:
                raise DataError(f"{self.store.uri}{item.name} is empty")
            check_size(self.store.uri + item.name, item.size)
            entry = Entry(names.without_extension(item.name), 0, item.size, label, 0)
            builder.add(item.name, item.size, [entry])
        return builder.finish()

    def _read_label(self, item: Stored) -> int:
        file = self._label_files.get(names.without_extension(item.name))
        if file is None or file.size > _MAX_LABEL_SIZE:
            return -1
        label = names.parse_label(self.store.read(file.name) or b"")
        return -1 if label is None else label

    def samples(self, index: Index, wanted: range) -> Iterator[Sample]:
        """The samples themselves, for repacking."""
        if self.format == OBJECTS:
            read = functools.partial(self._read_object, index)
            yield from parallel_map(read, wanted, self.store.threads)
            return
        for number in range(index.object_of(wanted[0]), index.object_of(wanted[-1]) + 1):
            name, inside = index.name(number), index.samples_of(number)
            with self.store.local_copy(name) as path:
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
        data = self.store.read(name)
        if data is None or len(data) != entry.length:
            raise DataError(f"{self.store.uri}{name} was changed or deleted after it was listed")
        return Sample(entry.key, names.extension(name), data, entry.label)


def local_shard(path: Path, name: str) -> Remote:
    def read(start: int, stop: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def stream() -> Iterator[bytes]:
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(1 << 20), b"")

    return Remote(name, path.stat().st_size, True, read, stream)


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


def _expand(store: Store, pattern: str) -> list[Stored]:
    wanted = patterns.expand(pattern)
    found = {item.name: item for item in store.list(pattern.partition("{")[0])}
    if below := [item for name, item in found.items() if name.startswith(f"{pattern}/")]:
        return below  # Spark names its folders 'table.parquet'
    chosen: dict[str, Stored] = {}
    for name in wanted:
        if name not in found:
            others = sum(other not in found for other in wanted)
            more = f", nor do {others:,} more of {pattern}" if others else ""
            raise DataError(f"{store.uri}{name} does not exist{more}")
        chosen[name] = found[name]
    return list(chosen.values())
