"""Fetches samples through a client, and proves that each one is whole."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ..clients.base import Client
from ..datasets.formats import OBJECTS, load_format
from ..datasets.formats.base import Content, Entry, Fields, digest
from ..datasets.formats.files import Remote
from ..datasets.index import Index
from ..meter.trace import Work
from ..results.errors import DataError, StoreError, ThroughputError
from ..results.redaction import redact
from ..results.traffic import Traffic
from ..runtime.threads import Pool
from .workers import Portable

T = TypeVar("T")
STREAM_BLOCK = 4 * 1024 * 1024
_OPEN_SHARDS = 256


class Fetched(NamedTuple):
    number: int
    entry: Entry
    data: bytes
    fields: Fields | None = None


class Reader:
    """Plain data until it is first used in a process; then connected, in that process alone."""

    def __init__(
        self,
        client: Client,
        index: Index,
        format: str,
        concurrency: int,
        streaming: bool,
        with_fields: bool = False,
    ) -> None:
        self.with_fields = with_fields
        self._template = Portable(client)
        self.index, self.format = index, format
        self.concurrency, self.streaming = concurrency, streaming
        self.uri = client.location.uri
        self._owner = os.getpid()
        self._connection: _Connection | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    @property
    def connection(self) -> _Connection:
        if self._connection is None or self._connection.pid != os.getpid():
            client = copy.deepcopy(self._template.value)
            # Without workers, reads still go to a thread: a timeout cannot interrupt native code.
            threaded = self.concurrency > 1 or os.getpid() == self._owner
            self._connection = _Connection(self, client, threaded, os.getpid() == self._owner)
        return self._connection

    def disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def describe(self, sample: int) -> str:
        where = self.uri + self.index.name(self.index.object_of(sample))
        return where if self.format == OBJECTS else f"sample {self.index.key(sample)} of {where}"


class _Connection:
    def __init__(self, reader: Reader, client: Client, threaded: bool, beside_step: bool) -> None:
        self.pid, self._beside_step = os.getpid(), beside_step
        self._reader, self._index, self._client = reader, reader.index, client
        with self._naming(reader.uri):
            client.connect(reader.concurrency)
        if reader.format != OBJECTS:
            self._format = load_format(reader.format)
        self._pool = Pool(reader.concurrency) if threaded else None
        self._entry = functools.partial(reader.index.entry, with_parts=reader.with_fields)
        self._lock = threading.Lock()
        self.work = Work()
        self._cpu_mark: float | None = time.process_time()
        self._picker = functools.lru_cache(_OPEN_SHARDS)(self._open_at_random)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._picker.cache_clear()
        self._client.close()

    def take(self) -> tuple[Work, Traffic | None]:
        """What was done since the last call."""
        with self._lock:
            work, self.work = self.work, Work()
        now = time.process_time()
        work.cpu_seconds = now - (self._cpu_mark or now)
        self._cpu_mark = None if self._beside_step else now  # the step's time is not ours
        return work, self._client.take_traffic()

    @contextlib.contextmanager
    def _naming(self, what: str) -> Iterator[None]:
        try:
            yield
        except ThroughputError as error:
            if what in str(error) or type(error) is not DataError:
                raise
            raise DataError(f"cannot read {what}: {error}") from None
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            if isinstance(error, FileNotFoundError) or _MISSING.search(cause):
                cause = f"the object does not exist ({cause.splitlines()[0]})"
            raise StoreError(redact(f"cannot read {what}: {cause}")) from None

    def _tally(self, reads: int, size: int) -> None:
        with self._lock:
            self.work.reads += reads
            self.work.bytes_read += size

    def read(self, name: str, start: int, stop: int) -> bytes:
        if start == stop:
            return b""
        with self._naming(self._reader.uri + name):
            data = self._client.read(self._client.location.prefix + name, start, stop)
            if len(data) != stop - start:
                raise DataError(
                    f"it is truncated: {len(data):,} of {stop - start:,} bytes came "
                    f"from offset {start:,}"
                )
        self._tally(1, len(data))
        return data

    def stream(self, name: str, size: int) -> Iterator[bytes]:
        self._tally(1, 0)
        key, arrived = self._client.location.prefix + name, 0
        pieces = iter(self._client.stream(key, size))
        while True:
            if self._pool:
                piece = self._pool.submit(lambda source: next(source, None), pieces).result()
            else:
                piece = next(pieces, None)
            if piece is None:
                break
            arrived += len(piece)
            self._tally(0, len(piece))
            yield piece
        if arrived != size:
            raise DataError(
                f"it is truncated or was replaced: {arrived:,} bytes came, not {size:,}"
            )

    def _map(
        self, function: Callable[[Any], Any], items: Iterable[Any], ahead: int
    ) -> Iterator[Any]:
        if self._pool is None:
            return map(function, items)
        return self._pool.map(function, items, ahead if self._reader.concurrency > 1 else 1)

    def _timed(self, samples: Iterator[T]) -> Iterator[T]:
        """Adds up the time for which the decoding thread waits for reads."""
        while True:
            self._cpu_mark = self._cpu_mark or time.process_time()
            began = time.perf_counter()
            sample = next(samples, None)
            self.work.read_seconds += time.perf_counter() - began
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

    def pick(self, samples: Sequence[int]) -> Iterator[tuple[int, Fetched]]:
        """Any samples, each by its own requests, with its place among them.

        Small ones come as they arrive, so that decoding does not wait for the slowest.
        """
        concurrency = self._reader.concurrency
        if self._pool and concurrency > 1 and self._index.lengths[samples[0]] < 1 << 20:
            return self._timed(self._pool.as_completed(self._pick, samples))
        return self._timed(enumerate(self._map(self._pick, samples, concurrency)))

    def _pick(self, number: int) -> Fetched:
        entry, shard = self._entry(number), self._index.object_of(number)
        name = self._index.name(shard)
        if self._reader.format == OBJECTS:
            data, names = self.read(name, 0, entry.length), self._index.companion
            fields = {
                it.name: bytes(self.read(names(it.offset), 0, it.length)) for it in entry.parts
            }
            return self._checked(number, entry, (data, fields))
        with self._naming(self._reader.uri + name):
            return self._checked(number, entry, self._picker(shard)(entry))

    def _open_at_random(self, shard: int) -> Callable[[Entry], Content]:
        return self._format.at_random(self._shard(shard), self._reader.with_fields)

    def _shard(self, shard: int) -> Remote:
        name, size = self._index.name(shard), int(self._index.sizes[shard])
        read, stream = (
            functools.partial(self.read, name),
            functools.partial(self.stream, name, size),
        )
        return Remote(name, size, self._reader.streaming, read, stream)

    def in_order(self, shards: list[int]) -> Iterator[Fetched]:
        return self._timed(self._in_order(shards))

    def _in_order(self, shards: list[int]) -> Iterator[Fetched]:
        remotes = [self._shard(shard) for shard in shards]
        is_ranged = self._reader.streaming or self._reader.concurrency > 1
        if is_ranged and not self._client.reads_ahead:
            remotes = self._in_blocks(remotes, self._format.seeks)
        for shard, remote in zip(shards, remotes, strict=True):
            numbers = self._index.samples_of(shard)
            entries, wanted = itertools.tee(map(self._entry, numbers))
            with self._naming(self._reader.uri + remote.name):
                contents = self._format.in_order(remote, wanted, self._reader.with_fields)
                for number, entry, content in zip(numbers, entries, contents, strict=True):
                    yield self._checked(number, entry, content)

    def _in_blocks(self, remotes: list[Remote], seeks: bool) -> list[Remote]:
        """One queue of ranged reads runs through all the shards, so the next is fetched early."""
        if seeks and self._reader.streaming:
            return remotes
        ranges = (
            (remote.name, start, min(start + STREAM_BLOCK, remote.size))
            for remote in remotes
            for start in range(0, remote.size, STREAM_BLOCK)
        )
        # One more than the threads, so that all of them work while a block is being decoded.
        blocks = self._map(lambda span: self.read(*span), ranges, self._reader.concurrency + 1)
        return [
            remote._replace(
                stream=functools.partial(itertools.islice, blocks, -(-remote.size // STREAM_BLOCK))
            )
            for remote in remotes
        ]


_MISSING = re.compile("NoSuchKey|key does not exist|404 Not Found", re.I)
