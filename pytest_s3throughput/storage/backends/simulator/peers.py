"""Carries a control call to every process of a simulator, so that they answer as one."""

from __future__ import annotations

import asyncio
import json
from typing import Any

from .state import State, merged


async def call_all(state: State, path: str, asked: Any) -> object:
    call = state.begin(path, asked)
    own = state.control(path, call)
    others = await asyncio.gather(*(_call(port, path, call) for port in state.peers))
    return merged(path, [own, *others])


async def _call(port: int, path: str, call: dict[str, Any]) -> Any:
    body = json.dumps(call)
    head = f"POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write((head + body).encode())
        return json.loads((await reader.read()).partition(b"\r\n\r\n")[2])
    finally:
        writer.close()
