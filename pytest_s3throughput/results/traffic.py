"""What a store was asked for, which bytes came from it, and which reads failed."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Served(NamedTuple):
    """Running totals of a store's bytes at one moment."""

    seconds_ago: float
    asked: int
    sent: int


@dataclass(frozen=True)
class Request:
    """One attempt. Its times are seconds since its epoch began."""

    operation: str
    key: str
    """The prefix, for a listing."""
    start: float
    end: float
    connection: int | None = None
    """Connections are numbered in the order of their first use."""
    offset: int | None = None
    """The first byte of the range that it asked for, if any."""
    size: int = 0
    """How many of the object's bytes the reply held."""
    status: int = 200
    """The HTTP status, or 0 if no reply came."""


@dataclass
class Traffic:
    """Requests and bytes, counted by a server or a client."""

    requests: Counter[str] = field(default_factory=Counter)
    bytes_fetched: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    """Time for which requests were in flight, summed. Only the simulator knows it."""
    bytes_written: int = 0

    @classmethod
    def of(cls, plain: dict[str, Any]) -> Traffic:
        """Return the traffic that `plain` has turned into JSON."""
        counts: dict[str, Any] = {name: Counter(plain[name]) for name in ("requests", "faults")}
        return cls(**plain | counts)

    def plain(self) -> dict[str, Any]:
        """Return its fields for JSON, copied, so that later requests do not change them."""
        return vars(self) | {"requests": self.requests.copy(), "faults": self.faults.copy()}

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(
            self.requests + other.requests,
            self.bytes_fetched + other.bytes_fetched,
            self.faults + other.faults,
            self.seconds + other.seconds,
            self.bytes_written + other.bytes_written,
        )

    def __sub__(self, other: Traffic) -> Traffic:
        return Traffic(
            self.requests - other.requests,
            self.bytes_fetched - other.bytes_fetched,
            self.faults - other.faults,
            self.seconds - other.seconds,
            self.bytes_written - other.bytes_written,
        )


NOT_MODIFIED = 304
"""S3 answers this to a conditional read of an object that the client already has."""
PAST_THE_END = 416
"""S3 answers this to a range that begins beyond the object's last byte."""
ABSENT = (403, 404)
"""S3 answers 403 for a key that does not exist, unless the caller may list the bucket."""
ANY_SIZE = 2**62
"""This position lies beyond the end of every object."""
MOST_FAILURES = 100_000
"""This bounds the memory for a loader that asks for a missing side file with every sample."""
_FIRST_BYTE = re.compile(r"bytes[= ](\d+)-")


def first_byte(byte_range: object) -> int | None:
    """Return where a Range or Content-Range starts, or None if it counts from the end."""
    if not byte_range:
        return 0
    found = _FIRST_BYTE.match(str(byte_range))
    return int(found[1]) if found else None


class Failure(NamedTuple):
    """A read that did not bring what it asked for."""

    key: str
    position: int | None
    """The first byte that did not come, if that is known."""
    status: int
    """0 unless the store answered with an error."""
    cause: str
    at: float
    """By `time.monotonic`, which all processes share."""
    is_get: bool = True
    """False for a HEAD. If that fails, clients such as s3fs send no GET."""
    is_final: bool = False
    """Whether the client is known to have given up."""
    pid: int = 0
    """The process that saw the error, or 0 if only the server did."""
    batch: int | None = None
    """The number of the batch that a DataLoader was fetching."""


@dataclass
class Ledger:
    """Which bytes of which objects came from a store, and which reads failed.

    Its size depends on the objects that were read, and not on the number of requests.
    """

    spans: dict[str, list[int]] = field(default_factory=dict)
    """By key, the starts and stops of the byte ranges that came, in ascending order."""
    failures: dict[tuple[str, int | None], Failure] = field(default_factory=dict)
    """The latest failure at each position of each object."""
    heads: dict[str, float] = field(default_factory=dict)
    """By key, when a HEAD last succeeded."""

    def add(self, key: str, start: int, stop: int, has_come: bool = True) -> None:
        """Record that a range of bytes came, or take that back if `has_come` is false."""
        edges = self.spans.setdefault(key, [])
        first = bisect.bisect_left(edges, start)
        last = bisect.bisect_right(edges, stop)
        # After an odd number of edges, a position lies inside a range that came.
        bounds = ((start, first), (stop, last))
        edges[first:last] = [edge for edge, before in bounds if before % 2 != has_come]
        if not edges:
            del self.spans[key]

    def fail(self, failure: Failure) -> None:
        place = failure.key, failure.position
        earlier = self.failures.get(place)
        if earlier and earlier.at > failure.at:
            return
        if earlier or len(self.failures) < MOST_FAILURES or failure.status not in ABSENT:
            self.failures[place] = failure

    def add_head(self, key: str, at: float) -> None:
        self.heads[key] = max(at, self.heads.get(key, at))

    def makes_up_for(self, failure: Failure) -> bool:
        """Return whether another read has brought the bytes that this failed one did not."""
        if not failure.is_get and self.heads.get(failure.key, failure.at) > failure.at:
            return True
        edges = self.spans.get(failure.key, [])
        if failure.status == PAST_THE_END:
            return bool(edges) or failure.position == 0  # An empty object has no byte 0.
        if failure.position is None:
            return bool(edges)
        return bisect.bisect_right(edges, failure.position) % 2 == 1

    def plain(self) -> dict[str, Any]:
        """Return its contents for JSON."""
        return {"spans": self.spans, "failures": list(self.failures.values()), "heads": self.heads}

    def include(self, plain: dict[str, Any]) -> None:
        for key, edges in plain["spans"].items():
            for start, stop in zip(edges[::2], edges[1::2], strict=True):
                self.add(key, start, stop)
        for row in plain["failures"]:
            self.fail(Failure(*row))
        for key, at in plain["heads"].items():
            self.add_head(key, at)
