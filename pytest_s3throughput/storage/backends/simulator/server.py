"""The simulator as a server on loopback."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import uvloop

from .connection import Connection
from .state import State


class Simulator(State):
    def serve(self, port: int, on_ready: Callable[[int], None]) -> None:
        async def main() -> None:
            server = await asyncio.get_running_loop().create_server(
                lambda: Connection(self), "127.0.0.1", port, backlog=4096
            )
            on_ready(server.sockets[0].getsockname()[1])
            await server.serve_forever()

        uvloop.run(main())
