"""The findings of a whole measurement, and those that it could not look for."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..meter.recording import EpochRecord
from ..meter.timeline import Timeline
from ..results.labels import Code
from ..results.metrics import Figures
from ..results.result import Finding, LoaderSettings
from ..results.units import format_number, format_seconds, format_size
from . import order

# What gets worse as a loader runs, within an epoch or from one to the next.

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


Rounds = Sequence[Sequence[EpochRecord]]
_OF_REQUESTS = (
    Code.FAILED_GET,
    Code.HEAD_BEFORE_GET,
    Code.REPEATED_GET,
    Code.SLOW_LISTING,
    Code.READ_AHEAD_WASTE,
)


def findings_of(rounds: Rounds) -> list[Finding]:
    """The first of each code, with how often it came."""
    epochs = [epoch for one in rounds for epoch in _without_trial_stalls(one)]
    times = Counter(code for epoch in epochs for code in {one.code for one in epoch.findings})
    first = {found.code: found for epoch in epochs[::-1] for found in epoch.findings[::-1]}
    # Memory that stops growing was a cache.
    leaks = [any(found.code == Code.MEMORY_LEAK for found in one[-1].findings) for one in rounds]
    if sum(leaks) <= len(leaks) / 2:
        first.pop(Code.MEMORY_LEAK, None)
    for code, found in first.items() if epochs[1:] else ():
        how_often = f" (in {times[code]} of {len(epochs)} epochs)"
        first[code] = replace(found, message=found.message + how_often)
    alike = {*map(id, _alike(rounds[0]))}
    orders = [epoch.order for epoch in rounds[0] if epoch.order or id(epoch) in alike]
    whole = (
        order.about_orders(orders),  # type: ignore[arg-type]
        leak_between([e.memory_left for one in rounds for e in _alike(one) if e.memory_left]),
        slowing([epoch.figures for epoch in _alike(rounds[0])]),
    )
    first |= {found.code: found for found in whole if found}
    return [first[code] for code in Code if code in first]


def _without_trial_stalls(epochs: Sequence[EpochRecord]) -> Iterator[EpochRecord]:
    """A trial run of two batches is all start-up."""
    alike = {*map(id, _alike(epochs))}
    for epoch in epochs:
        kept = (one for one in epoch.findings if one.code != Code.STALL or id(epoch) in alike)
        yield replace(epoch, findings=tuple(kept))


def _alike(epochs: Sequence[EpochRecord]) -> Sequence[EpochRecord]:
    """Without a framework's short trial run, or an epoch that is still open."""
    most = max(epoch.figures.samples for epoch in epochs)
    return [epoch for epoch in epochs if epoch.figures.samples > most / 2 or epoch.figures.complete]


def blind_spots(rounds: Rounds) -> dict[Code, str]:
    """What each would take."""
    epochs, spots = rounds[0], {}
    if not epochs[2:]:
        spots[Code.SLOWING_EPOCHS] = "epochs=3"
    if not epochs[1:]:
        spots[Code.SAME_ORDER] = "epochs=2"
    if not any(epoch.order for epoch in epochs):
        how = "your own loader with 16 samples, without ordered=True, and key= or a DataLoader"
        spots |= dict.fromkeys((Code.NOT_SHUFFLED, Code.SAME_ORDER), how)
    elif all(epoch.order.reads for epoch in epochs if epoch.order):
        spots[Code.NOT_SHUFFLED] = f"objects whose keys ascend; forbid {Code.SAME_ORDER} instead"
    if not epochs[0].request_log:
        how = "requests to the simulator, or through botocore"
        spots |= dict.fromkeys((*_OF_REQUESTS, Code.CLIENT_PER_SAMPLE), how)
        spots[Code.SHARED_CONNECTION] = "requests through botocore"
    elif all(epoch.may_repeat for epoch in epochs):
        spots[Code.REPEATED_GET] = "whole epochs, of a loader that is not resampled"
    if not any(epoch.has_fetches and epoch.settings.workers > 1 for epoch in epochs):
        spots |= dict.fromkeys((Code.SAME_SEED, Code.IDLE_WORKERS), "a DataLoader with 2 workers")
        if not epochs[0].ranks:
            spots[Code.STRAGGLER] = "a DataLoader with 2 workers, or ranks"
    if sum(map(len, rounds)) < 3 and fills_buffers(epochs[-1].settings):
        spots[Code.MEMORY_LEAK] = "epochs=3"
    elif sum(map(len, rounds)) < 3 and epochs[-1].figures.seconds < 1:
        spots[Code.MEMORY_LEAK] = "an epoch of a second, or epochs=3"
    return spots
