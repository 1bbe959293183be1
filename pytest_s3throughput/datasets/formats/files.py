"""A stored shard as the file that a library or a parser wants."""

from __future__ import annotations

import gzip
import importlib
import importlib.util
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...results.errors import DataError, MissingPartError
from ...results.units import format_size

PIECE = 1 << 20
_LOOK_BACK = 1024


class Remote(NamedTuple):
    """A stored shard, as a client reads it."""

    name: str
    size: int
    streaming: bool
    """Whether memory must stay independent of the shard's size."""
    read: Callable[[int, int], bytes]
    stream: Callable[[], Iterator[bytes]]
    path: Path | None = None
    """If it lies on this machine."""


def local_shard(path: Path, name: str = "") -> Remote:
    def read(start: int, stop: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def stream() -> Iterator[bytes]:
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(PIECE), b"")

    return Remote(name or path.name, path.stat().st_size, True, read, stream, path)


class Forward:
    """A file over a stream, for a parser. A length that it is told allocates nothing by itself."""

    def __init__(self, pieces: Iterable[bytes], longest_read: int) -> None:
        self._source, self._longest_read = iter(pieces), longest_read
        self._buffer, self._start, self._position = b"", 0, 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._start:
            raise DataError("it is damaged: a header points backwards")
        self._position = position

    def pieces(self, size: int) -> Iterator[memoryview]:
        """Of the next `size` bytes, or of as many as there are."""
        while size > 0:
            offset = self._position - self._start
            if offset < len(self._buffer):
                part = memoryview(self._buffer)[offset : offset + size]
                self._position, size = self._position + len(part), size - len(part)
                yield part
            elif (piece := next(self._source, None)) is None:
                return
            else:
                kept = self._buffer[-_LOOK_BACK:]
                self._start += len(self._buffer) - len(kept)
                self._buffer = kept + piece

    def read(self, size: int) -> bytes:
        if size > self._longest_read:
            raise DataError(f"it is damaged: a header claims {format_size(min(size, 2**63))}")
        return b"".join(self.pieces(size))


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


# Shards that are compressed as a whole, told by their first bytes.

HEAD = 12
_HEADS = {
    "gzip": rb"\x1f\x8b\x08",
    "xz": rb"\xfd7zXZ\0",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "zstd": rb"\x28\xb5\x2f\xfd",
}


def compression_of(head: bytes) -> str:
    """Empty for none."""
    return next((name for name, start in _HEADS.items() if re.match(start, head)), "")


def inflated(pieces: Iterable[bytes], compression: str, size: int = PIECE) -> Iterator[bytes]:
    """In pieces of at most `size`."""
    if not compression:
        yield from pieces
        return
    source = _Pieces(pieces)
    if compression == "zstd" and not importlib.util.find_spec("pyarrow"):
        raise MissingPartError("zstd needs the 'parquet' extra (pip install pyarrow)")
    try:
        yield from _inflate(io.BufferedReader(source), compression, size)
    except Exception as error:  # each library has its own
        if source.failure:
            raise source.failure from None
        raise DataError(f"its {compression} stream is truncated or damaged: {error}") from None


def _inflate(source: Any, compression: str, size: int) -> Iterator[bytes]:
    if compression == "zlib":
        inflater = zlib.decompressobj()
        while not inflater.eof:
            data = inflater.unconsumed_tail or source.read(PIECE)
            if not (piece := inflater.decompress(data, size)) and not data:
                raise EOFError("it has no end")
            yield piece
        return
    if compression == "zstd":
        import pyarrow

        file = pyarrow.CompressedInputStream(pyarrow.PythonFile(source, "r"), "zstd")
    else:  # a Python may have been built without these two
        module = {"xz": "lzma", "bzip2": "bz2"}.get(compression)
        file = (importlib.import_module(module) if module else gzip).open(source)
    with file:
        yield from iter(lambda: file.read(size), b"")


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._source, self._left = iter(pieces), memoryview(b"")
        self.failure: Exception | None = None
        """Of the transfer, which says nothing against the shard."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            while not self._left and (piece := next(self._source, None)) is not None:
                self._left = memoryview(piece)
        except Exception as error:
            self.failure = error
            raise
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size
