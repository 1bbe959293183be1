"""Works out what the uploads of a training loop cost it, against its own steps without one."""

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
from .timeline import Timeline, gaps

_CHECKPOINT_BYTES = 10**6
"""A smaller upload, such as a log, is charged its own time, and not all that its step lost."""
_JITTER = 1.15
"""A step may take this many times as long as the usual one without any cause."""
_STANDSTILL = 3
"""A step was blocked if it lost this many times as much as the other steps of its save."""
_FEWEST_CLEAR = 2
"""It takes this many steps without a save to know the usual step."""
_NOTABLE_DOUBT = 0.05
"""A smaller share of the epoch would not make checkpoints its bottleneck."""


class Span(NamedTuple):
    """An upload, on the timeline's clock."""

    start: float
    end: float
    size: int


class Cost(NamedTuple):
    blocked: float
    """The seconds for which the loop stood still."""
    lost_beside: float = 0.0
    """The seconds that its steps lost to saves in the background."""
    slowdown: float | None = None
    doubt: float = 0.0
    """Further seconds that were lost either to the saves, or to other work in the same steps."""

    def added_to(self, figures: Figures) -> Figures:
        return replace(
            figures,
            checkpoint_seconds=self.blocked + self.lost_beside,
            checkpoint_blocked_seconds=self.blocked,
            checkpoint_slowdown=self.slowdown,
        )

    def warnings(self, epoch_seconds: float) -> tuple[str, ...]:
        if self.doubt < _NOTABLE_DOUBT * epoch_seconds:
            return ()
        return (
            f"checkpoints may have cost up to {format_seconds(self.doubt)} more, which cannot be "
            "told from the other work of steps that upload; that takes saves of 1 MB or more, "
            "after the first step and with steps between them",
        )


@dataclass(eq=False)
class _Cycle:
    """The time from one batch's arrival to the next one's."""

    number: int
    start: float
    end: float
    step: float
    samples: float
    uploading: float = 0.0
    """The seconds of it in which an upload was under way."""
    size: int = 0
    """The bytes of the uploads that began in it."""
    began_uploading: bool = False
    """Whether an upload from an earlier cycle was still under way at its start."""
    ended_uploading: bool = False
    """Whether an upload was still under way at its end."""
    is_saving: bool = False

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def holds_its_uploads(self) -> bool:
        return not (self.began_uploading or self.ended_uploading)


def cost_of(spans: Iterable[Span], line: Timeline) -> Cost:
    """Return the time that the loop lost to these uploads."""
    cycles = _cycles(line, spans)
    if len(_clear(cycles)) < _FEWEST_CLEAR:
        within = sum(cycle.uploading for cycle in cycles if cycle.holds_its_uploads)
        return Cost(within, doubt=max(0.0, sum(cycle.step for cycle in cycles) - within))
    for _ in range(3):  # Each pass leaves fewer of a save's steps among the clear ones.
        _add_preparation(cycles)
    clear = _clear(cycles)
    usual_step = statistics.median(cycle.step for cycle in clear)
    blocked = 0.0
    doubt = 0.0
    beside_a_save: list[_Cycle] = []
    for save in _saves(cycles):
        usual_loss = statistics.median_low(cycle.step for cycle in save) - usual_step
        is_checkpoint = _is_checkpoint(save)
        for cycle in save:
            is_first = cycle.number == 0  # The first step may compile.
            excess = max(0.0, cycle.step - usual_step)
            is_long = excess > max((_JITTER - 1) * usual_step, _STANDSTILL * usual_loss)
            if is_long or (cycle.uploading and cycle.holds_its_uploads):
                stood = excess if is_checkpoint and not is_first else min(excess, cycle.uploading)
                blocked += stood
                doubt += excess - stood
            elif not is_first and (is_checkpoint or cycle.began_uploading):
                beside_a_save.append(cycle)
    slower_pace = _seconds_per_sample(beside_a_save)
    if not slower_pace:
        return Cost(blocked, doubt=doubt)
    slowdown = max(0.0, 1 - _seconds_per_sample(clear) / slower_pace)
    lost_beside = slowdown * sum(cycle.seconds for cycle in beside_a_save)
    return Cost(blocked, lost_beside, slowdown, doubt)


