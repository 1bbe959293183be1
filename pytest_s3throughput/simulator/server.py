"""The simulator as a server on loopback.

The first process accepts every connection, and deals them out among itself and its helpers. Each
keeps its own counts, which `peers` adds up; the link and the faults are in shared memory.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import uvloop

from ..backends.control import TRAFFIC_PATH
from ..results.traffic import Traffic
from ..runtime.threads import usable_cores
from . import state as peers
from .conditions import Profile, SharedNumbers
from .connection import Connection, Timers, ask_for_stamps
from .state import State

_CORES_FOR_EACH = 4
_MOST_BY_DEFAULT = 16


def default_processes() -> int:
    return min(max(usable_cores() // _CORES_FOR_EACH, 1), _MOST_BY_DEFAULT)


class Simulator:
    def __init__(
        self, buckets: dict[str, str], profile: Profile, processes: int | None = None
    ) -> None:
        self._processes = processes or default_processes()
        try:
            shared = SharedNumbers(across_processes=self._processes > 1)
        except (OSError, ImportError):  # no semaphores, as without /dev/shm
            if processes:
                raise
            self._processes, shared = 1, SharedNumbers()
        self._state = State(buckets, profile, shared)
        self._helpers: dict[int, socket.socket] = {}
        """By PID, a socket pair that carries connections. Its end ends either side."""
        self._adopting: set[asyncio.Task[Any]] = set()

    def serve(self, port: int, on_ready: Callable[[int, Sequence[int]], None]) -> None:
        """`on_ready` gets the port and the helpers' PIDs. It forks, so start no thread before."""
        with socket.create_server(("127.0.0.1", port), backlog=4096) as listener:
            ask_for_stamps(listener)
            private = self._fork(listener) if self._processes > 1 else None
            uvloop.run(self._lead(listener, private, on_ready))

    def traffic(self) -> Traffic:
        """Once `serve` was interrupted."""
        counts: Any = uvloop.run(peers.call_all(self._state, TRAFFIC_PATH, None))
        return Traffic.of(counts)

    def _fork(self, listener: socket.socket) -> socket.socket:
        """Returns the first process's socket for its peers' calls."""
        private = [socket.create_server(("127.0.0.1", 0)) for _ in range(self._processes)]
        ports = [one.getsockname()[1] for one in private]

        def become(number: int) -> None:
            self._state.peers = ports[:number] + ports[number + 1 :]
            self._state.connections = itertools.count(number, self._processes)
            for other in private[:number] + private[number + 1 :]:
                other.close()

        for number in range(1, self._processes):
            ours, theirs = socket.socketpair()
            if not (pid := os.fork()):
                try:
                    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first wants its counts
                    for inherited in (listener, ours, *self._helpers.values()):
                        inherited.close()
                    become(number)
                    uvloop.run(self._help(theirs, private[number]))
                finally:
                    os._exit(1)
            theirs.close()
            self._helpers[pid] = ours
        become(0)
        return private[0]

    async def _start(self, private: socket.socket | None) -> asyncio.AbstractEventLoop:
        loop = asyncio.get_running_loop()
        self._timers = Timers(loop)
        if private:
            await loop.create_server(
                lambda: Connection(self._state, self._timers, None), sock=private
            )
        return loop

    async def _lead(
        self,
        listener: socket.socket,
        private: socket.socket | None,
        on_ready: Callable[[int, Sequence[int]], None],
    ) -> None:
        loop = await self._start(private)
        for channel in self._helpers.values():
            loop.add_reader(channel, _end)  # without a helper's counts, all counts would be wrong
        listener.setblocking(False)
        on_ready(listener.getsockname()[1], list(self._helpers))
        for helper in itertools.cycle([*self._helpers.values(), None]):
            try:
                accepted, _ = await loop.sock_accept(listener)
            except OSError:  # out of descriptors, or the client has left
                await asyncio.sleep(0.01)
                continue
            if helper is None:
                self._adopt(accepted)
                continue
            with accepted, contextlib.suppress(OSError):
                socket.send_fds(helper, [b"c"], [accepted.fileno()])

    async def _help(self, channel: socket.socket, private: socket.socket) -> None:
        def receive() -> None:
            message, descriptors, *_ = socket.recv_fds(channel, 1, 1)
            if not message:
                _end()
            for descriptor in descriptors:
                self._adopt(socket.socket(fileno=descriptor))

        (await self._start(private)).add_reader(channel, receive)
        await asyncio.Event().wait()

    def _adopt(self, accepted: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        accepted.setblocking(False)
        protocol = functools.partial(Connection, self._state, self._timers, accepted)
        task = loop.create_task(loop.connect_accepted_socket(protocol, accepted))
        self._adopting.add(task)
        task.add_done_callback(self._adopting.discard)


def _end() -> NoReturn:
    os._exit(1)
