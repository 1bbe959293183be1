"""From ticks to seconds for each stack, held to what the kernel counted for each thread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .sampler import Frame, Row, Tick

_FEWEST_TICKS = 5
_MOST_STRETCH = 1.1
"""Of waits. Time that a hypervisor takes is in neither of the kernel's counts."""


class Sample(NamedTuple):
    frames: tuple[Frame, ...]
    """The outermost first."""
    is_running: bool | None
    is_main: bool
    is_starved: bool
    is_bystander: bool = False
    """Of a thread that was there before the loader, and does not keep its pace."""


class Samples(NamedTuple):
    seconds: dict[Sample, float]
    core_wait: float


@dataclass
class _Thread:
    stack: tuple[Frame, ...] | None = None
    kept: defaultdict[Sample, float] = field(default_factory=lambda: defaultdict(float))
    running: float = 0.0
    waiting: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0
    wakes: int = 0
    ticks: int = 0


def tally(
    ticks: Iterable[Tick],
    is_own: Callable[[Tick, Row], bool],
    elders: Iterable[tuple[int, int | None]],
    batches: int,
) -> Samples:
    """A sampler that waits for a core sees too many waits, so sampling only shares the time out.

    Computing adds up to the thread's CPU time. Time without a core is left out of every stack, so
    that a busy neighbour does not look like slower code.
    """
    frames: defaultdict[tuple[int, int], list[Frame]] = defaultdict(list)
    threads: defaultdict[tuple[int, int], _Thread] = defaultdict(_Thread)
    for tick in ticks:
        (known := frames[tick.pid, tick.profile]).extend(tick.frames)
        for row in map(Row._make, tick.rows):
            thread = threads[tick.pid, row.thread]
            if row.stack != ():
                is_whole = row.stack and max(row.stack) < len(known)
                thread.stack = tuple(known[at] for at in row.stack[::-1]) if is_whole else None  # type: ignore[index]
            thread.running += tick.seconds * bool(row.is_running)
            thread.waiting += tick.seconds * (not row.is_running)
            thread.cpu, thread.queued = thread.cpu + row.cpu, thread.queued + row.queued
            thread.wakes, thread.ticks = thread.wakes + (row.cpu > 0), thread.ticks + 1
            if thread.stack and is_own(tick, row):
                sample = Sample(thread.stack, row.is_running, row.is_main, tick.is_starved)
                thread.kept[sample] += tick.seconds
    seconds: defaultdict[Sample, float] = defaultdict(float)
    core_wait, earlier = 0.0, set(elders)
    for name, thread in threads.items():
        waited = max(0.0, thread.running + thread.waiting - thread.cpu - thread.queued)
        is_bystander = name in earlier and thread.wakes < batches / 2
        for sample, time in thread.kept.items():
            if thread.ticks < _FEWEST_TICKS:
                pass  # it ended before much of its time was counted
            elif sample.is_running:
                core_wait += time / thread.running * thread.queued
                time *= thread.cpu / thread.running
            elif sample.is_running is not None:
                time *= min(waited / thread.waiting, _MOST_STRETCH)
            seconds[sample._replace(is_bystander=is_bystander and not sample.is_main)] += time
    return Samples(dict(seconds), core_wait)
