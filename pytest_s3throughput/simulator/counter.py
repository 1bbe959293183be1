"""Classifies and counts the requests of a local server, in bounded memory.

The simulator and moto each have one `RequestCounter` in a process. They open an `Exchange` for a
request, and tell it what happens. The counter answers the control calls that ask for the counts.
"""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import json
import math
import socket
import threading
import time
from collections import deque
from dataclasses import dataclass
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
from .api import Refusal, Target
from .conditions import SharedNumbers
from .control import HOUSEKEEPING, Call

_RESOLUTION_SECONDS = 0.002
"""The step in which served bytes are noted. It is finer than any profile's latency."""
_MAX_POINTS = 1 << 15
"""At that resolution, so many points cover a minute of constant traffic."""
_MAX_SCRATCH_LOGGED = 50_000
"""Enough for the save and the load of a checkpoint of 200 GB, in parts of 8 MiB."""


class RequestCounter:
    """Keeps one account for the datasets, and one for each scratch bucket."""

    def __init__(self, shared: SharedNumbers) -> None:
        self.lock = threading.Lock()
        """It is held during a control call. A server with threads holds it while it counts."""
        self._shared = shared
        # Each process that asks gets its own ledger, since two revisions share a simulator.
        self._ledgers: dict[int, Ledger] = {}
        self._datasets = Account(self._ledgers)
        self._scratch: dict[str | None, ScratchAccount] = {}

    def begin(
        self,
        method: str,
        target: Target,
        user_agent: str,
        scratch_bucket: str | None,
        start: float,
        connection: int = 0,
    ) -> Exchange:
        """Count a request under `scratch_bucket` if that is open, or else under the datasets."""
        is_housekeeping = HOUSEKEEPING in user_agent
        if is_housekeeping:
            account = Account({})  # This account is thrown away.
        else:
            account = self._scratch.get(scratch_bucket, self._datasets)
        operation = _operation_of(method, target)
        subject = target.key or target.query.get("prefix", "")
        exchange = Exchange(account, operation, subject, connection, start, is_housekeeping)
        account.traffic.requests[operation] += 1
        account.served.add()  # Note the moment, since even a HEAD keeps the loader waiting.
        account.log(exchange)
        return exchange

    async def take_calls(self, listener: socket.socket) -> None:
        """Answer the control calls that come to this socket, for ever."""
        server = await asyncio.start_server(self._answer_call, sock=listener)
        await server.serve_forever()

    async def _answer_call(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer):
            name, arguments = json.loads(await reader.readline())
            with self.lock:
                answer = getattr(self, Call(name).value)(**arguments)
                writer.write(json.dumps(answer).encode() + b"\n")

    # These answer the control calls for this process. `Server` makes them and adds the answers up.

    def traffic(self, bucket: str | None) -> dict[str, Any]:
        account = self._scratch[bucket] if bucket else self._datasets
        return account.traffic.plain()

    def served(self, seconds: float, now: float) -> list[Served]:
        return self._datasets.served.last(seconds, now)

    def take_log(self) -> list[Sent]:
        requests = self._datasets.log_since(-math.inf)
        self._datasets.exchanges.clear()
        return requests

    def take_reads(self, pid: int) -> dict[str, Any]:
        ledger = self._ledgers.get(pid, Ledger())
        self._ledgers[pid] = Ledger()
        return ledger.plain()

    def open_scratch(self, bucket: str, folder: str) -> None:
        self._scratch[bucket] = ScratchAccount(self._ledgers, self._shared)
        self.cut_after(bucket, None)

    def close_scratch(self, bucket: str) -> None:
        del self._scratch[bucket]

    def scratch_log(self, bucket: str, since: float) -> list[Sent]:
        return self._scratch[bucket].log_since(since)

    def cut_after(self, bucket: str, changes: int | None) -> int:
        self._scratch[bucket].allowed_changes = changes
        with self._shared.lock:
            tried: int = self._shared.changes
            self._shared.changes = 0
        return tried


def _operation_of(method: str, target: Target) -> str:
    """Return the name under which a request is counted and priced."""
    if method == "POST" and "delete" in target.query:
        return "DELETE"
    if method == "GET" and (not target.key or "uploadId" in target.query):
        return "LIST"
    return method


