"""What the simulator has served, in bounded memory: its bytes over time, and its requests."""

from __future__ import annotations

import bisect
import itertools
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..hooks.tap import MAX_LOGGED, Sent
from ..results.traffic import (
    ABSENT,
    ANY_SIZE,
    NOT_MODIFIED,
    Failure,
    Ledger,
    Served,
    Traffic,
    first_byte,
)
from .api import Target
from .conditions import SharedNumbers

_TICK = 0.002
_MAX_POINTS = 1 << 15


class ServedLog:
    """Running totals. The older half is thinned, so that a new test has full resolution."""

    def __init__(self) -> None:
        self._points = [(0.0, 0, 0)]
        self._tick_ends = 0.0

    def add(self, asked: int = 0, sent: int = 0) -> None:
        now, points = time.monotonic(), self._points
        point = now, points[-1][1] + asked, points[-1][2] + sent
        if now < self._tick_ends:
            points[-1] = point
            return
        if len(points) == _MAX_POINTS:
            del points[1 : _MAX_POINTS // 2 : 2]
        points.append(point)
        self._tick_ends = now + _TICK

    def last(self, seconds: float, now: float) -> list[Served]:
        """Begins with the totals before that span."""
        first = max(0, bisect.bisect_left(self._points, (now - seconds,)) - 1)
        return [Served(now - when, *totals) for when, *totals in self._points[first:]]


def merged_totals(logs: Sequence[Sequence[Any]]) -> list[Served]:
    """The sum of several processes' `last`."""
    firsts = [Served(*log[0]) for log in logs]
    asked, sent = sum(one.asked for one in firsts), sum(one.sent for one in firsts)
    totals = [Served(min(one.seconds_ago for one in firsts), asked, sent)]
    steps = [
        (later[0], later[1] - earlier[1], later[2] - earlier[2])
        for log in logs
        for earlier, later in itertools.pairwise(log)
    ]
    for seconds_ago, more_asked, more_sent in sorted(steps, reverse=True):
        asked, sent = asked + more_asked, sent + more_sent
        totals.append(Served(seconds_ago, asked, sent))
    return totals


def merged_logs(logs: Sequence[Sequence[Any]], most: int | None = MAX_LOGGED) -> list[Sent]:
    return sorted((Sent(*row) for log in logs for row in log), key=lambda one: one.start)[:most]


@dataclass(slots=True)
class Exchange:
    operation: str
    subject: str
    connection: int
    offset: int | None
    status: int
    size: int = 0
    start: float = field(default_factory=time.monotonic)
    end: float | None = None

    def as_sent(self, now: float) -> Sent:
        reply = self.connection, self.offset, self.size, self.status
        return Sent(0, self.operation, self.subject, self.start, self.end or now, *reply)


class ReadLedgers:
    """One ledger for each process that asks, since two revisions share a simulator."""

    def __init__(self) -> None:
        self._ledgers: dict[int, Ledger] = {}

    def take(self, pid: int) -> list[dict[str, Any]]:
        """The answer is a list, so that those of several processes can be joined."""
        taken = self._ledgers.get(pid, Ledger())
        self._ledgers[pid] = Ledger()
        return [taken.plain()]

    def sent(self, key: str, start: int, size: int) -> None:
        for ledger in self._ledgers.values():
            ledger.add(key, start, start + size)

    def answered(self, exchange: Exchange, byte_range: str | None) -> None:
        """Note a reply that has none of the object's bytes. Status 0 stands for a reset."""
        status = exchange.status
        is_get = exchange.operation == "GET"
        is_head = exchange.operation == "HEAD"
        if status == NOT_MODIFIED:  # The client has shown that it has the object.
            self.sent(exchange.subject, 0, ANY_SIZE)
        elif (is_get and not 200 <= status < 400) or (is_head and status in ABSENT):
            failure = Failure(
                key=exchange.subject,
                position=first_byte(byte_range) if is_get else None,
                status=status,
                cause=f"HTTP {status}" if status else "the connection was reset",
                at=time.monotonic(),
                is_get=is_get,
                is_final=status in ABSENT,
            )
            self._fail(failure)

    def cut_short(self, key: str, position: int) -> None:
        self._fail(Failure(key, position, 0, "its body broke off", time.monotonic()))

    def _fail(self, failure: Failure) -> None:
        for ledger in self._ledgers.values():
            ledger.fail(failure)


class RequestLog:
    """The first requests since it was last taken."""

    def __init__(self) -> None:
        self._exchanges: list[Exchange] = []

    def add(self, exchange: Exchange) -> None:
        if len(self._exchanges) < MAX_LOGGED:
            self._exchanges.append(exchange)

    def take(self) -> list[Sent]:
        taken, self._exchanges, now = self._exchanges, [], time.monotonic()
        return [one.as_sent(now) for one in taken]


# What a local server keeps about a scratch bucket, apart from the counts of its datasets.

HOUSEKEEPING = "s3throughput-housekeeping"
"""In the User-Agent of the plugin's own requests, which meet no delay, fault, cut or count."""
CUT_OFF = "The save was cut off here on purpose."
_MOST_LOGGED = 50_000


class ScratchAccount:
    def __init__(self, shared: SharedNumbers | None = None, counter: int = 0) -> None:
        """The changes to the bucket are counted in that cell of `shared`."""
        self.traffic = Traffic()
        self.log: deque[Exchange] = deque(maxlen=_MOST_LOGGED)
        self._shared, self._counter = shared or SharedNumbers(), counter
        self._cut_after: int | None = None

    def admits(self, method: str, target: Target) -> bool:
        """Once it is cut off, nothing more can be written, as if the writer had died."""
        if method in ("GET", "HEAD"):
            return True
        is_in_upload = "uploads" in target.query or (
            "uploadId" in target.query and method != "POST"
        )
        changes = self._shared.add(self._counter, not is_in_upload)
        return self._cut_after is None or changes <= self._cut_after

    def control(self, asked: Mapping[str, Any]) -> object:
        changes, now = self._shared.add(self._counter, 0), time.monotonic()
        if "cut_after" in asked:
            changes, self._cut_after = self._shared.take(self._counter), asked["cut_after"]
        since = asked.get("since", now)
        log = [one.as_sent(now) for one in self.log if (one.end or now) > since]
        return {"traffic": self.traffic.plain(), "changes": changes, "log": log}
