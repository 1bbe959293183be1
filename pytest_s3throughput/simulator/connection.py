"""A connection of the simulator: llhttp parses, and replies leave at the profile's pace.

A web framework costs over 1 ms of CPU per GET, which on a small machine would slow the pipeline
that is being measured.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import heapq
import itertools
import json
import os
import socket
import sqlite3
import struct
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, cast

import httptools

from ..backends import control
from ..results.traffic import Traffic
from . import api, writes
from . import state as peers
from . import writes as uploads
from .api import Payload, Refusal, Reply, error, sliced
from .buckets import WritableBucket
from .conditions import PROFILES, FaultModel, Faults
from .served import CUT_OFF, HOUSEKEEPING, Exchange, ScratchAccount, ServedLog
from .state import State

# When a request reached the kernel, so that its wait for a busy simulator is part of its latency.
#
# Only Linux tells. Elsewhere a request arrives when it is read.

_SO_TIMESTAMP = 29
_TIMEVAL = struct.Struct("ll")
_ROOM = socket.CMSG_SPACE(_TIMEVAL.size)
_LONGEST_WAIT = 0.1
"""The stamp is by the wall clock, which may be set meanwhile."""


def ask_for_stamps(listener: socket.socket) -> None:
    """Its connections inherit this."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            listener.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)


def arrival(connection: socket.socket) -> float:
    """Of the first byte that waits to be read, by `time.monotonic`."""
    try:
        _, [(_, _, stamp)], _, _ = connection.recvmsg(1, _ROOM, socket.MSG_PEEK)
        seconds, microseconds = _TIMEVAL.unpack(stamp)
    except (OSError, ValueError, struct.error):
        return time.monotonic()
    waited: float = time.time() - seconds - microseconds / 1e6
    return time.monotonic() - min(max(waited, 0.0), _LONGEST_WAIT)


# A request's body as it arrives. A client that sends faster than it is read is held back.

_MOST_BUFFERED = 256 * 1024