@dataclass(slots=True)
class Exchange:
    """One request, and as much of its reply as has been sent."""

    account: Account
    operation: str
    subject: str
    """The key, or the prefix of a listing."""
    connection: int
    start: float
    is_housekeeping: bool
    end: float | None = None
    status: int = 0
    """It stays 0 if the client got no whole reply."""
    offset: int | None = None
    """Where the reply's range starts, if it has one."""
    size: int = 0

    def count_sent(self, size: int) -> None:
        """Count the next bytes of the object."""
        self._note_range(self._position(), size)
        self.size += size
        self.account.traffic.bytes_fetched += size
        self.account.served.add(sent=size)

    def count_written(self, size: int) -> None:
        """Count a request's body, unless it is only an XML document."""
        if self.operation == "PUT":
            self.size = size
            self.account.traffic.bytes_written += size

    def count_fault(self, fault: str) -> None:
        self.account.traffic.faults[fault] += 1

    def note_reply_without_object(self, byte_range: str | None) -> None:
        """Tell the ledgers about a read whose reply holds none of the object's bytes."""
        status = self.status
        is_get = self.operation == "GET"
        is_head = self.operation == "HEAD"
        if status == NOT_MODIFIED:  # The client has shown that it has the object.
            self._note_range(0, ANY_SIZE)
        elif is_head and status == 200:
            for ledger in self.account.ledgers.values():
                ledger.add_head(self.subject, time.monotonic())
        elif (is_get or is_head) and not 200 <= status < 400:
            failure = Failure(
                key=self.subject,
                position=first_byte(byte_range) if is_get else None,
                status=status,
                cause=f"HTTP {status}" if status else "the connection was reset",
                at=time.monotonic(),
                is_get=is_get,
                is_final=status in ABSENT,
            )
            self._note_failure(failure)

    def note_broken_body(self) -> None:
        cause = "its body broke off"
        self._note_failure(Failure(self.subject, self._position(), 0, cause, time.monotonic()))

    def as_sent(self, now: float) -> Sent:
        return Sent(
            pid=0,
            operation=self.operation,
            key=self.subject,
            start=self.start,
            end=self.end or now,
            connection=self.connection,
            offset=self.offset,
            size=self.size,
            status=self.status,
        )

    def _position(self) -> int:
        return (self.offset or 0) + self.size

    def _note_range(self, start: int, size: int) -> None:
        for ledger in self.account.ledgers.values():
            ledger.add(self.subject, start, start + size)

    def _note_failure(self, failure: Failure) -> None:
        for ledger in self.account.ledgers.values():
            ledger.fail(failure)


class Account:
    """The totals of a group of requests, and a log of the first ones since it was last emptied."""

    def __init__(self, ledgers: dict[int, Ledger]) -> None:
        self.ledgers = ledgers
        self.traffic = Traffic()
        self.served = ServedBytes()
        self.exchanges: deque[Exchange] = deque()

    def log(self, exchange: Exchange) -> None:
        if len(self.exchanges) < MAX_LOGGED:
            self.exchanges.append(exchange)

    def log_since(self, since: float) -> list[Sent]:
        now = time.monotonic()
        recent = (exchange for exchange in self.exchanges if (exchange.end or now) > since)
        return [exchange.as_sent(now) for exchange in recent]

    def admit(self, method: str, target: Target) -> None:
        """Raise a `Refusal` if this request must not take effect."""


class ScratchAccount(Account):
    """The account of a scratch bucket. It logs the latest requests, and can cut a save off."""

    def __init__(self, ledgers: dict[int, Ledger], shared: SharedNumbers) -> None:
        super().__init__(ledgers)
        self.exchanges = deque(maxlen=_MAX_SCRATCH_LOGGED)
        self.allowed_changes: int | None = None
        self._shared = shared

    def log(self, exchange: Exchange) -> None:
        self.exchanges.append(exchange)

    def admit(self, method: str, target: Target) -> None:
        """Refuse every write once the bucket is cut off, as if the writer had died."""
        if method in ("GET", "HEAD"):
            return
        # A multipart upload changes nothing that a reader sees until the POST that completes it.
        begins_upload = "uploads" in target.query
        continues_upload = "uploadId" in target.query and method != "POST"
        with self._shared.lock:
            if not (begins_upload or continues_upload):
                self._shared.changes += 1
            changes = self._shared.changes
        if self.allowed_changes is not None and changes > self.allowed_changes:
            raise Refusal(403, "AccessDenied", "The save was cut off here on purpose.")


class ServedBytes:
    """Running totals of the bytes that were asked for and sent.

    When the list is full, its older half is thinned, so the current test keeps full resolution.
    """

    def __init__(self) -> None:
        self._points = [(0.0, 0, 0)]
        self._next_point_at = 0.0

    def add(self, asked: int = 0, sent: int = 0) -> None:
        now = time.monotonic()
        _, asked_before, sent_before = self._points[-1]
        point = (now, asked_before + asked, sent_before + sent)
        if now < self._next_point_at:
            self._points[-1] = point
            return
        if len(self._points) == _MAX_POINTS:
            del self._points[1 : _MAX_POINTS // 2 : 2]
        self._points.append(point)
        self._next_point_at = now + _RESOLUTION_SECONDS

    def last(self, seconds: float, now: float) -> list[Served]:
        """Return the totals of the last `seconds`, beginning with those from just before."""
        first = max(0, bisect.bisect_left(self._points, (now - seconds,)) - 1)
        return [Served(now - when, asked, sent) for when, asked, sent in self._points[first:]]