def _cycles(line: Timeline, spans: Iterable[Span]) -> list[_Cycle]:
    times = [*line.arrived, line.ended]
    waits = gaps([*line.waited, line.total_wait])
    samples = gaps([*line.stepped, line.samples])
    cycles = [
        _Cycle(row, start, end, end - start - waits[row], samples[row])
        for row, (start, end) in enumerate(itertools.pairwise(times))
    ]
    starts = times[:-1]

    def cycle_at(when: float) -> _Cycle:
        return cycles[max(0, bisect.bisect_right(starts, when) - 1)]

    covered = starts[0]  # Uploads that overlap count once.
    for span in sorted(spans):
        cycle_at(span.start).size += span.size
        start = max(span.start, covered)
        for cycle in cycles[cycle_at(start).number : bisect.bisect_left(starts, span.end)]:
            cycle.uploading += max(0.0, min(span.end, cycle.end) - max(start, cycle.start))
            cycle.is_saving = True
            if span.start < cycle.start:
                cycle.began_uploading = True
        covered = max(covered, span.end)
    for cycle, following in itertools.pairwise(cycles):
        cycle.ended_uploading = following.began_uploading
    return cycles


def _clear(cycles: Sequence[_Cycle]) -> list[_Cycle]:
    """Return the cycles without a save, apart from the first, whose step may compile."""
    return [cycle for cycle in cycles[1:] if not cycle.is_saving]


def _saves(cycles: Sequence[_Cycle]) -> list[list[_Cycle]]:
    """Return each unbroken run of cycles in which a save was under way."""
    runs = itertools.groupby(cycles, lambda cycle: cycle.is_saving)
    return [list(run) for is_saving, run in runs if is_saving]


def _is_checkpoint(save: Sequence[_Cycle]) -> bool:
    return sum(cycle.size for cycle in save) >= _CHECKPOINT_BYTES


def _seconds_per_sample(cycles: Sequence[_Cycle]) -> float:
    return sum(cycle.seconds for cycle in cycles) / max(sum(cycle.samples for cycle in cycles), 1)


def _add_preparation(cycles: Sequence[_Cycle]) -> None:
    """Mark the cycles in which a save in the background copied its state, before any request.

    That is the stretch before it which lost the most time, if a loader's waves do not explain it.
    """
    clear = _clear(cycles)
    pace = _seconds_per_sample(clear) * _JITTER
    stretches = [
        _slowest_stretch_before(save[0], cycles, pace)
        for save in _saves(cycles)
        if _is_checkpoint(save)
    ]
    suspects = {cycle for _, stretch in stretches for cycle in stretch}
    waits = [cycle.seconds - cycle.step for cycle in clear if cycle not in suspects]
    longest_wait = max(waits) if len(waits) >= _FEWEST_CLEAR else math.inf
    for loss, stretch in stretches:
        for cycle in stretch:
            cycle.is_saving = loss > 2 * longest_wait


def _slowest_stretch_before(
    first: _Cycle, cycles: Sequence[_Cycle], pace: float
) -> tuple[float, Sequence[_Cycle]]:
    """Find the stretch before `first` that lost the most against `pace`. Return both."""
    loss = 0.0
    worst_loss = 0.0
    worst_start = first.number
    for number in range(first.number - 1, 0, -1):
        if cycles[number].is_saving:
            break
        loss += cycles[number].seconds - cycles[number].samples * pace
        if loss > worst_loss:
            worst_loss = loss
            worst_start = number
    return worst_loss, cycles[worst_start : first.number]
