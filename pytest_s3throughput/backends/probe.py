"""Measures a store's latency and speed with ranged GETs, within fixed bounds."""

from __future__ import annotations

import contextlib
import itertools
import random
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..results.errors import DataError, StoreError
from ..runtime.threads import parallel_map
from . import aws
from .bucket_store import BucketStore
from .location import Location
from .stores import Stored

MOST_REQUESTS, MOST_BYTES = 1000, 10**9
CONNECTIONS = 32
_LISTED = 1000
_LATENCIES, _AT_ONCE = 400, 4
_ALONE, _SHORT, _TOGETHER = 8, 32, 512
_SECONDS = (15, 8, 12)
"""For latency, one connection and many. Connecting and short reads get 3 each."""
_LONGEST_RANGE, _SHORT_RANGE, _PIECE = 16 << 20, 1 << 17, 1 << 16
_SMALL = 1 << 20
_QUANTILES = 100
_MOST_FAILURES = 20
_SATURATED = 0.8
_BUSY = 0.8
_clock = time.perf_counter


class Transfer(NamedTuple):
    asked: float
    first_byte: float
    ended: float
    size: int


@dataclass
class Measured:
    quantiles: list[float]
    """Of the time to the first byte, from the least to the most in even steps."""
    connection: float | None
    together: float
    """The bytes a second that many connections reached."""
    total: float | None
    """The same, if that was the link's limit."""
    burst: float = 0.0
    warnings: list[str] = field(default_factory=list)


def quantiles_of(times: Sequence[float]) -> list[float]:
    if len(times) < 2:
        return [*times]
    inner = statistics.quantiles(times, n=_QUANTILES, method="inclusive")
    return sorted([min(times), *inner, max(times)])


def speed_of_one(transfers: Sequence[Transfer]) -> float | None:
    """After the first byte, since the simulator adds the latency to that."""
    seconds = sum(one.ended - one.first_byte for one in transfers)
    return sum(one.size for one in transfers) / seconds if seconds > 0 else None


def burst_of(short: Sequence[Transfer], one: float | None) -> float:
    """The bytes by which short reads were ahead of a connection's speed."""
    ahead = (t.size - (t.ended - t.first_byte) * (one or 0) for t in short)
    return max(0.0, statistics.median(ahead))


def speed_of_many(transfers: Sequence[Transfer], one: float | None) -> tuple[float, bool]:
    """And whether they held each other up. Small objects are bound by latency, and do not."""
    began, ended = min(t.first_byte for t in transfers), max(t.ended for t in transfers)
    together = sum(t.size for t in transfers) / max(ended - began, 1e-9)
    each = speed_of_one(transfers)
    return together, bool(one and each and each < _SATURATED * one and together >= one / 2)


class Probe:
    def __init__(self, location: Location, most_bytes: int = MOST_BYTES) -> None:
        self._location, self._most_bytes = location, most_bytes
        self._s3 = aws.connect(
            location,
            max_pool_connections=CONNECTIONS,
            connect_timeout=3,
            read_timeout=5,
            retries={"total_max_attempts": 1},
        )
        # Between these two, so that botocore's own work is not taken for the store's.
        self._marks = marks = threading.local()
        for event, name in (("before-send", "asked"), ("before-parse", "first_byte")):
            self._s3.meta.events.register(
                f"{event}.s3.GetObject", lambda name=name, **_: setattr(marks, name, _clock())
            )
        self._lock, self._chance = threading.Lock(), random.Random()
        self.requests = self.bytes = 0
        self._failures: list[StoreError] = []

    def _get(self, item: Stored, size: int, deadline: float) -> Transfer:
        size, got, where = min(size, item.size), 0, self._location
        with self._lock:  # all of it, since the store may send what is never read
            self.requests, self.bytes = self.requests + 1, self.bytes + size
        start = self._chance.randrange(item.size - size + 1)
        with aws.explained(f"cannot read {where.uri}{item.name}"):
            wanted = {"Key": where.prefix + item.name, "Range": f"bytes={start}-{start + size - 1}"}
            body = self._s3.get_object(Bucket=where.bucket, **wanted)["Body"]
            with contextlib.closing(body):
                for piece in body.iter_chunks(_PIECE):
                    got += len(piece)
                    if got > size or (got < size and _clock() > deadline):
                        break
        return Transfer(self._marks.asked, self._marks.first_byte, _clock(), got)

    def _phase(
        self, items: Sequence[Stored], size: int, count: int, threads: int, seconds: float
    ) -> list[Transfer]:
        deadline = _clock() + seconds
        chosen = itertools.islice(itertools.cycle(items), count)

        def get(item: Stored) -> Transfer | None:
            try:
                return self._get(item, size, deadline) if _clock() < deadline else None
            except StoreError as error:  # a store sheds a request now and then
                self._failures.append(error)
                if len(self._failures) > _MOST_FAILURES:
                    raise
                return None

        if not (found := [one for one in parallel_map(get, chosen, threads) if one]):
            raise self._failures[-1]
        return found

    def run(self, say: Callable[[str], object]) -> Measured:
        listed = itertools.islice(BucketStore(self._location, self._s3).list(), _LISTED)
        if not (items := [item for item in listed if item.size]):
            raise DataError(f"{self._location.uri} holds no object with content to read")
        self._chance.shuffle(items)
        largest = max(item.size for item in items)
        large = [item for item in items if 2 * item.size >= min(largest, _LONGEST_RANGE)]
        room = self._most_bytes - _LATENCIES - CONNECTIONS
        size = max(1, min(_LONGEST_RANGE, largest, room // (_ALONE + _SHORT + CONNECTIONS)))

        say("measuring the time to the first byte")
        # A handshake is paid once for each connection, and is no latency.
        self._phase(items, 1, CONNECTIONS, CONNECTIONS, 3)
        firsts = self._phase(items, 1, _LATENCIES, _AT_ONCE, _SECONDS[0])
        say("measuring one connection")
        one = speed_of_one(self._phase(large, size, _ALONE, 1, _SECONDS[1]))
        short = self._phase(large, min(size, _SHORT_RANGE), _SHORT, 1, 3)
        say(f"measuring {CONNECTIONS} connections")
        count = min(_TOGETHER, (self._most_bytes - self.bytes) // size)
        began, worked = _clock(), time.process_time()
        many = self._phase(large, size, count, CONNECTIONS, _SECONDS[2])
        is_busy = time.process_time() - worked > _BUSY * (_clock() - began)

        together, is_limit = speed_of_many(many, one)
        quantiles = quantiles_of([t.first_byte - t.asked for t in firsts])
        found = Measured(quantiles, one, together, together if is_limit and not is_busy else None)
        found.burst = burst_of(short, one)
        if size < _SMALL:
            found.warnings.append(
                "its reads were under 1 MB, so the speeds say little about shards; "
                "for those, probe a prefix that has some"
            )
        if failures := self._failures:
            found.warnings.append(f"{len(failures)} of its requests failed: {failures[0]}")
        if is_busy:
            found.warnings.append("this process, and not the store, limited the many connections")
        return found
