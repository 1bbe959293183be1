"""A log of requests, laid out as bars on an axis of time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..results.traffic import Request
from ..results.units import format_seconds, format_size
from .formatting import shortened

_COLOURED_OPERATIONS = ("get", "head", "list")
_MOST_TICKS = 5
"""More labels on the axis of time would overlap on a phone."""


@dataclass(frozen=True)
class Bar:
    """One request in a waterfall. `left` and `width` are percentages of the axis."""

    left: float
    width: float
    colour: str
    has_failed: bool
    title: str


@dataclass(frozen=True)
class Waterfall:
    """A request log, with a row for each connection, and time from left to right."""

    lanes: list[tuple[int | None, list[Bar]]]
    """The bars of each row, with their connection if that is known."""
    ticks: list[tuple[float, str]]
    legend: dict[str, str]
    """Each operation's colour."""
    requests: int
    failed: int


def waterfall_for(log: Sequence[Request]) -> Waterfall | None:
    if not log:
        return None
    first = min(request.start for request in log)
    last = max(request.end for request in log)
    step = _step(max(last - first, 1e-3))
    origin = math.floor(round(first / step, 9)) * step
    steps = max(1, math.ceil((last - origin) / step))
    scale = 100 / (steps * step)

    def bar(request: Request) -> Bar:
        left = (request.start - origin) * scale
        width = max(0, request.end - request.start) * scale
        return Bar(left, width, _colour(request), _has_failed(request), _request_title(request))

    unit, factor = ("ms", 1000) if step < 0.1 and last < 10 else ("s", 1)
    return Waterfall(
        [(lane[0].connection, [bar(request) for request in lane]) for lane in _lanes(log)],
        [(100 * n / steps, f"{(origin + n * step) * factor:g} {unit}") for n in range(steps + 1)],
        {shortened(request.operation, 24): _colour(request) for request in log},
        len(log),
        sum(map(_has_failed, log)),
    )


def _step(span: float) -> float:
    """Return a round distance between the ticks of an axis of that length."""
    power = 10.0 ** math.floor(math.log10(span / _MOST_TICKS))
    return next(n * power for n in (1, 2, 5, 10, 20) if n * power * _MOST_TICKS >= span)


def _lanes(log: Sequence[Request]) -> list[list[Request]]:
    """Give each connection a row, or several if processes that share it overlap."""
    lanes: list[list[Request]] = []
    for request in sorted(log, key=lambda request: request.start):
        for lane in lanes:
            if lane[-1].connection == request.connection and lane[-1].end <= request.start:
                lane.append(request)
                break
        else:
            lanes.append([request])
    return sorted(lanes, key=lambda lane: (lane[0].connection is None, lane[0].connection or 0))


def _colour(request: Request) -> str:
    operation = request.operation.lower()
    return next((name for name in _COLOURED_OPERATIONS if operation.startswith(name)), "other")


def _has_failed(request: Request) -> bool:
    return request.status == 0 or request.status >= 400


def _request_title(request: Request) -> str:
    parts = [f"{shortened(request.operation, 24)} {shortened(request.key, 160)}"]
    if request.offset is not None:
        end = f"{request.offset + request.size - 1:,}" if request.size else ""
        parts.append(f"bytes {request.offset:,}-{end}")
    if request.size:
        parts.append(format_size(request.size))
    parts.append(
        f"{format_seconds(request.end - request.start)} from {format_seconds(request.start)}"
    )
    if _has_failed(request):
        parts.append(f"failed with {request.status or 'no reply'}")
    return ", ".join(parts)
