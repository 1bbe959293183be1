"""The connections of one simulator process. llhttp parses them, and replies are paced.

A web framework costs over 1 ms of CPU for each GET, which on a small machine would slow the
pipeline that is being measured. So keep the path of a GET short.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import heapq
import itertools
import os
import socket
import sqlite3
import struct
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, cast

import httptools

from ..runtime.scratch import MARK
from . import api, writes
from .api import ANY_BUCKET, Bucket, Refusal, Reply, Target
from .buckets import OBJECTS, Folder, WritableBucket
from .conditions import PROFILES, FaultModel, Faults, Profile, SharedNumbers
from .control import SIMULATOR_NAME
from .counter import Exchange, RequestCounter

_CHUNK_SIZE = 512 * 1024
"""A body is paced in steps of this size, which take 6 ms each at one connection's speed."""
_READ_BUFFER = memoryview(bytearray(256 * 1024))
"""All connections share it, since each read is parsed at once."""
_UPLOAD_SLACK_SECONDS = 0.004
"""An upload may make up for this much lost time, since timers and the client are never prompt."""
# Headers leave with the body, which saves a write, if that delays them by no more than this share
# of the latency, or by a time that the timers could not resolve anyway.
_MAX_HEADER_DELAY_SHARE = 0.05
_MIN_HEADER_DELAY_SECONDS = 0.0002
_ERRORS = {
    "slow_down": (503, "SlowDown", "Please reduce your request rate."),
    "errors": (500, "InternalError", "We encountered an internal error."),
}
_NO_DELAY = FaultModel(PROFILES["none"], Faults(), 0.0)


class State(RequestCounter):
    """The buckets, conditions and counts that the connections of one simulator process share."""

    def __init__(self, buckets: dict[str, str], profile: Profile, shared: SharedNumbers) -> None:
        super().__init__(shared)
        self.buckets: dict[str, Bucket] = {name: Folder(path) for name, path in buckets.items()}
        self.fault_model = FaultModel(profile, Faults(), 0.0, shared=shared)
        self.connection_numbers = itertools.count()
        self._layers_folder: str | None = None
        """If every bucket takes writes, this holds a writable layer for each that got some."""

    def route(self, target: Target, is_write: bool) -> tuple[WritableBucket | None, str | None]:
        """Return a request's bucket if that is writable, and the scratch account that it is for."""
        name = target.bucket
        if self._layers_folder and not isinstance(self.buckets.get(name), WritableBucket):
            root = os.path.join(self._layers_folder, hashlib.sha256(name.encode()).hexdigest())
            if is_write or os.path.isdir(root):  # Another process may have made it.
                os.makedirs(root, exist_ok=True)
                self.buckets[name] = WritableBucket(root, self.buckets[ANY_BUCKET])
        bucket = self.buckets.get(name)
        if not isinstance(bucket, WritableBucket):
            return None, None
        if not self._layers_folder:
            return bucket, name
        if is_write or bucket.get(OBJECTS, target.key):
            return bucket, ANY_BUCKET
        return bucket, None  # It reads the dataset that shows through the layer.

    def set_conditions(self, profile: dict[str, Any], faults: dict[str, Any], round: int) -> None:
        self.fault_model = FaultModel(
            Profile(**profile), Faults(**faults), time.monotonic(), round, self._shared
        )

    def open_scratch(self, bucket: str, folder: str) -> None:
        if not os.path.isfile(os.path.join(folder, MARK)):
            raise ValueError("The simulator writes only into the plugin's scratch folders.")
        if bucket == ANY_BUCKET:
            self._layers_folder = folder
        else:
            self.buckets[bucket] = WritableBucket(folder)
        super().open_scratch(bucket, folder)

    def close_scratch(self, bucket: str) -> None:
        super().close_scratch(bucket)
        closed = self.buckets.pop(bucket)
        assert isinstance(closed, WritableBucket)
        closed.close()


@dataclass(slots=True)
class _Request:
    method: str
    target: Target
    headers: dict[str, str]
    keep_alive: bool
    body: _Body | None
    arrived: float
    # These are set when the request's turn has come.
    exchange: Exchange = field(init=False)
    delay: float = field(init=False)
    fault: str | None = field(init=False)

    @property
    def completes_upload(self) -> bool:
        return self.method == "POST" and "uploadId" in self.target.query


