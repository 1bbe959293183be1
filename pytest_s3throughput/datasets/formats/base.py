"""What a shard format must do."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ...results.errors import DataError, SettingError
from ...results.units import format_size
from ..names import Label, Remarks
from ..spec import MAX_MEMBER_SIZE
from .files import Remote, inflated

Fields = dict[str, Any]
"""All of a sample but its payload, its key and a plain label. Files are bytes."""


class Traits(NamedTuple):
    """Of a payload. Many samples share them."""

    extension: str = ""
    """Of a file, from its first dot on. Empty if only the content can tell."""
    column: str = ""
    """In a table or a record."""
    compression: str = ""
    """Of its shard."""
    dtype: str = ""
    """With `shape`, if the bytes are those of an array."""
    shape: tuple[int, ...] = ()


class Sample(NamedTuple):
    key: str
    extension: str
    data: bytes
    label: int
    fields: Fields | None = None
    traits: Traits = Traits()


class Part(NamedTuple):
    """Bytes of a sample beside its payload."""

    name: str
    offset: int
    """Into the shard. For a file of its own, its number among the index's companions."""
    length: int
    digest: int = 0


class Entry(NamedTuple):
    key: str
    offset: int
    """Bytes into the shard, or rows where the format's own library does the reading."""
    length: int
    label: Label
    digest: int
    """0 if it is not known."""
    extra: int = 0
    """The bytes of its other parts, such as a second image, a mask or a caption."""
    traits: Traits = Traits()
    parts: tuple[Part, ...] = ()


class Count(NamedTuple):
    samples: int
    least_bytes: int
    """What a loader must fetch that takes only the main field."""


Content = tuple[bytes, Fields | None]


def digest(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) or 1


def digest_of(pieces: Iterable[memoryview]) -> tuple[int, int]:
    """Their length and their digest, without joining them."""
    state, length = xxhash.xxh3_64(), 0
    for piece in pieces:
        state.update(piece)
        length += len(piece)
    return length, state.intdigest() or 1


def with_rest_as_extra(entries: list[Entry], path: Path) -> list[Entry]:
    """For a table with further columns, which are not stored row by row."""
    rest = max(0, path.stat().st_size - sum(entry.length for entry in entries))
    return [entry._replace(extra=rest // len(entries)) for entry in entries]


def check_size(name: str, size: int) -> None:
    if size > MAX_MEMBER_SIZE:
        shown = format_size(min(size, 2**63))
        raise DataError(f"{name} holds {shown}; the limit for one sample is 2 GiB")


class Format:
    """The defaults suit a format whose samples lie in the shard as they are."""

    extension = ""
    """Of the shards that it writes."""
    seeks = False
    """Whether even reading in order needs to seek, as to a footer."""
    is_counted = False
    """Whether it has `count`."""
    counts_cheaply = False
    """Whether `count` reads only a few ranges."""

    def write(self, samples: Iterable[Sample], path: Path) -> list[Entry] | None:
        """May return what `scan` would, which spares reading the shard back."""
        raise NotImplementedError

    def scan(self, path: Path, remarks: Remarks) -> Iterable[Entry]:
        """Check a shard and list its samples, in the order in which they are stored."""
        raise NotImplementedError

    def count(self, shard: Remote, remarks: Remarks) -> Count | None:
        """None where only `scan` can tell."""
        return None

    def fields_of(self, entry: Entry, data: bytes, parts: dict[str, bytes]) -> Fields:
        return parts

    def in_order(self, shard: Remote, entries: Iterable[Entry], whole: bool) -> Iterator[Content]:
        """Each payload, and if `whole` its fields."""
        entries = iter(entries)
        first = list(itertools.islice(entries, 1))
        pieces = inflated(shard.stream(), first[0].traits.compression if first else "")
        if whole:
            return self._with_parts(pieces, [*first, *entries])
        return zip(slices(pieces, itertools.chain(first, entries)), itertools.repeat(None))

    def _with_parts(self, pieces: Iterable[bytes], entries: list[Entry]) -> Iterator[Content]:
        """A sample waits until all its parts have come, since they need not be adjacent."""
        spans = [(n, span) for n, entry in enumerate(entries) for span in _spans(entry)]
        spans.sort(key=lambda pair: (pair[1].offset, pair[1].length))
        arrived: defaultdict[int, dict[Entry | Part, bytes]] = defaultdict(dict)
        done = 0
        for (number, span), data in zip(spans, slices(pieces, (s for _, s in spans)), strict=True):
            arrived[number][span] = bytes(data)
            while done < len(entries) and len(arrived[done]) > len(entries[done].parts):
                yield self._whole(entries[done], arrived.pop(done).__getitem__)
                done += 1

    def _whole(self, entry: Entry, read: Callable[[Entry | Part], bytes]) -> Content:
        data, parts = read(entry), {part.name: read(part) for part in entry.parts}
        for span, content in zip(_spans(entry), (data, *parts.values()), strict=True):
            if span.digest and digest(content) != span.digest:
                raise DataError(f"sample {entry.key} is not as it was written or indexed")
        return data, self.fields_of(entry, data, parts)

    def at_random(self, shard: Remote, whole: bool) -> Callable[[Entry], Content]:
        def read(span: Entry | Part) -> bytes:
            return shard.read(span.offset, span.offset + span.length)

        def pick(entry: Entry) -> Content:
            if entry.traits.compression:
                raise no_ranges(shard, "is compressed")
            return self._whole(entry, read) if whole else (read(entry), None)

        return pick


def _spans(entry: Entry) -> list[Entry | Part]:
    return [entry, *entry.parts]


def no_ranges(shard: Remote, why: str) -> SettingError:
    return SettingError(
        f"{shard.name} {why}, so it cannot be read by ranges; "
        "use access='sequential', or repack it with s3_shard_sizes"
    )


def slices(pieces: Iterable[bytes], entries: Iterable[Entry | Part]) -> Iterator[bytes]:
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
                raise DataError(f"it ends after {start:,} bytes, before the end of {entry[0]}")
            piece = memoryview(following)
        yield parts[0] if len(parts) == 1 else b"".join(parts)  # type: ignore[misc]
    for _ in source:  # the end is where a client reports a damaged transfer
        pass
