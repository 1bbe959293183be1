"""Fetches samples through a client, and proves that each one is whole."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ..clients.base import Client
from ..datasets.formats import OBJECTS, load_format
from ..datasets.formats.base import Content, Shard
from ..datasets.index import Index
from ..datasets.samples import Entry, Fields, digest
from ..meter.trace import Work
from ..results.errors import DataError, StoreError, ThroughputError
from ..results.redaction import redact
from ..results.traffic import Traffic
from ..runtime.threads import Pool
from .workers import Portable

T = TypeVar("T")
_STREAM_BLOCK = 4 * 1024 * 1024
"""A worker holds one such range of a shard for each request in flight, and one more."""
_OPEN_SHARDS = 256
"""An open shard holds its footer or its tables in memory, so only this many stay open."""
_SMALL_SAMPLE = 1 << 20
"""Samples below this size are all requested at once, since a whole batch fits in memory."""
_MISSING = re.compile("NoSuchKey|key does not exist|404 Not Found", re.I)


class Fetched(NamedTuple):
    number: int
    entry: Entry
    data: bytes
    fields: Fields | None = None


class Reader:
    """Describes what to read and how. It can be pickled, and connects anew in each process."""

    def __init__(
        self,
        client: Client,
        index: Index,
        format: str,
        concurrency: int,
        streaming: bool,
        with_fields: bool,
    ) -> None:
        self.index = index
        self.format = format
        self.concurrency = concurrency
        self.streaming = streaming
        self.with_fields = with_fields
        self.uri = client.location.uri
        self._client = Portable(client)
        self._owner = os.getpid()
        self._connection: _Connection | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    @property
    def connection(self) -> _Connection:
        if self._connection is None or self._connection.pid != os.getpid():
            client = copy.deepcopy(self._client.value)
            self._connection = _Connection(self, client, in_worker=os.getpid() != self._owner)
        return self._connection

    def disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def describe(self, sample: int) -> str:
        where = self.uri + self.index.name(self.index.object_of(sample))
        return where if self.format == OBJECTS else f"sample {self.index.key(sample)} of {where}"


class _Connection:
    """One process's client and threads, and the tally of what they have done."""

    def __init__(self, reader: Reader, client: Client, in_worker: bool) -> None:
        self.pid = os.getpid()
        self._in_worker = in_worker
        self._reader = reader
        self._index = reader.index
        self._client = client
        with _naming(reader.uri):
            client.connect(reader.concurrency)
        if reader.format != OBJECTS:
            self._format = load_format(reader.format)
        # Without workers, reads still go to a thread: a timeout cannot interrupt native code.
        needs_threads = reader.concurrency > 1 or not in_worker
        self._pool = Pool(reader.concurrency) if needs_threads else None
        self._entry = functools.partial(reader.index.entry, with_parts=reader.with_fields)
        self._picker = functools.lru_cache(_OPEN_SHARDS)(self._open_at_random)
        self._lock = threading.Lock()
        self._work = Work()
        self._cpu_mark: float | None = time.process_time()

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._picker.cache_clear()
        self._client.close()

    def take_work(self) -> tuple[Work, Traffic | None]:
        """Return what has been done since the last call."""
        with self._lock:
            work = self._work
            self._work = Work()
        now = time.process_time()
        work.cpu_seconds = now - (self._cpu_mark or now)
        # Without workers the training step runs next, and its time is not ours.
        self._cpu_mark = now if self._in_worker else None
        return work, self._client.take_traffic()

    def pick(self, samples: Sequence[int]) -> Iterator[tuple[int, Fetched]]:
        """Fetch any samples, each by its own requests, and yield each with its place among them.

        Small samples come as they arrive, so that decoding does not wait for the slowest.
        """
        concurrency = self._reader.concurrency
        if self._pool and concurrency > 1 and self._index.lengths[samples[0]] < _SMALL_SAMPLE:
            return self._timed(self._pool.as_completed(self._pick, samples))
        return self._timed(enumerate(self._map(self._pick, samples, concurrency)))

    def in_order(self, shards: list[int]) -> Iterator[Fetched]:
        """Fetch every sample of these shards, in the order in which they are stored."""
        return self._timed(self._in_order(shards))

    def read(self, name: str, start: int, stop: int) -> bytes:
        if start == stop:
            return b""
        with _naming(self._reader.uri + name):
            data = self._client.read(self._client.location.prefix + name, start, stop)
            if len(data) != stop - start:
                raise DataError(
                    f"it is truncated: {len(data):,} of {stop - start:,} bytes came "
                    f"from offset {start:,}"
                )
        self._tally(1, len(data))
        return data

    def _stream(self, name: str, size: int) -> Iterator[bytes]:
        """Yield a whole object, in the pieces in which the client gives it."""
        self._tally(1, 0)
        arrived = 0
        with _naming(self._reader.uri + name):
            pieces = iter(self._client.stream(self._client.location.prefix + name, size))
            while (piece := self._next_piece(pieces)) is not None:
                arrived += len(piece)
                self._tally(0, len(piece))
                yield piece
            if arrived != size:
                raise DataError(
                    f"it is truncated or was replaced: {arrived:,} bytes came, not {size:,}"
                )

    def _next_piece(self, pieces: Iterator[bytes]) -> bytes | None:
        if self._pool:
            return self._pool.submit(lambda source: next(source, None), pieces).result()
        return next(pieces, None)

    def _tally(self, reads: int, size: int) -> None:
        with self._lock:
            self._work.reads += reads
            self._work.bytes_read += size

    def _map(
        self, function: Callable[[Any], Any], items: Iterable[Any], ahead: int
    ) -> Iterator[Any]:
        if self._pool is None:
            return map(function, items)
        return self._pool.map(function, items, ahead if self._reader.concurrency > 1 else 1)

    def _timed(self, samples: Iterator[T]) -> Iterator[T]:
        """Add up the time for which the decoding thread waits for reads."""
        while True:
            if self._cpu_mark is None:
                self._cpu_mark = time.process_time()
            began = time.perf_counter()
            sample = next(samples, None)
            self._work.read_seconds += time.perf_counter() - began
            if sample is None:
                return
            yield sample

    def _checked(self, number: int, entry: Entry, content: Content) -> Fetched:
        data, fields = content
        if len(data) != entry.length or (entry.digest and digest(data) != entry.digest):
            raise DataError(
                f"{self._reader.describe(number)} is corrupt: its bytes are not those that were "
                "written or indexed"
            )
        return Fetched(number, entry, data, fields)

    def _pick(self, number: int) -> Fetched:
        entry = self._entry(number)
        object_number = self._index.object_of(number)
        name = self._index.name(object_number)
        if self._reader.format == OBJECTS:
            data = self.read(name, 0, entry.length)
            fields = {
                part.name: bytes(self.read(self._index.companion(part.offset), 0, part.length))
                for part in entry.parts
            }
            return self._checked(number, entry, (data, fields))
        with _naming(self._reader.uri + name):
            return self._checked(number, entry, self._picker(object_number)(entry))

    def _open_at_random(self, shard: int) -> Callable[[Entry], Content]:
        return self._format.at_random(self._shard(shard), self._reader.with_fields)

    def _shard(self, number: int) -> Shard:
        name = self._index.name(number)
        size = int(self._index.sizes[number])
        read = functools.partial(self.read, name)
        stream = functools.partial(self._stream, name, size)
        return Shard(name, size, self._reader.streaming, read, stream)

    def _in_order(self, shard_numbers: list[int]) -> Iterator[Fetched]:
        reader = self._reader
        shards = [self._shard(number) for number in shard_numbers]
        wants_blocks = reader.streaming or reader.concurrency > 1
        has_own_blocks = self._client.reads_ahead or (reader.streaming and self._format.seeks)
        if wants_blocks and not has_own_blocks:
            shards = self._in_blocks(shards)
        for shard_number, shard in zip(shard_numbers, shards, strict=True):
            numbers = self._index.samples_of(shard_number)
            entries, wanted = itertools.tee(map(self._entry, numbers))
            with _naming(reader.uri + shard.name):
                contents = self._format.in_order(shard, wanted, reader.with_fields)
                for number, entry, content in zip(numbers, entries, contents, strict=True):
                    yield self._checked(number, entry, content)

    def _in_blocks(self, shards: list[Shard]) -> list[Shard]:
        """Stream all the shards from one queue of ranged reads, so the next is fetched early."""
        ranges = (
            (shard.name, start, min(start + _STREAM_BLOCK, shard.size))
            for shard in shards
            for start in range(0, shard.size, _STREAM_BLOCK)
        )
        # With one block more than threads, all of them work while a block is being decoded.
        blocks = self._map(lambda span: self.read(*span), ranges, self._reader.concurrency + 1)

        def from_the_queue(shard: Shard) -> Shard:
            count = math.ceil(shard.size / _STREAM_BLOCK)
            return shard._replace(stream=lambda: itertools.islice(blocks, count))

        return list(map(from_the_queue, shards))


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    """Turn an error of a client or a format into one of ours, which names the object."""
    try:
        yield
    except ThroughputError as error:
        if place in str(error) or type(error) is not DataError:
            raise
        raise DataError(f"cannot read {place}: {error}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, FileNotFoundError) or _MISSING.search(cause):
            cause = f"the object does not exist ({cause.splitlines()[0]})"
        raise StoreError(redact(f"cannot read {place}: {cause}")) from None
