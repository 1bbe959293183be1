"""A step that sets the pace hides a slower loader, until a faster accelerator comes.

What the loader could deliver is estimated from its own time for a sample, at no cost in rounds.
"""

from __future__ import annotations

from ..results.labels import Entry
from ..results.result import LoaderSettings, Result
from .facts import BeforeAndAfter, LostHeadroom

_HIDDEN = 0.25
"""A loop that waits for less than this share of its time is paced mostly by its step."""
_NOTABLE_GROWTH = 1.25
"""The CPU time of two processes that run the same code differs by less."""
_LEAST_LOAD = 0.02
"""A smaller growth in the share that is in use is within the meter's own use of the cores."""


def loss(before: Result, after: Result) -> LostHeadroom | None:
    """Return how much headroom the loader has lost behind its step, if that is notable."""
    sides = (before, after)
    if after.is_checkpoint or any(side.data_wait > _HIDDEN for side in sides):
        return None
    if any(side.worker_cpu_seconds_per_sample is None for side in sides):
        return None
    cpu = BeforeAndAfter(*(side.worker_cpu_seconds_per_sample for side in sides))
    is_profiled = all(side.hotspots for side in sides)
    times = [_seconds_per_sample(side, is_profiled) for side in sides]
    # Threads overlap their waits, and a loader that keeps up shows that it has some.
    if any(_load(side, seconds) > 1 for side, seconds in zip(sides, times, strict=True)):
        times = [side.worker_cpu_seconds_per_sample or 0.0 for side in sides]
    old, new = (_load(side, seconds) for side, seconds in zip(sides, times, strict=True))
    has_grown = (
        new > old * _NOTABLE_GROWTH or (cpu.after or 0) > (cpu.before or 0) * _NOTABLE_GROWTH
    )
    if not (old and has_grown) or new - old < _LEAST_LOAD:
        return None
    return LostHeadroom(1 / old, max(1.0, 1 / new), BeforeAndAfter(*times), cpu)


def _seconds_per_sample(result: Result, is_profiled: bool) -> float:
    """Without workers, only a profile sees a wait that is not for the store."""
    if result.read_seconds_per_sample is not None:
        return result.read_seconds_per_sample + (result.decode_seconds_per_sample or 0)
    if result.work_per_sample and LoaderSettings.of(result).workers:
        return sum(time for entry, time in result.work_per_sample.items() if entry != Entry.CORE)
    if is_profiled:
        return sum(hotspot.seconds_per_sample for hotspot in result.hotspots)
    return (result.worker_cpu_seconds_per_sample or 0) + (result.store_seconds_per_sample or 0)


def _load(result: Result, seconds_per_sample: float) -> float:
    """Return the share that is in use of the workers' time, or of the cores if that is more."""
    rate = result.samples_per_second / max(len(result.ranks), 1)
    of_workers = seconds_per_sample * rate / max(LoaderSettings.of(result).workers, 1)
    of_cores = (result.worker_cpu_seconds_per_sample or 0) * rate / result.cores
    return max(of_workers, of_cores)
