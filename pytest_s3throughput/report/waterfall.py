"""The layout of a request log: a row for each connection, and time from left to right."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..model.traffic import Request
from ..model.units import format_seconds, format_size
from .text import shortened

_COLOURED = ("get", "head", "list")
_MOST_STEPS = 5


@dataclass(frozen=True)
class Bar:
    """`left` and `width` are percentages of the axis."""

    left: float
    width: float
    colour: str
    has_failed: bool
    title: str


@dataclass(frozen=True)
class Waterfall:
    lanes: list[tuple[int | None, list[Bar]]]
    """Each with its connection, if that is known."""
    ticks: list[tuple[float, str]]
    legend: dict[str, str]
    """Each operation's colour."""
    requests: int
    failed: int


def waterfall_for(log: Sequence[Request]) -> Waterfall | None:
    if not log:
        return None
    first, last = min(one.start for one in log), max(one.end for one in log)
    step = _step(max(last - first, 1e-3))
    origin = math.floor(round(first / step, 9)) * step
    steps = max(1, math.ceil((last - origin) / step))
    scale = 100 / (steps * step)

    def bar(one: Request) -> Bar:
        left, width = (one.start - origin) * scale, max(0, one.end - one.start) * scale
        return Bar(left, width, _colour(one), _has_failed(one), _title(one))

    unit, factor = ("ms", 1000) if step < 0.1 and last < 10 else ("s", 1)
    return Waterfall(
        [(lane[0].connection, [bar(one) for one in lane]) for lane in _lanes(log)],
        [(100 * n / steps, f"{(origin + n * step) * factor:g} {unit}") for n in range(steps + 1)],
        {shortened(one.operation, 24): _colour(one) for one in log},
        len(log),
        sum(map(_has_failed, log)),
    )


def _step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / _MOST_STEPS))
    return next(n * power for n in (1, 2, 5, 10, 20) if n * power * _MOST_STEPS >= span)


def _lanes(log: Sequence[Request]) -> list[list[Request]]:
    """Requests that overlap never share a row, though processes may share a connection."""
    lanes: list[list[Request]] = []
    for one in sorted(log, key=lambda one: one.start):
        for lane in lanes:
            if lane[-1].connection == one.connection and lane[-1].end <= one.start:
                lane.append(one)
                break
        else:
            lanes.append([one])
    return sorted(lanes, key=lambda lane: (lane[0].connection is None, lane[0].connection or 0))


def _colour(one: Request) -> str:
    return next((name for name in _COLOURED if one.operation.lower().startswith(name)), "other")


def _has_failed(one: Request) -> bool:
    return one.status == 0 or one.status >= 400


def _title(one: Request) -> str:
    parts = [f"{shortened(one.operation, 24)} {shortened(one.key, 160)}"]
    if one.offset is not None:
        end = f"{one.offset + one.size - 1:,}" if one.size else ""
        parts.append(f"bytes {one.offset:,}-{end}")
    if one.size:
        parts.append(format_size(one.size))
    parts.append(f"{format_seconds(one.end - one.start)} from {format_seconds(one.start)}")
    if _has_failed(one):
        parts.append(f"failed with {one.status or 'no reply'}")
    return ", ".join(parts)
