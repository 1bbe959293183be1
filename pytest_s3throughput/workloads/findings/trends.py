"""What gets worse as a loader runs, within an epoch or from one to the next."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence

from ...meter.timeline import Timeline
from ...model.labels import Code
from ...model.metrics import Figures
from ...model.result import Finding
from ...model.setup import LoaderSettings
from ...model.units import format_number, format_seconds, format_size

_LEAK = 40e6
"""Allocators and lazy imports explain less."""
_LEAK_PER_WORKER = 12e6
"""A healthy worker's heap creeps up by half of this as it fragments."""
_FIX_LEAK = "find the list, dict or cache that keeps samples, and bound it"
_SLOWER = 0.8
_LONG_STEP = 0.4


def leak_within(sizes: Sequence[float], samples: float, workers: int = 0) -> Finding | None:
    """`sizes` are of private memory, over the window. A buffer fills once, and a leak goes on."""
    if len(sizes) < 4:
        return None
    cuts = [len(sizes) * part // 4 for part in range(5)]
    levels = [statistics.median(sizes[start:stop]) for start, stop in itertools.pairwise(cuts)]
    rises = [after - before for before, after in itertools.pairwise(levels)]
    if sum(rises) < max(_LEAK, workers * _LEAK_PER_WORKER) or min(rises) < sum(rises) / 6:
        return None
    growth = sum(rises) * 4 / 3
    return Finding.of(
        Code.MEMORY_LEAK,
        f"memory rose steadily through the epoch, by {format_size(growth)} "
        f"({format_size(growth / max(samples, 1))} a sample)",
        f"{_FIX_LEAK}; for a cache that is meant, epochs=2 shows that it stops",
    )


def fills_buffers(settings: LoaderSettings) -> bool:
    """The built-in loader's clients fetch whole shards, which looks like a leak for an epoch."""
    return settings.format not in (None, "objects")


def leak_between(levels: Sequence[float]) -> Finding | None:
    """The step from the first to the second may be a cache, so it takes three."""
    rises = [after - before for before, after in itertools.pairwise(levels[1:])]
    if not rises or levels[-1] - levels[0] < _LEAK:
        return None
    usual = statistics.median([levels[1] - levels[0], *rises])
    if sum(rises) < _LEAK / 2 or min(rises[-3:]) < usual / 2 or usual < sum(rises) / len(rises) / 2:
        return None
    return Finding.of(
        Code.MEMORY_LEAK,
        f"memory rose by {format_size(usual)} an epoch, from {format_size(levels[0])} to "
        f"{format_size(levels[-1])} in {len(levels)} epochs",
        _FIX_LEAK,
    )


def slowing(epochs: Sequence[Figures]) -> Finding | None:
    """By whole epochs. Time for which a neighbour had the cores is not held against them."""
    if len(epochs) < 3 or min(epoch.seconds for epoch in epochs) < 0.1:
        return None
    rates = [epoch.samples / epoch.seconds for epoch in epochs]
    thirds = [rates[len(rates) * part // 3 : len(rates) * (part + 1) // 3] for part in range(3)]
    first, middle, last = map(statistics.median, thirds)
    others = [epoch.cpu_taken_by_others or 0 for epoch in (epochs[0], epochs[-1])]
    lost = max(0.0, others[1] - others[0])
    if last > _SLOWER * first * (1 - lost) or not last < 0.97 * middle < 0.94 * first:
        return None
    return Finding.of(
        Code.SLOWING_EPOCHS,
        f"{len(rates)} epochs fell from {format_number(rates[0])} to {format_number(rates[-1])} "
        "samples/s",
        "find what grows from one to the next, such as a list that is searched, or transforms "
        "or threads that are added again",
    )


def long_steps(line: Timeline) -> Finding | None:
    """They lower the rate, and pass for a busy accelerator. The first step may compile."""
    if line.stride > 1 or line.batches < 8:
        return None
    moments = [*(at - waited for at, waited in zip(line.arrived, line.waited, strict=True))]
    moments.append(line.ended - line.total_wait)
    steps = [after - before for before, after in itertools.pairwise(moments)][1:]
    usual, epoch = statistics.median(steps), line.ended - line.started
    long = {at: step for at, step in enumerate(steps) if step > max(_LONG_STEP, 10 * usual)}
    if sum(long.values()) < 0.15 * epoch or len(long) > max(1, len(steps) / 10):
        return None
    return Finding.of(
        Code.STALL,
        f"the loop's own code took {format_seconds(sum(long.values()))} of a "
        f"{format_seconds(epoch)} epoch in {len(long)} of its steps, first after batch "
        f"{min(long) + 2:,}, where a step takes {format_seconds(usual)}",
        "if that is a checkpoint or a validation, run it in the background or less often",
    )