class Connection(asyncio.BufferedProtocol):
    def __init__(self, state: State, timers: Timers, client: socket.socket) -> None:
        self._state = state
        self._number = next(state.connection_numbers)
        self._wait_until = timers.until
        self._socket = client
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._requests: deque[_Request] = deque()
        self._arrived = 0.0
        self._body: _Body | None = None
        self._task: asyncio.Task[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._task is None:  # These bytes begin a request.
            self._arrived = arrival_time(self._socket)
        else:
            self._arrived = time.monotonic()
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        try:
            self._parser.feed_data(_READ_BUFFER[:nbytes])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._transport.write(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")
            self._transport.close()

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._url = b""
        self._headers: dict[str, str] = {}
        self._body = None

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        method = self._parser.get_method().decode()
        target = Target.of(self._url.decode(errors="replace"))
        if method in ("PUT", "POST", "DELETE"):
            awaits_continue = self._headers.get("expect", "").lower() == "100-continue"
            self._body = _Body(self._transport, awaits_continue)
        keep_alive = self._parser.should_keep_alive()
        request = _Request(method, target, self._headers, keep_alive, self._body, self._arrived)
        self._requests.append(request)
        if self._task is None:
            self._task = self._loop.create_task(self._answer_all())

    def on_body(self, part: bytes) -> None:
        if self._body:
            self._body.add(part)

    def on_message_complete(self) -> None:
        if self._body:
            self._body.end()

    # One task answers the requests in order.

    async def _answer_all(self) -> None:
        try:
            while self._requests:
                request = self._requests.popleft()
                await self._answer(request)
                if not request.keep_alive:
                    self._transport.close()
        except (OSError, RuntimeError, ValueError, sqlite3.Error):
            # The client has left, a file has vanished, or the request was malformed.
            self._transport.abort()
        finally:
            self._task = None

    async def _answer(self, request: _Request) -> None:
        writable, scratch_bucket = self._state.route(request.target, request.body is not None)
        user_agent = request.headers.get("user-agent", "")
        exchange = self._state.begin(
            request.method,
            request.target,
            user_agent,
            scratch_bucket,
            request.arrived,
            self._number,
        )
        request.exchange = exchange
        stores_data = request.method == "PUT" or request.completes_upload
        request.delay, request.fault = self._model_for(exchange).draw(request.arrived, stores_data)
        try:
            if writable and request.body:
                await self._write(request, writable)
            else:
                await self._read(request, writable)
        finally:
            if exchange.end is None:
                exchange.end = time.monotonic()
        exchange.account.traffic.seconds += exchange.end - exchange.start

    def _model_for(self, exchange: Exchange) -> FaultModel:
        return _NO_DELAY if exchange.is_housekeeping else self._state.fault_model

    async def _read(self, request: _Request, writable: WritableBucket | None) -> None:
        exchange = request.exchange
        reply = self._reply_to_read(request, writable)
        has_object = reply.length > 0 and request.method == "GET"
        if request.fault == "truncations" and not has_object:
            request.fault = None  # There is no body to cut short.
        if request.fault:
            exchange.count_fault(request.fault)
        if request.fault not in ("resets", "truncations"):
            exchange.status = reply.status
        if reply.status == 206:
            exchange.offset = reply.start
        if has_object and request.fault != "resets":
            await self._send_object(request, reply)
            return
        exchange.note_reply_without_object(request.headers.get("range"))
        await self._wait_until(request.arrived + request.delay)
        if request.fault == "resets":
            self._reset()
        else:
            await self._send(request, reply)

    def _reply_to_read(self, request: _Request, writable: WritableBucket | None) -> Reply:
        target = request.target
        try:
            if request.fault in _ERRORS:
                raise Refusal(*_ERRORS[request.fault])
            if writable and request.method == "GET":
                if "uploadId" in target.query:
                    return writes.list_parts(writable, target)
                if "uploads" in target.query:
                    return writes.list_uploads(writable, target)
            return api.answer(self._state.buckets, request.method, target, request.headers)
        except Refusal as refusal:
            return refusal.reply

    async def _write(self, request: _Request, bucket: WritableBucket) -> None:
        exchange = request.exchange

        async def admit() -> None:
            """Let the latency pass and a fault strike, before the write takes effect."""
            await self._wait_until(time.monotonic() + request.delay)
            if request.fault and request.fault != "truncations":
                exchange.count_fault(request.fault)
            if request.fault == "resets":
                self._reset()
                raise ConnectionResetError
            if request.fault in _ERRORS:
                raise Refusal(*_ERRORS[request.fault])
            exchange.account.admit(request.method, request.target)

        body = self._paced_body(request)
        payload = writes.Payload(request.headers, body, request.completes_upload)
        write = writes.Write(bucket, request.target, request.headers, payload, admit)
        try:
            reply = await write.answer(request.method)
        finally:
            exchange.count_written(payload.size)
        # Sending the reply may hand our core to the client, which then goes on to its next step.
        exchange.status = reply.status
        exchange.end = time.monotonic()
        await self._send(request, reply)

    async def _paced_body(self, request: _Request) -> AsyncIterator[bytes]:
        """Yield the body of a write, no faster than the connection and the link allow."""
        assert request.body
        model = self._model_for(request.exchange)
        due = time.monotonic()
        received = 0
        half = int(request.headers.get("content-length", 0)) // 2
        async for piece in request.body:
            due = max(due, time.monotonic() - _UPLOAD_SLACK_SECONDS)
            due = model.arrival(len(piece), due, due, received, up=True)
            if due > time.monotonic():
                await self._wait_until(due)
            received += len(piece)
            if request.fault == "truncations" and received > half:
                request.exchange.count_fault(request.fault)
                raise ConnectionAbortedError
            yield piece

    def _reset(self) -> None:
        """Close the connection with a TCP reset, which is what a linger time of 0 does."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._transport.abort()

    async def _send(self, request: _Request, reply: Reply) -> None:
        if request.body and request.body.awaits_continue:
            # The body was never asked for, so the parser cannot find the next request's start.
            request.keep_alive = False
            reply.headers["Connection"] = "close"
        elif request.body:
            async for _ in request.body:  # A client that is still sending would miss the reply.
                pass
        self._transport.write(_head_of(reply) + (b"" if request.method == "HEAD" else reply.body))

    async def _send_object(self, request: _Request, reply: Reply) -> None:
        """Send an object after the latency, no faster than the connection and the link allow."""
        exchange = request.exchange
        exchange.account.served.add(asked=reply.length)
        is_truncated = request.fault == "truncations"
        length = max(1, reply.length // 2) if is_truncated else reply.length
        head = _head_of(reply)
        max_head_delay = max(_MAX_HEADER_DELAY_SHARE * request.delay, _MIN_HEADER_DELAY_SECONDS)
        due = request.arrived + request.delay
        files: list[tuple[int, api.Segment]] = []
        try:
            # All files are opened before the first wait, since the object may be replaced.
            for segment in api.slice_segments(reply.segments, reply.start, length):
                files.append((os.open(segment.path, os.O_RDONLY), segment))
            for descriptor, position, size in _chunks_of(files):
                leaves = due
                model = self._model_for(exchange)  # The conditions may change during a long body.
                due = model.arrival(size, leaves, time.monotonic(), exchange.size)
                if head and due - leaves > max_head_delay:
                    await self._wait_until(leaves)
                    self._transport.write(head)
                    head = b""
                await self._wait_until(due)
                self._write_chunk(head, descriptor, position, size)
                head = b""
                exchange.count_sent(size)
                if not self._writable.is_set():
                    await self._writable.wait()
                    due = max(due, time.monotonic())  # A slow reader earns no burst.
        finally:
            for descriptor, _ in files:
                os.close(descriptor)
        if exchange.size < reply.length:
            exchange.note_broken_body()
        if is_truncated:
            self._transport.close()

    def _write_chunk(self, head: bytes, descriptor: int, position: int, size: int) -> None:
        if head and size < _CHUNK_SIZE:  # A small reply is cheapest in one write.
            self._transport.write(head + os.pread(descriptor, size, position))
            return
        self._transport.write(head)
        sent = 0
        if not self._transport.get_write_buffer_size():  # Otherwise sendfile would jump the queue.
            with contextlib.suppress(BlockingIOError):
                sent = os.sendfile(self._socket.fileno(), descriptor, position, size)
        if sent < size:
            self._transport.write(os.pread(descriptor, size - sent, position + sent))


def _chunks_of(files: list[tuple[int, api.Segment]]) -> Iterator[tuple[int, int, int]]:
    """Yield the descriptor, position and size of each chunk of these open segments."""
    for descriptor, segment in files:
        stop = segment.start + segment.length
        for position in range(segment.start, stop, _CHUNK_SIZE):
            yield descriptor, position, min(_CHUNK_SIZE, stop - position)


def _head_of(reply: Reply) -> bytes:
    headers = {"Content-Length": reply.length or len(reply.body), **reply.headers}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{_first_lines(reply.status)}{lines}\r\n".encode("latin-1")


@functools.cache
def _first_lines(status: int) -> str:
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nServer: {SIMULATOR_NAME}\r\n"


class _Body:
    """A request's body as it arrives. A client that sends faster than it is read is held back."""

    def __init__(self, transport: asyncio.Transport, awaits_continue: bool) -> None:
        self.awaits_continue = awaits_continue
        """Whether the client sends nothing until it gets `100 Continue`."""
        self._transport = transport
        self._pieces: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._has_ended = False

    def add(self, piece: bytes) -> None:
        self._pieces.put_nowait(piece)
        if self._pieces.qsize() > 1:
            self._transport.pause_reading()

    def end(self) -> None:
        self._pieces.put_nowait(None)

    def __aiter__(self) -> _Body:
        return self

    async def __anext__(self) -> bytes:
        if self.awaits_continue:
            self.awaits_continue = False
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        piece = None if self._has_ended else await self._pieces.get()
        if self._pieces.empty():
            self._transport.resume_reading()
        if piece is None:
            self._has_ended = True
            raise StopAsyncIteration
        return piece


# A request's latency runs from when it reached the kernel, so that a wait for a busy simulator is
# part of the latency and not added to it. Only Linux stamps TCP packets.

_SO_TIMESTAMP = 29  # The socket module lacks this name.
_TIMEVAL = struct.Struct("ll")
_STAMP_SPACE = socket.CMSG_SPACE(_TIMEVAL.size)
_MAX_STAMP_AGE = 0.1
"""A stamp is by the wall clock, which may have been set since."""


def ask_for_stamps(listener: socket.socket) -> None:
    """Have the kernel stamp the packets of each connection that `listener` accepts."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            listener.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)


def arrival_time(connection: socket.socket) -> float:
    """Return the `time.monotonic()` at which the first unread byte came, or else the present."""
    try:
        _, [(_, _, stamp)], _, _ = connection.recvmsg(1, _STAMP_SPACE, socket.MSG_PEEK)
        seconds, microseconds = _TIMEVAL.unpack(stamp)
    except (OSError, ValueError, struct.error):
        return time.monotonic()
    age: float = time.time() - seconds - microseconds / 1e6
    return time.monotonic() - min(max(age, 0.0), _MAX_STAMP_AGE)


_TICK = 0.001
"""The event loop's timers count in whole milliseconds."""


class Timers:
    """Waits that end on time on average, although the event loop's own timers are always late.

    Each wait ends early by as much as recent ones ended late, up to two ticks.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._loop = loop
        self._clock = clock
        self._waits: list[tuple[float, int, asyncio.Future[None]]] = []
        self._tie_breaker = itertools.count()
        self._alarm: asyncio.Handle | None = None
        self._lead = _TICK / 2  # Rounding up to a tick costs this much on average.

    async def until(self, due: float) -> None:
        if due - self._lead <= self._clock():
            await asyncio.sleep(0)  # The other connections get their turn.
            return
        wait = self._loop.create_future()
        heapq.heappush(self._waits, (due, next(self._tie_breaker), wait))
        if self._waits[0][2] is wait:
            self._set_alarm()
        await wait
        lateness = min(max(self._clock() - due, -_TICK), _TICK)
        # The gain is small while many waits report the same lateness. It is up to a quarter when
        # few do, so that the lead of a busy spell is soon forgotten after it.
        gain = 1 / (len(self._waits) + 4)
        self._lead = min(max(self._lead + gain * lateness, 0.0), 2 * _TICK)

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        ticks = (self._waits[0][0] - self._lead - self._clock()) // _TICK + 1
        self._alarm = self._loop.call_later(max(ticks, 0) * _TICK, self._ring)

    def _ring(self) -> None:
        self._alarm = None
        horizon = self._clock() + self._lead
        while self._waits and self._waits[0][0] <= horizon:
            _, _, wait = heapq.heappop(self._waits)
            if not wait.done():
                wait.set_result(None)
        if self._waits:
            self._set_alarm()
