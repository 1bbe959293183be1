"""A user's prefix or folder, read as it is stored and never written to."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import random
import re
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..backends.stores import Store, Stored
from ..results.errors import DataError, StoreError, ThroughputError
from ..results.units import format_size, plural
from ..runtime.progress import Progress
from ..runtime.threads import parallel_map
from . import names
from . import names as labels
from . import selection as patterns
from .formats import OBJECTS, TOKENS, load_format
from .formats.base import Count, Entry, Format, Part, Traits, check_size
from .formats.files import Remote, local_shard
from .formats.tokens import Tokens
from .index import Index, IndexBuilder, IndexCache, Outline, outline_of
from .names import Group, Remarks
from .selection import SHARD_NAME, Selection, select

# The index of a source that has an object for each sample, and others beside it.


@dataclass(frozen=True)
class LooseFiles:
    found: Selection
    store: Store
    read: Callable[[str], bytes | None]

    def sizes_of_labels(self, objects: list[Stored]) -> list[int]:
        """Of the files that `index` will read."""
        files = filter(None, map(self._label_file, objects))
        return [file.size for file in files if file.size <= labels.MAX_FILE_SIZE]

    def index(self, objects: list[Stored], builder: IndexBuilder) -> Index:
        values = (
            parallel_map(self._read_label, objects, self.store.threads)
            if self.sizes_of_labels(objects)
            else map(self._read_label, objects)
        )
        for item, value in zip(objects, values, strict=True):
            if not item.size:
                raise DataError(f"{self.store.uri}{item.name} is empty")
            check_size(self.store.uri + item.name, item.size)
            builder.add(item.name, item.size, [self._entry(item, value, builder)])
        return builder.finish()

    def _entry(self, item: Stored, value: bytes | None, builder: IndexBuilder) -> Entry:
        alone = Group(names.without_extension(item.name), [item.name])
        group, label_file = self.found.groups.get(item.name, alone), self._label_file(item)
        parts = []
        for other in map(self.found.beside.__getitem__, group.members[1:]):
            number = builder.add_companion(other.name, other.size)
            if other != label_file or not labels.is_plain(value):
                parts.append(Part(group.field(other.name), number, other.size))
            is_image = names.extension(other.name) in names.IMAGE_EXTENSIONS
            builder.remarks.rival("each image", is_image)
        label = labels.label_of(value, builder.remarks, label_file.name if label_file else "")
        extra, traits = sum(part.length for part in parts), Traits(group.field(item.name).lower())
        return Entry(group.key, 0, item.size, label, 0, extra, traits, tuple(parts))

    def _label_file(self, item: Stored) -> Stored | None:
        members = group.members[1:] if (group := self.found.groups.get(item.name)) else ()
        found = (name for name in members if names.extension(name) in names.LABEL_EXTENSIONS)
        return next(map(self.found.beside.get, found), None)

    def _read_label(self, item: Stored) -> bytes | None:
        if not (file := self._label_file(item)):
            return None
        return self.read(file.name) if file.size <= labels.MAX_FILE_SIZE else b""


# What preparing a dataset reads of its source: accounted for, and each shard fetched once.


class ReadAccount:
    """Allows anything, as a folder does. A real store's has a price and a cap."""

    def check(self, what: str, size: int) -> None:
        """Raises if `size` more bytes may not be read."""

    def announce(self, what: str, size: int, requests: int) -> None:
        """Like `check`, and says what it will cost."""

    def charge(self, size: int) -> None:
        """Counts bytes as read."""


class SharedCopies:
    """Keeps the local copy of a shard until its last user is done. `uses` names each use."""

    def __init__(
        self, fetch: Callable[[str], contextlib.AbstractContextManager[Path]], uses: Iterable[str]
    ) -> None:
        self._fetch, self._left = fetch, Counter(uses)
        self._locks = {name: threading.Lock() for name in self._left}
        self._open: dict[str, tuple[Path, contextlib.ExitStack]] = {}

    @contextlib.contextmanager
    def use(self, name: str) -> Iterator[Path]:
        with self._locks[name]:
            if name not in self._open:
                stack = contextlib.ExitStack()
                self._open[name] = stack.enter_context(self._fetch(name)), stack
            path = self._open[name][0]
        try:
            yield path
        finally:
            with self._locks[name]:
                self._left[name] -= 1
                if self._left[name] <= 0 and name in self._open:
                    self._open.pop(name)[1].close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()


T = TypeVar("T", bound=Outline)


def split_pattern(path: str) -> tuple[str, str | None]:
    """The folder, and below it a brace pattern or the name of one shard, if there is one."""
    brace = re.search(r"\{[^{}]*(\.\.|,)[^{}]*\}", path)
    if not (brace or SHARD_NAME.search(path) or path.endswith((".bin", ".npy"))):
        return path, None
    cut = path.rfind("/", 0, brace.start() if brace else None) + 1
    return path[:cut], path[cut:]


