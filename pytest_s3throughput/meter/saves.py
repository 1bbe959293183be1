"""What the uploads of a training loop cost it, against its own steps without one."""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..results.metrics import Figures
from ..results.units import format_seconds
from .timeline import Timeline

_CHECKPOINT = 10**6
"""Smaller uploads, such as logs, answer only for their own time, and not for their step's."""
_SLOWER = 1.15
_STANDSTILL = 3
"""A step stands if it loses this many times what the others of its save lose."""
_FEWEST_CLEAR = 2
_NOTABLE = 0.05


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
    is_saving: bool = False

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Cost(NamedTuple):
    blocked: float
    lost_beside: float = 0.0
    slowdown: float | None = None
    doubt: float = 0.0
    """Further seconds that may be the saves', or other work's in their steps."""

    def added_to(self, figures: Figures) -> Figures:
        return replace(
            figures,
            checkpoint_seconds=self.blocked + self.lost_beside,
            checkpoint_blocked_seconds=self.blocked,
            checkpoint_slowdown=self.slowdown,
        )

    def warnings(self, seconds: float) -> tuple[str, ...]:
        text = (
            f"checkpoints may have cost up to {format_seconds(self.doubt)} more, which cannot be "
            "told from the other work of steps that upload; that takes saves of 1 MB or more, "
            "after the first step and with steps between them"
        )
        return (text,) * (self.doubt >= _NOTABLE * seconds)


def cost_of(spans: Iterable[Span], line: Timeline) -> Cost:
    cycles = _cycles(line, spans)
    if len(_clear(cycles)) < _FEWEST_CLEAR:
        within = sum(one.uploading for n, one in enumerate(cycles) if _holds_its_uploads(cycles, n))
        return Cost(within, doubt=max(0.0, sum(one.step for one in cycles) - within))
    for _ in range(3):  # each time, against steps of which fewer are a save's
        _add_preparation(cycles)
    clear = _clear(cycles)
    usual, pace = statistics.median(one.step for one in clear), _pace(clear)
    blocked = doubt = 0.0
    beside: list[_Cycle] = []
    for save in _saves(cycles):
        typical = statistics.median_low(cycles[number].step for number in save) - usual
        is_large = sum(cycles[number].size for number in save) >= _CHECKPOINT
        for number in save:
            one, excess = cycles[number], max(0.0, cycles[number].step - usual)
            is_long = excess > max((_SLOWER - 1) * usual, _STANDSTILL * typical)
            if is_long or (one.uploading and _holds_its_uploads(cycles, number)):
                stood = excess if is_large and number else min(excess, one.uploading)
                blocked, doubt = blocked + stood, doubt + excess - stood
            elif number and (is_large or one.was_uploading):
                beside.append(one)
    if not beside or not (slower := _pace(beside)):
        return Cost(blocked, doubt=doubt)
    slowdown = max(0.0, 1 - pace / slower)
    return Cost(blocked, slowdown * sum(one.seconds for one in beside), slowdown, doubt)


def _clear(cycles: Sequence[_Cycle]) -> list[_Cycle]:
    """The first step may compile."""
    return [one for one in cycles[1:] if not one.is_saving]


def _pace(cycles: Sequence[_Cycle]) -> float:
    """Seconds a sample."""
    return sum(one.seconds for one in cycles) / max(sum(one.samples for one in cycles), 1)


def _holds_its_uploads(cycles: Sequence[_Cycle], number: int) -> bool:
    return not any(one.was_uploading for one in cycles[number : number + 2])


def _saves(cycles: Sequence[_Cycle]) -> list[list[int]]:
    runs = itertools.groupby(range(len(cycles)), lambda number: cycles[number].is_saving)
    return [list(numbers) for is_saving, numbers in runs if is_saving]


def _add_preparation(cycles: Sequence[_Cycle]) -> None:
    """A save in the background copies and serialises the state before its first request.

    That is the stretch before it which lost the most time, if a loader's waves do not explain it.
    """
    pace, stretches = _pace(_clear(cycles)) * _SLOWER, []
    for save in _saves(cycles):
        if sum(cycles[number].size for number in save) >= _CHECKPOINT:
            earlier = (cycles[number] for number in range(save[0] - 1, 0, -1))
            before = [*itertools.takewhile(lambda one: not one.is_saving, earlier)]
            losses = [0.0, *itertools.accumulate(o.seconds - o.samples * pace for o in before)]
            stretches.append((max(losses), before[: losses.index(max(losses))]))
    suspects = {id(one) for _, stretch in stretches for one in stretch}
    waits = [one.seconds - one.step for one in _clear(cycles) if id(one) not in suspects]
    wave = max(waits) if len(waits) >= _FEWEST_CLEAR else math.inf
    for loss, stretch in stretches:
        for one in stretch:
            one.is_saving = loss > 2 * wave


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
            one.is_saving = True
        covered = max(covered, span.end)
    return cycles
