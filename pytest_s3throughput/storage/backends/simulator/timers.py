"""Waits that end on time on average, though the event loop counts in whole milliseconds."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable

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
