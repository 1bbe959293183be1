"""The simulator's processes, which listen on loopback.

The first process, the leader, accepts every connection and deals them out among itself and its
helpers. Each keeps its own counts. The link and the sequence of faults are in shared memory.

As a program, it takes the parent's PID, the number of processes (0 for the default), a folder, and
the names of the buckets that show it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

import uvloop

from ..results.traffic import Traffic
from ..runtime.threads import usable_cores
from .conditions import PROFILES, Profile, SharedNumbers
from .connection import Connection, Timers, ask_for_stamps
from .control import Call, allow_many_files, report_ready, total_traffic
from .state import State

# One process serves about 7,000 GETs a second, which is more than four cores of loaders ask for.
_CORES_PER_PROCESS = 4
_MAX_DEFAULT_PROCESSES = 16
_BACKLOG = 4096
"""Linux's own limit. Every thread of every worker may connect at the same moment."""
_ACCEPT_RETRY_SECONDS = 0.01
"""Keeps the leader from spinning while it has no file descriptor left."""

OnReady = Callable[[int, Sequence[int]], None]


def default_processes() -> int:
    return min(max(usable_cores() // _CORES_PER_PROCESS, 1), _MAX_DEFAULT_PROCESSES)


class Simulator:
    def __init__(
        self, buckets: dict[str, str], profile: Profile, processes: int | None = None
    ) -> None:
        self._processes = processes or default_processes()
        try:
            shared = SharedNumbers(across_processes=self._processes > 1)
        except (OSError, ImportError):  # There are no semaphores, as without /dev/shm.
            if processes:
                raise
            self._processes = 1
            shared = SharedNumbers()
        self._state = State(buckets, profile, shared)
        self._helpers: dict[int, socket.socket] = {}
        """By PID, the socket that carries connections to a helper. If it closes, both exit."""
        self._adopting: set[asyncio.Task[Any]] = set()  # The loop itself keeps no task alive.

    def serve(self, port: int, on_ready: OnReady) -> None:
        """Serve until interrupted. It forks, so start no thread before.

        `on_ready` gets the port and the helpers' PIDs.
        """
        with socket.create_server(("127.0.0.1", port), backlog=_BACKLOG) as listener:
            ask_for_stamps(listener)
            peer_listener = self._fork_helpers(listener) if self._processes > 1 else None
            uvloop.run(self._lead(listener, peer_listener, on_ready))

    def traffic(self) -> Traffic:
        """Return what all processes have served. Call it after `serve` was interrupted."""
        return total_traffic(uvloop.run(self._state.answer_for_all(Call.TRAFFIC, {})))

    def _fork_helpers(self, listener: socket.socket) -> socket.socket:
        """Start the helpers, and return the socket on which the leader takes their calls."""
        peer_listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(self._processes)]

        def become(number: int) -> socket.socket:
            own = peer_listeners.pop(number)
            self._state.peers = [other.getsockname()[1] for other in peer_listeners]
            self._state.connection_numbers = itertools.count(number, self._processes)
            for other in peer_listeners:
                other.close()
            return own

        for number in range(1, self._processes):
            leader_end, helper_end = socket.socketpair()
            pid = os.fork()
            if pid == 0:
                try:
                    # After Ctrl-C, the leader still needs this process's counts.
                    signal.signal(signal.SIGINT, signal.SIG_IGN)
                    for inherited in (listener, leader_end, *self._helpers.values()):
                        inherited.close()
                    uvloop.run(self._help(helper_end, become(number)))
                finally:
                    os._exit(1)
            helper_end.close()
            self._helpers[pid] = leader_end
        return become(0)

    async def _start(self, peer_listener: socket.socket | None) -> asyncio.AbstractEventLoop:
        loop = asyncio.get_running_loop()
        self._timers = Timers(loop)
        if peer_listener:
            protocol = functools.partial(Connection, self._state, self._timers, None)
            await loop.create_server(protocol, sock=peer_listener)
        return loop

    async def _lead(
        self, listener: socket.socket, peer_listener: socket.socket | None, on_ready: OnReady
    ) -> None:
        loop = await self._start(peer_listener)
        for channel in self._helpers.values():
            loop.add_reader(channel, os._exit, 1)  # Without a helper's counts, all would be wrong.
        listener.setblocking(False)
        on_ready(listener.getsockname()[1], list(self._helpers))
        for helper in itertools.cycle([*self._helpers.values(), None]):
            try:
                accepted, _ = await loop.sock_accept(listener)
            except OSError:  # No descriptor is left, or the client has gone.
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            if helper is None:
                self._adopt(accepted)
            else:
                with accepted, contextlib.suppress(OSError):
                    socket.send_fds(helper, [b"c"], [accepted.fileno()])

    async def _help(self, channel: socket.socket, peer_listener: socket.socket) -> None:
        def receive_connection() -> None:
            message, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
            if not message:  # The leader has gone.
                os._exit(1)
            for descriptor in descriptors:
                self._adopt(socket.socket(fileno=descriptor))

        loop = await self._start(peer_listener)
        loop.add_reader(channel, receive_connection)
        await asyncio.Event().wait()

    def _adopt(self, accepted: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        accepted.setblocking(False)
        protocol = functools.partial(Connection, self._state, self._timers, accepted)
        task = loop.create_task(loop.connect_accepted_socket(protocol, accepted))
        self._adopting.add(task)
        task.add_done_callback(self._adopting.discard)


def main(parent: str, processes: str, folder: str, *buckets: str) -> None:
    allow_many_files()
    simulator = Simulator(dict.fromkeys(buckets, folder), PROFILES["none"], int(processes))
    simulator.serve(0, functools.partial(report_ready, int(parent)))


if __name__ == "__main__":
    main(*sys.argv[1:])
