"""When the simulator's bytes were asked for and sent, in bounded memory."""

from __future__ import annotations

import bisect
import time

from ....model.traffic import Served

_TICK = 0.002
_MAX_POINTS = 1 << 15


class ServedLog:
    """Running totals. The older half is thinned, so that a new test has full resolution."""

    def __init__(self) -> None:
        self._points = [(0.0, 0, 0)]
        self._tick_ends = 0.0

    def add(self, asked: int = 0, sent: int = 0) -> None:
        now, points = time.perf_counter(), self._points
        point = now, points[-1][1] + asked, points[-1][2] + sent
        if now < self._tick_ends:
            points[-1] = point
            return
        if len(points) == _MAX_POINTS:
            del points[1 : _MAX_POINTS // 2 : 2]
        points.append(point)
        self._tick_ends = now + _TICK

    def last(self, seconds: float) -> list[Served]:
        """Begins with the totals before that span."""
        now = time.perf_counter()
        first = max(0, bisect.bisect_left(self._points, (now - seconds,)) - 1)
        return [Served(now - when, *totals) for when, *totals in self._points[first:]]
