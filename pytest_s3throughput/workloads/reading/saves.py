"""What the uploads of a training loop cost it, against its own steps without one."""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...meter.timeline import Timeline
from ...model.metrics import Figures

_CHECKPOINT = 10**6
"""Smaller uploads, such as logs, answer only for their own time, and not for their step's."""
_LONG, _STANDSTILL = 1.25, 10
"""Times the usual step."""
_NOISE = 6
"""Times the median distance from the usual step."""
_PREPARATION = 2.0
"""The most seconds between the step that copies a state and its first request."""
_FEWEST_CLEAR = 2
UNTOLD = "uploads ran through the whole epoch, so what they cost it is not known; save less often"


class Span(NamedTuple):
    start: float
    end: float
    size: int


@dataclass
class _Cycle:
    """From one batch's arrival to the next's."""

    start: float
    end: float
    step: float
    samples: float
    uploading: float = 0.0
    size: int = 0
    """Of the uploads that began in it."""
    was_uploading: bool = False
    """As it began."""
    stood: float = 0.0


class Cost(NamedTuple):
    blocked: float
    lost_beside: float = 0.0
    slowdown: float | None = None

    def added_to(self, figures: Figures) -> Figures:
        return replace(
            figures,
            checkpoint_seconds=self.blocked + self.lost_beside,
            checkpoint_blocked_seconds=self.blocked,
            checkpoint_slowdown=self.slowdown,
        )


def cost_of(spans: Iterable[Span], line: Timeline) -> Cost | None:
    """None where no step shows what one without an upload takes."""
    cycles = _cycles(line, spans)
    clear = [one for one in cycles[1:] if not one.uploading]  # the first step may compile
    if len(clear) < _FEWEST_CLEAR:
        pairs = zip(cycles, [*(one.was_uploading for one in cycles[1:]), False], strict=True)
        within = [one.uploading for one, goes_on in pairs if not (one.was_uploading or goes_on)]
        return Cost(sum(within)) if any(within) else None
    usual = statistics.median(one.step for one in clear)
    long = max(
        _LONG * usual, usual + _NOISE * statistics.median(abs(o.step - usual) for o in clear)
    )
    for number, one in enumerate(cycles):
        is_due = not one.was_uploading or one.step > _STANDSTILL * usual
        is_within = not any(other.was_uploading for other in cycles[number : number + 2])
        if one.uploading and is_due and (is_within or one.step > long):
            excess = max(0.0, one.step - usual)
            is_whole = number and (one.size >= _CHECKPOINT or not is_within)
            one.stood = excess if is_whole else min(excess, one.uploading)
        elif one.uploading and not one.was_uploading:
            _charge_the_copy(cycles, number, usual, long)
    beside = [one for one in cycles[1:] if one.was_uploading and not one.stood]
    blocked = sum(one.stood for one in cycles)
    if not (alone := _rate([one for one in clear if not one.stood])) or not beside:
        return Cost(blocked)
    slowdown = max(0.0, 1 - _rate(beside) / alone)
    return Cost(blocked, slowdown * sum(one.uploading for one in beside), slowdown)


def _charge_the_copy(cycles: Sequence[_Cycle], first: int, usual: float, long: float) -> None:
    """An upload in the background begins some steps after the one that copied the state."""
    since = cycles[first].start - _PREPARATION
    earlier = (cycles[number] for number in range(first - 1, 0, -1))
    recent = itertools.takewhile(lambda one: one.end > since and not one.uploading, earlier)
    longest = max(recent, key=lambda one: one.step, default=None)
    following = itertools.takewhile(lambda one: one.uploading, cycles[first:])
    if longest and longest.step > long and sum(o.size for o in following) >= _CHECKPOINT:
        longest.stood = longest.step - usual


def _rate(cycles: Sequence[_Cycle]) -> float:
    seconds = sum(one.end - one.start for one in cycles)
    return sum(one.samples for one in cycles) / seconds if seconds else 0.0


def _cycles(line: Timeline, spans: Iterable[Span]) -> list[_Cycle]:
    starts = [*line.arrived]
    rows = zip([*starts, line.ended], [*line.waited, line.total_wait], strict=True)
    counts = itertools.pairwise([*line.stepped, line.samples])
    cycles = [
        _Cycle(start, end, end - start - (waited - before), last - first)
        for ((start, before), (end, waited)), (first, last) in zip(
            itertools.pairwise(rows), counts, strict=True
        )
    ]
    covered = starts[0]
    for span in sorted(spans):
        cycles[max(0, bisect.bisect_right(starts, span.start) - 1)].size += span.size
        start = max(span.start, covered)
        first = max(0, bisect.bisect_right(starts, start) - 1)
        for one in cycles[first : bisect.bisect_left(starts, span.end)]:
            one.uploading += max(0.0, min(span.end, one.end) - max(start, one.start))
            one.was_uploading |= span.start < one.start
        covered = max(covered, span.end)
    return cycles
