"""The simulator's connections: llhttp parses, and replies leave at the profile's pace.

A web framework costs over 1 ms of CPU per GET, which on a small machine would slow the pipeline
that is being measured.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

import httptools
import uvloop

from ....model.traffic import Traffic
from ..control import CONDITIONS_PATH, LOG_PATH, SERVED_PATH, SIMULATOR_NAME, TRAFFIC_PATH
from . import api
from .conditions import FaultModel, Faults, Profile
from .folder import Folder
from .served import Exchange, RequestLog, ServedLog

_CHUNK = 512 * 1024
_MAX_REQUEST_BODY = 64 * 1024


class Simulator:
    def __init__(self, buckets: dict[str, str], profile: Profile) -> None:
        self.buckets = {name: Folder(path) for name, path in buckets.items()}
        self.traffic, self.served = Traffic(), ServedLog()
        self.log, self.connections = RequestLog(), itertools.count()
        self.fault_model = FaultModel(profile, Faults(), 0.0)

    def serve(self, port: int, on_ready: Callable[[int], None]) -> None:
        async def main() -> None:
            server = await asyncio.get_running_loop().create_server(
                lambda: _Connection(self), "127.0.0.1", port, backlog=4096
            )
            on_ready(server.sockets[0].getsockname()[1])
            await server.serve_forever()

        uvloop.run(main())

    def control(self, target: str, body: bytes, now: float) -> api.Reply:
        if target == SERVED_PATH:
            return api.Reply(200, body=json.dumps(self.served.last(json.loads(body))).encode())
        if target == LOG_PATH:
            return api.Reply(200, body=json.dumps(self.log.take()).encode())
        if target == CONDITIONS_PATH:
            wanted = json.loads(body)
            profile, faults = Profile(**wanted["profile"]), Faults(**wanted["faults"])
            self.fault_model = FaultModel(profile, faults, now, wanted["round"])
        return api.Reply(200, body=json.dumps(vars(self.traffic)).encode())


class _Connection(asyncio.Protocol):
    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._number = simulator, next(simulator.connections)
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._requests: deque[tuple[str, str, dict[str, str], bytes, bool]] = deque()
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

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._transport.write(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")
            self._transport.close()

    def on_message_begin(self) -> None:
        self._target, self._body = b"", b""
        self._headers: dict[str, str] = {}

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_body(self, part: bytes) -> None:
        if len(self._body) < _MAX_REQUEST_BODY:
            self._body += part

    def on_message_complete(self) -> None:
        method, target = self._parser.get_method().decode(), self._target.decode(errors="replace")
        keep_alive = self._parser.should_keep_alive()
        self._requests.append((method, target, self._headers, self._body, keep_alive))
        if self._task is None:
            self._task = self._loop.create_task(self._answer_all())

    async def _answer_all(self) -> None:
        try:
            while self._requests:
                method, target, headers, body, keep_alive = self._requests.popleft()
                if target in (TRAFFIC_PATH, SERVED_PATH, CONDITIONS_PATH, LOG_PATH):
                    reply = self._simulator.control(target, body, self._loop.time())
                    self._transport.write(_head(reply) + reply.body)
                else:
                    await self._answer(method, target, headers)
                if not keep_alive:
                    self._transport.close()
        except (OSError, RuntimeError, ValueError, KeyError, TypeError):
            self._transport.abort()  # the client left, a file vanished, or control was malformed
        finally:
            self._task = None

    async def _answer(self, method: str, target: str, headers: dict[str, str]) -> None:
        simulator, began = self._simulator, self._loop.time()
        delay, fault = simulator.fault_model.draw(began)
        simulator.traffic.requests[operation := api.operation(method, target)] += 1
        if fault == "slow_down":
            reply = api.error(503, "SlowDown", "Please reduce your request rate.")
        elif fault == "errors":
            reply = api.error(500, "InternalError", "We encountered an internal error.")
        else:
            reply = api.answer(simulator.buckets, method, target, headers)
        sends_file = bool(reply.path and reply.length and method == "GET")
        if fault and (sends_file or fault != "truncations"):
            simulator.traffic.faults[fault] += 1

        offset = reply.start if reply.status == 206 else None
        status = 0 if fault == "resets" or (sends_file and fault == "truncations") else reply.status
        simulator.log.add(logged := Exchange(operation, target, self._number, offset, status))
        try:
            if fault == "resets":
                await self._until(began + delay)
                linger = struct.pack("ii", 1, 0)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                self._transport.abort()
            elif sends_file:
                simulator.served.add(asked=reply.length)
                await self._send_file(reply, began + delay, fault == "truncations", logged)
            else:
                await self._until(began + delay)
                self._transport.write(_head(reply) + (b"" if method == "HEAD" else reply.body))
        finally:
            logged.end = time.monotonic()
        simulator.traffic.seconds += self._loop.time() - began

    async def _send_file(
        self, reply: api.Reply, due: float, cut_short: bool, logged: Exchange
    ) -> None:
        position = reply.start
        stop = position + (reply.length // 2 if cut_short else reply.length)
        head = _head(reply)
        descriptor = os.open(cast(str, reply.path), os.O_RDONLY)
        try:
            while head or position < stop:
                size = min(_CHUNK, stop - position)
                model, sent = self._simulator.fault_model, position - reply.start
                due = model.arrival(size, due, self._loop.time(), sent)
                await self._until(due)
                if head and size < _CHUNK:
                    self._transport.write(head + os.pread(descriptor, size, position))
                else:
                    self._transport.write(head)
                    self._copy(descriptor, position, size)
                self._simulator.traffic.bytes_fetched += size
                self._simulator.served.add(sent=size)
                logged.size += size
                head, position = b"", position + size
                if not self._writable.is_set():
                    await self._writable.wait()
                    due = max(due, self._loop.time())  # a slow reader earns no burst
        finally:
            os.close(descriptor)
        if cut_short:
            self._transport.close()

    def _copy(self, descriptor: int, position: int, size: int) -> None:
        sent = 0
        if not self._transport.get_write_buffer_size():
            with contextlib.suppress(BlockingIOError):
                sent = os.sendfile(self._socket.fileno(), descriptor, position, size)
        if sent < size:
            self._transport.write(os.pread(descriptor, size - sent, position + sent))

    async def _until(self, due: float) -> None:
        await asyncio.sleep(max(0.0, due - self._loop.time()))


def _head(reply: api.Reply) -> bytes:
    headers: dict[str, Any] = {"Content-Length": reply.length or len(reply.body), **reply.headers}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    status = f"{reply.status} {HTTPStatus(reply.status).phrase}"
    return f"HTTP/1.1 {status}\r\nServer: {SIMULATOR_NAME}\r\n{lines}\r\n".encode()
