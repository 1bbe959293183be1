"""What a shard format must do."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from ....model.errors import DataError
from ....model.units import format_size
from ..spec import MAX_MEMBER_SIZE


class Sample(NamedTuple):
    key: str
    extension: str
    data: bytes
    label: int


class Entry(NamedTuple):
    key: str
    offset: int
    """Bytes into the shard, or rows where the format's own library does the reading."""
    length: int
    label: int
    """-1 if there is none."""
    digest: int
    """0 if it is not known."""
    extra: int = 0
    """The bytes of its other parts, such as a second image, a mask or a caption."""


def digest(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) or 1


def with_rest_as_extra(entries: list[Entry], path: Path) -> list[Entry]:
    """For a table with further columns, which are not stored row by row."""
    rest = max(0, path.stat().st_size - sum(entry.length for entry in entries))
    return [entry._replace(extra=rest // len(entries)) for entry in entries]


def check_size(name: str, size: int) -> None:
    if size > MAX_MEMBER_SIZE:
        raise DataError(f"{name} holds {format_size(size)}; the limit for one sample is 2 GiB")


def choose_field(fields: list[str], wanted: tuple[str, ...]) -> str | None:
    """The first of the usual names that is among `fields`, in any case."""
    by_name = {field.lower(): field for field in fields}
    return next((by_name[name] for name in wanted if name in by_name), None)


DATA_FIELDS = ("image", "images", "image/encoded", "image_raw", "jpg", "img", "data", "bytes")
LABEL_FIELDS = ("label", "labels", "image/class/label", "cls", "class", "target")
KEY_FIELDS = ("key", "keys", "__key__", "image/filename", "filename", "id")


class Remote(NamedTuple):
    """A stored shard, as a client reads it."""

    name: str
    size: int
    streaming: bool
    """Whether memory must stay independent of the shard's size."""
    read: Callable[[int, int], bytes]
    stream: Callable[[], Iterator[bytes]]


class Format:
    """The defaults suit a format whose samples lie in the shard as they are."""

    extension: str
    seeks = False
    """Whether even reading in order needs to seek, as to a footer."""

    def write(self, samples: Iterable[Sample], path: Path) -> list[Entry] | None:
        """May return what `scan` would, which spares reading the shard back."""
        raise NotImplementedError

    def scan(self, path: Path) -> Iterator[Entry]:
        """Check a shard and list its samples, in the order in which they are stored."""
        raise NotImplementedError

    def in_order(self, shard: Remote, entries: Iterable[Entry]) -> Iterator[bytes]:
        return slices(shard.stream(), entries)

    def at_random(self, shard: Remote) -> Callable[[Entry], bytes]:
        return lambda entry: shard.read(entry.offset, entry.offset + entry.length)


def slices(pieces: Iterable[bytes], entries: Iterable[Entry]) -> Iterator[bytes]:
    """Cut samples from a stream. Only one that straddles two pieces is copied."""
    source = iter(pieces)
    piece, start = memoryview(b""), 0
    for entry in entries:
        parts = []
        position, stop = entry.offset, entry.offset + entry.length
        while position < stop:
            if position < start + len(piece):
                parts.append(piece[position - start : stop - start])
                position += len(parts[-1])
                continue
            start += len(piece)
            following = next(source, None)
            if following is None:
                raise DataError(f"it ends after {start:,} bytes, before the end of {entry.key}")
            piece = memoryview(following)
        yield parts[0] if len(parts) == 1 else b"".join(parts)  # type: ignore[misc]
    for _ in source:  # the end is where a client reports a damaged transfer
        pass


class RangeFile(io.RawIOBase):
    """A seekable file over ranged reads, of at least `block` bytes each."""

    _BLOCKS_KEPT = 3

    def __init__(self, shard: Remote, block: int = 0) -> None:
        self._shard, self._block = shard, block
        self._position = 0
        self._kept: dict[int, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._shard.size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        target = memoryview(buffer).cast("B")
        first = self._position
        stop = min(first + len(target), self._shard.size)
        while self._position < stop:
            data = self._from(self._position, stop)
            done = self._position - first
            target[done : done + len(data)] = data
            self._position += len(data)
        return self._position - first

    def _from(self, start: int, stop: int) -> memoryview:
        if not self._block:
            return memoryview(self._shard.read(start, stop))
        base = start - start % self._block
        data = self._kept.pop(base, None)
        if data is None:
            data = self._shard.read(base, min(base + self._block, self._shard.size))
        self._kept[base] = data
        if len(self._kept) > self._BLOCKS_KEPT:
            del self._kept[next(iter(self._kept))]
        return memoryview(data)[start - base : stop - base]


def as_file(shard: Remote) -> BinaryIO:
    """For a library that must seek although it reads every sample."""
    if shard.streaming:
        return RangeFile(shard, block=4 << 20)  # type: ignore[return-value]
    file = io.BytesIO()
    file.writelines(shard.stream())
    return file