class Body:
    def __init__(self, transport: asyncio.Transport, awaits_word: bool) -> None:
        """A client that `awaits_word` sends nothing until it is asked to."""
        self._transport, self.awaits_word = transport, awaits_word
        self._pieces: deque[bytes] = deque()
        self._buffered, self._has_ended, self._is_paused = 0, False, False
        self._news = asyncio.Event()

    def add(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._buffered += len(piece)
        if self._buffered > _MOST_BUFFERED and not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()
        self._news.set()

    def end(self) -> None:
        self._has_ended = True
        self._news.set()

    def __aiter__(self) -> Body:
        return self

    async def __anext__(self) -> bytes:
        if self.awaits_word:
            self.awaits_word = False
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not self._pieces:
            if self._has_ended:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        self._buffered -= len(piece := self._pieces.popleft())
        if self._is_paused and self._buffered <= _MOST_BUFFERED:
            self._is_paused = False
            self._transport.resume_reading()
        return piece


# Waits that end on time on average, though the event loop counts in whole milliseconds.

_TICK = 0.001
_MOST_LEAD = 2 * _TICK


class Timers:
    """Each wait ends early by as much as recent ones ended late, up to two ticks."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._loop, self._clock = loop, clock
        self._waits: list[tuple[float, int, asyncio.Future[None]]] = []
        self._order = itertools.count()
        self._alarm: asyncio.Handle | None = None
        self._lead = _TICK / 2

    async def until(self, due: float) -> None:
        if due - self._lead <= self._clock():
            return await asyncio.sleep(0)  # other connections get their turn
        wait = self._loop.create_future()
        heapq.heappush(self._waits, (due, next(self._order), wait))
        if self._waits[0][2] is wait:
            self._set_alarm()
        await wait
        late = min(max(self._clock() - due, -_TICK), _TICK)
        gain = 1 / (len(self._waits) + 4)  # what a busy spell taught is soon forgotten after it
        self._lead = min(max(self._lead + gain * late, 0.0), _MOST_LEAD)

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        ticks = (self._waits[0][0] - self._lead - self._clock()) // _TICK + 1
        self._alarm = self._loop.call_later(max(ticks, 0) * _TICK, self._ring)

    def _ring(self) -> None:
        self._alarm, limit = None, self._clock() + self._lead
        while self._waits and self._waits[0][0] <= limit:
            if not (wait := heapq.heappop(self._waits)[2]).done():
                wait.set_result(None)
        if self._waits:
            self._set_alarm()


_CHUNK = 512 * 1024
_BUFFER = memoryview(bytearray(256 * 1024))
"""For all connections, since each read is parsed at once."""
_LARGEST_CONTROL = 64 * 1024
_LAG = 0.004
"""An upload may make up for this much lost time, since timers and the client are never prompt."""
_HEAD_MAY_WAIT, _LEAST_GAP = 0.05, 0.0002
"""A head leaves with its body, which saves a write, if that adds at most this share of latency."""
_ERRORS = {
    "slow_down": (503, "SlowDown", "Please reduce your request rate."),
    "errors": (500, "InternalError", "We encountered an internal error."),
}
_PERFECT = FaultModel(PROFILES["none"], Faults(), 0.0)


@dataclass(slots=True)
class _Request:
    method: str
    url: str
    headers: dict[str, str]
    keep_alive: bool
    body: Body | None
    arrived: float


@dataclass(slots=True)
class _Terms:
    """What one request meets, and where it is counted."""

    model: FaultModel
    delay: float
    fault: str | None
    traffic: Traffic
    served: ServedLog
    logged: Exchange


class Connection(asyncio.BufferedProtocol):
    def __init__(self, simulator: State, timers: Timers, accepted: socket.socket | None) -> None:
        """Without `accepted`, it is from another of the simulator's processes."""
        self._simulator, self._number = simulator, next(simulator.connections)
        self._until, self._accepted, self._arrived = timers.until, accepted, 0.0
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._requests: deque[_Request] = deque()
        self._body: Body | None = None
        self._task: asyncio.Task[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket = transport.get_extra_info("socket")

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        is_new = self._task is None
        self._arrived = arrival(self._accepted) if self._accepted and is_new else time.monotonic()
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        try:
            self._parser.feed_data(_BUFFER[:nbytes])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._transport.write(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")
            self._transport.close()

    def on_message_begin(self) -> None:
        self._target, self._body = b"", None
        self._headers: dict[str, str] = {}

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        method, url = self._parser.get_method().decode(), self._target.decode(errors="replace")
        headers = self._headers
        if method in ("PUT", "POST", "DELETE"):
            self._body = Body(self._transport, headers.get("expect", "").lower() == "100-continue")
        keep_alive = self._parser.should_keep_alive()
        self._requests.append(_Request(method, url, headers, keep_alive, self._body, self._arrived))
        if self._task is None:
            self._task = self._loop.create_task(self._answer_all())

    def on_body(self, part: bytes) -> None:
        if self._body:
            self._body.add(part)

    def on_message_complete(self) -> None:
        if self._body:
            self._body.end()

    async def _answer_all(self) -> None:
        try:
            while self._requests:
                request = self._requests.popleft()
                if request.url in control.CONTROL_PATHS and request.body:
                    sent = await Payload(request.headers, request.body).read(_LARGEST_CONTROL)
                    found = await self._control(request.url, json.loads(sent or "null"))
                    await self._send(request, Reply(200, body=json.dumps(found).encode()))
                else:
                    await self._answer(request)
                if not request.keep_alive:
                    self._transport.close()
        except (OSError, RuntimeError, ValueError, KeyError, TypeError, Refusal, sqlite3.Error):
            self._transport.abort()  # the client left, a file vanished, or control was malformed
        finally:
            self._task = None

    async def _control(self, path: str, asked: Any) -> object:
        if not self._accepted:
            return self._simulator.control(path, asked)
        return await peers.call_all(self._simulator, path, asked)

    async def _answer(self, request: _Request) -> None:
        simulator, began, method = self._simulator, request.arrived, request.method
        target = api.Target.of(request.url)
        bucket, account = simulator.scratch_for(target, is_write=bool(request.body))
        if account and HOUSEKEEPING in request.headers.get("user-agent", ""):
            model, account = _PERFECT, ScratchAccount()
        else:
            model = simulator.fault_model
        logged = Exchange(target.operation(method), target.subject, self._number, None, 0, 0, began)
        account.log.append(logged) if account else simulator.log.add(logged)
        stores = method == "PUT" or (method == "POST" and "uploadId" in target.query)
        counts = (
            (account.traffic, ServedLog()) if account else (simulator.traffic, simulator.served)
        )
        terms = _Terms(model, *model.draw(began, stores), *counts, logged)
        terms.traffic.requests[logged.operation] += 1
        try:
            if bucket and account and request.body:
                await self._write(request, target, terms, bucket, account)
            else:
                await self._read(request, target, terms, bucket, began + terms.delay)
        finally:
            logged.end = logged.end or time.monotonic()
        terms.traffic.seconds += logged.end - logged.start

    async def _read(
        self,
        request: _Request,
        target: api.Target,
        terms: _Terms,
        bucket: WritableBucket | None,
        due: float,
    ) -> None:
        fault, method = terms.fault, request.method
        if fault in _ERRORS:
            reply = error(*_ERRORS[fault])
        elif bucket and method == "GET" and (listing := uploads.answer(bucket, target)):
            reply = listing
        else:
            reply = api.answer(self._simulator.buckets, method, target, request.headers)
        sends_file = bool(reply.length and method == "GET")
        if fault and (sends_file or fault != "truncations"):
            terms.traffic.faults[fault] += 1
        is_lost = fault == "resets" or (sends_file and fault == "truncations")
        terms.logged.offset = reply.start if reply.status == 206 else None
        terms.logged.status = 0 if is_lost else reply.status
        if sends_file and fault != "resets":
            terms.served.add(asked=reply.length)
            return await self._send_file(reply, due, terms)
        self._simulator.reads.answered(terms.logged, request.headers.get("range"))
        await self._until(due)
        self._reset() if fault == "resets" else await self._send(request, reply)

    async def _write(
        self,
        request: _Request,
        target: api.Target,
        terms: _Terms,
        bucket: WritableBucket,
        account: ScratchAccount,
    ) -> None:
        """A fault strikes before the write takes effect."""

        async def admit() -> None:
            await self._until(time.monotonic() + terms.delay)
            if terms.fault and terms.fault != "truncations":
                terms.traffic.faults[terms.fault] += 1
            if terms.fault == "resets":
                self._reset()
                raise ConnectionResetError
            if terms.fault in _ERRORS:
                raise Refusal(*_ERRORS[terms.fault])
            if not account.admits(request.method, target):
                raise Refusal(403, "AccessDenied", CUT_OFF)

        completes_upload = request.method == "POST" and "uploadId" in target.query
        payload = Payload(request.headers, self._paced(request, terms), completes_upload)
        write = writes.Write(bucket, target, request.headers, payload, admit)
        try:
            reply = await write.answer(request.method)
        finally:
            terms.logged.size = payload.size * (request.method == "PUT")
            terms.traffic.bytes_written += terms.logged.size
        # Before the reply, which may hand our core to a client that then goes on to its next step.
        terms.logged.status, terms.logged.end = reply.status, time.monotonic()
        await self._send(request, reply)

    async def _paced(self, request: _Request, terms: _Terms) -> AsyncIterator[bytes]:
        assert request.body
        due, received = time.monotonic(), 0
        half = int(request.headers.get("content-length", 0)) // 2
        async for piece in request.body:
            due = max(due, time.monotonic() - _LAG)
            due = terms.model.arrival(len(piece), due, due, received, up=True)
            if due > time.monotonic():
                await self._until(due)
            received += len(piece)
            if terms.fault == "truncations" and received > half:
                terms.traffic.faults[terms.fault] += 1
                raise ConnectionAbortedError
            yield piece

    def _reset(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._transport.abort()

    async def _send(self, request: _Request, reply: Reply) -> None:
        if (body := request.body) and body.awaits_word:
            request.keep_alive, reply.headers["Connection"] = False, "close"
        elif body:
            async for _ in body:  # a client that is still sending would miss the reply
                pass
        self._transport.write(_head(reply) + (b"" if request.method == "HEAD" else reply.body))

    async def _send_file(self, reply: Reply, due: float, terms: _Terms) -> None:
        cut_short, head, logged = terms.fault == "truncations", _head(reply), terms.logged
        wanted = sliced(reply.segments, reply.start, max(1, reply.length >> cut_short))
        with contextlib.ExitStack() as stack:
            files = []
            for path, start, length in wanted:  # all now, since the object may be replaced
                files.append((os.open(path, os.O_RDONLY), start, start + length))
                stack.callback(os.close, files[-1][0])
            for descriptor, start, stop in files:
                for position in range(start, stop, _CHUNK):
                    size = min(_CHUNK, stop - position)
                    model = terms.model if terms.model is _PERFECT else self._simulator.fault_model
                    first = due
                    due = model.arrival(size, due, time.monotonic(), logged.size)
                    if head and due - first > max(_HEAD_MAY_WAIT * terms.delay, _LEAST_GAP):
                        await self._until(first)
                        self._transport.write(head)
                        head = b""
                    await self._until(due)
                    if head and size < _CHUNK:
                        self._transport.write(head + os.pread(descriptor, size, position))
                    else:
                        self._transport.write(head)
                        self._copy(descriptor, position, size)
                    terms.traffic.bytes_fetched += size
                    terms.served.add(sent=size)
                    self._simulator.reads.sent(logged.subject, reply.start + logged.size, size)
                    head, logged.size = b"", logged.size + size
                    if not self._writable.is_set():
                        await self._writable.wait()
                        due = max(due, time.monotonic())  # a slow reader earns no burst
        if logged.size < reply.length:
            self._simulator.reads.cut_short(logged.subject, reply.start + logged.size)
        if cut_short:
            self._transport.close()

    def _copy(self, descriptor: int, position: int, size: int) -> None:
        sent = 0
        if not self._transport.get_write_buffer_size():
            with contextlib.suppress(BlockingIOError):
                sent = os.sendfile(self._socket.fileno(), descriptor, position, size)
        if sent < size:
            self._transport.write(os.pread(descriptor, size - sent, position + sent))


def _head(reply: Reply) -> bytes:
    headers: dict[str, Any] = {"Content-Length": reply.length or len(reply.body), **reply.headers}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{_first_lines(reply.status)}{lines}\r\n".encode("latin-1")


@functools.cache
def _first_lines(status: int) -> str:
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nServer: {control.SIMULATOR_NAME}\r\n"
