"""Measures a store's latency and bandwidth with ranged GETs, within fixed bounds."""

from __future__ import annotations

import contextlib
import itertools
import random
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..results.errors import DataError, StoreError
from ..runtime.threads import parallel_map
from . import aws
from .aws import BucketStore
from .location import Location
from .stores import Stored

# The user is promised these bounds, and under a minute. The phases below add up to less.
MOST_REQUESTS = 1000
MOST_BYTES = 10**9

CONNECTIONS = 32
"""At S3's 87.5 MB/s each, this many connections nearly fill a link of 25 Gbit/s."""


class _Phase(NamedTuple):
    """It ends after that many requests or seconds, whichever comes first."""

    requests: int
    connections: int
    seconds: float


# A handshake is paid once for each connection, so it must not count as latency.
_HANDSHAKES = _Phase(CONNECTIONS, CONNECTIONS, seconds=3)
# Four of these reads lie above the 99th percentile. Few connections keep this process idle.
_LATENCY = _Phase(400, 4, seconds=15)
_ONE_CONNECTION = _Phase(8, 1, seconds=8)
_SHORT_READS = _Phase(32, 1, seconds=3)
_MANY_CONNECTIONS = _Phase(512, CONNECTIONS, seconds=12)

_LISTED_OBJECTS = 1000
"""One page of a listing, and so one request."""
_LONG_RANGE = 16 << 20
"""It takes 0.2 s at S3's speed, which is long beside a connection's slow start."""
_SHORT_RANGE = 128 << 10
"""About the size of a training image."""
_MIN_TELLING_RANGE = 1 << 20
"""A shorter read ends before its connection has reached its speed."""
_PIECE_SIZE = 64 << 10
"""The deadline is checked after each piece."""
_MAX_FAILURES = 20
"""A store sheds a request now and then. More than 2% of them means that something is wrong."""
_SATURATED_SHARE = 0.8
"""Connections hold each other up if each gets less than this share of its speed alone."""
_BUSY_SHARE = 0.8
"""Above this share of one core, Python is the limit and not the store."""


class Transfer(NamedTuple):
    """One read. Its times are by `time.perf_counter`."""

    asked: float
    first_byte: float
    ended: float
    size: int


@dataclass
class Measured:
    quantiles: list[float]
    """The times to the first byte, from the least to the most in even steps."""
    connection: float | None
    """The bytes a second of one connection."""
    together: float
    """The bytes a second that many connections reached."""
    total: float | None
    """The same as `together`, if that was the link's limit."""
    burst: float
    warnings: list[str]


def quantiles_of(times: Sequence[float]) -> list[float]:
    """Return the least time, the 99 percentiles and the greatest."""
    if len(times) < 2:
        return list(times)
    percentiles = statistics.quantiles(times, n=100, method="inclusive")
    return sorted([min(times), *percentiles, max(times)])


def speed_of_each(transfers: Sequence[Transfer]) -> float | None:
    """Return the bytes a second after the first byte, since the simulator adds the latency."""
    seconds = sum(transfer.ended - transfer.first_byte for transfer in transfers)
    return sum(transfer.size for transfer in transfers) / seconds if seconds > 0 else None


def burst_of(short_reads: Sequence[Transfer], speed: float | None) -> float:
    """Return the bytes by which short reads were ahead of a connection's speed."""
    ahead = [read.size - (read.ended - read.first_byte) * (speed or 0) for read in short_reads]
    return max(0.0, statistics.median(ahead))


def speed_of_many(transfers: Sequence[Transfer], speed_alone: float | None) -> tuple[float, bool]:
    """Return the speed of these transfers together, and whether they held each other up.

    Small objects are bound by latency, and do not.
    """
    began = min(transfer.first_byte for transfer in transfers)
    ended = max(transfer.ended for transfer in transfers)
    together = sum(transfer.size for transfer in transfers) / max(ended - began, 1e-9)
    each = speed_of_each(transfers)
    if not speed_alone or not each:
        return together, False
    # A link cannot be much slower than one connection that went through it.
    is_plausible = together >= speed_alone / 2
    return together, is_plausible and each < _SATURATED_SHARE * speed_alone


