"""What a shard format must do, and the ways in which it can read a shard's bytes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import io
import itertools
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...results.errors import DataError, MissingPartError, SettingError
from ...results.units import format_size
from ..samples import Count, Entry, Fields, Part, Remarks, Sample, digest
from ..spec import MAX_MEMBER_SIZE

_PIECE = 1 << 20
"""Local files are read and inflated in pieces of this size, which bounds the memory in use.

It is a multiple of tar's block size, so a tar's last header can be read again from the same piece.
"""
_SEEKING_BLOCK = 4 << 20
"""A library that seeks is served from ranges of this size, so its small reads share a request."""
_BLOCKS_KEPT = 3
"""A library that reads in order still goes back to its footer or its tables, so keep a few."""
HEAD = 12
"""A shard's first 12 bytes are enough to tell its compression, and hold a TFRecord's header."""
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b\x08",
    "xz": rb"\xfd7zXZ\0",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "zstd": rb"\x28\xb5\x2f\xfd",
}
_MODULES = {"gzip": "gzip", "xz": "lzma", "bzip2": "bz2"}
"""These are imported only when needed, since a Python may have been built without the last two."""

Content = tuple[bytes, Fields | None]
"""A sample's payload and, if they were asked for, its fields."""


class Shard(NamedTuple):
    """A stored shard, with the two ways in which a client can read it."""

    name: str
    size: int
    streaming: bool
    """Whether the memory in use must stay independent of the shard's size."""
    read: Callable[[int, int], bytes]
    stream: Callable[[], Iterator[bytes]]
    path: Path | None = None
    """The file, if the shard lies on this machine."""

    def compression(self) -> str:
        return compression_of(self.read(0, HEAD))


def local_shard(path: Path, name: str = "") -> Shard:
    def read(start: int, stop: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def stream() -> Iterator[bytes]:
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(_PIECE), b"")

    return Shard(name or path.name, path.stat().st_size, True, read, stream, path)


class Format:
    """Writes, lists and reads shards. The default readers cut samples out by offset."""

    extension = ""
    """The extension of the shards that it writes."""
    seeks = False
    """Whether even reading in order needs to seek, as to a footer."""
    is_counted = False
    """Whether it implements `count`."""
    counts_cheaply = False
    """Whether `count` reads only a few ranges."""
    may_be_empty = False
    """Whether a file of no bytes is a valid shard."""

    def write(self, samples: Iterable[Sample], path: Path) -> list[Entry] | None:
        """Write a shard, and return its entries, or None if the caller must scan it for them."""
        raise NotImplementedError

    def scan(self, shard: Shard, remarks: Remarks) -> Iterable[Entry]:
        """Check a local shard and list its samples, in the order in which they are stored."""
        raise NotImplementedError

    def count(self, shard: Shard, remarks: Remarks) -> Count | None:
        """Count a shard's samples, or return None if only `scan` can tell."""
        return None

    def fields_of(self, entry: Entry, data: bytes, parts: dict[str, bytes]) -> Fields:
        """Return a sample's fields, given its payload and the content of its other parts."""
        return parts

    def can_skip_to(self, entry: Entry) -> bool:
        """Return whether the entry can be read without decoding the samples before it."""
        return not entry.traits.compression

    def in_order(
        self, shard: Shard, entries: Iterable[Entry], with_fields: bool
    ) -> Iterator[Content]:
        """Read the shard once from its start, and yield the content of each entry."""
        entries = iter(entries)
        first = list(itertools.islice(entries, 1))
        pieces = inflated(shard.stream(), first[0].traits.compression if first else "")
        if with_fields:
            return self._in_order_with_fields(pieces, [*first, *entries])
        return zip(_slices(pieces, itertools.chain(first, entries)), itertools.repeat(None))

    def at_random(self, shard: Shard, with_fields: bool) -> Callable[[Entry], Content]:
        """Return a function that fetches the content of any entry, by ranged reads."""

        def read(span: Entry | Part) -> bytes:
            return shard.read(span.offset, span.offset + span.length)

        def pick(entry: Entry) -> Content:
            if entry.traits.compression:
                raise no_ranges(shard, "is compressed")
            return self._with_fields(entry, read) if with_fields else (read(entry), None)

        return pick

    def _in_order_with_fields(
        self, pieces: Iterator[bytes], entries: list[Entry]
    ) -> Iterator[Content]:
        """Hold each sample back until all its parts have come, since they need not be adjacent."""
        spans = [(number, span) for number, entry in enumerate(entries) for span in _spans(entry)]
        spans.sort(key=lambda pair: (pair[1].offset, pair[1].length))
        contents = _slices(pieces, (span for _, span in spans))
        arrived: defaultdict[int, dict[Entry | Part, bytes]] = defaultdict(dict)
        done = 0
        for (number, span), data in zip(spans, contents, strict=True):
            arrived[number][span] = bytes(data)
            while done < len(entries) and len(arrived[done]) > len(entries[done].parts):
                yield self._with_fields(entries[done], arrived.pop(done).__getitem__)
                done += 1

    def _with_fields(self, entry: Entry, read: Callable[[Entry | Part], bytes]) -> Content:
        data = read(entry)
        parts = {part.name: read(part) for part in entry.parts}
        for span, content in zip(_spans(entry), (data, *parts.values()), strict=True):
            if span.digest and digest(content) != span.digest:
                raise DataError(f"sample {entry.key} is not as it was written or indexed")
        return data, self.fields_of(entry, data, parts)


def _spans(entry: Entry) -> list[Entry | Part]:
    return [entry, *entry.parts]


