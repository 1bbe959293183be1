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
from collections.abc import Callable
from typing import Any

import uvloop

from ..results.traffic import Traffic
from ..runtime.threads import usable_cores
from .conditions import PROFILES, Profile, SharedNumbers
from .connection import Connection, State, Timers, ask_for_stamps
from .control import Server, allow_many_files, report_ready

# One process serves about 7,000 GETs a second, which is more than four cores of loaders ask for.
_CORES_PER_PROCESS = 4
_MAX_DEFAULT_PROCESSES = 16
_BACKLOG = 4096
"""Linux's own limit. Every thread of every worker may connect at the same moment."""
_ACCEPT_RETRY_SECONDS = 0.01
"""Keeps the leader from spinning while it has no file descriptor left."""


def default_processes() -> int:
    return min(max(usable_cores() // _CORES_PER_PROCESS, 1), _MAX_DEFAULT_PROCESSES)


class Simulator:
    def __init__(
        self, buckets: dict[str, str], profile: Profile, processes: int | None = None
    ) -> None:
        self._processes = processes or default_processes()
        try:
            shared = SharedNumbers.across_forks() if self._processes > 1 else SharedNumbers()
        except (OSError, ImportError):  # There are no semaphores, as without /dev/shm.
            if processes:
                raise
            self._processes = 1
            shared = SharedNumbers()
        self._state = State(buckets, profile, shared)
        self._helpers: dict[int, socket.socket] = {}
        """By PID, the socket that carries connections to a helper. If it closes, both exit."""
        self._helpers_ports: list[int] = []
        self._adopting: set[asyncio.Task[Any]] = set()  # The loop itself keeps no task alive.

    def serve(self, port: int, on_ready: Callable[[Server], None]) -> None:
        """Serve until interrupted. It forks, so start no thread before."""
        with socket.create_server(("127.0.0.1", port), backlog=_BACKLOG) as listener:
            ask_for_stamps(listener)
            for number in range(1, self._processes):
                self._fork_helper(number, listener)
            uvloop.run(self._lead(listener, on_ready))

    def traffic(self) -> Traffic:
        """Return what all processes have served. Call it after `serve` was interrupted."""
        helpers = Server(0, tuple(self._helpers), tuple(self._helpers_ports))
        return Traffic.of(self._state.traffic(None)) + helpers.traffic()

    def _fork_helper(self, number: int, listener: socket.socket) -> None:
        leader_end, helper_end = socket.socketpair()
        with helper_end, socket.create_server(("127.0.0.1", 0)) as control:
            pid = os.fork()
            if pid == 0:
                try:
                    # After Ctrl-C, the leader still needs this process's counts.
                    signal.signal(signal.SIGINT, signal.SIG_IGN)
                    for inherited in (listener, leader_end, *self._helpers.values()):
                        inherited.close()
                    uvloop.run(self._help(number, helper_end, control))
                finally:
                    os._exit(1)
            self._helpers[pid] = leader_end
            self._helpers_ports.append(control.getsockname()[1])

    async def _lead(self, listener: socket.socket, on_ready: Callable[[Server], None]) -> None:
        loop = self._begin_as(0)
        for channel in self._helpers.values():
            loop.add_reader(channel, os._exit, 1)  # Without a helper's counts, all would be wrong.
        control = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        control_ports = (control.getsockname()[1], *self._helpers_ports)
        on_ready(Server(port, (os.getpid(), *self._helpers), control_ports))
        await asyncio.gather(self._state.take_calls(control), self._deal_out(listener))

    async def _deal_out(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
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

    async def _help(self, number: int, channel: socket.socket, control: socket.socket) -> None:
        def receive_connection() -> None:
            message, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
            if not message:  # The leader has gone.
                os._exit(1)
            for descriptor in descriptors:
                self._adopt(socket.socket(fileno=descriptor))

        self._begin_as(number).add_reader(channel, receive_connection)
        await self._state.take_calls(control)

    def _begin_as(self, number: int) -> asyncio.AbstractEventLoop:
        """Prepare the process with this number to serve, and return its event loop."""
        loop = asyncio.get_running_loop()
        self._timers = Timers(loop)
        self._state.connection_numbers = itertools.count(number, self._processes)
        return loop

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
    simulator.serve(0, lambda server: report_ready(int(parent), server))


if __name__ == "__main__":
    main(*sys.argv[1:])
