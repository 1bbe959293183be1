"""A request's body as it arrives. A client that sends faster than it is read is held back."""

from __future__ import annotations

import asyncio
from collections import deque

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