def _slices(pieces: Iterator[bytes], spans: Iterable[Entry | Part]) -> Iterator[bytes]:
    """Cut samples from a stream. Only a sample that straddles two pieces is copied."""
    file = ForwardFile(pieces)
    for span in spans:
        file.seek(span.offset)
        parts = list(file.pieces(span.length))
        if file.tell() < span.offset + span.length:
            raise DataError(f"it is truncated before the end of {span[0]}")
        yield parts[0] if len(parts) == 1 else b"".join(parts)  # type: ignore[misc]
    for _ in pieces:  # A client reports a damaged transfer only at its end.
        pass


def no_ranges(shard: Shard, why: str) -> SettingError:
    """Return the error for a shard that cannot be read at random."""
    return SettingError(
        f"{shard.name} {why}, so it cannot be read by ranges; "
        "use access='sequential', or repack it with s3_shard_sizes"
    )


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Add the shard's name to a format's errors, which call the shard "it"."""
    try:
        yield
    except DataError as error:
        raise DataError(f"cannot read {place}: {error}") from None


def check_not_empty(format: Format, shard: Shard) -> None:
    if not (shard.size or format.may_be_empty):
        raise DataError("it is empty")


def scan_shard(
    format: Format, path: Path, name: str, folder: str = "", remarks: Remarks | None = None
) -> list[Entry]:
    """List a local shard's samples. A sample without a key is named after its position."""
    shard = local_shard(path, name)
    with naming(folder + name):
        check_not_empty(format, shard)
        return [
            entry if entry.key else entry._replace(key=f"{name.replace('/', '-')}#{number}")
            for number, entry in enumerate(format.scan(shard, remarks or Remarks()))
        ]


def with_rest_as_extra(entries: list[Entry], shard: Shard) -> list[Entry]:
    """Share the bytes of a table's other columns evenly, as they are not stored row by row."""
    rest = max(0, shard.size - sum(entry.length for entry in entries))
    return [entry._replace(extra=rest // len(entries)) for entry in entries]


class ForwardFile(io.RawIOBase):
    """A file over a stream of pieces, for a parser or a decompressor that reads from start to end.

    It holds one piece at a time, so a length that a damaged header claims allocates nothing.
    """

    def __init__(self, pieces: Iterable[bytes], longest_read: int = MAX_MEMBER_SIZE) -> None:
        self._source = iter(pieces)
        self._longest_read = longest_read
        self._piece = memoryview(b"")
        self._piece_start = 0
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:  # type: ignore[override]
        if position < self._piece_start:
            raise DataError("it is damaged: a header points backwards")
        self._position = position

    def pieces(self, size: int) -> Iterator[memoryview]:
        """Yield the next `size` bytes, or as many as are left, without copying them."""
        stop = self._position + size
        while self._position < stop:
            if part := self._piece[self._position - self._piece_start : stop - self._piece_start]:
                self._position += len(part)
                yield part
                continue
            following = next(self._source, None)
            if following is None:
                return
            self._piece_start += len(self._piece)
            self._piece = memoryview(following)

    def read(self, size: int) -> bytes:  # type: ignore[override]
        if size > self._longest_read:
            raise DataError(f"it is damaged: a header claims {format_size(min(size, 2**63))}")
        return b"".join(self.pieces(size))


class RangeFile(io.RawIOBase):
    """A seekable file over a shard's ranged reads."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._position = 0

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
            data = self._shard.read(self._position, stop)
            done = self._position - first
            target[done : done + len(data)] = data
            self._position += len(data)
        return self._position - first


def as_file(shard: Shard) -> BinaryIO:
    """Return the shard as a file, for a library that must seek although it reads every sample."""
    if not shard.streaming:
        file = io.BytesIO()
        file.writelines(shard.stream())
        return file

    @functools.lru_cache(_BLOCKS_KEPT)
    def block_at(start: int) -> memoryview:
        return memoryview(shard.read(start, min(start + _SEEKING_BLOCK, shard.size)))

    def read_within_block(start: int, stop: int) -> Any:
        base = start - start % _SEEKING_BLOCK
        return block_at(base)[start - base : stop - base]

    return RangeFile(shard._replace(read=read_within_block))  # type: ignore[return-value]


def compression_of(head: bytes) -> str:
    """Return the compression of a file that begins with these bytes, or "" for none."""
    return next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, head)), "")


def inflated(pieces: Iterable[bytes], compression: str, size: int = _PIECE) -> Iterator[bytes]:
    """Yield a stream's content. Compressed content comes in pieces of at most `size`."""
    if not compression:
        yield from pieces
        return
    if compression == "zstd" and not importlib.util.find_spec("pyarrow"):
        raise MissingPartError("zstd needs the 'parquet' extra (pip install pyarrow)")
    failed_reads: list[Exception] = []

    def fetched() -> Iterator[bytes]:
        try:
            yield from pieces
        except Exception as error:
            failed_reads.append(error)
            raise

    try:
        yield from _inflate(ForwardFile(fetched()), compression, size)
    except Exception as error:  # Each library raises errors of its own.
        if failed_reads:  # The transfer or the disk has failed, which is no damage to the shard.
            raise failed_reads[0] from None
        raise DataError(f"its {compression} stream is truncated or damaged: {error}") from None


def _inflate(source: Any, compression: str, size: int) -> Iterator[bytes]:
    if compression == "zlib":
        inflater = zlib.decompressobj()
        while not inflater.eof:
            data = inflater.unconsumed_tail or source.read(_PIECE)
            piece = inflater.decompress(data, size)
            if not piece and not data:
                raise EOFError("it has no end")
            yield piece
        return
    if compression == "zstd":
        import pyarrow

        file = pyarrow.CompressedInputStream(pyarrow.PythonFile(source, "r"), "zstd")
    else:
        file = importlib.import_module(_MODULES[compression]).open(source)
    with file:
        yield from iter(lambda: file.read(size), b"")