class _Seen(NamedTuple):
    """In one shard."""

    counted: Count
    remarks: Remarks
    entries: list[Entry]


_Look = Callable[[Stored], _Seen]


class Source:
    """Lists its objects at once. Reads them only when their samples must be known."""

    def __init__(
        self,
        store: Store,
        pattern: str | None = None,
        format: str | None = None,
        limit: int | None = None,
        account: ReadAccount | None = None,
        tokens: Tokens | None = None,
    ) -> None:
        self.store, self._limit, self.account = store, limit, account or ReadAccount()
        self._tokens = tokens
        listed = patterns.matching(store, pattern) if pattern else sorted(store.list())
        self._found = found = select(listed, TOKENS if tokens else format, store.uri, self._peek)
        self.format, self.objects, self.clutter = found.format, found.objects, found.clutter
        self.warnings: list[str] = []
        if found.left_out:
            self.warnings.append(
                f"{plural(len(found.left_out), 'object')} under {store.uri} left out, as not of "
                f"the dataset's kind: {', '.join(found.left_out[:3])}"
            )
        if self.format == OBJECTS and limit and limit > len(self.objects):
            self.warn_if_too_few(len(self.objects))
        elif self.format == OBJECTS and limit:
            # Evenly spaced, so that every class folder takes part.
            self.objects = [self.objects[n * len(self.objects) // limit] for n in range(limit)]
        self.size = sum(item.size for item in self.objects)

    @property
    def reader(self) -> Format:
        return self._tokens or load_format(self.format)

    def warn_if_too_few(self, found: int) -> None:
        if not self._limit or found >= self._limit:
            return
        text = f"{self.store.uri} has only {found:,} of the {self._limit:,} samples asked for"
        if text not in self.warnings:
            self.warnings.append(text)

    def shuffle(self) -> None:
        """Always into the same order, so that packing can resume."""
        random.Random(0).shuffle(self.objects)

    def files(self) -> list[Stored]:
        """With those that go with the objects."""
        return [*self.objects, *self._found.beside.values(), *self._found.notes]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes when any object does."""
        more = [*self._found.beside.values(), *self._found.notes, self._tokens]
        return _hash(self.first_fingerprint, *map(repr, more))

    @functools.cached_property
    def first_fingerprint(self) -> str:
        """As pack records of version 1 have it."""
        label_files = {
            names.without_extension(name)
            for name in (*self._found.beside, *self._found.left_out)
            if names.extension(name) in names.LABEL_EXTENSIONS
        }
        objects = (repr(tuple(item)) for item in self.objects)
        head = f"{self.store.uri} {self.format} {self._limit}"
        return _hash(head, *objects, repr(sorted(label_files)))

    @property
    def is_counted(self) -> bool:
        """Whether `outline` takes less than `index`."""
        return self.format != OBJECTS and self.reader.is_counted

    def is_known(self, cache: IndexCache) -> bool:
        """Whether `outline` would read next to nothing."""
        if self.is_counted:
            return self.reader.counts_cheaply or cache.has(_hash(self.fingerprint))
        return cache.has(self.fingerprint)

    def outline(self, progress: Progress, cache: IndexCache | None = None) -> Outline:
        def make() -> Outline:
            remarks, shards = Remarks(doubt=self._found.doubt), []
            reads = not self.reader.counts_cheaply
            for item, seen in self._visit(self._count, "counting", reads, progress):
                remarks.add(seen.remarks, item.name)
                shards.append((item.name, item.size, seen.counted))
            return outline_of(shards, remarks)

        return self._kept(make, Outline, _hash(self.fingerprint), progress, cache)

    def index(
        self, progress: Progress, cache: IndexCache | None = None, to_repack: bool = False
    ) -> Index:
        """`to_repack` refuses at once if there is room under the cap for the index alone."""

        def make() -> Index:
            if to_repack and not self._limit:
                self.account.check(f"indexing and then repacking {self.store.uri}", 2 * self.size)
            builder = self._builder()
            for item, seen in self._visit(self._scan, "indexing", True, progress):
                builder.remarks.add(seen.remarks, item.name)
                builder.add(item.name, item.size, seen.entries)
            return builder.finish()

        if self.format != OBJECTS:
            return self._kept(make, Index, self.fingerprint, progress, cache)
        loose = LooseFiles(self._found, self.store, self.read)
        if sizes := loose.sizes_of_labels(self.objects):
            if to_repack:
                self.account.check(f"repacking {self.store.uri}", self.size)
            self.account.announce(
                f"indexing the labels of {self.store.uri}", sum(sizes), len(sizes)
            )
        return loose.index(self.objects, self._builder())

    def _builder(self) -> IndexBuilder:
        builder = IndexBuilder(is_loose=self.format == OBJECTS)
        builder.remarks.doubt = self._found.doubt
        for item in self._found.notes:
            builder.add_companion(item.name, item.size)
        return builder

    def _kept(
        self,
        make: Callable[[], T],
        kind: type[T],
        name: str,
        progress: Progress,
        cache: IndexCache | None,
    ) -> T:
        if (found := cache.get(name, kind) if cache else None) is None:
            if not len(found := make()):
                why = "".join(f"; {text}" for text in found.remarks.warnings())
                raise DataError(f"the shards under {self.store.uri} hold no samples{why}")
            try:
                if cache:
                    cache.put(name, found)
            except StoreError as error:
                progress.say(f"warning: the next run must index {self.store.uri} again: {error}")
        self.warn_if_too_few(len(found))
        return found

    def _visit(
        self, look: _Look, doing: str, reads_all: bool, progress: Progress
    ) -> Iterator[tuple[Stored, _Seen]]:
        if self._limit:
            looks = self._look_at_enough(look, doing, reads_all, self._limit)
        else:
            if reads_all:
                self.account.announce(f"{doing} {self.store.uri}", self.size, len(self.objects))
            looks = parallel_map(look, self.objects, 4 if reads_all else self.store.threads)
        done, total = 0, format_size(self.size)
        with contextlib.closing(looks):
            for item, seen in zip(self.objects, looks, strict=False):
                yield item, seen
                done += item.size
                progress.update(f"{doing} {self.store.uri}: {format_size(done)} of {total}")
        progress.clear()

    def _look_at_enough(
        self, look: _Look, doing: str, reads_all: bool, limit: int
    ) -> Generator[_Seen, None, None]:
        """One shard at a time. The first tells about how many more will be needed."""
        what, samples, done = f"{doing} {limit:,} samples of {self.store.uri}", 0, 0
        for number, item in enumerate(self.objects):
            needed = (limit - samples) * done // samples if samples else 0
            due = max(item.size, min(needed, self.size - done))
            if reads_all and number < 2:
                part = f"{what}, {'after' if number else 'in'} its first shard,"
                self.account.announce(part, due, -(-due // max(item.size, 1)))
            elif reads_all:
                self.account.check(f"{what}, after {number:,} shards,", due)
            yield (seen := look(item))
            samples, done = samples + seen.counted.samples, done + item.size
            if samples >= limit:
                return

    def estimate_samples(self, most: int) -> int | None:
        """From one shard of the usual size, unless that is more than `most` bytes."""
        item = sorted(self.objects, key=lambda one: one.size)[len(self.objects) // 2]
        if not 0 < item.size <= most:
            return None
        try:
            self.account.announce(f"sizing the samples of {self.store.uri}", item.size, 1)
            return self._count(item).counted.samples * self.size // item.size or None
        except ThroughputError:  # a user's loader may read what we cannot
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

    def _scan(self, item: Stored) -> _Seen:
        with self.fetch(item.name) as path:
            return self._scan_at(item, path)

    def _scan_at(self, item: Stored, path: Path) -> _Seen:
        entries = scan_shard(self.reader, path, item.name, self.store.uri, remarks := Remarks())
        if (listed := self._found.counts.get(item.name, len(entries))) != len(entries):
            place = self.store.uri + item.name
            raise DataError(
                f"{place} holds {len(entries):,} samples, and its index says {listed:,}"
            )
        return _Seen(Count(len(entries), sum(entry.length for entry in entries)), remarks, entries)

    def _count(self, item: Stored) -> _Seen:
        remarks, reader = Remarks(), self.reader
        if (listed := self._found.counts.get(item.name)) is not None:
            return _Seen(Count(listed, item.size), remarks, [])
        if not reader.counts_cheaply:
            with self.fetch(item.name) as path:
                with _naming(self.store.uri + item.name):
                    count = reader.count(local_shard(path, item.name), remarks)
                return _Seen(count, remarks, []) if count else self._scan_at(item, path)
        read = functools.partial(self._read_range, item.name)
        with _naming(self.store.uri + item.name):
            _check_not_empty(item.size)
            count = reader.count(
                Remote(item.name, item.size, True, read, lambda: iter(())), remarks
            )
        if count is None:
            self.account.check(f"counting the rows of {self.store.uri}{item.name}", item.size)
        return _Seen(count, remarks, []) if count else self._scan(item)


def _hash(*parts: str) -> str:
    content = hashlib.sha256()
    for part in parts:
        content.update(part.encode(errors="replace"))
    return content.hexdigest()[:24]


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"cannot read {place}: {error}") from None


def _check_not_empty(size: int) -> None:
    if not size:
        raise DataError("it is empty")


def scan_shard(
    format: Format, path: Path, name: str, folder: str = "", remarks: Remarks | None = None
) -> list[Entry]:
    with _naming(folder + name):
        if format.extension != "jsonl":  # Spark and others write files without rows
            _check_not_empty(path.stat().st_size)
        return [
            entry if entry.key else entry._replace(key=f"{name.replace('/', '-')}#{number}")
            for number, entry in enumerate(format.scan(path, remarks or Remarks()))
        ]