class Probe:
    def __init__(self, location: Location, most_bytes: int = MOST_BYTES) -> None:
        self.requests = 0
        self.bytes = 0
        self._location = location
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._random = random.Random()
        self._failures: list[StoreError] = []
        self._s3 = aws.connect_impatiently(location, attempts=1, max_pool_connections=CONNECTIONS)
        # Latency is timed between these two events, which leaves out botocore's own work.
        self._times = threading.local()
        self._s3.meta.events.register("before-send.s3.GetObject", self._on_send)
        self._s3.meta.events.register("before-parse.s3.GetObject", self._on_first_byte)

    def _on_send(self, **_: object) -> None:
        self._times.asked = time.perf_counter()

    def _on_first_byte(self, **_: object) -> None:
        self._times.first_byte = time.perf_counter()

    def run(self, say: Callable[[str], object]) -> Measured:
        objects = self._list_objects()
        longest_range = min(_LONG_RANGE, max(item.size for item in objects))
        large_objects = [item for item in objects if 2 * item.size >= longest_range]
        # The bytes must last until each of the many connections has had one read.
        room = self._most_bytes - _HANDSHAKES.requests - _LATENCY.requests
        fewest_reads = _ONE_CONNECTION.requests + _SHORT_READS.requests + CONNECTIONS
        size = max(1, min(longest_range, room // fewest_reads))

        say("measuring the time to the first byte")
        self._run_phase(_HANDSHAKES, objects, size=1)
        tiny_reads = self._run_phase(_LATENCY, objects, size=1)

        say("measuring one connection")
        speed_alone = speed_of_each(self._run_phase(_ONE_CONNECTION, large_objects, size))
        short_reads = self._run_phase(_SHORT_READS, large_objects, min(size, _SHORT_RANGE))

        say(f"measuring {CONNECTIONS} connections")
        requests = min(_MANY_CONNECTIONS.requests, (self._most_bytes - self.bytes) // size)
        began = time.perf_counter()
        cpu_before = time.process_time()
        reads = self._run_phase(_MANY_CONNECTIONS._replace(requests=requests), large_objects, size)
        is_busy = time.process_time() - cpu_before > _BUSY_SHARE * (time.perf_counter() - began)
        together, is_saturated = speed_of_many(reads, speed_alone)

        return Measured(
            quantiles=quantiles_of([read.first_byte - read.asked for read in tiny_reads]),
            connection=speed_alone,
            together=together,
            total=together if is_saturated and not is_busy else None,
            burst=burst_of(short_reads, speed_alone),
            warnings=self._warnings(size, is_busy),
        )

    def _list_objects(self) -> list[Stored]:
        listed = itertools.islice(BucketStore(self._location, self._s3).list(), _LISTED_OBJECTS)
        objects = [item for item in listed if item.size]
        if not objects:
            raise DataError(f"{self._location.uri} holds no object with content to read")
        self._random.shuffle(objects)
        return objects

    def _warnings(self, size: int, is_busy: bool) -> list[str]:
        warnings = []
        if size < _MIN_TELLING_RANGE:
            warnings.append(
                "its reads were under 1 MB, so the speeds say little about shards; "
                "for those, probe a prefix that has some"
            )
        if self._failures:
            warnings.append(f"{len(self._failures)} of its requests failed: {self._failures[0]}")
        if is_busy:
            warnings.append("the total bandwidth was limited by this process, and not by the store")
        return warnings

    def _run_phase(self, phase: _Phase, objects: Sequence[Stored], size: int) -> list[Transfer]:
        deadline = time.perf_counter() + phase.seconds

        def read(item: Stored) -> Transfer | None:
            if time.perf_counter() >= deadline:
                return None
            try:
                return self._read(item, min(size, item.size), deadline)
            except StoreError as error:
                self._failures.append(error)
                if len(self._failures) > _MAX_FAILURES:
                    raise
                return None

        chosen = itertools.islice(itertools.cycle(objects), phase.requests)
        outcomes = parallel_map(read, chosen, phase.connections)
        transfers = [transfer for transfer in outcomes if transfer]
        if not transfers:
            raise self._failures[-1]
        return transfers

    def _read(self, item: Stored, size: int, deadline: float) -> Transfer:
        """Read `size` bytes from a random place in an object, or as many as come in time."""
        with self._lock:
            self.requests += 1
            self.bytes += size  # All of them count, since the store may send what is never read.
        location = self._location
        start = self._random.randrange(item.size - size + 1)
        received = 0
        with aws.explained(f"cannot read {location.uri}{item.name}"):
            reply = self._s3.get_object(
                Bucket=location.bucket,
                Key=location.prefix + item.name,
                Range=f"bytes={start}-{start + size - 1}",
            )
            with contextlib.closing(reply["Body"]) as body:
                for piece in body.iter_chunks(_PIECE_SIZE):
                    received += len(piece)
                    ignores_range = received > size
                    is_late = received < size and time.perf_counter() > deadline
                    if ignores_range or is_late:
                        break
        return Transfer(self._times.asked, self._times.first_byte, time.perf_counter(), received)
